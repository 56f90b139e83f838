"""Run tensor code and note each operator that it reaches."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fusestep._torch import SchemaArgument, TorchDispatchMode, schema_arguments
from fusestep.errors import RecordingError
from fusestep.graph.ir import Dimension, Drop, Init, Operation, Scalar, SliceRange, Status, TensorRef

# Schemas give sizes, axes and kernel options the same type, so only names tell them apart.
_SIZE_ARGUMENTS = {
    "split_size",
    "size",
    "sizes",
    "shape",
    "input_sizes",
    "normalized_shape",
    "output_size",
    "split_sizes",
}
_OWN_SIZE_ARGUMENTS = {"aten.eye": {"n", "m"}, "aten.randperm": {"n"}, "aten.linspace": {"steps"}}
_INTEGER_SCALARS = {"index"}
_SCALAR_TYPES = ("Tensor", "number", "float", "complex")
_SLICES = {"aten.slice", "aten.slice_copy", "aten.slice_backward", "aten.slice_scatter"}

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), *(os.path.join(_PACKAGE, d) for d in ("graph", "kernels")))
)

_ids = WeakIdKeyDictionary()
_next_id = itertools.count()
_thread = threading.local()


def tensor_id(tensor: torch.Tensor) -> int:
    """The concrete id under which recordings mention this tensor. Ids are never reused."""
    if tensor not in _ids:
        _ids[tensor] = next(_next_id)
    return int(_ids[tensor])


def record(fn: Callable[..., Any], *args: Any) -> tuple[Operation, ...]:
    """Run ``fn(*args)`` and return its operations, with concrete ids, shapes, scalars and slice ranges.

    A tensor made inside survives if ``fn`` returns it or something else still holds it. Any other is
    ``consumed`` at its last use, or dropped at once if it has no use.
    """
    recorder = _Recorder()
    outer = is_recording()
    _thread.recording = True
    try:
        with recorder:
            result = fn(*args)
    finally:
        _thread.recording = outer
    dead = {key for key, tensor in recorder.made.items() if tensor() is None}
    del result
    return _end_lives(recorder.operations, dead)


def is_recording() -> bool:
    """Whether this thread is inside ``record``."""
    return getattr(_thread, "recording", False)


def refuse_recording(what: str) -> None:
    """For code that launches kernels by address, which a recording would silently lack."""
    if is_recording():
        raise RecordingError(f"a recording cannot see the kernels of {what}; call it outside record()")


def calling_line() -> str:
    """``file:line`` of the innermost caller outside torch and the recording machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.made: dict[int, weakref.ref[torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            data = args[0].clone()
            self.operations.append(Init(results=(self._result(args[0]),), location=calling_line(), data=data))
            return args[0]

        schema = schema_arguments(func)
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        # Arguments are described before the call, which may reshape one in place.
        sizes = _SIZE_ARGUMENTS | _OWN_SIZE_ARGUMENTS.get(str(func.overloadpacket), set())
        arguments = {a.name: _operand(given.get(a.name, a.default), a, sizes) for a in schema}
        if str(func.overloadpacket) in _SLICES:
            arguments["range"] = SliceRange(*(arguments.pop(name) for name in ("start", "end", "step")))
        result = func(*args, **kwargs)
        self.operations.append(
            Operation(
                operator=str(func),
                arguments=tuple(arguments.items()),
                results=tuple(map(self._result, _tensors(result))),
                writes=tuple(a.name for a in schema if a.written),
                views=tuple(a.name for a in schema if a.viewed),
                location=calling_line(),
            )
        )
        return result

    def _result(self, tensor: torch.Tensor) -> TensorRef:
        if tensor in _ids:
            return _reference(tensor, "read")
        self.made[tensor_id(tensor)] = weakref.ref(tensor)
        return _reference(tensor, "new")


def _reference(tensor: torch.Tensor, status: Status) -> TensorRef:
    return TensorRef(tensor_id(tensor), tuple(tensor.shape), tensor.dtype, status)


def _operand(value: Any, argument: SchemaArgument, sizes: set[str]) -> Any:
    if isinstance(value, torch.Tensor):
        return _reference(value, "read")
    if isinstance(value, list | tuple):
        return tuple(_operand(item, argument, sizes) for item in value)
    if not isinstance(value, int | float | complex):
        return value
    if argument.name in _INTEGER_SCALARS or any(name in argument.type for name in _SCALAR_TYPES):
        return Scalar(value)
    if argument.name in sizes and isinstance(value, int) and value >= 0:
        return Dimension(value)
    return value


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _end_lives(operations: list[Operation], dead: set[int]) -> tuple[Operation, ...]:
    """Walk backwards, so that the first mention met of a dead tensor is its last."""
    backwards: list[Operation] = []
    for operation in reversed(operations):
        ending = {ref.id for ref in operation.tensors()} & dead
        dead -= ending

        def consume(operand: Any, ending: set[int] = ending) -> Any:
            if isinstance(operand, TensorRef) and operand.id in ending and operand.status == "read":
                return replace(operand, status="consumed")
            return operand

        for ref in reversed(operation.results):
            if ref.id in ending and ref.status == "new":
                unused = (("tensor", replace(ref, status="consumed")),)
                backwards.append(Drop(arguments=unused, location=operation.location))
        backwards.append(operation.map(consume) if ending else operation)
    return tuple(reversed(backwards))
