"""Generate the Triton source of a step's three passes: measure, decide and update.

In ``measure`` and ``update``, each Triton program (a CUDA thread block) takes one block of one parameter, which it
finds in the table of ``backends/table.py``. ``decide`` runs as a single program, and so does ``total``, which prepares
an all-reduce. The four kernels share one signature, so that Triton builds only one launcher for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fusestep.backends import table
from fusestep.backends.cuda.tiles import Access, BlockSplit, TileEmitter, Tiles
from fusestep.compiler.passes import CONTROL, SETTINGS, Variant, decide
from fusestep.compiler.program import Program
from fusestep.tensor_check.markers import ABSENT


@dataclass(frozen=True)
class Tiling:
    """The elements and warps of one Triton program in each pass. A tile has at least one element for each thread."""

    update_block: int = 1024
    #: A program of the update pass goes through its block in tiles of this size.
    update_tile: int = 1024
    update_warps: int = 4
    measure_block: int = 8192
    measure_warps: int = 4
    decide_warps: int = 16
    #: How many elements a thread loads or stores at once.
    vector: int = 4


#: The tiling for variants that round stochastically, which do much arithmetic on few bytes. Many tiles share the cost
#: of finding the tensors, and loads run ahead. With one warp, passing on the scale of 8-bit state needs no barrier.
ROUNDING_TILING = Tiling(update_block=4096, update_tile=256, update_warps=1, vector=8)
#: How many elements the update pass takes at a time in a block whose tiles are not whole or not aligned.
_UPDATE_NARROW = 128


def step_source(layout: table.TableLayout, tiling: Tiling) -> str:
    """Return the source of ``fusestep_measure``, ``fusestep_total``, ``fusestep_decide`` and ``fusestep_update``."""
    source = _TritonKernels(tiling)
    source.measure(layout)
    source.total()
    source.decide(layout)
    source.update(layout)
    return source.text()


def elementwise_source(program: Program, tiling: Tiling) -> str:
    """Return the source of ``fusestep_elementwise``, which runs a program with no table.

    All of its arguments are integers: the size, the addresses to read and to write, and the bits of the scalars.
    """
    source = _TritonKernels(tiling)
    source.elementwise(program)
    return source.text()


class _TritonKernels(TileEmitter):
    """Emits a module of Triton kernels. Each public method adds the kernel of its name."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self.tiling = tiling
        self.add("import triton", "import triton.language as tl", "from triton.language.extra import libdevice")

    def measure(self, layout: table.TableLayout) -> None:
        """Emit the kernel that writes each block's sum of squared, unscaled gradients to ``sums``."""
        size = self.tiling.measure_block
        with self._kernel("measure"):
            # Go backwards, so that the gradients which the update reads first are still in cache.
            self.add("block = tl.num_programs(0) - 1 - tl.program_id(0)")
            self._find_block(layout, table.MEASURE_START, size)
            self.add("address = tl.load(entries - 1 - owner)", "total = tl.full((), 0, tl.float64)")
            scales = [
                self.name(f"tl.load(scalars + {SETTINGS.index('fixed_scale')})"),
                self.name(f"tl.load(control + {CONTROL.index('dynamic_scale')})"),
            ]
            with self.block(f"if address != {ABSENT}"):
                for variant in self._for_each_variant(layout):
                    dtype = variant.square.inputs[0].dtype
                    narrow = self.tiling.measure_warps * 32 * 8
                    for _, (access,) in self.accesses(["address"], [dtype], [1], BlockSplit(size, size, narrow, 8)):
                        value = self.name(access.load(idle=0))
                        self.add(f"total += tl.sum({self.run(variant.square, [value, *scales])[0]})")
            self.add(
                f"tl.store(sums + block, total * tl.load(entry + {table.NORM_WEIGHT}).to(tl.float64, bitcast=True))"
            )

    def total(self) -> None:
        """Emit the kernel that writes the sum of ``sums``, and 1, to the all-reduce message passed as ``control``."""
        with self._kernel("total"):
            self.add(f"tl.store(control, {self._total()})", "tl.store(control + 1, tl.full((), 1, tl.float64))")

    def _total(self) -> str:
        """Emit the addition of all the partial sums, and return the name of the result."""
        width = self.tiling.decide_warps * 32 * 16
        self.add(f"partial = tl.zeros(({width},), tl.float64)")
        with self._strided("sum_count", width) as (index, mask):
            self.add(f"partial += tl.load(sums + {index}, mask={mask}, other=0)")
        return self.name("tl.sum(partial)")

    def decide(self, layout: table.TableLayout) -> None:
        """Emit the kernel that updates ``control``, and writes each entry's step count and coefficients."""
        threads = self.tiling.decide_warps * 32
        with self._kernel("decide"):
            decision = decide(
                self.run,
                self._total(),
                [self.name(f"tl.load(scalars + {i})") for i in range(len(SETTINGS))],
                [self.name(f"tl.load(control + {i})") for i in range(len(CONTROL))],
            )
            self.add("tl.debug_barrier()  # every warp has read the old fields before one writes the new")
            self.add(*(f"tl.store(control + {i}, {field})" for i, field in enumerate(decision.control)))

            with self._strided("entry_count", threads) as (index, mask):
                self.add(
                    f"entry = entries + {index}.to(tl.int64) * {layout.width}",
                    f"gradient = tl.load(entries - 1 - {index}, mask={mask}, other={ABSENT})",
                    f"tl.store(entry + {table.GRADIENT}, gradient, mask={mask})",
                    f"live = (gradient != {ABSENT}) & ({decision.skipped} == 0)",
                    f"counter = tl.load(entry + {table.COUNTER}, mask=live, other=0).to(tl.pointer_type(tl.int64))",
                    "step = tl.load(counter, mask=live, other=-1) + 1",
                    f"tl.store(entry + {table.STEP}, step, mask={mask})",
                    f"group = scalars + tl.load(entry + {table.SCALARS}, mask=live, other=0)",
                    f"variant = tl.load(entry + {table.VARIANT}, mask=live, other=-1)",
                )
                shared = [self.name("step.to(tl.float64)"), decision.unscale, decision.clip]
                for variant_index, variant in enumerate(layout.variants):
                    matches = self.name(f"variant == {variant_index}")
                    group_scalars = [
                        self.name(f"tl.load(group + {i}, mask={matches}, other=0)") for i in range(variant.scalar_count)
                    ]
                    for i, value in enumerate(self.run(variant.coefficients, shared + group_scalars)):
                        bits = f"{value}.to(tl.int64, bitcast=True)"
                        self.add(f"tl.store(entry + {layout.first_coefficient + i}, {bits}, mask={matches})")

    def update(self, layout: table.TableLayout) -> None:
        """Emit the kernel that applies each entry's variant to its elements, and advances its step counter."""
        size = self.tiling.update_block
        with self._kernel("update"):
            self.add("block = first_block + tl.program_id(0)")
            self._find_block(layout, table.UPDATE_START, size)
            # Read before any branch, so that these loads do not wait for one another.
            self.add(f"step = tl.load(entry + {table.STEP})")
            addresses = [self.name(f"tl.load(entry + {i})") for i in range(table.GRADIENT, layout.first_coefficient)]
            if any(variant.takes_element_index for variant in layout.variants):
                self.add(f"first_element = (tl.load(entry + {table.NOISE_OFFSET}) + start).to(tl.int32)")
            with self.block("if step != 0"):
                for variant in self._for_each_variant(layout):
                    fields = [layout.first_coefficient + i for i in range(len(variant.coefficients.outputs))]
                    coefficients = [self.name(f"tl.load(entry + {i}).to(tl.float64, bitcast=True)") for i in fields]
                    for offsets, accesses in self._update_accesses(addresses, variant.stored_dtypes, variant.spans):
                        elements = [self.name(f"first_element + {offsets}")] if variant.takes_element_index else []
                        self._map(variant.update, accesses, elements + coefficients, accesses[1:])
                with self.block("if start == 0"):
                    self.add(f"tl.store(tl.load(entry + {table.COUNTER}).to(tl.pointer_type(tl.int64)), step)")

    def elementwise(self, program: Program) -> None:
        reads, dtypes = len(program.tensor_dtypes), [*program.tensor_dtypes, *program.output_dtypes]
        names = [f"word{i}" for i in range(1 + len(program.inputs) + len(program.outputs))]
        self.add("", f"@triton.jit(do_not_specialize={names})")
        with self.block(f"def fusestep_elementwise({', '.join(f'{name}: tl.int64' for name in names)})"):
            size, *words = (self.name(f"{name}.to(tl.int64)") for name in names)
            self.add(f"start = tl.program_id(0).to(tl.int64) * {self.tiling.update_block}", f"left = {size} - start")
            scalars = [self.name(f"{word}.to(tl.float64, bitcast=True)") for word in words[len(dtypes) :]]
            for _, accesses in self._update_accesses(words, dtypes, [1] * len(dtypes)):
                self._map(program, accesses[:reads], scalars, accesses[reads:])

    def _map(self, program: Program, reads: list[Access], others: list[str], writes: list[Access]) -> None:
        """Emit one tile's work: load ``reads``, run the program on them and on ``others``, and store to ``writes``."""
        # Masked lanes hold ones, which keep division and square roots off their slow paths.
        values = [self.name(access.load(idle=1)) for access in reads]
        for access, result in zip(writes, self.run(program, values + others), strict=True):
            self.add(access.store(result))

    def _find_block(self, layout: table.TableLayout, start_field: int, size: int) -> None:
        """Emit the look-up of ``block`` in the table, which defines ``entry``, ``start``, ``left`` and ``variant``."""
        self.add(
            "owner = tl.load(owners + block).to(tl.int64)",
            f"entry = entries + owner * {layout.width}",
            f"start = (block - tl.load(entry + {start_field})) * {size}",
            f"left = tl.load(entry + {table.SIZE}) - start",
            f"variant = tl.load(entry + {table.VARIANT})",
        )

    def _update_accesses(self, addresses: list[str], dtypes: list[torch.dtype], spans: Sequence[int]) -> Tiles:
        tiling = self.tiling
        # Use one vector length for all tensors. If the lengths differed, values would pass through shared memory.
        vector = max(4, min(tiling.vector, 16 // max(dtype.itemsize for dtype in dtypes)))
        split = BlockSplit(tiling.update_block, tiling.update_tile, _UPDATE_NARROW, vector)
        return self.accesses(addresses[: len(dtypes)], dtypes, spans, split)

    def _for_each_variant(self, layout: table.TableLayout) -> Iterator[Variant]:
        """Yield each variant inside a branch, so that what the caller emits runs only for that variant's entries."""
        if len(layout.variants) == 1:
            yield layout.variants[0]
            return
        for index, variant in enumerate(layout.variants):
            with self.block(f"{'elif' if index else 'if'} variant == {index}"):
                yield variant

    @contextmanager
    def _strided(self, count: str, width: int) -> Iterator[tuple[str, str]]:
        """Emit a loop over ``count`` items, ``width`` at a time, and yield the names of their indices and mask."""
        with self.loop(count, width) as first:
            index = self.name(f"{first} + tl.arange(0, {width})")
            yield index, self.name(f"{index} < {count}")

    @contextmanager
    def _kernel(self, name: str) -> Iterator[None]:
        self.add("", '@triton.jit(do_not_specialize=["sum_count", "entry_count", "first_block"])')
        with self.block(
            f"def fusestep_{name}(scalars, entries, owners, control, sums, sum_count, entry_count, first_block)"
        ):
            yield
