"""A rule with a matrix stage in its middle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import Storage
from fusestep.compiler.passes import Variant, trace_after, trace_before
from fusestep.rules.orthogonalization import DEFAULTS, Orthogonalization
from fusestep.rules.rule import Rule, Specialization, State


class MatrixRule(Rule):
    """Its function calls the keyword ``orthogonalize`` once, on a value that does not depend on the parameter.

    What comes before the call is one kernel, and what comes after it is another, which may use neither gradient
    nor state. For a tensor that is no matrix, the call changes nothing and the rule is an ordinary one.
    """

    _supplied = ("step", "orthogonalize")
    _options = DEFAULTS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._halves: dict[tuple[Any, ...], tuple[Variant, Variant]] = {}

    def read_options(self, group: Mapping[str, Any], where: str) -> Orthogonalization:
        return Orthogonalization.read({key: group.get(key, default) for key, default in DEFAULTS.items()}, where)

    def halves(
        self,
        specialization: Specialization,
        storage: Storage,
        grad_dtype: torch.dtype,
        source: torch.dtype,
        result: torch.dtype,
    ) -> tuple[Variant, Variant]:
        """The programs on both sides of a stage that takes ``source`` and gives ``result``."""
        key = (specialization, storage, grad_dtype, source, result)
        if key not in self._halves:
            self._halves[key] = (
                trace_before(
                    functools.partial(self._before, specialization),
                    specialization.scalar_count,
                    storage,
                    grad_dtype,
                    source,
                ),
                trace_after(
                    functools.partial(self._after, specialization), specialization.scalar_count, storage, result
                ),
            )
        return self._halves[key]

    def _update(self, specialization: Specialization, *operands: Any, **supplied: Any) -> list[Tensor]:
        supplied.setdefault("orthogonalize", torch.clone)
        return super()._update(specialization, *operands, **supplied)

    def _before(
        self,
        specialization: Specialization,
        grad: Tensor,
        values: Sequence[Tensor],
        step: Tensor,
        scalars: Sequence[Tensor],
    ) -> list[Tensor]:
        given: list[Tensor] = []

        def note(direction: Tensor) -> Tensor:
            given.append(direction)
            return direction.clone()

        values = [torch.zeros_like(grad), *values[:-1]]
        return [*self._update(specialization, grad, values, step, scalars, orthogonalize=note)[1:], *given]

    def _after(
        self,
        specialization: Specialization,
        result: Tensor,
        values: Sequence[Tensor],
        step: Tensor,
        scalars: Sequence[Tensor],
    ) -> list[Tensor]:
        grad, *state = (torch.zeros_like(result) for _ in range(1 + len(specialization.state)))
        return self._update(specialization, grad, [*values, *state], step, scalars, orthogonalize=lambda _: result)[:1]


def matrix_rule(
    *, state: Sequence[str], limits: Mapping[str, tuple[float, float]]
) -> Callable[[Callable[..., Any]], MatrixRule]:
    return lambda function: MatrixRule(function, list(map(State, state)), limits)
