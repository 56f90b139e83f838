"""``FusedOptimizer``: the base class that runs an update rule behind the interface of ``torch.optim``."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import torch
from torch import Tensor

from fusestep._compat import accelerate
from fusestep._compat.distributed import building_zero_redundancy, zero_redundancy_group
from fusestep._compat.optimizer import optimizer_step, state_dict_hooks
from fusestep._signals import deferred_signals
from fusestep.backends.backend import Scalars
from fusestep.backends.selection import asks_for_portable
from fusestep.errors import InvalidParameter
from fusestep.graph.recorder import is_recording
from fusestep.optim.backward.hooks import release
from fusestep.optim.backward.taker import GradientTaker
from fusestep.optim.base import BaseOptimizer, run_closure
from fusestep.optim.distributed.collective import check_process_group
from fusestep.optim.groups import distinct_parameters
from fusestep.optim.guard import Guard, LossScale, NonFinite, check_max_grad_norm
from fusestep.optim.keywords import plain_options, read_keywords
from fusestep.optim.memory_plan import MemoryPlan, Offload
from fusestep.optim.new_group import check_rule, complete_as_torch, with_own_rule
from fusestep.optim.options import GroupSpec, guard_options, read_group, rule_of
from fusestep.optim.scaler import UnscalesUnlessWrapped
from fusestep.optim.state.export import export_state, listed_keys, torch_form, without_templates
from fusestep.optim.state.restore import StateDictLoad
from fusestep.optim.state.shared import values_for_new_group
from fusestep.optim.state.spec import StateSpec
from fusestep.optim.state.state_map import SettledState, StateMap
from fusestep.optim.step.explain import explain
from fusestep.optim.step.plan_cache import PlanCache, StepInputs
from fusestep.optim.step.recorded import SCALER_ATTRIBUTES, RecordedStep, step_observer
from fusestep.optim.step.sequence import Step
from fusestep.optim.weight_swap import Average, AverageSwap, running_averages, zero_lacks
from fusestep.rules.rule import Rule
from fusestep.rules.torch_format import format_of
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_T = TypeVar("_T")


class FusedOptimizer(BaseOptimizer):
    """An optimizer that compiles an update rule into kernels over all parameters.

    This is the base class of ``AdamW`` and the other named optimizers. Use it directly to run a rule of your own; see
    ``fusestep.rule``. A step unscales the gradients, measures their norm, clips them and applies the rule, without
    writing to ``.grad``. The part before the rule is the *guard*, which can also skip the step. It is off unless
    ``max_grad_norm``, ``max_tensor_norm``, ``loss_scale`` or ``nonfinite`` is set.

    A group may have its own ``rule``, keywords of that rule, ``maximize``, ``ema_decay``, ``ema_warmup``,
    ``master_weights`` and ``state_dtype``. Groups are read on every step, and a numeric option may be a one-element
    tensor. The keywords from ``max_grad_norm`` to ``backend`` are not saved in a state dict: the constructor decides
    them. As in torch, an unknown key in a group is kept and ignored.

    Args:
        params: The parameters, ``(name, parameter)`` pairs, or dicts that define parameter groups. Prefer
            ``model.named_parameters()``: errors then use the names, and state dicts are matched by name.
        rule: The update rule, a function decorated with ``fusestep.rule``.
        max_grad_norm: Clip the gradients to this L2 norm, taken over all groups, devices and ranks. This replaces
            ``clip_grad_norm_``. It must be above 0; ``math.inf`` only measures the norm, and ``None`` does not clip.
        max_tensor_norm: Clip each parameter's gradient to this L2 norm, above 0, or not at all with ``None``. It
            comes after ``max_grad_norm``, and ``grad_norm`` stays the norm of all gradients before either.
        loss_scale: The factor that ``scale(loss)`` applies and the step removes, so that float16 gradients do not
            underflow: a number above 0, ``"dynamic"`` or ``None``. A dynamic scale starts at ``2**16``, halves on a
            skipped step, doubles after 2,000 good steps in a row, and stays between 1 and ``2**24``. This replaces
            ``GradScaler``, and using both is refused.
        nonfinite: What a NaN or infinite gradient does. ``"skip"`` leaves all weights and state as they were.
            ``"raise"`` also raises ``NonFiniteGradient``, which makes every step wait for the device. ``None`` means
            ``"skip"`` if the step clips or scales, and otherwise no check.
        master_weights: How bfloat16 and float16 parameters are updated. ``"exact"`` keeps a *master*, the weight at
            float32 precision, for 2 more bytes an element in bfloat16 and 4 in float16. The other two keep none.
            ``"stochastic"`` rounds each new weight up or down at random, so that small updates add up on average.
            ``"nearest"`` rounds to nearest as torch does, which loses them.
        state_dtype: How state such as Adam's moments is stored: ``torch.float32``, ``torch.bfloat16``, or
            ``torch.int8`` with a scale for each 32 elements, or a name such as ``"bf16"``. The last two are rounded
            stochastically, and the arithmetic stays in float32. Parameters that are float64, complex or smaller than
            4,096 elements keep full precision, as does state that the rule declares ``exact``.
        process_group: Ranks that hold other parameters, such as the stages of a pipeline, with which to share the
            gradient norm and the decision to skip. DDP, ``DTensor`` parameters and ``ZeroRedundancyOptimizer`` need
            none.
        in_backward: Update each parameter during the backward pass, and free its gradient at once. ``step()`` must
            still be called, and counts the step. Nothing that needs all gradients first can be used: clip with
            ``max_tensor_norm``. A tensor whose gradient is not finite is then skipped alone. See ``accumulating``.
        offload: ``"state"`` keeps the state and the masters in pinned host memory, and streams them through the GPU,
            which still does the arithmetic. ``"all"`` sends the gradients there too, during backward, so ``.grad`` is
            ``None`` afterwards; clipping, skipping and accumulation work as usual. For CPU parameters it changes
            nothing. Like ``in_backward``, it gives the same bits as the ordinary step. ``estimate_memory`` compares
            these *memory plans*.
        backend: ``"torch"`` takes the step with torch's own operators, in place of fusestep's kernels. It is at best
            about as fast as torch's optimizers, and waits for the device. With ``None``, it is used only where the
            kernels cannot be built, with a warning.
        **options: The rule's keywords, such as ``lr``, and ``maximize``. ``ema_decay``, in ``[0, 1]``, keeps a float32
            running average of each weight, and ``ema_warmup`` starts with a lower decay, as ``"timm"`` or
            ``"diffusers"`` does; see ``averaged``. torch's ``foreach``, ``fused`` and ``capturable`` are accepted and
            ignored, and ``differentiable`` must be ``False``.

    Raises:
        InvalidOption: An option is unknown, missing or out of range.
        InvalidParameter: There are no parameters, or one is not a leaf tensor or is in two groups.
        InvalidRule: The rule cannot be compiled into a kernel.

    Examples:
        >>> import fusestep
        >>> @fusestep.rule
        ... def sign_descent(param, grad, *, lr):
        ...     return param - lr * grad.sign()
        >>> weight = torch.nn.Parameter(torch.ones(4))
        >>> opt = fusestep.FusedOptimizer([weight], sign_descent, lr=0.25, max_grad_norm=1.0, loss_scale="dynamic")
        >>> opt.scale(weight.sum()).backward()
        >>> opt.step()
        >>> weight.tolist(), opt.grad_norm
        ([0.75, 0.75, 0.75, 0.75], tensor(2.))
    """

    #: Tells ``GradScaler`` to leave unscaling and skipping to the step.
    _step_supports_amp_scaling = UnscalesUnlessWrapped()
    state = SettledState()
    #: Whether this is one rank's part of a ``ZeroRedundancyOptimizer``.
    _is_zero_shard = False

    def __init__(
        self,
        params: Params,
        rule: Rule,
        *,
        max_grad_norm: float | None = None,
        max_tensor_norm: float | None = None,
        loss_scale: LossScale = None,
        nonfinite: NonFinite = None,
        master_weights: str = "exact",
        state_dtype: torch.dtype | str | None = torch.float32,
        process_group: ProcessGroup | None = None,
        in_backward: bool | None = None,
        offload: Offload = None,
        backend: Literal["torch"] | None = None,
        **options: Any,
    ) -> None:
        defaults, self._given, self._storage, own = read_keywords(
            type(self),
            rule,
            options,
            {"master_weights": master_weights, "state_dtype": state_dtype},
            {"max_tensor_norm": max_tensor_norm, "in_backward": in_backward, "offload": offload, "backend": backend},
        )
        check_process_group(process_group)
        self._is_portable = asks_for_portable(own["backend"])
        zero = building_zero_redundancy()
        self._process_group = zero_redundancy_group(zero) if process_group is None else process_group
        self._is_zero_shard = zero is not None
        self._rule = rule
        self._guard = Guard(max_grad_norm, loss_scale, nonfinite, own["max_tensor_norm"])
        self._memory = MemoryPlan.of(own["in_backward"], own["offload"])
        self._memory.check_guard(self._guard.max_grad_norm, self._guard.dynamic)
        self._start_afresh()

        if isinstance(params, Tensor | torch.nn.Module) or not isinstance(params, Iterable):
            raise InvalidParameter(f"params is one {type(params).__name__}; pass a list, or model.parameters()")
        param_list: list[Any] = list(params)
        if not param_list:
            raise InvalidParameter("optimizer got an empty parameter list; was a generator already used up?")
        super().__init__(param_list, defaults)

    def _start_afresh(self) -> None:
        """Set the attributes that a copy of the optimizer does not share."""
        self._memory = self._memory.possible()
        self._plans = PlanCache(self._memory, self._is_portable)
        self._swap = AverageSwap()
        self._address = id(self)  # which tells this object from a wrapper of the same class
        self._taker = GradientTaker(self, self._memory, self._plans) if self._memory.takes_gradients else None

    # The step

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _T]) -> _T: ...

    @optimizer_step
    def step(self, closure: Callable[[], _T] | None = None) -> _T | None:
        """Unscale, check and clip the gradients, and update every parameter that has one.

        ``.grad`` is only read, except under ``in_backward`` and ``offload="all"``, which use it up. Options and tensors
        are checked first, so a step that refuses one changes nothing. Ctrl-C and other signals are held back until the
        step is done, so their handlers may save a checkpoint.

        Args:
            closure: A function that recomputes the loss and the gradients. It is called first, with autograd on.

        Returns:
            What ``closure`` returned, or ``None``.

        Raises:
            NonFiniteGradient: A gradient holds NaN or infinity, and ``nonfinite`` is ``"raise"``.
            UnfinishedStep: The last backward pass had begun the step, and then stopped half way.
            OutOfHostMemory: There is too little host memory for ``offload``.
        """
        loss = run_closure(closure)
        if is_recording():
            reads_skip_flag = self._guard.nonfinite == "raise"
            RecordedStep(self, self._read_groups, self._prepare, self._take_step, reads_skip_flag).record()
            return loss
        if (observer := step_observer.get()) is not None:
            observer([param.grad for group in self.param_groups for param in group["params"]])
        self._take_step()
        return loss

    def _take_step(self) -> None:
        try:
            with deferred_signals():
                if not (self._taker and self._taker.step()):
                    self._plans.step(self._step_inputs(), start_early=True).run()
        except BaseException:
            # GradScaler removes its attributes only if the step returns. It would multiply a leftover scale into the
            # next one.
            for name in SCALER_ATTRIBUTES:
                self.__dict__.pop(name, None)
            raise

    def _prepare(self) -> Step:
        """Check the options and the tensors, and return a step that is ready to run."""
        return self._plans.step(self._step_inputs(), start_early=False)

    def _step_inputs(self) -> StepInputs:
        """Check all options, and collect what a step needs."""
        self._swap.refuse("a step would change the weights")
        attributes, guard = self.__dict__, self._guard
        scalars = guard.step_scalars(attributes.get("grad_scale"), attributes.get("found_inf"))
        specs, has_scaler = self._read_groups(scalars), "found_inf" in attributes
        # Reading ``self.state`` would wait for the copies of offloaded state, which a step need not do.
        state = attributes["state"] if self._memory.offload and "state" in attributes else self.state
        return StepInputs(self.param_groups, specs, scalars, state, guard, self._process_group, has_scaler)

    def _read_groups(self, scalars: Scalars | None = None) -> list[GroupSpec]:
        """Check each group's options and return its spec. The group's scalars are appended to ``scalars``."""
        scalars, limit = scalars or Scalars([]), self._guard.max_tensor_norm
        return [read_group(group, index, self._rule, scalars, limit) for index, group in enumerate(self.param_groups)]

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply a loss by the loss scale. Use it as ``opt.scale(loss).backward()``.

        Args:
            loss: The unscaled loss.

        Returns:
            The scaled loss, or ``loss`` itself if ``loss_scale`` is not set.
        """
        if self._guard.dynamic:
            factor = self._guard.dynamic_scale()
            return loss * (factor if factor.is_cpu else factor.to(loss.device))
        return loss if self._guard.fixed_scale is None else loss * self._guard.fixed_scale

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Return a context in which backward passes only add up their gradients.

        Under ``in_backward``, put each pass of a step in it but the last. The sums stay in ``.grad``, or on the host
        with ``offload="all"``. Without ``in_backward`` it changes nothing, so one loop serves every memory plan.
        accelerate's ``accumulate`` and transformers' ``Trainer`` need no such context.

        Examples:
            >>> import fusestep
            >>> weight = torch.nn.Parameter(torch.zeros(1))
            >>> opt = fusestep.SGD([weight], lr=1.0, in_backward=True)
            >>> with opt.accumulating():
            ...     (2 * weight).backward()
            >>> (3 * weight).backward()
            >>> opt.step()
            >>> weight.item(), weight.grad
            (-5.0, None)
        """
        with self._taker.accumulating() if self._taker else contextlib.nullcontext():
            yield

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as in torch. Unlike ``model.zero_grad()``, this also drops those that are on the host.

        Args:
            set_to_none: Whether to set each ``.grad`` to ``None``, rather than fill it with zeros.
        """
        super().zero_grad(set_to_none)
        if taker := getattr(self, "_taker", None):  # a wrapper may subclass this, and never call its constructor
            taker.zero_grad()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Return a context in which the parameters hold their running averages, for evaluation or export.

        Each update moves a parameter's average toward its new master by ``1 - ema_decay``. Buffers, such as batch
        norm's statistics, are not averaged. Afterwards every bit of the training weights is back, so a state dict of
        the model, which shares their memory, must be saved or copied inside the block.

        Raises:
            InvalidOption: No group has an ``ema_decay``.
            InvalidState: Inside the block, the optimizer is asked to step, or to save or load its state.

        Examples:
            >>> import fusestep
            >>> weight = torch.nn.Parameter(torch.zeros(1))
            >>> opt = fusestep.SGD([weight], lr=1.0, ema_decay=0.75)
            >>> weight.backward()
            >>> opt.step()
            >>> with opt.averaged():
            ...     weight.item()
            -0.25
            >>> weight.item()
            -1.0
        """
        self._require_whole()
        if self._is_zero_shard:
            raise zero_lacks("averaged()")
        if self._swap.held is not None:  # an outer block has swapped them in
            yield
            return
        with self._swap.holding(self._averages(self._read_groups()), bool(self._memory)):
            yield

    def _averages(self, specs: list[GroupSpec]) -> dict[Tensor, Average]:
        if not any(spec.specialization.averages for spec in specs):
            raise invalid("ema_decay", None, "averaged() needs one; give the optimizer ema_decay=0.999, for example")
        return running_averages(self.param_groups, specs, self.state)

    def _master(self, param: Tensor) -> Tensor:
        return average() if (average := (self._swap.held or {}).get(param)) else super()._master(param)

    def _require_whole(self) -> None:
        """Raise if a backward pass has stopped half way through a step."""
        if self._taker:
            self._taker.require_whole()

    # The guard's results and settings

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, or ``None`` if the step did not measure it.

        It is a float32 tensor on the device, so getting it does not wait for a GPU.
        """
        return self._guard.field("norm").to(torch.float32) if self._guard.measured else None

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped, as a bool tensor on the device. Getting it does not wait for a GPU."""
        return self._guard.field("skipped") != 0

    @property
    def step_count(self) -> int:
        """The number of updates done, without skipped steps or steps with no gradient. Reading it waits for a GPU."""
        return int(self._guard.field("step_count"))

    @property
    def loss_scale(self) -> Tensor | None:
        """The current loss scale as a float32 tensor, or ``None`` if there is none. Getting it does not wait."""
        if not self._guard.scales:
            return None
        return self._guard.dynamic_scale() * (self._guard.fixed_scale or 1.0)

    @property
    def max_grad_norm(self) -> float | None:
        """The norm to which gradients are clipped, or ``None``. It may be set between steps."""
        return self._guard.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._memory.check_guard(limit := check_max_grad_norm(value), self._guard.dynamic)
        self._guard.max_grad_norm = limit

    @property
    def max_tensor_norm(self) -> float | None:
        """The norm to which each parameter's gradient is clipped, or ``None``. It may be set between steps."""
        return self._guard.max_tensor_norm

    @max_tensor_norm.setter
    def max_tensor_norm(self, value: float | None) -> None:
        self._guard.max_tensor_norm = check_max_grad_norm(value, "max_tensor_norm")

    def explain(self) -> str:
        """Return a description of the last step: its back end, kernels, bytes moved, and tensors it had to copy."""
        return explain(self._plans.plan, self._guard)

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group. If the group is refused, the optimizer stays as it was.

        Args:
            param_group: A dict with ``"params"`` and any options that differ from the constructor's. If it has a
                ``"rule"`` of its own, it gets that rule's defaults, and of the rule's keywords it takes from the
                constructor only ``lr`` and those with no default.

        Raises:
            InvalidOption: An option is out of range, or is one that all groups must share, such as ``max_grad_norm``.
            InvalidParameter: A parameter is not a leaf tensor, or is already in another group.
        """
        index = len(self.param_groups)
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise InvalidParameter(f"group {index} must be a dict with the key 'params'")
        rule = rule_of(param_group, self._rule, index)
        # A ZeroRedundancyOptimizer repeats the constructor's keywords in every group.
        for option in param_group.keys() & guard_options(rule):
            if not self._guard.option_equals(option, param_group[option]):
                raise invalid(option, param_group[option], "one guard serves all groups; give it to the constructor")
        self._memory.check_group(param_group, rule, index)
        group: dict[str, Any] = self._storage | plain_options(param_group, rule)
        format_of(rule).read_group(group)
        if rule is not self._rule:
            group = with_own_rule(group, rule, self._given)
        self._check_group(self.defaults | group, index)

        complete_as_torch(group, self.defaults, index)
        if self._param_index.has_any(group["params"], self.param_groups):
            list(distinct_parameters([*self.param_groups, group]))  # raises, and names those that are in two groups
        check_rule(group, index, self._rule)
        group |= values_for_new_group(group, self.param_groups, self._rule)
        # As in torch, the caller's dict becomes the group.
        param_group.clear()
        param_group.update(group)
        self.param_groups.append(param_group)
        self._taker.add_group(group["params"]) if self._taker else release(group["params"])

    def _check_group(self, group: dict[str, Any], index: int) -> None:
        """Raise if a new group's options are bad. Subclasses may add checks."""
        read_group(group, index, self._rule, Scalars([]))

    # Saving, loading and copying

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state in torch's layout, with nothing rounded.

        As in torch, the result shares tensors with the live state, so save or deep-copy it before the next step. The
        first group also holds ``step_count`` and any dynamic loss scale. A trainable parameter that has not stepped
        yet is listed with step 0 and starting values. To load into ``torch.optim``, use ``torch_state_dict``.
        """
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        if self._memory.offload and accelerate.is_preparing():
            # It would move every tensor that it finds in a dict or a list to the GPU.
            with without_templates():
                saved = self._export(self._guard.saved_fields(), portable=False)
            saved["state"] = types.MappingProxyType(saved["state"])
        else:
            saved = self._export(self._guard.saved_fields(), portable=True)
        for hook in state_dict_hooks(self, "state_dict_post"):
            saved = _or_else(hook(self, saved), saved)
        return saved

    def _export(self, guard_fields: Mapping[str, float], portable: bool) -> dict[str, Any]:
        self._require_whole()
        self._swap.refuse_saving()
        return export_state(self.param_groups, self._rule, self._memory, self.state, guard_fields, portable)

    def _state_spec(self, param: Tensor) -> StateSpec:
        """Return the description of the state that one of the parameters needs."""
        index = self._param_index.group_of(param, self.param_groups)
        assert index is not None
        group = self.param_groups[index]
        return StateSpec.of(param, read_group(group, None, self._rule, Scalars([])), group, self._memory)

    def _state_keys(self, param: Tensor) -> list[str]:
        """Return the keys that ``state_dict`` lists for a parameter. ``StateMap`` explains who needs them."""
        return listed_keys(self._state_spec(param))

    def torch_state_dict(self) -> dict[str, Any]:
        """Return a copy of the state as ``torch.optim`` would have saved it, for loading into torch's optimizers.

        State in 8 or 16 bits is widened to float32. Master weights, the loss scale and the state of parameters that
        have not stepped are left out.
        """
        with without_templates():
            saved = self._export({}, portable=False)
        return copy.deepcopy(torch_form(saved))

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raise the error that ``load_state_dict`` would, without changing anything or running any hooks.

        Args:
            state_dict: The state dict to check.
        """
        self._checked_load(state_dict)

    def _checked_load(self, state_dict: Any) -> StateDictLoad:
        self._swap.refuse("a state dict would be loaded")
        return StateDictLoad(state_dict, self.param_groups, self._rule, self._memory)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict. All of it is checked first, so one that is refused changes nothing.

        State is matched to parameters by name if both sides have names, and otherwise by position. If the names do not
        fit but the positions do, those are used, with a warning. State is copied to each parameter's device and
        converted to this optimizer's storage, with a warning if that loses precision. Entries that others keep in
        ``state`` are loaded too.

        Args:
            state_dict: A state dict of the same kind of optimizer, from fusestep or from ``torch.optim``.

        Raises:
            GroupMismatch: The state dict has other groups, or comes from another kind of optimizer.
            UnknownParameter: It has state for a parameter that this optimizer lacks.
            ShapeMismatch: A saved tensor does not have its parameter's shape.
            InvalidState: It holds values that no run can produce, such as NaN.
        """
        saved = state_dict.copy() if isinstance(state_dict, dict) else state_dict
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            saved = _or_else(hook(self, saved), saved)
        self._plans.wait()  # ``saved`` may share the offloaded state
        load = self._checked_load(saved)
        states = load.states()

        with deferred_signals():
            if self._taker:
                self._taker.reset()
            self._guard.restore(load.guard_fields)
            for group, restored in zip(self.param_groups, load.groups, strict=True):
                group.update(restored)
            self.state = StateMap(dict, states)
            self._plans.plan = None  # the plan holds the old rounding seeds
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._require_whole()
        self._swap.refuse_saving()
        keys = "_rule", "_given", "_storage", "_guard", "_process_group", "_memory", "_is_portable"
        return {**super().__getstate__(), **{key: self.__dict__[key] for key in keys}}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy everything but the process group, which cannot be copied and is shared."""
        memo[id(self._process_group)] = self._process_group
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_process_group", None)
        self.__dict__.setdefault("_memory", MemoryPlan())
        self.__dict__.setdefault("_is_portable", False)
        self._start_afresh()
        if self._taker:
            self._taker.follow_groups(warn=False)


def _or_else(result: _T | None, otherwise: _T) -> _T:
    return otherwise if result is None else result
