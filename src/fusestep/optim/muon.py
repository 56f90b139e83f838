"""Muon, alone or with AdamW for the rest of a model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, Unpack

import torch
from torch import nn

from fusestep.optim.builtin import CommonExtras, Number, constructor_keywords
from fusestep.optim.fused import FusedOptimizer, Params
from fusestep.optim.groups import distinct_parameters
from fusestep.optim.muon_groups import split_parameters
from fusestep.rules.adam import adam
from fusestep.rules.muon import muon
from fusestep.rules.orthogonalization import JORDAN
from fusestep.validation import invalid

_ADAMW_OPTIONS = ("lr", "betas", "eps", "weight_decay", "amsgrad")
#: ``explain`` folds names that differ only in their numbers into one, if there are more of them.
_MAX_LISTED_NAMES = 8


class Muon(FusedOptimizer):
    """``torch.optim.Muon``, with the keywords of ``FusedOptimizer`` added. For a whole model, see ``for_model``.

    Args:
        ns_coefficients: three numbers, a list with three for each step (the last repeat), or ``"polar_express"``.
        ns_dtype: the precision of the iteration. By default, the one that is fast on the device.
        eps_mode: ``"clamp"`` divides a matrix by ``max(norm, eps)``, and ``"root"`` by ``sqrt(norm**2 + eps)``.
        other_ranks: what a tensor that is not 2D is. ``"flatten"``: one matrix, whose rows are its first axis.
            ``"batch"``: a stack of matrices in its last two axes. ``"momentum"``: no matrix, so that it moves along
            its momentum. ``None`` refuses it.
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"] = JORDAN,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        eps_mode: Literal["clamp", "root"] = "clamp",
        other_ranks: Literal["flatten", "batch", "momentum"] | None = None,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(rule=muon, **constructor_keywords(locals()))

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        lr: Number = 1e-3,
        *,
        weight_decay: Number = 0.1,
        adamw: Mapping[str, Any] | None = None,
        assign: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Self:
        """One optimizer: Muon on the hidden matrices, and AdamW on embeddings, the output head and vectors.

        Muon's update is scaled to the size of AdamW's, so that ``lr`` and ``weight_decay`` serve both.

        Args:
            adamw: AdamW's ``betas`` (by default 0.9 and 0.95), ``eps`` and ``amsgrad``, or its own ``lr`` and
                ``weight_decay``.
            assign: overrides the split. It maps names of parameters or modules, in which ``*`` stands for
                anything, to ``"adamw"``, ``"muon"``, ``"flatten"`` or ``"batch"``. A later entry wins.
            options: the other keywords of ``Muon``.

        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
        >>> [group["param_names"] for group in Muon.for_model(model, lr=0.01).param_groups]
        [['1.weight'], ['0.weight', '1.bias', '2.weight', '2.bias']]
        """
        if not isinstance(adamw, Mapping | None) or not set(adamw or ()) <= set(_ADAMW_OPTIONS):
            raise invalid("adamw", adamw, f"use a dict with any of {', '.join(_ADAMW_OPTIONS)}")
        remedies = {"betas": "give it in adamw={...}", "other_ranks": "use assign={...}", "rule": "use assign={...}"}
        for option, remedy in remedies.items():
            if option in options:
                raise invalid(option, options[option], remedy)
        group_options: dict[str, dict[str, Any]] = {
            "muon": {},
            "flatten": {"other_ranks": "flatten"},
            "batch": {"other_ranks": "batch"},
            "adamw": {"rule": adam, "decoupled_weight_decay": True, "betas": (0.9, 0.95), "weight_decay": weight_decay},
        }
        group_options["adamw"] |= {"lr": lr, **(adamw or {})}
        params = split_parameters(model, {} if assign is None else assign)
        groups = [{"params": params[name], **group_options[name]} for name in group_options if name in params]
        return cls(groups, lr, weight_decay, **{"adjust_lr_fn": "match_rms_adamw", **options})

    def explain(self) -> str:
        """Which rule each parameter has, and which back end, kernels and bytes the last step used."""
        names: dict[int, list[str]] = defaultdict(list)
        for name, _, index in distinct_parameters(self.param_groups):
            names[index].append(name)
        lines = [f"group {i}, {_rule_label(self.param_groups[i])}: {_abbreviate(names[i])}" for i in names]
        return "\n".join([*lines, super().explain()])


def _rule_label(group: Mapping[str, Any]) -> str:
    rule = group.get("rule", muon)
    if rule is muon:
        return f"Muon ({group['other_ranks']})" if group.get("other_ranks") else "Muon"
    return "AdamW" if rule is adam and group.get("decoupled_weight_decay") else str(rule.name)


def _abbreviate(names: Sequence[str]) -> str:
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_pattern[re.sub(r"(?<![^.\[])\d+(?![^.\]])", "*", name)].append(name)
    return ", ".join(
        f"{key} ({len(similar)})" if len(similar) > _MAX_LISTED_NAMES else ", ".join(similar)
        for key, similar in by_pattern.items()
    )
