"""A change between two steps costs in proportion to what changed, and gives what a fresh plan would."""

import random
import sys

import pytest
import torch
from harness import new_gradients, parameters, snapshot

import fusestep
from fusestep.optim.step import params as step_params


def count_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_moved_parameter_or_moment_needs_no_new_plan(device):
    params = parameters(device)
    opt = fusestep.AdamW(params, max_grad_norm=1.0)
    opt.step()
    plan, old = opt._plans.plan, [params[1].data, opt.state[params[2]]["exp_avg"]]
    params[1].data, opt.state[params[2]]["exp_avg"] = kept = [tensor.clone() for tensor in old]
    before = [tensor.tolist() for tensor in old]
    opt.step()
    assert opt._plans.plan is plan and [tensor.tolist() for tensor in old] == before
    assert all(tensor.tolist() != values for tensor, values in zip(kept, before, strict=True))


def test_a_parameter_moved_onto_another_is_still_refused(device):
    params = parameters(device, [(8,), (16,)])
    opt = fusestep.AdamW(zip("ab", params, strict=True), max_grad_norm=1.0)
    opt.step()
    params[0].data = params[1].data[4:12]
    before = snapshot(opt)
    with pytest.raises(fusestep.InvalidTensor, match="shares memory"):
        opt.step()
    assert snapshot(opt) == before


def test_only_the_parameter_that_changed_is_checked_again(monkeypatch):
    params = parameters("cpu", [(4,)] * 20)
    opt = fusestep.AdamW(params)
    opt.step()
    checked, check = [], step_params.check_param_and_grad
    monkeypatch.setattr(step_params, "check_param_and_grad", lambda *given: checked.append(given[0]) or check(*given))
    del opt.state[params[7]]
    opt.step()
    assert checked == ["param_groups[0][7]"]


def _move(param, opt):
    param.data = param.data.clone()


def _misalign(param, opt):
    param.data = param.new_empty(param.numel() + 1)[1:].view(param.shape).copy_(param.data)


def _cast(param, opt):
    param.data = param.data.to(torch.bfloat16 if param.dtype == torch.float32 else torch.float32)
    param.grad = None


def _transpose(param, opt):
    param.data = param.data.T.contiguous().T if param.is_contiguous() else param.data.contiguous()


def _move_state(param, opt):
    opt.state[param].update({key: value.clone() for key, value in opt.state[param].items()})


def _reseed(param, opt):
    if "rounding_seed" in opt.state[param]:
        opt.state[param]["rounding_seed"] = opt.state[param]["rounding_seed"] + 1


def _freeze(param, opt):
    param.requires_grad_(not param.requires_grad)


def _switch(param, opt):
    group = opt.param_groups[0]
    group["nesterov" if "nesterov" in group else "amsgrad"] ^= True


CHANGES = [
    _move,
    _misalign,
    _cast,
    _transpose,
    _move_state,
    _reseed,
    _freeze,
    _switch,
    lambda p, opt: opt.state.pop(p, 0),
]


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("SGD", {"momentum": 0.9, "master_weights": "stochastic"}), ("Muon", {"ns_dtype": torch.float32})],
)
def test_random_changes_give_what_a_fresh_plan_would(name, options, device):
    def run(reuse):
        torch.manual_seed(0)
        draw, params = random.Random(1), parameters(device, [(4, 6), (6, 4), (3, 5)])
        opt = getattr(fusestep, name)([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=1.0, **options)
        for _ in range(16):
            for change in draw.sample(CHANGES, draw.randrange(3)):
                change(draw.choice(params), opt)
            opt.zero_grad()
            new_gradients([param for param in params if param.requires_grad and draw.random() < 0.8])
            opt._plans.plan = opt._plans.plan if reuse else None
            opt.step()
            yield snapshot(opt)

    assert list(run(reuse=True)) == list(run(reuse=False))


@pytest.mark.parametrize("work", ["groups", "masters"])
def test_work_grows_in_proportion_to_the_number_of_parameters(work):
    def calls(count):
        params = [torch.nn.Parameter(torch.ones(1)) for _ in range(count)]
        if work == "groups":
            return count_calls(lambda: fusestep.AdamW([{"params": [param]} for param in params]))
        opt = fusestep.AdamW(params)
        return count_calls(lambda: [opt.master(param) for param in params])

    calls(1)  # which imports and compiles
    assert calls(400) < 4.1 * calls(100)


def test_master_follows_edits_of_the_groups():
    a, b, c = parameters("cpu")
    opt = fusestep.AdamW([a, b])
    assert torch.equal(opt.master(b), b)
    opt.param_groups[0]["params"][:] = [c, a]
    assert torch.equal(opt.master(a), a) and torch.equal(opt.master(c), c)
    with pytest.raises(fusestep.UnknownParameter):
        opt.master(b)
