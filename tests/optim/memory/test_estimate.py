"""``estimate_memory`` against the memory that training really takes."""

import gc

import pytest
import torch
from harness import on_real_devices, settle_autograd
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.backends import pinned
from fusestep.cli.bench.machine import peak_memory

BUILDS = {
    "AdamW": (fusestep.AdamW, {}),
    "8-bit": (fusestep.AdamW, {"state_dtype": torch.int8, "max_tensor_norm": 1.0}),
    "Adafactor": (fusestep.Adafactor, {}),
    "Muon": (fusestep.Muon, {}),
}


def new_model(device):
    width = 1024 if device == "cuda" else 128
    with torch.device(device):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(12)))
    model[11].weight = model[0].weight
    model[5].requires_grad_(False)
    return model


def loss(model):
    x = torch.ones(model[0].in_features, model[0].in_features, device=model[0].weight.device)
    for layer in model:
        x = checkpoint(lambda x, layer=layer: layer(x).tanh(), x, use_reentrant=False)
    return x.sum()


@on_real_devices
@pytest.mark.parametrize("name", BUILDS)
def test_the_estimate_is_close_to_what_is_measured(name, place, request):
    if place == "cpu":
        if name == "Muon":
            pytest.skip("a CPU multiplies in another dtype")
        request.getfixturevalue("small_rounds")
        request.getfixturevalue("pinning")
    kind, options = BUILDS[name]
    loss(new_model(place)).backward()  # for the library's workspaces
    estimate = fusestep.estimate_memory(new_model(place), kind, loss=loss, **options)
    assert len(estimate.plans) == 5
    for plan in estimate.plans:
        host = []

        def train(plan=plan, host=host):
            model, before = new_model(place), pinned.pinned_bytes()
            opt = kind(model.parameters(), **options, **plan.options)
            for _ in range(2):
                loss(model).backward()
                opt.step()
                opt.zero_grad()
            host.append(pinned.pinned_bytes() - before)

        settle_autograd(place)
        gc.collect()
        assert peak_memory(train, torch.device(place)) == pytest.approx(plan.gpu_bytes, rel=0.08), plan
        assert host[0] == pytest.approx(plan.host_bytes, abs=22 * 4096), plan  # each allocation has whole pages


def test_a_meta_model_and_a_built_optimizer_give_the_same_and_nothing_changes():
    model = new_model("cpu")
    opt = fusestep.AdamW(model.parameters(), state_dtype=torch.int8, in_backward=True)
    on_meta, random_state = new_model("meta"), torch.get_rng_state()
    estimates = [
        fusestep.estimate_memory(model, opt, loss=loss),
        fusestep.estimate_memory(model, loss=loss, state_dtype=torch.int8, offload="all"),
        fusestep.estimate_memory(on_meta, loss=loss, state_dtype=torch.int8),
    ]
    assert estimates[0] == estimates[1] == estimates[2] and torch.equal(random_state, torch.get_rng_state())
    size = 128 * 128
    assert (estimates[0].weight_bytes, estimates[0].gradient_bytes) == (11 * 4 * size, 10 * 4 * size)
    assert estimates[0].state_bytes == 10 * 2.125 * size and not opt.state.keys()
    loss(model).backward()
    assert model[0].weight.grad is None  # the optimizer still has its hooks


def test_a_loss_that_uses_the_real_model_is_refused_before_it_leaves_gradients():
    model = new_model("cpu")
    with pytest.raises(fusestep.InvalidOption, match="the model that it is given"):
        fusestep.estimate_memory(model, loss=lambda _: loss(model))
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_muon_for_a_model_that_keeps_a_computed_weight():
    model = new_model("cpu")
    nn.utils.weight_norm(model[3])
    estimate = fusestep.estimate_memory(model, fusestep.Muon.for_model, loss=loss)
    assert estimate == fusestep.estimate_memory(model, fusestep.Muon.for_model(model), loss=loss)


def test_the_table_says_what_it_leaves_out():
    estimate = fusestep.estimate_memory(new_model("meta"), fusestep.Prodigy)
    assert [plan.options for plan in estimate.plans] == [{}, {"offload": "state"}, {"offload": "all"}]
    assert estimate.activation_bytes is None and "MiB; activations come on top" in str(estimate)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (lambda model: [model.parameters()], {}, "pass an nn.Module"),
        (lambda model: [model, torch.optim.AdamW], {}, "one of fusestep's optimizers"),
        (lambda model: [model, fusestep.SGD(model.parameters())], {"state_dtype": torch.int8}, "already built"),
        (lambda model: [model], {"state_dtype": 8}, "state_dtype=8"),
        (lambda model: [model.requires_grad_(False)], {}, "requires a gradient"),
        (lambda model: [nn.LazyLinear(3)], {}, "lazy"),
        (lambda model: [model], {"loss": lambda model: loss(model).item()}, "no values"),
        (lambda model: [model], {"loss": lambda model: (loss(model),)}, "one number"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(fusestep.FusestepError, match=message):
        fusestep.estimate_memory(*arguments(new_model("meta")), **options)
