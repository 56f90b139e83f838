"""A captured step holds its gradients once, and no graph overwrites those that another has left."""

import gc
import random

import pytest
import torch
from capturing import Bench, compare, train_on
from harness import on_real_devices
from torch import nn
from training import frozen

import fusestep
from fusestep.train.capture.samples import TensorSample, all_finite

WIDTH, LAYERS = 1024, 32
GRADIENT_BYTES = 4 * WIDTH * WIDTH * LAYERS


def peak_bytes(captured, calls, compiled=False):
    """Return the most memory that was ever allocated, and what stays reserved, both beyond the weights."""
    bench = Bench("cuda", model=lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))))
    model, opt = torch.compile(bench.model) if compiled else bench.model, fusestep.SGD(bench.model.parameters())

    def step(x, first=True, last=True):
        if first:
            opt.zero_grad()
        model(x).square().mean().backward()
        if last:
            opt.step()

    step = fusestep.capture(model, opt, strict=True)(step) if captured else step
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for rows, *flags in calls:
        step(torch.ones(rows, WIDTH, device="cuda"), *flags)
    assert not captured or step.stats.replays > len(calls) / 3
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated() - allocated, torch.cuda.memory_reserved() - reserved


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reuse_the_memory_of_activations_as_they_do_eagerly(compiled):
    calls = [(1024,)] * 6  # as many bytes of activations as of gradients
    for captured in (False, True):  # compiles, and allocates cuBLAS's workspaces
        peak_bytes(captured, calls, compiled)
    eager, _ = peak_bytes(False, calls, compiled)
    assert max(peak_bytes(True, calls, compiled)) < eager + 0.3 * GRADIENT_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize(
    "calls",
    [[(8,), (9,), (10,)] * 6, [(8, True, False), (8, False, False), (8, False, True)] * 6],
    ids=["shapes", "accumulation"],
)
def test_several_graphs_share_one_set_of_gradients(calls):
    peak_bytes(True, calls)
    assert peak_bytes(True, calls)[1] < 1.5 * GRADIENT_BYTES


@on_real_devices
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_cases_leaves_the_eager_gradients(seed, place):
    def define(bench):
        model, opt = bench.model, bench.opt

        def step(x, case):
            if case == "train":
                opt.zero_grad()
            loss = model(x).square().mean()
            if case != "evaluate":
                loss.backward()
            if case == "train":
                opt.step()
            return loss.detach()

        return step

    def drive(bench, step):
        order, results = random.Random(seed), []
        cases = order.sample(["train", "add", "evaluate"], 3)
        for index, case in enumerate(
            ["train", *(case for case in cases for _ in range(4)), *order.choices(cases, k=20)]
        ):
            if index == 22:  # the graphs that hold the step are captured again
                bench.opt.load_state_dict(bench.opt.state_dict())
            results.append(frozen([step(bench.x(), case), [param.grad for param in bench.model.parameters()]]))
        return results

    assert compare(place, define, drive).replays == 26


@on_real_devices
def test_gradients_that_share_memory_in_one_case_and_not_in_the_next(place):
    def define(bench):
        (a, b), opt = bench.model, bench.opt
        return lambda x, apart: train_on(opt, (x * (a[None] + b[None])).sum() + (a.square().sum() if apart else 0))

    drive = lambda bench, step: [step(bench.x(), n > 4) for n in range(10)]  # noqa: E731
    assert compare(place, define, drive, model=lambda: nn.ParameterList([torch.randn(6), torch.randn(6)])).replays == 5


@on_real_devices
@pytest.mark.parametrize("clears", [False, True])
def test_gradients_that_are_read_or_changed_after_the_step(clears, place):
    def define(bench):
        model, opt = bench.model, bench.opt

        def step(x):
            train_on(opt, model(x).square().mean())
            norms = [param.grad.mul_(2).norm() for param in model.parameters()]
            return norms, clears and opt.zero_grad()

        return step

    assert compare(place, define, lambda bench, step: [step(bench.x(4 + n // 5)) for n in range(10)]).replays == 5


@pytest.mark.parametrize("where", [(7, slice(None)), (slice(None), 5)], ids=["row", "column"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_sample_of_a_large_tensor_reaches_each_row_and_column(where, dtype):
    large, others = torch.randn(512, 256).to(dtype), [None, torch.ones(3, dtype=torch.bool), torch.ones(0)]
    sample = TensorSample([large, *others])
    assert sample.is_close_to(TensorSample([large.t().contiguous().t(), *others]))
    assert not sample.is_close_to(TensorSample([large, *others[::-1]]))
    large[where] += 1
    assert not sample.is_close_to(TensorSample([large, *others])) and all_finite([large, None, torch.ones(0)])
    large[1, 1] = torch.nan
    assert not all_finite([torch.ones(2), large])
