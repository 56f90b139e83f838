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
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from fusestep import _torch
from fusestep.errors import FusestepWarning
from fusestep.kernels.cpu import jit
from fusestep.kernels.cpu.probe_source import (
    ASK_PYTHON,
    NONE,
    PYTHON_FUNCTIONS,
    TORCH_FUNCTIONS,
    UNUSABLE,
    probe_source,
)
from fusestep.kernels.table import ABSENT

Words = npt.NDArray[np.int64]

#: How far into the C++ object behind a tensor to look for a field.
_IMPLEMENTATION_BYTES = 256
_Probe = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def probe(objects: list[Any]) -> tuple[Words, Words]:
    """The address and the fingerprint of each object.

    ``None`` has the address ``ABSENT``. Whatever is no strided tensor, or reaches past its storage, is
    ``UNUSABLE``.
    """
    native = _native()
    if native is None:
        words = np.array([describe(item) for item in objects], dtype=np.int64).reshape(-1, 2).T.copy()
        return words[0], words[1]
    words = np.empty((2, len(objects)), dtype=np.int64)
    if native(objects, words):
        for index in np.flatnonzero(words[1] == ASK_PYTHON):
            words[:, index] = describe(objects[index])
    return words[0], words[1]


def describe(item: Any) -> tuple[int, int]:
    """``probe`` for one object, in Python. Its fingerprints are not those of the native loop."""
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
def _native() -> Callable[[list[Any], Words], int] | None:
    found = {name: _torch.native_symbol(name) for name in TORCH_FUNCTIONS}
    symbols = {name: address for name, address in found.items() if address}
    with torch.inference_mode(False):
        real, pair = torch.zeros(2, device="cpu"), torch.zeros(2, dtype=torch.complex64, device="cpu")
        samples = [real, pair.conj(), pair.conj().imag]
    # Three places are not part of the stable interface, so they are looked up on live tensors.
    handle = _offset(samples, id, _torch.implementation_address, torch.Tensor.__basicsize__)
    keys = _offset(samples, _torch.implementation_address, _torch.dispatch_bits, _IMPLEMENTATION_BYTES)
    storage = _offset(samples, _torch.implementation_address, _torch.storage_address, _IMPLEMENTATION_BYTES)
    if len(symbols) < len(found) or handle is None or keys is None or storage is None:
        warnings.warn(
            f"fusestep cannot reach the C interface of torch {torch.__version__} here, so it checks tensors "
            "in Python. The results are the same, but each step takes some microseconds more per tensor.",
            FusestepWarning,
            stacklevel=2,
        )
        return None

    for name in PYTHON_FUNCTIONS:
        symbols[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    plain = _torch.dispatch_bits(real) | _torch.cuda_dispatch_bits()
    lazy = (_torch.dispatch_bits(samples[1]) | _torch.dispatch_bits(samples[2])) & ~plain
    library = jit.Library(probe_source(handle, keys, storage, plain, lazy), jit.host(), symbols)
    function = _Probe(library.address("probe"))
    known = (ctypes.c_void_p * 2)(id(None), id(torch.Tensor))

    def native(objects: list[Any], words: Words, _keep_loaded: jit.Library = library) -> int:
        return int(function(objects, len(objects), words.ctypes.data, known))

    return native


def _offset(
    samples: list[torch.Tensor], base: Callable[[Any], int], value: Callable[[Any], int], size: int
) -> int | None:
    """The first offset from ``base(sample)`` at which every sample has the word ``value(sample)``."""
    for offset in range(0, size, 8):
        if all(ctypes.c_uint64.from_address(base(s) + offset).value == value(s) for s in samples):
            return offset
    return None
