"""Run the step function once, recording its operators and noting anything that rules out a replay."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fusestep._compat.autograd import NO_TASK, graph_task
from fusestep._compat.dispatch import without_modes
from fusestep._compat.launches import compiled_graph_count, observing_launches
from fusestep._compat.optimizer import step_hooks
from fusestep._compat.tensors import view_base
from fusestep.graph.codegen import returns_number
from fusestep.graph.ir import Hooks, Init, Operation, Scalar, Status, TensorRef
from fusestep.graph.recorder import calling_line, tensor_id, tensors_in
from fusestep.graph.relative import Bindings, Graph
from fusestep.optim.step.recorded import RecordedStep
from fusestep.tensor_check.python_scan import is_strided
from fusestep.train.capture import arithmetic, pytree
from fusestep.train.capture.cache_key import Call, PythonStateWatcher
from fusestep.train.capture.launches import COMMUNICATES, LaunchRecorder
from fusestep.train.capture.numbers import Formula, SymNumber, numbers_in, replace_in_holders
from fusestep.train.capture.options_snapshot import OptionsSnapshot
from fusestep.train.capture.random_state import RNG_CHANGED, RandomUse
from fusestep.train.capture.values import value_key

#: Two pseudo-operators. ``RETURN`` ends every recording. ``READ`` is a host read that does not go through the
#: dispatcher, such as ``tolist``. A *host read* is any use of a tensor's values by Python.
RETURN, READ = "return", "read"
#: Marks, in ``RETURN``, a parameter whose ``.grad`` the step did not replace.
UNTOUCHED = "untouched"

#: Where compiled code is replayed. No function mode can watch it, and on the CPU it could read a tensor unnoticed.
COMPILED_DEVICES = {"cuda"}

#: Methods that give Python access to their tensor's values.
_HOST_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__reduce_ex__", "data_ptr", "apply_", "map_"}
#: Functions that read, on the host, any tensors among the arguments after their first.
_READS_LATER_ARGUMENTS = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence", "new_tensor"}
#: Functions that make a tensor from Python data. They read, on the host, any tensors inside a list.
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Unreplayable(Exception):
    """Raised when a step cannot be replayed. The message completes "the step runs eagerly, because ..."."""


class TensorMeta(NamedTuple):
    """The storage, device and strides of a recorded tensor.

    ``root`` is the id of the first tensor that was seen in the same storage, so views share a root.
    """

    root: int
    device: torch.device
    strides: tuple[int, ...]


class InputSource(NamedTuple):
    """Where a replay gets one of its input tensors.

    ``position`` indexes the arguments' leaves for an argument, and the parameters for a parameter or its gradient. Any
    other tensor, such as a buffer or one in a closure, is *external*, and ``position`` is then its concrete id.
    """

    kind: Literal["argument", "parameter", "gradient", "external"]
    position: int


@dataclass(frozen=True)
class Recording:
    """One traced call: its graph, and what a replay needs beside the graph.

    Tensors are keyed by their relative ids in ``graph``. A scalar in ``bindings`` may be a ``Formula``.
    """

    graph: Graph
    bindings: Bindings
    tensor_meta: dict[int, TensorMeta]
    sources: dict[int, InputSource]
    externals: dict[int, weakref.ref[Tensor]]
    #: Tensors that the step made from Python data, as ``torch.tensor([1.0])`` does.
    constants: dict[int, Tensor]
    #: The number that each ``item()`` or the like returned, by the index of its operation.
    host_reads: dict[int, Any]
    #: Each formula with the value that it must have for a replay to apply, and the user's line that depends on it.
    conditions: dict[tuple[Formula, Hashable], str]
    result_structure: Hashable
    random_use: RandomUse
    #: How many graphs ``torch.compile`` had made when the call ended, or ``None`` if the call ran no compiled code.
    compiled_graphs: int | None


class Tracer(LaunchRecorder):
    """A recorder for one call of the step function.

    Args:
        watcher: Knows the Python state of the step, and the trainable tensors in it.
        options: The optimizers' options at the start of the call.
        before_step: Called with the gradients just before the first fused step.
    """

    def __init__(
        self,
        watcher: PythonStateWatcher,
        options: OptionsSnapshot,
        before_step: Callable[[Sequence[Tensor | None]], None] | None,
    ) -> None:
        super().__init__()
        self._options = options
        #: The ``SymNumber`` objects that are still alive, by ``id``.
        self.numbers: weakref.WeakValueDictionary[int, SymNumber] = weakref.WeakValueDictionary()
        #: Leaf tensors that require gradients and are not among the watcher's.
        self.untracked_params: list[Tensor] = []
        self._watcher, self._parameters, self._before_step = watcher, watcher.parameters, before_step
        self._tensor_meta: dict[int, TensorMeta] = {}
        self._roots: dict[int, tuple[int, StorageWeakRef]] = {}
        self._externals: dict[int, weakref.ref[Tensor]] = {}
        self._sources: dict[int, InputSource] = {}
        self._host_reads: dict[int, Any] = {}
        self._conditions: dict[tuple[Formula, Hashable], str] = {}
        self._result_structure: Hashable = None
        self._ran_backward = self._has_numbers = False
        #: The kinds of device of the tensors that are passed to functions under ``torch.compile``, once one is called.
        self._compiled_devices: set[str] | None = None

    def run(self, function: Callable[..., Any], call: Call) -> Any:
        """Call ``function`` while recording, and return its result with the tensors detached."""
        incoming = [param.grad for param in self._parameters]
        for index, (param, grad) in enumerate(zip(self._parameters, incoming, strict=True)):
            self._sources[tensor_id(param)] = InputSource("parameter", index)
            if (
                grad is not None
                and self._sources.setdefault(tensor_id(grad), InputSource("gradient", index)).position != index
            ):
                self.refuse("two parameters share one gradient tensor")
        incoming_ids = [None if grad is None else tensor_id(grad) for grad in incoming]
        incoming = grad = None  # type: ignore[assignment]  # so that ``zero_grad`` frees them
        proxies = iter(self._proxy_arguments(call))
        args, kwargs = pytree.replace_leaves((call.args, call.kwargs), lambda leaf: next(proxies))
        leaves: list[Any] = []
        structure = pytree.flatten((args, kwargs), leaves)

        self.function_mode = _TracerFunctionMode(self)
        try:
            with observing_launches(), self.function_mode, self:
                result = function(*args, **kwargs)
            same_structure = pytree.flatten((args, kwargs), []) == structure
            if not (same_structure and all(map(_is_same_leaf, leaves, pytree.leaves_of((args, kwargs))))):
                self.refuse("it changes a container among its arguments; work on a copy", with_line=False)
            self._rng.note_stop(len(self.operations))
            if not self._rng.is_replayable:
                self.refuse(RNG_CHANGED, with_line=False)
            self._note_return(result, incoming_ids)
            if self._compiled_devices is not None:
                has_gpu = any(meta.device.type != "cpu" for meta in self._tensor_meta.values())
                if self._compiled_devices.union([] if has_gpu else ["cpu"]) - COMPILED_DEVICES:
                    cause = "it gives CPU tensors to code under torch.compile, which is replayed only on a GPU"
                    self.refuse(cause, with_line=False)
            return pytree.replace_leaves(result, _unwrap)
        finally:
            self.function_mode = None  # it refers to this tracer, and the cycle would keep the step's tensors alive
            replace_in_holders([(number, number.value) for number in self.numbers.values()])

    def recording(self) -> Recording:
        """Return what ``run`` recorded, or raise ``Unreplayable``."""
        if self.refusal:
            raise Unreplayable(self.refusal)
        graph, bindings, concrete = Graph._capture_with_ids(self.operations)
        relative = {key: index for index, key in enumerate(concrete)}
        constants = {
            relative[o.results[0].id]: o.data for o in self.operations if isinstance(o, Init) and o.data is not None
        }
        keys = [key for key in graph.inputs if key not in constants]
        return Recording(
            graph,
            bindings,
            {relative[key]: meta._replace(root=relative[meta.root]) for key, meta in self._tensor_meta.items()},
            {key: self._sources.get(concrete[key], InputSource("external", concrete[key])) for key in keys},
            {key: self._externals[concrete[key]] for key in keys if concrete[key] in self._externals},
            constants,
            self._host_reads,
            self._conditions,
            self._result_structure,
            self._rng.use,
            None if self._compiled_devices is None else compiled_graph_count(),
        )

    # Operators, as the dispatcher shows them

    def reference(self, tensor: Tensor, status: Status) -> TensorRef:
        key = tensor_id(tensor)
        if key not in self._tensor_meta:
            if not is_strided(tensor):
                self.refuse("it uses a tensor that is sparse, nested, quantized, meta or of a subclass")
                return TensorRef(key, (), tensor.dtype, status)
            storage = StorageWeakRef(tensor.untyped_storage())  # holding this keeps ``cdata`` from being reused
            root = self._roots.setdefault(storage.cdata, (key, storage))[0]
            self._tensor_meta[key] = TensorMeta(root, tensor.device, tensor.stride())
            if status != "new" and key not in self._sources:
                self._note_external(tensor, key, root)
        return super().reference(tensor, status)

    def note(self, operation: Operation, func: Any, result: Any) -> None:
        self._ran_backward = self._ran_backward or graph_task() != NO_TASK
        if isinstance(operation, Init) and not result.untyped_storage().resizable():
            self.refuse("it takes data from a NumPy array or a buffer; pass a tensor instead")
        elif returns_number(operation):
            self._host_reads[len(self.operations)] = result
        elif func.namespace in ("c10d", "_c10d_functional"):
            self.refuse(COMMUNICATES)
        elif _has_data_dependent_shape(operation, func):
            self.refuse(f"the shape that {operation.operator} returns depends on a tensor's values")
        self.operations.append(operation)
        # At a graph break no function mode sees ``tolist`` or ``numpy``, but the copy that they need is an operator.
        if self.in_compiled_function and self._copies_to_host(operation):
            with without_modes():
                self._note_read("a copy to the CPU", [result])

    def add_opaque(self, operator: str, hooks: Hooks, writes: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
        if not isinstance(hooks, RecordedStep):
            self.refuse(f"it runs the opaque operation {operator}")
        elif hooks.reads_skip_flag:
            self.refuse('nonfinite="raise" reads the skip flag on the host; use "skip"')
        elif self._options.have_changed(hooks.optimizer):
            self.refuse("it changes the optimizer's options before a step; do that outside, or use a tensor")
        elif any(step_hooks(hooks.optimizer)):
            self.refuse("the optimizer has step hooks, which a replay would not call")
        self._rng.note_stop(len(self.operations))
        if self._before_step is not None and isinstance(hooks, RecordedStep):
            self._before_step(arguments["grads"])
            self._before_step = None
        super().add_opaque(operator, hooks, writes, arguments)

    # Torch functions and changing numbers, above the dispatcher

    def require(self, formula: Formula, value: Any) -> None:
        """Make it a condition of every replay that ``formula`` gives ``value``."""
        self._conditions.setdefault((formula, value_key(value)), calling_line())

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a torch function, noting what the dispatcher does not show: host reads and changing numbers."""
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "data" and not args[0].is_set_to(args[1]):
            self.refuse("it assigns to a tensor's .data; use copy_ instead")
        elif name in _HOST_READS and args and isinstance(args[0], Tensor):
            self._note_read(name, args[:1])
        elif name in _READS_LATER_ARGUMENTS or name in _FROM_DATA:
            read = args[1:] if name in _READS_LATER_ARGUMENTS else [a for a in args if not torch.is_tensor(a)]
            self._note_read(name, [read])
            if name in _FROM_DATA and any(isinstance(argument, np.ndarray) for argument in args):
                self.refuse("it takes data from a NumPy array; pass a tensor instead")
        if self._has_numbers and numbers_in([args, kwargs]):
            return arithmetic.call(func, args, kwargs, self.operations)
        return func(*args, **kwargs)

    def enter_compiled_function(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Give the function plain numbers, however it reaches them. The compiler builds their values into its code."""
        if self.numbers and (numbers := self._watcher.numbers_reached(function, (args, kwargs))):
            replace_in_holders([(number, number.specialize()) for number in numbers])
        devices = {tensor.device.type for tensor in tensors_in([args, list(kwargs.values())])}
        self._compiled_devices = devices | (self._compiled_devices or set())

    def _note_read(self, name: str, arguments: Any) -> None:
        """Record a ``READ`` of the tensors in ``arguments``, if there are any."""
        if read := tuple(self.reference(tensor, "read") for tensor in tensors_in(arguments)):
            self.operations.append(Operation(READ, (("by", name), ("tensors", read)), location=calling_line()))

    def _proxy_arguments(self, call: Call) -> list[Any]:
        """Return the leaves that the step function is given in place of the call's own.

        A changing number becomes a ``SymNumber``. A tensor becomes an alias, so that the recording can tell the
        argument from the same tensor reached through a closure.
        """
        self._has_numbers = bool(call.changing)
        aliases: dict[int, Tensor] = {}
        result = list(call.leaves)
        for index, leaf in enumerate(call.leaves):
            if index in call.changing:
                result[index] = SymNumber(leaf, Formula(None, (index,)), self)
            elif isinstance(leaf, Tensor):
                # A view stays a view of its base, or compiled code would not recognise it.
                alias = leaf.detach() if view_base(leaf) is None else torch.ops.aten.alias(leaf)
                result[index] = aliases.setdefault(id(leaf), alias)
                vars(result[index]).update(vars(leaf))  # the attributes that the user has set on it
                self._sources.setdefault(tensor_id(result[index]), InputSource("argument", index))
        return result

    def _copies_to_host(self, operation: Operation) -> bool:
        if operation.operator not in ("aten._to_copy.default", "aten.copy_.default"):
            return False
        *_, source, target = (self._tensor_meta.get(ref.id) for ref in operation.tensors())
        return source is not None and target is not None and target.device.type == "cpu" != source.device.type

    def _note_external(self, tensor: Tensor, key: int, root: int) -> None:
        """Note a tensor that is not an argument, a known parameter, a gradient or the result of a recorded operator."""
        self._externals[key] = weakref.ref(tensor)
        if root in self.made:
            self.refuse("it uses a tensor that was made where a recording cannot see")
        elif tensor.requires_grad and tensor.is_leaf:
            self.untracked_params.append(tensor)
        elif tensor.requires_grad:
            self.refuse("it uses a tensor whose autograd history starts outside it; put autocast inside the step")

    def _note_return(self, result: Any, incoming_ids: list[int | None]) -> None:
        """Record ``RETURN``, with the step's results and the gradient that each parameter is left with."""
        leaves: list[Any] = []
        self._result_structure = pytree.flatten(result, leaves)
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.requires_grad and not self._ran_backward:
                self.refuse("it returns a tensor that requires gradients, and calls no backward", with_line=False)
            elif not isinstance(leaf, Tensor) and type(leaf) is not SymNumber and value_key(leaf) is None:
                self.refuse(
                    f"it returns a {type(leaf).__name__}; return tensors, in containers if need be", with_line=False
                )
        try:
            pytree.rebuild(self._result_structure, map(_unwrap, leaves))
        except Exception as error:
            self.refuse(
                f"its result cannot be rebuilt from its items ({error}); use a dict or a tuple", with_line=False
            )

        def describe(leaf: Any) -> Any:
            if type(leaf) is SymNumber:
                return Scalar(leaf.formula)  # type: ignore[arg-type]
            return self.operand(leaf, Scalar)

        grads = [param.grad for param in self._parameters]
        untouched = [
            (None if grad is None else tensor_id(grad)) == key for grad, key in zip(grads, incoming_ids, strict=True)
        ]
        final_grads = tuple(UNTOUCHED if kept else describe(grad) for grad, kept in zip(grads, untouched, strict=True))
        self.operations.append(Operation(RETURN, (("results", tuple(map(describe, leaves))), ("grads", final_grads))))


class _TracerFunctionMode(TorchFunctionMode):
    """Sends every call of a torch function through ``Tracer.call``."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._call = tracer.call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


def _is_same_leaf(before: Any, after: Any) -> bool:
    """Return whether two leaves are one object. A ``SymNumber`` may have been replaced with its value."""
    return before is after or (type(after) is SymNumber and after.value is before)


def _unwrap(leaf: Any) -> Any:
    return leaf.value if type(leaf) is SymNumber else leaf.detach() if isinstance(leaf, Tensor) else leaf


def _has_data_dependent_shape(operation: Operation, func: Any) -> bool:
    if torch.Tag.dynamic_output_shape not in func.tags:
        return False
    if operation.operator == "aten.index.Tensor":
        return any(ref.dtype in (torch.bool, torch.uint8) for ref in operation.operands(TensorRef, ["indices"]))
    return dict(operation.arguments).get("output_size") is None
