"""Private access to the attributes, hooks and wrappers of ``nn.Module``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

#: The dicts in which a module keeps its tensors and its children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
#: The dicts in which a module, and a tensor, keep the hooks of the forward and backward passes.
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: The attributes under which ``torch.compile`` and activation checkpointing keep the module that they wrap.
INNER_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def global_module_hooks() -> list[dict[int, Any]]:
    """Return the dicts of the forward and backward hooks that are registered for all modules."""
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def wrapped_module_attribute(module: torch.nn.Module) -> str | None:
    """Return the attribute that holds the real module, if this is a ``torch.compile`` or data-parallel wrapper."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def loads_by_copying(module: torch.nn.Module) -> bool:
    """Return whether ``load_state_dict`` only copies into this module's own tensors, with no hook or override."""
    module_class = type(module)
    methods = (module_class._load_from_state_dict, module_class.load_state_dict)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return not hooks and all(method.__module__.startswith("torch.nn.modules.") for method in methods)


def scripted_attributes(module: Any) -> dict[str, Callable[[], Any]]:
    """Return a getter for each of a scripted module's attributes, parameters and buffers, but not its submodules."""
    compiled = getattr(module, "_actual_script_module", module)._c
    pairs = torch._C._jit_debug_module_iterators(compiled)["named_attributes"]  # type: ignore[attr-defined]
    names = (name for name, value in pairs if not isinstance(value, torch.ScriptObject))
    return {name: functools.partial(compiled.getattr, name) for name in names}
