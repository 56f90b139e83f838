"""Match the parameter ids of a state dict with the optimizer's live parameters."""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.errors import AliasPlacement, FusestepWarning, GroupMismatch
from fusestep.optim.checks import Problems, is_lazy_or_meta
from fusestep.optim.groups import Groups, parameter_name
from fusestep.optim.wrappers import unwrapped_names

_names_are_strict = ContextVar("names_are_strict", default=False)


@contextlib.contextmanager
def strict_names() -> Iterator[None]:
    """A context in which a state dict whose names match nothing is refused, instead of being matched by position."""
    token = _names_are_strict.set(True)
    try:
        yield
    finally:
        _names_are_strict.reset(token)


class Owner(NamedTuple):
    """The live parameter that a saved id belongs to. ``param`` is ``None`` if nothing here has the saved name."""

    name: str
    param: Tensor | None
    group: int


def match(groups: Groups, saved_groups: Sequence[Mapping[str, Any]]) -> dict[Hashable, list[Owner]]:
    """Return the owners of each saved id. An id that was saved for tied parameters has several.

    A group is matched by name if it has names on both sides, and otherwise by position.
    """
    live = [
        [Owner(parameter_name(group, index, i), param, index) for i, param in enumerate(group["params"])]
        for index, group in enumerate(groups)
    ]
    known = [owner.name for listed in live for owner in listed]
    renamed = across_wrappers([name for saved in saved_groups for name in saved_names(saved)], known)
    group_of = {owner.name: owner.group for listed in live for owner in listed}
    owners: dict[Hashable, list[Owner]] = defaultdict(list)
    problems = Problems()
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        names = [renamed[name] for name in saved_names(saved)]
        if len(group.get("param_names", ())) == len(live[index]) and len(names) == len(saved["params"]):
            # Names repeat when two models' parameters are chained. Those that do are taken in order.
            waiting: dict[str, deque[Owner]] = defaultdict(deque)
            for owner in live[index]:
                waiting[owner.name].append(owner)
            for key, name in zip(saved["params"], names, strict=True):
                if not waiting[name] and group_of.get(name, index) != index:
                    places = f"was saved in group {index}, but is in group {group_of[name]} here"
                    problems.add(GroupMismatch, name, f"'{name}' {places}; build the optimizer with the same groups")
                owners[key].append(waiting[name].popleft() if waiting[name] else Owner(name, None, index))
        elif len(saved["params"]) == len(live[index]):
            for key, owner in zip(saved["params"], live[index], strict=True):
                owners[key].append(owner)
        else:
            raise GroupMismatch(
                f"group {index} was saved with {len(saved['params'])} parameters, but has {len(live[index])} "
                "here; build the optimizer with the same groups"
            )
    problems.raise_any()
    return dict(owners)


def unknown_name(groups: Groups, saved_groups: Sequence[Mapping[str, Any]]) -> str | None:
    """Return a saved name that no parameter here has, if that is a reason to match by position instead.

    It is none if the names are the ids, as in distributed checkpointing, since their order then means nothing.
    """
    if _names_are_strict.get() or any(isinstance(key, str) for saved in saved_groups for key in saved["params"]):
        return None
    live = {str(name): None for group in groups for name in group.get("param_names", ())}
    renamed = across_wrappers([name for saved in saved_groups for name in saved_names(saved)], live)
    return next((name for name, spelling in renamed.items() if live and spelling not in live), None)


def warn_of_unknown_name(name: str | None) -> None:
    """Warn that a state dict was matched by position, if ``unknown_name`` gave a name and that was done."""
    if name is not None:
        warnings.warn(
            f"no parameter here has the saved name '{name}', so the state was matched by position, as torch does. "
            "That is right only if the parameters are in the same order",
            FusestepWarning,
            stacklevel=3,
        )


def present_owners(owners: Mapping[Hashable, list[Owner]], key: Hashable, problems: Problems) -> list[Owner]:
    """Return the live parameters that get the state saved under ``key``, or else one owner with no parameter."""
    listed = owners.get(key, [Owner(str(key), None, 0)])
    # One name of a tie is enough, as ``named_parameters`` gives only the first.
    present = [owner for owner in listed if owner.param is not None] or listed[:1]
    if len({(p.shape, p.device) for _, p, _ in present if p is not None and not is_lazy_or_meta(p)}) > 1:
        for name, _, _ in present:
            tie = f"was saved tied with {', '.join(repr(other.name) for other in present if other.name != name)}"
            problems.add(AliasPlacement, name, f"'{name}' {tie}, but differs in shape or device; tie them")
    return present


def across_wrappers(saved: Collection[str], live: Collection[str]) -> dict[str, str]:
    """Map each saved name to its live spelling, whatever prefixes model wrappers added on either side.

    The names stay as they are unless dropping the prefixes makes more of them match.
    """
    known = set(live)
    spelling = dict(zip(unwrapped_names(live)[-1], live, strict=True))
    renamed = {name: spelling.get(plain, name) for name, plain in zip(saved, unwrapped_names(saved)[-1], strict=True)}
    if sum(name in known for name in saved) >= sum(renamed[name] in known for name in saved):
        return {name: name for name in saved}
    return renamed


def names_by_id(saved_groups: Sequence[Mapping[str, Any]]) -> dict[Hashable, str]:
    """Return the saved name of each parameter id that has one."""
    return {key: name for saved in saved_groups for key, name in zip(saved["params"], saved_names(saved), strict=False)}


def saved_names(saved: Mapping[str, Any]) -> list[str]:
    """Return the names of a saved group's parameters, in order, or nothing if it has none.

    Distributed checkpointing uses the names as ids, and leaves ``param_names`` in another order, so such ids win.
    """
    if all(isinstance(key, str) for key in saved["params"]):
        return list(saved["params"])
    return [str(name) for name in saved.get("param_names", ())]
