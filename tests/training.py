"""A small run with all that a checkpoint must carry: ties, buffers, dropout, idle parameters and a schedule."""

import random

import numpy as np
import torch
from harness import bits
from torch import nn

import fusestep


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.frozen = nn.Parameter(torch.randn(6), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return self.last(nn.functional.dropout(self.norm(self.first(x)), 0.2, self.training).tanh()) + self.frozen


class ComplexNet(nn.Linear):
    def __init__(self, dtype):
        super().__init__(6, 6, dtype=dtype)


@fusestep.rule(state=["momentum"])
def signum(param, grad, momentum, *, lr, beta=0.9):
    momentum = beta * momentum + (1 - beta) * grad
    return param - lr * momentum.sign(), momentum


GUARD = {"max_grad_norm": 1.0, "loss_scale": "dynamic"}
OURS = {
    "SGD": lambda params: fusestep.SGD(params, lr=0.05, momentum=0.9, dampening=0.1, **GUARD),
    "Adam": lambda params: fusestep.Adam(params, lr=0.01, amsgrad=True, **GUARD),
    "AdamW": lambda params: fusestep.AdamW(params, lr=0.01, **GUARD),
    "RMSprop": lambda params: fusestep.RMSprop(params, momentum=0.5, centered=True, **GUARD),
    "Adagrad": lambda params: fusestep.Adagrad(params, lr_decay=0.1, **GUARD),
    "Lion": lambda params: fusestep.Lion(params, lr=0.001, **GUARD),
    "Adan": lambda params: fusestep.Adan(params, **GUARD),
    "Muon": lambda params: fusestep.Muon(params, lr=0.01, other_ranks="momentum", **GUARD),
    "signum": lambda params: fusestep.FusedOptimizer(params, signum, lr=0.001, **GUARD),
}


def narrowed(build, **storage):
    """Wrap one of ``OURS`` so that its one group has these storage options, such as ``state_dtype``."""
    return lambda params: build([{"params": params, **storage}])


class Training:
    """A seeded model, optimizer and scheduler. ``parts`` holds them as the arguments of ``save`` and ``load``."""

    def __init__(self, optimizer=OURS["AdamW"], dtype=torch.float32, device="cpu", seed=0):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        self.model = ComplexNet(dtype).to(device) if dtype.is_complex else Net().to(device, dtype)
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.like = {"dtype": dtype, "device": device}

    def backward(self):
        x = torch.randn(8, 6, **self.like) * (1 + random.random() + np.random.rand())
        loss = self.model(x).abs().float().square().mean() / 64
        getattr(self.optimizer, "scale", lambda loss: loss)(loss).backward()

    def run(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        return frozen([part.state_dict() for part in self.parts.values()])


def frozen(value):
    """Return a snapshot of nested tensors that compares equal only if every bit, dtype and shape does."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), bits(value)
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return [frozen(item) for item in value] if isinstance(value, list | tuple) else value


def mutate(value, rng, replacements):
    """Replace or delete one value, at any depth of a JSON document."""
    while True:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8):
            break
        value = value[key]
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(replacements)
