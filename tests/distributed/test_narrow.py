"""8-bit state and stochastic rounding on several ranks."""

import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cluster import full_tensor, launch, local_shard, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import frozen

import fusestep

SMALLEST = {"state_dtype": torch.int8, "master_weights": "stochastic"}
#: Shards that are whole blocks, that are not, that are empty, and that have gaps; a replica; and a small tensor.
SHARDINGS = [((96, 64), Shard(0)), ((67, 65), Shard(0)), ((1, 4100), Shard(0)), ((64, 70), Shard(1))]
SHARDINGS += [((64, 64), Replicate()), ((5, 3), Shard(0))]


class Run:
    def __init__(self, sharded=True, kind=fusestep.AdamW, device="cpu", **storage):
        self.device, self.mesh = device, init_device_mesh(device, (dist.get_world_size(),)) if sharded else None
        self.model = nn.ParameterList(self.draw(0))
        self.optimizer = kind(self.model.parameters(), **(storage or SMALLEST))
        self.parts = {"model": self.model, "optimizer": self.optimizer}

    def draw(self, seed):
        torch.manual_seed(seed)
        drawn = [((1 + torch.rand(shape)).to(self.device, torch.bfloat16), placement) for shape, placement in SHARDINGS]
        return [distribute_tensor(t, self.mesh, [placement]) if self.mesh else t for t, placement in drawn]

    def run(self, *seeds):
        for seed in seeds:
            for param, grad in zip(self.model, self.draw(seed), strict=True):
                param.grad = grad
            self.optimizer.step()
        return self

    def state(self, view=local_shard):
        entries = getattr(self.optimizer, "optim", self.optimizer).torch_state_dict()["state"].values()
        return frozen([[view(t) for t in tensors] for tensors in (self.model, *(entry.values() for entry in entries))])


def check_resuming(folder, device):
    for kind in (fusestep.AdamW, fusestep.Muon):
        first = Run(kind=kind, device=device).run(1, 2)
        fusestep.save(folder / "run", **first.parts)
        fusestep.load(folder / "run", **(second := Run(kind=kind, device=device)).parts)
        assert second.run(3, 4).state() == first.run(3, 4).state()
    first = Run(device=device).run(1, 2)
    for flat, used in ((False, False), (True, False), (True, True)):
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        model, optimizer = get_state_dict(first.model, first.optimizer, options=options)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / f"{flat}{used}")
        second = Run(device=device).run(*[9] * used)
        model, optimizer = get_state_dict(second.model, second.optimizer, options=options)
        dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / f"{flat}{used}")
        set_state_dict(*second.parts.values(), model_state_dict=model, optim_state_dict=optimizer, options=options)
        assert second.run(3).state() == first.run(3).state()


@on_ranks(3)
def test_sharded_codes_resume_exactly(tmp_path):
    check_resuming(tmp_path, "cpu")


@pytest.mark.gpu
@on_ranks(1, "nccl")
def test_sharded_codes_resume_exactly_with_nccl(tmp_path):
    check_resuming(tmp_path, "cuda")


@on_ranks(2)
def test_replicas_agree_and_rows_round_as_if_unsharded():
    for state_dtype in (torch.bfloat16, torch.int8):
        runs = [Run(sharded, state_dtype=state_dtype, master_weights="stochastic").run(1, 2, 3) for sharded in (1, 0)]
        same = [torch.equal(full_tensor(ours), alone) for ours, alone in zip(runs[0].model, runs[1].model, strict=True)]
        assert same == [True, True, True, False, True, True]


def _save(folder):
    fusestep.save(folder / "sharded", **(run := Run().run(1, 2)).parts)
    state = run.state(full_tensor)
    zero = Run(False, lambda params, **storage: ZeroRedundancyOptimizer(params, fusestep.AdamW, **storage)).run(1, 2)
    fusestep.save(folder / "zero", **zero.parts)
    if dist.get_rank() == 0:
        (folder / "state").write_bytes(pickle.dumps(state))


def _load(folder):
    fusestep.load(folder / "sharded", **(run := Run()).parts)
    assert run.state(full_tensor) == pickle.loads((folder / "state").read_bytes())
    fusestep.load(folder / "zero", **run.parts)
    fusestep.load(folder / "zero", **(alone := Run(False)).parts)
    assert run.state(full_tensor) == alone.state() and alone.optimizer.step_count == 2

    # Other blocks have other ranges, so a value far below its new neighbours is lost, and the load says so.
    saved = alone.optimizer.state_dict()
    saved["state"][1]["exp_avg:scales"][::2] *= 2**-30
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.optimizer.load_state_dict(saved)
    assert ["loses precision" in str(warning.message) for warning in caught] == [True] * (dist.get_rank() > 0)


def test_codes_go_to_another_world_size_and_to_none(tmp_path):
    launch(_save, 2, tmp_path)
    launch(_load, 3, tmp_path)
    fusestep.load(tmp_path / "sharded", **(alone := Run(False)).parts)
    assert alone.state() == pickle.loads((tmp_path / "state").read_bytes())
