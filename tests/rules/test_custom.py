"""Rules that users write: the features that they get, and the errors when they cannot be fused."""

import copy
import gc
import io
import itertools
import math
import pickle

import pytest
import torch
from harness import new_gradients, parameters, snapshot

import fusestep
from fusestep import FusedOptimizer, State


@fusestep.rule(state=["momentum"], limits={"beta": (0, 1)})
def signum(param, grad, momentum, *, lr, beta=0.9):
    momentum = beta * momentum + (1 - beta) * grad
    return param - lr * momentum.sign(), momentum


@fusestep.rule(state=[State("total", start=2.0), State("peak", start="floor", when="track")])
def mixed(param, grad, total, peak, *, lr, step, beta=0.5, floor=0.25, track=False, shape="plain", cap=None):
    total = beta * total + (grad.abs() if shape == "abs" else grad) / step
    if track:
        peak = torch.maximum(peak, total)
    return param - lr * (total if cap is None else total.clamp(max=cap)), total, peak


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_rule_gets_the_guard_masters_and_checkpoints(dtype, device):
    (param,) = parameters(device, [(3000,)], dtype)
    weight, momentum = param.detach().cpu().double(), torch.zeros(3000).double()

    def build():
        return FusedOptimizer([param], signum, lr=1e-4, max_grad_norm=1.0, loss_scale=4.0)

    opt = build()
    for scale in (1.0, math.nan, 3.0, 1.0):
        new_gradients([param], scale)
        opt.step()
        if scale == scale:
            grad = param.grad.cpu().double()
            weight, momentum = signum(weight, grad / grad.norm(), momentum, lr=1e-4)
        file = io.BytesIO()
        torch.save(opt.state_dict(), file)
        opt = build()
        opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert opt.step_count == 3
    torch.testing.assert_close(opt.master(param).cpu().double(), weight, rtol=0, atol=1e-6)
    torch.testing.assert_close(opt.state[param]["momentum"].cpu().double(), momentum, rtol=0, atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"track": True, "floor": 3.0}, {"shape": "abs", "cap": 1.5}], ids=str)
def test_start_values_step_and_switches(options, device):
    (param,) = parameters(device, [(50,)])
    opt = FusedOptimizer([param], mixed, lr=0.1, **options)
    values = param.detach().clone(), torch.full_like(param, 2.0), torch.full_like(param, 3.0)
    for step in (1, 2, 3):
        opt.step()
        values = mixed(values[0], param.grad, *values[1:], lr=0.1, step=step, **options)
    torch.testing.assert_close(param.detach(), values[0])
    assert ("peak" in opt.state[param]) == ("track" in options)
    torch.testing.assert_close(opt.state[param].get("peak", values[2]), values[2])


def test_a_direct_call_gives_tensors_for_numbers_and_takes_its_tensors_by_name_too():
    @fusestep.rule
    def rooted(param, grad, *, lr, step, beta=0.25):
        return param - lr * beta.sqrt() * step.clamp(max=2) * grad

    one = torch.ones(1)
    assert rooted(one, one, lr=0.5, step=3) == rooted(lr=0.5, step=3, param=one, grad=one) == 0.5
    elsewhere = one.to("meta")
    assert signum(elsewhere, elsewhere, elsewhere, lr=0.5)[0].is_meta


def test_a_rule_without_state_may_return_one_tensor_and_work_in_place(device):
    @fusestep.rule
    def plain(param, grad, *, rate):
        param.data -= grad.mul_(2) * rate / 2
        return param.sub_(grad / 2, alpha=rate)

    (param,) = parameters(device, [(5,)], torch.bfloat16)
    grad, expected = param.grad.clone(), param.detach().float() - param.grad.float()
    opt = FusedOptimizer([param], plain, rate=0.5)
    opt.step()
    assert torch.equal(opt.master(param), expected) and torch.equal(param.grad, grad)
    with pytest.raises(fusestep.InvalidOption, match="no keyword `lr`"):
        opt.learning_rate = 1.0


def test_one_optimizer_mixes_rules_and_each_keeps_its_own_defaults(device):
    params, apart = (parameters(device) for _ in range(2))
    for param, twin in zip(params, apart, strict=True):
        twin.data, twin.grad = param.detach().clone(), param.grad
    opt = FusedOptimizer([{"params": params[:1]}, {"params": params[1:], "rule": mixed}], signum, lr=0.1)
    for optimizer in (opt, FusedOptimizer(apart[:1], signum, lr=0.1), FusedOptimizer(apart[1:], mixed, lr=0.1)):
        optimizer.step()
    assert all(map(torch.equal, params, apart))
    assert [group["beta"] for group in opt.param_groups] == [0.9, 0.5]


def test_a_named_optimizer_may_have_a_group_with_another_rule():
    params = parameters("cpu")
    opt = fusestep.AdamW([{"params": params[:1]}, {"params": params[1:], "rule": signum}], max_grad_norm=1.0)
    opt.step()
    opt.load_state_dict(opt.state_dict())
    assert [set(opt.state[param]) for param in params[:2]] == [{"step", "exp_avg", "exp_avg_sq"}, {"step", "momentum"}]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_copies_share_the_rule(clone):
    opt = FusedOptimizer(parameters("cpu"), signum, lr=0.1)
    opt.step()
    assert clone(opt)._rule is signum and snapshot(clone(opt)) == snapshot(opt)


@pytest.mark.parametrize("source", [fusestep.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("target", [fusestep.Lion, lambda params: FusedOptimizer(params, signum, lr=0.1)])
def test_another_rules_state_is_refused(source, target):
    params = parameters("cpu")
    saved = source(params)
    saved.step()
    with pytest.raises(fusestep.GroupMismatch):
        target(params).load_state_dict(saved.state_dict())


OUTSIDE = torch.ones(())
CALLS = itertools.count()
REFUSED = {
    "uses `flip`": lambda p, g, m, *, lr: (p - g.flip(0), m),
    "uses `select`": lambda p, g, m, *, lr: (p - g[0], m),
    "uses `view`": lambda p, g, m, *, lr: (p - g.view(-1), m),
    "uses `randn_like`": lambda p, g, m, *, lr: (p - torch.randn_like(g), m),
    "uses `zeros`": lambda p, g, m, *, lr: (p + torch.zeros(1), m),
    "uses `index`": lambda p, g, m, *, lr: (p - g[g > 0], m),
    "assigns to `.data`": lambda p, g, m, *, lr: (setattr(p, "data", p - g), m),
    "reads `nbytes`": lambda p, g, m, *, lr: (p - g / g.nbytes, m),
    "value in Python.*torch.where": lambda p, g, m, *, lr: (p if g.max() > 0 else g, m),
    "value in Python.*bool or a string": lambda p, g, m, *, lr: (p if lr > 0 else g, m),
    "value in Python.*instead of math": lambda p, g, m, *, lr: (p - math.sqrt(lr), m),
    "value in Python.*inside": lambda p, g, m, *, lr: (p - g.tolist()[0], m),
    "value in Python.*kernel": lambda p, g, m, *, lr: (torch.nan_to_num(p, lr), m),
    "not one of its arguments": lambda p, g, m, *, lr: (p - OUTSIDE * g, m),
    "second call": lambda p, g, m, *, lr: (p - next(CALLS) * g, m),
    "computes `mul` in torch.float16": lambda p, g, m, *, lr: (p - g.half() * 2, m),
    "uses torch.complex64": lambda p, g, m, *, lr: ((p * 1j).abs(), m),
    "returns 1 values, not 2; return param, m": lambda p, g, m, *, lr: p - g,
    "returns 3 values": lambda p, g, m, *, lr: (p, m, g),
    "returns None for `m`": lambda p, g, m, *, lr: (p, None),
    "AttributeError": lambda p, g, m, *, lr: (p.no_such_method(), m),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_rule_that_cannot_be_fused_is_refused_at_once_with_its_line(message):
    function = REFUSED[message]
    with pytest.raises(fusestep.InvalidRule, match=message) as caught:
        FusedOptimizer(parameters("cpu"), fusestep.rule(state=["m"])(function), lr=0.1)
    assert caught.value.location == f"{__file__}:{function.__code__.co_firstlineno}"
    assert str(caught.value).startswith(caught.value.location)


def test_a_switch_that_leads_to_a_refusal_later_changes_nothing():
    @fusestep.rule
    def sometimes(param, grad, *, centre=False):
        if centre:
            grad = grad - grad.median()
        return param - grad

    opt = FusedOptimizer(parameters("cpu"), sometimes)
    opt.step()
    before = snapshot(opt)
    opt.param_groups[0]["centre"] = True
    with pytest.raises(fusestep.InvalidRule, match=r"grad = grad - grad\.median\(\)"):
        opt.step()
    assert snapshot(opt) == before


@pytest.mark.parametrize(
    ("declaration", "function", "message"),
    [
        ({"state": ["m"]}, lambda p, g, m, lr: 0, "keywords after the star"),
        ({"state": ["m"]}, lambda p, g, *, lr: 0, "param, grad, m"),
        ({}, lambda p, g, **options: 0, "keywords after the star"),
        ({"state": ["step"]}, lambda p, g, m: 0, "`step`"),
        ({}, lambda p, g, *, maximize: 0, "`maximize`"),
        ({"state": ["m", "m"]}, lambda p, g, m, n: 0, "twice"),
        ({"state": [State("m", when="on")]}, lambda p, g, m: 0, "no keyword `on`"),
        ({"limits": {"beta": (0, 1)}}, lambda p, g: 0, "no keyword `beta`"),
        ({}, ["m"], "state="),
    ],
)
def test_a_bad_declaration_is_refused(declaration, function, message):
    with pytest.raises(fusestep.InvalidRule, match=message):
        fusestep.rule(**declaration)(function)


@pytest.mark.parametrize(
    ("options", "option"),
    [({}, "lr"), ({"lr": 0.1, "beta": 1.0}, "beta"), ({"lr": 0.1, "betta": 0.5}, "betta"), ({"lr": -1}, "lr")],
)
def test_a_bad_keyword_is_refused(options, option):
    with pytest.raises(fusestep.InvalidOption) as caught:
        FusedOptimizer(parameters("cpu"), signum, **options)
    assert caught.value.option == option


def test_a_plain_function_is_no_rule():
    with pytest.raises(fusestep.InvalidOption, match=r"@fusestep\.rule"):
        FusedOptimizer(parameters("cpu"), signum.function, lr=0.1)


def test_centred_rmsprop_stays_finite_under_a_steady_gradient():
    params = parameters("cpu", [(1000,)])
    opt = fusestep.RMSprop(params, lr=1e-9, alpha=0.5, centered=True)
    for _ in range(40):
        opt.step()
    assert params[0].isfinite().all()


def test_a_group_dict_that_is_used_again_does_not_bring_a_rule_along():
    groups = [{"params": parameters("cpu")}]
    FusedOptimizer(groups, signum, lr=0.1)
    opt = fusestep.AdamW(groups)
    opt.step()
    assert "adam on float32" in opt.explain()


def test_another_rule_takes_only_the_rate_and_what_it_lacks_from_the_constructor():
    @fusestep.rule
    def own(param, grad, *, beta, lr=5.0, eps=1e-3):
        return param - lr * beta * grad / eps

    a, b, _ = parameters("cpu")
    opt = fusestep.AdamW([{"params": [a]}, {"params": [b], "rule": own, "beta": 1.0}], lr=0.1)
    assert (opt.param_groups[1]["lr"], opt.param_groups[1]["eps"]) == (0.1, 1e-3)
    assert FusedOptimizer([{"params": [a], "rule": own}], signum, lr=0.1, beta=0.2).param_groups[0]["beta"] == 0.2
    with pytest.raises(fusestep.InvalidOption, match="needs `beta`"):
        FusedOptimizer([{"params": [a], "rule": own}], signum, lr=0.1)


def test_literals_do_not_follow_a_narrow_default_dtype():
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        FusedOptimizer([param], fusestep.rule(lambda p, g: torch.where(g > 0, 1.001, 0.999))).step()
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert param == 1.001


def test_a_rule_is_steady_whenever_its_garbage_is_collected():
    calls = itertools.count()

    @fusestep.rule()
    def littering(param, grad, *, lr):
        cycle = [lr * grad]
        cycle.append(cycle)
        result = param - cycle[0]
        del cycle
        if next(calls) % 2:
            gc.collect(0)
        return result

    param = torch.nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    gc.disable()
    try:
        FusedOptimizer([param], littering, lr=0.25).step()
    finally:
        gc.enable()
    assert param.tolist() == [0.75] * 3
