"""The order of work within one step. Eager steps and steps in a CUDA graph both follow it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep.backends.backend import Operands, Scalars
from fusestep.backends.scratch import float64_device
from fusestep.compiler.passes import SETTINGS
from fusestep.errors import NonFiniteGradient
from fusestep.optim.guard import Guard
from fusestep.optim.step.plan import Plan


def checked_step(
    plan: Plan, guard: Guard, state: Mapping[Tensor, Any], scalars: Scalars, has_scaler: bool, start_early: bool
) -> Step | None:
    """Scan the tensors. Return a step over them, or ``None`` if they no longer fit the plan.

    With ``start_early``, a GPU starts on the gradient norm while the host is still scanning the state. That writes
    only scratch memory, so nothing has changed if the state then turns out not to fit.
    """
    if guard.measures or plan.shared.stages:
        plan.collective.require_whole_norm()
    check = plan.tensor_check
    overlap = start_early and guard.measures and plan.only_launches and not check.is_sharded
    if not (check.gradients_fit(state) if overlap else check.fits(state)):
        return None
    operands = Operands(check.scanner.addresses, scalars, lambda: check.scanner.tensors(state))
    step = Step(plan, guard, operands, check.params_with_gradients(), has_scaler, guard.measures)
    if overlap:
        step.start_norm()
        if not check.state_fits(state):
            step.abandon()
            return None
    return step


class Step:
    """One step over tensors that passed the check, in three parts: ``upload``, ``launch`` and ``finish``.

    ``run`` does all three. ``capture`` puts ``launch`` in a CUDA graph, and calls the other two around each replay.
    Nothing here waits for a device, unless parameters on the CPU need a GPU's share of the norm.

    ``updated`` are the parameters that have a gradient. ``measures`` says whether to take the norm.
    """

    def __init__(
        self, plan: Plan, guard: Guard, operands: Operands, updated: list[Tensor], has_scaler: bool, measures: bool
    ) -> None:
        self._plan, self._guard, self._operands, self._has_scaler = plan, guard, operands, has_scaler
        self._updated, self._measures = updated, measures
        self._control = guard.control_on(plan.launchers[0].device) if plan.launchers else guard.control
        #: Each device's partial sums of squares, if ``start_norm`` has launched them.
        self._early_sums: list[Tensor | None] | None = None
        self._to_write_back: Sequence[tuple[Tensor, Tensor]] = ()

    def run(self) -> None:
        """Take the step. Under ``nonfinite="raise"``, wait for the skip flag, and raise if it is set."""
        self.upload()
        if self._updated or self._plan.collective:
            self.launch()
            self.finish()
        if self._guard.nonfinite == "raise" and self._guard.field("skipped") != 0:
            gradients = self._operands.tensors[self._plan.tensor_check.order.gradients]
            raise NonFiniteGradient._from_gradients(
                zip(self._plan.names, gradients, strict=True), bool(self._plan.collective)
            )

    def upload(self) -> None:
        """Do the host's work before the kernels: send each device its addresses and scalars."""
        self._guard.note_attempt(self._measures)
        if not self._updated:
            self._guard.clear_skip_flag()
            if not self._plan.collective:
                return
        if self._plan.dense_copies:
            self._to_write_back = self._plan.dense_copies.substitute(self._operands)
        if self._plan.sparse_rows:
            self._plan.sparse_rows.gather(self._operands)
        # On the CPU this is quickest now, while the parameters are in cache. A GPU should not be kept waiting for it.
        if self._control.is_cpu:
            self._increment_versions()
        if self._early_sums is None:
            self._bind()
        elif self._plan.tensor_check.moved:  # the scan of the state came after ``start_norm``, and found new addresses
            self.abandon()
            self._bind()

    def launch(self) -> None:
        """Launch the kernels: measure the norm, add it up over devices and ranks, decide, and run the rules."""
        plan, control = self._plan, self._control
        control_before = None if self._updated else control.clone()
        # Each device decides for itself. They agree, because they start from the same fields and the same total.
        controls = [control, *(control.to(float64_device(other.device), copy=True) for other in plan.launchers[1:])]

        sums = self._early_sums or self._measure(controls)
        all_reduces = bool(plan.collective) and (self._measures or self._has_scaler)
        if all_reduces or (self._measures and len(sums) > 1):
            partial = _on_first_device(sums, control)
            total = self._all_reduce(partial) if all_reduces else partial.sum(0, keepdim=True)
            sums = [total, *(total.to(other.device) for other in controls[1:])]

        for launcher, own_control, own_sums in zip(plan.launchers, controls, sums, strict=True):
            launcher.decide(self._operands, own_control, own_sums)
        if plan.shared:
            plan.shared.start()
        for stage in range(plan.shared.stages):
            for launcher in plan.launchers:
                launcher.run_stage(self._operands, stage)
            plan.shared.add_up()
        for launcher in plan.launchers:
            launcher.update(self._operands, plan.shared.stages)
        if control_before is not None:  # this rank had no gradients, so the step counts only if another one had
            if all_reduces:
                control_before = torch.where(plan.collective.active != 0, control, control_before)
            control.copy_(control_before)

    def finish(self) -> None:
        """Do the host's work that could wait until the kernels were launched."""
        for launcher in self._plan.launchers:
            launcher.backend.finish()
        if not self._control.is_cpu:
            self._increment_versions()
        if self._plan.sparse_rows:
            self._plan.sparse_rows.scatter()
        for param, copy in self._to_write_back:
            param.detach().copy_(copy)
        if self._updated:
            self._guard.note_step(self._has_scaler)

    def start_norm(self) -> None:
        """Launch the measuring ahead of ``run``. Only for a plan with ``only_launches``."""
        if self._updated:
            self._bind()
            self._early_sums = self._measure([self._control])

    def abandon(self) -> None:
        """Clean up after ``start_norm``, if its upload will not be used."""
        if self._early_sums is not None:
            self._plan.launchers[0].backend.finish()

    def launch_key(self) -> Hashable:
        """Return a key that is equal for steps whose ``launch`` is the same, or ``None`` if no graph can hold it."""
        plan, operands = self._plan, self._operands
        if not plan.only_launches or operands.scalars.on_device or not self._updated:
            return None
        return plan, self._measures, self._control.data_ptr(), plan.launchers[0].launch_key(operands)

    def _bind(self) -> None:
        check = self._plan.tensor_check
        self._operands.moved |= check.moved
        for launcher in self._plan.launchers:
            launcher.bind(self._operands)
        check.moved = False

    def _measure(self, controls: Sequence[Tensor]) -> list[Tensor | None]:
        if not self._measures:
            return [None] * len(controls)
        pairs = zip(self._plan.launchers, controls, strict=True)
        return [launcher.measure(self._operands, control) for launcher, control in pairs]

    def _all_reduce(self, sums: Tensor) -> Tensor:
        """Return the sum of squares over all ranks."""
        collective = self._plan.collective
        if self._has_scaler:
            sums = _with_scaler_flag(sums, self._operands.scalars)
        message = collective.message_on(sums.device)
        self._plan.launchers[0].backend.total(sums, message)
        if not self._updated:
            message[1] = 0  # this rank does not count among those with gradients
        collective.reduce()
        return collective.squares

    def _increment_versions(self) -> None:
        """Tell autograd that the weights change, so that a backward pass through the old ones raises."""
        increment_version(self._updated)
        if self._plan.tensor_check.is_sharded:  # the local tensor of a DTensor has a version of its own
            increment_version(self._plan.tensor_check.shards_of(self._updated))


def _on_first_device(sums: Sequence[Tensor | None], control: Tensor) -> Tensor:
    """Return the partial sums of all devices as one tensor, on the device of ``control``."""
    found = [part for part in sums if part is not None]
    if len(found) > 1:
        return torch.stack([part.sum().to(control.device) for part in found])
    return found[0] if found else control.new_zeros(1)


def _with_scaler_flag(sums: Tensor, scalars: Scalars) -> Tensor:
    """Append infinity if a ``GradScaler`` found an overflow here, so that the all-reduce makes every rank skip."""
    position = SETTINGS.index("found_inf")
    found = dict(scalars.on_device).get(position)
    flag = sums.new_full((1,), scalars.values[position]) if found is None else found.reshape(1).to(sums)
    return torch.cat([sums, torch.where(flag != 0, torch.inf, flag)])
