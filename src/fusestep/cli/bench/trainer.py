"""Measure a LoRA fine-tune through transformers' ``Trainer``: as it is, with ``fuse``, and with ``capture`` too."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import statistics
import tempfile
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusestep.cli.bench import finetuning, peers
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings

_STOCK, _CAPTURED = "transformers", "fuse, capture=True"
#: How far a logged loss may be from the stock trainer's.
_TOLERANCE = 0.01


class TrainerJob(NamedTuple):
    """An epoch has ``batches`` batches of ``rows`` rows, whose lengths lie evenly between the two ``lengths``."""

    batches: int
    rows: int
    lengths: tuple[int, int]
    #: How many epochs a replayed run takes. The others take two.
    epochs: int


JOBS = {"cuda": TrainerJob(50, 4, (64, 512), 10), "cpu": TrainerJob(10, 2, (8, 32), 3)}


def run(settings: Settings) -> dict[str, Any]:
    if not (peers.is_installed("transformers") and peers.is_installed("peft")):
        return {"skipped": "needs transformers and peft", "rows": []}
    setup, job = finetuning.SETUPS[settings.device.type], JOBS[settings.device.type]
    batches = _batches(job, setup.sizes["vocab_size"])
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    _train(_STOCK, batches, 1, settings)  # the first batch of each length in a process is slower, whoever runs it
    results = {
        name: _train(name, batches, job.epochs if name == _CAPTURED else 2, settings)
        for name in (_STOCK, "fuse", _CAPTURED)
    }
    stock = results[_STOCK]
    for result in results.values():
        epochs = result["epoch_seconds"]
        steady = statistics.median(epochs[len(epochs) // 2 :])
        result |= {"ms": 1e3 * steady / job.batches, "tokens_per_s": tokens / steady}
        result["start_seconds"] = sum(epochs) - steady * len(epochs)
        gain = (stock["ms"] - result["ms"]) / 1e3
        result["break_even_steps"] = max(result["start_seconds"], 0) / gain if gain > 0 else None
        result["loss_difference"] = max(abs(a / b - 1) for a, b in zip(result["losses"], stock["losses"], strict=False))
        result["agrees"] = result["loss_difference"] < _TOLERANCE
    title = f"LoRA on {setup.title}, {job.rows} rows of {job.lengths[0]} to {job.lengths[1]} tokens"
    return {"rows": [{"title": title, "contenders": results}]}


def _batches(job: TrainerJob, vocabulary: int) -> list[dict[str, Tensor]]:
    """Return batches that are padded to their longest row. Low tokens are the most frequent, which can be learned."""
    torch.manual_seed(0)
    batches = []
    for lengths in torch.randint(job.lengths[0], job.lengths[1] + 1, (job.batches, job.rows)).tolist():
        tokens = pad_sequence([(vocabulary ** torch.rand(length)).long() for length in lengths], batch_first=True)
        batches.append(
            {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}
        )
    return batches


def _train(name: str, batches: list[dict[str, Tensor]], epochs: int, settings: Settings) -> dict[str, Any]:
    """Train a new model. Return the time of each epoch, the logged losses, and on a GPU the peak of its memory."""
    import peft
    import transformers

    from fusestep.integrations.transformers import fuse

    settings.log.print(f"{name} ...")
    device, ends = settings.device, list[float]()
    on_gpu = device.type == "cuda"

    def note_time(*_: Any, **__: Any) -> None:
        torch.get_device_module(device).synchronize()
        ends.append(time.perf_counter())

    gc.collect()
    model = finetuning.new_model(finetuning.SETUPS[device.type], device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    clock = transformers.TrainerCallback()
    clock.on_train_begin = clock.on_epoch_end = note_time
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # each item is a batch, so that every epoch has the same ones
            num_train_epochs=epochs,
            learning_rate=2e-4,
            lr_scheduler_type="constant",
            bf16=on_gpu,
            use_cpu=not on_gpu,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        args._n_gpu = int(on_gpu)  # or it would spread over all GPUs
        trainer = transformers.Trainer(model, args, lambda items: items[0], batches, callbacks=[clock])
        (trainer if name == _STOCK else fuse(trainer, capture=name == _CAPTURED)).train()
    return {
        "epoch_seconds": [end - start for start, end in itertools.pairwise(ends)],
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "reserved_gb": torch.cuda.max_memory_reserved(device) / 1e9 if on_gpu else None,
        "replays": trainer.capture_stats.replays if name == _CAPTURED else 0,
    }


def show(results: Mapping[str, Any], console: Console) -> None:
    if "skipped" in results:
        return console.print(f"\nThe Trainer: skipped, {results['skipped']}.")
    (row,) = results["rows"]
    console.print(f"\nThe Trainer: {row['title']}. Tokens are counted without padding, in the later epochs.")
    lines = [
        [
            name if result["agrees"] else f"{name} (WRONG)",
            f"{result['ms']:.1f}",
            f"{result['tokens_per_s']:,.0f}",
            f"{row['contenders'][_STOCK]['ms'] / result['ms']:.2f}x",
            "" if result["break_even_steps"] is None else f"{result['break_even_steps']:.0f}",
            "" if result["reserved_gb"] is None else f"{result['reserved_gb']:.1f}",
        ]
        for name, result in row["contenders"].items()
    ]
    console.print(
        make_table(
            ["trainer", "ms", "tokens/s", "speed-up", "steps to break even", "GB reserved"], lines, text_columns=1
        )
    )
