"""Triton kernels that the step launches itself are replayed. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
from capturing import compare, train_on
from harness import HAS_OLD_INTERPRETER

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if PLACE == "cuda" else [pytest.mark.skipif(HAS_OLD_INTERPRETER, reason="needs 3.6")]


@triton.jit
def scale(source, target, factor, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < size) * factor, offsets < size)


def with_fixed_grid(source, target, factor):
    scale[(triton.cdiv(source.numel(), 8),)](source, target, factor, source.numel(), 8)


def with_keywords_and_a_computed_grid(source, target, factor):
    size = source.numel()
    kernel = triton.heuristics({"BLOCK": lambda arguments: 4})(scale)
    kernel = KERNELS.setdefault("heuristic", kernel)
    kernel[lambda options: (triton.cdiv(size, options["BLOCK"]),)](source, target, size=size, factor=factor)
    size = 1  # a replay must not ask the grid's function again


def with_an_autotuner(source, target, factor):
    size = source.numel()
    KERNELS["tuned"][lambda options: (triton.cdiv(size, options["BLOCK"]),)](source, target, factor, size)


CONFIGS = [triton.Config({"BLOCK": block}) for block in ((2, 64) if PLACE == "cuda" else (2,))]
KERNELS = {"tuned": triton.autotune(CONFIGS, key=["size"])(scale)}


def scaling_by(launch):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.factor = float(factor)
            launch(x, result := torch.empty_like(x), factor)
            return result

        @staticmethod
        def backward(context, grad):
            launch(grad.contiguous(), result := torch.empty_like(grad), context.factor)
            return result, None

    return Scale.apply


@pytest.mark.parametrize("launch", [with_fixed_grid, with_keywords_and_a_computed_grid, with_an_autotuner])
def test_kernels_in_forward_and_backward(launch):
    def define(bench):
        model, opt, scaled = bench.model, bench.opt, scaling_by(launch)
        return lambda x: train_on(opt, scaled(model(x), 1.5).square().mean())

    drive = lambda bench, step: [step(bench.x(rows)) for rows in [5] * 4 + [9] * 4]  # noqa: E731
    assert compare(PLACE, define, drive).replays == 3


def test_what_an_autotuner_notes_of_each_shape_is_no_side_effect():
    def launch(source, target, factor):
        with_an_autotuner(source, target, factor)
        if PLACE == "cpu":  # the interpreter cannot time two configurations, so note one as the autotuner would
            vars(KERNELS["tuned"])["best_config"] = triton.Config({"BLOCK": len(source)})

    def define(bench):
        model, opt, scaled = bench.model, bench.opt, scaling_by(launch)
        return lambda x: train_on(opt, scaled(model(x), 1.5).square().mean())

    drive = lambda bench, step: [step(bench.x(rows)) for rows in [5, 9] * 5]  # noqa: E731
    assert compare(PLACE, define, drive).replays == 5


def test_a_kernel_that_writes_a_buffer_and_an_argument_with_a_changing_number():
    def define(bench):
        model, opt = bench.model, bench.opt

        def step(x, factor):
            with_fixed_grid(x, x, factor)
            with_fixed_grid(model[1].running_var, model[1].running_var, 0.5)
            return train_on(opt, model(x).square().mean())

        return step

    drive = lambda bench, step: [(step(x := bench.x(), 1.5 + n % 2), x) for n in range(10)]  # noqa: E731
    assert compare(PLACE, define, drive).replays == 5


def test_a_seed_that_changes_in_python_is_not_replayed():
    def define(bench):
        model, opt, seeds = bench.model, bench.opt, (float(n) for n in range(1, 99))
        return lambda x: with_fixed_grid(x, x, next(seeds)) or train_on(opt, model(x).square().mean())

    compare(PLACE, define, warns="uses a Python number that changes")


def test_reads_of_an_argument_before_its_kernel_and_in_its_grid():
    def define(bench):
        model, opt = bench.model, bench.opt

        def step(x, rows, wide):
            doubled, copy = torch.zeros_like(x), torch.empty_like(x[0])
            count = int((wide > -9).sum())
            scale[lambda options: (int(rows),)](x, doubled, 2.0, x.numel(), 4)
            scale[(1,)](wide, copy, 1.0, 6, 8)  # an expanded tensor, which only seems to be written
            return train_on(opt, model(doubled + copy).square().sum() / count)

        return step

    def drive(bench, step):
        return [step(bench.x(), torch.tensor(4 + n // 5), bench.x(1).expand(5, 6)) for n in range(10)]

    assert compare(PLACE, define, drive).replays == 5
