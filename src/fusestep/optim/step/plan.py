"""A plan: everything about a step that stays the same from one step to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusestep.optim.distributed.collective import Collective
from fusestep.optim.groups import Groups
from fusestep.optim.options import GroupSpec
from fusestep.optim.step.build import build_launchers
from fusestep.optim.step.dense_copies import DenseCopies
from fusestep.optim.step.matrix_plan import MatrixPlan
from fusestep.optim.step.params import CheckedParam, StepParam
from fusestep.optim.step.shared_plan import SharedPlan
from fusestep.rules.state_keys import SEED
from fusestep.tensor_check.check import TensorCheck
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.scanner import same_items

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Plan:
    """The compiled kernels for one set of checked tensors, and what is needed to show that they still apply.

    A plan keeps the parameters alive, but no gradient and no state, so that those are freed when the user says so.
    """

    def __init__(
        self,
        groups: Groups,
        group_specs: Sequence[GroupSpec],
        params: Sequence[StepParam],
        scalar_count: int,
        process_group: ProcessGroup | None,
    ) -> None:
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

        self.collective = Collective(all_params, process_group)
        self.dense_copies = DenseCopies(order)
        self.tensor_check = TensorCheck(order, {item.param: item.state for item in params}, _immovable(order, params))
        self._matrices = MatrixPlan(groups, group_specs)
        self.shared = SharedPlan(groups, group_specs, self.collective)
        with torch.inference_mode(False):
            parts = self.collective, self._matrices, self.shared
            self.launchers = build_launchers(groups, group_specs, params, order, scalar_count, parts)

        one_device = len(self.launchers) == 1 and self.launchers[0].backend.launches_repeat
        #: Whether a step is nothing but kernel launches on one device.
        self.only_launches = one_device and not self.dense_copies and not self.collective

    def fits_groups(self, groups: Groups, group_specs: Sequence[GroupSpec]) -> bool:
        """Return whether the groups still have the planned switches and parameters. Scalars may have changed."""
        if group_specs != self._group_specs:
            return False
        pairs = zip(groups, self._group_params, strict=True)
        if not all(same_items(group["params"], planned) for group, planned in pairs):
            return False
        if self._left_out and any(param.grad is not None for param in self._left_out):
            return False
        return self._matrices.fits()

    def still_checked(self, state: Mapping[Tensor, Any]) -> dict[int, CheckedParam]:
        """Return, by ``id``, the parameters that have not changed, and so need no full check for the next plan."""
        return {id(self.params[index]): self.checked[index] for index in self.tensor_check.unchanged(state)}


def _immovable(order: TensorOrder, params: Sequence[StepParam]) -> list[int]:
    """Return the positions of the state that cannot be replaced under a plan.

    A seed's value is written into the table. A new momentum buffer of SGD must be told from one that has yet to start.
    """
    positions: list[int] = []
    for index, item in enumerate(params):
        spec = item.checked.state_spec
        if spec.step_marks_new_state:
            positions += order.state_of(index)
        elif spec.has_seed:
            positions.append(order.state_of(index)[spec.watched_keys.index(SEED)])
    return positions
