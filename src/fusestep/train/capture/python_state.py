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
import os
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusestep import errors
from fusestep._compat.modules import MODULE_HOOKS, MODULE_TABLES, TENSOR_HOOKS, global_module_hooks
from fusestep._compat.optimizer import step_hooks
from fusestep.graph.recorder import tensor_id
from fusestep.optim.fused import FusedOptimizer
from fusestep.tensor_check.scanner import same_items
from fusestep.train.capture.bytecode import Words, methods_reached, words_of

#: How many steps from a variable or a module a walk goes, and the longest container that it looks into.
_DEPTH = 4
_LONGEST = 256
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    *(os.path.dirname(os.path.dirname(torch.__file__)), os.path.dirname(errors.__file__) + os.sep, "<frozen"),
)
_MODULE_KEYS = frozenset(vars(nn.Module())) - {"training"}
_TENSOR_FLAGS = operator.attrgetter("requires_grad", *TENSOR_HOOKS)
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


class Snapshot:
    """One walk. A ``thorough`` one also takes in what the code never names.

    ``words`` are those that earlier walks met. This one is complete if it meets no more.
    """

    def __init__(
        self, function: Callable[..., Any], roots: Mapping[str, Any], words: Words, thorough: bool = False
    ) -> None:
        self.entries: dict[str, Hashable] = {}
        #: Every tensor that can have a gradient, once.
        self.parameters: list[Tensor] = []
        self.optimizers: list[Optimizer] = []
        self.words = words
        self._thorough = thorough
        self._in_module = False
        self._seen: set[int] = set()
        self._views: list[Iterable[Any]] = []
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        #: Calls that give an object, and calls that give a value.
        self._getters: list[Callable[[], Any]] = []
        self._measures: list[Callable[[], Any]] = []

        for label, root in roots.items():
            self._walk(label, root, 0)
        if not isinstance(function, types.FunctionType | types.MethodType | functools.partial):
            self._walk("self", function, 0)
        self._code(function, own=True)
        self._hooks("the global module hooks", global_module_hooks())
        self._snapshot, self._measured = self._objects(), list(map(operator.call, self._measures))

    def holds(self) -> bool:
        try:
            return (
                same_items(self._objects(), self._snapshot)
                and list(map(operator.call, self._measures)) == self._measured
            )
        except ValueError:  # a variable was deleted
            return False

    def difference(self, other: Snapshot) -> str | None:
        """The label of the first value that differs."""
        labels = itertools.chain(self.entries, other.entries)
        return next((label for label in labels if self.entries.get(label) != other.entries.get(label)), None)

    def _objects(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(self._views),
            *map(dict.get, self._tables, self._keys),
            *map(operator.call, self._getters),
            *itertools.chain.from_iterable(map(_TENSOR_FLAGS, self.parameters)),
        ]

    def _code(self, function: Any, own: bool = False) -> None:
        """Walk what a function takes from outside, and gather its words."""
        if isinstance(function, functools.partial):
            self._code(function.func, own)
            self._walk("a partial's arguments", (function.args, function.keywords), 0)
        elif isinstance(function, types.MethodType):
            self._code(function.__func__, own)
            self._walk("self", function.__self__, 0)
        elif isinstance(function, types.FunctionType) and id(function) not in self._seen:
            self._seen.add(id(function))
            # A library's function counts only as a wrapper, such as that of ``torch.autocast``.
            if not (own or _is_users(function.__code__.co_filename)):
                return self._code(getattr(function, "__wrapped__", None))
            words = words_of(function.__code__)
            self.words = self.words.joined(words)
            self._walk(f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__), 0)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if not _is_empty(cell):
                    self._walk(name, self._attribute(cell, "cell_contents"), 0)
            for name in sorted(words.variables & function.__globals__.keys()):
                self._walk(name, self._item(function.__globals__, name), 0)

    def _walk(self, label: str, value: Any, depth: int) -> None:
        while label in self.entries:
            label += "'"
        if (key := value_key(value)) is not None:
            self.entries[label] = key
        elif isinstance(value, Tensor):
            self._tensor(label, value)
        elif isinstance(value, np.ndarray) and value.size <= _LONGEST:
            self.entries[label] = value.shape, value.dtype, value.tobytes()
            self._measures.append(value.tobytes)
        elif isinstance(value, list | tuple | set | frozenset | deque | dict):
            self.entries[label] = type(value), len(value)
            if depth < _DEPTH and len(value) <= _LONGEST:
                self._container(label, value, depth + 1)
            else:
                self._measures.append(value.__len__)
        else:
            self.entries[label] = Same(value)
            if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
                self._code(value)
            elif id(value) not in self._seen and (depth < _DEPTH or isinstance(value, nn.Module)):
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
        if not isinstance(value, tuple | frozenset):
            self._views.append(value.values() if isinstance(value, dict) else value)
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            self._walk(f"{label}[{key!r}]" if value_key(key) else f"{label}[...]", item, depth)

    def _object(self, label: str, thing: Any, depth: int) -> None:
        if isinstance(thing, Optimizer):
            return self._optimizer(label, thing)
        foreign_module = isinstance(thing, types.ModuleType) and not _is_users(getattr(thing, "__file__", None))
        if foreign_module or isinstance(thing, Unwatched) or (isinstance(thing, type) and not _is_users_class(thing)):
            return None
        kind, words = thing if isinstance(thing, type) else type(thing), self.words
        users = [base for base in kind.__mro__ if _is_users_class(base)]
        if users or not isinstance(thing, nn.Module):
            methods, words = methods_reached(kind, words)
            for method in methods:
                self._code(method)
        attributes = getattr(thing, "__dict__", None)
        everything = self._thorough or (self._in_module and _is_configuration(thing))
        if isinstance(thing, nn.Module):
            self._module(label, vars(thing))
        elif type(attributes) is dict:
            self._measures.append(attributes.__len__)
            everything &= not isinstance(thing, types.ModuleType)
            for name in [name for name, value in attributes.items() if everything or words.mention(name, value)]:
                self._walk(f"{label}.{name}", self._item(attributes, name), depth)
        # Slots, and values that the class holds.
        for name, member in [pair for base in users for pair in vars(base).items() if pair[0] in words.read]:
            if isinstance(member, types.MemberDescriptorType) or not (hasattr(member, "__get__") or name[:2] == "__"):
                self._walk(f"{label}.{name}", self._attribute(thing, name), depth)
        return None

    def _module(self, label: str, attributes: dict[str, Any]) -> None:
        self._views.append(attributes.values())
        outer, self._in_module = self._in_module, True
        for name, value in attributes.items():
            if name not in _MODULE_KEYS:
                self._walk(f"{label}.{name}", value, _DEPTH - 2)
        for table in MODULE_TABLES:
            self._views.append(attributes[table].values())
            for name, value in attributes[table].items():
                self._walk(f"{label}.{name}", value, 0)
        self._hooks(f"the hooks of {label}", [attributes[name] for name in MODULE_HOOKS])
        self._in_module = outer

    def _optimizer(self, label: str, optimizer: Optimizer) -> None:
        """A fused step reads its options afresh, so they count only if other code may read them."""
        self.optimizers.append(optimizer)
        fused = isinstance(optimizer, FusedOptimizer)
        groups = self._item(vars(optimizer), "param_groups")
        self._views.append(groups)
        self._hooks(f"the hooks of {label}", step_hooks(optimizer))
        for index, group in enumerate(groups):
            self._views.append(params := self._item(group, "params"))
            for position, param in enumerate(params):
                self._tensor(f"{label}.param_groups[{index}]['params'][{position}]", param)
            if self._thorough or self.words.read & {"param_groups", "learning_rate"}:
                for key in sorted(group.keys() - {"params", "param_names"}):
                    self._walk(f"{label}.param_groups[{index}][{key!r}]", self._item(group, key), _DEPTH - 1)
        if fused:
            limit = self._item(vars(vars(optimizer)["_guard"]), "max_grad_norm")
            named = self._thorough or "max_grad_norm" in self.words.read
            self.entries[f"{label}.max_grad_norm"] = limit if named else limit is None

    def _hooks(self, label: str, tables: list[dict[int, Any]]) -> None:
        self._views += [table.values() for table in tables]
        if any(tables):
            self.entries[label] = tuple(map(tuple, tables))  # ids are never reused
            for hook in [hook for table in tables for hook in table.values()]:
                self._walk(f"one of {label}", hook, 0)

    def _attribute(self, thing: Any, name: str) -> Any:
        self._getters.append(getter := functools.partial(getattr, thing, name, None))
        return getter()

    def _item(self, table: dict[Any, Any], key: Any) -> Any:
        self._tables.append(table)
        self._keys.append(key)
        return table[key]


def _is_users(file: str | None) -> bool:
    """Whether the code is neither installed, nor built in, nor ours."""
    return file is not None and not file.startswith(_LIBRARIES)


def _is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return home is None or kind.__module__ == "__main__" or _is_users(getattr(home, "__file__", None))


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()  # no contents are compared with those of an empty cell


def _is_configuration(thing: Any) -> bool:
    plain = dataclasses.is_dataclass(thing) or isinstance(thing, argparse.Namespace | types.SimpleNamespace)
    return plain or type(thing).__name__.endswith(("Config", "Args"))
