"""Private access to the hooks of ``torch.optim.Optimizer``, and a cheap way to hide a step from ``torch.compile``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo import eval_frame as _eval_frame
from torch._compile import _disable_dynamo
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_F = TypeVar("_F", bound=Callable[..., Any])


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    """Return the dicts of the hooks that run before and after a step: the optimizer's own, then the global ones."""
    instance_hooks: list[dict[int, Any]] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*instance_hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def hide_from_compile(function: _F) -> _F:
    """Keep ``torch.compile`` from tracing a function, as ``torch.compiler.disable`` does.

    Outside compiled code, this wrapper costs almost nothing and does not import the compiler.
    """
    hidden = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling() or _eval_frame.get_eval_frame_callback()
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
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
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
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())
