"""Look up private names, so that a release of torch which lacks one loses a feature, and never the import."""

from __future__ import annotations

import functools
import pkgutil
import warnings
from typing import Any

import torch

from fusestep.errors import FusestepWarning

#: The names without which a feature is switched off. Those that have a substitute go through ``optional`` instead.
NEEDED = {
    "capture": (
        "torch._C:_AutoDispatchBelowADInplaceOrView",
        "torch._C:_DisableAutocast",
        "torch._C:_current_graph_task_id",
        "torch._C:_get_cudnn_deterministic",
        "torch._C:_get_cudnn_enabled",
        "torch._C:_get_cudnn_sdp_enabled",
        "torch._C:_get_deterministic_algorithms",
        "torch._C:_get_flash_sdp_enabled",
        "torch._C:_get_fp32_precision_getter",
        "torch._C:_get_mem_efficient_sdp_enabled",
        "torch._C:_len_torch_dispatch_stack",
        "torch._C:_len_torch_function_stack",
        "torch._C:_pop_torch_function_stack",
        "torch._C:_push_on_torch_function_stack",
        "torch._C:_set_grad_enabled",
        "torch._dynamo.callback:CompilationCallbackHandler.install_callbacks",
        "torch._dynamo.eval_frame:_maybe_set_eval_frame",
        "torch._dynamo.eval_frame:_stance",
        "torch._dynamo.utils:counters",
        "torch._inductor.output_code:CompiledFxGraph",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.optim.optimizer:_global_optimizer_post_hooks",
        "torch.optim.optimizer:_global_optimizer_pre_hooks",
        "torch.overrides:_get_current_function_mode_stack",
        "torch.utils._python_dispatch:_disable_current_modes",
        "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    ),
    "taking gradients in backward": (
        "torch:Tensor._cdata",
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch._C:_current_graph_task_id",
        "torch.autograd:Variable._execution_engine.queue_callback",
        "torch.autograd.graph:_engine_run_backward",
        "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
    ),
    "reading pickles": (
        "torch._weights_only_unpickler:_get_allowed_globals",
        "torch._weights_only_unpickler:_get_user_allowed_globals",
        "torch._weights_only_unpickler:get_globals_in_pkl",
        "torch.serialization:_is_torchscript_zip",
        "torch.serialization:_load",
        "torch.serialization:_open_zipfile_reader",
    ),
    "meeting through the store": (
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
        "torch.distributed.distributed_c10d:_get_process_group_store",
        "torch.distributed.distributed_c10d:_process_group_name",
    ),
}


def find(path: str) -> Any:
    """Return the object at a path such as ``"torch._C:_len_torch_dispatch_stack"``, or ``None``."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def optional(path: str, substitute: Any, loss: str) -> Any:
    """Return the object at ``path``. If there is none, warn of the ``loss`` and return ``substitute``."""
    if (found := find(path)) is None:
        warn(lack_of(path), loss)
    return substitute if found is None else found


@functools.cache
def problem_with(feature: str) -> str | None:
    """Return why one of ``NEEDED`` cannot work with this torch, or ``None`` if it can."""
    return next((lack_of(path) for path in NEEDED[feature] if find(path) is None), None)


def lack_of(path: str) -> str:
    return f"torch {torch.__version__} has no {path.replace(':', '.')}"


@functools.cache
def warn(problem: str, loss: str) -> None:
    """Warn, once in a process, that a feature is off."""
    warnings.warn(f"{problem}, so {loss}. A newer fusestep may not need it", FusestepWarning, stacklevel=3)
