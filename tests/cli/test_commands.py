"""The ``demo`` and ``bench`` commands."""

import dataclasses
import functools
import json
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from harness import on_real_devices, parameters, python

import fusestep as library
from fusestep.cli.bench import (
    checkpoints,
    contenders,
    finetuning,
    machine,
    memory,
    muon,
    peers,
    rules,
    run,
    sparse,
    steps,
    trainer,
    workloads,
)
from fusestep.cli.demo import train
from fusestep.cli.demo.model import GPTConfig
from fusestep.cli.demo.text import read_text


@pytest.fixture
def tiny(monkeypatch):
    """Shrink every workload to one or two small tensors."""
    for name, workload in workloads.WORKLOADS.items():
        shapes = ((5000,), (30, 7))[: len(workload.shapes)]
        monkeypatch.setitem(workloads.WORKLOADS, name, dataclasses.replace(workload, shapes=shapes))


@pytest.fixture
def warm(fusestep, tiny):
    """Take the process's first step early. It allocates sample tensors that would show in a tiny workload's peak."""
    fusestep("bench", "-w", "small", "--steps", 1, "--device", "cpu")


def test_demo_learns_a_text_in_any_encoding(fusestep, tmp_path):
    (tmp_path / "[bold].txt").write_text("Größe \x1b[2J 大小 [/red]\r\n" * 200, encoding="utf-16")
    code, out, _ = fusestep("demo", tmp_path / "[bold].txt", "--seconds", 2)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert code == 0 and losses[-1] < losses[0] and "\x1b" not in out
    assert "[bold].txt" in out.replace("\n", "") and "clip_grad_norm_" in out


@on_real_devices
def test_an_interrupted_demo_resumes_to_the_same_weights(place, fusestep, monkeypatch):
    def demo():
        code, out, _ = fusestep("demo", __file__, "--steps", 14, "--device", place)
        return code, re.findall(r"(?:Resuming|Stopped) at step \d+", out), re.findall(r"hash to (\w+)", out)

    def record(loop, original=library.Loop.record, **values):
        original(loop, **values)
        if loop.step == 6:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(train, "compare", lambda *arguments: None)
    _, _, (expected,) = demo()
    monkeypatch.setattr(library.Loop, "record", record)
    assert demo() == (130, ["Stopped at step 7"], [])
    assert demo() == (0, ["Resuming at step 7"], [expected])


@on_real_devices
def test_demo_learns_with_muon(place, fusestep, monkeypatch):
    monkeypatch.setitem(train.CONFIGS, place, GPTConfig(layers=2, width=16, heads=2, context=32, batch=8, lr=0.05))
    code, out, _ = fusestep("demo", __file__, "--steps", 40, "--optimizer", "muon", "--device", place)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert code == 0 and losses[-1] < 0.8 * losses[0] and "One Muon step" in out


@pytest.mark.parametrize(("study", "label"), [("muon", "fusestep Muon"), ("memory", "bfloat16 stochastic")])
def test_the_loss_curves_are_drawn(study, label, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    for place in train.CONFIGS:
        monkeypatch.setitem(train.CONFIGS, place, GPTConfig(layers=2, width=16, heads=2, context=16, batch=8, lr=0.05))
    monkeypatch.setattr(sys, "argv", ["", study, str(tmp_path / "plot.svg"), "--text", __file__, "--steps", "10"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "curves.py"), run_name="__main__")
    *_, theirs, ours = map(float, re.findall(r": (\S+)", capsys.readouterr().out))
    assert ours == pytest.approx(theirs, rel=0.02) and label in (tmp_path / "plot.svg").read_text()


def test_the_chart_shows_a_benchmarks_times(fusestep, tiny, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    fusestep("bench", "-w", "llama-8bit", "--steps", 1, "--device", "cpu", "--output", results := tmp_path / "out.json")
    monkeypatch.setattr(sys, "argv", ["", str(results), str(tmp_path / "chart.svg")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "chart.py"), run_name="__main__")
    ms = json.loads(results.read_text())["rows"][0]["contenders"]["fusestep"]["ms"]
    assert all(text in (tmp_path / "chart.svg").read_text() for text in (f">{ms:.1f} ms<", "8-bit moments"))


def test_bench_times_muon_and_checks_it(fusestep, monkeypatch):
    monkeypatch.setitem(muon.JOBS, "cpu", {"tiny": ((8, 24), (24, 8), (24, 8))})
    code, out, _ = fusestep("bench", "-w", "muon", "--steps", 1, "--device", "cpu")
    assert code == 0 and "torch, batched" in out and "workspace" in out
    assert [len(shapes) for shapes in muon.JOBS["cuda"].values()] == [48, 154]
    monkeypatch.setitem(muon.CONTENDERS, "fusestep", functools.partial(library.Muon, ns_steps=4))
    code, _, err = fusestep("bench", "-w", "muon", "--steps", 1, "--device", "cpu")
    assert code == 1 and "fusestep on tiny" in err


@pytest.mark.parametrize("name", rules.STUDIES)
def test_bench_times_an_optimizer_against_a_floor_that_explain_confirms(name, fusestep, monkeypatch):
    model = workloads.Workload("Tiny", ((40, 64), (64,)), (), dtypes=(torch.bfloat16,))
    monkeypatch.setitem(rules.MODELS, "cpu", (model,))
    monkeypatch.setattr(machine, "free_memory", lambda device: 1 << 24)  # so that the bandwidth is measured quickly
    code, out, _ = fusestep("bench", "-w", name, "--steps", 1, "--device", "cpu")
    assert code == 0 and ("over the fastest peer" in out or "skipped, needs" in out) and "WRONG" not in out

    study, (param,) = rules.STUDIES[name], parameters("cpu", [(40, 64)], torch.bfloat16)
    opt = rules._in_train_mode(peers.load(study.ours)([param], max_grad_norm=1.0, **study.options))
    opt.step()
    assert f" {study.bytes_per_element(torch.bfloat16)} moved" in opt.explain()


def test_bench_times_sparse_gradients(fusestep, monkeypatch):
    monkeypatch.setattr(sparse, "TABLES", (1000,))
    monkeypatch.setattr(sparse, "LOOKUPS", 50)
    code, out, _ = fusestep("bench", "-w", "sparse", "--steps", 1, "--device", "cpu")
    assert code == 0 and "50 of 1,000 x 64" in out


def test_bench_times_the_trainer(fusestep, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setitem(
        finetuning.SETUPS, "cpu", finetuning.Setup("Tiny", finetuning._sizes(1, 64, 8, 32), torch.float32, ())
    )
    monkeypatch.setitem(trainer.JOBS, "cpu", trainer.TrainerJob(5, 2, (4, 12), 2))
    code, out, _ = fusestep("bench", "-w", "trainer", "--device", "cpu")
    assert code == 0 and "fuse, capture=True" in out and "WRONG" not in out


def test_bench_times_dtensors():
    code = """
import dataclasses, sys
from fusestep.cli import main
from fusestep.cli.bench.workloads import WORKLOADS
WORKLOADS["lora"] = dataclasses.replace(WORKLOADS["lora"], shapes=((30, 7), (16, 9)))
sys.argv[1:] = "bench -w sharded --steps 1 --device cpu".split()
main()
"""
    assert python(code, GLOO_SOCKET_IFNAME="lo").count("DTensors") == 6


def test_bench_times_whole_steps(fusestep, monkeypatch):
    monkeypatch.setitem(steps.JOBS, "cpu", steps.JOBS["cpu"][:1])
    monkeypatch.setattr(steps, "REPLAYS", 10)
    code, out, _ = fusestep("bench", "-w", "capture", "--steps", 1, "--device", "cpu")
    assert code == 0 and "fusestep, captured" in out and "over 10 replays" in out


def test_bench_fails_a_whole_step_that_learns_nothing(fusestep, monkeypatch):
    monkeypatch.setitem(steps.JOBS, "cpu", steps.JOBS["cpu"][:1])
    monkeypatch.setattr(steps, "REPLAYS", 0)
    monkeypatch.setitem(
        steps.CONTENDERS["cpu"], "idle", lambda model, loss: torch.no_grad()(functools.partial(loss, model))
    )
    code, out, err = fusestep("bench", "-w", "capture", "--steps", 1, "--device", "cpu", "--json")
    by_name = json.loads(out)["capture"]["rows"][0]["contenders"]
    assert by_name["idle"]["loss"] == pytest.approx(by_name["torch"]["loss"], rel=0.02)
    assert [name for name, result in by_name.items() if not result["agrees"]] == ["idle"]
    assert code == 1 and "idle on MLP" in err


def test_bench_times_fine_tuning(fusestep, monkeypatch, warm):
    pytest.importorskip("transformers")
    setup = finetuning.Setup("A small Llama", finetuning._sizes(1, 64, 96, 100), torch.float32, ((2, 8),))
    monkeypatch.setitem(finetuning.SETUPS, "cpu", setup)
    code, out, _ = fusestep("bench", "-w", "finetune", "-w", "gpt2-8bit", "--steps", 1, "--device", "cpu", "--json")
    results = json.loads(out)
    full, lora, *prodigy = (row["contenders"] for row in results["finetune"]["rows"])
    assert code == 0 and full["fusestep, 8-bit"]["peak_bytes"] < full["torch"]["peak_bytes"]
    assert lora["fusestep"]["loss"] == pytest.approx(lora["torch"]["loss"], rel=1e-5)
    assert all(row["fusestep"]["loss"] == pytest.approx(row["prodigyopt"]["loss"], rel=1e-5) for row in prodigy)
    assert results["rows"][0]["contenders"]["fusestep"]["peak_bytes_per_parameter"] < 9


@pytest.mark.parametrize("works", [True, False])
def test_bench_compares_the_memory_plans(works, fusestep, monkeypatch):
    pytest.importorskip("transformers")
    setup = finetuning.Setup("A small Llama", finetuning._sizes(1, 64, 96, 100), torch.float32, ((2, 8),))
    monkeypatch.setitem(memory.SETUPS, "cpu", (setup, setup))
    monkeypatch.setattr(memory, "ENTRANTS", [memory.ENTRANTS[1], memory.ENTRANTS[-1]])
    if not works:
        monkeypatch.setattr("fusestep.backends.round_launcher.RoundLauncher.update", lambda *_: None)
    code, out, err = fusestep("bench", "-w", "memory", "--steps", 1, "--device", "cpu")
    assert "the limit" in out and "AdamW, in_backward" in out
    assert (code, "in_backward on A small Llama" in err) == ((0, False) if works else (1, True))


def test_bench_fails_a_fine_tune_that_learns_nothing(fusestep, monkeypatch):
    pytest.importorskip("transformers")
    setup = finetuning.Setup("A small Llama", finetuning._sizes(1, 64, 96, 100), torch.float32, ((2, 8),))
    monkeypatch.setitem(finetuning.SETUPS, "cpu", setup)
    monkeypatch.setattr(contenders, "fusestep_adamw", lambda *_, **storage: contenders.Stepper(lambda lr: None, None))
    code, _, err = fusestep("bench", "-w", "finetune", "--steps", 1, "--device", "cpu")
    assert code == 1 and all(row in err for row in ("fusestep on full", "8-bit on full", "fusestep on LoRA"))


@pytest.mark.parametrize("masters", ["stochastic", "nearest"])
def test_a_stochastic_fine_tune_is_checked_against_its_own_kind_of_rounding(masters, fusestep, monkeypatch):
    pytest.importorskip("transformers")
    sizes = finetuning._sizes(1, 128, 256, 100) | {"initializer_range": 0.5}  # most updates are below the spacing
    monkeypatch.setitem(finetuning.SETUPS, "cpu", finetuning.Setup("Coarse", sizes, torch.bfloat16, ((2, 16),)))
    monkeypatch.setattr(finetuning, "_LR", 2e-4)

    def ours(params, clip, original=contenders.fusestep_adamw, **storage):
        return original(params, clip, **(storage and storage | {"master_weights": masters}))

    monkeypatch.setattr(contenders, "fusestep_adamw", ours)
    code, out, err = fusestep("bench", "-w", "finetune", "--steps", 1, "--device", "cpu", "--json")
    full = json.loads(out)["finetune"]["rows"][0]["contenders"]
    eight_bit = full["fusestep, 8-bit"]
    assert eight_bit["reference_loss"] < 0.97 * full["torch"]["loss"] and full["fusestep"]["agrees"]
    if masters == "stochastic":
        assert code == 0 and eight_bit["loss"] == pytest.approx(eight_bit["reference_loss"], rel=0.01)
    else:
        assert code == 1 and "8-bit on full" in err


def test_text_comes_from_visible_files_or_the_standard_library(tmp_path):
    for name, content in {"b/two": b"2" * 1500, "a": b"1" * 1500, ".git/x": b"x", ".hidden": b"x"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "broken").symlink_to("nowhere")
    assert read_text(tmp_path).data == b"1" * 1500 + b"2" * 1500
    assert b"class ArgumentParser" in read_text(None).data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "missing"], "no file or folder at missing"),
        (["demo", "empty"], "empty is empty"),
        (["demo", "folder"], "folder is empty"),
        (["demo", "short"], "only 5 bytes"),
        (["demo", "--seconds", "nan"], "above 0"),
        (["demo", "--device", "tpu"], "no device 'tpu'"),
        (["bench", "-w", "bert"], "no workload 'bert'"),
        (["bench", "--output", "missing/out.json"], "cannot write"),
    ],
)
def test_mistakes_get_one_plain_line(arguments, message, fusestep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "short").write_text("hello")
    code, out, err = fusestep(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err


def test_workloads_have_the_sizes_of_their_models():
    by_name = {name: (len(w.shapes), w.size) for name, w in workloads.WORKLOADS.items()}
    assert by_name["llama"] == (201, 1_100_048_384) and by_name["gpt2"] == (148, 124_439_808)
    assert by_name["lora"] == (448, 41_943_040) and by_name["small"][0] == 1000
    gpt2 = workloads.WORKLOADS["gpt2"]
    assert [gpt2.bytes_moved(dtype) / gpt2.size for dtype in gpt2.dtypes] == [32, 28]


def test_bench_gives_json_and_text(fusestep, warm, tmp_path):
    chosen = ["-w", "small-fresh", "-w", "functional", "-w", "rule", "--steps", 1, "--device", "cpu"]
    code, out, _ = fusestep("bench", *chosen, "--json", "--output", tmp_path / "out.json")
    results = json.loads(out)
    assert code == 0 and results == json.loads((tmp_path / "out.json").read_text())
    ours = [row["contenders"]["fusestep"] for row in results["rows"]]
    assert all(result["agrees"] and result["ms"] > 0 for result in ours)
    assert [result["peak_bytes_per_parameter"] for result in ours[:2]] == pytest.approx([16, 14], abs=0.2)
    code, out, _ = fusestep("bench", "-w", "gpt2-unclipped", "--steps", 1)
    assert code == 0 and "of floor" in out and "1.00x" in out


def test_bench_fails_if_a_contender_is_wrong(fusestep, tiny, monkeypatch):
    def wrong(params, clip, **storage):
        return contenders.torch_stepper(torch.optim.SGD(params), params, clip)

    monkeypatch.setattr(contenders, "fusestep_adamw", wrong)
    code, out, err = fusestep("bench", "-w", "gpt2-unclipped", "--steps", 1)
    assert code == 1 and "WRONG" in out and "fusestep on gpt2-unclipped" in err


@pytest.mark.parametrize("name", ["llama", "adafactor"])
def test_bench_skips_what_does_not_fit(name, fusestep, monkeypatch):
    monkeypatch.setattr(run.machine, "free_memory", lambda device: 10**9)
    code, out, _ = fusestep("bench", "-w", name)
    assert code == 0 and "skipped" in out and "1 GB are free" in out


def test_bench_times_checkpoints(fusestep, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "TENSOR_COUNTS", (3, 30))
    code, out, _ = fusestep("bench", "-w", "checkpoint", "--steps", 1, "--folder", tmp_path, "--output", tmp_path / "o")
    results = json.loads((tmp_path / "o").read_text())["checkpoint"]
    assert code == 0 and "30 small tensors" in out and [path.name for path in tmp_path.iterdir()] == ["o"]
    assert all(result["agrees"] and result["save_s"] > 0 for result in results["contenders"].values())
