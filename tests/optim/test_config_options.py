"""Options as config files spell them, and the errors for those that are misspelled."""

import inspect

import pytest
import torch

import fusestep


def state_dtypes(group=None, **options):
    param = torch.ones(64, 64, requires_grad=True)
    opt = fusestep.AdamW([{"params": [param], **(group or {})}], **options)
    param.grad = torch.ones_like(param)
    opt.step()
    return {key: value.dtype for key, value in opt.state[param].items()}, opt.param_groups[0].get("state_dtype")


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (torch.bfloat16, ["bf16", "BF16", "bfloat16", "torch.bfloat16", " BFloat16"]),
        (torch.int8, ["int8", "torch.int8", "Torch.INT8", "8bit"]),
        (torch.float32, ["fp32", "FP32", "float32", "torch.float32", "float", None]),
    ],
    ids=["bfloat16", "int8", "float32"],
)
def test_state_dtype_by_name(dtype, names):
    expected = state_dtypes(state_dtype=dtype)
    for name in names:
        assert state_dtypes(state_dtype=name) == expected
        assert state_dtypes({"state_dtype": name})[0] == expected[0]


def test_a_group_s_none_leaves_the_constructor_s_storage_and_an_edit_may_be_text():
    assert state_dtypes({"state_dtype": None}, state_dtype="int8") == state_dtypes(state_dtype=torch.int8)
    opt = fusestep.AdamW([param := torch.ones(64, 64, requires_grad=True)])
    opt.param_groups[0]["state_dtype"], param.grad = "bf16", torch.ones_like(param)
    opt.step()
    assert opt.state[param]["exp_avg"].dtype == torch.bfloat16


def test_muon_s_dtype_by_name():
    results = []
    for ns_dtype in (torch.bfloat16, "BF16", "fp32"):
        torch.manual_seed(0)
        param = torch.zeros(8, 8, requires_grad=True)
        param.grad = torch.randn(8, 8)
        fusestep.Muon([param], ns_dtype=ns_dtype).step()
        results.append(param)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": "1e-3"}, "'1e-3' is text"),
        ({"betas": [0.9, "0.99"]}, "'0.99' is text"),
        ({"betas": "(0.9, 0.99)"}, "is text"),
        ({"max_grad_norm": "inf"}, "is text"),
        ({"loss_scale": "1024"}, "is text"),
        ({"state_dtype": "fp16"}, "use torch.float32 or torch.bfloat16 or torch.int8$"),
        ({"state_dtype": "int4"}, "state_dtype='int4' .*int8$"),
        ({"ema_warmup": "tim"}, "'timm'"),
        ({"max_grad_nrom": 1.0}, "did you mean 'max_grad_norm'"),
        ({"learning_rate": 1.0}, "did you mean 'lr'"),
        ({"wd": 1.0}, "did you mean 'weight_decay'"),
        ({"epsilon": 1.0}, "did you mean 'eps'"),
        ({"xyzzy": 1.0}, "not valid: the options are lr, "),
    ],
    ids=str,
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(fusestep.InvalidOption, match=message):
        fusestep.AdamW([torch.ones(2, requires_grad=True)], **options)


@pytest.mark.parametrize("cls", [fusestep.AdamW, fusestep.StableAdamW, fusestep.NorMuon, fusestep.LAMB])
def test_an_unknown_keyword_lists_every_option(cls):
    with pytest.raises(fusestep.InvalidOption) as caught:
        cls([torch.ones(2, 2, requires_grad=True)], lr=0.1, xyzzy=1)
    listed = set(str(caught.value).partition("options are ")[2].split(", "))
    expected = {*inspect.signature(cls).parameters, *inspect.signature(fusestep.FusedOptimizer).parameters, "ema_decay"}
    assert listed >= expected - {"params", "rule", "extras", "options"}
