"""Muon against torch's, and against the same polynomials on float64 singular values."""

import copy
import inspect
import itertools
import math
import pickle
import random

import papers
import pytest
import torch
from harness import (
    HAS_OLD_INTERPRETER,
    bits,
    gpu_kernels,
    needs_triton,
    new_gradients,
    no_waiting,
    on_real_devices,
    parameters,
    python,
    snapshot,
)
from torch import nn

import fusestep
from fusestep._llvm import jit
from fusestep.backends.matrix import workspace
from fusestep.backends.matrix.task import Task
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.cli.bench.workloads import WORKLOADS
from fusestep.rules.orthogonalization import JORDAN, POLAR_EXPRESS, Orthogonalization

SHAPES = [(8, 8), (24, 9), (9, 24), (9, 24), (16, 256), (256, 16)]
LARGE = [(256, 256), (336, 264), (259, 401), (264, 336), (257, 263)]


def exact(matrix, steps=(JORDAN,) * 5, eps=1e-7):
    left, values, right = torch.linalg.svd(matrix.detach().cpu().double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=eps)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


def results(grads, **options):
    """Return each gradient as Muon orthogonalises it, times the gain."""
    params = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    opt = fusestep.Muon(params, lr=1.0, momentum=0.0, **options)
    opt.step()
    return [-opt.master(param).cpu().double() for param in params]


def read_options(**keywords):
    return Orthogonalization.read(fusestep.rules.orthogonalize.__kwdefaults__ | keywords)


def gain(rows, columns):
    return math.sqrt(max(1, rows / columns))


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_arguments_and_defaults_are_torchs():
    ours, theirs = (inspect.signature(library.Muon).parameters.values() for library in (fusestep, torch.optim))
    assert [(p.name, p.default) for p in ours][: len(theirs)] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.5, "ns_steps": 4},
        {"ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 7, "eps": 100.0},
        {"ns_steps": 0},
    ],
    ids=str,
)
def test_it_follows_torch(device, options):
    params = parameters(device, SHAPES)
    copies = [param.detach().cpu().clone().requires_grad_() for param in params]
    start = [param.detach().clone() for param in copies]
    ours, theirs = fusestep.Muon(params, lr=0.02, **options), torch.optim.Muon(copies, lr=0.02, **options)
    for _ in range(3):
        new_gradients(params)
        for param, other in zip(params, copies, strict=True):
            other.grad = param.grad.cpu().clone()
        ours.step()
        theirs.step()
    for param, other, first in zip(params, copies, start, strict=True):
        assert error(param.detach().cpu() - first, other.detach() - first) < 0.05
        torch.testing.assert_close(ours.state[param]["momentum_buffer"].cpu(), theirs.state[other]["momentum_buffer"])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 0.015), (torch.bfloat16, 0.1), (torch.float32, 5e-5)], ids=str
)
def test_each_precision_follows_float64(device, dtype, tolerance):
    grads = [torch.randn(shape).to(device) for shape in SHAPES[1:]]
    for grad, result in zip(grads, results(grads, ns_dtype=dtype), strict=True):
        assert error(result, exact(grad) * gain(*grad.shape)) < tolerance


@pytest.mark.parametrize(("count", "shapes"), [(2, LARGE[:3]), (5, LARGE[3:])])
def test_large_matrices_with_ragged_tiles_and_odd_rows(device, interpreted, count, shapes):
    if interpreted and HAS_OLD_INTERPRETER:
        pytest.skip("needs Triton 3.6")
    grads = [torch.randn(shape).to(device) for shape in (LARGE * 3 if device.type == "cuda" else shapes)]
    for grad, result in zip(grads, results(grads, ns_steps=count), strict=True):
        assert error(result, exact(grad, [JORDAN] * count) * gain(*grad.shape)) < 0.03


def test_a_cpu_takes_bfloat16_only_with_instructions_for_it(own_precision, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    for features, dtype in (
        ("+avx2,+amx-bf16", torch.bfloat16),
        ("+avx512bf16,-amx-bf16", torch.bfloat16),
        ("+avx512f,-avx512bf16,-amx-bf16", torch.float32),
    ):
        monkeypatch.setattr(jit, "host", lambda features=features: jit.Target("x86_64", "any", features))
        assert own_precision(torch.device("cpu")).dtype == dtype


def test_float64_parameters_iterate_in_float64(device):
    grads = [torch.randn(shape, dtype=torch.float64).to(device) for shape in SHAPES]
    for grad, result in zip(grads, results(grads, ns_coefficients="polar_express", ns_steps=10), strict=True):
        assert error(result, exact(grad, POLAR_EXPRESS + POLAR_EXPRESS[-1:] * 2) * gain(*grad.shape)) < 1e-10
        assert (torch.linalg.svdvals(result) / gain(*grad.shape) - 1).abs().max() < 1e-9


def hard_gradients(rows, columns):
    side = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(size, side))[0] for size in (rows, columns))
    noise, spike = torch.randn(rows, columns), torch.zeros(rows, columns)
    spike[-1, 0] = 3.0
    return {
        "rank one": left[:, :1] @ right[:, :1].T,
        "constant": torch.ones(rows, columns),
        "one element": spike,
        **{f"condition 1e{n}": left * torch.logspace(0, -n, side) @ right.T for n in (3, 8)},
        "uneven rows": noise * torch.logspace(0, -5, rows)[:, None],
        "huge": noise * 1e30,
        "largest": noise.sign() * torch.finfo(torch.float32).max,
        "tiny": noise * 1e-30,
        "zero": torch.zeros(rows, columns),
    }


def check_hard_gradients(shape, device, coefficients):
    steps = POLAR_EXPRESS[:5] if coefficients == "polar_express" else [JORDAN] * 5
    cases = hard_gradients(*shape)
    found = results([grad.to(device) for grad in cases.values()], ns_coefficients=coefficients, eps=0.0)
    bound = float(exact(torch.linspace(0, 1, 10001)[:, None, None], steps, eps=1.0).max())
    for (name, grad), result in zip(cases.items(), found, strict=True):
        assert result.isfinite().all(), name
        top = float(torch.linalg.matrix_norm(result, 2)) / gain(*shape)
        assert top == 0 if name == "zero" else 0.6 < top < bound * 1.02, name
        if name in ("huge", "largest", "tiny"):
            assert error(result, exact(grad, steps, eps=0.0) * gain(*shape)) < 0.2, name


@pytest.mark.parametrize("coefficients", [JORDAN, "polar_express"], ids=["jordan", "polar"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 37), (37, 1), (12, 20), (32, 256)], ids=str)
def test_hard_gradients_give_bounded_updates(device, shape, coefficients):
    check_hard_gradients(shape, device, coefficients)


@pytest.mark.gpu
@pytest.mark.parametrize("coefficients", [JORDAN, "polar_express"], ids=["jordan", "polar"])
@pytest.mark.parametrize("shape", [(512, 512), (256, 1024), (1365, 512)], ids=str)
def test_hard_gradients_in_the_symmetric_kernel(shape, coefficients):
    check_hard_gradients(shape, "cuda", coefficients)


def test_a_gradient_below_eps_is_not_magnified(device):
    grad = torch.randn(6, 9) * 1e-8
    for mode, divisor in (("clamp", 1e-6), ("root", 1e-3)):
        (result,) = results([grad.to(device)], eps=1e-6, eps_mode=mode)
        assert error(result, exact(grad, eps=divisor)) < 0.05


@pytest.mark.parametrize("ranks", ["flatten", "batch"])
def test_any_layout_of_any_rank(device, ranks):
    shapes = [(6, 10), (3, 6, 10), (2, 3, 1, 5), (4, 2, 3, 5)]
    orders = [(s, o) for s in shapes for o in random.Random(0).sample(list(itertools.permutations(range(len(s)))), 2)]
    orders += [(shapes[1], order) for order in itertools.permutations(range(3))]
    grads = [torch.empty_permuted(shape, order).normal_().to(device) for shape, order in orders]
    for grad, result in zip(grads, results(grads, other_ranks=ranks, adjust_lr_fn="match_rms_adamw"), strict=True):
        matrices = grad.flatten(1) if ranks == "flatten" else grad
        expected = exact(matrices) * 0.2 * math.sqrt(max(matrices.shape[-2:]))
        assert error(result, expected.reshape(grad.shape)) < 0.06


def test_gaps_and_empty_tensors(device):
    whole = torch.zeros(7, 20, device=device)
    params = [nn.Parameter(whole[:, ::2]), nn.Parameter(torch.zeros(0, 4, device=device))]
    params[0].grad, params[1].grad = torch.randn(10, 7).to(device).T, torch.zeros_like(params[1])
    fusestep.Muon(params, lr=1.0, max_grad_norm=1.0).step()
    assert error(-whole[:, ::2].cpu(), exact(params[0].grad)) < 0.03 and not whole[:, 1::2].any()


def test_a_small_workspace_takes_more_rounds(device, monkeypatch):
    monkeypatch.setattr(workspace, "_MAX_BUDGET", 6000)
    grads = [torch.randn(shape).to(device) for shape in [(8, 24)] * 7 + [(9, 8, 16)] * 2]
    for grad, result in zip(grads, results(grads, other_ranks="batch"), strict=True):
        assert error(result, exact(grad)) < 0.04


def test_the_workspace_of_llama_is_under_a_tenth_of_its_state():
    shapes = sorted(shape for shape in WORKLOADS["llama"].shapes[1:-1] if len(shape) == 2)
    tasks = [Task.of(read_options(), shape, (shape[1], 1), torch.float16) for shape in shapes]
    elements = sum(map(math.prod, shapes))
    limit = workspace.budget(elements, torch.device("cuda"))
    memory = workspace.LocalWorkspace(tasks, MatrixOps(torch.float16), torch.device("meta"), limit).buffer
    assert len(shapes) == 154 and memory.nbytes < 0.1 * 4 * elements


def test_gradients_that_come_and_go(device):
    """Each step gives the same bits as a new optimizer that loaded the state."""
    params, draw = parameters(device, [(8, 12)] * 4 + [(5, 5)]), random.Random(0)
    opt = fusestep.Muon(params, lr=0.1, max_grad_norm=1.0)
    for _ in range(6):
        twins = [nn.Parameter(param.detach().clone()) for param in params]
        other = fusestep.Muon(twins, max_grad_norm=1.0)
        other.load_state_dict(opt.state_dict())
        before = list(map(bits, params))
        for param, twin in zip(params, twins, strict=True):
            twin.grad = param.grad
        opt.step()
        other.step()
        assert snapshot(opt) == snapshot(other)
        assert [bits(p) == old for p, old in zip(params, before, strict=True)] == [p.grad is None for p in params]
        new_gradients(params)
        for param in draw.sample(params, 2):
            param.grad = None


def test_one_norm_one_skip_and_masters(device):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.Linear(16, 9)).to(device, torch.bfloat16)
    wide = copy.deepcopy(model).float()
    params = list(model.parameters())
    opt = fusestep.Muon.for_model(model, lr=1e-4, max_grad_norm=0.5, loss_scale=4.0, maximize=True)
    plain = fusestep.Muon.for_model(wide, lr=1e-4)
    for spoiled in (1, 0, None, 1, None):
        new_gradients(params)
        if spoiled is not None:
            params[spoiled].grad[0, 0] = math.nan
            weights, state = list(map(bits, params)), copy.deepcopy(opt.state_dict()["state"])
            opt.step()
            assert opt.skipped and list(map(bits, params)) == weights
            torch.testing.assert_close(opt.state_dict()["state"], state, rtol=0, atol=0)
            continue
        for param, other in zip(params, wide.parameters(), strict=True):
            other.grad = param.grad.float() / -4
        norm = nn.utils.clip_grad_norm_(wide.parameters(), 0.5)
        opt.step()
        plain.step()
        assert float(opt.grad_norm) == pytest.approx(float(norm), rel=1e-5)
    assert opt.step_count == 2 and {int(entry["step"]) for entry in opt.state.values()} == {2}
    for param, other in zip(params, wide.parameters(), strict=True):
        torch.testing.assert_close(opt.master(param), other.detach(), rtol=0, atol=2e-6)


def test_without_nesterov_the_momentum_stays_intact(device):
    (param,) = parameters(device, [(6, 9)], torch.bfloat16)
    opt = fusestep.Muon([param], nesterov=False, momentum=0.5)
    opt.step()
    assert torch.equal(opt.state[param]["momentum_buffer"], param.grad.float() / 2)


def test_options_may_change_between_steps(device):
    (param,) = parameters(device, [(6, 9)])
    opt = fusestep.Muon([param], momentum=0.0, weight_decay=0.0)
    for lr, count in ((0.5, 5), (0.25, 5), (0.25, 1)):
        opt.param_groups[0].update(lr=lr, ns_steps=count)
        before = param.detach().clone()
        with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
            opt.step()
        assert error((before - param.detach()).cpu() / lr, exact(param.grad, [JORDAN] * count)) < 0.04


@pytest.mark.parametrize(
    ("option", "values"),
    {
        "lr": [-1.0, math.nan],
        "weight_decay": [-0.1],
        "momentum": [-0.1, 1.0],
        "nesterov": ["yes"],
        "eps": [-1e-7, math.nan, math.inf, None],
        "ns_steps": [-1, 100, 2.5, True],
        "ns_coefficients": [(1.0, 2.0), (), None, "polar", (1.0, math.nan, 0.0), [(3.0, 1.0)], (3.4, 4.7, 2.0)],
        "adjust_lr_fn": ["rms", [1]],
        "ns_dtype": [torch.int8, "half precision"],
        "eps_mode": [None],
        "other_ranks": [True],
    }.items(),
)
def test_a_bad_option_is_refused_by_name(option, values):
    params = parameters("cpu", [(3, 4)])
    for value in values:
        with pytest.raises(fusestep.InvalidOption, match=option) as caught:
            fusestep.Muon(params, **{option: value})
        assert caught.value.option == option
        opt = fusestep.Muon(params)
        before = snapshot(opt)
        opt.param_groups[0][option] = value
        with pytest.raises(fusestep.InvalidOption, match=option):
            opt.step()
        assert snapshot(opt) == before


def test_coefficients_need_a_margin_for_rounding():
    tight = [(a * 1.01, b * 1.01**3, c * 1.01**5) for a, b, c in POLAR_EXPRESS[:5]]
    with pytest.raises(fusestep.InvalidOption, match="rounding"):
        results([torch.ones(4, 4)], ns_coefficients=tight)
    assert results([torch.ones(4, 4)], ns_coefficients=tight, ns_dtype=torch.float32)[0].isfinite().all()


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_polar_express_survives_rounding_at_its_upper_end(place, dtype, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    grads = torch.randn(40, 16, 1) @ torch.randn(40, 1, 256)
    grads[0, 1:] = 0
    (result,) = results([grads.to(place)], ns_coefficients="polar_express", ns_dtype=dtype, other_ranks="batch")
    assert torch.linalg.matrix_norm(result, 2).max() < 1.2


def test_a_large_stack_of_experts_takes_little_workspace_beyond_its_own_copy():
    task = Task.of(read_options(other_ranks="batch"), (128, 2880, 5760), (2880 * 5760, 5760, 1), torch.half)
    memory = workspace.LocalWorkspace([task], MatrixOps(torch.half), torch.device("meta"), 1 << 30).buffer
    assert memory.nbytes <= 2 * task.geometry.size + (1 << 29)


def test_saved_options_that_do_not_suit_the_parameters_are_refused():
    opt = fusestep.Muon(parameters("cpu", [(4, 8, 8)]), other_ranks="flatten")
    with pytest.raises(fusestep.InvalidTensor, match="saved options"):
        opt.load_state_dict(fusestep.Muon(parameters("cpu", [(8, 8)])).state_dict())
    assert opt.param_groups[0]["other_ranks"] == "flatten"


def test_what_is_no_matrix_is_refused_by_name():
    with pytest.raises(ValueError, match="for_model") as caught:
        fusestep.Muon(nn.Conv2d(2, 3, 2).named_parameters())
    assert caught.value.parameters == ("weight", "bias")
    with pytest.raises(fusestep.InvalidTensor, match="complex"):
        fusestep.Muon(parameters("cpu", [(3, 4)], torch.complex64))
    opt = fusestep.Muon(parameters("cpu", [(3, 4)]), other_ranks="flatten")
    with pytest.raises(fusestep.InvalidTensor, match=r"\(5,\)"):
        opt.add_param_group({"params": parameters("cpu", [(5,)])})
    assert len(opt.param_groups) == 1


def test_state_goes_to_torch_and_back():
    params = parameters("cpu", [(6, 9)])
    theirs, ours = torch.optim.Muon(params, lr=0.3, ns_steps=3), fusestep.Muon(params, ns_dtype=torch.float32)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["ns_steps"] == 3 and ours.param_groups[0]["ns_dtype"] == torch.float32
    saved = ours.torch_state_dict()
    torch.testing.assert_close(saved["state"], theirs.state_dict()["state"], rtol=0, atol=0)
    for opt in (ours, pickle.loads(pickle.dumps(ours))):
        opt.step()
        theirs.load_state_dict(opt.state_dict())
    theirs.step()
    with pytest.raises(fusestep.GroupMismatch, match="ns_steps"):
        ours.load_state_dict(torch.optim.SGD(params, momentum=0.9).state_dict())


@on_real_devices
def test_a_captured_step_is_the_eager_one(place):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 8), nn.Linear(8, 8), nn.Linear(8, 2))
        opt = fusestep.Muon.for_model(model.to(place), max_grad_norm=1.0)

        def step(x, short):
            (model[:3] if short else model)(x).square().mean().backward()
            opt.step()
            opt.zero_grad()

        step = wrap(model, opt)(step)
        for index in range(16):
            opt.learning_rate = 0.01 / (1 + index)
            opt.param_groups[0]["ns_steps"] = 5 if index < 13 else 3
            step(torch.randn(4, 256, device=place), index % 3 == 2)
        return snapshot(opt), step

    state, step = train(lambda *parts: fusestep.capture(*parts, strict=True))
    assert step.stats.replays >= 8 and state == train(lambda *parts: lambda step: step)[0]


@pytest.mark.gpu
def test_nothing_waits_and_equal_shapes_share_their_launches():
    params = parameters("cuda", [(256, 1024)] * 6, torch.bfloat16)
    opt = fusestep.Muon(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1.0)
    with no_waiting():
        opt.step()
        opt.step()
    kernels = gpu_kernels(opt.step)
    assert kernels.count("fusestep_symmetric") == 16 and kernels.count("fusestep_update") == 2


COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from fusestep.backends.cuda import matrix_kernels as kernels

def descriptor(*block):
    return f"tensordesc<fp16[1, {block[0]}, {block[1]}]>"

factor, tile = descriptor(kernels.TILE, kernels.DEPTH), descriptor(kernels.TILE, kernels.TILE)
signature = dict(left=factor, right=factor, addend=tile, target=tile, tiles="i32", length="i32", a="fp32", b="fp32")
signature |= dict(c="fp32", transposed="constexpr", adds="constexpr")
source = triton.compiler.ASTSource(kernels.fusestep_symmetric, signature, dict(transposed=False, adds=True))
for capability in (90, 100, 120):
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=kernels.PRODUCT_OPTIONS)
    print(built.metadata.shared, "cp.async.bulk.tensor" in built.asm["ptx"])
"""


@needs_triton
def test_the_symmetric_kernel_builds_and_fits_wherever_it_is_chosen(tmp_path):
    lines = [line.split() for line in python(COMPILE, TRITON_CACHE_DIR=str(tmp_path)).splitlines()]
    for (shared, copies_tiles), kibibytes in zip(lines, (113, 227, 99), strict=True):
        assert int(shared) <= kibibytes * 1024 and copies_tiles == "True"


@pytest.mark.parametrize("cautious", [False, True])
@pytest.mark.parametrize("other_ranks", ["flatten", "batch"])
def test_normuon_follows_its_paper(other_ranks, cautious, device):
    params = parameters(device, [(24, 9), (9, 24), (24, 9), (6, 4, 3, 3), (0, 4)])
    params[2].data = params[2].data.T.contiguous().T
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    shapes = [(len(p), -1) if p.ndim > 2 and other_ranks == "flatten" else p.shape for p in params[:-1]]
    copies = [nn.Parameter(p.detach().cpu().double().reshape(shape)) for p, shape in zip(params, shapes, strict=False)]
    shared = {"lr": 0.1, "beta2": 0.8, "cautious": cautious}
    opt = fusestep.NorMuon(params, ns_dtype=torch.float32, other_ranks=other_ranks, **shared)
    reference = papers.NorMuon(copies, exact, **shared)
    for _ in range(3):
        new_gradients(params)
        for param, twin in zip(params, copies, strict=False):
            twin.grad = param.grad.cpu().double().reshape(twin.shape)
        opt.step()
        reference.step()
    for param, twin in zip(params, copies, strict=False):
        torch.testing.assert_close(param.detach().cpu().double().reshape(twin.shape), twin.detach(), rtol=0, atol=1e-4)
    assert opt.state[params[-1]]["step"] == 3


@on_real_devices
def test_cautious_muon_moves_only_where_the_gradient_agrees(place):
    grad = torch.randn(24, 40, device=place)
    (plain,), (cautious,) = results([grad]), results([grad], cautious=True)
    agrees = plain * grad.cpu() > 0
    assert 0.5 < agrees.double().mean() < 1
    torch.testing.assert_close(cautious, plain * agrees / agrees.double().mean(), rtol=1e-6, atol=1e-7)


@on_real_devices
def test_normuon_for_a_model_resumes_exactly_with_narrow_state(place, narrow_small_tensors):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(9, 40), nn.Linear(40, 3))
        model = model.to(place, torch.bfloat16)
        return list(model.parameters()), fusestep.NorMuon.for_model(model, state_dtype=torch.int8, max_grad_norm=1.0)

    def train(params, opt):
        torch.manual_seed(1)
        for scale in (1, math.nan, 1):
            new_gradients(params, scale)
            opt.step()
        return snapshot(opt)

    (params, opt), (resumed, other) = build(), build()
    train(params, opt)
    other.load_state_dict(opt.state_dict())
    for param, twin in zip(params, resumed, strict=True):
        twin.data.copy_(param)
    assert train(params, opt) == train(resumed, other) and "NorMuon (flatten)" in opt.explain()
    assert opt.state[params[2]]["second_momentum_buffer"].shape == (8, 1, 1, 1)


def test_orthogonalize_works_on_ordinary_tensors():
    for shape in ((5, 9), (9, 5)):
        matrix = torch.randn(shape, dtype=torch.float64)
        torch.testing.assert_close(fusestep.rules.orthogonalize(matrix), exact(matrix))
