"""The fused step as one operation of a graph, and as kernels inside a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep.backends.backend import Operands, Scalars
from fusestep.errors import InvalidBindings
from fusestep.graph.ir import Hooks
from fusestep.graph.recorder import run_opaque
from fusestep.optim.options import read_group
from fusestep.optim.step.plan import Plan
from fusestep.tensor_check.scanner import same_items

if TYPE_CHECKING:
    from fusestep.optim.fused import FusedOptimizer

#: What a ``GradScaler`` leaves on the optimizer for the length of a step.
_SCALER_WORDS = ("grad_scale", "found_inf")


def record_step(optimizer: FusedOptimizer) -> None:
    """Take a step. History is no operand, since the optimizer may replace it at any time."""
    params = _parameters(optimizer)
    words = {name: optimizer.__dict__.get(name) for name in _SCALER_WORDS}
    run_opaque("fusestep.step", Step(optimizer), ("params",), params=params, grads=[p.grad for p in params], **words)


@dataclass(frozen=True)
class Step(Hooks):
    optimizer: FusedOptimizer

    def before(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            read_group(group, index, self.optimizer._rule, Scalars([]))

    def run(self, **arguments: Any) -> None:
        if not same_items(arguments["params"], _parameters(self.optimizer)):
            raise InvalidBindings("a recorded step can update only the parameters that its optimizer has now")
        own = self.optimizer.__dict__
        lent = {name: arguments[name] for name in _SCALER_WORDS if arguments[name] is not None and name not in own}
        own.update(lent)
        try:
            with lending(arguments["params"], arguments["grads"]):
                self.optimizer._update()
        finally:
            for name in lent:
                own.pop(name, None)

    @property
    def reads_skip_flag(self) -> bool:
        return self.optimizer._guard.nonfinite == "raise"

    def launches(self) -> Launches | None:
        """Check a step over the present gradients. ``None`` if it is more than the same launches each time."""
        plan, operands = self.optimizer._prepare()
        if not plan.only_launches or operands.scalars.on_device or not plan.updated(operands):
            return None
        return Launches(self.optimizer, plan, operands)


class Launches:
    """A step in three parts, of which a CUDA graph holds the second."""

    def __init__(self, optimizer: FusedOptimizer, plan: Plan, operands: Operands) -> None:
        self._guard, self._plan, self._operands = optimizer._guard, plan, operands
        self._backend = plan.backends[0]
        self._control = self._guard.control_on(self._backend.device)
        #: Launches with equal keys are the same kernels with the same arguments.
        self.key = (plan, self._guard.measures, self._control.data_ptr(), self._backend.launch_key(operands))

    def upload(self) -> None:
        self._guard.measured = self._guard.measures
        self._backend.bind(self._operands)

    def launch(self) -> None:
        sums = self._backend.measure(self._operands, self._control) if self._guard.measures else None
        self._backend.apply(self._operands, self._control, sums)

    def finish(self) -> None:
        self._backend.finish()
        increment_version(self._plan.updated(self._operands))


class lending:
    """The parameters have these gradients for the length of the block."""

    def __init__(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        triples = [(param, param.grad, grad) for param, grad in zip(params, grads, strict=True)]
        self._changes = [triple for triple in triples if triple[1] is not triple[2]]

    def __enter__(self) -> None:
        for param, _, grad in self._changes:
            param.grad = grad

    def __exit__(self, *error: object) -> None:
        for param, own, _ in self._changes:
            param.grad = own


def _parameters(optimizer: FusedOptimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
