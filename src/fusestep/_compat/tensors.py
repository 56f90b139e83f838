"""Private access to the dispatch keys and C++ objects behind a tensor, which the tensor check reads."""

from __future__ import annotations

import torch


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether ``__torch_dispatch__`` or a transform like ``vmap`` stands between a tensor and its memory."""
    keys = torch._C._dispatch_keys(tensor)
    return bool(
        keys.has(torch._C.DispatchKey.Python)
        or torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or tensor._is_zerotensor()
    )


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
