"""Trace ``int`` and ``float`` arguments that change between calls, so that one recording serves many values.

While a step is recorded, such a *changing number* is a ``SymNumber``, much like torch's ``SymInt``. It keeps the
formula by which it came from the arguments, and a replay evaluates that formula again. Whatever Python learns about
its value, such as the outcome of a comparison, becomes a *condition*: a replay applies only if it still holds.
"""

from __future__ import annotations

import functools
import gc
import math
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

#: The types of argument that can be changing numbers.
NUMBER_TYPES = (int, float, np.float64)


class Formula(NamedTuple):
    """An expression over a call's arguments.

    Each operand is another formula or a constant. If ``function`` is ``None``, the formula is an argument itself, and
    its one operand is the position among the call's leaves.
    """

    function: Callable[..., Any] | None
    operands: tuple[Any, ...]

    def evaluate(self, arguments: Sequence[Any]) -> Any:
        if self.function is None:
            return arguments[self.operands[0]]
        return self.function(*(o.evaluate(arguments) if isinstance(o, Formula) else o for o in self.operands))


class NumberTracer(Protocol):
    """The part of ``Tracer`` that a ``SymNumber`` uses."""

    numbers: weakref.WeakValueDictionary[int, SymNumber]

    def require(self, formula: Formula, value: Any) -> None: ...

    def call(self, func: Any, args: Any, kwargs: Any) -> Any: ...


class SymNumber:
    """A proxy for a changing number, with its value in this call and its formula.

    It is deliberately not a subclass of ``float``, whose value C code could read unnoticed.
    """

    __slots__ = ("__weakref__", "_tracer", "formula", "value")

    def __init__(self, value: Any, formula: Formula, tracer: NumberTracer) -> None:
        self.value, self.formula, self._tracer = value, formula, tracer
        tracer.numbers[id(self)] = self

    def specialize(self) -> Any:
        """Return the plain value, and make it a condition that a replay has the same value."""
        self._tracer.require(self.formula, self.value)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # so that ``isinstance(n, float)`` answers as it does eagerly

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = numbers_in([args, kwargs])[0]
        return first._tracer.call(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a missing attribute raises here, before a condition is added
        return getattr(self.specialize(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.specialize(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.specialize(),)

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply a Python operator. A numeric result stays symbolic; a ``bool`` or the like becomes a condition."""
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented  # Python then calls the tensor's reflected method
        if not all(type(operand) in (SymNumber, bool, *NUMBER_TYPES) for operand in operands):
            return function(*map(specialized, operands))
        result = function(*(o.value if type(o) is SymNumber else o for o in operands))
        formula = Formula(function, tuple(o.formula if type(o) is SymNumber else o for o in operands))
        if function is operator.pow:  # the type of a power depends on the values: ``2 ** -1`` is a float
            self._tracer.require(Formula(_type_name, (formula,)), _type_name(result))
        if type(result) in NUMBER_TYPES:
            return SymNumber(result, formula, self._tracer)
        self._tracer.require(formula, result)
        return result


def replace_in_holders(replacements: Sequence[tuple[Any, Any]]) -> None:
    """For each ``(old, new)``, put ``new`` wherever a container, an attribute or a closure holds ``old``.

    This searches the whole heap, so it takes tens of milliseconds.
    """
    while replacements:
        olds, new_by_id = tuple(old for old, _ in replacements), {id(old): new for old, new in replacements}
        own = {id(olds), *map(id, replacements)}
        holders = [holder for holder in gc.get_referrers(*olds) if id(holder) not in own]
        replacements = []  # the tuples among the holders, which must be replaced in turn
        for holder in holders:
            if isinstance(holder, tuple):
                replacements.append(
                    (holder, tuple.__new__(type(holder), [new_by_id.get(id(item), item) for item in holder]))
                )
            elif isinstance(holder, types.CellType):
                holder.cell_contents = new_by_id[id(holder.cell_contents)]
            elif isinstance(holder, functools.partial):
                arguments = new_by_id.get(id(holder.args), holder.args)
                holder.__setstate__((holder.func, arguments, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
            else:
                table = holder if isinstance(holder, list | dict | deque) else getattr(holder, "__dict__", None)
                if isinstance(table, list | dict | deque):
                    for key, item in list(table.items() if isinstance(table, dict) else enumerate(table)):
                        if id(item) in new_by_id:
                            table[key] = new_by_id[id(item)]


def _type_name(value: Any) -> str:
    return type(value).__name__


def specialized(value: Any) -> Any:
    """Return ``value``, or its plain value if it is a ``SymNumber``. A replay must then have the same one."""
    return value.specialize() if type(value) is SymNumber else value


def numbers_in(value: Any) -> list[SymNumber]:
    """Return every ``SymNumber`` in the nested arguments of a torch function."""
    if isinstance(value, dict | slice):
        value = list(value.values()) if isinstance(value, dict) else (value.start, value.stop, value.step)
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers_in(item)]
    return [value] if type(value) is SymNumber else []


def map_numbers(value: Any, read: Callable[[SymNumber], Any]) -> Any:
    """Return the nested arguments with each ``SymNumber`` replaced by ``read(number)``."""
    if type(value) is dict:
        return {key: map_numbers(item, read) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_numbers((value.start, value.stop, value.step), read))
    if type(value) in (list, tuple):
        return type(value)(map_numbers(item, read) for item in value)
    return read(value) if type(value) is SymNumber else value


def _define_operators() -> None:
    """Give ``SymNumber`` Python's operators. Arithmetic is traced, and conversions such as ``float()`` specialize."""

    def traced(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
        return lambda self, *others: self._apply(function, *(*others, self) if reflected else (self, *others))

    def specializing(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: function(self.specialize(), *others)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
        setattr(SymNumber, f"__{name}__", traced(getattr(operator, f"__{name}__")))
        setattr(SymNumber, f"__r{name}__", traced(getattr(operator, f"__{name}__"), reflected=True))
    for name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(SymNumber, f"__{name}__", traced(getattr(operator, name)))
    functions: list[Any] = [bool, round, divmod, math.floor, math.ceil, math.trunc]
    for function in functions:
        setattr(SymNumber, f"__{function.__name__}__", traced(function))
    functions = [float, int, complex, hash, str, repr, format, operator.index]
    for function in functions:
        setattr(SymNumber, f"__{function.__name__}__", specializing(function))


_define_operators()
