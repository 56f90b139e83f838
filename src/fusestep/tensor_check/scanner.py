"""Read the addresses of many tensors, and notice any change in their form, in native code.

A step must look at every tensor before a kernel gets its address. Through Python's accessors that
takes longer than the kernels themselves do on small tensors. So a compiled loop asks torch's stable C
interface instead, and folds dtype, device, sizes and strides into one *fingerprint*. Whoever has fully
checked a tensor once need only compare fingerprints after that.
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
    """Looks at parameters, their gradients and their states again and again. It holds only the parameters.

    A look fills ``addresses`` and ``fingerprints``: first for the gradients, then for the parameters,
    then for each state's tensors under its ``keys``. ``None`` has the address ``ABSENT``. Whatever is
    no strided tensor, or reaches past its storage, has the fingerprint ``UNUSABLE``.

    If any parameter is a ``DTensor``, those words are of each one's local tensor, and ``placements`` has the
    address of the object that says how it is placed, or 0 for a plain tensor.
    """

    def __init__(self, order: TensorOrder) -> None:
        self.order = order
        params, count = order.params, order.count
        self._arrays = arrays = np.zeros((layout.STATE_DICTS + 1, count), dtype=np.int64)
        self.addresses, self.fingerprints = arrays[layout.ADDRESSES], arrays[layout.FINGERPRINTS]
        self.placements = arrays[layout.PLACEMENTS]
        self._sample_dtensor = dtensor = next(filter(shards.is_sharded, params), None)
        grad_owners = [id(param) if _has_plain_grad(param) else 0 for param in params]
        arrays[layout.OBJECTS].view(np.uint64)[order.gradients] = grad_owners
        arrays[layout.OBJECTS].view(np.uint64)[order.parameters] = list(map(id, params))

        self._native = library.load()
        python_objects = map(id, (None, torch.Tensor, torch.nn.Parameter, dict))
        undefined = self._native.undefined if self._native else 0
        context = [*(array.ctypes.data for array in arrays), *python_objects, len(params), count, undefined]
        context += [0, 0, 0] if dtensor is None or self._native is None else dtensor_fields(dtensor)
        self._context = np.array(context, dtype=np.uint64)
        self._context_address = self._context.ctypes.data

    def scan(self, state: Mapping[torch.Tensor, Any]) -> None:
        self.scan_state(state)
        self.scan_gradients(state)

    def scan_gradients(self, state: Mapping[torch.Tensor, Any]) -> None:
        """And at the parameters. The other words stay as they were."""
        if self._native is None:
            self.fingerprints[: self.order.state.start] = ASK_PYTHON
        if self._native is None or self._native.scan_gradients(state, self.order.state_keys, self._context_address):
            self._scan_in_python(state)

    def scan_state(self, state: Mapping[torch.Tensor, Any]) -> None:
        if self._native is None:
            self.fingerprints[self.order.state] = ASK_PYTHON
        else:
            left_for_python = self._native.scan_state(state, self.order.state_keys, self._context_address)
            if left_for_python < 0:
                ordered = {param: state.get(param) for param in self.order.params}
                left_for_python = self._native.scan_state(ordered, self.order.state_keys, self._context_address)
            if not left_for_python:
                return
        self._scan_in_python(state)

    def _scan_in_python(self, state: Mapping[torch.Tensor, Any]) -> None:
        objects = self.order.objects(state)
        for index in np.flatnonzero(self.fingerprints == ASK_PYTHON).tolist():
            item = objects[index]
            if self._sample_dtensor is not None:
                self.placements[index] = id(placement_of(item)) if shards.is_sharded(item) else 0
                item = shards.local(item)
            self.addresses[index], self.fingerprints[index] = python_scan.scan_tensor(item)

    def first_scan(self, state: Mapping[torch.Tensor, Any]) -> None:
        """A look whose addresses are compared with torch's own answers. If they differ, Python does the looking."""
        self.scan(state)
        usable = (self.fingerprints != UNUSABLE).tolist()
        scanned = itertools.compress(zip(self.addresses.tolist(), self.tensors(state), strict=True), usable)
        if self._native and any(address != (ABSENT if item is None else item.data_ptr()) for address, item in scanned):
            library.warn_of_python_scan()
            self._native = None
            self.scan(state)

    def tensors(self, state: Mapping[torch.Tensor, Any]) -> list[Any]:
        """The objects whose addresses a look gives."""
        objects = self.order.objects(state)
        return objects if self._sample_dtensor is None else list(map(shards.local, objects))


def same_items(actual: Sequence[Any], expected: list[Any]) -> bool:
    """Whether two sequences hold the very same objects."""
    if len(actual) != len(expected):
        return False
    if len(expected) > 16 and type(actual) is list and (native := library.load()):
        return bool(native.same_items(actual, expected, 0))
    return all(map(operator.is_, actual, expected))


def _has_plain_grad(param: torch.Tensor) -> bool:
    """A subclass can make ``grad`` mean something else."""
    cls: Any = type(param)
    transparent = cls is torch.Tensor or cls.__torch_function__ is torch.nn.Parameter.__torch_function__
    return transparent and cls.grad is torch.Tensor.grad
