"""The captured step: for each call, a replay if one is proven to apply, and otherwise the body itself."""

from __future__ import annotations

import functools
import random
import types
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fusestep._compat.dispatch import dispatch_modes
from fusestep._compat.optimizer import hide_from_compile
from fusestep.errors import FusestepWarning, InvalidOption, RecordingError
from fusestep.optim.base import BaseOptimizer
from fusestep.train.capture.cache_key import Call, Surroundings
from fusestep.train.capture.cuda_player import Arena, CudaPlayer
from fusestep.train.capture.host_player import HostPlayer
from fusestep.train.capture.numbers import recall
from fusestep.train.capture.python_state import Unwatched
from fusestep.train.capture.segments import Script, Values
from fusestep.train.capture.side_effects import Options
from fusestep.train.capture.tracer import Tracer, Unreplayable
from fusestep.train.capture.verify import Trial, disagreement
from fusestep.validation import invalid

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: A cache that is filled once is no side effect, and a value that settles is no disagreement.
_STRIKES = 2
#: The most signatures, refusals and the like that are remembered.
_REMEMBERED = 256


@dataclass(frozen=True)
class CaptureStats:
    """Each call counts once. ``reasons`` gives the causes of all but replays; ``graphs`` is the cache's size."""

    replays: int = 0
    recordings: int = 0
    eager: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    graphs: int = 0


@dataclass(eq=False)
class _CacheEntry:
    key: Hashable
    script: Script
    proven: bool = False
    strikes: int = 0
    player: HostPlayer | CudaPlayer | None = None


class CapturedStep(Unwatched, Generic[_P, _R]):
    """What ``capture`` makes of a function."""

    def __init__(
        self, function: Callable[_P, _R], model: nn.Module, optimizer: BaseOptimizer, strict: bool, max_graphs: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._max_graphs = function, strict, max_graphs
        self._owners = model, optimizer
        self._replays = self._recordings = self._eager = 0
        self._reasons: Counter[str] = Counter()
        self._warned: set[str] = set()
        self.reset()

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it is captured once for each instance."""
        if instance is None:
            return self
        bound: Any = types.MethodType(self._function, instance)
        step = vars(instance)[self._attribute] = CapturedStep(bound, *self._owners, self._strict, self._max_graphs)
        return step

    @property
    def stats(self) -> CaptureStats:
        return CaptureStats(self._replays, self._recordings, self._eager, dict(self._reasons), len(self._recent))

    def reset(self) -> None:
        """Forget every recording and free its memory. Call it after a change that the checks cannot see."""
        self._surroundings = Surroundings(self._function, {"model": self._owners[0], "optimizer": self._owners[1]})
        self._arena = Arena()
        self._variants: dict[Hashable, list[_CacheEntry]] = {}
        self._recent: OrderedDict[_CacheEntry, None] = OrderedDict()
        self._numbers: dict[Hashable, dict[int, Any]] = {}
        #: Why a signature, or a signature in given surroundings, runs eagerly.
        self._refused: dict[Hashable, str] = {}
        self._side_effects: Counter[Hashable] = Counter()
        self._last_key: Any = None
        #: Recordings that replays have not yet paid for.
        self._debt = 0.0

    @hide_from_compile
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        call = Call(args, kwargs)
        signature = call.signature(self._numbers)
        result: _R
        if self._refused and (cause := self._refused.get(signature)):
            result = self._run_refused(call, cause)
        elif dispatch_modes() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            result = self._run_eagerly(call, "something else is recording or watching its operators")
        elif not (self._eager or self._recordings):
            result = self._run_eagerly(call, "the first call compiles kernels and starts the state")
        else:
            result = self._run(call, signature)
        return result

    def _run(self, call: Call, signature: Hashable) -> Any:
        key = signature, self._surroundings.key()
        parameters = self._surroundings.parameters
        earlier, self._last_key = self._last_key, key
        if self._refused and (cause := self._refused.get(key)):
            return self._run_refused(call, cause)
        cause = None
        for variant in tuple(self._variants.get(key, ())):
            if (values := variant.script.inputs(call.leaves, parameters)) is None:
                self._forget(variant)
                cause = "a tensor that it uses was replaced"
            elif (scalars := variant.script.scalars(call.leaves, values)) is None:
                cause = f"it depends on the value of an argument (at {variant.script.depends_on})"
            elif variant.proven:
                return self._replay(call, variant, values, scalars, parameters)
            else:
                return self._prove(call, variant, values, scalars, parameters)

        if call.unsupported_arg or any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in call.leaves):
            what = f"is a {call.unsupported_arg.__name__}" if call.unsupported_arg else "requires gradients"
            self._remember(signature, cause := f"an argument {what}; pass plain tensors, numbers and strings")
            return self._run_refused(call, cause)
        cause = cause or self._change(earlier, key)
        if self._debt >= 4 * self._max_graphs:
            self._debt -= 1 / 256  # so that a step which has settled is tried again
            return self._run_refused(call, f"it needs new recordings too often: {cause}")
        result, script = self._record(call, key, cause, None)
        if script is not None:
            self._add(_CacheEntry(key, script))
        return result

    def _replay(
        self, call: Call, variant: _CacheEntry, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> Any:
        script = variant.script
        try:
            if variant.player is None:
                on_gpu = script.device is not None
                variant.player = CudaPlayer(script, self._arena, values, parameters) if on_gpu else HostPlayer(script)
            result = variant.player.play(values, scalars, parameters)
        except Unreplayable as refusal:  # before anything has run
            cause = str(refusal)
        else:
            self._recent.move_to_end(variant)
            self._replays += 1
            self._side_effects.clear()
            self._debt = max(self._debt - 1 / 16, 0)
            return result
        self._forget(variant)
        self._remember(variant.key, cause)
        return self._run_refused(call, cause)

    def _prove(
        self, call: Call, variant: _CacheEntry, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> Any:
        trial = Trial(variant.script, values, scalars, parameters)
        values.clear()
        result, script = self._record(call, variant.key, "a recording is checked against a second one", trial, variant)
        if script is None:
            self._forget(variant)
        elif script is not variant.script:
            cause = disagreement(variant.script.recording, script.recording)
            variant.script, variant.strikes = script, variant.strikes + 1
            if variant.strikes >= _STRIKES:
                self._forget(variant)
                self._refuse(variant.key, str(cause))
        else:
            trial.at_end(result)
            variant.proven = trial.conclusive
            if trial.failure:
                self._forget(variant)
                self._refuse(variant.key, trial.failure)
        return result

    def _record(
        self, call: Call, key: Any, reason: str, trial: Trial | None, earlier: _CacheEntry | None = None
    ) -> tuple[Any, Script | None]:
        """Run the body. The script is the earlier one itself, if the two recordings agree."""
        self._recordings += 1
        self._count(reason)
        self._debt += 1
        before, drawn = self._surroundings.thorough(), _python_random_state()
        tracer = Tracer(self._surroundings.parameters, Options(before.optimizers), trial.at_step if trial else None)
        try:
            result = tracer.run(self._function, call)
        except (TypeError, RuntimeError) as error:
            if not (call.changing and "Number" in str(error)):
                raise
            self._remember(key[0], cause := f"it gives a changing number to code that needs a plain one ({error})")
            raise RecordingError(
                f"the step failed half way, because {cause}; write int(n) or float(n) there"
            ) from error
        finally:
            recall(tracer)

        if changed := self._surroundings.thorough().difference(before):
            effect = f"it changes {changed}, which a replay would not; do that outside the step"
        else:
            effect = "it draws from Python's or NumPy's random numbers" * (drawn != _python_random_state())
        del before
        if tracer.untracked_params:
            self._surroundings.add_parameters(tracer.untracked_params)
            effect = effect or "it makes tensors that require gradients where a recording cannot see"
        if effect and not tracer.objection:
            self._side_effects[key[0]] += 1
            if self._side_effects[key[0]] >= _STRIKES:
                self._refuse(key[0], effect)
            return result, None
        self._side_effects.pop(key[0], None)
        try:
            recording = tracer.recording()
            agrees = earlier is not None and not disagreement(earlier.script.recording, recording)
            return result, earlier.script if earlier and agrees else Script(recording)
        except Unreplayable as refusal:
            cause = str(refusal)
        self._refuse(key[0] if effect else key, cause)
        return result, None

    def _run_refused(self, call: Call, cause: str) -> Any:
        self._report(cause)
        return self._run_eagerly(call, cause)

    def _run_eagerly(self, call: Call, reason: str) -> Any:
        self._eager += 1
        self._count(reason)
        return self._function(*call.args, **call.kwargs)

    def _refuse(self, key: Hashable, cause: str) -> None:
        self._remember(key, cause)
        self._report(cause)

    def _remember(self, key: Hashable, cause: str) -> None:
        if len(self._refused) >= _REMEMBERED:
            del self._refused[next(iter(self._refused))]
        self._refused[key] = cause
        self._debt = max(self._debt - 1, 0)

    def _report(self, cause: str) -> None:
        name = getattr(self._function, "__name__", "the step")
        if self._strict:
            raise RecordingError(f"{name} cannot be replayed, because {cause}", cause=cause)
        if cause not in self._warned:
            self._warned.add(cause)
            message = f"{name} runs eagerly, because {cause}"
            code = getattr(self._function, "__code__", None)
            where = (code.co_filename, code.co_firstlineno) if code else (__file__, 0)
            warnings.warn_explicit(message, FusestepWarning, *where)

    def _count(self, reason: str) -> None:
        self._reasons[reason if reason in self._reasons or len(self._reasons) < _REMEMBERED else "other"] += 1

    def _change(self, earlier: Any, key: Any) -> str:
        """In words, what sets this call apart from the one before."""
        if earlier is None or earlier == key:
            return "there is no recording yet"
        if earlier[0] != key[0]:
            return "the shapes or kinds of its arguments are new"
        labels = [f"{self._surroundings.last_change} changed", "a parameter or a gradient appeared or changed its form"]
        labels += ["a parameter moved in memory", "autocast, the grad mode or one of torch's switches changed"]
        return next(label for label, a, b in zip(labels, earlier[1], key[1], strict=True) if a != b)

    def _add(self, variant: _CacheEntry) -> None:
        if len(self._recent) >= self._max_graphs:
            self._forget(next(iter(self._recent)))
        if len(self._numbers) > _REMEMBERED:
            self._numbers.clear()
        self._variants.setdefault(variant.key, []).append(variant)
        self._recent[variant] = None

    def _forget(self, variant: _CacheEntry) -> None:
        if self._recent.pop(variant, True) is None:
            self._variants[variant.key].remove(variant)
            if not self._variants[variant.key]:
                del self._variants[variant.key]


def capture(
    model: nn.Module, optimizer: BaseOptimizer, *, strict: bool = False, max_graphs: int = 8
) -> Callable[[Callable[_P, _R]], CapturedStep[_P, _R]]:
    """Decorate a training step, so that after a few calls it is replayed without running its Python.

    It behaves as the eager step does. Whatever changes between calls should be an argument.

    Args:
        strict: raise ``RecordingError`` where the step would otherwise run eagerly with a warning.
        max_graphs: how many recordings are kept, for different shapes and modes.
    """
    if not isinstance(model, nn.Module):
        message = f"capture takes the model and the optimizer, not a {type(model).__name__}: @capture(model, opt)"
        raise InvalidOption(message, option="model", value=model)
    if not isinstance(optimizer, BaseOptimizer):
        message = (
            f"capture needs one of fusestep's optimizers, not a {type(optimizer).__module__}.{type(optimizer).__name__}"
        )
        raise InvalidOption(message, option="optimizer", value=optimizer)
    if type(max_graphs) is not int or max_graphs < 1:
        raise invalid("max_graphs", max_graphs, "use a whole number, at least 1")

    def decorate(function: Callable[_P, _R]) -> CapturedStep[_P, _R]:
        if not callable(function):
            raise invalid("function", function, "capture decorates a function")
        return CapturedStep(function, model, optimizer, strict, max_graphs)

    return decorate


def _python_random_state() -> Hashable:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), repr(
        {key: getattr(value, "tobytes", lambda v=value: v)() for key, value in state["state"].items()}
    )
