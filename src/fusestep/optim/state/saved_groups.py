"""Check the ``param_groups`` of a state dict against the live groups, and merge their options."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fusestep.errors import (
    GroupMismatch,
    InvalidState,
)
from fusestep.optim.guard import SAVED_FIELDS
from fusestep.optim.options import STORAGE_OPTIONS, GroupSpec, average_options, guard_options, rule_of
from fusestep.optim.state.shared import checked_number
from fusestep.rules.rule import REQUIRED, Rule
from fusestep.rules.torch_format import EXTRA_OPTIONS, format_of
from fusestep.rules.weight_average import DECAY, WARMUP
from fusestep.validation import real_number

#: Keys of a live group that a state dict never overwrites, besides the guard's options.
_LIVE_KEYS = ("params", "param_names", "rule", *STORAGE_OPTIONS)
#: The switch that tells AdamW from Adam. Older releases of torch did not save it.
_DECAY_SWITCH = "decoupled_weight_decay"


def in_our_form(
    entries: Mapping[Any, Any], saved_groups: Sequence[Mapping[str, Any]], rules: Sequence[Rule]
) -> tuple[dict[Any, Any], list[dict[str, Any]]]:
    """Return a copy of a state dict's parts, in which each group that its rule's reference saved is converted."""
    new_entries, groups = dict(entries), [dict(group) for group in saved_groups]
    for group, rule in zip(groups, rules, strict=True):
        if "rule" not in group:
            own = {key: dict(entries[key]) for key in group["params"] if isinstance(entries.get(key), Mapping)}
            format_of(rule).read(group, list(own.values()))
            new_entries |= own
    return new_entries, groups


def merged_group(live: Mapping[str, Any], saved: Mapping[str, Any], index: int, default_rule: Rule) -> dict[str, Any]:
    """Return the live group with the saved options in it. Raise if another kind of optimizer saved them."""
    rule = rule_of(live, default_rule, index)
    # Our state dicts name each group's rule. In torch's, the only sign of the optimizer is the group's keys.
    saved_by = getattr(saved.get("rule"), "name", saved.get("rule"))
    # Older releases of torch lack the switches that came later. As in torch, those are then off.
    switches = {k.name for k in rule.keywords if k.default is False} | {state.when for state in rule.state}
    absent = [k for k in rule.keywords if k.name not in saved and k.name not in (_DECAY_SWITCH, *EXTRA_OPTIONS)]
    missing = [k.name for k in absent if k.name not in switches or k.default is REQUIRED]
    if saved_by != rule.name and (saved_by is not None or missing):
        reason = f"the rule {saved_by!r}" if saved_by else f"an optimizer without {', '.join(missing)}"
        raise GroupMismatch(
            f"group {index} was saved by {reason}, but uses the rule '{rule.name}' here; "
            "load it into the kind of optimizer that saved it"
        )
    if _DECAY_SWITCH in live and saved.get(_DECAY_SWITCH, live[_DECAY_SWITCH]) != live[_DECAY_SWITCH]:
        raise GroupMismatch(
            f"group {index} was saved with {_DECAY_SWITCH}={saved[_DECAY_SWITCH]}, but has {live[_DECAY_SWITCH]} "
            "here; load Adam's state into Adam, and AdamW's into AdamW"
        )
    ignored = {*_LIVE_KEYS, *guard_options(rule), *SAVED_FIELDS}
    values = {key: value for key, value in saved.items() if key not in ignored}
    if average_options(rule) and saved.get(DECAY.name) is not None and WARMUP in live:
        values.setdefault(WARMUP, None)  # a group names the warm-up only if it has one
    if saved_by is None:
        values |= {keyword.name: keyword.default for keyword in absent}
    merged = {**live, **{key: copy_like(value, live.get(key)) for key, value in values.items()}}
    # A reference may lack shared state that it has yet to compute.
    return merged | {s.name: checked_number(s, saved.get(s.name, rule._start(merged, s)), index) for s in rule._shared}


def copy_like(value: Any, live: Any) -> Any:
    """Deep-copy ``value``, putting each tensor on the device of the one that it replaces in ``live``."""
    if isinstance(value, Tensor):
        return value.detach().to(live.device if isinstance(live, Tensor) else value.device, copy=True)
    if isinstance(value, dict) and isinstance(live, dict):
        result = defaultdict(live.default_factory) if isinstance(live, defaultdict) else copy.copy(value)
        for key, item in value.items():
            result[key] = copy_like(item, live.get(key))
        return result
    if type(value) in (list, tuple) and isinstance(live, list | tuple) and len(live) == len(value):
        return type(value)(map(copy_like, value, live))
    return copy.deepcopy(value)


def check_switches(live: GroupSpec, saved: GroupSpec, group: Mapping[str, Any], index: int) -> None:
    """Raise if the saved group differs in a switch that adds state, such as ``amsgrad``.

    Only the constructor sets those. A number that adds state, such as ``momentum``, may be loaded.
    """
    for state in set(live.specialization.state).symmetric_difference(saved.specialization.state):
        if state in live.rule.state and state.when and isinstance(value := live.rule._value(group, state.when), bool):
            raise InvalidState(
                f"group {index} was saved with {state.when}={not value}, but has {value} here; "
                f"build the optimizer with {state.when}={not value}"
            )


def read_guard_fields(saved: Mapping[str, Any]) -> dict[str, float]:
    """Return the step count and the loss scale that the first saved group holds, checked for their ranges."""
    fields = {}
    for key, (low, high) in SAVED_FIELDS.items():
        if key in saved:
            number = real_number(saved[key])
            if number is None or not low <= number <= high:
                raise InvalidState(f"the saved {key} is {saved[key]!r}, outside {low:g} to {high:g}")
            fields[key] = number
    return fields
