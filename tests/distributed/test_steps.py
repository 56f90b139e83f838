"""Steps on several ranks, against the same steps in one process."""

import copy
import functools
import math
import re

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
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from training import GUARD, OURS

import fusestep
from fusestep.backends.matrix import workspace
from fusestep.tensor_check.native import library

EXACT = {"ns_dtype": torch.float32}
KINDS = OURS | {"Muon": lambda params: fusestep.Muon(params, lr=0.01, other_ranks="momentum", **EXACT, **GUARD)}


def check_training(layout, kinds, device="cpu"):
    for name, build in kinds.items():
        model, alone = pair(device=device)
        model, part, parts = spread(model, layout, device)
        opt, reference = build(model.parameters()), build(alone.parameters())
        for step in range(4):
            backward(model, opt, batch(step, device=device).chunk(parts)[part])
            backward(alone, reference, batch(step, device=device))
            if step == 1:
                inject_nan(alone, dist.get_rank())
                inject_nan(model, dist.get_rank() if layout.startswith("ddp") else dist.get_world_size() - 1)
            for each in (opt, reference):
                each.step()
                each.zero_grad(set_to_none=layout != "ddp views")
            assert bool(opt.skipped) == (step == 1) and opt.loss_scale.item() == reference.loss_scale.item(), name
            assert step == 1 or float(opt.grad_norm) == pytest.approx(float(reference.grad_norm), rel=1e-4), name
        assert opt.step_count == 3
        assert_same_weights(model, alone, 2e-4)


@pytest.mark.parametrize("layout", ["ddp", "ddp views", "tp", "offload"])
@on_ranks(2)
def test_every_optimizer_on_two_ranks(layout):
    check_training(layout, KINDS)


@on_ranks(3)
def test_every_optimizer_under_fsdp():
    check_training("fsdp", KINDS)


@pytest.mark.parametrize("layout", ["hsdp", "fsdp and tp"])
@on_ranks(4)
def test_every_optimizer_on_a_square_mesh(layout):
    check_training(layout, KINDS)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["ddp views", "fsdp", "tp", "offload"])
@on_ranks(1, "nccl")
def test_every_optimizer_with_nccl(layout):
    check_training(layout, KINDS, "cuda")


@pytest.mark.gpu
@on_ranks(1, "nccl")
def test_a_sharded_step_does_not_wait_and_muon_is_the_plain_one():
    mesh = init_device_mesh("cuda", (1,))
    plain = [torch.randn(shape, device="cuda") for shape in [(256, 1024)] * 3 + [(520, 264), (7, 5)]]
    params, plain = [placed(value, mesh, [Shard(0)]) for value in plain], list(map(nn.Parameter, plain))
    opt, reference = (fusestep.Muon(group, lr=0.1, max_grad_norm=1.0) for group in (params, plain))
    for step in range(3):
        give_gradients(params, plain)
        with no_waiting() if step else torch.no_grad():
            opt.step()
        reference.step()
    assert [bits(local_shard(param)) for param in params] == list(map(bits, plain))
    assert "all-reduce" in opt.explain() and "all-to-alls" in opt.explain()


@on_ranks(3)
def test_zero_redundancy_has_one_norm_without_being_told():
    few = nn.Linear(5, 1)  # so that one rank has no parameters
    for model, kind in ((pair()[0], fusestep.AdamW), (few, fusestep.Lion), (pair()[0], fusestep.Muon)):
        options = {"lr": 0.01, "max_grad_norm": 0.1} | (
            {"other_ranks": "momentum", **EXACT} if kind is fusestep.Muon else {}
        )
        alone, (model, part, parts) = copy.deepcopy(model), spread(model, "ddp")
        opt, reference = (
            ZeroRedundancyOptimizer(model.parameters(), kind, **options),
            kind(alone.parameters(), **options),
        )
        for step in range(3):
            backward(model, opt, batch(step).chunk(parts)[part])
            backward(alone, reference, batch(step))
            for each in (opt, reference):
                each.step()
                each.zero_grad()
            assert float(opt.optim.grad_norm) == pytest.approx(float(reference.grad_norm), rel=1e-4)
        assert opt.optim.step_count == 3 and "max_grad_norm" not in opt.optim.state_dict()["param_groups"][0]
        assert_same_weights(model, alone, 1e-4)


def mixture(mesh, dtype=torch.float32):
    """Build plain and sharded parameters, on a square mesh and on each of its two dimensions."""
    layouts = [
        ((7, 5), mesh, [Shard(0), Shard(1)]),
        ((1, 9), mesh, [Shard(0), Shard(0)]),
        ((6, 11), mesh, [Replicate(), Shard(1)]),
        ((4, 4), mesh, [Replicate(), Replicate()]),
        ((5, 3), mesh["outer"], [Shard(0)]),
        ((3, 6), mesh["inner"], [Shard(1)]),
        ((3, 3), None, None),
    ]
    plain = [nn.Parameter(torch.randn(shape).to(dtype)) for shape, _, _ in layouts]
    return [placed(value.detach(), *layout[1:]) for value, layout in zip(plain, layouts, strict=True)], plain


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


@on_ranks(4)
def test_each_element_counts_once_in_one_small_all_reduce():
    mesh, calls = square(), count_calls("all_reduce")
    for chosen, reductions in ((slice(None), 1), (slice(4, None), 2)):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            params, plain = (listed[chosen] for listed in mixture(mesh, dtype))
            opt, reference = (fusestep.AdamW(group, lr=0.1, max_grad_norm=1.0) for group in (params, plain))
            for _ in range(3):
                give_gradients(params, plain)
                calls.clear()
                opt.step()
                assert [call[0].numel() for call in calls] == [2] * reductions
                reference.step()
            exact = math.sqrt(sum(float(param.grad.double().square().sum()) for param in plain))
            assert float(opt.grad_norm) == pytest.approx(exact, rel=1e-6)
            for param, other in zip(params, plain, strict=True):
                torch.testing.assert_close(full_tensor(opt.master(param)), reference.master(other), rtol=0, atol=1e-6)
                assert getattr(opt.state[param]["exp_avg"], "placements", None) == getattr(param, "placements", None)
    calls.clear()
    fusestep.AdamW(params).step()
    assert not calls and "all-reduce" in opt.explain()


@on_ranks(2)
def test_a_rank_with_no_gradients_keeps_step():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    for build in (fusestep.AdamW, fusestep.Muon):
        plain = [nn.Parameter(torch.randn(4, 6))]
        params = [placed(plain[0].detach(), mesh, [Shard(0)])]
        opt = build(params, **GUARD)
        for present, spoiled, count in (
            ([0], False, 1),
            ([], False, 1),
            ([1], True, 1),
            ([0, 1], False, 2),
            ([1], False, 3),
        ):
            give_gradients(params, plain)
            local_shard(params[0].grad)[0, 0] = math.nan if spoiled else 1.0
            params[0].grad = params[0].grad if rank in present else None
            before = bits(local_shard(params[0]))
            opt.step()
            assert (opt.step_count, bool(opt.skipped)) == (count, spoiled)
            assert (bits(local_shard(params[0])) != before) == (rank in present and not spoiled)
            dist.all_gather_object(seen := [None, None], (bits(opt.grad_norm), opt.loss_scale.item()))
            assert seen[0] == seen[1] and local_shard(params[0]).isfinite().all()


@on_ranks(4)
def test_stages_of_a_pipeline_share_the_norm_and_a_scalers_skip_flag():
    mesh, stage_index = square(), dist.get_rank() // 2
    plain = [nn.Parameter(torch.randn(5, 3)) for _ in range(2)]
    params = [placed(plain[stage_index].detach(), mesh["inner"], [Shard(0)]), nn.Parameter(torch.ones(2))]
    params[0].grad = distribute_tensor(torch.full((5, 3), 1.0 + stage_index), mesh["inner"], [Shard(0)])
    params[1].grad = torch.ones(2)
    stages = mesh.get_group("outer")
    opt = copy.deepcopy(fusestep.SGD(params, max_grad_norm=1.0, process_group=stages))
    assert opt._process_group is stages
    opt = fusestep.SGD(params, max_grad_norm=1.0, process_group=stages, nonfinite="raise")
    opt.step()
    assert float(opt.grad_norm) == pytest.approx(math.sqrt(15 + 60 + 2 + 2))
    with pytest.raises(fusestep.InvalidOption, match="share a mesh"):
        fusestep.SGD(params, max_grad_norm=1.0, process_group=dist.group.WORLD).step()

    params[1].grad[0] = math.inf if dist.get_rank() == 3 else 1.0
    with pytest.raises(fusestep.NonFiniteGradient, match="gradient of" if dist.get_rank() == 3 else "another rank"):
        opt.step()
    opt, scaler = fusestep.SGD(params[1:], process_group=dist.group.WORLD), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(opt)
    assert opt.skipped and opt.step_count == 0


@on_ranks(2)
def test_a_gradscaler_under_fsdp():
    model, part, parts = spread(pair()[0], "fsdp")
    opt, scaler = fusestep.AdamW(model.parameters(), max_grad_norm=1.0), torch.amp.GradScaler("cpu")
    for step in range(3):
        backward(model, scaler, batch(step).chunk(parts)[part])
        inject_nan(model, 1 if step == 1 else None)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    assert opt.step_count == 2 and scaler.get_scale() == 2**15 and opt.grad_norm < 100


@on_ranks(1)
def test_one_rank_sends_nothing():
    calls = count_calls("all_reduce"), count_calls("all_to_all_single")
    check_training("fsdp", {name: KINDS[name] for name in ("AdamW", "Muon")})
    assert calls == ([], [])


@on_ranks(5)
def test_a_square_mesh_on_only_some_ranks_makes_its_own_group():
    mesh, calls = DeviceMesh("cpu", [[0, 1], [2, 3]]), count_calls("all_reduce")
    dist.new_group([3, 4])  # so that the mesh's ranks know different numbers of groups
    if dist.get_rank() < 4:
        plain = [nn.Parameter(torch.randn(6, 9))]
        params = [placed(plain[0].detach(), mesh, [Shard(1), Shard(0)])]
        give_gradients(params, plain)
        for listed in (params, plain):
            fusestep.Muon(listed, lr=0.1, max_grad_norm=1.0, **EXACT).step()
        assert len(calls) == 1 and torch.allclose(full_tensor(params[0]), plain[0], atol=1e-5)


@pytest.mark.parametrize("native", [True, False])
@on_ranks(2)
def test_placements_are_checked_on_every_step(native):
    if not native:
        library.load = lambda: None
    mesh = init_device_mesh("cpu", (2,))
    plain = [nn.Parameter(torch.randn(4, 4))]
    (param,) = params = [placed(plain[0].detach(), mesh, [Replicate()])]
    opt, reference = (fusestep.SGD([("w", listed[0])], lr=1.0, momentum=0.5) for listed in (params, plain))
    plans = []
    for placement in (Replicate(), Replicate(), Partial(), Partial(), Shard(1), Replicate()):
        give_gradients(params, plain)
        if placement == Partial():  # the local tensor looks just as before
            param.grad = DTensor.from_local(plain[0].grad / 2, mesh, [placement])
        else:
            param.grad = param.grad.redistribute(placements=[placement])
        before = param.grad.placements, bits(local_shard(param.grad))
        opt.step()
        reference.step()
        plans.append(opt._plans.plan)
        assert (
            torch.equal(local_shard(param), plain[0])
            and (param.grad.placements, bits(local_shard(param.grad))) == before
        )
        assert ("a collective each: w" in opt.explain()) == (placement != Replicate())
    assert len(set(plans)) == 4

    stale = (param * param).sum(), param.to_local().square().sum()
    opt.step()
    for loss in stale:
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
    kept = bits(local_shard(param))
    param.grad = plain[0].grad
    with pytest.raises(fusestep.DeviceMismatch, match="'w' is a plain tensor"):
        opt.step()
    give_gradients(params, plain)
    local_shard(param.grad).untyped_storage().resize_(0)
    with pytest.raises(fusestep.InvalidTensor, match="freed"):
        opt.step()
    assert bits(local_shard(param)) == kept
    fusestep.replace_data(param, torch.ones(4, 4))
    assert local_shard(param).eq(1).all()


@on_ranks(4)
def test_muon_orthogonalises_each_matrix_once_with_the_work_spread():
    mesh, calls = square(), count_calls("all_to_all_single")
    for limit, dtype in ((1 << 20, None), (4000, None), (1 << 20, torch.float16)):
        workspace._MAX_BUDGET = limit
        params, plain = mixture(mesh)
        more = [nn.Parameter(torch.randn(shape)) for shape in [(12, 20)] * 8 + [(3, 4, 5), (3, 5, 4), (6, 2, 2, 2)]]
        splits = [[Replicate(), Shard(0)]] * 8 + [[Shard(0), Shard(0)], [Shard(0), Shard(2)], [Shard(1), Shard(0)]]
        params += [placed(value.detach(), mesh, split) for value, split in zip(more, splits, strict=True)]
        plain += more
        opt, reference = (
            fusestep.Muon(
                [{"params": listed[:-1]}, {"params": listed[-1:], "other_ranks": "flatten"}],
                lr=0.1,
                other_ranks="batch",
                ns_dtype=dtype or torch.float32,
            )
            for listed in (params, plain)
        )
        for _ in range(2):
            give_gradients(params, plain)
            calls.clear()
            opt.step()
            reference.step()
        assert len(calls) == 6 if limit > 4000 else len(calls) > 6  # there and back, on each of three meshes
        for param, other in zip(params, plain, strict=True):
            torch.testing.assert_close(full_tensor(param), other.detach(), rtol=0, atol=2e-3 if dtype else 1e-5)
        done = sum(map(int, re.findall(r"(\d+) of 12 x 20", opt.explain())))
        assert done == 2


@on_ranks(2)
def test_a_whole_model_with_muon_as_layers_freeze():
    model, alone = pair()
    model, part, parts = spread(model, "fsdp")
    build = functools.partial(fusestep.Muon.for_model, lr=0.01, max_grad_norm=1.0, **EXACT)
    opt, reference = build(model), build(alone)
    for step in range(4):
        backward(model, opt, batch(step).chunk(parts)[part])
        backward(alone, reference, batch(step))
        for net, each in ((model, opt), (alone, reference)):
            fusestep.set_requires_grad(net.odd.weight, step != 1)
            each.step()
            each.zero_grad()
            fusestep.set_requires_grad(net.odd.weight, True)
    assert_same_weights(model, alone, 1e-4)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp"])
@on_ranks(2)
def test_capture_runs_eagerly_and_says_so(layout):
    model, alone = pair()
    model, part, parts = spread(model, layout)
    opt, reference = (fusestep.AdamW(net.parameters(), lr=0.01, max_grad_norm=1.0) for net in (model, alone))

    def train(net, each, x):
        backward(net, each, x)
        each.step()
        each.zero_grad()

    step = fusestep.capture(model, opt)(lambda x: train(model, opt, x))
    with pytest.warns(fusestep.FusestepWarning, match="eagerly"):
        for index in range(6):
            step(batch(index).chunk(parts)[part])
            train(alone, reference, batch(index))
    assert not step.stats.replays
    assert_same_weights(model, alone, 2e-4)
