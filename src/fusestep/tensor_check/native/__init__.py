"""The native version of the tensor scan: a loop in LLVM IR, compiled at run time. Read ``library.py`` first.

The loop gets a tensor's metadata from torch's stable ``aoti_torch_*`` C getters. To find gradients and dispatch keys,
it also reads torch's private C++ objects, ``TensorImpl`` and ``AutogradMeta``.

These safeguards stand in for a stable interface:

- It is used only with the releases of torch on which it has been tested; see ``library.is_tested``.
- No offset into torch's objects is hard-coded. ``offsets.py`` discovers them on live tensors, once in each process.
- ``Scanner.first_scan`` compares the loop's addresses with ``data_ptr()`` for every new plan.
- If a getter or an offset is missing, or that comparison fails, the Python scan takes over, with a warning.
- A tensor with unfamiliar dispatch keys is left to the Python scan.
"""
