"""Launch the compiled stages over the CPU's parameters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep.kernels.batch import Batch, Elementwise, Operands, Row
from fusestep.kernels.cpu import jit, single, source, threads
from fusestep.kernels.matrix.algebra import Algebra
from fusestep.kernels.program import Program
from fusestep.kernels.table import Layout, Table


@functools.cache
def _library(layout: Layout, target: jit.Target) -> jit.Library:
    return jit.Library(source.step_source(layout, target), target)


class CpuBatch(Batch):
    def __init__(self, device: torch.device, rows: Sequence[Row], number_count: int) -> None:
        super().__init__(device, rows, number_count)
        target = jit.host()
        self.description = f"LLVM for {target.cpu}, on {threads.description()}"
        self._table = table = Table(rows, number_count, source.BLOCK, source.BLOCK)
        library = _library(table.layout, target)
        self._stages = {name: library.address(name) for name in ("measure", "decide", "update")}
        self._ends = [0, *itertools.accumulate(row.size for row in rows)]
        self._sums = torch.empty(len(table.measure_owners), dtype=torch.float64, device=device)

        self._context = context = np.zeros(source.CONTEXT_WORDS, dtype=np.int64)
        self._context_address = context.ctypes.data
        context[source.NUMBERS] = table.words.data_ptr()
        context[source.ROWS] = table.words[table.first_row :].data_ptr()
        context[source.ROW_COUNT] = len(rows)

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        return single.compile_elementwise(program)

    @classmethod
    def algebra(cls, device: torch.device) -> Algebra:
        """Without instructions for them, products in bfloat16 are far slower than in float32."""
        features = jit.host().features.split(",")
        is_native = ("+amx-bf16" in features or "+avx512bf16" in features) and torch.backends.mkldnn.is_available()
        return Algebra(torch.bfloat16 if is_native else torch.float32)

    def bind(self, operands: Operands) -> None:
        self._table.fill(operands)
        if operands.numbers.on_device:
            operands.numbers.write_device_values(self._table.words.view(torch.float64))

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        self._point_at(control, self._sums)
        self._launch("measure", self._table.measure_owners, range(len(self._sums)), self._ends[-1])
        return self._sums

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self._point_at(control, sums)
        threads.launch(self._stages["decide"], self._context_address)

    def update(self, operands: Operands, control: Tensor, rows: range) -> None:
        elements = self._ends[rows.stop] - self._ends[rows.start]
        self._launch("update", self._table.update_owners, self._table.blocks(rows), elements)

    def _point_at(self, control: Tensor, sums: Tensor | None) -> None:
        self._context[source.CONTROL_WORDS] = control.data_ptr()
        self._context[source.SUMS] = 0 if sums is None else sums.data_ptr()
        self._context[source.SUM_COUNT] = 0 if sums is None else sums.numel()

    def _launch(self, stage: str, owners: Tensor, blocks: range, elements: int) -> None:
        context = self._context
        context[source.OWNERS] = owners.data_ptr()
        context[source.NEXT_BLOCK], context[source.BLOCK_COUNT] = blocks.start, blocks.stop
        threads.launch(self._stages[stage], self._context_address, elements)
