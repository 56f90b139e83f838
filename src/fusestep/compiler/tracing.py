"""Record a function on sample tensors and lower it to a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusestep.compiler.lowering import Lowering, program_dtype, rule_error
from fusestep.compiler.program import Extent, Program, ProgramBuilder
from fusestep.compiler.rule_mode import OperatorCheck, RuleMode
from fusestep.compiler.samples import SampleShape
from fusestep.errors import GraphMismatch
from fusestep.graph import Graph, Init, Operation, Scalar, tensor_id
from fusestep.graph.recorder import Recorder, mark_last_uses

Function = Callable[..., Sequence[torch.Tensor]]

_NOT_REPEATABLE = (
    "does something else on a second call. It is recorded once and then replayed, so whatever changes "
    "must be a keyword, `step`, or state"
)


@dataclass(frozen=True)
class Input:
    """An argument of a traced function."""

    dtype: torch.dtype
    extent: Extent = Extent.ELEMENT


#: A run-time number, such as the learning rate. The traced function gets it as a zero-dimensional tensor.
SCALAR = Input(torch.float64, Extent.OPTIMIZER)
_SIZE = Input(torch.float64, Extent.TENSOR)


def trace(function: Function, inputs: Sequence[Input]) -> Program:
    """Return the program that computes ``function``, which is elementwise."""
    return trace_with_rank(function, inputs, 1)[0]


def trace_with_rank(
    function: Function,
    inputs: Sequence[Input],
    rank: int,
    on_orthogonalize: Callable[..., torch.Tensor] | None = None,
) -> tuple[Program, bool]:
    """Return the program that computes ``function`` for a parameter with ``rank`` axes, and whether the rank mattered.

    After ``inputs``, the program takes the parameter's number of elements and then the size of each axis, up to the
    last of these that it uses. The function is recorded twice, on samples of different sizes, and the two recordings
    must agree. Raise ``InvalidRule`` if no program can compute it.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), _float32_default():
        shape, other_shape = SampleShape.pair(rank)
        specs = [*inputs, *[_SIZE] * (1 + len(shape.sizes))]
        first = _record(function, specs, shape, rank, on_orthogonalize)
        graph, bindings = Graph.capture(first.operations)

        builder = ProgramBuilder()
        arguments = [builder.input(program_dtype(spec.dtype), spec.extent) for spec in specs]
        input_values = dict(zip(first.arguments, arguments, strict=True))
        for operation in first.operations:
            if isinstance(operation, Init) and operation.data is not None and operation.data.ndim == 0:
                input_values[operation.results[0].id] = builder.const(operation.data.item(), operation.data.dtype)
        lowering = Lowering(builder, bindings, shape, arguments[len(inputs) :])
        values = lowering.run(graph, input_values)

        second = _record(function, specs, other_shape, rank, on_orthogonalize)
        _check_repeatable(graph, first.operations, second.operations)
        program = builder.finish([values[key] for key in first.results])
        used = [*program.outputs, *(i for instruction in program.instructions for i in instruction.operands)]
        input_count = max(len(inputs), 1 + max((i for i in used if i < len(specs)), default=0))
        program = program.with_constants(dict.fromkeys(range(input_count, len(specs)), 0))
        return program, first.read_rank or lowering.uses_rank


class _SampleRun(NamedTuple):
    operations: tuple[Operation, ...]
    #: The tensor ids of the function's arguments, and of its results.
    arguments: list[int]
    results: list[int]
    read_rank: bool


def _record(
    function: Function,
    inputs: Sequence[Input],
    shape: SampleShape,
    rank: int,
    on_orthogonalize: Callable[..., torch.Tensor] | None,
) -> _SampleRun:
    """Run ``function`` on samples of ``inputs``, whose last few are the sizes."""
    samples = [torch.ones(shape.shape_of(spec.extent), dtype=spec.dtype, device="cpu") for spec in inputs]
    first_size = len(samples) - 1 - len(shape.sizes)
    recorder, mode = Recorder(), RuleMode(shape, rank, samples[first_size:], on_orthogonalize)
    with recorder, OperatorCheck(), torch.device("cpu"), mode:
        # Clone, so that even an argument that is returned unchanged is the result of an operation.
        results = [tensor_id(result.clone()) for result in function(*samples[:first_size])]
    # Mark all but the results as dead. Which others Python still holds depends on when its garbage collector ran.
    operations = mark_last_uses(recorder.operations, recorder.made.keys() - results)
    return _SampleRun(operations, list(map(tensor_id, samples)), results, mode.read_rank)


def _check_repeatable(graph: Graph, first: Sequence[Operation], second: Sequence[Operation]) -> None:
    """Raise unless both recordings have the same operations and literals, which become the kernel's constants."""
    try:
        graph.bindings_for(second)
    except GraphMismatch as mismatch:
        raise rule_error(first[min(mismatch.index, len(first) - 1)].location, _NOT_REPEATABLE) from mismatch
    for first_op, second_op in zip(first, second, strict=True):
        if _literals(first_op) != _literals(second_op):
            raise rule_error(first_op.location, _NOT_REPEATABLE)


def _literals(operation: Operation) -> list[str]:
    if isinstance(operation, Init) and operation.data is not None:
        return [repr(operation.data.tolist())]
    return [repr(value) for _, value in operation.arguments if isinstance(value, Scalar)]


@contextmanager
def _float32_default() -> Iterator[None]:
    """Make float32 the default dtype. Some model loaders set a 16-bit one, which would round a rule's literals."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)
