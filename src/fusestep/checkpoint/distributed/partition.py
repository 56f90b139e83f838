"""Repartition a checkpoint for ranks that each hold only some of the parameters, as in a pipeline or under ZeRO."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.checkpoint.contents import Contents
from fusestep.errors import GroupMismatch
from fusestep.optim.guard import SAVED_FIELDS
from fusestep.optim.state.matching import saved_names


class HeldNames(NamedTuple):
    """The names of the tensors in one rank's model, and of the parameters in its optimizer."""

    model: frozenset[str] = frozenset()
    optimizer: frozenset[str] = frozenset()

    def only_on_others(self, everyone: Sequence[HeldNames]) -> HeldNames:
        """Return the names that some rank in ``everyone`` has and this rank does not."""
        return HeldNames(
            *(frozenset().union(*all_ranks) - here for here, *all_ranks in zip(self, *everyone, strict=True))
        )


def repartition(contents: Contents, others: Sequence[Contents], elsewhere: HeldNames, strict: bool) -> Contents:
    """Return ``contents``, plus the tensors and state that only ``others`` have, minus the names in ``elsewhere``.

    ``others`` are the contents of the other ranks that saved, and ``elsewhere`` names what only other live ranks hold.
    A name that no live rank has is kept, so that the load refuses it. With ``strict``, a parameter is refused if its
    saved group had other options than the group that it would join.
    """
    sources = [contents, *others]
    changes: dict[str, Any] = {}
    for part in ("model", "omitted", "gradients"):
        if getattr(contents, part) is not None:
            merged: dict[str, Any] = {}
            for source in sources:
                merged |= {name: value for name, value in (getattr(source, part) or {}).items() if name not in merged}
            changes[part] = {name: value for name, value in merged.items() if name not in elsewhere.model}
    for part in ("buffers", "frozen"):
        if getattr(contents, part) is not None:
            changes[part] = list(dict.fromkeys(name for source in sources for name in getattr(source, part) or ()))
    if contents.optimizer is not None and _is_named(contents.optimizer):
        changes |= _merge_optimizers(sources, elsewhere.optimizer, strict)
    return contents.replace(**changes)


def _is_named(saved: Mapping[str, Any]) -> bool:
    return all(len(saved_names(group)) == len(group["params"]) for group in saved["param_groups"])


def _check_options(name: str, group: Mapping[str, Any], saved_group: Mapping[str, Any]) -> None:
    for option in group.keys() & saved_group.keys() - {"params", "param_names", *SAVED_FIELDS}:
        if not isinstance(group[option], Tensor) and repr(group[option]) != repr(saved_group[option]):
            raise GroupMismatch(
                f"{name!r} was saved by a rank with {option}={saved_group[option]!r}, and would join a group with "
                f"{group[option]!r}; load it on ranks that hold the same parameters, or load only the model",
                parameters=[name],
            )


def _merge_optimizers(sources: Sequence[Contents], elsewhere: Collection[str], strict: bool) -> dict[str, Any]:
    """Return the ``optimizer`` and ``shapes`` fields for ``repartition``, or nothing if the first source's can stay.

    Groups are merged by position, and each name takes its state from the first source that has it.
    """
    base = sources[0].optimizer
    assert base is not None
    groups = [{**group, "params": [], "param_names": []} for group in base["param_groups"]]
    state: dict[int, Any] = {}
    shapes: dict[int, Any] = {}
    skipped = set(elsewhere)
    ids: dict[tuple[int, Any], int] = {}
    for index, source in enumerate(sources):
        saved = source.optimizer
        if saved is None or not _is_named(saved) or len(saved["param_groups"]) != len(groups):
            continue
        for group, saved_group in zip(groups, saved["param_groups"], strict=True):
            for key, name in zip(saved_group["params"], saved_names(saved_group), strict=True):
                if name not in skipped:
                    if strict and index:
                        _check_options(name, group, saved_group)
                    new_id = ids.setdefault((index, key), len(ids))
                    group["params"].append(new_id)
                    group["param_names"].append(name)
                    state |= {new_id: saved["state"][key]} if key in saved["state"] else {}
                    shapes |= {new_id: source.shapes[key]} if source.shapes and key in source.shapes else {}
        skipped |= {name for group in groups for name in group["param_names"]}
    base_ids = [key for group in base["param_groups"] for key in group["params"]]
    if list(ids) == [(0, key) for key in dict.fromkeys(base_ids)]:
        return {}
    return {"optimizer": {**base, "state": state, "param_groups": groups}, "shapes": shapes or None}
