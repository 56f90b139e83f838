"""Tensor names in a checkpoint: tell parameters from buffers, name an optimizer's parameters, and rename them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from torch import Tensor

from fusestep.checkpoint.contents import Contents, tie_key
from fusestep.errors import UnsupportedContent
from fusestep.optim.state.matching import across_wrappers, saved_names

_NORM_BUFFERS = ("running_mean", "running_var")


def parameter_names(contents: Contents) -> list[str]:
    """Return the names in ``contents.model`` that are parameters.

    If the file does not list its buffers, guess: every floating-point or complex tensor but a norm layer's statistics.
    """
    tensors = {name: value for name, value in (contents.model or {}).items() if isinstance(value, Tensor)}
    if contents.buffers is not None:
        buffers = set(contents.buffers)
        return [name for name in tensors if name not in buffers]
    floats = [name for name, value in tensors.items() if value.is_floating_point() or value.is_complex()]
    return [name for name in floats if not name.endswith(_NORM_BUFFERS)]


def optimizer_names(contents: Contents) -> dict[Hashable, str]:
    """Return the model's name for each parameter id in the optimizer's state dict."""
    assert contents.optimizer is not None and contents.model is not None
    groups = contents.optimizer["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    param_names = [name for group in groups for name in saved_names(group)]
    if len(param_names) == len(keys):
        model_names = across_wrappers(param_names, contents.model)
        return {key: model_names[name] for key, name in zip(keys, param_names, strict=True)}
    param_names = _without_ties(parameter_names(contents), contents.model)
    if len(groups) > 1 or len(param_names) != len(keys):
        raise UnsupportedContent(
            "the optimizer was saved without names, and its parameters are not simply the model's in order; "
            "load both, and save them with fusestep.save"
        )
    return dict(zip(keys, param_names, strict=True))


def are_positional(names: Collection[str]) -> bool:
    """Return whether the names are exactly ``p0``, ``p1``, ..., as the OA engine writes them."""
    return bool(names) and set(names) == {f"p{index}" for index in range(len(names))}


def to_positional(contents: Contents) -> Contents:
    """Rename the parameters to ``p0``, ``p1``, ... in the order of ``model.parameters()``."""
    if contents.model is None:
        raise UnsupportedContent("positional names are those of a model's parameters; pass the model")
    if contents.omitted:
        raise UnsupportedContent("positional names need every parameter, and trainable_only leaves some out")
    param_names = parameter_names(contents)
    if others := sorted(contents.model.keys() - set(param_names)):
        raise UnsupportedContent(
            f"positional names cover only parameters, and the model also has {others[0]!r}; keep the names",
            parameters=others,
        )
    positions = {tie_key(contents.model[name]): i for i, name in enumerate(_without_ties(param_names, contents.model))}
    return renamed(contents, {name: f"p{positions[tie_key(contents.model[name])]}" for name in param_names})


def renamed(contents: Contents, new_names: Mapping[str, str]) -> Contents:
    """Return ``contents`` with the model's tensors renamed in every part. Names that ``new_names`` lacks stay."""

    def rename(names: Collection[str]) -> list[str]:
        return [new_names.get(name, name) for name in names]

    changes: dict[str, Any] = {}
    for part in ("model", "omitted", "gradients"):
        if (value := getattr(contents, part)) is not None:
            changes[part] = dict(zip(rename(value), value.values(), strict=True))
    for part in ("buffers", "frozen"):
        if (value := getattr(contents, part)) is not None:
            changes[part] = rename(value)
    if contents.optimizer is not None:
        groups = [
            {**group, "param_names": rename(group["param_names"])} if "param_names" in group else group
            for group in contents.optimizer["param_groups"]
        ]
        changes["optimizer"] = {**contents.optimizer, "param_groups": groups}
    return contents.replace(**changes)


def _without_ties(names: list[str], model: Mapping[str, Tensor]) -> list[str]:
    """Return ``names`` with only the first name of each tied tensor."""
    first: dict[Hashable, str] = {}
    for name in names:
        first.setdefault(tie_key(model[name]), name)
    return list(first.values())
