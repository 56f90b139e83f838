"""Bad input is refused by name, before anything changes."""

import math
import pickle

import pytest
import torch
from harness import bits, parameters, snapshot

import fusestep

BAD_OPTIONS = [
    *[(option, value) for option in ("lr", "eps", "weight_decay") for value in (-1e-3, math.nan, math.inf)],
    *[("lr", value) for value in ("1e-3", None, True, torch.ones(2), torch.tensor(-1.0), 1j)],
    *[("betas", value) for value in ((1.0, 0.9), (0.9, -0.1), (0.9, math.nan), (0.9,), 0.9)],
    ("amsgrad", "no"),
    ("maximize", "no"),
    ("differentiable", True),
    ("master_weights", "fuzzy"),
    ("state_dtype", torch.int32),
]
BAD_GUARDS = [
    *[("max_grad_norm", value) for value in (0, -1.0, math.nan, "1", True)],
    *[("loss_scale", value) for value in (0, -2.0, math.nan, math.inf, 1e-60, "auto")],
    ("nonfinite", "ignore"),
    ("max_norm", 1.0),
]


def named(device="cpu", **options):
    params = parameters(device)
    return params, fusestep.AdamW(zip("abc", params, strict=True), **options)


@pytest.mark.parametrize(("option", "value"), BAD_OPTIONS + BAD_GUARDS, ids=repr)
def test_constructor_refuses_a_bad_option(option, value):
    with pytest.raises(fusestep.InvalidOption, match=option) as caught:
        named(**{option: value})
    assert isinstance(caught.value, ValueError) and caught.value.option == option


@pytest.mark.parametrize(("option", "value"), BAD_OPTIONS, ids=repr)
def test_a_bad_option_in_the_last_group_stops_the_whole_step(option, value):
    params = parameters("cpu")
    opt = fusestep.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    opt.step()
    before = snapshot(opt)
    opt.param_groups[1][option] = value
    with pytest.raises(fusestep.InvalidOption, match=f"{option}.* in parameter group 1"):
        opt.step()
    assert snapshot(opt) == before


@pytest.mark.parametrize("options", [{"momentum": -0.1}, {"nesterov": True}, {"dampening": math.nan}])
def test_sgd_refuses(options):
    with pytest.raises(fusestep.InvalidOption, match=next(iter(options))):
        fusestep.SGD(parameters("cpu"), **options)


def test_bad_parameters_are_refused():
    params = parameters("cpu")
    cases = {
        "empty parameter list": [],
        "one Parameter": params[0],
        "one Linear": torch.nn.Linear(1, 1),
        "non-leaf": [params[0] * 2],
        "one of the params is float": [1.0],
        "ordered collections": [{"params": set(params)}],
        "'params'": [{"lr": 0.1}],
        "'shared' is in groups 0 and 1": [{"params": [("first", params[0])]}, {"params": [("shared", params[0])]}],
    }
    for message, given in cases.items():
        with pytest.raises(fusestep.InvalidParameter, match=message):
            fusestep.AdamW(given)


def test_a_refused_group_is_not_added():
    params, opt = named()
    extra = [("d", torch.nn.Parameter(torch.ones(1)))]
    for group in ({"params": [("a", params[0])]}, {"params": extra, "lr": -1}, {"params": extra, "max_grad_norm": 1}):
        keys = list(group)
        with pytest.raises(fusestep.FusestepError):
            opt.add_param_group(group)
        assert len(opt.param_groups) == 1 and list(group) == keys


def test_a_parameter_put_in_a_second_group_later_is_refused():
    params = parameters("cpu")
    opt = fusestep.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    opt.step()
    opt.param_groups[1]["params"].append(params[0])
    with pytest.raises(fusestep.InvalidParameter, match="groups 0 and 1"):
        opt.step()


def _set_data(tensor, value):
    tensor.data = value


def _shrink(tensor, size):
    tensor.untyped_storage().resize_(size)


DAMAGE = {
    "freed gradient": (lambda p, s: _shrink(p.grad, 0), fusestep.InvalidTensor, "freed"),
    "short gradient": (lambda p, s: _shrink(p.grad, 8396), fusestep.InvalidTensor, "4 bytes are missing"),
    "freed parameter": (lambda p, s: _shrink(p, 0), fusestep.InvalidTensor, "freed"),
    "short parameter": (lambda p, s: _shrink(p, 16), fusestep.InvalidTensor, "too small"),
    "sliced gradient": (lambda p, s: _set_data(p.grad, p.grad[:4]), fusestep.ShapeMismatch, r"\(4,\)"),
    "sliced parameter": (lambda p, s: _set_data(p, p.data[:4]), fusestep.ShapeMismatch, r"\(4,\)"),
    "integer gradient": (lambda p, s: _set_data(p.grad, p.grad.view(torch.int32)), fusestep.InvalidTensor, "int32"),
    "expanded parameter": (lambda p, s: _set_data(p, p.data[:1].expand(2100)), fusestep.InvalidTensor, "share"),
    "freed state": (lambda p, s: _shrink(s["exp_avg"], 0), fusestep.InvalidTensor, "exp_avg.*freed"),
    "freed counter": (
        lambda p, s: [s.update(step=s["step"].clone()), _shrink(s["step"], 0)],
        fusestep.InvalidTensor,
        "step.*freed",
    ),
    "sliced state": (lambda p, s: s.update(exp_avg=s["exp_avg"][:4]), fusestep.ShapeMismatch, "exp_avg"),
    "state of another rank": (lambda p, s: s["exp_avg"].unsqueeze_(0), fusestep.ParameterRank, "exp_avg"),
    "state that is a number": (lambda p, s: s.update(exp_avg=0.0), fusestep.InvalidState, "float"),
    "negative counter": (lambda p, s: s.update(step=-1), fusestep.InvalidState, "-1"),
    "aliased state": (lambda p, s: s.update(exp_avg=s["exp_avg_sq"]), fusestep.InvalidTensor, "shares memory"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tensor_is_noticed_between_steps(damage, device):
    params, opt = named(device, max_grad_norm=1.0)
    opt.step()
    spoil, error, message = DAMAGE[damage]
    spoil(params[2], opt.state[params[2]])
    healthy = [tensor for param in params[:2] for tensor in (param, *opt.state[param].values())]
    before = [(bits(tensor), tensor._version) for tensor in healthy]
    with pytest.raises(error, match=message) as caught:
        opt.step()
    assert caught.value.parameters == ("c",) and "'c'" in str(caught.value)
    assert [(bits(tensor), tensor._version) for tensor in healthy] == before and opt.step_count == 1


def test_a_refused_first_step_names_all_and_allocates_nothing():
    params, opt = named()
    _shrink(params[0].grad, 0), _shrink(params[2].grad, 0)
    with pytest.raises(RuntimeError, match=r"(?s)'a' has a storage.*'c' has a storage") as caught:
        opt.step()
    assert len(opt.state) == 0
    assert pickle.loads(pickle.dumps(caught.value)).parameters == ("a", "c")


def test_two_parameters_on_the_same_memory_are_refused():
    params = parameters("cpu", [(8,), (4,)])
    params[1].data = params[0].data[4:]
    with pytest.raises(fusestep.InvalidTensor, match="same Parameter") as caught:
        fusestep.AdamW(params).step()
    assert set(caught.value.parameters) == {"param_groups[0][0]", "param_groups[0][1]"}


def test_meta_and_wrapped_tensors_are_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    for tensor, message in (
        (torch.ones(3, device="meta"), "meta"),
        (TwoTensor(torch.ones(3), torch.ones(3)), "TwoTensor"),
    ):
        tensor.requires_grad_().grad = torch.ones_like(tensor)
        with pytest.raises(fusestep.InvalidTensor, match=message):
            fusestep.AdamW([tensor]).step()


def test_a_parameter_without_gradient_may_be_in_any_condition(device):
    params, opt = named(device)
    opt.add_param_group({"params": torch.nn.LazyLinear(3).named_parameters()})
    opt.step()
    params[2].grad = None
    _shrink(params[2], 0)
    opt.step()
    assert [opt.state[param]["step"].item() for param in params] == [2, 2, 1]


def test_a_functional_step_inside_a_recording_is_refused():
    functional = fusestep.functional
    with pytest.raises(fusestep.RecordingError):
        fusestep.graph.record(functional.adamw_step, torch.ones(2), torch.ones(2), None, functional.AdamWOptions())
