"""What a run on many GPUs needs of the process groups that fusestep uses."""

import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster import Net, backward, batch, on_ranks, shard_on_cpu
from torch import nn

import fusestep
from fusestep._compat.process_groups import collective_count
from fusestep.checkpoint import formats
from fusestep.sharding import meshes


@on_ranks(2)
def test_checkpoints_use_no_collective_of_the_training_group(tmp_path):
    """Under NCCL, those would go through the current GPU."""
    for name, model in (("ddp", nn.parallel.DistributedDataParallel(Net())), ("fsdp", shard_on_cpu(Net()))):
        opt = fusestep.AdamW(model.parameters())
        backward(model, opt, batch(0))
        opt.step()
        count = collective_count(dist.group.WORLD)
        manager = fusestep.CheckpointManager(tmp_path / name, model=model, optimizer=opt)
        assert fusestep.load(manager.save(), model=model, optimizer=opt).step == manager.resume().step == 1
        assert collective_count(dist.group.WORLD) == count


@on_ranks(2)
def test_a_write_may_outlast_the_timeout_of_the_training_group(tmp_path):
    model = nn.parallel.DistributedDataParallel(Net(), process_group=(group := dist.new_group()))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3), group)

    def write(*arguments, original=formats.write):
        time.sleep(1)
        original(*arguments)

    with mock.patch.object(formats, "write", write):
        fusestep.save(tmp_path / "run", model=model, step=7)
    assert fusestep.load(tmp_path / "run", model=model).step == 7


@on_ranks(3)
def test_a_group_of_some_ranks_is_not_split_from_a_bound_world():
    """With ``device_id``, torch splits NCCL's communicator, and waits for the ranks outside the group."""
    if dist.get_rank():
        dist.group.WORLD.bound_device_id = bound = torch.device("cuda", 1)
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", side_effect=AssertionError):
            group = meshes.new_group([1, 2])
        assert dist.group.WORLD.bound_device_id == bound
        dist.group.WORLD.bound_device_id = None
        meshes.all_reduce(total := torch.ones(1), group)
        assert total == 2


@on_ranks(3)
def test_saves_on_some_ranks_neither_pile_up_groups_nor_disturb_later_ones(tmp_path):
    for step in range(3):
        group = dist.new_group([0, 1])
        if dist.get_rank() < 2:
            model = nn.parallel.DistributedDataParallel(Net(), process_group=group)
            fusestep.save(tmp_path / "run", model=model, step=step)
            assert len(meshes._created_for([0, 1], "gloo")) == 1
            dist.destroy_process_group(group)
    if dist.get_rank():
        group = dist.new_group([1, 2], datetime.timedelta(seconds=20), use_local_synchronization=True)
        meshes.all_reduce(total := torch.ones(1), group)
        assert total == 2


@pytest.mark.gpu
@on_ranks(1, "nccl")
def test_new_groups_under_nccl_with_a_device_id():
    for backend, device in ((None, "cuda"), (None, "cpu"), ("gloo", "cpu")):
        group = meshes.new_group([0], backend)
        meshes.all_reduce(total := torch.ones(1, device=device), group)
        assert total == 1 and group.bound_device_id is None
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)
