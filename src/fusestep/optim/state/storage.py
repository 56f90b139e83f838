"""Choose a parameter's storage formats from its group's ``master_weights`` and ``state_dtype``."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.compiler import formats, noise
from fusestep.compiler.formats import Format, Storage
from fusestep.optim.options import GroupSpec
from fusestep.optim.param_rule import traits_for
from fusestep.rules.rule import State
from fusestep.sharding import shards

#: Smaller tensors, such as biases and norms, keep float32 moments. There is little to save on them.
FEWEST_NARROW = 4096


def storage_of(param: Tensor, group_spec: GroupSpec) -> Storage:
    """Return the formats of the weight and of its state. A ``DTensor``'s size is its whole size, so ranks agree."""
    weight = formats.WEIGHT_FORMATS[group_spec.master_weights][param.dtype.to_real()]
    full = formats.EXACT[weight.compute_dtype]
    can_narrow = group_spec.low_precision_state and weight.compute_dtype == torch.float32 and not param.is_complex()
    narrow = group_spec.low_precision_state if can_narrow and param.numel() >= FEWEST_NARROW else ()
    states = group_spec.specialization.state_for(param.ndim)
    return Storage(weight, tuple(_narrow(state, param, group_spec) if state in narrow else full for state in states))


def _narrow(state: State, param: Tensor, group_spec: GroupSpec) -> Format:
    """Return the format below float32 for one state. In 8 bits, it depends on how the rule uses that state."""
    if group_spec.state_dtype == torch.bfloat16:
        return formats.STOCHASTIC[torch.bfloat16]
    if state.nonnegative:
        return formats.UNSIGNED
    divisors = traits_for(param, group_spec).divisors
    if state in divisors:
        return formats.DIVISOR
    return formats.SIGNED if divisors.issubset(group_spec.low_precision_state) else formats.SIGNED_ROUND_DOWN


def noise_offset(param: Tensor, seed: int) -> int:
    """Return the number of this rank's first element in the stream of noise for stochastic rounding.

    Replicas get the same offset, and so round alike. A shard of whole rows gets the noise that its elements would have
    in the unsharded tensor.
    """
    box = shards.box(param) if shards.is_dtensor(param) else None
    offset = sum(edge.start * stride for edge, stride in zip(box, param.stride(), strict=True)) if box else 0
    return noise.noise_offset(seed, offset * (2 if param.is_complex() else 1))
