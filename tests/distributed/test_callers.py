"""The example under torchrun, and the frameworks that shard a model themselves."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cluster import LIMIT, assert_same_weights, backward, batch, on_ranks, pair, shard_on_cpu
from torch.distributed.tensor import DTensor

import fusestep

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded.py"


def torchrun(ranks, *arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", ranks]
    command = map(str, [sys.executable, "-m", "torch.distributed.run", *place, EXAMPLE, *arguments])
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
    done = subprocess.run(list(command), env=env, capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0, done.stderr[-3000:]
    return [(float(loss), int(step)) for loss, step in re.findall(r"loss (\S+).*step-(\d+)", done.stdout)]


def test_the_example_learns_on_two_cpu_ranks(tmp_path):
    (first, _), (last, step) = torchrun(2, tmp_path, "--steps", 39, "--optimizer", "muon", CUDA_VISIBLE_DEVICES="")
    assert last < first < 4 and step == 39 and fusestep.CheckpointManager(tmp_path).resume().step == 39


@pytest.mark.gpu
def test_the_example_moves_from_two_cpu_ranks_to_a_gpu(tmp_path):
    ((first, _),) = torchrun(2, tmp_path, "--steps", 20, CUDA_VISIBLE_DEVICES="")
    ((last, step),) = torchrun(1, tmp_path, "--steps", 40)
    assert last < first and step == 40


def train_beside(model, alone, opt, reference, device="cpu"):
    for step in range(3):
        for net, each in ((model, opt), (alone, reference)):
            backward(net, None, batch(step, device=device))
            each.step()
            each.zero_grad()
    assert all(isinstance(param, DTensor) for param in model.parameters())
    assert_same_weights(model, alone, 1e-4)


@on_ranks(2)
def test_parameters_may_be_swapped_for_shards_as_accelerate_does():
    model, alone = pair()
    opt, reference = (fusestep.Muon.for_model(net, max_grad_norm=1.0, ns_dtype=torch.float32) for net in (model, alone))
    opt.load_state_dict(opt.state_dict())
    shard_on_cpu(model)
    for group in opt.param_groups:
        group["params"] = [model.get_parameter(name) for name in group["param_names"]]
    train_beside(model, alone, opt, reference)


def _for_accelerate():
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    assert dist.is_initialized()


@pytest.mark.gpu
@on_ranks(1, "nccl")
def test_accelerate_with_fsdp2(tmp_path):
    import accelerate

    _for_accelerate()
    accelerator = accelerate.Accelerator(fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=2))
    model, alone = pair(device="cuda")
    opt, reference = (fusestep.AdamW(net.named_parameters(), lr=0.01, max_grad_norm=1.0) for net in (model, alone))
    model, opt = accelerator.prepare(model, opt)
    train_beside(model, alone, opt, reference, "cuda")
    accelerator.save_state(tmp_path / "theirs")
    fusestep.save(tmp_path / "ours", model=model, optimizer=opt)
    fusestep.save(tmp_path / "alone.safetensors", model=alone, optimizer=reference)
    for load in (
        lambda: accelerator.load_state(tmp_path / "theirs"),
        lambda: fusestep.load(tmp_path / "ours", model=model, optimizer=opt),
    ):
        train_beside(model, alone, opt, reference, "cuda")
        load()
        fusestep.load(tmp_path / "alone.safetensors", model=alone, optimizer=reference)
        assert opt.optimizer.step_count == 3
    train_beside(model, alone, opt, reference, "cuda")


@pytest.mark.gpu
@on_ranks(1, "nccl")
def test_our_trainer_with_fsdp2(tmp_path):
    import transformers

    from fusestep.integrations.transformers import Trainer

    _for_accelerate()
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 8))]
    options = {"max_steps": 4, "logging_steps": 1, "save_steps": 2, "report_to": "none", "learning_rate": 0.01}
    args = transformers.TrainingArguments(str(tmp_path), fsdp=True, fsdp_config={"version": 2}, **options)
    trainer = Trainer(transformers.LlamaForCausalLM(config), args, train_dataset=data)
    trainer.train()
    logs = trainer.state.log_history
    assert (
        isinstance(next(trainer.model.parameters()), DTensor) and logs[3]["grad_norm"] > 0 == logs[3]["skipped_steps"]
    )
