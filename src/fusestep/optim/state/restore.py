"""Load a state dict into an optimizer: check all of it first, so that a bad one changes nothing."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.backend import Scalars
from fusestep.errors import (
    AliasPlacement,
    FusestepWarning,
    GroupMismatch,
    InvalidState,
    InvalidTensor,
    UnknownParameter,
)
from fusestep.optim.checks import Problems, can_have_state, storage_problem
from fusestep.optim.groups import Groups, distinct_parameters
from fusestep.optim.guard import SAVED_FIELDS
from fusestep.optim.matrices import check_matrix
from fusestep.optim.options import GUARD_OPTIONS, STORAGE_OPTIONS, GroupSpec, read_group
from fusestep.optim.state import packing
from fusestep.optim.state.counters import place_counters, read_count
from fusestep.optim.state.matching import Owner, match, present_owners
from fusestep.optim.state.packing import Packed
from fusestep.optim.state.saved_values import check_values, loses_precision, same_numbers
from fusestep.optim.state.spec import StateSpec
from fusestep.rules.rule import Rule
from fusestep.rules.state_keys import CODES, MASTER_KEYS, SEED
from fusestep.rules.torch_format import EXTRA_OPTIONS, WITHOUT_STEP
from fusestep.sharding import shards
from fusestep.validation import real_number

#: Keys of a live group that a state dict never overwrites.
_LIVE_KEYS = ("params", "param_names", "rule", *STORAGE_OPTIONS, *GUARD_OPTIONS)
#: The switch that tells AdamW from Adam. Older releases of torch did not save it.
_DECAY_SWITCH = "decoupled_weight_decay"


@dataclass(frozen=True)
class _SavedState:
    """The saved state of one live parameter."""

    name: str
    spec: StateSpec
    count: int
    #: As ``packing.gathered`` gives it.
    entry: Mapping[str, Any]


class StateDictLoad:
    """Checks a state dict against a live optimizer, and holds what the optimizer must then take over.

    The constructor raises if anything is wrong. Afterwards ``groups``, ``guard_fields`` and ``states()`` are the new
    values.
    """

    def __init__(self, saved: Any, groups: Groups, default_rule: Rule) -> None:
        entries, saved_groups = unpack(saved, len(groups))
        self.groups = [
            _merged_group(*pair, i, default_rule) for i, pair in enumerate(zip(groups, saved_groups, strict=True))
        ]
        group_specs = [read_group(group, i, default_rule, Scalars([])) for i, group in enumerate(self.groups)]
        for index, (group, group_spec) in enumerate(zip(groups, group_specs, strict=True)):
            _check_switches(read_group(group, index, default_rule, Scalars([])), group_spec, group, index)

        problems = Problems()
        for name, param, index in distinct_parameters(groups):
            check_matrix(name, param, group_specs[index], problems, "with the saved options, ")
        owners = match(groups, saved_groups)
        self._saved: dict[int, _SavedState] = {}
        for key, entry in entries.items():
            for owner in present_owners(owners, key, problems):
                self._check_and_keep(owner, entry, group_specs[owner.group], problems)
        problems.raise_any()

        self.guard_fields = _guard_fields(saved_groups[0])
        # torch's optimizers keep no total of steps. If one loaded ours, it saved it again without advancing it.
        counts = [self.guard_fields.get("step_count", 0), *(checked.count for checked in self._saved.values())]
        self.guard_fields["step_count"] = max(counts)

    def _check_and_keep(self, owner: Owner, entry: Any, group_spec: GroupSpec, problems: Problems) -> None:
        name, param, index = owner
        if not isinstance(entry, Mapping):
            problems.add(InvalidState, name, f"state for '{name}' is a {type(entry).__name__}, not a dict")
        elif twice := [key for key in entry if f"{key}{CODES}" in entry and entry[key] is not None]:
            cause = (
                "as torch's set_state_dict leaves it where the storage differs; use fusestep.load or load_state_dict"
            )
            problems.add(InvalidState, name, f"state for '{name}' has '{twice[0]}' both packed and plain, {cause}")
        elif param is not None and (foreign := _foreign_keys(packing.gathered(entry), group_spec.rule)):
            reason = f"has '{foreign[0]}', which the rule '{group_spec.rule.name}' does not keep"
            problems.add(GroupMismatch, name, f"state for '{name}' {reason}; is it another optimizer's?")
        elif not (count := _count(name, entry, group_spec.rule, problems)) and not _has_master(entry):
            return
        elif param is None:
            problems.add(UnknownParameter, name, f"there is state for '{name}', but no such parameter here")
        elif not can_have_state(param):
            problems.add(InvalidTensor, name, f"'{name}' is lazy, meta or not floating-point; make it real first")
        else:
            spec = StateSpec.of(param, group_spec, self.groups[index])
            checked = _SavedState(name, spec, count, packing.gathered(entry))
            _check_entry(checked, group_spec, self.groups[index], problems)
            first = self._saved.setdefault(id(param), checked)
            if name not in problems and first.name not in problems and not _same_state(first, checked):
                tie = f"'{name}' is tied with '{first.name}' here"
                problems.add(AliasPlacement, name, f"{tie}, but they were saved with different states; untie them")

    def states(self) -> dict[Tensor, dict[str, Any]]:
        """Return a fitted copy of each parameter's saved state. Warn if any of it loses precision."""
        result: dict[Tensor, dict[str, Any]] = {}
        narrowed = []
        with torch.inference_mode(False), torch.no_grad():
            for checked in self._saved.values():
                entry = checked.spec.fitted({**checked.entry, "step": checked.count}, share=False)
                if loses_precision(checked.entry, entry, checked.spec):
                    narrowed.append(checked.name)
                result[checked.spec.param] = packing.spread(entry)
            place_counters(result.items())
        if narrowed:
            warnings.warn(
                f"the state of {len(narrowed)} parameters (first '{narrowed[0]}') was saved in another "
                "format and loses precision here, so the run will not continue bit for bit",
                FusestepWarning,
                stacklevel=2,
            )
        return result


def _same_state(a: _SavedState, b: _SavedState) -> bool:
    pairs = [(a.entry.get(part.key), b.entry.get(part.key)) for part in a.spec.tensors]
    same = (x is y or (x is not None and y is not None and same_numbers(x, y, a.spec.param)) for x, y in pairs)
    return a.count == b.count and all(same)


def is_state_dict(saved: Any) -> bool:
    """Return whether ``saved`` has the layout of an optimizer's state dict."""
    entries, groups = (saved.get("state"), saved.get("param_groups")) if isinstance(saved, Mapping) else (None, None)
    return isinstance(entries, Mapping) and isinstance(groups, list | tuple) and all(map(_is_group, groups))


def unpack(saved: Any, group_count: int) -> tuple[Mapping[Any, Any], Sequence[Mapping[str, Any]]]:
    """Return the ``state`` and the ``param_groups`` of a state dict. Raise unless it has ``group_count`` groups."""
    if not is_state_dict(saved):
        raise InvalidState("this is no optimizer's state dict: one has 'state', and 'param_groups' that list ids")
    entries, groups = saved["state"], saved["param_groups"]
    if len(groups) != group_count:
        raise GroupMismatch(
            f"the state dict has {len(groups)} parameter groups, but the optimizer has {group_count}; "
            "build the optimizer with the same groups"
        )
    return entries, groups


def _is_group(group: Any) -> bool:
    if not isinstance(group, Mapping) or not isinstance(group.get("param_names", ()), list | tuple):
        return False
    return isinstance(group.get("params"), list | tuple) and all(isinstance(i, int | str) for i in group["params"])


def _merged_group(live: Mapping[str, Any], saved: Mapping[str, Any], index: int, default_rule: Rule) -> dict[str, Any]:
    """Return the live group with the saved options in it. Raise if another kind of optimizer saved them."""
    rule: Rule = live.get("rule", default_rule)
    # Our state dicts name each group's rule. In torch's, the only sign of the optimizer is the group's keys.
    known = [*(keyword.name for keyword in rule.keywords), *rule._options]
    missing = [name for name in known if name not in saved and name not in (_DECAY_SWITCH, *EXTRA_OPTIONS)]
    if saved.get("rule", rule.name) != rule.name or ("rule" not in saved and missing):
        reason = f"the rule {saved['rule']!r}" if "rule" in saved else f"an optimizer without {', '.join(missing)}"
        raise GroupMismatch(
            f"group {index} was saved by {reason}, but uses the rule '{rule.name}' here; "
            "load it into the kind of optimizer that saved it"
        )
    if _DECAY_SWITCH in live and saved.get(_DECAY_SWITCH, live[_DECAY_SWITCH]) != live[_DECAY_SWITCH]:
        raise GroupMismatch(
            f"group {index} was saved with {_DECAY_SWITCH}={saved[_DECAY_SWITCH]}, but has {live[_DECAY_SWITCH]} "
            "here; load Adam's state into Adam, and AdamW's into AdamW"
        )
    values = {key: value for key, value in saved.items() if key not in _LIVE_KEYS and key not in SAVED_FIELDS}
    return {**live, **{key: copy_like(value, live.get(key)) for key, value in values.items()}}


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


def _check_switches(live: GroupSpec, saved: GroupSpec, group: Mapping[str, Any], index: int) -> None:
    """Raise if the saved group differs in a switch that adds state, such as ``amsgrad``.

    Only the constructor sets those. A number that adds state, such as ``momentum``, may be loaded.
    """
    for state in set(live.specialization.state).symmetric_difference(saved.specialization.state):
        if state.when is not None and isinstance(value := live.rule._value(group, state.when), bool):
            raise InvalidState(
                f"group {index} was saved with {state.when}={not value}, but has {value} here; "
                f"build the optimizer with {state.when}={not value}"
            )


def _foreign_keys(entry: Mapping[str, Any], rule: Rule) -> list[str]:
    """Return the keys of the tensors, scalars aside, that the rule does not keep: a sign of another optimizer."""
    known = {"step", SEED, *MASTER_KEYS, *(state.name for state in rule.state)}
    arrays = [key for key, v in entry.items() if isinstance(v, Packed) or (isinstance(v, Tensor) and v.ndim)]
    return [key for key in arrays if key not in known]


def _count(name: str, entry: Mapping[str, Any], rule: Rule, problems: Problems) -> int:
    """Return how many steps the saved parameter has taken, or 1 for "some" where the state dict does not say."""
    if "step" not in entry:
        return int(any(value is not None for value in entry.values()))
    count = read_count(name, entry["step"], problems)
    if not count and rule.name in WITHOUT_STEP:
        # torch's optimizer may have loaded our count of 0, and then trained on without advancing it.
        return int(_any_nonzero(entry, [state.name for state in rule.state]))
    return count


def _has_master(entry: Mapping[str, Any]) -> bool:
    """Return whether the state holds a master, as it can before any step if float32 weights were loaded."""
    return _any_nonzero(entry, MASTER_KEYS)


def _any_nonzero(entry: Mapping[str, Any], keys: Iterable[str]) -> bool:
    values = [shards.local(entry.get(key)) for key in keys]
    return any(isinstance(value, Tensor) and not storage_problem(value) and bool(value.any()) for value in values)


def _check_entry(checked: _SavedState, group_spec: GroupSpec, group: Mapping[str, Any], problems: Problems) -> None:
    """Add to ``problems`` what a parameter's saved state lacks, and what in it cannot be used."""
    name = checked.name
    if "step" not in checked.entry and group_spec.rule.name not in WITHOUT_STEP:
        problems.add(InvalidState, name, f"state for '{name}' has no 'step'")
    for state in group_spec.specialization.state:
        lack = f"state for '{name}' has no '{state.name}'"
        if checked.entry.get(state.name) is not None or not checked.count:
            continue
        if state.when is None:
            problems.add(GroupMismatch, name, f"{lack}; is it another optimizer's?")
        elif group_spec.rule._value(group, state.when) is True:
            problems.add(InvalidState, name, f"{lack}, which {state.when}=True needs")
    checked.spec.check(name, checked.entry, problems)
    check_values(name, checked.entry, checked.spec.tensors, problems)


def _guard_fields(saved: Mapping[str, Any]) -> dict[str, float]:
    """Return the step count and the loss scale that the first saved group holds, checked for their ranges."""
    fields = {}
    for key, (low, high) in SAVED_FIELDS.items():
        if key in saved:
            number = real_number(saved[key])
            if number is None or not low <= number <= high:
                raise InvalidState(f"the saved {key} is {saved[key]!r}, outside {low:g} to {high:g}")
            fields[key] = number
    return fields
