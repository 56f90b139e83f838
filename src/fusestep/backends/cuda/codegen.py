"""Generate the Triton source of the guard's passes, measure and decide. ``sweep_codegen.py`` has the rules' passes.

In ``measure``, each Triton program (a CUDA thread block) takes one block of one gradient, which it finds in the table
of ``backends/table.py``. ``decide`` runs as a single program, and so does ``total``, which prepares an all-reduce. All
of a step's kernels share one signature, so that Triton builds only one launcher for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from fusestep.backends import table
from fusestep.backends.cuda.runtime import ARGUMENTS, COUNTS
from fusestep.backends.cuda.squares import sum_of_squares
from fusestep.backends.cuda.tiles import BlockSplit, TileEmitter
from fusestep.backends.cuda.tiling import Tiling
from fusestep.compiler.passes import CONTROL, SETTINGS, decide
from fusestep.compiler.program import Program
from fusestep.tensor_check.markers import ABSENT

_T = TypeVar("_T")

#: How many elements an update takes at a time in a block whose tiles are not whole or not aligned.
_UPDATE_NARROW = 128


def guard_source(layout: table.TableLayout, tiling: Tiling) -> str:
    """Return the source of ``fusestep_measure``, ``fusestep_total``, ``fusestep_fetch`` and ``fusestep_decide``."""
    source = _TritonKernels(tiling)
    source.measure(layout)
    source.total()
    source.fetch()
    source.decide(layout)
    return source.text()


def elementwise_source(program: Program, tiling: Tiling) -> str:
    """Return the source of ``fusestep_elementwise``, which runs a program with no table.

    All of its arguments are integers: the size, the addresses to read and to write, and the bits of the scalars.
    """
    source = _TritonKernels(tiling)
    source.elementwise(program)
    return source.text()


class KernelEmitter(TileEmitter):
    """Emits a module of Triton kernels."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self.tiling = tiling
        self.add("import triton", "import triton.language as tl", "from triton.language.extra import libdevice")

    @contextmanager
    def kernel(self, name: str) -> Iterator[None]:
        self.add("", f"@triton.jit(do_not_specialize={COUNTS})")
        with self.block(f"def {name}({ARGUMENTS})"):
            yield

    def for_each(self, selector: str, choices: Sequence[_T]) -> Iterator[_T]:
        """Yield each choice inside a branch, so that what the caller emits runs only if ``selector`` is its index."""
        if len(choices) == 1:
            yield choices[0]
            return
        for index, choice in enumerate(choices):
            with self.block(f"{'elif' if index else 'if'} {selector} == {index}"):
                yield choice

    def update_split(self, dtypes: Sequence[torch.dtype]) -> BlockSplit:
        """Return how a program goes through its block of tensors with these dtypes, if it writes to them."""
        tiling = self.tiling
        # Use one vector length for all tensors. If the lengths differed, values would pass through shared memory.
        vector = max(4, min(tiling.vector, 16 // max(dtype.itemsize for dtype in dtypes)))
        return BlockSplit(tiling.update_block, tiling.update_tile, _UPDATE_NARROW, vector)


class _TritonKernels(KernelEmitter):
    """Each public method adds the kernel of its name."""

    def measure(self, layout: table.TableLayout) -> None:
        """Emit the kernel that writes each block's sum of squared, unscaled gradients to ``sums``."""
        size = self.tiling.measure_block
        with self.kernel("fusestep_measure"):
            # Go backwards, so that the gradients which the update reads first are still in cache.
            self.add("block = first_block + tl.num_programs(0) - 1 - tl.program_id(0)")
            self.add(
                "owner = tl.load(owners + block).to(tl.int64)",
                f"entry = entries + owner * {layout.width}",
                f"start = (block - tl.load(entry + {table.MEASURE_START})) * {size}",
                f"left = tl.load(entry + {table.SIZE}) - start",
                f"variant = tl.load(entry + {table.VARIANT})",
            )
            self.add("address = tl.load(entries - 1 - owner)", "total = tl.full((), 0, tl.float64)")
            scales = [
                self.name(f"tl.load(scalars + {SETTINGS.index('fixed_scale')})"),
                self.name(f"tl.load(control + {CONTROL.index('dynamic_scale')})"),
            ]
            with self.block(f"if address != {ABSENT}"):
                for variant in self.for_each("variant", layout.variants):
                    program = variant.unscaled
                    tensors = [("address", program.inputs[0].dtype, 1)]
                    for _, (access,) in self.accesses(tensors, BlockSplit(size, size, size, 8), 1):
                        (values,) = self.run(program, [self.name(access.load(idle=0)), *scales])
                        self.add(f"total = {sum_of_squares(self, values, program.output_dtypes[0], size)}")
            self.add(
                f"tl.store(sums + block, total * tl.load(entry + {table.NORM_WEIGHT}).to(tl.float64, bitcast=True))"
            )

    def total(self) -> None:
        """Emit the kernel that writes the sum of ``sums``, and 1, to the all-reduce message passed as ``control``."""
        with self.kernel("fusestep_total"):
            self.add(f"tl.store(control, {self._total()})", "tl.store(control + 1, tl.full((), 1, tl.float64))")

    def fetch(self) -> None:
        """Emit the kernel that copies the head of the table from pinned host memory, which is passed as ``jobs``."""
        with self.kernel("fusestep_fetch"), self._strided("sum_count", self.tiling.decide_warps * 32) as (index, mask):
            self.add(f"tl.store(entries + {index}, tl.load(jobs + {index}, mask={mask}, volatile=True), mask={mask})")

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
        with self.kernel("fusestep_decide"):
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
                    sizes = [
                        self.name(f"tl.load(entry + {i}, mask={matches}, other=0).to(tl.float64, bitcast=True)")
                        for i in range(layout.first_size, layout.first_size + variant.size_count)
                    ]
                    for i, value in enumerate(self.run(variant.coefficients, shared + group_scalars + sizes)):
                        bits = f"{value}.to(tl.int64, bitcast=True)"
                        self.add(f"tl.store(entry + {layout.first_coefficient + i}, {bits}, mask={matches})")

    def elementwise(self, program: Program) -> None:
        reads, dtypes = len(program.tensor_dtypes), [*program.tensor_dtypes, *program.output_dtypes]
        names = [f"word{i}" for i in range(1 + len(program.inputs) + len(program.outputs))]
        self.add("", f"@triton.jit(do_not_specialize={names})")
        with self.block(f"def fusestep_elementwise({', '.join(f'{name}: tl.int64' for name in names)})"):
            size, *words = (self.name(f"{name}.to(tl.int64)") for name in names)
            self.add(f"start = tl.program_id(0).to(tl.int64) * {self.tiling.update_block}", f"left = {size} - start")
            scalars = [self.name(f"{word}.to(tl.float64, bitcast=True)") for word in words[len(dtypes) :]]
            tensors = [(word, dtype, 1) for word, dtype in zip(words, dtypes, strict=False)]
            for _, accesses in self.accesses(tensors, self.update_split(dtypes), reads):
                # Masked lanes hold ones, which keep division and square roots off their slow paths.
                values = [self.name(access.load(idle=1)) for access in accesses[:reads]]
                for access, result in zip(accesses[reads:], self.run(program, values + scalars), strict=True):
                    self.add(access.store(result))

    @contextmanager
    def _strided(self, count: str, width: int) -> Iterator[tuple[str, str]]:
        """Emit a loop over ``count`` items, ``width`` at a time, and yield the names of their indices and mask."""
        with self.loop(count, width) as first:
            index = self.name(f"{first} + tl.arange(0, {width})")
            yield index, self.name(f"{index} < {count}")
