"""Compile LLVM IR to machine code for this CPU. Read ``jit.py`` first; ``cache.py`` keeps its results on disk."""
