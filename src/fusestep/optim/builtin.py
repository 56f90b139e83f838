"""The usual elementwise optimizers. Each is a constructor that hands a rule from ``rules/`` to ``FusedOptimizer``.

Those that ``torch.optim`` also has keep its arguments, defaults and state keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.optim.guard import LossScale, NonFinite
from fusestep.optim.memory_plan import Offload
from fusestep.rules.adagrad import adagrad
from fusestep.rules.adam import adam
from fusestep.rules.adan import adan
from fusestep.rules.lion import lion
from fusestep.rules.rmsprop import rmsprop
from fusestep.rules.sgd import sgd
from fusestep.validation import invalid, real_number

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Number = float | Tensor


class ExtrasButClipping(TypedDict, total=False):
    """``Extras`` for a constructor that lists ``max_grad_norm`` itself."""

    max_tensor_norm: float | None
    loss_scale: LossScale
    nonfinite: NonFinite
    master_weights: str
    state_dtype: torch.dtype | str | None
    process_group: ProcessGroup | None
    in_backward: bool
    offload: Offload
    backend: Literal["torch"] | None
    ema_decay: Number | None
    ema_warmup: Literal["timm", "diffusers"] | None


class Extras(ExtrasButClipping, total=False):
    """The keywords that fusestep adds to every optimizer. ``FusedOptimizer`` explains them."""

    max_grad_norm: float | None


class CommonExtras(Extras, total=False):
    """``Extras`` and torch's common keywords, for a constructor that does not list those itself."""

    maximize: bool
    foreach: bool | None
    capturable: bool
    differentiable: bool
    fused: bool | None


def constructor_keywords(local_variables: dict[str, Any], *ignored: str) -> dict[str, Any]:
    """Turn a constructor's ``locals()``, but for ``ignored``, into keywords for its base, with ``extras`` flattened."""
    ignored += ("self", "extras", "__class__")
    keywords = {key: value for key, value in local_variables.items() if key not in ignored}
    return keywords | dict(local_variables["extras"])


def check_nesterov(group: dict[str, Any]) -> None:
    """Refuse Nesterov momentum with the options under which torch does."""
    if group["nesterov"] and (real_number(group["momentum"]) == 0 or real_number(group["dampening"])):
        raise invalid("nesterov", True, "it needs a momentum above 0 and no dampening")


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum. A drop-in for ``torch.optim.SGD``.

    Nesterov momentum follows Sutskever, Martens, Dahl and Hinton (2013), "On the Importance of Initialization and
    Momentum in Deep Learning". As in torch, the learning rate is applied after the momentum.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        momentum: The factor by which the momentum buffer decays on each step, at least 0. At 0 no buffer is kept.
        dampening: The gradient enters the momentum buffer multiplied by ``1 - dampening``, except on the first step.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        nesterov: Whether to use Nesterov momentum, which needs ``momentum > 0`` and ``dampening == 0``.
        maximize: Whether to maximize the objective instead of minimizing it.
        foreach: Ignored, since there is only one implementation.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        shrink: Weight decay that is not scaled by the learning rate and bypasses the momentum: ``w *= 1 - shrink``. In
            ``[0, 1)``. torch does not have this option.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.SGD(model.named_parameters(), lr=0.1, momentum=0.9)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['momentum_buffer', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        momentum: Number = 0,
        dampening: Number = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        shrink: Number = 0.0,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=sgd, **constructor_keywords(locals()))

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_group(group, index)
        check_nesterov(group)


class Adam(FusedOptimizer):
    """Adam: step along the average gradient, divided by its root mean square. A drop-in for ``torch.optim.Adam``.

    From Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization". AMSGrad is from Reddi, Kale and Kumar
    (2018), "On the Convergence of Adam and Beyond".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        amsgrad: Whether to divide by the largest second moment so far (AMSGrad), which is kept in ``max_exp_avg_sq``.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        decoupled_weight_decay: Whether ``weight_decay`` shrinks the weight directly instead, as in ``AdamW``.
        cautious: Whether to move only the elements whose update has the gradient's sign, and enlarge their steps to
            make up for the others (Liang and others, 2024, "Cautious Optimizers").
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Adam(model.named_parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        cautious: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adam, **constructor_keywords(locals()))


class AdamW(Adam):
    """Adam with decoupled weight decay, which bypasses the running averages. A drop-in for ``torch.optim.AdamW``.

    From Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        amsgrad: Whether to divide by the largest second moment so far (AMSGrad), which is kept in ``max_exp_avg_sq``.
        maximize: Whether to maximize the objective instead of minimizing it.
        foreach: Ignored, since there is only one implementation.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        cautious: Whether to move only the elements whose update has the gradient's sign, and enlarge their steps to
            make up for the others (Liang and others, 2024, "Cautious Optimizers").
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(3, 1)
        >>> opt = fusestep.AdamW(model.named_parameters(), lr=3e-4, max_grad_norm=1.0)
        >>> model(torch.ones(3)).sum().backward()
        >>> opt.step()
        >>> opt.grad_norm, opt.skipped
        (tensor(2.), tensor(False))
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        keywords = constructor_keywords(locals())
        if not keywords.pop("decoupled_weight_decay", True):  # the defaults of torch's AdamW have this key
            raise invalid("decoupled_weight_decay", False, "AdamW's decay is always decoupled; use Adam")
        super().__init__(decoupled_weight_decay=True, **keywords)


class RMSprop(FusedOptimizer):
    """RMSprop: divide the gradient by its running root mean square. A drop-in for ``torch.optim.RMSprop``.

    From Tieleman and Hinton (2012), "Lecture 6.5: RMSProp", in the course "Neural Networks for Machine Learning".
    The centered version is from Graves (2013), "Generating Sequences With Recurrent Neural Networks".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        alpha: The decay rate of the running averages, at least 0 and normally just below 1.
        eps: Added to the denominator, after the square root, to keep it from zero; at least 0.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        momentum: The factor by which the momentum buffer decays on each step, at least 0. At 0 no buffer is kept.
        centered: Whether to divide by the gradient's standard deviation instead. This also keeps ``grad_avg``, and
            neither average is then stored below float32, whatever ``state_dtype`` says.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.RMSprop(model.named_parameters(), lr=0.01, momentum=0.9)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['momentum_buffer', 'square_avg', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        momentum: Number = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=rmsprop, **constructor_keywords(locals()))


class Adagrad(FusedOptimizer):
    """Adagrad: divide the gradient by the root of its summed squares. A drop-in for ``torch.optim.Adagrad``.

    From Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization". Unlike torch's, it allocates its state at the first step. Without weight decay, it touches only the
    rows that a sparse gradient has.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        lr_decay: Lowers the learning rate to ``lr / (1 + (step - 1) * lr_decay)``; at least 0.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        initial_accumulator_value: The value at which the sum of squares starts, at least 0.
        eps: Added to the denominator to keep it from zero; at least 0.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Adagrad(model.named_parameters(), lr=0.01)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['step', 'sum']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lr_decay: Number = 0,
        weight_decay: Number = 0,
        initial_accumulator_value: Number = 0,
        eps: Number = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adagrad, **constructor_keywords(locals()))


class Lion(FusedOptimizer):
    """Lion: move each weight by ``lr``, against the sign of its momentum. It keeps half as much state as Adam.

    From Chen and others (2023), "Symbolic Discovery of Optimization Algorithms".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0. Use one 3 to 10 times smaller than for AdamW.
        betas: Two numbers in ``[0, 1)``. The step takes the sign of ``beta1 * exp_avg + (1 - beta1) * grad``, and
            ``beta2`` is the decay rate of ``exp_avg``.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        cautious: Whether to move only the elements whose update has the gradient's sign, and enlarge their steps to
            make up for the others (Liang and others, 2024, "Cautious Optimizers").
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Lion(model.named_parameters(), lr=1e-4, weight_decay=0.1)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: Number = 0.0,
        *,
        cautious: bool = False,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=lion, **constructor_keywords(locals()))


class Adan(FusedOptimizer):
    """Adan: an Adam-like method with Nesterov momentum, estimated from the change between successive gradients.

    From Xie, Zhou, Li, Lin and Yan (2022), "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep
    Models". It keeps twice as much state as Adam.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient, of its change, and of the squared look-ahead
            gradient, each in ``[0, 1)``. They are given as in Adam, so they are one minus the paper's betas.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: Decoupled weight decay, at least 0: after the update, ``w /= 1 + lr * weight_decay``.
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.Adan(model.named_parameters(), lr=1e-3, weight_decay=0.02)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_avg_diff', 'exp_avg_sq', 'previous_grad', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.98, 0.92, 0.99),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=adan, **constructor_keywords(locals()))
