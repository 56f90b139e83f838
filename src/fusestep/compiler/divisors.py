"""Find the inputs that a program only ever divides by.

Rounding such an input to zero would blow an update up instead of damping it, so its 8-bit format must never do that.
"""

from __future__ import annotations

from typing import NamedTuple

from fusestep.compiler.program import Instruction, Program

#: The primitives whose result can jump when an operand falls to zero, and that operand. Each counts as a division.
_DIVISOR_OPERAND = {"div": 1, "atan2": 1, "pow": 0, "log": 0, "log2": 0, "log10": 0}


class _Reach(NamedTuple):
    """The inputs that reach a value directly, and those that reach it through a divisor."""

    direct: frozenset[int] = frozenset()
    as_divisor: frozenset[int] = frozenset()


def divisors(program: Program) -> frozenset[int]:
    """Return the positions of the inputs that reach the program's first result only through a divisor."""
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
