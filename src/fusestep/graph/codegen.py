"""Generate one straight-line Python function from a graph's operations.

The source refers to tensors, operators and options by numbered names (``t0``, ``c1``), and the operators and options
are looked up in the function's globals. So no text from a graph is ever run as code.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fusestep._compat.operators import SchemaArgument, direct_call, find_operator, result_types, schema_arguments
from fusestep.graph.ir import Dimension, Drop, FunctionCall, Init, Opaque, Operation, Slot, TensorRef
from fusestep.graph.recorder import tensors_in

#: A generated function. It takes the input tensors, then the shapes, scalars and ranges of the bindings. Call it
#: inside ``below_autograd()``.
Function = Callable[[Iterable[Any], Sequence[int], Sequence[Any], Sequence[Any]], tuple[Any, ...]]


def generate(operations: Sequence[Operation], inputs: Sequence[int], outputs: Sequence[int]) -> Function:
    """Return a function that runs the operations, which must be valid (see ``checks.check_operations``).

    The function returns the outputs, followed by the value of each operation that ``returns_number``. It lets go of
    every tensor but the outputs after its last use. That frees an input too, if an iterator handed it over.
    """
    writer = _FunctionWriter()
    last_use = {ref.id: index for index, operation in enumerate(operations) for ref in operation.tensors()}
    freed_after: list[list[int]] = [[] for _ in operations]
    for key in last_use.keys() - set(outputs):
        freed_after[last_use[key]].append(key)
    # Without autograd, ``detach`` can be a plain assignment. The call stays for an output, and everywhere (``None``)
    # if any tensor is reshaped in place, since that would reshape the tensor under both names.
    needs_detach = None if any(map(reshapes_in_place, operations)) else set(outputs)

    lines = [f"[{_tensor_names(inputs)}] = inputs"]
    number_names = []
    for index, operation in enumerate(operations):
        if isinstance(operation, FunctionCall):
            # The list alone holds the operands that end here, so that a compiled backward pass frees them as it goes.
            results = [ref.id for ref in operation.results]
            lines.append(f"operands = {writer.operand(dict(operation.arguments).get('operands', ()))}")
            if handed_over := sorted(set(freed_after[index]) - set(results)):
                lines.append(f"del {_tensor_names(handed_over)}")
            lines.append(f"[{_tensor_names(results)}] = {writer.constant(operation.function)}(operands)")
            freed_after[index] = [key for key in freed_after[index] if key in results]
        elif returns_number(operation):
            number_names.append(f"v{index}")
            lines.append(f"v{index} = {writer.call(operation)}")
        elif (
            operation.operator == "aten.detach.default"
            and needs_detach is not None
            and operation.results[0].id not in needs_detach
        ):
            lines.append(f"t{operation.results[0].id} = t{operation.operands(TensorRef)[0].id}")
        elif not isinstance(operation, Drop):
            lines.append(writer.statement(operation))
        if freed_after[index]:
            lines.append(f"del {_tensor_names(sorted(freed_after[index]))}")
    lines.append(f"return ({''.join(f't{key}, ' for key in outputs)}{''.join(f'{value}, ' for value in number_names)})")
    source = "\n    ".join(["def replay(inputs, shapes, scalars, ranges):", *lines])
    exec(compile(source, "<fusestep graph>", "exec"), writer.globals)
    function: Function = writer.globals.pop("replay")
    return function


def operator_of(operation: Operation) -> Any:
    """Return the torch operator that an operation calls, or ``None`` for a subclass of ``Operation``."""
    return find_operator(operation.operator) if type(operation) is Operation else None


def reshapes_in_place(operation: Operation) -> bool:
    """Return whether an operation changes a tensor's shape or strides in place, as ``t_`` does."""
    return bool(operation.writes) and torch.Tag.inplace_view in getattr(operator_of(operation), "tags", ())


def returns_number(operation: Operation) -> bool:
    """Return whether an operation returns a Python value instead of tensors, as ``item`` and ``equal`` do."""
    if operation.results or (operator := operator_of(operation)) is None:
        return False
    return any("Tensor" not in name for name in result_types(operator))


class _FunctionWriter:
    """Writes the source of single operations, and collects the objects that it refers to in ``globals``."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {"first": _first_tensors}
        self._constant_names: dict[int, str] = {}

    def statement(self, operation: Operation) -> str:
        """Return the line that runs an operation and assigns its results."""
        keys = [ref.id for ref in operation.results]
        if isinstance(operation, Init):  # copy the stored data, since later operations may change it in place
            return f"t{keys[0]} = t{keys[0]}.clone()"
        if isinstance(operation, Opaque):
            pairs = ", ".join(f"{self.constant(name)}: {self.operand(value)}" for name, value in operation.arguments)
            return f"{self.constant(operation.hooks)}.run(**{{{pairs}}})"
        call, types = self.call(operation), result_types(operator_of(operation))
        if not keys:
            return call
        if types == ("Tensor",):
            return f"t{keys[0]} = {call}"
        if types == ("List[Tensor]",) or types == ("Tensor",) * len(keys):
            return f"[{_tensor_names(keys)}] = {call}"
        return f"[{_tensor_names(keys)}] = first({call}, {len(keys)})"

    def call(self, operation: Operation) -> str:
        """Return the expression that calls an operation's torch operator."""
        operator, recorded = operator_of(operation), dict(operation.arguments)
        sources = []
        for argument in schema_arguments(operator):
            if isinstance(bounds := recorded.get("range"), Slot) and argument.name in ("start", "end", "step"):
                source = f"ranges[{bounds.index}].{argument.name}"
            elif argument.name not in recorded or _is_default(recorded[argument.name], argument):
                if argument.keyword_only:
                    continue
                source = self.constant(argument.default)
            else:
                source = self.operand(recorded[argument.name])
            sources.append(f"{argument.name}={source}" if argument.keyword_only else source)
        return f"{self.constant(direct_call(operator))}({', '.join(sources)})"

    def operand(self, value: Any) -> str:
        if isinstance(value, TensorRef):
            return f"t{value.id}"
        if isinstance(value, Slot):
            return f"scalars[{value.index}]"
        if isinstance(value, Dimension):
            return f"shapes[{value.value}]"
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.operand, value))}]"
        return self.constant(value)

    def constant(self, value: Any) -> str:
        """Return the source for a fixed value: a literal for ``None``, a bool or an int, and otherwise a global."""
        if value is None or type(value) in (bool, int):
            return repr(value)
        if id(value) not in self._constant_names:
            self._constant_names[id(value)] = name = f"c{len(self._constant_names)}"
            self.globals[name] = value
        return self._constant_names[id(value)]


def _is_default(value: Any, argument: SchemaArgument) -> bool:
    if value is None:
        return argument.default is None and argument.type.startswith("Optional") and not argument.keyword_only
    return type(value) is type(argument.default) and value == argument.default


def _first_tensors(result: Any, count: int) -> list[torch.Tensor]:
    """Return the first ``count`` tensors of a result. Some operators return ``None`` for one, which is not recorded."""
    return list(itertools.islice(tensors_in(result), count))


def _tensor_names(keys: Sequence[int]) -> str:
    return ", ".join(f"t{key}" for key in keys)
