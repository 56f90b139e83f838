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
from fusestep.kernels.table import ABSENT

Words = npt.NDArray[np.int64]

#: Fingerprints with a meaning. Those of usable tensors are odd.
NONE, UNUSABLE, _ASK_PYTHON = 0, 2, 4

_GETTERS = (
    *("dim", "sizes", "strides", "dtype", "device_type", "device_index"),
    *("storage_offset", "storage_size", "data_ptr"),
)
_TORCH_FUNCTIONS = (*(f"aoti_torch_get_{name}" for name in _GETTERS), "aoti_torch_dtype_element_size")
_PYTHON_FUNCTIONS = ("PyList_GetItem", "PyObject_Type", "PyType_IsSubtype", "Py_DecRef")
#: The least that the C++ object behind a tensor occupies.
_IMPLEMENTATION_BYTES = 176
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
        for index in np.flatnonzero(words[1] == _ASK_PYTHON):
            words[:, index] = describe(objects[index])
    return words[0], words[1]


def describe(item: Any) -> tuple[int, int]:
    """``probe`` for one object, in Python. Its fingerprints are not those of the native loop."""
    if item is None:
        return ABSENT, NONE
    if not isinstance(item, torch.Tensor) or not is_strided(item) or missing_bytes(item):
        return 0, UNUSABLE
    form = (item.dtype, item.device, item.shape, item.stride(), item.is_conj(), item.is_neg())
    # Hashing the text avoids the small, regular collisions of integer hashes.
    return item.data_ptr(), hash(repr(form)) | 1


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
    found = {name: _torch.native_symbol(name) for name in _TORCH_FUNCTIONS}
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

    for name in _PYTHON_FUNCTIONS:
        symbols[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    plain = _torch.dispatch_bits(real) | _torch.cuda_dispatch_bits()
    lazy = (_torch.dispatch_bits(samples[1]) | _torch.dispatch_bits(samples[2])) & ~plain
    library = jit.Library(_source(handle, keys, storage, plain, lazy), jit.host(), symbols)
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


def _prefetch(name: str, size: int) -> str:
    return "\n".join(
        f"  %{name}.{offset} = getelementptr i8, ptr %{name}, i64 {offset}\n"
        f"  call void @llvm.prefetch.p0(ptr %{name}.{offset}, i32 0, i32 3, i32 1)"
        for offset in (*range(0, size - 8, 64), size - 8)
    )


def _source(handle: int, keys: int, storage: int, plain: int, lazy: int) -> str:
    getters = "\n".join(f"declare i32 @aoti_torch_get_{name}(ptr, ptr)" for name in _GETTERS)
    kinds = {"dtype": "i32", "device_type": "i32", "device_index": "i32"}
    kinds |= dict.fromkeys(("sizes", "strides"), "ptr")
    reads = "\n".join(
        f"  %{name}.failed = call i32 @aoti_torch_get_{name}(ptr %tensor, ptr %scratch)\n"
        f"  %{name} = load {kinds.get(name, 'i64')}, ptr %scratch\n"
        f"  %failed.{i + 1} = or i32 %failed.{i}, %{name}.failed"
        for i, name in enumerate(_GETTERS)
    )
    return f"""
{getters}
declare i64 @aoti_torch_dtype_element_size(i32)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyObject_Type(ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare void @Py_DecRef(ptr)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define internal i64 @mix(i64 %hash, i64 %word) {{
  %joined = xor i64 %hash, %word
  %spread = mul i64 %joined, -7046029254386353131
  %high = lshr i64 %spread, 29
  %mixed = xor i64 %spread, %high
  ret i64 %mixed
}}

; The object's handle for torch's interface, or null if it is no tensor.
define internal ptr @handle(ptr %object, ptr %class) {{
  %type = call ptr @PyObject_Type(ptr %object)
  %subtype = call i32 @PyType_IsSubtype(ptr %type, ptr %class)
  call void @Py_DecRef(ptr %type)
  %is_tensor = icmp ne i32 %subtype, 0
  %inside = getelementptr i8, ptr %object, i64 {handle}
  %tensor = select i1 %is_tensor, ptr %inside, ptr null
  ret ptr %tensor
}}

; After a backward pass none of these objects is in cache, and each is found through the one before.
; So the loop asks for one level at each distance ahead: the Python object, the tensor, its storage.
define internal void @warm(ptr %list, i64 %index, i64 %count, ptr %class) {{
entry:
  %far = add i64 %index, 24
  %exists = icmp slt i64 %far, %count
  br i1 %exists, label %object, label %done
object:
  %far.object = call ptr @PyList_GetItem(ptr %list, i64 %far)
  call void @llvm.prefetch.p0(ptr %far.object, i32 0, i32 3, i32 1)
  %middle = add i64 %index, 16
  %middle.object = call ptr @PyList_GetItem(ptr %list, i64 %middle)
  %middle.tensor = call ptr @handle(ptr %middle.object, ptr %class)
  %near = add i64 %index, 8
  %near.object = call ptr @PyList_GetItem(ptr %list, i64 %near)
  %near.tensor = call ptr @handle(ptr %near.object, ptr %class)
  %middle.ok = icmp ne ptr %middle.tensor, null
  %near.ok = icmp ne ptr %near.tensor, null
  %both = and i1 %middle.ok, %near.ok
  br i1 %both, label %tensors, label %done
tensors:
  %middle.implementation = load ptr, ptr %middle.tensor
{_prefetch("middle.implementation", _IMPLEMENTATION_BYTES)}
  %near.implementation = load ptr, ptr %near.tensor
  %storage.at = getelementptr i8, ptr %near.implementation, i64 {storage}
  %storage = load ptr, ptr %storage.at
{_prefetch("storage", 96)}
  br label %done
done:
  ret void
}}

; Stores the object's address and returns its fingerprint.
define internal i64 @describe(ptr %object, ptr %address, ptr %none, ptr %class) {{
entry:
  %scratch = alloca i64
  store i64 {ABSENT}, ptr %address
  %is_none = icmp eq ptr %object, %none
  br i1 %is_none, label %absent, label %present
present:
  store i64 0, ptr %address
  %tensor = call ptr @handle(ptr %object, ptr %class)
  %is_tensor = icmp ne ptr %tensor, null
  br i1 %is_tensor, label %classify, label %unusable
classify:
  %implementation = load ptr, ptr %tensor
  %keys.at = getelementptr i8, ptr %implementation, i64 {keys}
  %keys = load i64, ptr %keys.at
  %unknown = and i64 %keys, {~(plain | lazy)}
  %is_plain = icmp eq i64 %unknown, 0
  br i1 %is_plain, label %read, label %ask
read:
  %failed.0 = add i32 0, 0
{reads}
  %answered = icmp eq i32 %failed.{len(_GETTERS)}, 0
  br i1 %answered, label %head, label %ask
head:
  %lazy = and i64 %keys, {lazy}
  %dtype.wide = sext i32 %dtype to i64
  %device_type.wide = sext i32 %device_type to i64
  %device_index.wide = sext i32 %device_index to i64
  %h1 = call i64 @mix(i64 2685821657736338717, i64 %lazy)
  %h2 = call i64 @mix(i64 %h1, i64 %dtype.wide)
  %h3 = call i64 @mix(i64 %h2, i64 %device_type.wide)
  %h4 = call i64 @mix(i64 %h3, i64 %device_index.wide)
  %h5 = call i64 @mix(i64 %h4, i64 %dim)
  br label %test
test:
  %axis = phi i64 [0, %head], [%axis.next, %body]
  %hash = phi i64 [%h5, %head], [%hash.next, %body]
  %last = phi i64 [%storage_offset, %head], [%last.next, %body]
  %empty = phi i1 [false, %head], [%empty.next, %body]
  %more = icmp slt i64 %axis, %dim
  br i1 %more, label %body, label %bounds
body:
  %size.at = getelementptr i64, ptr %sizes, i64 %axis
  %size = load i64, ptr %size.at
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.at
  %hash.half = call i64 @mix(i64 %hash, i64 %size)
  %hash.next = call i64 @mix(i64 %hash.half, i64 %stride)
  %steps = sub i64 %size, 1
  %reach = mul i64 %steps, %stride
  %last.next = add i64 %last, %reach
  %is_zero = icmp eq i64 %size, 0
  %empty.next = or i1 %empty, %is_zero
  %axis.next = add i64 %axis, 1
  br label %test
bounds:
  %width = call i64 @aoti_torch_dtype_element_size(i32 %dtype)
  %elements = add i64 %last, 1
  %needed = mul i64 %elements, %width
  %inside = icmp sle i64 %needed, %storage_size
  %fits = or i1 %inside, %empty
  br i1 %fits, label %usable, label %unusable
usable:
  store i64 %data_ptr, ptr %address
  %doubled = shl i64 %hash, 1
  %odd = or i64 %doubled, 1
  ret i64 %odd
absent:
  ret i64 {NONE}
unusable:
  ret i64 {UNUSABLE}
ask:
  ret i64 {_ASK_PYTHON}
}}

; Fills the addresses, then the fingerprints, and returns how many objects are left for Python.
define i64 @probe(ptr %list, i64 %count, ptr %words, ptr %known) {{
entry:
  %none = load ptr, ptr %known
  %class.at = getelementptr ptr, ptr %known, i64 1
  %class = load ptr, ptr %class.at
  %prints = getelementptr i64, ptr %words, i64 %count
  br label %test
test:
  %index = phi i64 [0, %entry], [%index.next, %body]
  %left = phi i64 [0, %entry], [%left.next, %body]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %body, label %done
body:
  call void @warm(ptr %list, i64 %index, i64 %count, ptr %class)
  %object = call ptr @PyList_GetItem(ptr %list, i64 %index)
  %address = getelementptr i64, ptr %words, i64 %index
  %print = call i64 @describe(ptr %object, ptr %address, ptr %none, ptr %class)
  %print.at = getelementptr i64, ptr %prints, i64 %index
  store i64 %print, ptr %print.at
  %asks = icmp eq i64 %print, {_ASK_PYTHON}
  %one = zext i1 %asks to i64
  %left.next = add i64 %left, %one
  %index.next = add i64 %index, 1
  br label %test
done:
  ret i64 %left
}}
"""
