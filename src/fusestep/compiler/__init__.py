"""Turn an update rule into programs of primitive instructions, which a back end makes into kernels.

Read the pipeline in this order:

1. ``variants.py`` is the entry point. It compiles a rule once for each set of switches, storage formats and dtypes.
2. ``rule_program.py`` wraps the rule in unscaling, clipping, loads and stores, all written as plain tensor code.
3. ``tracing.py`` records that code on small sample tensors (``samples.py``), under ``rule_mode.py``.
4. ``lowering.py`` rewrites each torch operator in primitives, by the tables in ``operators.py`` and ``reductions.py``.
5. ``program.py`` defines the result, and ``schedule.py`` cuts it into passes. ``unrolling.py`` serves tiny matrices.

``passes.py`` has the arithmetic of the guard. ``formats.py`` says how weights and state are stored, with ``codes.py``
for 8 bits and ``noise.py`` for stochastic rounding. ``divisors.py`` helps to choose an 8-bit format.
"""
