"""Rules with reductions on several ranks, against the same steps in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from cluster import (
    assert_same_weights,
    backward,
    batch,
    count_calls,
    full_tensor,
    give_gradients,
    inject_nan,
    local_shard,
    on_ranks,
    pair,
    placed,
    spread,
)
from harness import bits, no_waiting
from references import FIRST
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import fusestep
from fusestep.backends.matrix import workspace

MUON = {"lr": 0.01, "ns_dtype": torch.float32, "cautious": True}
KINDS = {row.name: row.ours for row in FIRST if row.name != "transformers.Adafactor"} | {
    "NorMuon": lambda params, **extras: fusestep.NorMuon(params, other_ranks="momentum", **MUON, **extras),
    "max_tensor_norm": lambda params, **extras: fusestep.SGD(params, lr=0.1, max_tensor_norm=0.05, **extras),
}


def check_training(layout, names, device="cpu"):
    for name in names:
        model, alone = pair(device=device)
        model, part, parts = spread(model, layout, device)
        opt, reference = (KINDS[name](each.parameters(), max_grad_norm=1.0) for each in (model, alone))
        for step in range(5):
            backward(model, opt, batch(step, device=device).chunk(parts)[part])
            backward(alone, reference, batch(step, device=device))
            if step == 1:
                inject_nan(alone, dist.get_rank())
                inject_nan(model, dist.get_world_size() - 1)
            for each in (opt, reference):
                each.step()
                each.zero_grad()
        assert opt.step_count == 4, name
        assert_same_weights(model, alone, 5e-5)
        assert_same_state(opt, reference)
        if name in ("CAME", "Prodigy"):
            opt.load_state_dict(opt.torch_state_dict())
            assert_same_state(opt, reference)


def assert_same_state(opt, reference):
    ours, expected = opt.state_dict(), reference.state_dict()
    assert ours["param_groups"][0].get("d", 0) == pytest.approx(expected["param_groups"][0].get("d", 0), rel=1e-3)
    for key, entry in expected["state"].items():
        actual = {name: full_tensor(value).cpu() for name, value in ours["state"][key].items()}
        torch.testing.assert_close(actual, entry, rtol=2e-3, atol=1e-5, check_device=False)


@on_ranks(3)
def test_every_optimizer_under_fsdp():
    check_training("fsdp", KINDS)


@on_ranks(2)
def test_evaluating_other_weights_under_fsdp_leaves_no_trace():
    model, alone = pair()
    model, part, parts = spread(model, "fsdp", "cpu")
    opts = [KINDS["ScheduleFreeAdamW"](each.parameters()) for each in (model, alone)]
    for step in range(4):
        outputs = []
        for each, opt, x in zip((model, alone), opts, (batch(step).chunk(parts)[part], batch(step)), strict=True):
            opt.param_groups[0]["ema_decay"] = 0.5 if step > 1 else None
            backward(each, opt, x)
            opt.step(), opt.zero_grad()
            with torch.no_grad():  # the root keeps its gathered weights after such a pass
                trained = each(batch(9))
                with opt.averaged():
                    averaged = each(batch(9))
                opt.eval()
                outputs.append((trained, averaged, each(batch(9))))
                opt.train()
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)
    assert_same_weights(model, alone, 5e-5)
    assert_same_state(*opts)
    zero = ZeroRedundancyOptimizer(alone.parameters(), fusestep.AdamW, ema_decay=0.5)
    with pytest.raises(fusestep.InvalidOption, match="ZeroRedundancy"), zero.optim.averaged():
        pass
    with pytest.raises(fusestep.InvalidOption, match="ZeroRedundancy"):
        ZeroRedundancyOptimizer(alone.parameters(), fusestep.ScheduleFreeAdamW)


@on_ranks(4)
def test_fsdp_with_tensor_parallelism():
    check_training("fsdp and tp", ["CAME", "LAMB", "Prodigy", "NorMuon"])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fsdp", "tp", "offload"])
@on_ranks(1, "nccl")
def test_with_nccl(layout):
    check_training(layout, ["CAME", "Prodigy", "NorMuon"], "cuda")


@pytest.mark.gpu
@on_ranks(1, "nccl")
def test_a_sharded_step_does_not_wait():
    mesh = init_device_mesh("cuda", (1,))
    plain = [torch.randn(shape, device="cuda") for shape in [(256, 1024), (7,)]]
    params = [placed(value, mesh, [Shard(0)]) for value in plain]
    give_gradients(params, plain)
    for name in ("CAME", "Prodigy"):
        (opt := KINDS[name](params, max_grad_norm=1.0)).step()
        with no_waiting():
            opt.step()
        assert "reductions over shards" in opt.explain()


def compare(build, mesh, layouts):
    """Step sharded tensors, given by their shapes and placements, beside plain ones."""
    plain = [nn.Parameter(torch.randn(shape)) for shape, _ in layouts]
    params = [placed(p.detach(), mesh, placements) for p, (_, placements) in zip(plain, layouts, strict=True)]
    opt, reference = build(params), build(plain)
    for _ in range(2):
        give_gradients(params, plain)
        opt.step()
        reference.step()
    torch.testing.assert_close(list(map(full_tensor, params)), [p.detach() for p in plain], rtol=1e-4, atol=1e-5)
    assert_same_state(opt, reference)
    return opt


@on_ranks(4)
def test_any_axis_may_be_sharded_unevenly_or_emptily():
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [
        ((7, 5), [Shard(0), Shard(1)]),
        ((1, 9), [Shard(0), Shard(0)]),
        ((9, 1), [Shard(1), Replicate()]),
        ((3, 5, 6), [Shard(0), Shard(2)]),
        ((1, 2, 3, 3), [Shard(0), Shard(1)]),
        ((2, 2, 3, 3), [Replicate(), Shard(2)]),
        ((3,), [Shard(0), Shard(0)]),
        ((4, 4), None),
    ]
    compare(KINDS["CAME"], mesh, layouts)
    compare(KINDS["Prodigy"], mesh, layouts)
    extremes = fusestep.rule(lambda p, g: p - g.amax(-1, keepdim=True) * g.amin() + g.mean(-1, keepdim=True))
    compare(lambda params: fusestep.FusedOptimizer(params, extremes), mesh, layouts)


@on_ranks(2)
def test_sums_after_orthogonalising_follow_the_rounds():
    workspace._MIN_BUDGET["cpu"] = 1
    mesh = init_device_mesh("cpu", (2,))
    stacks = [((3, 6, 8), [Shard(0)]), ((1, 6, 8), [Shard(0)]), ((3, 6, 8), [Shard(2)]), *[((9, 4), [Shard(0)])] * 5]
    for other_ranks in ("batch", "flatten"):
        for cautious in (True, False):
            options = MUON | {"other_ranks": other_ranks, "cautious": cautious}
            opt = compare(lambda params, options=options: fusestep.NorMuon(params, **options), mesh, stacks)
            assert " in 2 all-to-alls" not in opt.explain()


@on_ranks(2)
def test_all_reduces_do_not_grow_with_the_tensors_and_an_idle_rank_joins_them():
    mesh, calls = init_device_mesh("cpu", (2,)), count_calls("all_reduce")
    for name, expected in (("Adafactor", 4), ("LAMB", 2), ("Prodigy", 3)):
        for copies in (1, 20):
            plain = [torch.randn(shape) for shape in [(6, 5), (4, 8)] * copies]
            params = [placed(value, mesh, [Shard(0)]) for value in plain]
            opt = KINDS[name](params, max_grad_norm=1.0)
            for is_idle in (dist.get_rank() == 1, False, dist.get_rank() == 0):
                give_gradients(params, plain)
                before = [bits(local_shard(param)) for param in params]
                if is_idle:
                    opt.zero_grad()
                calls.clear()
                opt.step()
                assert len(calls) == expected, name
                assert (before == [bits(local_shard(param)) for param in params]) == is_idle
            d = [None, None]
            dist.all_gather_object(d, opt.state_dict()["param_groups"][0].get("d"))
            assert d[0] == d[1]


@on_ranks(3)
def test_prodigy_has_one_estimate_under_zero_redundancy():
    for model in (pair()[0], nn.Linear(5, 1)):  # with the second, one rank has no parameters
        alone = copy.deepcopy(model)
        model, part, parts = spread(model, "ddp")
        opt = ZeroRedundancyOptimizer(model.parameters(), fusestep.Prodigy, d0=1e-3)
        reference = fusestep.Prodigy(alone.parameters(), d0=1e-3)
        for step in range(5):
            backward(model, opt, batch(step).chunk(parts)[part])
            backward(alone, reference, batch(step))
            for each in (opt, reference):
                each.step()
                each.zero_grad()
        assert reference.param_groups[0]["d"] > 2e-3
        assert_same_weights(model.module, alone)
