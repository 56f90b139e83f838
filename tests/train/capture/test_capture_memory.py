"""A CUDA graph holds bare addresses, which must stay its own whatever else the process does."""

import pytest
from harness import python

# A stray access spoils a process's CUDA context, so this runs in one of its own.
CODE = """
import copy, gc, sys
import torch
import fusestep

place = sys.argv[1]


class Pair:
    '''A captured step beside an eager one. With so many rows, cuBLAS splits its sums and needs its workspace.'''

    def __init__(self, dtype):
        layers = torch.nn.Linear(640, 256), torch.nn.Linear(256, 256), torch.nn.Linear(256, 64)
        model = torch.nn.Sequential(*layers).to(place, dtype)
        self.x = torch.randn(32768, 640, dtype=dtype, device=place)
        self.models = model, copy.deepcopy(model)
        self.steps = [self.build(model, captured) for model, captured in zip(self.models, (True, False))]
        self.check(5)
        assert self.steps[0].stats.replays == 2

    def build(self, model, captured):
        opt = fusestep.AdamW(model.parameters(), max_grad_norm=1.0)

        def step(x):
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()

        return fusestep.capture(model, opt, strict=True)(step) if captured else step

    def check(self, count=1):
        for step in self.steps * count:
            step(self.x)
        assert all(map(torch.equal, *(model.parameters() for model in self.models)))


def survive(*pairs):
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does around each graph that it records
    torch.cuda.empty_cache()
    for pair in pairs:
        pair.check()
    others = [torch.full((size << 20,), 7, dtype=torch.uint8, device=place) for size in (1, 32) * 16]
    for pair in pairs:
        pair.check()
    assert all(other.eq(7).all() for other in others)


for _ in range(32):  # every stream that torch hands out gets a workspace from the ordinary pool
    with torch.cuda.stream(torch.cuda.Stream()):
        square = torch.ones(16, 16, device=place)
        torch.addmm(square[0], square @ square, square)
first = Pair(torch.bfloat16)
survive(first)
second, third = Pair(torch.float32), Pair(torch.bfloat16)
del second
survive(first, third)
print(first.steps[0].stats.replays, third.steps[0].stats.replays)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_replays_survive_when_torch_frees_the_workspaces_of_cublas(expandable):
    assert python(CODE, "cuda", PYTORCH_ALLOC_CONF=f"expandable_segments:{expandable}").split() == ["6", "4"]
