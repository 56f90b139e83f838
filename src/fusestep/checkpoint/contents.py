"""``Contents``: a checkpoint in memory, independent of its file format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from fusestep.errors import DamagedCheckpoint
from fusestep.optim.state.restore import is_state_dict
from fusestep.sharding import shards

#: The fields of ``Contents`` that a user saves and restores. The other fields are metadata.
PARTS = ("model", "optimizer", "scheduler", "scaler", "objects", "random", "gradients", "extra")
#: The parts that may differ between the ranks of DDP. So may single objects and buffers.
PER_RANK_PARTS = ("scheduler", "scaler", "random", "gradients", "extra")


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
    gradients: dict[str, Tensor] | None = None
    extra: Any = None
    step: int | None = None
    metric: float | None = None
    #: The names in ``model`` that are not parameters, if that is known.
    buffers: list[str] | None = None
    #: The names of the parameters that do not require gradients.
    frozen: list[str] | None = None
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
    ranks: list[dict[str, Any]] | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the ``PARTS`` that are present."""
        return tuple(part for part in PARTS if getattr(self, part) is not None)

    def to_tree(self) -> dict[str, Any]:
        """Return the fields that are not at their defaults, as a dict for ``tree.encode``."""
        values = {name: getattr(self, name) for name in _VALIDATORS}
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
    entries_are_valid = all(isinstance(entry, Mapping) for entry in value["state"].values())
    return groups_are_valid and entries_are_valid and all(isinstance(name, str) for name in names)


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


def _dict_of(value_type: type) -> Callable[[Any], bool]:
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
    "gradients": _dict_of(Tensor),
    "extra": lambda value: True,
    "buffers": _is_names,
    "frozen": _is_names,
    "outside": _dict_of(Tensor),
    "shapes": lambda value: isinstance(value, dict) and all(map(_is_sizes, value.values())),
    "kinds": _dict_of(str),
    "grouping": lambda value: isinstance(value, str) and value in ("saved", "any", "flat"),
    "oam": _dict_of(bytes),
    "ranks": lambda value: isinstance(value, list) and all(map(_is_rank_difference, value)),
}
