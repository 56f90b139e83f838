"""The CPU back end, which generates LLVM IR with explicit vectors and runs it on torch's own threads.

Read ``launch.py`` first. ``codegen.py`` writes the kernels, with ``loops.py`` for control flow and ``ops.py`` for
arithmetic. ``threads.py`` runs them.
"""
