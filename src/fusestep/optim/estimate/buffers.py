"""Size what a step allocates on a GPU beside the state: scratch memory, the matrix workspace and the ring."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from fusestep.backends import rounds
from fusestep.backends.backend import EntryLinks, TableEntry
from fusestep.backends.cuda.tiling import Tiling
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix.workspace import LocalWorkspace, budget
from fusestep.backends.planner import plan_jobs
from fusestep.backends.ring import ring_size
from fusestep.backends.scratch import Region
from fusestep.optim import matrices, param_rule
from fusestep.optim.step.params import CheckedParam
from fusestep.optim.step.round_plan import even_size

_META = torch.device("meta")


class StepBuffers:
    """Plans a step over parameters on the meta device, with the planner's own rules and a GPU's block sizes."""

    def __init__(self, params: Sequence[CheckedParam]) -> None:
        self._params = params
        self._sizes = [even_size(item.state_spec.param) for item in params]
        #: The indices of the matrices that are orthogonalised together.
        self.stacks: list[Sequence[int]] = []
        #: The bytes that every memory plan needs.
        self.scratch = self._reductions() + self._workspace()

    def ring(self, with_gradients: bool) -> int:
        """Return the size of the ring through which the state passes, and the gradients if they are offloaded."""
        pairs = zip(self._params, self._sizes, strict=True)
        held = [item.state_spec.nbytes + with_gradients * size * item.grad_dtype.itemsize for item, size in pairs]
        limit, stacked = rounds.round_size(sum(self._sizes)), {index for stack in self.stacks for index in stack}
        others = [index for index in range(len(held)) if index not in stacked]
        sizes = [sum(held[index] for index in stack) for stack in self.stacks]
        for run in rounds.consecutive([self._sizes[index] for index in others], limit):
            first = others[run.start]
            if self._sizes[first] > limit and rounds.is_elementwise(self._params[first].variant):
                pieces = rounds.split(self._sizes[first], limit)
                sizes += [held[first] * len(piece) // self._sizes[first] for piece in pieces]
            else:
                sizes.append(sum(held[others[place]] for place in run))
        return ring_size(sizes)

    def _reductions(self) -> int:
        """Return the bytes of the reductions' scratch memory, and of the tables that have an item for each block."""
        anywhere: Any = defaultdict(lambda: Region(torch.float64).take(1))
        links = EntryLinks(anywhere, anywhere, anywhere)
        shapes = (param_rule.memory_shape(item.state_spec.param, item.traits) for item in self._params)
        entries = [
            TableEntry(p.variant, shape, 0, (), links=links) for p, shape in zip(self._params, shapes, strict=True)
        ]
        backend: Any = SimpleNamespace(entries=entries, device=_META, blocking=Tiling().blocking)
        phases, scratch = plan_jobs(backend)
        blocks = sum(job.blocks for phase in phases.values() for jobs in phase for job in jobs)
        measured = sum(math.ceil(size / Tiling.measure_block) for size in self._sizes)
        return sum(buffer.nbytes for buffer in scratch) + 4 * blocks + (4 + 8) * measured

    def _workspace(self) -> int:
        by_task: dict[Task, list[int]] = defaultdict(list)
        for index, item in enumerate(self._params):
            if item.traits.orthogonalization and (task := matrices.task_of(item.state_spec.param, item.traits)):
                by_task[task].append(index)
        if not by_task:
            return 0
        tasks, order = zip(*((task, index) for task, equal in by_task.items() for index in equal), strict=True)
        limit = budget(sum(self._sizes[index] for index in order), torch.device("cuda"))
        matrix_ops = matrices.matrix_ops_for(self._params[order[0]].state_spec.param, split=False)
        workspace = LocalWorkspace(tasks, matrix_ops, _META, limit)
        self.stacks = [order[r.indices.start : r.indices.stop] for r in workspace.arrange([True] * len(order)).rounds]
        return workspace.buffer.nbytes
