"""Choose how many elements and warps each Triton program gets. The figures were tuned on an H100 and an H200."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.sweeps import ALL_ROWS, Blocking, Sweep
from fusestep.compiler.program import Extent

_WARP = 32
#: The fewest rows in a block that sums its columns. Its partial results are this much smaller than the tensor.
_COLUMN_SUM_ROWS = 128
_FEW_PARTIALS = 8


class Effort(NamedTuple):
    """The size of the Triton programs for one kind of sweep."""

    warps: int
    #: How many bytes each thread loads before it computes.
    bytes_in_flight: int
    #: The elements in a block, unless the sweep is a flat sum, whose block is what its threads load at once.
    block: int
    most_elements: int = 32

    @property
    def threads(self) -> int:
        return self.warps * _WARP

    def elements(self, sweep: Sweep) -> int:
        """Return how many elements of each tensor a thread loads before it computes: a power of two."""
        read = sum(operand.dtype.itemsize for operand in sweep.streamed if operand in sweep.inputs)
        return min(1 << (max(self.bytes_in_flight // max(read, 1), 1).bit_length() - 1), self.most_elements)


_FLAT_SUM = Effort(warps=4, bytes_in_flight=256, block=0)
#: With one warp, rows and columns are summed without barriers.
_TILED_SUM = Effort(warps=1, bytes_in_flight=128, block=16384)
_TILED_UPDATE = Effort(warps=4, bytes_in_flight=128, block=4096, most_elements=8)
_COMBINING = Effort(warps=4, bytes_in_flight=128, block=0, most_elements=16)


@dataclass(frozen=True)
class Tiling:
    """The elements and warps of the guard's programs and of flat updates. A tile has an element for each thread."""

    #: The block of a flat sweep that writes, and the tiles in which a program goes through it.
    update_block: int = 1024
    update_tile: int = 1024
    update_warps: int = 4
    measure_block: int = 8192
    measure_warps: int = 4
    decide_warps: int = 16
    #: How many elements a thread of a flat sweep that writes loads or stores at once.
    vector: int = 4

    def updates(self, sweep: Sweep) -> bool:
        """Return whether a sweep is tiled by the ``update`` fields."""
        return sweep.kind == "flat" and not sweep.reductions and not sweep.unrolled

    def effort(self, sweep: Sweep) -> Effort:
        """Return the threads of a sweep, and how much each takes at a time."""
        if sweep.kind == "scalar":
            return Effort(1, 0, 1)
        if self.updates(sweep):
            return Effort(self.update_warps, 0, self.update_block)
        if sweep.kind == "flat":
            return _FLAT_SUM
        return _COMBINING if sweep.combines else _TILED_SUM if sweep.reductions else _TILED_UPDATE

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        effort, vector = self.effort(sweep), widest_vector(sweep)
        if self.updates(sweep):
            return Blocking(effort.block)
        if sweep.kind == "flat":
            return Blocking(effort.threads * (2 if sweep.unrolled else max(effort.elements(sweep), vector)))
        while vector > 1 and (shape.minor % vector or shape.inner > 1):
            vector = vector // 2 if vector > 4 else 1
        # One warp spans a row of the block. Many partial results get narrower blocks, and so more programs.
        widest = _WARP if sweep.combines and shape.major > _WARP else _WARP * max(vector, 4)
        columns = min(1 << max(shape.minor - 1, 0).bit_length(), widest)
        rows = effort.block // columns
        if any(operand.extent == Extent.COLUMN for operand in sweep.reductions):
            rows = max(rows, _COLUMN_SUM_ROWS)
        if sweep.combines:  # most sums have few partial results, and a tall tile would be nearly all idle lanes
            rows = _FEW_PARTIALS if shape.major <= _FEW_PARTIALS and columns >= _WARP else ALL_ROWS
        blocking = Blocking(columns, rows, vector)
        is_whole = vector > 1 and not shape.minor % columns and not shape.major % self.tile_rows(sweep, blocking)
        return blocking._replace(is_whole=is_whole and not sweep.combines and shape.minor > 0)

    def tile_rows(self, sweep: Sweep, blocking: Blocking) -> int:
        """Return how many rows of its block a tiled sweep takes at a time."""
        effort = self.effort(sweep)
        # Without vectors, each element needs registers for its own address.
        elements = max(effort.elements(sweep), blocking.vector) if blocking.vector > 1 or sweep.combines else 8
        return max(min(effort.threads * elements // blocking.columns, blocking.rows), 1)


def widest_vector(sweep: Sweep) -> int:
    """Return how many elements a thread should load at once. All tensors get the same, so values stay put."""
    return 8 if all(operand.dtype.itemsize <= 2 for operand in sweep.streamed) else 4


#: The tiling for variants that round stochastically, which do much arithmetic on few bytes. Many tiles share the cost
#: of finding the tensors, and loads run ahead. With one warp, passing on the scale of 8-bit state needs no barrier.
ROUNDING_TILING = Tiling(update_block=4096, update_tile=256, update_warps=1, vector=8)
