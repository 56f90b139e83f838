"""Unroll a program over the cells of a tiny matrix, such as the 3 x 3 kernel of a convolution.

Scratch memory for the rows and columns of such matrices would be as large as the weights. In the unrolled program one
"element" is a whole matrix, with an operand for each cell, and a sum over a row is a few additions.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusestep.compiler.operators import ARITHMETIC
from fusestep.compiler.program import REDUCING, Extent, Instruction, Program, ProgramBuilder, Value
from fusestep.compiler.schedule import Operand

#: The most cells that a matrix may have to be unrolled. The program and its registers grow with them.
MOST_CELLS = 16

_Cell = tuple[int, int]
_COMBINE = {"sum": Value.__add__, "max": ARITHMETIC["maximum"]}


class _Cells:
    """A value of the original program: one value of the unrolled program for each cell that its extent tells apart."""

    def __init__(self, extent: Extent, values: dict[_Cell, Value]) -> None:
        self.extent, self._values = extent, values

    def at(self, cell: _Cell) -> Value:
        return self._values[_within(self.extent, cell)]


def _within(extent: Extent, cell: _Cell) -> _Cell:
    """Return ``cell`` with a 0 for each axis that ``extent`` lacks."""
    return cell[0] * extent.has_rows, cell[1] * extent.has_columns


def unroll(
    program: Program, inputs: Sequence[Operand | None], outputs: Sequence[Operand], matrix: tuple[int, int]
) -> tuple[Program, list[Operand | None], list[Operand]]:
    """Return the program for matrices with the shape ``matrix``, and the places of its inputs and its outputs."""
    builder = ProgramBuilder()

    def cells(extent: Extent) -> list[_Cell]:
        return list(
            dict.fromkeys(_within(extent, cell) for cell in itertools.product(range(matrix[0]), range(matrix[1])))
        )

    def place_of(place: Operand, cell: _Cell) -> Operand:
        if place.extent.uniform:
            return place
        # With one cell, every tensor is laid out like the weight, and kernels can take their quickest path.
        return replace(place, extent=Extent.ELEMENT, cell=None if matrix == (1, 1) else (place.extent, *cell))

    def apply(instruction: Instruction, operands: list[_Cells]) -> _Cells:
        op, extent = instruction.op, instruction.extent
        if op not in REDUCING:
            values = {cell: builder.copy(instruction, [x.at(cell) for x in operands]) for cell in cells(extent)}
            return _Cells(extent, values)
        values = {}
        for cell in cells(extent):
            terms = (operands[0].at(other) for other in cells(instruction.source) if _within(extent, other) == cell)
            value = functools.reduce(_COMBINE[op], terms)
            values[cell] = value.reduce(op, Extent.ELEMENT, extent) if extent.uniform else value
        return _Cells(extent, values)

    new_inputs: list[Operand | None] = []
    arguments = []
    for spec, place in zip(program.inputs, inputs, strict=True):
        extent = spec.extent if spec.extent.uniform else Extent.ELEMENT
        arguments.append(_Cells(spec.extent, {cell: builder.input(spec.dtype, extent) for cell in cells(spec.extent)}))
        new_inputs += [place and place_of(place, cell) for cell in cells(spec.extent)]
    pairs = zip(program.run(arguments, apply), outputs, strict=True)
    results = [(value.at(cell), place_of(place, cell)) for value, place in pairs for cell in cells(place.extent)]
    return builder.finish([value for value, _ in results]), new_inputs, [place for _, place in results]
