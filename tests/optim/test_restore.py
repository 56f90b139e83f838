"""State dicts keep every bit, or are refused whole."""

import copy
import io
import math

import pytest
import torch
from harness import bits, new_gradients, parameters, snapshot, twins

import fusestep


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def step_both(first, second):
    ours, theirs = (opt.param_groups[0]["params"] for opt in (first, second))
    new_gradients(ours)
    for param, twin in zip(ours, theirs, strict=True):
        twin.grad = param.grad.clone()
    first.step()
    second.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64], ids=str)
@pytest.mark.parametrize(("name", "options"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9})])
def test_resumes_bit_for_bit(name, options, dtype, device):
    params = parameters(device, dtype=dtype)
    kind, guard = getattr(fusestep, name), {"loss_scale": "dynamic", "max_grad_norm": 0.1}
    opt = kind(params, lr=0.03, **options, **guard)
    for scale in (1.0, math.inf, 1.0):
        new_gradients(params, scale)
        opt.step()
    resumed = kind(twins(params), lr=1.0, **options, **guard)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    step_both(opt, resumed)
    assert snapshot(resumed) == snapshot(opt) and resumed.step_count == 3
    assert resumed.state_dict()["param_groups"] == opt.state_dict()["param_groups"]
    assert resumed.loss_scale == 32768


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
@pytest.mark.parametrize("torch_options", [{}, {"foreach": True}])
@pytest.mark.parametrize("direction", [1, -1])
def test_state_passes_to_and_from_torch(name, options, torch_options, direction):
    source_kind, target_kind = [getattr(fusestep, name), getattr(torch.optim, name)][::direction]
    params = parameters("cpu")
    source = source_kind(params, lr=0.1, **options, **torch_options)
    source.step()
    source.step()
    target = target_kind(twins(params))
    target.load_state_dict(through_a_file(source.state_dict()))
    step_both(source, target)
    torch.testing.assert_close(target.param_groups[0]["params"], params)


def test_float32_state_is_not_rounded_for_a_bfloat16_parameter():
    torch_options = torch.optim.AdamW(parameters("cpu", [(4,)]))
    torch_options.step()
    saved = torch_options.state_dict()
    saved["state"][0]["exp_avg"].fill_(1.001)
    params = parameters("cpu", [(4,)], torch.bfloat16)
    opt = fusestep.AdamW(params)
    opt.load_state_dict(saved)
    assert torch.equal(opt.state[params[0]]["exp_avg"], torch.full((4,), 1.001))
    assert torch.equal(opt.master(params[0]), params[0].float())
    opt.step()
    assert opt.step_count == 2


def test_dropping_the_remainder_warns():
    narrow = fusestep.AdamW(parameters("cpu", dtype=torch.bfloat16))
    narrow.step()
    with pytest.warns(fusestep.FusestepWarning, match="loses precision"):
        fusestep.AdamW(parameters("cpu")).load_state_dict(narrow.state_dict())


@pytest.mark.parametrize("string_ids", [False, True])
def test_state_is_matched_by_name(string_ids):
    a, b = parameters("cpu", [(4,), (4,)])
    source = fusestep.AdamW([("a", a), ("b", b)])
    source.step()
    saved = source.state_dict()
    if string_ids:
        saved["state"] = dict(zip("ab", saved["state"].values(), strict=True))
        saved["param_groups"][0].update(params=["a", "b"], param_names=["b", "a"])
    target = fusestep.AdamW([("b", b), ("a", a)])
    target.load_state_dict(saved)
    for param in (a, b):
        assert bits(target.state[param]["exp_avg"]) == bits(source.state[param]["exp_avg"])
    assert target.param_groups[0]["param_names"] == ["b", "a"]


def test_a_loaded_state_is_a_copy():
    params = parameters("cpu")
    source = fusestep.AdamW(params, lr=torch.tensor(0.1))
    source.step()
    before = snapshot(source)
    target = fusestep.AdamW(twins(params))
    target.load_state_dict(source.state_dict())
    new_gradients(target.param_groups[0]["params"])
    target.step()
    target.param_groups[0]["lr"].zero_()
    assert snapshot(source) == before and source.param_groups[0]["lr"] > 0


def _saved_by(kind, **options):
    def make(saved):
        torch_options = kind(zip("ab", parameters("cpu", [(8, 3), (64,)]), strict=True), **options)
        torch_options.step()
        saved.update(torch_options.state_dict())

    return make


def _with_state(**changes):
    return lambda saved: saved["state"][1].update(changes)


def _with_group(**changes):
    return lambda saved: saved["param_groups"][0].update(changes)


BAD = {
    "too few elements": (_with_state(exp_avg=torch.ones(4)), fusestep.ShapeMismatch, r"'b' has shape \(4,\)"),
    "another rank": (_with_state(exp_avg=torch.ones(8, 8)), fusestep.ParameterRank, "'b'"),
    "transposed": (lambda s: s["state"][0]["exp_avg"].t_(), fusestep.ShapeMismatch, "transposed"),
    "NaN": (_with_state(exp_avg=torch.full((64,), math.nan)), fusestep.InvalidState, "NaN"),
    "infinity": (_with_state(exp_avg=torch.full((64,), -math.inf)), fusestep.InvalidState, "infinity"),
    "negative second moment": (_with_state(exp_avg_sq=-torch.ones(64)), fusestep.InvalidState, "negative"),
    "integer moment": (_with_state(exp_avg=torch.ones(64).int()), fusestep.InvalidState, "int32"),
    "fractional step": (_with_state(step=torch.tensor(1.5)), fusestep.InvalidState, "1.5"),
    "NaN step": (_with_state(step=math.nan), fusestep.InvalidState, "nan"),
    "no step": (lambda s: s["state"][1].pop("step"), fusestep.InvalidState, "step"),
    "missing moment": (lambda s: s["state"][1].pop("exp_avg"), fusestep.GroupMismatch, "exp_avg"),
    "unknown name": (_with_group(param_names=["a", "z", "y"], params=[0, 1, 2]), fusestep.UnknownParameter, "'z'"),
    "unknown id": (lambda s: s["state"].update({7: s["state"][0]}), fusestep.UnknownParameter, "'7'"),
    "more groups": (lambda s: s["param_groups"].append({"params": []}), fusestep.GroupMismatch, "2 parameter groups"),
    "negative lr": (_with_group(lr=-1.0), fusestep.InvalidOption, "lr"),
    "zero scale": (_with_group(dynamic_scale=0.0), fusestep.InvalidState, "dynamic_scale"),
    "SGD": (_saved_by(torch.optim.SGD, momentum=0.9), fusestep.GroupMismatch, "betas"),
    "RAdam": (_saved_by(torch.optim.RAdam), fusestep.GroupMismatch, "decoupled"),
    "NAdam": (_saved_by(torch.optim.NAdam, decoupled_weight_decay=True), fusestep.GroupMismatch, "mu_product"),
    "Adam": (_saved_by(torch.optim.Adam), fusestep.GroupMismatch, "decoupled"),
    "AMSGrad": (_saved_by(torch.optim.AdamW, amsgrad=True), fusestep.InvalidState, "amsgrad"),
    "a model's": (lambda s: s.pop("state"), fusestep.InvalidState, "no optimizer's state dict"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_state_dict_changes_nothing(case):
    opt = fusestep.AdamW(zip("ab", parameters("cpu", [(8, 3), (64,)]), strict=True))
    opt.step()
    saved = copy.deepcopy(opt.state_dict())
    saved["param_groups"][0]["eps"] = 0.5
    opt.step()
    before = snapshot(opt)
    spoil, error, message = BAD[case]
    spoil(saved)
    for method in (opt.check_state_dict, opt.load_state_dict):
        with pytest.raises(error, match=message):
            method(saved)
    assert snapshot(opt) == before and opt.param_groups[0]["eps"] == 1e-8


def test_templates_are_listed_but_never_stored():
    params = parameters("cpu")
    params[2].requires_grad_(False)
    others = [*torch.nn.LazyLinear(2).parameters(), torch.nn.Parameter(torch.ones(2, device="meta"))]
    opt = fusestep.AdamW(params + others)
    saved = opt.state_dict()
    assert list(saved["state"]) == [0, 1]
    assert saved["state"][0]["step"].is_floating_point() and not saved["state"][0]["exp_avg"].any()
    opt.load_state_dict(saved)
    assert opt.state and len(opt.state) == 0


def test_frozen_state_stays_and_departed_state_is_pruned():
    params = parameters("cpu")
    opt = fusestep.AdamW(params)
    opt.step()
    params[0].requires_grad_(False)
    opt.param_groups[0]["params"].pop()
    opt.load_state_dict(opt.state_dict())
    assert [id(param) for param in opt.state] == [id(param) for param in params[:2]]


def test_the_constructor_decides_the_guard():
    params = parameters("cpu")
    source = fusestep.AdamW([{"params": params, "master_weights": "exact"}], loss_scale="dynamic", max_grad_norm=1.0)
    saved = source.state_dict()
    assert not {"max_grad_norm", "loss_scale", "nonfinite", "master_weights"} & saved["param_groups"][0].keys()
    target = fusestep.AdamW(params, loss_scale=2.0)
    target.load_state_dict(saved)
    assert target.max_grad_norm is None and target.loss_scale == 2


def test_each_hook_runs_once():
    opt, calls = fusestep.AdamW(parameters("cpu")), []
    hooks = [
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]
    for hook in hooks:
        getattr(opt, f"register_{hook}_hook")(lambda *_, hook=hook: calls.append(hook))
    opt.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    opt.step()
    opt.load_state_dict(opt.state_dict())
    assert calls == hooks


def test_momentum_that_torch_built_on_a_template_comes_back():
    params = parameters("cpu")
    opt, torch_options = fusestep.SGD(params, momentum=0.9), torch.optim.SGD(params, momentum=0.9)
    torch_options.load_state_dict(opt.state_dict())
    torch_options.step()
    opt.load_state_dict(torch_options.state_dict())
    assert opt.state[params[0]]["step"] == 1 and torch.equal(opt.state[params[0]]["momentum_buffer"], params[0].grad)


def test_a_name_that_repeats_does_not_spoil_matching():
    q, k, other = parameters("cpu", [(4,)] * 3)
    source = fusestep.AdamW([{"params": [("q", q), ("k", k)]}, {"params": [("q", other)]}])
    source.step()
    target = fusestep.AdamW([{"params": [("k", k), ("q", q)]}, {"params": [("q", other)]}])
    target.load_state_dict(source.state_dict())
    assert all(torch.equal(target.state[p]["exp_avg"], source.state[p]["exp_avg"]) for p in (q, k, other))


def test_ties_on_one_side_only():
    a, b, small = parameters("cpu", [(3,), (3,), (2,)])
    tied, untied, unfit = (fusestep.AdamW([("emb", a), ("head", head)]) for head in (a, b, small))
    tied.step()
    with pytest.raises(fusestep.AliasPlacement, match="differs in shape"):
        unfit.load_state_dict(tied.state_dict())
    untied.load_state_dict(tied.state_dict())
    assert torch.equal(untied.state[a]["exp_avg"], untied.state[b]["exp_avg"])
    tied.load_state_dict(untied.state_dict())
    untied.step()
    with pytest.raises(fusestep.AliasPlacement, match="different states"):
        tied.load_state_dict(untied.state_dict())


def test_amsgrad_needs_its_maximum_and_ours_always_has_one():
    opt = fusestep.AdamW(parameters("cpu"))
    opt.step()
    opt.param_groups[0]["amsgrad"] = True
    saved = opt.state_dict()
    opt.check_state_dict(saved)
    del saved["state"][0]["max_exp_avg_sq"]
    with pytest.raises(fusestep.InvalidState, match="max_exp_avg_sq"):
        opt.check_state_dict(saved)
