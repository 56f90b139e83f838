"""Intercept the calls of a rule that is being traced, where a recording of operators would miss or misread them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._compat.dispatch import TorchDispatchMode, without_function_modes
from fusestep.compiler.lowering import HOST_READ, check_operator, rule_error
from fusestep.compiler.samples import SampleShape
from fusestep.errors import FusestepError
from fusestep.graph.recorder import calling_line
from fusestep.rules.functions import global_sum, orthogonalize

_VALUE_READS = {"__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy"}
_LAYOUT_READS = {"stride", "nbytes", "is_contiguous"}
_RANK_READS = {"ndim", "dim", "ndimension"}
_SIZE_READS = {"shape", "size", "numel", "nelement"}

# Custom operators, so that a recording has one operation for each of these calls.
_library = torch.library.Library("fusestep", "FRAGMENT")
_library.define("global_sum(Tensor self) -> Tensor")
_library.impl("global_sum", Tensor.clone, "CompositeExplicitAutograd")
_library.define("call(Tensor self, ScalarType dtype) -> Tensor")
_library.impl("call", lambda tensor, dtype: tensor.to(dtype, copy=True), "CompositeExplicitAutograd")


class RuleMode(TorchFunctionMode):
    """Answers a rule's questions about shapes, and refuses those about values.

    It also rewrites the calls in which torch itself would read a scalar on the host.

    Args:
        shape: The shape of the sample parameter.
        rank: The real parameter's number of axes.
        sizes: The run-time scalars for its number of elements, and then for the size of each axis.
        on_orthogonalize: What to run in place of ``orthogonalize``.
    """

    def __init__(
        self, shape: SampleShape, rank: int, sizes: Sequence[Tensor], on_orthogonalize: Callable[..., Tensor] | None
    ) -> None:
        super().__init__()
        self._shape, self._rank, self._sizes, self._on_orthogonalize = shape, rank, sizes, on_orthogonalize
        #: Whether the rule asked for something that depends on the number of axes.
        self.read_rank = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        elif name == "__set__" and not (func.__self__.__name__ == "data" and _same_memory(*args)):
            raise rule_error(calling_line(), f"assigns to `.{func.__self__.__name__}`; return the new value instead")
        if name in _VALUE_READS:
            raise rule_error(calling_line(), HOST_READ)
        if name in _LAYOUT_READS:
            raise rule_error(calling_line(), f"reads `{name}`, but one kernel serves tensors of every layout")
        if name == "__len__":
            raise rule_error(calling_line(), "takes `len`, which must be a Python int; use shape[0] or numel()")
        if name.removesuffix("_") == "squeeze" and _squeezes_own_axis(*args, **kwargs):
            raise rule_error(
                calling_line(),
                "squeezes axes of the parameter, but one kernel serves tensors of every size. Name the axis that a "
                "reduction kept, as in squeeze(-1)",
            )
        if name in _RANK_READS or name in _SIZE_READS:
            return self._read_shape(name, *args, **kwargs)
        if func is global_sum:
            return torch.ops.fusestep.global_sum(args[0].sum().to(torch.float64))
        if func is orthogonalize and self._on_orthogonalize:
            self.read_rank = True
            return self._on_orthogonalize(*args, **kwargs)
        self.read_rank |= name in ("dot", "matmul")
        try:
            return _call_with_tensors(func, name.removesuffix("_"), args, kwargs)
        except FusestepError:
            raise
        except (IndexError, RuntimeError) as error:
            if isinstance(error, IndexError):
                raise rule_error(calling_line(), too_few_axes(self._rank)) from error
            problem = (
                f"calls `{name}` on tensors that do not fit, for a parameter of shape {self._shape.sizes}: {error}"
            )
            raise rule_error(calling_line(), problem) from error

    def _read_shape(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        """Return a number of axes as an int, and sizes as run-time scalars."""
        shape = tensor.shape[1:] if self._rank == 0 else tensor.shape
        self.read_rank |= name not in ("numel", "nelement")
        if name in _RANK_READS:
            return len(shape)
        if name in ("numel", "nelement"):
            return self._size_of([axis for axes in self._axes(tensor.shape) for axis in axes])
        sizes = _Sizes(map(self._size_of, self._axes(shape)), shape)
        return sizes if dim is None else sizes[dim]

    def _axes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        if (axes := self._shape.axes(shape)) is None:
            raise rule_error(calling_line(), "reads the size of a tensor whose axes are not the parameter's")
        return axes

    def _size_of(self, axes: Sequence[int]) -> Tensor:
        if len(axes) == len(self._shape.sizes):
            return self._sizes[0].clone()
        one = torch.ones((), dtype=torch.float64)
        return functools.reduce(operator.mul, (self._sizes[1 + axis] for axis in axes), one)


class _Sizes(tuple[Tensor, ...]):
    """Stands in for a ``torch.Size``. Two are equal if the samples' sizes are, which means the same axes."""

    _sample: tuple[int, ...]

    def __new__(cls, sizes: Iterable[Tensor], sample: Sequence[int]) -> Self:
        self = super().__new__(cls, sizes)
        self._sample = tuple(sample)
        return self

    def __eq__(self, other: object) -> bool:
        return self._sample == other._sample if isinstance(other, _Sizes) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Sizes(super().__getitem__(index), self._sample[index])
        if not -len(self) <= index < len(self):
            raise rule_error(calling_line(), too_few_axes(len(self)))
        return super().__getitem__(index)

    def numel(self) -> Tensor:
        return functools.reduce(operator.mul, self, torch.ones((), dtype=torch.float64))


class OperatorCheck(TorchDispatchMode):
    """Refuses an operator that cannot be fused before it runs. On the samples it might fail for some other reason."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_operator(str(func), calling_line())
        return func(*args, **(kwargs or {}))


def with_shape_of(template: Tensor, value: Tensor) -> Tensor | None:
    """Return a copy of ``value`` with the shape and dtype of ``template``, or ``None`` if it does not broadcast."""
    with without_function_modes():
        value = value.squeeze() if value.numel() == 1 else value
        sizes = zip(reversed(value.shape), reversed(template.shape), strict=False)
        fits = value.ndim <= template.ndim and all(size in (1, wanted) for size, wanted in sizes)
        return torch.empty_like(template).copy_(value) if fits else None


def too_few_axes(rank: int) -> str:
    """Return the problem of a rule that names an axis which the parameter lacks."""
    return (
        f"uses an axis that a parameter with ndim={rank} does not have. Test `param.ndim` with `if`, or put such "
        "parameters in a group with another rule"
    )


def _call_with_tensors(func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call ``func``, or an equivalent that can be fused.

    Where torch expects a Python number, it would read a scalar's sample value, so tensor operands are used instead.
    """
    factor_keyword = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(name, "")
    if isinstance(kwargs.get(factor_keyword), Tensor) and len(args) > 1:
        args[1] = args[1] * kwargs.pop(factor_keyword)
    elif name in ("clamp", "clip") and any(map(torch.is_tensor, (*args[1:], *kwargs.values()))):
        args[1:] = map(_as_tensor, args[1:])
        kwargs = {key: _as_tensor(value) for key, value in kwargs.items()}
    elif name == "full_like" and len(args) == 2 and isinstance(args[1], Tensor):
        return torch.zeros_like(args[0], **kwargs).copy_(args[1])
    elif name in ("dot", "matmul") and len(args) == 2 and args[0].ndim == args[1].ndim == 1:
        return (args[0] * args[1]).sum()
    elif name in ("matmul", "mm", "bmm") and len(args) == 2 and args[0].shape[-1:] == args[1].shape[-2:-1] == (1,):
        return args[0] * args[1]  # an outer product
    return func(*args, **kwargs)


def _squeezes_own_axis(tensor: Tensor, dim: int | Sequence[int] | None = None) -> bool:
    """Return whether ``squeeze`` names an axis of the parameter. It would go for a parameter where its size is 1."""
    dims = range(tensor.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return any(tensor.shape[axis] != 1 for axis in dims if -tensor.ndim <= axis < tensor.ndim)


def _same_memory(tensor: Tensor, value: Any) -> bool:
    """Return whether ``value`` starts at ``tensor``'s address, as in the assignment that ends ``x.data -= y``."""
    return isinstance(value, Tensor) and value.data_ptr() == tensor.data_ptr()


def _as_tensor(value: Any) -> Any:
    return torch.scalar_tensor(value, dtype=torch.float64) if isinstance(value, int | float) else value
