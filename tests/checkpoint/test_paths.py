"""``~`` is the home folder in every path, and a save removes what killed saves left, but nothing of a running one."""

import fcntl
import os
import platform
from pathlib import Path

import pytest
from torch import nn

import fusestep
from fusestep._llvm import cache
from fusestep.callbacks import CSV
from fusestep.checkpoint import files


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Return an empty home folder, and work in another folder."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", str(cache.folder()))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


@pytest.mark.parametrize("typed", [str, Path, os.fsencode])
def test_a_tilde_is_the_home_folder(typed, home):
    fusestep.save(typed("~/my run é.safetensors"), step=3)
    assert fusestep.load(typed("~/my run é.safetensors")).path == home / "my run é.safetensors"
    assert fusestep.CheckpointManager(typed("~/runs/a/")).save(1).parent == home / "runs" / "a"
    assert fusestep.CheckpointManager(typed("~")).folder == home
    assert not os.listdir()


def test_a_tilde_is_the_home_folder_for_logs_and_the_kernel_cache(home, monkeypatch):
    CSV("~/logs/run.csv").on_start(None)
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", "~/kernels")
    cache.fetch("key", lambda: b"code")
    assert sorted(os.listdir(home)) == ["kernels", "logs"] and not os.listdir()


@pytest.mark.parametrize("name", ["~no such user.safetensors", "run~", "./~"])
def test_any_other_tilde_is_part_of_the_name(name, home):
    fusestep.save(name, step=3)
    assert fusestep.load(fusestep.load(name).path).step == 3
    assert os.listdir() == [Path(name).name] and not os.listdir(home)


def test_checkpoints_in_a_folder_named_tilde_are_pointed_out(home):
    fusestep.CheckpointManager("./~/runs").save(7)
    with pytest.warns(fusestep.FusestepWarning, match=r"give the path as \./~/runs"):
        assert fusestep.CheckpointManager("~/runs").folder == home / "runs"
    assert fusestep.CheckpointManager("./~/runs").resume().step == 7


def test_a_tilde_is_refused_without_a_home_folder(home, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 5)  # as in a container whose user has no account
    with pytest.raises(fusestep.InvalidOption, match="set HOME"):
        fusestep.CheckpointManager("~/runs")
    assert not os.listdir()


def leave_remains(path, content=b""):
    """Leave the file that a process leaves if it is killed while it saves at ``path``."""
    with files.temporary_file(path) as file:
        remains = Path(file.name)
    remains.write_bytes(content)
    return remains


@pytest.mark.parametrize("content", [b"", b"half"])
def test_a_save_removes_the_remains_of_killed_saves(content, tmp_path):
    leave_remains(tmp_path / "epoch[1].safetensors", content)
    (tmp_path / ".epoch[2].safetensors.0123456789ab.fusestep-tmp").write_bytes(content)  # as the first release named it
    (tmp_path / ".notes.tmp").write_bytes(content)
    fusestep.save(tmp_path / "epoch[2].safetensors", model=nn.Linear(1, 1))
    assert sorted(os.listdir(tmp_path)) == [".notes.tmp", "epoch[2].safetensors"]


def test_another_machine_s_file_is_removed_only_by_a_save_of_the_same_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(platform, "node", lambda: "another machine")
        remains = leave_remains(tmp_path / "a.safetensors")
    fusestep.save(tmp_path / "b.safetensors")
    assert remains.exists()
    fusestep.save(tmp_path / "a.safetensors")
    assert not remains.exists()


def test_a_running_save_keeps_its_file_while_that_is_empty(tmp_path):
    with files.atomic_write(tmp_path / "a.safetensors") as slow:
        for name in ("a.safetensors", "b.safetensors"):
            fusestep.save(tmp_path / name)
        slow.write(b"slow")
    assert (tmp_path / "a.safetensors").read_bytes() == b"slow" and len(os.listdir(tmp_path)) == 2


def test_a_save_survives_the_removal_of_its_file_just_before_it_is_locked(tmp_path, monkeypatch):
    def lock_late(file, operation):
        monkeypatch.undo()
        files.remove_leftovers(tmp_path, "*")
        assert not os.listdir(tmp_path)
        fcntl.flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", lock_late)
    fusestep.save(tmp_path / "a.safetensors", step=3)
    assert fusestep.load(tmp_path / "a.safetensors").step == 3 and len(os.listdir(tmp_path)) == 1
