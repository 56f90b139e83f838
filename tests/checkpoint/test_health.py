"""Whatever is saved can be resumed, and a good checkpoint is never given up for a bad one."""

import errno
import math
from unittest import mock

import pytest
import torch
from harness import on_real_devices
from torch import nn
from training import frozen

import fusestep
from fusestep import CheckpointManager, FusestepWarning, InvalidState
from fusestep.checkpoint import files, health
from fusestep.checkpoint.formats import native


class Plain(torch.optim.Optimizer):
    """An optimizer whose state the loader does not check."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["trace"] = param.grad.clone()


def build(optimizer=torch.optim.Adam, width=2, device="cpu"):
    torch.manual_seed(0)
    model, average = nn.Linear(2, width, device=device), nn.Linear(2, 2, device=device)
    model.register_buffer("seen", torch.zeros(2, device=device))
    parts = {"model": model, "optimizer": optimizer(model.parameters()), "objects": {"average": average}}
    return step(parts | {"scaler": torch.amp.GradScaler("cpu")})


def step(parts, gradient=1.0):
    for param in parts["model"].parameters():
        param.grad = torch.ones_like(param)
    parts["model"].bias.grad[0] = gradient
    parts["optimizer"].step()
    return parts


def name(number):
    return f"step-{number:09}.safetensors"


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def save_unchecked(path, parts):
    """Save as an earlier release did."""
    with mock.patch.object(health, "refuse_unloadable"):
        fusestep.save(path, **parts)


def set_first(tensor, value):
    tensor.detach().view(-1)[0] = value


def state(parts):
    return parts["optimizer"].state[parts["model"].bias]


def eight_bit(params):
    return fusestep.Lion([{"params": params, "state_dtype": torch.int8}])


def nan_scales(parts):
    set_first(next(value for key, value in state(parts).items() if key.endswith("scales")), math.nan)


UNLOADABLE = {
    "Lion's moment": (fusestep.Lion, lambda parts: step(parts, math.nan)),
    "8-bit scales": (eight_bit, nan_scales),
    "an infinite moment": (fusestep.Lion, lambda parts: set_first(state(parts)["exp_avg"], math.inf)),
    "torch's negative square": (torch.optim.Adam, lambda parts: set_first(state(parts)["exp_avg_sq"], -1)),
}
USELESS = {
    "an infinite weight": (torch.optim.SGD, lambda parts: step(parts, math.inf)),
    "a NaN weight": (torch.optim.SGD, lambda parts: step(parts, math.nan)),
    "unchecked state": (Plain, lambda parts: step(parts, math.nan)),
    "an average": (Plain, lambda parts: set_first(parts["objects"]["average"].bias, math.nan)),
    "a scale of 0": (Plain, lambda parts: parts["scaler"].load_state_dict(parts["scaler"].state_dict() | {"scale": 0})),
}


@pytest.mark.parametrize("case", UNLOADABLE | USELESS)
def test_a_bad_checkpoint_is_not_written_counted_or_resumed(case, tmp_path):
    optimizer, spoil = (UNLOADABLE | USELESS)[case]
    parts = build(optimizer, width=4096 if optimizer is eight_bit else 2)
    manager = CheckpointManager(tmp_path, **parts, keep=1)
    manager.save(1)
    good = frozen(parts["model"].state_dict())
    spoil(parts)
    for number in (1, 2):
        with pytest.raises(InvalidState, match="nothing was saved"):
            manager.save(number)
    assert listing(tmp_path) == [name(1)]

    for number in (2, 4, 5):
        save_unchecked(tmp_path / name(number), parts)
    manager = CheckpointManager(tmp_path, **parts, keep=2)
    with pytest.warns(FusestepWarning, match="passed over") as caught:
        assert manager.resume().path.name == name(1)
    assert len(caught) == 3 and frozen(parts["model"].state_dict()) == good
    CheckpointManager(tmp_path, **parts, keep=2).save(3)  # this one has to find out for itself
    assert name(1) in listing(tmp_path)
    manager.save(4)
    assert [path.name for path in manager.checkpoints] == [name(3), name(4)]


@pytest.mark.parametrize("case", UNLOADABLE)
def test_save_refuses_what_load_would(case, tmp_path):
    optimizer, spoil = UNLOADABLE[case]
    parts, path = build(optimizer, width=4096), tmp_path / name(1)
    fusestep.save(path, **parts)
    before = path.read_bytes()
    spoil(parts)
    with pytest.raises(InvalidState, match=r"'bias'.*nothing was saved"):
        fusestep.save(path, **parts)
    assert path.read_bytes() == before
    save_unchecked(path, parts)
    for load in (lambda: fusestep.load(path, **parts), CheckpointManager(tmp_path, **parts).resume):
        with pytest.raises(InvalidState, match="'bias'"):
            load()
    assert CheckpointManager(tmp_path, model=parts["model"]).resume().step is not None


@pytest.mark.parametrize("optimizer", [fusestep.AdamW, torch.optim.AdamW])
def test_an_overflowed_square_is_saved_and_a_misshapen_state_is_not(optimizer, tmp_path):
    parts = build(optimizer)
    set_first(state(parts)["exp_avg_sq"], math.inf)
    (manager := CheckpointManager(tmp_path, **parts)).save()
    assert manager.resume().step == 1
    state(parts)["exp_avg"] = torch.zeros(5)
    for save in (manager.save, lambda: fusestep.save(tmp_path / "run", **parts)):
        with pytest.raises(fusestep.ShapeMismatch, match="exp_avg"):
            save()


def test_masks_are_saved_but_do_not_push_out_the_last_finite_checkpoint(tmp_path):
    parts = build()
    model = parts["model"]
    set_first(model.bias, -math.inf)
    for number in range(1, 7):
        if number == 4:
            set_first(model.weight.requires_grad_(False), -math.inf)
            set_first(model.seen, math.nan)
        CheckpointManager(tmp_path, **parts, keep=1).save(number)
    assert listing(tmp_path) == [name(3), name(6)] and CheckpointManager(tmp_path, **parts).resume().step == 6


def test_what_is_not_this_runs_is_passed_over_and_kept(tmp_path, monkeypatch):
    parts, other = build(), build(width=3)
    for number, saved in ((1, other), (2, parts), (3, other), (5, parts)):
        fusestep.save(tmp_path / name(number), **saved, step=number)
    with monkeypatch.context() as patch:
        patch.setattr(native, "VERSION", 2)
        fusestep.save(tmp_path / name(4), **parts)
    foreign = {(tmp_path / name(number)).read_bytes() for number in (1, 3, 4, 5)}

    def map_file(path, original=files.map_file):
        if path.name == name(5):
            raise OSError(errno.EIO, "Input/output error")
        return original(path)

    manager = CheckpointManager(tmp_path, **parts, keep=1)
    with monkeypatch.context() as patch, pytest.warns(FusestepWarning, match="passed over") as caught:
        patch.setattr(files, "map_file", map_file)
        assert manager.resume().step == 2
    for warning, cause in zip(caught, ("Input/output", "upgrade", "shape"), strict=True):
        assert cause in str(warning.message)
    for number in range(3, 8):
        manager.save(number)
    assert {path.read_bytes() for path in tmp_path.iterdir() if path.name != name(7)} == foreign
    with pytest.raises(fusestep.ShapeMismatch):
        CheckpointManager(tmp_path, **build(width=5)).resume()


@on_real_devices
def test_the_check_waits_once_for_the_device(place, tmp_path):
    parts = build(device=place)
    parts["objects"]["average"].bfloat16()
    manager = CheckpointManager(tmp_path, **parts)
    contents = manager._run.to_contents(random=False, gradients=False, step=1, metric=None, extra=None)
    reads, tolist = [], torch.Tensor.tolist
    with mock.patch.object(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or tolist(tensor)):
        assert health.examine(contents, manager._run).fault is None
    assert [tensor.device.type for tensor in reads if tensor.ndim == 2].count(torch.device(place).type) == 1
    assert not any(tensor.is_cuda for tensor in reads if tensor.ndim != 2)


def test_a_checkpoint_whose_weight_may_be_a_late_mask_is_never_overwritten(tmp_path):
    model = torch.nn.Linear(2, 2)
    fusestep.CheckpointManager(tmp_path, model=model).save(1)
    model.bias.data[0] = -torch.inf
    fusestep.save(tmp_path / "step-000000002.safetensors", model=model, step=2)
    manager = fusestep.CheckpointManager(tmp_path, model=model, keep=1)
    with pytest.warns(fusestep.FusestepWarning, match="infinity"):
        assert manager.resume().step == 1
    manager.save(2)
    fusestep.load(tmp_path / "passed-over-1-step-000000002.safetensors", model=model)
    assert model.bias[0] == -torch.inf
