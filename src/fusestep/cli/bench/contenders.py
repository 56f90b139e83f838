"""The optimizers under test, each set up as its own documentation advises."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import fusestep
from fusestep._torch import copy_each

OPTIONS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
MAX_NORM = 1.0


@dataclass(frozen=True)
class Stepper:
    """``step`` takes the learning rate. ``weight`` gives the most exact value of a parameter, by position."""

    step: Callable[[float], object]
    weight: Callable[[int], Tensor]
    norm: Callable[[], Tensor | None] = lambda: None


@dataclass(frozen=True)
class Contender:
    """``tolerance`` bounds its update's relative distance from the baseline's."""

    name: str
    build: Callable[[Sequence[Tensor], bool], Stepper]
    tolerance: float = 1e-3


def contenders(device: torch.device) -> list[Contender]:
    """The baseline, then ours, then the peers that are installed and run on ``device``."""
    found = [Contender("torch", _torch), Contender("fusestep", _fusestep)]
    # Both round their state or their weights, so they follow only roughly.
    if importlib.util.find_spec("optimi"):
        found.append(Contender("optimi", _peer("optimi", "AdamW"), tolerance=0.1))
    if importlib.util.find_spec("flashoptim") and device.type == "cuda":
        found.append(Contender("flashoptim", _peer("flashoptim", "FlashAdamW"), tolerance=0.1))
    return found


def _stepper(opt: torch.optim.Optimizer, weights: Sequence[Tensor], clip: bool) -> Stepper:
    norm: list[Tensor | None] = [None]

    def step(lr: float) -> None:
        opt.param_groups[0]["lr"] = lr
        if clip:
            norm[0] = clip_grad_norm_(weights, MAX_NORM)
        opt.step()

    return Stepper(step, weights.__getitem__, lambda: norm[0])


def _fusestep(params: Sequence[Tensor], clip: bool) -> Stepper:
    opt = fusestep.AdamW(params, max_grad_norm=MAX_NORM if clip else None, **OPTIONS)
    return Stepper(_stepper(opt, params, clip=False).step, lambda i: opt.master(params[i]), lambda: opt.grad_norm)


def _torch(params: Sequence[Tensor], clip: bool) -> Stepper:
    if params[0].dtype == torch.float32:
        return _stepper(torch.optim.AdamW(params, fused=True, **OPTIONS), params, clip)

    masters = [param.detach().float() for param in params]
    wide = [torch.empty_like(master) for master in masters]
    for master, grad in zip(masters, wide, strict=True):
        master.grad = grad
    inner = _torch(masters, clip)

    @torch.no_grad()
    def step(lr: float) -> None:
        copy_each(wide, [grad for param in params if (grad := param.grad) is not None])
        inner.step(lr)
        copy_each(params, masters)

    return Stepper(step, inner.weight, inner.norm)


def _peer(module: str, name: str) -> Callable[[Sequence[Tensor], bool], Stepper]:
    def build(params: Sequence[Tensor], clip: bool) -> Stepper:
        options = dict(OPTIONS)
        if module == "flashoptim" and params[0].dtype == torch.float32:
            options["master_weight_bits"] = None
        return _stepper(getattr(importlib.import_module(module), name)(params, **options), params, clip)

    return build
