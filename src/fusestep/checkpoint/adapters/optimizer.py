"""Read a live optimizer's state under its model's names, and rearrange a saved state dict to fit its groups."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compat.optimizer import state_dict_hooks
from fusestep.checkpoint import names
from fusestep.checkpoint.adapters import wrappers
from fusestep.checkpoint.adapters.model import LiveModel, same_bits
from fusestep.checkpoint.contents import WRAPPERS_KEY, Contents, is_optimizer_state, put_back, set_aside, tie_key
from fusestep.errors import AliasPlacement, CheckpointMismatch, GroupMismatch, UnsupportedContent
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.state.export import without_templates
from fusestep.optim.state.matching import match, saved_names, strict_names, unknown_name
from fusestep.optim.wrappers import layers_of, unwrap

#: The state key under which ``fit`` passes a parameter's saved shape to ``TorchOptimizerLoad``, which removes it.
SHAPE_KEY = "fusestep.shape"
_NEEDS_MODEL = "its states are in the order of the model, which need not be the optimizer's; pass the model too"


class LiveOptimizer:
    """An optimizer, fusestep's or any other, with its parameters named after the model's.

    ``layers`` are its wrappers, outermost first, and then the optimizer inside them. Under ZeRO, they are those of this
    rank's own optimizer. ``core`` is the last, and ``optimizer`` the one that loads the state dict: also the last, but
    see ``_choose_loader``. ``groups`` are copies of its parameter groups. Given a model, their ``param_names`` are the
    model's names.
    """

    def __init__(self, optimizer: Optimizer, model: LiveModel | None) -> None:
        layers = layers_of(optimizer)
        self._zero = unwrap(optimizer).zero
        first = 0 if self._zero is None else layers.index(self._zero) + 1
        self._around_zero = layers[:first]
        self.layers: list[Optimizer] = [*(a for a, b in pairwise(layers[first:]) if not _is_proxy(a, b)), layers[-1]]
        self.optimizer = self.core = self.layers[-1]
        if self._zero is not None:
            _copy_options(self._zero, self.layers[0])
        #: Whether other ranks have an optimizer for other parameters.
        self.is_partitioned = self._zero is not None or getattr(self.core, "_process_group", None) is not None
        #: A saved name that nothing here has, if ``fit`` matched the state by position for that reason.
        self.unknown_name: str | None = None
        self._model = model
        self.groups = [dict(group) for group in self.core.param_groups]
        #: The optimizer's parameters that the model does not have, by name.
        self.outside: dict[str, Tensor] = {}
        for group in self.groups if model else ():
            assert model is not None
            given_names = group.get("param_names") or [None] * len(group["params"])
            group["param_names"] = [
                model.name_of(param) or self._outside_name(param, name, model)
                for param, name in zip(group["params"], given_names, strict=False)
            ]

    @property
    def is_fused(self) -> bool:
        return isinstance(self.core, FusedOptimizer)

    def _outside_name(self, param: Tensor, name: str | None, model: LiveModel) -> str:
        """Record a parameter that the model lacks in ``outside``, and return the unique name that it gets."""
        name = name or f"outside parameter {len(self.outside)}"
        while name in model.entries or self.outside.setdefault(name, param) is not param:
            name += "'"
        return name

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict to save, with the model's names as ``param_names`` if there is a model."""
        with without_templates():
            saved: dict[str, Any] = self.object_state()
        if not is_optimizer_state(saved):
            raise UnsupportedContent("the optimizer's state dict does not have torch's layout; pass it in `objects`")
        if self._model is None:
            return saved
        pairs = zip(saved["param_groups"], self.groups, strict=True)
        return {**saved, "param_groups": [{**group, "param_names": live["param_names"]} for group, live in pairs]}

    def object_state(self, warn: bool = True) -> Any:
        """Return the core's state dict with all that the wrappers hold. With ``warn``, warn of whatever it omits."""
        saved = self.core.state_dict()
        if not is_optimizer_state(saved):
            return self.layers[0].state_dict() if len(self.layers) > 1 else saved
        saved = wrappers.with_wrappers(self.layers, set_aside(saved))
        if warn:
            wrappers.warn_of_omissions(self.layers, self._around_zero, saved)
        return saved

    def shapes(self, saved: Mapping[str, Any]) -> dict[Hashable, list[int]]:
        """Return, by id, the shapes of the parameters that have state in ``saved``, this optimizer's state dict."""
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        pairs = zip(keys, (param for group in self.groups for param in group["params"]), strict=False)
        state = wrappers.without_wrappers(saved)["state"]
        return {key: list(param.shape) for key, param in pairs if state.get(key) and not is_lazy_or_meta(param)}

    def fit(self, contents: Contents) -> dict[str, Any]:
        """Return the saved state dict, rearranged for the groups and the ties of the live parameters."""
        assert contents.optimizer is not None
        saved = contents.optimizer
        self._choose_loader(saved, contents.kinds.get("optimizer"))
        if contents.shapes and not self.is_fused:
            shapes = {key: {SHAPE_KEY: torch.tensor(shape, device="cpu")} for key, shape in contents.shapes.items()}
            saved = {**saved, "state": {key: {**entry, **shapes.get(key, {})} for key, entry in saved["state"].items()}}
        file_names = [name for group in saved["param_groups"] for name in saved_names(group)]
        live_names = [name for group in self.core.param_groups for name in group.get("param_names", ())]
        if contents.model is None and live_names:  # with no saved model, match by the optimizer's own names
            self.groups = [dict(group) for group in self.core.param_groups]
        elif self._model is None and names.are_positional(file_names) and not set(file_names) <= set(live_names):
            if contents.grouping == "any":
                raise CheckpointMismatch(_NEEDS_MODEL)
            saved = _with_groups(saved, [_without_names(group) for group in saved["param_groups"]])
        elif self._model is not None and len(file_names) == sum(
            len(group["params"]) for group in saved["param_groups"]
        ):
            saved = self._across_ties(saved, contents.model or {}, self._model)
        if contents.grouping != "saved" and len(saved["param_groups"]) == 1:
            return self._regrouped(self._unflattened(saved) if contents.grouping == "flat" else saved)
        return saved if self._model and contents.model is not None else self._by_position_if_renamed(saved)

    def _choose_loader(self, saved: Mapping[str, Any], saved_by: str | None) -> None:
        """Have the outermost wrapper load a state dict that may be its own, rather than the core's.

        Such a one comes from ``torch.save`` or from an earlier release, and so lacks ``WRAPPERS_KEY``. Those releases
        took the first layer without an attribute ``optimizer`` for the core, and ``saved_by`` is its name.
        """
        shares_state = getattr(self.layers[0], "state", None) is self.layers[-1].state  # so it saved the core's
        if WRAPPERS_KEY in saved or shares_state or any("rule" in group for group in saved["param_groups"]):
            return
        old_core = next((layer for layer in self.layers if not hasattr(layer, "optimizer")), self.layers[-1])
        if old_core is self.layers[-1] or saved_by in (None, type(old_core).__name__):
            self.optimizer, self.core = self.layers[0], old_core

    def _by_position_if_renamed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Drop the saved names if there is state for one that no parameter here has, since torch would ignore them."""
        groups = saved["param_groups"]
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.groups]:
            return saved
        if (name := unknown_name(self.groups, groups)) is None:
            return saved
        owners = match(self.groups, groups)
        if all(any(owner.param is not None for owner in owners[key]) for key in owners.keys() & saved["state"].keys()):
            return saved
        self.unknown_name = name
        return _with_groups(saved, [_without_names(group) for group in groups])

    def after_load(self) -> None:
        """Copy the loaded options to the groups of the ZeRO wrapper, if any, which would overwrite them otherwise."""
        if self._zero is not None:
            _copy_options(self.layers[0], self._zero)

    def check(self, saved: dict[str, Any]) -> None:
        """Raise if loading ``saved`` would fail.

        Only a fusestep optimizer can tell in advance, and only if no hook would change the state dict first.
        """
        if isinstance(self.core, FusedOptimizer) and not state_dict_hooks(self.core, "load_state_dict_pre"):
            with self.using_model_names():
                self.core.check_state_dict(put_back(wrappers.without_wrappers(saved)))

    @contextlib.contextmanager
    def using_model_names(self) -> Iterator[None]:
        """Give the live groups the names in ``groups`` during the block, for matching state and for error messages."""
        pairs = [pair for pair in zip(self.core.param_groups, self.groups, strict=True) if "param_names" in pair[1]]
        originals = [group.get("param_names") for group, _ in pairs]
        try:
            for group, named_group in pairs:
                group["param_names"] = named_group["param_names"]
            with strict_names():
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
        state = {ids.setdefault(key, len(ids)): entry for key, entry in state.items()}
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


def _is_proxy(wrapper: Optimizer, inner: Optimizer) -> bool:
    """Return whether the wrapper only poses as the optimizer inside it, by subclassing it, as Lightning's do."""
    return type(inner) in type(wrapper).__mro__[1:] and "param_groups" not in vars(wrapper)


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for source_group, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update({key: value for key, value in source_group.items() if key not in ("params", "param_names")})


def _with_groups(saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    return {**saved, "param_groups": groups}


def _without_names(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"}


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a is b or (a.keys() == b.keys() and all(_same_state(a[key], b[key]) for key in a))
    return same_bits(a, b)
