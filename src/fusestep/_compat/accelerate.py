"""What accelerate does to an optimizer without telling it. Nothing here imports accelerate."""

from __future__ import annotations

from types import FrameType

from fusestep._compat.stack import callers, imported


def is_accumulating(frame: FrameType | None) -> bool:
    """Return whether ``frame`` runs under ``accelerator.backward``, for a batch that is followed by no step."""
    shared = getattr(imported("accelerate.state", "GradientState"), "_shared_state", {})
    if shared.get("sync_gradients") is not False:
        return False
    # That flag is global, and stays as it is when a loop ends.
    return any(caller.f_globals.get("__name__") == "accelerate.accelerator" for caller in callers(frame))


def is_preparing() -> bool:
    """Return whether the caller is ``prepare``, which moves an optimizer's state dict to the GPU and loads it again."""
    wrapper = imported("accelerate.optimizer", "AcceleratedOptimizer")
    return wrapper is not None and any(frame.f_code is wrapper.__init__.__code__ for frame in callers())
