"""Match the tensors of an adapter that peft saved with those of a live model, without importing peft.

A live model names each adapter's tensors after the adapter, as in ``lora_A.default.weight``. peft's files leave that
name out, as in ``lora_A.weight``.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import nn

#: Every name in peft's files starts with this. A model that transformers' ``add_adapter`` adapted lacks it.
_PREFIX = "base_model.model."


def by_saved_name(model: nn.Module, live_names: Iterable[str]) -> dict[str, str]:
    """Return the live name of each tensor of the model's active adapter, by the name under which peft saves it."""
    if not any(hasattr(module, "peft_config") for module in model.modules()):
        return {}
    lists = (getattr(module, "active_adapters", None) for module in model.modules())
    active = {name for names in lists if isinstance(names, list) for name in names}
    if len(active) != 1:
        return {}
    adapter = re.escape(active.pop())
    # The name is left out of a whole module that is trained, of DoRA's magnitude, and of any other adapter tensor.
    left_out = re.compile(rf"(\.modules_to_save)?\.{adapter}((?<=_vector\.{adapter})\.weight)?(?=\.|$)")
    return {
        _PREFIX + left_out.sub("", name).removeprefix(_PREFIX): name for name in live_names if left_out.search(name)
    }
