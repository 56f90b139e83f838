"""``Contents``: a checkpoint in memory, independent of its file format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from fusestep.errors import DamagedCheckpoint
from fusestep.optim.state.restore import is_state_dict
from fusestep.rules.state_keys import CODES, MASTER_KEYS, SCALES, SEED
from fusestep.rules.torch_format import OPTIMIZER_STATE
from fusestep.sharding import shards

#: The fields of ``Contents`` that a user saves and restores. The other fields are metadata.
PARTS = ("model", "optimizer", "scheduler", "scaler", "objects", "random", "gradients", "extra")
#: The parts that may differ between the ranks of DDP. So may single objects and buffers.
PER_RANK_PARTS = ("scheduler", "scaler", "random", "gradients", "extra")
#: The key under which an optimizer's state dict holds what its wrappers keep. See ``adapters/wrappers.py``.
WRAPPERS_KEY = "fusestep.wrappers"
#: The key under which ``set_aside`` puts the entries of an optimizer's ``state`` that belong to no parameter.
ASIDE_KEY = "fusestep.aside"


@dataclass(frozen=True)
class Contents:
    """The state dicts and other values of one checkpoint. A part that is absent is ``None``.

    Tied tensors have the same ``tie_key``. The field names are stored in files, so they must not change.
    """

    model: dict[str, Any] | None = None
    optimizer: dict[str, Any] | None = None
    scheduler: Any = None
    scaler: Any = None
    objects: dict[str, Any] | None = None
    random: dict[str, Any] | None = None
    #: A sparse one is a dict of its ``"indices"`` and ``"values"``.
    gradients: dict[str, Tensor | dict[str, Tensor]] | None = None
    extra: Any = None
    step: int | None = None
    metric: float | None = None
    #: The names in ``model`` that are not parameters, if that is known.
    buffers: list[str] | None = None
    #: The names of the parameters that do not require gradients.
    frozen: list[str] | None = None
    #: The shapes of the frozen weights that ``trainable_only`` left out of ``model``. ``None`` without that option.
    omitted: dict[str, list[int]] | None = None
    #: The values of parameters that the optimizer updates and the model does not have.
    outside: dict[str, Tensor] | None = None
    #: The parameters' shapes by id, for an optimizer that is not fusestep's, whose state need not reveal them.
    shapes: dict[Hashable, list[int]] | None = None
    #: The names of the classes that saved ``"optimizer"`` and ``"scheduler"``.
    kinds: dict[str, str] = field(default_factory=dict)
    #: How saved groups map to live ones. ``"saved"``: one to one. ``"any"``: the one saved group applies to every live
    #: group. ``"flat"``: likewise, and its one state holds that of all parameters, end to end.
    grouping: Literal["saved", "any", "flat"] = "saved"
    #: Records of an ``.oam`` file that fusestep does not use, kept so that they can be written again.
    oam: dict[str, bytes] | None = None
    #: For each rank of DDP after the first, the parts, objects and buffers in which it differs from the first.
    #: Empty if the first rank wrote the file alone.
    ranks: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if self.optimizer is not None:
            object.__setattr__(self, "optimizer", set_aside(self.optimizer))

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the ``PARTS`` that are present."""
        return tuple(part for part in PARTS if getattr(self, part) is not None)

    def to_tree(self) -> dict[str, Any]:
        """Return the fields that are not at their defaults, as a dict for ``tree.encode``."""
        values = {name: getattr(self, name) for name in _VALIDATORS}
        values["optimizer"] = self.optimizer and put_back(self.optimizer)
        at_default = {"kinds": not self.kinds, "grouping": self.grouping == "saved"}
        return {name: value for name, value in values.items() if value is not None and not at_default.get(name)}

    @classmethod
    def from_tree(cls, tree: Any) -> Contents:
        """Build contents from a dict that was read from a file, checking the type of each field."""
        if not isinstance(tree, dict):
            raise DamagedCheckpoint("its list of contents is malformed")
        for name, value in tree.items():
            if name not in _VALIDATORS or not _VALIDATORS[name](value):
                raise DamagedCheckpoint(f"its part {name!r} is malformed")
        return cls(**tree)

    def replace(self, **changes: Any) -> Contents:
        return dataclasses.replace(self, **changes)


def tie_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tied tensors: those that are the same view of the same memory."""
    if shards.is_dtensor(tensor):
        return id(tensor)
    try:
        address = tensor.data_ptr()
        view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    except (RuntimeError, ValueError):  # it is sparse or lazy
        return id(tensor)
    return (address, tensor.get_device(), *view) if address else id(tensor)


def is_optimizer_state(value: Any) -> bool:
    """Return whether ``value`` is an optimizer's state dict in torch's layout."""
    if not isinstance(value, dict) or not is_state_dict(value):
        return False
    names = [name for group in value["param_groups"] for name in group.get("param_names", ())]
    groups_are_valid = all(_dict_of(object)(group) for group in value["param_groups"])
    entries = set_aside(value)["state"].values()
    entries_are_valid = all(isinstance(entry, Mapping) for entry in entries) and _has_valid_wrappers(value, entries)
    return groups_are_valid and entries_are_valid and all(isinstance(name, str) for name in names)


def set_aside(saved: dict[str, Any]) -> dict[str, Any]:
    """Move the entries of ``state`` that are no parameter's, such as ``state["count"] = 3``, to ``ASIDE_KEY``.

    torch allows them, with any value. ``Contents`` keeps them aside, so that all of its ``state`` is dicts by id.
    """
    ids = {key for group in saved["param_groups"] for key in group["params"]}
    aside = {
        key: entry
        for key, entry in saved["state"].items()
        if key not in ids and not isinstance(key, int)
        if not isinstance(entry, Mapping) or OPTIMIZER_STATE.isdisjoint(entry)  # moments are a lost parameter's
    }
    if not aside:
        return saved
    state = {key: entry for key, entry in saved["state"].items() if key not in aside}
    return {**saved, "state": state, ASIDE_KEY: aside}


def put_back(saved: dict[str, Any]) -> dict[str, Any]:
    """Invert ``set_aside``."""
    if ASIDE_KEY not in saved:
        return saved
    rest = {key: value for key, value in saved.items() if key != ASIDE_KEY}
    return {**rest, "state": {**saved["state"], **saved[ASIDE_KEY]}}


def added_state(saved: Mapping[str, Any]) -> list[str]:
    """Name what wrappers and users have added to an optimizer's state dict, for a format that has no place for it."""
    own = {"step", SEED, *MASTER_KEYS, *OPTIMIZER_STATE, WRAPPERS_KEY}
    keys = [key for entry in saved["state"].values() for key in entry if not str(key).endswith((CODES, SCALES))]
    keys += [key for key in saved if key not in ("state", "param_groups", ASIDE_KEY)] + [*saved.get(ASIDE_KEY, ())]
    added = [repr(key) for key in dict.fromkeys(keys) if key not in own]
    with_state = {index for entry in saved["state"].values() for index in entry.get(WRAPPERS_KEY, ())}
    for index, record in enumerate(saved.get(WRAPPERS_KEY, ())):
        if index in with_state or any(record[part] for part in ("state", "counters", "entries")):
            added.append(f"the state of {record['kind']}")
    return added


def _has_valid_wrappers(saved: Mapping[str, Any], entries: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether everything under ``WRAPPERS_KEY`` and ``ASIDE_KEY``, if there is any, has the right types."""
    records = saved.get(WRAPPERS_KEY, [])
    if not isinstance(records, list) or not all(map(_is_wrapper_record, records)):
        return False
    by_wrapper = [entry.get(WRAPPERS_KEY, {}) for entry in entries]
    indices_are_valid = all(isinstance(item, dict) and item.keys() <= set(range(len(records))) for item in by_wrapper)
    return indices_are_valid and isinstance(saved.get(ASIDE_KEY, {}), dict)


def _is_wrapper_record(record: Any) -> bool:
    types = {"kind": str, "state": dict, "groups": dict, "counters": dict, "entries": list}
    if not isinstance(record, dict) or not all(isinstance(record.get(key), kind) for key, kind in types.items()):
        return False
    return (
        all(isinstance(options, dict) for options in record["groups"].values())
        and all(type(name) is str and type(value) in (int, float) for name, value in record["counters"].items())
        and all(isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], tuple) for pair in record["entries"])
    )


def _is_rank_difference(value: Any) -> bool:
    """Return whether ``value`` is a valid item of ``Contents.ranks``."""
    if not isinstance(value, dict) or not value.keys() <= {*PER_RANK_PARTS, "objects", "model"}:
        return False
    return all(
        (rank_value is None and part in PER_RANK_PARTS) or _VALIDATORS[part](rank_value)
        for part, rank_value in value.items()
    )


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < 2**63 for size in value)


def _dict_of(value_type: Any) -> Callable[[Any], bool]:
    """Return a predicate for dicts from strings to ``value_type``."""
    return lambda value: (
        isinstance(value, dict) and all(type(k) is str and isinstance(v, value_type) for k, v in value.items())
    )


#: The check that ``from_tree`` applies to each field. ``to_tree`` lists the fields in this order.
_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "step": lambda value: type(value) is int and 0 <= value < 2**63,
    "metric": lambda value: type(value) is float,
    "model": _dict_of(object),
    "optimizer": is_optimizer_state,
    "scheduler": lambda value: True,
    "scaler": lambda value: True,
    "objects": _dict_of(object),
    "random": _dict_of(object),
    "gradients": _dict_of(Tensor | dict),
    "extra": lambda value: True,
    "buffers": _is_names,
    "frozen": _is_names,
    "omitted": lambda value: _dict_of(list)(value) and all(map(_is_sizes, value.values())),
    "outside": _dict_of(Tensor),
    "shapes": lambda value: isinstance(value, dict) and all(map(_is_sizes, value.values())),
    "kinds": _dict_of(str),
    "grouping": lambda value: isinstance(value, str) and value in ("saved", "any", "flat"),
    "oam": _dict_of(bytes),
    "ranks": lambda value: isinstance(value, list) and all(map(_is_rank_difference, value)),
}
