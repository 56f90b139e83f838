"""The ``inspect`` and ``convert`` commands."""

import argparse
import json
import os
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import READS_OLD_PICKLES
from torch import nn
from training import Training, frozen

import fusestep as library

TRAINER = Path(__file__).parents[1] / "checkpoint" / "fixtures" / "trainer-lora"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flip_bit(path, find_offset):
    with open(path, "r+b") as file:
        data = file.read()
        file.seek(find_offset(data))
        file.write(bytes([data[find_offset(data)] ^ 1]))


def test_inspect_reports_contents_and_values_that_are_not_finite(fusestep):
    training = Training().run(2)
    training.model.frozen[:2] = torch.inf
    library.save("run.safetensors", **training.parts, extra={"best": float("inf")})
    code, out, _ = fusestep("inspect", "run.safetensors", "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (code, report["whole"], report["step"], report["version"], report["nonfinite"]) == (0, True, 2, 1, 2)
    assert report["tensors"]["frozen"] == {
        "part": "model",
        "dtype": "float32",
        "shape": [6],
        "bytes": 24,
        "nonfinite": 2,
    }
    assert report["checksums"].keys() == {"header", *report["tensors"]}
    code, out, _ = fusestep("inspect", "run.safetensors")
    assert code == 0 and "AdamW" in out and "2 non-finite" in out and "first.weight" not in out


@pytest.mark.parametrize("class_name", ["Adam", "AdamW", "SGD"])
def test_inspect_names_the_optimizer_where_the_file_has_no_class(class_name, fusestep):
    model = nn.Linear(3, 3)
    library.save("a.oam", model=model, optimizer=getattr(library, class_name)(model.named_parameters()))
    for name in ("b.safetensors", "c.pt"):
        assert fusestep("convert", "a.oam", name)[0] == 0
    for name in ("a.oam", "b.safetensors", "c.pt"):
        assert json.loads(fusestep("inspect", name, "--json")[1])["parts"]["optimizer"]["kind"] == class_name.lower()


@pytest.mark.parametrize("suffix", [".safetensors", ".oam", ".pt"])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_damage_gives_a_non_zero_exit_and_no_output_file(suffix, damage, fusestep, tmp_path):
    library.save("a.safetensors", model=(model := nn.Linear(9, 9)))
    name = f"b{suffix}"
    assert fusestep("convert", "a.safetensors", name)[0] == fusestep("inspect", name)[0] == 0
    if damage == "flip":
        flip_bit(name, lambda data: data.index(model.weight.detach().numpy().tobytes()))
    else:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    code, out, _ = fusestep("inspect", name)
    assert code == 1 and "DAMAGED" in out and not json.loads(fusestep("inspect", name, "--json")[1])["whole"]
    assert fusestep("convert", name, "c.oam")[0] == 1 and not (tmp_path / "c.oam").exists()


def test_names_are_printed_as_plain_text(fusestep):
    name = "[red]x[/bold]\x1b[2J\x9b\u202e:smile:\nDAMAGED"
    (model := nn.Module()).register_buffer(name, torch.ones([1] * 9))
    library.save("a.safetensors", model=model, extra={name: name})
    for arguments in (["inspect", "--tensors"], ["inspect", "--json"], ["convert", "b.oam"]):
        _, out, err = fusestep(arguments[0], "a.safetensors", arguments[1])
        text = out + err
        assert "[red]x[/bold]" in text and ":smile:" in text and "\nDAMAGED" not in text and text.isascii()
        assert "\x1b" not in text


def test_nothing_is_lost_through_a_torch_file(fusestep):
    first = Training(dtype=torch.bfloat16).run(2)
    library.save("a.safetensors", **first.parts, extra={"epoch": 1})
    expected = first.run(2).state()
    assert fusestep("convert", "a.safetensors", "b.pt")[0] == fusestep("convert", "b.pt", "c.safetensors")[0] == 0
    second = Training(dtype=torch.bfloat16, seed=1)
    second.model.load_state_dict(torch.load("b.pt", weights_only=True)["model"])
    assert library.load("c.safetensors", **second.parts).extra == {"epoch": 1} and second.run(2).state() == expected
    assert fusestep("convert", "a.safetensors", "b.pt", "--weights-only", "--force")[0] == 0
    assert torch.load("b.pt", weights_only=True).keys() == first.model.state_dict().keys()


@pytest.mark.filterwarnings("always::fusestep.FusestepWarning")
def test_a_warning_is_one_plain_line(fusestep):
    model = nn.Linear(64, 64)
    opt = library.AdamW(model.named_parameters(), state_dtype=torch.int8)
    model(torch.randn(64)).sum().backward()
    opt.step()
    library.save("a.safetensors", model=model, optimizer=opt)
    code, _, err = fusestep("convert", "a.safetensors", "b.pt")
    assert code == 0 and err.startswith("fusestep: warning: its 8-bit moments") and err.count("\n") == 1


@pytest.mark.parametrize("target", ["b.safetensors", "b.oam"])
def test_a_training_script_s_torch_file_converts(target, fusestep):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LayerNorm(3))
        return model, torch.optim.AdamW(model.parameters())

    (model, opt), (other, other_opt) = build(), build()
    model(torch.randn(4, 3)).square().sum().backward()
    opt.step()
    torch.save({"epoch": 4, "model_state_dict": model.state_dict(), "optimizer_state_dict": opt.state_dict()}, "a.pt")
    code, _, err = fusestep("convert", "a.pt", target)
    info = library.load(target, model=other, optimizer=other_opt)
    assert code == 0 and frozen(other.state_dict()) == frozen(model.state_dict())
    assert frozen(other_opt.state_dict()) == frozen(opt.state_dict())
    assert "extra" in err if target == "b.oam" else info.extra == {"epoch": 4}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.oam"], "No such file"),
        (["inspect", "."], "folder"),
        (["convert", "lion.safetensors", "out.gguf"], "cannot tell the format"),
        (["convert", "lion.safetensors", "out.pt"], "would refuse"),
        (["convert", "list.pt", "code.pt"], "--force"),
        (["convert", "lion.safetensors", "out.oam"], "no place for the rule 'lion'"),
    ],
)
def test_mistakes_get_one_plain_line(arguments, message, fusestep):
    torch.save(argparse.Namespace(), "code.pt")
    torch.save([1], "list.pt")
    library.save("lion.safetensors", **Training(library.Lion).parts, extra=[2**3000, torch.__version__])
    code, out, err = fusestep(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err


class Creates:
    """Unpickling this would create a folder."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"model": {"w": torch.ones(1)}, "args": argparse.Namespace(lr=np.float32(1))}, "holds argparse.Namespace,"),
        ({"a": argparse.Namespace(), "b": Fraction(1, 2)}, "holds argparse.Namespace, fractions.Fraction,"),
        ({"a": Creates()}, "mkdir"),
        ({"a": np.array([Creates()])}, "object dtype"),
        ({"a": np.array([1, None])}, "object dtype"),
        ({"a": np.zeros(1, "i4,O")}, "structured dtype"),
        ({"a": np.datetime64("2020")}, "datetime64 dtype"),
        ({"a": torch.zeros(2, 1).expand(2, 2**45)}, "repeats its elements"),
        ([1], "holds a list"),
    ],
)
def test_a_healthy_file_that_is_not_read_says_why_and_is_not_called_damaged(value, message, zipped, fusestep):
    torch.save(value, "a.pt", _use_new_zipfile_serialization=zipped)
    message = message if zipped or READS_OLD_PICKLES else "format of torch before 1.6"
    for arguments in (["inspect", "a.pt"], ["convert", "a.pt", "b.safetensors"]):
        code, out, err = fusestep(*arguments)
        assert (code, out, err.count("\n")) == (3, "", 1) and message in err and "damage" not in err
    assert os.listdir() == ["a.pt"]


def test_another_pickle_protocol_is_named(fusestep):
    torch.save({"w": torch.ones(1)}, "a.pt", pickle_protocol=4)
    code, _, err = fusestep("inspect", "a.pt")
    assert code == 3 and "pickle_protocol=4" in err


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_file_with_an_object_is_damaged(zipped, fusestep, tmp_path):
    torch.save({"args": argparse.Namespace()}, "a.pt", _use_new_zipfile_serialization=zipped)
    data = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data[: data.index(b"Namespace") + 4])
    code, out, _ = fusestep("inspect", "a.pt")
    assert code == 1 and "DAMAGED" in out


def test_a_script_s_numpy_numbers_are_shown_and_resumed_from(fusestep):
    first, second = Training().run(2), Training(seed=1)
    saved = {name: part.state_dict() for name, part in first.parts.items()}
    saved["optimizer"]["param_groups"][0]["lr"] = np.float32(0.25)
    torch.save({**saved, "step": np.int64(2), "best": np.float32(0.5)}, "a.pt")
    code, out, _ = fusestep("inspect", "a.pt", "--json")
    assert (code, json.loads(out)["step"], json.loads(out)["extra"]) == (0, 2, {"step": 2, "best": 0.5})
    assert fusestep("convert", "a.pt", "b.safetensors")[0] == fusestep("convert", "a.pt", "c.pt")[0] == 0
    assert library.load("b.safetensors", **second.parts).extra["best"] == 0.5
    assert second.optimizer.param_groups[0]["lr"] == 0.25


def test_a_trainer_s_folder_is_inspected_and_converted(fusestep):
    code, out, _ = fusestep("inspect", TRAINER, "--json")
    report = json.loads(out)
    assert (code, report["format"], report["step"]) == (0, "Trainer checkpoint", 2)
    assert list(report["parts"]) == ["model", "optimizer", "scheduler", "random", "extra"]
    out = fusestep("inspect", TRAINER)[1]
    assert "not read    adapter_config.json, training_args.bin" in out and "none in adapter_model.safetensors" in out
    code, _, err = fusestep("convert", TRAINER, "a.pt")
    assert code == 0 and "adapter_config.json, training_args.bin" in err
    saved = torch.load("a.pt", weights_only=True)
    assert frozen(saved["model"]) == frozen(safetensors.torch.load_file(TRAINER / "adapter_model.safetensors"))
    assert frozen(saved["optimizer"]) == frozen(torch.load(TRAINER / "optimizer.pt", weights_only=True))
    for arguments in (["b.oam"], ["b.safetensors", "--positional"]):
        code, _, err = fusestep("convert", TRAINER, *arguments)
        assert code == 1 and "order of the model's parameters" in err


def test_each_bad_file_of_a_folder_is_named_and_its_weights_can_be_rescued(fusestep, tmp_path):
    folder = shutil.copytree(TRAINER, tmp_path / "checkpoint-2")
    (folder / "scheduler.pt").unlink()
    os.truncate(folder / "optimizer.pt", 100)
    code, out, _ = fusestep("inspect", folder)
    assert code == 1 and "DAMAGED: scheduler.pt is missing" in out and "DAMAGED: optimizer.pt: " in out
    assert fusestep("convert", folder, "a.safetensors")[0] == 1 and not (tmp_path / "a.safetensors").exists()
    assert fusestep("convert", folder, "a.safetensors", "--weights-only")[0] == 0
    code, _, err = fusestep("inspect", tmp_path)
    assert code == 3 and f"the newest, {folder}" in err


def test_a_file_of_trainable_weights_stays_one_when_converted(fusestep):
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    library.save("a.safetensors", model=model, trainable_only=True)
    assert "left out    1 frozen weights" in fusestep("inspect", "a.safetensors")[1]
    assert fusestep("convert", "a.safetensors", "b.pt")[0] == 0
    assert fusestep("convert", "b.pt", "c.safetensors", "--weights-only")[0] == 0
    assert library.load("c.safetensors", model=model).restored == ("model",)


def test_a_tilde_is_the_home_folder_in_every_argument(fusestep, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    library.save(home / "run.safetensors", model=nn.Linear(1, 1))
    assert fusestep("convert", "~/run.safetensors", "~/run.pt")[0] == fusestep("inspect", "~/run.pt")[0] == 0
    assert "--force" in fusestep("convert", "~/run.safetensors", "~/run.pt")[2]
    for arguments in (["demo", "~/no/x"], ["bench", "--folder=~/no/x"], ["bench", "--output=~/no/x"]):
        assert str(home / "no" / "x") in fusestep(*arguments)[2]
    assert " ~/" not in fusestep("inspect", "./~/run.pt")[2] and fusestep("inspect", "./~/run.pt")[0] == 1
    folders = []
    monkeypatch.setitem(sys.modules["fusestep.cli.app"].__dict__, "run_demo", lambda *given: folders.append(given[4]))
    fusestep("demo", "--checkpoints=~/runs")
    assert folders == [home / "runs"]
