"""Replay a recording on a GPU, as a CUDA graph of the generated code and the fused step's kernels.

Work that a graph cannot hold, such as a copy from the host or arithmetic with a changing number, runs between two
graphs. All graphs of a captured function share one memory pool, so each may overwrite what another left there.
Results are therefore cloned, and gradients are kept in the buffers of ``grad_buffers.py``.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import below_autograd
from fusestep._compat.operators import copy_each
from fusestep._signals import deferred_signals
from fusestep.graph.ir import Opaque, TensorRef
from fusestep.optim.step.recorded import RecordedStep, using_gradients
from fusestep.optim.step.sequence import Step
from fusestep.train.capture.cuda_graphs import Action, GraphBuilder, GraphPool, RewoundGenerator
from fusestep.train.capture.cuda_stream import GRAPH_LOCK
from fusestep.train.capture.grad_buffers import GradBuffers, GradientSlot, owns_storage
from fusestep.train.capture.host_player import publish_gradients_and_versions
from fusestep.train.capture.segments import CodeSegment, SegmentedRecording, Values, fill_from, resolve
from fusestep.train.capture.tracer import Unreplayable

#: Each new plan of the optimizer needs a new capture. After this many, the fused step is left outside the graph.
_MAX_CAPTURES = 8


class CudaPlayer:
    """Replays one recording on a GPU.

    It captures its graphs on the first ``play``, and again whenever the fused step needs other launches.
    """

    def __init__(
        self,
        segmented: SegmentedRecording,
        pool: GraphPool,
        shared: GradBuffers,
        values: Values,
        parameters: Sequence[Tensor],
    ) -> None:
        assert segmented.device is not None
        self._segmented, self._pool, self._shared, self._device = segmented, pool, shared, segmented.device
        self._steps = [segment for segment in segmented.segments if isinstance(segment, Opaque)]
        self._actions: list[Action] | None = None
        self._launch_key: Hashable = None
        self._captures = 0
        #: Tensors that the graphs write and that are read outside them.
        self._graph_outputs: Values = {}

        #: The tensors at fixed addresses that arguments and incoming gradients are copied to before each replay.
        self._static_inputs: Values = {}
        #: For each gradient that exists before the call and that the step uses, its parameter's position.
        self._incoming_grads: dict[int, int] = {}
        incoming_slots: dict[int, GradientSlot] = {}
        for key, (kind, position) in segmented.recording.sources.items():
            tensor = values[key]
            if kind == "gradient":
                incoming_slots[key] = self._slot(parameters[position], tensor.dtype, key)
                self._static_inputs[key] = shared.buffer(incoming_slots[key])
                self._incoming_grads[key] = position
            elif kind == "argument" and tensor.is_cuda:
                static_input = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
                self._static_inputs[key] = static_input.conj() if tensor.is_conj() else static_input

        self._written_arguments = [
            key for key in segmented.written_inputs if key in self._static_inputs and key not in self._incoming_grads
        ]

        #: The slots of all gradients that a fused step reads or that a parameter is left with, by the gradients' ids.
        self._slots: dict[int, GradientSlot] = {}
        for arguments in (dict(step.arguments) for step in self._steps):
            self._add_slots([values[ref.id] for ref in arguments["params"]], arguments["grads"])
        self._add_slots([parameters[i] for i in segmented.gradients], list(segmented.gradients.values()))
        #: Their buffers, once the graphs are captured.
        self._grad_buffers: Values = {}
        #: During a capture: the gradient that was last copied into each buffer, unless it may still change.
        self._copied: dict[GradientSlot, int | None] = {}
        self._refuse_shared_memory(incoming_slots)

    def play(self, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]) -> Any:
        """Replay one call and return its result, or raise ``Unreplayable`` before anything has changed."""
        with deferred_signals():  # Ctrl-C must not come between two graphs, or in the middle of a capture
            return self._play(values, scalars, parameters)

    def _play(self, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]) -> Any:
        segmented, originals = self._segmented, dict(values)
        for key in self._written_arguments:
            other_storages = [
                values[other].untyped_storage().data_ptr() for other in segmented.recording.sources if other != key
            ]
            if values[key].numel() and values[key].untyped_storage().data_ptr() in other_storages:
                raise Unreplayable(
                    "it may change an argument that shares its memory with another tensor; clone that one"
                )
        prepared_step = None if self._actions is None else self._prepare_step(values)
        while self._actions is None or (prepared_step and prepared_step.launch_key()) != self._launch_key:
            self._capture(values | self._static_inputs, scalars, parameters)
            prepared_step = self._prepare_step(values)

        with below_autograd():
            for key, static_input in self._static_inputs.items():
                if originals[key] is not static_input:
                    fill_from(static_input, originals[key])
            values |= self._static_inputs | self._graph_outputs
            if prepared_step:
                prepared_step.upload()
            for action in self._actions:
                action(values, scalars)
            if prepared_step:
                prepared_step.finish()
            for key in segmented.written_inputs:
                if key in self._static_inputs and originals[key] is not values[key]:
                    fill_from(originals[key], values[key])
            results = {ref.id: values[ref.id].clone() for ref in segmented.results if isinstance(ref, TensorRef)}

        for key, position in self._incoming_grads.items():
            # A gradient that is a view of a larger tensor was put there on purpose, so it stays. Any other is
            # replaced by its grad buffer, which saves the copy on the next call.
            parameters[position].grad = self._static_inputs[key] if owns_storage(originals[key]) else originals[key]
        publish_gradients_and_versions(
            segmented,
            values | self._grad_buffers | {key: originals[key] for key in segmented.written_inputs},
            parameters,
        )
        return segmented.result(results, scalars)

    def _prepare_step(self, values: Values) -> Step | None:
        """Return the fused step, checked but not run, if the graph can hold its kernels. Otherwise return ``None``."""
        if len(self._steps) != 1 or self._captures >= _MAX_CAPTURES:
            return None
        step = self._steps[0]
        arguments = dict(step.arguments)
        if (
            not isinstance(step.hooks, RecordedStep)
            or arguments["grad_scale"] is not None
            or arguments["found_inf"] is not None
        ):
            return None
        params = [values[ref.id] for ref in arguments["params"]]
        with using_gradients(params, [ref and self._grad_buffers[ref.id] for ref in arguments["grads"]]):
            prepared = step.hooks.prepare()
        return None if prepared.launch_key() is None else prepared

    def _capture(self, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]) -> None:
        """Capture the segments as CUDA graphs, and set ``_actions``. Nothing in the step is executed."""
        segmented = self._segmented
        self._actions, self._graph_outputs, self._copied = None, {}, {}
        self._captures += 1
        for position in segmented.overwritten:  # as ``zero_grad`` does, to make room for the new ones
            parameters[position].grad = None
        self._grad_buffers = {key: self._shared.buffer(slot) for key, slot in self._slots.items()}
        prepared_step = self._prepare_step(values)
        if not self._pool.graphs:
            # This graph's own gradients become the buffers. The step's launches do not depend on their addresses.
            self._grad_buffers = {k: b for k, b in self._grad_buffers.items() if k not in segmented.fresh_gradients}

        inputs = set(values) - set(segmented.recording.constants)
        wanted = {ref.id for ref in segmented.results if isinstance(ref, TensorRef)}
        final_grads = [ref.id for ref in segmented.gradients.values() if ref is not None]
        last_use = {key: index for index, segment in enumerate(segmented.segments) for key in _inputs_of(segment)}
        last_use |= dict.fromkeys(final_grads, len(segmented.segments))
        rewound = next((RewoundGenerator(*item) for item in segmented.recording.random_use.advances.items()), None)
        builder = GraphBuilder(self._pool, self._device, segmented.explicit_generators, rewound)
        with GRAPH_LOCK, below_autograd(), builder:
            for index, segment in enumerate(segmented.segments):
                if isinstance(segment, Opaque):
                    buffers = self._put_away(
                        [ref.id for ref in segment.operands(TensorRef, ["grads"])], values, builder
                    )
                    if prepared_step:
                        builder.open()
                        prepared_step.launch()
                    else:
                        wanted |= {ref.id for ref in segment.operands(TensorRef, ("grad_scale", "found_inf"))}
                        builder.add(functools.partial(_run_step, segment, buffers))
                elif segment.kind == "device":
                    builder.open()
                    segmented.run(segment, values, scalars)
                else:
                    builder.close()
                    buffers = self._static_outputs(segment)
                    values |= buffers
                    wanted |= {*segment.inputs, *buffers}
                    builder.add(functools.partial(_run_host_segment, segmented, segment, buffers))
                for key in (wanted - inputs) & values.keys():
                    self._graph_outputs.setdefault(key, values[key])
                if isinstance(segment, CodeSegment):
                    values |= self._put_away(segment.finished, values, builder)
                for key in [key for key in values if last_use.get(key, -1) <= index and key not in wanted]:
                    del values[key]  # so that the next segment can reuse its memory
            self._put_away(final_grads, values, builder)
        self._actions, self._launch_key = builder.actions, prepared_step and prepared_step.launch_key()

    def _put_away(self, keys: Sequence[int], values: Values, builder: GraphBuilder) -> Values:
        """Capture a copy of each gradient into its buffer, unless it is there already, and return the buffers."""
        for key in keys:
            if key not in self._grad_buffers:
                self._grad_buffers[key] = self._shared.adopt(self._slots[key], values[key])
        dataflow = self._segmented.dataflow
        moved = [key for key in keys if values[key].data_ptr() != self._grad_buffers[key].data_ptr()]
        if moved := [key for key in moved if self._copied.get(self._slots[key]) != key]:
            self._copied |= {
                self._slots[k]: None if dataflow.root[k] in dataflow.written_from_step else k for k in moved
            }
            builder.open()
            copy_each([self._grad_buffers[key] for key in moved], [values[key] for key in moved])
        return {key: self._grad_buffers[key] for key in keys}

    def _static_outputs(self, segment: CodeSegment) -> Values:
        """Allocate fixed tensors for a host segment's outputs on the GPU, so that later graphs can read them."""
        tensor_meta, wanted = self._segmented.recording.tensor_meta, set(segment.outputs)
        made = [
            ref for operation in self._segmented.dataflow.operations for ref in operation.results if ref.id in wanted
        ]
        return {
            ref.id: self._segmented.empty_like(ref)
            for ref in made
            if ref.status == "new" and tensor_meta[ref.id].device == self._device
        }

    def _slot(self, param: Tensor, dtype: torch.dtype, key: int) -> GradientSlot:
        if param.device != self._device:
            raise Unreplayable("it trains parameters on both the CPU and the GPU")
        return GradientSlot.of(param, dtype, self._segmented.recording.tensor_meta[key].strides)

    def _add_slots(self, params: Sequence[Tensor], grads: Sequence[TensorRef | None]) -> None:
        for param, ref in zip(params, grads, strict=True):
            if ref and self._slots.setdefault(ref.id, slot := self._slot(param, ref.dtype, ref.id)) != slot:
                raise Unreplayable("two parameters share one gradient tensor")

    def _refuse_shared_memory(self, incoming_slots: Mapping[int, GradientSlot]) -> None:
        """Refuse a recording whose aliasing a replay would change.

        A static input separates a tensor from others that shared its memory. A grad buffer makes a parameter's old and
        new gradients share theirs.
        """
        segmented, dataflow = self._segmented, self._segmented.dataflow
        for key in set(segmented.written_inputs) & self._static_inputs.keys():
            if any(
                dataflow.root[other] == dataflow.root[key] and other not in self._static_inputs
                for other in segmented.recording.sources
            ):
                raise Unreplayable("it changes memory that an argument or a gradient shares with another tensor")
        later = set().union(*dataflow.uses[dataflow.first_step + bool(self._steps) :])
        replaced = {slot for key, slot in self._slots.items() if key not in self._static_inputs}
        if any(slot in replaced and dataflow.root[key] in later for key, slot in incoming_slots.items()):
            raise Unreplayable("it keeps a gradient of the previous call after it has replaced it")


def _inputs_of(segment: CodeSegment | Opaque) -> Sequence[int]:
    return segment.inputs if isinstance(segment, CodeSegment) else [ref.id for ref in segment.operands(TensorRef)]


def _run_step(step: Opaque, grad_buffers: Mapping[int, Tensor], values: Values, scalars: Sequence[Any]) -> None:
    """Run a fused step outside any graph, on the gradients in their buffers."""
    values = {**values, **grad_buffers}
    step.hooks.run(**{name: resolve(operand, values, scalars) for name, operand in step.arguments})


def _run_host_segment(
    segmented: SegmentedRecording, segment: CodeSegment, static_outputs: Values, values: Values, scalars: Sequence[Any]
) -> None:
    """Run a host segment, and copy its outputs on the GPU to the addresses that the graphs read."""
    segmented.run(segment, values, scalars)
    for key, static_output in static_outputs.items():
        fill_from(static_output, values[key])
        values[key] = static_output
