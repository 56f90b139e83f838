"""The implementation of ``fusestep.functional``: an out-of-place AdamW step, compiled from the optimizers' rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep._compat.optimizer import hide_from_compile
from fusestep.backends import selection
from fusestep.backends.backend import Backend, Scalars
from fusestep.backends.cpu.standalone import compile_scalars
from fusestep.compiler.formats import exact_storage
from fusestep.compiler.passes import clip_factor
from fusestep.compiler.variants import compile_rule
from fusestep.errors import InvalidState, InvalidTensor, NonFiniteGradient, StepOverflow
from fusestep.graph.recorder import refuse_recording
from fusestep.optim.checks import Problems, check_strict
from fusestep.optim.guard import check_max_grad_norm, check_scale
from fusestep.optim.options import read_group
from fusestep.optim.state.counters import LAST_STEP
from fusestep.optim.step.norm import total_squares
from fusestep.rules.adam import adam
from fusestep.rules.rule import Specialization
from fusestep.validation import invalid

_FLOAT32 = (torch.float32,)
_GRADIENT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOMENTS = ("first_moment", "second_moment", "max_second_moment")


@dataclass(frozen=True)
class AdamWOptions:
    """The hyperparameters of a functional step, with the defaults of ``torch.optim.AdamW``.

    They are checked on construction, and cannot be changed. Use ``dataclasses.replace`` to follow a schedule.

    Args:
        lr: The learning rate, at least 0.
        betas: The decay rates of the first and second moments, each in ``[0, 1)``.
        eps: Added to the denominator to keep it from zero; at least 0.
        weight_decay: Decoupled weight decay, at least 0: ``w *= 1 - lr * weight_decay``.
        amsgrad: Whether to divide by the largest second moment so far. It must stay the same throughout a run.
        maximize: Whether to maximize the objective instead of minimizing it.

    Raises:
        InvalidOption: An option is out of range, or is a tensor on a GPU.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    maximize: bool = False
    _specialization: Specialization = field(init=False, repr=False, compare=False)
    _scalars: tuple[float, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        scalars = Scalars([])
        group_spec = read_group({**vars(self), "decoupled_weight_decay": True}, None, adam, scalars)
        if scalars.on_device:
            raise invalid("options", scalars.on_device[0][1], "use Python numbers, not tensors on a device")
        # Store plain numbers, since a tensor that was passed could change afterwards.
        _, lr, beta1, beta2, eps, weight_decay = scalars.values
        for name, value in {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_specialization", group_spec.specialization)
        object.__setattr__(self, "_scalars", tuple(scalars.values))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle the options and derive the private fields again, as another release may have had other ones."""
        vars(self).update({name: value for name, value in state.items() if not name.startswith("_")})
        self.__post_init__()


@dataclass(frozen=True)
class StepControl:
    """The settings of one functional step that come from loss scaling.

    Args:
        gradient_scale: The loss scale, by which the gradient is divided. It must be above 0, in float32's range.
        skip_update: Whether to only check the inputs, and return the parameter and the state unchanged.
    """

    gradient_scale: float = 1.0
    skip_update: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "gradient_scale", check_scale("gradient_scale", self.gradient_scale))
        if not isinstance(self.skip_update, bool):
            raise invalid("skip_update", self.skip_update, "use True or False")


@dataclass(frozen=True, eq=False)
class AdamWState:
    """The state of one parameter between functional steps. Before the first step, use ``None`` instead.

    The moments are contiguous float32 tensors of the parameter's shape, without bias correction.

    Args:
        step: The number of updates done, a Python integer from 1 to ``2**63 - 1``.
        first_moment: The running average of the gradient, torch's ``exp_avg``.
        second_moment: The running average of the squared gradient, torch's ``exp_avg_sq``.
        max_second_moment: The largest second moment so far under AMSGrad, and otherwise ``None``.
    """

    step: int
    first_moment: Tensor
    second_moment: Tensor
    max_second_moment: Tensor | None = None

    def __post_init__(self) -> None:
        if type(self.step) is not int or self.step < 1:
            raise InvalidState(f"step={self.step!r} is no count of updates; before the first, pass state=None")
        if self.step > LAST_STEP:
            raise StepOverflow(f"step={self.step} is past 2**63 - 1", step=self.step)

    @classmethod
    def from_parts(
        cls, step: int, first_moment: Tensor, second_moment: Tensor, max_second_moment: Tensor | None = None
    ) -> AdamWState:
        """Build a state from saved tensors. Their dtype, layout, shape and device are checked, but not their values.

        Args:
            step: The number of updates done, at least 1.
            first_moment: The first moment, contiguous and float32. Like the others, it is not copied.
            second_moment: The second moment, with the same dtype, layout, shape and device.
            max_second_moment: The largest second moment so far under AMSGrad, and otherwise ``None``.
        """
        state = cls(int(step) if isinstance(step, np.integer) else step, first_moment, second_moment, max_second_moment)
        problems = Problems()
        for name, moment in state._moments():
            check_strict(name, name, moment, _FLOAT32, ("first_moment", first_moment), problems)
            problems.raise_any()
        return state

    def into_parts(self) -> tuple[int, Tensor, Tensor, Tensor | None]:
        """Return ``(step, first_moment, second_moment, max_second_moment)``, the arguments of ``from_parts``."""
        return self.step, self.first_moment, self.second_moment, self.max_second_moment

    def _moments(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(self, name)) for name in _MOMENTS[: 2 if self.max_second_moment is None else 3]]


class AdamWUpdate(NamedTuple):
    """The result of a functional step for one parameter.

    Attributes:
        param: The new parameter.
        state: The state to pass to the next step.
        updated: Whether the update was launched; a GPU may still be working on it. If it is false, the step was
            skipped or the tensor is empty, and ``param`` and ``state`` are the objects that were passed in.
    """

    param: Tensor
    state: AdamWState | None
    updated: bool


class GradientStats(NamedTuple):
    """The norm of some gradients and whether they are finite, as tensors on the device.

    Attributes:
        norm: The L2 norm of all the unscaled gradients, in float32.
        finite: A bool tensor that is true if no unscaled gradient holds NaN or infinity.
    """

    norm: Tensor
    finite: Tensor


class GuardedUpdate(NamedTuple):
    """The result of ``guarded_adamw_step``.

    Attributes:
        updates: The update of each entry, in order.
        stats: The gradients' norm before clipping, and whether they are finite. ``None`` under ``skip_update``.
        skipped: Whether the step was skipped, for a non-finite gradient or by ``skip_update``.
    """

    updates: list[AdamWUpdate]
    stats: GradientStats | None
    skipped: bool


Entry = tuple[Tensor, Tensor, AdamWState | None]
_DEFAULT_CONTROL = StepControl()


@hide_from_compile
def adamw_step(
    param: Tensor,
    grad: Tensor,
    state: AdamWState | None,
    options: AdamWOptions,
    control: StepControl = _DEFAULT_CONTROL,
) -> AdamWUpdate:
    """Return the result of one AdamW update as new tensors, computed by one kernel outside autograd.

    The inputs are only read, and are never copied or cast for you. The gradient is not checked for NaN; for that and
    for clipping, use ``guarded_adamw_step``.

    Args:
        param: The parameter, contiguous and float32.
        grad: The gradient: contiguous, float32, float16 or bfloat16, with the parameter's shape and device.
        state: The state that the last step returned, or ``None`` for the first step.
        options: The hyperparameters.
        control: The loss scale to remove, and whether to skip the update.

    Returns:
        The new parameter, the new state, and whether there was an update.

    Raises:
        InvalidTensor: A tensor has another dtype, is not contiguous, or has no ordinary memory.
        ShapeMismatch: The gradient or a moment does not have the parameter's shape.
        DeviceMismatch: The gradient or a moment is not on the parameter's device.
        InvalidState: The state was made with another ``amsgrad``.
        StepOverflow: The step count would pass ``2**63 - 1``.

    Examples:
        >>> options = AdamWOptions(lr=0.5, weight_decay=0.0)
        >>> weight, state, updated = adamw_step(torch.ones(2), torch.ones(2), None, options)
        >>> weight, state.step
        (tensor([0.5000, 0.5000]), 1)
    """
    _check({"param": (param, grad, state)}, options, control)
    return _update((param, grad, state), options, control, clip=1.0)


@hide_from_compile
def guarded_adamw_step(
    entries: Iterable[Entry],
    options: AdamWOptions,
    control: StepControl = _DEFAULT_CONTROL,
    max_grad_norm: float | None = None,
    nonfinite: Literal["skip", "raise"] = "skip",
) -> GuardedUpdate:
    """Run ``adamw_step`` on several parameters, clipped by one norm, and skip them all if a gradient is not finite.

    Every entry is checked before anything is launched. The call waits for the device to deliver the norm.

    Args:
        entries: A ``(param, grad, state)`` for each parameter, as ``adamw_step`` takes them.
        options: The hyperparameters.
        control: The loss scale to remove, and whether to skip the update.
        max_grad_norm: Clip the unscaled gradients to this L2 norm, which must be above 0. ``None`` does not clip.
        nonfinite: What a NaN or infinite gradient does: ``"skip"`` or ``"raise"``.

    Returns:
        The updates, the gradients' norm, and whether the step was skipped.

    Raises:
        NonFiniteGradient: A gradient holds NaN or infinity, and ``nonfinite`` is ``"raise"``.

    Examples:
        >>> entries = [(torch.ones(3), torch.ones(3), None), (torch.ones(1), torch.ones(1), None)]
        >>> result = guarded_adamw_step(entries, AdamWOptions(), max_grad_norm=1.0)
        >>> result.stats.norm, result.skipped
        (tensor(2.), False)
    """
    limit = check_max_grad_norm(max_grad_norm) or math.inf
    if nonfinite not in ("skip", "raise"):
        raise invalid("nonfinite", nonfinite, 'use "skip" or "raise"')
    by_name = {f"entries[{index}]": entry for index, entry in enumerate(entries)}
    _check(by_name, options, control)
    unchanged = [AdamWUpdate(param, state, False) for param, _, state in by_name.values()]
    if control.skip_update:
        return GuardedUpdate(unchanged, None, True)

    norm = total_squares([grad for _, grad, _ in by_name.values()], control.gradient_scale).sqrt()
    stats, on_host = _stats(norm), norm.cpu()
    if on_host.isfinite():
        clip = float(clip_factor(on_host, on_host.new_tensor(limit)))
        return GuardedUpdate([_update(entry, options, control, clip) for entry in by_name.values()], stats, False)
    if nonfinite == "raise":
        raise NonFiniteGradient._from_gradients((name, grad) for name, (_, grad, _) in by_name.items())
    return GuardedUpdate(unchanged, stats, True)


@hide_from_compile
def gradient_stats(grads: Iterable[Tensor], gradient_scale: float = 1.0) -> GradientStats:
    """Measure the L2 norm of some gradients and whether they are finite, without waiting for the device.

    Args:
        grads: The gradients, each contiguous and float32, float16 or bfloat16.
        gradient_scale: The loss scale, by which the gradients are divided first. It must be above 0.
    """
    refuse_recording("gradient_stats()")
    scale = check_scale("gradient_scale", gradient_scale)
    grad_list = [grads] if isinstance(grads, Tensor) else list(grads)
    problems = Problems()
    for index, grad in enumerate(grad_list):
        check_strict(f"grads[{index}]", f"grads[{index}]", grad, _GRADIENT_DTYPES, None, problems)
    problems.raise_any()
    return _stats(total_squares(grad_list, scale).sqrt())


def _stats(norm: Tensor) -> GradientStats:
    return GradientStats(norm.to(torch.float32), norm < math.inf)


def _check(entries: dict[str, Entry], options: AdamWOptions, control: StepControl) -> None:
    """Raise if any argument of a functional step is bad. ``entries`` is keyed by the names that errors use."""
    refuse_recording("a functional step")
    if not isinstance(options, AdamWOptions):
        raise invalid("options", options, "use an AdamWOptions")
    if not isinstance(control, StepControl):
        raise invalid("control", control, "use a StepControl")
    problems = Problems()
    for name, entry in entries.items():
        if not isinstance(entry, tuple | list) or len(entry) != 3:
            problems.add(InvalidTensor, name, f"{name} is not a (param, grad, state) triple")
            continue
        param, grad, state = entry
        check_strict(name, name, param, _FLOAT32, None, problems)
        if name in problems:
            continue
        reference = ("the parameter", param)
        check_strict(name, f"the gradient of {name}", grad, _GRADIENT_DTYPES, reference, problems)
        if state is None:
            continue
        if not isinstance(state, AdamWState):
            problems.add(InvalidState, name, f"the state of {name} is a {type(state).__name__}, not an AdamWState")
            continue
        for key, moment in state._moments():
            check_strict(name, f"the {key} of {name}", moment, _FLOAT32, reference, problems)
        if (state.max_second_moment is not None) != bool(options.amsgrad):
            modes = f"was made with amsgrad={not options.amsgrad}, but the options have {options.amsgrad}"
            problems.add(InvalidState, name, f"the state of {name} {modes}; keep one mode for a run")
        if state.step == LAST_STEP and param.numel() and not control.skip_update:
            problems.add(StepOverflow, name, f"the state of {name} is at step 2**63 - 1, and cannot count on")
    problems.raise_any()


def _update(entry: Entry, options: AdamWOptions, control: StepControl, clip: float) -> AdamWUpdate:
    param, grad, state = entry
    if control.skip_update or not param.numel():
        return AdamWUpdate(param, state, False)
    backend_class = selection.backend_for(param.device)
    coefficients, launch = _kernel(backend_class, param.device, options._specialization, grad.dtype, state is None)
    step = 1 if state is None else state.step + 1
    results = [torch.empty_like(param) for _ in range(1 + len(options._specialization.state))]
    moments = [] if state is None else [moment for _, moment in state._moments()]
    launch([grad, param, *moments], coefficients([step, 1 / control.gradient_scale, clip, *options._scalars]), results)
    return AdamWUpdate(results[0], AdamWState(step, *results[1:]), True)


@functools.cache
def _kernel(
    backend_class: type[Backend],
    device: torch.device,
    specialization: Specialization,
    grad_dtype: torch.dtype,
    is_first_step: bool,
) -> tuple[Callable[[Sequence[float]], list[float]], Callable[..., None]]:
    """Return a host function that computes the rule's coefficients, and the kernel that applies them.

    Coefficients, such as the bias correction, are computed on the host because the step count is there. The kernel
    for a first step takes no moments, and starts them at zero.
    """
    storage = exact_storage(torch.float32, len(specialization.state))
    variant = compile_rule(adam, specialization, 1, storage, grad_dtype)
    (update,) = variant.passes
    zeros = dict.fromkeys(range(2, 2 + len(specialization.state)), 0.0) if is_first_step else {}
    return compile_scalars(variant.coefficients), backend_class.elementwise(
        update.program.with_constants(zeros), device
    )
