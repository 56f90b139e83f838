"""Flatten nested lists, tuples, mappings and dataclasses into a hashable structure and a list of leaves."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import Tensor


def flatten(value: Any, leaves: list[Any]) -> Any:
    """Append the leaves of ``value`` to ``leaves``, and return its structure. A leaf's structure is ``None``."""
    cls = type(value)
    if cls is Tensor:
        leaves.append(value)
        return None
    if isinstance(value, list | tuple):
        return cls, None, tuple([flatten(item, leaves) for item in value])
    if (items := _items(value)) is not None:
        return cls, tuple(items), tuple([flatten(item, leaves) for item in items.values()])
    leaves.append(value)
    return None


def leaves_of(value: Any) -> tuple[Any, ...]:
    """Return the leaves of ``value``."""
    found: list[Any] = []
    flatten(value, found)
    return tuple(found)


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    """Build new containers around ``leaves``, undoing ``flatten``.

    If a container cannot be built from its items, its constructor's error is raised.
    """
    if structure is None:
        return next(leaves)
    cls, keys, children = structure
    items = [rebuild(child, leaves) for child in children]
    if keys is None:
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    named = dict(zip(keys, items, strict=True))
    return cls(**named) if hasattr(cls, "__dataclass_fields__") else cls(named)


def replace_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return ``value`` with ``function`` applied to each leaf.

    Unlike ``rebuild``, this copies mappings and dataclasses, so they keep any other attributes that they have.
    """
    if isinstance(value, list | tuple):
        replaced = [replace_leaves(item, function) for item in value]
        return type(value)(*replaced) if hasattr(value, "_fields") else type(value)(replaced)
    if (items := _items(value)) is None:
        return function(value)
    result = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, MutableMapping):
            result[key] = replace_leaves(item, function)
        else:
            object.__setattr__(result, key, replace_leaves(item, function))
    return result


def _items(value: Any) -> MutableMapping[Any, Any] | None:
    if isinstance(value, dict | MutableMapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
