"""The keywords ``in_backward`` and ``offload``, which together choose a *memory plan*."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

from torch import Tensor

from fusestep._compat import names
from fusestep.errors import FusestepWarning, InvalidOption
from fusestep.rules.rule import Rule
from fusestep.sharding import shards
from fusestep.validation import invalid

Offload = Literal["state", "all"] | None
_OFFLOADS = ("state", "all")


@dataclass(frozen=True)
class MemoryPlan:
    """What a step keeps off the GPU. It is false for the ordinary step. It is pickled with the optimizer."""

    in_backward: bool = False
    offload: Offload = None

    @classmethod
    def of(cls, in_backward: Any, offload: Any) -> MemoryPlan:
        """Check the constructor's keywords."""
        if isinstance(in_backward, Tensor) or in_backward not in (False, True, None):
            raise invalid("in_backward", in_backward, "use True or False")
        if offload is not None and offload is not False and not (isinstance(offload, str) and offload in _OFFLOADS):
            raise invalid("offload", offload, 'use "state", "all" (the state and the gradients) or None')
        return cls(bool(in_backward), cast(Offload, offload or None))

    def __bool__(self) -> bool:
        return self.in_backward or self.offload is not None

    def __str__(self) -> str:
        keywords = [f'offload="{self.offload}"'] * bool(self.offload) + ["in_backward=True"] * self.in_backward
        return ", ".join(keywords) or "ordinary"

    @property
    def takes_gradients(self) -> bool:
        """Whether gradients are taken from ``.grad`` as backward produces them."""
        return self.in_backward or self.offload == "all"

    def possible(self) -> MemoryPlan:
        """Return this plan, or as much of it as works with the installed torch, with a warning."""
        if self.takes_gradients and (problem := names.problem_with("taking gradients in backward")):
            names.warn(problem, "gradients stay in .grad until the step, which is then taken on all of them at once")
            return MemoryPlan(offload=self.offload and "state")
        return self

    def check_guard(self, max_grad_norm: float | None, has_dynamic_scale: bool) -> None:
        """Raise if the guard needs all gradients before any is applied, and this plan cannot wait for them."""
        if self.in_backward and max_grad_norm not in (None, math.inf):
            raise needs_all_gradients(f"max_grad_norm={max_grad_norm:g}")
        if self.in_backward and has_dynamic_scale:
            raise needs_all_gradients('loss_scale="dynamic"', ", or give a fixed scale")

    def check_group(self, group: Mapping[str, Any], rule: Rule, index: int) -> None:
        """Raise if a new group's rule cannot work under this plan, and warn if the group asks for another plan."""
        if self.in_backward and rule._shared:
            raise needs_all_gradients(f"the rule '{rule.name}'")
        for option, values in (("in_backward", (True,)), ("offload", _OFFLOADS)):
            value = group.get(option)
            is_ours = isinstance(value, str | bool) and value in values and all(k.name != option for k in rule.keywords)
            if is_ours and value != getattr(self, option):
                message = f"{option}={value!r} in parameter group {index} is ignored; give it to the constructor"
                warnings.warn(message, FusestepWarning, stacklevel=4)

    def offloads(self, param: Tensor) -> bool:
        """Return whether this parameter's state is kept on the host, away from the parameter."""
        return self.offload is not None and has_own_memory(shards.local(param))

    def offloads_gradient(self, param: Tensor) -> bool:
        return self.offload == "all" and self.offloads(param)

    def applied_to(self, params: Iterable[Tensor]) -> MemoryPlan:
        """Return the plan without ``offload`` if that would move nothing, because all parameters are on the CPU."""
        return self if self.offload is None or any(map(self.offloads, params)) else MemoryPlan(self.in_backward)


def has_own_memory(tensor: Tensor) -> bool:
    """Return whether a tensor is on a device whose memory is not the host's."""
    return not tensor.is_cpu


def needs_all_gradients(subject: str, remedy: str = "") -> InvalidOption:
    """Return the error for something that ``in_backward`` rules out."""
    return InvalidOption(
        f"{subject} needs all gradients before the first update, so it cannot work with in_backward=True. Use "
        f'offload="all" in its place, which keeps the gradients off the GPU too{remedy}. To clip in backward, '
        "set max_tensor_norm, which limits each tensor by its own norm",
        option="in_backward",
        value=True,
    )
