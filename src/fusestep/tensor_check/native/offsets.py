"""Find where this build of torch keeps the fields that the native scan reads, by searching live tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from fusestep._compat.dtensor import DTENSOR_SLOTS, dtensor_class
from fusestep._compat.tensors import dispatch_bits, implementation_address, storage_address
from fusestep.tensor_check.native import layout

#: How far into a C++ object to look for a field.
_SEARCHED_BYTES = 256


def read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def dtensor_fields(sample: torch.Tensor) -> list[int]:
    """Return the context's last three words: the ``DTensor`` class, and where its shard and its spec lie."""
    cls = dtensor_class()
    words = [read_word(id(sample) + offset) for offset in range(0, cls.__basicsize__, 8)]
    return [id(cls), *(words.index(id(getattr(sample, slot))) for slot in DTENSOR_SLOTS)]


def find_offsets(samples: list[torch.Tensor]) -> layout.Offsets | None:
    """Return the offsets, or ``None`` if one cannot be found.

    The offsets are private to torch and may change with any build. So each is found by searching the objects behind
    live tensors for a value that is known to be there.
    """
    impl, storage = implementation_address, storage_address

    def find(tensors: list[Any], base: Callable[[Any], int], value: Callable[[Any], int], size: int) -> int:
        """Return the first offset from ``base(tensor)`` that holds ``value(tensor)`` for all the tensors."""
        for offset in range(0, size, 8):
            if all(read_word(base(tensor) + offset) == value(tensor) for tensor in tensors):
                return offset
        raise LookupError

    try:
        first = find(samples, impl, storage, _SEARCHED_BYTES)
        last = find(samples, impl, dispatch_bits, _SEARCHED_BYTES)

        # The pointer to the AutogradMeta is the only word that goes from null to an address when a gradient is set.
        leaf = torch.zeros(1, device="cpu")
        before = {offset: read_word(impl(leaf) + offset) for offset in range(first, last, 8)}
        leaf.requires_grad_().grad = torch.zeros(1, device="cpu")
        (autograd,) = (offset for offset, word in before.items() if not word and read_word(impl(leaf) + offset) >> 16)

        # Unused bytes of the AutogradMeta may hold a stale address that happens to be the gradient's. So assign two
        # gradients in turn: only the real field tracks both.
        autograd_meta, gradients = read_word(impl(leaf) + autograd), [torch.zeros(1, device="cpu") for _ in range(2)]

        def tracks_grad(offset: int, gradient: torch.Tensor) -> bool:
            leaf.grad = gradient
            return read_word(autograd_meta + offset) == impl(gradient)

        grad_offsets = (
            offset for offset in range(0, _SEARCHED_BYTES, 8) if all(tracks_grad(offset, g) for g in gradients)
        )

        return layout.Offsets(
            type=find(samples, id, lambda tensor: id(type(tensor)), object.__basicsize__),
            handle=find(samples, id, impl, torch.Tensor.__basicsize__),
            storage=first,
            dispatch_keys=last,
            autograd_meta=autograd,
            grad=next(grad_offsets),
            pyobject=find(samples, impl, id, _SEARCHED_BYTES),
        )
    except (LookupError, ValueError, StopIteration):
        return None
