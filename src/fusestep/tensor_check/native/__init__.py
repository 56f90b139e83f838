"""The native version of the tensor scan: a loop in LLVM IR, compiled at run time. Read ``library.py`` first.

The loop depends on torch's internals. It gets a tensor's metadata from torch's stable ``aoti_torch_*`` C getters, but
it also reads torch's private C++ objects (``TensorImpl``, ``StorageImpl`` and ``AutogradMeta``) directly. That is how
it finds gradients and dispatch keys. It also hashes the raw bytes of the first two, and calls the getters only when
that hash changes.

These safeguards stand in for a stable interface:

- It is used only with the releases of torch on which it has been tested; see ``library.is_tested``.
- No offset into torch's objects is hard-coded. ``offsets.py`` discovers them on live tensors, once in each process,
  and checks that the hashed bytes include a sample's sizes, strides and storage offset.
- ``Scanner.first_scan`` compares the loop's addresses with ``data_ptr()`` for every new plan.
- If a getter is missing or either check fails, the Python scan takes over, with a warning.
- A tensor with unfamiliar dispatch keys is left to the Python scan. For one with more than five dimensions, whose sizes
  lie outside the hashed bytes, the getters are called every time.
"""
