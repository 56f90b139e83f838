"""The Python version of the tensor scan, through torch's public accessors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fusestep._compat.tensors import has_own_dispatch
from fusestep.tensor_check.markers import ABSENT, NONE, UNUSABLE


def scan_tensor(item: Any) -> tuple[int, int]:
    """Return an object's address and fingerprint. The fingerprints are not comparable with the native scan's."""
    if item is None:
        return ABSENT, NONE
    if not isinstance(item, torch.Tensor) or not is_strided(item) or missing_bytes(item):
        return 0, UNUSABLE
    metadata = (item.dtype, item.device, item.shape, item.stride(), item.is_conj(), item.is_neg())
    return item.data_ptr(), hash(metadata) | 1


def is_strided(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is plain numbers in memory, which a kernel can reach by address and strides."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or has_own_dispatch(tensor)
    return tensor.layout == torch.strided and not special


def extent(tensor: torch.Tensor) -> int:
    """Return the number of elements from a strided tensor's first to its last, gaps included."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def span(tensor: torch.Tensor) -> int:
    """Return the number of bytes from the start of a strided tensor's first element to the end of its last."""
    return tensor.nbytes if tensor.is_contiguous() else extent(tensor) * tensor.element_size()


def spans_meet(addresses: np.ndarray | Sequence[int], spans: np.ndarray | Sequence[int]) -> bool:
    """Return whether any two of these ranges of memory intersect. If none do, no two of their tensors overlap."""
    starts, lengths = np.asarray(addresses, dtype=np.int64), np.asarray(spans, dtype=np.int64)
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    order = starts.argsort()
    return bool((starts[order][1:] < (starts + lengths)[order][:-1]).any())


def missing_bytes(tensor: torch.Tensor) -> int:
    """Return how many bytes a strided tensor reaches past the end of its storage, or 0 if it fits."""
    if tensor.numel() == 0:
        return 0
    needed = (int(tensor.storage_offset()) + extent(tensor)) * tensor.element_size()
    return max(needed - tensor.untyped_storage().nbytes(), 0)
