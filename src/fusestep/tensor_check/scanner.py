"""Scan many tensors quickly: read the address of each, and notice any change in its metadata.

A step must check every tensor before a kernel gets its address. On small tensors, doing so through Python's accessors
takes longer than the kernels do. So a compiled loop hashes each tensor's dtype, device, sizes, strides, and conjugate
and negative bits into one *fingerprint*. Once a tensor has been fully checked, comparing fingerprints is enough.

The loop reads torch's private C++ objects as well as calling its stable getters. ``native/__init__.py`` lists what it
relies on and the safeguards. On a release of torch where it has not been tested, the Python scan does the work.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusestep._compat.dtensor import placement_of
from fusestep.sharding import shards
from fusestep.tensor_check import python_scan
from fusestep.tensor_check.markers import ABSENT, ASK_PYTHON, UNUSABLE
from fusestep.tensor_check.native import layout, library
from fusestep.tensor_check.native.offsets import dtensor_fields
from fusestep.tensor_check.order import TensorOrder


class Scanner:
    """Scans the same parameters, with their gradients and state, on every step. It keeps only the parameters alive.

    Each scan overwrites three arrays in place, at the positions that ``order`` gives. For a ``DTensor`` the first two
    describe its shard, provided that at least one parameter is a ``DTensor``.

    Attributes:
        addresses: Each tensor's ``data_ptr()``, or ``ABSENT`` for ``None``.
        fingerprints: Each tensor's fingerprint, or ``NONE`` or ``UNUSABLE`` (see ``markers.py``).
        placements: The address of each ``DTensor``'s ``DTensorSpec``, or 0 for a plain tensor.
    """

    def __init__(self, order: TensorOrder) -> None:
        self.order = order
        params, count = order.params, order.count
        self._arrays = arrays = np.zeros((layout.STATE_DICTS + 1, count), dtype=np.int64)
        self.addresses, self.fingerprints = arrays[layout.ADDRESSES], arrays[layout.FINGERPRINTS]
        self.placements = arrays[layout.PLACEMENTS]
        self._sample_dtensor = dtensor = next(filter(shards.is_dtensor, params), None)
        grad_owners = [id(param) if _has_plain_grad(param) else 0 for param in params]
        arrays[layout.OBJECTS].view(np.uint64)[order.gradients] = grad_owners
        arrays[layout.OBJECTS].view(np.uint64)[order.parameters] = list(map(id, params))

        self._native = (
            library.load() if all(param.is_cpu or param.is_cuda for param in map(shards.local, params)) else None
        )
        self._python_scans = python_scan.PythonScan(), python_scan.PythonScan()
        # Build the context, in the order that ``native/layout.py`` gives.
        python_objects = map(id, (None, torch.Tensor, torch.nn.Parameter, dict))
        undefined = self._native.undefined if self._native else 0
        context = [*(array.ctypes.data for array in arrays), *python_objects, len(params), count, undefined]
        context += [0, 0, 0] if dtensor is None or self._native is None else dtensor_fields(dtensor)
        self._context = np.array(context, dtype=np.uint64)
        self._context_address = self._context.ctypes.data

    def scan(self, state: Mapping[torch.Tensor, Any]) -> None:
        """Scan every tensor. ``state`` is the optimizer's ``state``."""
        self.scan_state(state)
        self.scan_gradients(state)

    def scan_gradients(self, state: Mapping[torch.Tensor, Any]) -> None:
        """Scan the gradients and the parameters, and leave the results for the state as they are."""
        if self._native is None:
            self._scan_in_python(0, slice(self.order.state.start), self.order.gradients_and_params())
        elif self._native.scan_gradients(state, self.order.state_keys, self._context_address):
            self._scan_leftovers(state)

    def scan_state(self, state: Mapping[torch.Tensor, Any]) -> None:
        """Scan the state, and leave the results for the gradients and the parameters as they are."""
        if self._native is None:
            return self._scan_in_python(1, self.order.state, self.order.state_objects(state))
        leftovers = self._native.scan_state(state, self.order.state_keys, self._context_address)
        if leftovers < 0:  # ``state`` lacks a parameter, or has them in another order
            ordered = {param: state.get(param) for param in self.order.params}
            leftovers = self._native.scan_state(ordered, self.order.state_keys, self._context_address)
        if leftovers:
            self._scan_leftovers(state)

    def _scan_in_python(self, half: int, positions: slice, objects: list[Any]) -> None:
        self._python_scans[half](
            self._shards(positions, objects), self.addresses[positions], self.fingerprints[positions]
        )

    def _scan_leftovers(self, state: Mapping[torch.Tensor, Any]) -> None:
        """Scan the objects that the native scan has marked ``ASK_PYTHON``."""
        for index in (self.fingerprints == ASK_PYTHON).nonzero()[0].tolist():
            (item,) = self._shards(slice(index, index + 1), [self.order.object_at(index, state)])
            self.addresses[index], self.fingerprints[index] = python_scan.scan_tensor(item)

    def _shards(self, positions: slice, objects: list[Any]) -> list[Any]:
        """Return the objects with each ``DTensor`` replaced by its shard, and note how those are placed."""
        if self._sample_dtensor is None:
            return objects
        self.placements[positions] = [id(placement_of(item)) if shards.is_dtensor(item) else 0 for item in objects]
        return list(map(shards.local, objects))

    def first_scan(self, state: Mapping[torch.Tensor, Any]) -> None:
        """Scan, and compare the addresses with ``data_ptr()``. If any differs, warn and switch to the Python scan."""
        self.scan(state)
        usable = (self.fingerprints != UNUSABLE).tolist()
        scanned = itertools.compress(zip(self.addresses.tolist(), self.tensors(state), strict=True), usable)
        if self._native and any(address != (ABSENT if item is None else item.data_ptr()) for address, item in scanned):
            library.warn_of_python_scan()
            self._native = None
            self.scan(state)

    def tensors(self, state: Mapping[torch.Tensor, Any]) -> list[Any]:
        """Return the objects whose addresses a scan gives, with each ``DTensor`` replaced by its shard."""
        objects = self.order.objects(state)
        return objects if self._sample_dtensor is None else list(map(shards.local, objects))


def same_items(actual: Sequence[Any], expected: list[Any]) -> bool:
    """Return whether two sequences hold the very same objects in the same order. Long lists are compared natively."""
    if len(actual) != len(expected):
        return False
    if len(expected) > 16 and type(actual) is list and (native := library.load()):
        return bool(native.same_items(actual, expected, 0))
    return all(map(operator.is_, actual, expected))


def _has_plain_grad(param: torch.Tensor) -> bool:
    """Return whether ``param.grad`` is the field that the native scan reads. A subclass can override it."""
    cls: Any = type(param)
    transparent = cls is torch.Tensor or cls.__torch_function__ is torch.nn.Parameter.__torch_function__
    return transparent and cls.grad is torch.Tensor.grad
