"""The two halves of a call's cache key: the signature of its arguments, and the Python state around it.

The key does not depend on the values inside tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import global_settings
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.scanner import Scanner
from fusestep.train.capture import pytree
from fusestep.train.capture.bytecode import CodeNames
from fusestep.train.capture.numbers import NUMBER_TYPES, SymNumber
from fusestep.train.capture.python_state import Snapshot
from fusestep.train.capture.values import ByIdentity, value_key

_CHANGING = "a number that changes"


class Call:
    """The arguments of one call, flattened into ``leaves``."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves: list[Any] = []
        self.structure = pytree.flatten((args, kwargs) if kwargs else args, self.leaves)
        #: The positions of the leaves that are changing numbers, which a replay takes as inputs.
        self.changing: set[int] = set()
        #: The type of a leaf that cannot be put in a key, if there is one. Such a call runs eagerly.
        self.unsupported_arg: Any = None

    def signature(self, seen_numbers: dict[Hashable, dict[int, Any]]) -> Hashable:
        """Return the arguments' half of the cache key, and fill in ``changing`` and ``unsupported_arg``.

        ``seen_numbers`` holds the numbers of earlier calls, and is updated. A number is a constant, and its value part
        of the signature, until it is seen to change.
        """
        leaf_keys: list[Any] = []
        first_position: dict[int, int] = {}
        for index, leaf in enumerate(self.leaves):
            leaf_type = type(leaf)
            if isinstance(leaf, Tensor):
                strides = leaf.stride() if leaf.layout is torch.strided and not leaf.is_nested else None
                shape = strides is not None and leaf.shape
                # Passing one tensor twice is another case than passing two tensors.
                first_use = first_position.setdefault(id(leaf), index)
                leaf_keys.append(
                    (leaf_type, shape, strides, leaf.dtype, leaf.device, leaf.requires_grad, leaf.is_conj(), first_use)
                )
            elif leaf_type in NUMBER_TYPES and self._has_changed(seen_numbers.setdefault(self.structure, {}), index):
                self.changing.add(index)
                leaf_keys.append((leaf_type, _CHANGING))
            else:
                leaf_keys.append(value_key(leaf) or leaf_type)
                self.unsupported_arg = self.unsupported_arg if leaf_keys[-1] is not leaf_type else leaf_type
        return self.structure, tuple(leaf_keys)

    def _has_changed(self, seen: dict[int, Any], index: int) -> bool:
        """Return whether the number at ``index`` has ever differed from its first value."""
        if seen.get(index) is not _CHANGING and seen.setdefault(index, self.leaves[index]) != self.leaves[index]:
            seen[index] = _CHANGING
        return seen[index] is _CHANGING


class PythonStateWatcher:
    """Watches the model, the optimizer and the variables that the step function names, for the cache key.

    It keeps a ``Snapshot``, and takes a new one only when that is out of date. ``names`` are watched besides those in
    the user's own code.
    """

    def __init__(self, function: Callable[..., Any], roots: Mapping[str, Any], names: CodeNames) -> None:
        self._function = function
        self._roots = dict(roots)
        self._snapshot: Snapshot | None = None
        self._names = names
        #: The label of the last value that was seen to change, such as ``model.training``.
        self.last_change: str | None = None

    @property
    def parameters(self) -> list[Tensor]:
        """The trainable tensors that the last call of ``key`` found."""
        assert self._snapshot is not None
        return self._snapshot.parameters

    def key(self, call: Call) -> Hashable:
        """Return the Python state's half of the cache key.

        It has five parts: the snapshot's entries, the fingerprints (dtype, device, sizes and strides) of the parameters
        and gradients, the parameters' addresses if any is on a GPU, torch's global switches, and what the code may read
        of the attributes that the user has set on tensor arguments.
        """
        if self._snapshot is None or not self._snapshot.is_current():
            self._refresh()
        self._scanner.scan(self._no_state)
        tensors = self._scanner.fingerprints.tobytes(), self._addresses.tobytes()
        return self._entries_key, *tensors, global_settings(), self._argument_attributes(call)

    def _argument_attributes(self, call: Call) -> Hashable:
        tensors = {
            f"argument {i}": leaf for i, leaf in enumerate(call.leaves) if isinstance(leaf, Tensor) and vars(leaf)
        }
        named = {
            f"{label}.{n}": v for label, t in tensors.items() for n, v in vars(t).items() if self._names.mentions(n, v)
        }
        return tuple(Snapshot(None, named, self._names).entries.items()) if named else ()

    def thorough_snapshot(self) -> Snapshot:
        """Return a new snapshot that also has attributes which the code never names, for finding side effects."""
        return self._walk(thorough=True)

    def numbers_reached(self, function: Callable[..., Any], arguments: Any) -> list[SymNumber]:
        """Return the changing numbers that a function inside the step can read, given its arguments."""
        return list(Snapshot(function, {"arguments": arguments}, self._names, thorough=True).numbers.values())

    def add_parameters(self, tensors: list[Tensor]) -> None:
        """Watch trainable tensors that a recording used but the snapshot did not find."""
        self._roots |= {f"a tensor of shape {tuple(t.shape)} at {id(t):#x}": t for t in tensors}
        self._snapshot = None

    def _walk(self, thorough: bool) -> Snapshot:
        """Take snapshots until one meets no new names: a name found late may apply to an object walked earlier."""
        while (snapshot := Snapshot(self._function, self._roots, self._names, thorough)).names != self._names:
            self._names = snapshot.names
        return snapshot

    def _refresh(self) -> None:
        previous, self._snapshot = self._snapshot, self._walk(thorough=False)
        self.last_change = (previous and self._snapshot.first_difference(previous)) or self.last_change
        self._entries_key = _HashedKey(tuple(self._snapshot.entries.items()))
        params = self._snapshot.parameters
        # Only parameters and gradients matter here, but a scanner needs at least one state key for each parameter.
        self._scanner = Scanner(order := TensorOrder(params, [("step",)] * len(params)))
        self._no_state: dict[Tensor, Any] = {param: {} for param in params}
        # A CUDA graph has addresses baked in. On the CPU a replay is given the tensors, so they may move.
        on_gpu = any(param.is_cuda for param in params)
        self._addresses = self._scanner.addresses[order.parameters if on_gpu else slice(0)]


class _HashedKey(ByIdentity):
    """A long tuple that is cheap as a key.

    It is hashed once. Two equal keys share one tuple after their first comparison, and then compare by identity.
    """

    def __init__(self, entries: tuple[Hashable, ...]) -> None:
        super().__init__(entries)
        self._hash = hash(entries)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _HashedKey) or (other._obj is not self._obj and other._obj != self._obj):
            return False
        other._obj = self._obj
        return True
