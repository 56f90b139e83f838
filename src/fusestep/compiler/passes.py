"""The arithmetic of a step around its rule, written once and traced for every back end.

A step has three stages. *Measure* sums the squares of the gradients. *Decide* turns the sum into a
verdict, and works out each tensor's coefficients. *Update* applies the rule to every element.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusestep.compiler import noise
from fusestep.compiler.formats import Format
from fusestep.compiler.program import Program
from fusestep.compiler.tracing import SCALAR, Input, trace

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
class Decision(Generic[_T]):
    """The results of the decision, as tensors, registers or source text."""

    control: Sequence[_T]
    unscale: _T
    clip: _T

    @property
    def skipped(self) -> _T:
        return self.control[CONTROL.index("skipped")]


class Variant(NamedTuple):
    """The programs for one rule, set of switches, storage and dtype of gradient."""

    #: (gradient; fixed scale, dynamic scale) -> the unscaled gradient's square
    square: Program
    #: (step, unscale, clip, sign, the rule's numbers) -> coefficients
    coefficients: Program
    #: (gradient, weight, extras, state, the element's number if ``numbered``; coefficients) -> (weight, extras, state)
    update: Program
    #: How many elements each value serves, for the gradient and each tensor that is written.
    spans: tuple[int, ...]

    @property
    def scalar_count(self) -> int:
        """How many numbers its group gives: the sign and those of the rule."""
        return len(self.coefficients.inputs) - 3

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        """Those of the gradient and of each tensor that is written."""
        return self.update.tensor_dtypes[: len(self.spans)]

    @property
    def bytes_per_element(self) -> list[float]:
        """The bytes that one element takes in the gradient and in each tensor that is written."""
        return [dtype.itemsize / span for dtype, span in zip(self.stored_dtypes, self.spans, strict=True)]

    @property
    def numbered(self) -> bool:
        """Whether it draws noise from each element's number, an int32 that wraps."""
        return len(self.update.tensor_dtypes) > len(self.spans)

    @property
    def blocked(self) -> bool:
        """Whether it must see whole blocks of elements at once."""
        return max(self.spans) > 1


#: (gradient, values, step, numbers) -> the new values
Body = Callable[[Tensor, Sequence[Tensor], Tensor, Sequence[Tensor]], Sequence[Tensor]]


def trace_body(
    body: Body, scalar_count: int, grad_dtype: torch.dtype, formats: Sequence[Format], guarded: bool = True
) -> Variant:
    """Trace ``body``, with its values loaded from and stored to ``formats``.

    If ``guarded``, the gradient is first unscaled and clipped, and negated under ``maximize``.
    """
    compute_dtype, random = formats[0].compute_dtype, any(fmt.random for fmt in formats)

    def load_update_store(grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        inputs = iter(rest)
        values = [fmt.load(*itertools.islice(inputs, len(fmt.dtypes))).clone() for fmt in formats]
        element_index = next(inputs) if random else None
        step, unscale, clip, sign, *scalars = inputs
        # Two multiplications: folding unscale into clip would change rounding and overflow.
        grad = grad.to(compute_dtype) * unscale * (clip * sign) if guarded else grad.to(compute_dtype)
        noise_bits = [] if element_index is None else [noise.draw(step, element_index)]
        results: list[Tensor] = []
        for fmt, value in zip(formats, body(grad, values, step, scalars), strict=True):
            value = torch.empty_like(grad).copy_(value)  # a rule may return one number for all elements
            results += fmt.store(value, *noise_bits) if fmt.random else fmt.store(value)
        return results

    dtypes = [grad_dtype, *(dtype for fmt in formats for dtype in fmt.dtypes), *[torch.int32] * random]
    coefficients, update = trace(load_update_store, [*map(Input, dtypes), *[SCALAR] * (4 + scalar_count)]).split()
    spans = (1, *(span for fmt in formats for span in fmt.spans))
    return Variant(square_program(grad_dtype, compute_dtype), coefficients, update, spans)


@functools.cache
def measuring_variant(grad_dtype: torch.dtype) -> Variant:
    """For a gradient that is measured and never applied."""
    coefficients, update = trace(lambda *_: (), [Input(grad_dtype), *[SCALAR] * 3]).split()
    return Variant(square_program(grad_dtype, torch.float32), coefficients, update, (1,))


@functools.cache
def square_program(grad_dtype: torch.dtype, compute_dtype: torch.dtype) -> Program:
    """Squares in float64 cannot overflow, so their sum is finite just when every gradient is."""

    def square(grad: Tensor, fixed_scale: Tensor, dynamic_scale: Tensor) -> Sequence[Tensor]:
        unscaled = (grad.to(compute_dtype) * _unscale(fixed_scale, dynamic_scale)).to(torch.float64)
        return (unscaled * unscaled,)

    return trace(square, [Input(grad_dtype), SCALAR, SCALAR])


def decide(
    run: Callable[[Program, list[_T]], list[_T]], squares: _T, settings: Sequence[_T], control: Sequence[_T]
) -> Decision[_T]:
    """The verdict on a sum of squares, computed or emitted by a back end's ``run``."""
    *new_control, unscale, clip = run(_decision_program(), [squares, *settings, *control])
    return Decision(new_control, unscale, clip)


def clip_factor(norm: Tensor, max_norm: Tensor) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1)


@functools.cache
def _decision_program() -> Program:
    return trace(_decision, [SCALAR] * (1 + len(SETTINGS) + len(CONTROL)))


def _decision(squares: Tensor, *fields: Tensor) -> Sequence[Tensor]:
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
    """At most one of the two scales differs from 1."""
    return (fixed_scale * dynamic_scale).reciprocal()
