"""The arithmetic of a step around its rule, written once as tensor code and traced for every back end.

A step has three passes. *Measure* sums the squares of the gradients. *Decide* turns that sum into the skip flag, the
clip factor and the next loss scale, and works out each tensor's coefficients. *Update* applies the rule to every
element. A *coefficient* is a value that is the same for all elements of a tensor, such as Adam's bias correction.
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
    """The compiled programs for one combination of rule, specialization, storage formats and gradient dtype."""

    #: The measure pass: (gradient; fixed scale, dynamic scale) -> the unscaled gradient's square
    square: Program
    #: The decide pass: (step, unscale, clip, sign, the rule's scalars) -> coefficients. ``maximize`` makes the sign -1.
    coefficients: Program
    #: The update pass: (gradient, written tensors, perhaps the element index; coefficients) -> written tensors.
    #: For an elementwise rule, the written tensors are the weight, its master if it has one, and the state.
    update: Program
    #: For the gradient and each written tensor, how many elements share one value: 1, or a block for 8-bit scales.
    spans: tuple[int, ...]

    @property
    def scalar_count(self) -> int:
        """The number of scalars that the parameter's group supplies: the sign, then the rule's own."""
        return len(self.coefficients.inputs) - 3

    @property
    def stored_dtypes(self) -> list[torch.dtype]:
        """The dtypes of the gradient and of each tensor that is written, with int16 standing for bfloat16."""
        return self.update.tensor_dtypes[: len(self.spans)]

    @property
    def bytes_per_element(self) -> list[float]:
        """The bytes that one element takes in the gradient and in each tensor that is written."""
        return [dtype.itemsize / span for dtype, span in zip(self.stored_dtypes, self.spans, strict=True)]

    @property
    def takes_element_index(self) -> bool:
        """Whether ``update`` takes each element's index, an int32 that wraps, to draw rounding noise from."""
        return len(self.update.tensor_dtypes) > len(self.spans)

    @property
    def needs_whole_blocks(self) -> bool:
        """Whether ``update`` must see whole blocks of elements at once, as 8-bit state requires."""
        return max(self.spans) > 1


#: A function to trace: (gradient, values, step, scalars) -> new values, with one value for each storage format.
Body = Callable[[Tensor, Sequence[Tensor], Tensor, Sequence[Tensor]], Sequence[Tensor]]


def trace_body(
    body: Body, scalar_count: int, grad_dtype: torch.dtype, formats: Sequence[Format], guarded: bool = True
) -> Variant:
    """Trace ``body`` into a variant that loads its values from ``formats`` and stores its results back to them.

    With ``guarded``, the gradient is first unscaled and clipped, and negated under ``maximize``.
    """
    compute_dtype, stochastic = formats[0].compute_dtype, any(fmt.stochastic for fmt in formats)

    def load_update_store(grad: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        inputs = iter(rest)
        values = [fmt.load(*itertools.islice(inputs, len(fmt.dtypes))).clone() for fmt in formats]
        element_index = next(inputs) if stochastic else None
        step, unscale, clip, sign, *scalars = inputs
        # Two multiplications: folding unscale into clip would change rounding and overflow.
        grad = grad.to(compute_dtype) * unscale * (clip * sign) if guarded else grad.to(compute_dtype)
        noise_bits = [] if element_index is None else [noise.draw(step, element_index)]
        results: list[Tensor] = []
        for fmt, value in zip(formats, body(grad, values, step, scalars), strict=True):
            value = torch.empty_like(grad).copy_(value)  # a rule may return one number for all elements
            results += fmt.store(value, *noise_bits) if fmt.stochastic else fmt.store(value)
        return results

    dtypes = [grad_dtype, *(dtype for fmt in formats for dtype in fmt.dtypes), *[torch.int32] * stochastic]
    coefficients, update = trace(load_update_store, [*map(Input, dtypes), *[SCALAR] * (4 + scalar_count)]).split()
    spans = (1, *(span for fmt in formats for span in fmt.spans))
    return Variant(square_program(grad_dtype, compute_dtype), coefficients, update, spans)


@functools.cache
def measuring_variant(grad_dtype: torch.dtype) -> Variant:
    """Return a variant that updates nothing, for a gradient that only counts towards the norm."""
    coefficients, update = trace(lambda *_: (), [Input(grad_dtype), *[SCALAR] * 3]).split()
    return Variant(square_program(grad_dtype, torch.float32), coefficients, update, (1,))


@functools.cache
def square_program(grad_dtype: torch.dtype, compute_dtype: torch.dtype) -> Program:
    """Return the program that unscales a gradient and squares it in float64.

    The squares of float32 or narrower values cannot overflow there, so their sum is finite exactly when every value is.
    """

    def square(grad: Tensor, fixed_scale: Tensor, dynamic_scale: Tensor) -> Sequence[Tensor]:
        unscaled = (grad.to(compute_dtype) * _unscale(fixed_scale, dynamic_scale)).to(torch.float64)
        return (unscaled * unscaled,)

    return trace(square, [Input(grad_dtype), SCALAR, SCALAR])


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
