"""The LLVM IR that finds each tensor from the optimizer's Python objects, and prefetches what will be read next."""

from __future__ import annotations

from fusestep.tensor_check.native.layout import (
    DICT_CLASS,
    DTENSOR_CLASS,
    LOCAL_TENSOR_WORD,
    OBJECTS,
    PARAM_COUNT,
    PARAMETER_CLASS,
    PLACEMENT_WORD,
    PLACEMENTS,
    PYTHON_NONE,
    STATE_DICTS,
    TENSOR_CLASS,
    UNDEFINED_TENSOR,
    Offsets,
)


def traversal_source(offsets: Offsets) -> str:
    """Return the IR of ``@tensor_handle``, of the lookups in the optimizer's state, and of the prefetching."""
    return _tensor_handle(offsets) + _collect_state(offsets) + _prefetch_ahead(offsets) + _prefetch_dtensors(offsets)


def _tensor_handle(offsets: Offsets) -> str:
    return f"""
; Returns the handle that torch's getters take for the tensor at %index, or null if it is absent, is not a tensor, or is
; a gradient that only Python may read. For a DTensor, it stores the address of the spec in PLACEMENTS and returns the
; shard's handle. If the shard is not a plain tensor, it returns the DTensor's own, which is then left to Python.
define internal ptr @tensor_handle(ptr %context, i64 %index) {{
entry:
  %objects = call ptr @load_pointer(ptr %context, i64 {OBJECTS})
  %object = call ptr @load_pointer(ptr %objects, i64 %index)
  %handle = getelementptr i8, ptr %object, i64 {offsets.handle}
  %dtensor_class = call ptr @load_pointer(ptr %context, i64 {DTENSOR_CLASS})
  %placement.at = call ptr @element_at(ptr %context, i64 {PLACEMENTS}, i64 %index)
  store ptr null, ptr %placement.at
  %param_count = call i64 @load_integer(ptr %context, i64 {PARAM_COUNT})
  %is_gradient = icmp slt i64 %index, %param_count
  br i1 %is_gradient, label %gradient, label %python
gradient:
  %is_readable = icmp ne ptr %object, null
  br i1 %is_readable, label %owner, label %nothing
owner:
  %impl = load ptr, ptr %handle
  %autograd = call ptr @load_pointer(ptr %impl, i64 {offsets.autograd_meta // 8})
  %is_tracked = icmp ne ptr %autograd, null
  br i1 %is_tracked, label %read_grad, label %nothing
read_grad:
  %grad = getelementptr i8, ptr %autograd, i64 {offsets.grad}
  %grad.impl = load ptr, ptr %grad
  %undefined = call ptr @load_pointer(ptr %context, i64 {UNDEFINED_TENSOR})
  %is_defined = icmp ne ptr %grad.impl, %undefined
  br i1 %is_defined, label %defined, label %nothing
defined:
  %has_dtensors = icmp ne ptr %dtensor_class, null
  br i1 %has_dtensors, label %grad.python, label %bare
grad.python:
  %grad.object = call ptr @load_pointer(ptr %grad.impl, i64 {offsets.pyobject // 8})
  %has_object = icmp ne ptr %grad.object, null
  br i1 %has_object, label %grad.class, label %bare
grad.class:
  %grad.type = call ptr @load_pointer(ptr %grad.object, i64 {offsets.type // 8})
  %grad.is_dtensor = icmp eq ptr %grad.type, %dtensor_class
  br i1 %grad.is_dtensor, label %unwrap, label %bare
bare:
  ret ptr %grad
python:
  %type = call ptr @load_pointer(ptr %object, i64 {offsets.type // 8})
  %class = call ptr @load_pointer(ptr %context, i64 {TENSOR_CLASS})
  %parameter = call ptr @load_pointer(ptr %context, i64 {PARAMETER_CLASS})
  %is_class = icmp eq ptr %type, %class
  %is_parameter = icmp eq ptr %type, %parameter
  %is_usual = or i1 %is_class, %is_parameter
  br i1 %is_usual, label %tensor, label %unusual
unusual:
  %is_dtensor = icmp eq ptr %type, %dtensor_class
  br i1 %is_dtensor, label %unwrap, label %subclass
unwrap:
  %outer = phi ptr [%grad.object, %grad.class], [%object, %unusual]
  %outer.handle = phi ptr [%grad, %grad.class], [%handle, %unusual]
  %placement.word = call i64 @load_integer(ptr %context, i64 {PLACEMENT_WORD})
  %placement = call ptr @load_pointer(ptr %outer, i64 %placement.word)
  store ptr %placement, ptr %placement.at
  %local.word = call i64 @load_integer(ptr %context, i64 {LOCAL_TENSOR_WORD})
  %local = call ptr @load_pointer(ptr %outer, i64 %local.word)
  %has_local = icmp ne ptr %local, null
  br i1 %has_local, label %local.class, label %no_local
local.class:
  %local.type = call ptr @load_pointer(ptr %local, i64 {offsets.type // 8})
  %plain = call ptr @load_pointer(ptr %context, i64 {TENSOR_CLASS})
  %is_plain = icmp eq ptr %local.type, %plain
  %local.handle = getelementptr i8, ptr %local, i64 {offsets.handle}
  %result = select i1 %is_plain, ptr %local.handle, ptr %outer.handle
  ret ptr %result
no_local:
  ret ptr %outer.handle
subclass:
  %subtype = call i32 @PyType_IsSubtype(ptr %type, ptr %class)
  %is_tensor = icmp ne i32 %subtype, 0
  br i1 %is_tensor, label %tensor, label %nothing
tensor:
  ret ptr %handle
nothing:
  ret ptr null
}}
"""


def _collect_state(offsets: Offsets) -> str:
    return f"""
; Fills STATE_DICTS in one walk over the optimizer's state. Returns false unless every parameter is there, in order.
define internal i1 @find_state_dicts(ptr %state, ptr %context, i64 %count) {{
entry:
  %cursor = alloca i64
  %key.at = alloca ptr
  %value.at = alloca ptr
  store i64 0, ptr %cursor
  br label %test
test:
  %found = phi i64 [0, %entry], [%found.next, %compare]
  %more = icmp slt i64 %found, %count
  br i1 %more, label %next, label %done
next:
  %advanced = call i32 @PyDict_Next(ptr %state, ptr %cursor, ptr %key.at, ptr %value.at)
  %has_item = icmp ne i32 %advanced, 0
  br i1 %has_item, label %compare, label %done
compare:
  %key = load ptr, ptr %key.at
  %value = load ptr, ptr %value.at
{_prefetch("value", offsets.type, dict.__basicsize__ - 8)}
  %state_dict.at = call ptr @element_at(ptr %context, i64 {STATE_DICTS}, i64 %found)
  store ptr %value, ptr %state_dict.at
  %object.index = add i64 %count, %found
  %parameter.at = call ptr @element_at(ptr %context, i64 {OBJECTS}, i64 %object.index)
  %parameter = load ptr, ptr %parameter.at
  %is_wanted = icmp eq ptr %key, %parameter
  %one = zext i1 %is_wanted to i64
  %found.next = add i64 %found, %one
  br label %test
done:
  %all = icmp eq i64 %found, %count
  ret i1 %all
}}

; Prefetches the key table of the state dict six places ahead. Which word of a dict points to that table is a guess,
; but a prefetch of a wrong address does no harm.
define internal void @prefetch_state_dict(ptr %context, i64 %index, i64 %count) {{
entry:
  %soon = add i64 %index, 6
  %exists = icmp slt i64 %soon, %count
  br i1 %exists, label %ahead, label %done
ahead:
  %state_dicts = call ptr @load_pointer(ptr %context, i64 {STATE_DICTS})
  %state_dict = call ptr @load_pointer(ptr %state_dicts, i64 %soon)
  %type = call ptr @load_pointer(ptr %state_dict, i64 {offsets.type // 8})
  %class = call ptr @load_pointer(ptr %context, i64 {DICT_CLASS})
  %is_dict = icmp eq ptr %type, %class
  br i1 %is_dict, label %dict, label %done
dict:
  %table = call ptr @load_pointer(ptr %state_dict, i64 {dict.__basicsize__ // 8 - 2})
{_prefetch("table", 0, 112)}
  br label %done
done:
  ret void
}}

; Looks up each parameter's tuple of keys in its state dict, and stores the values in OBJECTS. A missing value is None.
define internal void @collect_state(ptr %keys, ptr %context, i64 %count) {{
entry:
  %none = call ptr @load_pointer(ptr %context, i64 {PYTHON_NONE})
  %state_dicts = call ptr @load_pointer(ptr %context, i64 {STATE_DICTS})
  %first = mul i64 %count, 2
  br label %test
test:
  %index = phi i64 [0, %entry], [%index.next, %next]
  %filled = phi i64 [%first, %entry], [%filled.next, %next]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %dict, label %done
dict:
  call void @prefetch_state_dict(ptr %context, i64 %index, i64 %count)
  %state_dict = call ptr @load_pointer(ptr %state_dicts, i64 %index)
  %tuple = call ptr @PyList_GetItem(ptr %keys, i64 %index)
  %length = call i64 @PyTuple_Size(ptr %tuple)
  br label %lookup
lookup:
  %position = phi i64 [0, %dict], [%position.next, %lookup]
  %key = call ptr @PyTuple_GetItem(ptr %tuple, i64 %position)
  %found = call ptr @PyDict_GetItem(ptr %state_dict, ptr %key)
  %is_missing = icmp eq ptr %found, null
  %value = select i1 %is_missing, ptr %none, ptr %found
  %object.index = add i64 %filled, %position
  %value.at = call ptr @element_at(ptr %context, i64 {OBJECTS}, i64 %object.index)
  store ptr %value, ptr %value.at
  %position.next = add i64 %position, 1
  %more_keys = icmp slt i64 %position.next, %length
  br i1 %more_keys, label %lookup, label %next
next:
  %filled.next = add i64 %filled, %length
  %index.next = add i64 %index, 1
  br label %test
done:
  ret void
}}
"""


def _prefetch(name: str, first: int, last: int) -> str:
    """Return IR that prefetches the cache lines from byte ``first`` to byte ``last`` of the pointer ``%name``."""
    return "\n".join(
        f"  %{name}.{offset} = getelementptr i8, ptr %{name}, i64 {offset}\n"
        f"  call void @llvm.prefetch.p0(ptr %{name}.{offset}, i32 0, i32 3, i32 1)"
        for offset in (*range(first, last, 64), last)
    )


def _prefetch_ahead(offsets: Offsets) -> str:
    return f"""
; After a backward pass, a tensor's objects are not in cache, and each is found through the one before. So this
; prefetches one link at each distance: the Python object 24 tensors ahead, the TensorImpl 16 ahead, and the StorageImpl
; and AutogradMeta 8 ahead. The scan goes backwards, so ahead means a lower index.
define internal void @prefetch_ahead(ptr %context, i64 %index) {{
entry:
  %far = sub i64 %index, 24
  %exists = icmp sge i64 %far, 0
  br i1 %exists, label %ahead, label %done
ahead:
  %objects = call ptr @load_pointer(ptr %context, i64 {OBJECTS})
  %object = call ptr @load_pointer(ptr %objects, i64 %far)
{_prefetch("object", offsets.type, offsets.handle)}
  %middle = sub i64 %index, 16
  %middle.tensor = call ptr @tensor_handle(ptr %context, i64 %middle)
  %near = sub i64 %index, 8
  %near.tensor = call ptr @tensor_handle(ptr %context, i64 %near)
  %middle.ok = icmp ne ptr %middle.tensor, null
  %near.ok = icmp ne ptr %near.tensor, null
  %both = and i1 %middle.ok, %near.ok
  br i1 %both, label %tensors, label %done
tensors:
  %impl = load ptr, ptr %middle.tensor
{_prefetch("impl", offsets.storage, offsets.dispatch_keys)}
  %near.impl = load ptr, ptr %near.tensor
  %storage = call ptr @load_pointer(ptr %near.impl, i64 {offsets.storage // 8})
{_prefetch("storage", 0, 56)}
  %autograd = call ptr @load_pointer(ptr %near.impl, i64 {offsets.autograd_meta // 8})
{_prefetch("autograd", offsets.grad, offsets.grad)}
  br label %done
done:
  ret void
}}
"""


def _prefetch_dtensors(offsets: Offsets) -> str:
    # The pointers that lead from a parameter's Python object to its gradient's. Only going further needs a class check.
    chain = [offsets.handle, offsets.autograd_meta, offsets.grad, offsets.pyobject]
    links = "\n".join(
        f"""link.{level}:
  %more.{level} = icmp ugt i64 %depth, {level}
  br i1 %more.{level}, label %follow.{level}, label %fetch.{level}
fetch.{level}:
{_prefetch(f"at.{level}", offset, offset)}
  ret void
follow.{level}:
  %at.{level + 1} = call ptr @load_pointer(ptr %at.{level}, i64 {offset // 8})
  %exists.{level} = icmp ne ptr %at.{level + 1}, null
  br i1 %exists.{level}, label %link.{level + 1}, label %done"""
        for level, offset in enumerate(chain)
    )
    last = len(chain)
    return f"""
; Prefetches a DTensor's Python object. With %fetch_local, it expects that to be in cache, and prefetches the shard's.
define internal void @prefetch_dtensor(ptr %context, ptr %object, i1 %fetch_local) {{
entry:
  %local.word = call i64 @load_integer(ptr %context, i64 {LOCAL_TENSOR_WORD})
  br i1 %fetch_local, label %class, label %outer
outer:
  %slot = getelementptr ptr, ptr %object, i64 %local.word
{_prefetch("object", offsets.type, offsets.type)}
{_prefetch("slot", 0, 0)}
  ret void
class:
  %type = call ptr @load_pointer(ptr %object, i64 {offsets.type // 8})
  %dtensor_class = call ptr @load_pointer(ptr %context, i64 {DTENSOR_CLASS})
  %is_dtensor = icmp eq ptr %type, %dtensor_class
  br i1 %is_dtensor, label %open, label %done
open:
  %local = call ptr @load_pointer(ptr %object, i64 %local.word)
{_prefetch("local", offsets.type, offsets.handle)}
  br label %done
done:
  ret void
}}

; Follows %depth pointers from a parameter towards its gradient's shard, and prefetches the next one.
define internal void @prefetch_gradient(ptr %context, ptr %at.0, i64 %depth) {{
entry:
  %is_readable = icmp ne ptr %at.0, null
  br i1 %is_readable, label %link.0, label %done
{links}
link.{last}:
  %fetch_local = icmp ugt i64 %depth, {last}
  call void @prefetch_dtensor(ptr %context, ptr %at.{last}, i1 %fetch_local)
  br label %done
done:
  ret void
}}

; DTensors make the chains of pointers too long for @prefetch_ahead. So before the scan, this sweeps over the tensors
; several times, and prefetches one more link of each chain in each sweep.
define internal void @prefetch_dtensors(ptr %context, i64 %param_count, i64 %tensor_count) {{
entry:
  %objects = call ptr @load_pointer(ptr %context, i64 {OBJECTS})
  %dtensor_class = call ptr @load_pointer(ptr %context, i64 {DTENSOR_CLASS})
  %has_dtensors = icmp ne ptr %dtensor_class, null
  br i1 %has_dtensors, label %pass, label %done
pass:
  %depth = phi i64 [0, %entry], [%depth.next, %passed]
  %for_all = icmp ult i64 %depth, 2
  %count = select i1 %for_all, i64 %tensor_count, i64 %param_count
  br label %item
item:
  %index = phi i64 [0, %pass], [%index.next, %next]
  %object = call ptr @load_pointer(ptr %objects, i64 %index)
  %is_gradient = icmp slt i64 %index, %param_count
  br i1 %is_gradient, label %gradient, label %python
gradient:
  call void @prefetch_gradient(ptr %context, ptr %object, i64 %depth)
  br label %next
python:
  %fetch_local = icmp ne i64 %depth, 0
  call void @prefetch_dtensor(ptr %context, ptr %object, i1 %fetch_local)
  br label %next
next:
  %index.next = add i64 %index, 1
  %more = icmp slt i64 %index.next, %count
  br i1 %more, label %item, label %passed
passed:
  %depth.next = add i64 %depth, 1
  %again = icmp ule i64 %depth.next, {last + 1}
  br i1 %again, label %pass, label %done
done:
  ret void
}}
"""
