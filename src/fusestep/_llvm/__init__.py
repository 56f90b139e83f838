"""Compile LLVM IR to machine code for this CPU, and cache the result on disk."""
