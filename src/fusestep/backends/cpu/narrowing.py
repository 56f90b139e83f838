"""Rewrite a program to work on the 16-bit halves of 32-bit values where it can, so that a vector holds twice as many.

On a CPU, 8-bit state is bound by arithmetic, most of which touches only the high half of a float32. The formats are
written in 32 bits because that suits a GPU. The rewritten program gives the same bits.

Each 32-bit value is offered both *whole* and as two *halves*, and the forms that nothing uses are dropped. To go from
one form to the other, the rewritten program has the instructions in ``REARRANGEMENTS``.
"""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

import torch

from fusestep.compiler.program import COMPARISONS, Instruction, Program, ProgramBuilder, Value

#: ``join`` makes an int32 of two int16, and ``high`` and ``low`` take it apart. Those are quickest if whole values hold
#: their elements in another order, so ``reorder`` puts an input into that order and ``restore`` puts a result back.
REARRANGEMENTS = ("join", "high", "low", "reorder", "restore")

_I16, _I32 = torch.int16, torch.int32
_SHORT = (torch.int8, _I16)
_BITWISE = ("and", "or", "xor")


class _Halves(NamedTuple):
    high: Value
    low: Value


#: A result's high and low half. Each is ``None`` unless it follows from the operands' halves.
_Derived = tuple[Value | None, Value | None]


@functools.cache
def narrowed(program: Program) -> Program:
    """Return an equivalent program that does in 16 bits what it can."""
    rewriter = _Rewriter(program)
    return rewriter.builder.finish([rewriter.result(position) for position in program.outputs])


class _Rewriter:
    """Holds the forms of each instruction, by its position in the original program."""

    def __init__(self, program: Program) -> None:
        self.builder = ProgramBuilder()
        self._code = program.instructions
        self._inputs = [self.builder.input(spec.dtype, spec.extent) for spec in program.inputs]
        self._zero = self.builder.const(0, _I16)
        self._whole: list[Value] = []
        self._halves: dict[int, _Halves] = {}
        #: The values that are computed as halves, and joined only where they are needed whole.
        self._narrow: set[int] = set()
        #: The conditions on such values. Their elements are in the halves' order.
        self._conditions: dict[int, Value] = {}
        for position, instruction in enumerate(self._code):
            self._whole.append(self._add(position, instruction))

    def result(self, position: int) -> Value:
        instruction = self._code[position]
        is_shortened = instruction.op == "convert" and instruction.dtype in _SHORT
        if is_shortened and self._code[source := instruction.operands[0]].dtype == _I32:
            return self._halves[source].low.to(instruction.dtype)
        return self._whole[position].call("restore")

    def _add(self, position: int, instruction: Instruction) -> Value:
        """Note an instruction's forms in 16 bits, if it has any, and return its whole form."""
        builder = self.builder
        if instruction.op == "input":
            whole = self._inputs[position].call("reorder")
        else:
            whole = builder.copy(instruction, [self._whole[i] for i in instruction.operands])
        if instruction.dtype == torch.bool and (condition := self._condition(instruction)):
            self._conditions[position] = condition
        if instruction.dtype.itemsize != 4:
            return whole
        high, low = self._derive(instruction)
        self._halves[position] = _Halves(
            high or builder.apply("high", _I16, whole.bitcast(_I32)),
            low or builder.apply("low", _I16, whole.bitcast(_I32)),
        )
        has_narrow_operands = all(i in self._narrow for i in instruction.operands if i in self._halves)
        if high and low and (has_narrow_operands or _same(low, self._zero)):
            self._narrow.add(position)
            return builder.apply("join", _I32, high, low).bitcast(instruction.dtype) if instruction.operands else whole
        return whole

    def _derive(self, instruction: Instruction) -> _Derived:
        op, operands = instruction.op, instruction.operands
        if op == "const":
            bits = struct.pack(">i" if instruction.dtype == _I32 else ">f", instruction.constant)
            high, low = (self.builder.const(half, _I16) for half in struct.unpack(">hh", bits))
            return high, low
        if op == "bitcast":
            return self._halves[operands[0]]
        if instruction.dtype != _I32:
            return None, None
        if op == "convert" and self._code[operands[0]].op == "input" and self._code[operands[0]].dtype in _SHORT:
            low = self._inputs[operands[0]].to(_I16)
            return low >> 15, low
        if op == "block_max":
            return self._halves[operands[0]].high.call(op), None
        if op == "where":
            return self._choice(*operands)
        if op in ("shl", "shr") and self._code[operands[1]].op == "const":
            return self._shift(op, self._halves[operands[0]], int(self._code[operands[1]].constant))
        if op in (*_BITWISE, "add", "sub"):
            return self._binary(op, self._halves[operands[0]], self._halves[operands[1]])
        return None, None

    def _binary(self, op: str, a: _Halves, b: _Halves) -> _Derived:
        if op in ("and", "add") and _same(a.low, self._zero):
            a, b = b, a
        if _same(b.low, self._zero):  # then nothing is carried from half to half
            return a.high.call(op, b.high), self._zero if op == "and" else a.low
        return (a.high.call(op, b.high), a.low.call(op, b.low)) if op in _BITWISE else (None, None)

    def _shift(self, op: str, value: _Halves, count: int) -> _Derived:
        high, low = value
        if 16 <= count < 32:
            return (low << (count - 16), self._zero) if op == "shl" else (high >> 15, high >> (count - 16))
        if op == "shl" and 0 < count < 16:
            return (high << count) | ((low >> (16 - count)) & ((1 << count) - 1)), None
        return None, None

    def _choice(self, condition: int, then: int, otherwise: int) -> _Derived:
        a, b, test = self._halves[then], self._halves[otherwise], self._code[condition]
        shared_low = a.low if _same(a.low, b.low) else None
        if narrow := self._conditions.get(condition):
            return narrow.select(a.high, b.high), shared_low or narrow.select(a.low, b.low)
        if test.op in ("lt", "gt") and test.operands == (then, otherwise):  # a minimum or a maximum
            return a.high.call(test.op, b.high).select(a.high, b.high), shared_low
        return None, None

    def _condition(self, instruction: Instruction) -> Value | None:
        op, operands = instruction.op, instruction.operands
        if op in _BITWISE and self._conditions.keys() >= set(operands):
            return self._conditions[operands[0]].call(op, self._conditions[operands[1]])
        if op not in COMPARISONS or self._code[operands[0]].dtype != _I32 or not self._narrow >= set(operands):
            return None
        a, b = (self._halves[i] for i in operands)
        by_high = a.high.call(op, b.high)
        if _same(a.low, b.low):
            return by_high
        # Low halves have no sign, so they compare correctly as int16 once their top bits are flipped.
        by_low = a.low.call("xor", -(2**15)).call(op, b.low.call("xor", -(2**15)))
        return a.high.call("eq", b.high).select(by_low, by_high)


def _same(a: Value, b: Value) -> bool:
    return a.position == b.position
