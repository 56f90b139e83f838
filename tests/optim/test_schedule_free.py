"""The two modes of ``ScheduleFreeAdamW``. ``test_references.py`` has its steps."""

import pytest
import torch
from harness import assert_follows, bits, new_gradients, on_real_devices, oracle, parameters, snapshot
from torch import nn

import fusestep
from fusestep.callbacks import Validation
from fusestep.optim import weight_swap


def train(opt, params, steps, seed=0):
    torch.manual_seed(seed)
    opt.train()
    for _ in range(steps):
        new_gradients(params)
        opt.step()
    return opt


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_both_modes_follow_the_reference_through_the_masters(dtype, place, monkeypatch):
    schedulefree = pytest.importorskip("schedulefree")
    monkeypatch.setattr(weight_swap, "_PIECE", 50)
    params = parameters(place, [(), (0, 3), (33, 7)], dtype)
    options = {"lr": 0.01, "warmup_steps": 3}
    opt, reference = (
        fusestep.ScheduleFreeAdamW(params, **options),
        oracle(schedulefree.AdamWScheduleFree, params, **options),
    )
    for _ in range(8):
        for each in (opt, opt, reference.optimizer):
            each.train()
        new_gradients(params)
        opt.step(), reference.step()
        for each in (opt, opt, reference.optimizer):
            each.eval()
        assert_follows(opt, params, reference)
        torch.testing.assert_close(params[2], reference.params[2].to(params[2]))


def test_a_long_run_keeps_the_weights_of_its_mean():
    schedulefree = pytest.importorskip("schedulefree")
    params = parameters("cpu", [(2,)])
    opt, reference = fusestep.ScheduleFreeAdamW(params), train(schedulefree.AdamWScheduleFree(params), params, 1)
    reference.param_groups[0].update(k=10**7, weight_sum=10**7 * 0.0025**2)
    opt.load_state_dict(reference.state_dict())
    for _ in range(100):
        opt.step()
    assert opt.torch_state_dict()["param_groups"][0]["weight_sum"] == pytest.approx((10**7 + 100) * 0.0025**2, rel=2e-7)


@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
def test_a_checkpoint_resumes_from_either_mode(saved_in, loaded_in, tmp_path):
    models = [nn.ParameterList(parameters("cpu", dtype=torch.bfloat16)) for _ in range(2)]
    opt, other = (train(fusestep.ScheduleFreeAdamW(model.parameters(), 0.1), model, 3) for model in models)
    getattr(opt, saved_in)(), getattr(other, loaded_in)()
    fusestep.save(tmp_path / "run.safetensors", model=models[0], optimizer=opt)
    fusestep.load(tmp_path / "run.safetensors", model=models[1], optimizer=other)
    assert snapshot(train(opt, models[0], 2)) == snapshot(train(other, models[1], 2))


def test_it_does_not_step_in_evaluation_mode_and_a_new_group_joins_the_mode():
    first, second = parameters("cpu", [(3,), (4,)])
    opt = fusestep.ScheduleFreeAdamW([first], ema_decay=0.5)
    for _ in range(2):
        before = snapshot(opt)
        with pytest.raises(fusestep.InvalidState, match=r"Call opt\.train\(\)"):
            opt.step()
        assert snapshot(opt) == before
        train(opt, [first], 2).eval()
    opt.train()
    opt.add_param_group({"params": [second], "rule": fusestep.rules.sgd})
    opt.step()
    weight = second.detach().clone()
    with opt.averaged(), pytest.raises(fusestep.InvalidState, match="would change the mode"):
        opt.eval()
    opt.eval()
    assert torch.equal(second, weight)
    with pytest.raises(fusestep.InvalidOption, match="first must be above 0"):
        fusestep.ScheduleFreeAdamW([first], betas=(0.0, 0.9))


def test_a_loop_validates_the_mean_and_that_leaves_no_trace():
    results = []
    for every in (2, 9):
        torch.manual_seed(0)
        params, seen = parameters("cpu", dtype=torch.bfloat16), []
        opt = train(fusestep.ScheduleFreeAdamW(params, 0.1), params, 0)
        validation = Validation(
            lambda seen=seen, o=opt, p=params[1]: seen.append((bits(p), o.master(p))) or 0.0, every=every
        )
        for _ in fusestep.Loop(None, opt, steps=5, callbacks=[validation]):
            opt.step()
        results.append(snapshot(opt))
        opt.eval()
        assert seen[-1][0] == bits(params[1]) and torch.equal(seen[-1][1], opt.master(params[1]))
    assert results[0] == results[1]


@pytest.mark.parametrize("decay", [None, 0.9])
def test_weights_that_are_set_after_a_skipped_first_step_are_the_start(decay):
    (param,) = parameters("cpu", [(3,)])
    opt = train(fusestep.ScheduleFreeAdamW([param], nonfinite="skip", ema_decay=decay), [param], 0)
    param.grad[0] = torch.nan
    opt.step()
    param.data.fill_(5.0)
    for steps in (0, 2):
        with train(opt, [param], steps).averaged():
            assert (param - 5).abs().max() < 0.01
        opt.eval()
        assert (param - 5).abs().max() < 0.01
