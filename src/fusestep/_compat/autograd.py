"""Private access to the backward pass that is running, for a hook that it calls."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd import Variable
from torch.autograd.graph import Node

from fusestep._compat.stack import callers, imported

#: The result of ``graph_task`` outside any backward pass.
NO_TASK = -1


def graph_task() -> int:
    """Return the number of the running call of ``backward``. Reentrant checkpointing nests such calls."""
    return int(torch._C._current_graph_task_id())


def after_graph_task(callback: Callable[[], None]) -> None:
    """Have the running call of ``backward`` run ``callback`` at its end, unless it fails."""
    Variable._execution_engine.queue_callback(callback)


def is_compiled() -> bool:
    """Return whether compiled autograd runs the pass. It does not call ``after_graph_task``'s callbacks."""
    return bool(imported("torch._dynamo.compiled_autograd", "in_compiled_autograd_region"))


class BackwardCall(NamedTuple):
    """The outermost running call of ``backward``."""

    #: The nodes at which it started.
    roots: list[Node]
    #: Whether another call is running inside it.
    has_nested: bool
    #: Its frame, on the user's thread. Do not keep it, since it holds the callers' variables.
    frame: FrameType | None


def running_backward() -> BackwardCall:
    """Find the outermost call on the stack. A GPU's hooks run on a thread of torch's, while the user's thread waits."""

    def calls(frame: Any) -> list[Any]:
        code = torch.autograd.graph._engine_run_backward.__code__
        return [caller for caller in callers(frame) if caller.f_code is code]

    found = calls(sys._getframe())
    if isinstance(threading.current_thread(), threading._DummyThread):
        frames = sys._current_frames()
        users = (thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread))
        found += next(filter(None, (calls(frames[ident]) for ident in users if ident in frames)), [])
        frames.clear()  # it holds this very frame
    outputs = found[-1].f_locals["t_outputs"] if found else ()
    roots = (output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs)
    return BackwardCall([root for root in roots if root is not None], len(found) > 1, found[-1] if found else None)


def reinstall_gradient_hooks(param: torch.Tensor) -> None:
    """Have autograd call a parameter's post-accumulate hooks again. ``swap_tensors`` leaves them only listed."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
