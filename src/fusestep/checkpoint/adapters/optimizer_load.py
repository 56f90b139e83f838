"""Load a state dict into a live optimizer and its wrappers, in a way that can be undone."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from fusestep._compat.optimizer import state_dict_hooks
from fusestep.checkpoint import files, tree
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.torch_optimizer import TorchOptimizerLoad
from fusestep.checkpoint.adapters.wrappers import Links, WrappersLoad, without_wrappers
from fusestep.checkpoint.contents import put_back
from fusestep.errors import FusestepWarning
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.state.matching import warn_of_unknown_name


def _runs_foreign_code(live: LiveOptimizer) -> bool:
    """Return whether a load shows the state dict to code that is not fusestep's: a loader, a wrapper or a hook."""
    is_ours = getattr(live.optimizer.load_state_dict, "__func__", None) is FusedOptimizer.load_state_dict
    return not is_ours or len(live.layers) > 1 or bool(state_dict_hooks(live.core, "load_state_dict_pre"))


class OptimizerLoad:
    """One load of ``saved``, a result of ``live.fit``. The constructor checks what it can and changes nothing.

    ``saved_by`` names the class that saved the state, if that is known.
    """

    def __init__(self, saved: dict[str, Any], live: LiveOptimizer, saved_by: str | None) -> None:
        self._live = live
        if files.has_read_only_map() and _runs_foreign_code(live):
            saved = tree.host_copy(saved)  # that code may write to its tensors
        self._core_dict = without_wrappers(saved)
        self._torch_load = None if live.is_fused else TorchOptimizerLoad(self._core_dict, live, saved_by)
        self._wrappers = WrappersLoad(saved, live.layers, live.groups) if live.optimizer is live.layers[-1] else None
        warn_of_unknown_name(live.unknown_name)

    def apply(self, on_failure: Callable[..., Any]) -> None:
        """Change the optimizer, and register with ``on_failure`` the calls that change it back."""
        live, innermost = self._live, self._live.layers[-1]
        links, old_state = Links(live.layers), innermost.state
        on_failure(links.restore)
        if isinstance(innermost, FusedOptimizer):
            on_failure(innermost._guard.restore, innermost._guard.saved_fields())
        if self._torch_load:
            self._torch_load.apply()
        else:
            with live.using_model_names():
                live.optimizer.load_state_dict(put_back(self._core_dict))
        if self._wrappers is None and innermost.state is old_state is not getattr(live.layers[0], "state", None):
            warnings.warn(
                f"the checkpoint has only the state of the wrapper {type(live.optimizer).__name__}, and none for the "
                f"{type(innermost).__name__} inside it, so the run will not continue bit for bit",
                FusestepWarning,
                stacklevel=2,
            )
        if len(live.layers) > 1:
            links.relink()
        if self._wrappers is not None:
            self._wrappers.apply(self._core_dict, on_failure)
