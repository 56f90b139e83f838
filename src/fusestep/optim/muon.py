"""Muon and NorMuon, for matrices alone or with AdamW for the rest of a model."""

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
from fusestep.optim.options import rule_of
from fusestep.rules.adam import adam
from fusestep.rules.muon import muon, normuon
from fusestep.rules.orthogonalization import JORDAN
from fusestep.rules.rule import Rule
from fusestep.validation import invalid

_ADAMW_OPTIONS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "cautious")
#: ``explain`` lists up to this many names that differ only in an index. It abbreviates more.
_MAX_LISTED_NAMES = 8


class Muon(FusedOptimizer):
    """Muon: move each weight matrix along its orthogonalised momentum. A drop-in for ``torch.optim.Muon``.

    A few Newton-Schulz steps bring the singular values of the momentum near 1. This suits a model's hidden matrices,
    so for a whole model use ``Muon.for_model``, which gives the other parameters to AdamW.

    From Jordan and others (2024), "Muon: An Optimizer for Hidden Layers in Neural Networks". ``"polar_express"`` is
    from Amsel, Persson, Musco and Gower (2025), "The Polar Express".

    Each option may be set for one group. ``lr``, ``weight_decay`` and ``momentum`` can change on every step at no
    cost. Changing another option makes the optimizer plan its kernels again, and ``capture`` record a new graph.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups. They must be real,
            and 2D unless ``other_ranks`` is set.
        lr: The learning rate, at least 0.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        momentum: The decay rate of the running average of the gradient, in ``[0, 1)``.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The numbers ``(a, b, c)`` of the polynomial ``a*x + b*x**3 + c*x**5`` that each Newton-Schulz
            step applies to the singular values. Give one triple, a list with a triple for each step (the last one
            repeats), or ``"polar_express"``. Coefficients that could take a singular value beyond 8 are refused.
        eps: Keeps the norm by which a matrix is first divided from zero; at least 0. See ``eps_mode``.
        ns_steps: The number of Newton-Schulz steps, from 0 to 99.
        adjust_lr_fn: How the learning rate is scaled for the shape of a matrix. ``None`` or ``"original"`` multiplies
            it by ``sqrt(max(1, rows / columns))``, ``"match_rms_adamw"`` by ``0.2 * sqrt(max(rows, columns))``, and
            ``"spectral_unclamped"`` by ``sqrt(rows / columns)``.
        ns_dtype: The precision of the Newton-Schulz steps: ``torch.float16``, ``bfloat16``, ``float32`` or ``float64``.
            ``None`` means float16 on a GPU, bfloat16 on a CPU with AMX or AVX-512 BF16, and float32 elsewhere, but
            float64 for float64 parameters. torch always uses bfloat16, so its update differs by a few percent.
        eps_mode: ``"clamp"`` divides a matrix by ``max(norm, eps)``, and ``"root"`` by ``sqrt(norm**2 + eps)``.
        other_ranks: How to treat a tensor that is not 2D. ``None`` refuses it. With more than two axes, ``"flatten"``
            makes one matrix whose rows are the first axis, and ``"batch"`` a stack of matrices in the last two axes.
            ``"momentum"`` takes any such tensor, and moves it along its momentum without orthogonalising.
        cautious: Whether to move only the elements whose update has the gradient's sign, and enlarge their steps to
            make up for the others (Liang and others, 2024, "Cautious Optimizers").
        **extras: torch's ``maximize``, and the keywords that all optimizers share, such as ``max_grad_norm`` (gradient
            clipping) and ``state_dtype`` (precision of the state). ``FusedOptimizer`` explains each.

    Examples:
        >>> import fusestep
        >>> layer = nn.Linear(8, 4, bias=False)
        >>> opt = fusestep.Muon(layer.named_parameters(), lr=0.02)
        >>> layer(torch.ones(8)).sum().backward()
        >>> opt.step()
        >>> sorted(opt.state[layer.weight])
        ['momentum_buffer', 'step']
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
        cautious: bool = False,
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
        """Build one optimizer for a whole model: Muon for the hidden matrices, and AdamW for everything else.

        AdamW gets embeddings, the output head, vectors and norm layers. That split is guessed from the types and
        names of the modules, so check it with ``explain()``. Both parts share one gradient norm and skip together.
        Muon's update is scaled to the size of AdamW's (``adjust_lr_fn="match_rms_adamw"``), so that one ``lr`` and
        one ``weight_decay`` serve both.

        Args:
            model: The model. Lazy layers must be initialised, and a scripted or exported model needs ``assign``.
            lr: The learning rate of both parts, at least 0.
            weight_decay: The decoupled weight decay of both parts, at least 0.
            adamw: Options for the AdamW part: ``betas`` (by default 0.9 and 0.95), ``eps``, ``amsgrad``, or an ``lr``,
                ``weight_decay`` or ``cautious`` of its own.
            assign: Overrides the split. It maps the name of a parameter or module, in which ``*`` matches anything, to
                ``"adamw"``, ``"muon"``, ``"flatten"`` or ``"batch"``. The last two are Muon with that ``other_ranks``.
                A later entry wins, and a name that matches nothing is refused.
            **options: The other keywords of ``Muon``, such as ``momentum`` or ``max_grad_norm``, except
                ``other_ranks``. An ``eps`` here is Muon's; give AdamW's in ``adamw``.

        Returns:
            An optimizer with a group for each of ``"muon"``, ``"flatten"``, ``"batch"`` and ``"adamw"`` that has
                parameters, in that order.

        Examples:
            >>> import fusestep
            >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
            >>> opt = fusestep.Muon.for_model(model, lr=0.01, max_grad_norm=1.0)
            >>> [group["param_names"] for group in opt.param_groups]
            [['1.weight'], ['0.weight', '1.bias', '2.weight', '2.bias']]
        """
        groups = groups_for_model(model, adamw, assign, {"lr": lr, "weight_decay": weight_decay, **options})
        return cls(groups, lr, weight_decay, **{"adjust_lr_fn": "match_rms_adamw", **options})

    def explain(self) -> str:
        """Return a description of each group's rule and parameters, followed by ``FusedOptimizer.explain``'s."""
        names: dict[int, list[str]] = defaultdict(list)
        for name, _, index in distinct_parameters(self.param_groups):
            names[index].append(name)
        lines = [f"group {i}, {_rule_label(self.param_groups[i], self._rule)}: {_abbreviate(names[i])}" for i in names]
        return "\n".join([*lines, super().explain()])


class NorMuon(Muon):
    """NorMuon: Muon, with each row of the update divided by its running root mean square.

    From Li and others (2025), "NorMuon: Making Muon More Efficient and Scalable". Each matrix then gets back the norm
    that it had before, so ``lr`` means what it does in ``Muon``. For a whole model use ``NorMuon.for_model``.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups.
        lr: The learning rate, at least 0.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        momentum: The decay rate of the running average of the gradient, in ``[0, 1)``.
        nesterov: Whether to use Nesterov momentum.
        beta2: The decay rate of the running average of each row's mean square, in ``[0, 1)``.
        **options: The other keywords of ``Muon``, such as ``ns_steps``, ``other_ranks`` or ``max_grad_norm``.

    Examples:
        >>> import fusestep
        >>> layer = nn.Linear(8, 4, bias=False)
        >>> opt = fusestep.NorMuon(layer.named_parameters(), lr=0.02)
        >>> layer(torch.ones(8)).sum().backward()
        >>> opt.step()
        >>> opt.state[layer.weight]["second_momentum_buffer"].shape
        torch.Size([4, 1])
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        *,
        beta2: Number = 0.95,
        **options: Any,
    ) -> None:
        options.update(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, beta2=beta2)
        FusedOptimizer.__init__(self, params, normuon, **options)


def groups_for_model(
    model: nn.Module, adamw: Mapping[str, Any] | None, assign: Mapping[str, str] | None, options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the groups of ``Muon.for_model``, for an optimizer that is built with ``options``."""
    if not isinstance(adamw, Mapping | None) or not set(adamw or ()) <= set(_ADAMW_OPTIONS):
        raise invalid("adamw", adamw, f"use a dict with any of {', '.join(_ADAMW_OPTIONS)}")
    remedies = {"betas": "give it in adamw={...}", "other_ranks": "use assign={...}", "rule": "use assign={...}"}
    for option, remedy in remedies.items():
        if option in options:
            raise invalid(option, options[option], remedy)
    shared = {key: options[key] for key in ("weight_decay", "lr", "cautious") if key in options}
    group_options: dict[str, dict[str, Any]] = {
        "muon": {},
        "flatten": {"other_ranks": "flatten"},
        "batch": {"other_ranks": "batch"},
        "adamw": {"rule": adam, "decoupled_weight_decay": True, "betas": (0.9, 0.95), **shared, **(adamw or {})},
    }
    params = split_parameters(model, {} if assign is None else assign)
    return [{"params": params[name], **group_options[name]} for name in group_options if name in params]


def _rule_label(group: Mapping[str, Any], default_rule: Rule) -> str:
    rule = rule_of(group, default_rule, None)
    if name := {muon: "Muon", normuon: "NorMuon"}.get(rule):
        return f"{name} ({group['other_ranks']})" if group.get("other_ranks") else name
    return "AdamW" if rule is adam and group.get("decoupled_weight_decay") else str(rule.name)


def _abbreviate(names: Sequence[str]) -> str:
    """Join names with commas. Many that differ only in an index become one, such as ``layers.*.weight (12)``."""
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_pattern[re.sub(r"(?<![^.\[])\d+(?![^.\]])", "*", name)].append(name)
    return ", ".join(
        f"{key} ({len(similar)})" if len(similar) > _MAX_LISTED_NAMES else ", ".join(similar)
        for key, similar in by_pattern.items()
    )
