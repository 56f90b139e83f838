"""The guard's options, and the few words of it that live on a device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep.backends.backend import Scalars, float64_home
from fusestep.compiler.passes import CONTROL, SCALE_CEILING, SCALE_FLOOR, SCALE_START, SETTINGS
from fusestep.errors import FusestepWarning
from fusestep.validation import invalid, real_number

LossScale = float | Literal["dynamic"] | None
NonFinite = Literal["skip", "raise"] | None

#: The guard's words in the first group of a state dict, and their ranges.
SAVED_FIELDS = {"step_count": (0, 2**53), "dynamic_scale": (SCALE_FLOOR, SCALE_CEILING), "good_steps": (0, 2**53)}

_FLOAT32 = torch.finfo(torch.float32)


def check_max_grad_norm(value: Any) -> float | None:
    number = real_number(value)
    if value is not None and not (number is not None and number > 0):
        raise invalid("max_grad_norm", value, "use a number above 0, inf to measure only, or None for no clipping")
    return number


def check_scale(option: str, value: Any, alternatives: str = "") -> float:
    """A scale whose reciprocal is a normal float32 too."""
    number = real_number(value)
    if number is None or not _FLOAT32.tiny <= number <= 1 / _FLOAT32.tiny:
        raise invalid(option, value, f"use a number above 0 within the range of float32{alternatives}")
    return number


class Guard:
    """What to do about the norm, the loss scale and gradients that are not finite."""

    def __init__(self, max_grad_norm: float | None, loss_scale: LossScale, nonfinite: NonFinite) -> None:
        self.max_grad_norm = check_max_grad_norm(max_grad_norm)
        self.dynamic = isinstance(loss_scale, str) and loss_scale == "dynamic"
        self.fixed_scale: float | None = None
        if loss_scale is not None and not self.dynamic:
            self.fixed_scale = check_scale("loss_scale", loss_scale, ', "dynamic" or None')
        if nonfinite not in (None, "skip", "raise"):
            raise invalid("nonfinite", nonfinite, 'use "skip", "raise" or None')
        self.nonfinite = nonfinite
        #: Whether the last step took a norm.
        self.measured = False
        #: Whether anybody has asked for the dynamic scale, without which no loss can have been scaled.
        self.scale_read = not self.dynamic
        self.control = _control_tensor({"dynamic_scale": SCALE_START if self.dynamic else 1.0})

    def option_equals(self, option: str, value: Any) -> bool:
        """Whether that is what it was given."""
        scale = "dynamic" if self.dynamic else self.fixed_scale
        options = {"max_grad_norm": self.max_grad_norm, "loss_scale": scale, "nonfinite": self.nonfinite}
        return option in options and isinstance(value, str | int | float | None) and value == options[option]

    @property
    def scales(self) -> bool:
        return self.dynamic or self.fixed_scale is not None

    @property
    def measures(self) -> bool:
        return self.max_grad_norm is not None or self.nonfinite is not None or self.scales

    def step_scalars(self, grad_scale: Any, found_inf: Any) -> Scalars:
        """The first numbers of a step. The arguments are what a ``GradScaler`` left, if one is in use."""
        if self.scales and (grad_scale is not None or found_inf is not None):
            raise invalid(
                "loss_scale",
                self.fixed_scale or "dynamic",
                "a GradScaler scales this optimizer's loss already. Use one or the other",
            )
        if not self.scale_read:
            self.scale_read = True
            warnings.warn(
                'loss_scale="dynamic" is set, but opt.scale(loss) was never called, so the step divides the '
                "gradients by a scale that they do not have. Call opt.scale(loss).backward()",
                FusestepWarning,
                stacklevel=2,
            )
        # In the order of SETTINGS.
        scalars = Scalars([self.fixed_scale or 1.0, self.max_grad_norm or math.inf, 0.0, float(self.dynamic)])
        for name, value in (("fixed_scale", grad_scale), ("found_inf", found_inf)):
            if isinstance(value, Tensor) and not value.is_cpu:
                scalars.on_device.append((SETTINGS.index(name), value))
            elif value is not None:
                scalars.values[SETTINGS.index(name)] = float(value)
        return scalars

    def control_on(self, device: torch.device) -> Tensor:
        """The control words, moved for good to where a step on ``device`` decides."""
        if self.control.device != device and self.control.device != (target := float64_home(device)):
            with torch.inference_mode(False):
                pinned = self.control.is_cpu and target.type == "cuda"
                self.control = (self.control.pin_memory() if pinned else self.control).to(target, non_blocking=pinned)
        return self.control

    def field(self, name: str) -> Tensor:
        """A live view of one control word."""
        return self.control[CONTROL.index(name)]

    def dynamic_scale(self) -> Tensor:
        """A float32 copy of the dynamic scale, which is 1 if there is none."""
        self.scale_read = True
        return self.field("dynamic_scale").to(torch.float32)

    def clear_skip_flag(self) -> None:
        """For a step with no gradients here."""
        self.field("norm").zero_()
        self.field("skipped").zero_()

    def saved_fields(self) -> dict[str, int | float]:
        """What a state dict keeps, in its first group."""
        fields = dict(zip(CONTROL, self.control.tolist(), strict=True))
        saved: dict[str, int | float] = {"step_count": int(fields["step_count"])}
        if self.dynamic:
            saved |= {"dynamic_scale": fields["dynamic_scale"], "good_steps": int(fields["good_steps"])}
        return saved

    def restore(self, saved: Mapping[str, float]) -> None:
        """A dynamic scale that was not saved stays as it is; one that is not wanted is dropped."""
        current = self.saved_fields()
        restored = {key: saved.get(key, current[key]) for key in current}
        self.control.copy_(_control_tensor({"dynamic_scale": 1.0} | restored))
        self.measured = False


def _control_tensor(values: Mapping[str, float]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([values.get(name, 0.0) for name in CONTROL], dtype=torch.float64, device="cpu")
