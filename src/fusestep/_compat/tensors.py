"""The dispatch keys and C++ objects behind a tensor, which the tensor check reads."""

from __future__ import annotations

import torch


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether Python code or a transform stands between the tensor and its memory."""
    keys = torch._C._dispatch_keys(tensor)
    return bool(
        keys.has(torch._C.DispatchKey.Python)
        or torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or tensor._is_zerotensor()
    )


def dispatch_bits(tensor: torch.Tensor) -> int:
    """The tensor's dispatch key set, as the word that torch stores."""
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def cuda_dispatch_bits() -> int:
    """The bits that a plain CUDA tensor has and a CPU tensor lacks. Needs no device."""
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    return int((keys(key.CUDA) | keys(key.AutocastCUDA)).raw_repr())


def implementation_address(tensor: torch.Tensor) -> int:
    """The address of the C++ object behind a tensor."""
    return int(tensor._cdata)


def storage_address(tensor: torch.Tensor) -> int:
    """The address of the C++ object behind a tensor's storage."""
    return int(tensor.untyped_storage()._cdata)
