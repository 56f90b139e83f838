"""What accelerate does to an optimizer without telling it. Nothing here imports accelerate."""

from __future__ import annotations

from fusestep._compat.stack import callers, imported


def is_accumulating() -> bool:
    """Return whether ``accelerator.accumulate``, or transformers' ``Trainer``, is on a batch that ends with no step."""
    shared = getattr(imported("accelerate.state", "GradientState"), "_shared_state", {})
    return shared.get("sync_gradients") is False


def is_preparing() -> bool:
    """Return whether the caller is ``prepare``, which moves an optimizer's state dict to the GPU and loads it again."""
    wrapper = imported("accelerate.optimizer", "AcceleratedOptimizer")
    return wrapper is not None and any(frame.f_code is wrapper.__init__.__code__ for frame in callers())
