"""How a Triton program goes through its block of some tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fusestep.backends.cuda.ops import TYPES, TritonEmitter
from fusestep.compiler import codes


class BlockSplit(NamedTuple):
    """How a program takes its block: by tiles if those are whole and aligned, or else ``narrow`` at a time."""

    block: int
    tile: int
    narrow: int
    vector: int


class Access(NamedTuple):
    """The names of a tile of pointers, and of the mask that it needs."""

    pointers: str
    mask: str | None
    #: The name of the tile's values, if they are loaded already.
    value: str | None = None

    def load(self, idle: int) -> str:
        if self.value:
            return self.value
        return f"tl.load({self.pointers}, mask={self.mask}, other={idle})" if self.mask else f"tl.load({self.pointers})"

    def store(self, value: str) -> str:
        return f"tl.store({self.pointers}, {value}, mask={self.mask})"


#: The name of the elements' offsets from the program's first, and an access for each tensor.
Tiles = Iterator[tuple[str, list[Access]]]


class TileEmitter(TritonEmitter):
    """The source must have named ``start``, the block's first element, and ``left``, the elements from there on."""

    def accesses(
        self, addresses: Sequence[str], dtypes: Sequence[torch.dtype], spans: Sequence[int], split: BlockSplit
    ) -> Tiles:
        """First for a block of whole, aligned tiles, then for any other.

        The second is a narrow loop. Unrolled, its many addresses would set the register count, and so the
        occupancy, of the first too.
        """
        alignments = [min(16, (split.vector if n == 1 else 1) * t.itemsize) for t, n in zip(dtypes, spans, strict=True)]
        misaligned = " | ".join(f"({a} & {n - 1})" for a, n in zip(addresses, alignments, strict=True))
        typed = [f"{a}.to(tl.pointer_type({TYPES[dtype]}))" for a, dtype in zip(addresses, dtypes, strict=True)]
        aligned = [f"tl.multiple_of({base}, {n})" for base, n in zip(typed, alignments, strict=True)]
        count = self.name(f"tl.minimum(left, {split.block}).to(tl.int32)")
        with self.block(f"if (({misaligned} | ({count} & {split.tile - 1})) == 0) & ({count} > 0)"):
            if split.tile == split.block:
                yield self._tile(aligned, spans, "0", split.tile, None)
            else:
                yield from self._tiles_ahead(aligned, spans, split.tile, count)
        with self.block("else"), self.loop(count, split.narrow) as first:
            yield self._tile(typed, spans, first, split.narrow, count)
        self.lane_mask = None

    def _tiles_ahead(self, bases: Sequence[str], spans: Sequence[int], size: int, count: str) -> Tiles:
        """A loop over whole tiles, in which each is loaded while the one before it is worked on."""
        preloaded = [self.name(access.load(idle=0)) for access in self._tile(bases, spans, "0", size, None)[1]]
        with self.loop(count, size) as first:
            values = [self.name(name) for name in preloaded]
            ahead = self.name(f"{first} + {size}")
            for name, access in zip(preloaded, self._tile(bases, spans, ahead, size, None)[1], strict=True):
                self.add(f"{name} = tl.load({access.pointers}, mask={ahead} < {count})")
            offsets, accesses = self._tile(bases, spans, first, size, None)
            yield offsets, [access._replace(value=value) for access, value in zip(accesses, values, strict=True)]

    def _tile(
        self, bases: Sequence[str], spans: Sequence[int], first: str, size: int, count: str | None
    ) -> tuple[str, list[Access]]:
        """Where elements share scales, the tile has a row for each scale."""
        if max(spans) == 1:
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
        first = self.name("tl.full((), 0, tl.int32)")
        with self.block(f"while {first} < {count}"):
            yield first
            self.add(f"{first} += {stride}")
