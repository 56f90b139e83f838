"""The optimizer's step as one opaque operation of a recorded graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fusestep.errors import InvalidBindings
from fusestep.graph.ir import Hooks
from fusestep.graph.recorder import run_opaque
from fusestep.optim.step.sequence import Step
from fusestep.tensor_check.scanner import same_items

#: The attributes that a ``GradScaler`` sets on an optimizer for the length of a step.
SCALER_ATTRIBUTES = ("grad_scale", "found_inf")

#: Called with the gradients just before this thread's next fused step, if ``before_next_step`` has set it.
step_observer: ContextVar[Callable[[Sequence[Tensor | None]], None] | None] = ContextVar("step_observer", default=None)


@contextlib.contextmanager
def before_next_step(observer: Callable[[Sequence[Tensor | None]], None]) -> Iterator[None]:
    """A context in which the first fused step shows ``observer`` its gradients, after any closure has made them."""

    def once(gradients: Sequence[Tensor | None]) -> None:
        step_observer.set(None)
        observer(gradients)

    token = step_observer.set(once)
    try:
        yield
    finally:
        step_observer.reset(token)


@dataclass(frozen=True)
class RecordedStep(Hooks):
    """Takes the real step each time that a graph reaches it."""

    optimizer: Optimizer
    #: The optimizer's methods that check its options, check a step without running it, and take a step.
    check_options: Callable[[], object]
    prepare: Callable[[], Step]
    take_step: Callable[[], None]
    #: Whether the step waits to read the skip flag, which it does under ``nonfinite="raise"``.
    reads_skip_flag: bool

    def record(self) -> None:
        """Take a step and add it to the recording. State is no operand, as the optimizer may replace it at any time."""
        params = self._params()
        from_scaler = {name: vars(self.optimizer).get(name) for name in SCALER_ATTRIBUTES}
        run_opaque("fusestep.step", self, ("params",), params=params, grads=[p.grad for p in params], **from_scaler)

    def before(self) -> None:
        self.check_options()

    def run(self, **arguments: Any) -> None:
        if not same_items(arguments["params"], self._params()):
            raise InvalidBindings("a recorded step can update only the parameters that its optimizer has now")
        attributes = vars(self.optimizer)
        missing = [name for name in SCALER_ATTRIBUTES if arguments[name] is not None and name not in attributes]
        attributes.update({name: arguments[name] for name in missing})
        try:
            with using_gradients(arguments["params"], arguments["grads"]):
                self.take_step()
        finally:
            for name in missing:
                attributes.pop(name, None)

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]


class using_gradients:
    """A context in which the parameters have these gradients. Their own come back afterwards."""

    def __init__(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        triples = [(param, param.grad, grad) for param, grad in zip(params, grads, strict=True)]
        self._changes = [triple for triple in triples if triple[1] is not triple[2]]

    def __enter__(self) -> None:
        for param, _, grad in self._changes:
            param.grad = grad

    def __exit__(self, *error: object) -> None:
        for param, own, _ in self._changes:
            param.grad = own
