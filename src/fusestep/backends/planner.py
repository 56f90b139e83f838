"""Turn the passes of one device's parameters into jobs, and lay out their scratch memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.backends.backend import Backend, TableEntry
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.scratch import Buffer, Region
from fusestep.backends.sweeps import Blocking, Job, Sweep, combining_sweep, sweep_for
from fusestep.compiler.program import Extent
from fusestep.compiler.schedule import WRITE_SHARED, Operand, Pass, Phase


class PhaseJobs(NamedTuple):
    """The jobs of one phase. Each list needs the results of the one before it."""

    passes: list[Job]
    #: The jobs that combine the blocks' partial results.
    combining: list[Job]
    #: The jobs that copy results out of an all-reduce's message.
    receiving: list[Job]


def plan_jobs(backend: Backend) -> tuple[dict[Phase, PhaseJobs], list[Tensor]]:
    """Return the jobs of the back end's entries by phase, each list in the entries' order, and the scratch memory."""
    by_phase: dict[Phase, list[tuple[int, Pass]]] = defaultdict(list)
    for index, entry in enumerate(backend.entries):
        for step in entry.variant.passes:
            by_phase[step.phase].append((index, step))
    planner = _Planner(backend)
    phases = {phase: planner.phase(by_phase[phase]) for phase in sorted(by_phase)}
    regions = [*planner.results.values(), *planner.partials.values()]
    return phases, [region.allocate(backend.device) for region in regions]


class _Regions(dict[torch.dtype, Region]):
    def __missing__(self, dtype: torch.dtype) -> Region:
        return self.setdefault(dtype, Region(dtype))


class _Planner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        #: The values that passes leave for later ones, and the partial results, which last only for their phase.
        self.results, self.partials = _Regions(), _Regions()
        #: By entry and operand index: the buffer of each such value.
        self._buffers: dict[tuple[int, int], Buffer] = {}

    def phase(self, passes: Sequence[tuple[int, Pass]]) -> PhaseJobs:
        for region in self.partials.values():
            region.end = 0
        jobs = PhaseJobs([], [], [])
        for index, step in passes:
            entry = self._backend.entries[index]
            counts = step is entry.variant.passes[-1] and step.phase.stage != WRITE_SHARED
            sweep, shape = sweep_for(step, entry.shape, entry.variant.unrolled, counts)
            job = self._job(index, sweep, shape)
            if sweep.buffers:
                job = self._with_buffers(job, entry, jobs)
            jobs.passes.append(job)
        return jobs

    def _job(self, index: int, sweep: Sweep, shape: MemoryShape, buffers: tuple[Buffer, ...] = ()) -> Job:
        size = shape.matrices if sweep.unrolled else shape.count(Extent.ELEMENT)
        blocking = Blocking(1) if sweep.kind == "scalar" else self._backend.blocking(sweep, shape)
        if sweep.kind == "tiled":
            row_blocks, column_blocks = blocking.counts(shape)
            return Job(index, sweep, blocking, shape, size, shape.matrices * row_blocks * column_blocks, buffers)
        # An empty tensor gets one block too, which advances the counter and writes each reduction's identity.
        return Job(index, sweep, blocking, shape, size, max(-(-size // blocking.columns), 1), buffers)

    def _with_buffers(self, job: Job, entry: TableEntry, jobs: PhaseJobs) -> Job:
        """Return the job with its buffers, and add to ``jobs`` those that finish its reductions."""
        links, buffers = entry.links, []
        read_count = sum(operand in job.sweep.buffers for operand in job.sweep.inputs)
        for position, operand in enumerate(job.sweep.buffers):
            is_read = position < read_count
            if operand.kind == "shared":
                buffers.append(links.shared[operand.index])
            elif operand.kind == "global_sum":
                buffers.append((links.global_sums if is_read else links.terms)[operand.index])
            elif is_read:
                buffers.append(self._buffers[job.entry, operand.index])
            elif operand.reduction:
                buffers.append(self._reduction(job, operand, links.messages.get(operand.index), jobs))
            else:
                buffers.append(self._result(job, operand))
        return job._replace(buffers=tuple(buffers))

    def _result(self, job: Job, operand: Operand) -> Buffer:
        buffer = self.results[operand.dtype].take(job.shape.count(operand.extent))
        self._buffers[job.entry, operand.index] = buffer
        return buffer

    def _reduction(self, job: Job, operand: Operand, message: Buffer | None, jobs: PhaseJobs) -> Buffer:
        """Return the buffer for a reduction's partial results. They then go through ``message``, if given."""

        def combining(source: Buffer, count: int, target: Buffer) -> Job:
            sweep = combining_sweep(str(operand.reduction), source.region.dtype, target.region.dtype)
            return self._job(job.entry, sweep, MemoryShape(major=count, minor=target.size), (source, target))

        if message is not None and message.region.dtype == operand.dtype:
            target = self._buffers[job.entry, operand.index] = message
        elif message is not None:
            target = message
            jobs.receiving.append(combining(message, 1, self._result(job, operand)))
        else:
            target = self._result(job, operand)

        count = job.blocks if operand.extent.uniform else job.blocking.counts(job.shape)[operand.extent == Extent.ROW]
        if count == 1 and target.region.dtype == operand.dtype:
            return target
        partials = self.partials[operand.dtype].take(count * target.size)
        jobs.combining.append(combining(partials, count, target))
        return partials
