"""The arithmetic of a step around its rule, written once and traced for every back end.

A step has three stages. *Measure* sums the squares of the gradients. *Decide* turns the sum into a
verdict, and works out each tensor's coefficients. *Update* applies the rule to every element.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusestep.kernels.formats import WEIGHT_FORMATS
from fusestep.kernels.program import Program
from fusestep.kernels.tracing import NUMBER, Input, trace

_T = TypeVar("_T")

SCALE_START = 2.0**16
SCALE_FLOOR = 1.0
SCALE_CEILING = 2.0**24
SCALE_GROWTH_INTERVAL = 2000

#: The first numbers of every step, given by the host.
SETTINGS = ("fixed_scale", "max_norm", "found_inf", "dynamic")
#: The float64 words that stay on the device from step to step.
CONTROL = ("dynamic_scale", "good_steps", "step_count", "norm", "skipped")


@dataclass(frozen=True)
class Verdict(Generic[_T]):
    """The results of the decision, as tensors, registers or source text."""

    control: Sequence[_T]
    unscale: _T
    clip: _T

    @property
    def skipped(self) -> _T:
        return self.control[CONTROL.index("skipped")]


class Variant(NamedTuple):
    """The programs for one rule, set of switches and pair of dtypes."""

    #: (gradient; fixed scale, dynamic scale) -> the unscaled gradient's square
    square: Program
    #: (step, unscale, clip, sign, the rule's numbers) -> coefficients
    coefficients: Program
    #: (gradient, weight, extras, state; coefficients) -> (weight, extras, state)
    update: Program

    @property
    def number_count(self) -> int:
        """How many numbers its group gives: the sign and those of the rule."""
        return len(self.coefficients.inputs) - 3

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        """Those of the gradient and of each tensor that is written."""
        return self.update.tensor_dtypes


#: (master, gradient, state, step, numbers) -> (master, *state)
Update = Callable[[Tensor, Tensor, Sequence[Tensor], Tensor, Sequence[Tensor]], Sequence[Tensor]]
#: (gradient, tensors that are written, step, numbers) -> their new values
Body = Callable[[Tensor, Sequence[Tensor], Tensor, Sequence[Tensor]], Sequence[Tensor]]


def trace_variant(
    update: Update, states: int, numbers: int, weight_dtype: torch.dtype, grad_dtype: torch.dtype
) -> Variant:
    """Wrap ``update`` in the guard's arithmetic and the weight's storage format."""
    stored = WEIGHT_FORMATS[weight_dtype]
    compute, weights = stored.compute_dtype, _weight_dtypes(weight_dtype)

    def body(grad: Tensor, held: Sequence[Tensor], step: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        master = stored.load(*held[: len(weights)]).clone()
        master, *moments = (result.to(compute) for result in update(master, grad, held[len(weights) :], step, values))
        return (*stored.store(master), *moments)

    return _trace(body, [grad_dtype, *weights, *[compute] * states], numbers, compute)


def trace_before(
    update: Body, states: int, numbers: int, weight_dtype: torch.dtype, grad_dtype: torch.dtype, slot: torch.dtype
) -> Variant:
    """``update`` maps the gradient and the state to the state and a matrix stage's input, which goes to a ``slot``."""
    compute = WEIGHT_FORMATS[weight_dtype].compute_dtype
    limit = min(torch.finfo(slot).max, torch.finfo(compute).max)

    def body(grad: Tensor, held: Sequence[Tensor], step: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        *moments, direction = (result.to(compute) for result in update(grad, held[:-1], step, values))
        # What is finite must not round to infinity.
        return (*moments, torch.where(direction.isfinite(), direction.clamp(-limit, limit), direction).to(slot))

    return _trace(body, [grad_dtype, *[compute] * states, slot], numbers, compute)


def trace_after(
    update: Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], Tensor],
    numbers: int,
    weight_dtype: torch.dtype,
    slot: torch.dtype,
) -> Variant:
    """``update`` maps the master and a matrix stage's result, which takes the gradient's place, to the master."""
    stored = WEIGHT_FORMATS[weight_dtype]

    def body(result: Tensor, held: Sequence[Tensor], step: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        return stored.store(update(stored.load(*held).clone(), result, step, values).to(stored.compute_dtype))

    return _trace(body, [slot, *_weight_dtypes(weight_dtype)], numbers, stored.compute_dtype, guarded=False)


def _weight_dtypes(dtype: torch.dtype) -> list[torch.dtype]:
    return [dtype, *(extra for _, extra in WEIGHT_FORMATS[dtype].extras)]


def _trace(
    body: Body, dtypes: Sequence[torch.dtype], numbers: int, compute: torch.dtype, guarded: bool = True
) -> Variant:
    """``dtypes`` are those of the gradient and of all that is written. If ``guarded``, the guard scales it."""

    def whole(grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        step, unscale, clip, sign, *values = rest[len(dtypes) - 1 :]
        # Two multiplications: folding unscale into clip would change rounding and overflow.
        grad = grad.to(compute) * unscale * (clip * sign) if guarded else grad.to(compute)
        return body(grad, rest[: len(dtypes) - 1], step, values)

    coefficients, update = trace(whole, [*map(Input, dtypes), *[NUMBER] * (4 + numbers)]).split()
    return Variant(square_program(dtypes[0], compute), coefficients, update)


@functools.cache
def measuring_variant(grad_dtype: torch.dtype) -> Variant:
    """For a gradient that is measured and never applied."""
    coefficients, update = trace(lambda *_: (), [Input(grad_dtype), *[NUMBER] * 3]).split()
    return Variant(square_program(grad_dtype, torch.float32), coefficients, update)


@functools.cache
def square_program(grad_dtype: torch.dtype, compute: torch.dtype) -> Program:
    """Squares in float64 cannot overflow, so their sum is finite just when every gradient is."""

    def square(grad: Tensor, fixed_scale: Tensor, dynamic_scale: Tensor) -> Sequence[Tensor]:
        wide = (grad.to(compute) * _unscale(fixed_scale, dynamic_scale)).to(torch.float64)
        return (wide * wide,)

    return trace(square, [Input(grad_dtype), NUMBER, NUMBER])


def decide(
    run: Callable[[Program, list[_T]], list[_T]], squares: _T, settings: Sequence[_T], control: Sequence[_T]
) -> Verdict[_T]:
    """The verdict on a sum of squares, computed or emitted by a back end's ``run``."""
    *new_control, unscale, clip = run(_decision_program(), [squares, *settings, *control])
    return Verdict(new_control, unscale, clip)


def clip_factor(norm: Tensor, max_norm: Tensor) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1)


@functools.cache
def _decision_program() -> Program:
    return trace(_decision, [NUMBER] * (1 + len(SETTINGS) + len(CONTROL)))


def _decision(squares: Tensor, *words: Tensor) -> Sequence[Tensor]:
    fixed_scale, max_norm, found_inf, dynamic, scale, good_steps, step_count, _, _ = words
    norm = squares.sqrt()
    skip = ~norm.isfinite() | (found_inf != 0)

    good_steps = torch.where(skip, 0, good_steps + dynamic)
    grow = good_steps >= SCALE_GROWTH_INTERVAL
    moved = torch.where(skip, scale * 0.5, torch.where(grow, scale * 2, scale))
    return (
        torch.where(dynamic != 0, moved.clamp(SCALE_FLOOR, SCALE_CEILING), scale),
        torch.where(grow, 0, good_steps),
        torch.where(skip, step_count, step_count + 1),
        norm,
        skip.to(torch.float64),
        _unscale(fixed_scale, scale),
        clip_factor(norm, max_norm),
    )


def _unscale(fixed_scale: Tensor, dynamic_scale: Tensor) -> Tensor:
    """At most one of the two scales differs from 1."""
    return (fixed_scale * dynamic_scale).reciprocal()
