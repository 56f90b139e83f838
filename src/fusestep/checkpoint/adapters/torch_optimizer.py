"""Load state into an optimizer that is not fusestep's, such as one of torch's.

Its own ``load_state_dict`` matches by position and checks almost nothing, so the matching and the checks happen here.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.adapters.optimizer import SHAPE_KEY, LiveOptimizer
from fusestep.checkpoint.contents import put_back
from fusestep.errors import (
    FusestepWarning,
    GroupMismatch,
    InvalidState,
    InvalidTensor,
    ShapeMismatch,
    UnknownParameter,
)
from fusestep.optim.checks import Problems, is_lazy_or_meta
from fusestep.optim.state.counters import read_count
from fusestep.optim.state.export import torch_form
from fusestep.optim.state.matching import match, present_owners
from fusestep.optim.state.restore import unpack
from fusestep.optim.state.saved_groups import copy_like
from fusestep.optim.state.saved_values import check_values, has_underflowed, warn_of_underflow
from fusestep.optim.state.spec import StateSpec
from fusestep.optim.state.tensor_spec import StateTensorSpec, copied_beside, start_value
from fusestep.rules.state_keys import MASTER_KEYS
from fusestep.rules.torch_format import OPTIMIZER_STATE, format_of_saved

#: Group keys that keep their live values: the parameters, and the choice of implementation.
_LIVE_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
#: Options that decide which state tensors exist.
_STATE_SWITCHES = ("amsgrad", "centered")
#: State that torch's optimizers keep as one number for each parameter, not for each element.
_SCALAR_KEYS = ("step", "mu_product", "eta", "mu")
#: The state of torch's optimizers. Any other key is a wrapper's or the user's, and is neither checked nor cast.
_TORCH_KEYS = {*OPTIMIZER_STATE, *_SCALAR_KEYS, "step_size"}
NONNEGATIVE_KEYS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")


class TorchOptimizerLoad:
    """A checked copy of a state dict, in the live optimizer's order and on its devices, ready to ``apply``.

    The constructor leaves the optimizer unchanged. ``saved_by`` names the class that saved the state, if that is known.
    """

    def __init__(self, saved: dict[str, Any], live: LiveOptimizer, saved_by: str | None) -> None:
        self._live = live
        _, groups = unpack(saved, len(live.groups))
        for index, (live_group, saved_group) in enumerate(zip(live.groups, groups, strict=True)):
            self._check_same_algorithm(live_group, saved_group, index, saved_by)
        problems = Problems()
        with_masters = {key for key, entry in saved["state"].items() if MASTER_KEYS & entry.keys()}
        if any("rule" in group for group in groups):
            for key, entry in saved["state"].items():
                read_count(str(key), entry.get("step", 0), problems)
            problems.raise_any()
            saved = torch_form(saved)
        entries, groups = unpack(saved, len(live.groups))

        owners = match(live.groups, groups)
        self._rounded = {
            owner.name: None for key, key_owners in owners.items() if key in with_masters for owner in key_owners
        }
        self._states: dict[Tensor, dict[str, Any]] = {}
        self._underflowed: list[str] = []
        for key, entry in entries.items():
            present = present_owners(owners, key, problems)
            for name, param, _ in present if entry else ():
                self._add_state(name, param, entry, problems)
        problems.raise_any()
        if self._rounded:
            warnings.warn(
                f"{type(live.core).__name__} rounds the state or the masters of {len(self._rounded)} "
                f"parameters (first {next(iter(self._rounded))!r}), so the run will not continue bit for bit",
                FusestepWarning,
                stacklevel=2,
            )
        warn_of_underflow(self._underflowed)
        self._state_dict = put_back(self._in_live_order(saved, groups))

    def apply(self) -> None:
        """Load the prepared state dict into the optimizer."""
        self._live.optimizer.load_state_dict(self._state_dict)
        # torch also casts what others keep here, and scalars such as NAdam's running product, to the parameter's dtype.
        # Undo that.
        for param, entry in self._states.items():
            if entry and self._is_only_added(entry):
                self._live.core.state[param] = entry
                continue
            loaded = self._live.core.state.get(param, {})
            for key, value in entry.items():
                if self._is_added(key) and key in loaded:
                    loaded[key] = value
                elif (
                    key != "step"
                    and (param.ndim or key in _SCALAR_KEYS)
                    and _is_scalar(value)
                    and _is_scalar(loaded.get(key))
                ):
                    loaded[key] = value.to(loaded[key].device)

    def _check_same_algorithm(
        self, live: Mapping[str, Any], saved: Mapping[str, Any], index: int, saved_by: str | None
    ) -> None:
        """Raise if a group was saved by another kind of optimizer, or with a switch that changes its update."""
        core = self._live.core
        class_names = {base.__name__.lower() for base in type(core).__mro__}
        switch = "decoupled_weight_decay"
        missing = [key for key in core.defaults if key not in saved and key not in (*_LIVE_KEYS, switch, "maximize")]
        if saved_by in [type(wrapper).__name__ for wrapper in self._live.layers[:-1]]:
            saved_by = None  # earlier releases named the wrapper
        elif saved_by is not None and len(self._live.layers) > 1:
            missing = []  # wrappers add their options to the core's defaults
        if "rule" in saved:
            is_reference = not class_names.isdisjoint({str(saved["rule"]), format_of_saved(saved).class_name})
            is_reference &= not (missing and "adafactor" in class_names)  # torch and transformers each have one
            wrong = not is_reference and f"the rule {saved['rule']!r}"
            wrong = wrong or (
                not _same(saved.get("cautious", False), False) and "caution" not in live and "a cautious optimizer"
            )
            wrong = wrong or (not _same(saved.get("shrink", 0), 0) and "SGD with `shrink`, which torch lacks")
        elif saved_by is not None and saved_by.lower() not in class_names:
            wrong = saved_by
        else:
            wrong = bool(missing) and f"an optimizer without {', '.join(missing)}"
        if not wrong and switch in live and not _same(saved.get(switch, live[switch]), live[switch]):
            wrong = f"an optimizer with {switch}={saved[switch]!r}"
        if wrong:
            raise GroupMismatch(
                f"group {index} was saved by {wrong}, but this is {type(core).__name__}; "
                "load it into the kind of optimizer that saved it"
            )
        for switch in _STATE_SWITCHES:
            if switch in live and not _same(saved.get(switch, live[switch]), live[switch]):
                raise InvalidState(f"group {index} was saved with {switch}={saved[switch]!r}; build the optimizer so")

    def _add_state(self, name: str, param: Tensor | None, entry: Mapping[str, Any], problems: Problems) -> None:
        """Check one parameter's saved state, and keep a copy that is placed like the parameter."""
        if param is None:
            problems.add(UnknownParameter, name, f"there is state for {name!r}, but no such parameter here")
            return
        if is_lazy_or_meta(param):
            problems.add(InvalidTensor, name, f"{name!r} is lazy or meta; make it real first")
            return
        entry = dict(entry)
        if isinstance(shape := entry.pop(SHAPE_KEY, None), Tensor) and shape.tolist() != list(param.shape):
            shapes = f"was saved for the shape {shape.tolist()}, but has {list(param.shape)} here"
            problems.add(ShapeMismatch, name, f"{name!r} {shapes}; is it another model's?")
        keeps_shapes = keeps_torchs_shapes(self._live.core)
        added = {key: entry.pop(key) for key in list(entry) if self._is_added(key)}
        arrays = {
            key: value
            for key, value in entry.items()
            if isinstance(value, Tensor) and key not in _SCALAR_KEYS and (keeps_shapes or value.shape == param.shape)
        }
        # We do not know this optimizer's rule, so each tensor keeps the dtype in which it was saved.
        tensors = [
            StateTensorSpec(key, value.dtype, nonnegative=key in NONNEGATIVE_KEYS) for key, value in arrays.items()
        ]
        floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point]
        spec = StateSpec(param, tensors)
        spec.check(name, arrays, problems)
        if keeps_shapes:
            check_values(name, arrays, floats, problems)
        if name in problems:
            return
        if any(tensor.dtype.itemsize > param.element_size() for tensor in floats):
            self._rounded[name] = None
        fitted = spec.fitted(arrays, share=False)
        self._states[param] = {key: fitted[key] if key in fitted else tree.host_copy(entry[key]) for key in entry}
        self._states[param] |= copied_beside(added, param)
        if {"exp_avg", "exp_avg_sq"} <= fitted.keys():
            divisor = fitted.get("max_exp_avg_sq", fitted["exp_avg_sq"])
            self._underflowed += [name] if has_underflowed([fitted["exp_avg"]], divisor) else []

    def _is_added(self, key: str) -> bool:
        """Return whether a key of a parameter's state is known to be a wrapper's or the user's, not the optimizer's."""
        return keeps_torchs_shapes(self._live.core) and key not in _TORCH_KEYS

    def _is_only_added(self, entry: Mapping[str, Any]) -> bool:
        """Return whether the optimizer itself has nothing in ``entry``. torch's loaders fail on such a one."""
        return type(self._live.core).__module__.startswith("torch.optim") and all(map(self._is_added, entry))

    def _in_live_order(self, saved: Mapping[str, Any], groups: Any) -> dict[str, Any]:
        """Build the state dict to load: the saved options and state, with ids in the live parameters' order."""
        ids: dict[Tensor, int] = {}
        merged = []
        for live, saved_group in zip(self._live.optimizer.param_groups, groups, strict=True):
            values = {
                key: copy_like(value, live.get(key)) for key, value in saved_group.items() if key not in _LIVE_KEYS
            }
            merged.append({**live, **values, "params": [ids.setdefault(param, len(ids)) for param in live["params"]]})
        if isinstance(self._live.core, torch.optim.Adagrad):  # Adagrad creates its state only in its constructor
            for group, live in zip(merged, self._live.groups, strict=True):
                for param in (p for p in live["params"] if p not in self._states and not is_lazy_or_meta(p)):
                    start = StateTensorSpec("sum", param.dtype, group["initial_accumulator_value"])
                    self._states[param] = {"step": torch.tensor(0.0), "sum": start_value(param, start)}
        others = tree.host_copy({key: value for key, value in saved.items() if key not in ("state", "param_groups")})
        state = {ids[param]: entry for param, entry in self._states.items() if not self._is_only_added(entry)}
        return {**others, "state": state, "param_groups": merged}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim


def _same(saved: Any, live: Any) -> bool:
    return isinstance(saved, int | float | None) and saved == live


def keeps_torchs_shapes(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether each of the optimizer's state tensors, scalars apart, is known to have its parameter's shape."""
    torch_bases = [base for base in type(optimizer).__mro__ if base.__module__.startswith("torch.optim")]
    return len(torch_bases) > 1 and not isinstance(optimizer, torch.optim.LBFGS | torch.optim.Adafactor)
