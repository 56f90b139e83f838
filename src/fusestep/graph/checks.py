"""Check that a graph's operations can be run, and that they are fit to be stored as JSON or loaded from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusestep._compat.operators import SchemaArgument, find_operator, result_types, schema_arguments
from fusestep.errors import InvalidGraph
from fusestep.graph.ir import Dimension, Drop, Init, Opaque, Operation, Scalar, SliceRange, Slot, TensorRef
from fusestep.graph.recorder import SLICES

#: An operator with an argument of such a name or type touches more than its tensors, so JSON may not hold it.
_EXTERNAL_ARGUMENT_NAMES = ("filename", "file", "path")
_EXTERNAL_ARGUMENT_TYPES = ("Storage", "Stream")
#: How schemas spell the types of torch's options.
_OPTION_TYPES = {
    torch.dtype: ("ScalarType", "int"),
    torch.layout: ("Layout", "int"),
    torch.memory_format: ("MemoryFormat", "int"),
    torch.device: ("Device",),
}


def check_operations(operations: Sequence[Operation]) -> None:
    """Raise ``InvalidGraph`` if a call is malformed, or a tensor is produced twice or used after its end."""
    seen: set[int] = set()
    ended: set[int] = set()
    for index, operation in enumerate(operations):
        if not isinstance(operation, Operation):
            raise InvalidGraph(f"operation {index} is a {type(operation).__name__}", index=index)
        problem = _call_problem(operation)
        for ref in operation.tensors():
            if type(ref.id) is not int or ref.id < 0 or any(type(size) is not int or size < 0 for size in ref.shape):
                problem = problem or "has a tensor whose id or dimension is not a whole number"
            elif ref.id in ended or (ref.status == "new" and ref.id in seen):
                problem = problem or f"uses t{ref.id} after its end, or produces it twice"
            seen.add(ref.id)
        if problem:
            raise _invalid_operation(index, operation, problem)
        ended.update(ref.id for ref in operation.tensors() if ref.status == "consumed" or isinstance(operation, Drop))


def check_portable(operations: Sequence[Operation]) -> None:
    """Raise ``InvalidGraph`` unless each operation is an ``Init``, a ``Drop``, or an ATen operator on tensors alone."""
    for index, operation in enumerate(operations):
        if isinstance(operation, Opaque):
            raise _invalid_operation(index, operation, "is opaque, and exists only in this process")
        if isinstance(operation, Init | Drop):
            continue
        operator = find_operator(operation.operator) if operation.operator.startswith("aten.") else None
        if operator is None:
            raise _invalid_operation(index, operation, "is not one of torch's tensor operators")
        schema = schema_arguments(operator)
        types = [*result_types(operator), *(argument.type for argument in schema)]
        external = any(a.name in _EXTERNAL_ARGUMENT_NAMES or a.type.endswith(_EXTERNAL_ARGUMENT_TYPES) for a in schema)
        if external or not any("Tensor" in name for name in types):
            raise _invalid_operation(index, operation, "does something other than compute with tensors")


def _call_problem(operation: Operation) -> str | None:
    """Return what is wrong with an operation on its own, as the end of an error message, or ``None``."""
    tensor_arguments = operation.operands(TensorRef)
    indices = [slot.index for slot in operation.operands(Slot)] + [size.value for size in operation.operands(Dimension)]
    if len(operation.operands(Scalar)) + len(operation.operands(SliceRange)):
        return "has concrete numbers; use Graph.capture"
    if any(type(number) is not int or number < 0 for number in indices):
        return "has a slot or dimension that is not a whole number"
    if any(slot.kind not in ("scalars", "ranges") for slot in operation.operands(Slot)):
        return "has a slot of an unknown kind"
    if any(ref.status == "new" for ref in tensor_arguments):
        return "has an argument that is marked as new"
    if isinstance(operation, Init | Drop):
        expected = (0, 1) if isinstance(operation, Init) else (1, 0)
        return None if (len(tensor_arguments), len(operation.results)) == expected else "must have exactly one tensor"
    if isinstance(operation, Opaque):
        return "is opaque, so it can have no results" if operation.results else None
    if (operator := find_operator(operation.operator)) is None:
        return "is not a known operator"
    return _schema_problem(operation, operator)


def _schema_problem(operation: Operation, operator: Any) -> str | None:
    """Return how an operation contradicts its operator's schema, as the end of an error message, or ``None``."""
    schema, arguments = schema_arguments(operator), dict(operation.arguments)
    if operation.operator.rpartition(".")[0] in SLICES:
        if not isinstance(slot := arguments.pop("range", None), Slot) or slot.kind != "ranges":
            return "has no range"
        schema = tuple(argument for argument in schema if argument.name not in ("start", "end", "step"))
    schema_by_name = {argument.name: argument for argument in schema}
    if unknown := [name for name in arguments if name not in schema_by_name]:
        return f"has no argument {unknown[0]!r}"
    # An argument with a default may be missing, since a later torch may have added it after the graph was saved.
    if missing := [a.name for a in schema if a.name not in arguments and a.default is None and not _is_optional(a)]:
        return f"lacks the argument {missing[0]!r}"
    for name, value in arguments.items():
        if not _fits(value, schema_by_name[name]):
            return f"takes {schema_by_name[name].type} for {name!r}"
    if any(slot.kind == "ranges" for slot in operation.operands(Slot, schema_by_name)):
        return "has a range where none belongs"
    if set(operation.writes) != {argument.name for argument in schema if argument.written}:
        return "does not declare what it changes"
    results = result_types(operator)
    max_results = sum("Tensor" in name for name in results)
    if len(operation.results) > max_results and "List[Tensor]" not in results:
        return f"returns at most {max_results} tensors"
    return None


def _is_optional(argument: SchemaArgument) -> bool:
    return argument.type.startswith("Optional")


def _fits(value: Any, argument: SchemaArgument) -> bool:
    """Return whether an operand suits the type that the schema gives its argument."""
    if value is None:
        return "Optional" in argument.type or "Tensor" in argument.type
    if isinstance(value, tuple):
        return "List" in argument.type and all(not isinstance(item, tuple) and _fits(item, argument) for item in value)
    if isinstance(value, TensorRef):
        return "Tensor" in argument.type
    if isinstance(value, str):
        return "str" in argument.type
    if isinstance(value, float | complex):  # an option: a scalar operand would be a Slot
        return "float" in argument.type or "number" in argument.type
    for option_type, names in _OPTION_TYPES.items():
        if isinstance(value, option_type):
            return any(name in argument.type for name in names)
    return isinstance(value, Slot) or not any(name in argument.type for name in ("Tensor", "str", "Device"))


def _invalid_operation(index: int, operation: Operation, problem: str) -> InvalidGraph:
    return InvalidGraph(f"operation {index}, {operation.operator[:80]!r}, {problem}", index=index)
