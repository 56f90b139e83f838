"""The members that every optimizer has, and the safe ways to change a parameter."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from harness import parameters

import fusestep

NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Lion", "Adan", "NoOpOptimizer"]


@pytest.fixture(params=NAMES)
def opt(request):
    if request.param == "NoOpOptimizer":
        return fusestep.NoOpOptimizer(lr=0.5)
    groups = [{"params": [param]} for param in parameters("cpu")]
    return getattr(fusestep, request.param)(groups, lr=0.5, foreach=True, fused=True, capturable=True)


def test_learning_rate(opt):
    assert isinstance(opt, torch.optim.Optimizer) and opt.learning_rate == 0.5
    opt.learning_rate = 0
    for bad in (-1.0, math.nan, math.inf, "0.1", None):
        with pytest.raises(fusestep.InvalidOption):
            opt.learning_rate = bad
    assert {group["lr"] for group in opt.param_groups} == {0.0}


def test_rates_that_differ_cannot_be_read_as_one_and_a_tensor_stays_a_tensor():
    a, b, _ = parameters("cpu")
    rate = torch.tensor(0.25)
    opt = fusestep.SGD([{"params": [a], "lr": rate}, {"params": [b]}], lr=0.5)
    with pytest.raises(fusestep.InvalidOption, match="different learning rates"):
        _ = opt.learning_rate
    opt.learning_rate = 0.1
    assert opt.param_groups[0]["lr"] is rate and rate == 0.1 and opt.learning_rate == pytest.approx(0.1)


def test_ids_are_unique_and_survive_a_load(opt):
    first = opt.id
    opt.load_state_dict(opt.state_dict())
    ids = [opt.id, copy.copy(opt).id, copy.deepcopy(opt).id, pickle.loads(pickle.dumps(opt)).id]
    assert ids[0] == first and len(set(ids)) == 4


def test_count_device_and_explanation(opt):
    idle = isinstance(opt, fusestep.NoOpOptimizer)
    assert opt.step(lambda: 7) == 7
    opt.zero_grad()
    assert opt.step_count == (0 if idle else 1) and not opt.skipped and opt.grad_norm is None
    assert opt.belongs_to("cpu") and opt.belongs_to(torch.device("cpu", 0))
    assert opt.belongs_to("cuda:1") == idle
    assert ("nothing" if idle else "cpu: LLVM") in opt.explain()
    with pytest.raises(fusestep.InvalidOption):
        opt.belongs_to("moon")


def test_a_split_model_belongs_to_no_one_device():
    opt = fusestep.SGD([*parameters("cpu"), torch.ones(1, device="meta")])
    assert not opt.belongs_to("cpu") and not opt.belongs_to("meta")


def test_no_op_optimizer_takes_no_parameters_and_no_bad_rate():
    with pytest.raises(fusestep.InvalidParameter):
        fusestep.NoOpOptimizer().add_param_group({"params": parameters("cpu")})
    with pytest.raises(fusestep.InvalidOption):
        fusestep.NoOpOptimizer(-1)
    assert fusestep.NoOpOptimizer().learning_rate == 0


def test_freezing_drops_the_gradient_and_keeps_the_state():
    (param,) = parameters("cpu", [(3,)])
    opt = fusestep.AdamW([param])
    opt.step()
    fusestep.set_requires_grad(param, True)
    assert param.grad is not None
    before = param.tolist()
    fusestep.set_requires_grad(param, False)
    opt.step()
    assert not param.requires_grad and param.tolist() == before and opt.state[param]["step"] == 1
    for tensor in (torch.ones(1, requires_grad=True) * 2, torch.ones(1).int(), 1.0):
        with pytest.raises(fusestep.InvalidTensor):
            fusestep.set_requires_grad(tensor, True)


def test_replace_data_copies_in_place_and_raises_the_version():
    param = torch.nn.Parameter(torch.arange(4.0).view(2, 2))
    address, loss = param.data_ptr(), (param * param).sum()
    fusestep.replace_data(param, param.T)
    assert param.tolist() == [[0, 2], [1, 3]] and param.data_ptr() == address and param.is_leaf
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (torch.ones(1), fusestep.ShapeMismatch),
        (torch.ones(3).double(), fusestep.InvalidTensor),
        (torch.ones(3).to_sparse(), fusestep.InvalidTensor),
        (torch.ones(3, device="meta"), fusestep.InvalidTensor),
        ([1.0, 1.0, 1.0], fusestep.InvalidTensor),
        pytest.param("cuda", fusestep.DeviceMismatch, marks=pytest.mark.gpu),
    ],
)
def test_replace_data_refuses(value, error):
    param = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(error):
        fusestep.replace_data(param, torch.ones(3, device=value) if isinstance(value, str) else value)
    assert param.tolist() == [0, 0, 0] and param._version == 0


def test_numbers_may_come_from_numpy_or_an_integer_tensor():
    opt = fusestep.AdamW(parameters("cpu"), lr=np.where(True, 0.5, 0), betas=np.array([0.5, 0.5]), eps=np.float32(0))
    opt.step()
    assert opt.learning_rate == 0.5
    opt.param_groups[0]["lr"] = torch.tensor(1)
    opt.learning_rate = 0.25
    assert opt.learning_rate == 0.25
    assert type(fusestep.functional.AdamWOptions(lr=torch.tensor(0.5)).lr) is float
