"""Let ``import fusestep as optim`` stand in for ``torch.optim``, and say what to do about the names that it lacks."""

from __future__ import annotations

import sys
from typing import NoReturn

import torch


def register() -> None:
    """Make imports such as ``from fusestep.lr_scheduler import StepLR`` work."""
    for name in ("lr_scheduler", "swa_utils"):
        sys.modules[f"fusestep.{name}"] = getattr(torch.optim, name)


def explain_missing(name: str) -> NoReturn:
    """Raise the error for a name that the package does not have."""
    if name not in torch.optim.__all__:
        raise AttributeError(f"module 'fusestep' has no attribute {name!r}", name=name, obj=sys.modules["fusestep"])
    reason = " Its time goes to evaluating the model, so fusing its step would gain nothing." * (name == "LBFGS")
    # ``from fusestep import ...`` would replace the message of an ``AttributeError`` with its own.
    error = ImportError if sys._getframe(1).f_code.co_name == "_handle_fromlist" else AttributeError
    raise error(f"fusestep has no {name}; use torch.optim.{name}.{reason}")
