"""Turn Python values into keys, which are equal for as long as a value is the same."""

from __future__ import annotations

import enum
import itertools
import operator
import pickle
import random
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.graph.recorder import tensor_id
from fusestep.train.capture import pytree

_IMMUTABLE_TYPES = (type(None), int, str, bytes, enum.Enum, torch.dtype, torch.device, range)


class ByIdentity:
    """A key that compares an object by identity. It keeps the object alive, so that its ``id`` is not reused."""

    def __init__(self, obj: Any) -> None:
        self._obj = obj

    def __hash__(self) -> int:
        return id(self._obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other._obj is self._obj


def value_key(value: Any) -> Any:
    """Return a key that is equal for the same type and value, or ``None`` unless ``value`` is a simple immutable one.

    Floats compare by ``repr``, so NaN equals itself and 0.0 differs from -0.0.
    """
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    return (type(value), value) if isinstance(value, _IMMUTABLE_TYPES) else None


def hidden_state(obj: Any) -> Hashable:
    """Return the state that a random generator or an iterator keeps outside its attributes, or else ``None``."""
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return obj.getstate()
    if isinstance(obj, np.random.Generator | np.random.RandomState):
        return pickle.dumps(obj)
    if isinstance(obj, itertools.count):
        return repr(obj)
    return operator.length_hint(obj) if isinstance(obj, Iterator) and type(obj).__module__ == "builtins" else None


def scripted_value(getter: Callable[[], Any]) -> Any:
    """Read an attribute of a scripted module, and return something that is equal as long as that stays the same."""
    if (key := value_key(value := getter())) is not None:
        return key
    leaves: list[Any] = []
    structure = pytree.flatten(value, leaves)
    return structure, [tensor_id(leaf) if isinstance(leaf, Tensor) else value_key(leaf) for leaf in leaves]
