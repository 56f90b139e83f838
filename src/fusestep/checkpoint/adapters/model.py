"""Read a live model's tensors by name, and check and load saved ones into it."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusestep._compat.modules import loads_by_copying, wrapped_module_attribute
from fusestep.checkpoint import names, tree
from fusestep.checkpoint.adapters import peft_names
from fusestep.checkpoint.contents import Contents, tie_key
from fusestep.errors import (
    AliasPlacement,
    CheckpointMismatch,
    DeviceMismatch,
    InvalidTensor,
    ParameterRank,
    ShapeMismatch,
)
from fusestep.optim.checks import Problems, is_lazy_or_meta, storage_problem
from fusestep.optim.state.matching import across_wrappers
from fusestep.sharding import shards


class LiveModel:
    """A model, with its state dict indexed by name and by tie.

    ``entries`` is the state dict, without the prefixes that DDP and ``torch.compile`` add. A tie is one tensor under
    several names, and the first of them stands for it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._state = module.state_dict(keep_vars=True)
        wrappers = {
            f"{prefix}.{inner}".lstrip(".")
            for prefix, child in module.named_modules(remove_duplicate=False)
            if (inner := wrapped_module_attribute(child))
        }
        self._keys = {_without_wrappers(key, wrappers) if wrappers else key: key for key in self._state}
        self.entries = {name: self._state[key] for name, key in self._keys.items()}

        #: The names of each tensor, by its ``tie_key``. A tie has several.
        self.aliases: dict[Hashable, list[str]] = defaultdict(list)
        for name, value in self.entries.items():
            if isinstance(value, Tensor):
                self.aliases[tie_key(value)].append(name)
        params = {tie_key(param): param for param in module.parameters()}
        #: The parameters, each under its first name.
        self.parameters = {aliases[0]: params[key] for key, aliases in self.aliases.items() if key in params}
        self.buffers = [name for name, value in self.entries.items() if _identity_or_none(value) not in params]
        #: The names that the checkpoint need not have, and those that it left out. Set by ``with_live_names``.
        self._optional_names: set[str] = set()
        self._omitted: Mapping[str, list[int]] = {}

    def name_of(self, tensor: Any) -> str | None:
        """Return the first name of ``tensor``, or ``None`` if it is not one of the model's tensors."""
        aliases = self.aliases.get(_identity_or_none(tensor))
        return aliases[0] if aliases else None

    def with_live_names(self, contents: Contents) -> Contents:
        """Return ``contents`` under this model's names, whether saved under other wrappers, by peft or by position."""
        saved = contents.model or {}
        has_other_names = not saved.keys() <= self.entries.keys()
        adapter = peft_names.by_saved_name(self.module, self.entries) if has_other_names else {}
        if adapter.keys() & saved.keys() - self.entries.keys():
            # peft saves only the adapter, and whatever else is trained.
            self._optional_names = set(filter(self._is_frozen, self.entries)) - set(adapter.values())
            return names.renamed(contents, adapter)
        if not (has_other_names and names.are_positional(saved)):
            contents = names.renamed(contents, across_wrappers([*saved, *(contents.omitted or ())], self.entries))
            self._omitted = contents.omitted or {}
            self._optional_names = {
                alias
                for name, shape in self._omitted.items()
                if isinstance(live := self.entries.get(name), Tensor) and not is_lazy_or_meta(live)
                if self._is_frozen(name) and list(live.shape) == shape
                for alias in self.aliases[tie_key(live)]
            }
            return contents
        trainable = [name for name, param in self.parameters.items() if param.requires_grad]
        with_ties = [name for name, value in self.entries.items() if self.name_of(value) in self.parameters]
        for candidates in (list(self.parameters), trainable, with_ties):
            if len(candidates) == len(saved):
                # A positional file has only the trained tensors, so the others are not missing from it.
                self._optional_names = self.entries.keys() - set(candidates)
                return names.renamed(contents, {f"p{index}": name for index, name in enumerate(candidates)})
        raise CheckpointMismatch(
            f"its {len(saved)} tensors are matched by position, but the model has {len(self.parameters)} parameters"
        )

    def _is_frozen(self, name: str) -> bool:
        """Return whether an entry is anything but a parameter that requires gradients."""
        param = self.parameters.get(self.name_of(self.entries[name]) or name)
        return param is None or not param.requires_grad

    def match(self, saved: Mapping[str, Any], strict: bool) -> tuple[dict[str, Any], list[str], list[str]]:
        """Check ``saved`` against the model, and change nothing.

        Return the value for each live entry under its first name, the names that are missing, and the unexpected ones.
        """
        problems = Problems()
        values: dict[str, Any] = {}
        for name, value in saved.items():
            if name not in self.entries:
                continue
            live = self.entries[name]
            if isinstance(live, Tensor) and not self._may_resize(name, value):
                check_value(name, value, live, problems)
            first = self.name_of(live) or name
            kept = values.setdefault(first, value)
            if name not in problems and kept is not value and not same_bits(kept, value):
                sentence = (
                    f"{name!r} is tied with {first!r} here, but they were saved with different values; untie them"
                )
                problems.add(AliasPlacement, name, sentence)
        missing = [
            name
            for name, live in self.entries.items()
            if (self.name_of(live) or name) not in values
            and not _has_no_values(live)
            and name not in self._optional_names
        ]
        unexpected = [name for name in saved if name not in self.entries]
        if strict and (missing or unexpected):
            sides = {"it lacks": missing, "the model lacks": unexpected}
            hint = "Is it another model's?"
            if not self._omitted.keys().isdisjoint(missing):
                hint = "It was saved without its frozen weights, which must be frozen here too, with the same shapes."
            raise CheckpointMismatch(
                "; ".join(f"{side} {_first_few(side_names)}" for side, side_names in sides.items() if side_names)
                + f". {hint} With strict=False, the rest is loaded",
                parameters=[*missing, *unexpected],
                missing=tuple(missing),
                unexpected=tuple(unexpected),
            )
        problems.raise_any()
        return {name: _placed_like(value, self.entries[name]) for name, value in values.items()}, missing, unexpected

    def _may_resize(self, name: str, value: Any) -> bool:
        """Return whether a module's own loader, such as a quantization observer's, may accept another shape."""
        live = self.entries[name]
        if name.rpartition(".")[2] == "_extra_state":
            return True
        if (
            not isinstance(value, Tensor)
            or is_lazy_or_meta(live)
            or shards.is_dtensor(live)
            or value.shape == live.shape
        ):
            return False
        owner = dict(self.module.named_modules(remove_duplicate=False)).get(self._keys[name].rpartition(".")[0])
        return owner is not None and not loads_by_copying(owner)

    def runs_code_to_load(self) -> bool:
        """Return whether loading needs more than plain copies, such as hooks, and so may fail halfway."""
        tensor_ids = {id(tensor) for tensor in (*self.module.parameters(), *self.module.buffers())}
        return not all(id(v) in tensor_ids for v in self.entries.values()) or not all(
            map(loads_by_copying, self.module.modules())
        )

    def copy_in(self, values: Mapping[str, Tensor]) -> None:
        """Copy ``values`` straight into the tensors, since ``load_state_dict`` is quadratic in a container's length."""
        for name, value in values.items():
            copy_into(self.entries[name], value)

    def load(self, values: Mapping[str, Any]) -> None:
        """Load ``values`` through the model's own ``load_state_dict``, hooks included."""
        state = copy.copy(self._state)  # the copy keeps ``_metadata``, with the modules' versions
        for name, key in self._keys.items():
            first = self.name_of(self.entries[name]) or name
            if first in values:
                state[key] = values[first]
            else:
                del state[key]
        self.module.load_state_dict(state, strict=False)

    def snapshot(self) -> dict[str, Any]:
        """Return a host copy of the current values. Passing it to ``load`` undoes a load."""
        return dict(tree.host_copy({name: value for name, value in self.entries.items() if not _has_no_values(value)}))


def _placed_like(value: Any, live: Any) -> Any:
    """Return this rank's shard of ``value`` as a DTensor if ``live`` is sharded, and otherwise ``value`` itself."""
    fits = shards.is_dtensor(live) and isinstance(value, Tensor) and value.shape == live.shape
    return shards.like(live, shards.shard_for(value, live)) if fits else value


def check_value(name: str, value: Any, live: Tensor, problems: Problems, prefix: str = "") -> None:
    """Add to ``problems`` why ``value`` cannot be copied into ``live``. ``prefix`` goes before the name."""
    subject = f"{prefix}{name!r}"
    if not isinstance(value, Tensor):
        problems.add(CheckpointMismatch, name, f"{subject} was saved as a {type(value).__name__}, not a tensor")
    elif problem := storage_problem(shard := shards.local(live)):
        problems.add(InvalidTensor, name, f"{name!r} has saved values, but here it {problem}")
    elif value.shape != live.shape:
        shapes = f"was saved with shape {tuple(value.shape)}, but has {tuple(live.shape)} here"
        hint = "was the layer transposed?" if value.shape[::-1] == live.shape else "is it another model's?"
        problems.add(ShapeMismatch if value.ndim == live.ndim else ParameterRank, name, f"{subject} {shapes}; {hint}")
    elif problem := shards.placement_problem(value, live):
        problems.add(DeviceMismatch, name, f"{subject} {problem}")
    elif _dtype_category(value) != _dtype_category(live):
        problems.add(InvalidTensor, name, f"{subject} was saved as {value.dtype}, which cannot stand for {live.dtype}")
    elif (
        value.dtype != live.dtype
        and not any(_dtype_category(live))
        and not torch.equal(shards.local(value).to(live.dtype).to(value.dtype), shards.local(value))
    ):
        problems.add(InvalidTensor, name, f"{subject} was saved with values that {live.dtype} cannot hold")
    elif 0 in shard.stride() and any(
        not step and size > 1 for step, size in zip(shard.stride(), shard.shape, strict=True)
    ):
        problems.add(InvalidTensor, name, f"{name!r} has elements that share memory; clone it")


def copy_into(live: Tensor, value: Tensor) -> None:
    """Copy ``value``, or this rank's shard of it, into ``live``, which may be an inference tensor."""
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        shards.overwrite(live, shards.shard_for(value, live))


def same_bits(a: Any, b: Any) -> bool:
    """Return whether two tensors match bit for bit, or two plain numbers (or ``None``) in type and value."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and isinstance(a, int | float | None) and a == b
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return tie_key(a) == tie_key(b) or torch.equal(*(shards.local(t).reshape(-1).view(torch.uint8) for t in (a, b)))


def _dtype_category(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()


def _identity_or_none(value: Any) -> Hashable:
    return tie_key(value) if isinstance(value, Tensor) else None


def _has_no_values(value: Any) -> bool:
    return isinstance(value, Tensor) and is_lazy_or_meta(value)


def _without_wrappers(key: str, wrappers: set[str]) -> str:
    parts = key.split(".")
    return ".".join(part for index, part in enumerate(parts) if ".".join(parts[: index + 1]) not in wrappers)


def _first_few(keys: list[str]) -> str:
    more = f" and {len(keys) - 8} more" if len(keys) > 8 else ""
    return ", ".join(map(repr, keys[:8])) + more
