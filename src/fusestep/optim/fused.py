"""The optimizer that runs any rule."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import torch
from torch import Tensor

from fusestep._compat.distributed import zero_redundancy_group
from fusestep._compat.optimizer import optimizer_step, state_dict_hooks
from fusestep.backends.backend import Scalars
from fusestep.compiler.variants import compile_float32
from fusestep.errors import InvalidParameter
from fusestep.graph.recorder import is_recording
from fusestep.optim.base import BaseOptimizer, run_closure
from fusestep.optim.checks import Problems
from fusestep.optim.distributed.collective import check_process_group
from fusestep.optim.groups import distinct_parameters, parameter_name
from fusestep.optim.guard import Guard, LossScale, NonFinite, check_max_grad_norm
from fusestep.optim.matrices import check_matrix
from fusestep.optim.options import GUARD_OPTIONS, STORAGE_OPTIONS, GroupSpec, read_group
from fusestep.optim.state.export import export_state, listed_keys, torch_form, without_templates
from fusestep.optim.state.restore import StateDictLoad
from fusestep.optim.state.state_map import StateMap
from fusestep.optim.step.explain import explain
from fusestep.optim.step.params import find_params
from fusestep.optim.step.plan import Plan
from fusestep.optim.step.recorded import SCALER_ATTRIBUTES, RecordedStep
from fusestep.optim.step.sequence import Step, checked_step
from fusestep.rules.rule import REQUIRED, Rule
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_T = TypeVar("_T")

#: torch's options that every optimizer takes. The last three choose among torch's implementations.
_COMMON_OPTIONS = ("maximize", "differentiable", "foreach", "fused", "capturable")


class FusedOptimizer(BaseOptimizer):
    """Applies ``rule`` to all parameters in one kernel, behind an optional guard.

    ``options`` are the rule's keywords, and ``maximize``. A group may have its own, and its own ``rule``.

    Args:
        max_grad_norm: clip by one L2 norm over all gradients; ``inf`` only measures it.
        loss_scale: the factor that ``scale`` applies and the step removes, or ``"dynamic"``.
        nonfinite: ``"skip"`` or ``"raise"`` on a NaN or infinite gradient. ``None`` means ``"skip"`` if
            either option above is set, and otherwise no check.
        master_weights: ``"exact"`` keeps float32 precision for bfloat16 and float16 parameters. ``"nearest"``
            and ``"stochastic"`` keep no master, and round each update that way.
        state_dtype: how moments are stored: ``torch.float32``, ``torch.bfloat16`` or ``torch.int8``. Small, complex
            and float64 parameters keep them at full precision.
        process_group: ranks that hold other parameters, as the stages of a pipeline do, and that share the norm
            and the verdict. The meshes of ``DTensor`` parameters and a ``ZeroRedundancyOptimizer`` need none.
    """

    #: Tells ``GradScaler`` to leave unscaling and skipping to the step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Params,
        rule: Rule,
        *,
        max_grad_norm: float | None = None,
        loss_scale: LossScale = None,
        nonfinite: NonFinite = None,
        master_weights: str = "exact",
        state_dtype: torch.dtype = torch.float32,
        process_group: ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(rule, Rule):
            raise invalid("rule", rule, "decorate a function with @fusestep.rule")
        known = [*(keyword.name for keyword in rule.keywords), *rule._options, *_COMMON_OPTIONS]
        for option in options.keys() - known:
            raise invalid(option, options[option], f"the options of '{rule.name}' are {', '.join(known)}")
        storage = {"master_weights": master_weights, "state_dtype": state_dtype}
        defaults = {k.name: k.default for k in rule.keywords if k.default is not REQUIRED} | {"maximize": False}
        defaults |= {**rule._options, **options}
        if all(keyword.name in defaults for keyword in rule.keywords):
            read_group(defaults | storage, None, rule, Scalars([]))
        check_process_group(process_group)
        self._process_group = zero_redundancy_group() if process_group is None else process_group
        self._rule = rule
        self._given = frozenset(options)
        self._storage = {key: value for key, value in storage.items() if value != STORAGE_OPTIONS[key][0]}
        self._guard = Guard(max_grad_norm, loss_scale, nonfinite)
        self._plan: Plan | None = None

        if isinstance(params, Tensor | torch.nn.Module) or not isinstance(params, Iterable):
            raise InvalidParameter(f"params is one {type(params).__name__}; pass a list, or model.parameters()")
        param_list: list[Any] = list(params)
        if not param_list:
            raise InvalidParameter("optimizer got an empty parameter list; was a generator already used up?")
        super().__init__(param_list, defaults)

    # The step

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _T]) -> _T: ...

    @optimizer_step
    def step(self, closure: Callable[[], _T] | None = None) -> _T | None:
        """Unscale, check, clip and update. ``.grad`` is only read. A refused step changes nothing."""
        loss = run_closure(closure)
        if is_recording():
            reads_skip_flag = self._guard.nonfinite == "raise"
            RecordedStep(self, self._read_groups, self._prepare, self._take_step, reads_skip_flag).record()
        else:
            self._take_step()
        return loss

    def _take_step(self) -> None:
        try:
            self._prepare(start_early=True).run()
        except BaseException:
            # GradScaler removes these only after a step that returns, and would compound a stale scale.
            for name in SCALER_ATTRIBUTES:
                self.__dict__.pop(name, None)
            raise

    def _prepare(self, start_early: bool = False) -> Step:
        """Check the options and the tensors, and return a step that is ready to run.

        The last plan is used again if it still fits. If anything is refused, nothing that the user can see changes.
        """
        attributes, groups, guard = self.__dict__, self.param_groups, self._guard
        scalars = guard.step_scalars(attributes.get("grad_scale"), attributes.get("found_inf"))
        group_specs = self._read_groups(scalars)
        has_scaler = "found_inf" in attributes
        step = None
        if self._plan is not None and self._plan.fits_groups(groups, group_specs):
            step = checked_step(self._plan, guard, self.state, scalars, has_scaler, start_early)
        if step is None:
            params = find_params(groups, group_specs, self.state)
            self._plan = Plan(groups, group_specs, params, len(scalars.values), self._process_group)
            for item in params:
                entry = self.state.setdefault(item.param, {})
                entry.clear()
                entry.update(item.state)
            step = checked_step(self._plan, guard, self.state, scalars, has_scaler, start_early=False)
        assert step is not None
        return step

    def _read_groups(self, scalars: Scalars | None = None) -> list[GroupSpec]:
        """Check each group's options, and append its numbers to ``scalars``."""
        scalars = scalars or Scalars([])
        return [read_group(group, index, self._rule, scalars) for index, group in enumerate(self.param_groups)]

    def scale(self, loss: Tensor) -> Tensor:
        """``loss`` times the loss scale, to call ``backward`` on. With no scale, ``loss`` itself."""
        if self._guard.dynamic:
            factor = self._guard.dynamic_scale()
            return loss * (factor if factor.is_cpu else factor.to(loss.device))
        return loss if self._guard.fixed_scale is None else loss * self._guard.fixed_scale

    # What the last step found

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm, unscaled and before clipping, or ``None`` if it took none. Does not wait."""
        return self._guard.field("norm").to(torch.float32) if self._guard.measured else None

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped, as a bool tensor. Does not wait."""
        return self._guard.field("skipped") != 0

    @property
    def step_count(self) -> int:
        """The number of updates done, skips not counted. Waits for the device."""
        return int(self._guard.field("step_count"))

    @property
    def loss_scale(self) -> Tensor | None:
        """The factor that ``scale`` applies now, or ``None``. Does not wait."""
        if not self._guard.scales:
            return None
        return self._guard.dynamic_scale() * (self._guard.fixed_scale or 1.0)

    @property
    def max_grad_norm(self) -> float | None:
        """The clipping limit. It may be changed between steps."""
        return self._guard.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._guard.max_grad_norm = check_max_grad_norm(value)

    def explain(self) -> str:
        """Which back end, kernels and bytes the last step used."""
        return explain(self._plan, self._guard)

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or refuse it and change nothing."""
        index = len(self.param_groups)
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise InvalidParameter(f"group {index} must be a dict with the key 'params'")
        # A ZeroRedundancyOptimizer repeats the constructor's keywords in every group.
        for option in param_group.keys() & GUARD_OPTIONS:
            if not self._guard.option_equals(option, param_group[option]):
                raise invalid(option, param_group[option], "one guard serves all groups; give it to the constructor")
        group = self._storage | param_group
        rule = group.get("rule", self._rule)
        if isinstance(rule, Rule) and rule is not self._rule:
            # Another rule's keywords may share names with ours, but not meanings. Only a gap is filled.
            inherited = {k.name for k in rule.keywords if k.default is REQUIRED or k.name == "lr"} & self._given
            group = {k.name: k.default for k in rule.keywords if k.name not in inherited} | {**rule._options, **group}
        self._check_group(self.defaults | group, index)

        if not isinstance(group["params"], Tensor | set) and isinstance(group["params"], Iterable):
            group["params"] = entries = list(group["params"])
            list(distinct_parameters([*self.param_groups, _as_group(entries)]))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "optimizer contains a parameter group with duplicate")
                super().add_param_group(group)
        except (TypeError, ValueError) as error:
            raise InvalidParameter(f"group {index}: {error}") from error
        problems, group_spec = Problems(), read_group(group, index, self._rule, Scalars([]))
        for position, param in enumerate(self.param_groups[-1]["params"]):
            check_matrix(parameter_name(group, index, position), param, group_spec, problems)
        if problems:
            self.param_groups.pop()
            problems.raise_any()
        # As in torch, the caller's dict becomes the group.
        param_group.update(group)
        self.param_groups[-1] = param_group

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        group_spec = read_group(group, index, self._rule, Scalars([]))
        compile_float32(group_spec.rule, group_spec.specialization)  # refuse a bad rule now, not at a step

    # Saving, loading and copying

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with nothing rounded. As in torch, the moments are the live tensors."""
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        saved = export_state(self.param_groups, self._rule, self.state, self._guard.saved_fields(), portable=True)
        for hook in state_dict_hooks(self, "state_dict_post"):
            saved = _or_else(hook(self, saved), saved)
        return saved

    def _state_keys(self, param: Tensor) -> list[str]:
        group = next(group for group in self.param_groups if any(param is other for other in group["params"]))
        return listed_keys(param, read_group(group, None, self._rule, Scalars([])), group)

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state as ``torch.optim`` would have saved it: no masters, codes, loss scale or templates."""
        with without_templates():
            saved = export_state(self.param_groups, self._rule, self.state, {}, portable=False)
        return copy.deepcopy(torch_form(saved))

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The checks of ``load_state_dict``. Changes nothing, and so runs no hooks."""
        StateDictLoad(state_dict, self.param_groups, self._rule)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Check everything, then change everything; or change nothing. Each state is copied."""
        saved = state_dict.copy() if isinstance(state_dict, dict) else state_dict
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            saved = _or_else(hook(self, saved), saved)
        load = StateDictLoad(saved, self.param_groups, self._rule)
        states = load.states()

        self._guard.restore(load.guard_fields)
        for group, restored in zip(self.param_groups, load.groups, strict=True):
            group.update(restored)
        self.state = StateMap(dict, states)
        self._plan = None  # it holds the old seeds
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {key: self.__dict__[key] for key in ("_rule", "_given", "_storage", "_guard", "_process_group")}
        return {**super().__getstate__(), **attributes}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A process group cannot be copied, and is shared."""
        memo[id(self._process_group)] = self._process_group
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_process_group", None)
        self._plan = None


def _or_else(result: _T | None, otherwise: _T) -> _T:
    return otherwise if result is None else result


def _as_group(entries: list[Any]) -> dict[str, Any]:
    """A group of parameters that may still be (name, parameter) pairs."""
    pairs = [entry for entry in entries if isinstance(entry, tuple) and len(entry) == 2]
    if len(pairs) < len(entries):
        return {"params": [entry for entry in entries if not isinstance(entry, tuple)]}
    return {"params": [param for _, param in pairs], "param_names": [name for name, _ in pairs]}
