"""Find the parameters that take part in a step, check them fully, and prepare their state.

This is the slow path. It runs on the first step, and again whenever the plan no longer fits. Then only the parameters
that have changed are checked again.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import pinned
from fusestep.compiler.formats import Storage
from fusestep.compiler.passes import Variant
from fusestep.compiler.variants import Traits
from fusestep.errors import InvalidState, InvalidTensor
from fusestep.optim.checks import Problems, check_param_and_grad, overlaps, storage_problem
from fusestep.optim.groups import Groups, distinct_parameters, positions
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.options import GroupSpec
from fusestep.optim.param_rule import check_rule_fits, traits_for, variant_for
from fusestep.optim.sparse import SparseForm, lacks_sparse_gradient, row_capacity
from fusestep.optim.state import packing
from fusestep.optim.state.counters import is_counter, place_counters, read_count
from fusestep.optim.state.host_gradients import HostGradients
from fusestep.optim.state.spec import StateSpec
from fusestep.optim.state.storage import storage_of
from fusestep.sharding import shards


@dataclass(frozen=True)
class CheckedParam:
    """What the full check found out about a parameter. A plan keeps it, so it refers to no gradient and no state."""

    group_spec: GroupSpec
    storage: Storage
    state_spec: StateSpec
    #: The dtype of the gradient. An absent one is expected to have the parameter's.
    grad_dtype: torch.dtype
    #: The form of the gradient, if that is sparse.
    sparse: SparseForm | None = None
    #: How many of its rows a step can take, if it is applied row by row. Otherwise 0.
    row_capacity: int = 0

    @functools.cached_property
    def variant(self) -> Variant:
        """The programs that update this parameter."""
        return variant_for(self.state_spec.param, self.group_spec, self.storage, self.grad_dtype)

    @functools.cached_property
    def traits(self) -> Traits:
        return traits_for(self.state_spec.param, self.group_spec)

    def label(self) -> str:
        """Describe its rule, dtypes and state for ``explain``."""
        dtypes = dict.fromkeys([self.state_spec.param.dtype, self.grad_dtype])
        kinds = " with gradients in ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        kinds += ", rounded stochastically" * self.storage.weight.stochastic
        if self.sparse:
            kinds += (
                f", up to {self.row_capacity:,} rows at a time" if self.row_capacity else ", with gradients made dense"
            )
        narrow = {spec.key for spec in self.state_spec.tensors if spec.dtype == torch.bfloat16}
        keys = (f"{key} in bfloat16" if key in narrow else key for key in self.state_spec.kernel_keys)
        return f"{self.group_spec.rule.name} on {kinds} ({', '.join(keys)})"


@dataclass
class StepParam:
    """A parameter that takes part in a step."""

    name: str
    param: Tensor
    group_index: int
    checked: CheckedParam
    #: Its state, as ``optimizer.state`` should hold it. If nothing has changed, this is the optimizer's own dict.
    state: dict[str, Any]


def find_params(
    groups: Groups,
    group_specs: Sequence[GroupSpec],
    state: Mapping[Tensor, Any],
    still_checked: Mapping[int, CheckedParam],
    memory: MemoryPlan,
    host_gradients: HostGradients,
) -> list[StepParam]:
    """Check every parameter that has a gradient, and prepare its state. Store nothing in the optimizer.

    A trainable parameter that has no gradient just now is included too, if its state is ready as it is. That way,
    gradients that come and go do not cost a new plan each time. Under a memory plan, every trainable parameter is
    included and gets its state, since the plan is made before backward has shown which will have gradients.

    ``still_checked`` has the parameters, by ``id``, whose tensors are as the last plan found them.
    """
    problems = Problems()
    params, new = [], []
    for name, param, index in list(distinct_parameters(groups)):
        entry, has_gradient = state.get(param, {}), param.grad is not None
        if not has_gradient and not ((entry or memory) and param.requires_grad):
            continue
        if (checked := still_checked.get(id(param))) and checked.group_spec == group_specs[index]:
            params.append(StepParam(name, param, index, checked, entry))
        # Without a gradient, a problem only keeps the parameter out of the plan.
        elif item := _check(
            name,
            param,
            entry,
            groups[index],
            index,
            group_specs[index],
            memory,
            problems if has_gradient else Problems(),
        ):
            params.append(item)
            new.append(item)
    problems.raise_any()

    _separate_counters(params, new)
    left_out = _overlapping(params, problems)
    problems.raise_any()
    new = [item for item in new if id(item) not in left_out]
    for item in new:  # compile now, so that a bad rule is refused before its state is allocated
        _ = item.checked.variant
    params = [item for item in params if id(item) not in left_out]
    sent = {item.param: item.checked.grad_dtype for item in params if memory.offloads_gradient(item.param)}
    unpinned = (item.checked.state_spec for item in new if item.checked.state_spec.unpinned(item.state))
    needed = sum(spec.nbytes for spec in unpinned) + host_gradients.missing_bytes(sent)
    with torch.inference_mode(False), torch.no_grad(), pinned.allocating(needed):
        seeds = positions(groups)
        for item in new:
            _complete(item, seeds[id(item.param)])
        place_counters((item.param, item.state) for item in new)
        host_gradients.allocate(sent)
    return params


def _check(
    name: str,
    param: Tensor,
    entry: Any,
    group: Mapping[str, Any],
    index: int,
    group_spec: GroupSpec,
    memory: MemoryPlan,
    problems: Problems,
) -> StepParam | None:
    """Check a parameter, its gradient and its state. If anything is wrong, add to ``problems`` and return ``None``."""
    check_param_and_grad(name, param, param.grad, problems)
    if name not in problems and not isinstance(entry, Mapping):
        problems.add(InvalidState, name, f"state for '{name}' is a {type(entry).__name__}, not a dict")
    if name not in problems:
        check_rule_fits(name, param, group_spec, problems)
    sparse = SparseForm.of(param, group_spec.rule, group)
    if lacks_sparse_gradient(param, group_spec.rule):
        remedy = 'build its layer with sparse=True, or give its group another rule, such as "rule": fusestep.rules.adam'
        problems.add(
            InvalidTensor,
            name,
            f"the gradient of '{name}' is dense, but {group_spec.rule.name} needs a sparse one; {remedy}",
        )
    if name in problems:
        return None

    spec, is_needed = StateSpec.of(param, group_spec, group, memory), param.grad is not None or bool(memory)
    state = spec.following_edits(packing.gathered(entry))
    spec.check(name, state, problems)
    step = state.get("step")
    if isinstance(step, Tensor) and (problem := storage_problem(step)):
        problems.add(InvalidTensor, name, f"state 'step' for '{name}' {problem}")
    elif step is not None and not is_counter(step, param) and is_needed:
        state["step"] = read_count(name, step, problems)
    if name in problems or not (is_needed or spec.is_ready(state)):
        return None
    grad_dtype = (param if param.grad is None else param.grad).dtype
    if param.grad is None and param.is_leaf and memory.takes_gradients:
        grad_dtype = getattr(param, "grad_dtype", None) or grad_dtype
    storage = storage_of(param, group_spec)
    # An average moves in every row, and a memory plan streams whole tensors.
    by_rows = sparse and sparse.by_rows and not group_spec.specialization.averages and not memory
    checked = CheckedParam(
        group_spec, storage, spec, grad_dtype, sparse, row_capacity(param, storage) if by_rows else 0
    )
    return StepParam(name, param, index, checked, packing.spread(state))


def _complete(item: StepParam, default_seed: int) -> None:
    """Allocate the state that is missing, and convert what exists if the parameter or its group's storage changed."""
    spec = item.checked.state_spec
    state = spec.fitted(packing.gathered({"step": None} | item.state), share=True)
    if spec.step_marks_new_state and isinstance(counter := state["step"], Tensor):
        # A skipped first step leaves a count of 0 and zeros. If the user has since given values, they are not new.
        for value in (state[tensor.key] for tensor in spec.tensors if tensor.is_moment):
            counter.clamp_(min=shards.local(value.codes if isinstance(value, packing.Packed) else value).any())
    item.state = spec.pinned(packing.spread(spec.completed(state, default_seed)))


def _separate_counters(params: Sequence[StepParam], new: Sequence[StepParam]) -> None:
    """Give a parameter a counter of its own if its state was copied from another's, with the same ``step`` tensor."""
    uses = Counter(id(item.state.get("step")) for item in params)
    for item in new:
        if isinstance(counter := item.state.get("step"), Tensor) and uses[id(counter)] > 1:
            uses[id(counter)] -= 1
            with torch.inference_mode(False):
                item.state["step"] = counter.clone()


def _overlapping(params: list[StepParam], problems: Problems) -> set[int]:
    """Find tensors that share memory, which would be a race, as one kernel writes them all at once.

    If one of a pair has no gradient, the ``id`` of its ``StepParam`` is returned, to leave it out.
    Otherwise both go to ``problems``.
    """
    written = []
    for item in params:
        written.append(((item, "parameter"), shards.local(item.param)))
        for key in item.checked.state_spec.kernel_keys:
            if isinstance(value := item.state.get(key), Tensor):
                written.append(((item, f"state '{key}' of"), shards.local(value)))
    left_out: set[int] = set()
    for pair in overlaps(written):
        if without_gradient := {id(item) for item, _ in pair if item.param.grad is None}:
            left_out |= without_gradient
            continue
        for (item, what), (other, other_what) in (pair, pair[::-1]):
            problems.add(
                InvalidTensor,
                item.name,
                f"{what} '{item.name}' shares memory with {other_what} '{other.name}'; "
                "to tie weights, use the same Parameter in both places, and otherwise clone one",
            )
    return left_out
