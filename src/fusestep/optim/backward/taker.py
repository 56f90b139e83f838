"""Decide what happens to each gradient as backward produces it: apply it, send it to the host, or leave it for now."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat import accelerate
from fusestep._compat.autograd import NO_TASK, BackwardCall, graph_task, is_compiled, running_backward
from fusestep._compat.cuda import current_stream
from fusestep._signals import deferred_signals
from fusestep.errors import FusestepWarning, InvalidOption, RecordingError, UnfinishedStep
from fusestep.graph.recorder import is_recording
from fusestep.optim.backward import outsiders, refusals
from fusestep.optim.backward.buckets import Buckets, Repeats
from fusestep.optim.backward.hooks import GradientHooks
from fusestep.optim.backward.passes import BackwardPass, may_reenter
from fusestep.optim.groups import distinct_parameters
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.step.open_step import OpenStep
from fusestep.optim.step.plan_cache import PlanCache, StepInputs
from fusestep.sharding import shards


class GradientTaker:
    """Runs an optimizer's share of backward passes, and finishes the step that they began.

    A backward pass calls it from one thread for each device, so all that a pass calls holds the lock.
    """

    def __init__(self, optimizer: Any, memory: MemoryPlan, plans: PlanCache) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self.memory, self.plans, self._host = memory, plans, plans.host_gradients
        self._hooks = GradientHooks(self._on_gradient)
        #: How many ``accumulating`` contexts are open.
        self._accumulating = 0
        self._lock = threading.RLock()
        #: The pass that has begun and not ended. Outside a backward pass, this is one that failed.
        self._pass: BackwardPass | None = None
        #: While that pass takes gradients: the buckets, and whether they are applied or sent to the host.
        self._buckets: Buckets | None = None
        self._applies = False
        #: Under ``in_backward``, this lasts from the pass that applies the gradients until ``step``.
        self._step: OpenStep | None = None
        self._repeats = Repeats()
        self._is_vetted = False
        weakref.finalize(self, outsiders.stop_if_idle).atexit = False
        #: The stream on which each GPU's gradients were last produced or taken.
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    # During backward

    def _on_gradient(self, param: Tensor) -> None:
        is_wanted = self.memory.in_backward or self.memory.offloads_gradient(param)
        if not is_wanted or param.grad is None or (task := graph_task()) == NO_TASK or self._optimizer() is None:
            return
        with self._lock, torch.no_grad():
            if self._pass is None or task not in self._pass.tasks:
                self._enter(running_backward(), param)
            if self._buckets is None or not (self._applies or self.memory.offloads_gradient(param)):
                return
            assert self._step is not None
            self._follow_stream(shards.local(param).device)
            if param in self._step.updated:
                self._repeats.watched.clear()
                self._repeats.are_possible = True
                raise UnfinishedStep(
                    f"'{self._step.updated[param]}' got another gradient after backward had updated it, as when a "
                    "weight is newly shared between reentrant checkpoints. The next pass will look for such weights "
                    "again. Load a checkpoint to undo this step, and prefer use_reentrant=False",
                    parameters=self._step.updated.values(),
                )
            self._take(self._buckets.add(param))

    def _enter(self, call: BackwardCall, param: Tensor) -> None:
        """Note a call of ``backward`` that was not seen before. It is part of the running pass, or begins one."""
        self._repeats.are_possible |= call.has_nested
        if self._pass is not None and self._pass.adopts(call):
            return
        self.require_whole()
        if self._step is not None:
            if param in self._step.updated:
                param.grad = None
            raise UnfinishedStep(
                "a second backward pass came before step(), but under in_backward=True the first has already updated "
                "the weights. Put every pass but the last inside `with opt.accumulating():`, also one that zero_grad() "
                'is to discard. If you cannot change the loop, use offload="all" in place of in_backward',
                parameters=self._step.updated.values(),
            )
        applies = self.memory.in_backward and not self._accumulating and not accelerate.is_accumulating(call.frame)
        step = self._begin_taking(call) if applies or self.memory.offload == "all" else None
        self._pass = BackwardPass(call, self._end_pass)
        if step is not None:
            outsiders.watch(self)
            self._step, self._applies = step, applies
            self._buckets = Buckets(step, self._repeats, applies, self._host)

    def _begin_taking(self, call: BackwardCall) -> OpenStep | None:
        """Check everything, and open the step. Return ``None`` if this pass must leave the gradients where they are."""
        if is_recording() or is_compiled():
            message = f"{self.memory} saves no memory in a recorded step or under compiled autograd"
            warnings.warn(message, FusestepWarning, stacklevel=2)
            return None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RecordingError(f"a backward pass under {self.memory} cannot be captured in a CUDA graph")
        optimizer = self._optimizer()
        if not self._is_vetted:
            names = {param: name for name, param, _ in distinct_parameters(optimizer.param_groups)}
            trainable = {param: name for param, name in names.items() if param.requires_grad}
            refusals.refuse_unaveraged(self.memory, trainable, optimizer._process_group is not None)
            if self.memory.in_backward:
                refusals.refuse_scaled_loss(call)
            self._repeats.are_possible |= may_reenter(call)
            self._is_vetted = True
        with deferred_signals():
            return OpenStep(self.plans, optimizer._step_inputs())

    def _take(self, params: Sequence[Tensor]) -> None:
        if params:
            assert self._step is not None
            with deferred_signals():
                self._follow_streams()
                (self._step.apply if self._applies else self._step.send)(params)

    def _end_pass(self) -> None:
        with self._lock, torch.no_grad():
            for params in self._buckets.rest() if self._buckets else ():
                self._take(params)
            self._follow_streams()
            self._forget_pass(keep_step=self._applies)

    def _forget_pass(self, keep_step: bool = False) -> None:
        self._pass, self._buckets, self._applies = None, None, False
        self._step = self._step if keep_step else None

    def _follow_stream(self, device: torch.device) -> None:
        """Make the current stream wait for the last one, if that was another. FSDP2, for one, has its own."""
        if device.type == "cuda":
            last = self._streams.get(device)
            if last is None or last.cuda_stream != current_stream(device.index):
                self._streams[device] = torch.cuda.current_stream(device)
                if last is not None:
                    self._streams[device].wait_stream(last)

    def _follow_streams(self) -> None:
        for device in list(self._streams):
            self._follow_stream(device)

    # Outside backward

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self.follow_groups(warn=False)
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def require_whole(self) -> None:
        """Raise if a backward pass failed after it had taken gradients. If it had taken none, all is as in torch."""
        if self._pass is not None and (failure := self._failure()):
            remedy = "Load a checkpoint, or call opt.zero_grad() to go on from here"
            raise UnfinishedStep(f"{failure}. {remedy}", parameters=self._step.updated.values() if self._step else ())
        if self._pass is not None:
            self._forget_pass()

    def _failure(self) -> str | None:
        """Say what the pass that failed has left behind, if anything."""
        if self._step is not None and (updated := list(self._step.updated.values())):
            done = f"{len(updated)} of {len(self._step.plan.params)} parameters (first '{updated[0]}')"
            return f"the last backward pass stopped half way, when in_backward=True had updated {done}"
        if self._buckets is not None and self._buckets.has_taken:
            return "the last backward pass stopped half way, with some gradients on the host. No weight has changed"
        return None

    def step(self) -> bool:
        """Apply all gradients that are left, and count the step. Return ``False`` if the ordinary step should run."""
        optimizer = self._optimizer()
        self.require_whole()
        outsiders.unwatch(self)
        params = self.follow_groups(warn=True)
        if not self.is_active():
            return False
        inputs: StepInputs = optimizer._step_inputs()
        if inputs.has_scaler and self.memory.in_backward:
            raise refusals.scaler_error()
        if inputs.has_scaler and optimizer.grad_scale is None and self._host.held:
            raise InvalidOption(
                'GradScaler.unscale_ cannot reach the gradients that offload="all" keeps on the host. Leave it out, '
                "and clip with the optimizer's max_grad_norm",
                option="offload",
                value="all",
            )
        left = [param for param in dict.fromkeys(params) if param.grad is not None or param in self._host.held]
        with torch.no_grad():
            self._follow_streams()
            if self.memory.in_backward:
                self._finish_in_backward(inputs, left)
            else:
                OpenStep(self.plans, inputs).apply_together(left)
        return True

    def _finish_in_backward(self, inputs: StepInputs, left: Sequence[Tensor]) -> None:
        step = self._step or OpenStep(self.plans, inputs)
        if again := [step.updated[param] for param in left if param in step.updated]:
            raise UnfinishedStep(
                f"'{again[0]}' has a gradient again, but under in_backward=True backward has already updated it. "
                "Change gradients in a hook of the tensor, or leave in_backward off",
                parameters=again,
            )
        if (inputs.scalars.values, inputs.group_specs) != (step.inputs.scalars.values, step.inputs.group_specs):
            message = (
                "an option such as lr changed between backward and step(), but under in_backward=True backward has "
                "already applied the old value. Set options before backward"
            )
            warnings.warn(message, FusestepWarning, stacklevel=2)
        if left:
            step.check()
            step.apply(left)
        self._step = None
        step.close()
        if inputs.guard.nonfinite == "raise":
            step.raise_if_nonfinite()

    def zero_grad(self) -> None:
        """Drop the gradients on the host. Warn if it is too late to drop some, and count the step that they made."""
        step, failure = self._step, self._failure() if self._pass is not None else None
        self.reset()
        self._host.held.clear()
        if step is not None and step.updated:
            step.close(with_other_ranks=False)
            message = failure or (
                "zero_grad() came between backward and step(), but under in_backward=True backward has already updated "
                "the weights. To discard a pass, run it inside `with opt.accumulating():`"
            )
            warnings.warn(f"{message}. Training goes on from the weights as they are", FusestepWarning, stacklevel=3)

    def reset(self) -> None:
        """Forget any step that has begun. If its pass failed, drop that pass's gradients too."""
        outsiders.unwatch(self)
        params = self.follow_groups(warn=False)
        if self._pass is not None and self._failure():
            self._host.held.clear()
            for param in params:
                param.grad = None
        self._forget_pass()

    def has_taken(self, param: Tensor) -> bool:
        """Return whether this parameter's gradient for the coming ``step`` has left ``.grad``."""
        return param in self._host.held or (self._step is not None and param in self._step.updated)

    def is_active(self) -> bool:
        """Return false if there is nothing to take after all, as under ``offload="all"`` with all on the CPU."""
        params = (param for group in self._optimizer().param_groups for param in group["params"])
        return self.memory.applied_to(params).takes_gradients

    def follow_groups(self, warn: bool) -> list[Tensor]:
        """Hook the parameters that are in the groups now, and return them."""
        params = [param for group in self._optimizer().param_groups for param in group["params"]]
        if new := self._hooks.follow(params):
            self._is_vetted = False
            if warn and self.memory.applied_to(new).takes_gradients and any(p.grad is not None for p in new):
                warnings.warn(
                    f"{self.memory} did not see the last backward pass of {len(new)} parameters, so their gradients "
                    "stayed in memory. They were replaced since the last step, or another optimizer had claimed them. "
                    "After such a change, call opt.zero_grad() before the next backward pass",
                    FusestepWarning,
                    stacklevel=2,
                )
        return params

    def add_group(self, params: Sequence[Tensor]) -> None:
        self._hooks.add(params)
        self._is_vetted = False
