"""Fully fine-tune a pretrained model under the fastest memory plan that fits, and check it against the ordinary step.

    python examples/memory.py [--model NAME] [--gib LIMIT] [--steps N]

Needs transformers. By default the limit is just below what the ordinary step needs.
Exits with an error if no plan fits, or if the losses differ from the ordinary step's.
"""

import argparse
import pydoc_data.topics
import sys

import torch
import transformers

import fusestep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Most CPUs multiply bfloat16 slowly.
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
OPTIONS = {"lr": 5e-5, "state_dtype": torch.int8, "master_weights": "stochastic", "max_tensor_norm": 1.0}


def loss_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(name: str, batches: torch.Tensor, plan: dict) -> list[float]:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to(DEVICE).train()
    opt = fusestep.AdamW(model.named_parameters(), **OPTIONS, **plan)
    losses = []
    for tokens in batches.to(DEVICE):  # the loop is the same under every plan
        loss = loss_of(model, tokens)
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--gib", type=float, help="the GPU memory to fit in")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each example")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shape = options.batch, options.length

    # Choose the plan before any weight is loaded.
    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        shapes_only = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    estimate = fusestep.estimate_memory(
        shapes_only, loss=lambda model: loss_of(model, torch.zeros(shape, dtype=torch.int64)), **OPTIONS
    )
    print(estimate)
    limit = options.gib * 2**30 if options.gib else estimate.plans[0].gpu_bytes - 1
    plan = next((plan.options for plan in estimate.plans if plan.gpu_bytes <= limit), None)
    if plan is None:
        sys.exit(f"no plan fits in {limit / 2**30:.2f} GiB; use a smaller batch")

    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    size = options.batch * options.length
    batches = tokens.unfold(0, size, size)[: options.steps].unflatten(1, shape)
    print(f"training with {plan} ...", flush=True)
    losses = train(options.model, batches, plan)
    print(f"loss: {losses[0]:.4f} on the first batch, {losses[-1]:.4f} on the last")
    if DEVICE == "cuda":
        print(f"peak: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
    if not options.gib:  # so the ordinary step fits too. A GPU's attention adds up its gradients in no fixed order
        pairs = zip(losses, train(options.model, batches, {}), strict=True)
        gap = max(abs(ours / ordinary - 1) for ours, ordinary in pairs)
        print(f"largest gap to the ordinary step's losses: {gap:.3%}")
        if not gap <= (0.01 if DEVICE == "cuda" else 0):
            sys.exit("the losses differ from the ordinary step's")


if __name__ == "__main__":
    main()
