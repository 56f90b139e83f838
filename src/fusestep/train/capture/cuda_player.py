"""Replay a recording on a GPU, as a CUDA graph of the generated code and the fused step's kernels.

Work that a graph cannot hold, such as a copy from the host or arithmetic with a changing number, runs between two
graphs. All graphs of a captured function share one memory pool, so each may overwrite what another left there.
Results are therefore cloned, and gradients are copied to *grad buffers* outside the pool.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import below_autograd
from fusestep._compat.operators import copy_each
from fusestep._signals import deferred_signals
from fusestep.graph.ir import Opaque, TensorRef
from fusestep.graph.recorder import tensor_id
from fusestep.optim.step.recorded import RecordedStep, using_gradients
from fusestep.optim.step.sequence import Step
from fusestep.train.capture.cuda_stream import GRAPH_LOCK, capture_stream
from fusestep.train.capture.host_player import publish_gradients_and_versions
from fusestep.train.capture.segments import CodeSegment, SegmentedRecording, Values, resolve
from fusestep.train.capture.tracer import Unreplayable
from fusestep.train.capture.verify import explicit_generators

#: One piece of a replay, called with the tensors and the scalars: a graph launch, a host segment or a fused step.
Action = Callable[[Values, Sequence[Any]], object]

#: Each new plan of the optimizer needs a new capture. After this many, the fused step is left outside the graph.
_MAX_CAPTURES = 8


class GraphMemory:
    """The graph pool and the grad buffers that the players of one captured function share.

    It holds them weakly, so they are freed with the last player that uses them.
    """

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._pool: Any = None
        self._grad_buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def pool(self) -> Any:
        """Return the handle of the pool for the next graph."""
        if not self.graphs:  # a pool dies with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        return self._pool

    def grad_buffer(self, param: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
        """Return the buffer for ``param``'s gradient in this dtype and layout, allocating it if need be."""
        key = tensor_id(param), param.shape, param.device, dtype, strides
        if (grad_buffer := self._grad_buffers.get(key)) is None:
            grad_buffer = self._grad_buffers[key] = torch.empty_strided(
                param.shape, strides, dtype=dtype, device=param.device
            )
        return grad_buffer


class CudaPlayer:
    """Replays one recording on a GPU.

    It captures its graphs on the first ``play``, and again whenever the fused step needs other launches.
    """

    def __init__(
        self, segmented: SegmentedRecording, memory: GraphMemory, values: Values, parameters: Sequence[Tensor]
    ) -> None:
        assert segmented.device is not None
        self._segmented, self._memory, self._device = segmented, memory, segmented.device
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
        for key, (kind, position) in segmented.recording.sources.items():
            tensor = values[key]
            if kind == "gradient":
                self._static_inputs[key] = self._grad_buffer(parameters[position], tensor.dtype, key)
                self._incoming_grads[key] = position
            elif kind == "argument" and tensor.is_cuda:
                static_input = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
                self._static_inputs[key] = static_input.conj() if tensor.is_conj() else static_input

        self._written_arguments = [
            key for key in segmented.written_inputs if key in self._static_inputs and key not in self._incoming_grads
        ]

        #: The grad buffers by gradient id: one table for each fused step, and a last one for the final ``.grad``.
        self._grad_buffers: list[Values] = []
        for step in self._steps:
            arguments = dict(step.arguments)
            self._grad_buffers.append(
                self._grad_buffers_of([values[ref.id] for ref in arguments["params"]], arguments["grads"])
            )
        self._grad_buffers.append(
            self._grad_buffers_of([parameters[i] for i in segmented.gradients], list(segmented.gradients.values()))
        )
        self._refuse_shared_memory()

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
                raise Unreplayable("it changes an argument that shares its memory with another tensor; clone that one")
        prepared_step = self._prepare_step(values)
        if self._actions is None or (prepared_step and prepared_step.launch_key()) != self._launch_key:
            direct_casts = {key: self._grad_buffers[0][grad.id] for key, grad in segmented.direct_casts.items()}
            self._capture(values | self._static_inputs | direct_casts, scalars, prepared_step)
        assert self._actions is not None

        with below_autograd():
            for key, static_input in self._static_inputs.items():
                if originals[key] is not static_input:
                    _fill(static_input, originals[key])
            values |= self._static_inputs | self._graph_outputs
            if prepared_step:
                prepared_step.upload()
            for action in self._actions:
                action(values, scalars)
            if prepared_step:
                prepared_step.finish()
            for key in segmented.written_inputs:
                if key in self._static_inputs and originals[key] is not values[key]:
                    _fill(originals[key], values[key])
            results = {ref.id: values[ref.id].clone() for ref in segmented.results if isinstance(ref, TensorRef)}

        for key, position in self._incoming_grads.items():
            # A gradient that is a view of a larger tensor was put there on purpose, so it stays. Any other is
            # replaced by its grad buffer, which saves the copy on the next call.
            owns_storage = originals[key].untyped_storage().nbytes() == originals[key].nbytes
            parameters[position].grad = self._static_inputs[key] if owns_storage else originals[key]
        publish_gradients_and_versions(
            segmented,
            values | self._grad_buffers[-1] | {key: originals[key] for key in segmented.written_inputs},
            parameters,
        )
        return segmented.result(results, scalars)

    def _prepare_step(self, values: Values) -> Step | None:
        """Return the fused step, checked but not run, if the graph can hold its kernels. Otherwise return ``None``."""
        if len(self._steps) != 1 or self._captures >= _MAX_CAPTURES:
            return None
        step, grad_buffers = self._steps[0], self._grad_buffers[0]
        arguments = dict(step.arguments)
        if (
            not isinstance(step.hooks, RecordedStep)
            or arguments["grad_scale"] is not None
            or arguments["found_inf"] is not None
        ):
            return None
        params = [values[ref.id] for ref in arguments["params"]]
        with using_gradients(params, [ref and grad_buffers[ref.id] for ref in arguments["grads"]]):
            prepared = step.hooks.prepare()
        return None if prepared.launch_key() is None else prepared

    def _capture(self, values: Values, scalars: Sequence[Any], prepared_step: Step | None) -> None:
        """Capture the segments as CUDA graphs, and set ``_actions``. Nothing in the step is executed."""
        segmented = self._segmented
        self._actions, self._graph_outputs = None, {}
        self._captures += 1
        inputs, grad_buffers = set(values) - set(segmented.recording.constants), iter(self._grad_buffers)
        wanted = {ref.id for ref in segmented.results if isinstance(ref, TensorRef)}
        final_grads = {ref.id for ref in segmented.gradients.values() if ref is not None}
        last_use = {key: index for index, segment in enumerate(segmented.segments) for key in _inputs_of(segment)}
        already_copied: set[tuple[int, int]] = set()

        def copy_to_buffers(buffers: Values) -> None:
            """Capture a copy of each gradient into its buffer, unless it is there already."""
            copies = [
                (grad_buffer, key)
                for key, grad_buffer in buffers.items()
                if values[key].data_ptr() != grad_buffer.data_ptr()
            ]
            copies = [(grad_buffer, key) for grad_buffer, key in copies if (id(grad_buffer), key) not in already_copied]
            if copies:
                builder.open()
                copy_each([grad_buffer for grad_buffer, _ in copies], [values[key] for _, key in copies])
            already_copied.update(
                (id(grad_buffer), key)
                for grad_buffer, key in copies
                if segmented.dataflow.root[key] not in segmented.dataflow.written_from_step
            )

        with (
            GRAPH_LOCK,
            below_autograd(),
            _GraphBuilder(self._memory, self._device, explicit_generators(segmented)) as builder,
        ):
            for index, segment in enumerate(segmented.segments):
                if isinstance(segment, Opaque):
                    copy_to_buffers(buffers := next(grad_buffers))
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
                for key in [key for key in values if last_use.get(key, -1) <= index]:
                    if key not in wanted and key not in final_grads:
                        del values[key]  # so that the next segment can reuse its memory
            copy_to_buffers(next(grad_buffers))
        self._graph_outputs = {key: values[key] for key in wanted - inputs if key in values}
        self._actions, self._launch_key = builder.actions, prepared_step and prepared_step.launch_key()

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

    def _grad_buffer(self, param: Tensor, dtype: torch.dtype, key: int) -> Tensor:
        if param.device != self._device:
            raise Unreplayable("it trains parameters on both the CPU and the GPU")
        return self._memory.grad_buffer(param, dtype, self._segmented.recording.tensor_meta[key].strides)

    def _grad_buffers_of(self, params: Sequence[Tensor], grads: Sequence[TensorRef | None]) -> Values:
        """Return the grad buffer for each gradient, by the gradient's id."""
        grad_buffers: Values = {}
        for param, ref in zip(params, grads, strict=True):
            if ref is None:
                continue
            grad_buffer = self._grad_buffer(param, ref.dtype, ref.id)
            if grad_buffers.setdefault(ref.id, grad_buffer) is not grad_buffer:
                raise Unreplayable("two parameters share one gradient tensor")
        return grad_buffers

    def _refuse_shared_memory(self) -> None:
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
        replaced = {
            id(grad_buffer): key
            for grad_buffers in self._grad_buffers
            for key, grad_buffer in grad_buffers.items()
            if key not in self._static_inputs
        }
        if any(
            id(self._static_inputs[key]) in replaced and dataflow.root[key] in later for key in self._incoming_grads
        ):
            raise Unreplayable("it keeps a gradient of the previous call after it has replaced it")


class _GraphBuilder:
    """Builds the list of actions for a replay: CUDA graphs, and the Python calls between them.

    As a context manager, it turns a ``RuntimeError`` during capture into ``Unreplayable``.
    """

    def __init__(self, memory: GraphMemory, device: torch.device, generators: Sequence[torch.Generator]) -> None:
        self.actions: list[Action] = []
        self._memory, self._device = memory, device
        self._generators = [generator for generator in generators if generator.device.type == "cuda"]
        self._capture = contextlib.ExitStack()
        self._is_open = False

    def __enter__(self) -> _GraphBuilder:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # the pool cannot reuse memory that the eager calls left cached
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close()
            # A capture starts by zeroing the random offset on its own stream, which would race with the first replay.
            capture_stream(self._device).stream.synchronize()
        except RuntimeError as failure:
            error = error or failure
        if isinstance(error, RuntimeError):
            raise Unreplayable(f"CUDA could not capture it: {str(error).splitlines()[0]}") from error

    def open(self) -> None:
        """Begin capturing a graph, unless one is being captured."""
        if not self._is_open:
            self._capture.enter_context(self._capturing())
            self._is_open = True

    def close(self) -> None:
        """End the current graph, if there is one, and append its replay to the actions."""
        self._is_open = False
        self._capture.close()

    def add(self, action: Action) -> None:
        """End the current graph, and append an action that runs from Python."""
        self.close()
        self.actions.append(action)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        graph, side_stream = torch.cuda.CUDAGraph(), capture_stream(self._device)
        for generator in self._generators:
            graph.register_generator_state(generator)
        with _gc_disabled(), torch.cuda.stream(side_stream.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # true of a segment with only views
            side_stream.claim_workspaces()
            # Other threads, such as a data loader's, may go on using CUDA.
            graph.capture_begin(pool := self._memory.pool(), capture_error_mode="thread_local")
            try:
                yield
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    self._memory.graphs.clear()  # so that the next graph gets a new pool
                    side_stream.recover(graph, pool, self._generators)
                    raise
        self._memory.graphs.add(graph)
        self.actions.append(lambda values, scalars: side_stream.replay(graph))


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause garbage collection. Freeing an old graph would spoil a capture, and could free its pool or workspaces."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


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
        values[key] = static_output.copy_(values[key])


def _fill(target: Tensor, source: Tensor) -> None:
    """Copy ``source`` into ``target``, which may be an expanded tensor."""
    if 0 in (strides := target.stride()):  # ``copy_`` refuses a target whose elements overlap
        index = tuple(slice(None if stride else 1) for stride in strides)
        target, source = target[index], source[index]
    target.copy_(source)
