"""Any shapes, strides and offsets, with canaries around every buffer."""

import math
import random

import pytest
import torch
from harness import assert_follows, new_gradients, oracle, randn

import fusestep

CANARY = 77
CONFIGS = [1, 2, 3, 15, 16, 17, 64]
LENGTHS = [0, 1, 31, 1023, 1024, 1025, 4096, 8191, 8192, 8200, 65536, 65537]


class Arena:
    """Makes views with gaps and odd offsets inside larger buffers, and checks what lies around them."""

    def __init__(self, rng, device):
        self.rng, self.device, self.views = rng, device, []

    def view(self, values, strides=None):
        if strides is None:
            strides, span = [0] * values.ndim, self.rng.choice([1, 1, 1, 2])
            for axis in self.rng.sample(range(values.ndim), values.ndim):
                strides[axis] = span
                span = span * max(values.shape[axis], 1) + self.rng.choice([0, 0, 0, 3])
        reach = sum(size * stride for size, stride in zip(values.shape, strides, strict=True))
        offset = self.rng.choice([64, 64, 65, 66, 67, 68])
        buffer = torch.full((offset + reach + 64,), CANARY, dtype=values.dtype, device=self.device)
        self.views.append((buffer, (values.shape, strides, offset)))
        return buffer.as_strided(values.shape, strides, offset).copy_(values)

    def check(self):
        for buffer, view in self.views:
            around = buffer.clone()
            around.as_strided(*view).fill_(CANARY)
            assert (around == CANARY).all()


@pytest.mark.parametrize("case", range(16))
def test_random_layouts(case, device, interpreted):
    if interpreted and case >= 12:
        pytest.skip("three cases of each dtype are enough in the interpreter")
    rng = random.Random(case)
    arena = Arena(rng, device)
    params = []
    for _ in range(4):
        shape = [rng.choice(LENGTHS)] if rng.random() < 0.5 else rng.choices(CONFIGS, k=rng.randrange(4))
        dtype = [torch.float32, torch.bfloat16, torch.float16, torch.complex64][case % 4]
        params.append(torch.nn.Parameter(arena.view(randn(shape, dtype, device))))
    opt = fusestep.AdamW(params, lr=0.01, max_grad_norm=1.0)
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0, lr=0.01)

    for step in range(3):
        for param in params:
            param.grad = arena.view(randn(param.shape, param.dtype, device), rng.choice([None, param.stride()]))
        opt.step()
        assert opt.grad_norm.item() == pytest.approx(reference.step().item(), rel=1e-6)
        if step == 0:  # move the state between canaries too
            for state in opt.state.values():
                state.update({key: arena.view(value, value.stride()) for key, value in state.items()})
            placed = [value.data_ptr() for state in opt.state.values() for value in state.values()]
    assert placed == [value.data_ptr() for state in opt.state.values() for value in state.values()]
    arena.check()
    assert_follows(opt, params, reference)


def test_channels_last_weight_with_contiguous_gradient_and_restored_state(device):
    param = torch.nn.Parameter(torch.randn(4, 3, 2, 5).to(device, memory_format=torch.channels_last))
    reference = oracle(torch.optim.AdamW, [param], lr=0.1)
    new_gradients([param])
    reference.step()
    param.data.copy_(reference.params[0])
    opt = fusestep.AdamW([param])
    with pytest.warns(fusestep.FusestepWarning, match="loses precision"):
        opt.load_state_dict(reference.optimizer.state_dict())
    new_gradients([param])
    assert param.grad.is_contiguous()
    opt.step()
    reference.step()
    assert_follows(opt, [param], reference)
    assert opt.state[param]["exp_avg"].stride() == param.stride()


def test_gradients_that_are_expanded_conjugated_or_negated(device):
    params = [torch.nn.Parameter(randn((6,), dtype, device)) for dtype in (torch.float32, torch.complex64)]
    opt, reference = fusestep.SGD(params, lr=0.1), oracle(torch.optim.SGD, params, lr=0.1)
    real, pair = randn((6,), torch.float32, device), randn((6,), torch.complex64, device)
    for grads in ((real, pair), (real[:1].expand(6), pair.conj()), (real, pair), (torch._neg_view(real), pair)):
        params[0].grad, params[1].grad = grads
        opt.step()
        reference.step()
    assert_follows(opt, params, reference)


def test_views_that_interleave_are_separate_parameters(device):
    whole = torch.zeros(4, 6, device=device)
    params = [torch.nn.Parameter(whole[:, :2]), torch.nn.Parameter(whole[:, 2:])]
    for value, param in enumerate(params, 1):
        param.grad = torch.full(param.shape, float(value), device=device)
    opt = fusestep.SGD(params, lr=1.0, nonfinite="skip")
    opt.step()
    params[0].grad[0, 0] = math.nan
    opt.step()
    assert whole.tolist() == [[-1, -1, -2, -2, -2, -2]] * 4
