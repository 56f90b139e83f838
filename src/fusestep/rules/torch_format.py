"""Record how torch's state dict for an optimizer differs from ours, for converting between the two.

A rule that differs says so with the decorator ``torch_format``. Rules are looked up by name, because a state dict
may be converted where there is no live optimizer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fusestep.rules.rule import Rule

_R = TypeVar("_R", bound=Rule)

#: The names of the rules for which torch's optimizer keeps no ``step`` in its state.
WITHOUT_STEP: list[str] = []
#: The options that torch's optimizers lack, each with the value at which it changes nothing. One dict serves all
#: rules, because torch copies an optimizer's defaults into all of its groups, those with another rule too.
EXTRA_OPTIONS: dict[str, Any] = {}
#: The names that torch's optimizers and ours give to their state. Any other key of a parameter's state is taken to be
#: that of a wrapper or of the user.
OPTIMIZER_STATE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum", "exp_avg_diff"}
    | {"previous_grad", "exp_inf", "mu_product", "acc_delta", "ax", "prev", "row_var", "col_var", "variance"}
)


def torch_format(*, saves_step: bool, extra_options: Mapping[str, Any]) -> Callable[[_R], _R]:
    """Return a decorator that records a rule in ``WITHOUT_STEP`` and ``EXTRA_OPTIONS``."""

    def record(rule: _R) -> _R:
        if not saves_step:
            WITHOUT_STEP.append(rule.name)
        EXTRA_OPTIONS.update(extra_options)
        return rule

    return record
