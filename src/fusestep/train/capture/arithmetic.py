"""Call a torch function on changing numbers, so that the recording holds their formulas instead of their values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep.graph.ir import Operation, Scalar
from fusestep.train.capture.numbers import SymNumber, map_numbers, numbers_in

#: Functions that have no backward pass, which could hold a copy of the number.
_WITHOUT_GRADIENT = {"lt", "le", "gt", "ge", "eq", "ne", "full", "full_like", "new_full", "scalar_tensor"}
#: Functions that pass their numbers unchanged to a single operator, whatever the values are.
_DIRECT = {
    *("add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "pow", "clamp", "clamp_min", "clamp_max"),
    *_WITHOUT_GRADIENT,
    *("masked_fill", "fill", "foreach_add", "foreach_sub", "foreach_mul", "foreach_div", "foreach_lerp"),
}
_ALIASES = {
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "truediv": "div",
    "idiv": "div",
    "radd": "add",
    "rmul": "mul",
}
#: The same arithmetic with the number in a tensor. The backward pass then uses that tensor, and not a copy of the
#: number that the recording could not follow.
_WITH_TENSOR: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rsub": torch.rsub,
    "rdiv": lambda tensor, number: tensor.reciprocal() * number,
}


def call(func: Any, args: Any, kwargs: Any, operations: list[Operation]) -> Any:
    """Call ``func``, whose arguments include a ``SymNumber``, and put the number's formula in the recorded operation.

    ``operations`` is the recording so far, and is edited in place. A number that cannot be followed into exactly one
    operand is specialized to its value.
    """
    raw_name = getattr(func, "__name__", "")
    name = _ALIASES.get(raw_name.strip("_"), raw_name.strip("_"))
    needs_grad = (
        name not in _WITHOUT_GRADIENT
        and torch.is_grad_enabled()
        and any(isinstance(a, Tensor) and a.requires_grad for a in (*args, *kwargs.values()))
    )
    if name in _WITH_TENSOR and len(args) == 2 and not kwargs and (needs_grad or name == "rdiv"):
        in_place = raw_name.startswith("__i") or (raw_name.endswith("_") and not raw_name.endswith("__"))
        tensor, number = args
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and type(number) is SymNumber:
            # A 0-dim CPU tensor enters a kernel as a Python number does. It would affect type promotion only beside
            # another 0-dim tensor, hence the ``unsqueeze``.
            operand = call(torch.scalar_tensor, (number,), {"dtype": torch.float64, "device": "cpu"}, operations)
            result = _WITH_TENSOR[name](tensor if tensor.ndim else tensor.unsqueeze(0), operand)
            result = result if tensor.ndim else result.squeeze(0)
            return tensor.copy_(result) if in_place else result
    if needs_grad or name not in _DIRECT:
        return func(*map_numbers(args, SymNumber.specialize), **map_numbers(kwargs, SymNumber.specialize))

    start, value = len(operations), operator.attrgetter("value")
    result = func(*map_numbers(args, value), **map_numbers(kwargs, value))
    direct = len(operations) == start + 1 and operations[start].operator.split(".")[-2].strip("_") == name
    for number in numbers_in([args, kwargs]):
        scalars = operations[start].operands(Scalar) if direct else []
        matches = [
            s
            for s in scalars
            if isinstance(s.value, float) == isinstance(number.value, float) and s.value == number.value
        ]
        if len(matches) == 1:
            operations[start] = _with_formula(operations[start], matches[0], number.formula)
        else:
            number.specialize()
    return result


def _with_formula(operation: Operation, scalar: Scalar, formula: Any) -> Operation:
    return operation.map(lambda operand: Scalar(formula) if operand is scalar else operand)
