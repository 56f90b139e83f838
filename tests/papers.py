"""Optimizers that torch lacks, written plainly from their papers' formulas, to compare with."""

import math

import torch


class _Paper(torch.optim.Optimizer):
    """Calls a subclass's ``update`` for each parameter, with a state tensor for each of its ``KEYS``."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state.update({key: torch.zeros_like(param) for key in self.KEYS}, step=torch.tensor(0.0).double())
                state["step"] += 1
                tensors = [param, param.grad, *(state[key] for key in self.KEYS)]
                self.update(group, state["step"], *(torch.view_as_real(t) if t.is_complex() else t for t in tensors))


class Lion(_Paper):
    KEYS = ("exp_avg",)

    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def update(self, group, k, theta, g, m):
        b1, b2 = group["betas"]
        theta -= group["lr"] * (torch.sign(b1 * m + (1 - b1) * g) + group["weight_decay"] * theta)
        m.copy_(b2 * m + (1 - b2) * g)


class Adan(_Paper):
    KEYS = ("exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad")

    def __init__(self, params, lr, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def update(self, group, k, theta, g, m, v, n, last):
        b1, b2, b3 = (1 - beta for beta in group["betas"])  # the paper's betas weigh the new term
        if k == 1:
            last.copy_(g)
        m.copy_((1 - b1) * m + b1 * g)
        v.copy_((1 - b2) * v + b2 * (g - last))
        n.copy_((1 - b3) * n + b3 * (g + (1 - b2) * (g - last)) ** 2)
        m_hat, v_hat, n_hat = (x / (1 - (1 - b) ** k) for x, b in ((m, b1), (v, b2), (n, b3)))
        eta = group["lr"] / (n_hat.sqrt() + group["eps"])
        theta.copy_((theta - eta * (m_hat + (1 - b2) * v_hat)) / (1 + group["weight_decay"] * group["lr"]))
        last.copy_(g)


class AdEMAMix(_Paper):
    KEYS = ("exp_avg_fast", "exp_avg_slow", "exp_avg_sq")

    def __init__(
        self,
        params,
        lr=1e-3,
        betas=(0.9, 0.999, 0.9999),
        alpha=5.0,
        t_alpha=None,
        t_beta3=None,
        eps=1e-8,
        weight_decay=1e-2,
    ):
        options = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, "betas": betas, **options})

    def update(self, group, k, theta, g, m1, m2, v):
        (b1, b2, b3), alpha, k = group["betas"], group["alpha"], float(k)
        if group["t_alpha"]:
            alpha = min(k * alpha / group["t_alpha"], alpha)
        if group["t_beta3"] and (f := k / group["t_beta3"]) < 1:
            b3 = math.exp(math.log(b1) * math.log(b3) / ((1 - f) * math.log(b3) + f * math.log(b1)))
        m1.copy_(b1 * m1 + (1 - b1) * g)
        m2.copy_(b3 * m2 + (1 - b3) * g)
        v.copy_(b2 * v + (1 - b2) * g * g)
        step = (m1 / (1 - b1**k) + alpha * m2) / ((v / (1 - b2**k)).sqrt() + group["eps"])
        theta -= group["lr"] * (step + group["weight_decay"] * theta)


class NorMuon(_Paper):
    """``orthogonalize`` is a function of a stack of matrices."""

    KEYS = ("m", "v")

    def __init__(self, params, orthogonalize, lr, beta2, cautious, momentum=0.95, weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": (momentum, beta2), "weight_decay": weight_decay})
        self.orthogonalize, self.cautious = orthogonalize, cautious

    def update(self, group, k, theta, g, m, v):
        (b1, b2), (rows, columns) = group["betas"], theta.shape[-2:]
        m.copy_(b1 * m + (1 - b1) * g)
        o = self.orthogonalize(b1 * m + (1 - b1) * g)
        v.copy_(b2 * v + (1 - b2) * (o * o).mean(-1, keepdim=True))
        u = o / (v.sqrt() + 1e-10)
        u *= torch.linalg.matrix_norm(o, keepdim=True) / torch.linalg.matrix_norm(u, keepdim=True)
        if self.cautious:
            u *= (u * g > 0) / (u * g > 0).double().mean()
        theta -= group["lr"] * (max(1, rows / columns) ** 0.5 * u + group["weight_decay"] * theta)
