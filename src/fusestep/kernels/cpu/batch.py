"""Launch the compiled stages over the CPU's parameters."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep.kernels.batch import Batch, Elementwise, Operands, Row
from fusestep.kernels.cpu import jit, single, source, threads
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
        self._elements = sum(row.size for row in rows)
        self._sums = torch.empty(len(table.measure_owners), dtype=torch.float64, device=device)

        self._context = context = np.zeros(source.CONTEXT_WORDS, dtype=np.int64)
        self._context_address = context.ctypes.data
        context[source.NUMBERS] = table.words.data_ptr()
        context[source.ROWS] = table.words[table.first_row :].data_ptr()
        context[source.ROW_COUNT] = len(rows)
        context[source.OWNERS] = table.update_owners.data_ptr()
        context[source.BLOCK_COUNT] = len(table.update_owners)

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        return single.compile_elementwise(program)

    def bind(self, operands: Operands) -> None:
        self._table.fill(operands)
        if operands.numbers.on_device:
            operands.numbers.write_device_values(self._table.words.view(torch.float64))

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        self._point_at(control, self._sums)
        self._launch("measure", self._elements)
        return self._sums

    def apply(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self._point_at(control, sums)
        self._launch("decide", 0)
        self._launch("update", self._elements)

    def _point_at(self, control: Tensor, sums: Tensor | None) -> None:
        self._context[source.CONTROL_WORDS] = control.data_ptr()
        self._context[source.SUMS] = 0 if sums is None else sums.data_ptr()
        self._context[source.SUM_COUNT] = 0 if sums is None else sums.numel()

    def _launch(self, stage: str, elements: int) -> None:
        self._context[source.NEXT_BLOCK] = 0
        threads.launch(self._stages[stage], self._context_address, elements)
