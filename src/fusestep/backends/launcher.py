"""Run one device's share of a step: the guard's two passes, then the rules' passes, phase by phase.

A parameter whose rule calls ``orthogonalize`` has a *slot*, its place in a workspace. One pass writes the argument to
the slot, the matrix products replace it, and later passes read the result. A workspace may be far smaller than all of
its matrices, so those passes are repeated for each round. The products run on a skipped step too, since the host does
not wait for the skip flag, but nothing reads their results.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.backend import Backend, JobLaunch, Operands, TableEntry
from fusestep.backends.matrix.workspace import Round, Workspace
from fusestep.backends.planner import PhaseJobs, plan_jobs
from fusestep.compiler.schedule import AFTER_CALL, BEFORE_CALL, WRITE, WRITE_SHARED, Phase
from fusestep.tensor_check.markers import ABSENT


class Exchange(Protocol):
    """The all-reduces that finish the reductions over sharded parameters."""

    #: The phases after which it has something to send. They are the same on every rank.
    phases: list[Phase]
    #: The memory of the messages.
    buffers: list[Tensor]

    def clear(self) -> None:
        """Reset the messages, so that a parameter with no gradient adds nothing to them."""

    def send(self, phase: Phase, round_key: Hashable) -> None:
        """Reduce the messages of a phase over the ranks. Within a round of a workspace, only those of that round."""

    def describe(self) -> str:
        """Return the line for ``explain``."""


class _PhaseLaunches(NamedTuple):
    phase: Phase
    #: The launches before the phase's all-reduce, and those after it.
    before: list[JobLaunch]
    after: list[JobLaunch]


class Launcher:
    """Launches the kernels of a step on one device.

    A step calls ``bind``, ``measure`` if it takes a norm, ``decide``, ``run_stage`` for each stage that
    ends with a sum over the whole optimizer, ``update``, and the back end's ``finish``.

    All kernels are compiled here, so that a step cannot fail half way on a compilation. No reference to the operands is
    kept, so that state which the user moves or deletes is really freed.

    Args:
        make_backend: Builds the back end for a list of entries.
        entries: The parameters that need no workspace.
        workspaces: Each workspace, with the parameters that pass through it. Their entries lack the slot.
        tensor_count: The number of the step's tensors. In the back end's operands they are followed by a placeholder,
            for entries that have no tensors of their own, and then by the slots.
        exchange: The all-reduces, if any parameter is sharded.
    """

    def __init__(
        self,
        make_backend: Callable[[Sequence[TableEntry]], Backend],
        entries: Sequence[TableEntry],
        workspaces: Sequence[tuple[Workspace, Sequence[TableEntry]]],
        tensor_count: int,
        exchange: Exchange | None,
    ) -> None:
        self.workspaces, self.exchange = [workspace for workspace, _ in workspaces], exchange
        matrices = [entry for _, own in workspaces for entry in own]
        with_slots = (
            replace(entry, tensors=(*entry.tensors, slot)) for slot, entry in enumerate(matrices, tensor_count + 1)
        )
        self.backend = backend = make_backend([*entries, *with_slots])
        self.device = backend.device
        self._all_entries = range(len(backend.entries))
        self._starts = list(itertools.accumulate((len(own) for _, own in workspaces), initial=len(entries)))

        jobs, self.scratch = plan_jobs(backend)
        self._placeholder = torch.zeros((), dtype=torch.int64, device=self.device)
        self._extends_operands = bool(workspaces) or any(tensor_count in entry.tensors for entry in entries)
        messages = exchange.buffers if exchange else ()
        for buffer in (*self.scratch, *messages, self._placeholder, *(space.buffer for space in self.workspaces)):
            backend.hold(buffer)
        self._stages: dict[int, list[_PhaseLaunches]] = defaultdict(list)
        for phase in sorted({*jobs, *(exchange.phases if exchange else ())}):
            passes, combining, receiving = map(backend.compile, jobs.get(phase) or PhaseJobs([], [], []))
            self._stages[phase.stage].append(_PhaseLaunches(phase, [*passes, *combining], receiving))
        self._stages = dict(self._stages)

        self._gradient_positions = np.array([entry.tensors[1] for entry in matrices], dtype=np.int64)
        #: Which matrices had gradients when the back end's table was last filled, and when ``_arrange`` last ran.
        self._bound_for: bytes | None = None
        self._arranged_for: bytes | None = None
        #: The rounds of all workspaces, with the indices of their entries.
        self._workspace_rounds: list[Round] = []
        if self._extends_operands:
            self._arrange(np.ones(len(matrices), dtype=bool))  # this compiles the products' kernels

    @property
    def launch_count(self) -> int:
        """How many launches the rules' passes take, with those of a workspace counted for one round."""
        return sum(len(phase.before) + len(phase.after) for stage in self._stages.values() for phase in stage)

    def launch_key(self, operands: Operands) -> Hashable:
        """Return a key that is equal for two steps with the same launches."""
        return self._present(operands).tobytes() if self.workspaces else None

    def bind(self, operands: Operands) -> None:
        """Send this step's addresses and scalars to where the kernels read them."""
        if not self.workspaces:
            return self.backend.bind(self._extended(operands))
        self._arrange(self._present(operands))
        moved, self._bound_for = self._bound_for != self._arranged_for, None
        self.backend.bind(self._extended(operands, moved))
        self._bound_for = self._arranged_for

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        """Return the partial sums of the squares of the unscaled gradients. Write only scratch memory."""
        self.backend.measure(self._extended(operands), control, self._all_entries)
        return self.backend.sums

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        if self.workspaces:
            self._arrange(self._present(operands))  # a CUDA graph is captured before its first ``bind``
        if self.exchange:
            self.exchange.clear()
        self.backend.decide(self._extended(operands), control, sums)

    def run_stage(self, operands: Operands, stage: int) -> None:
        """Run one of the stages that come before anything is written."""
        self._run(self._extended(operands), stage, self._all_entries)

    def update(self, operands: Operands, stage: int) -> None:
        """Run the last of those stages, which is ``stage``, and then all that write."""
        operands = self._extended(operands)
        if stage in self._stages:
            self._run(operands, stage, self._all_entries)
        self._run(operands, WRITE, self._all_entries)
        if BEFORE_CALL in self._stages or self.workspaces:
            self._run_rounds(operands)
        if WRITE_SHARED in self._stages:
            self._run(operands, WRITE_SHARED, self._all_entries)

    def _run_rounds(self, operands: Operands) -> None:
        for stage in (BEFORE_CALL, AFTER_CALL):  # an empty matrix has these passes, but is in no workspace
            self._run(operands, stage, range(self._starts[0]))
        for entries, actions, key in self._workspace_rounds:
            self._run(operands, BEFORE_CALL, entries, key)
            for action in actions:
                action()
            self._run(operands, AFTER_CALL, entries, key)

    def _run(self, operands: Operands, stage: int, entries: range, round_key: Hashable = None) -> None:
        for phase, before, after in self._stages.get(stage, ()):
            for launch in before:
                launch(operands, entries)
            if self.exchange:
                self.exchange.send(phase, round_key)
            for launch in after:
                launch(operands, entries)

    def _present(self, operands: Operands) -> np.ndarray:
        """Return whether each matrix has a gradient."""
        return np.asarray(operands.addresses[self._gradient_positions] != ABSENT)

    def _arrange(self, present: np.ndarray) -> None:
        """Give a slot to each matrix that has a gradient, unless the same ones had gradients last time."""
        if present.tobytes() == self._arranged_for:
            return
        self._arranged_for = None
        with torch.inference_mode(False):
            parts = np.split(present, [start - self._starts[0] for start in self._starts[1:-1]])
            arrangements = [w.arrange(part.tolist()) for w, part in zip(self.workspaces, parts, strict=False)]
        self._workspace_rounds = [
            Round(range(start + indices.start, start + indices.stop), actions, key)
            for start, arrangement in zip(self._starts, arrangements, strict=False)
            for indices, actions, key in arrangement.rounds
        ]
        self._slots = [self._placeholder, *(slot for arrangement in arrangements for slot in arrangement.slots)]
        self._slot_addresses = np.array(
            [ABSENT if slot is None else slot.data_ptr() for slot in self._slots], dtype=np.int64
        )
        self._arranged_for = present.tobytes()

    def _extended(self, operands: Operands, moved: bool = False) -> Operands:
        """Return the operands with the placeholder and the slots appended to their tensors."""
        if not self._extends_operands:
            return operands
        addresses = np.concatenate([operands.addresses, self._slot_addresses])
        return Operands(addresses, operands.scalars, lambda: [*operands.tensors, *self._slots], moved or operands.moved)
