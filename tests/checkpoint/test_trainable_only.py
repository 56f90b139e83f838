"""Checkpoints that leave out the frozen weights."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from training import frozen

import fusestep


def build(optimizer=fusestep.AdamW, dtype=torch.float32):
    """Return a run whose layers 0 and 1 are frozen and tied. Layer 2 has buffers, and 3 and 4 are trained and tied."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.BatchNorm1d(4) if i == 2 else nn.Linear(4, 4, bias=False) for i in range(5))).to(dtype)
    model[1].weight, model[4].weight = model[0].weight, model[3].weight
    model[0].requires_grad_(False)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.1)}


def train(run, steps=2):
    for _ in range(steps):
        run["model"](torch.randn(8, 4, dtype=run["model"][0].weight.dtype)).sin().sum().backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
    return run


def state(run):
    return frozen([part.state_dict() for part in run.values()])


def weights_in(path):
    return {name for name in safetensors.torch.load_file(path) if name.endswith(".weight")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [(fusestep.AdamW, torch.bfloat16), (torch.optim.AdamW, torch.float32)],
    ids=["ours", "torch"],
)
def test_a_run_resumes_bit_for_bit(optimizer, dtype, path):
    first = train(build(optimizer, dtype))
    fusestep.save(path, **first, trainable_only=True)
    assert weights_in(path) == {"2.weight", "3.weight"}
    expected = state(train(first))
    info = fusestep.load(path, **(second := build(optimizer, dtype)))
    assert info.missing == () and state(train(second)) == expected


def test_frozen_weights_are_left_alone_whatever_wraps_the_model(path):
    fusestep.save(path, model=(model := train(build())["model"]), trainable_only=True)
    other = build()["model"].requires_grad_(False)
    other[0].weight.fill_(7)
    fusestep.load(path, model=nn.ModuleDict({"module": other}))
    assert (other[1].weight == 7).all() and torch.equal(other[4].weight, model[4].weight)


def test_a_weight_that_was_trained_and_then_frozen_is_kept_from_run_to_run(path):
    first = train(build())
    first["model"][3].requires_grad_(False)
    fusestep.save(path, **first, trainable_only=True)
    for _ in range(2):  # these have no optimizer to show that it was trained
        (model := build()["model"])[3].requires_grad_(False)
        fusestep.load(path, model=model)
        fusestep.save(path, model=model, trainable_only=True)
        assert frozen(model.state_dict()) == frozen(first["model"].state_dict())


def test_a_weight_that_an_earlier_save_held_is_kept_under_an_optimizer_without_state(path):
    fusestep.save(path, **(run := train(build(torch.optim.SGD))), trainable_only=True)
    run["model"].requires_grad_(False)
    fusestep.save(path, **run, trainable_only=True)
    assert weights_in(path) == {"2.weight", "3.weight"}


CHANGES = {
    "thawed": (lambda model: model[0].requires_grad_(), "'0.weight'.*must be frozen here too"),
    "reshaped": (lambda model: setattr(model[0].weight, "data", torch.ones(2)), "'0.weight'.*same shapes"),
    "a new trained layer": (lambda model: model.append(nn.Linear(1, 1)), "'5.weight'.*another model's"),
    "a new frozen layer": (lambda model: model.append(nn.Linear(1, 1).requires_grad_(False)), "'5.weight'"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_weight_that_is_really_missing_is_refused(case, path):
    fusestep.save(path, **train(build()), trainable_only=True)
    change, message = CHANGES[case]
    change(model := build()["model"])
    before = frozen(model.state_dict())
    with pytest.raises(fusestep.CheckpointMismatch, match=message):
        fusestep.load(path, model=model)
    assert frozen(model.state_dict()) == before
    assert fusestep.load(path, model=model, strict=False).missing


def test_an_ordinary_file_must_have_the_frozen_weights(path):
    model = build()["model"]
    fusestep.save(path, model=model[2:])
    with pytest.raises(fusestep.CheckpointMismatch, match=r"lacks '0\.weight'"):
        fusestep.load(path, model=model)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("a.oam", {}, fusestep.UnsupportedContent, "whole model"),
        ("a.safetensors", {"positional": True}, fusestep.UnsupportedContent, "every parameter"),
        ("a.safetensors", {"model": None}, fusestep.InvalidOption, "with a model"),
        ("a.safetensors", {"trainable_only": "no"}, fusestep.InvalidOption, "True or False"),
    ],
)
def test_what_cannot_go_with_it_is_refused(name, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        fusestep.save(tmp_path / name, **{"model": build()["model"], "trainable_only": True, **options})
    assert not any(tmp_path.iterdir())


def test_a_manager_rotates_across_a_thaw_and_keeps_a_whole_checkpoint(tmp_path):
    whole = fusestep.CheckpointManager(tmp_path, **build()).save(0)
    for thawed in (False, True):
        run = build()
        with fusestep.CheckpointManager(tmp_path, **run, keep=1, background=True, trainable_only=True) as manager:
            manager.resume()
            run["model"][0].requires_grad_(thawed)
            train(run)
            latest = manager.save()
        assert manager.checkpoints == (whole, latest) and ("0.weight" in weights_in(latest)) == thawed
    assert fusestep.CheckpointManager(tmp_path, **(again := build())).resume().step == 4 and state(again) == state(run)


def test_a_stored_file_opens():
    """The fixture is of a ``Linear(2, 2)`` with a frozen weight and a bias of 3."""
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    fusestep.load(Path(__file__).parent / "fixtures" / "trainable-only.safetensors", model=model)
    assert model.bias.tolist() == [3, 3]
