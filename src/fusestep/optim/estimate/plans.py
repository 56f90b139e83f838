"""``estimate_memory``, and the table that it returns."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusestep.errors import InvalidParameter
from fusestep.optim.backward.buckets import bucket_size
from fusestep.optim.builtin import AdamW
from fusestep.optim.checks import Problems
from fusestep.optim.estimate.activations import Stretch, trace, without_values
from fusestep.optim.estimate.buffers import StepBuffers
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.groups import distinct_parameters
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.param_rule import check_rule_fits
from fusestep.optim.state.spec import StateSpec
from fusestep.optim.state.storage import storage_of
from fusestep.optim.step.params import CheckedParam
from fusestep.optim.step.round_plan import even_size
from fusestep.sharding import shards
from fusestep.validation import invalid

#: From the fastest to the slowest.
_PLANS = MemoryPlan(), MemoryPlan(True), MemoryPlan(True, "state"), MemoryPlan(False, "state"), MemoryPlan(False, "all")


@dataclass(frozen=True)
class PlanEstimate:
    """The memory that training needs under one memory plan.

    Attributes:
        options: The keywords that choose the plan, to pass to the optimizer.
        gpu_bytes: The peak of the tensors on the GPU. CUDA's own context and the allocator's spare room come on top.
        host_bytes: The pinned memory on the host.
    """

    options: dict[str, Any]
    gpu_bytes: int
    host_bytes: int


@dataclass(frozen=True, repr=False)
class MemoryEstimate:
    """The result of ``estimate_memory``. Print it for a table.

    Attributes:
        plans: The memory plans that the optimizer's rules allow, from the fastest to the slowest.
        weight_bytes: The size of the model's parameters and buffers.
        gradient_bytes: The size of all gradients.
        state_bytes: The size of the optimizer's state, with any masters.
        activation_bytes: The peak of all else that a forward and backward pass needs, or ``None`` without ``loss``.
    """

    plans: tuple[PlanEstimate, ...]
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int
    activation_bytes: int | None

    def __repr__(self) -> str:
        unit, scale = ("GiB", 2**30) if self.plans[0].gpu_bytes >= 2**30 else ("MiB", 2**20)
        sizes = {"weights": self.weight_bytes, "gradients": self.gradient_bytes, "state": self.state_bytes}
        sizes |= {} if self.activation_bytes is None else {"activations": self.activation_bytes}
        lines = [", ".join(f"{name} {size / scale:,.1f}" for name, size in sizes.items()) + f" {unit}"]
        lines[0] += "; activations come on top (pass loss= to count them)" * (self.activation_bytes is None)
        lines.append(f"{'plan':<35}{'GPU ' + unit:>8}{'host ' + unit:>10}  clips with")
        for plan in self.plans:
            memory = MemoryPlan(**plan.options)
            clips = "max_tensor_norm" if memory.in_backward else "max_grad_norm"
            lines.append(f"{memory!s:<35}{plan.gpu_bytes / scale:>8,.1f}{plan.host_bytes / scale:>10,.1f}  {clips}")
        return "\n".join(lines)


def estimate_memory(
    model: nn.Module,
    optimizer: Callable[..., FusedOptimizer] | FusedOptimizer = AdamW,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    **options: Any,
) -> MemoryEstimate:
    """Estimate the GPU and host memory for training a model on one GPU, under each memory plan.

    Only shapes and dtypes are read, so the model may be on the meta device, and no GPU is needed. Nothing is changed.
    The figures are for one backward pass in each step. With more, ``in_backward`` holds all gradients too, unless it
    is combined with ``offload="all"``.

    Args:
        model: The model, in the dtype that it will train in. Parameters that need no gradient count only as weights.
        optimizer: One of fusestep's optimizer classes, or ``Muon.for_model``, or an optimizer of the model's
            parameters that is already built.
        loss: A function that takes the model, makes a batch and returns its loss, so that activations are counted too.
            It gets a copy whose tensors have no values, so it cannot read any. Make the batch inside it, on the
            default device. Without it, the figures are those of the model and the optimizer alone.
        **options: The keywords for the optimizer's class, such as ``state_dtype``. Give ``max_tensor_norm`` if you
            will use it, since offloaded tensors then pass through the GPU whole.

    Returns:
        The sizes of the parts, and the needs of each plan.

    Raises:
        InvalidOption: ``model`` is no module, ``optimizer`` is not fusestep's, or an option is not valid.
        InvalidParameter: There is nothing to train, or a lazy layer has no shape yet.

    Examples:
        >>> import fusestep
        >>> with torch.device("meta"):
        ...     model = nn.Sequential(*(nn.Linear(8192, 8192, dtype=torch.bfloat16) for _ in range(32)))
        >>> fusestep.estimate_memory(
        ...     model, loss=lambda m: m(torch.ones(4096, 8192, dtype=torch.bfloat16)).sum(), state_dtype=torch.int8
        ... )
        weights 4.0, gradients 4.0, state 8.3, activations 2.2 GiB
        plan                                GPU GiB  host GiB  clips with
        ordinary                               16.4       0.0  max_grad_norm
        in_backward=True                       14.4       0.0  max_tensor_norm
        offload="state", in_backward=True       7.2       8.3  max_tensor_norm
        offload="state"                         9.1       8.3  max_grad_norm
        offload="all"                           7.2      12.3  max_grad_norm
    """
    if not isinstance(model, nn.Module):
        raise invalid("model", type(model), "pass an nn.Module")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise InvalidParameter("the model has lazy layers, whose sizes are not known yet; run a forward pass first")
    checked, has_shared_state = _describe(model, optimizer, options)
    buffers = StepBuffers(list(checked.values()))
    weights, state = sum(shards.local(t).nbytes for t in tensors), sum(c.state_spec.nbytes for c in checked.values())
    gradients = sum(shards.local(param).nbytes for param in checked)

    stretches = [Stretch(0, param) for param in reversed(checked)] if loss is None else trace(model, loss)
    params = list(checked)
    stacks = {params[index]: {params[other] for other in stack} for stack in buffers.stacks for index in stack}
    plans = []
    for memory in (plan for plan in _PLANS if not (plan.in_backward and has_shared_state)):
        ring = buffers.ring(memory.offload == "all") if memory.offload else None
        passes = _peak(stretches, params if memory.takes_gradients else (), stacks if memory.in_backward else {})
        host = 0 if ring is None else state + gradients * (memory.offload == "all")
        keywords = {key: value for key, value in vars(memory).items() if value}
        plans.append(
            PlanEstimate(keywords, weights + buffers.scratch + passes + (state if ring is None else ring), host)
        )
    activations = None if loss is None else max(stretch.peak for stretch in stretches)
    return MemoryEstimate(tuple(plans), weights, gradients, state, activations)


def _describe(model: nn.Module, optimizer: Any, options: dict[str, Any]) -> tuple[dict[Tensor, CheckedParam], bool]:
    """Describe a twin on the meta device of each trainable parameter, and say whether any rule has shared state."""
    originals: dict[Tensor, Tensor] = {}
    if not isinstance(optimizer, torch.optim.Optimizer) and callable(optimizer):
        if not any(param.requires_grad for param in model.parameters()):
            raise InvalidParameter("none of the model's parameters requires a gradient")
        # An optimizer of the real parameters would take them away from one that has hooks on them.
        shapes_only, twins = without_values(model, torch.device("meta"), contextlib.nullcontext())
        originals = {twin: tensor for tensor, twin in twins.items()}
        trainable = [(name, param) for name, param in shapes_only.named_parameters() if param.requires_grad]
        subject = shapes_only if getattr(optimizer, "__name__", "") == "for_model" else trainable
        optimizer = optimizer(subject, **{k: v for k, v in options.items() if k not in ("in_backward", "offload")})
    else:
        for option, value in options.items():
            raise invalid(option, value, "the optimizer is already built; give it the option, or pass its class")
    if not isinstance(optimizer, FusedOptimizer):
        raise invalid("optimizer", type(optimizer), "pass one of fusestep's optimizers, or its class")

    specs, problems, checked = optimizer._read_groups(), Problems(), {}
    for name, param, index in distinct_parameters(optimizer.param_groups):
        if param.requires_grad:
            twin, spec = torch.empty_like(shards.local(param), device="meta"), specs[index]
            check_rule_fits(name, twin, spec, problems)
            state_spec = StateSpec.of(twin, spec, optimizer.param_groups[index], MemoryPlan())
            checked[originals.get(param, param)] = CheckedParam(spec, storage_of(twin, spec), state_spec, twin.dtype)
    problems.raise_any()
    return checked, any(item.group_spec.rule._shared or item.traits.global_sums for item in checked.values())


def _peak(stretches: Sequence[Stretch], taken: Sequence[Tensor], stacks: Mapping[Tensor, set[Tensor]]) -> int:
    """Return the peak bytes of activations and gradients, if the gradients of ``taken`` are freed bucket by bucket."""
    limit, parts_left = bucket_size(sum(map(even_size, taken))), Counter(param for _, param in stretches)
    is_taken = set(taken).__contains__
    alive: set[Tensor] = set()
    bucket: set[Tensor] = set()
    held = peak = 0
    for activations, param in stretches:
        peak = max(peak, held + activations)
        if param is None:
            continue
        held += shards.local(param).nbytes * (param not in alive)
        peak = max(peak, held)
        alive.add(param)
        parts_left[param] -= 1
        stack = stacks.get(param, {param})
        if is_taken(param) and not any(parts_left[other] for other in stack):
            bucket |= stack & alive
        if sum(map(even_size, bucket)) >= limit:
            held -= sum(shards.local(other).nbytes for other in bucket)
            bucket = set()
    return peak
