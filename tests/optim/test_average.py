"""``ema_decay`` keeps an average of the masters under any rule, and ``averaged()`` lends it to the model."""

import copy
import io
import math
import pickle

import pytest
import torch
from harness import bits, gpu_kernels, new_gradients, on_real_devices, parameters, snapshot, twins
from torch import nn

import fusestep

DECAYS = {
    None: lambda done: 0.8,
    "timm": lambda done: min(0.8, 1 - (1 + done) ** (-2 / 3)),
    "diffusers": lambda done: min(0.8, (1 + done) / (10 + done)) if done else 0.0,
}


def train(opt, params, steps, seed=0):
    torch.manual_seed(seed)
    for _ in range(steps):
        new_gradients(params)
        opt.step()
    return opt


def check_average(build, params, steps=3, warmup=None):
    """Compare with an average in float64, and the weights with those of a run that keeps none."""
    plain = build(others := twins(params))
    opt = build(params, ema_decay=0.8, ema_warmup=warmup)
    expected = [opt.master(param).to(torch.complex128) for param in params]
    for done in range(steps):
        train(opt, params, 1, done)
        train(plain, others, 1, done)
        expected = [
            old.lerp(opt.master(p).to(old), 1 - DECAYS[warmup](done)) for old, p in zip(expected, params, strict=True)
        ]
    assert [bits(opt.master(param)) for param in params] == [bits(plain.master(param)) for param in others]
    before = snapshot(opt)
    with opt.averaged():
        for param, average in zip(params, expected, strict=True):
            torch.testing.assert_close(opt.master(param).to(average), average, rtol=1e-6, atol=1e-6)
            assert torch.equal(param, opt.master(param).to(param.dtype))
    assert snapshot(opt) == before


def test_the_average_follows_the_masters_of_every_dtype(device):
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64
    check_average(lambda *a, **k: fusestep.AdamW(*a, lr=0.1, **k), [parameters(device, [(9, 5)], d)[0] for d in dtypes])


RULES = {
    "SGD": lambda *a, **k: fusestep.SGD(*a, lr=0.1, momentum=0.9, **k),
    "SGD with no state": lambda *a, **k: fusestep.SGD(*a, lr=0.1, max_tensor_norm=1.0, **k),
    "Adafactor": fusestep.Adafactor,
    "Prodigy": lambda *a, **k: fusestep.Prodigy(*a, d0=0.01, **k),
    "Muon": lambda *a, **k: fusestep.Muon(*a, lr=0.1, other_ranks="momentum", **k),
    "8 bits": lambda *a, **k: fusestep.NAdam(*a, lr=0.1, state_dtype=torch.int8, master_weights="stochastic", **k),
    "nearest": lambda *a, **k: fusestep.Lion(*a, lr=0.01, master_weights="nearest", **k),
}


@on_real_devices
@pytest.mark.parametrize("name", RULES)
def test_under_every_kind_of_rule_and_storage(name, place, narrow_small_tensors):
    check_average(RULES[name], parameters(place, [(), (12, 8), (7,)], torch.bfloat16))


@pytest.mark.parametrize("warmup", ["timm", "diffusers"])
def test_warm_ups(warmup):
    check_average(RULES["SGD"], parameters("cpu", [(5,)]), 40, warmup)


def test_small_steps_of_bfloat16_weights_add_up():
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    opt = fusestep.SGD([weight], lr=1e-4, ema_decay=0.99)
    weight.grad = torch.ones_like(weight)
    for _ in range(100):
        opt.step()
    with opt.averaged():
        assert 1 - opt.master(weight).item() == pytest.approx(1e-4 * (100 - 99 * (1 - 0.99**100)), rel=1e-3)


def test_groups_skips_absent_gradients_and_infinite_weights():
    params = parameters("cpu", [(3,)] * 4)
    params[0].data[0], params[3].grad = -math.inf, None
    groups = [{"params": [params[0], params[3]]}, {"params": params[1:2], "ema_decay": None}]
    opt = fusestep.SGD(
        [*groups, {"params": params[2:3], "ema_decay": torch.tensor(0.0)}], 1.0, ema_decay=0.5, nonfinite="skip"
    )
    opt.step()
    before, params[1].grad[0] = snapshot(opt), math.nan
    opt.step()
    weights = twins(params)
    assert opt.skipped and snapshot(opt) == before and "weight_ema" not in opt.state[params[1]]
    with opt.averaged(), opt.averaged():
        torch.testing.assert_close(params, [weights[0] + params[0].grad / 2, *weights[1:]])


def test_an_average_may_begin_late_without_restarting_the_momentum():
    params = parameters("cpu")
    others = twins(params)
    plain, opt = (train(RULES["SGD"](each), each, 2) for each in (others, params))
    start = params[0].detach().clone()
    late = RULES["SGD"](params, ema_decay=0.5)
    late.load_state_dict(opt.state_dict())
    train(late, params, 1), train(plain, others, 1)
    assert torch.equal(params[0], others[0]) and late.param_groups[0]["ema_decay"] == 0.5
    torch.testing.assert_close(late.state[params[0]]["weight_ema"], (start + params[0]) / 2)


@on_real_devices
def test_it_is_saved_and_resumed_and_left_out_of_torch_s_form(place, tmp_path):
    def start(**options):
        model = nn.ParameterList(parameters(place, dtype=torch.bfloat16))
        return model, fusestep.AdamW(model.parameters(), lr=0.1, **options)

    model, opt = start(ema_decay=0.9, ema_warmup="timm")
    fusestep.save(path := tmp_path / "run.safetensors", model=model, optimizer=train(opt, model, 2))
    copies = [pickle.loads(pickle.dumps((model, opt))), start(ema_decay=0.5), start()]
    for other_model, other in copies[1:]:
        fusestep.load(path, model=other_model, optimizer=other)
    expected = snapshot(train(opt, model, 2, seed=1))
    assert all(snapshot(train(other, params, 2, seed=1)) == expected for params, other in copies)
    saved = opt.torch_state_dict()
    assert saved["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"} and "ema_decay" not in saved["param_groups"][0]


def test_a_state_dict_decides_the_warm_up_and_none_drops_the_average():
    params = parameters("cpu")
    opt = fusestep.AdamW(params, ema_decay=0.5, ema_warmup="timm")
    opt.load_state_dict(train(fusestep.AdamW(params, ema_decay=0.9), params, 1).state_dict())
    assert (opt.param_groups[0]["ema_decay"], opt.param_groups[0]["ema_warmup"]) == (0.9, None)
    opt.param_groups[0]["ema_decay"] = None
    assert "weight_ema" not in train(opt, params, 1).state[params[0]]


def test_nothing_inside_the_block_can_spoil_the_run(tmp_path):
    model = nn.ParameterList(parameters("cpu", dtype=torch.bfloat16))
    opt = train(fusestep.AdamW(model.parameters(), lr=0.1, ema_decay=0.9), model, 2)
    fusestep.save(path := tmp_path / "run.safetensors", model=model, optimizer=opt)
    before, saved, exported = snapshot(opt), copy.deepcopy(opt.state_dict()), copy.deepcopy(model)
    with pytest.raises(KeyboardInterrupt), opt.averaged():
        averages = twins(model)
        fusestep.save(tmp_path / "average.safetensors", model=model)
        for refused in (
            *(opt.step, opt.state_dict, opt.torch_state_dict),
            lambda: opt.load_state_dict(saved),
            lambda: torch.save(opt, io.BytesIO()),
            lambda: fusestep.save(path, model=model, optimizer=opt),
            lambda: fusestep.load(path, model=model, optimizer=opt),
        ):
            with pytest.raises(fusestep.InvalidState, match=r"inside `with opt\.averaged"):
                refused()
        model[0].data.zero_()
        model[1].data = model[1].data.half()
        raise KeyboardInterrupt
    fusestep.load(tmp_path / "average.safetensors", model=exported)
    assert snapshot(opt) == before and list(map(bits, exported)) == list(map(bits, averages))
    fusestep.load(path, model=model, optimizer=opt)
    assert snapshot(opt) == before


def test_autocast_does_not_keep_the_other_weights():
    model, x = nn.Linear(4, 4), torch.ones(4)
    opt = train(fusestep.SGD(model.parameters(), lr=1.0, ema_decay=0.9), list(model.parameters()), 1)
    with torch.autocast("cpu", torch.bfloat16):
        trained = model(x)
        with opt.averaged():
            assert not torch.equal(model(x), trained)
        assert torch.equal(model(x), trained)


@pytest.mark.parametrize("options", [{"ema_decay": 1.5}, {"ema_decay": True}, {"ema_warmup": "on", "ema_decay": 0.9}])
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(fusestep.InvalidOption, match=next(iter(options))):
        fusestep.AdamW(parameters("cpu"), **options)


def test_it_needs_a_decay_and_a_rule_keeps_its_own_keyword():
    own = fusestep.rule(lambda param, grad, *, ema_decay: param * ema_decay)
    opt = fusestep.FusedOptimizer(params := parameters("cpu", [(3,)]), own, ema_decay=2.0)
    expected = 2 * params[0].detach()
    opt.step()
    assert torch.equal(params[0], expected) and opt.state[params[0]].keys() == {"step"}
    with pytest.raises(fusestep.InvalidOption, match=r"averaged\(\) needs one"), opt.averaged():
        pass


@pytest.mark.gpu
def test_it_costs_no_launch():
    launches = []
    for decay in (None, 0.9):
        (opt := fusestep.AdamW(parameters("cuda"), max_grad_norm=1.0, ema_decay=decay)).step()
        launches.append(gpu_kernels(opt.step))
    assert launches[0] == launches[1]
