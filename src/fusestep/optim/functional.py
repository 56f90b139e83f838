"""AdamW out of place: the optimizers' rule and code generator, with the state in the caller's hands."""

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
from fusestep.compiler.passes import clip_factor
from fusestep.compiler.variants import compile_float32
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
    """torch's options and defaults, checked when they are made."""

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
        # As plain numbers, since a tensor could change afterwards.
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
    """The gradient is divided by ``gradient_scale``. ``skip_update`` checks the inputs and does no more."""

    gradient_scale: float = 1.0
    skip_update: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "gradient_scale", check_scale("gradient_scale", self.gradient_scale))
        if not isinstance(self.skip_update, bool):
            raise invalid("skip_update", self.skip_update, "use True or False")


@dataclass(frozen=True, eq=False)
class AdamWState:
    """The count of updates, and the moments without bias correction. The last is AMSGrad's."""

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
        """A state from saved tensors. Their form is checked, and their data is neither read nor copied."""
        state = cls(int(step) if isinstance(step, np.integer) else step, first_moment, second_moment, max_second_moment)
        problems = Problems()
        for name, moment in state._moments():
            check_strict(name, name, moment, _FLOAT32, ("first_moment", first_moment), problems)
            problems.raise_any()
        return state

    def into_parts(self) -> tuple[int, Tensor, Tensor, Tensor | None]:
        """The arguments of ``from_parts``."""
        return self.step, self.first_moment, self.second_moment, self.max_second_moment

    def _moments(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(self, name)) for name in _MOMENTS[: 2 if self.max_second_moment is None else 3]]


class AdamWUpdate(NamedTuple):
    """``updated`` means submitted, not finished. If it is false, the other two are what was given."""

    param: Tensor
    state: AdamWState | None
    updated: bool


class GradientStats(NamedTuple):
    """The L2 norm of the unscaled gradients, and whether all are finite. Neither waits until it is read."""

    norm: Tensor
    finite: Tensor


class GuardedUpdate(NamedTuple):
    """One update for each entry. ``stats`` is ``None`` only under ``skip_update``."""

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
    """One update in one launch, outside autograd. The inputs are only read, and nothing is checked for NaN.

    >>> update = adamw_step(torch.ones(2), torch.ones(2), None, AdamWOptions(lr=0.5, weight_decay=0.0))
    >>> update.param, update.state.step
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
    """``adamw_step`` for each ``(param, grad, state)``, under one norm. Waits for the verdict."""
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
        raise NonFiniteGradient._among((name, grad) for name, (_, grad, _) in by_name.items())
    return GuardedUpdate(unchanged, stats, True)


@hide_from_compile
def gradient_stats(grads: Iterable[Tensor], gradient_scale: float = 1.0) -> GradientStats:
    """The norm and finiteness of ``grads / gradient_scale``, in one pass."""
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
    """The count is on the host, so the coefficients are worked out there."""
    variant = compile_float32(adam, specialization, grad_dtype)
    zeros = dict.fromkeys(range(2, 2 + len(specialization.state)), 0.0) if is_first_step else {}
    return compile_scalars(variant.coefficients), backend_class.elementwise(
        variant.update.with_constants(zeros), device
    )
