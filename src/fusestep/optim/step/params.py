"""Find the parameters that take part in a step, check them fully, and prepare their state.

This is the slow path. It runs on the first step, and again whenever the plan no longer fits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.formats import Storage
from fusestep.compiler.passes import Variant
from fusestep.compiler.variants import compile_rule
from fusestep.errors import InvalidState, InvalidTensor
from fusestep.optim.checks import Problems, check_param_and_grad, overlaps, storage_problem
from fusestep.optim.groups import Groups, distinct_parameters, positions
from fusestep.optim.matrices import check_matrix
from fusestep.optim.options import GroupSpec
from fusestep.optim.state import packing
from fusestep.optim.state.counters import is_counter, place_counters, read_count
from fusestep.optim.state.spec import StateSpec
from fusestep.optim.state.storage import storage_of
from fusestep.sharding import shards


@dataclass
class StepParam:
    """A parameter that takes part in a step, with state that is not yet stored in the optimizer."""

    name: str
    param: Tensor
    group_spec: GroupSpec
    storage: Storage
    state_spec: StateSpec
    #: Its state as ``packing.gathered`` gives it, with each 8-bit tensor as one value.
    values: dict[str, Any]

    @property
    def state(self) -> dict[str, Any]:
        """Its state as ``optimizer.state`` holds it."""
        return packing.spread(self.values)

    @property
    def grad_dtype(self) -> torch.dtype:
        """The real dtype in which a kernel reads the gradient. An absent one is expected to have the parameter's."""
        return (self.param if self.param.grad is None else self.param.grad).dtype.to_real()

    def variant(self) -> Variant:
        """Return the programs that update this parameter."""
        return compile_rule(self.group_spec.rule, self.group_spec.specialization, self.storage, self.grad_dtype)

    def label(self) -> str:
        """Describe its rule, dtypes and state for ``explain``."""
        dtypes = dict.fromkeys(tensor.dtype for tensor in (self.param, self.param.grad) if tensor is not None)
        kinds = " with gradients in ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        kinds += ", rounded stochastically" * self.storage.weight.stochastic
        narrow = {spec.key for spec in self.state_spec.tensors if spec.dtype == torch.bfloat16}
        keys = (f"{key} in bfloat16" if key in narrow else key for key in self.state_spec.kernel_keys)
        return f"{self.group_spec.rule.name} on {kinds} ({', '.join(keys)})"


def find_params(groups: Groups, group_specs: Sequence[GroupSpec], state: Mapping[Tensor, Any]) -> list[StepParam]:
    """Check every parameter that has a gradient, and prepare its state. Change nothing in the optimizer.

    A trainable parameter that has no gradient just now is included too, if its state is ready as it is. That way,
    gradients that come and go do not cost a new plan each time.
    """
    problems = Problems()
    params = []
    for name, param, index in list(distinct_parameters(groups)):
        entry = state.get(param, {})
        if param.grad is not None:
            if checked := _checked(name, param, entry, groups[index], group_specs[index], problems):
                params.append(checked)
        elif entry and param.requires_grad:
            # Without a gradient, a problem only keeps the parameter out of the plan.
            checked = _checked(name, param, entry, groups[index], group_specs[index], Problems())
            if checked and checked.state_spec.is_ready(checked.values):
                params.append(checked)
    problems.raise_any()

    params = _without_overlaps(params, problems)
    problems.raise_any()
    # Compile now, so that a bad rule is refused before its state is allocated. Muon's rule, the only one with
    # ``rule_options``, is compiled by ``MatrixPlan``.
    for item in params:
        if item.group_spec.rule_options is None:
            item.variant()
    with torch.inference_mode(False), torch.no_grad():
        place_counters((item.param, item.values) for item in params)
        seeds = positions(groups)
        for item in params:
            # Existing state follows a parameter that was moved or cast, and a group whose storage was changed.
            fitted = item.state_spec.fitted(item.values, share=True)
            item.values = item.state_spec.completed(fitted, seeds[id(item.param)])
    return params


def _checked(
    name: str, param: Tensor, entry: Any, group: Mapping[str, Any], group_spec: GroupSpec, problems: Problems
) -> StepParam | None:
    """Check a parameter, its gradient and its state. If anything is wrong, add to ``problems`` and return ``None``."""
    check_param_and_grad(name, param, param.grad, problems)
    if name not in problems and not isinstance(entry, Mapping):
        problems.add(InvalidState, name, f"state for '{name}' is a {type(entry).__name__}, not a dict")
    check_matrix(name, param, group_spec, problems)
    if name in problems:
        return None

    spec, values = StateSpec.of(param, group_spec, group), packing.gathered(entry)
    spec.check(name, values, problems)
    step = values.get("step")
    if isinstance(step, Tensor) and (problem := storage_problem(step)):
        problems.add(InvalidTensor, name, f"state 'step' for '{name}' {problem}")
    elif step is not None and not is_counter(step, param) and param.grad is not None:
        values["step"] = read_count(name, step, problems)
    if name in problems:
        return None
    return StepParam(name, param, group_spec, storage_of(param, group_spec), spec, values)


def _without_overlaps(params: list[StepParam], problems: Problems) -> list[StepParam]:
    """Find tensors that share memory, which would be a race, as one kernel writes them all at once.

    If one of a pair has no gradient, its parameter is left out. Otherwise both go to ``problems``.
    """
    written = []
    for item in params:
        written.append(((item, "parameter"), shards.local(item.param)))
        state = item.state
        for key in item.state_spec.kernel_keys:
            if isinstance(value := state.get(key), Tensor):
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
    return [item for item in params if id(item) not in left_out]
