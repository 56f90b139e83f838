"""The CUDA back end, which generates Triton kernels. It is imported only when a CUDA parameter is stepped.

Read ``launch.py`` first. ``codegen.py`` writes the kernels, with ``tiles.py`` for memory accesses and ``ops.py`` for
arithmetic. ``runtime.py`` compiles them and uploads the table. The ``matrix_*`` files serve Muon.
"""
