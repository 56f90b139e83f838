"""The per-parameter state in ``optimizer.state``: its layout and storage, and its state dicts."""
