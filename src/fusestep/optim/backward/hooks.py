"""Keep a hook on each parameter that is called when its gradient is complete."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fusestep._compat.autograd import reinstall_gradient_hooks
from fusestep._compat.optimizer import hide_from_compile
from fusestep._compat.tensors import implementation_address

_live: weakref.WeakSet[GradientHooks] = weakref.WeakSet()


class GradientHooks:
    """The hooks of one optimizer. They hold ``method`` weakly, and are removed when this object dies.

    A gradient can be taken only once, so a parameter belongs to the optimizer that asked for it last.
    """

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self._method = method_ref = weakref.WeakMethod(method)

        @hide_from_compile
        def hook(param: Tensor) -> None:
            if (live := method_ref()) is not None:
                live(param)

        self._hook, self._handles = hook, dict[Tensor, RemovableHandle]()
        #: For each hooked parameter, the address of its C++ tensor, which holds the hook. ``swap_tensors`` changes it.
        self._addresses: dict[Tensor, int] = {}
        #: Those addresses for the parameters that ``follow`` last saw.
        self._listed: list[int] = []
        weakref.finalize(self, _remove, self._handles.values()).atexit = False
        _live.add(self)

    def add(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Hook those of ``params`` that can have a hook and have none, and return them."""
        new = [param for param in dict.fromkeys(params) if _can_be_hooked(param) and param not in self._handles]
        release(new)
        for param in new:
            # A frozen parameter gets one too, since it may be unfrozen. torch refuses only while it is frozen.
            was_trainable = param.requires_grad
            param.requires_grad_()
            self._handles[param] = param.register_post_accumulate_grad_hook(self._hook)
            reinstall_gradient_hooks(param)
            self._addresses[param] = implementation_address(param)
            param.requires_grad_(was_trainable)
        return new

    def follow(self, params: list[Tensor]) -> list[Tensor]:
        """Hook just ``params``, since the groups may have been edited by hand. Return those that had no hook."""
        tensors = [param for param in params if isinstance(param, Tensor)]
        if (addresses := list(map(implementation_address, tensors))) == self._listed:
            return []
        current = dict(zip(tensors, addresses, strict=True))
        self.remove([param for param, address in self._addresses.items() if current.get(param) != address])
        new = self.add(params)
        self._listed = [] if any(map(torch.nn.parameter.is_lazy, params)) else addresses
        return new

    def remove(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param in self._handles:
                self._handles.pop(param).remove()
                del self._addresses[param]
                self._listed = []


def owner_of(param: Tensor) -> Any:
    """Return the object whose method the parameter's hook calls, or ``None`` if it has no hook."""
    methods = (hooks._method() for hooks in _live if param in hooks._handles)
    return getattr(next(methods, None), "__self__", None)


def release(params: Sequence[Tensor]) -> None:
    """Remove any optimizer's hooks from these parameters, so that one which is no longer used cannot update them."""
    for hooks in list(_live):
        hooks.remove(params)


def _can_be_hooked(param: object) -> bool:
    if not isinstance(param, Tensor) or torch.nn.parameter.is_lazy(param):
        return False
    return param.is_leaf and (param.is_floating_point() or param.is_complex()) and not param.is_inference()


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
