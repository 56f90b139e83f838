"""The intermediate representation: operations and their operands.

The same classes serve recordings and graphs. In a recording, tensor ids, sizes and scalars are concrete. In a graph,
tensor ids are renumbered from 0 (*relative* ids), each size is a *dimension id* (an index into ``Bindings.shapes``),
and each scalar and slice range is replaced by a ``Slot``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

Status = Literal["new", "read", "consumed"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorRef:
    """A reference to a tensor, as an argument or a result of one operation.

    It prints as ``t3:float32[4, 5]``, followed by ``!`` if the tensor is consumed.

    Attributes:
        id: The tensor's concrete id in a recording (see ``tensor_id``), or its relative id in a graph.
        shape: The tensor's sizes in a recording, or their dimension ids in a graph.
        dtype: The tensor's dtype.
        status: ``"new"`` if this operation produces the tensor, ``"consumed"`` if this is its last use and it does
            not survive the recording, and otherwise ``"read"``, even if the operation changes it in place.
    """

    id: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    status: Status

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"t{self.id}:{dtype}{list(self.shape)}{'!' if self.status == 'consumed' else ''}"


@dataclass(frozen=True)
class Scalar:
    """A number that a recorded operator computes with, such as the 2 in ``x * 2``.

    A graph replaces it with a ``Slot``, so it can differ between replays. Options, such as an axis, are not
    scalars: they stay in the graph as plain values.

    Attributes:
        value: The number.
    """

    value: bool | int | float | complex

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class SliceRange:
    """The bounds of a slice along one axis. A recorded slice has it as the argument ``range``.

    A graph replaces it with a ``Slot``, so it can differ between replays.

    Attributes:
        start: The first index, or ``None`` for the start of the axis.
        end: The index at which the slice stops, exclusive, or ``None`` for the end of the axis.
        step: The distance between indices, above 0.
    """

    start: int | None
    end: int | None
    step: int

    def __str__(self) -> str:
        return f"{self.start}:{self.end}:{self.step}"


@dataclass(frozen=True)
class Dimension:
    """A size in an operator's arguments, such as the 6 in ``x.view(6, -1)``. A negative size stays a plain ``int``.

    Attributes:
        value: The size in a recording, or its dimension id (an index into ``Bindings.shapes``) in a graph.
    """

    value: int

    def __str__(self) -> str:
        return f"<{self.value}>"


@dataclass(frozen=True)
class Slot:
    """A placeholder in a graph for a scalar or a slice range, which the bindings supply on each replay.

    Attributes:
        kind: The field of ``Bindings`` that holds the value: ``"scalars"`` or ``"ranges"``.
        index: The value's position in that field.
    """

    kind: Literal["scalars", "ranges"]
    index: int

    def __str__(self) -> str:
        return f"{self.kind}[{self.index}]"


@dataclass(frozen=True)
class Operation:
    """A call of an operator, with its named arguments and the tensors that it returns.

    Attributes:
        operator: The full name of the operator's overload, such as ``"aten.add.Tensor"``.
        arguments: ``(name, value)`` pairs. A value is an operand, or a tuple of operands in place of a list. An
            operand is a ``TensorRef``, ``Scalar``, ``SliceRange``, ``Dimension`` or ``Slot``, or a plain option
            such as an axis or a dtype.
        results: The tensors that the call returns.
        writes: The names of the arguments that the call changes in place.
        views: The names of the arguments whose memory the results share.
        location: The ``file:line`` that made the call, or ``""`` if it is unknown. Comparisons ignore it.
    """

    operator: str
    arguments: tuple[tuple[str, Any], ...] = ()
    results: tuple[TensorRef, ...] = ()
    writes: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    location: str = field(default="", compare=False)

    def tensors(self) -> Iterator[TensorRef]:
        """Return an iterator over the references to tensors: those in the arguments, and then the results."""
        return iter([*self.operands(TensorRef), *self.results])

    def operands(self, kind: type[_T], names: Collection[str] | None = None) -> list[_T]:
        """Return the operands of one class, in the order of the arguments. Results are not included.

        Args:
            kind: The class to look for, such as ``TensorRef`` or ``Slot``.
            names: The names of the arguments to search, or ``None`` for all of them.
        """
        matches: list[_T] = []
        for name, value in self.arguments:
            if names is None or name in names:
                _gather(value, kind, matches)
        return matches

    def map(self, change: Callable[[Any], Any]) -> Operation:
        """Return a copy of the operation in which each operand and each result is replaced.

        Args:
            change: A function that returns the replacement for one value. It is called on each operand in order,
                plain options included, and then on each result.
        """
        arguments = tuple([(name, _map(value, change)) for name, value in self.arguments])
        return replace(self, arguments=arguments, results=_map(self.results, change))

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={_show(value)}" for name, value in self.arguments if value is not None)
        results = ", ".join(map(str, self.results))
        return f"{results}{' = ' if results else ''}{self.operator}({arguments})"


@dataclass(frozen=True)
class Init(Operation):
    """The operation that brings in outside data, as ``torch.tensor([1.0])`` does. Its tensor is an input of the graph.

    Attributes:
        operator: ``"init"``.
        arguments: Empty.
        results: The one tensor that is brought in.
        writes: Empty.
        views: Empty.
        location: The ``file:line`` that made the tensor.
        data: A copy of the tensor in a recording, and ``None`` in a graph. ``Runner.add_data`` stores it for a replay.
    """

    operator: str = "init"
    data: torch.Tensor | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Drop(Operation):
    """The operation that frees a tensor that was produced but never used.

    Attributes:
        operator: ``"drop"``.
        arguments: The one pair ``("tensor", reference)``.
        results: Empty.
        writes: Empty.
        views: Empty.
        location: The ``file:line`` that produced the tensor.
    """

    operator: str = "drop"


class Hooks:
    """The Python code behind an ``Opaque`` operation.

    Subclass it, override ``run``, and pass an instance to ``run_opaque``. ``before`` and ``after`` are optional, and
    are called only around a replay, not while recording.
    """

    def before(self) -> None:
        """Prepare for a replay. This is called before any operation runs, so raising here cancels the whole replay."""

    def run(self, **arguments: Any) -> None:
        """Do the operation's work: once in ``run_opaque``, and then at the operation's place in each replay.

        Args:
            **arguments: The keyword arguments of ``run_opaque``. In a replay, their tensors and numbers are those of
                the replay, and tuples arrive as lists.
        """
        raise NotImplementedError

    def after(self) -> None:
        """Finish a replay. This is called after its last operation, unless the replay raised."""


@dataclass(frozen=True)
class Opaque(Operation):
    """An operation whose work the recorder cannot see, such as a raw kernel launch or a fused optimizer step.

    ``run_opaque`` creates it. It refers to Python code in this process, so a graph that has one cannot become JSON.

    Attributes:
        operator: The name that was given to ``run_opaque``.
        arguments: ``(name, value)`` pairs for the keyword arguments of ``hooks.run``.
        results: Empty, since an opaque operation can only change its arguments in place.
        writes: The names of the arguments that it changes in place.
        views: Empty.
        location: The ``file:line`` that called it.
        hooks: The code that does the work.
    """

    hooks: Hooks = field(default_factory=Hooks, repr=False)


@dataclass(frozen=True)
class FunctionCall(Operation):
    """A call of compiled code, or of another function whose work no operator shows. Only ``capture`` records these.

    Attributes:
        function: Takes the argument ``operands`` as a list, which it may empty, and returns the results.
        needs_host: Whether the function computes on the CPU, so that a CUDA graph cannot hold it.
    """

    function: Callable[[list[Any]], Sequence[torch.Tensor]] = field(default=list, repr=False)
    needs_host: bool = False


def _gather(value: Any, kind: type[_T], matches: list[_T]) -> None:
    if isinstance(value, kind):
        matches.append(value)
    elif isinstance(value, tuple):
        for item in value:
            _gather(item, kind, matches)


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    return tuple([_map(item, change) for item in value]) if isinstance(value, tuple) else change(value)


def _show(value: Any) -> str:
    return f"[{', '.join(map(_show, value))}]" if isinstance(value, tuple) else str(value)
