"""Read a live optimizer's state under its model's names, and rearrange a saved state dict to fit its groups."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compat.optimizer import state_dict_hooks
from fusestep.checkpoint import names
from fusestep.checkpoint.adapters.model import LiveModel, same_bits
from fusestep.checkpoint.contents import Contents, is_optimizer_state, tie_key
from fusestep.errors import AliasPlacement, CheckpointMismatch, GroupMismatch, UnsupportedContent
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.state.export import without_templates
from fusestep.optim.state.matching import saved_names
from fusestep.optim.wrappers import unwrap

#: The state key under which ``fit`` passes a parameter's saved shape to ``TorchOptimizerLoad``, which removes it.
SHAPE_KEY = "fusestep.shape"
_NEEDS_MODEL = "its states are in the order of the model, which need not be the optimizer's; pass the model too"


class LiveOptimizer:
    """An optimizer, fusestep's or any other, with its parameters named after the model's.

    ``core`` is the optimizer inside any wrappers. ``optimizer`` is the one whose ``state_dict`` and ``load_state_dict``
    are called: the outermost wrapper, except under ZeRO, where it is this rank's ``core``. ``groups`` are copies of its
    parameter groups. Given a model, their ``param_names`` are the model's names.
    """

    def __init__(self, optimizer: Optimizer, model: LiveModel | None) -> None:
        self.optimizer = optimizer
        self.core: Optimizer
        self.core, self._zero = unwrap(optimizer)
        if self._zero is not None:
            self.optimizer = optimizer = self.core
            _copy_options(self._zero, optimizer)
        self.is_fused = isinstance(self.core, FusedOptimizer)
        #: Whether other ranks have an optimizer for other parameters.
        self.is_partitioned = self._zero is not None or getattr(self.core, "_process_group", None) is not None
        self._model = model
        self.groups = [dict(group) for group in optimizer.param_groups]
        #: The optimizer's parameters that the model does not have, by name.
        self.outside: dict[str, Tensor] = {}
        for group in self.groups if model else ():
            assert model is not None
            given_names = group.get("param_names") or [None] * len(group["params"])
            group["param_names"] = [
                model.name_of(param) or self._outside_name(param, name, model)
                for param, name in zip(group["params"], given_names, strict=False)
            ]

    def _outside_name(self, param: Tensor, name: str | None, model: LiveModel) -> str:
        """Record a parameter that the model lacks in ``outside``, and return the unique name that it gets."""
        name = name or f"outside parameter {len(self.outside)}"
        while name in model.entries or self.outside.setdefault(name, param) is not param:
            name += "'"
        return name

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict to save, with the model's names as ``param_names`` if there is a model."""
        with without_templates():
            saved = self.optimizer.state_dict()
        if not is_optimizer_state(saved):
            raise UnsupportedContent("the optimizer's state dict does not have torch's layout; pass it in `objects`")
        if self._model is None:
            return saved
        pairs = zip(saved["param_groups"], self.groups, strict=True)
        return {**saved, "param_groups": [{**group, "param_names": live["param_names"]} for group, live in pairs]}

    def shapes(self, saved: Mapping[str, Any]) -> dict[Hashable, list[int]]:
        """Return, by id, the shapes of the parameters that have state in ``saved``, this optimizer's state dict."""
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        pairs = zip(keys, (param for group in self.groups for param in group["params"]), strict=False)
        return {
            key: list(param.shape) for key, param in pairs if saved["state"].get(key) and not is_lazy_or_meta(param)
        }

    def fit(self, contents: Contents) -> dict[str, Any]:
        """Return the saved state dict, rearranged for the groups and the ties of the live parameters."""
        assert contents.optimizer is not None
        saved = contents.optimizer
        if contents.shapes and not self.is_fused:
            shapes = {key: {SHAPE_KEY: torch.tensor(shape, device="cpu")} for key, shape in contents.shapes.items()}
            saved = {**saved, "state": {key: {**entry, **shapes.get(key, {})} for key, entry in saved["state"].items()}}
        file_names = [name for group in saved["param_groups"] for name in saved_names(group)]
        live_names = [name for group in self.optimizer.param_groups for name in group.get("param_names", ())]
        if contents.model is None and live_names:  # with no saved model, match by the optimizer's own names
            self.groups = [dict(group) for group in self.optimizer.param_groups]
        elif self._model is None and names.are_positional(file_names) and not set(file_names) <= set(live_names):
            if contents.grouping == "any":
                raise CheckpointMismatch(_NEEDS_MODEL)
            saved = _with_groups(saved, [_without_names(group) for group in saved["param_groups"]])
        elif self._model is not None and len(file_names) == sum(
            len(group["params"]) for group in saved["param_groups"]
        ):
            saved = self._across_ties(saved, contents.model or {}, self._model)
        if contents.grouping == "saved" or len(saved["param_groups"]) != 1:
            return saved
        return self._regrouped(self._unflattened(saved) if contents.grouping == "flat" else saved)

    def after_load(self) -> None:
        """Copy the loaded options to the groups of the ZeRO wrapper, if any, which would overwrite them otherwise."""
        if self._zero is not None:
            _copy_options(self.core, self._zero)

    def check(self, saved: dict[str, Any]) -> None:
        """Raise if loading ``saved`` would fail.

        Only a fusestep optimizer can tell in advance, and only if no hook would change the state dict first.
        """
        if isinstance(self.core, FusedOptimizer) and not state_dict_hooks(self.core, "load_state_dict_pre"):
            with self.using_model_names():
                self.core.check_state_dict(saved)

    @contextlib.contextmanager
    def using_model_names(self) -> Iterator[None]:
        """Give the live groups the names in ``groups`` during the block, for matching state and for error messages."""
        pairs = [pair for pair in zip(self.core.param_groups, self.groups, strict=True) if "param_names" in pair[1]]
        originals = [group.get("param_names") for group, _ in pairs]
        try:
            for group, named_group in pairs:
                group["param_names"] = named_group["param_names"]
            yield
        finally:
            for (group, _), original in zip(pairs, originals, strict=True):
                group["param_names"] = original
                if original is None:
                    del group["param_names"]

    def _across_ties(self, saved: dict[str, Any], weights: Mapping[str, Any], model: LiveModel) -> dict[str, Any]:
        """Return ``saved`` adjusted for weights that are tied only in the checkpoint, or only in the live model.

        A state goes to each live parameter that has one of its weight's saved names. Two states that meet in one live
        parameter must be equal.
        """
        ties: dict[Hashable, list[str]] = defaultdict(list)
        for name, weight in weights.items():
            if isinstance(weight, Tensor):
                ties[tie_key(weight)].append(name)
        tie_of = {name: tie for tie in ties.values() for name in tie}
        trained = {name for group in self.groups for name in group["param_names"]}
        file_names = {name for group in saved["param_groups"] for name in saved_names(group)}
        claims: dict[str, tuple[Hashable, str]] = {}
        groups, dropped = [], set()
        for group in saved["param_groups"]:
            groups.append(fitted := {**group, "params": [], "param_names": []})
            for key, name in zip(group["params"], saved_names(group), strict=True):
                aliases = [name, *(alias for alias in tie_of.get(name, ()) if alias not in file_names)]
                live_names = [model.name_of(model.entries.get(alias)) for alias in aliases]
                for target in dict.fromkeys(t for t in live_names if t is not None and t in trained) or [name]:
                    # A name repeats where two parameters share their memory. Those are matched in order.
                    if target not in claims or claims[target][1] == name:
                        claims[target] = key, name
                        fitted["params"].append(key)
                        fitted["param_names"].append(target)
                    elif not _same_state(saved["state"].get(key, {}), saved["state"].get(claims[target][0], {})):
                        raise AliasPlacement(
                            f"{name!r} is tied with {claims[target][1]!r} here, but they were saved with different "
                            "states; untie them",
                            parameters=[name],
                        )
                    else:
                        dropped.add(key)
        dropped -= {key for group in groups for key in group["params"]}
        state = {key: entry for key, entry in saved["state"].items() if key not in dropped}
        # Renumber the ids: an id that is itself a name would take precedence over the ``param_names`` just set.
        ids = {key: i for i, key in enumerate(dict.fromkeys(key for group in groups for key in group["params"]))}
        for group in groups:
            group["params"] = [ids[key] for key in group["params"]]
        state = {ids.get(key, f"id {key}"): entry for key, entry in state.items()}
        return {**saved, "state": state, "param_groups": groups}

    def _regrouped(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Split the one saved group into as many as the live optimizer has, each with the same options."""
        (group,) = saved["param_groups"]
        file_names = saved_names(group)
        if not file_names:  # ``_unflattened`` has put the state in the order of the live parameters
            group_indices = [index for index, live in enumerate(self.groups) for _ in live["params"]]
        elif all("param_names" in live for live in self.groups):
            group_of = {name: index for index, live in enumerate(self.groups) for name in live["param_names"]}
            group_indices = [group_of.get(name, 0) for name in file_names]
        else:
            raise CheckpointMismatch(_NEEDS_MODEL)
        groups = [dict(group) for _ in self.groups]
        for key in {"params", "param_names"} & group.keys():
            for index, fitted in enumerate(groups):
                fitted[key] = [
                    item for item, group_index in zip(group[key], group_indices, strict=False) if group_index == index
                ]
        return _with_groups(saved, groups)

    def _unflattened(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Split state that was saved as flat tensors, all parameters end to end, into one state for each."""
        params = [param for group in self.groups for param in group["params"]]
        sizes = [param.numel() for param in params]
        state: dict[int, dict[str, Any]] = {index: {} for index in range(len(params))}
        for key, value in saved["state"].get(0, {}).items():
            flat = isinstance(value, Tensor) and value.ndim == 1
            if flat and len(value) != sum(sizes):
                raise GroupMismatch(
                    f"its optimizer has state for {len(value):,} elements, but the optimizer here has "
                    f"{sum(sizes):,}; give it the parameters that OA's was given, in the same order"
                )
            for index, piece in enumerate(value.split(sizes) if flat else [value] * len(params)):
                state[index][key] = piece.view(params[index].shape) if flat else piece
        return {"state": state, "param_groups": [{**_without_names(saved["param_groups"][0]), "params": list(state)}]}


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for source_group, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update({key: value for key, value in source_group.items() if key not in ("params", "param_names")})


def _with_groups(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    return {**saved, "param_groups": groups}


def _without_names(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"}


def _same_state(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return a is b or (a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a))
