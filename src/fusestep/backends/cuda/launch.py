"""Compile the Triton kernels for one GPU's parameters, and launch them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends.backend import Backend, Elementwise, Operands, TableEntry
from fusestep.backends.cuda import runtime
from fusestep.backends.cuda.codegen import ROUNDING_TILING, Tiling, elementwise_source, step_source
from fusestep.backends.cuda.matrix_ops import TritonMatrixOps
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.backends.table import Table, TableLayout
from fusestep.compiler.program import Program

_source = functools.cache(step_source)


def _register_limit(layout: TableLayout, tiling: Tiling) -> dict[str, int]:
    """Return the compiler option, if any, that limits the registers of a kernel with ``ROUNDING_TILING``.

    With 128 registers, 16 warps fit in a multiprocessor. A rule with more tensors than AdamW's gets no limit, because
    it would spill in its main loop.
    """
    few_tensors = max(len(variant.spans) for variant in layout.variants) <= 7
    return {"maxnreg": 128} if few_tensors and tiling is ROUNDING_TILING and torch.version.hip is None else {}


class CudaBackend(Backend):
    """Steps one GPU's parameters with one Triton launch for each pass, and never waits for the device."""

    description = "Triton"
    launches_repeat = True

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        super().__init__(device, entries, scalar_count)
        runtime.refuse_capture()
        self.tiling = tiling = (
            ROUNDING_TILING if any(entry.variant.takes_element_index for entry in entries) else Tiling()
        )
        self._table = table = Table(entries, scalar_count, tiling.update_block, tiling.measure_block)
        words = torch.empty_like(table.words, device=device)
        self._scalars, self._entries = words.view(torch.float64), words[table.first_entry :]
        self._update_owners = runtime.upload(table.update_owners, device)
        self._measure_owners = runtime.upload(table.measure_owners, device)
        self._sums = torch.empty(len(table.measure_owners), dtype=torch.float64, device=device)
        self._uploader = runtime.TableUploader(
            table.words, table.first_entry, words, [self._update_owners, self._measure_owners, self._sums]
        )

        # Tracked here rather than in the table, because Ctrl-C can come between filling the table and sending it.
        self._entries_sent = False

        kernels = runtime.load(_source(table.layout, tiling))
        examples = self._arguments(self._update_owners, self._sums, self._sums)
        warps = {"measure": tiling.measure_warps, "decide": tiling.decide_warps, "update": tiling.update_warps}
        options = {"update": _register_limit(table.layout, tiling)}
        self._measure, self._decide, self._update = (
            runtime.compile_kernel(
                kernels[f"fusestep_{pass_name}"], warp_count, device, examples, **options.get(pass_name, {})
            )
            for pass_name, warp_count in warps.items()
        )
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

    def hold(self, buffer: Tensor) -> None:
        self._uploader.hold(buffer)

    def bind(self, operands: Operands) -> None:
        self._uploader.send(whole=self._table.fill(operands) or not self._entries_sent)
        self._entries_sent = True
        operands.scalars.write_device_values(self._scalars)

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        if blocks := self._sums.numel():
            self._measure(blocks, *self._arguments(self._measure_owners, control, self._sums))
        return self._sums

    def total(self, sums: Tensor, message: Tensor) -> None:
        # One Triton launch costs the host far less than the two torch operations of the default.
        arguments = self._arguments(self._update_owners, message, sums)
        if self._total is None:  # compiled late, as only an all-reduce needs it; nothing has been updated yet
            kernel = runtime.load(_source(self._table.layout, self.tiling))["fusestep_total"]
            self._total = runtime.compile_kernel(kernel, self.tiling.decide_warps, self.device, arguments)
        self._total(1, *arguments)

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self._decide(1, *self._arguments(self._update_owners, control, sums))

    def update(self, operands: Operands, control: Tensor, entries: range) -> None:
        if blocks := self._table.blocks(entries):
            self._update(len(blocks), *self._arguments(self._update_owners, control, None, blocks.start))

    def finish(self) -> None:
        self._uploader.finish()

    def _arguments(
        self, owners: Tensor, control: Tensor, sums: Tensor | None, first_block: int = 0
    ) -> tuple[Tensor | int, ...]:
        """Return the arguments for the signature that all of a step's kernels share."""
        sums_and_count = (self._sums, 0) if sums is None else (sums, sums.numel())
        return (self._scalars, self._entries, owners, control, *sums_and_count, len(self.entries), first_block)
