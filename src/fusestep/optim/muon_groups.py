"""Split a model's parameters between Muon and AdamW, for ``Muon.for_model``.

Muon is for hidden matrices. Embeddings, output heads and vectors go to AdamW, and are recognised by their shapes and
by the types and names of their modules.
"""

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

#: The groups that a parameter can go to: Muon for a 2D matrix, Muon with either value of ``other_ranks``, and AdamW.
GROUP_NAMES = ("muon", "flatten", "batch", "adamw")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
#: The usual names of output heads.
_HEAD = re.compile(r"(?!pre_)(\w+_)?(head|classifier)|score|qa_outputs|seq_relationship|embed_out|proj_out|unembed\w*")
#: Words in the last part of a parameter's name that mark a lookup table or a set of vectors, such as ``pos_embed``.
_TABLE = re.compile(r"(^|_)(emb\w*|pos|positions?|positional|tokens?|bias|scale|gamma|log|table|wte|wpe|pe)(_|$)")


def split_parameters(model: nn.Module, assign: Mapping[str, str]) -> dict[str, list[tuple[str, Tensor]]]:
    """Return the ``(name, parameter)`` pairs of each group in ``GROUP_NAMES`` that has any.

    A tied parameter goes to AdamW if any of its uses would. ``assign`` overrides the guess; see ``Muon.for_model``.
    """
    if not isinstance(model, nn.Module):
        raise InvalidParameter(f"for_model takes an nn.Module, not a {type(model).__name__}; pass the model itself")
    params = dict(model.named_parameters(remove_duplicate=False))
    problems = Problems()
    for name, param in params.items():
        if torch.nn.parameter.is_lazy(param):
            problems.add(InvalidTensor, name, f"parameter '{name}' has no shape yet; run a forward pass first")
    problems.raise_any()

    modules = dict(model.named_modules(remove_duplicate=False))
    hides_layers = any(isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) for module in modules.values())
    if hides_layers and not (isinstance(assign, Mapping) and assign):
        raise InvalidParameter(
            "a scripted or exported model does not show which layers are embeddings or heads; "
            'call for_model before that, or name them in assign={name: "adamw"}'
        )
    ancestors = {name: [modules[path] for path in _prefixes(name)[:-1]] for name in params}
    head_params = {param for module in _heads(modules) for param in module.parameters()}
    for_adamw = head_params | {
        param for name, param in params.items() if not _is_hidden_matrix(name, param, ancestors[name])
    }
    group_of = {
        param: "adamw" if param in for_adamw else _matrix_group(param, ancestors[name])
        for name, param in params.items()
    }

    if not isinstance(assign, Mapping):
        raise invalid("assign", assign, 'use a dict such as {"lm_head": "adamw"}')
    for pattern, group in assign.items():
        if not isinstance(pattern, str) or not isinstance(group, str) or group not in GROUP_NAMES:
            raise invalid("assign", {pattern: group}, f"map a name to one of {', '.join(map(repr, GROUP_NAMES))}")
        matches = re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch
        matched = [name for name in params if any(map(matches, _matchable_names(name)))]
        # Assigning a module to Muon leaves its bias and other vectors with AdamW.
        matched = [name for name in matched if group == "adamw" or _has_two_axes(params[name])]
        if not matched:
            what = "parameter" if group == "adamw" else "matrix"
            raise invalid("assign", {pattern: group}, f"it names no {what}; see model.named_parameters()")
        for name in matched:
            group_of[params[name]] = _matrix_group(params[name], ancestors[name]) if group == "muon" else group

    by_group: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, param in model.named_parameters():
        by_group[group_of[param]].append((name, param))
    return dict(by_group)


def _prefixes(name: str) -> list[str]:
    """Return the paths from the model down to ``name``: ``"a.b"`` gives ``["", "a", "a.b"]``."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _matchable_names(name: str) -> list[str]:
    """Return the names by which ``assign`` can mean a parameter: its own and its modules', with or without wrappers."""
    return [path for (variant,) in ([name], *unwrapped_names([name])) for path in _prefixes(variant)[1:]]


def _has_two_axes(param: Tensor) -> bool:
    """Return whether at least two axes are longer than 1."""
    return sum(size > 1 for size in param.shape) >= 2


def _is_hidden_matrix(name: str, param: Tensor, ancestors: list[nn.Module]) -> bool:
    """Return whether a parameter suits Muon, unless it is in a head. ``ancestors`` are its modules, outermost first."""
    if not param.is_floating_point() or not _has_two_axes(param):
        return False
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in ancestors):
        return False
    if type(ancestors[-1]).__name__.endswith(("Norm", "Embedding")) or "lora_embedding" in name:
        return False
    attribute = re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]  # an item of a list goes by the list's name
    return not _TABLE.search(attribute.lower())


def _matrix_group(param: Tensor, ancestors: list[nn.Module]) -> str:
    """Return the group for a parameter that goes to Muon. A 3D one is a stack of matrices, except in a convolution."""
    if param.ndim == 2:
        return "muon"
    return "flatten" if param.ndim > 3 or any(isinstance(module, _CONVOLUTIONS) for module in ancestors) else "batch"


def _heads(modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Return the output heads: what ``get_output_embeddings`` gives, and the last layer of modules named like a head.

    Failing both, the head is the last trainable layer, unless that lies in a repeated block.
    """
    getters = [
        getter for module in modules.values() if callable(getter := getattr(module, "get_output_embeddings", None))
    ]
    heads = [declared for getter in getters if isinstance(declared := getter(), nn.Module)]
    outside_blocks = {path: module for path, module in modules.items() if not _in_repeated_block(path, modules)}
    for path, module in modules.items():
        name = path.rpartition(".")[2]
        if name == "lm_head" or (
            path in outside_blocks and _HEAD.fullmatch(name) and "Attention" not in type(module).__name__
        ):
            heads += _layers(module)[-1:] or [module]
    layers = _layers(modules[""])
    last = ([layer for layer in layers if any(p.requires_grad for p in layer.parameters())] or layers)[-1:]
    return heads or [layer for layer in last if any(layer is module for module in outside_blocks.values())]


def _layers(module: nn.Module) -> list[nn.Module]:
    """Return the linear and convolutional layers in order. An adapter, such as LoRA's, counts as one layer."""
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or hasattr(module, "base_layer"):
        return [module]
    return [layer for child in module.children() for layer in _layers(child)]


def _in_repeated_block(path: str, modules: Mapping[str, nn.Module]) -> bool:
    """Return whether a module lies inside a repeated block, such as a transformer layer.

    A block is an item of a ``ModuleList``, or an item of another container with a sibling of the same shapes.
    """
    ancestors = [modules[outer] for outer in _prefixes(path)[:-1]]
    for parent, item in itertools.pairwise(ancestors):
        if isinstance(parent, nn.ModuleList):
            return True
        if isinstance(parent, nn.Sequential | nn.ModuleDict):
            shapes = [[param.shape for param in child.parameters()] for child in (item, *parent.children())]
            if shapes.count(shapes[0]) > 2:  # the item itself is counted twice
                return True
    return False
