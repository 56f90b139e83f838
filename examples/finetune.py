"""Fine-tune distilgpt2 with fusestep's Trainer, in float32 and in bfloat16, beside torch's AdamW.

    python examples/finetune.py [--text FILE] [--steps N]

Needs transformers and accelerate. Exits with an error if a run's losses stray from torch's.
A CPU with no bfloat16 instructions needs some minutes for the last run; --steps 4 shortens it.
"""

import argparse
import pydoc_data.topics
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from fusestep.integrations.transformers import Trainer  # the one change to a stock script

MODEL = "distilbert/distilgpt2"


def losses(trainer_class: type, dtype: torch.dtype, windows: torch.Tensor, steps: int, batch: int) -> list[float]:
    print(f"training with {trainer_class.__module__} in {dtype} ...", flush=True)
    # Without dropout, so that the runs differ only in optimizer and dtype.
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **no_dropout)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=5e-5,
            weight_decay=0.01,
            max_grad_norm=1.0,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = trainer_class(model, args, train_dataset=[{"input_ids": w, "labels": w} for w in windows])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each example")
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = options.text.read_text("utf-8") if options.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())).input_ids)
    if len(tokens) < options.length:
        sys.exit(f"the text has {len(tokens)} tokens, and one example needs {options.length}")
    run = (tokens.unfold(0, options.length, options.length), options.steps, options.batch)

    stock = losses(transformers.Trainer, torch.float32, *run)
    single = losses(Trainer, torch.float32, *run)
    half = losses(Trainer, torch.bfloat16, *run)
    print("step   torch float32   fusestep float32   fusestep bfloat16")
    for step, row in enumerate(zip(stock, single, half, strict=True), 1):
        print(f"{step:4}   {row[0]:13.4f}   {row[1]:16.4f}   {row[2]:17.4f}")
    for name, ours, tolerance in (("float32", single, 1e-3), ("bfloat16", half, 3e-2)):
        gap = max(abs(a / b - 1) for a, b in zip(ours, stock, strict=True))
        print(f"largest gap to torch in {name}: {gap:.3%}")
        if not gap < tolerance:
            sys.exit(f"the {name} losses do not follow torch's")


if __name__ == "__main__":
    main()
