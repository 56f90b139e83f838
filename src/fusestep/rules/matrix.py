"""``MatrixRule``: a rule that, like Muon, orthogonalises a matrix in the middle of its update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusestep.rules.orthogonalization import DEFAULTS, Orthogonalization
from fusestep.rules.rule import Rule, State


class MatrixRule(Rule):
    """A rule whose function takes the keyword ``orthogonalize``, a function that it calls once.

    The code before the call becomes one kernel, and the code after it another. So the argument of the call must not
    depend on the parameter, and the code after it must use neither the gradient nor the state: it would see zeros.
    A tensor that is not a matrix gets one kernel, in which ``orthogonalize`` has its default value.
    """

    _supplied = ("step", "orthogonalize")
    _options = DEFAULTS

    def _read_options(self, group: Mapping[str, Any], where: str) -> Orthogonalization:
        return Orthogonalization.read({key: group.get(key, default) for key, default in DEFAULTS.items()}, where)


def matrix_rule(
    *, state: Sequence[str], limits: Mapping[str, tuple[float, float]]
) -> Callable[[Callable[..., Any]], MatrixRule]:
    """Return a decorator like ``rule``'s that makes a ``MatrixRule``."""
    return lambda function: MatrixRule(function, list(map(State, state)), limits)
