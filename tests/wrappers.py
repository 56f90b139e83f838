"""Optimizers that wrap another one, as other libraries and users write them."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch


def lookahead(optimizer, **options):
    """timm's ``Lookahead``. Its file is run alone, because importing timm needs torchvision."""
    if (timm := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    return runpy.run_path(str(Path(timm.origin).parent / "optim" / "lookahead.py"))["Lookahead"](optimizer, **options)


class Forwarding(torch.optim.Optimizer):
    """Forwards every read of an attribute to the optimizer inside, and keeps every write for itself."""

    def __init__(self, optimizer):
        self.inner = optimizer

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        return self.inner.step(closure)
