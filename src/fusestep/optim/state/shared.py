"""State that belongs to the whole optimizer, such as Prodigy's ``d``. Each group of its rule holds it as an option."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusestep.errors import InvalidState
from fusestep.optim.groups import Groups
from fusestep.optim.options import rule_of
from fusestep.rules.rule import Rule, State
from fusestep.validation import real_number


def values_for_new_group(group: Mapping[str, Any], groups: Groups, default_rule: Rule) -> dict[str, Any]:
    """Return the shared state for a group that joins ``groups``: that of one with its rule, or the starting values."""
    rule = rule_of(group, default_rule, None)
    sibling = next((other for other in groups if rule._shared and rule_of(other, default_rule, None) is rule), group)
    return {state.name: sibling.get(state.name, rule._start(group, state)) for state in rule._shared}


def checked_number(state: State, value: Any, index: int) -> float:
    """Return the value that group ``index`` gives for a shared state. Raise if no run can have produced it."""
    number = real_number(value.cpu() if isinstance(value, Tensor) else value)
    if number is None or math.isnan(number) or (state.nonnegative and number < 0):
        raise InvalidState(f"group {index} has {state.name}={value!r}, which is no value of that state")
    if math.isinf(number) and state.start != number:
        raise InvalidState(f"group {index} has an infinite {state.name}; use an earlier checkpoint")
    return number


def saved_values(group: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """Return a group's shared state as Python numbers, for a state dict. This waits for the device."""
    values = {state.name: group[state.name] for state in rule._shared if state.name in group}
    return {name: value.item() if isinstance(value, Tensor) else value for name, value in values.items()}
