"""Load a state dict into an optimizer: check all of it first, so that a bad one changes nothing."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import pinned
from fusestep.backends.backend import Scalars
from fusestep.errors import (
    AliasPlacement,
    FusestepError,
    FusestepWarning,
    GroupMismatch,
    InvalidState,
    InvalidTensor,
    UnknownParameter,
)
from fusestep.optim.checks import Problems, can_have_state, storage_problem
from fusestep.optim.groups import Groups, distinct_parameters
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.options import GroupSpec, read_group, rule_of
from fusestep.optim.param_rule import check_rule_fits, traits_for
from fusestep.optim.state import packing
from fusestep.optim.state.counters import place_counters, read_count
from fusestep.optim.state.matching import Owner, match, present_owners, unknown_name, warn_of_unknown_name
from fusestep.optim.state.packing import Packed
from fusestep.optim.state.saved_groups import check_switches, in_our_form, merged_group, read_guard_fields
from fusestep.optim.state.saved_values import (
    check_values,
    has_underflowed,
    loses_precision,
    same_numbers,
    warn_of_underflow,
)
from fusestep.optim.state.spec import StateSpec
from fusestep.rules.rule import Rule
from fusestep.rules.state_keys import AVERAGE, CODES, MASTER_KEYS, SEED
from fusestep.rules.torch_format import OPTIMIZER_STATE, format_of
from fusestep.sharding import shards


@dataclass(frozen=True)
class _SavedState:
    """The saved state of one live parameter."""

    name: str
    spec: StateSpec
    count: int
    #: As ``packing.gathered`` gives it.
    entry: Mapping[str, Any]
    #: The keys of the second moments: the state that is never negative, and that the update is divided by.
    divisors: Sequence[str]
    #: Whether the saved entry had a master that cannot be used.
    lost_master: bool


class StateDictLoad:
    """Checks a state dict against a live optimizer, and holds what the optimizer must then take over.

    The constructor raises if anything is wrong. Afterwards ``groups``, ``guard_fields`` and ``states()`` are the new
    values.
    """

    def __init__(self, saved: Any, groups: Groups, default_rule: Rule, memory: MemoryPlan) -> None:
        self._memory = memory
        rules = [rule_of(group, default_rule, index) for index, group in enumerate(groups)]
        entries, saved_groups = in_our_form(*unpack(saved, len(groups)), rules)
        self.groups = [
            merged_group(*pair, i, default_rule) for i, pair in enumerate(zip(groups, saved_groups, strict=True))
        ]
        group_specs = [read_group(group, i, default_rule, Scalars([])) for i, group in enumerate(self.groups)]
        for index, (group, group_spec) in enumerate(zip(groups, group_specs, strict=True)):
            check_switches(read_group(group, index, default_rule, Scalars([])), group_spec, group, index)

        problems = Problems()
        for name, param, index in distinct_parameters(groups):
            check_rule_fits(name, param, group_specs[index], problems, "with the saved options, ")
        problems.raise_any()
        self._group_specs = group_specs
        #: For each group, whether one of our optimizers saved it.
        self._is_ours = ["rule" in group for group in saved_groups]
        #: The saved name that matched nothing, if the state was matched by position for that reason.
        self._unknown_name: str | None = None
        try:
            self._read(entries, groups, saved_groups)
        except FusestepError as error:
            # The model's layers were renamed. torch ignores names, so they must not keep a state dict from loading.
            if (renamed := unknown_name(groups, saved_groups)) is None:
                raise
            try:
                self._read(entries, groups, [{"params": group["params"]} for group in saved_groups])
            except FusestepError:
                raise error from None
            self._unknown_name = renamed

        self.guard_fields = read_guard_fields(saved_groups[0])
        # torch's optimizers keep no total of steps. If one loaded ours, it saved it again without advancing it.
        counts = [self.guard_fields.get("step_count", 0), *(checked.count for checked in self._saved.values())]
        self.guard_fields["step_count"] = max(counts)

    def _read(self, entries: Mapping[Any, Any], groups: Groups, saved_groups: Sequence[Mapping[str, Any]]) -> None:
        """Match each saved entry with its parameters, and check it."""
        owners, problems = match(groups, saved_groups), Problems()
        self._saved: dict[int, _SavedState] = {}
        #: Entries under keys that are no parameters, which torch lets anyone keep in ``optimizer.state``.
        self._others: dict[Any, Any] = {}
        for key, entry in entries.items():
            is_moments = isinstance(entry, Mapping) and not OPTIMIZER_STATE.isdisjoint(packing.gathered(entry))
            if key not in owners and not isinstance(key, int) and not is_moments:
                self._others[key] = entry
                continue
            for owner in present_owners(owners, key, problems):
                self._check_and_keep(owner, entry, problems)
        problems.raise_any()

    def _check_and_keep(self, owner: Owner, entry: Any, problems: Problems) -> None:
        name, param, index = owner
        group_spec, rule = self._group_specs[index], self._group_specs[index].rule
        if not isinstance(entry, Mapping):
            problems.add(InvalidState, name, f"state for '{name}' is a {type(entry).__name__}, not a dict")
            return
        if twice := [key for key in entry if f"{key}{CODES}" in entry and entry[key] is not None]:
            cause = (
                "as torch's set_state_dict leaves it where the storage differs; use fusestep.load or load_state_dict"
            )
            problems.add(InvalidState, name, f"state for '{name}' has '{twice[0]}' both packed and plain, {cause}")
            return
        entry = packing.gathered(entry)
        ours = {"step", SEED, AVERAGE, *MASTER_KEYS, *(state.name for state in rule._per_param)}
        extras = {key: value for key, value in entry.items() if key not in ours}
        foreign = [key for key, value in extras.items() if isinstance(value, Packed)]  # only a rule's state is packed
        foreign += [] if self._is_ours[index] else _foreign_keys(entry, extras, rule)
        if param is not None and foreign:
            reason = f"has '{foreign[0]}', which the rule '{rule.name}' does not keep"
            problems.add(GroupMismatch, name, f"state for '{name}' {reason}; is it another optimizer's?")
            return
        if not (count := _count(name, entry, rule, problems)) and not _has_master(entry):
            if not extras:
                return
            entry = {"step": 0, **extras}  # without the template that the state dict lists for it

        if param is None:
            problems.add(UnknownParameter, name, f"there is state for '{name}', but no such parameter here")
        elif not can_have_state(param):
            problems.add(InvalidTensor, name, f"'{name}' is lazy, meta or not floating-point; make it real first")
        else:
            spec = StateSpec.of(param, group_spec, self.groups[index], self._memory)
            kept = spec.following_edits(entry)
            divisors = [state.name for state in traits_for(param, group_spec).divisors if state.nonnegative]
            checked = _SavedState(name, spec, count, kept, divisors, lost_master=not entry.keys() <= kept.keys())
            _check_entry(checked, group_spec, self.groups[index], problems)
            first = self._saved.setdefault(id(param), checked)
            if name not in problems and first.name not in problems and not _same_state(first, checked):
                tie = f"'{name}' is tied with '{first.name}' here"
                problems.add(AliasPlacement, name, f"{tie}, but they were saved with different states; untie them")

    def states(self) -> dict[Any, Any]:
        """Return the new ``optimizer.state``, in which everything is a copy. Warn of whatever will not be as it was."""
        result: dict[Tensor, dict[str, Any]] = {}
        narrowed = []
        on_host = sum(checked.spec.nbytes for checked in self._saved.values() if checked.spec.offloaded)
        with torch.inference_mode(False), torch.no_grad(), pinned.allocating(on_host):
            for checked in self._saved.values():
                entry = checked.spec.fitted({**checked.entry, "step": checked.count}, share=False)
                if checked.lost_master or loses_precision(checked.entry, entry, checked.spec):
                    narrowed.append(checked.name)
                result[checked.spec.param] = checked.spec.pinned(packing.spread(entry))
            place_counters(result.items())
            warn_of_underflow([checked.name for checked in self._saved.values() if _has_underflowed(checked)])
        if narrowed:
            warnings.warn(
                f"the state of {len(narrowed)} parameters (first '{narrowed[0]}') was saved in another "
                "format and loses precision here, so the run will not continue bit for bit",
                FusestepWarning,
                stacklevel=2,
            )
        warn_of_unknown_name(self._unknown_name)
        return {**result, **copy.deepcopy(self._others)}


def _has_underflowed(checked: _SavedState) -> bool:
    keys = [spec.key for spec in checked.spec.tensors if spec.is_moment and spec.start is not None]
    moments = {key: value for key in keys if isinstance(value := checked.entry.get(key), Tensor)}
    second_moments = [moments.pop(key) for key in checked.divisors if key in moments]
    return bool(second_moments) and all(has_underflowed(moments.values(), second) for second in second_moments)


def _same_state(a: _SavedState, b: _SavedState) -> bool:
    triples = [(a.entry.get(part.key), b.entry.get(part.key), part.template(a.spec.param)) for part in a.spec.tensors]
    same = (x is y or (x is not None and y is not None and same_numbers(x, y, like)) for x, y, like in triples)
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


def _foreign_keys(entry: Mapping[str, Any], extras: Mapping[str, Any], rule: Rule) -> list[str]:
    """Return the keys that show an entry to be another kind of optimizer's, rather than a wrapper's addition.

    Those are the names that optimizers give to their state, and any array that stands in place of the rule's own.
    """
    lacks_own = "step" not in entry and any(state.when is None and state.name not in entry for state in rule._per_param)
    arrays = {key for key, v in extras.items() if isinstance(v, Tensor) and v.ndim}
    return [
        key for key in extras if (key in OPTIMIZER_STATE and extras[key] is not None) or (lacks_own and key in arrays)
    ]


def _count(name: str, entry: Mapping[str, Any], rule: Rule, problems: Problems) -> int:
    """Return how many steps the saved parameter has taken, or 1 for "some" where the state dict does not say."""
    if "step" not in entry:
        return int(any(entry.get(state.name) is not None for state in rule._per_param))
    count = read_count(name, entry["step"], problems)
    if not count and format_of(rule).step is None:
        # torch's optimizer may have loaded our count of 0, and then trained on without advancing it.
        return int(_any_nonzero(entry, [state.name for state in rule._per_param]))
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
    if checked.count and "step" not in checked.entry and format_of(group_spec.rule).step is not None:
        problems.add(InvalidState, name, f"state for '{name}' has no 'step'")
    for state in group_spec.specialization.state_for(checked.spec.param.ndim):
        lack = f"state for '{name}' has no '{state.name}'"
        if checked.entry.get(state.name) is not None or not checked.count:
            continue
        if state.when is None:
            problems.add(GroupMismatch, name, f"{lack}; is it another optimizer's?")
        elif group_spec.rule._value(group, state.when) is True:
            problems.add(InvalidState, name, f"{lack}, which {state.when}=True needs")
    checked.spec.check(name, checked.entry, problems)
    check_values(name, checked.entry, checked.spec.tensors, problems)
