"""The Python version of the tensor scan, through torch's public accessors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fusestep._compat.dispatch import without_function_modes
from fusestep._compat.tensors import has_own_dispatch
from fusestep.tensor_check.markers import ABSENT, NONE, UNUSABLE

#: Classes whose accessors are torch's own.
_PLAIN_CLASSES = frozenset({Tensor, torch.nn.Parameter})
#: With a plain tensor's address and the size of its storage, these tell all that ``scan_tensor`` looks at. Mapping one
#: over a list runs no Python code.
_ACCESSORS: list[Callable[[Any], Any]] = [
    *map(operator.attrgetter, ("dtype", "shape")),
    *(Tensor.stride, Tensor.storage_offset, Tensor.get_device, Tensor.is_neg),
]


class PythonScan:
    """Scans a list of objects on every step. Only those that differ from last time go through ``scan_tensor``."""

    def __init__(self) -> None:
        #: What each accessor gave for the objects at the last scan, and their fingerprints.
        self._columns: list[list[Any]] = []
        self._fingerprints = np.zeros(0, dtype=np.int64)
        self._stand_in = torch.zeros(0, device="cpu")

    def __call__(self, objects: list[Any], addresses: np.ndarray, fingerprints: np.ndarray) -> None:
        """Write each object's address and fingerprint."""
        unusual = []
        if not _PLAIN_CLASSES.issuperset(map(type, objects)):
            unusual = [index for index, item in enumerate(objects) if type(item) not in _PLAIN_CLASSES]
        try:
            columns = self._read(objects, unusual, addresses)
        except RuntimeError:  # a sparse tensor, for one, has no address
            unusual = [i for i, item in enumerate(objects) if type(item) not in _PLAIN_CLASSES or not _is_plain(item)]
            columns = self._read(objects, unusual, addresses)
        previous, self._columns = self._columns, []  # in case this is interrupted
        if len(previous) == len(columns):
            # Those with no address may be tensors of zeros or on the meta device, which no column shows.
            changed = {*unusual, *np.flatnonzero((addresses == 0) | (self._fingerprints % 2 == 0)).tolist()}
            for old, new in zip(previous, columns, strict=True):
                if old != new:
                    changed.update(itertools.compress(itertools.count(), map(operator.ne, old, new)))
        else:
            changed, self._fingerprints = set(range(len(objects))), np.zeros(len(objects), dtype=np.int64)
        for index in changed:
            addresses[index], self._fingerprints[index] = scan_tensor(objects[index])
        fingerprints[:], self._columns = self._fingerprints, columns

    def _read(self, objects: list[Any], unusual: list[int], addresses: np.ndarray) -> list[list[Any]]:
        tensors = objects.copy()
        for index in unusual:
            tensors[index] = self._stand_in
        with without_function_modes():
            addresses[:] = list(map(Tensor.data_ptr, tensors))
            columns = [list(map(accessor, tensors)) for accessor in _ACCESSORS]
            columns.append(list(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))))
            if any(dtype.is_complex for dtype in set(columns[0])):
                columns.append(list(map(Tensor.is_conj, tensors)))
        return columns


def _is_plain(tensor: Tensor) -> bool:
    """Return whether all accessors work on a tensor. This is quicker than ``is_strided``."""
    try:
        tensor.data_ptr(), tensor.untyped_storage(), tensor.stride()
    except RuntimeError:
        return False
    return True


def scan_tensor(item: Any) -> tuple[int, int]:
    """Return an object's address and fingerprint. The fingerprints are not comparable with the native scan's."""
    if item is None:
        return ABSENT, NONE
    if not isinstance(item, torch.Tensor) or is_lazy(item) or not is_strided(item) or missing_bytes(item):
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
