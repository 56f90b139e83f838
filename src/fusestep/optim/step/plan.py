"""A plan: everything about a step that stays the same from one step to the next."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusestep.backends.round_launcher import RoundLauncher
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.groups import Groups
from fusestep.optim.memory_plan import MemoryPlan, needs_all_gradients
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.host_gradients import HostGradients
from fusestep.optim.step.build import build_launchers
from fusestep.optim.step.dense_copies import DenseCopies
from fusestep.optim.step.matrix_plan import MatrixPlan
from fusestep.optim.step.params import CheckedParam, StepParam
from fusestep.optim.step.round_plan import RoundPlan, even_size
from fusestep.optim.step.shared_plan import SharedPlan
from fusestep.optim.step.sparse_rows import SparseRows
from fusestep.rules.state_keys import SEED
from fusestep.tensor_check.check import TensorCheck
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.scanner import same_items

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Plan:
    """The compiled kernels for one set of checked tensors, and what is needed to show that they still apply.

    A plan keeps the parameters alive, but no gradient and no state, so that those are freed when the user says so.
    Only offloaded state lives on until the next plan, because copies of it may be under way.
    """

    def __init__(
        self,
        groups: Groups,
        group_specs: Sequence[GroupSpec],
        params: Sequence[StepParam],
        scalar_count: int,
        process_group: ProcessGroup | None,
        memory: MemoryPlan,
        host_gradients: HostGradients,
    ) -> None:
        #: The memory plan, as far as it applies to these parameters.
        self.memory = memory
        order = TensorOrder([item.param for item in params], [item.checked.state_spec.watched_keys for item in params])
        self.params = order.params
        #: What the full check found out about each parameter.
        self.checked = [item.checked for item in params]
        #: The name of each parameter, for errors.
        self.names = [item.name for item in params]

        self._group_specs = group_specs
        self._group_params = [list(group["params"]) for group in groups]
        all_params = [param for listed in self._group_params for param in listed]
        planned = set(map(id, self.params))
        self._left_out = [param for param in all_params if id(param) not in planned]

        self._trainable = self._trainable_now()

        self.collective = Collective(all_params, process_group)
        self.sparse_rows = SparseRows(order, [] if memory.takes_gradients else params)
        sparse = [index for index, checked in enumerate(self.checked) if checked.sparse]
        self.dense_copies = DenseCopies(order, not memory.takes_gradients, sparse, self.sparse_rows.tables)
        states = {item.param: item.state for item in params}
        self.tensor_check = TensorCheck(order, states, _immovable(order, params), sparse, memory.takes_gradients)
        self._matrices = MatrixPlan(groups, group_specs)
        self.shared = SharedPlan(groups, group_specs, self.collective)
        for rule in self.shared.rules if memory.in_backward else ():
            raise needs_all_gradients(f"the rule '{rule.name}'")
        with torch.inference_mode(False):
            round_plan = RoundPlan(params, order, memory, host_gradients, bool(self.collective)) if memory else None
            parts = self.collective, self._matrices, self.shared, round_plan
            self.launchers = build_launchers(groups, group_specs, params, order, scalar_count, parts)
        #: The launchers again, if there is a memory plan.
        self.round_launchers = [launcher for launcher in self.launchers if isinstance(launcher, RoundLauncher)]
        self.rings = [launcher.staging.ring for launcher in self.round_launchers if launcher.staging]

        one_device = len(self.launchers) == 1 and self.launchers[0].backend.launches_repeat
        #: Whether a step is nothing but kernel launches on one device.
        self.only_launches = one_device and not (self.dense_copies or self.sparse_rows or self.collective or memory)

    def fits_groups(self, groups: Groups, group_specs: Sequence[GroupSpec]) -> bool:
        """Return whether the groups still have the planned switches and parameters. Scalars may have changed."""
        if group_specs != self._group_specs:
            return False
        pairs = zip(groups, self._group_params, strict=True)
        if not all(same_items(group["params"], planned) for group, planned in pairs):
            return False
        if self._left_out and any(param.grad is not None for param in self._left_out):
            return False
        if self.sparse_rows.misfits(groups):
            return False
        return self._matrices.fits() and (not self.memory or self._trainable_now() == self._trainable)

    def _trainable_now(self) -> list[bool]:
        """A memory plan's rounds follow from this alone, so that all ranks and a resumed run have the same ones."""
        return [param.requires_grad for listed in self._group_params for param in listed] if self.memory else []

    @functools.cached_property
    def index(self) -> dict[Tensor, int]:
        """The index of each of ``params``."""
        return {param: index for index, param in enumerate(self.params)}

    @functools.cached_property
    def even_size(self) -> int:
        """The number of elements on one rank, as if all shards were equal."""
        return sum(map(even_size, self.params))

    @functools.cached_property
    def stacks(self) -> dict[Tensor, list[Tensor]]:
        """Under a memory plan: for each matrix, all those that are orthogonalised together with it."""
        stacks = [[self.params[i] for i in stack] for launcher in self.round_launchers for stack in launcher.stacks]
        return {param: stack for stack in stacks for param in stack}

    def still_checked(self, groups: Groups, state: Mapping[Tensor, Any]) -> dict[int, CheckedParam]:
        """Return, by ``id``, the parameters that have not changed, and so need no full check for the next plan."""
        unchanged = set(self.tensor_check.unchanged(state)).difference(self.sparse_rows.misfits(groups))
        return {id(self.params[index]): self.checked[index] for index in unchanged}


def _immovable(order: TensorOrder, params: Sequence[StepParam]) -> list[int]:
    """Return the positions of the state that cannot be replaced under a plan.

    A seed's value is written into the table. A new momentum buffer of SGD must be told from one that has yet to start.
    Offloaded state must be pinned, and the plan lists its copies.
    """
    positions: list[int] = []
    for index, item in enumerate(params):
        spec = item.checked.state_spec
        if spec.step_marks_new_state or spec.offloaded:
            positions += order.state_of(index)
        elif spec.has_seed:
            positions.append(order.state_of(index)[spec.watched_keys.index(SEED)])
    return positions
