"""Orthogonalise matrices that are sharded over a mesh: gather each on one rank, and send the result back."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep._compat.operators import copy_each
from fusestep.backends.matrix.schedule import Memory, Schedule, aligned
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix.workspace import Arrangement, Round, budget, describe_schedule
from fusestep.backends.matrix_ops import Action, MatrixOps
from fusestep.sharding import meshes, shards

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True, eq=False)
class _Matrix:
    """A sharded parameter. ``boxes`` has, for each rank of the process group, the slices that it holds."""

    param: DTensor
    task: Task
    boxes: Sequence[shards.Box]

    def shape(self, rank: int) -> list[int]:
        return [edge.stop - edge.start for edge in self.boxes[rank]]

    def bytes_on(self, rank: int) -> int:
        return aligned(math.prod(self.shape(rank)) * self.task.dtype.itemsize)

    @property
    def whole_bytes(self) -> int:
        return aligned(self.task.geometry.size * self.task.dtype.itemsize)


#: For each rank, the matrices that it orthogonalises in one round.
_Assignment = list[list[_Matrix]]


def _cost(task: Task) -> int:
    """Estimate the work of a task. Every rank must get the same number, so it does not depend on the hardware."""
    side, length = sorted((task.geometry.rows, task.geometry.columns))
    return task.geometry.count * side * side * (2 * length + side) * max(len(task.iteration.steps), 1)


def _assign(matrices: Sequence[_Matrix], ranks: int, limit: int) -> list[_Assignment]:
    """Give each matrix an owner and a round: the costliest first, each to the rank with the least work so far.

    A new round starts when an owner's memory would pass ``limit``.
    """
    kinds: dict[Task, list[_Matrix]] = defaultdict(list)
    for matrix in matrices:
        kinds[matrix.task].append(matrix)
    loads = [(0, rank) for rank in range(ranks)]
    rounds: list[_Assignment] = []
    held: list[int] = []
    for matrix in (matrix for task in sorted(kinds, key=_cost, reverse=True) for matrix in kinds[task]):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + _cost(matrix.task), owner))
        size = matrix.whole_bytes + 2 * sum(map(matrix.bytes_on, range(ranks)))
        if not rounds or (held[owner] and held[owner] + size > limit):
            rounds.append([[] for _ in range(ranks)])
            held = [0] * ranks
        rounds[-1][owner].append(matrix)
        held[owner] += size
    return rounds


class ShardedWorkspace:
    """A ``Workspace`` for sharded matrices.

    Each round is one all-to-all that brings the shards to their owners, the owners' matrix products, and one all-to-all
    back. Every rank takes part in every round, whichever gradients it has.

    The slots are on ``param_device``. The products run on a device that the process group can send from, which is
    another one if the parameters are offloaded to the CPU.
    """

    def __init__(
        self, tasks: Sequence[tuple[DTensor, Task]], matrix_ops: MatrixOps, param_device: torch.device
    ) -> None:
        mesh = tasks[0][0].device_mesh
        self._group = meshes.spanning_group(mesh)
        self._rank, self._ranks = self._group.rank(), range(self._group.size())
        self._device = meshes.communication_device(self._group, param_device)
        places = dict(zip(meshes.ranks_of(mesh), itertools.product(*map(range, mesh.shape)), strict=True))
        at = [places[rank] for rank in dist.get_process_group_ranks(self._group)]
        matrices = [_Matrix(param, task, [shards.box(param, own) or () for own in at]) for param, task in tasks]

        self._limit = budget(sum(task.geometry.size for _, task in tasks) // len(at), self._device) // 2
        self._assignments = _assign(matrices, len(at), self._limit)
        self._schedules = {task: Schedule(task, matrix_ops) for _, task in tasks}
        #: The parameters, in the order of their slots.
        self.params = [matrix.param for assignment in self._assignments for owned in assignment for matrix in owned]
        self.buffer = torch.empty(max(map(self._bytes, self._assignments)), dtype=torch.uint8, device=self._device)
        self._slot_buffer = None
        if param_device != self._device:
            self._slot_buffer = torch.empty(
                max(sum(self._sent(d)) for d in self._assignments), dtype=torch.uint8, device=param_device
            )
        self._slots: list[Tensor] = []
        self._rounds = [self._round(assignment) for assignment in self._assignments]
        #: For each of ``params``, the key of its round.
        self.round_keys = [(id(self), places.start) for places, _ in self._rounds for _ in places]
        #: For each of ``params``, its index among this workspace's table entries, if it has one.
        self.entry_indices: Sequence[int | None] = [None] * len(self.params)

    def arrange(self, present: Sequence[bool]) -> Arrangement:
        """Return the slots and rounds of a step. A shard with no gradient is sent as zeros."""
        slots: list[Tensor | None] = [None] * len(present)
        rounds, end = [], 0
        for places, actions in self._rounds:
            own = {place: entry for place in places if (entry := self.entry_indices[place]) is not None}
            taken = {place: entry for place, entry in own.items() if present[entry]}
            for place, entry in taken.items():
                slots[entry] = self._slots[place]
            blanks = [self._slots[place].zero_ for place in places if place not in taken]
            rounds.append(Round(range(end, end := end + len(own)), [*blanks, *actions], self.round_keys[places.start]))
        return Arrangement(slots, rounds)

    def _sent(self, assignment: _Assignment) -> list[int]:
        return [sum(matrix.bytes_on(self._rank) for matrix in owned) for owned in assignment]

    def _received(self, assignment: _Assignment) -> list[int]:
        return [sum(matrix.bytes_on(rank) for matrix in assignment[self._rank]) for rank in self._ranks]

    def _stacks(self, assignment: _Assignment) -> list[tuple[Schedule, list[_Matrix], int]]:
        """Return this rank's matrices by task: the schedule, the matrices, and how many are multiplied at a time."""
        stacks = []
        for task, equal in itertools.groupby(assignment[self._rank], lambda matrix: matrix.task):
            schedule, own = self._schedules[task], list(equal)
            fitting = max(self._limit // schedule.scratch_bytes(0, 1), 1)
            stacks.append((schedule, own, min(fitting, len(own) * task.geometry.count)))
        return stacks

    def _bytes(self, assignment: _Assignment) -> int:
        """Return the size of the buffer that one round needs on this rank."""
        scratch = [schedule.scratch_bytes(len(own), height) for schedule, own, height in self._stacks(assignment)]
        wholes = sum(matrix.whole_bytes for matrix in assignment[self._rank])
        return sum(self._sent(assignment)) + sum(self._received(assignment)) + wholes + max(scratch, default=0)

    def _round(self, assignment: _Assignment) -> tuple[range, list[Action]]:
        """Lay out one round in the buffer. Return the indices of its slots, and its actions."""
        memory, sent, received = Memory(self.buffer), self._sent(assignment), self._received(assignment)
        send_buffer, receive_buffer = (memory.take([sum(sizes)], torch.uint8) for sizes in (sent, received))
        slot_memory = send_buffer if self._slot_buffer is None else self._slot_buffer[: len(send_buffer)]
        slots, first = Memory(slot_memory), len(self._slots)
        self._slots += [slots.take(m.shape(self._rank), m.task.source_dtype) for owned in assignment for m in owned]

        stacks = self._stacks(assignment)
        tensors = [memory.take((len(own), s.task.geometry.size), s.task.source_dtype) for s, own, _ in stacks]
        work = [
            action
            for (schedule, _, height), tensor in zip(stacks, tensors, strict=True)
            for action in schedule.actions(tensor, memory.rest, height)
        ]
        gather, scatter = self._copies(
            assignment[self._rank], [whole for stack in tensors for whole in stack], Memory(receive_buffer)
        )
        send = functools.partial(dist.all_to_all_single, group=self._group)
        actions: list[Action] = [
            functools.partial(send, receive_buffer, send_buffer, received, sent),
            *gather,
            *work,
            *scatter,
        ]
        actions.append(functools.partial(send, send_buffer, receive_buffer, sent, received))
        if self._slot_buffer is not None:
            actions = [
                functools.partial(send_buffer.copy_, slot_memory),
                *actions,
                functools.partial(slot_memory.copy_, send_buffer),
            ]
        return range(first, len(self._slots)), actions

    def _copies(
        self, owned: list[_Matrix], wholes: list[Tensor], receive_buffer: Memory
    ) -> tuple[list[Action], list[Action]]:
        """Return the actions that copy the received shards into whole matrices, and those that copy the results back.

        If several ranks hold the same shard, the first one's is read, and all of them get the result.
        """
        every = []
        firsts: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
        for rank in self._ranks:
            for matrix, whole in zip(owned, wholes, strict=True):
                bits = _BITS[whole.itemsize]  # the result has another dtype than the input
                part = receive_buffer.take(matrix.shape(rank), bits)
                if part.numel():
                    every.append(pair := (part, whole.view(bits).view(matrix.param.shape)[matrix.boxes[rank]]))
                    firsts.setdefault((matrix, *(edge.start for edge in matrix.boxes[rank])), pair)
        if not every:
            return [], []
        parts, boxes = zip(*firsts.values(), strict=True)
        return [functools.partial(copy_each, boxes, parts)], [functools.partial(copy_each, *zip(*every, strict=True))]

    @property
    def operations(self) -> int:
        tasks = [matrix.task for assignment in self._assignments for matrix in assignment[self._rank]]
        return sum(task.geometry.count * self._schedules[task].operations for task in tasks)

    def describe(self) -> list[str]:
        kinds: dict[Schedule, list[tuple[int, int]]] = defaultdict(list)
        for schedule, own, height in (stack for assignment in self._assignments for stack in self._stacks(assignment)):
            kinds[schedule].append((len(own), height))
        return [
            f"sharded matrix products on {self._device}: {len(self.params):,} tensors over {len(self._ranks)} ranks in "
            f"{2 * len(self._assignments)} all-to-alls; here {self.buffer.nbytes / 1e6:,.1f} MB of workspace, "
            f"{self.operations / 1e9:,.1f} GFLOP",
            *(describe_schedule(s, sum(n for n, _ in own), max(h for _, h in own)) for s, own in kinds.items()),
        ]


_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
