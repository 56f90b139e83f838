"""torch's tools find nested parts in a sharded run's folder, and a save removes only the data that nothing needs."""

import collections
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cluster import Net, backward, batch, full_tensor, on_ranks, shard_on_cpu
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import fusestep
from fusestep.checkpoint.formats.dcp import index
from fusestep.checkpoint.formats.dcp.reader import FolderReader
from fusestep.cli import inspection

FIXTURE = Path(__file__).parent / "fixtures" / "folder-v1-nested"


class Tied(Net):
    """A model with a tie, a buffer, and state that is not a tensor."""

    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(5, 8, bias=False)
        self.twin.weight = self.first.weight
        self.register_buffer("seen", torch.zeros(()))
        self.notes = {}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def train(model, opt, steps):
    for step in steps:
        backward(model, opt, batch(step))
        opt.step()
        opt.zero_grad()


def through_torch(folder):
    dcp_to_torch_save(folder, file := f"{folder}{os.getpid()}.pt")
    return torch.load(file, weights_only=True)


def _torch_continues_the_run(folder, zero):
    model = Tied()
    model.notes, model.seen = {"epoch": 2}, torch.tensor(5.0 + dist.get_rank())
    if zero:
        opt = ZeroRedundancyOptimizer(model.parameters(), fusestep.AdamW, lr=0.01)
    else:
        opt = fusestep.AdamW(shard_on_cpu(model).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(opt, [3])
    train(model, opt, range(2))
    fusestep.save(folder, model=model, optimizer=opt, scheduler=scheduler, extra={"loss": np.float32(0.5)})
    saved = through_torch(folder)
    assert saved.keys() == {"model", "optimizer", "scheduler", "extra", "step", "model.seen@rank1"}
    assert (saved["scheduler"], saved["extra"], saved["step"]) == (scheduler.state_dict(), {"loss": 0.5}, 2)

    plain = Tied()
    plain.load_state_dict(saved["model"])
    assert plain.notes == {"epoch": 2} and plain.seen == 5
    reference = torch.optim.AdamW(plain.parameters())
    set_optimizer_state_dict(plain, reference, saved["optimizer"])
    train(model, opt, [2])
    train(plain, reference, [2])
    torch.testing.assert_close(list(map(full_tensor, model.parameters())), list(plain.parameters()))


def _odd_values_keep_their_places(folder):
    rank, shared, together = dist.get_rank(), torch.ones(2), {"process_group": dist.group.WORLD}
    state = {
        "mixed": [1, shared, None, {"again": shared}],
        "empty": {},
        "counts": collections.defaultdict(lambda: 0, {3: 4}),
        "late": torch.arange(3) if rank else None,
        "ragged": [0, 1, shared + 1] if rank else [shared + 2],
        "a.b": shared + 3,
        "a": {"b": shared + 4},
    }
    stage = nn.ModuleDict({f"stage{rank}": nn.Linear(2, 2)})
    opt = torch.optim.Adam(stage.parameters(), lr=torch.tensor(0.5), betas=(torch.tensor(0.5), torch.tensor(0.25)))
    if rank:  # so that the first rank's state is empty
        stage["stage1"](shared).sum().backward()
        opt.step()
    fusestep.save(folder, model=stage, optimizer=opt, objects={"odd": Holder(state)}, **together)
    saved = through_torch(folder)
    assert saved["model"].keys() == {"stage0.weight", "stage0.bias", "stage1.weight", "stage1.bias"}
    assert saved["optimizer"]["state"].keys() == {"stage1.weight", "stage1.bias"}
    assert saved["optimizer"]["param_groups"][0]["betas"] == (0.5, 0.25)
    odd = saved["objects"]["odd"]
    torch.testing.assert_close([odd["mixed"], odd["ragged"]], [state["mixed"], [shared + 2]])
    assert (odd["empty"], odd["counts"]) == ({}, {3: 4})
    fusestep.load(folder, objects={"odd": (loaded := Holder({}))}, **together)
    torch.testing.assert_close(loaded.state, state)


def _remains_go_and_running_saves_stay(folder):
    def save(step):
        fusestep.save(folder, step=step, process_group=dist.group.WORLD)

    def look_and_write(*arguments):
        seen.append(sorted(os.listdir(folder)))
        return write_data(*arguments)

    save(1)
    if dist.get_rank():
        save(2)
        return
    killed = folder / "fusestep-0123456789ab"
    killed.mkdir()
    for name in (f".{killed.name}.0.fusestep-tmp", "..metadata.0123456789ab.fusestep-tmp"):
        (folder / name).touch()
    seen, write_data = [], dcp.FileSystemWriter.write_data
    dcp.FileSystemWriter.write_data = look_and_write
    with index.new_data_folder(folder) as running:
        save(2)
        assert running.is_dir() and not any("0123456789ab" in name for name in seen[0])
    index.remove_data(folder)
    assert len(os.listdir(folder)) == 2 and inspection.examine(folder)["whole"]


def _trainable_weights_resume(folder, zero):
    def build():
        torch.manual_seed(0)
        model = Net()
        model.up.requires_grad_(False)
        if zero:
            return model, ZeroRedundancyOptimizer(model.parameters(), fusestep.AdamW, lr=0.01)
        return model, fusestep.AdamW(shard_on_cpu(model).parameters(), lr=0.01)

    (model, opt), (other, other_opt) = build(), build()
    train(model, opt, [0])
    for net in (model, other):
        net.last.requires_grad_(False)  # under ZeRO, only one rank has the state that shows it was trained
    fusestep.save(folder, model=model, optimizer=opt, trainable_only=True)
    assert model.state_dict().keys() - inspection.examine(folder)["tensors"].keys() == {"up.weight", "up.bias"}
    fusestep.load(folder, model=other, optimizer=other_opt)
    train(model, opt, [1])
    train(other, other_opt, [1])
    assert all(map(torch.equal, map(full_tensor, model.parameters()), map(full_tensor, other.parameters())))


def _a_hugging_face_folder_loads_into_shards(folder):
    torch.manual_seed(0)
    plain, model = Net(), shard_on_cpu(Net())
    folder.mkdir()
    torch.save(plain.state_dict(), folder / "pytorch_model.bin")
    fusestep.load(folder, model=model)
    assert all(map(torch.equal, map(full_tensor, model.parameters()), plain.parameters()))


@on_ranks(2)
def test_folders_on_two_ranks(tmp_path):
    _torch_continues_the_run(tmp_path / "fsdp", zero=False)
    _torch_continues_the_run(tmp_path / "zero", zero=True)
    _odd_values_keep_their_places(tmp_path / "odd")
    _remains_go_and_running_saves_stay(tmp_path / "remains")
    _trainable_weights_resume(tmp_path / "trainable-fsdp", zero=False)
    _trainable_weights_resume(tmp_path / "trainable-zero", zero=True)
    _a_hugging_face_folder_loads_into_shards(tmp_path / f"pretrained-{dist.get_rank()}")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_stored_folder_opens_here_and_in_torch(tmp_path):
    """The fixture has one step of AdamW at a rate of 0.5, from weights of 1 and gradients of 1, on two ranks."""
    model = nn.Linear(2, 3, bias=False)
    assert fusestep.load(FIXTURE, model=model, optimizer=fusestep.AdamW(model.parameters())).step == 1
    saved = through_torch(shutil.copytree(FIXTURE, tmp_path / "run"))
    torch.testing.assert_close([model.weight, saved["model"]["weight"]], [torch.full((3, 2), 0.495)] * 2)
    torch.testing.assert_close(saved["optimizer"]["state"]["weight"]["exp_avg"], torch.full((3, 2), 0.1))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_numpy_values_in_a_folder_of_torch_s_are_read(tmp_path):
    dcp.save({"model": nn.Linear(1, 1).state_dict(), "best": np.float32(0.5)}, checkpoint_id=tmp_path)
    assert fusestep.load(tmp_path).extra == {"best": 0.5}


def test_inspect_reads_a_folder_one_tensor_at_a_time(monkeypatch):
    counts, read = [], FolderReader._read
    monkeypatch.setattr(FolderReader, "_read", lambda self, targets: counts.append(len(targets)) or read(self, targets))
    assert len(inspection.examine(FIXTURE)["tensors"]) == len(counts) and set(counts) == {1}


def test_data_is_kept_if_the_index_cannot_tell_what_it_needs(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    (folder / index.NAME).write_bytes(b"damaged")
    index.remove_data(folder)
    assert len(os.listdir(folder)) == 2
