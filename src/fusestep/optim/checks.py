"""Check that a kernel can work on a tensor, and word the error if it cannot.

These checks are thorough and slow. An optimizer runs them when it makes a plan, and on later steps ``tensor_check/``
only proves that nothing has changed. A ``*_problem`` function returns the end of a sentence, such as "is quantized;
dequantize it", or ``None`` if all is well.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fusestep.compiler.formats import EXACT
from fusestep.errors import DeviceMismatch, FusestepError, InvalidTensor, ShapeMismatch
from fusestep.sharding import shards
from fusestep.tensor_check.python_scan import is_strided, missing_bytes, span, spans_meet

_K = TypeVar("_K")


class Problems:
    """Collects the first problem of each parameter, so that one error can name all the parameters at fault."""

    def __init__(self) -> None:
        self._error_class: type[FusestepError] | None = None
        self._messages: dict[str, str] = {}

    def add(self, error_class: type[FusestepError], name: str, message: str) -> None:
        self._error_class = self._error_class or error_class
        self._messages.setdefault(name, message)

    def __bool__(self) -> bool:
        return self._error_class is not None

    def __contains__(self, name: str) -> bool:
        return name in self._messages

    def raise_any(self) -> None:
        """Raise one error that lists the problems, if there are any. It has the class of the first."""
        if self._error_class is not None:
            raise self._error_class._from_messages(self._messages)


def storage_problem(tensor: Tensor) -> str | None:
    """Return why a kernel cannot use this tensor's memory, or ``None`` if it can."""
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet; run a forward pass first"
    if tensor.layout != torch.strided or tensor.is_nested:
        if "sparse" in str(tensor.layout):
            return "is sparse; convert it with to_dense(). Only the gradient of a plain parameter may be sparse, as COO"
        return "is not a dense, strided tensor; convert it with to_dense()"
    if tensor.is_quantized:
        return "is quantized; dequantize it"
    if tensor.is_meta:
        return "is on the meta device; give it real storage first"
    if not is_strided(tensor):
        return f"is a {type(tensor).__name__} with no plain memory of its own; use an ordinary tensor"
    if missing := missing_bytes(tensor):
        state = "too small" if tensor.untyped_storage().nbytes() else "freed"
        return f"has a storage that is {state} ({missing:,} bytes are missing); restore it before the step"
    return None


def _storage_or_dtype_problem(tensor: Tensor) -> str | None:
    """Like ``storage_problem``, but also refuse a dtype that a step cannot compute with."""
    problem = storage_problem(tensor)
    if problem is None and tensor.dtype.to_real() not in EXACT:
        return f"has dtype {tensor.dtype}; use float64, float32, bfloat16, float16 or a complex type"
    return problem


def check_param_and_grad(name: str, param: Tensor, grad: Tensor | None, problems: Problems) -> None:
    """Add to ``problems`` the first thing that is wrong with a parameter or its gradient."""
    if shards.is_dtensor(param) or shards.is_dtensor(grad):
        _check_sharded_pair(name, param, grad, problems)
    elif problem := _storage_or_dtype_problem(param):
        problems.add(InvalidTensor, name, f"parameter '{name}' {problem}")
    elif not is_dense(param) and len(np.unique(_addresses(param))) < param.numel():
        problems.add(InvalidTensor, name, f"parameter '{name}' has elements that share memory; clone it")
    elif grad is None:
        return
    elif problem := _storage_or_dtype_problem(grad._values() if grad.is_sparse else grad):
        problems.add(InvalidTensor, name, f"the gradient of '{name}' {problem}")
    elif grad.is_complex() != param.is_complex():
        problems.add(InvalidTensor, name, f"the gradient of '{name}' is {grad.dtype}, but it is {param.dtype}")
    elif grad.shape != param.shape:
        _add_shape_mismatch(name, param, grad, problems)
    elif grad.device != param.device:
        places = f"is on {grad.device}, but the parameter is on {param.device}"
        problems.add(DeviceMismatch, name, f"the gradient of '{name}' {places}; move them together")


def _check_sharded_pair(name: str, param: Tensor, grad: Tensor | None, problems: Problems) -> None:
    """Check a pair with a ``DTensor`` in it.

    The gradient may have other placements on the same mesh, such as a partial sum, since the step redistributes it.
    """
    if shards.is_partial(param):
        problems.add(InvalidTensor, name, f"parameter '{name}' is a partial sum; replicate or shard it")
    elif grad is not None and shards.local(grad).is_sparse:
        problems.add(InvalidTensor, name, f"the gradient of '{name}' {storage_problem(shards.local(grad))}")
    elif grad is None or (shards.placed_alike(param, grad) and grad.shape == param.shape):
        check_param_and_grad(name, shards.local(param), shards.local(grad), problems)
    elif not (shards.is_dtensor(param) and shards.is_dtensor(grad) and param.device_mesh == grad.device_mesh):
        places = f"is {shards.describe(grad)}, but the parameter is {shards.describe(param)}"
        problems.add(DeviceMismatch, name, f"the gradient of '{name}' {places}; put them on one mesh")
    elif grad.shape != param.shape:
        _add_shape_mismatch(name, param, grad, problems)
    elif problem := _storage_or_dtype_problem(grad_shard := shards.local(grad)):
        problems.add(InvalidTensor, name, f"the gradient of '{name}' {problem}")
    else:  # check the parameter's shard against a stand-in for the redistributed gradient
        check_param_and_grad(
            name, shards.local(param), grad_shard.new_empty(()).expand(shards.local(param).shape), problems
        )


def _add_shape_mismatch(name: str, param: Tensor, grad: Tensor, problems: Problems) -> None:
    shapes = f"has shape {tuple(grad.shape)}, but the parameter has {tuple(param.shape)}"
    problems.add(ShapeMismatch, name, f"the gradient of '{name}' {shapes}; was it resized after backward?")


def check_strict(
    name: str,
    subject: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    reference: tuple[str, Tensor] | None,
    problems: Problems,
) -> None:
    """Check an input of the functional step, which never copies or casts: it must be contiguous and of ``dtypes``.

    A problem is filed under ``name``, and its message calls the tensor ``subject``. ``reference`` is the description
    of another tensor and that tensor, whose shape and device this one must have.
    """
    if not isinstance(tensor, Tensor):
        problems.add(InvalidTensor, name, f"{subject} is a {type(tensor).__name__}, not a tensor")
    elif problem := storage_problem(tensor):
        problems.add(InvalidTensor, name, f"{subject} {problem}")
    elif tensor.dtype not in dtypes:
        problems.add(InvalidTensor, name, f"{subject} has dtype {tensor.dtype}; use {' or '.join(map(str, dtypes))}")
    elif not tensor.is_contiguous() or tensor.is_neg():
        problems.add(InvalidTensor, name, f"{subject} is not contiguous in memory; pass a contiguous copy")
    elif reference is not None and tensor.shape != reference[1].shape:
        shapes = f"has shape {tuple(tensor.shape)}, but {reference[0]} has {tuple(reference[1].shape)}"
        problems.add(ShapeMismatch, name, f"{subject} {shapes}; nothing is broadcast")
    elif reference is not None and tensor.device != reference[1].device:
        places = f"is on {tensor.device}, but {reference[0]} is on {reference[1].device}"
        problems.add(DeviceMismatch, name, f"{subject} {places}; move them together")


def is_dense(tensor: Tensor) -> bool:
    """Return whether the elements fill a span of memory without gaps or overlaps, in any order of axes.

    A lazily conjugated or negated view is not dense, because its memory does not hold its values.
    """
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def dense_strides(param: Tensor) -> tuple[int, ...]:
    """Return the strides with which a kernel sees a parameter, its gradient and its state.

    They are the parameter's own if it is dense, and otherwise those of a contiguous copy.
    """
    if is_dense(param):
        return tuple(param.stride())
    return tuple(torch.empty(param.shape, device="meta").stride())


def has_layout(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Return whether the tensor's memory holds its values at these strides. Axes of size 1 do not matter."""
    if tensor.is_sparse or tensor.is_conj() or tensor.is_neg():
        return False
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(size == 1 or ours == theirs for size, ours, theirs in pairs)


def overlaps(tensors: Sequence[tuple[_K, Tensor]]) -> Iterator[tuple[_K, _K]]:
    """Given ``(label, tensor)`` pairs, yield the labels of each two tensors that share memory."""
    if not spans_meet([tensor.data_ptr() for _, tensor in tensors], [span(tensor) for _, tensor in tensors]):
        return
    spans: dict[torch.device, list[tuple[int, int, int]]] = defaultdict(list)
    for index, (_, tensor) in enumerate(tensors):
        if tensor.numel():
            start = tensor.data_ptr()
            spans[tensor.device].append((start, start + span(tensor), index))
    for device_spans in spans.values():
        open_spans: list[tuple[int, int]] = []
        for start, end, index in sorted(device_spans):
            open_spans = [earlier for earlier in open_spans if earlier[0] > start]
            for _, other in open_spans:
                if _share_memory(tensors[other][1], tensors[index][1]):
                    yield tensors[other][0], tensors[index][0]
            open_spans.append((end, index))


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors whose address ranges meet share a byte. Views with gaps may only interleave."""
    if is_dense(a) and is_dense(b):
        return True
    starts, others = np.sort(_addresses(a)), _addresses(b)
    before = np.searchsorted(starts, others + b.element_size()) - 1
    return bool(((before >= 0) & (starts[before] + a.element_size() > others)).any())


def _addresses(tensor: Tensor) -> np.ndarray:
    """Return the address of every element."""
    offsets = np.zeros(1, dtype=np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = np.add.outer(offsets, np.arange(size, dtype=np.int64) * stride).ravel()
    return tensor.data_ptr() + offsets * tensor.element_size()


def is_lazy_or_meta(tensor: Tensor) -> bool:
    """Return whether the tensor has no values, because it is lazy or on the meta device."""
    return torch.nn.parameter.is_lazy(tensor) or tensor.is_meta


def can_have_state(param: Tensor) -> bool:
    """Return whether the parameter can have optimizer state: it has values, and a dtype that a step supports."""
    return not is_lazy_or_meta(param) and param.dtype.to_real() in EXACT
