"""Take a step with torch's operators: measure on the device, decide on the host, and update in batches."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.operators import foreach
from fusestep.backends.backend import Backend, Elementwise, JobLaunch, Operands, TableEntry
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.portable import batches, single, squares
from fusestep.backends.portable.in_place import numbers_of
from fusestep.backends.portable.interpreter import PIECE, evaluate, flat
from fusestep.backends.scratch import float64_device
from fusestep.backends.sweeps import ALL_ROWS, Blocking, Job, Sweep
from fusestep.compiler.passes import CONTROL, SETTINGS, decide
from fusestep.compiler.program import Program
from fusestep.errors import RecordingError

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

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        def run(reads: Sequence[Tensor], scalars: Sequence[float], writes: Sequence[Tensor]) -> None:
            tensors = map(flat, (*reads, *writes), (*program.tensor_dtypes, *program.output_dtypes))
            for pieces in zip(*(tensor.split(PIECE) for tensor in tensors), strict=True):
                results = evaluate(program, [*pieces[: len(reads)], *_on_host(scalars)])
                for target, result in zip(pieces[len(reads) :], results, strict=True):
                    target.copy_(result)

        return run

    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        return Blocking(ALL_ROWS, ALL_ROWS)

    def compile(self, jobs: Sequence[Job]) -> list[JobLaunch]:
        batched = {sweep for sweep in {job.sweep for job in jobs} if batches.can_run(sweep, self.device)}

        @torch.no_grad()
        def run(operands: Operands, entries: range) -> None:
            due = [job for job in jobs if job.entry in entries and job.entry in self._coefficient_set]
            alike: dict[tuple[Sweep, Hashable], list[batches.Slice]] = defaultdict(list)
            counters = []
            for job in due:
                entry, key = self.entries[job.entry], self._coefficient_set[job.entry]
                tensors: list[Any] = [operands.tensors[position] for position in entry.tensors]
                if job.sweep in batched:
                    streamed = [tensors[1 + operand.index] for operand in job.sweep.streamed]
                    alike[job.sweep, key].append(batches.Slice(streamed, job.size, entry.noise_offset))
                else:
                    single.run(job, tensors, self._coefficients[key], entry.noise_offset)
                if job.sweep.counts and tensors[0].data_ptr() not in self._counted:
                    self._counted.add(tensors[0].data_ptr())
                    counters.append(tensors[0])
            for (sweep, key), params in alike.items():
                inputs = [self._coefficients[key][o.index] for o in sweep.inputs if o.extent.uniform]
                numbers = [number.item() for number in evaluate(numbers_of(sweep.program)[1], inputs)]
                batches.run(sweep, numbers, params, self.device)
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
        for index in entries:
            entry, (start, stop) = self.entries[index], self.sum_starts[index : index + 2]
            if start < stop and (grad := operands.tensors[entry.tensors[1]]) is not None:
                stored = entry.variant.stored[0].dtype
                dtype = torch.bfloat16 if stored == torch.int16 else stored
                parts = [grad] if stop - start == 1 and grad.dtype == dtype else flat(grad, dtype).split(PIECE)
                pieces[dtype, entry.variant.unscaled.output_dtypes[0]] += zip(parts, range(start, stop), strict=True)
        first, last = self.sum_starts[entries.start], self.sum_starts[entries.stop]
        self.sums[first:last] = 0
        needs_copies = unscale != 1 or float64_device(self.device) != self.device
        for (_, compute_dtype), found in pieces.items():
            for batch in _runs(found, _MEASURED_AT_ONCE if needs_copies else ALL_ROWS):
                tensors, places = [tensor for tensor, _ in batch], slice(batch[0][1], batch[-1][1] + 1)
                if unscale != 1:
                    tensors = foreach("mul")([tensor.to(compute_dtype) for tensor in tensors], unscale)
                torch.mul(squares.norms(tensors).square(), self._weights[places], out=self.sums[places])

    def keep_only(self, flags: Tensor) -> None:
        self._kept = flags

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        tensors = operands.tensors
        present = [i for i, entry in enumerate(self.entries) if all(tensors[p] is not None for p in entry.tensors)]
        counters: list[Any] = [tensors[self.entries[index].tensors[0]] for index in present]
        total = control.new_zeros(()) if sums is None else sums.sum()
        # All that the host can do without the device's results comes before this line, which waits for those.
        counts = torch.stack(counters).tolist() if counters else []
        scalars = self._read_scalars()
        decision = decide(evaluate, total.cpu(), _on_host(scalars[: len(SETTINGS)]), control.cpu().unbind())
        is_skipped = bool(decision.skipped)
        kept = None if self._kept is None else self._kept.tolist()

        #: The addresses of the counters that have advanced. The pieces of a parameter share one.
        self._counted: set[int] = set()
        #: For each entry that is updated, the key of its coefficients. Most entries share theirs with many others.
        self._coefficient_set: dict[int, Hashable] = {}
        self._coefficients: dict[Hashable, list[Tensor]] = {}
        for index, count in () if is_skipped else zip(present, counts, strict=True):
            if kept is None or kept[index]:
                entry = self.entries[index]
                own = scalars[entry.scalars_start : entry.scalars_start + entry.variant.scalar_count]
                self._coefficient_set[index] = key = id(entry.variant), count, *own, *entry.sizes
                if key not in self._coefficients:
                    step, *others = _on_host([count + 1, *own, *entry.sizes])
                    inputs = [step, decision.unscale, decision.clip, *others]
                    self._coefficients[key] = evaluate(entry.variant.coefficients, inputs)
        control.copy_(torch.stack(list(decision.control)))

    def _read_scalars(self) -> list[float]:
        """Return the step's scalars. Reading those that live on a device waits for it."""
        values = list(self._scalars.values)
        for position, tensor in self._scalars.on_device:
            values[position] = float(tensor.detach())
        return values


def _on_host(numbers: Sequence[float]) -> Sequence[Tensor]:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").unbind()


def _runs(pieces: Sequence[tuple[Tensor, int]], limit: int) -> list[list[tuple[Tensor, int]]]:
    """Group pieces whose places follow one another, and that have about ``limit`` elements at most."""
    runs: list[list[tuple[Tensor, int]]] = []
    size = 0
    for tensor, place in pieces:
        if not runs or runs[-1][-1][1] + 1 != place or size >= limit:
            runs.append([])
            size = 0
        runs[-1].append((tensor, place))
        size += tensor.numel()
    return runs
