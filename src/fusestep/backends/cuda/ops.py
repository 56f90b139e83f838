"""Translate each primitive of a program into one line of Triton."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fusestep.compiler.program import LIBRARY_FUNCTIONS, Instruction, Program

TYPES = {
    torch.bool: "tl.int1",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
#: The template of each primitive. ``{all}`` stands for all of its operands, and ``{type}`` for the result's type.
OPS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"libdevice.{op}({{all}})" for op in (*LIBRARY_FUNCTIONS, "trunc")},
    **{op: f"tl.{op}({{all}})" for op in ("abs", "sqrt", "floor", "ceil", "where")},
    "round": "libdevice.rint({0})",
    "convert": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "block_max": "tl.max({0}, 1, keep_dims=True)",
}
#: Correctly rounded replacements, since Triton's ``/`` and ``tl.sqrt`` are approximate in float32.
_FLOAT32_OPS = {"div": "tl.div_rn({all})", "sqrt": "tl.sqrt_rn({all})"}


class TritonEmitter:
    """Builds Triton source, line by line.

    Every value gets a fresh name, because Triton requires a name to have one type in all branches.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        #: The name of the mask of the lanes that hold an element, or ``None`` if all do.
        self.lane_mask: str | None = None

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def add(self, *lines: str) -> None:
        self.lines.extend("    " * self._depth + line for line in lines)

    def name(self, expression: str) -> str:
        """Assign ``expression`` to a fresh name, and return the name."""
        name = f"v{len(self.lines)}"
        self.add(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Emit ``header``, such as an ``if``, and indent what is emitted inside the context."""
        self.add(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def run(self, program: Program, inputs: Sequence[str]) -> list[str]:
        """Emit a program over the named inputs, and return the names of its results."""
        return program.run(inputs, self._apply)

    def _apply(self, instruction: Instruction, operands: list[str]) -> str:
        op, type_name = instruction.op, TYPES[instruction.dtype]
        if op == "const":
            return self.name(self.constant(instruction.constant, instruction.dtype))
        if op == "div" and not instruction.dtype.is_floating_point:
            return self.name(" // ".join(operands))
        if op == "block_max" and self.lane_mask:
            operands = [self.name(f"tl.where({self.lane_mask}, {operands[0]}, 0)")]
        template = _FLOAT32_OPS.get(op, OPS[op]) if instruction.dtype == torch.float32 else OPS[op]
        return self.name(template.format(*operands, all=", ".join(operands), type=type_name))

    def constant(self, number: float, dtype: torch.dtype) -> str:
        """Return an expression for a number."""
        if math.isfinite(number) and repr(number) != "-0.0":
            return f"tl.full((), {number!r}, {TYPES[dtype]})"
        # Spell the value by its bits: infinity and NaN have no literal, and Triton would drop the sign of a zero.
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        bits = torch.tensor(number, dtype=dtype, device="cpu").view(integer).item()
        return f"tl.full((), {bits}, {TYPES[integer]}).to({TYPES[dtype]}, bitcast=True)"
