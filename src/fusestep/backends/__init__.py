"""The back ends, which run the compiler's programs over all the parameters of one device. Nothing here is public.

Read ``backend.py`` first, for the interface, and then ``plain_torch.py``, its shortest implementation. ``cuda/``
generates Triton and ``cpu/`` generates LLVM IR; the kernels of both find their tensors through ``table.py``.
``matrix/`` adds Muon's matrix products to any back end.

To add a back end:

1. Subclass ``backend.Backend``, and implement ``bind``, ``measure``, ``decide``, ``update`` and ``elementwise``.
2. Give it one entry for each name in ``compiler.program.PRIMITIVES``, as ``OPS`` in ``cuda/ops.py`` does. It can then
   run every rule.
3. Return it for its device type in ``selection.py``.
4. Add it to ``BACKENDS`` and ``use_backend`` in ``tests/harness.py``. Every test with the ``device`` fixture then runs
   on it.
5. List it in ``docs/internals/kernels.md``.
"""
