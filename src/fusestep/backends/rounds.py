"""Cut the parameters of one device into *rounds*, the parts in which a step under a memory plan updates them.

A round is a few small parameters, or a large one, or the matrices that share a workspace. If the state is offloaded and
the rule works element by element, a large parameter is cut into *pieces*, each with a round of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusestep.backends.backend import TableEntry
from fusestep.backends.memory_shape import MemoryShape
from fusestep.compiler.passes import Variant
from fusestep.compiler.program import Extent
from fusestep.compiler.schedule import Operand

#: A piece starts at a multiple of this many elements, where a block of every back end's measure pass starts too. So
#: the norm has the same partial sums as that of the whole parameter.
UNIT = 1 << 20
#: A device's elements make about this many rounds, each of at least one unit and at most the limit.
_ROUNDS, _MOST_UNITS = 64, 16
WHOLE = slice(0, None)


def round_size(elements: int) -> int:
    """Return how many elements to put in a round, on a device that has ``elements`` in all."""
    return min(max(elements // _ROUNDS // UNIT, 1), _MOST_UNITS) * UNIT


def consecutive(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Split the indices of ``sizes`` into runs, each of which is a single item or adds up to at most ``limit``."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


class Piece(NamedTuple):
    """One table entry under a memory plan: a parameter, or a part of one."""

    entry: int
    #: The parameter's index in the plan, which is also the position of its gradient.
    param: int
    #: The positions of the entry's gradient, weight and state; those of the whole tensors; and its bytes of each.
    positions: Sequence[int]
    sources: Sequence[int]
    parts: Sequence[slice]

    @classmethod
    def whole(cls, index: int, entry: TableEntry) -> Piece:
        positions = list(dict.fromkeys(entry.tensors[1:]))  # an empty matrix lists its gradient twice
        return cls(index, positions[0], positions, positions, [WHOLE] * len(positions))


def cut(
    entries: Sequence[TableEntry], limits: Mapping[int, int], count: int
) -> tuple[list[TableEntry], list[Piece], int]:
    """Cut parameters into pieces, where the rule allows it.

    ``limits`` has the most elements in a piece, for each parameter that may be cut. ``count`` is the number of the
    step's tensors. The parts of tensors get the positions after those.

    Returns:
        The pieces' entries, the pieces, and the number of positions.
    """
    result: list[TableEntry] = []
    pieces: list[Piece] = []
    for entry in entries:
        limit = limits.get(entry.tensors[1], entry.size)
        if entry.size <= limit or not is_elementwise(entry.variant):
            pieces.append(Piece.whole(len(result), entry))
            result.append(entry)
            continue
        for elements in split(entry.size, limit):
            positions = range(count, count := count + len(entry.variant.stored))
            parts = [_bytes_of(operand, elements) for operand in entry.variant.stored]
            pieces.append(Piece(len(result), entry.tensors[1], positions, entry.tensors[1:], parts))
            # Every piece writes the same new count to the one step counter, which the decide pass read for them all.
            tensors, offset = (entry.tensors[0], *positions), (entry.noise_offset + elements.start) % 2**32
            result.append(replace(entry, shape=MemoryShape(minor=len(elements)), tensors=tensors, noise_offset=offset))
    return result, pieces, count


def is_elementwise(variant: Variant) -> bool:
    """Return whether each element's update needs no other element, so that any part can be updated alone."""
    operands = (*variant.stored, *(operand for step in variant.passes for operand in step.outputs))
    return len(variant.passes) == 1 and all(o.extent == Extent.ELEMENT and not o.cell for o in operands)


def split(size: int, limit: int) -> list[range]:
    """Split ``size`` elements into the fewest pieces of at most ``limit``, about equal and starting at whole units."""
    length = math.ceil(size / math.ceil(size / limit) / UNIT) * UNIT
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


def _bytes_of(operand: Operand, elements: range) -> slice:
    size = operand.dtype.itemsize
    return slice(elements.start // operand.span * size, -(-elements.stop // operand.span) * size)
