"""The torch reductions that a rule may use, each written with the primitives ``sum`` and ``max``.

To support another, add it to ``REDUCTIONS``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusestep.compiler.operators import FLOATING
from fusestep.compiler.program import Extent, Value


@dataclass(frozen=True)
class Reducer:
    """Reduces values from the extent ``source`` to ``target``. ``count`` values go into each result."""

    source: Extent
    target: Extent
    count: Value

    def sum(self, value: Value) -> Value:
        return self._reduce("sum", value)

    def mean(self, value: Value, correction: float = 0) -> Value:
        """Return the mean, which is 0 for an empty tensor. State that is NaN could not be saved."""
        total = self.sum(value)
        return total / ((self.count < 1).select(1, self.count) - correction).to(total.dtype)

    def max(self, value: Value) -> Value:
        """Return the largest value. The primitive never sees a NaN, since devices and collectives treat those apart."""
        is_nan = value.is_nan()
        largest = self._reduce("max", is_nan.select(-math.inf, value))
        return (self._reduce("max", is_nan.to(value.dtype)) > 0).select(math.nan, largest)

    def min(self, value: Value) -> Value:
        return self.max(value * -1) * -1

    def variance(self, value: Value, correction: float | None) -> Value:
        deviation = value - self.mean(value).to(value.dtype)
        return self.mean(deviation * deviation, 1 if correction is None else correction)

    def norm(self, value: Value, order: float) -> Value:
        if order == 0:
            return self.sum(value.call("ne", 0).to(value.dtype))
        if math.isinf(order):
            return (self.max if order > 0 else self.min)(value.call("abs"))
        power = FLOATING["pow"]
        total = self.sum(power(value if order == 2 else value.call("abs"), value.like(order)))
        return power(total, total.like(1 / order))

    def _reduce(self, op: str, value: Value) -> Value:
        if self.source == self.target:
            return value
        if (self.source, self.target) == (Extent.ELEMENT, Extent.MATRIX):  # a kernel reduces one axis at a time
            return value.reduce(op, Extent.ELEMENT, Extent.ROW).reduce(op, Extent.ROW, Extent.MATRIX)
        return value.reduce(op, self.source, self.target)


def _count(reducer: Reducer, flags: Value) -> Value:
    return reducer.sum(flags.to(torch.float32))


#: For each operator: a function of a ``Reducer``, the floating-point operand, and the operator's other arguments.
REDUCTIONS: dict[str, Callable[[Reducer, Value, Mapping[str, Any]], Value]] = {
    "sum": lambda reducer, x, _: reducer.sum(x),
    "mean": lambda reducer, x, _: reducer.mean(x),
    **dict.fromkeys(("amax", "max"), lambda reducer, x, _: reducer.max(x)),
    **dict.fromkeys(("amin", "min"), lambda reducer, x, _: reducer.min(x)),
    "linalg_vector_norm": lambda reducer, x, arguments: reducer.norm(x, arguments["ord"]),
    "var": lambda reducer, x, arguments: reducer.variance(x, arguments["correction"]),
    "std": lambda reducer, x, arguments: reducer.variance(x, arguments["correction"]).call("sqrt"),
    "count_nonzero": lambda reducer, x, _: _count(reducer, x.call("ne", 0)),
    "any": lambda reducer, x, _: _count(reducer, x.call("ne", 0)) > 0,
    "all": lambda reducer, x, _: _count(reducer, x.call("eq", 0)).call("eq", 0),
}
