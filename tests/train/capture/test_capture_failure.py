"""When CUDA rejects a capture, the step goes on eagerly and the process stays usable."""

import pytest
from harness import python

# A failed capture can spoil torch's generators and allocator, so this runs in a process of its own.
CODE = """
import gc, sys, warnings
import torch
import fusestep

place = sys.argv[1]


@torch.library.custom_op("fusestep_tests::spoil", mutates_args=())
def spoil(x: torch.Tensor) -> torch.Tensor:
    if len(x) == 3 and torch.cuda.is_current_stream_capturing():
        x.sum().item()
    return x.clone()


def train(captured):
    torch.manual_seed(0)
    own = torch.Generator(place).manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2)).to(place)
    opt = fusestep.AdamW(model.parameters())

    def step(x):
        opt.zero_grad()
        model(spoil(x + torch.rand(8, generator=own, device=place))).square().mean().backward()
        opt.step()

    step = fusestep.capture(model, opt)(step) if captured else step
    for rows in [2] * 5 + [3] * 5 + [4] * 5 + [2, 3, 4]:
        step(torch.randn(rows, 8, device=place))
    return list(model.parameters()), step


eager, _ = train(False)
with warnings.catch_warnings(record=True) as shown:
    weights, step = train(True)
assert all(map(torch.equal, eager, weights))
assert ["CUDA could not capture it" in str(warning.message) for warning in shown] == [True], shown
replays = step.stats.replays
del step
gc.collect()
torch.empty(1 << 30, dtype=torch.uint8, device=place)
before = torch.cuda.memory_reserved()
torch.cuda.empty_cache()
assert before - torch.cuda.memory_reserved() >= 1 << 30
assert torch.ones(1024).pin_memory().to(place).sum() == 1024
print(replays)
"""


@pytest.mark.gpu
def test_training_goes_on_with_the_same_values_and_other_shapes_are_still_replayed():
    assert python(CODE, "cuda").strip() == "7"
