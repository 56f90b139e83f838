"""Saving on mounts that offer less than a disk does."""

import errno
import io

import pytest
import torch
from typer.testing import CliRunner

import fusestep
from fusestep.checkpoint import files, tensor_bytes
from fusestep.cli.app import app


@pytest.mark.parametrize("suffix", [".safetensors", ".oam", ".pt"])
def test_files_are_written_from_front_to_back(suffix, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ESPIPE, "Illegal seek")

    monkeypatch.setattr(files._WritebackFile, "seek", refuse)
    monkeypatch.setattr(files.fcntl, "flock", refuse)
    model, fresh = torch.nn.BatchNorm1d(700), torch.nn.BatchNorm1d(700)
    torch.nn.init.normal_(model.weight)
    names = [tmp_path / name for name in ("first.safetensors", f"second{suffix}", "third.safetensors")]
    fusestep.save(names[0], model=model, random=False)
    for source, target in (names[:2], names[1:]):
        assert CliRunner().invoke(app, ["convert", str(source), str(target)]).exit_code == 0
    fusestep.load(names[2], model=fresh)
    assert torch.equal(fresh.weight, model.weight)


@pytest.mark.parametrize("suffix", [".safetensors", ".oam"])
def test_a_tensor_that_changes_during_the_save_leaves_a_valid_file(suffix, tmp_path, monkeypatch):
    model, fresh, seeks = torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 3, bias=False), []

    def chunks(self, *arguments, original=tensor_bytes.HostBuffer.chunks):
        model.weight.detach().add_(1)
        return original(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tensor_bytes.HostBuffer, "chunks", chunks)
        patch.setattr(files._WritebackFile, "seek", lambda *call: seeks.append(io.BufferedWriter.seek(*call)))
        fusestep.save(tmp_path / f"run{suffix}", model=model)
    fusestep.load(tmp_path / f"run{suffix}", model=fresh)
    assert seeks and torch.equal(fresh.weight, model.weight)
