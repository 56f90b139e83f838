"""Straight-line programs of primitive instructions: the compiler's output, and a back end's input.

A traced rule also has instructions that reduce (``REDUCING`` and ``global_sum``) and one that calls out (``call``).
``schedule.py`` cuts it at those, so a back end implements only the names in ``PRIMITIVES``. It can rely on these rules:

- The operands of an instruction share one dtype, except the condition of ``where``.
- ``div`` on integers rounds down, and its operands are never negative.
- bfloat16 never appears. Its bits are held in an int16.
- Only ``block_max`` reads other elements. It gives the largest value in an element's block (see ``codes.py``), and its
  operand is never negative.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TypeVar

import torch

_T = TypeVar("_T")

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
#: The primitives that a back end takes from a math library.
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
REDUCING = ("sum", "max")


class Extent(IntEnum):
    """What a value has one of for each. A parameter is seen as a stack of matrices in its last two axes.

    Each bit is something that the value may depend on: the tensor, the matrix in the stack, the row, the column. So the
    extent of a result is the bitwise or of those of its operands.
    """

    OPTIMIZER = 0b0000
    TENSOR = 0b0001
    MATRIX = 0b0011
    ROW = 0b0111
    COLUMN = 0b1011
    ELEMENT = 0b1111

    @property
    def uniform(self) -> bool:
        """Whether the value is the same for every element of a tensor."""
        return self <= Extent.TENSOR

    @property
    def has_rows(self) -> bool:
        return bool(self & 0b0100)

    @property
    def has_columns(self) -> bool:
        return bool(self & 0b1000)

    def reduced_axes(self, rank: int, flattened: bool = False) -> tuple[int, ...]:
        """Return the axes of a parameter along which the value is the same.

        A ``flattened`` parameter is one matrix: its first axis is the rows, and all others are the columns.
        """
        if self.uniform:
            return tuple(range(rank))
        rows = 0 if flattened else rank - 2
        lacks = {
            axis: not self.has_rows if axis == rows else axis > rows and not self.has_columns for axis in range(rank)
        }
        return tuple(axis for axis in range(rank) if lacks[axis])


@dataclass(frozen=True)
class Instruction:
    """An operation on earlier instructions, or an ``input``, or a ``const``."""

    op: str
    dtype: torch.dtype
    #: The positions of the operands in the program.
    operands: tuple[int, ...] = ()
    #: An input's position, a constant's value, the extent that is reduced, or the number of a ``global_sum``. It is
    #: text so that NaN equals itself, and 0.0 differs from -0.0.
    literal: str = ""
    extent: Extent = Extent.OPTIMIZER

    @property
    def source(self) -> Extent:
        """The extent over which a reduction runs. Its operand may have a smaller one, and is then repeated."""
        return Extent(int(self.literal))

    @property
    def constant(self) -> int | float:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)


@dataclass(frozen=True)
class Program:
    """A list of instructions that starts with the inputs, and the positions in it of the results."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.instructions, self.outputs))

    @functools.cached_property
    def inputs(self) -> tuple[Instruction, ...]:
        return tuple(instruction for instruction in self.instructions if instruction.op == "input")

    @property
    def tensor_dtypes(self) -> list[torch.dtype]:
        """The dtypes of the inputs that have a value for each element."""
        return [spec.dtype for spec in self.inputs if not spec.extent.uniform]

    @property
    def output_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(self.instructions[index].dtype for index in self.outputs)

    def run(self, inputs: Sequence[_T], apply: Callable[[Instruction, list[_T]], _T]) -> list[_T]:
        """Evaluate the program by calling ``apply(instruction, operands)`` on each instruction after the inputs.

        The values may be of any type, so this both runs a program on tensors and emits it as registers or source text.
        """
        values = list(inputs)
        for instruction in self.instructions[len(inputs) :]:
            values.append(apply(instruction, [values[index] for index in instruction.operands]))
        return [values[index] for index in self.outputs]

    def with_constants(self, constants: Mapping[int, float]) -> Program:
        """Return a copy in which the inputs at the positions in ``constants`` are replaced by those values."""
        builder = ProgramBuilder()
        kept = {i: builder.input(s.dtype, s.extent) for i, s in enumerate(self.inputs) if i not in constants}
        inputs = [kept.get(i) or builder.const(constants[i], spec.dtype) for i, spec in enumerate(self.inputs)]
        return builder.finish(self.run(inputs, builder.copy))

    def depending_on(self, op: str) -> set[int]:
        """Return the positions of the instructions with this ``op``, and of all that depend on them."""
        found: set[int] = set()
        for position, instruction in enumerate(self.instructions):
            if instruction.op == op or not found.isdisjoint(instruction.operands):
                found.add(position)
        return found


class ProgramBuilder:
    """Builds a program, and reuses an instruction that is added twice. Declare all inputs first."""

    def __init__(self) -> None:
        self._positions: dict[Instruction, int] = {}

    def input(self, dtype: torch.dtype, extent: Extent = Extent.OPTIMIZER) -> Value:
        return self._add(Instruction("input", dtype, literal=str(len(self._positions)), extent=extent))

    def const(self, number: float, dtype: torch.dtype) -> Value:
        """Return the constant ``number``, converted to ``dtype`` as torch would."""
        exact = torch.int64 if isinstance(number, int) and abs(number) < 2**63 else torch.float64
        rounded = torch.tensor(number, device="cpu", dtype=exact).to(dtype).item()
        literal = repr(rounded if dtype.is_floating_point else int(rounded))
        return self._add(Instruction("const", dtype, literal=literal))

    def apply(
        self, op: str, dtype: torch.dtype, *operands: Value, literal: str = "", extent: Extent | None = None
    ) -> Value:
        """Add an instruction. Unless an ``extent`` is given, it has the smallest that covers its operands."""
        if extent is None:
            extent = Extent(functools.reduce(operator.or_, (value.instruction.extent for value in operands)))
        return self._add(Instruction(op, dtype, tuple(value.position for value in operands), literal, extent))

    def copy(self, instruction: Instruction, operands: Sequence[Value]) -> Value:
        """Repeat an instruction of another program over values of this one."""
        if instruction.op == "const":
            return self._add(instruction)
        extent = None if instruction.op in PRIMITIVES else instruction.extent
        return self.apply(instruction.op, instruction.dtype, *operands, literal=instruction.literal, extent=extent)

    def finish(self, outputs: Sequence[Value]) -> Program:
        """Return the program that computes ``outputs``. Unused instructions are dropped, but all inputs stay."""
        code = list(self._positions)
        live = {value.position for value in outputs}
        for position in reversed(range(len(code))):
            if position in live or code[position].op == "input":
                live.update((position, *code[position].operands))
        new_position = {old: new for new, old in enumerate(sorted(live))}
        kept = (
            replace(instr, operands=tuple(new_position[i] for i in instr.operands))
            for instr in (code[position] for position in new_position)
        )
        return Program(tuple(kept), tuple(new_position[value.position] for value in outputs))

    def _add(self, instruction: Instruction) -> Value:
        return Value(self, self._positions.setdefault(instruction, len(self._positions)), instruction)


@dataclass(frozen=True, eq=False)
class Value:
    """The result of an instruction. Its operators add more instructions, and turn Python numbers into constants."""

    builder: ProgramBuilder
    position: int
    instruction: Instruction

    @property
    def dtype(self) -> torch.dtype:
        return self.instruction.dtype

    def like(self, other: Value | float) -> Value:
        """Return ``other`` as a ``Value``. A Python number becomes a constant of this value's dtype."""
        return other if isinstance(other, Value) else self.builder.const(other, self.dtype)

    def call(self, op: str, *others: Value | float) -> Value:
        """Apply the primitive ``op`` to this value and ``others``."""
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
        """Return ``torch.where(self, then, otherwise)``. At least one of the two choices must be a ``Value``."""
        template = then if isinstance(then, Value) else otherwise
        assert isinstance(template, Value)
        return self.builder.apply("where", template.dtype, self, template.like(then), template.like(otherwise))

    def reduce(self, op: str, source: Extent, target: Extent) -> Value:
        """Reduce this value, seen as one of the extent ``source``, to ``target``. A whole tensor gives a float64."""
        dtype = torch.float64 if target.uniform else self.dtype
        return self.builder.apply(op, dtype, self, literal=str(int(source)), extent=target)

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
