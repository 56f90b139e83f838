"""The Python state that a step can see, and a quick proof that it is as it was.

A walk starts at the model, the optimizer and the variables that the function names. It notes each value under a
label, and where it found it. Until one of those places holds another object, the walk's result stands.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import itertools
import operator
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusestep import _torch
from fusestep.graph.recorder import tensor_id
from fusestep.kernels.probe import same_items
from fusestep.optim.fused import FusedOptimizer
from fusestep.train.capture.words import Words, through_methods, words_of

#: How many steps from a variable or a module a walk goes, and the longest container that it looks into.
_DEPTH = 4
_LONGEST = 256
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MODULE_KEYS = frozenset(vars(nn.Module())) - {"training"}
_TENSOR_FLAGS = operator.attrgetter("requires_grad", *_torch.TENSOR_HOOKS)
_VALUES = (type(None), int, str, bytes, enum.Enum, torch.dtype, torch.device, range)


class Unwatched:
    """A base for objects whose changes are no concern of a step."""


class Same:
    """Equal for the very same object, which it keeps alive so that its address is not reused."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __hash__(self) -> int:
        return id(self._thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._thing is self._thing


def value_key(value: Any) -> Any:
    """For an immutable value, something equal exactly when it is. Otherwise ``None``."""
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    return (type(value), value) if isinstance(value, _VALUES) else None


class Sight:
    """One walk. A ``thorough`` one also takes in what the function's code never names."""

    def __init__(self, function: Callable[..., Any], roots: Mapping[str, Any], thorough: bool = False) -> None:
        self.entries: dict[str, Hashable] = {}
        #: Every tensor that can have a gradient, once.
        self.parameters: list[Tensor] = []
        self._thorough = thorough
        self._in_module = False
        self._seen: set[int] = set()
        self._views: list[Iterable[Any]] = []
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._cells: list[types.CellType] = []
        self._words = Words()

        variables = self._variables(function, 0)
        for label, root in [*roots.items(), *variables]:
            self._walk(label, root, 0)
        self._hooks("the global module hooks", _torch.global_module_hooks())
        self._snapshot = self._objects()

    def holds(self) -> bool:
        try:
            return same_items(self._objects(), self._snapshot)
        except ValueError:  # a variable was deleted
            return False

    def difference(self, other: Sight) -> str | None:
        """The label of the first value that differs."""
        labels = itertools.chain(self.entries, other.entries)
        return next((label for label in labels if self.entries.get(label) != other.entries.get(label)), None)

    def _objects(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(self._views),
            *map(dict.get, self._tables, self._keys),
            *[cell.cell_contents for cell in self._cells],
            *itertools.chain.from_iterable(map(_TENSOR_FLAGS, self.parameters)),
        ]

    def _variables(self, function: Any, depth: int) -> list[tuple[str, Any]]:
        """What the function, and the user's functions that it names, take from outside. Gathers their words."""
        if isinstance(function, functools.partial):
            return [
                *self._variables(function.func, depth),
                ("the partial's arguments", (function.args, function.keywords)),
            ]
        if isinstance(function, types.MethodType):
            return [*self._variables(function.__func__, depth), ("self", function.__self__)]
        if not isinstance(function, types.FunctionType):
            return [*self._variables(type(function).__call__, depth), ("self", function)] if not depth else []
        if id(function) in self._seen or depth > _DEPTH:
            return []
        self._seen.add(id(function))
        found = [(f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__))]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                self._cells.append(cell)
                found.append((name, cell.cell_contents))
        # A library's function counts only as a wrapper, such as that of ``torch.autocast``.
        if not depth or not function.__code__.co_filename.startswith(_LIBRARIES):
            words = words_of(function.__code__)
            self._words = self._words.joined(words)
            names = sorted(words.variables & function.__globals__.keys())
            found += [(name, self._item(function.__globals__, name)) for name in names]
        return found + [variable for _, value in found for variable in self._variables(value, depth + 1)]

    def _walk(self, label: str, value: Any, depth: int) -> None:
        while label in self.entries:
            label += "'"
        if (key := value_key(value)) is not None:
            self.entries[label] = key
        elif isinstance(value, Tensor):
            self._tensor(label, value)
        elif isinstance(value, list | tuple | set | frozenset | deque | dict):
            self.entries[label] = type(value), len(value)
            if depth < _DEPTH and len(value) <= _LONGEST:
                self._container(label, value, depth + 1)
        else:
            self.entries[label] = Same(value)
            if id(value) not in self._seen and (depth < _DEPTH or isinstance(value, nn.Module)):
                self._seen.add(id(value))
                self._object(label, value, depth + 1)

    def _tensor(self, label: str, tensor: Tensor) -> None:
        self.entries[label] = tensor_id(tensor)
        trainable = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        if trainable and id(tensor) not in self._seen:
            self._seen.add(id(tensor))
            self.parameters.append(tensor)
            wanted, *hooks = _TENSOR_FLAGS(tensor)
            self.entries[f"{label}.requires_grad"] = wanted
            self._hooks(f"the hooks of {label}", [table for table in hooks if table is not None])

    def _container(self, label: str, value: Any, depth: int) -> None:
        if isinstance(value, dict):
            named = [] if self._thorough else [key for key, item in value.items() if self._words.mention(key, item)]
            self._views += [] if named else [value.values()]
            items = [(key, self._item(value, key)) for key in named] or list(value.items())
        else:
            self._views += [] if isinstance(value, tuple | frozenset) else [value]
            items = list(enumerate(value))
        for key, item in items:
            self._walk(f"{label}[{key!r}]" if value_key(key) else f"{label}[...]", item, depth)

    def _object(self, label: str, thing: Any, depth: int) -> None:
        attributes = getattr(thing, "__dict__", None)
        if type(attributes) is not dict or isinstance(thing, types.ModuleType | types.FunctionType | Unwatched):
            return
        if isinstance(thing, nn.Module):
            self._module(label, attributes)
        elif isinstance(thing, Optimizer):
            self._optimizer(label, thing)
        else:
            everything = self._thorough or (self._in_module and _is_configuration(thing))
            words = self._words if everything else through_methods(type(thing), self._words)
            for name in [name for name, value in attributes.items() if everything or words.mention(name, value)]:
                self._walk(f"{label}.{name}", self._item(attributes, name), depth)

    def _module(self, label: str, attributes: dict[str, Any]) -> None:
        self._views.append(attributes.values())
        outer, self._in_module = self._in_module, True
        for name, value in attributes.items():
            if name not in _MODULE_KEYS:
                self._walk(f"{label}.{name}", value, _DEPTH - 2)
        for table in _torch.MODULE_TABLES:
            self._views.append(attributes[table].values())
            for name, value in attributes[table].items():
                self._walk(f"{label}.{name}", value, 0)
        self._hooks(f"the hooks of {label}", [attributes[name] for name in _torch.MODULE_HOOKS])
        self._in_module = outer

    def _optimizer(self, label: str, optimizer: Optimizer) -> None:
        """A fused step reads its options afresh, so they count only if other code may read them."""
        fused = isinstance(optimizer, FusedOptimizer)
        groups = self._item(vars(optimizer), "param_groups")
        self._views.append(groups)
        self._hooks(f"the hooks of {label}", _torch.step_hooks(optimizer))
        for index, group in enumerate(groups):
            self._views.append(params := self._item(group, "params"))
            for position, param in enumerate(params):
                self._tensor(f"{label}.param_groups[{index}]['params'][{position}]", param)
            if self._thorough or self._words.read & {"param_groups", "learning_rate"}:
                for key in sorted(group.keys() - {"params", "param_names"}):
                    self._walk(f"{label}.param_groups[{index}][{key!r}]", self._item(group, key), _DEPTH - 1)
        if fused:
            limit = self._item(vars(vars(optimizer)["_guard"]), "max_grad_norm")
            named = self._thorough or "max_grad_norm" in self._words.read
            self.entries[f"{label}.max_grad_norm"] = limit if named else limit is None

    def _hooks(self, label: str, tables: list[dict[int, Any]]) -> None:
        self._views += [table.values() for table in tables]
        if any(tables):
            self.entries[label] = tuple(map(tuple, tables))  # ids are never reused

    def _item(self, table: dict[Any, Any], key: Any) -> Any:
        self._tables.append(table)
        self._keys.append(key)
        return table[key]


def _is_configuration(thing: Any) -> bool:
    plain = dataclasses.is_dataclass(thing) or isinstance(thing, argparse.Namespace | types.SimpleNamespace)
    return plain or type(thing).__name__.endswith(("Config", "Args"))
