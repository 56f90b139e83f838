"""Adapters between ``Contents`` and the live objects: the user's model, optimizer, scheduler and so on.

Read ``run.py`` first, which collects their state for a save, then ``transaction.py``, which restores it. Both use
``model.py``, ``optimizer.py``, ``objects.py`` and ``randomness.py``, one for each kind of state. ``torch_optimizer.py``
adds the checks that torch's optimizers lack, and ``shard_targets.py`` picks the shards to read.
"""
