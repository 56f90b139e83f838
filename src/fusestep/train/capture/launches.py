"""Record compiled graphs and Triton kernels, whose work the dispatcher does not show, among a step's operators.

Each becomes one ``FunctionCall``. A replay calls the very same compiled code, so a CUDA graph gets its kernels.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import without_modes
from fusestep._compat.launches import InductorGraph, LaunchObserver
from fusestep._compat.operators import is_higher_order
from fusestep.graph.ir import FunctionCall, Scalar
from fusestep.graph.recorder import Recorder, calling_line
from fusestep.train.capture import pytree
from fusestep.train.capture.numbers import specialized
from fusestep.train.capture.random_state import RngMonitor

COMMUNICATES = "it communicates with other processes"
_OWN_GRAPHS = (
    'its compiled code makes CUDA graphs of its own; compile with the default mode, or "max-autotune-no-cudagraphs"'
)


class LaunchRecorder(Recorder, LaunchObserver):
    """A recorder of operators, of launches and of their random draws.

    It never interrupts the step. The first obstacle to a replay is kept in ``refusal``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.refusal: str | None = None
        self._rng = RngMonitor()

    def refuse(self, cause: str, with_line: bool = True) -> None:
        """Note a reason why the step cannot be replayed, by default with the user's line. Only the first is kept."""
        self.refusal = self.refusal or (f"{cause} (at {calling_line()})" if with_line else cause)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_higher_order(func):
            self.refuse(f"it runs {func.name()} outside Inductor; compile it with the default backend", with_line=False)
            return func(*args, **(kwargs or {}))
        if not _may_draw_random(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self._noting_draws():
            return super().__torch_dispatch__(func, types, args, kwargs)

    def run_inductor_graph(self, graph: InductorGraph, inputs: list[Any]) -> Any:
        with without_modes(), self._noting_draws():
            if graph.communicates or graph.has_cuda_graphs:
                self.refuse(COMMUNICATES if graph.communicates else _OWN_GRAPHS)
            elif graph.depends_on_values:
                self.refuse("a shape or a number in its compiled code depends on a tensor's values")
            arguments = self._arguments(inputs, graph.written)
            outputs = graph(inputs)
            # An output that is an input, as a tensor saved for backward may be, is not recorded as a result.
            results = {i: self.result(output) for i, output in enumerate(outputs) if isinstance(output, Tensor)}
            new = {position: ref for position, ref in results.items() if ref.status == "new"}
            function, on_cpu = _GraphCall(graph, tuple(new)), graph.computes_on_cpu
            self._append("inductor", function, arguments, tuple(new.values()), on_cpu)
        return outputs

    def run_triton_kernel(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sizes = [] if callable(grid) else list(map(operator.index, grid))

        def grid_for(options: dict[str, Any]) -> tuple[int, ...]:
            """Keep the grid of the last launch, which is the real one if an autotuner tries others first."""
            if callable(grid):
                with self:  # it may read a tensor
                    sizes[:] = map(operator.index, grid(options))
            return tuple(sizes)

        with without_modes():
            args, kwargs = pytree.replace_leaves((args, kwargs), specialized)
            leaves: list[Any] = []
            structure = pytree.flatten((args, kwargs), leaves)
            if any(hasattr(leaf, "data_ptr") and not isinstance(leaf, Tensor) for leaf in leaves):
                self.refuse("it gives a Triton kernel a wrapped tensor; pass tensor.view(dtype) instead")
            # Nothing says which tensors a kernel writes, so all count as written.
            arguments = self._arguments(leaves, [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)])
            compiled = kernel.run(*args, grid=grid_for, warmup=False, **kwargs)
            self._append("triton", _KernelCall(kernel, tuple(sizes), structure), arguments)
        return compiled

    def _arguments(self, operands: Sequence[Any], written: Sequence[int]) -> tuple[tuple[str, Any], ...]:
        recorded = self.operand(operands, Scalar)
        return ("operands", recorded), ("written", tuple(recorded[position] for position in written))

    def _append(self, name: str, function: Any, arguments: Any, results: Any = (), needs_host: bool = False) -> None:
        call = FunctionCall(name, arguments, results, ("written",), (), calling_line(), function, needs_host)
        self.operations.append(call)

    @contextlib.contextmanager
    def _noting_draws(self) -> Iterator[None]:
        """A context around the recording of one operation that may draw random numbers."""
        with without_modes():
            index, before = len(self.operations), self._rng.states()
        yield
        with without_modes():
            self._rng.note_operation(index, before)


@dataclass(frozen=True)
class _GraphCall:
    """Runs a compiled graph, and returns the outputs at ``positions``."""

    graph: InductorGraph
    positions: tuple[int, ...]

    def __call__(self, operands: list[Any]) -> list[Tensor]:
        outputs = self.graph(operands)
        return [outputs[position] for position in self.positions]


@dataclass(frozen=True)
class _KernelCall:
    """Launches a Triton kernel. ``structure`` is that of its ``(args, kwargs)``, whose leaves are the operands."""

    kernel: Any
    grid: tuple[int, ...]
    structure: Hashable

    def __call__(self, operands: list[Any]) -> tuple[()]:
        args, kwargs = pytree.rebuild(self.structure, iter(operands))
        self.kernel.run(*args, grid=self.grid, warmup=False, **kwargs)
        operands.clear()
        return ()


@functools.cache
def _may_draw_random(func: Any) -> bool:
    """Return whether an operator may draw random numbers. A custom one may do so without being tagged."""
    return torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten"
