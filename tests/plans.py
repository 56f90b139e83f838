"""A small run under any memory plan, to compare bit for bit with the same run under the ordinary step."""

import pytest
import torch
from harness import bits
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep

IN_BACKWARD, STATE, ALL = {"in_backward": True}, {"offload": "state"}, {"offload": "all"}
PLANS = [IN_BACKWARD, STATE, ALL, IN_BACKWARD | STATE, IN_BACKWARD | ALL]
EIGHT_BIT = {"state_dtype": torch.int8, "master_weights": "stochastic"}


def over(plans):
    return pytest.mark.parametrize(
        "plan", plans, ids=lambda plan: "+".join(v if k == "offload" else k for k, v in plan.items())
    )


every_plan = over(PLANS)


def clipping(plan, norm=0.05):
    """The clipping that a plan allows."""
    return {"max_tensor_norm" if plan.get("in_backward") else "max_grad_norm": norm}


class Net(nn.Module):
    """Its head is tied to its embedding, one block runs twice, and two parameters get no gradient."""

    def __init__(self, width=16, reentrant=None):
        super().__init__()
        self.embedding = nn.Embedding(53, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 24), nn.Tanh(), nn.Linear(24, width)) for _ in range(3)
        )
        self.head = nn.Linear(width, 53, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))
        self.reentrant, self.order = reentrant, [0, 1, 2, 1]

    def forward(self, tokens):
        x = self.embedding(tokens) + self.frozen
        for index in self.order:
            x = x + self._run(self.blocks[index], x)
        return self._run(self.head, x).float().logsumexp(-1).mean()

    def _run(self, module, x):
        return module(x) if self.reentrant is None else checkpoint(module, x, use_reentrant=self.reentrant)


class Run:
    def __init__(self, build=fusestep.AdamW, device="cpu", dtype=torch.float32, reentrant=None, width=16, **options):
        torch.manual_seed(0)
        self.model, self.device = Net(width, reentrant).to(device, dtype), device
        takes_model = getattr(build, "__name__", "") == "for_model"
        self.opt = build(self.model if takes_model else self.model.named_parameters(), **options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.opt, 1, 0.9)
        self.parts = {"model": self.model, "optimizer": self.opt, "scheduler": self.scheduler}

    def loss(self, part=0):
        generator = torch.Generator().manual_seed(100 * self.scheduler.last_epoch + part)
        # No token repeats, so a GPU adds up the embedding's gradient in a fixed order.
        return self.model(torch.randperm(53, generator=generator)[:12].to(self.device, non_blocking=True))

    def backward(self, parts=1):
        with self.opt.accumulating():
            for part in range(1, parts):
                self.opt.scale(self.loss(part)).backward()
        self.opt.scale(self.loss()).backward()

    def finish(self):
        self.opt.step()
        self.scheduler.step()
        self.opt.zero_grad()

    def train(self, steps=3, parts=1):
        for _ in range(steps):
            self.backward(parts)
            self.finish()
        return self

    def weights(self):
        return {name: bits(param) for name, param in self.model.named_parameters()}

    def result(self):
        """The bits of the weights, of all state that has stepped, and of the guard's results."""
        states = {name: self.opt.state.get(param, {}) for name, param in self.model.named_parameters()}
        stepped = {name: {k: bits(v) for k, v in state.items()} for name, state in states.items() if state.get("step")}
        norm = self.opt.grad_norm
        return self.weights(), stepped, self.opt.step_count, None if norm is None else bits(norm)
