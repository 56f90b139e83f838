"""The loop behind ``kernels.probe``, as LLVM IR."""

from __future__ import annotations

from fusestep.kernels.table import ABSENT

#: Fingerprints with a meaning. Those of usable tensors are odd.
NONE, UNUSABLE, ASK_PYTHON = 0, 2, 4

_GETTERS = (
    *("dim", "sizes", "strides", "dtype", "device_type", "device_index"),
    *("storage_offset", "storage_size", "data_ptr"),
)
TORCH_FUNCTIONS = (*(f"aoti_torch_get_{name}" for name in _GETTERS), "aoti_torch_dtype_element_size")
PYTHON_FUNCTIONS = ("PyList_GetItem", "PyObject_Type", "PyType_IsSubtype", "Py_DecRef")


def _prefetch(name: str, size: int) -> str:
    return "\n".join(
        f"  %{name}.{offset} = getelementptr i8, ptr %{name}, i64 {offset}\n"
        f"  call void @llvm.prefetch.p0(ptr %{name}.{offset}, i32 0, i32 3, i32 1)"
        for offset in (*range(0, size - 8, 64), size - 8)
    )


def probe_source(handle: int, keys: int, storage: int, plain: int, lazy: int) -> str:
    """``handle`` is where a Python tensor points to its C++ object, and ``keys`` and ``storage`` are
    offsets in that. A tensor with dispatch keys beyond ``plain`` and ``lazy`` is left for Python.
    """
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
{_prefetch("middle.implementation", keys + 8)}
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
  ret i64 {ASK_PYTHON}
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
  %asks = icmp eq i64 %print, {ASK_PYTHON}
  %one = zext i1 %asks to i64
  %left.next = add i64 %left, %one
  %index.next = add i64 %index, 1
  br label %test
done:
  ret i64 %left
}}
"""
