"""Walk over an optimizer's parameter groups: the name, the group and the position of each parameter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fusestep.errors import InvalidParameter
from fusestep.optim.checks import Problems

Groups = Sequence[Mapping[str, Any]]


def parameter_name(group: Mapping[str, Any], index: int, position: int) -> str:
    """Return the name of a parameter of group ``index``, or ``param_groups[index][position]`` if it has none."""
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return str(names[position])
    return f"param_groups[{index}][{position}]"


def distinct_parameters(groups: Groups) -> Iterator[tuple[str, Tensor, int]]:
    """Yield ``(name, parameter, group index)`` for each parameter, once even if it is tied.

    Raises ``InvalidParameter`` at the end if an entry is not a tensor, or if a parameter is in two groups.
    """
    group_of: dict[int, int] = {}
    problems = Problems()
    for index, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            name = parameter_name(group, index, position)
            if not isinstance(param, Tensor):
                problems.add(InvalidParameter, name, f"'{name}' is a {type(param).__name__}, not a tensor")
            elif id(param) not in group_of:
                group_of[id(param)] = index
                yield name, param, index
            elif group_of[id(param)] != index:
                places = f"is in groups {group_of[id(param)]} and {index}"
                problems.add(InvalidParameter, name, f"parameter '{name}' {places}; keep it in one")
    problems.raise_any()


def positions(groups: Groups) -> dict[int, int]:
    """Map the ``id`` of each parameter to its first position, counted over all groups.

    That position is the parameter's key in a state dict, and its first seed for stochastic rounding.
    """
    first_positions: dict[int, int] = {}
    for position, param in enumerate(param for group in groups for param in group["params"]):
        first_positions.setdefault(id(param), position)
    return first_positions


class ParamIndex:
    """Finds a parameter's group in constant time, although users edit ``param_groups`` without telling anyone.

    Each answer is checked against the groups, and the index is built again if it was wrong.
    """

    def __init__(self) -> None:
        #: By ``id``: the index of the parameter's group, and its position in that.
        self._places: dict[int, tuple[int, int]] = {}
        self._group_count = 0

    def group_of(self, param: object, groups: Groups) -> int | None:
        """Return the index of the group that has ``param``, or ``None``."""
        if (index := self._lookup(param, groups)) is None:
            self._places, self._group_count = {}, 0
            index = self._lookup(param, groups)
        return index

    def has_any(self, params: Iterable[object], groups: Groups) -> bool:
        """Return whether a group has one of ``params``. This may miss one that the user put there by hand."""
        return any(self._lookup(param, groups) is not None for param in params)

    def _lookup(self, param: object, groups: Groups) -> int | None:
        for index in range(self._group_count, len(groups)):
            self._places |= {id(other): (index, position) for position, other in enumerate(groups[index]["params"])}
        self._group_count = len(groups)
        index, position = self._places.get(id(param), (len(groups), 0))
        params = groups[index]["params"] if index < len(groups) else ()
        return index if position < len(params) and params[position] is param else None
