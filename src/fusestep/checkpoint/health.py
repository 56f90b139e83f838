"""Judge the values in a checkpoint: whether a load would refuse them, and whether the run has diverged.

The same judgement serves for live state that is about to be saved and for a file. It looks only at each tensor's
lowest and highest value, which cost one transfer for each device.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusestep.checkpoint import names, tree
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.run import Run
from fusestep.checkpoint.adapters.torch_optimizer import NONNEGATIVE_KEYS, TorchOptimizerLoad, keeps_torchs_shapes
from fusestep.checkpoint.contents import Contents, is_optimizer_state
from fusestep.errors import InvalidState
from fusestep.optim.checks import Problems, storage_problem
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.options import rule_of
from fusestep.optim.state.matching import names_by_id
from fusestep.optim.state.packing import Packed
from fusestep.optim.state.saved_values import check_values
from fusestep.optim.state.tensor_spec import StateTensorSpec
from fusestep.rules.state_keys import SCALES
from fusestep.rules.torch_format import OPTIMIZER_STATE
from fusestep.sharding import shards
from fusestep.validation import real_number

#: Returns a tensor with its values, given one that may be only a placeholder for them.
Fetch = Callable[[Tensor], Tensor]


class Fault(NamedTuple):
    """Something wrong with a checkpoint's values: a phrase that says what, and the parameter if there is one."""

    phrase: str
    parameters: tuple[str, ...] = ()

    def error(self, consequence: str) -> InvalidState:
        return InvalidState(f"{self.phrase}{consequence}", parameters=self.parameters)


@dataclass(frozen=True)
class Health:
    """What ``examine`` found. Tensors go by labels for messages, such as ``the weight 'bias'``."""

    #: Why no run could go on from these values: a load refuses them, or a weight or a state holds NaN.
    fault: Fault | None = None
    #: The labels of the model's and the objects' tensors that are finite, and of those that are not.
    finite: frozenset[str] = frozenset()
    nonfinite: frozenset[str] = frozenset()
    #: Those of ``nonfinite`` that are trained. They may be masks, which only an earlier checkpoint can tell.
    infinite_weights: frozenset[str] = frozenset()

    @classmethod
    def of_ranks(cls, each: list[Health]) -> Health:
        """Return the health of a checkpoint, given that of each rank's share."""
        nonfinite = frozenset[str]().union(*(health.nonfinite for health in each))
        return cls(
            next((health.fault for health in each if health.fault), None),
            frozenset[str]().union(*(health.finite for health in each)) - nonfinite,
            nonfinite,
            frozenset[str]().union(*(health.infinite_weights for health in each)),
        )


def refuse_unloadable(contents: Contents, run: Run) -> None:
    """Raise if ``load`` would refuse to put ``contents``, which were just taken from ``run``, back into it."""
    states = [state for state in _states(contents, run) if state.spec is not None]
    if fault := _state_fault(states, _extremes([state.tensor for state in states], shards.local)):
        raise fault.error(
            ", so it could not be loaded, and nothing was saved. Resume from an earlier checkpoint, or leave the "
            "optimizer out. The optimizer's `nonfinite` option keeps bad gradients out of its state"
        )
    check_layout(contents, run)


def check_layout(contents: Contents, run: Run) -> None:
    """Raise the loader's own error if it would refuse a live optimizer's options, or the shape of an edited state."""
    for live, saved in _optimizers(contents, run):
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        params = dict(zip(keys, (param for group in live.groups for param in group["params"]), strict=False))
        specs = _specs(live).keys() - {"mu_product"}  # NAdam's is one number for each parameter
        misshapen = {
            key: entry
            for key, entry in saved["state"].items()
            if key in params
            and any(isinstance(v, Tensor) and k in specs and v.shape != params[key].shape for k, v in entry.items())
            and not _has_reduced_shapes(live, params[key], entry)
        }
        # The saved names may be the model's, which ``live`` lacks. The order is the same, so match by that.
        groups = [{k: v for k, v in group.items() if k != "param_names"} for group in saved["param_groups"]]
        saved = {**saved, "param_groups": groups}
        # The loader gets only these, since it waits for the device on each.
        live.check({**saved, "state": misshapen})
        if misshapen and not live.is_fused:
            TorchOptimizerLoad({**saved, "state": misshapen}, live, None)


def _has_reduced_shapes(live: LiveOptimizer, param: Tensor, entry: Mapping[str, Any]) -> bool:
    """Return whether each tensor of a fusestep optimizer's state has its shape, which need not be the parameter's."""
    if not isinstance(live.core, FusedOptimizer):
        return False
    specs = (spec for spec in live.core._state_spec(param).tensors if isinstance(entry.get(spec.key), Tensor))
    return all(entry[spec.key].shape == spec.template(param).shape for spec in specs)


def examine(contents: Contents, run: Run, fetch: Fetch = shards.local) -> Health:
    """Judge the parts of ``contents`` that ``run`` would load."""
    states, tensors = list(_states(contents, run)), list(_tensors(contents, run))
    extremes = _extremes([state.tensor for state in states] + [item.tensor for item in tensors], fetch)
    tensors = [item for item in tensors if id(item.tensor) in extremes]
    nonfinite = [item for item in tensors if not all(map(math.isfinite, extremes[id(item.tensor)]))]
    with_nan = [item for item in nonfinite if item.is_weight and math.isnan(extremes[id(item.tensor)][0])]
    fault = Fault(f"{with_nan[0].label} holds NaN", tuple(item.name for item in with_nan)) if with_nan else None
    labels = frozenset(item.label for item in nonfinite)
    return Health(
        fault or _state_fault(states, extremes) or _number_fault(contents, run),
        frozenset(item.label for item in tensors) - labels,
        labels,
        frozenset(item.label for item in nonfinite if item.is_trained),
    )


class _Labeled(NamedTuple):
    """A tensor of the model or of an object."""

    label: str
    name: str
    tensor: Tensor
    is_weight: bool
    is_trained: bool


class _StateTensor(NamedTuple):
    """A tensor of an optimizer's state. It has a ``spec`` if a load checks its values."""

    parameter: str
    key: str
    tensor: Tensor
    spec: StateTensorSpec | None


def _tensors(contents: Contents, run: Run) -> Iterator[_Labeled]:
    outside = (contents.outside or {}) if run.optimizer is not None else {}
    model = (contents.model or {}) if run.model is not None else {}
    weights, frozen = {*names.parameter_names(contents), *outside}, set(contents.frozen or ())
    for name, value in {**model, **outside}.items():
        if isinstance(value, Tensor):
            is_weight = name in weights
            label = f"the {'weight' if is_weight else 'buffer'} {name!r}"
            yield _Labeled(label, name, value, is_weight, is_weight and name not in frozen)
    for name, obj in run.objects.items():
        params = dict(obj.named_parameters()) if isinstance(obj, nn.Module) else {}
        state = None if isinstance(obj, Optimizer) else (contents.objects or {}).get(name)
        for path, tensor in _leaves(state, ("objects", name)):
            param = params.get(str(path[-1]))
            is_trained = param is not None and param.requires_grad
            yield _Labeled(tree.show(path), str(path[-1]), tensor, param is not None, is_trained)


def _leaves(value: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple) and len(path) < tree.MAX_DEPTH:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*path, key))


def _optimizers(contents: Contents, run: Run) -> Iterator[tuple[LiveOptimizer, dict[str, Any]]]:
    """Yield the run's optimizer, and any among its objects, each with its state dict in ``contents``."""
    objects = [(obj, (contents.objects or {}).get(name)) for name, obj in run.objects.items()]
    for obj, saved in [(run.optimizer, contents.optimizer), *objects]:
        if isinstance(obj, Optimizer) and saved is not None and is_optimizer_state(saved):
            yield LiveOptimizer(obj, None), saved


def _specs(live: LiveOptimizer) -> dict[str, StateTensorSpec]:
    """Return, by key, the state tensors whose values a load into this optimizer checks."""
    if not isinstance(live.core, FusedOptimizer):
        keys = OPTIMIZER_STATE if keeps_torchs_shapes(live.core) else ()
        return {key: StateTensorSpec(key, torch.float64, nonnegative=key in NONNEGATIVE_KEYS) for key in keys}
    rules = [rule_of(group, live.core._rule, None) for group in live.core.param_groups]
    return {
        state.name: StateTensorSpec(state.name, torch.float64, rule._start(group, state), state.nonnegative)
        for rule, group in zip(rules, live.core.param_groups, strict=True)
        for state in rule._per_param
    }


def _states(contents: Contents, run: Run) -> Iterator[_StateTensor]:
    for live, saved in _optimizers(contents, run):
        specs, parameter_names = _specs(live), names_by_id(saved["param_groups"])
        for path, tensor in _leaves(saved["state"], ()):
            key = str(path[:2][-1])  # a tensor may also stand directly under a key that is no parameter
            spec = specs.get(key.removesuffix(SCALES))
            yield _StateTensor(parameter_names.get(path[0], str(path[0])), key, tensor, spec)


def _state_fault(states: list[_StateTensor], extremes: Mapping[int, list[float]]) -> Fault | None:
    """Put each state's extremes through the loader's check. Where the loader has none, only NaN is a fault."""
    for name, key, tensor, spec in states:
        ends = extremes.get(id(tensor), [0.0])
        if all(0 <= end < math.inf for end in ends):
            continue
        value: Tensor | Packed = torch.tensor(ends, dtype=torch.float64, device="cpu")
        if key.endswith(SCALES) and isinstance(value, Tensor):
            value = Packed(value.new_zeros((), dtype=torch.uint8), value)
        spec = spec or StateTensorSpec(key, torch.float64, start=math.inf)
        problems = Problems()
        check_values(name, {spec.key: value}, [spec], problems)
        try:
            problems.raise_any()
        except InvalidState as error:
            return Fault(str(error).rpartition("; ")[0], (name,))  # without the advice, which is for a load
    return None


def _number_fault(contents: Contents, run: Run) -> Fault | None:
    """Find a loss scale or a learning rate with which every later step would be skipped or ruined."""
    scaler = contents.scaler if run.scaler is not None and isinstance(contents.scaler, Mapping) else {}
    if (scale := real_number(scaler.get("scale"))) is not None and not 0 < scale < math.inf:
        return Fault(f"the scaler's scale is {scale}")
    rates = [group.get("lr") for _, saved in _optimizers(contents, run) for group in saved["param_groups"]]
    return next((Fault(f"a learning rate is {lr}") for lr in rates if isinstance(lr, float) and math.isnan(lr)), None)


def _extremes(tensors: list[Tensor], fetch: Fetch) -> dict[int, list[float]]:
    """Return the lowest and the highest value of each floating-point tensor, by its ``id``. Both are NaN if any is."""
    pending: dict[tuple[torch.device, torch.dtype], dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
    for key, tensor in {id(t): t for t in tensors if t.is_floating_point() or t.is_complex()}.items():
        value = fetch(tensor)
        if storage_problem(value) or not value.numel() or value.dtype == torch.float4_e2m1fn_x2:
            continue
        value = value.detach()
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        value = value.bfloat16() if value.element_size() == 1 else value
        pending[value.device, value.dtype][key] = value.aminmax()
    result: dict[int, list[float]] = {}
    for device in {device for device, _ in pending}:
        batches = [batch for (place, _), batch in pending.items() if place == device]
        stacks = [torch.stack([end for ends in batch.values() for end in ends]) for batch in batches]
        rows = torch.cat(stacks).view(-1, 2).tolist()
        result |= zip((key for batch in batches for key in batch), rows, strict=True)
    return result
