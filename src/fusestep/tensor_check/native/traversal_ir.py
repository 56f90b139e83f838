"""Reaching each tensor from the optimizer's Python objects, ahead of time where that helps."""

from __future__ import annotations

from fusestep.tensor_check.native.layout import (
    DICT_CLASS,
    HISTORIES,
    INNER_WORD,
    OBJECTS,
    PARAMETER_CLASS,
    PARAMETERS,
    PLACEMENT_WORD,
    PLACEMENTS,
    PYTHON_NONE,
    TENSOR_CLASS,
    UNDEFINED,
    WRAPPER_CLASS,
    Offsets,
)


def finding(at: Offsets) -> str:
    """``handle``, ``find_histories``, ``collect``, ``warm`` and ``warm_wrappers``."""
    return _handle(at) + _collect(at) + _warm(at) + _warm_wrappers(at)


def _handle(at: Offsets) -> str:
    return f"""
; A tensor's handle for torch's interface, or null if there is no such tensor. For a wrapper it is
; that of the tensor inside, and the placement is noted.
define internal ptr @handle(ptr %context, i64 %index) {{
entry:
  %objects = call ptr @word(ptr %context, i64 {OBJECTS})
  %object = call ptr @word(ptr %objects, i64 %index)
  %inside = getelementptr i8, ptr %object, i64 {at.handle}
  %wrapper = call ptr @word(ptr %context, i64 {WRAPPER_CLASS})
  %placement.at = call ptr @entry(ptr %context, i64 {PLACEMENTS}, i64 %index)
  store ptr null, ptr %placement.at
  %parameters = call i64 @number(ptr %context, i64 {PARAMETERS})
  %is_gradient = icmp slt i64 %index, %parameters
  br i1 %is_gradient, label %gradient, label %python
gradient:
  %is_readable = icmp ne ptr %object, null
  br i1 %is_readable, label %owner, label %nothing
owner:
  %fields = load ptr, ptr %inside
  %autograd = call ptr @word(ptr %fields, i64 {at.autograd // 8})
  %is_tracked = icmp ne ptr %autograd, null
  br i1 %is_tracked, label %record, label %nothing
record:
  %grad = getelementptr i8, ptr %autograd, i64 {at.grad}
  %grad.fields = load ptr, ptr %grad
  %undefined = call ptr @word(ptr %context, i64 {UNDEFINED})
  %is_defined = icmp ne ptr %grad.fields, %undefined
  br i1 %is_defined, label %defined, label %nothing
defined:
  %has_wrappers = icmp ne ptr %wrapper, null
  br i1 %has_wrappers, label %grad.python, label %bare
grad.python:
  %grad.object = call ptr @word(ptr %grad.fields, i64 {at.python // 8})
  %has_object = icmp ne ptr %grad.object, null
  br i1 %has_object, label %grad.class, label %bare
grad.class:
  %grad.type = call ptr @word(ptr %grad.object, i64 {at.type // 8})
  %grad.is_wrapper = icmp eq ptr %grad.type, %wrapper
  br i1 %grad.is_wrapper, label %unwrap, label %bare
bare:
  ret ptr %grad
python:
  %type = call ptr @word(ptr %object, i64 {at.type // 8})
  %class = call ptr @word(ptr %context, i64 {TENSOR_CLASS})
  %parameter = call ptr @word(ptr %context, i64 {PARAMETER_CLASS})
  %is_class = icmp eq ptr %type, %class
  %is_parameter = icmp eq ptr %type, %parameter
  %is_usual = or i1 %is_class, %is_parameter
  br i1 %is_usual, label %tensor, label %unusual
unusual:
  %is_wrapper = icmp eq ptr %type, %wrapper
  br i1 %is_wrapper, label %unwrap, label %subclass
unwrap:
  %outer = phi ptr [%grad.object, %grad.class], [%object, %unusual]
  %whole = phi ptr [%grad, %grad.class], [%inside, %unusual]
  %placement.word = call i64 @number(ptr %context, i64 {PLACEMENT_WORD})
  %placement = call ptr @word(ptr %outer, i64 %placement.word)
  store ptr %placement, ptr %placement.at
  %inner.word = call i64 @number(ptr %context, i64 {INNER_WORD})
  %inner = call ptr @word(ptr %outer, i64 %inner.word)
  %has_inner = icmp ne ptr %inner, null
  br i1 %has_inner, label %inner.class, label %closed
inner.class:
  %inner.type = call ptr @word(ptr %inner, i64 {at.type // 8})
  %plain = call ptr @word(ptr %context, i64 {TENSOR_CLASS})
  %is_plain = icmp eq ptr %inner.type, %plain
  %inner.inside = getelementptr i8, ptr %inner, i64 {at.handle}
  %opened = select i1 %is_plain, ptr %inner.inside, ptr %whole
  ret ptr %opened
closed:
  ret ptr %whole
subclass:
  %subtype = call i32 @PyType_IsSubtype(ptr %type, ptr %class)
  %is_tensor = icmp ne i32 %subtype, 0
  br i1 %is_tensor, label %tensor, label %nothing
tensor:
  ret ptr %inside
nothing:
  ret ptr null
}}
"""


def _collect(at: Offsets) -> str:
    return f"""
; Finds each parameter's history in the state. False unless they are all there, in order.
define internal i1 @find_histories(ptr %state, ptr %context, i64 %count) {{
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
  %left = call i32 @PyDict_Next(ptr %state, ptr %cursor, ptr %key.at, ptr %value.at)
  %is_left = icmp ne i32 %left, 0
  br i1 %is_left, label %compare, label %done
compare:
  %key = load ptr, ptr %key.at
  %value = load ptr, ptr %value.at
{_prefetch("value", at.type, dict.__basicsize__ - 8)}
  %history.at = call ptr @entry(ptr %context, i64 {HISTORIES}, i64 %found)
  store ptr %value, ptr %history.at
  %place = add i64 %count, %found
  %parameter.at = call ptr @entry(ptr %context, i64 {OBJECTS}, i64 %place)
  %parameter = load ptr, ptr %parameter.at
  %is_wanted = icmp eq ptr %key, %parameter
  %one = zext i1 %is_wanted to i64
  %found.next = add i64 %found, %one
  br label %test
done:
  %all = icmp eq i64 %found, %count
  ret i1 %all
}}

; Asks for the table of a dict that comes soon. Where CPython keeps it is a guess, which a prefetch may be.
define internal void @warm_history(ptr %context, i64 %index, i64 %count) {{
entry:
  %soon = add i64 %index, 6
  %exists = icmp slt i64 %soon, %count
  br i1 %exists, label %ahead, label %done
ahead:
  %histories = call ptr @word(ptr %context, i64 {HISTORIES})
  %history = call ptr @word(ptr %histories, i64 %soon)
  %type = call ptr @word(ptr %history, i64 {at.type // 8})
  %class = call ptr @word(ptr %context, i64 {DICT_CLASS})
  %is_dict = icmp eq ptr %type, %class
  br i1 %is_dict, label %dict, label %done
dict:
  %table = call ptr @word(ptr %history, i64 {dict.__basicsize__ // 8 - 2})
{_prefetch("table", 0, 112)}
  br label %done
done:
  ret void
}}

; Lists each history's values under its tuple of keys. A missing one is None.
define internal void @collect(ptr %keys, ptr %context, i64 %count) {{
entry:
  %none = call ptr @word(ptr %context, i64 {PYTHON_NONE})
  %histories = call ptr @word(ptr %context, i64 {HISTORIES})
  %first = mul i64 %count, 2
  br label %test
test:
  %index = phi i64 [0, %entry], [%index.next, %next]
  %filled = phi i64 [%first, %entry], [%filled.next, %next]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %dict, label %done
dict:
  call void @warm_history(ptr %context, i64 %index, i64 %count)
  %history = call ptr @word(ptr %histories, i64 %index)
  %tuple = call ptr @PyList_GetItem(ptr %keys, i64 %index)
  %length = call i64 @PyTuple_Size(ptr %tuple)
  br label %lookup
lookup:
  %position = phi i64 [0, %dict], [%position.next, %lookup]
  %key = call ptr @PyTuple_GetItem(ptr %tuple, i64 %position)
  %found = call ptr @PyDict_GetItem(ptr %history, ptr %key)
  %is_missing = icmp eq ptr %found, null
  %value = select i1 %is_missing, ptr %none, ptr %found
  %place = add i64 %filled, %position
  %value.at = call ptr @entry(ptr %context, i64 {OBJECTS}, i64 %place)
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
    return "\n".join(
        f"  %{name}.{offset} = getelementptr i8, ptr %{name}, i64 {offset}\n"
        f"  call void @llvm.prefetch.p0(ptr %{name}.{offset}, i32 0, i32 3, i32 1)"
        for offset in (*range(first, last, 64), last)
    )


def _warm(at: Offsets) -> str:
    return f"""
; After a backward pass none of these objects is in cache, and each is found through the one before.
; So the loop asks for one level at each distance ahead: the Python object, the tensor, its storage.
define internal void @warm(ptr %context, i64 %index) {{
entry:
  %far = sub i64 %index, 24
  %exists = icmp sge i64 %far, 0
  br i1 %exists, label %ahead, label %done
ahead:
  %objects = call ptr @word(ptr %context, i64 {OBJECTS})
  %object = call ptr @word(ptr %objects, i64 %far)
{_prefetch("object", at.type, at.handle)}
  %middle = sub i64 %index, 16
  %middle.tensor = call ptr @handle(ptr %context, i64 %middle)
  %near = sub i64 %index, 8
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
  %autograd = call ptr @word(ptr %near.fields, i64 {at.autograd // 8})
{_prefetch("autograd", at.grad, at.grad)}
  br label %done
done:
  ret void
}}
"""


def _warm_wrappers(at: Offsets) -> str:
    # From a parameter's Python object to its gradient's. Only what follows that must be checked for its class.
    words = [at.handle, at.autograd, at.grad, at.python]
    links = "\n".join(
        f"""link.{level}:
  %more.{level} = icmp ugt i64 %depth, {level}
  br i1 %more.{level}, label %follow.{level}, label %fetch.{level}
fetch.{level}:
{_prefetch(f"at.{level}", offset, offset)}
  ret void
follow.{level}:
  %at.{level + 1} = call ptr @word(ptr %at.{level}, i64 {offset // 8})
  %exists.{level} = icmp ne ptr %at.{level + 1}, null
  br i1 %exists.{level}, label %link.{level + 1}, label %done"""
        for level, offset in enumerate(words)
    )
    last = len(words)
    return f"""
; Asks for a wrapper's Python object, or, if that is expected to have come, for the one inside it.
define internal void @warm_wrapper(ptr %context, ptr %object, i1 %inside) {{
entry:
  %inner.word = call i64 @number(ptr %context, i64 {INNER_WORD})
  br i1 %inside, label %class, label %outer
outer:
  %slot = getelementptr ptr, ptr %object, i64 %inner.word
{_prefetch("object", at.type, at.type)}
{_prefetch("slot", 0, 0)}
  ret void
class:
  %type = call ptr @word(ptr %object, i64 {at.type // 8})
  %wrapper = call ptr @word(ptr %context, i64 {WRAPPER_CLASS})
  %is_wrapper = icmp eq ptr %type, %wrapper
  br i1 %is_wrapper, label %open, label %done
open:
  %inner = call ptr @word(ptr %object, i64 %inner.word)
{_prefetch("inner", at.type, at.handle)}
  br label %done
done:
  ret void
}}

define internal void @warm_gradient(ptr %context, ptr %at.0, i64 %depth) {{
entry:
  %is_readable = icmp ne ptr %at.0, null
  br i1 %is_readable, label %link.0, label %done
{links}
link.{last}:
  %inside = icmp ugt i64 %depth, {last}
  call void @warm_wrapper(ptr %context, ptr %at.{last}, i1 %inside)
  br label %done
done:
  ret void
}}

; Wrappers make the chains too long for `warm`. So all of them are followed first, one link in each pass.
define internal void @warm_wrappers(ptr %context, i64 %parameters, i64 %tensors) {{
entry:
  %objects = call ptr @word(ptr %context, i64 {OBJECTS})
  %wrapper = call ptr @word(ptr %context, i64 {WRAPPER_CLASS})
  %has_wrappers = icmp ne ptr %wrapper, null
  br i1 %has_wrappers, label %pass, label %done
pass:
  %depth = phi i64 [0, %entry], [%depth.next, %passed]
  %for_all = icmp ult i64 %depth, 2
  %count = select i1 %for_all, i64 %tensors, i64 %parameters
  br label %item
item:
  %index = phi i64 [0, %pass], [%index.next, %next]
  %object = call ptr @word(ptr %objects, i64 %index)
  %is_gradient = icmp slt i64 %index, %parameters
  br i1 %is_gradient, label %gradient, label %python
gradient:
  call void @warm_gradient(ptr %context, ptr %object, i64 %depth)
  br label %next
python:
  %inside = icmp ne i64 %depth, 0
  call void @warm_wrapper(ptr %context, ptr %object, i1 %inside)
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
