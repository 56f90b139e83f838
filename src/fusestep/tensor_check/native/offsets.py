"""Find where this build of torch keeps the fields that the native scan reads, by searching live tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from fusestep._compat.dtensor import DTENSOR_SLOTS, dtensor_class
from fusestep._compat.tensors import (
    dispatch_bits,
    implementation_address,
    storage_address,
)
from fusestep.tensor_check.native import layout

#: How far into a C++ object to look for a field.
_SEARCHED_BYTES = 256


def read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def wrapper_words(sample: torch.Tensor) -> list[int]:
    """The class, and the words of its objects that hold the local tensor and the placement."""
    kind = dtensor_class()
    words = [read_word(id(sample) + offset) for offset in range(0, kind.__basicsize__, 8)]
    return [id(kind), *(words.index(id(getattr(sample, slot))) for slot in DTENSOR_SLOTS)]


def find_offsets(samples: list[torch.Tensor]) -> layout.Offsets | None:
    """These places are no part of a stable interface, so they are looked up on live tensors."""
    fields, storage = implementation_address, storage_address

    def find(tensors: list[Any], base: Callable[[Any], int], value: Callable[[Any], int], size: int) -> int:
        for offset in range(0, size, 8):
            if all(read_word(base(tensor) + offset) == value(tensor) for tensor in tensors):
                return offset
        raise LookupError

    try:
        first = find(samples, fields, storage, _SEARCHED_BYTES)
        keys = find(samples, fields, dispatch_bits, _SEARCHED_BYTES)

        # The autograd record is the one word that goes from null to a pointer when a gradient is wanted.
        leaf = torch.zeros(1, device="cpu")
        before = {offset: read_word(fields(leaf) + offset) for offset in range(first, keys, 8)}
        leaf.requires_grad_().grad = torch.zeros(1, device="cpu")
        (autograd,) = (offset for offset, word in before.items() if not word and read_word(fields(leaf) + offset) >> 16)

        # Unused bytes of the record may hold an old address that is now the gradient's. Only its own word follows it.
        record, gradients = read_word(fields(leaf) + autograd), [torch.zeros(1, device="cpu") for _ in range(2)]

        def follows(offset: int, gradient: torch.Tensor) -> bool:
            leaf.grad = gradient
            return read_word(record + offset) == fields(gradient)

        following = (offset for offset in range(0, _SEARCHED_BYTES, 8) if all(follows(offset, g) for g in gradients))

        at = layout.Offsets(
            type=find(samples, id, lambda tensor: id(type(tensor)), object.__basicsize__),
            handle=find(samples, id, fields, torch.Tensor.__basicsize__),
            storage=first,
            keys=keys,
            data=find(samples, storage, lambda tensor: tensor.untyped_storage().data_ptr(), _SEARCHED_BYTES),
            size=find(samples, storage, lambda tensor: tensor.untyped_storage().nbytes(), _SEARCHED_BYTES),
            autograd=autograd,
            grad=next(following),
            python=find(samples, fields, id, _SEARCHED_BYTES),
        )
    except (LookupError, ValueError, StopIteration):
        return None
    # A digest stands for a tensor's form only if the form lies in the bytes that it covers.
    shaped = torch.empty(999, device="cpu").as_strided((1, 1, 1, 7, 11), (1, 1, 1, 13, 17), 19)
    covered = {read_word(fields(shaped) + offset) for offset in range(first, keys, 8)}
    return at if at.data < at.size and covered >= {11, 17, 19} else None
