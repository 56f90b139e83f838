"""State in 16 and 8 bits (``state_dtype``), and weights without masters (``master_weights``)."""

import copy
import functools
import math

import pytest
import torch
from harness import bits, gpu_kernels, new_gradients, no_waiting, parameters, snapshot, use_backend
from training import OURS, narrowed

import fusestep
from fusestep.backends.portable import batches
from fusestep.compiler import formats
from fusestep.optim.state import storage

SHAPES = ((7,), (67, 65), (4096,))
SMALLEST = {"state_dtype": torch.int8, "master_weights": "stochastic"}
narrow_dtypes = pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])


def moments(opt, index=0):
    return opt.torch_state_dict()["state"][index]


def take_steps(opt, params, steps, seed=1):
    torch.manual_seed(seed)
    for _ in range(steps):
        new_gradients(params, scale=float(getattr(opt, "loss_scale", None) or 1))
        opt.step()


@pytest.mark.parametrize(
    ("dtype", "master_weights", "state_dtype"),
    [
        (torch.bfloat16, "stochastic", torch.int8),
        (torch.float16, "stochastic", torch.bfloat16),
        (torch.float16, "nearest", torch.int8),
        (torch.bfloat16, "exact", torch.int8),
        (torch.float32, "exact", torch.int8),
    ],
)
def test_every_back_end_gives_the_same_bits(dtype, master_weights, state_dtype, device, interpreted, monkeypatch):
    def outcome(place):
        torch.manual_seed(0)
        params = parameters(place, SHAPES, dtype)
        opt = fusestep.AdamW(params, amsgrad=True, master_weights=master_weights, state_dtype=state_dtype)
        take_steps(opt, params, 2 if interpreted else 3)
        return snapshot(opt)

    def sqrt(tensors):  # torch's can be an ulp off
        return [x.double().sqrt().to(x.dtype) for x in tensors]

    monkeypatch.setattr(torch, "_foreach_sqrt", sqrt)
    monkeypatch.setattr(torch, "_foreach_sqrt_", lambda tensors: torch._foreach_copy_(tensors, sqrt(tensors)))
    monkeypatch.setattr(batches, "contracts", lambda device: False)
    found = outcome(device)
    monkeypatch.undo()
    assert found == outcome(use_backend("cpu", monkeypatch))


@narrow_dtypes
@pytest.mark.parametrize("name", OURS)
def test_every_rule_stays_near_its_float32_run(name, state_dtype):
    updates = []
    for build in (OURS[name], narrowed(OURS[name], state_dtype=state_dtype)):
        torch.manual_seed(0)
        params = parameters("cpu", [(67, 65)])
        start = params[0].detach().clone()
        take_steps(opt := build(params), params, 20)
        updates.append(params[0].detach() - start)
    limit = 0.04 if state_dtype == torch.bfloat16 else 0.15
    assert opt.step_count == 20 and 0 < (updates[1] - updates[0]).norm() < limit * updates[0].norm()


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"state_dtype": torch.bfloat16}, 10),
        ({"state_dtype": torch.int8}, 8.125),
        ({"master_weights": "nearest"}, 12),
        (SMALLEST, 6.125),
    ],
)
def test_bytes_held_for_each_parameter(options, size):
    (param,) = params = parameters("cpu", [(128, 64)], torch.bfloat16)
    (opt := fusestep.AdamW(params, **options)).step()
    held = [param, param.grad, *(value for value in opt.state[param].values() if value.ndim)]
    assert sum(tensor.nbytes for tensor in held) == size * param.numel() and f" {size} bytes held" in opt.explain()


def test_small_wide_and_complex_tensors_keep_full_precision():
    forms = [(4095, torch.float32), (4096, torch.float64), (4096, torch.complex64)]
    params = [parameters("cpu", [size], dtype)[0] for size, dtype in forms]
    (opt := fusestep.AdamW(params, **SMALLEST)).step()
    assert [opt.state[param]["exp_avg"].dtype for param in params] == [dtype for _, dtype in forms]
    assert not any("rounding_seed" in opt.state[param] for param in params)


@narrow_dtypes
def test_a_low_precision_second_moment_does_not_stall(state_dtype):
    (param,) = params = parameters("cpu", [16384])
    opt = fusestep.Adam(params, state_dtype=state_dtype)
    param.grad.fill_(1000**0.5)
    opt.step()
    param.grad.zero_()
    for _ in range(1000):
        opt.step()
    assert moments(opt)["exp_avg_sq"].mean() == pytest.approx(0.999**1000, rel=0.02)
    assert moments(opt)["exp_avg"].abs().max() < 1e-30


def test_a_first_moment_beside_an_outlier_grows_from_zero():
    (param,) = params = parameters("cpu", [16384])
    opt = fusestep.SGD(params, momentum=0.99, state_dtype=torch.int8)
    param.grad.zero_()[::32] = 1
    for _ in range(300):
        opt.step()
    param.grad.clamp_(min=1e-3)
    for _ in range(500):
        opt.step()
    assert moments(opt)["momentum_buffer"].view(-1, 32)[:, 1:].mean() == pytest.approx(0.1, rel=0.03)


@fusestep.rule(state=["mean", "square"])
def undeclared(param, grad, mean, square, *, lr):
    mean, square = mean.lerp(grad, 0.1), square.lerp(grad * grad, 0.01)
    return param - lr * mean * (square + 1e-30).rsqrt(), mean, square


half_exact = fusestep.rule(state=["mean", fusestep.State("square", exact=True)])(undeclared.function)


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(fusestep.Adam, eps=1e-30),
        *(functools.partial(fusestep.FusedOptimizer, rule=rule, lr=1e-3) for rule in (undeclared, half_exact)),
    ],
)
def test_gradients_over_eight_decades_in_one_block_move_no_weight_too_far(build):
    longest = []
    for state_dtype in (torch.float32, torch.int8):
        torch.manual_seed(0)
        param = torch.nn.Parameter(torch.zeros(4096))
        opt, sizes, moves = build([param], state_dtype=state_dtype), 10 ** (-8 * torch.rand(4096)), []
        for _ in range(60):
            param.grad, before = sizes * torch.randn(4096) * (torch.rand(4096) < 0.5), param.detach().clone()
            opt.step()
            moves.append((param.detach() - before).abs().max())
        longest.append(max(moves))
        assert moments(opt).get("square", moments(opt).get("exp_avg_sq")).min() > 0
    assert longest[1] < 1.5 * longest[0]


def test_only_what_the_update_is_divided_by_is_kept_from_zero():
    def kinds(opt):
        opt.step()
        return list(storage.storage_of(opt.param_groups[0]["params"][0], opt._plans.plan._group_specs[0]).state)

    params = parameters("cpu", [4096])
    custom = fusestep.FusedOptimizer(params, undeclared, lr=0.1, state_dtype=torch.int8)
    assert kinds(custom) == [formats.SIGNED, formats.DIVISOR]
    powerball = fusestep.rule(state="m")(lambda p, g, m, *, lr: (p - lr * m.sign() * m.abs() ** 0.3, m.lerp(g, 0.1)))
    assert kinds(fusestep.FusedOptimizer(params, powerball, lr=0.1, state_dtype=torch.int8)) == [formats.SIGNED]
    assert kinds(fusestep.Adan(params, state_dtype=torch.int8)).count(formats.SIGNED) == 3


def test_exact_state_stays_float32():
    @fusestep.rule(state=[fusestep.State("average", exact=True), "rate", fusestep.State("least", start=math.inf)])
    def averaged(param, grad, average, rate, least, *, lr):
        return param - lr * grad, average.lerp(param, 0.1), lr, least.minimum(grad)

    (param,) = params = parameters("cpu", [4099])
    (opt := fusestep.FusedOptimizer(params, averaged, lr=0.25, state_dtype=torch.int8)).step()
    assert opt.state[param]["average"].dtype == torch.float32 and (moments(opt)["rate"] == 0.25).all()
    assert torch.equal(opt.state[param]["least"], param.grad)
    (opt := fusestep.RMSprop(params, centered=True, momentum=0.9, state_dtype=torch.int8)).step()
    assert {"square_avg", "grad_avg", "momentum_buffer:codes"} <= opt.state[param].keys()


def test_a_start_value_is_packed():
    (param,) = params = parameters("cpu", [4099])
    param.grad.zero_()
    (opt := fusestep.Adagrad(params, initial_accumulator_value=0.375, state_dtype=torch.int8)).step()
    assert (moments(opt)["sum"] == 0.375).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("master_weights", "expected"), [("stochastic", 0.98), ("nearest", 1)])
def test_small_updates_add_up_only_when_rounded_stochastically(master_weights, expected, dtype):
    params = [torch.nn.Parameter(torch.ones(4000, dtype=dtype)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    opt = fusestep.SGD(params, lr=1e-4, master_weights=master_weights)
    for _ in range(200):
        opt.step()
    assert opt.master(params[0]).mean() == pytest.approx(expected, abs=5e-4)
    assert torch.equal(*params) == (master_weights == "nearest")  # each parameter has noise of its own


def test_nearest_is_the_float32_step_rounded(device):
    (param,) = params = parameters(device, [300], torch.bfloat16)
    expected = (param.detach().float() - 0.125 * param.grad.float()).bfloat16()
    fusestep.SGD(params, lr=0.125, master_weights="nearest").step()
    assert bits(param) == bits(expected)


@pytest.mark.parametrize("kind", [fusestep.AdamW, functools.partial(fusestep.Muon, other_ranks="momentum")])
def test_a_skip_changes_no_code_and_draws_no_noise(kind, device):
    outcomes = []
    for spoiled in (False, True):
        torch.manual_seed(0)
        params = parameters(device, SHAPES[:2], torch.bfloat16)
        take_steps(opt := kind(params, max_grad_norm=1.0, **SMALLEST), params, 1)
        if spoiled:
            params[1].grad[5, 5] = math.nan
            opt.step()
        take_steps(opt, params, 1, seed=2)
        outcomes.append(snapshot(opt))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("size", [4096, 4097, 4127, 6145])
def test_the_last_block_has_only_its_own_elements(size, device):
    """Idle lanes must reach neither its scale nor the memory behind it. The tensors start at odd addresses."""
    room = torch.zeros(size + 40, dtype=torch.bfloat16, device=device)
    param = torch.nn.Parameter(room[1 : size + 1])
    param.grad = torch.zeros_like(param)
    opt = fusestep.SGD([param], lr=1, momentum=0.5, **SMALLEST)
    opt.step()
    rooms = {}
    for key in ("momentum_buffer:codes", "momentum_buffer:scales"):
        rooms[key] = opt.state[param][key].new_zeros(len(opt.state[param][key]) + 40)
        opt.state[param][key] = rooms[key][1:-39]
    param.grad.fill_(2**-30)
    opt.step()
    assert (moments(opt)["momentum_buffer"] == 2**-30).all() and (param == -(2**-30)).all()
    assert not any(tensor[0] or tensor[-39:].any() for tensor in (room, *rooms.values()))


def test_a_large_tensor_is_converted_and_stepped_in_pieces(monkeypatch):
    outcomes = []
    for name in ("cpu", "torch"):
        torch.manual_seed(0)
        params = parameters(use_backend(name, monkeypatch), [(1 << 20) + 77], torch.bfloat16)
        take_steps(opt := fusestep.Lion(params, **SMALLEST), params, 1)
        outcomes.append(snapshot(opt))
    assert outcomes[0] == outcomes[1]
    torch.testing.assert_close(moments(opt)["exp_avg"], params[0].grad.float() / 100, rtol=0.125, atol=1e-6)


def test_groups_have_their_own_storage_and_may_change_it():
    first, second = params = parameters("cpu", [4096, 4096], torch.bfloat16)
    opt = fusestep.AdamW([{"params": [first]}, {"params": [second], "state_dtype": torch.float32}], **SMALLEST)
    take_steps(opt, params, 2)
    assert "exp_avg:codes" in opt.state[first] and "exp_avg" in opt.state[second]
    before = [moments(opt, index)["exp_avg_sq"] for index in (0, 1)]
    opt.param_groups[0].update(state_dtype=torch.float32, master_weights="exact")
    opt.param_groups[1].update(state_dtype=torch.int8)
    opt.zero_grad(set_to_none=False)
    opt.step()
    assert opt.state[first].keys() == {"step", "master_remainder", "exp_avg", "exp_avg_sq"}
    torch.testing.assert_close(opt.state[first]["exp_avg_sq"], before[0] * 0.999)
    torch.testing.assert_close(moments(opt, 1)["exp_avg_sq"], before[1], rtol=0.2, atol=0)


def test_a_moment_or_a_seed_that_is_put_in_the_state_is_used():
    first, second = params = [torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16)) for _ in range(2)]
    take_steps(opt := fusestep.SGD(params, lr=0.0, momentum=0.9, **SMALLEST), params, 2)
    opt.zero_grad(set_to_none=False)
    for param in params:
        opt.state[param]["momentum_buffer"] = torch.ones(4096)
    opt.step()
    assert (
        set(moments(opt)["momentum_buffer"].tolist()) == {0.875, 0.9375} and "momentum_buffer" not in opt.state[first]
    )
    opt.state[second]["momentum_buffer:codes"].copy_(opt.state[first]["momentum_buffer:codes"])
    opt.state[second]["momentum_buffer:scales"].copy_(opt.state[first]["momentum_buffer:scales"])
    opt.state[second]["rounding_seed"] = torch.tensor(0)
    opt.learning_rate = 0.01
    opt.step()
    assert torch.equal(first, second) and len(first.unique()) > 1


def test_codes_follow_a_parameter_that_is_laid_out_anew():
    (param,) = params = parameters("cpu", [(16, 32, 3, 3)])
    take_steps(opt := fusestep.SGD(params, momentum=0.5, state_dtype=torch.int8), params, 1)
    before = moments(opt)["momentum_buffer"]
    param.data = param.data.to(memory_format=torch.channels_last)
    param.grad.zero_()
    opt.step()
    torch.testing.assert_close(moments(opt)["momentum_buffer"], before / 2, rtol=0, atol=1e-4)
    twin = copy.deepcopy(opt)
    for each in (opt, twin):
        take_steps(each, each.param_groups[0]["params"], 2)
    assert snapshot(opt) == snapshot(twin)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("exp_avg:scales", lambda scales: scales[:-1], "its codes need 128"),
        ("exp_avg:scales", lambda scales: scales.float(), "its codes need 128"),
        ("exp_avg:scales", lambda scales: None, "has no scales"),
        ("exp_avg:codes", lambda codes: codes.float(), "int8 or uint8"),
        ("exp_avg:codes", lambda codes: codes.view(64, 64), "has shape"),
        ("rounding_seed", lambda seed: seed - 0.5, "rounding_seed"),
    ],
)
def test_damaged_codes_reach_no_kernel(key, change, message):
    (param,) = params = parameters("cpu", [4096])
    (opt := fusestep.AdamW(params, state_dtype=torch.int8)).step()
    before, saved = snapshot(opt), copy.deepcopy(opt.state_dict())
    saved["state"][0][key] = change(saved["state"][0][key])
    with pytest.raises(fusestep.FusestepError, match=message):
        opt.load_state_dict(saved)
    assert snapshot(opt) == before
    opt.state[param][key] = saved["state"][0][key]
    with pytest.raises(fusestep.FusestepError, match=message):
        opt.step()
    assert [bits(param)] == before[0]


def test_the_keys_of_packed_state_are_reserved():
    for name in ("rounding_seed", "mean:codes"):
        with pytest.raises(fusestep.InvalidRule, match="keeps for itself"):
            fusestep.rule(state=[name])(lambda param, grad, state: (param, state))


@pytest.mark.gpu
def test_packed_state_takes_the_same_three_kernels_and_no_wait():
    params = parameters("cuda", SHAPES, torch.bfloat16)
    opt = fusestep.AdamW(params, max_grad_norm=1.0, **SMALLEST)
    with no_waiting():
        opt.step()
    assert gpu_kernels(opt.step) == ["fusestep_measure", "fusestep_decide", "fusestep_update"]
