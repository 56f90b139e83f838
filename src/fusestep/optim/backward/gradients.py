"""Read and set a parameter's gradient, wherever it is: in ``.grad``, or on the host under ``offload="all"``."""

from __future__ import annotations

from torch import Tensor

from fusestep.optim.backward.hooks import owner_of
from fusestep.optim.state.tensor_spec import placed
from fusestep.optim.step.plan_cache import PlanCache


def is_kept_on_host(param: Tensor) -> bool:
    return _plans_of(param) is not None


def gradient_of(param: Tensor) -> Tensor | None:
    """Return the gradient that the next step would apply. It shares memory with the live one."""
    if (plans := _plans_of(param)) is None or param not in plans.host_gradients.held:
        return param.grad
    plans.wait()
    held = plans.host_gradients.gradient(param)
    return held if param.grad is None else placed(param.grad, held, held.dtype).add_(held)


def set_gradient(param: Tensor, gradient: Tensor | None) -> None:
    """Replace the gradient. If it ``is_kept_on_host``, the new one may be on the host already."""
    if (plans := _plans_of(param)) is None:
        param.grad = gradient
        return
    param.grad = None
    plans.host_gradients.held.discard(param)
    if gradient is not None and gradient.is_sparse:
        param.grad = gradient  # the next pass or step sends it
    elif gradient is not None:
        plans.wait()
        plans.plan = None  # which has measured the old gradient
        plans.host_gradients.put(param, gradient)


def _plans_of(param: Tensor) -> PlanCache | None:
    taker = owner_of(param)
    return taker.plans if taker is not None and taker.memory.offloads_gradient(param) else None
