"""A *sweep*: one pass of a rule as a kernel runs it, in terms of memory rather than of the tensor's own axes.

In a sweep, ``Extent.ELEMENT`` is whatever the pass goes over, ``ROW`` is the major axis of a ``MemoryShape``, and
``COLUMN`` the minor one. A back end implements three kinds:

- ``"scalar"`` runs the program once, on single values.
- ``"flat"`` goes through the elements in the order of memory. It can reduce only to one value.
- ``"tiled"`` goes through each matrix in rectangles, and can also reduce along either axis.

A *block* is the part that one thread of the CPU, or one thread block of the GPU, takes at a time. Each block writes its
own partial result of each reduction, and another sweep combines those in a fixed order.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.scratch import Buffer
from fusestep.compiler.program import Extent, Program, ProgramBuilder
from fusestep.compiler.schedule import Operand, Pass

#: What each reduction gives for no values.
IDENTITY = {"sum": 0.0, "max": float("-inf")}
#: The rows of a block that takes them all.
ALL_ROWS = 1 << 40


@dataclass(frozen=True, eq=False)
class Sweep:
    kind: Literal["scalar", "flat", "tiled"]
    program: Program
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    #: Whether it also advances the parameter's step counter.
    counts: bool = False
    #: Whether there may be several matrices, and whether they may be interleaved (``middle`` or ``inner`` above 1).
    stacked: bool = False
    interleaved: bool = False
    #: The major and the minor size of each matrix, if the program is unrolled over those.
    unrolled: tuple[int, int] | None = None
    #: Whether it combines partial results. Each of its blocks must then take all of the rows.
    combines: bool = False

    @functools.cached_property
    def buffers(self) -> tuple[Operand, ...]:
        """The operands whose addresses a job supplies. The others are found through the parameter's table entry."""
        return tuple(o for o in (*self.inputs, *self.outputs) if o.kind in ("scratch", "shared", "global_sum"))

    @functools.cached_property
    def streamed(self) -> tuple[Operand, ...]:
        """The distinct operands in memory that are laid out like the elements: first those read, then the others."""
        operands = (o for o in (*self.inputs, *self.outputs) if o.extent == Extent.ELEMENT and not o.cell)
        return tuple(dict.fromkeys(operand for operand in operands if operand.kind != "element_index"))

    @functools.cached_property
    def gathered(self) -> tuple[Operand, ...]:
        """The other operands that differ from element to element. A flat sweep computes an index for each."""
        operands = (o for o in (*self.inputs, *self.outputs) if not o.extent.uniform)
        return tuple(dict.fromkeys(o for o in operands if o.cell or o.extent != Extent.ELEMENT))

    @functools.cached_property
    def reductions(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.outputs if operand.reduction)

    @property
    def result_dtypes(self) -> dict[Operand, torch.dtype]:
        """The dtype in which the program gives each output. That of a reduction may be narrower than its place's."""
        return dict(zip(self.outputs, self.program.output_dtypes, strict=True))

    @functools.cached_property
    def writes_tensors(self) -> bool:
        return any(operand.kind == "tensor" for operand in self.outputs)


class Blocking(NamedTuple):
    """A back end's choice of the largest block: ``columns`` elements if the sweep is flat, or a rectangle."""

    columns: int
    rows: int = 1
    #: How many neighbours in a row the kernel may assume to be aligned and all present or all absent.
    vector: int = 1
    #: Whether the back end's tiles fit the matrices exactly, so that it needs no masks.
    is_whole: bool = False

    def counts(self, shape: MemoryShape) -> tuple[int, int]:
        """Return the blocks of a tiled sweep along the major and the minor axis. An empty axis gets one too."""
        return max(-(-shape.major // self.rows), 1), max(-(-shape.minor // self.columns), 1)


class Job(NamedTuple):
    """One sweep for one parameter."""

    #: The parameter's position in the table.
    entry: int
    sweep: Sweep
    blocking: Blocking
    shape: MemoryShape
    #: How many elements it goes over, and in how many blocks.
    size: int
    blocks: int
    #: The memory for each of ``sweep.buffers``. That of a reduction holds one partial result after another.
    buffers: tuple[Buffer, ...]


def sweep_for(
    step: Pass, shape: MemoryShape, unrolled: tuple[int, int] | None, counts: bool
) -> tuple[Sweep, MemoryShape]:
    """Return the sweep that runs a pass for a parameter of ``shape``, and the shape of what that sweep goes over."""
    transposed, matrix_extent = shape.transposed, Extent.MATRIX
    if step.extent.uniform:
        shape = MemoryShape()
    elif step.extent == Extent.MATRIX:
        shape = MemoryShape(minor=shape.matrices)
    elif step.extent != Extent.ELEMENT:
        shape, matrix_extent = shape.of_vector(shape.in_memory(step.extent))
    layout = shape.matrices != 1, shape.middle * shape.inner != 1, not shape.matrices
    return _sweep(step, transposed, matrix_extent, unrolled, counts, *layout), shape


@functools.cache
def _sweep(
    step: Pass,
    transposed: bool,
    matrix_extent: Extent,
    unrolled: tuple[int, int] | None,
    counts: bool,
    stacked: bool,
    interleaved: bool,
    is_empty: bool,
) -> Sweep:
    in_memory = MemoryShape(transposed=transposed).in_memory

    def translate(operand: Operand) -> Operand:
        if operand.extent.uniform:
            return operand
        if operand.cell:
            extent, row, column = operand.cell
            return replace(operand, cell=(in_memory(extent), column, row) if transposed else operand.cell)
        extent = matrix_extent if operand.extent == Extent.MATRIX else in_memory(operand.extent)
        return replace(operand, extent=Extent.ELEMENT if operand.extent == step.extent else extent)

    inputs, outputs = (tuple(map(translate, operands)) for operands in (step.inputs, step.outputs))
    if step.extent.uniform:
        return Sweep("scalar", step.program, inputs, outputs, counts)
    has_cells = any(operand.cell for operand in (*inputs, *outputs))
    has_axes = any(operand.extent in (Extent.ROW, Extent.COLUMN) for operand in (*inputs, *outputs))
    if not has_cells and not has_axes:
        return Sweep("flat", step.program, inputs, outputs, counts)
    # 8-bit state is rounded in runs of neighbours in memory, which a rectangle would cut. And a stack of no matrices
    # has no rectangle whose block could advance the counter.
    is_flat = has_cells or any(operand.span > 1 for operand in outputs) or (is_empty and counts)
    matrix = (unrolled[::-1] if transposed else unrolled) if unrolled and has_cells else None
    return Sweep("flat" if is_flat else "tiled", step.program, inputs, outputs, counts, stacked, interleaved, matrix)


@functools.cache
def combining_sweep(reduction: str, source: torch.dtype, target: torch.dtype) -> Sweep:
    """Return the sweep that reduces partial results, which are the rows of a matrix, in float64."""
    builder = ProgramBuilder()
    program = builder.finish([builder.input(source, Extent.ELEMENT).to(torch.float64)])
    partials = Operand("scratch", 0, source, Extent.ELEMENT)
    result = Operand("scratch", 1, target, Extent.COLUMN, reduction=reduction)
    return Sweep("tiled", program, (partials,), (result,), combines=True)
