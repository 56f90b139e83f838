"""Private access to the dispatch keys and C++ objects behind a tensor, which the tensor check reads."""

from __future__ import annotations

import torch

from fusestep._compat import names

_WRAPPER_TESTS = [
    names.optional(path, lambda tensor: False, "such a tensor gets torch's error, and not a clearer one")
    for path in (
        "torch:_is_functional_tensor",
        "torch._C._functorch:is_functorch_wrapped_tensor",
        "torch:Tensor._is_zerotensor",
    )
]


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether ``__torch_dispatch__`` or a transform like ``vmap`` stands between a tensor and its memory."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return True
    return any(test(tensor) for test in _WRAPPER_TESTS)


def dispatch_bits(tensor: torch.Tensor) -> int:
    """Return the tensor's dispatch key set, as the 64-bit word that torch stores."""
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def cuda_dispatch_bits() -> int:
    """Return the dispatch bits that tell a plain CUDA tensor from a CPU tensor. This needs no GPU."""
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    return int((keys(key.CUDA) | keys(key.AutocastCUDA)).raw_repr())


def implementation_address(tensor: torch.Tensor) -> int:
    """Return the address of a tensor's C++ ``TensorImpl``."""
    return int(tensor._cdata)


def storage_address(tensor: torch.Tensor) -> int:
    """Return the address of the C++ ``StorageImpl`` of a tensor's storage, which is not that of its data."""
    return int(tensor.untyped_storage()._cdata)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that autograd knows this one to be a view of, if any."""
    return tensor._base
