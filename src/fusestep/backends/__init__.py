"""The back ends, which run the compiler's programs over all the parameters of one device. Nothing here is public.

Read ``backend.py`` first, for the interface, then ``sweeps.py``. ``portable/`` uses only torch's operators.
``planner.py`` turns a rule's passes into jobs, and ``launcher.py`` runs them in order. ``cuda/``
generates Triton and ``cpu/`` generates LLVM IR; the kernels of both find their work through ``table.py`` and
``job_table.py``. ``matrix/`` adds the products of ``orthogonalize`` to any back end.

To add a back end:

1. Subclass ``backend.Backend``, and implement its abstract methods.
2. Give it one entry for each name in ``compiler.program.PRIMITIVES``, as ``OPS`` in ``cuda/ops.py`` does. It can then
   run every rule.
3. Return it for its device type in ``selection.py``.
4. Add it to ``BACKENDS`` and ``use_backend`` in ``tests/harness.py``. Every test with the ``device`` fixture then runs
   on it.
5. List it in ``docs/internals/kernels.md``.
"""
