"""The plain torch back end, which runs on any device: each primitive is one torch call, and nothing is fused."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fusestep.backends.backend import Backend, Elementwise, JobLaunch, Operands, TableEntry
from fusestep.backends.indexing import gather_program
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.scratch import float64_device
from fusestep.backends.sweeps import ALL_ROWS, IDENTITY, Blocking, Job, Sweep
from fusestep.compiler import codes
from fusestep.compiler.passes import CONTROL, SETTINGS, decide
from fusestep.compiler.program import PRIMITIVES, Extent, Instruction, Program
from fusestep.compiler.schedule import Operand

_TORCH_NAMES = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shl": "bitwise_left_shift",
    "shr": "bitwise_right_shift",
}
#: The torch function for each primitive. ``evaluate`` handles ``convert`` and ``bitcast``, which need a dtype.
OPS: dict[str, Callable[..., Tensor]] = {
    op: getattr(torch, _TORCH_NAMES.get(op, op)) for op in PRIMITIVES if op not in ("convert", "bitcast", "block_max")
} | {"block_max": codes.block_max}
#: Tensors are updated in pieces of this many elements, which bounds the memory of a program's intermediate values.
PIECE = 1 << 20


def evaluate(program: Program, inputs: Sequence[Tensor], default_device: torch.device | None = None) -> list[Tensor]:
    """Run a program on tensors, and return its results. Constants are made on the device of the first input, if any."""
    device = inputs[0].device if inputs else default_device

    def apply(instruction: Instruction, operands: list[Tensor]) -> Tensor:
        if instruction.op == "const":
            return torch.full((), instruction.constant, dtype=instruction.dtype, device=device)
        if instruction.op == "convert":
            return operands[0].to(instruction.dtype)
        if instruction.op == "bitcast":
            return operands[0].view(instruction.dtype)
        if instruction.op == "div" and not instruction.dtype.is_floating_point:
            return operands[0] // operands[1]
        if operands[0].device != device and any(operand.ndim for operand in operands):
            operands = [operand.to(device) for operand in operands]
        return OPS[instruction.op](*operands)

    return program.run(inputs, apply)


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a 1D view of a dense tensor's real elements, in memory order, with its bits read as ``dtype``."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.as_strided((real.numel(),), (1,)).view(dtype)


class TorchBackend(Backend):
    """Interprets the programs with torch operations, one parameter after another."""

    description = "plain torch (not fused)"

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        super().__init__(device, entries, scalar_count)
        self.sum_starts = [0, *itertools.accumulate(-(-entry.size // PIECE) for entry in entries)]
        self.sums = torch.empty(self.sum_starts[-1], dtype=torch.float64, device=float64_device(device))

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        def run(reads: Sequence[Tensor], scalars: Sequence[float], writes: Sequence[Tensor]) -> None:
            scalar_tensors = torch.tensor(scalars, dtype=torch.float64, device="cpu").unbind()
            tensors = map(flat, (*reads, *writes), (*program.tensor_dtypes, *program.output_dtypes))
            for pieces in zip(*(tensor.split(PIECE) for tensor in tensors), strict=True):
                results = evaluate(program, [*pieces[: len(reads)], *scalar_tensors])
                for target, result in zip(pieces[len(reads) :], results, strict=True):
                    target.copy_(result)

        return run

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        return Blocking(ALL_ROWS, ALL_ROWS)

    def compile(self, jobs: Sequence[Job]) -> list[JobLaunch]:
        def run(operands: Operands, entries: range) -> None:
            for job in jobs:
                if job.entry in entries and job.entry in self._decided:
                    self._run(job, self._tensors(operands, job.entry))

        return [run] if jobs else []

    def bind(self, operands: Operands) -> None:
        values = torch.tensor(operands.scalars.values, dtype=torch.float64, device="cpu")
        self._scalars = values.pin_memory() if self.device.type == "cuda" else values  # so that the copy does not wait
        self._scalars = self._scalars.to(float64_device(self.device), non_blocking=self.device.type == "cuda")
        operands.scalars.write_device_values(self._scalars)
        self._kept: Tensor | None = None

    def measure(self, operands: Operands, control: Tensor, entries: range) -> None:
        scales = self._scalars[SETTINGS.index("fixed_scale")], control[CONTROL.index("dynamic_scale")]
        self.sums[self.sum_starts[entries.start] : self.sum_starts[entries.stop]] = 0
        for index in entries:
            entry = self.entries[index]
            if entry.norm_weight and entry.size and (tensors := self._tensors(operands, index)):
                pieces = flat(tensors[1], entry.variant.stored[0].dtype).split(PIECE)
                for place, piece in enumerate(pieces, self.sum_starts[index]):
                    (values,) = evaluate(entry.variant.unscaled, [piece.to(control.device), *scales])
                    self.sums[place] = values.double().square().sum() * entry.norm_weight

    def keep_only(self, flags: Tensor) -> None:
        self._kept = flags

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        squares = control.new_zeros(()) if sums is None else sums.sum()
        decision = decide(evaluate, squares, self._scalars[: len(SETTINGS)].unbind(), control.unbind())
        not_skipped = (decision.skipped == 0).to(self.device)
        #: For each entry that has a gradient, by index: whether to write it, its new step count, and its coefficients.
        self._decided: dict[int, tuple[Tensor, Tensor, list[Tensor]]] = {}
        for index, entry in enumerate(self.entries):
            if tensors := self._tensors(operands, index):
                step = (tensors[0] + 1).to(control.device).to(torch.float64)
                scalars = self._scalars[entry.scalars_start : entry.scalars_start + entry.variant.scalar_count]
                sizes = [step.new_full((), size) for size in entry.sizes]
                inputs = [step, decision.unscale, decision.clip, *scalars, *sizes]
                coefficients = evaluate(entry.variant.coefficients, inputs)
                writes = not_skipped if self._kept is None else not_skipped & self._kept[index].to(self.device)
                self._decided[index] = writes, tensors[0] + writes, coefficients
        control.copy_(torch.stack(list(decision.control)))

    def _run(self, job: Job, tensors: Sequence[Tensor]) -> None:
        sweep, (_, count, coefficients) = job.sweep, self._decided[job.entry]
        places = {o: flat(tensors[1 + o.index], o.dtype) for o in (*sweep.inputs, *sweep.outputs) if o.kind == "tensor"}
        places |= {operand: buffer.view() for operand, buffer in zip(sweep.buffers, job.buffers, strict=True)}
        places |= {operand: coefficients[operand.index] for operand in sweep.inputs if operand.kind == "coefficient"}
        for operand in sweep.reductions:
            places[operand].fill_(IDENTITY[str(operand.reduction)])
        for piece in _pieces(job):
            self._run_piece(job, places, piece)
        if sweep.counts:
            tensors[0].copy_(count)

    def _run_piece(self, job: Job, places: dict[Operand, Tensor], piece: range) -> None:
        sweep, writes = job.sweep, self._decided[job.entry][0]
        elements = functools.partial(torch.arange, piece.start, piece.stop, device=self.device)
        sizes = [torch.full((), size, device=self.device) for size in job.shape[:5] if sweep.gathered]
        indices = evaluate(gather_program(sweep), [elements(), *sizes]) if sizes else []
        gathered = dict(zip(sweep.gathered, indices, strict=True))

        def where(operand: Operand) -> Tensor | slice | int:
            """Return the index of the values that this piece uses."""
            if operand.extent.uniform:
                return 0
            return gathered.get(operand, slice(piece.start // operand.span, -(-piece.stop // operand.span)))

        def load(operand: Operand) -> Tensor:
            if operand.kind == "element_index":
                index = gathered[operand] if operand.cell else elements()
                return (index + self.entries[job.entry].noise_offset).to(torch.int32)
            if operand.kind == "coefficient":
                return places[operand]
            return places[operand][where(operand) if operand.span == 1 else elements() // operand.span]

        inputs = list(map(load, sweep.inputs))
        results = evaluate(sweep.program, inputs, self.device)
        stores = []
        for operand, result in zip(sweep.outputs, results, strict=True):
            place, result = places[operand], result.to(places[operand].device)
            if operand.reduction:
                _reduce(result.expand(len(piece)), operand, job.shape, piece, place)
            else:
                new = result if operand.extent.uniform else result.expand(len(piece))[:: operand.span]
                stores.append((operand, torch.where(writes.to(place.device), new, place[where(operand)])))
        # A result may alias an input, so nothing is written until every new value has been computed.
        for operand, value in stores:
            places[operand][where(operand)] = value

    def _tensors(self, operands: Operands, index: int) -> list[Tensor]:
        """Return an entry's step counter and then its other tensors, or an empty list if it has no gradient."""
        present = [tensor for i in self.entries[index].tensors if (tensor := operands.tensors[i]) is not None]
        return present if len(present) == len(self.entries[index].tensors) else []


def _pieces(job: Job) -> Iterator[range]:
    """Split a job's elements into ranges of about ``PIECE``. If it reduces along an axis, they have whole rows."""
    unit, stack = 1, job.size
    if job.size and any(not operand.extent.uniform for operand in job.sweep.reductions):
        unit, matrix = math.prod(job.shape[2:5]), math.prod(job.shape[1:5])
        unit, stack = (matrix, job.size) if matrix <= PIECE else (unit, matrix)
    length = max(PIECE // unit, 1) * unit
    for first in range(0, job.size, max(stack, 1)):
        yield from (range(start, min(start + length, first + stack)) for start in range(first, first + stack, length))


def _reduce(values: Tensor, operand: Operand, shape: MemoryShape, piece: range, target: Tensor) -> None:
    """Reduce the values of one of ``_pieces`` to the operand's extent, and merge the result into ``target``."""
    reduce, merge = (torch.sum, torch.add) if operand.reduction == "sum" else (torch.amax, torch.maximum)
    slab = shape.middle * shape.minor * shape.inner  # the elements with one index along the outer and the major axis
    if operand.extent.uniform:  # a tiled sweep has a partial result for each matrix, and the first will do
        start, result = 0, reduce(values, 0, keepdim=True)
    elif operand.extent == Extent.ROW:
        start, result = piece.start // shape.minor, reduce(values.reshape(-1, shape.minor, shape.inner), 1)
    else:
        rows = min(len(piece) // slab, shape.major)
        start, result = piece.start // (shape.major * slab) * slab, reduce(values.reshape(-1, rows, slab), 1)
    part = target[start : start + result.numel()]
    part.copy_(merge(part, result.flatten()))
