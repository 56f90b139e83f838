"""A step whose gradients arrive a few at a time, under ``in_backward=True`` or ``offload="all"``."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep._compat.scaler import report_overflow
from fusestep.backends.backend import Operands
from fusestep.backends.round_launcher import RoundLauncher
from fusestep.backends.scratch import float64_device
from fusestep.errors import NonFiniteGradient
from fusestep.optim.checks import Problems, check_param_and_grad, dense_strides, has_layout
from fusestep.optim.sparse import lacks_sparse_gradient
from fusestep.optim.step.dense_copies import dense_copy
from fusestep.optim.step.plan_cache import PlanCache, StepInputs
from fusestep.optim.step.sequence import Step
from fusestep.sharding import shards
from fusestep.tensor_check.markers import ABSENT, ON_HOST


class _Measured(NamedTuple):
    """The result of one launcher for one bucket: the sum of squares of each name, and which were in the bucket."""

    squares: Tensor
    names: Sequence[str | None]


class OpenStep:
    """Takes the gradients that it is given out of ``.grad``, and applies them or sends them to the host.

    All parameters and state are checked when it opens. A gradient is checked when it is taken.
    """

    def __init__(self, plans: PlanCache, inputs: StepInputs) -> None:
        self._plans, self.inputs = plans, inputs
        self._guard, self._host = inputs.guard, plans.host_gradients
        #: The parameters that ``apply`` has been given, with their names.
        self.updated: dict[Tensor, str] = {}
        self._measured: list[_Measured] = []
        self.check()

    def check(self, changed: Collection[Tensor] = ()) -> None:
        """Check the parameters and the state. Those in ``changed`` get the full check again."""
        self.plan = plan = self._plans.checked(self.inputs, changed)
        self._tensors = plan.tensor_check.scanner.tensors(self.inputs.state)  # the checked memory must stay allocated
        self._tensors[plan.tensor_check.order.gradients] = [None] * len(plan.params)

    def send(self, params: Sequence[Tensor]) -> None:
        """Add the gradients of these parameters to those on the host."""
        gradients = self._gradients(params)
        held = {index for index in gradients if self.plan.params[index] in self._host.held}
        operands = self._operands({}, gradients)
        for launcher, own in self._by_launcher(gradients, operands):
            launcher.send({index: gradients[index] for index in own}, held, operands, self._control(launcher))
        self._host.held.update(params)
        _free(params, gradients.values())

    def apply(self, params: Sequence[Tensor]) -> None:
        """Update these parameters now. If the guard is on, each whose gradient is not finite is left alone."""
        gradients, on_host = self._collect(params)
        plan, operands = self.plan, self._operands(gradients, on_host)
        to_write_back = plan.dense_copies.substitute(operands) if plan.dense_copies else ()
        indices = {plan.index[param] for param in params}
        self.updated |= {param: plan.names[plan.index[param]] for param in params}
        increment_version([*params, *(shards.local(param) for param in params if shards.is_dtensor(param))])
        for launcher, own in self._by_launcher(indices, operands):
            launcher.bind(operands)
            control = self._control(launcher, copy=True)  # the decide pass counts a step there, and ``close`` will
            if self._guard.measures:
                launcher.measure_only(own, operands, control)
                squares = launcher.squares(indices)
                plan.collective.add_up_shards(squares)
                launcher.keep_only(squares < math.inf)
                self._measured.append(
                    _Measured(squares, [plan.names[i] if i in indices else None for i in launcher.params])
                )
            launcher.decide(operands, control, None)
            launcher.update(operands, 0)
            launcher.backend.finish()
        for param, copy in to_write_back:
            param.detach().copy_(copy)
        self._host.held.difference_update(params)
        _free(params, gradients.values())

    def close(self, with_other_ranks: bool = True) -> None:
        """After ``apply``: count the step, unless every tensor was left alone, and set the norm and the skip flag."""
        plan, guard = self.plan, self._guard
        guard.note_attempt(guard.measures)
        control = guard.control_on(plan.launchers[0].device) if plan.launchers else guard.control
        if not guard.measures:
            guard.clear_skip_flag()
            guard.field("step_count").add_(bool(self.updated))
            return
        squares = torch.cat([control[:0], *(result.squares.to(control.device) for result in self._measured)])
        totals = torch.stack([squares.sum(), len(self.updated) - (~(squares < math.inf)).sum(dtype=squares.dtype)])
        if with_other_ranks:
            plan.collective.add_up_others(totals)
        guard.field("norm").copy_(totals[0].sqrt())
        guard.field("skipped").copy_(~(totals[0] < math.inf))
        guard.field("step_count").add_(totals[1] > 0)
        if self.updated:
            guard.note_step(has_scaler=False)

    def raise_if_nonfinite(self) -> None:
        """After ``close``: raise if a tensor was left alone. This waits for the device."""
        if self._guard.field("skipped") != 0:
            pairs = (pair for squares, names in self._measured for pair in zip(names, squares.tolist(), strict=True))
            names = [name for name, square in pairs if name is not None and not square < math.inf]
            whose = ", ".join(map(repr, names)) or "a parameter of another rank"
            raise NonFiniteGradient(
                f"NaN or infinity in the gradient of {whose}. Those were left alone, but under in_backward=True "
                'all other parameters were updated. With nonfinite="skip", training goes on past such a batch',
                parameters=names,
            )

    def apply_together(self, params: Sequence[Tensor]) -> None:
        """Take the ordinary step, with its one norm and its one decision, on the gradients of these parameters."""
        gradients, on_host = self._collect(params)
        plan, guard, has_scaler = self.plan, self._guard, self.inputs.has_scaler
        measures = guard.measures or (has_scaler and bool(on_host))  # a GradScaler cannot check what is on the host
        if measures or plan.shared.stages:
            plan.collective.require_whole_norm()
        operands = self._operands(gradients, on_host)
        step = Step(plan, guard, operands, list(params), has_scaler, measures)
        try:
            step.run()
        finally:
            self._host.held.clear()
            _free([param for param in params if plan.memory.offloads_gradient(param)], gradients.values())
        if has_scaler:
            report_overflow(guard.field("skipped"))

    def _collect(self, params: Sequence[Tensor]) -> tuple[dict[int, Tensor], list[int]]:
        """Return, by index, the gradients that are in ``.grad``, and those on the host. Where both exist, add them."""
        if both := [param for param in params if param in self._host.held and param.grad is not None]:
            self.send(both)
        gradients = self._gradients([param for param in params if param.grad is not None])
        return gradients, [self.plan.index[param] for param in params if param in self._host.held]

    def _gradients(self, params: Sequence[Tensor]) -> dict[int, Tensor]:
        """Check the gradients of these parameters, and return this rank's dense shard of each, by index in the plan."""
        if changed := [param for param in params if not self._is_as_planned(param)]:
            self.check(changed)
        gradients: dict[int, Any] = {self.plan.index[param]: param.grad for param in params}
        odd = {index: param for index, param in zip(gradients, params, strict=True) if not _has_plain_gradient(param)}
        problems = Problems()
        for index, param in odd.items():
            check_param_and_grad(self.plan.names[index], param, param.grad, problems)
        problems.raise_any()
        return gradients | {index: _dense_gradient(param) for index, param in odd.items()}

    def _is_as_planned(self, param: Any) -> bool:
        if (index := self.plan.index.get(param)) is None or param.grad.dtype != self.plan.checked[index].grad_dtype:
            return False
        if lacks_sparse_gradient(param, self.plan.checked[index].group_spec.rule):
            return False  # the full check refuses it
        check = self.plan.tensor_check
        return bool(shards.local(param).data_ptr() == check.scanner.addresses[check.order.parameter_of(index)])

    def _operands(self, gradients: Mapping[int, Tensor], on_host: Collection[int]) -> Operands:
        """Return operands in which these are the only gradients."""
        check, tensors = self.plan.tensor_check, self._tensors.copy()
        addresses = check.scanner.addresses.copy()
        addresses[check.order.gradients] = ABSENT
        for index, gradient in gradients.items():
            addresses[index], tensors[index] = gradient.data_ptr(), gradient
        for index in on_host:
            addresses[index], tensors[index] = ON_HOST, self._host.buffers[self.plan.params[index]]
        return Operands(addresses, self.inputs.scalars, lambda: tensors)

    def _by_launcher(self, indices: Collection[int], operands: Operands) -> list[tuple[RoundLauncher, list[int]]]:
        """Return the launchers that must be bound, each with its share of ``indices``."""
        check = self.plan.tensor_check
        operands.moved, check.moved = operands.moved or check.moved, False
        shares = [(launcher, [i for i in indices if i in launcher]) for launcher in self.plan.round_launchers]
        return [(launcher, own) for launcher, own in shares if own or operands.moved]

    def _control(self, launcher: RoundLauncher, copy: bool = False) -> Tensor:
        control = self._guard.control_on(self.plan.launchers[0].device)
        return control.to(float64_device(launcher.device), copy=copy)


def _has_plain_gradient(param: Any) -> bool:
    """Return true for the usual gradient, which needs no slower check: contiguous, and with its parameter's shape."""
    grad = param.grad
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.is_conj() or grad.is_neg():
        return False
    alike = grad.shape == param.shape and grad.device == param.device and grad.is_contiguous() and param.is_contiguous()
    return alike and grad.untyped_storage().nbytes() >= grad.storage_offset() * grad.itemsize + grad.nbytes


def _dense_gradient(param: Any) -> Tensor:
    """Return this rank's shard of the gradient, placed and laid out like the parameter's."""
    grad = param.grad
    shard: Tensor = shards.local(grad) if shards.placed_alike(param, grad) else shards.redistributed(grad, param)
    return shard if has_layout(shard, strides := dense_strides(shards.local(param))) else dense_copy(shard, strides)


def _free(params: Sequence[Tensor], gradients: Collection[Tensor]) -> None:
    """Drop the gradients. Their memory may belong to another stream, which must not reuse it before they are read."""
    for gradient in gradients:
        if gradient.is_cuda:
            gradient.record_stream(torch.cuda.current_stream(gradient.device))
    for param in params:
        param.grad = None
