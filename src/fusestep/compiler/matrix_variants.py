"""Compile a ``MatrixRule`` into two variants: the code before its call of ``orthogonalize``, and the code after.

Between the two, the matrix lives in a *slot*, which is its place in the workspace where the products are taken.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.compiler.formats import Format, Storage
from fusestep.compiler.passes import Variant, trace_body
from fusestep.compiler.variants import cached_per_rule, call_rule
from fusestep.rules.rule import Rule, Specialization


@cached_per_rule
def compile_before(
    rule: Rule, specialization: Specialization, storage: Storage, grad_dtype: torch.dtype, slot_dtype: torch.dtype
) -> Variant:
    """Return the variant that updates the state, and writes the argument of ``orthogonalize`` to the slot."""
    compute_dtype = storage.weight.compute_dtype
    limit = min(torch.finfo(slot_dtype).max, torch.finfo(compute_dtype).max)

    def store(direction: Tensor) -> tuple[Tensor, ...]:
        # A finite value must not round to infinity.
        return (torch.where(direction.isfinite(), direction.clamp(-limit, limit), direction).to(slot_dtype),)

    def body(grad: Tensor, values: Sequence[Tensor], step: Tensor, scalars: Sequence[Tensor]) -> list[Tensor]:
        directions: list[Tensor] = []

        def record_direction(direction: Tensor) -> Tensor:
            directions.append(direction)
            return direction.clone()

        *state, _slot = values
        _weight, *state = call_rule(
            rule, specialization, grad, [torch.zeros_like(grad), *state], step, scalars, orthogonalize=record_direction
        )
        return [*state, *directions]

    slot = Format(compute_dtype, (slot_dtype,), torch.clone, store)
    return trace_body(body, specialization.scalar_count, grad_dtype, [*storage.state, slot])


@cached_per_rule
def compile_after(rule: Rule, specialization: Specialization, storage: Storage, slot_dtype: torch.dtype) -> Variant:
    """Return the variant that updates the weight. It reads the slot where other variants read the gradient."""

    def body(result: Tensor, weight: Sequence[Tensor], step: Tensor, scalars: Sequence[Tensor]) -> list[Tensor]:
        grad, *state = (torch.zeros_like(result) for _ in range(1 + len(specialization.state)))
        values = [*weight, *state]
        return call_rule(rule, specialization, grad, values, step, scalars, orthogonalize=lambda _: result)[:1]

    return trace_body(body, specialization.scalar_count, slot_dtype, [storage.weight], guarded=False)
