"""Compile the Triton kernels for one GPU's parameters, and launch them."""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fusestep.backends.backend import Backend, Elementwise, JobLaunch, Operands, RowMover, TableEntry
from fusestep.backends.cuda import runtime
from fusestep.backends.cuda.codegen import elementwise_source, guard_source
from fusestep.backends.cuda.matrix_ops import TritonMatrixOps
from fusestep.backends.cuda.row_kernels import TritonRowMover
from fusestep.backends.cuda.sweep_codegen import kernel_name, sweep_source
from fusestep.backends.cuda.tiling import ROUNDING_TILING, Tiling
from fusestep.backends.job_table import JobTable
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.sweeps import Blocking, Job, Sweep
from fusestep.backends.table import Table
from fusestep.compiler.program import Program

_guard_source = functools.cache(guard_source)
_sweep_source = functools.cache(sweep_source)


def _register_limit(sweeps: Sequence[Sweep], tiling: Tiling) -> dict[str, int]:
    """Return the compiler option, if any, that limits the registers of an update with ``ROUNDING_TILING``.

    With 128 registers, 16 warps fit in a multiprocessor. A rule with more tensors than AdamW's gets no limit, because
    it would spill in its main loop.
    """
    is_small = all(tiling.updates(sweep) and len(sweep.streamed) + len(sweep.gathered) <= 7 for sweep in sweeps)
    return {"maxnreg": 128} if is_small and tiling is ROUNDING_TILING and torch.version.hip is None else {}


class CudaBackend(Backend):
    """Steps one GPU's parameters with a few Triton launches for each pass, and never waits for the device."""

    description = "Triton"
    launches_repeat = True

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        super().__init__(device, entries, scalar_count)
        runtime.refuse_capture()
        self._table = table = Table(entries, scalar_count, Tiling.measure_block)
        inputs = (operand for variant in table.layout.variants for step in variant.passes for operand in step.inputs)
        self.tiling = ROUNDING_TILING if any(operand.kind == "element_index" for operand in inputs) else Tiling()
        self._words = words = torch.empty_like(table.words, device=device)
        self.sum_starts = table.measure_starts
        self._scalars, self._entries = words.view(torch.float64), words[table.first_entry :]
        self._measure_owners = runtime.upload(table.measure_owners, device)
        self.sums = torch.empty(len(table.measure_owners), dtype=torch.float64, device=device)
        self._uploader = runtime.TableUploader(table.words, table.first_entry, words, [self._measure_owners, self.sums])

        # Tracked here rather than in the table, because Ctrl-C can come between filling the table and sending it.
        self._entries_sent = False

        self._measure = self._guard_kernel("fusestep_measure", self.tiling.measure_warps)
        self._decide = self._guard_kernel("fusestep_decide", self.tiling.decide_warps)
        self._total: runtime.Launch | None = None

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        tiling = Tiling()
        kernel = runtime.load(elementwise_source(program, tiling))["fusestep_elementwise"]
        launch = runtime.compile_kernel(kernel, tiling.update_warps, device, [1 << 40] * len(kernel.arg_names))

        def run(reads: Sequence[Tensor], scalars: Sequence[float], writes: Sequence[Tensor]) -> None:
            size = reads[0].numel()
            bits = struct.unpack(f"{len(scalars)}q", struct.pack(f"{len(scalars)}d", *scalars))
            launch(-(-size // tiling.update_block), size, *(t.data_ptr() for t in (*reads, *writes)), *bits)

        return run

    @classmethod
    def matrix_ops(cls, device: torch.device) -> MatrixOps:
        return TritonMatrixOps(device)

    @classmethod
    def row_mover(cls, row_count: int, gradient: Tensor, buffers: Sequence[Tensor]) -> RowMover:
        return TritonRowMover(row_count, gradient, buffers)

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        return self.tiling.blocking(sweep, shape)

    def compile(self, jobs: Sequence[Job]) -> list[JobLaunch]:
        # A kernel has one number of warps, and the registers of its hungriest branch. So unlike sweeps run apart.
        alike: dict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            alike[job.sweep.kind, self.tiling.effort(job.sweep), bool(job.sweep.unrolled)].append(job)
        return list(map(self._compile, alike.values()))

    def _compile(self, jobs: Sequence[Job]) -> JobLaunch:
        table = JobTable(jobs, self._table.layout, len(self.entries))
        records, owners = (runtime.upload(tensor, self.device) for tensor in (table.records, table.owners))
        self.hold(records)
        self.hold(owners)
        arguments = self._scalars, self._entries, records, owners, self.sums, self.sums, 0, 0
        sweeps = [sweep for sweep, _ in table.layout.cases]
        kernel = runtime.load(_sweep_source(table.layout, self.tiling))[kernel_name(table.layout)]
        warps, options = self.tiling.effort(sweeps[0]).warps, _register_limit(sweeps, self.tiling)
        launch = runtime.compile_kernel(kernel, warps, self.device, (*arguments, 0), **options)

        def run(operands: Operands, entries: range) -> None:
            if blocks := table.blocks(entries):
                launch(len(blocks), *arguments, blocks.start)

        return run

    def hold(self, buffer: Tensor) -> None:
        self._uploader.hold(buffer)

    def avoid_copy_engines(self) -> None:
        fetch = self._guard_kernel("fusestep_fetch", self.tiling.decide_warps)
        scalars, words, owners, sums = self._scalars, self._words, self._measure_owners, self.sums
        self._uploader.copy_head = lambda head: fetch(1, scalars, words, head, owners, sums, sums, len(head), 0, 0)

    def bind(self, operands: Operands) -> None:
        self._uploader.send(whole=self._table.fill(operands) or not self._entries_sent)
        self._entries_sent = True
        operands.scalars.write_device_values(self._scalars)

    def measure(self, operands: Operands, control: Tensor, entries: range) -> None:
        first = self.sum_starts[entries.start]
        if blocks := self.sum_starts[entries.stop] - first:
            self._measure(blocks, *self._arguments(control, self.sums, first))

    def keep_only(self, flags: Tensor) -> None:
        self._table.keep_only(self._words, flags)

    def total(self, sums: Tensor, message: Tensor) -> None:
        # One Triton launch costs the host far less than the two torch operations of the default.
        if self._total is None:  # compiled late, as only an all-reduce needs it; nothing has been updated yet
            self._total = self._guard_kernel("fusestep_total", self.tiling.decide_warps)
        self._total(1, *self._arguments(message, sums))

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self._decide(1, *self._arguments(control, sums))

    def finish(self) -> None:
        self._uploader.finish()

    def _guard_kernel(self, name: str, warps: int) -> runtime.Launch:
        kernel = runtime.load(_guard_source(self._table.layout, self.tiling))[name]
        return runtime.compile_kernel(kernel, warps, self.device, self._arguments(self.sums, self.sums))

    def _arguments(self, control: Tensor, sums: Tensor | None, first: int = 0) -> tuple[Tensor | int, ...]:
        """Return the arguments of the guard's kernels, for the signature that all kernels share."""
        sums_and_count = (self.sums, 0) if sums is None else (sums, sums.numel())
        entries = self._entries
        return (
            self._scalars,
            entries,
            entries,
            self._measure_owners,
            control,
            *sums_and_count,
            len(self.entries),
            first,
        )
