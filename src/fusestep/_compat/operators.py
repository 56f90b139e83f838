"""Private access to torch's operators: their schemas, and calls that skip their Python wrappers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch


@dataclass(frozen=True)
class SchemaArgument:
    """One argument in an operator's schema."""

    name: str
    type: str
    default: Any
    #: Whether the operator changes the argument in place.
    written: bool
    #: Whether a result may be a view of the argument, which the operator does not change.
    viewed: bool
    keyword_only: bool


@functools.cache
def schema_arguments(operator: Any) -> tuple[SchemaArgument, ...]:
    """Return the arguments of an operator overload, in order."""
    # Batch norm changes its running statistics, although its schemas do not say so.
    name = operator.name()
    also_written = ("running_mean", "running_var") if "batch_norm" in name and "backward" not in name else ()
    return tuple(
        SchemaArgument(
            name=argument.name,
            type=str(argument.type),
            default=argument.default_value,
            written=(argument.alias_info is not None and argument.alias_info.is_write) or argument.name in also_written,
            viewed=argument.alias_info is not None and not argument.alias_info.is_write,
            keyword_only=argument.kwarg_only,
        )
        for argument in operator._schema.arguments
    )


def result_types(operator: Any) -> tuple[str, ...]:
    return tuple(str(result.type) for result in operator._schema.returns)


@functools.lru_cache(maxsize=4096)
def find_operator(name: str) -> Any:
    """Return the overload called ``namespace.name.overload``, or ``None`` if the dispatcher has none.

    Operators that exist only in TorchScript count as missing.
    """
    parts = name.split(".")
    operator: Any
    try:
        operator = functools.reduce(getattr, parts, torch.ops) if all(map(str.isidentifier, parts)) else None
    except (AttributeError, RuntimeError):
        return None
    is_overload = isinstance(operator, torch._ops.OpOverload) and str(operator) == name
    return operator if is_overload and torch._C._dispatch_has_kernel(operator.name()) else None


def direct_call(operator: Any) -> Callable[..., Any]:
    """Return the C++ function behind an operator overload, which skips its Python wrapper."""
    return cast(Callable[..., Any], operator._op)


def is_higher_order(operator: Any) -> bool:
    """Return whether an operator takes functions as arguments, as ``cond`` and ``flex_attention`` do."""
    return isinstance(operator, torch._ops.HigherOrderOperator)


def norm_of_each(tensors: Sequence[torch.Tensor], order: float = 2) -> tuple[torch.Tensor, ...]:
    """Return the vector norm of each tensor, with torch's multi-tensor kernel."""
    return torch._foreach_norm(list(tensors), order)


def foreach(name: str) -> Callable[..., Any]:
    """Return one of torch's multi-tensor operators, such as ``"lerp_"``."""
    return cast(Callable[..., Any], getattr(torch, f"_foreach_{name}"))


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source into its target, with torch's multi-tensor copy."""
    torch._foreach_copy_(list(targets), list(sources))
