"""The workspace: the memory in which matrices are orthogonalised.

It may be far smaller than all the matrices together, so they pass through it in *rounds*. Within a round, each tensor
has a *slot* in the workspace, which holds its input and then its result.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusestep.backends.matrix.schedule import Memory, Schedule, aligned, split_evenly
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix_ops import Action, MatrixOps

#: The workspace may take this fraction of the matrices' size in float32, within the two bounds below, in bytes.
_BUDGET_FRACTION = 0.09
_MIN_BUDGET = {"cpu": 32 << 20, "cuda": 192 << 20}
_MAX_BUDGET = 1 << 30


class Round(NamedTuple):
    """One use of the workspace: the tensors at ``indices`` fill their slots, ``actions`` run, the slots are read."""

    indices: range
    actions: Sequence[Action]
    #: If all ranks take this round together: a key by which they find its all-reduces.
    key: Hashable = None


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Each tensor's slot (``None`` if it has no gradient), and the rounds in order. The rounds share their memory."""

    slots: Sequence[Tensor | None]
    rounds: Sequence[Round]


class Workspace(Protocol):
    """The interface that ``Launcher`` needs, from a ``LocalWorkspace`` or from one for sharded matrices."""

    #: The memory that the slots and the products use.
    buffer: Tensor

    @property
    def operations(self) -> int:
        """The number of floating-point operations in a step where every tensor has a gradient."""

    def arrange(self, present: Sequence[bool]) -> Arrangement:
        """Return the slots and rounds for a step, given whether each tensor has a gradient."""

    def describe(self) -> list[str]:
        """Return the lines for ``explain``."""


def budget(elements: int, device: torch.device) -> int:
    """Return how many bytes a workspace may take, for matrices with ``elements`` elements in all."""
    return min(max(int(_BUDGET_FRACTION * 4 * elements), _MIN_BUDGET.get(device.type, _MIN_BUDGET["cpu"])), _MAX_BUDGET)


class Capacity(NamedTuple):
    """The size of a round: the tensors that it holds, the matrices multiplied at a time, and the bytes needed."""

    tensors: int
    matrices: int
    size: int

    @classmethod
    def within(cls, limit: int, schedule: Schedule, available: int) -> Capacity:
        """Return the capacity that fits in ``limit`` bytes, with at most ``available`` tensors.

        It always has room for one tensor and the scratch of one matrix, even if those exceed ``limit``.
        """
        count, tensor_bytes = schedule.task.geometry.count, schedule.task.geometry.size * schedule.task.dtype.itemsize
        tensors = min(max(limit // (tensor_bytes + schedule.scratch_bytes(1, count)), 1), available)
        room = max(limit - tensor_bytes, limit // 2) // schedule.scratch_bytes(0, 1)
        matrices = tensors * count if tensors > 1 else min(max(room, 1), count)
        return cls(tensors, matrices, aligned(tensors * tensor_bytes) + schedule.scratch_bytes(tensors, matrices))


class LocalWorkspace:
    """The workspace for tensors whose matrices are whole on one device. Equal ``tasks`` must be next to each other.

    Only tensors with a gradient are stacked. A library may round a product differently in a stack of another height, so
    the height must depend on nothing that a resumed run would not know.
    """

    def __init__(self, tasks: Sequence[Task], matrix_ops: MatrixOps, device: torch.device, limit: int) -> None:
        self._by_task: list[tuple[range, Schedule, Capacity]] = []
        end = 0
        for task, equal in itertools.groupby(tasks):
            indices, schedule = range(end, end := end + len(list(equal))), Schedule(task, matrix_ops)
            self._by_task.append((indices, schedule, Capacity.within(limit, schedule, len(indices))))
        size = max(capacity.size for _, _, capacity in self._by_task)
        self.buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._stacks: dict[tuple[Task, int], tuple[Sequence[Tensor], list[Action]]] = {}

    def arrange(self, present: Sequence[bool]) -> Arrangement:
        slots: list[Tensor | None] = [None] * len(present)
        rounds = []
        for indices, schedule, capacity in self._by_task:
            active = torch.tensor([index for index in indices if present[index]], device="cpu")
            for chunk in map(Tensor.tolist, split_evenly(active, capacity.tensors) if len(active) else ()):
                stack, actions = self._stack(schedule, len(chunk), capacity.matrices)
                for index, slot in zip(chunk, stack, strict=True):
                    slots[index] = slot
                rounds.append(Round(range(chunk[0], chunk[-1] + 1), actions))
        return Arrangement(slots, rounds)

    def _stack(self, schedule: Schedule, tensors: int, matrices: int) -> tuple[Sequence[Tensor], list[Action]]:
        """Return the slots and the actions for a stack of ``tensors`` tensors. They are built once for each height."""
        task = schedule.task
        if (task, tensors) not in self._stacks:
            memory = Memory(self.buffer)
            stack = memory.take((tensors, task.geometry.size), task.source_dtype)
            self._stacks[task, tensors] = stack.unbind(), schedule.actions(stack, memory.rest, matrices)
        return self._stacks[task, tensors]

    @property
    def operations(self) -> int:
        return sum(len(indices) * s.task.geometry.count * s.operations for indices, s, _ in self._by_task)

    def describe(self) -> list[str]:
        lines = [
            f"matrix products: {self.buffer.nbytes / 1e6:,.1f} MB of workspace, {self.operations / 1e9:,.1f} GFLOP"
        ]
        return [
            *lines,
            *(
                describe_schedule(schedule, len(indices), capacity.matrices)
                for indices, schedule, capacity in self._by_task
            ),
        ]


def describe_schedule(schedule: Schedule, tensors: int, at_a_time: int) -> str:
    """Return the line of ``explain`` for the tensors that share one schedule."""
    shape = schedule.task.geometry
    size = f"{tensors * shape.count:,} of {shape.rows} x {shape.columns}"
    return f"  {size}, {at_a_time:,} at a time: {schedule.description}"
