"""Prodigy's ``d``, as an example of state that belongs to the whole optimizer."""

import copy
import math

import pytest
import torch
from harness import assert_follows, bits, oracle, parameters, twins
from references import FIRST

import fusestep

(PRODIGY,) = (row for row in FIRST if row.name == "Prodigy")


def pull(params):
    for param in params:
        param.grad = param.detach() + 1


def test_groups_share_d_and_one_with_no_rate_or_no_gradients_stands_aside(device):
    params = parameters(device, [(5,), (9,), (33, 7), (4,)])

    def groups(tensors):
        return [
            {"params": tensors[:1]},
            {"params": tensors[1:2], "lr": 0.0},
            {"params": tensors[2:], "weight_decay": 0.5},
        ]

    opt = fusestep.Prodigy(groups(params), d0=1e-3)
    reference = oracle(lambda copies: PRODIGY.their_class()(groups(copies), d0=1e-3), params)
    assert opt.param_groups[2]["d"] == 1e-3
    for step in range(6):
        pull(params)
        params[0].grad = None if step % 2 else params[0].grad
        params[3].grad = None if step < 3 else params[3].grad
        opt.step()
        reference.step()
    assert_follows(opt, params, reference, 1e-5)
    expected = reference.optimizer.param_groups[0]["d"]
    assert expected > 2e-3 and [float(group["d"]) for group in opt.param_groups] == pytest.approx(
        [expected] * 3, rel=1e-3
    )


def test_a_warm_up_from_zero_and_zero_gradients_move_nothing():
    params = parameters("cpu")
    opt, reference = fusestep.Prodigy(params, weight_decay=1.0), oracle(PRODIGY.their_class(), params, weight_decay=1.0)
    for rate, scale in ((0.0, 1), (1.0, 0), (0.5, 1), (1.0, 1)):
        pull(params)
        for param in params:
            param.grad *= scale
        opt.learning_rate = reference.optimizer.param_groups[0]["lr"] = rate
        opt.step()
        reference.step()
        assert opt.param_groups[0]["k"] == reference.optimizer.param_groups[0]["k"]
    assert_follows(opt, params, reference, 1e-6)


def test_d_may_be_set_by_hand_and_a_new_group_joins_it():
    first, late, _ = params = parameters("cpu")
    opt = fusestep.Prodigy([first])
    opt.step()
    opt.param_groups[0].update(d=0.25, d_max=torch.tensor(0.25))
    opt.add_param_group({"params": [late]})
    before = late.detach().clone()
    opt.step()
    assert opt.param_groups[0]["d"] is opt.param_groups[1]["d"] and opt.param_groups[1]["d"] == 0.25
    assert torch.equal(opt.state[late]["p0"], before) and (late - before).abs().mean() > 0.1

    weights = list(map(bits, params))
    opt.param_groups[1]["d"] = "large"
    with pytest.raises(fusestep.InvalidState, match="group 1 has d='large'"):
        opt.step()
    assert list(map(bits, params)) == weights


@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0, None])
def test_a_saved_d_that_no_run_can_have_is_refused(value):
    opt = fusestep.Prodigy(parameters("cpu"))
    opt.step()
    saved = copy.deepcopy(opt.state_dict())
    assert type(saved["param_groups"][0]["d"]) is float
    saved["param_groups"][0]["d"] = value
    with pytest.raises(fusestep.InvalidState, match=r"group 0 has .*d"):
        opt.load_state_dict(saved)
    assert opt.param_groups[0]["d"] == 1e-6


def test_the_first_weights_are_the_masters_and_stay_exact(narrow_small_tensors):
    (param,) = parameters("cpu", [(64,)], torch.bfloat16)
    opt = fusestep.Prodigy([param], state_dtype=torch.int8)
    opt.state[param]["master_remainder"] = torch.full((64,), 123, dtype=torch.int16)
    start = opt.master(param)
    opt.step()
    assert torch.equal(opt.state[param]["p0"], start) and not torch.equal(start, param.detach().float())


@pytest.mark.gpu
def test_one_estimate_spans_the_cpu_and_the_gpu():
    params = [*parameters("cpu"), *parameters("cuda")]
    together = [param.detach().cpu().requires_grad_() for param in twins(params)]
    for group in (params, together):
        opt = fusestep.Prodigy(group, d0=1e-3)
        for _ in range(5):
            pull(group)
            opt.step()
    torch.testing.assert_close([param.cpu() for param in params], together)
