"""Cut a traced program into passes, at its reductions and at its call of ``orthogonalize``.

A *pass* goes once over the elements of a parameter, or over its rows or columns, or computes a few scalars. It
recomputes whatever it needs of its own extent, so scratch memory holds only sums, and the smaller values that a pass
over the elements uses. Weights and state are written last, and so are rounded once. The one exception is state that
nothing reads after ``orthogonalize``: the pass before the call writes it, which saves reading it twice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from fusestep.compiler.program import REDUCING, Extent, Instruction, Program, ProgramBuilder, Value

# A step's stages. Stages 0, 1, ... each end with a sum over the whole optimizer, if the rule takes one. The two stages
# around the call are repeated for each round of the workspace. Shared state is written when all have read it.
WRITE, BEFORE_CALL, AFTER_CALL, WRITE_SHARED = range(1000, 1004)


class Phase(NamedTuple):
    """When a pass runs. The passes of one phase do not depend on one another, so they share their launches."""

    stage: int = 0
    #: How many passes over the elements have been made in this stage.
    level: int = 0
    #: How many smaller passes have followed the last of those.
    step: int = 0


@dataclass(frozen=True)
class Operand:
    """A place that a pass reads or writes.

    ``kind`` is ``"tensor"`` for one of the parameter's tensors, ``"coefficient"`` for a result of the decide pass,
    ``"scratch"`` for a value that one pass leaves for another, ``"shared"`` for state of the whole optimizer,
    ``"global_sum"`` for a tensor's term of such a sum when written and for the sum when read, and ``"element_index"``
    for each element's number, which is not stored. ``index`` tells places of one kind apart.
    """

    kind: Literal["tensor", "coefficient", "scratch", "shared", "global_sum", "element_index"]
    index: int
    dtype: torch.dtype
    extent: Extent
    #: How many elements share one value: 1, or a block for the scales of 8-bit state.
    span: int = 1
    #: For a result: ``"sum"`` or ``"max"``, if the pass reduces it to ``extent`` instead of storing each value.
    reduction: str | None = None
    #: In an unrolled program: the extent that the place really has, and the row and column of this operand in it.
    cell: tuple[Extent, int, int] | None = None


@dataclass(frozen=True, eq=False)
class Pass:
    """A program with no reductions, to be run once for each value of ``extent``, and the places that it uses."""

    phase: Phase
    extent: Extent
    program: Program
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


class _Result(NamedTuple):
    """The instruction at ``position`` is to be computed in a pass over ``extent``, and go to ``target``."""

    position: int
    extent: Extent
    target: Operand


def schedule(
    program: Program, inputs: Sequence[Operand | None], outputs: Sequence[Operand], slot: int
) -> tuple[Program, tuple[Pass, ...]]:
    """Return the program that computes the coefficients, and the passes in order.

    ``inputs`` and ``outputs`` have the place of each of the program's. The inputs with ``None`` are the scalars that
    the decide pass has; they become the inputs of the coefficients' program. ``slot`` is the index of the tensor that
    holds the argument and then the result of the call, if there is one.
    """
    scheduler = _Scheduler(program, inputs, slot)
    passes = scheduler.passes(outputs)
    return scheduler.coefficients(), passes


class _Scheduler:
    def __init__(self, program: Program, inputs: Sequence[Operand | None], slot: int) -> None:
        self._program, self._code, self._inputs, self._slot = program, program.instructions, inputs, slot
        #: Whether the decide pass can compute each instruction.
        self._is_early = [place is None for place in inputs]
        for instruction in self._code[len(inputs) :]:
            is_primitive = instruction.op not in (*REDUCING, "global_sum", "call")
            self._is_early.append(is_primitive and all(self._is_early[i] for i in instruction.operands))
        self._coefficients: dict[int, Operand] = {}
        #: The task that writes each place, and the phase of each task.
        self._writers: dict[Operand, _Result] = {}
        self._phases: dict[_Result, Phase] = {}
        self._scratch_indices: dict[tuple[int, Extent], int] = {}
        self._reads_of: dict[_Result, dict[int, Operand]] = {}

    def passes(self, outputs: Sequence[Operand]) -> tuple[Pass, ...]:
        writes = [
            _Result(position, max(place.extent, Extent.TENSOR), place)
            for position, place in zip(self._program.outputs, outputs, strict=True)
        ]
        ready = {task: self._phase(task) for task in writes}
        is_after_call = [phase for phase in ready.values() if phase.stage == AFTER_CALL]
        last = Phase(AFTER_CALL, max(is_after_call).level + 1) if is_after_call else Phase(WRITE)
        # A smaller state is written after the larger ones, whose passes may read its old value.
        order = {Extent.ELEMENT: last, Extent.TENSOR: last._replace(step=2), Extent.OPTIMIZER: Phase(WRITE_SHARED)}
        self._phases |= {task: order.get(task.target.extent, last._replace(step=1)) for task in writes}
        if is_after_call:
            self._write_before_call([t for t in writes if t.extent == Extent.ELEMENT and ready[t].stage != AFTER_CALL])

        together: dict[tuple[Phase, Extent], list[_Result]] = defaultdict(list)
        for task, phase in self._phases.items():
            together[phase, task.extent].append(task)
        return tuple(self._pass(phase, extent, together[phase, extent]) for phase, extent in sorted(together))

    def coefficients(self) -> Program:
        builder = ProgramBuilder()
        scalars = [i for i, place in enumerate(self._inputs) if place is None]
        values = {i: builder.input(self._code[i].dtype, self._code[i].extent) for i in scalars}
        return builder.finish([self._emit(i, builder, values).to(torch.float64) for i in self._coefficients])

    def _write_before_call(self, writes: list[_Result]) -> None:
        """Move to the pass before the call those of ``writes`` whose old values no later pass reads."""
        while True:
            later = [task for task, phase in self._phases.items() if phase.stage == AFTER_CALL and task not in writes]
            read_later = {place for task in later for place in self._reads(task).values()}
            if all(task.target not in read_later for task in writes):
                break
            writes = [task for task in writes if task.target not in read_later]
        self._phases |= dict.fromkeys(writes, Phase(BEFORE_CALL))

    def _phase(self, task: _Result) -> Phase:
        """Return the first phase in which all that ``task`` reads is ready, and schedule the tasks that write that."""
        if task not in self._phases:
            ready = Phase()
            for writer in filter(None, map(self._writers.get, self._reads(task).values())):
                phase = self._phase(writer)
                if writer.target.kind == "global_sum":
                    phase = Phase(phase.stage + 1)
                ready = max(ready, Phase(AFTER_CALL) if phase.stage == BEFORE_CALL else phase)
            if (task.target.kind, task.target.index) == ("tensor", self._slot):
                self._phases[task] = Phase(BEFORE_CALL)
            elif task.extent == Extent.ELEMENT:
                self._phases[task] = Phase(ready.stage, ready.level + 1)
            else:
                self._phases[task] = ready._replace(step=ready.step + 1)
        return self._phases[task]

    def _reads(self, task: _Result) -> dict[int, Operand]:
        """Return the instructions that ``task`` reads from memory instead of computing them, and their places."""
        if task not in self._reads_of:
            self._reads_of[task] = reads = {}
            pending, seen = [task.position], set()
            while pending:
                if (position := pending.pop()) not in seen:
                    seen.add(position)
                    if place := self._place(position, task.extent):
                        reads[position] = place
                    else:
                        pending += self._code[position].operands
        return self._reads_of[task]

    def _place(self, position: int, extent: Extent) -> Operand | None:
        """Return where a pass over ``extent`` finds an instruction's value, or ``None`` if it must compute that."""
        instruction = self._code[position]
        op, dtype, own = instruction.op, instruction.dtype, instruction.extent
        if op == "const":
            return None
        if self._is_early[position]:
            place = Operand("coefficient", len(self._coefficients), torch.float64, Extent.TENSOR)
            return self._coefficients.setdefault(position, place)
        if op == "input":
            return self._inputs[position]
        if (extent, own) == (Extent.ELEMENT, Extent.MATRIX):
            # A kernel looks values up only by row and by column, so a matrix's value is repeated for each of its rows.
            place = Operand(
                "scratch", self._scratch_index(position, Extent.ROW), _scratch_dtype(instruction), Extent.ROW
            )
            task = _Result(position, Extent.ROW, place)
        elif op in REDUCING:
            place = Operand("scratch", self._scratch_index(position, own), dtype, own)
            task = _Result(instruction.operands[0], instruction.source, replace(place, reduction=op))
        elif op == "global_sum":
            place = Operand("global_sum", int(instruction.literal), dtype, own)
            task = _Result(instruction.operands[0], Extent.TENSOR, replace(place, extent=Extent.TENSOR))
        elif op == "call":
            (argument,), place = instruction.operands, Operand("tensor", self._slot, dtype, own)
            task = _Result(argument, own, replace(place, dtype=self._code[argument].dtype))
        elif extent == Extent.ELEMENT and own != extent:
            place = Operand(
                "scratch", self._scratch_index(position, own), _scratch_dtype(instruction), max(own, Extent.TENSOR)
            )
            task = _Result(position, place.extent, place)
        else:
            return None
        self._writers[place] = task
        return place

    def _scratch_index(self, position: int, extent: Extent) -> int:
        """Number the values in scratch memory as they are met. Unlike positions, that does not depend on dtypes."""
        return self._scratch_indices.setdefault((position, extent), len(self._scratch_indices))

    def _pass(self, phase: Phase, extent: Extent, tasks: Sequence[_Result]) -> Pass:
        reads = {position: place for task in tasks for position, place in self._reads(task).items()}
        builder = ProgramBuilder()
        order = sorted(reads, key=lambda i: (reads[i].extent.uniform, reads[i].kind, reads[i].index, i))
        inputs = [builder.input(reads[position].dtype, reads[position].extent) for position in order]
        values = {i: value.to(self._code[i].dtype) for i, value in zip(order, inputs, strict=True)}
        results = [self._emit(task.position, builder, values) for task in tasks]
        results = [v if t.target.reduction else v.to(t.target.dtype) for v, t in zip(results, tasks, strict=True)]
        places = tuple(reads[position] for position in order)
        return Pass(phase, extent, builder.finish(results), places, tuple(task.target for task in tasks))

    def _emit(self, position: int, builder: ProgramBuilder, values: dict[int, Value]) -> Value:
        """Copy an instruction, and those that it needs and ``values`` lacks, to ``builder``. They keep their order."""
        needed, pending = set(), [position]
        while pending:
            if (index := pending.pop()) not in values and index not in needed:
                needed.add(index)
                pending += self._code[index].operands
        for index in sorted(needed):
            values[index] = builder.copy(self._code[index], [values[i] for i in self._code[index].operands])
        return values[position]


def _scratch_dtype(instruction: Instruction) -> torch.dtype:
    """Return the floating-point dtype in which scratch memory holds an instruction's value."""
    is_narrow = instruction.dtype == torch.float32 or instruction.dtype.itemsize < 4
    return torch.float32 if is_narrow and not instruction.extent.uniform else torch.float64
