"""The demo's optimizers, fusestep's and torch's with the same options, and its learning-rate schedule."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import nn

import fusestep

MAX_GRAD_NORM = 1.0
_ADAMW_OPTIONS: dict[str, Any] = {"betas": (0.9, 0.99)}
_WEIGHT_DECAY = 0.01


class OptimizerKind(enum.StrEnum):
    """The choices of ``--optimizer``."""

    adamw = "adamw"
    muon = "muon"

    @property
    def label(self) -> str:
        return "Muon" if self is OptimizerKind.muon else "AdamW"


def ours(kind: OptimizerKind, model: nn.Module, lr: float) -> fusestep.FusedOptimizer:
    """Return the fusestep optimizer for ``model``, with clipping."""
    shared: dict[str, Any] = {"lr": lr, "weight_decay": _WEIGHT_DECAY, "max_grad_norm": MAX_GRAD_NORM}
    if kind is OptimizerKind.muon:
        return fusestep.Muon.for_model(model, adamw=_ADAMW_OPTIONS, **shared)
    return fusestep.AdamW(model.named_parameters(), **_ADAMW_OPTIONS, **shared)


class TorchOptimizers:
    """torch's equivalent of the demo's optimizer: ``clip_grad_norm_``, then Muon if chosen, and fused AdamW."""

    def __init__(self, kind: OptimizerKind, model: nn.Module, lr: float) -> None:
        self._params = list(model.parameters())
        *muon_groups, adamw_params = (group["params"] for group in ours(kind, model, lr).param_groups)
        shared: dict[str, Any] = {"lr": lr, "weight_decay": _WEIGHT_DECAY}
        self._optimizers = [
            *(torch.optim.Muon(params, adjust_lr_fn="match_rms_adamw", **shared) for params in muon_groups),
            torch.optim.AdamW(adamw_params, fused=True, **_ADAMW_OPTIONS, **shared),
        ]
        self.param_groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self._params, MAX_GRAD_NORM)
        for optimizer in self._optimizers:
            optimizer.step()


def rate(peak: float, done: int, steps: int) -> float:
    """Return the learning rate after ``done`` of ``steps`` steps: a warm-up, a plateau, then a linear decay."""
    return peak * min((done + 1) / 50, 1.0, 0.05 + 2 * (1 - done / steps))
