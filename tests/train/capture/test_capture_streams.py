"""A captured step and the work on other streams or in other threads do not disturb each other."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import python

import fusestep
from fusestep.train.capture.sync_check import warns

# A race for a workspace can spoil a process's CUDA context, so this runs in one of its own.
CODE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch
import fusestep

place, case = sys.argv[1:]
STEPS = 20
FIRST = 0 if case == "threads" else 3  # threads record side by side too


def build(seed, captured):
    '''With so many rows, cuBLAS splits its sums and needs its workspace.'''
    torch.manual_seed(seed)
    middle = torch.nn.Dropout(0.5) if case == "random" else torch.nn.Identity()
    model = torch.nn.Sequential(torch.nn.Linear(640, 256), middle, torch.nn.Linear(256, 64)).to(place, torch.bfloat16)
    opt = fusestep.AdamW(model.parameters(), max_grad_norm=1.0)
    x = torch.randn(32768, 640, dtype=torch.bfloat16, device=place)

    def step():
        opt.zero_grad()
        model(x).square().mean().backward()
        opt.step()

    step = fusestep.capture(model, opt, strict=True)(step) if captured else step
    for _ in range(FIRST):
        step()
    return model, step


def one_by_one(steps):
    for step in steps * STEPS:
        step()


def on_streams(steps):
    streams = [torch.cuda.Stream() for _ in steps]
    for _ in range(STEPS):
        torch.cuda._sleep(10**7)  # so that both are queued before either starts
        for stream, step in zip(streams, steps):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()


def in_threads(steps):
    together = threading.Barrier(len(steps), timeout=60)

    def train(step):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(STEPS):
                together.wait()
                step()

    with ThreadPoolExecutor(len(steps)) as threads:
        list(threads.map(train, steps))


def weights(captured, drive):
    models, steps = zip(*(build(seed, captured) for seed in (1, 2)))
    torch.cuda.synchronize()
    drive(steps)
    torch.cuda.synchronize()
    assert not captured or all(step.stats.replays == FIRST + STEPS - 3 for step in steps)
    return [param for model in models for param in model.parameters()]


eager, replayed = weights(False, one_by_one), weights(True, in_threads if case == "threads" else on_streams)
print(sum(not torch.equal(*pair) for pair in zip(eager, replayed, strict=True)), "differ")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["products", "random", "threads"])
def test_steps_side_by_side_give_the_weights_of_eager_ones(case):
    assert python(CODE, "cuda", case).strip() == "0 differ"


def in_another_thread(action):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()


@torch.library.custom_op("fusestep_tests::beside_a_read", mutates_args=())
def beside_a_read(x: torch.Tensor, here: bool) -> torch.Tensor:
    def read():
        return torch.ones((), device=x.device).item()

    return x * (read() if here else in_another_thread(read))


def captured(prepare):
    model = torch.nn.Linear(4, 4, device="cuda")
    opt = fusestep.AdamW(model.parameters())

    @fusestep.capture(model, opt, strict=True)
    def step(x):
        opt.zero_grad()
        model(prepare(x)).square().mean().backward()
        opt.step()

    for _ in range(5):
        step(torch.eye(4, device="cuda"))
    return step


@pytest.mark.gpu
def test_another_thread_may_wait_for_the_gpu_at_any_time():
    assert captured(lambda x: beside_a_read(x, False)).stats.replays == 2


@pytest.mark.gpu
@pytest.mark.parametrize("prepare", [torch.linalg.eigvalsh, lambda x: beside_a_read(x, True)], ids=["torch", "custom"])
def test_an_operator_that_waits_for_the_gpu_is_refused(prepare):
    with pytest.raises(fusestep.RecordingError, match="one of its operators waits for the GPU"):
        captured(prepare)
    assert torch.cuda.get_sync_debug_mode() == 0


def test_only_this_threads_warnings_count_and_only_those_of_others_are_shown():
    text = "An output with one or more elements was resized"

    def resize():
        torch.ops.aten.add.out(torch.ones(2), torch.ones(2), out=torch.ones(3))

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        assert warns(resize, text) and warns(resize, text)
        assert not warns(lambda: in_another_thread(lambda: warnings.warn(text, stacklevel=1)), text)
        assert not warns(resize, "another text")
        assert not warns(lambda: in_another_thread(lambda: warnings.warn("unrelated", stacklevel=1)), text)
    assert [str(warning.message) for warning in shown] == ["unrelated"]
    with pytest.raises(IndexError):
        warns([].pop, text)
