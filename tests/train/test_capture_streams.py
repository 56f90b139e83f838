"""Steps that are replayed on different streams, or by different threads, do not disturb each other."""

import pytest
from harness import python

# A race for a workspace can spoil a process's CUDA context, so this runs in one of its own.
CODE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch
import fusestep

place, case = sys.argv[1:]
STEPS = 20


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
    for _ in range(3):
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
    assert not captured or all(step.stats.replays == STEPS for step in steps)
    return [param for model in models for param in model.parameters()]


eager, replayed = weights(False, one_by_one), weights(True, in_threads if case == "threads" else on_streams)
print(sum(not torch.equal(*pair) for pair in zip(eager, replayed, strict=True)), "differ")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["products", "random", "threads"])
def test_steps_side_by_side_give_the_weights_of_eager_ones(case):
    assert python(CODE, "cuda", case).strip() == "0 differ"
