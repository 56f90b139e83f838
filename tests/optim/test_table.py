"""Each optimizer on each back end in each dtype, against torch.optim in float64."""

import inspect

import papers
import pytest
import torch
from harness import BACKENDS, assert_follows, bits, new_gradients, oracle, parameters, use_backend

import fusestep

#: The optimizers under test, each with options to try. A new optimizer needs a row here.
TABLE = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.3, 0.6), "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True, "maximize": True, "betas": (0.0, 0.5)}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-3, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.3, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("Lion", {"weight_decay": 0.2, "betas": (0.8137, 0.9291)}),  # round betas make ties with bfloat16 gradients
    ("Adan", {}),
    ("Adan", {"weight_decay": 0.2, "betas": (0.7, 0.4, 0.9), "eps": 1e-3}),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]
table = pytest.mark.parametrize(("name", "options"), TABLE, ids=[f"{n}({','.join(o)})" for n, o in TABLE])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@table
def test_follows_torch(name, options, dtype, device, interpreted):
    if interpreted and dtype != torch.float32 and name not in ("AdamW", "Lion"):
        pytest.skip("loads and stores are the same for every rule")
    params = parameters(device, [(), (0, 3), (33, 7), (2100,)], dtype)
    opt = getattr(fusestep, name)(params, lr=0.01, **options)
    reference = oracle(getattr(papers, name, None) or getattr(torch.optim, name), params, lr=0.01, **options)
    for step in range(6):
        if step == 3:  # the guard comes on for the second half
            opt.max_grad_norm = 2.0
        new_gradients(params)
        opt.step()
        reference.step(opt.max_grad_norm)
        for optimizer in (opt, reference.optimizer):
            optimizer.param_groups[0]["lr"] *= 0.9

    tolerance = 1e-12 if dtype == torch.float64 else 5e-6
    assert_follows(opt, params, reference, tolerance)
    for param, copy in zip(params, reference.params, strict=True):
        assert opt.state[param]["step"] == 6
        for key, expected in reference.optimizer.state[copy].items():
            actual = opt.state[param][key].to("cpu", expected.dtype)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        # The visible weight is within half a unit of the master.
        half_unit = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(
            param.detach().to(opt.master(param).dtype), opt.master(param), rtol=half_unit, atol=3e-8
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if not getattr(b, "values", [b])[0].endswith(("cpu", "torch"))]
)
def test_generated_back_ends_agree_to_the_bit(backend, dtype):
    def run(name):
        with pytest.MonkeyPatch.context() as patch:
            torch.manual_seed(1)
            params = parameters(use_backend(name, patch), [(3,), (9000,)], dtype)
            opt = fusestep.AdamW(params, lr=0.01, max_grad_norm=1.0, loss_scale=3.0)
            for _ in range(4):
                new_gradients(params)
                opt.step()
            return [bits(opt.master(param)) for param in params], bits(opt.grad_norm)

    assert run(backend) == run("cpu")


@pytest.mark.parametrize("name", sorted({name for name, _ in TABLE if hasattr(torch.optim, name)} | {"SparseAdam"}))
def test_takes_the_arguments_and_defaults_of_torch(name):
    ours = list(inspect.signature(getattr(fusestep, name)).parameters.values())
    theirs = list(inspect.signature(getattr(torch.optim, name)).parameters.values())
    described = [[(p.name, p.kind, p.default) for p in side] for side in (ours, theirs)]
    assert set(described[1]) <= set(described[0])
    positional = [
        [entry for entry in side if entry[1] == inspect.Parameter.POSITIONAL_OR_KEYWORD] for side in described
    ]
    assert positional[0] == positional[1]
    params = parameters("cpu")
    group = getattr(fusestep, name)(params).param_groups[0]
    assert getattr(torch.optim, name)(params).defaults.items() <= group.items()


def test_groups_with_their_own_options_and_dtypes_share_one_norm(device):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    params = [parameters(device, [(1500,)], dtype)[0] for dtype in dtypes]
    options = [{"lr": 0.1}, {"amsgrad": True}, {"maximize": True, "weight_decay": 0.0}, {"betas": (0.5, 0.7)}]

    def groups(tensors):
        return [{"params": [p], **own} for p, own in zip(tensors, options, strict=True)] + [{"params": []}]

    opt = fusestep.AdamW(groups(params), lr=0.01, max_grad_norm=0.5)
    reference = oracle(lambda copies: torch.optim.AdamW(groups(copies), lr=0.01), params, max_grad_norm=0.5)
    for _ in range(3):
        new_gradients(params)
        opt.step()
        assert opt.grad_norm.item() == pytest.approx(reference.step().item(), rel=1e-6)
    assert_follows(opt, params, reference)


def test_closure_runs_with_gradients_on_and_its_loss_comes_back(device):
    (param,) = parameters(device, [(4,)])
    start = param.detach().clone()
    opt = fusestep.SGD([param], lr=0.25)

    def closure():
        opt.zero_grad()
        loss = (param**2).sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert opt.step(closure) == (start**2).sum()
    torch.testing.assert_close(param.detach(), start / 2)


def test_options_may_be_tensors(device):
    params = parameters(device)
    lr = torch.tensor(0.1, device=device)
    opt = fusestep.AdamW(params, lr=lr, betas=(torch.tensor(0.5), torch.tensor([0.75], device=device)))
    reference = oracle(torch.optim.AdamW, params, lr=0.1, betas=(0.5, 0.75))
    for rate in (0.125, 0.25):
        lr.fill_(rate)
        reference.optimizer.param_groups[0]["lr"] = rate
        opt.step()
        reference.step()
    assert_follows(opt, params, reference)
