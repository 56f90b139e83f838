"""Find the optimizers of other libraries, if those are installed."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_TIMM_OPTIM = "_timm_optim"


def is_installed(path: str) -> bool:
    """Return whether the package of a class such as ``"prodigyopt.Prodigy"`` is installed."""
    return importlib.util.find_spec(path.partition(".")[0]) is not None


def load(path: str) -> Any:
    """Import a class by its dotted path. timm's are loaded without the rest of timm, which needs torchvision."""
    if path.startswith("timm.optim."):
        if _TIMM_OPTIM not in sys.modules:
            spec = importlib.util.find_spec("timm")
            assert spec is not None and spec.origin is not None
            sys.modules[_TIMM_OPTIM] = package = ModuleType(_TIMM_OPTIM)
            package.__path__ = [str(Path(spec.origin).parent / "optim")]
        path = path.replace("timm.optim", _TIMM_OPTIM)
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)
