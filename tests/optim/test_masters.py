"""bfloat16 and float16 weights keep float32 precision."""

import math

import pytest
import torch
from harness import bits, needs_grad_dtype, new_gradients, parameters

import fusestep

narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@narrow
def test_masters_equal_a_float32_run_to_the_bit(dtype, device):
    params = parameters(device, dtype=dtype)
    twins = [torch.nn.Parameter(param.detach().float()) for param in params]
    opt, full = (fusestep.AdamW(tensors, max_grad_norm=1.0) for tensors in (params, twins))
    for _ in range(5):
        new_gradients(params)
        for param, twin in zip(params, twins, strict=True):
            twin.grad = param.grad.float()
        opt.step()
        full.step()
    assert [bits(opt.master(param)) for param in params] == [bits(twin) for twin in twins]


def test_small_steps_add_up_in_every_element(device):
    param = torch.nn.Parameter(torch.ones(100, dtype=torch.bfloat16, device=device))
    param.grad = torch.ones_like(param)
    opt = fusestep.SGD([param], lr=1e-3)
    for _ in range(200):
        opt.step()
    assert opt.master(param).tolist() == pytest.approx([0.8] * 100, abs=1e-5)
    assert param.tolist() == [torch.tensor(0.8).bfloat16().item()] * 100


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 16), (torch.bfloat16, 14), (torch.float16, 16)])
def test_bytes_for_each_parameter(dtype, size):
    (param,) = parameters("cpu", [(1000,)], dtype)
    opt = fusestep.AdamW([param])
    opt.step()
    held = [param, param.grad, *opt.state[param].values()]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == size * 1000 + 8


@narrow
def test_any_overwritten_weight_is_kept(dtype, device):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(device)
    (param,) = parameters(device, [every.shape], dtype)
    opt = fusestep.SGD([param], lr=0.37)
    opt.step()  # leaves remainders of both signs
    param.data.copy_(every)
    master = opt.master(param)
    special = ~every.isfinite() | (every == 0)
    torch.testing.assert_close(master[special], every[special].float(), rtol=0, atol=0, equal_nan=True)

    param.grad.zero_()
    opt.step()
    torch.testing.assert_close(param.detach(), every, rtol=0, atol=0, equal_nan=True)


@needs_grad_dtype
def test_the_split_follows_its_definition(device):
    values = torch.tensor([0x3F808000, 0x3F807FFF, 0x3F818000, 0x7F7F7FFF, 0x00018000, -0x407F8000], dtype=torch.int32)
    param = torch.nn.Parameter(torch.zeros(6, dtype=torch.bfloat16, device=device))
    param.grad_dtype = torch.float32
    param.grad = -values.view(torch.float32).to(device)
    opt = fusestep.SGD([param], lr=1.0)
    opt.step()
    assert param.view(torch.int16).tolist() == [0x3F81, 0x3F80, 0x3F82, 0x7F7F, 0x0002, -0x407F]
    assert opt.state[param]["master_remainder"].tolist() == [-0x8000, 0x7FFF, -0x8000, 0x7FFF, -0x8000, -0x8000]
    assert bits(opt.master(param)) == bits(values)


@narrow
@needs_grad_dtype
def test_nan_and_overflow_stay_visible(dtype, device):
    param = torch.nn.Parameter(torch.ones(3, dtype=dtype, device=device))
    param.grad_dtype = torch.float32
    full_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    param.grad = torch.stack([full_nan, torch.tensor(math.inf), torch.tensor(-3.4e38)]).to(device)
    fusestep.SGD([param], lr=1.0).step()
    assert param[0].isnan() and param[1:].tolist() == [-math.inf, math.inf]


def test_master_is_a_copy_and_only_for_the_optimizers_parameters():
    (param,) = parameters("cpu", [(3,)])
    opt = fusestep.AdamW([param])
    assert torch.equal(opt.master(param), param) and opt.master(param).data_ptr() != param.data_ptr()
    with pytest.raises(fusestep.UnknownParameter):
        opt.master(torch.zeros(3))
