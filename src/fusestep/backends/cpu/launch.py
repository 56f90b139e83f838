"""Compile the LLVM kernels for the parameters on the CPU, and launch them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep._llvm import jit
from fusestep.backends.backend import Backend, Elementwise, JobLaunch, Operands, TableEntry
from fusestep.backends.cpu import codegen, standalone, sweep_codegen, threads, vector_math
from fusestep.backends.job_table import JobTable, KernelLayout
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.sweeps import Blocking, Job, Sweep
from fusestep.backends.table import Table, TableLayout
from fusestep.compiler.program import Program


@functools.cache
def _library(layout: TableLayout, target: jit.Target) -> jit.Library:
    return jit.Library(codegen.guard_source(layout, target), target, vector_math.symbols())


@functools.cache
def _sweep_library(layout: KernelLayout, target: jit.Target) -> jit.Library:
    return jit.Library(sweep_codegen.sweep_source(layout, target), target, vector_math.symbols())


class CpuBackend(Backend):
    """Steps the CPU's parameters with one compiled function for each pass. The functions read the table in place."""

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        super().__init__(device, entries, scalar_count)
        target = jit.host()
        self.description = f"LLVM for {target.cpu}, on {threads.description()}"
        self._table = table = Table(entries, scalar_count, codegen.BLOCK)
        library = _library(table.layout, target)
        self._kernels = {name: library.address(name) for name in ("measure", "decide")}
        self._elements_before = [0, *itertools.accumulate(entry.size for entry in entries)]
        self.sum_starts = table.measure_starts
        self.sums = torch.empty(len(table.measure_owners), dtype=torch.float64, device=device)

        self._context = context = np.zeros(codegen.CONTEXT_WORDS, dtype=np.int64)
        self._context_address = context.ctypes.data
        context[codegen.SCALARS] = table.words.data_ptr()
        context[codegen.ENTRIES] = table.words[table.first_entry :].data_ptr()
        context[codegen.ENTRY_COUNT] = len(entries)

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        return standalone.compile_elementwise(program)

    @classmethod
    def matrix_ops(cls, device: torch.device) -> MatrixOps:
        # On a CPU with no bfloat16 instructions, products in bfloat16 are far slower than in float32.
        features = jit.host().features.split(",")
        is_native = ("+amx-bf16" in features or "+avx512bf16" in features) and torch.backends.mkldnn.is_available()
        return MatrixOps(torch.bfloat16 if is_native else torch.float32)

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        return sweep_codegen.blocking_for(sweep)

    def compile(self, jobs: Sequence[Job]) -> list[JobLaunch]:
        if not jobs:
            return []
        table = JobTable(jobs, self._table.layout, len(self.entries))
        kernel = _sweep_library(table.layout, jit.host()).address("sweeps")

        def run(operands: Operands, entries: range) -> None:
            if blocks := table.blocks(entries):
                self._context[codegen.JOBS] = table.records.data_ptr()
                self._launch(kernel, table.owners, blocks, table.elements(entries))

        return [run]

    def bind(self, operands: Operands) -> None:
        self._table.fill(operands)
        if operands.scalars.on_device:
            operands.scalars.write_device_values(self._table.words.view(torch.float64))

    def measure(self, operands: Operands, control: Tensor, entries: range) -> None:
        self._point_at(control, self.sums)
        blocks = range(self.sum_starts[entries.start], self.sum_starts[entries.stop])
        elements = self._elements_before[entries.stop] - self._elements_before[entries.start]
        self._launch(self._kernels["measure"], self._table.measure_owners, blocks, elements)

    def keep_only(self, flags: Tensor) -> None:
        self._table.keep_only(self._table.words, flags)

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self._point_at(control, sums)
        threads.launch(self._kernels["decide"], self._context_address)

    def _point_at(self, control: Tensor, sums: Tensor | None) -> None:
        """Write the addresses of ``control`` and ``sums`` into the kernels' context."""
        self._context[codegen.CONTROL_TENSOR] = control.data_ptr()
        self._context[codegen.SUMS] = 0 if sums is None else sums.data_ptr()
        self._context[codegen.SUM_COUNT] = 0 if sums is None else sums.numel()

    def _launch(self, kernel: int, owners: Tensor, blocks: range, elements: int) -> None:
        context = self._context
        context[codegen.OWNERS] = owners.data_ptr()
        context[codegen.NEXT_BLOCK], context[codegen.BLOCK_COUNT] = blocks.start, blocks.stop
        context[codegen.MIRROR] = blocks.start + blocks.stop - 1
        threads.launch(kernel, self._context_address, elements)
