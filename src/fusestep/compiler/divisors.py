"""Which inputs of a program its first result is only ever divided by."""

from __future__ import annotations

from typing import NamedTuple

from fusestep.compiler.program import Instruction, Program

#: The operand of each primitive whose fall to zero can make the result leap.
_DIVISOR_OPERAND = {"div": 1, "atan2": 1, "pow": 0, "log": 0, "log2": 0, "log10": 0}


class _Reach(NamedTuple):
    """The inputs that reach a value directly, and those that reach it through a divisor."""

    direct: frozenset[int] = frozenset()
    as_divisor: frozenset[int] = frozenset()


def divisors(program: Program) -> frozenset[int]:
    """Their positions. Rounding one of these to zero would not damp an update, but blow it up."""
    inputs = [_Reach(frozenset([position])) for position in range(len(program.inputs))]
    direct, as_divisor = program.run(inputs, _propagate)[0]
    return as_divisor - direct


def _propagate(instruction: Instruction, operands: list[_Reach]) -> _Reach:
    result = _Reach()
    for position, (direct, as_divisor) in enumerate(operands):
        if (instruction.op, position) == ("where", 0):  # a condition only chooses
            continue
        if position == _DIVISOR_OPERAND.get(instruction.op):
            direct, as_divisor = frozenset(), direct | as_divisor
        result = _Reach(result.direct | direct, result.as_divisor | as_divisor)
    return result
