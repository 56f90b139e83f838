"""Which of a model's parameters are hidden matrices."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fusestep.errors import InvalidParameter, InvalidTensor
from fusestep.optim.checks import Problems
from fusestep.optim.wrappers import unwrapped_names
from fusestep.validation import invalid

ROLES = ("muon", "flatten", "batch", "adamw")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_HEAD = re.compile(r"(?!pre_)(\w+_)?(head|classifier)|score|qa_outputs|seq_relationship|embed_out|proj_out|unembed\w*")
#: Words in a parameter's own name that mark a table or a set of vectors.
_TABLE = re.compile(r"(^|_)(emb\w*|pos|positions?|positional|tokens?|bias|scale|gamma|log|table|wte|wpe|pe)(_|$)")


def split_parameters(model: nn.Module, overrides: Mapping[str, str]) -> dict[str, list[tuple[str, Tensor]]]:
    """The named parameters of each role that has any. A tied one is AdamW's if any of its uses is."""
    if not isinstance(model, nn.Module):
        raise InvalidParameter(f"for_model takes an nn.Module, not a {type(model).__name__}; pass the model itself")
    uses = dict(model.named_parameters(remove_duplicate=False))
    problems = Problems()
    for name, param in uses.items():
        if torch.nn.parameter.is_lazy(param):
            problems.add(InvalidTensor, name, f"parameter '{name}' has no shape yet; run a forward pass first")
    problems.raise_any()

    modules = dict(model.named_modules(remove_duplicate=False))
    opaque = any(isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) for module in modules.values())
    if opaque and not (isinstance(overrides, Mapping) and overrides):
        raise InvalidParameter(
            "a scripted or exported model does not show which layers are embeddings or heads; "
            'call for_model before that, or name them in assign={name: "adamw"}'
        )
    owners = {name: [modules[path] for path in _paths(name)[:-1]] for name in uses}
    head = {param for module in _heads(modules) for param in module.parameters()}
    others = head | {param for name, param in uses.items() if not _is_matrix(name, param, owners[name])}
    roles = {param: "adamw" if param in others else _matrix_role(param, owners[name]) for name, param in uses.items()}

    if not isinstance(overrides, Mapping):
        raise invalid("assign", overrides, 'use a dict such as {"lm_head": "adamw"}')
    for pattern, role in overrides.items():
        if not isinstance(pattern, str) or not isinstance(role, str) or role not in ROLES:
            raise invalid("assign", {pattern: role}, f"map a name to one of {', '.join(map(repr, ROLES))}")
        matches = re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch
        found = [name for name in uses if any(map(matches, _spellings(name)))]
        # A module's bias and its like stay where they are.
        found = [name for name in found if role == "adamw" or _has_two_axes(uses[name])]
        if not found:
            what = "parameter" if role == "adamw" else "matrix"
            raise invalid("assign", {pattern: role}, f"it names no {what}; see model.named_parameters()")
        for name in found:
            roles[uses[name]] = _matrix_role(uses[name], owners[name]) if role == "muon" else role

    members: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, param in model.named_parameters():
        members[roles[param]].append((name, param))
    return dict(members)


def _paths(name: str) -> list[str]:
    """From the model's own, which is empty, down to ``name``."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _spellings(name: str) -> list[str]:
    """A parameter's name and those of the modules around it, also without what wrappers add."""
    return [path for (spelled,) in ([name], *unwrapped_names([name])) for path in _paths(spelled)[1:]]


def _has_two_axes(param: Tensor) -> bool:
    return sum(size > 1 for size in param.shape) >= 2


def _is_matrix(name: str, param: Tensor, owners: list[nn.Module]) -> bool:
    if not param.is_floating_point() or not _has_two_axes(param):
        return False
    if any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return False
    if type(owners[-1]).__name__.endswith(("Norm", "Embedding")) or "lora_embedding" in name:
        return False
    own = re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]  # an item of a list has the list's name
    return not _TABLE.search(own.lower())


def _matrix_role(param: Tensor, owners: list[nn.Module]) -> str:
    if param.ndim == 2:
        return "muon"
    return "flatten" if param.ndim > 3 or any(isinstance(owner, _CONVOLUTIONS) for owner in owners) else "batch"


def _heads(modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    """What the model declares, and what has a head's name. Failing both, its last layer outside repeated blocks."""
    askers = [ask for module in modules.values() if callable(ask := getattr(module, "get_output_embeddings", None))]
    found = [declared for ask in askers if isinstance(declared := ask(), nn.Module)]
    free = {path: module for path, module in modules.items() if not _in_block(path, modules)}
    for path, module in modules.items():
        name = path.rpartition(".")[2]
        if name == "lm_head" or (path in free and _HEAD.fullmatch(name) and "Attention" not in type(module).__name__):
            found += _layers(module)[-1:] or [module]
    layers = _layers(modules[""])
    last = ([layer for layer in layers if any(p.requires_grad for p in layer.parameters())] or layers)[-1:]
    return found or [layer for layer in last if any(layer is module for module in free.values())]


def _layers(module: nn.Module) -> list[nn.Module]:
    """In order, and without looking into an adapter, which stands for the layer that it wraps."""
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or hasattr(module, "base_layer"):
        return [module]
    return [layer for child in module.children() for layer in _layers(child)]


def _in_block(path: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether it lies inside an item of a ``ModuleList``, or inside one of several like items of another container."""
    around = [modules[outer] for outer in _paths(path)[:-1]]
    for parent, item in itertools.pairwise(around):
        if isinstance(parent, nn.ModuleList):
            return True
        if isinstance(parent, nn.Sequential | nn.ModuleDict):
            shapes = [[param.shape for param in child.parameters()] for child in (item, *parent.children())]
            if shapes.count(shapes[0]) > 2:
                return True
    return False
