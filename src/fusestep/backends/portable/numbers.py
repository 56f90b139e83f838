"""Run a program on single numbers, on the host. The device waits for these, and NumPy takes less time than torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fusestep.compiler.program import PRIMITIVES, Instruction, Program

_NUMPY_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power", "round": "rint"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "shl": "left_shift", "shr": "right_shift"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
    **{op: f"arc{op[1:]}" for op in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
}
OPS: dict[str, Callable[..., Any]] = {
    **{
        op: getattr(np, _NUMPY_NAMES.get(op, op)) for op in set(PRIMITIVES) - {"convert", "bitcast", "block_max", "erf"}
    },
    "erf": math.erf,
    "where": lambda condition, then, otherwise: then if condition else otherwise,
}


def evaluate_numbers(program: Program, inputs: Sequence[float]) -> list[Any]:
    """Run a program whose inputs are float64, and return its results as Python numbers."""
    with np.errstate(all="ignore"):
        return [result.item() for result in program.run(list(map(np.float64, inputs)), _apply)]


def _apply(instruction: Instruction, operands: list[Any]) -> Any:
    op, kind = instruction.op, _numpy_type(instruction.dtype)
    if op == "const":
        return np.array(instruction.constant).astype(kind)[()]
    if op in ("convert", "bitcast"):
        return operands[0].astype(kind) if op == "convert" else operands[0].view(kind)
    if op == "div" and not instruction.dtype.is_floating_point:
        return operands[0] // operands[1]
    return kind(OPS[op](*operands))


@functools.cache
def _numpy_type(dtype: torch.dtype) -> Any:
    return np.dtype(str(dtype).removeprefix("torch.")).type
