"""Read the addresses of many tensors, and notice any change in their form, in one native call.

A step must look at every tensor before a kernel gets its address. Through Python's accessors that
takes longer than the kernels themselves do on small tensors. So a compiled loop asks torch's stable C
interface instead, and folds dtype, device, sizes and strides into one *fingerprint*. Whoever has fully
checked a tensor once need only compare fingerprints after that.
"""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from fusestep import _torch
from fusestep.errors import FusestepWarning
from fusestep.kernels.cpu import jit
from fusestep.kernels.cpu import probe_source as source
from fusestep.kernels.cpu.probe_source import ASK_PYTHON, NONE, UNUSABLE
from fusestep.kernels.table import ABSENT

__all__ = ["NONE", "UNUSABLE", "Probe", "extent", "is_strided", "missing_bytes"]

#: How far into a C++ object to look for a field.
_SEARCHED_BYTES = 256
_Native = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)


class Probe:
    """Looks at a list of the same make-up again and again, and keeps no reference to it.

    Each entry of ``keys`` is ``None`` where the list has a tensor, and a tuple where it has a dict with
    tensors under those keys. A look fills ``addresses`` and ``fingerprints``, one for each tensor.
    ``None`` has the address ``ABSENT``. Whatever is no strided tensor, or reaches past its storage, has
    the fingerprint ``UNUSABLE``.
    """

    def __init__(self, keys: Sequence[tuple[str, ...] | None], addresses: npt.NDArray[np.int64]) -> None:
        self._keys = list(keys)
        count = sum(len(entry) if entry else 1 for entry in keys)
        assert () not in keys and addresses.shape == (count,) and addresses.flags.c_contiguous
        self._words = np.zeros((3, count), dtype=np.int64)
        self.addresses, self.fingerprints = addresses, self._words[0]

        self._context = context = np.zeros(source.COUNT + 1, dtype=np.uint64)
        context[source.ADDRESSES] = addresses.ctypes.data
        context[[source.FINGERPRINTS, source.DIGESTS, source.OBJECTS]] = [row.ctypes.data for row in self._words]
        context[source.PYTHON_NONE :] = [*map(id, (None, torch.Tensor, torch.nn.Parameter, dict)), count]
        self._context_address = context.ctypes.data
        self._native = _native()

    def look(self, holders: list[Any]) -> None:
        assert type(holders) is list and len(holders) == len(self._keys)
        if self._native is None:
            self.fingerprints[:] = ASK_PYTHON
        elif not self._native[0](holders, self._keys, self._context_address):
            return
        objects = self.flatten(holders)
        for index in np.flatnonzero(self.fingerprints == ASK_PYTHON).tolist():
            self.addresses[index], self.fingerprints[index] = describe(objects[index])

    def flatten(self, holders: list[Any]) -> list[Any]:
        """The objects that a look at ``holders`` is about."""
        objects = []
        for holder, keys in zip(holders, self._keys, strict=True):
            if keys is None:
                objects.append(holder)
            else:
                objects += [holder.get(key) if isinstance(holder, dict) else None for key in keys]
        return objects


def describe(item: Any) -> tuple[int, int]:
    """One object's address and fingerprint, in Python. These fingerprints are not those of the native loop."""
    if item is None:
        return ABSENT, NONE
    if not isinstance(item, torch.Tensor) or not is_strided(item) or missing_bytes(item):
        return 0, UNUSABLE
    form = (item.dtype, item.device, item.shape, item.stride(), item.is_conj(), item.is_neg())
    return item.data_ptr(), hash(form) | 1


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether the tensor is plain numbers in memory."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or _torch.has_own_dispatch(tensor)
    return tensor.layout == torch.strided and not special


def extent(tensor: torch.Tensor) -> int:
    """The number of elements from a strided tensor's first to its last, gaps included."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def missing_bytes(tensor: torch.Tensor) -> int:
    """How far a strided tensor reaches past the end of its storage."""
    if tensor.numel() == 0:
        return 0
    needed = (int(tensor.storage_offset()) + extent(tensor)) * tensor.element_size()
    return max(needed - tensor.untyped_storage().nbytes(), 0)


@functools.cache
def _native() -> tuple[Callable[[list[Any], list[Any], int], int], jit.Library] | None:
    """The compiled loop, and the library that must outlive it."""
    found = {name: _torch.native_symbol(name) for name in source.TORCH_FUNCTIONS}
    symbols = {name: address for name, address in found.items() if address}
    with torch.inference_mode(False):
        real, pair = torch.zeros(3, device="cpu"), torch.zeros(5, dtype=torch.complex64, device="cpu")
        samples = [real, pair.conj(), pair.conj().imag]
    offsets = _offsets(samples)
    if len(symbols) < len(found) or offsets is None:
        warnings.warn(
            f"fusestep cannot reach the C interface of torch {torch.__version__} here, so it checks tensors "
            "in Python. The results are the same, but each step takes some microseconds more per tensor.",
            FusestepWarning,
            stacklevel=2,
        )
        return None

    for name in source.PYTHON_FUNCTIONS:
        symbols[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    plain = _torch.dispatch_bits(real) | _torch.cuda_dispatch_bits()
    lazy = (_torch.dispatch_bits(samples[1]) | _torch.dispatch_bits(samples[2])) & ~plain
    library = jit.Library(source.probe_source(offsets, plain, lazy), jit.host(), symbols)
    return _Native(library.address("probe")), library


def _offsets(samples: list[torch.Tensor]) -> source.Offsets | None:
    """These places are no part of a stable interface, so they are looked up on live tensors."""

    def find(base: Callable[[Any], int], value: Callable[[Any], int], size: int = _SEARCHED_BYTES) -> int:
        for offset in range(0, size, 8):
            if all(ctypes.c_uint64.from_address(base(sample) + offset).value == value(sample) for sample in samples):
                return offset
        raise LookupError

    try:
        at = source.Offsets(
            type=find(id, lambda tensor: id(type(tensor)), object.__basicsize__),
            handle=find(id, _torch.implementation_address, torch.Tensor.__basicsize__),
            storage=find(_torch.implementation_address, _torch.storage_address),
            keys=find(_torch.implementation_address, _torch.dispatch_bits),
            data=find(_torch.storage_address, lambda tensor: tensor.untyped_storage().data_ptr()),
            size=find(_torch.storage_address, lambda tensor: tensor.untyped_storage().nbytes()),
        )
        # A digest stands for a tensor's form only if the form lies in the bytes that it covers.
        samples = [torch.empty(999, device="cpu").as_strided((1, 1, 1, 7, 11), (1, 1, 1, 13, 17), 19)]
        form = [find(_torch.implementation_address, functools.partial(_constant, word)) for word in (11, 17, 19)]
    except LookupError:
        return None
    return at if at.data < at.size and all(at.storage < offset < at.keys for offset in form) else None


def _constant(word: int, _: Any) -> int:
    return word
