"""Objects that a release pickled load, and its optimizers train on to the weights that the release reached.

A pickle names the modules of its classes, internal ones too. To store those of a new release, check it out and run
``python tests/optim/test_released_pickles.py tests/optim/fixtures/pickles-<commit>``.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusestep
from fusestep import functional

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("pickles-*"))
STEPS = 3

#: For each case: the model's dtype, and the optimizer of a model.
OPTIMIZERS = {
    "adamw": (torch.float32, lambda m: fusestep.AdamW(m.named_parameters(), 0.01, max_grad_norm=1.0)),
    "adamw-8-bit": (torch.bfloat16, lambda m: fusestep.AdamW(m.parameters(), 0.01, state_dtype=torch.int8)),
    "sgd": (torch.float16, lambda m: fusestep.SGD(m.parameters(), 0.01, momentum=0.9, loss_scale="dynamic")),
    "adan": (torch.float32, lambda m: fusestep.Adan(m.parameters(), 0.01, nonfinite="raise")),
    "muon-for-model": (torch.float32, lambda m: fusestep.Muon.for_model(m, 0.01, ns_dtype=torch.float64)),
}


def train(model, opt, steps):
    """The gradients are small multiples of 1/64, which every CPU and dtype holds exactly."""
    for step in steps:
        for param in model.parameters():
            pattern = (torch.arange(param.numel()) * (7 + 2 * step) % 29 - 14).view(param.shape) / 64
            param.grad = opt.scale(pattern).to(param.dtype)
        opt.step()
    opt.zero_grad()


def other_objects():
    """The remaining optimizers, and the public values that may be pickled beside them."""
    params = [nn.Parameter(torch.ones(2))]
    return [
        *(kind(params) for kind in (fusestep.Adam, fusestep.RMSprop, fusestep.Adagrad, fusestep.Lion)),
        fusestep.NoOpOptimizer(0.5),
        fusestep.State("momentum", start=1.0),
        fusestep.CaptureStats(replays=3),
        functional.StepControl(2.0),
        functional.AdamWState(2, torch.ones(2), torch.ones(2)),
        functional.AdamWOptions(lr=0.5, amsgrad=True),
    ]


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("case", OPTIMIZERS)
def test_a_released_optimizer_trains_on(release, case):
    stored = pickle.loads((release / f"{case}.pickle").read_bytes())
    model, opt = pickle.loads(stored["run"])
    fresh = OPTIMIZERS[case][1](model)
    assert type(opt) is type(fresh) and type(opt.state) is type(fresh.state)
    assert opt.step_count == STEPS

    train(model, opt, range(STEPS, 2 * STEPS))
    assert opt.step_count == 2 * STEPS
    tolerance = 1e-6 if "muon" in case else 0  # matrix products differ between CPUs
    torch.testing.assert_close(model.state_dict(), stored["weights"], rtol=0, atol=tolerance)


def test_a_pickled_memory_plan_still_applies():
    weight, opt = pickle.loads((Path(__file__).parent / "fixtures" / "memory-plan.pickle").read_bytes())
    weight.sum().backward()
    assert weight.tolist() == [0.5, 0.5] and weight.grad is None
    opt.step()


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_other_released_objects_load_and_work(release):
    loaded, fresh = pickle.loads((release / "others.pickle").read_bytes()), other_objects()
    assert list(map(type, loaded)) == list(map(type, fresh))
    for optimizers in (loaded[:4], fresh[:4]):
        optimizers[0].param_groups[0]["params"][0].grad = torch.ones(2)
        for opt in optimizers:
            opt.step()
    assert loaded[0].param_groups[0]["params"][0].tolist() == fresh[0].param_groups[0]["params"][0].tolist() != [1, 1]
    assert loaded[4].learning_rate == 0.5 and loaded[5:8] == fresh[5:8]
    updates = [functional.adamw_step(torch.ones(2), torch.ones(2), None, own[-1]) for own in (loaded, fresh)]
    assert updates[0].param.tolist() == updates[1].param.tolist() != [1, 1]


def store(folder):
    for case, (dtype, build) in OPTIMIZERS.items():
        torch.manual_seed(0)
        width = 512 if "8-bit" in case else 6  # only a tensor of 4,096 elements is kept in 8 bits
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 1)).to(dtype)
        opt = build(model)
        train(model, opt, range(STEPS))
        run = pickle.dumps((model, opt))
        train(model, opt, range(STEPS, 2 * STEPS))
        (folder / f"{case}.pickle").write_bytes(pickle.dumps({"run": run, "weights": model.state_dict()}))
    (folder / "others.pickle").write_bytes(pickle.dumps(other_objects()))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
