"""Cautious updates (Liang and others, 2024, "Cautious Optimizers"), which several rules offer."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def with_caution(update: Tensor, grad: Tensor) -> Tensor:
    """Zero the elements of ``update`` whose sign is not the gradient's, and enlarge the rest to make up for them."""
    agrees = (update * grad > 0).to(update.dtype)
    return update * agrees * agrees.mean().clamp(min=1e-3).reciprocal()


def _read_timm(group: dict[str, Any]) -> None:
    if "caution" in group:
        group["cautious"] = group.pop("caution")


def _write_timm(group: dict[str, Any]) -> None:
    if group.get("cautious"):
        group["caution"] = True
    elif "caution" in group:  # it came from the defaults of a LAMB that this group is part of
        group["caution"] = False


#: The arguments of ``torch_format`` for a rule with the keyword ``cautious``, which timm calls ``caution``.
CAUTIOUS_FORMAT: dict[str, Any] = {
    "extra_options": {"cautious": False},
    "read_group": _read_timm,
    "write_group": _write_timm,
}
