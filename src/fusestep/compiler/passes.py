"""The arithmetic of a step around its rule, written once as tensor code and traced for every back end.

A step starts with two passes. *Measure* sums the squares of the gradients. *Decide* turns that sum into the skip flag,
the clip factor and the next loss scale, and works out each tensor's coefficients. A *coefficient* is a value that
depends only on scalars, such as Adam's bias correction. The rule's own passes follow; an elementwise rule has one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusestep.compiler.lowering import program_dtype
from fusestep.compiler.program import Extent, Program
from fusestep.compiler.schedule import Operand, Pass
from fusestep.compiler.tracing import SCALAR, Input, trace

_T = TypeVar("_T")

# Dynamic loss scaling: a skipped step halves the scale, and SCALE_GROWTH_INTERVAL good steps in a row double it.
SCALE_START = 2.0**16
SCALE_FLOOR = 1.0
SCALE_CEILING = 2.0**24
SCALE_GROWTH_INTERVAL = 2000

#: The first scalars of every step: a loss scale that the host supplies, the norm to clip to, a ``GradScaler``'s
#: overflow flag, and whether dynamic loss scaling is on.
SETTINGS = ("fixed_scale", "max_norm", "found_inf", "dynamic")
#: The fields of the *control tensor*, a float64 tensor that stays on the device from step to step.
CONTROL = ("dynamic_scale", "good_steps", "step_count", "norm", "skipped")


@dataclass(frozen=True)
class Decision(Generic[_T]):
    """The results of the decide pass. Depending on the back end, they are tensors, registers or source text."""

    #: The new fields of the control tensor, in the order of ``CONTROL``.
    control: Sequence[_T]
    #: The factor that undoes loss scaling.
    unscale: _T
    #: The factor that clips the unscaled gradients.
    clip: _T

    @property
    def skipped(self) -> _T:
        return self.control[CONTROL.index("skipped")]


class Variant(NamedTuple):
    """The compiled programs for one combination of rule, specialization, rank, storage formats and gradient dtype."""

    #: The measure pass: (gradient; fixed scale, dynamic scale) -> the unscaled gradient, whose squares are summed
    unscaled: Program
    #: The decide pass: (step, unscale, clip, the group's scalars, the parameter's sizes) -> coefficients
    coefficients: Program
    passes: tuple[Pass, ...]
    #: The parameter's tensors: the gradient, the weight, any master, the state, and any slot in a workspace.
    stored: tuple[Operand, ...]
    #: The number of scalars that the parameter's group supplies. The first is the sign, which ``maximize`` makes -1.
    scalar_count: int
    #: The rows and columns of each matrix, if the passes are unrolled over those (see ``unrolling.py``).
    unrolled: tuple[int, int] | None = None

    @property
    def size_count(self) -> int:
        """How many sizes the coefficients need, of the parameter's number of elements and then each axis's size."""
        return len(self.coefficients.inputs) - 3 - self.scalar_count


@functools.cache
def measuring_variant(grad_dtype: torch.dtype) -> Variant:
    """Return a variant that updates nothing, for a gradient that only counts towards the norm."""
    gradient = Operand("tensor", 0, program_dtype(grad_dtype), Extent.ELEMENT)
    return Variant(unscaling(grad_dtype, torch.float32), trace(lambda *_: (), [SCALAR] * 3), (), (gradient,), 0)


@functools.cache
def unscaling(grad_dtype: torch.dtype, compute_dtype: torch.dtype) -> Program:
    """Return the program that unscales a gradient for the measure pass.

    A back end sums the squares with float64's range. Those of float32 or narrower values cannot overflow there, so the
    sum is finite exactly when every value is.
    """

    def unscaled(grad: Tensor, fixed_scale: Tensor, dynamic_scale: Tensor) -> Sequence[Tensor]:
        return (grad.to(compute_dtype) * _unscale(fixed_scale, dynamic_scale),)

    return trace(unscaled, [Input(grad_dtype), SCALAR, SCALAR])


def decide(
    run: Callable[[Program, list[_T]], list[_T]], squares: _T, settings: Sequence[_T], control: Sequence[_T]
) -> Decision[_T]:
    """Decide the step from the gradients' sum of squares. ``run`` is how a back end computes or emits a program."""
    *new_control, unscale, clip = run(_decision_program(), [squares, *settings, *control])
    return Decision(new_control, unscale, clip)


def clip_factor(norm: Tensor, max_norm: Tensor) -> Tensor:
    """Return the factor that clips gradients to ``max_norm``, by the formula of torch's ``clip_grad_norm_``."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


@functools.cache
def _decision_program() -> Program:
    return trace(_decision, [SCALAR] * (1 + len(SETTINGS) + len(CONTROL)))


def _decision(squares: Tensor, *fields: Tensor) -> Sequence[Tensor]:
    """Map the sum of squares, ``SETTINGS`` and ``CONTROL`` to the new ``CONTROL``, then unscale and clip."""
    fixed_scale, max_norm, found_inf, dynamic, scale, good_steps, step_count, _, _ = fields
    norm = squares.sqrt()
    skip = ~norm.isfinite() | (found_inf != 0)

    good_steps = torch.where(skip, 0, good_steps + dynamic)
    grow = good_steps >= SCALE_GROWTH_INTERVAL
    adjusted_scale = torch.where(skip, scale * 0.5, torch.where(grow, scale * 2, scale))
    return (
        torch.where(dynamic != 0, adjusted_scale.clamp(SCALE_FLOOR, SCALE_CEILING), scale),
        torch.where(grow, 0, good_steps),
        torch.where(skip, step_count, step_count + 1),
        norm,
        skip.to(torch.float64),
        _unscale(fixed_scale, scale),
        clip_factor(norm, max_norm),
    )


def _unscale(fixed_scale: Tensor, dynamic_scale: Tensor) -> Tensor:
    """Return the factor that undoes loss scaling. At most one of the two scales differs from 1."""
    return (fixed_scale * dynamic_scale).reciprocal()
