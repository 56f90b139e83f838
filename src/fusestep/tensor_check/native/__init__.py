"""The native version of the tensor scan: a loop in LLVM IR that reads torch's C++ objects."""
