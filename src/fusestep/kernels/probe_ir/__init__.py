"""The loop behind ``kernels.probe``, as LLVM IR."""
