"""The index arithmetic of sweeps, as int64 programs that every back end runs with its own primitives.

Each program ends its inputs with the five sizes of a ``MemoryShape``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from fusestep.backends.sweeps import Blocking, Sweep
from fusestep.compiler.program import Extent, Program, ProgramBuilder, Value

_T = TypeVar("_T")
#: A size that is known to be 1 stays a Python int, so that the arithmetic with it can be left out.
_Number = Value | int


class Rectangle(NamedTuple, Generic[_T]):
    """The block of a tiled sweep. ``rectangle_program`` returns these fields, which count values, not bytes."""

    rows: _T
    columns: _T
    #: The index of its first element, and the distances to the next row's and to the next column's.
    element: _T
    row_stride: _T
    column_stride: _T
    #: The index of its first row among all rows, and the distance to the next. Columns are ``column_stride`` apart.
    row: _T
    row_step: _T
    column: _T
    #: Like ``row`` and ``column``, in the buffers of partial results.
    partial_row: _T
    partial_column: _T


@functools.cache
def rectangle_program(sweep: Sweep, blocking: Blocking) -> Program:
    """Return the program from a job's block number and its blocks along each axis to that block's ``Rectangle``."""
    builder = ProgramBuilder()
    block, row_blocks, column_blocks = (builder.input(torch.int64) for _ in range(3))
    sizes = outer, major, middle, minor, inner = _sizes(builder, sweep)
    rest, column_block = _divmod(block, column_blocks)
    matrix, row_block = _divmod(rest, row_blocks) if sweep.stacked else (0, rest)
    first_row, first_column = _mul(row_block, blocking.rows), _mul(column_block, blocking.columns)
    element, row, column = (
        _index(extent, sizes, matrix, first_row, first_column) for extent in (Extent.ELEMENT, Extent.ROW, Extent.COLUMN)
    )
    matrices = _mul(outer, middle, inner)
    rectangle = Rectangle(
        rows=_at_most(builder, major, first_row, blocking.rows),
        columns=_at_most(builder, minor, first_column, blocking.columns),
        element=element,
        row_stride=_mul(middle, minor, inner),
        column_stride=inner,
        row=row,
        row_step=_mul(middle, inner),
        column=column,
        partial_row=_add(row, _mul(column_block, matrices, major)),
        partial_column=_add(column, _mul(row_block, matrices, minor)),
    )
    return builder.finish([_value(builder, field) for field in rectangle])


@functools.cache
def gather_program(sweep: Sweep) -> Program:
    """Return the program from the index of a flat sweep's element to the index of each of ``sweep.gathered``."""
    builder = ProgramBuilder()
    index = builder.input(torch.int64, Extent.ELEMENT)
    outer, major, middle, minor, inner = _sizes(builder, sweep)
    results = []
    for operand in sweep.gathered:
        if operand.cell and sweep.unrolled:  # here an element is a whole matrix
            extent, row, column = operand.cell
            sizes = outer, sweep.unrolled[0], middle, sweep.unrolled[1], inner
            results.append(_index(extent, sizes, index, row, column))
        else:
            size, after = (minor, inner) if operand.extent == Extent.ROW else (major, _mul(middle, minor, inner))
            before = _divmod(index, _mul(size, after))[0] if sweep.stacked or operand.extent == Extent.ROW else 0
            results.append(_add(_mul(before, after), _divmod(index, after)[1]))
    return builder.finish([_value(builder, result) for result in results])


def _sizes(builder: ProgramBuilder, sweep: Sweep) -> tuple[_Number, ...]:
    outer, major, middle, minor, inner = (builder.input(torch.int64) for _ in range(5))
    if not sweep.interleaved:
        return outer if sweep.stacked else 1, major, 1, minor, 1
    return outer, major, middle, minor, inner


def _index(extent: Extent, sizes: Sequence[_Number], matrix: _Number, row: _Number, column: _Number) -> _Number:
    """Return the index, among the values of ``extent``, of the one that serves this row and column of a matrix."""
    _, major, middle, minor, inner = sizes
    rest, at_inner = _divmod(matrix, inner)
    index, at_middle = _divmod(rest, middle)
    axes = [*[(major, row)] * extent.has_rows, (middle, at_middle), *[(minor, column)] * extent.has_columns]
    for size, position in (*axes, (inner, at_inner)):
        index = _add(_mul(index, size), position)
    return index


def _at_most(builder: ProgramBuilder, size: _Number, first: _Number, most: int) -> Value:
    left = _value(builder, size) - first
    return (left < most).select(left, most)


def _value(builder: ProgramBuilder, number: _Number) -> Value:
    return builder.const(number, torch.int64) if isinstance(number, int) else number


def _add(a: _Number, b: _Number) -> _Number:
    if isinstance(a, int):
        return a + b if isinstance(b, int) else b + a if a else b
    return a if b == 0 else a + b


def _mul(a: _Number, *others: _Number) -> _Number:
    for b in others:
        if a == 0 or b == 0:
            return 0
        a = a * b if isinstance(a, Value) else b * a
    return a


def _divmod(a: _Number, b: _Number) -> tuple[_Number, _Number]:
    if b == 1 or a == 0:
        return a, 0
    assert isinstance(a, Value)
    quotient = a / b
    return quotient, a - quotient * b
