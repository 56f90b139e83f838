"""Lay out a checkpoint as the nested dicts that torch's own tools expect of a folder.

torch stores each leaf of a nested state dict under a key, which is the leaf's *path* joined with dots, and keeps the
paths in its metadata. ``dcp.load`` goes by the keys, and ``dcp_to_torch_save`` rebuilds the nesting from the paths.
fusestep's reader needs no paths and no leaves but the tensors, since the index's manifest has all the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import PARTS, Contents
from fusestep.checkpoint.formats.torch_save import without_numpy
from fusestep.optim.state.matching import names_by_id, saved_names

#: The fields of ``Contents`` that torch's tools get to see. Only fusestep could restore the random state.
_FIELDS = (*(part for part in PARTS if part != "random"), "outside", "step", "metric")
_STATE = ("optimizer", "state")
_GROUPS = ("optimizer", "param_groups")
#: The keys of a parameter group that list its parameters.
_MEMBERS = ("params", "param_names")


def leaves(contents: Contents) -> Iterator[tuple[tree.Path, Any]]:
    """Yield each tensor and each other value with its path, in which a string is a dict's key and an int an index.

    The optimizer's parameters go by their names if they have any, as in torch's ``get_state_dict``.
    """
    parts = {name: part for name in _FIELDS if (part := getattr(contents, name)) is not None}
    if contents.optimizer:
        groups, state = contents.optimizer["param_groups"], contents.optimizer["state"]
        names = names_by_id(groups)
        parts["optimizer"] = contents.optimizer | {
            "state": {str(names.get(key, key)): entry for key, entry in state.items()},
            "param_groups": [{**group, "params": saved_names(group) or group["params"]} for group in groups],
        }
    for name, part in parts.items():
        yield from _leaves(part, (name,))


def _leaves(value: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    if isinstance(value, Tensor):
        yield path, value
    elif not _is_split(value, path):
        yield path, _in_plain_types(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    else:
        for position, item in enumerate(value):
            yield from _leaves(item, (*path, position))


def _is_split(value: Any, path: tree.Path) -> bool:
    """Return whether a value is stored item by item. Otherwise it is pickled whole."""
    if isinstance(value, Mapping):
        # Splitting would lose an empty dict, and turn keys such as a scheduler's milestones into strings.
        return bool(value) and (all(isinstance(key, str) for key in value) or _has_tensor(value))
    if isinstance(value, tuple) and path[:2] == _GROUPS:
        return False  # ``dcp.load`` asks for ``betas`` whole, even if they are tensors
    return path == _GROUPS or _has_tensor(value)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) or _has_tensor(item) for item in value)


def _in_plain_types(value: Any) -> Any:
    """Return a copy without the user's classes or NumPy's, which might not pickle, and ``torch.load`` would refuse."""
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor, _: tree.Path) -> str:
        tensors[name := str(len(tensors))] = tensor.detach().cpu()
        return name

    return tree.map_leaves(tree.decode(tree.encode(value, keep), tensors), without_numpy)


class GroupSummary(NamedTuple):
    """One of a rank's parameter groups, as the other ranks need to know it."""

    #: Its options, as text to compare.
    options: str
    names: list[str]


def group_summaries(contents: Contents) -> list[GroupSummary]:
    groups = contents.optimizer["param_groups"] if contents.optimizer else ()
    return [
        GroupSummary(repr({key: value for key, value in group.items() if key not in _MEMBERS}), saved_names(group))
        for group in groups
    ]


def joined_groups(contents: Contents, groups_by_rank: Sequence[Sequence[GroupSummary]]) -> dict[str, list[str]]:
    """Return, by key, the first rank's lists of parameters that other ranks add to, as under ZeRO or in a pipeline.

    A group is joined by those that have its position and its options. The names are put in the model's order.
    """
    order = {name: position for position, name in enumerate(contents.model or ())}
    joined: dict[str, list[str]] = {}
    for position, first in enumerate(groups_by_rank[0]):
        alike = [g for groups in groups_by_rank for g in groups[position : position + 1] if g.options == first.options]
        names = dict.fromkeys(name for group in alike for name in group.names)
        if names.keys() - first.names:
            ordered = sorted(names, key=lambda name: order.get(name, len(order)))
            joined |= {key_of((*_GROUPS, position, member)): ordered for member in _MEMBERS}
    return joined


def merge_paths(keys: Iterable[str], paths_by_rank: Sequence[Mapping[str, tree.Path]]) -> dict[str, tree.Path]:
    """Return a path for each stored key: the first rank's nesting, with whatever the other ranks add to its dicts.

    A key that has no place there, such as another rank's own value of a buffer, stays at the top level.
    """
    candidates = [
        (key, path)
        for rank, paths in enumerate(paths_by_rank)
        for key, path in paths.items()
        if rank == 0 or all(isinstance(step, str) for step in path)
    ]
    candidates.sort(key=lambda item: item[1] == _STATE)  # a rank's empty state gives way to the state of others
    merged: dict[str, tree.Path] = {}
    #: For each path that is taken, the type of the keys below it, or ``None`` for a leaf.
    taken: dict[tree.Path, type | None] = {}
    for key, path in candidates:
        needed = {path[:depth]: type(path[depth]) for depth in range(len(path))} | {path: None}
        fits = all(taken.get(prefix, kind) is kind for prefix, kind in needed.items())
        if fits and key not in merged and key == key_of(path):
            merged[key] = path
            taken |= needed
    return {key: merged.get(key, (key,)) for key in keys}


def key_of(path: tree.Path) -> str:
    return ".".join(map(str, path))
