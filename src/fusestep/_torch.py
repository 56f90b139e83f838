"""Every use of a private torch name, so that a new torch release has one place to break."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo import eval_frame as _eval_frame
from torch._compile import _disable_dynamo
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["TorchDispatchMode"]

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class SchemaArgument:
    """What an operator's schema says of one argument."""

    name: str
    type: str
    default: Any
    written: bool
    viewed: bool
    keyword_only: bool


@functools.cache
def schema_arguments(operator: Any) -> tuple[SchemaArgument, ...]:
    """The arguments of an operator overload, in order."""
    # The schemas of batch norm do not admit to changing the running statistics.
    name = operator.name()
    unsaid = ("running_mean", "running_var") if "batch_norm" in name and "backward" not in name else ()
    return tuple(
        SchemaArgument(
            name=argument.name,
            type=str(argument.type),
            default=argument.default_value,
            written=(argument.alias_info is not None and argument.alias_info.is_write) or argument.name in unsaid,
            viewed=argument.alias_info is not None and not argument.alias_info.is_write,
            keyword_only=argument.kwarg_only,
        )
        for argument in operator._schema.arguments
    )


def result_types(operator: Any) -> tuple[str, ...]:
    return tuple(str(result.type) for result in operator._schema.returns)


@functools.lru_cache(maxsize=4096)
def find_operator(name: str) -> Any:
    """The overload called ``namespace.name.overload``, if the dispatcher has one. TorchScript's own are left out."""
    parts = name.split(".")
    found: Any
    try:
        found = functools.reduce(getattr, parts, torch.ops) if all(map(str.isidentifier, parts)) else None
    except (AttributeError, RuntimeError):
        return None
    known = isinstance(found, torch._ops.OpOverload) and str(found) == name
    return found if known and torch._C._dispatch_has_kernel(found.name()) else None


def direct_call(operator: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return cast(Callable[..., Any], operator._op)


class below_autograd:
    """Operators run as a dispatch mode saw them: after autocast and autograd, and with no change of versions."""

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(True)  # the CPU's LSTM keeps its workspace only then
        self._guards = torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
        torch._C._set_grad_enabled(self._grad)


def prepare_dispatch_modes() -> None:
    """Import now what torch would within a mode's first operator.

    The import leaves a reference cycle that holds every calling frame, and so their tensors, until a collection.
    """
    importlib.import_module("torch._dynamo")


def dispatch_modes() -> list[Any]:
    """Those that are active in this thread, or in the one whose backward pass it runs."""
    return _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else []


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def global_switches() -> tuple[Any, ...]:
    """The settings of this thread and process that decide which operators and kernels run."""
    native = torch._C
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        *[torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
        *(native._get_deterministic_algorithms(), native._get_cudnn_deterministic(), native._get_cudnn_enabled()),
        *(native._get_fp32_precision_getter("cuda", "matmul"), native._get_fp32_precision_getter("cuda", "conv")),
        *(native._get_flash_sdp_enabled(), native._get_mem_efficient_sdp_enabled(), native._get_cudnn_sdp_enabled()),
        torch.is_anomaly_enabled(),
    )


#: Where a module keeps its tensors, its children, and the hooks of a training step.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def global_module_hooks() -> list[dict[int, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    own: list[dict[int, Any]] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def hide_from_compile(function: _F) -> _F:
    """Like ``torch.compiler.disable``, but nearly free, and without importing the compiler, when none runs."""
    hidden = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling() or _eval_frame.get_eval_frame_callback()
        return (hidden if compiling else function)(*args, **kwargs)

    return cast(_F, call)


def optimizer_step(function: _F) -> _F:
    """Give a ``step`` method torch's hooks and profiler label, and hide it from ``torch.compile``.

    torch's wrapper costs a good part of a small fused step, so it runs only when it has work to do.
    """
    observed = torch.optim.Optimizer.profile_hook_step(function)

    @functools.wraps(function)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or _profiler_enabled()
        )
        # A subclass with a step of its own has torch's wrapper around that one already.
        if watched and getattr(type(self).step, "__code__", None) is not observed.__code__:
            return observed(self, *args, **kwargs)
        return function(self, *args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]
    return cast(_F, hide_from_compile(step))


def state_dict_hooks(optimizer: torch.optim.Optimizer, stage: str) -> Iterable[Callable[..., Any]]:
    """The hooks of ``state_dict_pre``, ``state_dict_post``, ``load_state_dict_pre`` or ``..._post``."""
    return list(getattr(optimizer, f"_optimizer_{stage}_hooks").values())


def wraps_a_module(module: torch.nn.Module) -> str | None:
    """The attribute under which a wrapper of ``torch.compile`` or of data parallelism keeps the real module."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def loads_by_copying(module: torch.nn.Module) -> bool:
    """Whether ``load_state_dict`` does no more for this module itself than copy into its tensors."""
    kind = type(module)
    methods = (kind._load_from_state_dict, kind.load_state_dict)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return not hooks and all(method.__module__.startswith("torch.nn.modules.") for method in methods)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether Python code or a transform stands between the tensor and its memory."""
    keys = torch._C._dispatch_keys(tensor)
    return bool(
        keys.has(torch._C.DispatchKey.Python)
        or torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or tensor._is_zerotensor()
    )


def dispatch_bits(tensor: torch.Tensor) -> int:
    """The tensor's dispatch key set, as the word that torch stores."""
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def cuda_dispatch_bits() -> int:
    """The bits that a plain CUDA tensor has and a CPU tensor lacks. Needs no device."""
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    return int((keys(key.CUDA) | keys(key.AutocastCUDA)).raw_repr())


def implementation_address(tensor: torch.Tensor) -> int:
    """The address of the C++ object behind a tensor."""
    return int(tensor._cdata)


def storage_address(tensor: torch.Tensor) -> int:
    """The address of the C++ object behind a tensor's storage."""
    return int(tensor.untyped_storage()._cdata)


def current_stream(device_index: int) -> int:
    """The handle of a GPU's current stream, without the cost of a ``Stream`` object."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))


def stop_allocating_to(pool: tuple[int, int], device_index: int) -> None:
    """End a capture's claim on a GPU's allocator, unless torch has done so."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)


def cpu_allocations(action: Callable[[], object]) -> list[int]:
    """The bytes of each tensor allocation (positive) and release (negative) during ``action``, in order."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        action()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """torch's multi-tensor copy."""
    torch._foreach_copy_(list(targets), list(sources))


def native_symbol(name: str) -> int | None:
    """The address of a C function in torch or in a library that it links, if there is one."""
    try:
        return ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def dtensor_class() -> Any:
    """``DTensor``, or ``None`` if it has not been imported, which takes a second. No such tensor exists until then."""
    return getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)


#: The slots in which a ``DTensor`` keeps this rank's part, and its mesh and placements.
DTENSOR_SLOTS = ("_local_tensor", "_spec")


def local_tensor(tensor: Any) -> Any:
    """Outside autograd, and after any collective that fills it has been waited for."""
    own = tensor._local_tensor
    return own.wait() if type(own).__name__ == "AsyncCollectiveTensor" else own


def placement_of(tensor: Any) -> Any:
    """The object that holds its mesh and placements. Tensors may share one."""
    return tensor._spec


def wrap_like(model: Any, own: torch.Tensor) -> torch.Tensor:
    """Unlike ``DTensor.from_local``, this leaves a part on the CPU where it is."""
    spec = model._spec
    if spec.tensor_meta.dtype != own.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=own.dtype))
    return cast(torch.Tensor, dtensor_class()(own, spec, requires_grad=False))


def split_by(placement: Any, tensor: torch.Tensor, parts: int) -> list[torch.Tensor]:
    return list(placement._split_tensor(tensor, parts, with_padding=False, contiguous=False)[0])


def _calling_scope(module: str, function: str) -> dict[str, Any]:
    """The variables of the nearest call of that function, if this one comes from it."""
    frame: Any = sys._getframe(1) if module in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def is_zero_redundancy(optimizer: Any) -> bool:
    return _ZERO in sys.modules and isinstance(optimizer, sys.modules[_ZERO].ZeroRedundancyOptimizer)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def holds_unreduced_gradients(module: Any) -> bool:
    """Whether a module of FSDP2 has gradients that are in no ``.grad`` yet, as when their sync is switched off."""
    state = module._get_fsdp_state()
    groups = [group for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] if group]
    params = [param for group in groups for param in group.fsdp_params]
    pending = [getattr(getattr(param, "_unsharded_param", None), "grad", None) for param in params]
    pending += [param.unsharded_accumulated_grad for param in params]
    return any(found is not None for found in (*pending, *(group._partial_reduce_output for group in groups)))


def named_group(ranks: Sequence[int], backend: str | None, name: str) -> Any:
    """A new process group, for which only its members call.

    torch would name it by how many groups this rank knows, and members that disagree on that wait for ever.
    """
    c10d: Any = torch.distributed.distributed_c10d
    naming, c10d._process_group_name = c10d._process_group_name, lambda *arguments, **keywords: name
    try:
        return c10d.new_group(list(ranks), backend=backend, use_local_synchronization=True)
    finally:
        c10d._process_group_name = naming


def zero_redundancy_group() -> Any:
    """The ranks of a ``ZeroRedundancyOptimizer`` that is building its local optimizer. It does not pass them on."""
    return getattr(_calling_scope(_ZERO, "_init_local_optimizer").get("self"), "process_group", None)


def unflattening_optimizer() -> Any:
    """The optimizer in whose ``state`` distributed checkpointing is looking up which keys a flat state dict has."""
    return _calling_scope("torch.distributed.checkpoint.state_dict", "_unflatten_optim_state_dict").get("optim")


def is_flattening() -> bool:
    """Whether distributed checkpointing is asking for a state dict that it will flatten."""
    info = _calling_scope("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict").get("info")
    return bool(getattr(info, "flatten_optimizer_state_dict", False))
