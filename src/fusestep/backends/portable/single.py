"""Run any sweep on one parameter, a piece at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusestep.backends.indexing import gather_program
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.portable.interpreter import PIECE, evaluate, flat, moved
from fusestep.backends.sweeps import IDENTITY, Job
from fusestep.compiler.program import Extent
from fusestep.compiler.schedule import Operand


def run(job: Job, tensors: Sequence[Tensor], coefficients: Sequence[Tensor], noise_offset: int) -> None:
    """Run a job. ``tensors`` are the parameter's step counter, and then the ``stored`` of its variant."""
    sweep = job.sweep
    places = {o: flat(tensors[1 + o.index], o.dtype) for o in (*sweep.inputs, *sweep.outputs) if o.kind == "tensor"}
    places |= {operand: buffer.view() for operand, buffer in zip(sweep.buffers, job.buffers, strict=True)}
    places |= {operand: coefficients[operand.index] for operand in sweep.inputs if operand.kind == "coefficient"}
    for operand in sweep.reductions:
        places[operand].fill_(IDENTITY[str(operand.reduction)])
    for piece in _pieces(job):
        _run_piece(job, places, piece, noise_offset, tensors[0].device)


def _run_piece(job: Job, places: dict[Operand, Tensor], piece: range, noise_offset: int, device: torch.device) -> None:
    sweep = job.sweep
    elements = functools.partial(torch.arange, piece.start, piece.stop, device=device)
    sizes = [torch.full((), size, device="cpu") for size in job.shape[:5] if sweep.gathered]
    indices = evaluate(gather_program(sweep), [elements(), *sizes]) if sizes else []
    gathered = dict(zip(sweep.gathered, indices, strict=True))

    def where(operand: Operand) -> Tensor | slice | int:
        """Return the index of the values that this piece uses."""
        if operand.extent.uniform:
            return 0
        if operand in gathered:
            return moved(gathered[operand], places[operand].device)
        return slice(piece.start // operand.span, -(-piece.stop // operand.span))

    def load(operand: Operand) -> Tensor:
        if operand.kind == "element_index":
            return ((gathered[operand] if operand.cell else elements()) + noise_offset).to(torch.int32)
        if operand.kind == "coefficient":
            return places[operand]
        return places[operand][where(operand) if operand.span == 1 else elements() // operand.span]

    stores = []
    for operand, result in zip(sweep.outputs, evaluate(sweep.program, list(map(load, sweep.inputs))), strict=True):
        if operand.reduction:
            _reduce(result.expand(len(piece)), operand, job.shape, piece, places[operand])
        else:
            result = moved(result, places[operand].device)
            stores.append(
                (operand, (result if operand.extent.uniform else result.expand(len(piece))[:: operand.span]).clone())
            )
    # A result may alias an input, so nothing is written until every new value has been copied.
    for operand, value in stores:
        places[operand][where(operand)] = value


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
    part.copy_(merge(part, result.flatten().to(part.device)))
