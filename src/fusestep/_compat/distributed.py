"""FSDP2, ``ZeroRedundancyOptimizer``, process groups and distributed checkpointing."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def _caller_locals(module: str, function: str) -> dict[str, Any]:
    """The variables of the nearest call of that function, if this one comes from it."""
    frame: Any = sys._getframe(1) if module in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def is_zero_redundancy(optimizer: Any) -> bool:
    return _ZERO in sys.modules and isinstance(optimizer, sys.modules[_ZERO].ZeroRedundancyOptimizer)


def zero_redundancy_group() -> Any:
    """The ranks of a ``ZeroRedundancyOptimizer`` that is building its local optimizer. It does not pass them on."""
    return getattr(_caller_locals(_ZERO, "_init_local_optimizer").get("self"), "process_group", None)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def holds_unreduced_gradients(module: Any) -> bool:
    """Whether a module of FSDP2 has gradients that are in no ``.grad`` yet, as when their sync is switched off."""
    state = module._get_fsdp_state()
    groups = [group for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] if group]
    params = [param for group in groups for param in group.fsdp_params]
    pending = [getattr(getattr(param, "_unsharded_param", None), "grad", None) for param in params]
    pending += [param.unsharded_accumulated_grad for param in params]
    return any(grad is not None for grad in (*pending, *(group._partial_reduce_output for group in groups)))


def named_group(ranks: Sequence[int], backend: str | None, name: str) -> Any:
    """A new process group, for which only its members call.

    torch would name it by how many groups this rank knows, and members that disagree on that wait for ever.
    """
    c10d: Any = torch.distributed.distributed_c10d
    original, c10d._process_group_name = c10d._process_group_name, lambda *arguments, **keywords: name
    try:
        return c10d.new_group(list(ranks), backend=backend, use_local_synchronization=True)
    finally:
        c10d._process_group_name = original


def unflattening_optimizer() -> Any:
    """The optimizer in whose ``state`` distributed checkpointing is looking up which keys a flat state dict has."""
    return _caller_locals("torch.distributed.checkpoint.state_dict", "_unflatten_optim_state_dict").get("optim")


def is_flattening() -> bool:
    """Whether distributed checkpointing is asking for a state dict that it will flatten."""
    info = _caller_locals("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict").get("info")
    return bool(getattr(info, "flatten_optimizer_state_dict", False))
