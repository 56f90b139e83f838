"""The per-parameter state in ``optimizer.state``: what it holds, how it is stored, and its state dicts.

Start with ``spec.py``. ``export.py`` writes a state dict, and ``restore.py`` loads one.
"""
