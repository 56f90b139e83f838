"""The CPU back end: LLVM IR with explicit vectors, run on torch's own threads."""
