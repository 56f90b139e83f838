"""OA's one set of hyperparameters, to and from a parameter group."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.checkpoint.contents import Contents
from fusestep.errors import UnsupportedContent
from fusestep.optim.options import settled_rate
from fusestep.rules.orthogonalization import JORDAN
from fusestep.validation import real_number

#: The keys of each kind's arrays, in the order of the file.
ARRAYS = {
    "SGD": (),
    "Adam": ("exp_avg", "exp_avg_sq"),
    "AdamW": ("exp_avg", "exp_avg_sq"),
    "Muon": ("momentum_buffer",),
}

#: OA's variant of Muon. The file has no count of Newton-Schulz steps, so ``ns_steps`` is the caller's to know.
_MUON = {
    "nesterov": True,
    "ns_coefficients": JORDAN,
    "adjust_lr_fn": "match_rms_adamw",
    "ns_dtype": torch.float32,
    "eps_mode": "root",
    "other_ranks": "momentum",
}
#: The keywords by which a group is known as one of these rules, and not a custom rule of the same name.
_KEYWORDS = {
    "sgd": {"lr", "momentum", "dampening", "nesterov", "weight_decay"},
    "adam": {"lr", "betas", "eps", "amsgrad", "weight_decay"},
    "muon": {"lr", "momentum", "eps", "weight_decay", "nesterov", "adjust_lr_fn"},
}


class Record(NamedTuple):
    """The head of the Optimizer section."""

    kind: str
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    steps: int


def decimal(number: float) -> float:
    """The shortest decimal that gives this float32, so that a rate of 0.01 comes back as 0.01."""
    return float(str(np.float32(number)))


def attach(contents: Contents, record: Record, arrays: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Contents:
    """``contents`` with the optimizer's state dict."""
    group = _group(record) | {"maximize": False, "step_count": record.steps}
    sizes = [weight.numel() for weight in weights.values()]
    # The C++ releases list whatever parameters the optimizer was given, so only a live optimizer can split those.
    flat = bool(record.steps) and any(len(array) != sum(sizes) for array in arrays.values())
    if flat:
        histories = [dict(arrays)]
    else:
        histories = [{} for _ in weights] if record.steps else []
        group["param_names"] = list(weights)
        for key, array in arrays.items() if histories else ():
            for history, piece, weight in zip(histories, array.split(sizes), weights.values(), strict=True):
                history[key] = piece.view(weight.shape)
    group["params"] = list(range(1 if flat else len(weights)))
    step = torch.tensor(record.steps, dtype=torch.float64, device="cpu")
    state = {index: {"step": step.clone(), **history} for index, history in enumerate(histories)}
    optimizer = {"state": state, "param_groups": [group]}
    return contents.replace(optimizer=optimizer, step=contents.step or record.steps, grouping="flat" if flat else "any")


def _group(record: Record) -> dict[str, Any]:
    lr, beta1, beta2, eps, decay = map(decimal, record[1:6])
    if record.kind == "Muon":
        return {"rule": "muon", "lr": lr, "momentum": beta1, "eps": eps, "weight_decay": decay, **_MUON}
    if record.kind == "SGD":
        # The C++ releases, known by their beta2, store a momentum and never apply it.
        momentum = 0.0 if record.beta2 else beta1
        decays = {"weight_decay": 0.0, "shrink": decay} if momentum else {"weight_decay": decay, "shrink": 0.0}
        return {"rule": "sgd", "lr": lr, "momentum": momentum, "dampening": 0.0, "nesterov": False, **decays}
    decoupled = record.kind == "AdamW"
    decays = {"weight_decay": decay if decoupled else 0.0, "decoupled_weight_decay": decoupled}
    return {"rule": "adam", "lr": lr, "betas": (beta1, beta2), "eps": eps, "amsgrad": False, **decays}


def describe(group: Mapping[str, Any], saved_by: str | None, steps: int) -> Record:
    """The record under which OA does what this group does. ``saved_by`` is the optimizer's class, if known."""
    rule = _rule(group, saved_by)
    for switch in ("maximize", "amsgrad", "nesterov", "dampening", "decoupled_weight_decay", "adjust_lr_fn"):
        _refuse(not isinstance(group.get(switch), int | float | str | None), f"{switch}={group.get(switch)!r}")
    _refuse(bool(group.get("maximize")), "maximize=True")
    _refuse(steps >= 2**32, "a count of 2**32 steps or more")
    lr, decay = _number(settled_rate(group), "lr"), _number(group["weight_decay"], "weight_decay")
    if rule == "sgd":
        momentum, shrink = _number(group["momentum"], "momentum"), _number(group.get("shrink", 0), "shrink")
        _refuse(momentum > 0 and steps > 0, "SGD's momentum buffer")
        _refuse(bool(momentum and (group["nesterov"] or group["dampening"])), "SGD's nesterov or dampening")
        _refuse(bool(momentum and decay), "weight_decay with SGD's momentum: OA's decay there is our `shrink`")
        _refuse(bool(shrink and not momentum), "`shrink` without momentum")
        return Record("SGD", lr, momentum, 0.0, 0.0, decay or shrink, steps)
    eps = _number(group["eps"], "eps")
    _refuse(not eps, "an eps that is 0 in float32")
    if rule == "muon":
        needed = [f"{key}={value!r}" for key, value in _MUON.items() if not _is(group.get(key), value)]
        _refuse(bool(needed), f"any Muon but OA's, which is fusestep.Muon with {', '.join(needed)}")
        return Record("Muon", lr, _number(group["momentum"], "momentum", 1), 0.0, eps, decay, steps)
    _refuse(bool(group["amsgrad"]), "AMSGrad")
    decoupled = group.get("decoupled_weight_decay", saved_by == "AdamW" if saved_by else None)
    _refuse(decoupled is None and bool(decay), "a weight decay that may be Adam's or AdamW's")
    _refuse(bool(decay and not decoupled), "Adam's weight_decay, which is not AdamW's")
    _refuse(not isinstance(group["betas"], list | tuple) or len(group["betas"]) != 2, f"betas={group['betas']!r}")
    beta1, beta2 = (_number(beta, "betas", 1) for beta in group["betas"])
    return Record("AdamW" if decoupled else "Adam", lr, beta1, beta2, eps, decay, steps)


def _rule(group: Mapping[str, Any], saved_by: str | None) -> str:
    named = group.get("rule") or (saved_by and saved_by.lower().replace("adamw", "adam"))
    for rule, keywords in _KEYWORDS.items():
        if keywords <= group.keys() and named in (None, rule):
            return rule
    what = f"the rule {named!r}" if named else "this kind of optimizer"
    raise UnsupportedContent(f"an .oam file has no place for {what}, only for {', '.join(ARRAYS)}{ADVICE}")


def _is(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return isinstance(value, list | tuple) and tuple(map(real_number, value)) == wanted
    return isinstance(value, int | str | torch.dtype) and bool(value == wanted)


def _number(value: Any, option: str, below: float = math.inf) -> float:
    number = real_number(value.cpu() if isinstance(value, Tensor) else value)
    with np.errstate(over="ignore"):
        rounded = math.nan if number is None else float(np.float32(number))
    _refuse(not 0 <= rounded < below, f"{option}={value!r}")
    return rounded


ADVICE = "; use a .safetensors file, or leave the optimizer out"


def _refuse(condition: bool, what: str) -> None:
    if condition:
        raise UnsupportedContent(f"an .oam file has no place for {what}{ADVICE}")
