"""Notice when other code acts on gradients that were taken out of ``.grad``, since it would silently do nothing.

torch's clipping and its optimizers are watched only while some optimizer has taken gradients and not yet stepped.
"""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusestep._compat.clipping import watching_clip_grad_norm
from fusestep.errors import FusestepWarning, InvalidOption
from fusestep.optim.wrappers import layers_of

_takers: weakref.WeakSet[Any] = weakref.WeakSet()
_watches = contextlib.ExitStack()


def watch(taker: Any) -> None:
    """Start to watch on behalf of a ``GradientTaker``."""
    unwatch(taker)
    if not _takers:
        _watches.enter_context(watching_clip_grad_norm(_refuse_clipping))
        _watches.enter_context(register_optimizer_step_pre_hook(_warn_of_other_optimizer))
    _takers.add(taker)


def unwatch(taker: Any) -> None:
    _takers.discard(taker)
    stop_if_idle()


def stop_if_idle() -> None:
    if not list(_takers):  # a taker that is dying still counts in the set's length
        _watches.close()


def _taker_of(params: Iterable[Tensor]) -> Any:
    return next((taker for param in params for taker in _takers if taker.has_taken(param)), None)


def _refuse_clipping(params: Iterable[Tensor], max_norm: float) -> None:
    if max_norm < math.inf and (taker := _taker_of(params)) is not None:
        option = "max_tensor_norm" if taker.memory.in_backward else "max_grad_norm"
        raise InvalidOption(
            f"clip_grad_norm_ finds no gradients to clip, because {taker.memory} took them during backward. Give the "
            f"optimizer {option} instead. For transformers' Trainer call fuse, or set max_grad_norm=0. In Lightning "
            "add FusedClipping, or leave gradient_clip_val unset",
            option=option,
            value=None,
        )


def _warn_of_other_optimizer(optimizer: Any, *_: object) -> None:
    core = layers_of(optimizer)[-1]
    taker = _taker_of(param for group in getattr(core, "param_groups", ()) for param in group["params"])
    if taker is not None and taker is not getattr(core, "_taker", None):
        warnings.warn(
            f"this {type(core).__name__} finds no gradients, because another optimizer of the same parameters has "
            f"{taker.memory}, and took them. Delete that optimizer and its scheduler",
            FusestepWarning,
            stacklevel=3,
        )
