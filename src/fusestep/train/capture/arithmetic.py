"""Call a torch function on changing numbers, so that the recording has their formulas and not their values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep.graph.ir import Operation, Scalar
from fusestep.train.capture.numbers import Number, numbers_in, with_values

_WITHOUT_GRADIENT = {"lt", "le", "gt", "ge", "eq", "ne", "full", "full_like", "new_full", "scalar_tensor"}
#: Functions that pass their numbers to one operator as they are, whatever their values.
_DIRECT = {
    *("add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "pow", "clamp", "clamp_min", "clamp_max"),
    *_WITHOUT_GRADIENT,
    *("masked_fill", "fill", "foreach_add", "foreach_sub", "foreach_mul", "foreach_div", "foreach_lerp"),
}
_SPELLINGS = {
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "truediv": "div",
    "idiv": "div",
    "radd": "add",
    "rmul": "mul",
}
#: The same sums with a tensor for the number, which is what the backward pass then uses too.
_WITH_TENSOR: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rsub": torch.rsub,
    "rdiv": lambda tensor, number: tensor.reciprocal() * number,
}


def call(func: Any, args: Any, kwargs: Any, operations: list[Operation]) -> Any:
    """``operations`` is the recording so far. A number that cannot be followed is pinned to its value."""
    given = getattr(func, "__name__", "")
    name = _SPELLINGS.get(given.strip("_"), given.strip("_"))
    tracked = (
        name not in _WITHOUT_GRADIENT
        and torch.is_grad_enabled()
        and any(isinstance(a, Tensor) and a.requires_grad for a in (*args, *kwargs.values()))
    )
    if name in _WITH_TENSOR and len(args) == 2 and not kwargs and (tracked or name == "rdiv"):
        in_place = given.startswith("__i") or (given.endswith("_") and not given.endswith("__"))
        tensor, number = args
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and type(number) is Number:
            # A scalar on the CPU enters a kernel as a Python number does. Only beside another scalar would it count
            # for the dtype.
            operand = call(torch.scalar_tensor, (number,), {"dtype": torch.float64, "device": "cpu"}, operations)
            result = _WITH_TENSOR[name](tensor if tensor.ndim else tensor.unsqueeze(0), operand)
            result = result if tensor.ndim else result.squeeze(0)
            return tensor.copy_(result) if in_place else result
    if tracked or name not in _DIRECT:
        return func(*with_values(args, Number.pinned), **with_values(kwargs, Number.pinned))

    start, value = len(operations), operator.attrgetter("value")
    result = func(*with_values(args, value), **with_values(kwargs, value))
    direct = len(operations) == start + 1 and operations[start].operator.split(".")[-2].strip("_") == name
    for number in numbers_in([args, kwargs]):
        scalars = operations[start].operands(Scalar) if direct else []
        found = [
            s
            for s in scalars
            if isinstance(s.value, float) == isinstance(number.value, float) and s.value == number.value
        ]
        if len(found) == 1:
            operations[start] = _with_formula(operations[start], found[0], number.formula)
        else:
            number.pinned()
    return result


def _with_formula(operation: Operation, scalar: Scalar, formula: Any) -> Operation:
    return operation.map(lambda operand: Scalar(formula) if operand is scalar else operand)
