"""Rewrite an elementwise program as a list of torch operations that move as few bytes as they can.

Each operation reads and writes whole tensors, so its cost is its memory traffic. With a step's numbers known, a factor
of 1 and a ``where`` that goes one way for all elements are dropped, and a result overwrites an operand that is no
longer needed. The weight and the state are then usually computed where they are stored.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusestep.compiler.program import Program

#: The primitives that have a foreach operator of the same name, which can also work in place.
FOREACH = frozenset(
    {"add", "sub", "mul", "div", "abs", "sqrt", "floor", "ceil", "trunc", "round", "exp", "log", "log1p", "expm1"}
)
_COMMUTATIVE = ("add", "mul")


class TorchCall(NamedTuple):
    """One torch call. Values are numbered as the instructions of the program are."""

    op: str
    result: int
    operands: tuple[int, ...]
    #: For ``add``, ``addcmul`` and ``addcdiv``: the number that multiplies the second term, if any, and its sign.
    factor: int | None = None
    sign: int = 1
    #: Whether a foreach operator does it, and whether that overwrites the first operand.
    is_foreach: bool = False
    in_place: bool = False
    #: The values that are not needed afterwards.
    frees: tuple[int, ...] = ()


class Rewritten(NamedTuple):
    """A rewritten program."""

    calls: tuple[TorchCall, ...]
    #: For each output: its value, and the input whose memory that lies in, if any.
    outputs: tuple[tuple[int, int | None], ...]
    #: Whether foreach operators do all of the work.
    are_foreach: bool


@functools.cache
def numbers_of(program: Program) -> tuple[tuple[int, ...], Program]:
    """Return the values that are one number for all elements, and a program from the uniform inputs to those."""
    code = program.instructions
    used = {*program.outputs, *(i for instr in code if not instr.extent.uniform for i in instr.operands)}
    positions = tuple(sorted(i for i in used if code[i].extent.uniform))
    kept = {old: new for new, old in enumerate(i for i, instr in enumerate(code) if instr.extent.uniform)}
    uniform = (dataclasses.replace(code[i], operands=tuple(kept[j] for j in code[i].operands)) for i in kept)
    return positions, Program(tuple(uniform), tuple(kept[i] for i in positions))


@functools.cache
def rewrite(program: Program, ones: frozenset[int], written: tuple[int | None, ...], contracts: bool) -> Rewritten:
    """Return the operations that compute a program's outputs.

    Args:
        program: The program.
        ones: Those of ``numbers_of`` that are 1 or true in this step.
        written: For each output, the input that it replaces, if any.
        contracts: Whether a product and a sum may become one operation, which may round once instead of twice.
    """
    calls, outputs = _simplified(program, ones)
    calls = _needed(_contracted(program, calls, outputs) if contracts else calls, outputs)
    code = program.instructions
    last_use = {value: index for index, call in enumerate(calls) for value in call.operands}
    last_use |= dict.fromkeys(outputs, len(calls))
    #: The input whose memory each value lies in, and the values that may be overwritten after their last use.
    homes: dict[int, int | None] = {index: index for index in range(len(program.inputs))}
    free = {*written, *(call.result for call in calls if call.op != "bitcast")}
    free -= {call.operands[0] for call in calls if call.op == "bitcast"}  # which shares its operand's memory
    is_foreach = [_is_foreach(program, call) for call in calls]
    for index, call in enumerate(calls):
        operands = call.operands
        spare = [value for value in operands if value in free and last_use[value] == index and is_foreach[index]]
        if call.op in _COMMUTATIVE and call.factor is None and operands[1] in spare:
            operands = operands if operands[0] in spare and homes.get(operands[1]) is None else operands[::-1]
        in_place = operands[0] in spare
        homes[call.result] = homes.get(operands[0]) if in_place or call.op == "bitcast" else None
        frees = tuple(value for value in set(operands) if last_use[value] == index and not code[value].extent.uniform)
        calls[index] = call._replace(operands=operands, is_foreach=is_foreach[index], in_place=in_place, frees=frees)
    return Rewritten(tuple(calls), tuple((value, homes.get(value)) for value in outputs), all(is_foreach))


def _simplified(program: Program, ones: frozenset[int]) -> tuple[list[TorchCall], list[int]]:
    """Return an operation for each instruction on elements that does anything, and the values of the outputs."""
    code, calls = program.instructions, []
    same: dict[int, int] = {}
    numbers = {index for index, instruction in enumerate(code) if instruction.extent.uniform}
    for index, instruction in enumerate(code):
        if instruction.op == "input" or index in numbers:
            continue
        op, operands = instruction.op, tuple(same.get(value, value) for value in instruction.operands)
        if op in _COMMUTATIVE and operands[0] in numbers:
            operands = operands[::-1]
        if op == "where" and operands[0] in numbers:
            if (chosen := operands[1 if operands[0] in ones else 2]) not in numbers:
                same[index] = chosen
                continue
        elif op in ("mul", "div") and operands[1] in ones:
            same[index] = operands[0]
            continue
        calls.append(TorchCall(op, index, operands))
    return calls, [same.get(value, value) for value in program.outputs]


def _contracted(program: Program, calls: list[TorchCall], outputs: Sequence[int]) -> list[TorchCall]:
    """Turn ``a + n * b``, ``a + n * b * c`` and ``a + n * (b / c)``, for a number ``n``, into one operation each."""
    code, calls = program.instructions, _needed(calls, outputs)
    uses = Counter([*outputs, *(value for call in calls for value in call.operands)])
    used_once = {call.result: call for call in calls if uses[call.result] == 1 and _is_foreach(program, call)}

    def split(value: int, op: str, by_number: bool) -> tuple[int, ...]:
        """Return the operands, if only one sum needs ``value``, and it is such an ``op``."""
        call = used_once.get(value)
        return call.operands if call and call.op == op and code[call.operands[1]].extent.uniform == by_number else ()

    def unscaled(value: int) -> tuple[int, int | None]:
        operands = split(value, "mul", by_number=True)
        return (operands[0], operands[1]) if operands else (value, None)

    def contract(call: TorchCall) -> TorchCall:
        if call.op not in ("add", "sub") or not _is_foreach(program, call) or code[call.operands[1]].extent.uniform:
            return call
        base, (term, factor) = call.operands[0], unscaled(call.operands[1])
        summing = call._replace(factor=factor, sign=1 if call.op == "add" else -1)
        for op in ("mul", "div"):
            if pair := split(term, op, by_number=False):
                first, factor = unscaled(pair[0]) if factor is None else (pair[0], factor)
                return summing._replace(op=f"addc{op}", operands=(base, first, pair[1]), factor=factor)
        return call if factor is None else summing._replace(op="add", operands=(base, term))

    for index, call in enumerate(calls):
        calls[index] = contract(call)
    return calls


def _needed(calls: Sequence[TorchCall], outputs: Sequence[int]) -> list[TorchCall]:
    needed, kept = set(outputs), []
    for call in reversed(calls):
        if call.result in needed:
            needed.update(call.operands)
            kept.append(call)
    return kept[::-1]


def _is_foreach(program: Program, call: TorchCall) -> bool:
    first = program.instructions[call.operands[0]]
    has_operator = call.op in FOREACH or call.op.startswith("addc")
    return has_operator and first.dtype in (torch.float32, torch.float64) and not first.extent.uniform
