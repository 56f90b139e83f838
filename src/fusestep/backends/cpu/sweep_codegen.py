"""Generate the LLVM IR of a function that runs sweeps. Each thread takes one block of one job at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from fusestep._llvm.jit import Target
from fusestep.backends import job_table, table
from fusestep.backends.cpu.codegen import BLOCK, ENTRIES, JOBS, LANES, FunctionEmitter
from fusestep.backends.cpu.loops import TensorPointer
from fusestep.backends.cpu.narrowing import narrowed
from fusestep.backends.cpu.ops import Register
from fusestep.backends.indexing import Rectangle, gather_program, rectangle_program
from fusestep.backends.job_table import KernelLayout
from fusestep.backends.sweeps import ALL_ROWS, IDENTITY, Blocking, Sweep
from fusestep.compiler import codes
from fusestep.compiler.program import Extent
from fusestep.compiler.schedule import Operand

#: The block of a tiled sweep. Its columns' running sums stay in the first-level cache.
_ROWS, _COLUMNS = 128, 2048
_I64, _F64 = torch.int64, torch.float64


def blocking_for(sweep: Sweep) -> Blocking:
    if sweep.kind == "flat":
        return Blocking(BLOCK // 8 if sweep.unrolled else BLOCK)
    return Blocking(_COLUMNS, ALL_ROWS if sweep.combines else _ROWS)


def sweep_source(layout: KernelLayout, target: Target) -> str:
    """Return the IR of the function ``sweeps``."""
    source = _LlvmSweeps(target)
    source.sweeps(layout)
    return source.text()


class _LlvmSweeps(FunctionEmitter):
    def sweeps(self, layout: KernelLayout) -> None:
        self._layout = layout
        with self._function("sweeps"), self._blocks() as block:
            owner = self._owner(block)
            self._job = self._record(JOBS, owner, layout.record_width)
            self._entry = self._record(
                ENTRIES, self.name(f"udiv i64 {owner}, {layout.jobs_per_entry}"), layout.entry_width
            )
            self._number = self.value(f"sub i64 {block}, {self._field(job_table.START).name}", _I64)
            step = self.load(self._entry, table.STEP, _I64)
            with self._if(f"icmp ne {step}, 0"):
                for sweep, blocking in self._for_each(self._field(job_table.CASE), layout.cases):
                    self._sweep(sweep, blocking)
                    if sweep.counts:
                        with self._if(f"icmp eq {self._number}, 0"):
                            self.store(step, self.load_pointer(self._entry, table.COUNTER), 0)

    def _sweep(self, sweep: Sweep, blocking: Blocking) -> None:
        tensors = (operand for operand in (*sweep.inputs, *sweep.outputs) if operand.kind == "tensor")
        pointers = {o: self.load_pointer(self._entry, table.GRADIENT + o.index) for o in tensors}
        pointers |= {o: self.load_pointer(self._job, i) for i, o in enumerate(sweep.buffers, job_table.BUFFERS)}
        values = {}
        for operand in (operand for operand in sweep.inputs if operand.extent.uniform):
            is_field = operand.kind == "coefficient"
            base, index = (
                (self._entry, self._layout.first_coefficient + operand.index) if is_field else (pointers[operand], 0)
            )
            values[operand] = self.load(base, index, operand.dtype)
        if sweep.kind == "scalar":
            for operand, result in self._results(sweep, values).items():
                self.store(result, pointers[operand], 0)
        elif sweep.kind == "flat":
            self._flat(sweep, blocking, pointers, values)
        else:
            self._tiled(sweep, blocking, pointers, values)

    def _flat(
        self, sweep: Sweep, blocking: Blocking, pointers: Mapping[Operand, str], values: dict[Operand, Register]
    ) -> None:
        start, stop = self._range(self._number.name, self._field(job_table.SIZE), blocking.columns)
        sizes = [self._field(job_table.SHAPE + i) for i in range(5 if sweep.gathered else 0)]
        # 8-bit state needs ``codes.BLOCK`` elements at once, so its last few are padded in scratch.
        is_packed = any(operand.span > 1 for operand in sweep.streamed)
        width = codes.BLOCK if is_packed else LANES // 2 if sweep.unrolled else LANES
        totals = {(o, n): self._new_total(o, _F64, n) for o in sweep.reductions for n in (width, 1)}

        def work(tensors: list[TensorPointer], at: str, index: str, lanes: int) -> None:
            """Emit the work on the elements from ``index`` on, which are at ``at`` in ``tensors``."""
            streamed, gathered = dict(zip(sweep.streamed, tensors, strict=True)), {}
            if sizes:
                elements = self.consecutive(Register(index, _I64), lanes)
                elements = self._unless_idle(elements, Register(index, _I64))
                gathered = dict(zip(sweep.gathered, self.run(gather_program(sweep), [elements, *sizes]), strict=True))
            for operand in (operand for operand in sweep.inputs if not operand.extent.uniform):
                if operand.kind == "element_index":
                    values[operand] = self._noise_index(gathered.get(operand) or Register(index, _I64), lanes)
                elif operand in streamed:
                    values[operand] = self._load_stream(streamed[operand], at, lanes)
                else:
                    values[operand] = self.gather(pointers[operand], gathered[operand], self._held(operand.dtype))
            # The mask of a padded block is in the elements' own order, which a narrowed program does not keep.
            for operand, result in self._results(sweep, values, narrow=is_packed and not self.lane_mask).items():
                if operand.reduction:
                    terms = self._unless_idle(self.broadcast(result, lanes), self._identity(operand, result.dtype))
                    self._accumulate(totals[operand, lanes], self.convert(terms, _F64), operand.reduction)
                elif operand in streamed:
                    self._store_stream(result, streamed[operand], at, lanes)
                else:
                    self.scatter(result, pointers[operand], gathered[operand])

        tensors = [TensorPointer(pointers[o], self._held(o.dtype), o.span) for o in sweep.streamed]
        if is_packed:
            middle = self._end_of_vectors(start, stop, width)
            with self._for(start, middle, width) as index:
                work(tensors, index, index, width)
            written = [operand in sweep.outputs for operand in sweep.streamed]
            with self._if(f"icmp slt i64 {middle}, {stop}"), self._padded(tensors, written, middle, stop) as copies:
                work(copies, "0", middle, width)
        else:
            for index, lanes in self._elements(start, stop, width):
                work(tensors, index, index, lanes)
        for operand in sweep.reductions:
            total = self._sum_up(operand, _F64, {lanes: totals[operand, lanes] for lanes in (width, 1)})
            self.store(total, pointers[operand], self._number.name)

    def _tiled(
        self, sweep: Sweep, blocking: Blocking, pointers: Mapping[Operand, str], values: dict[Operand, Register]
    ) -> None:
        fields = [self._field(i) for i in range(job_table.ROW_BLOCKS, job_table.BUFFERS)]
        block = Rectangle(*(r.name for r in self.run(rectangle_program(sweep, blocking), [self._number, *fields])))
        dtypes, widths = sweep.result_dtypes, (1,) if sweep.interleaved else (LANES, 1)
        by_column = {o: self.alloca(dtypes[o], blocking.columns) for o in sweep.reductions if o.extent == Extent.COLUMN}
        by_row = [operand for operand in sweep.reductions if operand not in by_column]
        totals = {operand: self._new_total(operand, _F64, 1) for operand in by_row if operand.extent.uniform}

        def offset(first: str, count: str, stride: str) -> str:
            return self.name(f"add i64 {first}, {self.name(f'mul i64 {count}, {stride}')}")

        def for_columns(emit: Callable[[str, int], None]) -> None:
            for column, lanes in self._elements("0", block.columns, widths[0]):
                emit(column, lanes)

        def clear(column: str, lanes: int) -> None:
            for operand, sums in by_column.items():
                self.store(self.broadcast(self._identity(operand, dtypes[operand]), lanes), sums, column)

        def work(column: str, lanes: int) -> None:
            index = offset(first, column, block.column_stride)
            for operand in sweep.inputs:
                dtype = self._held(operand.dtype)
                if operand.kind == "element_index":
                    values[operand] = self._noise_index(Register(index, _I64), lanes)
                elif operand.span > 1:
                    elements = self.consecutive(Register(index, _I64), lanes)
                    span = self.broadcast(Register(str(operand.span), _I64), lanes)
                    at = self.value(f"udiv {elements}, {span.name}", _I64, lanes)
                    values[operand] = self.gather(pointers[operand], at, dtype)
                elif operand.extent == Extent.ELEMENT:
                    values[operand] = self._load_stream(TensorPointer(pointers[operand], dtype, 1), index, lanes)
                elif operand.extent == Extent.COLUMN:
                    at_column = offset(block.column, column, block.column_stride)
                    values[operand] = self.load(pointers[operand], at_column, dtype, lanes)
            for operand, result in self._results(sweep, values).items():
                result = self.broadcast(result, lanes)
                if not operand.reduction:
                    self.store(result, pointers[operand], index)
                elif operand in by_column:
                    self._accumulate(by_column[operand], result, operand.reduction, column)
                else:
                    self._accumulate(row_totals[operand][lanes], result, operand.reduction)

        def store_columns(column: str, lanes: int) -> None:
            for operand, sums in by_column.items():
                total = self.convert(self.load(sums, column, dtypes[operand], lanes), operand.dtype)
                self.store(total, pointers[operand], offset(block.partial_column, column, block.column_stride))

        for_columns(clear)
        with self._for("0", block.rows, 1) as row:
            first = offset(block.element, row, block.row_stride)
            for operand in (operand for operand in sweep.inputs if operand.extent == Extent.ROW):
                values[operand] = self.load(pointers[operand], offset(block.row, row, block.row_step), operand.dtype)
            row_totals = {o: {lanes: self._new_total(o, dtypes[o], lanes) for lanes in widths} for o in by_row}
            for_columns(work)
            for operand in by_row:
                total = self.convert(self._sum_up(operand, dtypes[operand], row_totals[operand]), operand.dtype)
                if operand in totals:
                    self._accumulate(totals[operand], total, str(operand.reduction))
                else:
                    self.store(total, pointers[operand], offset(block.partial_row, row, block.row_step))
        for_columns(store_columns)
        for operand, total_pointer in totals.items():
            self.store(self.load(total_pointer, 0, _F64), pointers[operand], self._number.name)

    def _results(
        self, sweep: Sweep, values: Mapping[Operand, Register], narrow: bool = False
    ) -> dict[Operand, Register]:
        program = self._for_target(sweep.program)
        results = self.run(narrowed(program) if narrow else program, [values[operand] for operand in sweep.inputs])
        return dict(zip(sweep.outputs, results, strict=True))

    def _field(self, index: int) -> Register:
        return self.load(self._job, index, _I64)

    def _held(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype as which a program for this CPU takes a stored one."""
        return torch.int16 if dtype == torch.float16 and not self.target.has_half else dtype

    def _noise_index(self, index: Register, lanes: int) -> Register:
        """Return the elements' numbers for stochastic rounding, from the index of each or of the first."""
        offset = self.broadcast(self.load(self._entry, table.NOISE_OFFSET, _I64), index.lanes)
        numbers = self.convert(self.value(f"add {index}, {offset.name}", _I64, index.lanes), torch.int32)
        return numbers if index.lanes == lanes else self.consecutive(numbers, lanes)

    def _unless_idle(self, value: Register, otherwise: Register) -> Register:
        """Return ``value`` with ``otherwise`` in the lanes that hold no element."""
        if self.lane_mask is None:
            return value
        filler = self.broadcast(otherwise, value.lanes)
        return self.value(f"select {self.lane_mask}, {value}, {filler}", value.dtype, value.lanes)

    def _identity(self, operand: Operand, dtype: torch.dtype) -> Register:
        return self.constant(IDENTITY[str(operand.reduction)], dtype)

    def _new_total(self, operand: Operand, dtype: torch.dtype, lanes: int) -> str:
        """Return a variable for a reduction's running result, and reset it here."""
        total = self.alloca(dtype, lanes)
        self.store(self.broadcast(self._identity(operand, dtype), lanes), total, 0)
        return total

    def _sum_up(self, operand: Operand, dtype: torch.dtype, totals: Mapping[int, str]) -> Register:
        """Reduce the running results of a vector loop and of its tail, given by their lanes, to one value."""
        parts = [self.reduce_lanes(self.load(t, 0, dtype, n), str(operand.reduction)) for n, t in totals.items()]
        return parts[0] if len(parts) == 1 else self.combine(parts[0], parts[1], str(operand.reduction))
