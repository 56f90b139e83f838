"""Refuse to take gradients in backward if something else has yet to average or to unscale them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fusestep._compat.autograd import BackwardCall
from fusestep._compat.distributed import are_fsdp1_shards
from fusestep._compat.scaler import some_scaler_has_scaled
from fusestep._compat.stack import instances
from fusestep.errors import InvalidOption
from fusestep.optim.backward.passes import nodes
from fusestep.optim.memory_plan import MemoryPlan, needs_all_gradients
from fusestep.sharding import shards


def refuse_unaveraged(memory: MemoryPlan, names: Mapping[Tensor, str], has_process_group: bool) -> None:
    """Raise if the ranks may average the gradients of these parameters after backward has produced them.

    FSDP2 calls the hooks once it has averaged. Nothing else does, and a manual all-reduce cannot be seen. So with
    several ranks, only a ``process_group`` vouches for a parameter that is no ``DTensor``.
    """
    if not dist.is_available() or not dist.is_initialized():
        return
    plain = [param for param in names if not shards.is_dtensor(param)]
    wrapped = {param for wrapper in instances(DistributedDataParallel) for param in wrapper.parameters()}
    if in_ddp := [param for param in plain if param in wrapped]:
        plain, cause = in_ddp, "is in a DistributedDataParallel model, which averages its gradient only later"
    elif are_fsdp1_shards(plain):
        cause = "is in a FullyShardedDataParallel model, which averages its gradient only later"
    elif plain and dist.get_world_size() > 1 and not has_process_group:
        cause = (
            "is no DTensor, so the ranks may have yet to average its gradient (if they do not, say so with "
            "process_group, which may hold this rank alone)"
        )
    else:
        return
    option = "in_backward" if memory.in_backward else "offload"
    raise InvalidOption(
        f"{memory} takes each gradient during backward, but '{names[plain[0]]}' {cause}. "
        'Use FSDP2\'s fully_shard, or offload="state" without in_backward',
        option=option,
        value=getattr(memory, option),
    )


def refuse_scaled_loss(call: BackwardCall) -> None:
    """Raise if the loss looks scaled by a ``GradScaler``. That tells the optimizer nothing until it is too late."""
    last_operations = itertools.islice(nodes(call.roots), len(call.roots) + 2)  # the loss may be divided afterwards
    if any(node.name() == "MulBackward0" for node in last_operations) and some_scaler_has_scaled():
        raise scaler_error(". If this loss is not scaled, delete the GradScaler")


def scaler_error(more: str = "") -> InvalidOption:
    return needs_all_gradients("a GradScaler", f", or train in bfloat16, which needs no loss scale{more}")
