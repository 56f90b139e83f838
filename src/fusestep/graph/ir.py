"""Operations and their operands.

The same classes serve a recording, where ids, sizes and scalars are concrete, and a graph, where ids
are renumbered, sizes are dimension ids, and scalars and slice ranges are slots.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

Status = Literal["new", "read", "consumed"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorRef:
    """One mention of a tensor: produced here (``new``), living on (``read``) or used for the last time."""

    id: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    status: Status

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"t{self.id}:{dtype}{list(self.shape)}{'!' if self.status == 'consumed' else ''}"


@dataclass(frozen=True)
class Scalar:
    """A number that an operator computes with, as opposed to an option such as an axis."""

    value: bool | int | float | complex

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class SliceRange:
    """The bounds of a slice along one axis."""

    start: int | None
    end: int | None
    step: int

    def __str__(self) -> str:
        return f"{self.start}:{self.end}:{self.step}"


@dataclass(frozen=True)
class Dimension:
    """One entry of a size argument: a size in a recording, a dimension id in a graph."""

    value: int

    def __str__(self) -> str:
        return f"<{self.value}>"


@dataclass(frozen=True)
class Slot:
    """A graph's place for an entry of ``Bindings.scalars`` or ``Bindings.ranges``."""

    kind: Literal["scalars", "ranges"]
    index: int

    def __str__(self) -> str:
        return f"{self.kind}[{self.index}]"


@dataclass(frozen=True)
class Operation:
    """An operator with its named arguments and the tensors it returns.

    ``writes`` names the arguments that it changes in place, and ``views`` those whose memory its
    results share. ``location`` is the ``file:line`` that called it, and takes no part in equality.
    """

    operator: str
    arguments: tuple[tuple[str, Any], ...] = ()
    results: tuple[TensorRef, ...] = ()
    writes: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    location: str = field(default="", compare=False)

    def tensors(self) -> Iterator[TensorRef]:
        """Every tensor mentioned, arguments first."""
        return iter([*self.operands(TensorRef), *self.results])

    def operands(self, kind: type[_T], names: Collection[str] | None = None) -> list[_T]:
        """Those of one class, in all arguments or in the named ones."""
        matches: list[_T] = []
        for name, value in self.arguments:
            if names is None or name in names:
                _gather(value, kind, matches)
        return matches

    def map(self, change: Callable[[Any], Any]) -> Operation:
        """A copy with ``change`` applied to every operand, arguments first."""
        arguments = tuple([(name, _map(value, change)) for name, value in self.arguments])
        return replace(self, arguments=arguments, results=_map(self.results, change))

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={_show(value)}" for name, value in self.arguments if value is not None)
        results = ", ".join(map(str, self.results))
        return f"{results}{' = ' if results else ''}{self.operator}({arguments})"


@dataclass(frozen=True)
class Init(Operation):
    """Brings in outside data, as ``torch.tensor`` does. Its tensor is an input of the graph.

    A recording keeps a copy of the data; a graph does not.
    """

    operator: str = "init"
    data: torch.Tensor | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Drop(Operation):
    """Ends the life of its one argument, ``tensor``."""

    operator: str = "drop"


class Hooks:
    """The host's side of an opaque operation."""

    def before(self) -> None:
        """Runs before any operation of a replay, so it can refuse the whole of it."""

    def run(self, **arguments: Any) -> None:
        """Does the work, in its place among the operations."""
        raise NotImplementedError

    def after(self) -> None:
        """Runs after the last operation of a replay."""


@dataclass(frozen=True)
class Opaque(Operation):
    """Work that a recorder cannot look into, such as a fused step. It changes the arguments in ``writes``."""

    hooks: Hooks = field(default_factory=Hooks, repr=False)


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
