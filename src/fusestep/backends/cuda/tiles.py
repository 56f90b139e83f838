"""Emit the loops and pointers with which a Triton program goes through its block of some tensors.

A *tile* is the part of a block that the program loads at once. A tensor's *span* is how many elements each of its
values serves: 1, or ``codes.BLOCK`` for the scales of 8-bit state.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from fusestep.backends.cuda.ops import TYPES, TritonEmitter
from fusestep.compiler import codes


class BlockSplit(NamedTuple):
    """The sizes, in elements, by which a Triton program goes through its ``block``.

    It takes a ``tile`` at a time if the tiles are whole and aligned, and each thread then accesses ``vector`` elements
    at once. Otherwise it takes ``narrow`` elements at a time, under a mask.
    """

    block: int
    tile: int
    narrow: int
    vector: int


class Access(NamedTuple):
    """One tile of one tensor in the generated source: the names of its pointers and of its mask, if it needs one."""

    pointers: str
    mask: str | None
    #: The name of the tile's values, if they are loaded already.
    value: str | None = None

    def load(self, idle: int) -> str:
        """Return an expression for the tile's values, with ``idle`` in the lanes that are masked off."""
        if self.value:
            return self.value
        return f"tl.load({self.pointers}, mask={self.mask}, other={idle})" if self.mask else f"tl.load({self.pointers})"

    def store(self, value: str) -> str:
        return f"tl.store({self.pointers}, {value}, mask={self.mask})"


#: For each branch of a kernel: the name of the elements' offsets within the block, and an access for each tensor.
Tiles = Iterator[tuple[str, list[Access]]]


class TileEmitter(TritonEmitter):
    """Emits tiled accesses to tensors.

    The kernel must already define ``start``, the index of the block's first element, and ``left``, the number of
    elements from there to the end of the tensor.
    """

    def accesses(self, tensors: Sequence[tuple[str, torch.dtype, int]], split: BlockSplit, read_count: int) -> Tiles:
        """Emit two branches, and yield inside each so that the caller can emit the work on one tile.

        ``tensors`` has the address, the dtype and the span of each. The first ``read_count`` of them will be loaded.

        The first branch serves a block of whole, aligned tiles. The second serves any other block, in a narrow loop. If
        that loop were unrolled, its many addresses would set the register count, and so the occupancy, of both.
        """
        spans = [span for _, _, span in tensors]
        alignments = [alignment(dtype, split.vector if span == 1 else 1) for _, dtype, span in tensors]
        misaligned = " | ".join(f"({a} & {n - 1})" for (a, _, _), n in zip(tensors, alignments, strict=True))
        typed = [f"{address}.to(tl.pointer_type({TYPES[dtype]}))" for address, dtype, _ in tensors]
        aligned = [f"tl.multiple_of({base}, {n})" for base, n in zip(typed, alignments, strict=True)]
        count = self.name(f"tl.minimum(left, {split.block}).to(tl.int32)")
        if tensors:
            with self.block(f"if (({misaligned} | ({count} & {split.tile - 1})) == 0) & ({count} > 0)"):
                if split.tile == split.block:
                    yield self._tile(aligned, spans, "0", split.tile, None)
                else:
                    yield from self._tiles_ahead(aligned, spans, split.tile, count, read_count)
        with self.block("else") if tensors else nullcontext(), self.loop(count, split.narrow) as first:
            yield self._tile(typed, spans, first, split.narrow, count)
        self.lane_mask = None

    def _tiles_ahead(self, bases: Sequence[str], spans: Sequence[int], size: int, count: str, read_count: int) -> Tiles:
        """Emit a loop over whole tiles, in which each tile is loaded while the one before it is worked on."""
        first_tile = self._tile(bases, spans, "0", size, None)[1]
        preloaded = [self.name(access.load(idle=0)) for access in first_tile[:read_count]]
        with self.loop(count, size) as first:
            values = [self.name(name) for name in preloaded]
            ahead = self.name(f"{first} + {size}")
            for name, access in zip(preloaded, self._tile(bases, spans, ahead, size, None)[1], strict=False):
                self.add(f"{name} = tl.load({access.pointers}, mask={ahead} < {count})")
            offsets, accesses = self._tile(bases, spans, first, size, None)
            yield offsets, [access._replace(value=value) for access, value in itertools.zip_longest(accesses, values)]

    def _tile(
        self, bases: Sequence[str], spans: Sequence[int], first: str, size: int, count: str | None
    ) -> tuple[str, list[Access]]:
        """Emit the pointers of ``size`` elements from ``first`` on, masked to the first ``count`` if that is given.

        If elements share scales, the tile is 2D, with one row for each scale.
        """
        if max(spans, default=1) == 1:
            offsets = {1: self.name(f"{first} + tl.arange(0, {size})")}
        else:
            scale_offsets = self.name(f"{first} // {codes.BLOCK} + tl.arange(0, {size // codes.BLOCK})[:, None]")
            elements = self.name(f"{scale_offsets} * {codes.BLOCK} + tl.arange(0, {codes.BLOCK})[None, :]")
            offsets = {1: elements, codes.BLOCK: scale_offsets}
        masks = {span: count and self.name(f"{at} * {span} < {count}") for span, at in offsets.items()}
        self.lane_mask = masks[1]
        starts = {1: "start", codes.BLOCK: f"start // {codes.BLOCK}"}
        pairs = zip(bases, spans, strict=True)
        return offsets[1], [Access(self.name(f"{base} + {starts[n]} + {offsets[n]}"), masks[n]) for base, n in pairs]

    @contextmanager
    def loop(self, count: str, stride: int) -> Iterator[str]:
        """Emit a loop from 0 to ``count`` in steps of ``stride``, and yield the name of its index."""
        first = self.name("tl.full((), 0, tl.int32)")
        with self.block(f"while {first} < {count}"):
            yield first
            self.add(f"{first} += {stride}")


def alignment(dtype: torch.dtype, vector: int) -> int:
    """Return the bytes to which an address must be aligned for a thread to load ``vector`` elements at once."""
    return min(16, vector * dtype.itemsize)
