"""Take a step with torch's operators: measure on the device, decide on the host, and update in batches."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep._compat.operators import foreach
from fusestep.backends.backend import Backend, Elementwise, JobLaunch, Operands, TableEntry
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.portable import batches, single, squares
from fusestep.backends.portable.in_place import numbers_of
from fusestep.backends.portable.interpreter import PIECE, evaluate, flat
from fusestep.backends.portable.numbers import evaluate_numbers
from fusestep.backends.scratch import float64_device
from fusestep.backends.sweeps import ALL_ROWS, Blocking, Job, Sweep
from fusestep.compiler.passes import CONTROL, SETTINGS, decide
from fusestep.compiler.program import Program
from fusestep.errors import RecordingError
from fusestep.tensor_check.markers import ABSENT

#: How many elements the measure pass takes at a time if it needs copies of them.
_MEASURED_AT_ONCE = 16 * PIECE


class TorchBackend(Backend):
    """Runs the programs with torch's operators. ``decide`` waits for the device."""

    description = "portable, with torch's operators (not fused)"

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        super().__init__(device, entries, scalar_count)
        counts = [-(-entry.size // PIECE) if entry.norm_weight else 0 for entry in entries]
        self.sum_starts = [0, *itertools.accumulate(counts)]
        weights = [entry.norm_weight for entry, count in zip(entries, counts, strict=True) for _ in range(count)]
        self._weights = torch.tensor(weights, dtype=torch.float64, device="cpu").to(
            float64_device(device), non_blocking=True
        )
        self.sums = torch.empty_like(self._weights)
        #: The positions of each entry's counter, its gradient, and its last tensor, which may be a slot and so absent.
        self._positions = np.array([(*entry.tensors[:2], entry.tensors[-1]) for entry in entries], int).reshape(-1, 3)
        #: The entries whose coefficients differ only by their counts of steps have one kind: the index of the first.
        kinds: dict[Hashable, int] = {}
        self._kinds = [kinds.setdefault((id(e.variant), e.scalars_start, e.sizes), i) for i, e in enumerate(entries)]
        self._dtypes = list(map(_gradient_dtypes, entries))

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        def run(reads: Sequence[Tensor], scalars: Sequence[float], writes: Sequence[Tensor]) -> None:
            tensors = map(flat, (*reads, *writes), (*program.tensor_dtypes, *program.output_dtypes))
            numbers = _on_host(scalars)
            for pieces in zip(*(tensor.split(PIECE) for tensor in tensors), strict=True):
                results = evaluate(program, [*pieces[: len(reads)], *numbers])
                for target, result in zip(pieces[len(reads) :], results, strict=True):
                    target.copy_(result)

        return run

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        return Blocking(ALL_ROWS, ALL_ROWS)

    def compile(self, jobs: Sequence[Job]) -> list[JobLaunch]:
        batched = {sweep for sweep in {job.sweep for job in jobs} if batches.can_run(sweep, self.device)}
        members = [batches.Member(job, self.entries[job.entry]) if job.sweep in batched else None for job in jobs]

        @torch.inference_mode()  # the only mode in which any tensor may be changed in place
        def run(operands: Operands, entries: range) -> None:
            tensors: list[Any] = operands.tensors
            alike: dict[tuple[Sweep, Hashable], list[batches.Member]] = defaultdict(list)
            counters = []
            for job, member in zip(jobs, members, strict=True):
                if job.entry not in entries or (key := self._keys.get(job.entry)) is None:
                    continue
                entry = self.entries[job.entry]
                if member:
                    alike[job.sweep, key].append(member)
                else:
                    own = [tensors[position] for position in entry.tensors]
                    single.run(job, own, _on_host(self._coefficients[key]), entry.noise_offset)
                if job.sweep.counts and entry.param not in self._counted:
                    self._counted.add(entry.param)
                    counters.append(tensors[entry.tensors[0]])
            for (sweep, key), group in alike.items():
                inputs = [self._coefficients[key][o.index] for o in sweep.inputs if o.extent.uniform]
                batches.run(sweep, evaluate_numbers(numbers_of(sweep.program)[1], inputs), group, tensors, self.device)
            if counters:
                foreach("add_")(counters, 1)

        return [run] if jobs else []

    def bind(self, operands: Operands) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RecordingError("the portable back end waits for the GPU, so a CUDA graph cannot hold its step")
        self._scalars = operands.scalars
        self._kept: Tensor | None = None

    @torch.no_grad()
    def measure(self, operands: Operands, control: Tensor, entries: range) -> None:
        fixed, _, _, is_dynamic = self._read_scalars()[: len(SETTINGS)]
        unscale = 1 / (fixed * (control[CONTROL.index("dynamic_scale")].item() if is_dynamic else 1))
        #: By dtype of the gradient and of the arithmetic: each piece, and its place in ``sums``.
        pieces: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, int]]] = defaultdict(list)
        gradients = map(operands.tensors.__getitem__, self._positions[entries, 1].tolist())
        for index, grad in zip(entries, gradients, strict=True):
            start, stop, dtypes = self.sum_starts[index], self.sum_starts[index + 1], self._dtypes[index]
            if grad is not None and stop == start + 1 and grad.dtype is dtypes[0]:
                pieces[dtypes].append((grad, start))
            elif grad is not None and stop > start:
                pieces[dtypes] += zip(flat(grad, dtypes[0]).split(PIECE), range(start, stop), strict=True)
        first, last = self.sum_starts[entries.start], self.sum_starts[entries.stop]
        self.sums[first:last] = 0
        needs_copies = unscale != 1 or float64_device(self.device) != self.device
        for (_, compute_dtype), found in pieces.items():
            for batch in _runs(found, _MEASURED_AT_ONCE if needs_copies else None):
                tensors, places = [tensor for tensor, _ in batch], slice(batch[0][1], batch[-1][1] + 1)
                if unscale != 1:
                    tensors = foreach("mul")([tensor.to(compute_dtype) for tensor in tensors], unscale)
                torch.mul(squares.norms(tensors).square(), self._weights[places], out=self.sums[places])

    def keep_only(self, flags: Tensor) -> None:
        self._kept = flags

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        present = np.flatnonzero((operands.addresses[self._positions[:, 1:]] != ABSENT).all(1))
        counters: list[Any] = list(map(operands.tensors.__getitem__, self._positions[present, 0].tolist()))
        fields = torch.cat([control, control.new_zeros(1) if sums is None else sums.sum(0, keepdim=True)])
        # All that the host can do without the device's results comes before this line, which waits for those.
        counts = torch.stack(counters).tolist() if counters else []
        (*old_control, total), scalars = fields.tolist(), self._read_scalars()
        decision = decide(evaluate_numbers, total, scalars[: len(SETTINGS)], old_control)
        kept = None if self._kept is None else self._kept.tolist()

        #: The parameters whose counters have advanced. The pieces of a parameter share one.
        self._counted: set[int | None] = set()
        #: For each entry that is updated, the key of its coefficients: its kind, and its count of steps.
        self._keys: dict[int, Hashable] = {}
        self._coefficients: dict[Hashable, list[float]] = {}
        for index, count in () if decision.skipped else zip(present.tolist(), counts, strict=True):
            if kept is None or kept[index]:
                self._keys[index] = key = self._kinds[index], count
                if key not in self._coefficients:
                    entry = self.entries[index]
                    own = scalars[entry.scalars_start : entry.scalars_start + entry.variant.scalar_count]
                    inputs = [count + 1, decision.unscale, decision.clip, *own, *entry.sizes]
                    self._coefficients[key] = evaluate_numbers(entry.variant.coefficients, inputs)
        control.copy_(torch.tensor(decision.control, dtype=torch.float64, device="cpu"))

    def _read_scalars(self) -> list[float]:
        """Return the step's scalars. Reading those that live on a device waits for it."""
        values = list(self._scalars.values)
        for position, tensor in self._scalars.on_device:
            values[position] = float(tensor.detach())
        return values


def _gradient_dtypes(entry: TableEntry) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtype of a gradient's real elements, and that in which they are unscaled."""
    stored = entry.variant.stored[0].dtype
    return torch.bfloat16 if stored == torch.int16 else stored, entry.variant.unscaled.output_dtypes[0]


def _on_host(numbers: Sequence[float]) -> Sequence[Tensor]:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").unbind()


def _runs(pieces: list[tuple[Tensor, int]], limit: int | None) -> list[list[tuple[Tensor, int]]]:
    """Group pieces whose places follow one another, and that have about ``limit`` elements at most."""
    if limit is None and pieces[-1][1] - pieces[0][1] == len(pieces) - 1:
        return [pieces]
    runs: list[list[tuple[Tensor, int]]] = []
    size = 0
    for tensor, place in pieces:
        if not runs or runs[-1][-1][1] + 1 != place or size >= (limit or math.inf):
            runs.append([])
            size = 0
        runs[-1].append((tensor, place))
        size += tensor.numel()
    return runs
