"""fusestep's optimizers in timm's factory: ``from fusestep.integrations.timm import register_optimizers``."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

import fusestep
from fusestep.optim.keywords import constructor_options

__all__ = ["register_optimizers"]

#: Our class for each of timm's own whose arithmetic it has.
_TWINS = {
    "AdamWLegacy": fusestep.AdamW,
    "Lamb": fusestep.LAMB,
    "Lars": fusestep.LARS,
    "Lion": fusestep.Lion,
    "Adan": fusestep.Adan,
}
#: The optimizers that timm lacks, with what its factory must know of them.
_NEW: dict[str, dict[str, Any]] = {
    "ademamix": {"opt_class": fusestep.AdEMAMix, "has_betas": True, "num_betas": 3},
    "came": {"opt_class": fusestep.CAME, "has_betas": True, "num_betas": 3, "has_eps": False},
    "prodigy": {"opt_class": fusestep.Prodigy, "has_betas": True},
    "stableadamw": {"opt_class": fusestep.StableAdamW, "has_betas": True},
}


def register_optimizers() -> list[str]:
    """Make timm's ``create_optimizer_v2`` build fusestep's optimizer wherever that has the same arithmetic.

    Names such as ``"adamw"``, ``"sgd"``, ``"lamb"`` and ``"clion"`` keep their meaning and their defaults.
    ``"ademamix"``, ``"came"``, ``"prodigy"`` and ``"stableadamw"`` are added. Any other name stays timm's. The factory
    passes keywords such as ``max_grad_norm`` on, and timm's training script takes them in ``--opt-kwargs``. Keywords
    that only timm's classes have, such as Lion's ``corrected_weight_decay``, are refused. Its ``caution`` is called
    ``cautious``.

    Returns:
        The names that now give one of fusestep's optimizers, in alphabetical order.
    """
    from timm.optim._optim_factory import OptimInfo, default_registry

    infos = default_registry._optimizers  # ``register`` would log a warning for each name that is replaced
    for name, info in infos.items():
        if (cls := _twin(info.opt_class)) is None:
            continue
        takes, defaults = constructor_options(cls), dict(info.defaults or {})
        if cls is fusestep.LAMB:  # timm's clips by default, and ours does not
            defaults.setdefault("max_grad_norm", 1.0)
        if "caution" in defaults and "cautious" in takes:
            defaults["cautious"] = defaults.pop("caution")
        defaults = {key: value for key, value in defaults.items() if key in takes or value is not False}
        if defaults.keys() <= takes.keys():
            infos[name] = dataclasses.replace(info, opt_class=cls, defaults=defaults)
    for name, description in _NEW.items():
        infos.setdefault(name, OptimInfo(name, description=f"fusestep's {name}", **description))
    return sorted(
        name for name, info in infos.items() if getattr(info.opt_class, "__module__", "").startswith("fusestep.")
    )


def _twin(cls: Any) -> Any:
    name = getattr(cls, "__name__", "")
    if cls is getattr(torch.optim, name, None):
        return getattr(fusestep, name, None)
    return _TWINS.get(name) if getattr(cls, "__module__", "").startswith("timm.") else None
