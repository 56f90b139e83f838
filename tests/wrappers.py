"""Optimizers that wrap another one, as other libraries and users write them."""

import collections

import pytest
import torch

from fusestep.cli.bench import peers


def lookahead(optimizer, **options):
    """timm's ``Lookahead``."""
    if not peers.is_installed("timm"):
        pytest.skip("needs timm")
    return peers.load("timm.optim.lookahead.Lookahead")(optimizer, **options)


class Forwarding(torch.optim.Optimizer):
    """Forwards every read of an attribute to the optimizer inside, and keeps every write for itself."""

    def __init__(self, optimizer):
        self.inner = optimizer

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        return self.inner.step(closure)


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization in its common form, whose state dict omits the inner optimizer's state."""

    def __init__(self, params, build, rho=0.05):
        super().__init__(params, {"rho": rho})
        self.base_optimizer = build(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    @torch.no_grad()
    def step(self, closure):
        pairs = [(p, group["rho"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for param, rho in pairs:
            self.keep(param, param.clone())
            param.add_(param.grad.sign(), alpha=rho)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for param, _ in pairs:
            param.copy_(self.kept(param))
        self.base_optimizer.step()

    def keep(self, param, value):
        self.state[param]["old_p"] = value

    def kept(self, param):
        return self.state[param]["old_p"]

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


class SharingSAM(SAM):
    """Shares ``state`` too. It keeps the weights under one key, as torch needs a new parameter's state to be empty."""

    def __init__(self, params, build, rho=0.05):
        super().__init__(params, build, rho)
        self.state = self.base_optimizer.state

    def keep(self, param, value):
        self.state.setdefault("old", {})[self._position(param)] = value

    def kept(self, param):
        return self.state["old"][self._position(param)]

    def _position(self, param):
        return [id(p) for group in self.param_groups for p in group["params"]].index(id(param))

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.state = self.state


class FastAndSlow(torch.optim.Optimizer):
    """A Lookahead with slow weights in its own ``state``. Its state dict keys them by address, and does not load."""

    def __init__(self, optimizer, k=2):
        self.optimizer, self.k = optimizer, k
        self.param_groups, self.defaults, self.fast_state = optimizer.param_groups, optimizer.defaults, optimizer.state
        self.state = collections.defaultdict(dict)
        self._steps = 0

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure=None):
        self.optimizer.step(closure)
        self._steps += 1
        for param in (p for group in self.param_groups for p in group["params"] if self._steps % self.k == 0):
            slow = self.state[param].setdefault("slow", param.to(torch.float32, copy=True))
            param.copy_(slow.lerp_(param.float(), 0.5))

    def state_dict(self):
        fast, slow = self.optimizer.state_dict(), {id(param): entry for param, entry in self.state.items()}
        return {"fast_state": fast["state"], "slow_state": slow, "param_groups": fast["param_groups"]}

    def load_state_dict(self, state_dict):
        super().load_state_dict({"state": state_dict["slow_state"], "param_groups": state_dict["param_groups"]})


class Noisy(Forwarding):
    """Adds noise from a generator that only its state dict reveals: beside the inner one's keys, or around them."""

    def __init__(self, optimizer, nested=False):
        super().__init__(optimizer)
        self.nested, self.generator = nested, torch.Generator().manual_seed(torch.initial_seed())

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        self.param_groups[0]["params"][0].add_(torch.randn((), generator=self.generator).item() / 10)

    def state_dict(self):
        inner = self.inner.state_dict()
        return {**({"inner": inner} if self.nested else inner), "noise": self.generator.get_state()}

    def load_state_dict(self, state_dict):
        state_dict = dict(state_dict)
        self.generator.set_state(state_dict.pop("noise"))
        self.inner.load_state_dict(state_dict["inner"] if self.nested else state_dict)
