"""The loop behind ``kernels.probe``, as LLVM IR."""

from __future__ import annotations

import random
from dataclasses import dataclass

from fusestep.kernels.table import ABSENT

#: Fingerprints with a meaning. Those of usable tensors are odd.
NONE, UNUSABLE, ASK_PYTHON = 0, 2, 4

#: The words of the context: four arrays with a word for each object, four Python objects, and a count.
ADDRESSES, FINGERPRINTS, DIGESTS, OBJECTS, PYTHON_NONE, TENSOR_CLASS, PARAMETER_CLASS, DICT_CLASS, COUNT = range(9)

_GETTERS = {
    **{"dim": "i64", "sizes": "ptr", "strides": "ptr", "dtype": "i32", "device_type": "i32", "device_index": "i32"},
    **{"storage_offset": "i64", "storage_size": "i64", "data_ptr": "i64"},
}
TORCH_FUNCTIONS = (*(f"aoti_torch_get_{name}" for name in _GETTERS), "aoti_torch_dtype_element_size")
_PYTHON_DECLARATIONS = {
    "PyList_Size": "i64 @PyList_Size(ptr)",
    "PyList_GetItem": "ptr @PyList_GetItem(ptr, i64)",
    "PyTuple_Size": "i64 @PyTuple_Size(ptr)",
    "PyTuple_GetItem": "ptr @PyTuple_GetItem(ptr, i64)",
    "PyDict_GetItem": "ptr @PyDict_GetItem(ptr, ptr)",
    "PyType_IsSubtype": "i32 @PyType_IsSubtype(ptr, ptr)",
}
PYTHON_FUNCTIONS = tuple(_PYTHON_DECLARATIONS)

#: torch keeps the sizes and strides of up to this many axes inside the tensor's own object.
_INLINE_AXES = 5


@dataclass(frozen=True)
class Offsets:
    """Where things are in this build of Python and torch, in bytes."""

    #: In a Python object: its type. In a Python tensor: the pointer to its C++ object.
    type: int
    handle: int
    #: In that object: the first field (the pointer to its storage) and the last (its dispatch keys).
    storage: int
    keys: int
    #: In the storage: the address of the data, and, further on, its size.
    data: int
    size: int


def probe_source(at: Offsets, plain: int, lazy: int) -> str:
    """A tensor with dispatch keys beyond ``plain`` and ``lazy`` (conjugate, negative) is left for Python."""
    declarations = [
        *(f"i32 @aoti_torch_get_{name}(ptr, ptr)" for name in _GETTERS),
        "i64 @aoti_torch_dtype_element_size(i32)",
        "void @llvm.prefetch.p0(ptr, i32, i32, i32)",
        *_PYTHON_DECLARATIONS.values(),
    ]
    parts = [
        _HELPERS,
        _handle(at),
        _warm_dict(at),
        _COLLECT,
        _warm(at),
        _digest(at),
        _describe(lazy),
        _look(at, plain | lazy),
        _PROBE,
    ]
    return "\n".join([*(f"declare {line}" for line in declarations), *parts])


_HELPERS = """
define internal ptr @word(ptr %base, i64 %index) {
  %at = getelementptr ptr, ptr %base, i64 %index
  %word = load ptr, ptr %at
  ret ptr %word
}

define internal ptr @entry(ptr %context, i64 %array, i64 %index) {
  %base = call ptr @word(ptr %context, i64 %array)
  %at = getelementptr i64, ptr %base, i64 %index
  ret ptr %at
}

; The two halves of a 128-bit product, combined.
define internal i64 @fold(i64 %a, i64 %b) {
  %a.wide = zext i64 %a to i128
  %b.wide = zext i64 %b to i128
  %product = mul i128 %a.wide, %b.wide
  %shifted = lshr i128 %product, 64
  %both = xor i128 %product, %shifted
  %folded = trunc i128 %both to i64
  ret i64 %folded
}

define internal i64 @mix(i64 %hash, i64 %word) {
  %joined = xor i64 %hash, %word
  %spread = mul i64 %joined, -7046029254386353131
  %high = lshr i64 %spread, 29
  %mixed = xor i64 %spread, %high
  ret i64 %mixed
}
"""


def _handle(at: Offsets) -> str:
    return f"""
; An object's handle for torch's interface, or null if it is no tensor.
define internal ptr @handle(ptr %context, i64 %index) {{
entry:
  %objects = call ptr @word(ptr %context, i64 {OBJECTS})
  %object = call ptr @word(ptr %objects, i64 %index)
  %inside = getelementptr i8, ptr %object, i64 {at.handle}
  %type = call ptr @word(ptr %object, i64 {at.type // 8})
  %class = call ptr @word(ptr %context, i64 {TENSOR_CLASS})
  %parameter = call ptr @word(ptr %context, i64 {PARAMETER_CLASS})
  %is_class = icmp eq ptr %type, %class
  %is_parameter = icmp eq ptr %type, %parameter
  %is_usual = or i1 %is_class, %is_parameter
  br i1 %is_usual, label %usual, label %unusual
usual:
  ret ptr %inside
unusual:
  %subtype = call i32 @PyType_IsSubtype(ptr %type, ptr %class)
  %is_tensor = icmp ne i32 %subtype, 0
  %tensor = select i1 %is_tensor, ptr %inside, ptr null
  ret ptr %tensor
}}
"""


def _warm_dict(at: Offsets) -> str:
    return f"""
; Asks for the table of a dict that comes soon. Where CPython keeps it is a guess, which a prefetch may be.
define internal void @warm_dict(ptr %holders, i64 %index, i64 %count, ptr %context) {{
entry:
  %soon = add i64 %index, 6
  %exists = icmp slt i64 %soon, %count
  br i1 %exists, label %ahead, label %done
ahead:
  %held = call ptr @PyList_GetItem(ptr %holders, i64 %soon)
  %type = call ptr @word(ptr %held, i64 {at.type // 8})
  %class = call ptr @word(ptr %context, i64 {DICT_CLASS})
  %is_dict = icmp eq ptr %type, %class
  br i1 %is_dict, label %dict, label %done
dict:
  %table = call ptr @word(ptr %held, i64 {dict.__basicsize__ // 8 - 2})
{_prefetch("table", 0, 112)}
  br label %done
done:
  ret void
}}
"""


_COLLECT = f"""
; Lists the objects: each holder itself, or its values under a tuple of keys. A missing one is None.
define internal void @collect(ptr %holders, ptr %keys, ptr %context) {{
entry:
  %none = call ptr @word(ptr %context, i64 {PYTHON_NONE})
  %count = call i64 @PyList_Size(ptr %holders)
  br label %test
test:
  %index = phi i64 [0, %entry], [%index.next, %next]
  %filled = phi i64 [0, %entry], [%filled.next, %next]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %holder, label %done
holder:
  call void @warm_dict(ptr %holders, i64 %index, i64 %count, ptr %context)
  %held = call ptr @PyList_GetItem(ptr %holders, i64 %index)
  %tuple = call ptr @PyList_GetItem(ptr %keys, i64 %index)
  %is_plain = icmp eq ptr %tuple, %none
  br i1 %is_plain, label %itself, label %dict
itself:
  %own.at = call ptr @entry(ptr %context, i64 {OBJECTS}, i64 %filled)
  store ptr %held, ptr %own.at
  br label %next
dict:
  %length = call i64 @PyTuple_Size(ptr %tuple)
  br label %lookup
lookup:
  %position = phi i64 [0, %dict], [%position.next, %lookup]
  %key = call ptr @PyTuple_GetItem(ptr %tuple, i64 %position)
  %found = call ptr @PyDict_GetItem(ptr %held, ptr %key)
  %is_missing = icmp eq ptr %found, null
  %value = select i1 %is_missing, ptr %none, ptr %found
  %place = add i64 %filled, %position
  %value.at = call ptr @entry(ptr %context, i64 {OBJECTS}, i64 %place)
  store ptr %value, ptr %value.at
  %position.next = add i64 %position, 1
  %more_keys = icmp slt i64 %position.next, %length
  br i1 %more_keys, label %lookup, label %next
next:
  %added = phi i64 [1, %itself], [%length, %lookup]
  %filled.next = add i64 %filled, %added
  %index.next = add i64 %index, 1
  br label %test
done:
  ret void
}}
"""


def _prefetch(name: str, first: int, last: int) -> str:
    return "\n".join(
        f"  %{name}.{offset} = getelementptr i8, ptr %{name}, i64 {offset}\n"
        f"  call void @llvm.prefetch.p0(ptr %{name}.{offset}, i32 0, i32 3, i32 1)"
        for offset in (*range(first, last, 64), last)
    )


def _warm(at: Offsets) -> str:
    return f"""
; After a backward pass none of these objects is in cache, and each is found through the one before.
; So the loop asks for one level at each distance ahead: the Python object, the tensor, its storage.
define internal void @warm(ptr %context, i64 %index, i64 %count) {{
entry:
  %far = add i64 %index, 24
  %exists = icmp slt i64 %far, %count
  br i1 %exists, label %ahead, label %done
ahead:
  %objects = call ptr @word(ptr %context, i64 {OBJECTS})
  %object = call ptr @word(ptr %objects, i64 %far)
{_prefetch("object", at.type, at.handle)}
  %middle = add i64 %index, 16
  %middle.tensor = call ptr @handle(ptr %context, i64 %middle)
  %near = add i64 %index, 8
  %near.tensor = call ptr @handle(ptr %context, i64 %near)
  %middle.ok = icmp ne ptr %middle.tensor, null
  %near.ok = icmp ne ptr %near.tensor, null
  %both = and i1 %middle.ok, %near.ok
  br i1 %both, label %tensors, label %done
tensors:
  %fields = load ptr, ptr %middle.tensor
{_prefetch("fields", at.storage, at.keys)}
  %near.fields = load ptr, ptr %near.tensor
  %storage = call ptr @word(ptr %near.fields, i64 {at.storage // 8})
{_prefetch("storage", at.data, at.size)}
  ; The next field leads to the gradient, which the caller reads afterwards.
  %autograd = call ptr @word(ptr %near.fields, i64 {at.storage // 8 + 1})
{_prefetch("autograd", 0, 56)}
  br label %done
done:
  ret void
}}
"""


def _digest(at: Offsets) -> str:
    words = [("fields", offset) for offset in range(at.storage, at.keys + 8, 8)]
    words += [("storage", offset) for offset in range(at.data, at.size + 8, 8)]
    words += words[:1] * (len(words) % 2)
    salts = random.Random(0)
    loads = [
        f"  %at.{i} = getelementptr i8, ptr %{base}, i64 {offset}\n"
        f"  %word.{i} = load i64, ptr %at.{i}\n"
        f"  %salted.{i} = xor i64 %word.{i}, {salts.getrandbits(63)}"
        for i, (base, offset) in enumerate(words)
    ]
    sums = [
        f"  %term.{i} = call i64 @fold(i64 %salted.{2 * i}, i64 %salted.{2 * i + 1})\n"
        f"  %sum.{i + 1} = add i64 %sum.{i}, %term.{i}"
        for i in range(len(words) // 2)
    ]
    terms = "\n".join(loads + sums)
    return f"""
; A hash of the bytes that describe a tensor and its storage, whatever each of them means. Never zero.
define internal i64 @digest(ptr %fields, ptr %storage) {{
  %sum.0 = add i64 0, 0
{terms}
  %odd = or i64 %sum.{len(sums)}, 1
  ret i64 %odd
}}
"""


def _describe(lazy: int) -> str:
    reads = "\n".join(
        f"  %{name}.failed = call i32 @aoti_torch_get_{name}(ptr %tensor, ptr %scratch)\n"
        f"  %{name} = load {kind}, ptr %scratch\n"
        f"  %failed.{i + 1} = or i32 %failed.{i}, %{name}.failed"
        for i, (name, kind) in enumerate(_GETTERS.items())
    )
    return f"""
; Asks torch about a plain tensor. Stores its address and number of axes, and returns its fingerprint.
define internal i64 @describe(ptr %tensor, i64 %keys, ptr %address, ptr %axes) {{
entry:
  %scratch = alloca i64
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
  store i64 %dim, ptr %axes
  %doubled = shl i64 %hash, 1
  %odd = or i64 %doubled, 1
  ret i64 %odd
unusable:
  ret i64 {UNUSABLE}
ask:
  ret i64 {ASK_PYTHON}
}}
"""


def _look(at: Offsets, known_keys: int) -> str:
    return f"""
; Brings one object's words up to date, and returns its fingerprint. While the bytes behind a tensor
; are the same, so are torch's answers, and it is not asked again.
define internal i64 @look(ptr %context, i64 %index) {{
entry:
  %axes = alloca i64
  %address = call ptr @entry(ptr %context, i64 {ADDRESSES}, i64 %index)
  %print = call ptr @entry(ptr %context, i64 {FINGERPRINTS}, i64 %index)
  %remembered = call ptr @entry(ptr %context, i64 {DIGESTS}, i64 %index)
  %tensor = call ptr @handle(ptr %context, i64 %index)
  %is_tensor = icmp ne ptr %tensor, null
  br i1 %is_tensor, label %classify, label %other
other:
  %object.at = call ptr @entry(ptr %context, i64 {OBJECTS}, i64 %index)
  %object = load ptr, ptr %object.at
  %none = call ptr @word(ptr %context, i64 {PYTHON_NONE})
  %is_none = icmp eq ptr %object, %none
  %other.address = select i1 %is_none, i64 {ABSENT}, i64 0
  %other.print = select i1 %is_none, i64 {NONE}, i64 {UNUSABLE}
  store i64 %other.address, ptr %address
  br label %finish
classify:
  %fields = load ptr, ptr %tensor
  %keys.at = getelementptr i8, ptr %fields, i64 {at.keys}
  %keys = load i64, ptr %keys.at
  %storage = call ptr @word(ptr %fields, i64 {at.storage // 8})
  %unknown = and i64 %keys, {~known_keys}
  %is_known = icmp eq i64 %unknown, 0
  %is_stored = icmp ne ptr %storage, null
  %is_plain = and i1 %is_known, %is_stored
  br i1 %is_plain, label %compare, label %finish
compare:
  %now = call i64 @digest(ptr %fields, ptr %storage)
  %before = load i64, ptr %remembered
  %is_same = icmp eq i64 %now, %before
  br i1 %is_same, label %same, label %changed
same:
  %kept = load i64, ptr %print
  ret i64 %kept
changed:
  store i64 0, ptr %address
  store i64 {_INLINE_AXES + 1}, ptr %axes
  %described = call i64 @describe(ptr %tensor, i64 %keys, ptr %address, ptr %axes)
  ; Taken again, since asking for the address ends a copy-on-write.
  %after = call i64 @digest(ptr %fields, ptr %storage)
  %rank = load i64, ptr %axes
  %is_covered = icmp sle i64 %rank, {_INLINE_AXES}
  %digest = select i1 %is_covered, i64 %after, i64 0
  br label %finish
finish:
  %result = phi i64 [%other.print, %other], [{ASK_PYTHON}, %classify], [%described, %changed]
  %remember = phi i64 [0, %other], [0, %classify], [%digest, %changed]
  store i64 %result, ptr %print
  store i64 %remember, ptr %remembered
  ret i64 %result
}}
"""


_PROBE = f"""
; Returns how many objects are left for Python.
define i64 @probe(ptr %holders, ptr %keys, ptr %context) {{
entry:
  call void @collect(ptr %holders, ptr %keys, ptr %context)
  %count.at = getelementptr i64, ptr %context, i64 {COUNT}
  %count = load i64, ptr %count.at
  br label %test
test:
  %index = phi i64 [0, %entry], [%index.next, %body]
  %left = phi i64 [0, %entry], [%left.next, %body]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %body, label %done
body:
  call void @warm(ptr %context, i64 %index, i64 %count)
  %print = call i64 @look(ptr %context, i64 %index)
  %asks = icmp eq i64 %print, {ASK_PYTHON}
  %one = zext i1 %asks to i64
  %left.next = add i64 %left, %one
  %index.next = add i64 %index, 1
  br label %test
done:
  ret i64 %left
}}
"""
