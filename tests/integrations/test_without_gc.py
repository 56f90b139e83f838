"""Training with Python's garbage collector off, as large runs do so that no rank pauses alone."""

import gc

import pytest
import torch
from harness import python

import fusestep

FIRST_USES = {
    "optimizer": """
param = torch.nn.Parameter(torch.ones(3))
param.grad = torch.ones(3)
fusestep.AdamW([param], lr=0.25, weight_decay=0).step()
print(torch.allclose(param, torch.tensor(0.75)))
""",
    "recording": """
from fusestep.graph import Graph, record
def body(x):
    local = x + 1
    return local * 2
first, second = (Graph.capture(record(body, torch.ones(3)))[0] for _ in range(2))
print(first == second and len(first.outputs) == 1)
""",
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_the_first_use_in_a_process(use):
    assert python("import gc, torch, fusestep\ngc.disable()" + FIRST_USES[use]).strip() == "True"


@pytest.mark.parametrize("captured", [False, True])
def test_steps_leave_nothing_for_the_collector(captured):
    model = torch.nn.Linear(64, 64)
    opt = fusestep.AdamW(model.parameters(), max_grad_norm=1.0, state_dtype=torch.int8)

    def step(x):
        opt.zero_grad()
        model(x).square().mean().backward()
        opt.step()

    run = fusestep.capture(model, opt)(step) if captured else step
    gc.disable()
    try:
        for _ in range(2):  # the first round compiles and records
            gc.collect(0)
            for _ in range(5):
                run(torch.ones(2, 64))
        assert gc.collect(0) == 0
    finally:
        gc.enable()
