"""Optimizers that vary Adam. Those that ``torch.optim`` also has keep its arguments, defaults and state keys."""

from __future__ import annotations

from typing import Unpack

from fusestep.optim.builtin import CommonExtras, Extras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.rules.adamax import adamax
from fusestep.rules.ademamix import ademamix
from fusestep.rules.nadam import nadam
from fusestep.rules.radam import radam
from fusestep.rules.sparse_adam import sparse_adam


class NAdam(FusedOptimizer):
    """NAdam: Adam with Nesterov momentum. A drop-in for ``torch.optim.NAdam``.

    From Dozat (2016), "Incorporating Nesterov Momentum into Adam".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        momentum_decay: How fast the momentum rises from half of ``betas[0]`` to all of it; at least 0.
        decoupled_weight_decay: Whether ``weight_decay`` shrinks the weight directly instead, as in ``AdamW``.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.NAdam(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_avg_sq', 'mu_product', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        momentum_decay: Number = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=nadam, **constructor_keywords(locals()))


class RAdam(FusedOptimizer):
    """RAdam: Adam with a built-in warm-up of its second moment. A drop-in for ``torch.optim.RAdam``.

    From Liu and others (2020), "On the Variance of the Adaptive Learning Rate and Beyond".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: An L2 penalty, at least 0: ``weight_decay * w`` is added to the gradient.
        decoupled_weight_decay: Whether ``weight_decay`` shrinks the weight directly instead, as in ``AdamW``.
        foreach: Ignored, since there is only one implementation.
        maximize: Whether to maximize the objective instead of minimizing it.
        capturable: Ignored. A step needs no flag to be captured in a CUDA graph.
        differentiable: Must be ``False``, since the step runs outside autograd.
        fused: Ignored, since the step is always fused.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.RAdam(model.named_parameters())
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
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=radam, **constructor_keywords(locals()))


class Adamax(FusedOptimizer):
    """Adamax: Adam that divides by the largest recent gradient. A drop-in for ``torch.optim.Adamax``.

    From Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the gradient's running average and of its running maximum, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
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
        >>> opt = fusestep.Adamax(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg', 'exp_inf', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=adamax, **constructor_keywords(locals()))


class AdEMAMix(FusedOptimizer):
    """AdEMAMix: AdamW with a second, very slow average of the gradient, for long runs.

    From Pagliardini, Ablin and Grangier (2024), "The AdEMAMix Optimizer: Better, Faster, Older". The slow average is
    never stored below float32, whatever ``state_dtype`` says.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the fast average of the gradient, of the average of its square, and of the slow
            average, each in ``[0, 1)``.
        alpha: The factor on the slow average in the update, at least 0.
        t_alpha: The number of steps over which that factor rises from 0, or ``None``. The paper uses the whole run.
        t_beta3: The number of steps over which the slow average's decay rate rises from the fast one's, or ``None``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = fusestep.AdEMAMix(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[model.weight])
        ['exp_avg_fast', 'exp_avg_slow', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        alpha: Number = 5.0,
        t_alpha: Number | None = None,
        t_beta3: Number | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 1e-2,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=ademamix, **constructor_keywords(locals()))


class SparseAdam(FusedOptimizer):
    """Adam that updates only the rows which a sparse gradient has. A drop-in for ``torch.optim.SparseAdam``.

    The other rows keep their weights and moments. A dense gradient is refused, as in torch. To train dense layers under
    the same norm and skip, give their group ``"rule": fusestep.rules.adam``, or give the table's group of another
    optimizer ``"rule": fusestep.rules.sparse_adam``.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        betas: The decay rates of the running averages of the gradient and of its square, each in ``[0, 1)``.
        eps: Added to the denominator, before the bias correction; at least 0.
        maximize: Whether to maximize the objective instead of minimizing it.
        **extras: The keywords that all optimizers share, such as ``max_grad_norm`` (gradient clipping) and
            ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        >>> opt = fusestep.SparseAdam(table.parameters(), lr=0.5, max_grad_norm=1.0)
        >>> table(torch.tensor([2, 2])).sum().backward()
        >>> opt.step()
        >>> table.weight.detach().flatten(), opt.grad_norm
        (tensor([ 0.0000,  0.0000, -0.5000]), tensor(2.))
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(rule=sparse_adam, **constructor_keywords(locals()))
