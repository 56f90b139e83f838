"""``CheckpointManager``: which files are kept, which one is resumed, and background saves."""

import errno
import math
import os
import threading

import pytest
import torch
from harness import on_real_devices, python
from training import Training

import fusestep
from fusestep import CheckpointManager
from fusestep.checkpoint.formats import native


def steps(paths):
    return [int(path.stem.removeprefix("step-")) for path in paths]


def flip(path, place=-1):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_keeps_the_latest_and_the_best_across_restarts(mode, best, background, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for step, metric in enumerate([math.nan, 3.0, 1.0, 1.0, 5.0, None, 2.0, math.nan]):
        with CheckpointManager(tmp_path, keep=2, mode=mode, background=background) as manager:
            manager.save(step, metric=metric)
    assert steps(manager.checkpoints) == [best, 6, 7] and steps([manager.best, manager.latest]) == [best, 7]
    assert len(list(tmp_path.iterdir())) == 4 and manager.resume().step == 7


def test_saving_a_step_again_keeps_its_metric_and_none_keeps_all(tmp_path):
    manager = CheckpointManager(tmp_path / "new" / "folder", keep=None)
    assert manager.resume() is None and manager.best is None and manager.latest is None
    for step in range(5):
        manager.save(step, metric=-step)
    manager.save(4, extra={"again": True})
    info = manager.resume()
    assert (len(manager.checkpoints), info.metric, info.extra) == (5, -4, {"again": True})


def test_resumes_from_the_newest_whole_file(tmp_path):
    first = Training()
    manager = CheckpointManager(tmp_path, **first.parts)
    paths = [first.run(2) and manager.save() for _ in range(3)]
    expected = first.state()
    flip(paths[2])
    os.truncate(paths[1], 100)

    second = Training(seed=1)
    manager = CheckpointManager(tmp_path, **second.parts, keep=1)
    with pytest.warns(fusestep.FusestepWarning) as caught:
        assert manager.resume().step == 2
    assert [paths[2].name in str(caught[0].message), paths[1].name in str(caught[1].message)] == [True, True]
    second.run(1)
    manager.save()
    assert steps(sorted(tmp_path.iterdir())) == [3, 4, 6] and steps(manager.checkpoints) == [3]
    assert second.run(3).state() == expected


def test_never_starts_afresh_or_goes_back_in_silence(tmp_path, monkeypatch):
    manager = CheckpointManager(tmp_path)
    path = manager.save(10)
    with pytest.raises(fusestep.InvalidOption, match=r"not past.*resume"):
        manager.save(5)
    flip(path, 200)
    with pytest.warns(fusestep.FusestepWarning), pytest.raises(fusestep.DamagedCheckpoint, match="all 1"):
        manager.resume()
    manager.save(5)
    with monkeypatch.context() as patch:
        patch.setattr(native, "VERSION", 2)
        fusestep.save(path)
    with pytest.raises(fusestep.UnsupportedFormat, match="upgrade"):
        manager.save(6)
    with pytest.warns(fusestep.FusestepWarning, match="upgrade"):
        assert manager.resume().step == 5
    (tmp_path / "step-000000005.safetensors").unlink()
    with pytest.raises(fusestep.UnsupportedFormat, match="upgrade"):
        manager.resume()


@on_real_devices
def test_a_background_save_is_a_snapshot(place, tmp_path, monkeypatch):
    gate, write = threading.Event(), native.NativeWriter.write
    monkeypatch.setattr(native.NativeWriter, "write", lambda *arguments: gate.wait(60) and write(*arguments))
    training, extra = Training(device=place).run(2), {"seen": [1]}
    manager = CheckpointManager(tmp_path, **training.parts, background=True)
    expected, path = training.state(), manager.save(extra=extra)
    training.run(2)
    extra["seen"].append(2)
    assert not path.exists()
    gate.set()
    assert manager.resume().extra == {"seen": [1]} and training.state() == expected


def test_a_background_failure_surfaces_once_and_deletes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = CheckpointManager(tmp_path, keep=1, background=True)
    manager.save(1)
    manager.wait()
    monkeypatch.setattr(os, "fsync", full)
    manager.save(2)
    with pytest.raises(fusestep.CheckpointIOError, match=r"step-000000002.*No space"):
        manager.save(3)
    assert steps(manager.checkpoints) == [1]


def test_a_failure_that_nobody_asked_for_is_reported_at_exit(tmp_path):
    code = """
import os, sys, fusestep
sys.stderr = sys.stdout
manager = fusestep.CheckpointManager(sys.argv[1], background=True)
os.fsync = lambda descriptor: os.close(-1)
manager.save(1)
"""
    assert "a background save failed" in python(code, tmp_path)


def test_the_process_waits_for_its_last_save(tmp_path):
    code = "import sys, torch, fusestep\nfusestep.CheckpointManager(sys.argv[1], model=torch.nn.Linear(2000, 2000), "
    python(code + "background=True).save(1)", tmp_path)
    assert CheckpointManager(tmp_path, model=torch.nn.Linear(2000, 2000)).resume().step == 1


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep_best": -1}, {"mode": "low"}, {"model": 3}], ids=str)
def test_bad_options_are_refused_by_name(options, tmp_path):
    with pytest.raises(fusestep.InvalidOption, match=next(iter(options))):
        CheckpointManager(tmp_path / "unmade", **options)
    with pytest.raises(fusestep.InvalidOption, match="pass `step`"):
        CheckpointManager(tmp_path).save()
    assert not list(tmp_path.iterdir())


def test_another_run_s_file_is_not_replaced(tmp_path):
    CheckpointManager(tmp_path).save(100, metric=0.1)
    with pytest.raises(fusestep.InvalidOption, match="not past"):
        (manager := CheckpointManager(tmp_path)).save(100)
    manager.resume()
    assert manager.save(100) == manager.best


def test_neither_damage_nor_nan_pushes_out_a_good_file(tmp_path):
    model = torch.nn.Linear(2, 2)
    flip(CheckpointManager(tmp_path, model=model).save(1, metric=0.1))
    manager = CheckpointManager(tmp_path, model=model, keep=1)
    manager.save(2, metric=0.2)
    manager.save(3, metric=0.9)
    model.bias.detach()[1] = math.nan
    with pytest.raises(fusestep.InvalidState, match="'bias' holds NaN"):
        manager.save(4)
    assert steps(manager.checkpoints) == [2, 3] and steps([manager.best]) == [2]
