"""Adapters between ``Contents`` and the live objects: the user's model, optimizer, scheduler and so on.

Read ``run.py`` first, which collects their state for a save, then ``transaction.py``, which restores it. Both use
``model.py``, ``optimizer.py``, ``objects.py`` and ``randomness.py``, one for each kind of state. ``optimizer_load.py``
loads an optimizer: ``torch_optimizer.py`` adds the checks that torch's lack, and ``wrappers.py`` and
``wrapper_entries.py`` deal with what wraps it. ``shard_targets.py`` picks the shards to read.
"""
