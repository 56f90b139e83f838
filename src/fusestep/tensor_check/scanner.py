"""Read the addresses of many tensors, and notice any change in their form, in native code.

A step must look at every tensor before a kernel gets its address. Through Python's accessors that
takes longer than the kernels themselves do on small tensors. So a compiled loop asks torch's stable C
interface instead, and folds dtype, device, sizes and strides into one *fingerprint*. Whoever has fully
checked a tensor once need only compare fingerprints after that.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fusestep._compat.dtensor import DTENSOR_SLOTS, dtensor_class, placement_of
from fusestep._compat.symbols import native_symbol
from fusestep._compat.tensors import (
    cuda_dispatch_bits,
    dispatch_bits,
    has_own_dispatch,
    implementation_address,
    storage_address,
)
from fusestep._llvm import jit
from fusestep.backends.table import ABSENT
from fusestep.errors import FusestepWarning
from fusestep.sharding import shards
from fusestep.tensor_check.native import codegen, layout
from fusestep.tensor_check.native.layout import ASK_PYTHON, NONE, UNUSABLE

__all__ = ["NONE", "UNUSABLE", "Scanner", "extent", "is_strided", "missing_bytes", "same_items"]

#: How far into a C++ object to look for a field.
_SEARCHED_BYTES = 256
_Function = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)


class Scanner:
    """Looks at parameters, their gradients and their states again and again. It holds only the parameters.

    A look fills ``addresses`` and ``fingerprints``: first for the gradients, then for the parameters,
    then for each state's tensors under its ``keys``. ``None`` has the address ``ABSENT``. Whatever is
    no strided tensor, or reaches past its storage, has the fingerprint ``UNUSABLE``.

    If any parameter is a ``DTensor``, those words are of each one's local tensor, and ``placements`` has the
    address of the object that says how it is placed, or 0 for a plain tensor.
    """

    def __init__(self, params: Sequence[torch.Tensor], keys: Sequence[tuple[str, ...]]) -> None:
        assert len(keys) == len(params) and all(keys) and all(isinstance(p, torch.Tensor) for p in params)
        self._params, self._keys = tuple(params), list(keys)
        count = 2 * len(params) + sum(map(len, keys))
        self._words = words = np.zeros((layout.HISTORIES + 1, count), dtype=np.int64)
        self.addresses, self.fingerprints = words[layout.ADDRESSES], words[layout.FINGERPRINTS]
        self.placements = words[layout.PLACEMENTS]
        self._sharded = sharded = next(filter(shards.is_sharded, params), None)
        owners = [id(param) if _has_plain_grad(param) else 0 for param in params]
        words[layout.OBJECTS].view(np.uint64)[: 2 * len(params)] = [*owners, *map(id, params)]

        self._native = _native()
        classes = map(id, (None, torch.Tensor, torch.nn.Parameter, dict))
        undefined = self._native.undefined if self._native else 0
        context = [*(row.ctypes.data for row in words), *classes, len(params), count, undefined]
        context += [0, 0, 0] if sharded is None or self._native is None else _wrapper_words(sharded)
        self._context = np.array(context, dtype=np.uint64)
        self._context_address = self._context.ctypes.data

    def scan(self, state: Mapping[torch.Tensor, Any]) -> None:
        self.scan_state(state)
        self.scan_gradients(state)

    def scan_gradients(self, state: Mapping[torch.Tensor, Any]) -> None:
        """And at the parameters. The other words stay as they were."""
        if self._native is None:
            self.fingerprints[: 2 * len(self._params)] = ASK_PYTHON
        if self._native is None or self._native.gradients(state, self._keys, self._context_address):
            self._scan_in_python(state)

    def scan_state(self, state: Mapping[torch.Tensor, Any]) -> None:
        if self._native is None:
            self.fingerprints[2 * len(self._params) :] = ASK_PYTHON
        else:
            left = self._native.histories(state, self._keys, self._context_address)
            if left < 0:
                ordered = {param: state.get(param) for param in self._params}
                left = self._native.histories(ordered, self._keys, self._context_address)
            if not left:
                return
        self._scan_in_python(state)

    def _scan_in_python(self, state: Mapping[torch.Tensor, Any]) -> None:
        objects = self.objects(state)
        for index in np.flatnonzero(self.fingerprints == ASK_PYTHON).tolist():
            item = objects[index]
            if self._sharded is not None:
                self.placements[index] = id(placement_of(item)) if shards.is_sharded(item) else 0
                item = shards.local(item)
            self.addresses[index], self.fingerprints[index] = describe(item)

    def first_scan(self, state: Mapping[torch.Tensor, Any]) -> None:
        """A look whose addresses are compared with torch's own answers. If they differ, Python does the looking."""
        self.scan(state)
        usable = (self.fingerprints != UNUSABLE).tolist()
        seen = itertools.compress(zip(self.addresses.tolist(), self.tensors(state), strict=True), usable)
        if self._native and any(address != (ABSENT if item is None else item.data_ptr()) for address, item in seen):
            _warn_of_python()
            self._native = None
            self.scan(state)

    def tensors(self, state: Mapping[torch.Tensor, Any]) -> list[Any]:
        """The objects whose addresses a look gives."""
        found = self.objects(state)
        return found if self._sharded is None else list(map(shards.local, found))

    def objects(self, state: Mapping[torch.Tensor, Any]) -> list[Any]:
        found = [*(param.grad for param in self._params), *self._params]
        for history, keys in zip(map(state.get, self._params), self._keys, strict=True):
            found += [history.get(key) if isinstance(history, dict) else None for key in keys]
        return found


def same_items(found: Sequence[Any], expected: list[Any]) -> bool:
    """Whether two sequences hold the very same objects."""
    if len(found) != len(expected):
        return False
    if len(expected) > 16 and type(found) is list and (native := _native()):
        return bool(native.same_items(found, expected, 0))
    return all(map(operator.is_, found, expected))


def _wrapper_words(sample: torch.Tensor) -> list[int]:
    """The class, and the words of its objects that hold the local tensor and the placement."""
    kind = dtensor_class()
    words = [_word(id(sample) + offset) for offset in range(0, kind.__basicsize__, 8)]
    return [id(kind), *(words.index(id(getattr(sample, slot))) for slot in DTENSOR_SLOTS)]


def _has_plain_grad(param: torch.Tensor) -> bool:
    """A subclass can make ``grad`` mean something else."""
    kind: Any = type(param)
    transparent = kind is torch.Tensor or kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    return transparent and kind.grad is torch.Tensor.grad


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
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or has_own_dispatch(tensor)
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


class _Native(NamedTuple):
    gradients: Callable[[Any, Any, int], int]
    histories: Callable[[Any, Any, int], int]
    same_items: Callable[[Any, Any, int], int]
    #: What torch stores in place of a missing gradient.
    undefined: int
    library: jit.Library


@functools.cache
def _native() -> _Native | None:
    found = {name: native_symbol(name) for name in codegen.TORCH_FUNCTIONS}
    symbols = {name: address for name, address in found.items() if address}
    with torch.inference_mode(False):
        real, pair = torch.zeros(3, device="cpu"), torch.zeros(5, dtype=torch.complex64, device="cpu")
        samples = [real, pair.conj(), pair.conj().imag]
        offsets = _offsets(samples)
        without_gradient = torch.zeros(1, device="cpu", requires_grad=True)
    if len(symbols) < len(found) or offsets is None:
        _warn_of_python()
        return None

    for name in codegen.PYTHON_FUNCTIONS:
        symbols[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    plain = dispatch_bits(real) | cuda_dispatch_bits()
    lazy = (dispatch_bits(samples[1]) | dispatch_bits(samples[2])) & ~plain
    library = jit.Library(codegen.scan_source(offsets, plain, lazy), jit.host(), symbols)
    undefined = _word(_word(implementation_address(without_gradient) + offsets.autograd) + offsets.grad)
    gradients, histories, same = (_Function(library.address(name)) for name in ("gradients", "histories", "same_items"))
    return _Native(gradients, histories, same, undefined, library)


def _warn_of_python() -> None:
    warnings.warn(
        f"fusestep cannot reach the C interface of torch {torch.__version__} here, so it checks tensors "
        "in Python. The results are the same, but each step takes some microseconds more per tensor.",
        FusestepWarning,
        stacklevel=3,
    )


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _offsets(samples: list[torch.Tensor]) -> layout.Offsets | None:
    """These places are no part of a stable interface, so they are looked up on live tensors."""
    fields, storage = implementation_address, storage_address

    def find(tensors: list[Any], base: Callable[[Any], int], value: Callable[[Any], int], size: int) -> int:
        for offset in range(0, size, 8):
            if all(_word(base(tensor) + offset) == value(tensor) for tensor in tensors):
                return offset
        raise LookupError

    try:
        first = find(samples, fields, storage, _SEARCHED_BYTES)
        keys = find(samples, fields, dispatch_bits, _SEARCHED_BYTES)

        # The autograd record is the one word that goes from null to a pointer when a gradient is wanted.
        leaf = torch.zeros(1, device="cpu")
        before = {offset: _word(fields(leaf) + offset) for offset in range(first, keys, 8)}
        leaf.requires_grad_().grad = torch.zeros(1, device="cpu")
        (autograd,) = (offset for offset, word in before.items() if not word and _word(fields(leaf) + offset) >> 16)

        # Unused bytes of the record may hold an old address that is now the gradient's. Only its own word follows it.
        record, gradients = _word(fields(leaf) + autograd), [torch.zeros(1, device="cpu") for _ in range(2)]

        def follows(offset: int, gradient: torch.Tensor) -> bool:
            leaf.grad = gradient
            return _word(record + offset) == fields(gradient)

        following = (offset for offset in range(0, _SEARCHED_BYTES, 8) if all(follows(offset, g) for g in gradients))

        at = layout.Offsets(
            type=find(samples, id, lambda tensor: id(type(tensor)), object.__basicsize__),
            handle=find(samples, id, fields, torch.Tensor.__basicsize__),
            storage=first,
            keys=keys,
            data=find(samples, storage, lambda tensor: tensor.untyped_storage().data_ptr(), _SEARCHED_BYTES),
            size=find(samples, storage, lambda tensor: tensor.untyped_storage().nbytes(), _SEARCHED_BYTES),
            autograd=autograd,
            grad=next(following),
            python=find(samples, fields, id, _SEARCHED_BYTES),
        )
    except (LookupError, ValueError, StopIteration):
        return None
    # A digest stands for a tensor's form only if the form lies in the bytes that it covers.
    shaped = torch.empty(999, device="cpu").as_strided((1, 1, 1, 7, 11), (1, 1, 1, 13, 17), 19)
    covered = {_word(fields(shaped) + offset) for offset in range(first, keys, 8)}
    return at if at.data < at.size and covered >= {11, 17, 19} else None
