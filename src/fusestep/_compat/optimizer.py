"""Private access to the hooks of ``torch.optim.Optimizer``, and a cheap way to hide a step from ``torch.compile``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch

from fusestep._compat import names

_SLOWER = "each step takes some microseconds longer"
_profiler_enabled = names.optional("torch._C._autograd:_profiler_enabled", lambda: True, _SLOWER)
_frame_callback = names.optional("torch._C._dynamo.eval_frame:get_eval_frame_callback", lambda: True, _SLOWER)
_disable_dynamo = names.optional("torch._compile:_disable_dynamo", torch.compiler.disable, "the import is slower")
#: Each substitute is not empty, so that torch's wrapper always runs.
_global_pre_hooks, _global_post_hooks = (
    names.optional(f"torch.optim.optimizer:_global_optimizer_{when}_hooks", {0: None}, _SLOWER)
    for when in ("pre", "post")
)

_F = TypeVar("_F", bound=Callable[..., Any])


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    """Return the dicts of the hooks that run before and after a step: the optimizer's own, then the global ones."""
    instance_hooks: list[dict[int, Any]] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*instance_hooks, _global_pre_hooks, _global_post_hooks]


def hide_from_compile(function: _F) -> _F:
    """Keep ``torch.compile`` from tracing a function, as ``torch.compiler.disable`` does.

    Outside compiled code, this wrapper costs almost nothing and does not import the compiler.
    """
    hidden = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling() or _frame_callback()
        return (hidden if compiling else function)(*args, **kwargs)

    return cast(_F, call)


def optimizer_step(function: _F) -> _F:
    """Give a ``step`` method torch's hooks and profiler label, and hide it from ``torch.compile``.

    torch's wrapper costs a good part of a small fused step, so it runs only when it has work to do.
    """
    with_hooks = torch.optim.Optimizer.profile_hook_step(function)

    @functools.wraps(function)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        needs_wrapper = (
            getattr(self, "_optimizer_step_pre_hooks", True)
            or getattr(self, "_optimizer_step_post_hooks", True)
            or _global_pre_hooks
            or _global_post_hooks
            or _profiler_enabled()
        )
        # If a subclass overrides ``step``, torch has already put its wrapper around the override.
        if needs_wrapper and getattr(type(self).step, "__code__", None) is not with_hooks.__code__:
            return with_hooks(self, *args, **kwargs)
        return function(self, *args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]
    return cast(_F, hide_from_compile(step))


def state_dict_hooks(optimizer: torch.optim.Optimizer, event: str) -> Iterable[Callable[..., Any]]:
    """Return the optimizer's hooks for an event.

    ``event`` is ``state_dict_pre``, ``state_dict_post``, ``load_state_dict_pre`` or ``load_state_dict_post``.
    """
    if (hooks := getattr(optimizer, name := f"_optimizer_{event}_hooks", None)) is None:
        names.warn(names.lack_of(f"Optimizer.{name}"), "those hooks are not run")
    return list((hooks or {}).values())
