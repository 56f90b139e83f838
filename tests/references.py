"""The optimizers that ``test_table.py`` lacks, each with its reference and options to try. A new one needs a row."""

import importlib
from typing import NamedTuple

import pytest
import torch

import fusestep
from fusestep.cli.bench import peers


class Row(NamedTuple):
    name: str
    reference: str
    options: dict

    def ours(self, params, **extras):
        if self.name.startswith("transformers"):
            pytest.importorskip("transformers")
            return importlib.import_module("fusestep.integrations.transformers").Adafactor(
                params, **self.options | extras
            )
        return _in_train_mode(getattr(fusestep, self.name)(params, **self.options | extras))

    def their_class(self):
        if not peers.is_installed(self.reference):
            pytest.skip(f"needs {self.reference}")
        return peers.load(self.reference)

    def theirs(self, params):
        options = {{"cautious": "caution"}.get(key, key): value for key, value in self.options.items()}
        options |= {"LAMB": {"max_grad_norm": None}, "StableAdamW": {"triton": False}}.get(self.name, {})
        opt = _in_train_mode(self.their_class()(params, **options))
        if self.name in ("NAdam", "ASGD"):  # they keep numbers in the default dtype
            opt.register_step_pre_hook(lambda *_: torch.set_default_dtype(opt.param_groups[0]["params"][0].dtype))
            opt.register_step_post_hook(lambda *_: torch.set_default_dtype(torch.float32))
        return opt

    def __str__(self):
        return f"{self.name}({','.join(self.options)})"


def _in_train_mode(opt):
    getattr(opt, "train", lambda: None)()
    return opt


def _like_torch(name, *options):
    return _rows(name, f"torch.optim.{name}", *options)


def _rows(name, reference, *options):
    return [Row(name, reference, each) for each in options]


#: The first row of each optimizer is the one that most tests use.
TABLE = [
    *_rows(
        "Adafactor",
        "torch.optim.Adafactor",
        {"eps": (1e-7, 1e-3), "weight_decay": 0.1},
        {"lr": 0.7, "beta2_decay": -0.5, "eps": (0.05, 2.0), "d": 1.1, "maximize": True},
    ),
    *_rows(
        "transformers.Adafactor",
        "transformers.Adafactor",
        {"beta1": 0.8, "weight_decay": 0.1},
        {"lr": 0.01, "scale_parameter": False, "relative_step": False, "clip_threshold": 0.5, "eps": (1e-3, 1e-3)},
        {"warmup_init": True, "decay_rate": -0.5},
    ),
    *_rows(
        "CAME",
        "came_pytorch.CAME",
        {"lr": 1e-3, "weight_decay": 0.1},
        {"lr": 1e-2, "betas": (0.5, 0.8, 0.7), "eps": (1e-3, 1e-4), "clip_threshold": 0.7},
    ),
    *_rows(
        "LAMB",
        "timm.optim.lamb.Lamb",
        {"lr": 0.01},
        {"lr": 0.01, "weight_decay": 0.0, "bias_correction": False, "grad_averaging": False},
        {"lr": 0.01, "weight_decay": 0.0, "always_adapt": True, "trust_clip": True, "caution": True},
        {"lr": 0.01, "weight_decay": 0.5, "decoupled_decay": True, "corrected_weight_decay": True},
    ),
    *_rows(
        "LARS",
        "timm.optim.lars.Lars",
        {"momentum": 0.9, "weight_decay": 0.01, "dampening": 0.1, "trust_coeff": 0.01},
        {"lr": 0.02, "momentum": 0.5, "nesterov": True, "always_adapt": True, "trust_clip": True, "trust_coeff": 0.02},
        {"lr": 0.01},
    ),
    *_rows(
        "StableAdamW",
        "optimi.StableAdamW",
        {"lr": 0.01},
        {"lr": 0.01, "betas": (0.5, 0.7), "decouple_lr": True, "weight_decay": 5e-4, "eps": 1e-2},
    ),
    *_rows(
        "Prodigy",
        "prodigyopt.Prodigy",
        {"d0": 1e-3, "weight_decay": 0.1},
        {"d0": 1e-3, "decouple": False, "weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True},
        {"d0": 1e-3, "betas": (0.0, 0.9), "beta3": 0.5, "d_coef": 2.0, "growth_rate": 1.2},
    ),
    *_like_torch(
        "NAdam",
        {"weight_decay": 0.1},
        {
            "betas": (0.7, 0.8),
            "weight_decay": 0.1,
            "decoupled_weight_decay": True,
            "momentum_decay": 2.0,
            "maximize": True,
        },
    ),
    *_like_torch(
        "RAdam",
        {"lr": 0.01, "weight_decay": 0.1},  # its sixth step is the first with the second moment
        {"lr": 0.01, "betas": (0.5, 0.6), "weight_decay": 0.1, "decoupled_weight_decay": True},  # and here none is
    ),
    *_like_torch("Adamax", {"weight_decay": 0.1}, {"betas": (0.3, 0.6), "eps": 0.1, "maximize": True}),
    *_like_torch("Adadelta", {"weight_decay": 0.1}, {"lr": 0.5, "rho": 0.5, "eps": 0.01, "maximize": True}),
    *_like_torch("ASGD", {"t0": 1, "weight_decay": 0.1}, {"lr": 0.1, "lambd": 0.5, "alpha": 0.5, "maximize": True}),
    *_like_torch("Rprop", {}, {"etas": (0.3, 2.0), "step_sizes": (0.005, 0.03), "maximize": True}),
    *_rows(
        "AdEMAMix",
        "papers.AdEMAMix",
        {"lr": 0.01, "betas": (0.9, 0.99, 0.99), "t_alpha": 4, "t_beta3": 5},
        {"lr": 0.01, "betas": (0.0, 0.5, 0.9), "alpha": 2.0, "eps": 0.01, "weight_decay": 0.3},
    ),
    *_rows(
        "ScheduleFreeAdamW",
        "schedulefree.AdamWScheduleFree",
        {"lr": 0.01, "weight_decay": 0.1, "warmup_steps": 3},
        {"lr": 0.01, "betas": (0.5, 0.7), "eps": 0.01, "r": 1.5, "weight_lr_power": 0.0},
    ),
    *_rows("AdamW", "timm.optim.adamw.AdamWLegacy", {"lr": 0.01, "cautious": True}),
    *_rows("Lion", "timm.optim.lion.Lion", {"lr": 0.01, "betas": (0.8137, 0.9291), "cautious": True}),
]
FIRST = list({row.name: row for row in reversed(TABLE)}.values())[::-1]


def rows(table):
    return pytest.mark.parametrize("row", table, ids=str)
