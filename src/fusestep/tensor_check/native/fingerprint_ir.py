"""The LLVM IR that reads one tensor's address and fingerprint.

The fingerprint hashes the metadata that torch's getters return, so it is equal for tensors that are laid out alike.
"""

from __future__ import annotations

from fusestep.tensor_check.markers import ABSENT, ASK_PYTHON, NONE, UNUSABLE
from fusestep.tensor_check.native.layout import (
    ADDRESSES,
    FINGERPRINTS,
    OBJECTS,
    PARAM_COUNT,
    PYTHON_NONE,
    Offsets,
)

#: The stable ``aoti_torch_get_*`` functions that the scan calls, and the IR type of the result that each writes.
GETTERS = {
    **{"dim": "i64", "sizes": "ptr", "strides": "ptr", "dtype": "i32", "device_type": "i32", "device_index": "i32"},
    **{"storage_offset": "i64", "storage_size": "i64", "data_ptr": "i64"},
}


def fingerprint_source(offsets: Offsets, plain_keys: int, lazy_keys: int) -> str:
    """Return the IR of ``@scan_tensor`` and its helpers.

    ``plain_keys`` has the dispatch key bits of an ordinary CPU or CUDA tensor, and ``lazy_keys`` those of a conjugate
    or negative view. A tensor with any other bit is left to the Python scan.
    """
    return _fingerprint(lazy_keys) + _scan_tensor(offsets, plain_keys | lazy_keys)


def _fingerprint(lazy_keys: int) -> str:
    reads = "\n".join(
        f"  %{name}.failed = call i32 @aoti_torch_get_{name}(ptr %tensor, ptr %scratch)\n"
        f"  %{name} = load {ir_type}, ptr %scratch\n"
        f"  %failed.{i + 1} = or i32 %failed.{i}, %{name}.failed"
        for i, (name, ir_type) in enumerate(GETTERS.items())
    )
    return f"""
; Calls torch's getters on a plain tensor, stores its address, and returns its fingerprint.
; Stores nothing and returns UNUSABLE if it reaches past its storage, or ASK_PYTHON if a getter fails.
define internal i64 @fingerprint(ptr %tensor, i64 %keys, ptr %address) {{
entry:
  %scratch = alloca i64
  %failed.0 = add i32 0, 0
{reads}
  %answered = icmp eq i32 %failed.{len(GETTERS)}, 0
  br i1 %answered, label %head, label %ask
head:
  %lazy = and i64 %keys, {lazy_keys}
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
unusable:
  ret i64 {UNUSABLE}
ask:
  ret i64 {ASK_PYTHON}
}}
"""


def _scan_tensor(offsets: Offsets, known_keys: int) -> str:
    return f"""
; Updates one object's elements of the context's arrays, and returns its fingerprint.
define internal i64 @scan_tensor(ptr %context, i64 %index) {{
entry:
  %address = call ptr @element_at(ptr %context, i64 {ADDRESSES}, i64 %index)
  %fingerprint.at = call ptr @element_at(ptr %context, i64 {FINGERPRINTS}, i64 %index)
  %tensor = call ptr @tensor_handle(ptr %context, i64 %index)
  %is_tensor = icmp ne ptr %tensor, null
  br i1 %is_tensor, label %classify, label %other
other:
  %object.at = call ptr @element_at(ptr %context, i64 {OBJECTS}, i64 %index)
  %object = load ptr, ptr %object.at
  %none = call ptr @load_pointer(ptr %context, i64 {PYTHON_NONE})
  %param_count = call i64 @load_integer(ptr %context, i64 {PARAM_COUNT})
  %is_gradient = icmp slt i64 %index, %param_count
  %is_python_none = icmp eq ptr %object, %none
  %is_none = or i1 %is_gradient, %is_python_none
  %is_hidden = icmp eq ptr %object, null
  %other.address = select i1 %is_none, i64 {ABSENT}, i64 0
  %plain.fingerprint = select i1 %is_none, i64 {NONE}, i64 {UNUSABLE}
  %other.fingerprint = select i1 %is_hidden, i64 {ASK_PYTHON}, i64 %plain.fingerprint
  store i64 %other.address, ptr %address
  br label %finish
classify:
  %impl = load ptr, ptr %tensor
  %keys.at = getelementptr i8, ptr %impl, i64 {offsets.dispatch_keys}
  %keys = load i64, ptr %keys.at
  %storage = call ptr @load_pointer(ptr %impl, i64 {offsets.storage // 8})
  %unknown = and i64 %keys, {~known_keys}
  %is_known = icmp eq i64 %unknown, 0
  %is_stored = icmp ne ptr %storage, null
  %is_plain = and i1 %is_known, %is_stored
  br i1 %is_plain, label %plain, label %finish
plain:
  store i64 0, ptr %address
  %fingerprint = call i64 @fingerprint(ptr %tensor, i64 %keys, ptr %address)
  br label %finish
finish:
  %result = phi i64 [%other.fingerprint, %other], [{ASK_PYTHON}, %classify], [%fingerprint, %plain]
  store i64 %result, ptr %fingerprint.at
  ret i64 %result
}}
"""
