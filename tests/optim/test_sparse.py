"""Sparse gradients: under the same guard as dense ones, and for a lazy rule only in the rows that they have."""

import math

import pytest
import torch
from harness import (
    assert_follows,
    bits,
    new_gradients,
    no_waiting,
    on_real_devices,
    parameters,
    randn,
    snapshot,
    twins,
    wide,
)
from torch import nn

import fusestep
from fusestep.optim.step import sparse_rows


def give_rows(param, count=9, seed=None):
    """Give an uncoalesced gradient, with repeated rows and with zeros of both signs."""
    if seed is not None:
        torch.manual_seed(seed)
    rows = torch.randint(len(param), (1, count)).repeat(1, 2)[:, : count + count // 2]
    values = (randn((rows.shape[1], *param.shape[1:]), param.dtype, "cpu") * 4).mul(2)
    values = values if values.is_complex() else values.round() / 8  # so that their sums are exact in any dtype
    param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True).to(param.device)


class Reference:
    """torch's optimizers on float64 copies, clipped by the norm of the dense gradients."""

    def __init__(self, params, *builds, dense=False):
        self.originals, self.dense = params, dense
        self.params = [p.detach().to("cpu", wide(p.dtype), copy=True).requires_grad_() for p in params]
        self.optimizers = [build([param]) for build, param in zip(builds, self.params, strict=True)]

    def step(self, limit):
        grads = [None if p.grad is None else p.grad.to("cpu", wide(p.dtype)) for p in self.originals]
        norm = math.hypot(*(grad.to_dense().norm().item() for grad in grads if grad is not None))
        for param, grad, opt in zip(self.params, grads, self.optimizers, strict=True):
            param.grad = (
                None if grad is None else (grad.to_dense() if self.dense else grad) * min(1, limit / (norm + 1e-6))
            )
            opt.step()
        return norm


def follow(opt, params, reference, steps=4, give=give_rows, tolerance=5e-6):
    for step in range(steps):
        give(params[0])
        new_gradients(params[1:])
        params[0].grad = None if step == 2 else params[0].grad
        before = params[0].grad is not None and bits(params[0].grad._values())
        opt.step()
        if step != 2 or params[1:]:
            assert opt.grad_norm.item() == pytest.approx(reference.step(3.0), rel=1e-6)
        assert before is False or bits(params[0].grad._values()) == before
    assert_follows(opt, params, reference, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_lazy_table_and_dense_layers_share_the_norm_and_the_skip(dtype, device):
    params = parameters(device, [(100, 6), (7, 5)], dtype)
    groups = [{"params": params[:1], "rule": fusestep.rules.sparse_adam}, {"params": params[1:]}]
    opt = fusestep.AdamW(groups, lr=0.1, max_grad_norm=3.0)
    follow(
        opt,
        params,
        Reference(params, *(lambda p, c=c: c(p, lr=0.1) for c in (torch.optim.SparseAdam, torch.optim.AdamW))),
    )
    assert "up to 64 rows at a time" in opt.explain()
    before = snapshot(opt)
    for param in params:
        give_rows(params[0]), new_gradients(params[1:])
        (param.grad._values() if param.grad.is_sparse else param.grad)[0, 0] = math.nan
        opt.step()
        assert opt.skipped and snapshot(opt) == before


#: The optimizer, its options, whether it goes row by row, and whether torch's takes the sparse gradient.
CASES = [
    ("SparseAdam", {"betas": (0.5, 0.7), "eps": 0.01, "maximize": True}, True, True),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}, True, True),
    ("Adagrad", {"weight_decay": 0.1}, False, False),
    ("SGD", {}, True, True),
    ("SGD", {"momentum": 0.9, "dampening": 0.1}, False, True),
    ("AdamW", {}, False, False),
    ("Adafactor", {"eps": (1e-7, 1e-3)}, False, False),
]


@on_real_devices
@pytest.mark.parametrize(("name", "options", "by_rows", "takes_sparse"), CASES)
def test_each_rule_follows_torch(name, options, by_rows, takes_sparse, place):
    params = parameters(place, [(100, 6)], torch.float64)
    opt = getattr(fusestep, name)(params, lr=0.1, max_grad_norm=3.0, **options)
    reference = Reference(params, lambda p: getattr(torch.optim, name)(p, lr=0.1, **options), dense=not takes_sparse)
    follow(opt, params, reference, tolerance=1e-11)
    assert ("rows at a time" if by_rows else "made dense") in opt.explain() and "strides" not in opt.explain()
    opt.load_state_dict(reference.optimizers[0].state_dict())
    follow(opt, params, reference, 2, tolerance=1e-11)
    reference.optimizers[0].load_state_dict(opt.torch_state_dict())
    follow(opt, params, reference, 2, tolerance=1e-11)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((40, 300), torch.float64), ((40,), torch.float16), ((40, 2, 32), torch.float32)]
)
def test_long_runs_of_one_row_and_wide_rows_on_every_back_end(shape, dtype, device, narrow_small_tensors):
    def give(param):
        rows = torch.tensor([[39, 0, *[7] * 16, 3, *[5] * 9, 39, 0]])
        values = torch.randint(-2, 3, (30, *shape[1:])).to(dtype) * torch.tensor(-0.0 if len(shape) == 1 else 1.0)
        param.grad = torch.sparse_coo_tensor(rows, values.to(dtype), shape, check_invariants=True).to(device)

    params, packed = parameters(device, [shape], dtype), len(shape) == 3
    opt = fusestep.SparseAdam(params, lr=0.1, max_grad_norm=3.0, state_dtype=torch.int8 if packed else torch.float32)
    reference = Reference(params, lambda p: torch.optim.SparseAdam(p, lr=0.1))
    give_rows(params[0], 26), opt.step(), reference.step(3.0)
    follow(opt, params, reference, 1, give, 0.03 if packed else 5e-6)


@pytest.mark.gpu
def test_a_lazy_step_does_not_wait_and_has_the_same_bits_with_either_sort(monkeypatch):
    results = []
    for few_indices in (0, 20_480):
        monkeypatch.setattr("fusestep.backends.cuda.row_kernels._FEW_INDICES", few_indices)
        torch.manual_seed(0)
        table = nn.Embedding(100_000, 48, sparse=True, device="cuda")
        opt, reference = (
            fusestep.SparseAdam(table.parameters(), max_grad_norm=3.0),
            Reference([table.weight], torch.optim.SparseAdam),
        )
        for _ in range(3):
            opt.zero_grad()
            table((torch.rand(20_000, device="cuda") ** 8 * 99_999).long()).sin().sum().backward()
            with no_waiting():
                opt.step()
            reference.step(3.0)
        assert_follows(opt, [table.weight], reference)
        results.append(snapshot(opt))
    assert results[0] == results[1]


def give_elements(param):
    indices = torch.stack([torch.randint(size, (30,)) for size in param.shape])
    param.grad = torch.sparse_coo_tensor(indices, torch.randn(30).round(), param.shape, check_invariants=True).to(
        param.device
    )


WAYS = {
    "a vector": ((100,), {}, give_rows, True),
    "three axes, transposed": ((100, 3, 2), {}, give_rows, True),
    "no rows": ((100, 6), {}, lambda param: give_rows(param, 0), True),
    "all rows": ((5, 6), {}, lambda param: give_rows(param, 50), True),
    "each tensor clipped": ((100, 6), {"max_tensor_norm": 9.0}, give_rows, True),
    "elements": ((20, 6), {}, give_elements, False),
    "an average": ((100, 6), {"ema_decay": 0.9}, give_rows, False),
    "offloaded": ((100, 6), {"offload": "state"}, give_rows, False),
}


@on_real_devices
@pytest.mark.parametrize("name", WAYS)
def test_absent_rows_are_left_alone_however_the_table_is_updated(name, place, small_rounds):
    shape, options, give, by_rows = WAYS[name]
    params = parameters(place, [shape])
    if len(shape) == 3:
        params[0].data = params[0].data.transpose(0, 2).contiguous().transpose(0, 2)
    opt = fusestep.SparseAdam(params, lr=0.1, max_grad_norm=3.0, **options)
    follow(opt, params, Reference(params, lambda p: torch.optim.SparseAdam(p, lr=0.1)), give=give)
    assert ("rows at a time" in opt.explain()) == by_rows


@on_real_devices
@pytest.mark.parametrize("plan", [{"in_backward": True}, {"offload": "all"}], ids=str)
def test_gradients_that_are_taken_in_backward_and_accumulated(plan, place, small_rounds):
    results = []
    for options in ({}, plan):
        torch.manual_seed(0)
        table = nn.Embedding(300, 4, sparse=True).to(place)
        opt = fusestep.SparseAdam(table.parameters(), lr=0.1, **options)
        for step in range(3):
            with opt.accumulating():
                table(torch.tensor([1, step, 7], device=place)).sum().backward()
            (table(torch.tensor([step + 4, 7], device=place)) * -0.0).sum().backward()
            opt.step(), opt.zero_grad()
        results.append(snapshot(opt))
    assert results[0] == results[1]


@on_real_devices
@pytest.mark.parametrize("width", [64, 50])
def test_8_bit_state_stays_near_and_resumes_with_every_bit(width, place):
    def run(opt, param, seeds):
        for seed in seeds:
            give_rows(param, 200 if seed == 0 else 30, seed)
            opt.step()
        return opt

    (start,) = parameters(place, [(400, width)], torch.bfloat16)
    exact, narrow = twins([start, start])
    options = {"lr": 0.01, "max_grad_norm": 3.0}
    reference = run(fusestep.SparseAdam([exact], **options), exact, range(5))
    opt = run(fusestep.SparseAdam([narrow], state_dtype=torch.int8, **options), narrow, range(3))
    (resumed,) = twins([narrow])
    (other := fusestep.SparseAdam([resumed], state_dtype=torch.int8, **options)).load_state_dict(opt.state_dict())
    assert snapshot(run(opt, narrow, [3, 4])) == snapshot(run(other, resumed, [3, 4]))
    ours, expected = opt.master(narrow) - start, reference.master(exact) - start
    assert 0 < (ours - expected).norm() < 0.05 * expected.norm() and not ours[(expected == 0).all(1)].any()
    assert ("rows at a time" in opt.explain()) == (width == 64)


def test_buffers_follow_the_number_of_rows_and_the_options(monkeypatch):
    monkeypatch.setattr(sparse_rows, "_SMALL", 0)
    params = parameters("cpu", [(5000, 2), (3,)])
    opt = fusestep.SGD(params, lr=0.1, max_grad_norm=3.0)
    reference = Reference(params, *[lambda p: torch.optim.SGD(p, lr=0.1)] * 2, dense=True)
    for count, steps, capacity in [(9, 1, "64"), (1000, 1, "1,536"), (9, 2, "1,536"), (9, 20, "64")]:
        follow(opt, params, reference, steps, lambda param, count=count: give_rows(param, count))
        assert f"up to {capacity} rows" in opt.explain()
    opt.param_groups[0]["weight_decay"] = 0.1
    for each in reference.optimizers:
        each.param_groups[0]["weight_decay"] = 0.1
    follow(opt, params, reference, 1)
    new_gradients(params), opt.step(), reference.step(3.0)
    assert_follows(opt, params, reference)


def test_many_small_terms_of_one_row_add_up_in_bfloat16():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2, dtype=torch.bfloat16), freeze=False, sparse=True)
    table(torch.ones(1024, dtype=torch.long)).sum().backward()
    fusestep.SGD(table.parameters(), lr=1.0).step()
    assert table.weight.tolist() == [[0, 0], [-1024, -1024], [0, 0]]


def test_complex_rows():
    (param,) = parameters("cpu", [(30, 2)], torch.complex64)
    give_rows(param)
    expected = param.detach() - param.grad.to_dense()
    fusestep.SGD([param], lr=1.0).step()
    torch.testing.assert_close(param.detach(), expected)


@on_real_devices
def test_a_grad_scaler_and_an_error_that_names_the_table(place):
    table, scaler = nn.Embedding(9, 2, sparse=True).to(place), torch.amp.GradScaler(place)
    opt, start = fusestep.SGD(table.named_parameters(), lr=1.0, nonfinite="raise"), table.weight.detach().clone()
    scaler.scale(table(rows := torch.tensor([3], device=place)).sum()).backward()
    scaler.step(opt)
    torch.testing.assert_close(table.weight[3], start[3] - 1)
    (table(rows).sum() * math.inf).backward()
    with pytest.raises(fusestep.NonFiniteGradient, match="'weight'"):
        opt.step()


def test_sparse_adam_refuses_a_dense_gradient_at_any_step():
    params = parameters("cpu", [(9, 2), (9, 2)])
    opt = fusestep.SparseAdam(zip("ab", params, strict=True))
    for absent in (False, True):
        give_rows(params[0]), give_rows(params[1]), opt.step()
        if absent:
            params[1].grad = None
            give_rows(params[0], 99), opt.step()
        before = snapshot(opt)
        new_gradients(params[1:])
        with pytest.raises(fusestep.InvalidTensor, match=r"'b' is dense.*sparse=True"):
            opt.step()
        assert snapshot(opt) == before


def test_tables_that_come_and_go_keep_their_plan():
    params, plans = parameters("cpu", [(300, 2)] * 4), set()
    opt = fusestep.SGD([{"params": params[:3]}, {"params": params[3:], "weight_decay": 0.1}], lr=0.1)
    reference = Reference(
        params, *(lambda p, d=d: torch.optim.SGD(p, 0.1, weight_decay=d) for d in (0, 0, 0, 0.1)), dense=True
    )
    for step in range(24):
        opt.zero_grad()
        for param in (params[step % 4], params[step * step % 3]):
            give_rows(param, 100 if step == 9 else 9)
        opt.step(), reference.step(math.inf)
        plans.add(opt._plans.plan)
    assert_follows(opt, params, reference)
    assert len(plans) == 5  # one as each table first comes, and one for the larger batch


def test_a_checkpoint_in_the_middle_of_an_accumulation(tmp_path):
    tables = [nn.Embedding(9, 2, sparse=True) for _ in range(2)]
    opts = [fusestep.SparseAdam(table.parameters()) for table in tables]
    tables[0](torch.tensor([1, 1, 8])).square().sum().backward()
    fusestep.save(path := tmp_path / "run.safetensors", model=tables[0], optimizer=opts[0], gradients=True)
    fusestep.load(path, model=tables[1], optimizer=opts[1])
    for table, opt in zip(tables, opts, strict=True):
        table(torch.tensor([1, 3])).sum().backward()
        opt.step()
    assert snapshot(opts[0]) == snapshot(opts[1]) and opts[1].state[tables[1].weight]["exp_avg"][8].all()


def test_a_dense_gradient_is_refused_in_backward_too():
    table = nn.Embedding(9, 2, sparse=True)
    opt = fusestep.SparseAdam(table.parameters(), in_backward=True)
    table(torch.tensor([1])).sum().backward()
    opt.step()
    with pytest.raises(fusestep.InvalidTensor, match="is dense"):
        table.weight.sum().backward()
