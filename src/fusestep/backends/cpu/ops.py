"""Translate each primitive of a program into LLVM IR, over vectors of any width."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusestep._llvm.jit import Target
from fusestep.backends.cpu import vector_math
from fusestep.backends.cpu.narrowing import REARRANGEMENTS
from fusestep.compiler.program import COMPARISONS, LIBRARY_FUNCTIONS, Instruction, Program

TYPES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "half",
    torch.float32: "float",
    torch.float64: "double",
}
# No fast-math flags and no fused multiply-add: every back end must round alike.
_FLOAT_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER_BINARY = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {"shr": "ashr"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}


@dataclass(frozen=True)
class Register:
    """A value in the IR: a vector of ``lanes`` elements, or a plain scalar if ``lanes`` is 1."""

    name: str
    dtype: torch.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(dtype: torch.dtype, lanes: int) -> str:
    return TYPES[dtype] if lanes == 1 else f"<{lanes} x {TYPES[dtype]}>"


class LlvmEmitter:
    """Builds the text of an LLVM module, instruction by instruction, and declares the functions that it calls."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self._declarations: dict[str, None] = {}
        #: The mask of the lanes that hold an element, or ``None`` if all do.
        self.lane_mask: Register | None = None

    def text(self) -> str:
        return "\n".join([*self.lines, *self._declarations, ""])

    def add(self, *lines: str) -> None:
        self.lines.extend(lines)

    def name(self, expression: str) -> str:
        """Give the result of ``expression`` a fresh name."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {expression}")
        return name

    def value(self, expression: str, dtype: torch.dtype, lanes: int = 1) -> Register:
        return Register(self.name(expression), dtype, lanes)

    def load(self, base: str, index: str | int, dtype: torch.dtype, lanes: int = 1) -> Register:
        address = self.name(f"getelementptr {TYPES[dtype]}, ptr {base}, i64 {index}")
        return self.value(f"load {vector_type(dtype, lanes)}, ptr {address}, align 1", dtype, lanes)

    def prefetch(self, base: str, index: str, dtype: torch.dtype, distance: int) -> None:
        """Prefetch the cache line ``distance`` bytes past an element. This cannot fault, so any address will do."""
        element = self.name(f"getelementptr {TYPES[dtype]}, ptr {base}, i64 {index}")
        ahead = self.name(f"getelementptr i8, ptr {element}, i64 {distance}")
        self._declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.add(f"  call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")

    def load_pointer(self, base: str, index: int) -> str:
        return self.name(f"inttoptr {self.load(base, index, torch.int64)} to ptr")

    def store(self, value: Register, base: str, index: str | int) -> None:
        address = self.name(f"getelementptr {TYPES[value.dtype]}, ptr {base}, i64 {index}")
        self.add(f"  store {value}, ptr {address}, align 1")

    def broadcast(self, value: Register, lanes: int) -> Register:
        """Repeat a scalar in ``lanes`` lanes. A value that already has that many is returned as it is."""
        if value.lanes == lanes:
            return value
        type_name = vector_type(value.dtype, lanes)
        first = self.name(f"insertelement {type_name} poison, {value}, i32 0")
        shuffle = f"shufflevector {type_name} {first}, {type_name} poison, <{lanes} x i32> zeroinitializer"
        return self.value(shuffle, value.dtype, lanes)

    def consecutive(self, first: Register, lanes: int) -> Register:
        """Return the integer vector ``first, first + 1, ...`` with ``lanes`` elements."""
        if lanes == 1:
            return first
        return self.value(
            f"add {self.broadcast(first, lanes)}, {_integers(range(lanes), first.dtype)}", first.dtype, lanes
        )

    def constant(self, number: float, dtype: torch.dtype) -> Register:
        return Register(
            "0x" + struct.pack(">d", number).hex().upper() if dtype.is_floating_point else str(number), dtype
        )

    def convert(self, value: Register, dtype: torch.dtype) -> Register:
        if value.dtype == dtype:
            return value
        cast = _cast(value.dtype, dtype)
        return self.value(f"{cast} {value} to {vector_type(dtype, value.lanes)}", dtype, value.lanes)

    def gather(self, base: str, indices: Register, dtype: torch.dtype) -> Register:
        """Load one value for each lane of ``indices``."""
        if indices.lanes == 1:
            return self.load(base, indices.name, dtype)
        result = Register("poison", dtype, indices.lanes)
        for lane in range(indices.lanes):
            element = self.load(base, self._lane(indices, lane).name, dtype)
            result = self.value(f"insertelement {result}, {element}, i32 {lane}", dtype, indices.lanes)
        return result

    def scatter(self, values: Register, base: str, indices: Register) -> None:
        """Store one value for each lane of ``indices``."""
        for lane in range(indices.lanes):
            self.store(self._lane(values, lane), base, self._lane(indices, lane).name)

    def combine(self, a: Register, b: Register, reduction: str) -> Register:
        """Return the ``"sum"`` or the ``"max"`` of two floating-point values."""
        if reduction == "sum":
            return self.value(f"fadd {a}, {b.name}", a.dtype, a.lanes)
        larger = self.value(f"fcmp ogt {a}, {b.name}", torch.bool, a.lanes)
        return self.value(f"select {larger}, {a}, {b}", a.dtype, a.lanes)

    def reduce_lanes(self, value: Register, reduction: str) -> Register:
        """Combine the lanes of a vector, half with half, until one value is left."""
        while value.lanes > 2:
            half = value.lanes // 2
            low, high = (self._shuffle(value, value, range(first, first + half)) for first in (0, half))
            value = self.combine(low, high, reduction)
        return value if value.lanes == 1 else self.combine(self._lane(value, 0), self._lane(value, 1), reduction)

    def copy(self, target: str, source: str, size: str) -> None:
        """Emit a ``memcpy`` of ``size`` bytes."""
        self._declarations["declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"] = None
        self.add(f"  call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {source}, i64 {size}, i1 false)")

    def call(self, function: str, result: torch.dtype, lanes: int, *arguments: Register) -> Register:
        type_name = vector_type(result, lanes)
        self._declarations[f"declare {type_name} @{function}({', '.join(a.type for a in arguments)})"] = None
        return self.value(f"call {type_name} @{function}({', '.join(map(str, arguments))})", result, lanes)

    def run(self, program: Program, inputs: Sequence[Register]) -> list[Register]:
        """Emit a program. A result is a vector if any value that it depends on is."""
        return program.run(inputs, self._apply)

    def _apply(self, instruction: Instruction, operands: list[Register]) -> Register:
        op, dtype = instruction.op, instruction.dtype
        if op == "const":
            return self.constant(instruction.constant, dtype)
        lanes = max(operand.lanes for operand in operands)
        operands = [self.broadcast(operand, lanes) for operand in operands]
        first, floating = operands[0], operands[0].dtype.is_floating_point

        if op in LIBRARY_FUNCTIONS:
            return self._library_call(op, operands)
        if op == "block_max":  # the elements that share a scale are exactly one vector
            if self.lane_mask:
                first = self.value(f"select {self.lane_mask}, {first}, {first.type} zeroinitializer", dtype, lanes)
            return self.call(f"llvm.vector.reduce.smax.v{lanes}{TYPES[dtype]}", dtype, 1, first)
        if op in REARRANGEMENTS:
            return self._rearrange(op, operands)
        if op == "div" and not floating:
            return self._quotient(*operands)
        if op in _INTRINSICS and floating:
            suffix = f"{f'v{lanes}' if lanes > 1 else ''}f{dtype.itemsize * 8}"
            return self.call(f"llvm.{_INTRINSICS[op]}.{suffix}", dtype, lanes, first)
        if op == "abs":
            negative = self.value(f"icmp slt {first}, zeroinitializer", torch.bool, lanes)
            negated = self.value(f"sub {first.type} zeroinitializer, {first.name}", dtype, lanes)
            expression = f"select {negative}, {negated}, {first}"
        elif op == "where":
            expression = f"select {', '.join(map(str, operands))}"
        elif op in ("convert", "bitcast"):
            cast = "bitcast" if op == "bitcast" else _cast(first.dtype, dtype)
            expression = f"{cast} {first} to {vector_type(dtype, lanes)}"
        elif op in COMPARISONS:
            expression = f"{_comparison(op, first.dtype)} {first}, {operands[1].name}"
        else:
            expression = f"{(_FLOAT_BINARY if floating else _INTEGER_BINARY)[op]} {first}, {operands[1].name}"
        return self.value(expression, dtype, lanes)

    def _lane(self, vector: Register, lane: int) -> Register:
        return vector if vector.lanes == 1 else self.value(f"extractelement {vector}, i32 {lane}", vector.dtype)

    def _shuffle(self, first: Register, second: Register, picks: Sequence[int]) -> Register:
        mask = f"<{len(picks)} x i32> {_integers(picks)}"
        return self.value(f"shufflevector {first}, {second}, {mask}", first.dtype, len(picks))

    def _rearrange(self, op: str, operands: list[Register]) -> Register:
        first, lanes = operands[0], operands[0].lanes
        # x86 interleaves the first four of every eight int16 in one instruction, and the other four in another.
        order = sorted(range(lanes), key=lambda element: element & 4)
        places = [order.index(element) for element in range(lanes)]
        if op in ("reorder", "restore"):
            return first if lanes == 1 else self._shuffle(first, first, order if op == "reorder" else places)
        if op == "join" and lanes == 1:
            high, low = (self.name(f"zext {half} to i32") for half in operands)
            return self.value(f"or i32 {self.name(f'shl i32 {high}, 16')}, {low}", torch.int32)
        if op == "join":
            halves = self._shuffle(operands[1], first, [element + half for element in order for half in (0, lanes)])
            return self.value(f"bitcast {halves} to {vector_type(torch.int32, lanes)}", torch.int32, lanes)
        halves = self.value(f"bitcast {first} to {vector_type(torch.int16, 2 * lanes)}", torch.int16, 2 * lanes)
        picks = [2 * place + (op == "high") for place in places]
        return self._lane(halves, picks[0]) if lanes == 1 else self._shuffle(halves, halves, picks)

    def _quotient(self, a: Register, b: Register) -> Register:
        """Divide indices. CPUs have no vector division for integers, but float64 is exact for any size of tensor."""
        if a.lanes == 1:
            return self.value(f"udiv {a}, {b.name}", a.dtype)
        wide, divisor = self.convert(a, torch.float64), self.convert(b, torch.float64)
        return self.convert(self.value(f"fdiv {wide}, {divisor.name}", torch.float64, a.lanes), a.dtype)

    def _library_call(self, op: str, operands: list[Register]) -> Register:
        """Emit a maths function such as ``exp``: SLEEF's if there is one, or else the C library's, lane by lane."""
        dtype, lanes = operands[0].dtype, operands[0].lanes
        function = op if dtype == torch.float64 else f"{op}f"
        if lanes == 1:
            return self.call(function, dtype, 1, *operands)
        if dtype == torch.float32 and self.target.has_avx and vector_math.name_of(op) in vector_math.symbols():
            return self._vector_math(vector_math.name_of(op), operands)
        result = Register("poison", dtype, lanes)
        for lane in range(lanes):
            arguments = [self._lane(vector, lane) for vector in operands]
            element = self.call(function, dtype, 1, *arguments)
            result = self.value(f"insertelement {result}, {element}, i32 {lane}", dtype, lanes)
        return result

    def _vector_math(self, function: str, operands: list[Register]) -> Register:
        """Emit calls of a SLEEF function on slices of the operands, and join the results into one vector."""
        shuffle = self._shuffle
        width = vector_math.LANES
        parts = [
            self.call(function, torch.float32, width, *(shuffle(x, x, range(at, at + width)) for x in operands))
            for at in range(0, operands[0].lanes, width)
        ]
        while len(parts) > 1:
            parts = [
                shuffle(low, high, range(2 * low.lanes)) for low, high in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]


def _integers(values: Sequence[int], dtype: torch.dtype = torch.int32) -> str:
    return f"<{', '.join(f'{TYPES[dtype]} {value}' for value in values)}>"


def _comparison(op: str, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "fcmp une" if op == "ne" else f"fcmp o{op}"
    return f"icmp {'' if op in ('eq', 'ne') else 'u' if dtype == torch.bool else 's'}{op}"


def _cast(source: torch.dtype, target: torch.dtype) -> str:
    if source == torch.bool:
        return "uitofp" if target.is_floating_point else "zext"
    if source.is_floating_point != target.is_floating_point:
        return "sitofp" if target.is_floating_point else "fptosi"
    if source.is_floating_point:
        return "fpext" if target.itemsize > source.itemsize else "fptrunc"
    return "sext" if target.itemsize > source.itemsize else "trunc"
