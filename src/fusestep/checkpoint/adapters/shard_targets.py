"""Work out which tensors, or shards of them, this rank must read from a checkpoint folder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.adapters import objects
from fusestep.checkpoint.adapters.model import LiveModel
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.run import Run, labeled_states
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.partition import HeldNames
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.options import rule_of
from fusestep.optim.state.matching import match, saved_names
from fusestep.optim.state.restore import unpack
from fusestep.rules.state_keys import CODES, MASTER_KEYS
from fusestep.sharding import shards


class ShardTargets:
    """The live tensor that each saved tensor will be loaded into, found before any values are read.

    ``pair`` takes contents whose tensors are on the meta device, and matches them as the later load will. ``allocate``
    then gives the folder's reader a buffer for each tensor that is needed.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._model = None if run.model is None else LiveModel(run.model)
        self._optimizer = None if run.optimizer is None else LiveOptimizer(run.optimizer, self._model)
        self._live: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()

    @property
    def names(self) -> HeldNames:
        """The names of the tensors and the optimized parameters that this rank holds."""
        groups = self._optimizer.groups if self._optimizer else ()
        trained = frozenset(name for group in groups for name in group.get("param_names", ()))
        return HeldNames(frozenset(self._model.entries if self._model else ()), trained)

    def pair(self, meta_contents: Contents) -> None:
        """Record which tensors of ``meta_contents`` the load will use, and the live tensor for each."""
        meta_contents = self._model.with_live_names(meta_contents) if self._model else meta_contents
        live_tensors = (self._model.entries if self._model else {}) | (
            self._optimizer.outside if self._optimizer else {}
        )
        for part in (meta_contents.model, meta_contents.outside, meta_contents.gradients):
            for name in live_tensors.keys() & (part or {}).keys():
                self._pair((part or {})[name], live_tensors[name])
        reduced = self._reduced_keys()
        for entry, param in self._states_and_params(meta_contents, live_tensors):
            for key, value in entry.items():
                # 8-bit codes are read in full, since their blocks are laid out over the full tensor. So is the state of
                # rows and columns, which may be replicated even where it has its parameter's shape.
                self._pair_all(value, None if str(key).endswith(CODES) or key in reduced else param)
        saved = labeled_states(meta_contents)
        for label, obj in self._run.labeled_objects().items():
            self._pair_object(saved.get(label), obj)
        groups = meta_contents.optimizer and {
            key: value for key, value in meta_contents.optimizer.items() if key != "state"
        }
        self._pair([groups, meta_contents.extra, meta_contents.random], None)

    def allocate(self, meta: Tensor) -> Tensor | None:
        """Return a host buffer to read ``meta`` into, or ``None`` if the load will not use it.

        The buffer holds this rank's shard if the live tensor is sharded, and otherwise the full tensor.
        """
        if meta not in self._used and meta.ndim:
            return None
        live = self._live.get(meta)
        if live is None or not shards.is_dtensor(live) or live.shape != meta.shape or not shards.is_regular(live):
            return torch.zeros_like(meta, device="cpu")
        return shards.like(live, torch.zeros(shards.local(live).shape, dtype=meta.dtype, device="cpu"))

    def _reduced_keys(self) -> set[str]:
        """Return the keys of the live optimizer's state that is kept for rows, columns or a whole tensor."""
        if self._optimizer is None or not isinstance(core := self._optimizer.core, FusedOptimizer):
            return set()
        rules = {rule_of(group, core._rule, None) for group in core.param_groups}
        return {state.name for rule in rules for state in rule.state if state.shape}

    def _states_and_params(
        self, meta_contents: Contents, live_tensors: Mapping[str, Any]
    ) -> Iterator[tuple[Mapping[str, Any], Any]]:
        """Yield each saved state with its live parameter.

        If no optimizer is being loaded, yield only the masters, which a weight needs if it changes its dtype.
        """
        if meta_contents.optimizer is None:
            return
        if self._optimizer:
            fitted = self._optimizer.fit(meta_contents)
            entries, groups = unpack(fitted, len(self._optimizer.groups))
            for key, owners in match(self._optimizer.groups, groups).items():
                yield from ((entries.get(key, {}), owner.param) for owner in owners if owner.param is not None)
            return
        for group in meta_contents.optimizer["param_groups"]:
            for key, name in zip(group["params"], saved_names(group), strict=False):
                if name in live_tensors:
                    entry = meta_contents.optimizer["state"].get(key, {})
                    yield {key: entry[key] for key in MASTER_KEYS & entry.keys()}, live_tensors[name]

    def _pair_object(self, saved: Any, obj: Any) -> None:
        if isinstance(obj, torch.nn.Module) and isinstance(saved, Mapping):
            model = LiveModel(obj)
            self._pair(model.with_live_names(Contents(model=dict(saved))).model, model.entries)
        else:
            self._pair(saved, objects.state_with_templates(obj))

    def _pair_all(self, saved: Any, param: Tensor | None) -> None:
        """Pair every tensor in ``saved``, which is nested if it is a wrapper's state, with the same parameter."""
        self._pair(saved, tree.map_leaves(saved, lambda _: param))

    def _pair(self, saved: Any, live: Any) -> None:
        """Mark the tensors in ``saved`` as used, and pair each with the tensor at the same place in ``live``."""
        if isinstance(saved, Tensor):
            self._used.add(saved)
            if isinstance(live, Tensor):
                first = self._live.setdefault(saved, live)
                if not shards.placed_alike(first, live):
                    self._live[saved] = saved  # read it in full, so that each live tensor can take its own shard
        elif isinstance(saved, Mapping):
            for key, item in saved.items():
                self._pair(item, live.get(key) if isinstance(live, Mapping) else None)
        elif isinstance(saved, list | tuple):
            alike = isinstance(live, list | tuple) and len(live) == len(saved)
            for item, other in zip(saved, live if alike else [None] * len(saved), strict=True):
                self._pair(item, other)
