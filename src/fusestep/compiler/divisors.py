"""Which inputs of a program its first result is only ever divided by."""

from __future__ import annotations

from typing import NamedTuple

from fusestep.compiler.program import Instruction, Program

#: The operand of each primitive whose fall to zero can make the result leap.
_DIVIDES = {"div": 1, "atan2": 1, "pow": 0, "log": 0, "log2": 0, "log10": 0}


class _Reach(NamedTuple):
    """The inputs that reach a value directly, and those that reach it through a divisor."""

    above: frozenset[int] = frozenset()
    below: frozenset[int] = frozenset()


def divisors(program: Program) -> frozenset[int]:
    """Their positions. Rounding one of these to zero would not damp an update, but blow it up."""
    inputs = [_Reach(frozenset([position])) for position in range(len(program.inputs))]
    above, below = program.run(inputs, _apply)[0]
    return below - above


def _apply(instruction: Instruction, operands: list[_Reach]) -> _Reach:
    result = _Reach()
    for position, (above, below) in enumerate(operands):
        if (instruction.op, position) == ("where", 0):  # a condition only chooses
            continue
        if position == _DIVIDES.get(instruction.op):
            above, below = frozenset(), above | below
        result = _Reach(result.above | above, result.below | below)
    return result
