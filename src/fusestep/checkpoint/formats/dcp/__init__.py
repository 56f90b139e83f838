"""Checkpoints of sharded runs: folders in the format of ``torch.distributed.checkpoint`` (DCP), with added checksums.

Read ``index.py`` first, for the layout of a folder. ``nesting.py`` arranges the contents for torch's own tools.
``writer.py`` and ``reader.py`` import DCP, which is slow, so ``checkpoint/store.py`` imports them only when it needs
them.
"""
