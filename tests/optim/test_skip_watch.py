"""The warning for a run that only skips."""

import copy
import math
import warnings

import pytest
import torch

import fusestep

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def warned_at(step, values, place="cpu"):
    """Call ``step`` with each value, and return the positions at which it warned."""
    positions = []
    for position, value in enumerate(values):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(torch.tensor(value, device=place))
        positions += [position for warning in caught if "steps in a row" in str(warning.message)]
    return positions


def training(place="cpu", **options):
    model = torch.nn.Linear(2, 1, device=place)
    opt = fusestep.SGD(model.parameters(), lr=0.0, **options)

    def step(factor):
        opt.zero_grad()
        opt.scale((model.weight.sum() + model.bias.sum()) * factor).backward()
        opt.step()

    return model, opt, step


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["plain", "in_backward", "captured"])
def test_each_stretch_of_skips_warns_once(kind, place):
    model, opt, step = training(place, nonfinite="skip", in_backward=kind == "in_backward")
    step = fusestep.capture(model, opt, strict=True)(step) if kind == "captured" else step
    first, second = warned_at(step, [1.0] * 10 + [math.nan] * 140 + [1.0] + [math.inf] * 100, place)
    assert 60 <= first <= 110 and 200 <= second <= 250


def test_skips_between_updates_and_steps_without_gradients_do_not_warn():
    _, opt, step = training(max_grad_norm=1.0)
    assert warned_at(step, ([math.nan] * 45 + [1.0]) * 4) == []
    opt.zero_grad()
    assert warned_at(lambda _: opt.step(), [0.0] * 120) == []


def test_a_loss_scale_s_start_does_not_warn():
    _, opt, step = training(loss_scale="dynamic")
    assert warned_at(step, [3e38] * 80) == [] and opt.step_count == 64

    model, opt, _ = training()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**120)

    def scaled_step(factor):
        opt.zero_grad()
        scaler.scale(model.weight.sum() * factor).backward()
        scaler.step(opt)
        scaler.update()

    assert warned_at(scaled_step, [3e38] * 130) == [] and opt.step_count == 10
    assert len(warned_at(scaled_step, [math.nan] * 200)) == 1


@pytest.mark.parametrize("place", PLACES)
def test_going_back_to_a_checkpoint_is_no_skip(place):
    _, opt, step = training(place, max_grad_norm=1.0)
    assert warned_at(step, [1.0], place) == []
    saved = copy.deepcopy(opt).state_dict()
    assert warned_at(lambda value: (opt.load_state_dict(saved), step(value)), [1.0] * 100, place) == []


@pytest.mark.gpu
def test_it_never_waits_for_the_gpu():
    _, opt, step = training("cuda", max_grad_norm=1.0)
    step(torch.tensor(math.nan, device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.warns(fusestep.FusestepWarning, match="steps in a row"):
            for _ in range(300):
                opt.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
