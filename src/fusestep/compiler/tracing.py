"""Record an elementwise function on sample tensors and lower it to a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusestep.compiler.lowering import HOST_READ, lower, program_dtype, rule_error
from fusestep.compiler.program import Program, ProgramBuilder
from fusestep.errors import GraphMismatch
from fusestep.graph import Graph, Init, Operation, Scalar, tensor_id
from fusestep.graph.recorder import Recorder, calling_line, mark_last_uses

Function = Callable[..., Sequence[torch.Tensor]]

_VALUE_READS = {"__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy"}
_SHAPE_READS = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "stride", "__len__", "nbytes"}
_NOT_REPEATABLE = (
    "does something else on a second call. It is recorded once and then replayed, so whatever changes "
    "must be a keyword, `step`, or state"
)


@dataclass(frozen=True)
class Input:
    """An argument of a traced function. It has a value for each element, or one for all if ``uniform``."""

    dtype: torch.dtype
    uniform: bool = False


#: A run-time number, such as the learning rate. The traced function gets it as a zero-dimensional tensor.
SCALAR = Input(torch.float64, uniform=True)


def trace(function: Function, inputs: Sequence[Input]) -> Program:
    """Return the program that computes ``function``. Raise ``InvalidRule`` if no program can.

    The function is recorded twice, on samples of different lengths, and the two recordings must agree.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), _float32_default():
        operations, arguments, results = _record(function, inputs, length=7)
        graph, bindings = Graph.capture(operations)

        builder = ProgramBuilder()
        input_values = {
            key: builder.input(program_dtype(spec.dtype), spec.uniform)
            for key, spec in zip(arguments, inputs, strict=True)
        }
        for operation in operations:
            if isinstance(operation, Init) and operation.data is not None and operation.data.ndim == 0:
                input_values[operation.results[0].id] = builder.const(operation.data.item(), operation.data.dtype)
        values = lower(graph, bindings, builder, input_values)

        _check_repeatable(graph, operations, _record(function, inputs, length=11)[0])
        return builder.finish([values[key] for key in results])


def _record(
    function: Function, inputs: Sequence[Input], length: int
) -> tuple[tuple[Operation, ...], list[int], list[int]]:
    """Run ``function`` on samples. Return its operations, and the tensor ids of its arguments and of its results."""
    samples = [torch.ones(() if s.uniform else (length,), dtype=s.dtype, device="cpu") for s in inputs]
    recorder = Recorder()
    with recorder, torch.device("cpu"), _RuleMode():
        # Clone, so that even an argument that is returned unchanged is the result of an operation.
        results = [tensor_id(result.clone()) for result in function(*samples)]
    # Mark all but the results as dead. Which others Python still holds depends on when its garbage collector ran.
    operations = mark_last_uses(recorder.operations, recorder.made.keys() - results)
    return operations, list(map(tensor_id, samples)), results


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


class _RuleMode(TorchFunctionMode):
    """Intercepts a rule's torch calls before they become operators.

    It rejects what a recording would miss: reading a value or a shape in Python, and assigning to a tensor's attribute.
    It also rewrites the calls in which torch itself would read a scalar on the host.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        elif name == "__set__" and not (func.__self__.__name__ == "data" and _same_memory(*args)):
            raise rule_error(calling_line(), f"assigns to `.{func.__self__.__name__}`; return the new value instead")
        if name in _VALUE_READS:
            raise rule_error(calling_line(), HOST_READ)
        if name in _SHAPE_READS:
            raise rule_error(
                calling_line(),
                f"reads `{name}`, but one kernel serves tensors of every shape. Use torch.zeros_like for "
                "a new tensor, and a parameter group for a choice that depends on shape",
            )

        # Where torch expects a Python number, it would read a scalar's sample value. Use tensor operands instead.
        name = name.removesuffix("_")
        factor_keyword = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(name, "")
        if isinstance(kwargs.get(factor_keyword), torch.Tensor) and len(args) > 1:
            args[1] = args[1] * kwargs.pop(factor_keyword)
        elif name in ("clamp", "clip") and any(map(torch.is_tensor, (*args[1:], *kwargs.values()))):
            args[1:] = map(_as_tensor, args[1:])
            kwargs = {key: _as_tensor(value) for key, value in kwargs.items()}
        elif name == "full_like" and len(args) == 2 and isinstance(args[1], torch.Tensor):
            return torch.zeros_like(args[0], **kwargs).copy_(args[1])
        return func(*args, **kwargs)


def _same_memory(tensor: torch.Tensor, value: Any) -> bool:
    """Return whether ``value`` starts at ``tensor``'s address, as in the assignment that ends ``x.data -= y``."""
    return isinstance(value, torch.Tensor) and value.data_ptr() == tensor.data_ptr()


@contextmanager
def _float32_default() -> Iterator[None]:
    """Make float32 the default dtype. Some model loaders set a 16-bit one, which would round a rule's literals."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def _as_tensor(value: Any) -> Any:
    return torch.scalar_tensor(value, dtype=torch.float64) if isinstance(value, int | float) else value
