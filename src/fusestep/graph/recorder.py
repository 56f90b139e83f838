"""Run tensor code under a dispatch mode, and record each operator that it calls."""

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

#: Arguments that hold sizes. Schemas give sizes, axes and options the same type, so only names tell them apart.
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
#: Arguments that are recorded as a ``Scalar``: those with one of these names, or with one of the types below.
_INTEGER_SCALARS = {"index"}
_SCALAR_TYPES = ("Tensor", "number", "float", "complex")
#: Prefixes of operators that compute nothing, and are left out of recordings.
_UNRECORDED = ("profiler.", "prim.device.", "aten.record_stream.")
#: Operators whose ``start``, ``end`` and ``step`` are recorded as one ``SliceRange``.
SLICES = {"aten.slice", "aten.slice_copy", "aten.slice_backward", "aten.slice_scatter"}

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = ("_compat", "graph", "compiler", "tensor_check", "backends", "optim", "train")
#: The folders of torch and of fusestep's own machinery, which ``calling_line`` skips to find the user's code.
_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(torch.__file__),
        *(os.path.join(_PACKAGE, d) for d in _MACHINERY),
    )
)
_LIBRARY_FOLDERS += (os.path.join(_PACKAGE, "rules", "functions.py"),)  # a rule's line is the one that calls these

#: Maps ``id(tensor)`` to its concrete id, and to a weak reference that removes the entry when the tensor is freed.
_ids: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}
_next_id = itertools.count()


def tensor_id(tensor: torch.Tensor) -> int:
    """Return the concrete id by which recordings, ``Bindings`` and ``Runner.store`` refer to a tensor.

    Args:
        tensor: Any tensor. The id belongs to the Python object, so a view has an id of its own.

    Returns:
        An id that is fixed for the tensor's lifetime, and is never reused in this process.
    """
    key = id(tensor)
    if key not in _ids:
        _ids[key] = next(_next_id), weakref.ref(tensor, lambda _, forget=_ids.pop: forget(key, None))  # type: ignore[misc]
    return _ids[key][0]


def record(fn: Callable[..., Any], *args: Any) -> tuple[Operation, ...]:
    """Run ``fn(*args)`` and return the operations that it performed. The call has all its usual effects.

    A tensor that ``fn`` creates survives if ``fn`` returns it or anything else still holds it, even an uncollected
    reference cycle. Any other tensor that it creates is marked ``"consumed"`` at its last use, or is followed by a
    ``Drop`` if it is never used. The step of a fusestep optimizer is recorded as one ``Opaque`` operation.

    Args:
        fn: The function to run. Its return value is not passed on.
        *args: The positional arguments for ``fn``.

    Returns:
        The operations in the order that they ran, with concrete tensor ids, shapes, scalars and slice ranges.

    Raises:
        RecordingError: If ``fn`` calls a step of ``fusestep.functional``, whose kernels cannot be recorded.

    Examples:
        >>> import torch
        >>> from fusestep.graph import record
        >>> multiply, total = record(lambda x: (x * 2.0).sum(), torch.ones(3))
        >>> multiply.operator, dict(multiply.arguments)["other"]
        ('aten.mul.Tensor', Scalar(value=2.0))
        >>> [(ref.shape, ref.status) for ref in total.tensors()]
        [((3,), 'consumed'), ((), 'new')]
    """
    recorder = Recorder()
    with recorder:
        result = fn(*args)
    dead = {key for key, tensor in recorder.made.items() if tensor() is None}
    del result
    return mark_last_uses(recorder.operations, dead)


def is_recording() -> bool:
    """Return whether a ``Recorder`` is active on this thread, as it is inside ``record``."""
    return any(isinstance(mode, Recorder) for mode in dispatch_modes())


def run_opaque(operator: str, hooks: Hooks, writes: tuple[str, ...] = (), **arguments: Any) -> None:
    """Call ``hooks.run(**arguments)``, and add it to any active recording as one ``Opaque`` operation.

    Use it for work that a recorder cannot see, such as a raw kernel launch. Operators that ``hooks.run`` calls are
    not recorded. A replay calls ``hooks.run`` again instead.

    Args:
        operator: A name for the operation, shown when it is printed and in errors.
        hooks: The code that does the work.
        writes: The names of the arguments whose tensors ``hooks.run`` changes in place.
        **arguments: The arguments for ``hooks.run``. Tensors and numbers, also inside lists and tuples, are bound
            anew on each replay. Any other value stays in the graph as it is.
    """
    recorders = [mode for mode in dispatch_modes() if isinstance(mode, Recorder)]
    with without_modes():
        for recorder in recorders:
            recorder.add_opaque(operator, hooks, writes, arguments)
        hooks.run(**arguments)


def refuse_recording(what: str) -> None:
    """Raise during a recording. Call this before launching kernels by address, which a recording would miss."""
    if is_recording():
        raise RecordingError(f"a recording cannot see the kernels of {what}; call it outside record()")


def calling_line() -> str:
    """Return the ``file:line`` of the innermost caller outside ``_LIBRARY_FOLDERS``, or ``""`` if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Recorder(TorchDispatchMode):
    """The dispatch mode that appends each operator call to ``operations``.

    It marks every use of a tensor as ``"read"``, because the last use is known only afterwards: see ``mark_last_uses``.
    """

    def __init__(self) -> None:
        super().__init__()
        prepare_dispatch_modes()
        self.operations: list[Operation] = []
        #: The tensors that were created during the recording, by concrete id.
        self.made: dict[int, weakref.ref[torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = _operator_info(func)
        if info.name == "aten.lift_fresh.default":
            results: tuple[TensorRef, ...] = (self.result(args[0]),)
            self.note(Init(results=results, location=calling_line(), data=args[0].clone()), func, args[0])
            return args[0]
        if info.name.startswith(_UNRECORDED):
            return func(*args, **kwargs)

        # Convert the arguments before the call, which may reshape one of them in place.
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
        """Append an operation. ``func`` and ``result``, the real operator and its result, are for subclasses."""
        self.operations.append(operation)

    def add_opaque(self, operator: str, hooks: Hooks, writes: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
        described = tuple((name, self.operand(value, Scalar)) for name, value in arguments.items())
        self.operations.append(Opaque(operator, described, writes=writes, location=calling_line(), hooks=hooks))

    def operand(self, value: Any, number_type: type | None) -> Any:
        """Convert an argument to an operand. Numbers become ``number_type``, or stay as they are if it is ``None``."""
        if isinstance(value, torch.Tensor):
            return self.reference(value, "read")
        if isinstance(value, list | tuple):
            return tuple([self.operand(item, number_type) for item in value])
        if number_type is Scalar and isinstance(value, int | float | complex):
            return Scalar(value)
        return Dimension(value) if number_type is Dimension and isinstance(value, int) and value >= 0 else value

    def result(self, tensor: torch.Tensor) -> TensorRef:
        """Return a reference to a result. It is new unless the tensor has an id, as after an in-place call."""
        if id(tensor) in _ids:
            return self.reference(tensor, "read")
        self.made[tensor_id(tensor)] = weakref.ref(tensor)
        return self.reference(tensor, "new")

    def reference(self, tensor: torch.Tensor, status: Status) -> TensorRef:
        return TensorRef(tensor_id(tensor), tuple(tensor.shape), tensor.dtype, status)


class _OperatorInfo(NamedTuple):
    """The facts that the recorder needs from an operator's schema."""

    name: str
    schema: tuple[SchemaArgument, ...]
    #: What a number means in each argument: ``Scalar``, ``Dimension``, or ``None`` for an option.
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
    """Yield the tensors in ``value``, looking inside nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def mark_last_uses(operations: list[Operation], dead: set[int]) -> tuple[Operation, ...]:
    """Return the operations with the end of each tensor in ``dead`` marked: as consumed, or by a ``Drop`` if unused.

    The walk goes backwards, so the first reference that it meets is the tensor's last. Ids are removed from ``dead``
    as they are met.
    """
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
