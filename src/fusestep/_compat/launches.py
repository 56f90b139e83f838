"""Private access to what no dispatch mode sees: calls of compiled code, and launches of Triton kernels.

torch and Triton have no hooks for these, so four of their functions are wrapped while a recording is under way. A
wrapper acts only on a thread that has a ``LaunchObserver`` among its dispatch modes.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import operator
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusestep._compat.dispatch import TorchDispatchMode, dispatch_modes, without_modes
from fusestep._compat.optimizer import hide_from_compile

_RECOMPILES_UNDER_A_MODE = torch.__version__ < "2.11"


class InductorGraph:
    """One graph that Inductor has compiled: a forward or a backward pass, or its part between two graph breaks."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        #: The positions of the inputs that it changes in place.
        self.written: Sequence[int] = sorted(graph.mutated_input_idxs)
        self.has_cuda_graphs: bool = graph.cudagraph_info is not None
        self.communicates: bool = bool(re.search(r"torch\.ops\.(_?c10d|symm_mem)", graph.source_code))
        #: Whether a size or a number comes from a tensor's values. Inductor calls those ``u0``, ``u1`` and so on.
        self.depends_on_values: bool = bool(re.search(r"\bu\d+ = ", graph.source_code))
        self.computes_on_cpu: bool = "= empty_strided_cpu" in graph.source_code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InductorGraph) and other._graph is self._graph

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        """Run the graph and return its outputs. It empties ``inputs``, so that it can free each after its last use."""
        with torch.no_grad():
            outputs: Sequence[Any] = self._graph(inputs)
        return outputs


class LaunchObserver(TorchDispatchMode):
    """A dispatch mode under which compiled code stays compiled. Under an ordinary one, torch runs it uncompiled."""

    supports_higher_order_operators = True
    #: A function mode to switch off inside ``torch.compile``'s wrapper, which would otherwise compile it too.
    function_mode: TorchFunctionMode | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def in_compiled_function(self) -> bool:
        """Whether ``function_mode`` is switched off, because a function under ``torch.compile`` is running."""
        return _thread.wrapper is not None

    def enter_compiled_function(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Note a call under ``torch.compile``. Any change to ``args`` and ``kwargs`` is passed on to the function."""
        raise NotImplementedError

    def run_inductor_graph(self, graph: InductorGraph, inputs: list[Any]) -> Any:
        """Run ``graph`` with no dispatch mode active, and return its outputs."""
        raise NotImplementedError

    def run_triton_kernel(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do what ``kernel[grid](*args, **kwargs)`` does, with no dispatch mode active."""
        raise NotImplementedError


def compiled_graph_count() -> int:
    """Return a number that changes whenever ``torch.compile`` has compiled something."""
    return int(sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"])


def compiled_code_problem() -> str | None:
    """Return why nothing can be recorded, if this process has compiled code that torch would compile anew for that."""
    if _RECOMPILES_UNDER_A_MODE and "torch._dynamo.utils" in sys.modules and compiled_graph_count():
        return f"this process uses torch.compile, whose code torch {torch.__version__} cannot record; use 2.11"
    return None


def is_triton_kernel(obj: Any) -> bool:
    """Return whether ``obj`` is a Triton kernel, plain or under an autotuner or heuristics."""
    jit = sys.modules.get("triton.runtime.jit")
    return jit is not None and isinstance(obj, jit.KernelInterface)


class _ThreadState(threading.local):
    #: The frame of the ``torch.compile`` wrapper that switched a function mode off, and the modes to put back.
    wrapper: FrameType | None = None
    function_modes: Sequence[TorchFunctionMode] = ()


_thread = _ThreadState()
_lock = threading.Lock()
_users = 0
_wrappers = contextlib.ExitStack()


@contextlib.contextmanager
def observing_launches() -> Iterator[None]:
    """A context in which a ``LaunchObserver`` is told of launches. Several threads may be inside it at once."""
    global _users
    with _lock:
        if not _users:
            _install_wrappers()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _wrappers.close()


def _install_wrappers() -> None:
    module = importlib.import_module
    places = [
        (module("torch._dynamo.eval_frame"), "_maybe_set_eval_frame", _wrap_set_eval_frame),
        (module("torch._dynamo.callback").CompilationCallbackHandler, "install_callbacks", _wrap_compilation),
        (module("torch._inductor.output_code").CompiledFxGraph, "__call__", _wrap_inductor_call),
    ]
    if jit := sys.modules.get("triton.runtime.jit"):
        places.append((jit.KernelInterface, "__getitem__", _wrap_triton_indexing))
    for owner, name, wrap in places:
        original = getattr(owner, name)
        _wrappers.callback(setattr, owner, name, original)
        setattr(owner, name, wrap(original))


def _observer() -> LaunchObserver | None:
    return next((mode for mode in dispatch_modes() if isinstance(mode, LaunchObserver)), None)


def _wrap_set_eval_frame(original: Any) -> Any:
    """Wrap the function that ``torch.compile``'s wrapper calls twice: to switch compilation on, and to restore it."""

    def set_eval_frame(callback: Any) -> Any:
        frame = sys._getframe(1)
        if frame is _thread.wrapper:
            _set_function_modes(_thread.function_modes)
            _thread.wrapper, _thread.function_modes = None, ()
        elif callback is not None and frame.f_code.co_name == "compile_wrapper" and (observer := _observer()):
            _enter_compiled_function(observer, frame)
        return original(callback)

    return set_eval_frame


def _enter_compiled_function(observer: LaunchObserver, frame: FrameType) -> None:
    variables = frame.f_locals
    given = variables["args"]
    observer.enter_compiled_function(variables["fn"], args := list(given), variables["kwargs"])
    if any(map(operator.is_not, args, given)):
        variables["args"] = tuple(args)
        if sys.version_info < (3, 13):  # where ``f_locals`` is only a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    if observer.function_mode in (modes := torch.overrides._get_current_function_mode_stack()):
        _thread.wrapper, _thread.function_modes = frame, modes
        _set_function_modes([mode for mode in modes if mode is not observer.function_mode])


def _set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _wrap_compilation(original: Any) -> Any:
    """Wrap the context that torch compiles in. A backward pass is compiled on its first run, with the modes active."""

    @contextlib.contextmanager
    def compiling(*args: Any, **kwargs: Any) -> Iterator[None]:
        with without_modes() if _observer() else contextlib.nullcontext(), original(*args, **kwargs):
            yield

    return compiling


def _wrap_inductor_call(original: Any) -> Any:
    def call(graph: Any, inputs: list[Any]) -> Any:
        observer = _observer()
        return observer.run_inductor_graph(InductorGraph(graph), inputs) if observer else original(graph, inputs)

    return call


def _wrap_triton_indexing(original: Any) -> Any:
    def with_grid(kernel: Any, grid: Any) -> Any:
        @hide_from_compile
        def launch(*args: Any, **kwargs: Any) -> Any:
            if observer := _observer():
                return observer.run_triton_kernel(kernel, grid, args, kwargs)
            return original(kernel, grid)(*args, **kwargs)

        return launch

    return with_grid
