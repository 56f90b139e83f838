"""Find the Python state that a step can read, and check quickly whether it has changed.

A walk starts at the model, the optimizer and the variables that the step function names. It notes each value under
a label, such as ``model.0.p``, and the place that holds it. Later calls check only that those places still hold the
same objects, which is much cheaper than walking again.

The walk cannot be complete: it has a limited depth, skips the code of libraries, and sees only names that are
written out in the code. A change that it misses leaves a replay stale until ``audit.py`` notices.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import operator
import pickle
import random
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusestep._compat.launches import is_triton_kernel
from fusestep._compat.modules import MODULE_HOOKS, MODULE_TABLES, TENSOR_HOOKS, global_module_hooks, scripted_attributes
from fusestep._compat.optimizer import step_hooks
from fusestep.graph.recorder import tensor_id
from fusestep.optim.fused import FusedOptimizer
from fusestep.tensor_check.scanner import same_items
from fusestep.train.capture.bytecode import CodeNames, methods_reached, names_in
from fusestep.train.capture.numbers import SymNumber
from fusestep.train.capture.user_code import is_user_class, is_user_file
from fusestep.train.capture.values import ByIdentity, hidden_state, scripted_value, value_key

#: How many attributes or items deep a walk goes from a variable or a module.
_MAX_DEPTH = 8
#: Below an attribute that the code never names, it goes this many fewer. A value there is seldom read, and may be bulk.
_UNNAMED_PENALTY = 4
#: The depth at which a module's plain attributes start.
_MODULE_DEPTH = 2
#: Libraries keep caches on these, so only the attributes that the code names are walked.
_WITH_CACHES = (Tensor, types.FunctionType, types.ModuleType)
#: The longest container or NumPy array whose contents are watched.
_MAX_LENGTH = 256
#: The attributes that ``nn.Module`` keeps for its own bookkeeping.
_MODULE_KEYS = frozenset(vars(nn.Module())) - {"training"}
#: An optimizer's own attributes. A scheduler puts its wrapper of ``step`` among them.
_OPTIMIZER_KEYS = frozenset({"state", "param_groups", "defaults", "step"})
_TENSOR_FLAGS = operator.attrgetter("requires_grad", *TENSOR_HOOKS)


class Unwatched:
    """A base class for objects that the walk does not look into, because their changes do not affect a step."""


class Snapshot:
    """The Python state that one walk found.

    Args:
        function: The step function, if any. Its closure, defaults and globals are walked.
        roots: Other objects to start from, by label.
        names: The names that earlier walks met. If this walk adds to them, it may have skipped attributes, and
            must be repeated.
        thorough: Whether to include attributes that the code never mentions, and the state of random generators and
            iterators.
    """

    def __init__(
        self, function: Callable[..., Any] | None, roots: Mapping[str, Any], names: CodeNames, thorough: bool = False
    ) -> None:
        #: A key for each value that was found, by label.
        self.entries: dict[str, Hashable] = {}
        #: Every leaf tensor that is a parameter or requires gradients, without duplicates.
        self.parameters: list[Tensor] = []
        self.optimizers: list[Optimizer] = []
        #: The changing numbers that were found, by ``id``. There are some only while a step is being recorded.
        self.numbers: dict[int, SymNumber] = {}
        self.names = names
        self._thorough = thorough
        self._in_module = False
        self._seen: set[int] = set()
        #: The least depth at which each object was walked, inside a module or not. A shorter way to it sees more.
        self._depths: dict[tuple[int, bool], int] = {}
        #: Those objects, so that no other takes their ``id``, and the first label of each container.
        self._walked: list[Any] = []
        self._labels: dict[int, str] = {}
        # The places that ``is_current`` reads again. Their contents are compared by identity.
        self._containers: list[Collection[Any]] = []
        self._item_dicts: list[dict[Any, Any]] = []
        self._item_keys: list[Any] = []
        self._object_getters: list[Callable[[], Any]] = []
        #: Getters whose results are compared by equality, such as a length or an array's bytes.
        self._value_getters: list[Callable[[], Any]] = []

        for label, root in roots.items():
            self._walk(label, root, 0)
        if function is not None:
            if not isinstance(function, types.FunctionType | types.MethodType | functools.partial):
                self._walk("self", function, 0)
            self._walk_function(function, is_step=True)
            self._walk_hooks("the global module hooks", global_module_hooks())
        if thorough:
            self.entries["the state of Python's random numbers"] = random.getstate()
            self.entries["the state of NumPy's random numbers"] = pickle.dumps(np.random.get_state(legacy=False))
        self._expected_lengths = list(map(len, self._containers))
        self._expected_objects = self._current_objects()
        self._expected_values = list(map(operator.call, self._value_getters))

    def is_current(self) -> bool:
        """Return whether every place that the walk noted still holds what it held then."""
        try:
            return (
                list(map(len, self._containers)) == self._expected_lengths  # an item may have moved to the next one
                and same_items(self._current_objects(), self._expected_objects)
                and list(map(operator.call, self._value_getters)) == self._expected_values
            )
        except ValueError:  # a variable was deleted
            return False

    def first_difference(self, other: Snapshot) -> str | None:
        """Return the label of the first entry that differs, or ``None``."""
        labels = itertools.chain(self.entries, other.entries)
        return next((label for label in labels if self.entries.get(label) != other.entries.get(label)), None)

    def _current_objects(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(self._containers),
            *map(dict.get, self._item_dicts, self._item_keys),
            *map(operator.call, self._object_getters),
            *itertools.chain.from_iterable(map(_TENSOR_FLAGS, self.parameters)),
        ]

    def _walk_function(self, function: Any, is_step: bool = False) -> None:
        """Walk a function's defaults, closure and globals, and add the names that its code mentions."""
        if isinstance(function, functools.partial):
            self._walk_function(function.func, is_step)
            self._walk("a partial's arguments", (function.args, function.keywords), 0)
        elif isinstance(function, types.MethodType):
            self._walk_function(function.__func__, is_step)
            self._walk("self", function.__self__, 0)
        elif isinstance(function, types.FunctionType) and id(function) not in self._seen:
            self._seen.add(id(function))
            # Skip a library's function, but follow it to any function that it wraps, as ``torch.autocast`` does.
            if not (is_step or is_user_file(function.__code__.co_filename)):
                return self._walk_function(getattr(function, "__wrapped__", None))
            names = names_in(function.__code__)
            self.names = self.names.union(names)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._walk(f"{function.__name__}.{name}", self._watch_attribute(function, name), 0)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if not _is_empty(cell):
                    self._walk(name, self._watch_attribute(cell, "cell_contents"), 0)
            for name in sorted(names.global_names & function.__globals__.keys()):
                self._walk(name, self._watch_item(function.__globals__, name), 0)

    def _walk(self, label: str, value: Any, depth: int) -> None:
        """Add an entry for ``value``, and walk whatever it holds."""
        while label in self.entries:
            label += "'"
        if type(value) is SymNumber:
            self.numbers[id(value)] = value
        elif (key := value_key(value)) is not None:
            self.entries[label] = key
        elif isinstance(value, Tensor):
            self._walk_tensor(label, value, depth)
        elif isinstance(value, np.ndarray) and value.size <= _MAX_LENGTH:
            self.entries[label] = value.shape, value.dtype, value.tobytes()
            self._value_getters.append(value.tobytes)
        elif isinstance(value, list | tuple | set | frozenset | deque | dict | bytearray):
            self.entries[label] = type(value), len(value)
            if len(value) > _MAX_LENGTH or depth >= _MAX_DEPTH:
                self._value_getters.append(value.__len__)
            elif self._goes_into(value, depth):
                self._labels.setdefault(id(value), label)
                self._walk_container(label, value, depth + 1)
            elif value:
                self.entries[label] = self._labels[id(value)]  # it is the very container that has that label
        else:
            self.entries[label] = ByIdentity(value)
            # A built-in method, such as ``rng.random`` or ``table.get``, reads the object that it belongs to.
            if isinstance(value, types.BuiltinMethodType) and _is_near(depth):
                self._walk(f"the owner of {label}", value.__self__, depth + 1)
            if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
                self._walk_function(value)
                self._walk_attributes(label, value, depth)
            elif self._goes_into(value, depth := 0 if isinstance(value, nn.Module) else depth):
                self._walk_object(label, value, depth + 1)

    def _goes_into(self, value: Any, depth: int) -> bool:
        """Return whether to walk what ``value`` holds: unless that is too deep, or was done from no deeper."""
        key = id(value), self._in_module and not isinstance(value, nn.Module | Optimizer)
        if is_new := depth < self._depths.get(key, _MAX_DEPTH):
            self._depths[key] = depth
            self._walked.append(value)
        return is_new

    def _walk_tensor(self, label: str, tensor: Tensor, depth: int = 0) -> None:
        self.entries[label] = tensor_id(tensor)
        self._walk_attributes(label, tensor, depth)
        trainable = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        if trainable and id(tensor) not in self._seen:
            self._seen.add(id(tensor))
            self.parameters.append(tensor)
            requires_grad, *hooks = _TENSOR_FLAGS(tensor)
            self.entries[f"{label}.requires_grad"] = requires_grad
            self._walk_hooks(f"the hooks of {label}", [table for table in hooks if table is not None])

    def _walk_container(self, label: str, value: Any, depth: int) -> None:
        # A subclass's own methods may return copies, or do work, such as importing what a lazy mapping names.
        table: Any = OrderedDict if isinstance(value, OrderedDict) else dict if isinstance(value, dict) else None
        if not isinstance(value, tuple | frozenset):
            self._containers += [table.keys(value), table.values(value)] if table else [value]
        for key, item in list(table.items(value) if table else enumerate(value)):
            self._walk(f"{label}[{key!r}]" if value_key(key) else f"{label}[...]", item, depth)
            if not value_key(key):
                self._walk(f"a key of {label}", key, _MAX_DEPTH - 1)
        self._walk_named(label, value, depth, self.names)  # a subclass may have attributes too

    def _walk_object(self, label: str, obj: Any, depth: int) -> None:
        """Walk the methods and attributes of ``obj`` that the code may use."""
        if isinstance(obj, Optimizer) and "param_groups" in vars(obj):  # a wrapper, such as accelerate's, has none
            return self._walk_optimizer(label, obj)
        library_module = isinstance(obj, types.ModuleType) and not is_user_file(getattr(obj, "__file__", None))
        if self._thorough and _is_near(depth) and (state := hidden_state(obj)) is not None:
            self.entries[f"the state of {label}"] = state
        # A Triton kernel holds caches, and notes on its last launch, such as the configuration that was best for it.
        is_opaque = isinstance(obj, Unwatched) or is_triton_kernel(obj)
        if library_module or is_opaque or (isinstance(obj, type) and not is_user_class(obj)):
            return None
        cls, names = obj if isinstance(obj, type) else type(obj), self.names
        user_classes = [base for base in cls.__mro__ if is_user_class(base)]
        if user_classes or not isinstance(obj, nn.Module):
            methods, names = methods_reached(cls.__mro__, names)
            for method in methods:
                self._walk_function(method)
        if isinstance(obj, torch.jit.ScriptModule):
            self._walk_scripted(label, obj)
        elif isinstance(obj, nn.Module):
            self._walk_module(label, vars(obj))
        else:
            self._walk_named(label, obj, depth, names)
        for base in (base for base in user_classes if id(base) not in self._seen):  # a method may be replaced
            self._seen.add(id(base))
            self._containers.append(vars(base).values())
            self.entries[f"a method of {base.__qualname__} ({id(base):#x})"] = tuple(
                ByIdentity(member) for member in vars(base).values() if hasattr(member, "__get__")
            )
        # Slots and class attributes are not in the instance's ``__dict__``.
        for name, member in [pair for base in user_classes for pair in vars(base).items() if pair[0] in names.read]:
            if isinstance(member, types.MemberDescriptorType) or not (hasattr(member, "__get__") or name[:2] == "__"):
                self._walk(f"{label}.{name}", self._watch_attribute(obj, name), depth)
        return None

    def _walk_attributes(self, label: str, obj: Any, depth: int) -> None:
        """Walk what the user has set on a tensor or a function."""
        if self._goes_into(obj, depth) and not isinstance(obj, types.MethodType):
            self._walk_named(label, obj, depth + 1, self.names)

    def _walk_named(self, label: str, obj: Any, depth: int, names: CodeNames) -> None:
        """Walk those of an object's own attributes that the code may use."""
        if type(attributes := getattr(obj, "__dict__", None)) is not dict:
            return
        takes_all = self._thorough and not isinstance(obj, _WITH_CACHES)
        takes_all |= self._in_module and _is_configuration(obj)
        self._containers.append(attributes.keys())
        for name, value in list(attributes.items()):
            if (is_named := names.mentions(name, value)) or takes_all:
                self._walk(f"{label}.{name}", self._watch_item(attributes, name), _depth_for(is_named, depth))

    def _walk_scripted(self, label: str, module: torch.jit.ScriptModule) -> None:
        """Walk a scripted module, whose attributes are in C++. Each read of one makes a new Python object."""
        for name, getter in scripted_attributes(module).items():
            self._walk(f"{label}.{name}", getter(), 0)
            self._value_getters.append(functools.partial(scripted_value, getter))
        for name, child in module.named_children():
            self._walk(f"{label}.{name}", child, 0)
        self._walk_hooks(f"the hooks of {label}", [getattr(module, name) for name in MODULE_HOOKS])

    def _walk_module(self, label: str, attributes: dict[str, Any]) -> None:
        """Walk all of a module's attributes, parameters, buffers, children and hooks, whether or not they are named."""
        self._containers.append(attributes.values())
        outer, self._in_module = self._in_module, True
        for name, value in attributes.items():
            if name not in _MODULE_KEYS:
                self._walk(f"{label}.{name}", value, _depth_for(self.names.mentions(name, value), _MODULE_DEPTH))
        self._containers.append(attributes["_modules"].keys())
        for table in MODULE_TABLES:
            self._containers.append(attributes[table].values())
            for name, value in attributes[table].items():
                self._walk(f"{label}.{name}", value, 0)
        self._walk_hooks(f"the hooks of {label}", [attributes[name] for name in MODULE_HOOKS])
        self._in_module = outer

    def _walk_optimizer(self, label: str, optimizer: Optimizer) -> None:
        """Walk an optimizer's parameters and hooks.

        A fused step reads its options afresh on each replay, so their values count only if other code may read them.
        """
        self.optimizers.append(optimizer)
        fused = isinstance(optimizer, FusedOptimizer)
        groups = self._watch_item(vars(optimizer), "param_groups")
        self._containers += [groups, vars(optimizer).keys()]
        for name in sorted((self.names.read & vars(optimizer).keys()) - _OPTIMIZER_KEYS):  # what the user has set on it
            if not name.startswith("_"):
                self._walk(f"{label}.{name}", self._watch_item(vars(optimizer), name), _MODULE_DEPTH)
        self._walk_hooks(f"the hooks of {label}", step_hooks(optimizer))
        for index, group in enumerate(groups):
            self._containers.append(params := self._watch_item(group, "params"))
            for position, param in enumerate(params):
                self._walk_tensor(f"{label}.param_groups[{index}]['params'][{position}]", param)
            if self._thorough or self.names.read & {"param_groups", "learning_rate"}:
                for key in sorted(group.keys() - {"params", "param_names"}):
                    self._walk(f"{label}.param_groups[{index}][{key!r}]", self._watch_item(group, key), _MAX_DEPTH - 1)
        if fused:
            for name in ("max_grad_norm", "max_tensor_norm"):
                limit = self._watch_item(vars(vars(optimizer)["_guard"]), name)
                self.entries[f"{label}.{name}"] = limit if self._thorough or name in self.names.read else limit is None

    def _walk_hooks(self, label: str, tables: list[dict[int, Any]]) -> None:
        self._containers += [table.values() for table in tables]
        if any(tables):
            self.entries[label] = tuple(map(tuple, tables))  # the hooks' handle ids, which are never reused
            for hook in [hook for table in tables for hook in table.values()]:
                self._walk(f"one of {label}", hook, 0)

    def _watch_attribute(self, obj: Any, name: str) -> Any:
        """Return the attribute, and note it for ``is_current``."""
        self._object_getters.append(getter := functools.partial(getattr, obj, name, None))
        return getter()

    def _watch_item(self, table: dict[Any, Any], key: Any) -> Any:
        """Return the item, and note it for ``is_current``."""
        self._item_dicts.append(table)
        self._item_keys.append(key)
        return table[key]


def _is_near(depth: int) -> bool:
    """Return whether a value at this depth is close to a variable, with no unnamed attribute on the way to it."""
    return depth <= _UNNAMED_PENALTY


def _depth_for(is_named: bool, depth: int) -> int:
    """Return the depth at which to walk an attribute. Past the first unnamed one, there is no further penalty."""
    return depth if is_named or not _is_near(depth) else depth + _UNNAMED_PENALTY


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()  # comparing with an empty cell never calls the contents' ``__eq__``


def _is_configuration(obj: Any) -> bool:
    """Guess whether ``obj`` holds settings. A library's module may read any of those, in code that is not walked."""
    plain = dataclasses.is_dataclass(obj) or isinstance(obj, argparse.Namespace | types.SimpleNamespace)
    name = type(obj).__name__
    return (plain or name.endswith(("Config", "Args"))) and not name.endswith("CardData")  # a model card collects logs
