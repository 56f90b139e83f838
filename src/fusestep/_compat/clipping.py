"""Private access to ``clip_grad_norm_``, which has no hook."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad


@contextlib.contextmanager
def watching_clip_grad_norm(observer: Callable[[Sequence[Tensor], float], None]) -> Iterator[None]:
    """A context in which ``clip_grad_norm_`` shows ``observer`` its parameters and its limit before it clips.

    Callers may have imported that function by name, so this wraps the helper that it looks up on each call.
    """
    module: Any = clip_grad
    original = module._clip_grads_with_norm_

    def clip(parameters: Sequence[Tensor], max_norm: float, *arguments: Any, **keywords: Any) -> Any:
        observer(parameters, max_norm)
        return original(parameters, max_norm, *arguments, **keywords)

    module._clip_grads_with_norm_ = clip
    try:
        yield
    finally:
        module._clip_grads_with_norm_ = original
