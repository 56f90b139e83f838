"""Memory plans over several ranks give the bits of the ordinary sharded step, or are refused."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from cluster import backward, batch, launch, local_shard, on_ranks, pair, placed, spread
from harness import bits, use_small_rounds
from plans import ALL, IN_BACKWARD, PLANS, STATE, clipping
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import fusestep
from fusestep.backends import rounds
from fusestep.optim.backward import buckets

OPTIMIZERS = {
    "AdamW": lambda model, **options: fusestep.AdamW(model.parameters(), state_dtype=torch.int8, **options),
    "Adafactor": lambda model, **options: fusestep.Adafactor(model.parameters(), **options),
    "NorMuon": fusestep.NorMuon.for_model,
    "Prodigy": lambda model, **options: fusestep.Prodigy(model.parameters(), d0=1e-3, **options),
}


def small_rounds():
    use_small_rounds()
    rounds.UNIT, buckets._FEWEST = 32, 40


def sharded_run(layout, build, device="cpu", **options):
    model, part, parts = spread(pair(device=device)[0], layout, device)
    opt = build(model, **options)

    def train(steps):
        for step in steps:
            with opt.accumulating():
                backward(model, opt, batch(100 + step, device=device).chunk(parts)[part])
            backward(model, opt, batch(step, device=device).chunk(parts)[part])
            opt.step()
            opt.zero_grad()
        return [bits(local_shard(param)) for param in model.parameters()], bits(opt.grad_norm), opt.step_count

    return model, opt, train


def compare_plans(layout, names, device="cpu"):
    small_rounds()
    alone = dist.new_subgroups(1)[0] if layout == "tp" else None  # some of its parameters are plain tensors
    for name in names:
        run = functools.partial(sharded_run, layout, OPTIMIZERS[name], device, process_group=alone)
        for plans in ([STATE, ALL], [plan for plan in PLANS if "in_backward" in plan and name != "Prodigy"]):
            expected = plans and run(**clipping(plans[0]))[2](range(3))
            for plan in plans:
                assert run(**clipping(plan), **plan)[2](range(3)) == expected, (name, plan)


@pytest.mark.parametrize(
    ("layout", "size", "names"), [("fsdp", 3, OPTIMIZERS), ("tp", 2, ["Adafactor"])], ids=["fsdp", "tp"]
)
def test_the_same_bits(layout, size, names):
    launch(compare_plans, size, layout, list(names))


@pytest.mark.gpu
def test_the_same_bits_on_the_streams_of_fsdp():
    launch(compare_plans, 1, "fsdp", list(OPTIMIZERS), "cuda", backend="nccl")


def resume_and_skip(folder, device="cpu"):
    small_rounds()
    run = functools.partial(sharded_run, "fsdp", OPTIMIZERS["AdamW"], device, nonfinite="skip")
    expected = run()[2](range(3))
    for saving, loading in ((ALL, IN_BACKWARD), ({}, IN_BACKWARD | STATE)):
        model, opt, train = run(**saving)
        train(range(2))
        fusestep.save(folder / "run", model=model, optimizer=opt)
        model, opt, train = run(**loading)
        fusestep.load(folder / "run", model=model, optimizer=opt)
        assert train([2]) == expected

    # A NaN in one rank's shard leaves that tensor alone on all ranks, and no other.
    names = [name for name, _ in model.named_parameters()]
    with opt.accumulating():
        backward(model, opt, batch(0, device=device))
    if dist.get_rank() == 0:
        local_shard(model.odd.weight.grad)[0, 0] = math.nan
    after = train([3])[0]
    same = [name for name, a, b in zip(names, after, expected[0], strict=True) if a == b and a]
    assert same == ["odd.weight"] and opt.skipped and opt.step_count == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resuming_and_skipping(device, tmp_path):
    launch(
        resume_and_skip,
        *((2, tmp_path) if device == "cpu" else (1, tmp_path, device)),
        backend="gloo" if device == "cpu" else "nccl",
    )


@on_ranks(2)
def test_gradients_that_are_yet_to_be_averaged_are_never_taken():
    small_rounds()
    cases = [("ddp", None, "DistributedDataParallel"), ("ddp", dist.group.WORLD, "DistributedDataParallel")]
    for plan in (IN_BACKWARD, ALL):
        for layout, group, cause in [*cases, (None, None, "no DTensor")]:
            model = pair()[0]
            opt = fusestep.AdamW(model.parameters(), process_group=group, **plan)
            model, before = spread(model, layout)[0] if layout else model, list(map(bits, model.parameters()))
            with pytest.raises(fusestep.InvalidOption, match=rf"{cause}.*fully_shard"):
                backward(model, opt, batch(0))
            assert list(map(bits, model.parameters())) == before
    run = functools.partial(sharded_run, "ddp", OPTIMIZERS["AdamW"], max_grad_norm=0.05)
    assert run(**STATE)[2](range(2)) == run()[2](range(2))

    stack = placed(torch.ones(3, 4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    stack.grad = stack.detach().clone()
    with pytest.raises(fusestep.InvalidTensor, match="share unevenly"):
        fusestep.Muon([stack], other_ranks="batch", **STATE).step()


@on_ranks(2)
def test_stages_of_a_pipeline_share_the_norm():
    small_rounds()

    def story(**plan):
        model = pair(seed=dist.get_rank())[0]
        opt = fusestep.AdamW(model.parameters(), nonfinite="skip", process_group=dist.group.WORLD, **plan)
        for step in range(2):
            if step or not dist.get_rank():  # one stage is idle at first
                backward(model, opt, batch(step))
            opt.step()
            opt.zero_grad()
        return list(map(bits, model.parameters())), bits(opt.grad_norm), opt.step_count

    expected = story()
    assert all(story(**plan) == expected for plan in PLANS)
