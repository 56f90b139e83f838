"""Private access to FSDP2, ``ZeroRedundancyOptimizer``, process groups and distributed checkpointing (DCP)."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def _caller_locals(module: str, function: str) -> dict[str, Any]:
    """Return the locals of the nearest call of ``module.function`` on the stack, or ``{}`` if there is none."""
    frame: Any = sys._getframe(1) if module in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def is_zero_redundancy(optimizer: Any) -> bool:
    return _ZERO in sys.modules and isinstance(optimizer, sys.modules[_ZERO].ZeroRedundancyOptimizer)


def zero_redundancy_group() -> Any:
    """Return the process group of the ``ZeroRedundancyOptimizer`` that is building its local optimizer, if one is.

    It does not pass the group to that optimizer, so the group is read from the call stack.
    """
    return getattr(_caller_locals(_ZERO, "_init_local_optimizer").get("self"), "process_group", None)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Return whether FSDP2's ``fully_shard`` has been applied to this module."""
    return hasattr(type(module), "_get_fsdp_state")


def holds_unreduced_gradients(module: Any) -> bool:
    """Return whether an FSDP2 module holds gradients that are in no ``.grad`` yet, as when gradient sync is off."""
    state = module._get_fsdp_state()
    groups = [group for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] if group]
    params = [param for group in groups for param in group.fsdp_params]
    pending = [getattr(getattr(param, "_unsharded_param", None), "grad", None) for param in params]
    pending += [param.unsharded_accumulated_grad for param in params]
    return any(grad is not None for grad in (*pending, *(group._partial_reduce_output for group in groups)))


def named_group(ranks: Sequence[int], backend: str | None, name: str) -> Any:
    """Create a process group called ``name``. Only its own ranks call this.

    torch would derive the name from how many groups this rank knows, and ranks that disagree on that wait for ever.
    """
    c10d: Any = torch.distributed.distributed_c10d
    original, c10d._process_group_name = c10d._process_group_name, lambda *arguments, **keywords: name
    try:
        return c10d.new_group(list(ranks), backend=backend, use_local_synchronization=True)
    finally:
        c10d._process_group_name = original


def unflattening_optimizer() -> Any:
    """Return the optimizer whose flat state dict DCP is unflattening, if this call comes from there."""
    return _caller_locals("torch.distributed.checkpoint.state_dict", "_unflatten_optim_state_dict").get("optim")


def is_flattening() -> bool:
    """Return whether this call comes from DCP asking for an optimizer's state dict that it will flatten."""
    info = _caller_locals("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict").get("info")
    return bool(getattr(info, "flatten_optimizer_state_dict", False))
