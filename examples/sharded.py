"""Train a small GPT under FSDP2, with checkpoints. Stop it, and run it again on any number of ranks to resume.

torchrun --nproc-per-node 2 examples/sharded.py runs/sharded

It takes one GPU for each rank if there are enough, and otherwise the CPU.
"""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusestep
from fusestep.cli.demo.model import ByteGPT, GPTConfig
from fusestep.cli.demo.text import read_text

SIZE = GPTConfig(layers=2, width=64, heads=4, context=64, batch=24, lr=3e-3)


def train(folder: str, steps: int, optimizer: str, device: torch.device) -> None:
    torch.manual_seed(0)
    model, mesh = ByteGPT(SIZE).to(device), init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.blocks[:-1]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)

    # The optimizer comes after sharding. Its one norm covers all ranks.
    if optimizer == "muon":
        opt: fusestep.FusedOptimizer = fusestep.Muon.for_model(model, lr=SIZE.lr, max_grad_norm=1.0)
    else:
        opt = fusestep.AdamW(model.named_parameters(), lr=SIZE.lr, max_grad_norm=1.0)
    text = torch.frombuffer(bytearray(read_text(None).data), dtype=torch.uint8).unfold(0, SIZE.context + 1, 1)

    with fusestep.CheckpointManager(folder, model=model, optimizer=opt, keep=2, background=True) as manager:
        resumed = manager.resume()
        for step in range((resumed and resumed.step) or 0, steps):
            # The batch depends only on the step, and each rank takes its share.
            rows = torch.randint(len(text), (SIZE.batch,), generator=torch.Generator().manual_seed(step))
            windows = text[rows[dist.get_rank() :: dist.get_world_size()]].to(device).long()
            loss = model.loss(windows)
            loss.backward()
            opt.step()
            opt.zero_grad()
            if (step + 1) % 20 == 0 or step + 1 == steps:
                dist.all_reduce(total := loss.detach().clone())
                path = manager.save(step + 1, metric=total / dist.get_world_size())
                if dist.get_rank() == 0:
                    print(f"loss {total / dist.get_world_size():.4f}   norm {opt.grad_norm:.3f}   {path.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="for the checkpoints; all ranks must see it")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    train(arguments.folder, arguments.steps, arguments.optimizer, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
