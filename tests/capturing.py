"""Run a training step with and without ``capture``, and compare all that it leaves behind."""

import random
import warnings

import numpy as np
import torch
from torch import nn
from training import frozen

import fusestep


class Bench:
    """A model and an optimizer. A test defines ``step`` and a ``drive`` that calls it, and both run twice."""

    def __init__(self, place, model=None, optimizer=None, **options):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.place = place
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
        self.model = (model() if model else nn.Sequential(*layers)).to(place)
        options = {"lr": 0.01, "max_grad_norm": 1.0} | options
        self.opt = optimizer() if optimizer else fusestep.AdamW(self.model.parameters(), **options)

    def x(self, rows=5):
        return torch.randn(rows, 6, device=self.place)

    def state(self):
        grads = [param.grad for param in self.model.parameters()]
        return frozen([self.model.state_dict(), self.opt.state_dict(), grads, self.x(), torch.rand(1)])


def train_on(opt, loss):
    opt.zero_grad()
    opt.scale(loss).backward()
    opt.step()
    return loss


def plain_step(bench):
    model, opt = bench.model, bench.opt
    return lambda x: train_on(opt, model(x).square().mean())


def repeat(bench, step):
    return [step(bench.x()) for _ in range(8)]


def compare(place, define=plain_step, drive=repeat, warns=None, capture=None, **options):
    """Returns the captured step's statistics."""
    outcomes = []
    for captured in (False, True):
        bench = Bench(place, **options)
        step = define(bench)
        step = fusestep.capture(bench.model, bench.opt, **(capture or {}))(step) if captured else step
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fusestep.FusestepWarning)
            results = drive(bench, step)
        outcomes.append((frozen(results), bench.state()))
    messages = [str(warning.message) for warning in caught if warning.category is fusestep.FusestepWarning]
    assert len(messages) == bool(warns) and all(warns in message for message in messages), messages
    assert outcomes[1] == outcomes[0]
    return step.stats
