"""Prove a recording: it agrees with the next one, and its replay gives what the body then gives.

The replay goes as far as the first fused step and is then undone, so weights and state need no copy.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import below_autograd
from fusestep.graph.ir import Slot, TensorRef
from fusestep.train.capture import pytree
from fusestep.train.capture.cuda_stream import TURN
from fusestep.train.capture.python_state import value_key
from fusestep.train.capture.segments import Code, Script, Values
from fusestep.train.capture.sync_check import waits
from fusestep.train.capture.tracer import RESEEDS, Recording

#: Some GPU kernels add in an order that varies, and 16-bit rounding magnifies the difference.
_TOLERANCE = {"cpu": 1e-4, "cuda": 3e-2}
_UNSEEN = "a recording misses part of it, such as a raw kernel launch"
_WAITS = "one of its operators waits for the GPU"


class Trial:
    """``failure`` says why the replay cannot stand for the body."""

    def __init__(self, script: Script, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]) -> None:
        self.failure: str | None = None
        #: False if the gradients overflowed, which shows nothing.
        self.conclusive = True
        self._script, self._parameters = script, parameters
        stop = script.flow.first_step
        self._stepped = False
        #: What the replay gave: at the step, and among the results.
        self._gradients: list[Tensor | None] = []
        self._after: list[Tensor | None] = []
        self._states: list[Tensor] = []
        self._results: dict[int, Tensor] = {}
        self._generators = _generators(script)
        self._written = [values[key] for key in script.flow.written_inputs(i for i in script.live if i < stop)]
        with TURN, below_autograd(), self._undone():
            try:
                self._replay(dict(values), scalars)
            except (RuntimeError, IndexError) as error:
                self.failure = _WAITS if "synchronizing" in str(error) else f"its replay failed: {error}"

    def at_step(self, grads: Sequence[Tensor | None]) -> None:
        """The body has come as far as the replay did."""
        self._stepped = True
        if self.failure is None:
            self.conclusive = all(bool(grad.isfinite().all()) for grad in grads if grad is not None)
            states = [generator.get_state() for generator in self._generators]
            if not all(map(torch.equal, states, self._states)):
                self.failure = RESEEDS
            self._compare("gradients", self._gradients, grads)
            self._compare("buffers", self._after, self._written)
        self._gradients = self._after = []

    def at_end(self, result: Any) -> None:
        if not self._stepped:
            self.at_step([self._parameters[index].grad for index in self._script.gradients])
        leaves: list[Any] = []
        pytree.flatten(result, leaves)
        for index, tensor in self._results.items() if self.failure is None else ():
            self._compare("results", [tensor], leaves[index : index + 1])

    def _replay(self, values: Values, scalars: Sequence[Any]) -> None:
        script, flow = self._script, self._script.flow
        values |= {key: script.empty(grad) for key, grad in script.placed.items()}
        grads: Any = tuple(script.gradients.values())
        for part in script.parts:
            if not isinstance(part, Code):
                grads = dict(part.arguments)["grads"]
                break
            if part.kind != "device":
                script.run(part, values, scalars)
            elif waits(functools.partial(script.run, part, values, scalars)):
                self.failure = _WAITS
                return

        def keep(ref: TensorRef) -> Tensor:
            return values[ref.id].clone() if flow.root[ref.id] in flow.input_roots else values[ref.id]

        # A step also changes what it is not given, such as its verdict.
        later = flow.written_later | (flow.input_roots if flow.first_step < len(flow.uses) - 1 else set())
        self._gradients = [None if ref is None else keep(ref) for ref in grads]
        self._results = {
            index: keep(ref)
            for index, ref in enumerate(script.results)
            if isinstance(ref, TensorRef) and ref.id in values and flow.root[ref.id] not in later
        }
        self._after = [tensor.clone() for tensor in self._written]
        self._states = [generator.get_state() for generator in self._generators]

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        copies, states = [tensor.clone() for tensor in self._written], [g.get_state() for g in self._generators]
        try:
            yield
        finally:
            for tensor, copy in zip(self._written, copies, strict=True):
                tensor.copy_(copy)
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def _compare(self, what: str, replayed: Sequence[Tensor | None], eager: Sequence[Any]) -> None:
        if self.failure is None and self.conclusive and not _close(replayed, eager):
            self.failure = f"a trial replay gave other {what}: {_UNSEEN}"


def disagreement(first: Recording, second: Recording) -> str | None:
    """The first sign that Python decides something anew on each call."""
    pairs = itertools.zip_longest(first.graph.operations, second.graph.operations)
    scalars = [[value_key(s) or s for s in recording.bindings.scalars] for recording in (first, second)]
    for ours, theirs in pairs:
        if ours != theirs:
            return f"{(theirs or ours).location or 'its result'} runs other operations from call to call"
        where = ours.location or "its result"
        for slot in ours.operands(Slot):
            one, other = scalars if slot.kind == "scalars" else (first.bindings.ranges, second.bindings.ranges)
            if one[slot.index] != other[slot.index]:
                return f"{where} uses a Python number that changes from call to call; pass it as an argument"
        for ref in ours.tensors():
            if first.sources.get(ref.id) != second.sources.get(ref.id):
                return f"{where} uses another tensor on each call; pass it as an argument"
            if ref.id in first.data and not _identical(first.data[ref.id], second.data[ref.id]):
                return f"{where} makes a tensor from Python data that changes; pass it as an argument"
    same = first.bindings.shapes == second.bindings.shapes and first.structure == second.structure
    return None if same and first.conditions.keys() == second.conditions.keys() else "it differs from call to call"


def generators_of(script: Script) -> list[torch.Generator]:
    """Those that its operators are given by name."""
    return list(dict.fromkeys(g for operation in script.flow.operations for g in operation.operands(torch.Generator)))


def _generators(script: Script) -> list[torch.Generator]:
    own = [] if script.device is None else [torch.cuda.default_generators[script.device.index]]
    return [torch.default_generator, *own, *generators_of(script)]


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _close(replayed: Sequence[Tensor | None], eager: Sequence[Any]) -> bool:
    """Each against its own size, and a little of the whole: a gradient that should be zero is all noise."""
    if [None if t is None else t.shape for t in replayed] != [getattr(t, "shape", None) for t in eager]:
        return False
    pairs = [(a.detach(), b.detach()) for a, b in zip(replayed, eager, strict=True) if a is not None and a.numel()]
    if not pairs:
        return True
    device = pairs[0][0].device
    norms = torch.stack([_norms(a, b).to(device) for a, b in pairs]).cpu()
    allowed = _TOLERANCE["cpu" if all(a.is_cpu for a, _ in pairs) else "cuda"] * (
        norms[:, 1] + 1e-3 * norms[:, 1].norm()
    )
    return bool((norms[:, 0] <= allowed).all())


def _norms(a: Tensor, b: Tensor) -> Tensor:
    wide = torch.complex128 if a.is_complex() else torch.float32 if a.is_cuda and a.itemsize <= 4 else torch.float64
    a, b = (tensor.to(wide).nan_to_num(0.0, 0.0, 0.0) for tensor in (a, b))
    return torch.stack([torch.linalg.vector_norm(a - b), torch.linalg.vector_norm(b)]).double()
