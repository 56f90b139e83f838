"""The guard: the part of a step that unscales and clips the gradients, and skips the update if they are not finite.

This file holds the guard's options and its *control tensor*, a few float64 fields that stay on the device between
steps, so that the host need not wait to learn of a skip. ``compiler/passes.py`` has the fields and the arithmetic.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep.backends.backend import Scalars
from fusestep.backends.scratch import float64_device
from fusestep.compiler.passes import CONTROL, SCALE_CEILING, SCALE_FLOOR, SCALE_START, SETTINGS
from fusestep.errors import FusestepWarning
from fusestep.optim.skip_watch import SkipWatch
from fusestep.validation import invalid, real_number

LossScale = float | Literal["dynamic"] | None
NonFinite = Literal["skip", "raise"] | None

#: The fields of the control tensor that a state dict keeps in its first group, and their valid ranges.
SAVED_FIELDS = {"step_count": (0, 2**53), "dynamic_scale": (SCALE_FLOOR, SCALE_CEILING), "good_steps": (0, 2**53)}

_FLOAT32 = torch.finfo(torch.float32)


def check_max_grad_norm(value: Any, option: str = "max_grad_norm") -> float | None:
    """Return a norm to clip to as a float or ``None``, or raise ``InvalidOption``."""
    number = real_number(value)
    if value is not None and not (number is not None and number > 0):
        raise invalid(option, value, "use a number above 0, inf to measure only, or None for no clipping")
    return number


def check_scale(option: str, value: Any, alternatives: str = "") -> float:
    """Return a loss scale as a float. Raise ``InvalidOption`` unless it and its reciprocal are normal float32s."""
    number = real_number(value)
    if number is None or not _FLOAT32.tiny <= number <= 1 / _FLOAT32.tiny:
        raise invalid(option, value, f"use a number above 0 within the range of float32{alternatives}")
    return number


class Guard:
    """An optimizer's options for clipping, loss scaling and non-finite gradients, and its control tensor.

    It is pickled with the optimizer, so its attributes must keep their names.
    """

    def __init__(
        self, max_grad_norm: float | None, loss_scale: LossScale, nonfinite: NonFinite, max_tensor_norm: float | None
    ) -> None:
        self.max_tensor_norm = check_max_grad_norm(max_tensor_norm, "max_tensor_norm")
        self.max_grad_norm = check_max_grad_norm(max_grad_norm)
        self.dynamic = isinstance(loss_scale, str) and loss_scale == "dynamic"
        self.fixed_scale: float | None = None
        if loss_scale is not None and not self.dynamic:
            self.fixed_scale = check_scale("loss_scale", loss_scale, ', "dynamic" or None')
        if nonfinite not in (None, "skip", "raise"):
            raise invalid("nonfinite", nonfinite, 'use "skip", "raise" or None')
        self.nonfinite = nonfinite
        #: Whether the last step measured the norm.
        self.measured = False
        #: How many steps this object has seen, even skipped ones. Unlike the control tensor, it is on the host.
        self.attempts = 0
        #: False while nobody has read the dynamic scale. No loss can have been scaled then, so a step warns.
        self.scale_read = not self.dynamic
        self.control = _control_tensor({"dynamic_scale": SCALE_START if self.dynamic else 1.0})
        self._skips = SkipWatch()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_skips", "attempts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"max_tensor_norm": None} | state)  # the first release had no such option
        self._skips, self.attempts = SkipWatch(), 0

    def option_equals(self, option: str, value: Any) -> bool:
        """Return whether ``option`` is one of the guard's, and has this value."""
        scale = "dynamic" if self.dynamic else self.fixed_scale
        options = {"max_grad_norm": self.max_grad_norm, "loss_scale": scale, "nonfinite": self.nonfinite}
        options["max_tensor_norm"] = self.max_tensor_norm
        return option in options and isinstance(value, str | int | float | None) and value == options[option]

    @property
    def scales(self) -> bool:
        """Whether there is a loss scale, fixed or dynamic."""
        return self.dynamic or self.fixed_scale is not None

    @property
    def measures(self) -> bool:
        """Whether a step measures the gradient norm, which is also how it detects NaN and infinity."""
        clips = self.max_grad_norm is not None or self.max_tensor_norm is not None
        return clips or self.nonfinite is not None or self.scales

    def step_scalars(self, grad_scale: Any, found_inf: Any) -> Scalars:
        """Return a step's first scalars, those in ``SETTINGS``. Each group appends its own to them.

        The arguments are the attributes that a ``GradScaler`` sets on the optimizer, or ``None`` without one.
        """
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
        """Return the control tensor, after moving it to where a step on ``device`` needs it. It stays there."""
        if self.control.device != device and self.control.device != (target := float64_device(device)):
            with torch.inference_mode(False):
                pinned = self.control.is_cpu and target.type == "cuda"
                self.control = (self.control.pin_memory() if pinned else self.control).to(target, non_blocking=pinned)
        return self.control

    def field(self, name: str) -> Tensor:
        """Return a live view of one field of the control tensor."""
        return self.control[CONTROL.index(name)]

    def dynamic_scale(self) -> Tensor:
        """Return a float32 copy of the dynamic loss scale, which is 1 if there is none."""
        self.scale_read = True
        return self.field("dynamic_scale").to(torch.float32)

    def note_attempt(self, measures: bool) -> None:
        """Call this once in each step, even one with no gradients. ``measures`` says whether it takes the norm."""
        self.measured = measures
        self.attempts += 1

    def clear_skip_flag(self) -> None:
        """Reset the skip flag and the norm, for a step in which this rank has no gradients."""
        self.field("norm").zero_()
        self.field("skipped").zero_()

    def note_step(self, has_scaler: bool) -> None:
        """Call this last in each step that had gradients. It warns if too many in a row were skipped."""
        if self.measured or has_scaler:
            self._skips.note_step(self.control, has_scaler)

    def saved_fields(self) -> dict[str, int | float]:
        """Return the fields that a state dict keeps in its first group. This waits for the device."""
        fields = dict(zip(CONTROL, self.control.tolist(), strict=True))
        saved: dict[str, int | float] = {"step_count": int(fields["step_count"])}
        if self.dynamic:
            saved |= {"dynamic_scale": fields["dynamic_scale"], "good_steps": int(fields["good_steps"])}
        return saved

    def restore(self, saved: Mapping[str, float]) -> None:
        """Load the result of ``saved_fields``.

        A field that was not saved keeps its value. A saved dynamic scale is ignored unless this guard has one too.
        """
        current = self.saved_fields()
        restored = {key: saved.get(key, current[key]) for key in current}
        self.control.copy_(_control_tensor({"dynamic_scale": 1.0} | restored))
        self.measured, self._skips = False, SkipWatch()


def _control_tensor(values: Mapping[str, float]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([values.get(name, 0.0) for name in CONTROL], dtype=torch.float64, device="cpu")
