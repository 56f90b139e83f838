"""Order of operations, the norm, skips and loss scaling."""

import math

import pytest
import torch
from harness import assert_follows, bits, new_gradients, oracle, parameters, snapshot

import fusestep


def test_order_is_unscale_clip_negate_all_in_float32(device):
    param = torch.nn.Parameter(torch.zeros(3000, device=device))
    param.grad = torch.randn(3000).mul(1e3).to(device)
    before = bits(param.grad), param.grad._version
    opt = fusestep.SGD([param], lr=1.0, maximize=True, loss_scale=3.0, max_grad_norm=0.7)
    opt.step()

    unscaled = param.grad.cpu() * torch.tensor(1 / 3)
    clip = torch.tensor(0.7 / (unscaled.double().norm().item() + 1e-6))
    assert torch.equal(param.detach().cpu(), unscaled * clip)
    assert not torch.equal(param.detach().cpu(), param.grad.cpu() * (torch.tensor(1 / 3) * clip))
    assert (bits(param.grad), param.grad._version) == before


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1e19, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norm_is_accurate_and_repeatable(scale, dtype, device):
    params = parameters(device, [(70_000,), (3,), (8192,)], dtype)
    new_gradients(params, scale)
    opt = fusestep.SGD(params, lr=0.0, max_grad_norm=math.inf)
    norms = []
    for _ in range(2):
        opt.step()
        norms.append(opt.grad_norm)
    expected = torch.cat([param.grad.double() for param in params]).norm().item()
    assert norms[0].item() == pytest.approx(expected, rel=1e-6, abs=0)
    assert norms[0] == norms[1] and not opt.skipped


def measured(grad):
    """Return the norm of one gradient, in the float64 that clipping uses."""
    param = torch.zeros_like(grad, requires_grad=True)
    param.grad = grad
    opt = fusestep.SGD([param], lr=0.0, max_grad_norm=math.inf)
    opt.step()
    return opt._guard.field("norm").item()


@pytest.mark.parametrize("largest", [0.0, 1e-44, 1e-38, 1.0, 3.4e38])
@pytest.mark.parametrize("others", [0.0, 2.0**-21, 3e-4, 1.0])
def test_norm_keeps_small_values_beside_a_large_one(largest, others, device):
    grad = torch.rand(8192 + 77, device=device) * (largest * others)
    grad[5] = -largest
    assert measured(grad) == pytest.approx(grad.double().norm().item(), rel=1e-9, abs=0)


def test_norm_does_not_depend_on_alignment(device):
    memory = torch.randn(3 * 8192 + 1, device=device).exp() ** 3
    assert measured(memory[1:]) == pytest.approx(measured(memory[1:].clone()), rel=1e-15, abs=0)


@pytest.mark.parametrize("values", [(math.inf,), (-math.inf, 3e38), (math.nan,), (math.inf, -math.nan)], ids=str)
def test_norm_tells_infinity_from_nan(values, device):
    grad = torch.tensor([1.0, *values], device=device)
    assert str(measured(grad)) == str(grad.double().square().sum().item())


def test_norm_does_not_depend_on_the_number_of_threads():
    params = parameters("cpu", [(1_000_000,), (70_000,)], torch.float64)
    opt = fusestep.SGD(params, lr=0.0, max_grad_norm=math.inf)
    threads, norms = torch.get_num_threads(), set()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            opt.step()
            norms.add(opt._guard.field("norm").item())
    finally:
        torch.set_num_threads(threads)
    assert len(norms) == 1


def test_huge_finite_gradients_are_clipped_to_the_limit(device):
    param = torch.nn.Parameter(torch.zeros(1000, device=device))
    param.grad = torch.full_like(param, 1e19)
    fusestep.SGD([param], lr=1.0, max_grad_norm=2.0).step()
    assert param.detach().norm().item() == pytest.approx(2.0, rel=1e-5)


def test_infinite_limit_measures_without_clipping(device):
    params = parameters(device)
    opt = fusestep.AdamW(params, max_grad_norm=math.inf)
    reference = oracle(torch.optim.AdamW, params)
    opt.step()
    assert opt.grad_norm.item() == pytest.approx(reference.step().item(), rel=1e-6)
    assert_follows(opt, params, reference)


def test_results_of_earlier_steps_can_be_kept(device):
    params = parameters(device)
    opt = fusestep.AdamW(params, max_grad_norm=1.0)
    assert opt.grad_norm is None
    opt.step()
    norm, skipped = opt.grad_norm, opt.skipped
    params[0].grad[0] = math.nan
    opt.step()
    assert norm.isfinite() and not skipped and opt.grad_norm.isnan() and opt.skipped
    assert norm.device == skipped.device == device


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("guard", [{"max_grad_norm": 1.0}, {"loss_scale": 8.0}, {"nonfinite": "skip"}], ids=str)
def test_a_skip_changes_nothing(bad, guard, device):
    params = [parameters(device, [(1100,)], dtype)[0] for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    opt = fusestep.AdamW(params, weight_decay=0.5, **guard)
    opt.step()
    before = snapshot(opt)
    for param, index in zip(params, (0, 1023, -1), strict=True):
        new_gradients(params)
        param.grad[index] = bad
        opt.step()
        assert opt.skipped and snapshot(opt) == before
    new_gradients(params)
    opt.step()
    assert not opt.skipped and opt.step_count == 2


def test_a_skipped_first_step_is_as_if_it_never_came(device):
    params = parameters(device)
    options = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    opt = fusestep.SGD(params, nonfinite="skip", **options)
    reference = oracle(torch.optim.SGD, params, **options)
    params[1].grad[0, 0] = math.inf
    opt.step()
    assert opt.step_count == 0
    for _ in range(2):
        new_gradients(params)
        opt.step()
        reference.step()
    assert_follows(opt, params, reference)


def test_without_a_guard_nothing_is_checked(device):
    (param,) = parameters(device, [(3,)])
    param.grad[0] = math.nan
    opt = fusestep.AdamW([param])
    opt.step()
    assert param.isnan().tolist() == [True, False, False]
    assert opt.grad_norm is None and not opt.skipped and opt.step_count == 1


def test_raise_names_every_parameter_at_fault(device):
    params = parameters(device)
    opt = fusestep.AdamW(zip("abc", params, strict=True), nonfinite="raise")
    opt.step()
    before = snapshot(opt)
    params[0].grad[1], params[2].grad[-1] = math.nan, math.inf
    with pytest.raises(fusestep.NonFiniteGradient, match="'a', 'c'") as caught:
        opt.step()
    assert caught.value.parameters == ("a", "c") and isinstance(caught.value, RuntimeError)
    assert snapshot(opt) == before


def test_overflow_in_unscaling_is_a_skip(device):
    (param,) = parameters(device, [(3,)])
    param.grad.fill_(3e38)
    opt = fusestep.SGD([param], loss_scale=0.25)
    opt.step()
    assert opt.skipped and param.isfinite().all()


def test_float16_gradients_are_unscaled_in_float32(device):
    params = parameters(device, dtype=torch.float16)
    new_gradients(params, 1e-3)  # once unscaled, these are below float16's range
    opt = fusestep.AdamW(params, lr=0.01, eps=1e-12, loss_scale=65536.0)
    reference = oracle(torch.optim.AdamW, params, loss_scale=65536.0, lr=0.01, eps=1e-12)
    opt.step()
    assert opt.grad_norm.item() == pytest.approx(reference.step().item(), rel=1e-6)
    assert_follows(opt, params, reference)


@pytest.mark.parametrize(("loss_scale", "factor"), [(None, 1), (128.0, 128), ("dynamic", 65536)])
def test_the_step_removes_what_scale_applies(loss_scale, factor, device):
    param = torch.nn.Parameter(torch.ones(3, device=device))
    opt = fusestep.SGD([param], lr=0.5, loss_scale=loss_scale)
    for expected in (0.5, 0.0):
        opt.zero_grad()
        opt.scale(param.sum()).backward()
        opt.step()
        assert param.grad.tolist() == [factor] * 3 and param.tolist() == [expected] * 3
    assert opt.loss_scale is None if loss_scale is None else opt.loss_scale == factor


def test_dynamic_scale_has_a_floor_and_training_goes_on(device):
    param = torch.nn.Parameter(torch.ones(3, device=device))
    opt = fusestep.SGD([param], lr=0.5, loss_scale="dynamic")
    param.grad = torch.full_like(param, math.nan)
    opt.step()
    assert opt.loss_scale == 32768
    for _ in range(39):
        opt.step()
    assert opt.loss_scale == 1
    opt.zero_grad()
    opt.scale(param.sum()).backward()
    opt.step()
    assert param.tolist() == [0.5] * 3 and opt.step_count == 1


@pytest.mark.parametrize(("start", "end"), [(4.0, 8.0), (2.0**24, 2.0**24)])
def test_dynamic_scale_grows_after_2000_good_steps_up_to_a_ceiling(start, end, device):
    params = parameters(device, [(3,)])
    opt = fusestep.SGD(params, loss_scale="dynamic")
    saved = opt.state_dict()
    saved["param_groups"][0].update(dynamic_scale=start, good_steps=1998)
    opt.load_state_dict(saved)
    opt.step()
    assert opt.loss_scale == start
    opt.step()
    assert opt.loss_scale == end and opt.state_dict()["param_groups"][0]["good_steps"] == 0


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_gives_the_scale_and_adds_its_skip_flag(unscale_first, device):
    params = parameters(device)
    opt = fusestep.AdamW(params, lr=0.01, max_grad_norm=None if unscale_first else 1.0)
    reference = oracle(torch.optim.AdamW, params, lr=0.01)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    for factor in (1.0, math.inf, 2.0):
        opt.zero_grad()
        scaler.scale(sum(param.sin().sum() for param in params) * factor).backward()
        scale = scaler.get_scale()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        assert opt.skipped == (factor == math.inf)
        if factor != math.inf:
            for param in params:
                param.grad /= 1.0 if unscale_first else scale
            reference.step(opt.max_grad_norm)
    assert scaler.get_scale() == 512 and opt.step_count == 2
    assert_follows(opt, params, reference)


def test_grad_scaler_with_loss_scale_is_refused():
    params = parameters("cpu")
    opt = fusestep.AdamW(params, loss_scale=4.0)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(params[0].sum()).backward()
    before = snapshot(opt)
    with pytest.raises(fusestep.InvalidOption, match="GradScaler"):
        scaler.step(opt)
    assert snapshot(opt) == before and not hasattr(opt, "grad_scale")


def test_a_step_with_no_gradients_is_not_counted(device):
    params = parameters(device)
    opt = fusestep.AdamW(params, max_grad_norm=1.0)
    for steps in (0, 1):
        opt.zero_grad()
        before = snapshot(opt)
        opt.step()
        assert snapshot(opt) == before and opt.step_count == steps
        assert opt.grad_norm == 0 and not opt.skipped
        new_gradients(params)
        opt.step()


@pytest.mark.filterwarnings("error")
def test_a_dynamic_scale_that_was_never_applied_warns_once():
    params = parameters("cpu")
    forgetful, careful = (fusestep.SGD(params, loss_scale="dynamic") for _ in range(2))
    with pytest.warns(fusestep.FusestepWarning, match="never called"):
        forgetful.step()
    forgetful.step()
    careful.scale(params[0].sum()).backward()
    careful.step()
