"""A captured step and its cache of recordings.

The first call runs eagerly. After that, each call looks up its cache key. A miss is recorded, a hit on an unverified
recording verifies it, and a hit on a verified one is replayed. A case that cannot be replayed is *refused*: it runs
eagerly from then on, with one warning. ``payoff.py`` may put off the recording of a miss, and ``audit.py`` takes the
place of a replay now and then.
"""

from __future__ import annotations

import functools
import types
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from fusestep._compat import names
from fusestep._compat.dispatch import dispatch_modes
from fusestep._compat.launches import compiled_code_problem, compiled_graph_count
from fusestep._compat.optimizer import hide_from_compile
from fusestep.errors import FusestepWarning, RecordingError
from fusestep.optim.base import BaseOptimizer
from fusestep.optim.fused import FusedOptimizer
from fusestep.train.capture import audit
from fusestep.train.capture.bytecode import CodeNames
from fusestep.train.capture.cache_key import Call, PythonStateWatcher
from fusestep.train.capture.cuda_graphs import GraphPool, gc_disabled
from fusestep.train.capture.cuda_player import CudaPlayer
from fusestep.train.capture.grad_buffers import GradBuffers
from fusestep.train.capture.host_player import HostPlayer
from fusestep.train.capture.options_snapshot import OptionsSnapshot
from fusestep.train.capture.payoff import Payoff
from fusestep.train.capture.python_state import Unwatched
from fusestep.train.capture.segments import SegmentedRecording, Values
from fusestep.train.capture.tracer import Tracer, Unreplayable
from fusestep.train.capture.verify import ReplayVerifier, first_mismatch

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: A step is refused after this many recordings with a side effect, or this many mismatches between recordings.
#: One is forgiven, since a step may fill a cache once, or use a value that changes once and then stays.
_MAX_ATTEMPTS = 2
#: The limit on each table that could otherwise grow without end: refusals, reasons and seen numbers.
_MAX_REMEMBERED = 256
_NEW_SHAPES = "the shapes or kinds of its arguments are new"


@dataclass(frozen=True)
class CaptureStats:
    """Counts of how a captured step's calls were run.

    Each call counts once, in ``replays``, ``recordings`` or ``eager``.

    Attributes:
        replays: Calls that were replayed, without running the function's Python.
        recordings: Calls that ran the function while recording it. A new case normally takes two.
        eager: Calls that ran the function without recording it. The first call does, and most periodic checks.
        reasons: The number of recorded and eager calls for each cause, which is given in plain words.
        graphs: The number of recordings in the cache, at most ``max_graphs``.
    """

    replays: int = 0
    recordings: int = 0
    eager: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    graphs: int = 0


@dataclass(eq=False)
class _CacheEntry:
    """A cached recording.

    Entries share a key when they differ only in a condition on the arguments' values, such as the branch of an ``if``.
    """

    key: Hashable
    segmented: SegmentedRecording
    verified: bool = False
    #: How often a second recording has disagreed with the entry's, and replaced it.
    mismatches: int = 0
    player: HostPlayer | CudaPlayer | None = None
    #: The calls that it has served since it was verified: replays, and periodic checks.
    uses: int = 0
    #: How many graphs ``torch.compile`` had made at its last recording, if it calls compiled code.
    compiled_graphs: int | None = None

    def notice_compilation(self) -> None:
        """Ask for another verification if ``torch.compile`` has made new code, which the step may now call."""
        if self.compiled_graphs is not None and self.compiled_graphs != compiled_graph_count():
            self.verified, self.mismatches = False, 0


class CapturedStep(Unwatched, Generic[_P, _R]):
    """A training step that ``capture`` has decorated. Call it as you would call the function.

    Create one with ``capture``, which checks the arguments.

    Args:
        function: The training step.
        model: The module that the step trains.
        optimizer: The fusestep optimizer that the step uses.
        strict: Whether to raise ``RecordingError`` for a step that cannot be replayed, instead of warning.
        max_graphs: The most recordings to keep.
    """

    def __init__(
        self, function: Callable[_P, _R], model: nn.Module, optimizer: BaseOptimizer, strict: bool, max_graphs: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._max_graphs = function, strict, max_graphs
        self._model, self._optimizer = model, optimizer
        self._name = getattr(function, "__name__", "the step")
        self._replays = self._recordings = self._eager = 0
        self._reasons: Counter[str] = Counter()
        self._warned: set[str] = set()
        self.reset()

    def __set_name__(self, owner: type, name: str) -> None:
        self._method_name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind a decorated method. Each instance gets a ``CapturedStep`` of its own, with its own recordings."""
        if instance is None:
            return self
        bound: Any = types.MethodType(self._function, instance)
        step = vars(instance)[self._method_name] = CapturedStep(
            bound, self._model, self._optimizer, self._strict, self._max_graphs
        )
        return step

    @property
    def stats(self) -> CaptureStats:
        """Counts of the calls so far that were replayed, recorded or run eagerly, with the reasons."""
        return CaptureStats(self._replays, self._recordings, self._eager, dict(self._reasons), len(self._lru))

    def reset(self) -> None:
        """Drop every recording and free its memory, so that the next call is recorded again.

        Call this after changing a value that the step reads and that ``capture`` does not watch. Cases that ran eagerly
        are tried again too. The counts of calls in ``stats`` are kept. On a GPU, cuBLAS's workspaces stay allocated.
        """
        self._watcher = self._new_watcher()
        self._pool, self._grad_buffers = GraphPool(), GradBuffers()
        self._cache: dict[Hashable, list[_CacheEntry]] = {}
        self._lru: OrderedDict[_CacheEntry, None] = OrderedDict()
        self._seen_numbers: dict[Hashable, dict[int, Any]] = {}
        #: The cause of each refusal, by the arguments' signature or by the whole cache key.
        self._refused: dict[Hashable, str] = {}
        self._side_effect_counts: Counter[Hashable] = Counter()
        self._last_key: Any = None
        self._payoff = Payoff(self._max_graphs)
        self._put_off: dict[Hashable, str] = {}

    def _new_watcher(self) -> PythonStateWatcher:
        return PythonStateWatcher(self._function, {"model": self._model, "optimizer": self._optimizer}, CodeNames())

    @hide_from_compile
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Take one step, by a replay if a verified recording applies, and otherwise by running the function.

        Args:
            *args: The function's positional arguments. Tensors, numbers, strings, ``None`` and enums can be replayed,
                also inside lists, tuples, dicts and dataclasses. Anything else, or a tensor that requires gradients,
                makes the call run eagerly.
            **kwargs: The function's keyword arguments, of the same types.

        Returns:
            The function's result. Its tensors are detached from autograd, except on an eager call. A replay on
            a GPU returns copies, but each ``.grad`` is a buffer that the next replay overwrites.

        Raises:
            RecordingError: If ``strict`` is set and the step cannot be replayed. A call that finds the cause while
                recording has already taken its step. Also raised, whatever ``strict`` is, if a changing number reaches
                code that needs a real ``int`` or ``float``. The step then stopped half way.
        """
        call = Call(args, kwargs)
        signature = call.signature(self._seen_numbers)
        result: _R
        if (self._refused and (cause := self._refused.get(signature))) or (cause := self._general_problem()):
            result = self._run_refused(call, cause)
        elif dispatch_modes() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            result = self._run_eagerly(call, "something else is recording or watching its operators")
        elif not (self._eager or self._recordings):
            result = self._run_eagerly(call, "the first call compiles kernels and creates the optimizer's state")
        else:
            result = self._run(call, signature)
        return result

    def _general_problem(self) -> str | None:
        """Return why no call can be replayed, whatever its arguments."""
        optimizer = self._optimizer
        # A replay runs no hook, so it would hold all gradients at once.
        if isinstance(optimizer, FusedOptimizer) and optimizer._taker and optimizer._taker.is_active():
            return f"its optimizer has {optimizer._memory}, which works from hooks that a replay would not run"
        return names.problem_with("capture") or compiled_code_problem()

    def _run(self, call: Call, signature: Hashable) -> Any:
        """Look the call up in the cache, and then replay, verify or record it."""
        key = signature, self._watcher.key(call)
        parameters = self._watcher.parameters
        previous_key, self._last_key = self._last_key, key
        if self._refused and (cause := self._refused.get(key)):
            return self._run_refused(call, cause)
        self._payoff.note_call(key)
        cause = None
        for entry in tuple(self._cache.get(key, ())):
            entry.notice_compilation()
            if (values := entry.segmented.gather_inputs(call.leaves, parameters)) is None:
                self._evict(entry)
                cause = "a tensor that it uses was replaced"
            elif (scalars := entry.segmented.scalars_if_valid(call.leaves, values)) is None:
                cause = f"it depends on the value of an argument (at {entry.segmented.last_condition_line})"
            elif not entry.verified:
                return self._verify(call, entry, values, scalars, parameters)
            elif audit.due(entry.uses):
                return self._audit(call, entry, values, scalars, parameters)
            else:
                return self._replay(call, entry, values, scalars, parameters)

        if call.unsupported_arg or any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in call.leaves):
            problem = f"is a {call.unsupported_arg.__name__}" if call.unsupported_arg else "requires gradients"
            cause = f"an argument {problem}; pass plain tensors, numbers and strings"
            self._remember_refusal(signature, cause)
            return self._run_refused(call, cause)
        # A case that was put off on the last call is still missing for the same reason.
        cause = cause or self._put_off.get(key) or self._describe_miss(previous_key, key)
        self._put_off = {}
        if not self._payoff.admits_last_call():
            self._put_off = {key: cause}
            if not self._payoff.has_too_many_cases:
                return self._run_eagerly(call, f"a new case must recur before it is recorded: {cause}")
            remedy = self._remedy(has_new_shapes=cause == _NEW_SHAPES)
            return self._run_refused(call, f"it needs new recordings too often: {cause}. {remedy}")
        result, segmented = self._record(call, key, cause, None)
        if segmented is not None:
            self._add(_CacheEntry(key, segmented, compiled_graphs=segmented.recording.compiled_graphs))
        return result

    def _remedy(self, has_new_shapes: bool) -> str:
        remedy = "Pad batches to a multiple" if has_new_shapes else "Pass what changes as a tensor argument"
        return f"{remedy}, so that few cases remain, or raise max_graphs from {self._max_graphs}"

    def _replay(
        self, call: Call, entry: _CacheEntry, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> Any:
        """Replay a verified entry. If its player refuses, evict it and run the call eagerly."""
        segmented = entry.segmented
        try:
            if entry.player is None:
                on_gpu = segmented.device is not None
                entry.player = (
                    CudaPlayer(segmented, self._pool, self._grad_buffers, values, parameters)
                    if on_gpu
                    else HostPlayer(segmented)
                )
            result = entry.player.play(values, scalars, parameters)
        except Unreplayable as error:  # raised before the replay has changed anything
            cause = str(error)
        else:
            self._lru.move_to_end(entry)
            self._replays += 1
            self._side_effect_counts.clear()
            self._payoff.note_replay()
            entry.uses += 1
            return result
        self._evict(entry)
        self._remember_refusal(entry.key, cause)
        return self._run_refused(call, cause)

    def _verify(
        self, call: Call, entry: _CacheEntry, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> Any:
        """Run a trial replay of ``entry``, then take the real step while recording it again, and compare the two."""
        verifier = self._trial_replay(entry, values, scalars, parameters)
        result, segmented = self._record(
            call, entry.key, "a recording is checked against a second one", verifier, entry
        )
        if segmented is None:
            self._evict(entry)
        elif segmented is not entry.segmented:
            cause = first_mismatch(entry.segmented.recording, segmented.recording)
            entry.segmented, entry.player, entry.mismatches = segmented, None, entry.mismatches + 1
            if entry.mismatches >= _MAX_ATTEMPTS:
                self._evict(entry)
                self._refuse(entry.key, str(cause))
        else:
            verifier.check_at_end(result)
            entry.verified = verifier.conclusive
            if verifier.failure:
                self._evict(entry)
                self._refuse(entry.key, verifier.failure)
        return result

    def _audit(
        self, call: Call, entry: _CacheEntry, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> Any:
        """Take the real step in place of a replay. If the two differ, drop all recordings, and warn."""
        if audit.lacks_room(entry.segmented.device):
            for other in self._lru:
                other.player = None  # it is captured again on its next replay
        verifier, reason = self._trial_replay(entry, values, scalars, parameters), "a periodic check"
        difference = None
        if audit.due(entry.uses) == "values":
            result = audit.check_values(verifier, lambda: self._run_eagerly(call, reason))
        else:
            result, segmented = self._record(call, entry.key, reason, verifier, entry)
            if segmented is entry.segmented:
                verifier.check_at_end(result)
            elif segmented is None:
                difference = "the step can no longer be recorded as it was"
            else:
                difference = first_mismatch(entry.segmented.recording, segmented.recording)
        entry.uses += 1
        if difference := difference or (verifier.failure and f"its {verifier.differing or 'operators'} differ"):
            self._cache.clear()
            self._lru.clear()
            message = (
                f"a periodic check found that {self._name} no longer does what was recorded ({difference}), so earlier "
                "replays may have been stale. It is recorded again. Pass whatever changes as an argument, or call "
                "reset() after a change"
            )
            warnings.warn(message, FusestepWarning, stacklevel=5)
        return result

    def _trial_replay(
        self, entry: _CacheEntry, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> ReplayVerifier:
        with self._grad_buffers.making_room(parameters[position] for position in entry.segmented.overwritten):
            verifier = ReplayVerifier(entry.segmented, values, scalars, parameters)
        values.clear()  # so that the real step can free its old gradients
        return verifier

    @gc_disabled()  # a recording makes so many objects that collections would take a third of its time
    def _record(
        self, call: Call, key: Any, reason: str, verifier: ReplayVerifier | None, unverified: _CacheEntry | None = None
    ) -> tuple[Any, SegmentedRecording | None]:
        """Run the step function under the tracer, and check it for side effects in Python.

        Returns:
            The function's result, and its recording, or ``None`` if that cannot be replayed. If the new recording
            agrees with that of ``unverified``, the latter is returned itself.
        """
        self._recordings += 1
        self._count(reason)
        before = self._watcher.thorough_snapshot()
        tracer = Tracer(self._watcher, OptionsSnapshot(before.optimizers), verifier.check_at_step if verifier else None)
        try:
            result = tracer.run(self._function, call)
        except (TypeError, RuntimeError, AssertionError) as error:
            # C code or a compiler that rejects a ``SymNumber`` names that type in its error.
            if not (call.changing and "Number" in str(error)):
                raise
            cause = f"it gives a changing number to code that needs a plain one ({error})"
            self._remember_refusal(key[0], cause)
            raise RecordingError(
                f"the step failed half way, because {cause}; write int(n) or float(n) there"
            ) from error

        changed = self._watcher.thorough_snapshot().first_difference(before)
        side_effect = changed and f"it changes {changed}, which a replay would not; do that outside the step"
        del before
        if tracer.untracked_params:
            self._watcher.add_parameters(tracer.untracked_params)
            side_effect = side_effect or "it makes tensors that require gradients where a recording cannot see"
        if side_effect and not tracer.refusal:
            self._side_effect_counts[key[0]] += 1
            if self._side_effect_counts[key[0]] >= _MAX_ATTEMPTS:
                self._refuse(key[0], side_effect)
            return result, None
        self._side_effect_counts.pop(key[0], None)
        try:
            recording = tracer.recording()
            if unverified:
                unverified.compiled_graphs = recording.compiled_graphs
            agrees = unverified is not None and not first_mismatch(unverified.segmented.recording, recording)
            return result, unverified.segmented if unverified and agrees else SegmentedRecording(recording)
        except Unreplayable as error:
            cause = str(error)
        self._refuse(key[0] if side_effect else key, cause)
        return result, None

    def _run_refused(self, call: Call, cause: str) -> Any:
        self._report(cause)
        return self._run_eagerly(call, cause)

    def _run_eagerly(self, call: Call, reason: str) -> Any:
        self._eager += 1
        self._count(reason)
        return self._function(*call.args, **call.kwargs)

    def _refuse(self, key: Hashable, cause: str) -> None:
        """Make later calls with this key or signature run eagerly, and report why."""
        self._remember_refusal(key, cause)
        self._report(cause)

    def _remember_refusal(self, key: Hashable, cause: str) -> None:
        if len(self._refused) >= _MAX_REMEMBERED:
            del self._refused[next(iter(self._refused))]
        self._refused[key] = cause
        self._payoff.forgive()

    def _report(self, cause: str) -> None:
        """Warn once for each cause, or raise under ``strict``."""
        if self._strict:
            raise RecordingError(f"{self._name} cannot be replayed, because {cause}", cause=cause)
        if cause not in self._warned:
            self._warned.add(cause)
            message = f"{self._name} runs eagerly, because {cause}"
            code = getattr(self._function, "__code__", None)
            where = (code.co_filename, code.co_firstlineno) if code else (__file__, 0)
            warnings.warn_explicit(message, FusestepWarning, *where)

    def _count(self, reason: str) -> None:
        self._reasons[reason if reason in self._reasons or len(self._reasons) < _MAX_REMEMBERED else "other"] += 1

    def _describe_miss(self, previous_key: Any, key: Any) -> str:
        """Return, for ``stats.reasons``, how this call's cache key differs from the previous call's."""
        if previous_key is None or previous_key == key:
            return "there is no recording yet"
        if previous_key[0] != key[0]:
            return _NEW_SHAPES
        labels = [f"{self._watcher.last_change} changed", "a parameter or a gradient appeared or changed its layout"]
        labels += ["a parameter moved in memory", "autocast, the grad mode or one of torch's switches changed"]
        labels += ["an attribute of a tensor argument changed"]
        return next(label for label, a, b in zip(labels, previous_key[1], key[1], strict=True) if a != b)

    def _add(self, entry: _CacheEntry) -> None:
        if len(self._lru) >= self._max_graphs:
            self._evict(next(iter(self._lru)))
        if len(self._seen_numbers) > _MAX_REMEMBERED:
            self._seen_numbers.clear()
        self._cache.setdefault(entry.key, []).append(entry)
        self._lru[entry] = None

    def _evict(self, entry: _CacheEntry) -> None:
        if self._lru.pop(entry, True) is None:
            self._cache[entry.key].remove(entry)
            if not self._cache[entry.key]:
                del self._cache[entry.key]
