"""Straight-line programs of primitive elementwise instructions: what a back end compiles.

A back end needs one entry for each name in ``PRIMITIVES``. Operands of an instruction share one
dtype, except the condition of ``where``. bfloat16 never appears: it travels as int16. ``block_max`` alone
looks at other elements: it gives the largest of an element's block, and no operand of it is negative.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

_T = TypeVar("_T")

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LIBRARY_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "erf", "fmod", "hypot"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
PRIMITIVES = (
    *("add", "sub", "mul", "div", "abs", "sqrt", "floor", "ceil", "trunc", "round"),
    *("and", "or", "xor", "shl", "shr", "where", "convert", "bitcast", "block_max"),
    *COMPARISONS,
    *LIBRARY_FUNCTIONS,
)


@dataclass(frozen=True)
class Instruction:
    """A primitive over earlier instructions, or an ``input``, or a ``const``.

    ``literal`` is an input's position or a constant's text (text, so that NaN equals itself and the two
    zeros differ). A ``uniform`` value is the same for every element of a tensor.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    literal: str = ""
    uniform: bool = True

    @property
    def constant(self) -> int | float:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)


@dataclass(frozen=True)
class Program:
    """Instructions in order, the inputs first, and the positions of the results."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        return tuple(instruction for instruction in self.instructions if instruction.op == "input")

    @property
    def tensor_dtypes(self) -> list[torch.dtype]:
        """Those of the inputs that have a value for each element."""
        return [spec.dtype for spec in self.inputs if not spec.uniform]

    @property
    def output_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(self.instructions[index].dtype for index in self.outputs)

    def run(self, inputs: Sequence[_T], apply: Callable[[Instruction, list[_T]], _T]) -> list[_T]:
        """Fold the program over any kind of value: tensors, registers or lines of source."""
        values = list(inputs)
        for instruction in self.instructions[len(inputs) :]:
            values.append(apply(instruction, [values[index] for index in instruction.operands]))
        return [values[index] for index in self.outputs]

    def with_constants(self, constants: Mapping[int, float]) -> Program:
        """The same program without the inputs at these positions, which get fixed values."""
        builder = ProgramBuilder()
        kept = {i: builder.input(s.dtype, s.uniform) for i, s in enumerate(self.inputs) if i not in constants}
        inputs = [kept.get(i) or builder.const(constants[i], spec.dtype) for i, spec in enumerate(self.inputs)]
        return builder.finish(self.run(inputs, builder.copy))

    def split(self) -> tuple[Program, Program]:
        """The work to do once for each tensor, and the work to do for each element.

        The first maps the uniform inputs to float64 coefficients. The second takes the other inputs,
        then those coefficients.
        """
        code = self.instructions
        needed = [index for instr in code if not instr.uniform for index in instr.operands] + list(self.outputs)
        hoisted = [i for i in dict.fromkeys(needed) if code[i].uniform and code[i].op != "const"]

        per_tensor, per_element = ProgramBuilder(), ProgramBuilder()
        tensor_values = {i: per_tensor.input(instr.dtype, True) for i, instr in enumerate(self.inputs) if instr.uniform}
        element_values = {
            i: per_element.input(instr.dtype, False) for i, instr in enumerate(self.inputs) if not instr.uniform
        }
        coefficients = [per_element.input(torch.float64, True) for _ in hoisted]
        element_values |= {i: value.to(code[i].dtype) for i, value in zip(hoisted, coefficients, strict=True)}
        for i, instr in enumerate(code):
            if instr.op != "input" and instr.uniform:
                tensor_values[i] = per_tensor.copy(instr, [tensor_values[index] for index in instr.operands])
            if instr.op == "const" or (instr.op != "input" and not instr.uniform):
                element_values[i] = per_element.copy(instr, [element_values[index] for index in instr.operands])
        return (
            per_tensor.finish([tensor_values[i].to(torch.float64) for i in hoisted]),
            per_element.finish([element_values[i] for i in self.outputs]),
        )


class ProgramBuilder:
    """Collects instructions, sharing equal ones. All inputs are declared first."""

    def __init__(self) -> None:
        self._positions: dict[Instruction, int] = {}

    def input(self, dtype: torch.dtype, uniform: bool) -> Value:
        return self._add(Instruction("input", dtype, literal=str(len(self._positions)), uniform=uniform))

    def const(self, number: float, dtype: torch.dtype) -> Value:
        exact = torch.int64 if isinstance(number, int) and abs(number) < 2**63 else torch.float64
        rounded = torch.tensor(number, device="cpu", dtype=exact).to(dtype).item()
        literal = repr(rounded if dtype.is_floating_point else int(rounded))
        return self._add(Instruction("const", dtype, literal=literal))

    def apply(self, op: str, dtype: torch.dtype, *operands: Value) -> Value:
        uniform = all(value.instruction.uniform for value in operands)
        return self._add(Instruction(op, dtype, tuple(value.position for value in operands), uniform=uniform))

    def copy(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        """Repeat an instruction of another program over values of this one."""
        if instruction.op == "const":
            return self._add(instruction)
        return self.apply(instruction.op, instruction.dtype, *operands)

    def finish(self, outputs: Sequence[Value]) -> Program:
        """The program that computes ``outputs``, without the instructions they do not need."""
        code = list(self._positions)
        live = {value.position for value in outputs}
        for position in reversed(range(len(code))):
            if position in live or code[position].op == "input":
                live.update((position, *code[position].operands))
        new_position = {old: new for new, old in enumerate(sorted(live))}
        kept = (
            Instruction(
                instr.op, instr.dtype, tuple(new_position[i] for i in instr.operands), instr.literal, instr.uniform
            )
            for instr in (code[position] for position in new_position)
        )
        return Program(tuple(kept), tuple(new_position[value.position] for value in outputs))

    def _add(self, instruction: Instruction) -> Value:
        return Value(self, self._positions.setdefault(instruction, len(self._positions)), instruction)


@dataclass(frozen=True, eq=False)
class Value:
    """The result of an instruction, with operators that add further ones. Numbers become constants."""

    builder: ProgramBuilder
    position: int
    instruction: Instruction

    @property
    def dtype(self) -> torch.dtype:
        return self.instruction.dtype

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.builder.const(other, self.dtype)

    def call(self, op: str, *others: Value | float) -> Value:
        dtype = torch.bool if op in COMPARISONS else self.dtype
        return self.builder.apply(op, dtype, self, *map(self.like, others))

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if self.instruction.op == "const":
            return self.builder.const(self.instruction.constant, dtype)
        return self.call("ne", 0) if dtype == torch.bool else self.builder.apply("convert", dtype, self)

    def bitcast(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.builder.apply("bitcast", dtype, self)

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        """``then`` where this condition holds. At least one side must be a value."""
        template = then if isinstance(then, Value) else otherwise
        assert isinstance(template, Value)
        return self.builder.apply("where", template.dtype, self, template.like(then), template.like(otherwise))

    def is_nan(self) -> Value:
        return self.call("ne", self)

    def __add__(self, other: Value | float) -> Value:
        return self.call("or" if self.dtype == torch.bool else "add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.call("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        factor = self.like(other)
        if factor.instruction.op == "const" and factor.instruction.constant == 1:
            return self
        return self.call("and" if self.dtype == torch.bool else "mul", factor)

    def __truediv__(self, other: Value | float) -> Value:
        return self.call("div", other)

    def __and__(self, other: Value | int) -> Value:
        return self.call("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.call("or", other)

    def __invert__(self) -> Value:
        return self.call("xor", -1)

    def __lshift__(self, other: Value | int) -> Value:
        return self.call("shl", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.call("shr", other)

    def __lt__(self, other: Value | float) -> Value:
        return self.call("lt", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.call("gt", other)
