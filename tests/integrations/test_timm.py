"""Our optimizers in timm's factory."""

import torch

import fusestep
from fusestep.integrations.timm import register_optimizers


def weights_after_steps(timm_optim, name, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    opt = timm_optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1, **options)
    for x in torch.randn(7, 8, 4):
        opt.zero_grad()
        model(x).square().sum().backward()
        opt.step()
    return model.state_dict(), opt


def test_each_name_keeps_its_meaning(timm_optim, monkeypatch):
    monkeypatch.setattr(
        "fusestep.backends.selection.backend_for", lambda device: fusestep.backends.portable.launch.TorchBackend
    )
    registry = timm_optim._optim_factory.default_registry
    theirs = dict(registry._optimizers)
    names = register_optimizers()
    assert names == register_optimizers() and {"adamw", "sgd", "cadamw", "clion", "lambc", "adan", "prodigy"} < set(
        names
    )
    assert {"muon", "adafactor", "adanw", "lionc", "cadan"}.isdisjoint(names)
    for name in [*names, "lookahead_adamw"]:
        ours, opt = weights_after_steps(timm_optim, name)
        assert isinstance(getattr(opt, "_base_optimizer", opt), fusestep.FusedOptimizer)
        if name in theirs:
            with monkeypatch.context() as patch:
                patch.setattr(registry, "_optimizers", theirs)
                torch.testing.assert_close(ours, weights_after_steps(timm_optim, name)[0], rtol=0, atol=2e-6, msg=name)


def test_the_factory_passes_our_keywords_on(timm_optim):
    register_optimizers()
    _, opt = weights_after_steps(timm_optim, "adamw", max_grad_norm=0.5, state_dtype="bf16")
    assert opt.max_grad_norm == 0.5 and opt.param_groups[1]["state_dtype"] == torch.bfloat16
