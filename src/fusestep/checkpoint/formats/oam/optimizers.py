"""Convert between an ``.oam`` file's optimizer and a state dict.

The file has one set of hyperparameters and one step count for all parameters. Each state key is one flat float32 array,
in which the states of all parameters lie end to end.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.checkpoint.contents import Contents
from fusestep.errors import UnsupportedContent
from fusestep.optim.options import group_lr
from fusestep.rules.orthogonalization import JORDAN
from fusestep.validation import real_number

#: For each of OA's optimizers, the state keys of its arrays, in the order that the file has them.
ARRAYS = {
    "SGD": (),
    "Adam": ("exp_avg", "exp_avg_sq"),
    "AdamW": ("exp_avg", "exp_avg_sq"),
    "Muon": ("momentum_buffer",),
}

#: The options that give OA's variant of Muon. The file does not store ``ns_steps``, so the user must set that.
_MUON = {
    "nesterov": True,
    "ns_coefficients": JORDAN,
    "adjust_lr_fn": "match_rms_adamw",
    "ns_dtype": torch.float32,
    "eps_mode": "root",
    "other_ranks": "momentum",
}
#: The options that a group must have to count as one of these rules, rather than a custom rule of the same name.
_KEYWORDS = {
    "sgd": {"lr", "momentum", "dampening", "nesterov", "weight_decay"},
    "adam": {"lr", "betas", "eps", "amsgrad", "weight_decay"},
    "muon": {"lr", "momentum", "eps", "weight_decay", "nesterov", "adjust_lr_fn"},
}


class OptimizerHeader(NamedTuple):
    """The fields at the start of the Optimizer section. For SGD and Muon, ``beta1`` is the momentum."""

    kind: str
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    steps: int


def shortest_decimal(number: float) -> float:
    """Return the shortest decimal that rounds to this float32, so that a learning rate of 0.01 comes back as 0.01."""
    return float(str(np.float32(number)))


def attach(
    contents: Contents, header: OptimizerHeader, arrays: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> Contents:
    """Return ``contents`` with an optimizer state dict built from the header and the flat ``arrays``."""
    group = _param_group(header) | {"maximize": False, "step_count": header.steps}
    sizes = [weight.numel() for weight in weights.values()]
    # In OA's C++ releases the arrays cover only the parameters that the optimizer was given, and do not name them.
    # Such arrays stay flat, to be split among the parameters of the optimizer that loads them.
    flat = bool(header.steps) and any(len(array) != sum(sizes) for array in arrays.values())
    if flat:
        param_states = [dict(arrays)]
    else:
        param_states = [{} for _ in weights] if header.steps else []
        group["param_names"] = list(weights)
        for key, array in arrays.items() if param_states else ():
            for param_state, piece, weight in zip(param_states, array.split(sizes), weights.values(), strict=True):
                param_state[key] = piece.view(weight.shape)
    group["params"] = list(range(1 if flat else len(weights)))
    step = torch.tensor(header.steps, dtype=torch.float64, device="cpu")
    state = {index: {"step": step.clone(), **param_state} for index, param_state in enumerate(param_states)}
    optimizer = {"state": state, "param_groups": [group]}
    return contents.replace(optimizer=optimizer, step=contents.step or header.steps, grouping="flat" if flat else "any")


def _param_group(header: OptimizerHeader) -> dict[str, Any]:
    lr, beta1, beta2, eps, decay = map(shortest_decimal, header[1:6])
    if header.kind == "Muon":
        return {"rule": "muon", "lr": lr, "momentum": beta1, "eps": eps, "weight_decay": decay, **_MUON}
    if header.kind == "SGD":
        # OA's C++ releases, recognisable by a nonzero beta2, store a momentum but never apply it.
        momentum = 0.0 if header.beta2 else beta1
        decays = {"weight_decay": 0.0, "shrink": decay} if momentum else {"weight_decay": decay, "shrink": 0.0}
        return {"rule": "sgd", "lr": lr, "momentum": momentum, "dampening": 0.0, "nesterov": False, **decays}
    decoupled = header.kind == "AdamW"
    decays = {"weight_decay": decay if decoupled else 0.0, "decoupled_weight_decay": decoupled}
    return {"rule": "adam", "lr": lr, "betas": (beta1, beta2), "eps": eps, "amsgrad": False, **decays}


def describe(group: Mapping[str, Any], saved_by: str | None, steps: int) -> OptimizerHeader:
    """Return the header with which OA would take the same steps as this group, or raise ``UnsupportedContent``.

    ``saved_by`` is the name of the optimizer's class, if it is known.
    """
    rule = _rule_name(group, saved_by)
    for switch in ("maximize", "amsgrad", "nesterov", "dampening", "decoupled_weight_decay", "adjust_lr_fn"):
        _refuse_if(not isinstance(group.get(switch), int | float | str | None), f"{switch}={group.get(switch)!r}")
    _refuse_if(bool(group.get("maximize")), "maximize=True")
    _refuse_if(steps >= 2**32, "a count of 2**32 steps or more")
    lr, decay = _as_float32(group_lr(group), "lr"), _as_float32(group["weight_decay"], "weight_decay")
    if rule == "sgd":
        momentum, shrink = _as_float32(group["momentum"], "momentum"), _as_float32(group.get("shrink", 0), "shrink")
        _refuse_if(momentum > 0 and steps > 0, "SGD's momentum buffer")
        _refuse_if(bool(momentum and (group["nesterov"] or group["dampening"])), "SGD's nesterov or dampening")
        _refuse_if(bool(momentum and decay), "weight_decay with SGD's momentum: OA's decay there is our `shrink`")
        _refuse_if(bool(shrink and not momentum), "`shrink` without momentum")
        return OptimizerHeader("SGD", lr, momentum, 0.0, 0.0, decay or shrink, steps)
    eps = _as_float32(group["eps"], "eps")
    _refuse_if(not eps, "an eps that is 0 in float32")
    if rule == "muon":
        needed = [f"{key}={value!r}" for key, value in _MUON.items() if not _option_equals(group.get(key), value)]
        _refuse_if(bool(needed), f"any Muon but OA's, which is fusestep.Muon with {', '.join(needed)}")
        return OptimizerHeader("Muon", lr, _as_float32(group["momentum"], "momentum", 1), 0.0, eps, decay, steps)
    _refuse_if(bool(group["amsgrad"]), "AMSGrad")
    decoupled = group.get("decoupled_weight_decay", saved_by == "AdamW" if saved_by else None)
    _refuse_if(decoupled is None and bool(decay), "a weight decay that may be Adam's or AdamW's")
    _refuse_if(bool(decay and not decoupled), "Adam's weight_decay, which is not AdamW's")
    _refuse_if(not isinstance(group["betas"], list | tuple) or len(group["betas"]) != 2, f"betas={group['betas']!r}")
    beta1, beta2 = (_as_float32(beta, "betas", 1) for beta in group["betas"])
    return OptimizerHeader("AdamW" if decoupled else "Adam", lr, beta1, beta2, eps, decay, steps)


def _rule_name(group: Mapping[str, Any], saved_by: str | None) -> str:
    """Return which key of ``_KEYWORDS`` the group belongs to, or raise ``UnsupportedContent``."""
    rule_name = group.get("rule") or (saved_by and saved_by.lower().replace("adamw", "adam"))
    for rule, keywords in _KEYWORDS.items():
        if keywords <= group.keys() and rule_name in (None, rule):
            return rule
    what = f"the rule {rule_name!r}" if rule_name else "this kind of optimizer"
    raise UnsupportedContent(f"an .oam file has no place for {what}, only for {', '.join(ARRAYS)}{ADVICE}")


def _option_equals(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return isinstance(value, list | tuple) and tuple(map(real_number, value)) == wanted
    return isinstance(value, int | str | torch.dtype) and bool(value == wanted)


def _as_float32(value: Any, option: str, below: float = math.inf) -> float:
    """Return an option rounded to float32. Refuse it unless ``0 <= rounded < below``."""
    number = real_number(value.cpu() if isinstance(value, Tensor) else value)
    with np.errstate(over="ignore"):
        rounded = math.nan if number is None else float(np.float32(number))
    _refuse_if(not 0 <= rounded < below, f"{option}={value!r}")
    return rounded


ADVICE = "; use a .safetensors file, or leave the optimizer out"


def _refuse_if(condition: bool, what: str) -> None:
    if condition:
        raise UnsupportedContent(f"an .oam file has no place for {what}{ADVICE}")
