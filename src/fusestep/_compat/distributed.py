"""Access to FSDP, ``ZeroRedundancyOptimizer``, process groups and distributed checkpointing (DCP).

ZeRO and DCP do not tell an optimizer that they are its caller, so it has to look at the call stack. It looks for public
things only: the methods of a public class, a public package, a public options object.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from fusestep._compat.stack import callers, imported, with_subclasses
from fusestep.errors import InvalidOption, UnsupportedContent

_DCP = "torch.distributed.checkpoint"


def is_zero_redundancy(optimizer: Any) -> bool:
    return isinstance(optimizer, imported("torch.distributed.optim", "ZeroRedundancyOptimizer") or ())


def _zero_redundancy_calls() -> Iterator[tuple[Any, bool]]:
    """Yield each ``ZeroRedundancyOptimizer`` whose method is on the stack, and whether that is torch's constructor."""
    if (base := imported("torch.distributed.optim", "ZeroRedundancyOptimizer")) is None:
        return
    class_names = {known.__qualname__ for known in with_subclasses(base)}
    for frame in callers():
        code = frame.f_code
        is_method = code.co_qualname.rpartition(".")[0] in class_names and code.co_argcount
        if is_method and isinstance(zero := frame.f_locals.get(code.co_varnames[0]), base):
            yield zero, code.co_name == "__init__" and frame.f_globals.get("__name__") == base.__module__


def building_zero_redundancy() -> Any:
    """Return the ``ZeroRedundancyOptimizer`` that is building its local optimizer, or ``None``."""
    return next((zero for zero, is_constructor in _zero_redundancy_calls() if is_constructor), None)


def zero_redundancy_group(zero: Any) -> Any:
    """Return the process group of a ``ZeroRedundancyOptimizer``, or ``None`` for ``None``."""
    if zero is not None and not hasattr(zero, "process_group"):
        raise InvalidOption(
            "this ZeroRedundancyOptimizer does not show its process group, so each rank would clip by its own norm. "
            "Pass optimizer_class=functools.partial(fusestep.AdamW, process_group=group)",
            option="process_group",
            value=None,
        )
    return None if zero is None else zero.process_group


def stepping_zero_redundancy_group(params: Sequence[torch.Tensor]) -> Any:
    """Return the process group of the ``ZeroRedundancyOptimizer`` that is stepping ``params`` as its share, if one is.

    This also finds a local optimizer that was built elsewhere and put in ZeRO's ``optim``.
    """
    for zero, _ in _zero_redundancy_calls():
        groups = getattr(getattr(zero, "optim", None), "param_groups", None)
        if groups is not None and {id(param) for group in groups for param in group["params"]} >= set(map(id, params)):
            return getattr(zero, "process_group", None)
    return None


def are_fsdp1_shards(params: Sequence[torch.Tensor]) -> bool:
    """Return whether some of ``params`` are this rank's slices of an FSDP1 model, which are plain tensors."""
    if (flat_class := imported("torch.distributed.fsdp", "FlatParameter")) is None:
        return False
    if flat := [param for param in params if isinstance(param, flat_class)]:
        return any(param.shape != getattr(param, "_unpadded_unsharded_size", None) for param in flat)
    # With ``use_orig_params``, FSDP marks the model's own parameters. It flattens them all if it shards them.
    marked = [param for param in params if getattr(param, "_fsdp_flattened", False)]
    return bool(marked) and all(param.ndim == 1 for param in marked)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Return whether FSDP2's ``fully_shard`` has been applied to this module."""
    return isinstance(module, imported("torch.distributed.fsdp", "FSDPModule") or ())


def holds_unreduced_gradients(module: Any) -> bool:
    """Return whether an FSDP2 module holds gradients that are in no ``.grad`` yet, as when gradient sync is off."""
    try:
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        pending = [group._partial_reduce_output for group in groups if group]
        for param in (param for group in groups if group for param in group.fsdp_params):
            # The unsharded parameter exists only after a forward pass, so its name could not be told from a wrong one.
            forms = [value for value in vars(param).values() if isinstance(value, torch.nn.Parameter)]
            pending += [form.grad for form in forms if form is not param.sharded_param]
            pending.append(param.unsharded_accumulated_grad)
    except AttributeError as error:
        raise UnsupportedContent(
            f"fusestep cannot tell whether the FSDP of torch {torch.__version__} holds gradients that it has not "
            "reduced yet; save after an optimizer step, without gradients=True"
        ) from error
    return any(grad is not None for grad in pending)


def _is_in_dcp(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(f"{_DCP}.")


def unflattening_optimizer(state: object) -> Any:
    """Return the optimizer whose ``state`` this is, if DCP is reading it, as it does to unflatten a state dict."""
    for frame in callers() if _DCP in sys.modules else ():
        if frame.f_code.co_name in ("step", "state_dict", "load_state_dict"):  # DCP called these, and they are reading
            break
        for value in list(frame.f_locals.values()) if _is_in_dcp(frame) else ():
            for item in value if type(value) is tuple else [value]:
                if isinstance(item, torch.optim.Optimizer) and item.state is state:
                    return item
    return None


def is_flattening() -> bool:
    """Return whether this call comes from DCP asking for an optimizer's state dict that it will flatten."""
    if (options_class := imported(f"{_DCP}.state_dict", "StateDictOptions")) is None:
        return False
    values = [value for frame in callers() if _is_in_dcp(frame) for value in frame.f_locals.values()]
    return any(isinstance(value, options_class) and value.flatten_optimizer_state_dict for value in values)


def reshard_fsdp_modules() -> None:
    """Make FSDP2 gather its weights anew. After a forward pass with no backward, the root keeps what it gathered."""
    if (fsdp_module := imported("torch.distributed.fsdp", "FSDPModule")) is not None:
        for module in list(imported("torch.distributed._composable_state", "_module_state_mapping")):
            if isinstance(module, fsdp_module):
                module.reshard()
