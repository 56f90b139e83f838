"""Saves and loads that only some ranks make, that a rank comes late to, or that one rank gets wrong."""

import contextlib
import math
import socket
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster import Net, backward, batch, launch, local_shard, shard_on_cpu
from torch import nn

import fusestep
from fusestep import CheckpointManager
from fusestep.checkpoint import health, store
from fusestep.checkpoint.distributed import meeting

#: A ``Linear(1, 1)`` under DDP on two ranks, saved by the first alone with ``step=3`` and ``random=False``.
ALONE = Path(__file__).parent / "fixtures" / "first-rank-alone.safetensors"


def build(sharded=False):
    model = shard_on_cpu(Net()) if sharded else nn.parallel.DistributedDataParallel(Net())
    return train({"model": model, "optimizer": torch.optim.Adam(model.parameters())})


def train(parts):
    backward(parts["model"], parts["optimizer"], batch(dist.get_rank()))
    parts["optimizer"].step()
    return parts


@contextlib.contextmanager
def in_order(folder, *order):
    """Have each rank enter the block only after the one before it has left, without a collective."""
    in_order.count = getattr(in_order, "count", 0) + 1
    place = order.index(dist.get_rank())
    assert not place or meeting._wait_until((folder / f"left {in_order.count} {place - 1}").exists, 60)
    yield
    (folder / f"left {in_order.count} {place}").touch()


def seed_and_peek(seed):
    """Give this rank a random state of its own, and return its next number."""
    torch.manual_seed(seed + dist.get_rank())
    with torch.random.fork_rng(devices=[]):
        return torch.rand(())


def check_the_first_rank_alone(folder, parts, rank):
    path = folder / "run"
    manager = None if rank else CheckpointManager(folder / "all", **parts, keep=1, background=True)
    assert rank or manager.resume() is None
    for others_do in (lambda: train(parts), dist.barrier, lambda: train(parts)):
        if rank == 0:
            fusestep.save(path, **parts)
            manager.save()
        others_do()
    assert rank or [path.name for path in manager.checkpoints] == ["step-000000002.safetensors"]
    assert rank or fusestep.load(path, model=parts["model"]).step == 2
    dist.barrier()
    expected = seed_and_peek(10)
    with contextlib.nullcontext() if rank else pytest.warns(fusestep.FusestepWarning, match="first rank alone"):
        fusestep.save(path, **parts)  # the others must not take an earlier call for this one
    if rank == 0:
        fusestep.save(folder / "best", **parts)
    fusestep.save(folder / "last", **parts)
    for name in ("run", "last"):
        seed_and_peek(0)
        fusestep.load(folder / name, **parts)
        assert torch.rand(()) == expected


def check_late_ranks(folder, parts, rank):
    expected = seed_and_peek(20)
    with in_order(folder, 0, 2, 1):
        fusestep.save(folder / "late", **parts, extra=rank)
        seed_and_peek(0)
        assert fusestep.load(folder / "late", **parts).extra == rank
        assert torch.rand(()) == expected
    dist.barrier()
    assert not list(folder.glob(".late*")) and fusestep.load(folder / "late", **parts).extra == rank
    assert torch.rand(()) == expected

    with in_order(folder, 0, 1, 2), CheckpointManager(folder / "behind", **parts, background=True) as manager:
        manager.save(extra=rank)
    dist.barrier()
    with in_order(folder, 0, 1, 2):
        assert manager.resume().extra == rank
    with in_order(folder, 0, 1, 2), pytest.raises(fusestep.CheckpointNotFound, match="no folder"):
        fusestep.save(folder / "missing" / "run", **parts)
    dist.barrier()
    dist.monitored_barrier()  # after this, gloo's ranks disagree on their counts of collectives
    with in_order(folder, 0, 1, 2):
        fusestep.save(folder / "late", **parts, extra=rank + 3)
    dist.barrier()
    assert fusestep.load(folder / "late", **parts).extra == rank + 3
    if rank:  # even the counts out again
        for _ in range(2):
            dist.send(torch.zeros(1), 2) if rank == 1 else dist.recv(torch.zeros(1), 1)
    time.sleep(0 if rank else 0.4)
    fusestep.save(folder / "late", **parts, extra=-rank)
    assert fusestep.load(folder / "late", **parts).extra == -rank


def check_two_managers_are_told_apart(folder, parts, rank):
    best = CheckpointManager(folder / "the best", model=parts["model"], background=True)
    last = CheckpointManager(folder / "the last", **parts, background=True)
    for step in (1, 2):
        expected = seed_and_peek(30 + step)
        if rank == 0 and step == 1:
            best.save(step)
        last.save(step)
        last.wait()
        dist.barrier()
        seed_and_peek(0)
        assert last.resume().step == step and torch.rand(()) == expected
    best.wait()


def check_a_late_rank_cannot_spoil_a_checkpoint(folder, parts, rank):
    head = nn.Linear(1, 1)
    manager = CheckpointManager(folder / "spoiled", **parts, objects={"head": head}, keep=1)
    head.bias.data.fill_(math.nan if rank == 1 else rank)
    refused = pytest.raises(fusestep.InvalidState, match="NaN") if rank == 1 else contextlib.nullcontext()
    with in_order(folder, 0, 1, 2), refused:
        manager.save(1)
    dist.barrier()
    with pytest.warns(fusestep.FusestepWarning, match="first rank alone") if rank == 1 else contextlib.nullcontext():
        assert manager.resume().step == 1
    assert head.bias.item() == (0, 0, 2)[rank]


def check_one_ranks_mistakes(folder, parts, rank):
    path, manager = folder / "good", CheckpointManager(folder / "managed", **parts)
    fusestep.save(path, **parts)
    mistakes = [
        ("path", lambda bad: fusestep.save(None if bad else path, **parts)),
        ("step", lambda bad: fusestep.save(path, **parts, step=-bad)),
        ("torch.save", lambda bad: fusestep.load("x.pt" if bad else path, **parts)),
        ("path", lambda bad: fusestep.load(3 if bad else path, **parts)),
        ("metric", lambda bad: manager.save(metric="low" if bad else 1)),
    ]
    early_mistakes = [
        ("model", lambda bad: fusestep.save(path, model=3 if bad else parts["model"])),
        ("keep", lambda bad: CheckpointManager(folder / "managed", **parts, keep=1 - bad).resume()),
    ]
    for grace, cases in ((60, mistakes), (0.1, early_mistakes)):
        for culprit in (0, 1):
            for words, call in cases:
                with mock.patch.multiple(meeting, GRACE=grace, SHORT_GRACE=grace):
                    if cases is early_mistakes and culprit:  # the first rank must find the error within its grace
                        assert rank == 1 or meeting._wait_until((folder / words).exists, 60)
                    with pytest.raises(fusestep.FusestepError, match=words):
                        call(int(rank == culprit))
                if cases is early_mistakes and rank == culprit == 1:
                    (folder / words).touch()
                dist.barrier()
    assert fusestep.load(path, **parts).restored


def check_a_sharded_run_needs_all(folder, parts, rank):
    with mock.patch.multiple(meeting, WARN_AFTER=0, timeout_of=lambda group: 0.5):
        if rank == 0:
            with pytest.raises(fusestep.CheckpointIOError, match=r"ranks \[1, 2\].*on every rank"):
                fusestep.save(folder / "run", **parts)
    dist.barrier()
    with mock.patch.object(meeting, "WARN_AFTER", 0):
        assert rank != 2 or meeting._wait_until((folder / "warned").exists, 60)
        with mock.patch.object(meeting.warnings, "warn", lambda *_, **__: (folder / "warned").touch()):
            ranks = meeting.meet(meeting.Ranks(dist.group.WORLD, sharded=True), "a test", None)
    assert ranks.gather(rank) == [0, 1, 2]


def check_diverged_folders_are_passed_over(folder, parts, rank):
    CheckpointManager(folder / "diverged", **parts).save(1)
    weight = parts["model"].up.weight
    for number, tensor in ((2, weight), (3, parts["optimizer"].state[weight]["exp_avg"])):
        local_shard(tensor)[0, 0] = math.inf if rank == 1 else 0
        with pytest.raises(fusestep.InvalidState, match="infinity"):
            CheckpointManager(folder / "diverged", **parts).save(number)
        with mock.patch.object(health, "refuse_unloadable"):  # as an earlier release saved
            fusestep.save(folder / "diverged" / f"step-{number:09}", **parts)
    manager = CheckpointManager(folder / "diverged", **parts, keep=1)
    with pytest.warns(fusestep.FusestepWarning, match="passed over"):
        assert manager.resume().path.name == "step-000000001"
    assert manager.save(2) == manager.latest


def save_and_destroy(folder, runs):
    def prepare(*arguments, original=store.prepare):
        write = original(*arguments)
        return lambda ranks: time.sleep(0.3) or write(ranks)

    managers = [CheckpointManager(folder / name, **parts, background=True) for name, parts in runs.items()]
    with mock.patch.object(store, "prepare", prepare), mock.patch.multiple(meeting, GRACE=60, SHORT_GRACE=60):
        paths = [manager.save(7) for manager in managers]
    dist.destroy_process_group()
    for manager, path in zip(managers, paths, strict=True):
        assert manager.latest == path and fusestep.load(path, model=Net()).step == 7


def _every_ordering(folder, lonely):
    meeting.GRACE, meeting.SHORT_GRACE = 0.1, 0.05
    rank, runs = dist.get_rank(), {"ddp": build(), "fsdp": build(sharded=True)}
    checks = {
        "ddp": [
            check_the_first_rank_alone,
            check_two_managers_are_told_apart,
            check_a_late_rank_cannot_spoil_a_checkpoint,
            check_late_ranks,
            check_one_ranks_mistakes,
        ],
        "fsdp": [check_a_sharded_run_needs_all, check_one_ranks_mistakes, check_diverged_folders_are_passed_over],
    }
    for layout, parts in runs.items():
        (folder / layout).mkdir(exist_ok=True)
        for check in checks[layout]:
            check(folder / layout, parts, rank)
            dist.barrier()
    save_and_destroy(folder / "destroyed", runs)


def test_no_ordering_of_the_ranks_hangs_or_loses_a_part(tmp_path):
    launch(_every_ordering, 3, tmp_path, lonely=True)


def test_a_file_that_the_first_rank_wrote_alone_opens():
    assert fusestep.load(ALONE, model=nn.Linear(1, 1)).step == 3


def _outlive_the_first_rank(folder, port, lonely):
    rank, meeting.GRACE = dist.get_rank(), 0.1
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    parts = build()

    def has_ended():
        try:
            return meeting._keys_of(dist.group.WORLD).check(["nothing"])
        except dist.DistNetworkError:
            return True

    assert rank == 0 or meeting._wait_until(has_ended, 60)
    paths = [folder / "run", CheckpointManager(folder, **parts).save(extra=rank)]
    fusestep.save(paths[0], **parts, extra=rank)
    assert rank == 0 or [fusestep.load(path, **parts).extra for path in paths] == [1, 1]


def test_a_late_rank_adds_its_part_after_the_first_has_ended_with_the_store(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch(_outlive_the_first_rank, 2, tmp_path, port, lonely=True)
