"""Run tensor code and note each operator that it reaches."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch

from fusestep._compat.dispatch import TorchDispatchMode, dispatch_modes, prepare_dispatch_modes, without_modes
from fusestep._compat.operators import SchemaArgument, schema_arguments
from fusestep.errors import RecordingError
from fusestep.graph.ir import Dimension, Drop, Hooks, Init, Opaque, Operation, Scalar, SliceRange, Status, TensorRef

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
_SIZE_ARGUMENTS_BY_OPERATOR = {"aten.eye": {"n", "m"}, "aten.randperm": {"n"}, "aten.linspace": {"steps"}}
_INTEGER_SCALARS = {"index"}
_SCALAR_TYPES = ("Tensor", "number", "float", "complex")
_UNRECORDED = ("profiler.", "prim.device.", "aten.record_stream.")
SLICES = {"aten.slice", "aten.slice_copy", "aten.slice_backward", "aten.slice_scatter"}

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(torch.__file__),
        *(os.path.join(_PACKAGE, d) for d in ("graph", "compiler", "tensor_check", "backends", "optim", "train")),
    )
)

#: By the address of the Python object, for as long as that lives.
_ids: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}
_next_id = itertools.count()


def tensor_id(tensor: torch.Tensor) -> int:
    """The concrete id under which recordings mention this tensor. Ids are never reused."""
    key = id(tensor)
    if key not in _ids:
        _ids[key] = next(_next_id), weakref.ref(tensor, lambda _, forget=_ids.pop: forget(key, None))  # type: ignore[misc]
    return _ids[key][0]


def record(fn: Callable[..., Any], *args: Any) -> tuple[Operation, ...]:
    """Run ``fn(*args)`` and return its operations, with concrete ids, shapes, scalars and slice ranges.

    A tensor made inside survives if ``fn`` returns it or something else still holds it. Any other is
    ``consumed`` at its last use, or dropped at once if it has no use.
    """
    recorder = Recorder()
    with recorder:
        result = fn(*args)
    dead = {key for key, tensor in recorder.made.items() if tensor() is None}
    del result
    return end_lives(recorder.operations, dead)


def is_recording() -> bool:
    """Whether this thread is inside ``record``."""
    return any(isinstance(mode, Recorder) for mode in dispatch_modes())


def run_opaque(operator: str, hooks: Hooks, writes: tuple[str, ...] = (), **arguments: Any) -> None:
    """Call ``hooks.run(**arguments)``. A recording gets one ``Opaque`` operation, and none of what it does."""
    recorders = [mode for mode in dispatch_modes() if isinstance(mode, Recorder)]
    with without_modes():
        for recorder in recorders:
            recorder.note_opaque(operator, hooks, writes, arguments)
        hooks.run(**arguments)


def refuse_recording(what: str) -> None:
    """For code that launches kernels by address, which a recording would silently lack."""
    if is_recording():
        raise RecordingError(f"a recording cannot see the kernels of {what}; call it outside record()")


def calling_line() -> str:
    """``file:line`` of the innermost caller outside torch and the recording machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Recorder(TorchDispatchMode):
    """Its operations say ``read`` for every use, since only the end shows which was the last."""

    def __init__(self) -> None:
        super().__init__()
        prepare_dispatch_modes()
        self.operations: list[Operation] = []
        self.made: dict[int, weakref.ref[torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = _operator_info(func)
        if info.name == "aten.lift_fresh.default":
            results = (self.result(args[0]),)
            self.note(Init(results=results, location=calling_line(), data=args[0].clone()), func, args[0])
            return args[0]
        if info.name.startswith(_UNRECORDED):
            return func(*args, **kwargs)

        # Arguments are described before the call, which may reshape one in place.
        values = [*args, *(kwargs.get(argument.name, argument.default) for argument in info.schema[len(args) :])]
        arguments = {
            a.name: self.operand(value, number_type)
            for a, number_type, value in zip(info.schema, info.number_types, values, strict=True)
        }
        if info.is_slice:
            arguments["range"] = SliceRange(*(arguments.pop(name) for name in ("start", "end", "step")))
        result = func(*args, **kwargs)
        results = tuple([self.result(tensor) for tensor in tensors_in(result)])
        operation = Operation(info.name, tuple(arguments.items()), results, info.writes, info.views, calling_line())
        self.note(operation, func, result)
        return result

    def note(self, operation: Operation, func: Any, result: Any) -> None:
        self.operations.append(operation)

    def note_opaque(self, operator: str, hooks: Hooks, writes: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
        described = tuple((name, self.operand(value, Scalar)) for name, value in arguments.items())
        self.operations.append(Opaque(operator, described, writes=writes, location=calling_line(), hooks=hooks))

    def operand(self, value: Any, number_type: type | None) -> Any:
        """``number_type`` is what a number means here: ``Scalar``, ``Dimension``, or ``None`` for an option."""
        if isinstance(value, torch.Tensor):
            return self.reference(value, "read")
        if isinstance(value, list | tuple):
            return tuple([self.operand(item, number_type) for item in value])
        if number_type is Scalar and isinstance(value, int | float | complex):
            return Scalar(value)
        return Dimension(value) if number_type is Dimension and isinstance(value, int) and value >= 0 else value

    def result(self, tensor: torch.Tensor) -> TensorRef:
        if id(tensor) in _ids:
            return self.reference(tensor, "read")
        self.made[tensor_id(tensor)] = weakref.ref(tensor)
        return self.reference(tensor, "new")

    def reference(self, tensor: torch.Tensor, status: Status) -> TensorRef:
        return TensorRef(tensor_id(tensor), tuple(tensor.shape), tensor.dtype, status)


class _OperatorInfo(NamedTuple):
    name: str
    schema: tuple[SchemaArgument, ...]
    number_types: tuple[type | None, ...]
    writes: tuple[str, ...]
    views: tuple[str, ...]
    is_slice: bool


@functools.cache
def _operator_info(func: Any) -> _OperatorInfo:
    schema, family = schema_arguments(func), str(func.overloadpacket)
    sizes = _SIZE_ARGUMENTS | _SIZE_ARGUMENTS_BY_OPERATOR.get(family, set())

    def number_type(argument: SchemaArgument) -> type | None:
        if argument.name in _INTEGER_SCALARS or any(name in argument.type for name in _SCALAR_TYPES):
            return Scalar
        return Dimension if argument.name in sizes else None

    writes, views = (tuple(a.name for a in schema if getattr(a, how)) for how in ("written", "viewed"))
    return _OperatorInfo(str(func), schema, tuple(map(number_type, schema)), writes, views, family in SLICES)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def end_lives(operations: list[Operation], dead: set[int]) -> tuple[Operation, ...]:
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
