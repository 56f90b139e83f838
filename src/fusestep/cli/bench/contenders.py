"""The optimizers under test, each set up as its own documentation advises."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import fusestep
from fusestep import functional
from fusestep._compat.operators import copy_each, norm_of_each
from fusestep.cli.bench import peers
from fusestep.cli.bench.workloads import Workload

OPTIONS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
MAX_NORM = 1.0
#: The tolerance for contenders that round their state or their weights.
_LOOSE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Stepper:
    """One interface to an optimizer of any library."""

    #: Takes one step at the given learning rate.
    step: Callable[[float], object]
    #: Returns the most precise value of the parameter at an index: its master weight, if it has one.
    weight: Callable[[int], Tensor]
    #: Returns the last step's gradient norm, if it was measured.
    norm: Callable[[], Tensor | None] = lambda: None


#: A function that builds a ``Stepper`` from the parameters and whether to clip.
Build = Callable[[Sequence[Tensor], bool], Stepper]


@dataclass(frozen=True)
class Contender:
    """An optimizer under test."""

    name: str
    build: Build
    #: The limit on the relative distance between this contender's update and the baseline's.
    tolerance: float = 1e-3


def contenders_for(workload: Workload, device: torch.device) -> list[Contender]:
    """Return the baseline, then fusestep, then the other libraries that are installed and run on ``device``."""
    if workload.algorithm == "signum":  # a wider tolerance, since a momentum near zero can take either sign
        return [Contender("compiled", _compiled_signum), Contender("fusestep", _fused_signum, tolerance=1e-2)]
    if workload.algorithm == "functional":
        return [Contender("torch", torch_adamw), Contender("fusestep", _functional)]
    if workload.algorithm == "portable":
        portable = functools.partial(fusestep_adamw, backend="torch")
        return [Contender("torch foreach", _foreach_adamw), Contender("fusestep", portable)]
    storage: dict[str, Any] = {"state_dtype": workload.state_dtype, "master_weights": workload.master_weights}
    exact = storage == {"state_dtype": torch.float32, "master_weights": "exact"}
    others = {"torchao": _torchao} if workload.state_dtype == torch.int8 else {"optimi": _peer("optimi", "AdamW")}
    if device.type == "cuda":
        others = {"flashoptim": _peer("flashoptim", "FlashAdamW"), **others}
    return [
        Contender("torch", torch_adamw),
        Contender("fusestep", functools.partial(fusestep_adamw, **storage), 1e-3 if exact else _LOOSE_TOLERANCE),
        *(Contender(name, build, _LOOSE_TOLERANCE) for name, build in others.items() if peers.is_installed(name)),
    ]


def torch_stepper(opt: torch.optim.Optimizer, weights: Sequence[Tensor], clip: bool) -> Stepper:
    """Wrap an optimizer with torch's interface. With ``clip``, each step first calls ``clip_grad_norm_``."""
    norm: list[Tensor | None] = [None]

    def step(lr: float) -> None:
        group = opt.param_groups[0]
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
        if clip:
            norm[0] = clip_grad_norm_(weights, MAX_NORM)
        opt.step()

    return Stepper(step, weights.__getitem__, lambda: norm[0])


def fusestep_stepper(opt: fusestep.FusedOptimizer, params: Sequence[Tensor]) -> Stepper:
    return Stepper(torch_stepper(opt, params, clip=False).step, lambda i: opt.master(params[i]), lambda: opt.grad_norm)


def fusestep_adamw(params: Sequence[Tensor], clip: bool, **storage: Any) -> Stepper:
    return fusestep_stepper(
        fusestep.AdamW(params, max_grad_norm=MAX_NORM if clip else None, **OPTIONS, **storage), params
    )


def torch_adamw(params: Sequence[Tensor], clip: bool) -> Stepper:
    """Build torch's fused AdamW. For 16-bit parameters it steps float32 masters, with copies in and out."""
    if params[0].dtype == torch.float32:
        return torch_stepper(torch.optim.AdamW(params, fused=True, **OPTIONS), params, clip)
    return with_masters(torch_adamw, params, clip)


def _foreach_adamw(params: Sequence[Tensor], clip: bool) -> Stepper:
    return torch_stepper(torch.optim.AdamW(params, foreach=True, **OPTIONS), params, clip)


def with_masters(build: Build, params: Sequence[Tensor], clip: bool) -> Stepper:
    """Build an optimizer on float32 copies of 16-bit parameters. Each step copies gradients in and weights out."""
    masters = [param.detach().float() for param in params]
    master_grads = [torch.empty_like(master) for master in masters]
    for master, grad in zip(masters, master_grads, strict=True):
        master.grad = grad
    inner = build(masters, clip)

    @torch.no_grad()
    def step(lr: float) -> None:
        copy_each(master_grads, _grads(params))
        inner.step(lr)
        copy_each(params, masters)

    return Stepper(step, inner.weight, inner.norm)


def _peer(module: str, name: str) -> Build:
    """Return a builder for the optimizer class ``name`` of another library, which is imported only when built."""

    def build(params: Sequence[Tensor], clip: bool) -> Stepper:
        options = dict(OPTIONS)
        if module == "flashoptim" and params[0].dtype == torch.float32:
            options["master_weight_bits"] = None
        return torch_stepper(peers.load(f"{module}.{name}")(params, **options), params, clip)

    return build


def _torchao(params: Sequence[Tensor], clip: bool) -> Stepper:
    """Build torchao's 8-bit AdamW. It keeps no master weights, so it rounds bfloat16 weights stochastically."""
    optimizer_class = peers.load("torchao.optim.AdamW8bit")
    return torch_stepper(optimizer_class(params, bf16_stochastic_round=True, **OPTIONS), params, clip)


@fusestep.rule(state=["momentum"])
def signum(param: Tensor, grad: Tensor, momentum: Tensor, *, lr: Tensor, beta: float = 0.9) -> tuple[Tensor, Tensor]:
    """Step by the sign of the momentum. This is the benchmark's example of a custom rule."""
    momentum = beta * momentum + (1 - beta) * grad
    return param - lr * momentum.sign(), momentum


def _fused_signum(params: Sequence[Tensor], clip: bool) -> Stepper:
    return fusestep_stepper(
        fusestep.FusedOptimizer(params, signum, lr=0.0, max_grad_norm=MAX_NORM if clip else None), params
    )


def _compiled_signum(params: Sequence[Tensor], clip: bool) -> Stepper:
    """Build the baseline for ``signum``: ``torch.compile`` of the same rule, with the norm and all tensors at once."""
    weights, momenta = [param.detach() for param in params], [torch.zeros_like(param) for param in params]
    rate, norm = weights[0].new_zeros(()), weights[0].new_ones(())
    update = signum.function

    @torch.compile(fullgraph=True, dynamic=False)
    def compiled_step(grads: list[Tensor]) -> None:
        factor = (
            (MAX_NORM / (norm.copy_(torch.stack(list(norm_of_each(grads))).norm()) + 1e-6)).clamp(max=1)
            if clip
            else 1.0
        )
        for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
            results = update(weight, grad * factor, momentum, lr=rate)
            weight.copy_(results[0])
            momentum.copy_(results[1])

    def step(lr: float) -> None:
        rate.fill_(lr)
        compiled_step(_grads(params))

    return Stepper(step, weights.__getitem__, lambda: norm)


def _functional(params: Sequence[Tensor], clip: bool) -> Stepper:
    """Build a stepper over ``functional.adamw_step``, for a single parameter and with no clipping."""
    (grad,), latest = _grads(params), functional.AdamWUpdate(params[0], None, False)

    def step(lr: float) -> None:
        nonlocal latest
        options = functional.AdamWOptions(lr, OPTIONS["betas"], OPTIONS["eps"], OPTIONS["weight_decay"])
        latest = functional.adamw_step(latest.param, grad, latest.state, options)

    return Stepper(step, lambda _: latest.param)


def _grads(params: Sequence[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]
