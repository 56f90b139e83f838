"""The optimizers of ``torch.optim`` that are older than Adam and seldom chosen, with torch's arguments and state."""

from __future__ import annotations

from typing import Any, Unpack

from fusestep.optim.builtin import Extras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.rules.adadelta import adadelta
from fusestep.rules.asgd import asgd
from fusestep.rules.rprop import rprop
from fusestep.validation import invalid, real_number


class Adadelta(FusedOptimizer):
    """Adadelta: take steps of the size of recent ones. A drop-in for ``torch.optim.Adadelta``.

    From Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: A factor on each update, at least 0.
        rho: The decay rate of the running averages of the squared gradients and updates, in ``[0, 1]``.
        eps: Added to both averages, which sets the size of the first steps; at least 0.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        foreach: Ignored, since there is only one implementation.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        maximize: Whether to maximize the objective instead of minimizing it.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Adadelta(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['acc_delta', 'square_avg', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        rho: Number = 0.9,
        eps: Number = 1e-6,
        weight_decay: Number = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adadelta, **constructor_keywords(locals()))


class ASGD(FusedOptimizer):
    """Averaged stochastic gradient descent. A drop-in for ``torch.optim.ASGD``.

    From Polyak and Juditsky (1992), "Acceleration of Stochastic Approximation by Averaging". The mean of the weights is
    the state ``ax``, which is never stored below float32.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The first learning rate, at least 0. Later ones are ``lr / (1 + lambd * lr * step) ** alpha``.
        lambd: Decoupled weight decay, which also lowers the rate.
        alpha: The power with which the rate falls.
        t0: The step at which averaging starts.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        differentiable: Must be ``False``, since the step runs outside autograd.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.ASGD(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['ax', 'eta', 'mu', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lambd: Number = 1e-4,
        alpha: Number = 0.75,
        t0: Number = 1e6,
        weight_decay: Number = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=asgd, **constructor_keywords(locals()))


class Rprop(FusedOptimizer):
    """Resilient backpropagation, for full batches. A drop-in for ``torch.optim.Rprop``.

    From Riedmiller and Braun (1993), "A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP
    Algorithm". The step sizes are never stored below float32, whatever ``state_dtype`` says.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: Each weight's first step size, at least 0. Later steps do not read it.
        etas: The factors on a step size when its gradient changes sign, in ``(0, 1)``, and when it does not, above 1.
        step_sizes: The least and the greatest step size.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Rprop(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['prev', 'step', 'step_size']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        etas: tuple[Number, Number] = (0.5, 1.2),
        step_sizes: tuple[Number, Number] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=rprop, **constructor_keywords(locals()))

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        shrink, grow = map(real_number, group["etas"])
        if shrink is not None and grow is not None and not shrink < 1 < grow:
            raise invalid("etas", group["etas"], "the first must be below 1, and the second above 1")
