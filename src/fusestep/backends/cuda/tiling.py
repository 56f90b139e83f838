"""Choose how many elements and warps each Triton program gets. The figures were tuned on an H100."""

from __future__ import annotations

from dataclasses import dataclass

from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.sweeps import ALL_ROWS, Blocking, Sweep
from fusestep.compiler.program import Extent

_WARP = 32


@dataclass(frozen=True)
class Tiling:
    """The elements and warps of one Triton program in each pass. A tile has at least one element for each thread."""

    #: The block of a flat sweep that writes, and the tiles in which a program goes through it.
    update_block: int = 1024
    update_tile: int = 1024
    update_warps: int = 4
    measure_block: int = 8192
    measure_warps: int = 4
    decide_warps: int = 16
    #: How many elements a thread of a flat sweep that writes loads or stores at once.
    vector: int = 4
    #: The warps of every other sweep but a scalar one.
    warps: int = 4
    #: How many bytes each thread of such a sweep loads before it computes, and into how many elements at most.
    bytes_in_flight: int = 128
    elements_in_flight: int = 32
    #: The elements in the block of a tiled sweep that reduces, and of one that writes.
    reducing_block: int = 16384
    writing_block: int = 2048
    #: The fewest rows in a block that sums its columns. Its partial results are this much smaller than the tensor.
    column_sum_rows: int = 128

    def updates(self, sweep: Sweep) -> bool:
        """Return whether a sweep is tiled by the ``update`` fields."""
        return sweep.kind == "flat" and not sweep.reductions and not sweep.unrolled

    def warps_for(self, sweep: Sweep) -> int:
        return 1 if sweep.kind == "scalar" else self.update_warps if self.updates(sweep) else self.warps

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        threads = self.warps * _WARP
        if self.updates(sweep):
            return Blocking(self.update_block)
        if sweep.kind == "flat":
            return Blocking(threads * (2 if sweep.unrolled else max(self.in_flight(sweep), widest_vector(sweep))))
        vector = widest_vector(sweep)
        while vector > 1 and (shape.minor % vector or shape.inner > 1):
            vector = vector // 2 if vector > 4 else 1
        # One warp spans a row of the block, so that a row is summed with no barrier.
        columns = min(1 << max(shape.minor - 1, 0).bit_length(), _WARP * max(vector, 4))
        rows = (self.reducing_block if sweep.reductions else self.writing_block) // columns
        if any(operand.extent == Extent.COLUMN for operand in sweep.reductions):
            rows = ALL_ROWS if sweep.combines else max(rows, self.column_sum_rows)
        return Blocking(columns, rows, vector)

    def in_flight(self, sweep: Sweep) -> int:
        """Return how many elements of each tensor a thread loads before it computes: a power of two."""
        read = sum(operand.dtype.itemsize for operand in sweep.streamed if operand in sweep.inputs)
        return min(1 << (max(self.bytes_in_flight // max(read, 1), 1).bit_length() - 1), self.elements_in_flight)


def widest_vector(sweep: Sweep) -> int:
    """Return how many elements a thread should load at once. All tensors get the same, so values stay put."""
    return 8 if all(operand.dtype.itemsize <= 2 for operand in sweep.streamed) else 4


#: The tiling for variants that round stochastically, which do much arithmetic on few bytes. Many tiles share the cost
#: of finding the tensors, and loads run ahead. With one warp, passing on the scale of 8-bit state needs no barrier.
ROUNDING_TILING = Tiling(update_block=4096, update_tile=256, update_warps=1, vector=8)
