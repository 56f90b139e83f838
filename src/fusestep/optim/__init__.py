"""The optimizers: their constructors, the checks of their options and tensors, their state, and their step.

Start with ``fused.py``: ``FusedOptimizer`` runs any rule from ``rules/``, and the classes in ``builtin.py`` and
``muon.py`` only choose the rule. ``guard.py`` holds the options for clipping, loss scaling and skipping. ``step/``
plans and runs a step, ``state/`` creates, saves and loads state, and ``distributed/`` works across ranks.
"""
