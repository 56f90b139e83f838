"""Behaviour of the CUDA back end that only a real GPU can show."""

import math

import pytest
import torch
from harness import assert_follows, gpu_kernels, new_gradients, no_waiting, oracle, parameters, snapshot

import fusestep

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.bfloat16, torch.float32]], ids=str)
def test_three_launches_however_many_groups(dtypes):
    params = [param for dtype in dtypes for param in parameters("cuda", [(100,)] * 300, dtype)]
    groups = [
        {"params": [p], "lr": 1e-5 * i, "amsgrad": i % 2 == 0, "maximize": i % 3 == 0} for i, p in enumerate(params)
    ]
    opt = fusestep.AdamW(groups, max_grad_norm=1.0, loss_scale="dynamic")
    opt.step()
    new_gradients(params)
    assert gpu_kernels(opt.step) == ["fusestep_measure", "fusestep_decide", "fusestep_update"]


def test_nothing_waits_from_the_first_step_on():
    params = parameters("cuda", dtype=torch.bfloat16)
    params[1].grad = params[1].grad.T.contiguous().T
    opt = fusestep.AdamW(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0, loss_scale="dynamic")
    with no_waiting():
        for _ in range(3):
            opt.step()
            opt.zero_grad()
            opt.scale(params[0].sum()).backward()
            kept = opt.grad_norm, opt.skipped, opt.loss_scale
    assert all(tensor.is_cuda for tensor in kept) and opt.step_count == 3


def test_the_host_may_run_far_ahead_on_a_side_stream():
    params = parameters("cuda")
    grads = [[torch.randn_like(param) for param in params] for _ in range(100)]
    opt = fusestep.AdamW(params, max_grad_norm=1.0)
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0)
    opt.step()
    reference.step()

    def steps(optimizer, step):
        for index, batch in enumerate(grads):
            optimizer.param_groups[0]["lr"] = 1e-3 * (index % 7)
            for param, grad in zip(params, batch, strict=True):
                param.grad = grad * 2  # made on the current stream, behind the sleep
            step()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        steps(opt, opt.step)
    side.synchronize()
    steps(reference.optimizer, reference.step)
    assert_follows(opt, params, reference, 2e-5)


def test_a_tensor_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    size = 2**31 + 4099
    param = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.full_like(param, 0.5)
    param.grad[2**31 - 1 :] = -256.0
    opt = fusestep.AdamW([param], lr=0.25, weight_decay=0.0, max_grad_norm=math.inf)
    opt.step()
    assert opt.grad_norm.item() == pytest.approx(math.sqrt(0.25 * (2**31 - 1) + 65536 * 4100), rel=1e-6)
    assert [x.item() for x in param[: 2**31 - 1].aminmax()] == [0.75, 0.75]
    assert [x.item() for x in param[2**31 - 1 :].aminmax()] == [1.25, 1.25]
    del param, opt
    torch.cuda.empty_cache()


def test_cpu_and_gpu_share_one_norm_and_one_skip_flag():
    params = [*parameters("cpu"), *parameters("cuda", dtype=torch.bfloat16)]
    opt = fusestep.AdamW(params, lr=0.1, max_grad_norm=1.0, loss_scale="dynamic")
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0, lr=0.1)
    for spoiled in (0, -1):
        scale = opt.loss_scale.item()
        new_gradients(params, scale)
        opt.step()
        for param in params:
            param.grad /= scale
        assert opt.grad_norm.item() == pytest.approx(reference.step().item(), rel=1e-6)
        before = snapshot(opt)
        params[spoiled].grad[0] = math.nan
        opt.step()
        assert opt.skipped and snapshot(opt) == before and opt.loss_scale == scale / 2
    assert_follows(opt, params, reference)


def test_state_follows_a_model_to_the_gpu_and_back():
    model = torch.nn.Linear(5, 4, dtype=torch.bfloat16)
    params = list(model.parameters())
    opt = fusestep.AdamW(params, lr=0.1, max_grad_norm=1.0)
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0, lr=0.1)
    for device in ("cpu", "cuda", "cpu", "cuda"):
        model.to(device)
        new_gradients(params)
        opt.step()
        reference.step()
    assert_follows(opt, params, reference)
    assert opt.step_count == 4


def test_a_gradient_on_another_device_is_refused():
    params = parameters("cuda")
    opt = fusestep.AdamW(params)
    opt.step()
    params[0].grad.data = params[0].grad.cpu()
    with pytest.raises(fusestep.DeviceMismatch):
        opt.step()


def test_a_step_can_be_part_of_a_cuda_graph():
    params = parameters("cuda")
    lr = torch.tensor(0.125, device="cuda")
    opt = fusestep.AdamW(params, lr=lr, max_grad_norm=1.0, capturable=True)
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0, lr=0.125)
    opt.step()
    reference.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        opt.step()
    for rate in (0.25, 0.5):
        lr.fill_(rate)
        reference.optimizer.param_groups[0]["lr"] = rate
        for param in params:
            param.grad.normal_()
        graph.replay()
        reference.step()
    assert_follows(opt, params, reference)
    assert opt.step_count == 3


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_step_inside_a_capture_is_refused():
    params = parameters("cuda")
    opt = fusestep.AdamW(params)
    with pytest.raises(fusestep.RecordingError, match="one step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()
    assert len(opt.state) == 0
    opt.step()
    assert opt.step_count == 1
