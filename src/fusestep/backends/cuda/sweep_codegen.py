"""Generate the Triton source of a kernel that runs sweeps. Each Triton program takes one block of one job."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fusestep.backends import job_table, table
from fusestep.backends.cuda.codegen import KernelEmitter
from fusestep.backends.cuda.ops import TYPES
from fusestep.backends.cuda.tiles import BlockSplit, alignment
from fusestep.backends.cuda.tiling import Tiling, widest_vector
from fusestep.backends.indexing import Rectangle, gather_program, rectangle_program
from fusestep.backends.job_table import KernelLayout
from fusestep.backends.sweeps import IDENTITY, Blocking, Sweep
from fusestep.compiler.program import Extent
from fusestep.compiler.schedule import Operand

_COMBINE = {"sum": "{0} + {1}", "max": "tl.maximum({0}, {1})"}


def kernel_name(layout: KernelLayout) -> str:
    """Return the name under which a profiler shows the kernel."""
    sweeps = [sweep for sweep, _ in layout.cases]
    if any(sweep.writes_tensors for sweep in sweeps):
        return "fusestep_update"
    if any(sweep.reductions for sweep in sweeps):
        return "fusestep_combine" if sweeps[0].combines else "fusestep_reduce"
    return "fusestep_prepare"


def sweep_source(layout: KernelLayout, tiling: Tiling) -> str:
    """Return the source of the kernel ``kernel_name(layout)``."""
    source = _TritonSweeps(tiling)
    source.sweeps(layout)
    return source.text()


class _TritonSweeps(KernelEmitter):
    def sweeps(self, layout: KernelLayout) -> None:
        self._layout = layout
        with self.kernel(kernel_name(layout)):
            self.add(
                "block = first_block + tl.program_id(0)",
                "owner = tl.load(owners + block)",
                f"job = jobs + owner.to(tl.int64) * {layout.record_width}",
                f"entry = entries + (owner // {layout.jobs_per_entry}).to(tl.int64) * {layout.entry_width}",
                # Read before any branch, so that these loads do not wait for one another.
                f"number = block - tl.load(job + {job_table.START})",
                f"size = tl.load(job + {job_table.SIZE})",
                f"case = tl.load(job + {job_table.CASE})",
                f"step = tl.load(entry + {table.STEP})",
                f"noise_offset = tl.load(entry + {table.NOISE_OFFSET})",
            )
            self._tensors = [
                self.name(f"tl.load(entry + {i})") for i in range(table.GRADIENT, layout.first_coefficient)
            ]
            with self.block("if step != 0"):
                for sweep, blocking in self.for_each("case", layout.cases):
                    self._sweep(sweep, blocking)

    def _sweep(self, sweep: Sweep, blocking: Blocking) -> None:
        addresses = {o: self._tensors[o.index] for o in (*sweep.inputs, *sweep.outputs) if o.kind == "tensor"}
        addresses |= {o: self.name(f"tl.load(job + {i})") for i, o in enumerate(sweep.buffers, job_table.BUFFERS)}
        values = {}
        for operand in (operand for operand in sweep.inputs if operand.extent.uniform):
            if operand.kind == "coefficient":
                field = self._layout.first_coefficient + operand.index
                values[operand] = self.name(f"tl.load(entry + {field}).to(tl.float64, bitcast=True)")
            else:
                values[operand] = self.name(f"tl.load({_pointer(addresses, operand)})")

        if sweep.kind == "scalar":
            results = self.run(sweep.program, [values[operand] for operand in sweep.inputs])
            self.add("tl.debug_barrier()  # every thread has read the old values before one writes the new")
            self.add(*(f"tl.store({_pointer(addresses, o)}, {v})" for o, v in zip(sweep.outputs, results, strict=True)))
        elif sweep.kind == "flat":
            self._flat(sweep, blocking, addresses, values)
        else:
            self._tiled(sweep, blocking, addresses, values)
        if sweep.counts:
            with self.block("if number == 0"):
                self.add(f"tl.store(tl.load(entry + {table.COUNTER}).to(tl.pointer_type(tl.int64)), step)")

    def _flat(
        self, sweep: Sweep, blocking: Blocking, addresses: Mapping[Operand, str], values: dict[Operand, str]
    ) -> None:
        threads, block = self.tiling.effort(sweep).threads, blocking.columns
        if self.tiling.updates(sweep):
            split = self.update_split([operand.dtype for operand in sweep.streamed])
        else:
            split = BlockSplit(block, block, min(block, threads * (1 if sweep.unrolled else 4)), widest_vector(sweep))
        self.add(f"start = number * {block}", "left = size - start")
        first_element = self.name("(noise_offset + start).to(tl.int32)")
        sizes = [self.name(f"tl.load(job + {job_table.SHAPE + i})") for i in range(5 if sweep.gathered else 0)]
        totals = {o: self.name(self._identity(o, torch.float64)) for o in sweep.reductions}

        streams = [(addresses[operand], operand.dtype, operand.span) for operand in sweep.streamed]
        read_count = sum(operand in sweep.inputs for operand in sweep.streamed)
        for offsets, accesses in self.accesses(streams, split, read_count):
            mask, streamed = self.lane_mask, dict(zip(sweep.streamed, accesses, strict=True))
            indices = self.run(gather_program(sweep), [self.name(f"start + {offsets}"), *sizes]) if sizes else []
            gathered = dict(zip(sweep.gathered, indices, strict=True))
            for operand in (operand for operand in sweep.inputs if not operand.extent.uniform):
                if operand.kind == "element_index":
                    at = f"(noise_offset + {gathered[operand]}).to(tl.int32)" if operand.cell else None
                    values[operand] = self.name(at or f"{first_element} + {offsets}")
                elif operand in streamed:
                    # Masked lanes hold ones, which keep division and square roots off their slow paths.
                    values[operand] = self.name(streamed[operand].load(idle=1))
                else:
                    values[operand] = self._load(f"{_pointer(addresses, operand)} + {gathered[operand]}", mask)
            results = self.run(sweep.program, [values[operand] for operand in sweep.inputs])
            for operand, result in zip(sweep.outputs, results, strict=True):
                if operand.reduction:
                    terms = self._terms(sweep, operand, result, mask, offsets)
                    self._accumulate(operand, totals[operand], f"tl.{operand.reduction}({terms}).to(tl.float64)")
                elif operand in streamed:
                    self.add(streamed[operand].store(result))
                else:
                    self.add(f"tl.store({_pointer(addresses, operand)} + {gathered[operand]}, {result}, mask={mask})")
        self.add(*(f"tl.store({_pointer(addresses, o)} + number, {total})" for o, total in totals.items()))

    def _tiled(
        self, sweep: Sweep, blocking: Blocking, addresses: Mapping[Operand, str], values: dict[Operand, str]
    ) -> None:
        fields = [self.name(f"tl.load(job + {i})") for i in range(job_table.ROW_BLOCKS, job_table.BUFFERS)]
        block = Rectangle(*self.run(rectangle_program(sweep, blocking), ["number", *fields]))
        streamed = [operand for operand in sweep.streamed if operand.span == 1]
        if blocking.vector == 1 or not streamed:
            return self._rectangle(sweep, blocking, block, addresses, values)
        misaligned = " | ".join(f"({addresses[o]} & {alignment(o.dtype, blocking.vector) - 1})" for o in streamed)
        with self.block(f"if ({misaligned}) == 0"):
            self._rectangle(sweep, blocking, block, addresses, values)
        # With few elements at a time, this rare branch does not set the register count of both.
        with self.block("else"):
            self._rectangle(sweep, blocking._replace(vector=1, is_whole=False), block, addresses, values)

    def _rectangle(
        self,
        sweep: Sweep,
        blocking: Blocking,
        block: Rectangle[str],
        addresses: Mapping[Operand, str],
        values: dict[Operand, str],
    ) -> None:
        """Emit the loop over the rows of a block, a tile at a time."""
        width, height, vector = blocking.columns, self.tiling.tile_rows(sweep, blocking), blocking.vector
        # Several warps could sum down a tile only through shared memory, so each lane then keeps its own total.
        sums_each_tile = self.tiling.effort(sweep).warps == 1

        def whole_vectors(count: str) -> str:
            return self.name(f"{count} // {vector} * {vector}")  # this tells the compiler that it is a multiple

        def within(indices: str, count: str) -> str | None:
            return None if blocking.is_whole else self.name(f"{indices} < {count}")

        row_count, row_stride = self.name(f"{block.rows}.to(tl.int32)"), whole_vectors(block.row_stride)
        columns = self.name(f"tl.arange(0, {width})")
        has_column = within(columns, whole_vectors(f"{block.columns}.to(tl.int32)"))
        across = self.name(f"{columns} * {block.column_stride}") if sweep.interleaved and vector == 1 else columns
        bases = {}
        for operand in (operand for operand in sweep.streamed if operand.span == 1):
            base = f"{_pointer(addresses, operand)} + {block.element}"
            bases[operand] = self.name(
                f"tl.multiple_of({base}, {alignment(operand.dtype, vector)})" if vector > 1 else base
            )
        for operand in (operand for operand in sweep.inputs if operand.extent == Extent.COLUMN):
            value = self._load(f"{_pointer(addresses, operand)} + {block.column} + {across}", has_column)
            values[operand] = self.name(f"{value}[None, :]")
        total_shape = 1 if sums_each_tile else height, width
        totals = {
            operand: self.name(f"tl.broadcast_to({self._identity(operand, dtype)}, {total_shape})")
            for operand, dtype in sweep.result_dtypes.items()
            if operand.reduction and operand.extent != Extent.ROW
        }

        with self.loop(row_count, height) as first:
            rows = self.name(f"{first} + tl.arange(0, {height})")
            has_row, down = within(rows, row_count), self.name(f"{rows} * {block.row_step}")
            mask = has_row and self.name(f"{has_row}[:, None] & {has_column}[None, :]")
            offsets = self.name(f"{rows}[:, None] * {row_stride} + {across}[None, :]")
            for operand in sweep.inputs:
                if operand.kind == "element_index":
                    values[operand] = self.name(f"(noise_offset + {block.element} + {offsets}).to(tl.int32)")
                elif operand in bases:
                    values[operand] = self._load(f"{bases[operand]} + {offsets}", mask)
                elif operand.span > 1:
                    at = f"({block.element} + {offsets}) // {operand.span}"
                    values[operand] = self._load(f"{_pointer(addresses, operand)} + {at}", mask)
                elif operand.extent == Extent.ROW:
                    value = self._load(f"{_pointer(addresses, operand)} + {block.row} + {down}", has_row)
                    values[operand] = self.name(f"{value}[:, None]")
            results = self.run(sweep.program, [values[operand] for operand in sweep.inputs])
            for operand, result in zip(sweep.outputs, results, strict=True):
                if not operand.reduction:
                    self.add(f"tl.store({bases[operand]} + {offsets}, {result}, mask={mask})")
                    continue
                terms = self._terms(sweep, operand, result, mask, offsets)
                if operand in totals:
                    down_tile = f"tl.{operand.reduction}({terms}, 0, keep_dims=True)"
                    self._accumulate(operand, totals[operand], down_tile if sums_each_tile else terms)
                else:
                    target = f"{_pointer(addresses, operand)} + {block.partial_row} + {down}"
                    self.add(f"tl.store({target}, tl.{operand.reduction}({terms}, 1), mask={has_row})")

        for operand, total in totals.items():
            pointer, reduce, dtype = _pointer(addresses, operand), f"tl.{operand.reduction}", TYPES[operand.dtype]
            if operand.extent.uniform:
                self.add(f"tl.store({pointer} + number, {reduce}({total}).to({dtype}))")
            else:
                target = f"{pointer} + {block.partial_column} + {across}"
                self.add(f"tl.store({target}, {reduce}({total}, 0).to({dtype}), mask={has_column})")

    def _load(self, pointers: str, mask: str | None) -> str:
        return self.name(f"tl.load({pointers}, mask={mask}, other=1)" if mask else f"tl.load({pointers})")

    def _identity(self, operand: Operand, dtype: torch.dtype) -> str:
        return self.constant(IDENTITY[str(operand.reduction)], dtype)

    def _terms(self, sweep: Sweep, operand: Operand, result: str, mask: str | None, offsets: str) -> str:
        """Emit a reduction's term for each of ``offsets``. The lanes that hold no element count for nothing."""
        if mask is None:
            return self.name(f"tl.broadcast({result}, {offsets})[0]")
        return self.name(f"tl.where({mask}, {result}, {self._identity(operand, sweep.result_dtypes[operand])})")

    def _accumulate(self, operand: Operand, total: str, value: str) -> None:
        self.add(f"{total} = {_COMBINE[str(operand.reduction)].format(total, value)}")


def _pointer(addresses: Mapping[Operand, str], operand: Operand) -> str:
    return f"{addresses[operand]}.to(tl.pointer_type({TYPES[operand.dtype]}))"
