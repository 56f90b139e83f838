"""Saving and resuming on several ranks, through torch's distributed checkpoints and through ours."""

import contextlib
import copy
import math
import os
import pickle
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cluster import Net, backward, batch, full_tensor, launch, local_shard, on_ranks, pair, shard_on_cpu
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import frozen

import fusestep
from fusestep.checkpoint import conversion, health, store, tree
from fusestep.checkpoint.formats.dcp import index
from fusestep.cli import inspection
from fusestep.optim.state.export import without_templates

FIXTURE = Path(__file__).parent / "fixtures" / "folder-v1"
GUARD = {"lr": 0.01, "max_grad_norm": 1.0}
KINDS = {
    "adamw": lambda model: fusestep.AdamW(model.parameters(), loss_scale="dynamic", **GUARD),
    "muon": lambda model: fusestep.Muon.for_model(model, **GUARD),
    "came": lambda model: fusestep.CAME(model.parameters(), **GUARD),
    "prodigy": lambda model: fusestep.Prodigy(model.parameters(), d0=1e-3, max_grad_norm=1.0),
    "torch": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False),
    "zero": lambda model: ZeroRedundancyOptimizer(model.parameters(), fusestep.AdamW, **GUARD),
}


class Training:
    """A run with a tie, a frozen and an unused parameter, a buffer and noise that differ by rank, and a schedule."""

    def __init__(self, layout, kind="adamw", dtype=torch.float32, seed=0, device="cpu", width=8):
        torch.manual_seed(seed)
        model = Net(width).to(device, dtype)
        model.twin = nn.Linear(5, width, bias=False)
        model.twin.weight = model.first.weight
        model.unused = nn.Linear(3, 3).to(device, dtype)
        model.odd.bias.requires_grad_(False)
        model.register_buffer("seen", torch.zeros((), device=device))
        self.net, self.like = model, (dtype, device)
        self.rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if layout == "ddp":
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, broadcast_buffers=False)
        elif layout == "fsdp and tp":
            mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
            parallelize_module(model, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            fully_shard(model, mesh=mesh["outer"])
        elif layout != "plain":
            options = {"offload_policy": CPUOffloadPolicy()} if layout == "offload" else {}
            fully_shard(
                model,
                mesh=init_device_mesh(
                    device, (2, 2) if layout == "hsdp" else (size,), mesh_dim_names=("a", "b")[: 1 + (layout == "hsdp")]
                ),
                **options,
            )
        self.model, self.optimizer = model, KINDS[kind](model)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        torch.manual_seed(100 * seed + self.rank)

    def run(self, steps, noisy=True):
        for _ in range(steps):
            x = batch(self.scheduler.last_epoch, *self.like)
            backward(self.model, self.optimizer, x + torch.randn_like(x) if noisy else x)
            self.net.seen += self.rank * noisy
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def state(self, view=local_shard):
        with without_templates():
            saved = getattr(self.optimizer, "optim", self.optimizer).state_dict()["state"]
        core = getattr(self.optimizer, "optim", self.optimizer)
        facts = [getattr(core, name, None) for name in ("step_count", "loss_scale")]
        facts.append([float(core.param_groups[0].get(name, 0)) for name in ("d", "d_numerator", "k")])
        found = [dict(self.net.state_dict()), saved, facts, self.optimizer.param_groups[0]["lr"]]
        return frozen(tree.map_leaves(found, lambda leaf: view(leaf) if torch.is_tensor(leaf) else leaf))

    def shared_state(self):
        """Return the state that does not depend on the number of ranks."""
        state = self.state(full_tensor)
        del state[0]["seen"]
        return state


def check_exact_resume(layout, path, device="cpu", kinds=("adamw", "muon", "came", "prodigy", "torch")):
    for kind in kinds:
        for dtype in (torch.float32, torch.bfloat16):
            first = Training(layout, kind, dtype, device=device).run(2)
            fusestep.save(path, **first.parts, extra={"rank": first.rank})
            expected = first.run(2).state()
            second = Training(layout, kind, dtype, seed=1, device=device)
            info = fusestep.load(path, **second.parts)
            assert (info.step, info.extra) == (2, {"rank": first.rank})
            assert second.run(2).state() == expected, (kind, dtype)


@on_ranks(3)
def test_a_sharded_run_resumes_exactly(tmp_path):
    check_exact_resume("fsdp", tmp_path / "run")
    assert [path.name[:9] for path in sorted((tmp_path / "run").iterdir())] == [".metadata", "fusestep-"]


@on_ranks(4)
def test_hsdp_resumes_exactly(tmp_path):
    check_exact_resume("hsdp", tmp_path / "run", kinds=["muon"])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fsdp", "offload", "ddp"])
@on_ranks(1, "nccl")
def test_resuming_with_nccl(layout, tmp_path):
    check_exact_resume(layout, tmp_path / "run", "cuda")
    training = Training(layout, device="cuda").run(1)
    with fusestep.CheckpointManager(tmp_path / "all", **training.parts, background=True) as manager:
        manager.save()
        expected = training.state()
        training.run(1)
        manager.resume()
    assert training.state() == expected


@on_ranks(2)
def test_under_ddp_one_rank_writes_what_each_needs(tmp_path):
    if dist.get_rank():
        store.formats.write = None
    check_exact_resume("ddp", path := tmp_path / "run.safetensors", kinds=["adamw"])
    assert list(tmp_path.iterdir()) == [path]
    unwrapped = Training("plain", dtype=torch.bfloat16)
    assert fusestep.load(path, **unwrapped.parts).extra == {"rank": dist.get_rank()}
    assert unwrapped.net.seen == 2 * dist.get_rank()


@on_ranks(2)
def test_zero_redundancy_resumes_exactly(tmp_path):
    check_exact_resume("ddp", tmp_path / "run", kinds=["zero"])


def _save(layout, kind, dtype, folder):
    training = Training(layout, kind, dtype).run(2, noisy=False)
    fusestep.save(folder / "ours", **training.parts)
    if kind != "zero":
        model, optimizer = get_state_dict(training.model, training.optimizer)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "theirs")
    state = training.shared_state()
    if training.rank == 0:
        (folder / "state").write_bytes(pickle.dumps(state))


def _load_through_torch(training, path, options=None, **keywords):
    model, optimizer = get_state_dict(training.model, training.optimizer, options=options)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path, **keywords)
    set_state_dict(
        training.model, training.optimizer, model_state_dict=model, optim_state_dict=optimizer, options=options
    )


def _load(layout, kind, dtype, folder):
    expected = pickle.loads((folder / "state").read_bytes())
    for name in ("ours", "theirs", "whole.safetensors"):
        training = Training(layout, kind, dtype, seed=1)
        fusestep.load(folder / name, model=training.model, optimizer=training.optimizer)
        assert training.shared_state() == expected, name
    partial = {"planner": dcp.DefaultLoadPlanner(allow_partial_load=True)}  # for the parameters with no state
    for name, keywords in (("theirs", {}), ("ours", partial)):
        _load_through_torch(training := Training(layout, kind, dtype, seed=1), folder / name, **keywords)
        assert training.shared_state() == expected, name
    assert training.run(1, noisy=False).optimizer.step_count == 3


@pytest.mark.parametrize(
    ("before", "after", "kind", "dtype"),
    [
        (("fsdp", 2), ("fsdp", 3), "adamw", torch.bfloat16),
        (("fsdp and tp", 4), ("fsdp", 2), "muon", torch.float32),
        (("fsdp and tp", 4), ("fsdp", 3), "came", torch.float32),
        (("fsdp", 3), ("fsdp", 2), "prodigy", torch.bfloat16),
    ],
)
def test_another_world_size_gets_every_bit(before, after, kind, dtype, tmp_path):
    launch(_save, before[1], before[0], kind, dtype, tmp_path)
    conversion.convert(tmp_path / "ours", tmp_path / "whole.safetensors", False, False)
    launch(_load, after[1], after[0], kind, dtype, tmp_path)
    alone = Training("plain", kind, dtype, seed=1)
    assert fusestep.load(tmp_path / "ours", **alone.parts).step == 2
    assert alone.shared_state() == pickle.loads((tmp_path / "state").read_bytes())
    report = inspection.examine(tmp_path / "ours")
    assert report["whole"] and report["step"] == 2 and len(report["checksums"]) == before[1]


def _load_zero(folder):
    training, alone = Training("ddp", "zero", seed=1), Training("plain", seed=2)
    alone.optimizer = fusestep.AdamW(alone.model.parameters())
    for each in (training, alone):
        fusestep.load(folder / "ours", model=each.model, optimizer=each.optimizer)
    names = {param: name for name, param in training.net.named_parameters()}
    dist.all_gather_object(held := [None] * 3, {names[p]: frozen(e) for p, e in training.optimizer.optim.state.items()})
    expected = {
        name: frozen(alone.optimizer.state[p]) for name, p in alone.net.named_parameters() if p in alone.optimizer.state
    }
    assert len(expected) == 11 and all(held) and held[0] | held[1] | held[2] == expected


def test_zero_redundancy_is_repartitioned_on_load(tmp_path):
    launch(_save, 2, "ddp", "zero", torch.float32, tmp_path)
    launch(_load_zero, 3, tmp_path)


@on_ranks(2)
def test_stages_with_the_same_names_keep_their_own_weights(tmp_path):
    def stage(seed):
        model = pair(seed=seed + dist.get_rank())[0]
        return {
            "model": model,
            "optimizer": fusestep.AdamW(model.parameters(), process_group=dist.group.WORLD, **GUARD),
        }

    first, second = stage(0), stage(2)
    backward(first["model"], first["optimizer"], batch(0))
    first["optimizer"].step()
    fusestep.save(tmp_path / "run", **first)
    fusestep.load(tmp_path / "run", **second)
    assert [frozen(part.state_dict()) for part in first.values()] == [frozen(p.state_dict()) for p in second.values()]
    with pytest.raises(fusestep.CheckpointMismatch, match="cannot be resharded"):
        conversion.convert(tmp_path / "run", tmp_path / "one.safetensors", False, False)


@on_ranks(2)
def test_asking_torch_for_the_state_changes_nothing_and_it_resumes_exactly(tmp_path):
    modes = [None, StateDictOptions(flatten_optimizer_state_dict=True), StateDictOptions(full_state_dict=True)]
    for number, options in enumerate(modes):
        expected = Training("fsdp", "muon", torch.bfloat16).run(4, noisy=False).state()
        first = Training("fsdp", "muon", torch.bfloat16)
        get_state_dict(first.model, first.optimizer, options=options)
        assert len(first.optimizer.state) == 0
        first.run(2, noisy=False)
        model, optimizer = get_state_dict(first.model, first.optimizer, options=options)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / str(number))
        second = Training("fsdp", "muon", torch.bfloat16, seed=1)
        backward(second.model, second.optimizer, batch(9, torch.bfloat16))  # leftover gradients
        _load_through_torch(second, tmp_path / str(number), options)
        second.optimizer.zero_grad()
        second.scheduler.load_state_dict(first.scheduler.state_dict())
        assert first.run(2, noisy=False).state() == expected == second.run(2, noisy=False).state(), options


@on_ranks(2)
def test_a_checkpoint_of_torch_adamw_is_imported(tmp_path):
    reference = Training("fsdp", "torch").run(2, noisy=False)
    model, optimizer = get_state_dict(reference.model, reference.optimizer)
    dcp.save({"app": {"model": model, "optim": optimizer, "epoch": 4, "args": Path("x")}}, checkpoint_id=tmp_path / "a")
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "b")
    schedule = reference.scheduler.state_dict()
    expected = [full_tensor(param) for param in reference.run(2, noisy=False).model.parameters()]
    KINDS["plain"] = lambda model: fusestep.AdamW(model.parameters())
    ours, partial = Training("fsdp", "plain", seed=1), Training("fsdp", "plain", seed=1)
    extra = fusestep.load(tmp_path / "a", model=ours.model, optimizer=ours.optimizer).extra
    assert extra == {"epoch": 4}
    _load_through_torch(partial, tmp_path / "b", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    for training in (ours, partial):
        training.scheduler.load_state_dict(schedule)
        torch.testing.assert_close([full_tensor(p) for p in training.run(2, noisy=False).model.parameters()], expected)
        assert training.optimizer.step_count == 4


@on_ranks(2)
def test_masters_carry_weights_between_dtypes_and_objects_may_be_sharded(tmp_path):
    wide, narrow, back = (
        Training("fsdp", dtype=dtype, seed=i) for i, dtype in enumerate((torch.float32, torch.bfloat16, torch.float32))
    )
    average, other = Training("fsdp", seed=5), Training("fsdp", seed=6)
    fusestep.save(tmp_path / "a", **wide.run(1).parts, objects={"average": average.model})
    fusestep.load(tmp_path / "a", **narrow.parts, objects={"average": other.model})
    fusestep.save(tmp_path / "b", **narrow.parts)
    fusestep.load(tmp_path / "b", model=back.model)
    trained = [(a, b) for a, b in zip(wide.model.parameters(), back.model.parameters(), strict=True) if a.requires_grad]
    assert (
        all(torch.equal(local_shard(a), local_shard(b)) for a, b in trained) and other.state()[0] == average.state()[0]
    )


class Picky:
    def state_dict(self):
        return {"fits": True}

    def load_state_dict(self, state):
        if dist.get_rank() == 1 and not hasattr(self, "refused"):
            type(self).refused = True
            raise KeyError("no")


@on_ranks(2)
def test_what_one_rank_refuses_all_refuse(tmp_path):
    path, rank = tmp_path / "run", dist.get_rank()
    source = Training("fsdp").run(1)
    fusestep.save(path, **source.parts, objects={"picky": Picky()})

    def refused(error, words, training=None, path=path, **more):
        training = (training or Training("fsdp", seed=1)).run(1)
        before = training.state(), frozen(torch.get_rng_state())
        with pytest.raises(error, match=words):
            fusestep.load(path, **training.parts, **more)
        assert (training.state(), frozen(torch.get_rng_state())) == before
        training.run(1)

    refused(fusestep.ShapeMismatch, "first.weight", Training("fsdp", width=6))
    refused(fusestep.GroupMismatch, "groups", Training("fsdp", "muon"))
    refused(fusestep.CheckpointMismatch, "picky", objects={"picky": Picky()})
    refused(fusestep.CheckpointNotFound, "missing", path=path if rank else tmp_path / "missing")
    if rank:
        local_shard(source.optimizer.state[source.net.up.weight]["exp_avg"])[0, 0] = math.nan
    with pytest.raises(fusestep.InvalidState, match="NaN"):
        fusestep.save(tmp_path / "nan", **source.parts)
    with mock.patch.object(health, "refuse_unloadable"):  # as an earlier release saved
        fusestep.save(tmp_path / "nan", **source.parts)
    refused(fusestep.InvalidState, "NaN", path=tmp_path / "nan")
    source = Training("fsdp").run(1)
    with pytest.raises(fusestep.UnsupportedContent, match="extra"):
        fusestep.save(path, **source.parts, extra=object() if rank else 1)
    with pytest.raises(fusestep.UnsupportedContent, match="shards"):
        fusestep.save(tmp_path / "run.oam", model=source.model)
    if not rank:
        flip(next(path.glob("*/__1_0.distcp")), 700)
    dist.barrier()
    refused(fusestep.DamagedCheckpoint, "checksum")


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def _die_while_saving(folder, victim, moment, lonely):
    training = Training("fsdp").run(1)
    manager = fusestep.CheckpointManager(folder / "all", **training.parts, keep=1)
    manager.save()
    fusestep.save(folder / "one", **training.parts)
    (folder / f"state{training.rank}").write_bytes(pickle.dumps(copy.deepcopy(training.run(1).state())))
    if training.rank == victim:
        owner, name = {"data": (dcp.FileSystemWriter, "write_data"), "end": (index, "write")}[moment]
        setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(fusestep.CheckpointIOError):
        manager.save() if victim else fusestep.save(folder / "one", **training.parts)


def _resume_after_death(folder):
    expected = pickle.loads((folder / f"state{dist.get_rank()}").read_bytes())
    training = Training("fsdp", seed=1)
    assert fusestep.load(folder / "one", **training.parts).step == 1 and training.run(1).state() == expected
    manager = fusestep.CheckpointManager(folder / "all", **training.parts, keep=1)
    assert manager.resume().step == 1 and training.run(1).state() == expected
    manager.save(3)
    fusestep.save(folder / "one", **training.parts)
    assert len(list((folder / "one").iterdir())) == 2 and [p.name for p in manager.folder.iterdir()] == [
        "step-000000003"
    ]


@pytest.mark.parametrize(("victim", "moment"), [(1, "data"), (0, "data"), (0, "end")])
def test_after_a_rank_is_killed_in_a_save_the_previous_checkpoint_resumes(victim, moment, tmp_path):
    codes = [-signal.SIGKILL * (rank == victim) for rank in range(2)]
    launch(_die_while_saving, 2, tmp_path, victim, moment, lonely=True, codes=codes)
    launch(_resume_after_death, 2, tmp_path)


@pytest.mark.parametrize(("layout", "background"), [("fsdp", False), ("fsdp", True), ("ddp", True)])
@on_ranks(2)
def test_the_manager_keeps_prunes_and_passes_over_damage(layout, background, tmp_path):
    training, states = Training(layout), {}
    with fusestep.CheckpointManager(tmp_path, **training.parts, keep=2, background=background) as manager:
        assert manager.resume() is None
        for step, metric in enumerate([3.0, 1.0, 2.0, 4.0, 5.0], 1):
            states[step] = training.run(1).state()
            manager.save(metric=metric)
    assert [path.stem[-1] for path in manager.checkpoints] == ["2", "4", "5"] and manager.best.stem[-1] == "2"
    latest = manager.latest
    dist.barrier()
    if not training.rank:
        flip(next(latest.glob("*/__1_0.distcp")) if latest.is_dir() else latest, -200)
    dist.barrier()

    manager = fusestep.CheckpointManager(tmp_path, **(training := Training(layout, seed=1)).parts)
    with pytest.raises(fusestep.InvalidOption, match="resume"):
        manager.save(1)
    with pytest.warns(fusestep.FusestepWarning, match="passed over"):
        assert manager.resume().step == 4
    assert training.run(1).state() == states[5]
    local_shard(training.net.up.weight)[0, 0] = math.nan if training.rank else 0.0
    with pytest.raises(fusestep.InvalidState, match="NaN"):
        manager.save()


@on_ranks(2)
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path):
    def train(interrupted):
        training = Training("fsdp")
        manager = fusestep.CheckpointManager(tmp_path / str(interrupted > 0), **training.parts)
        for step in fusestep.Loop(
            None, training.optimizer, steps=5, callbacks=[fusestep.callbacks.Checkpoints(manager)]
        ):
            training.run(1)
            if step + 1 == interrupted and training.rank:
                signal.raise_signal(signal.SIGTERM)
        return training.state()

    with pytest.raises(SystemExit):
        train(2)
    assert [path.name for path in (tmp_path / "True").iterdir()] == ["step-000000002"] and train(2) == train(0)


@on_ranks(2)
def test_a_signal_that_ends_one_ranks_data_stops_all(tmp_path):
    def data():
        yield 0
        if dist.get_rank() == 0:
            signal.raise_signal(signal.SIGTERM)
            raise OSError("the workers have died")
        yield 1

    training = Training("ddp", "zero")
    callbacks = [fusestep.callbacks.Checkpoints(fusestep.CheckpointManager(tmp_path, **training.parts))]
    with pytest.raises(SystemExit):
        for _ in (loop := fusestep.Loop(data(), training.optimizer, report_every=1, callbacks=callbacks)):
            training.run(1)
    assert index.is_complete(tmp_path / "step-000000001") and loop.metrics["grad_norm"] > 0


@on_ranks(2)
def test_gradients_are_saved_only_once_they_are_reduced(tmp_path):
    first, second = Training("fsdp"), Training("fsdp", seed=1)
    for synced in (False, True):
        first.model.set_requires_gradient_sync(synced)
        backward(first.model, first.optimizer, batch(first.rank))
        with contextlib.nullcontext() if synced else pytest.raises(fusestep.UnsupportedContent, match="reduced"):
            fusestep.save(tmp_path / "run", **first.parts, gradients=True)
    fusestep.load(tmp_path / "run", **second.parts)
    assert first.run(1, noisy=False).state() == second.run(1, noisy=False).state()


@on_ranks(2)
def test_what_ddp_does_not_keep_equal_is_not_lost(tmp_path):
    def build(seed):
        torch.manual_seed(seed + dist.get_rank())
        model = nn.Sequential(nn.parallel.DistributedDataParallel(Net()), nn.Linear(1, 1))
        other = nn.parallel.DistributedDataParallel(Net())
        objects = {"other": other, "its": KINDS["zero"](other)}
        parts = {"model": model, "optimizer": KINDS["adamw"](model)}
        for net, opt in (parts.values(), objects.values()):
            backward(net, opt, batch(seed))
            opt.step()
        return parts, objects

    (first, objects), (second, others) = build(0), build(2)
    fusestep.save(tmp_path / "run", **first)
    fusestep.load(tmp_path / "run", **second)
    fusestep.CheckpointManager(tmp_path / "objects", objects=objects).save(1)
    fusestep.CheckpointManager(tmp_path / "objects", objects=others).resume()
    for a, b in ((first["model"], second["model"]), (objects["its"].optim, others["its"].optim)):
        assert frozen(a.state_dict()) == frozen(b.state_dict())
    with pytest.raises(fusestep.InvalidOption, match="the same"):
        fusestep.save(tmp_path / f"{dist.get_rank()}.safetensors", objects={"other": objects["other"]})


@on_ranks(2)
def test_stages_join_only_if_their_options_agree(tmp_path):
    model, rank = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), dist.get_rank()
    stage = nn.ModuleDict({str(rank): model[rank]})
    for name, lr in (("same", 0.1), ("other", 0.1 + rank)):
        opt = fusestep.SGD(stage.parameters(), lr=lr, process_group=dist.group.WORLD)
        fusestep.save(tmp_path / name, model=stage, optimizer=opt)
    parts = {"model": model, "optimizer": fusestep.SGD(model.parameters())}
    assert fusestep.load(tmp_path / "same", **parts).step == 0 and parts["optimizer"].learning_rate == 0.1
    with pytest.raises(fusestep.GroupMismatch, match="lr="):
        fusestep.load(tmp_path / "other", **parts)
    assert fusestep.load(tmp_path / "other", model=model).restored == ("model",)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_manager_deletes_only_what_it_can_account_for(tmp_path):
    parts, kept = _tiny_run(), shutil.copytree(FIXTURE, tmp_path / "kept")
    manager = fusestep.CheckpointManager(tmp_path / "all", **parts, keep=1)
    shutil.copytree(FIXTURE, manager.folder / "step-000000100", ignore=shutil.ignore_patterns(".*"))
    with pytest.warns(fusestep.FusestepWarning, match="afresh"):
        assert manager.resume() is None
    (manager.folder / "step-000000000").symlink_to(kept)
    model, optimizer = get_state_dict(*parts.values())
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=manager.folder / "step-000000001")
    assert manager.resume().step == 1
    manager.save(2)
    assert sorted(int(path.stem[5:]) for path in manager.folder.iterdir()) == [1, 2, 100]
    assert index.is_complete(kept) and index.is_complete(manager.folder / "step-000000001")


def _tiny_run():
    """Build the run that wrote ``FIXTURE``, under FSDP on two ranks."""
    model = nn.Linear(2, 3, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    opt = fusestep.AdamW((shard_on_cpu(model) if dist.is_initialized() else model).parameters())
    model(torch.tensor([1.0, -2.0], dtype=torch.bfloat16)).sum().backward()
    opt.step()
    return {"model": model, "optimizer": opt}


def test_format_version_1_opens():
    model = nn.Linear(2, 3, bias=False, dtype=torch.bfloat16)
    parts = {"model": model, "optimizer": fusestep.AdamW(model.parameters())}
    assert fusestep.load(FIXTURE, **parts).restored == ("model", "optimizer", "random")
    assert [frozen(p.state_dict()) for p in parts.values()] == [frozen(p.state_dict()) for p in _tiny_run().values()]


def test_a_damaged_or_foreign_folder_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    data = (folder / index.NAME).read_bytes()
    for position in [*range(0, len(data), 499), *range(len(data) - 25, len(data))]:
        for changed in (data[:position], data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]):
            (folder / index.NAME).write_bytes(changed)
            with pytest.raises(fusestep.DamagedCheckpoint):
                fusestep.load(folder)
    (folder / index.NAME).write_bytes(pickle.dumps(shutil.rmtree))
    with pytest.raises(fusestep.DamagedCheckpoint, match=r"names shutil\.rmtree"):
        fusestep.load(folder)
    index.write(folder, None, {"version": 2})
    with pytest.raises(fusestep.UnsupportedFormat, match="upgrade"):
        fusestep.load(folder)
    (folder / index.NAME).write_bytes(data)
    next(folder.glob("*/*.distcp")).unlink()
    assert not inspection.examine(folder)["whole"]
    (folder / index.NAME).unlink()
    with pytest.raises(fusestep.CheckpointNotFound, match="never finished"):
        fusestep.load(folder)
