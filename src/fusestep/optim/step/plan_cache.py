"""Keep an optimizer's plan from step to step, and make a new one when it no longer fits."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.backend import Scalars
from fusestep.optim.groups import distinct_parameters
from fusestep.optim.guard import Guard
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.host_gradients import HostGradients
from fusestep.optim.step.params import find_params
from fusestep.optim.step.plan import Plan
from fusestep.optim.step.sequence import Step, checked_step

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class StepInputs(NamedTuple):
    """An optimizer as a step finds it, with its options read and checked."""

    groups: list[dict[str, Any]]
    group_specs: list[GroupSpec]
    scalars: Scalars
    state: dict[Tensor, Any]
    guard: Guard
    process_group: ProcessGroup | None
    #: Whether a ``GradScaler`` is taking the step.
    has_scaler: bool


class PlanCache:
    """Holds the last plan. If anything is refused, nothing that the user can see changes."""

    def __init__(self, memory: MemoryPlan, is_portable: bool) -> None:
        self._memory, self._is_portable = memory, is_portable
        self.plan: Plan | None = None
        self.host_gradients = HostGradients()

    def step(self, inputs: StepInputs, start_early: bool) -> Step:
        """Check the tensors, and return a step over the gradients in ``.grad`` that is ready to run."""
        groups, group_specs, scalars, state, guard, _, has_scaler = inputs
        step = None
        if self.plan is not None and self.plan.fits_groups(groups, group_specs):
            step = checked_step(self.plan, guard, state, scalars, has_scaler, start_early)
        if step is None:
            step = checked_step(self._replan(inputs), guard, state, scalars, has_scaler, start_early=False)
        assert step is not None and self.plan is not None
        if self.plan.shared:
            self.plan.shared.adopt(groups)
        return step

    def checked(self, inputs: StepInputs, changed: Collection[Tensor]) -> Plan:
        """Return a plan that fits the parameters and their state. Those in ``changed`` get the full check again."""
        plan = self._replan(inputs, changed) if changed or self.plan is None else self.plan
        # Twice, if the first new plan gave a frozen parameter's gradient back from the host.
        while not (plan.fits_groups(inputs.groups, inputs.group_specs) and plan.tensor_check.fits(inputs.state)):
            del plan
            plan = self._replan(inputs)
        if plan.shared:
            plan.shared.adopt(inputs.groups)
        return plan

    def wait(self) -> None:
        """Return when the GPU has copied all that is offloaded back to the host."""
        for ring in self.plan.rings if self.plan else ():
            ring.wait()

    def _replan(self, inputs: StepInputs, changed: Collection[Tensor] = ()) -> Plan:
        """Check what has changed since the last plan, compile the kernels, and only then store the new state."""
        groups, group_specs, scalars, state, _, process_group, _ = inputs
        self.wait()
        memory = self._memory.applied_to(param for _, param, _ in distinct_parameters(groups))
        still_checked = self.plan.still_checked(groups, state) if self.plan and self.plan.memory == memory else {}
        for param in changed:
            still_checked.pop(id(param), None)
        if memory:  # so that two rings need not fit at once
            self.plan = None
        count, host_gradients = len(scalars.values), self.host_gradients
        with selection.choosing_portable(self._is_portable):
            params = find_params(groups, group_specs, state, still_checked, memory, host_gradients)
            self.plan = Plan(groups, group_specs, params, count, process_group, memory, host_gradients)
        for item in params:
            # In place, since the user or a wrapper may hold on to the dict.
            if (entry := state.setdefault(item.param, {})) is not item.state:
                entry.update(item.state)
                for key in entry.keys() - item.state.keys():
                    del entry[key]
        return self.plan
