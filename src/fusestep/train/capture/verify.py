"""Verify a recording before it is replayed: against a second recording, and by a trial replay.

The *trial replay* runs as far as the first fused step and is then undone, so weights and optimizer state need no
copy. The step function then runs for real, and must give the same values. Work after the first fused step is checked
only by comparing the two recordings.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import below_autograd
from fusestep.graph.ir import Slot, TensorRef
from fusestep.train.capture import pytree
from fusestep.train.capture.cuda_stream import GRAPH_LOCK
from fusestep.train.capture.random_state import RNG_CHANGED
from fusestep.train.capture.samples import TensorSample, all_finite
from fusestep.train.capture.segments import CodeSegment, SegmentedRecording, Values, fill_from, resolve
from fusestep.train.capture.sync_check import synchronizes
from fusestep.train.capture.tracer import Recording
from fusestep.train.capture.values import value_key

_UNRECORDED = "a recording misses part of it, such as a kernel that is launched from C++ or CuPy"
_SYNCHRONIZES = "one of its operators waits for the GPU"


class ReplayVerifier:
    """Runs a trial replay when it is created, and then compares that with the real step.

    Call ``check_at_step`` just before the real step's first fused step, if it has one, and ``check_at_end`` after it
    returns.
    """

    def __init__(
        self, segmented: SegmentedRecording, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]
    ) -> None:
        #: The reason why the recording must not be replayed, if one has been found.
        self.failure: str | None = None
        #: What came out differently, if that is the reason.
        self.differing: str | None = None
        #: False if a gradient was not finite. The comparison then shows nothing, and the next call verifies again.
        self.conclusive = True
        self._segmented, self._parameters = segmented, parameters
        self._reached_step = False
        # The trial replay's values, kept until the real step has its own.
        self._gradients = self._written_values = TensorSample([])
        self._rng_states: list[Tensor] = []
        self._results: dict[int, TensorSample] = {}
        self._other_results = [
            None if isinstance(ref, TensorRef) else value_key(resolve(ref, {}, scalars)) for ref in segmented.results
        ]
        self._generators = _generators(segmented)
        self._written = [values[key] for key in segmented.written_before_step]
        with GRAPH_LOCK, below_autograd(), self._undone():
            try:
                self._replay(dict(values), scalars)
            except (RuntimeError, IndexError, AssertionError) as error:
                self.failure = _SYNCHRONIZES if "synchronizing" in str(error) else f"its replay failed: {error}"

    def check_at_step(self, grads: Sequence[Tensor | None]) -> None:
        """Compare the random state, the gradients and the inputs written in place, where the trial replay stopped."""
        self._reached_step = True
        if self.failure is None:
            self.conclusive = all_finite(grads)
            states = [generator.get_state() for generator in self._generators]
            if not all(map(torch.equal, states, self._rng_states)):
                self.failure, self.differing = RNG_CHANGED, "random draws"
            self._compare("gradients", self._gradients, grads)
            self._compare("buffers", self._written_values, self._written)
        self._gradients = self._written_values = TensorSample([])

    def check_at_end(self, result: Any) -> None:
        """Compare the results. If there was no fused step, first make the comparisons of ``check_at_step``."""
        if not self._reached_step:
            self.check_at_step([self._parameters[index].grad for index in self._segmented.gradients])
        leaves = pytree.leaves_of(result)
        for index, sample in self._results.items() if self.failure is None else ():
            self._compare("results", sample, leaves[index : index + 1])
        if self.failure is None and list(map(value_key, leaves)) != self._other_results:
            self.failure, self.differing = "its result has a Python value that changes from call to call", "results"

    def _replay(self, values: Values, scalars: Sequence[Any]) -> None:
        """Run the segments before the first fused step, and keep their values for comparison."""
        segmented, dataflow = self._segmented, self._segmented.dataflow
        grads: Any = tuple(segmented.gradients.values())
        if step := next((segment for segment in segmented.segments if not isinstance(segment, CodeSegment)), None):
            grads = dict(step.arguments)["grads"]

        def run(segments: Iterable[Any]) -> None:
            for segment in segments:
                segmented.run(segment, values, scalars)

        before_step: Any = itertools.takewhile(lambda segment: segment is not step, segmented.segments)
        for kind, segments in itertools.groupby(before_step, lambda segment: segment.kind):
            if kind != "device":
                run(segments)
            elif synchronizes(functools.partial(run, segments)):
                self.failure = _SYNCHRONIZES
                return

        # A fused step also writes tensors that are not its operands, such as the skip flag, so any input may change.
        changed_later = dataflow.written_from_step | (
            dataflow.input_roots if dataflow.first_step < len(dataflow.uses) - 1 else set()
        )
        self._gradients = TensorSample([ref and values[ref.id] for ref in grads])
        self._results = {
            index: TensorSample([values[ref.id]])
            for index, ref in enumerate(segmented.results)
            if isinstance(ref, TensorRef) and ref.id in values and dataflow.root[ref.id] not in changed_later
        }
        self._written_values = TensorSample(self._written)
        self._rng_states = [generator.get_state() for generator in self._generators]

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Restore the written inputs and the random generators on leaving the context."""
        copies, states = [tensor.clone() for tensor in self._written], [g.get_state() for g in self._generators]
        try:
            yield
        finally:
            for tensor, copy in zip(self._written, copies, strict=True):
                fill_from(tensor, copy)
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def _compare(self, what: str, replayed: TensorSample, eager: Sequence[Any]) -> None:
        if self.failure is None and self.conclusive and not replayed.is_close_to(TensorSample(eager)):
            self.failure, self.differing = f"a trial replay gave other {what}: {_UNRECORDED}", what


def first_mismatch(first: Recording, second: Recording) -> str | None:
    """Describe the first difference between two recordings, or return ``None`` if they agree.

    A difference means that the step's Python decides something anew on each call.
    """
    pairs = itertools.zip_longest(first.graph.operations, second.graph.operations)
    scalars = [[value_key(s) or s for s in recording.bindings.scalars] for recording in (first, second)]
    for first_op, second_op in pairs:
        if first_op != second_op:
            return f"{(second_op or first_op).location or 'its result'} runs other operations from call to call"
        where = first_op.location or "its result"
        for slot in first_op.operands(Slot):
            first_values, second_values = (
                scalars if slot.kind == "scalars" else (first.bindings.ranges, second.bindings.ranges)
            )
            if first_values[slot.index] != second_values[slot.index]:
                return f"{where} uses a Python number that changes from call to call; pass it as an argument"
        for ref in first_op.tensors():
            if first.sources.get(ref.id) != second.sources.get(ref.id):
                return f"{where} uses another tensor on each call; pass it as an argument"
            if ref.id in first.constants and not _identical(first.constants[ref.id], second.constants[ref.id]):
                return f"{where} makes a tensor from Python data that changes; pass it as an argument"
    same = first.bindings.shapes == second.bindings.shapes and first.result_structure == second.result_structure
    same &= first.conditions.keys() == second.conditions.keys()
    return None if same and first.random_use.rewinds == second.random_use.rewinds else "it differs from call to call"


def _generators(segmented: SegmentedRecording) -> list[torch.Generator]:
    """Return every generator that a replay may draw from."""
    device_default = [] if segmented.device is None else [torch.cuda.default_generators[segmented.device.index]]
    return [torch.default_generator, *device_default, *segmented.explicit_generators]


def _identical(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are equal, counting NaN as equal to NaN."""
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
