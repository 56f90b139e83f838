"""Users' rules with reductions, against the same functions on ordinary float64 tensors."""

import itertools
import math
import os
import random

import pytest
import torch
from harness import bits, new_gradients, on_real_devices, parameters, snapshot, twins, use_backend

import fusestep
from fusestep import FusedOptimizer, State
from fusestep.rules import global_sum, orthogonalize


@fusestep.rule(state=[State("rows", shape="rows")])
def row_scaled(param, grad, rows, *, lr, beta=0.9):
    rows = rows.lerp(grad.square().mean(-1, keepdim=True), 1 - beta)
    update = grad / (rows.sqrt() + 1e-8)
    return param - lr * update * param.norm() / update.norm(), rows


@fusestep.rule(
    state=[
        State("rows", shape="rows", start=1.0),
        State("columns", shape="columns"),
        State("level", shape="scalar"),
        State("first", start="param"),
    ]
)
def everything(param, grad, rows, columns, level, first, *, lr, step):
    """Reads each old state beside its new value, and reduces from every extent to every smaller one."""
    new_rows = 0.5 * rows + grad.amax(-1, keepdim=True) + level
    new_columns = 0.5 * columns + (grad * rows).mean(-2, keepdim=True)
    by_matrix = new_rows.sum(-2, keepdim=True) / param.shape[-2] + new_columns.amin(-1, keepdim=True)
    update = grad.sum((-2, -1), keepdim=True) / param.numel() + by_matrix * columns + new_rows + (param - first)
    new_level = 0.5 * level + by_matrix.mean() + new_columns.mean() + rows.amax() / step
    return param - lr * update, new_rows, new_columns, new_level, first


def check(rule, params, steps=2, tolerance=2e-5, **options):
    opt = FusedOptimizer(params, rule, lr=0.01, **options)
    values = [None] * len(params)
    for step in range(1, steps + 1):
        new_gradients(params)
        for index, param in enumerate(params):
            if values[index] is None:
                weight = param.detach().cpu().double()
                values[index] = [weight, *(start_of(state, weight) for state in rule.state)]
            weight, *state = values[index]
            keywords = {"step": step} if rule.takes_step else {}
            result = rule(weight, param.grad.cpu().double(), *state, lr=0.01, **keywords)
            values[index] = result if isinstance(result, tuple) else [result]
        opt.step()
    for param, expected in zip(params, values, strict=True):
        actual = [opt.master(param), *(opt.state[param][state.name] for state in rule.state)]
        torch.testing.assert_close([x.cpu().double() for x in actual], list(expected), rtol=tolerance, atol=tolerance)
    return opt


def start_of(state, weight):
    if state.start == "param":
        return weight
    axis = {"rows": -1, "columns": -2}.get(state.shape)
    like = weight.sum(axis, keepdim=True) if axis else weight.sum() if state.shape else weight
    return torch.full_like(like, state.start)


def permuted(param, order):
    """Lay the parameter's axes out in memory in this order."""
    param.data = torch.empty_permuted(param.shape, order, dtype=param.dtype, device=param.device).copy_(param.data)
    return param


def test_the_rule_of_the_guide_on_every_rank(device):
    check(row_scaled, parameters(device, [(), (70,), (33, 20), (2, 3, 5)]))


def test_every_extent_on_every_back_end(device):
    params = parameters(device, [(130, 136), (9, 5), (2, 3, 5, 6), (5, 2, 2), (5, 4, 2, 1), (7, 1, 1)])
    permuted(params[1], (1, 0))
    permuted(params[2], (3, 0, 2, 1))
    permuted(params[4], (0, 2, 3, 1))
    check(everything, params, steps=1 if device.type == "cpu" else 2)


@on_real_devices
@pytest.mark.parametrize("matrix", [(3, 2), (5, 7)], ids=["unrolled", "tiled"])
def test_every_order_of_axes_in_memory(matrix, place):
    orders = list(itertools.permutations(range(4)))
    check(everything, list(map(permuted, parameters(place, [(2, 4, *matrix)] * len(orders)), orders)))


@on_real_devices
def test_random_shapes_with_gaps_and_odd_addresses(place):
    draw = random.Random(0)
    sizes = [1, 2, 16, 17, 24, 100, 128, 129, 260, 520, 2049, 4100]
    shapes = [(*[3] * draw.randrange(2), draw.choice(sizes[:-2]), draw.choice(sizes)) for _ in range(30)]
    params = parameters(place, [shape for shape in shapes if math.prod(shape[-2:]) > 16] + [(4100, 16), (256, 256)])
    for index, param in enumerate(params):
        if index % 4 == 1:
            param.data = torch.empty(param.numel() + 1, device=place)[1:].view_as(param).copy_(param.data)
        elif index % 4 == 2:
            param.data = param.data.mT.contiguous().mT
        elif index % 8 == 3:
            param.data = param.data.repeat_interleave(2, -1)[..., ::2]
    check(everything, params, tolerance=1e-4)


def random_rule(seed):
    """Return a rule that mixes its inputs and reduces them at random, always in the same way."""
    shapes = {"s0": None, "s1": "rows", "s2": "columns", "s3": "scalar"}
    axes = {"rows": -1, "columns": -2}

    @fusestep.rule(state=[State(name, shape=shape, start=0.5) for name, shape in shapes.items()])
    def mixed(param, grad, s0, s1, s2, s3, *, lr, step):
        draw, values = random.Random(seed), [param, grad, s0, s1, s2, s3, lr * step * torch.ones_like(s3)]
        for _ in range(12):
            a, b = draw.choice(values[-4:]), draw.choice(values)
            reduce = getattr(torch, draw.choice(["mean", "amax", "amin"]))
            over = draw.choice([None, None, -1, -2, (-2, -1), ()]) if a.ndim else None
            a = a if over is None else reduce(a, over, keepdim=True) if over else reduce(a)
            values.append(draw.choice([0.5 * (a + b), a - 0.5 * b, a * b / (1 + (a * b).abs())]))
        results = []
        for old, shape in zip(values[2:6], shapes.values(), strict=True):
            new = old + draw.choice(values[7:])
            results.append(new if shape is None else new.mean() if shape == "scalar" else new.mean(axes[shape], True))
        return param - values[-1], *results

    return mixed


@on_real_devices
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSESTEP_FUZZ", 4))))
def test_random_rules(seed, place):
    params = parameters(place, [(20, 33), (3, 2, 5, 4), (6, 2, 2)], torch.float64)
    check(random_rule(seed), [permuted(p, random.Random(seed).sample(range(p.ndim), p.ndim)) for p in params], 2, 1e-11)


def test_the_portable_back_end_takes_large_tensors_in_pieces(monkeypatch):
    use_backend("torch", monkeypatch)
    monkeypatch.setattr("fusestep.backends.portable.single.PIECE", 64)
    check(everything, parameters("cpu", [(2, 30, 7), (20, 5, 5), (3, 100), (90, 2, 2)]))


def test_empty_tensors_count_their_steps_and_keep_finite_state(device):
    params = parameters(device, [(0, 3), (3, 0), (0, 5, 7), (0,)])
    opt = fusestep.Adafactor(params)
    opt.step()
    assert all(opt.state[param]["step"] == 1 for param in params)
    assert all(value.isfinite().all() for param in params for value in opt.state[param].values())


SPELLINGS = {
    "no keepdim": lambda p, g: g.mean(-1, True).squeeze(-1).unsqueeze(-1) + g.sum(-2)[..., None, :],
    "outer product": lambda p, g: g.mean(-1, keepdim=True) @ p.mean(-2, keepdim=True),
    "norms": lambda p, g: g.norm(1) / 99 + g.norm(math.inf) + torch.linalg.vector_norm(g, 3, dim=-1, keepdim=True),
    "moments": lambda p, g: (g - g.mean()) / g.std() + g.var(-2, keepdim=True, correction=0),
    "counts": lambda p, g: (g > 0).sum() / g.numel() + (g > 9).any() + (g < 9).all() + g.count_nonzero() / 99,
    "extremes": lambda p, g: g.max() + g.abs().min() + g.amin((-1, -2), keepdim=True),
    "flat": lambda p, g: torch.dot(p.flatten(), g.flatten()) * g + (g.flatten() * 2).view_as(p),
    "sizes": lambda p, g: (
        g * p.shape[0] / p.size(-1) ** 0.5 + p.shape[1:].numel() / 9 + len(p.shape) + (p.shape == g.shape)
    ),
    "constants": lambda p, g: torch.ones_like(g).sum() / 99 + g.mean(-1, keepdim=True).expand_as(g).sum() / 9,
    "whole optimizer": lambda p, g: g / global_sum(g.abs()) * global_sum(p / global_sum(p.square())),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_ways_to_write_a_reduction(name):
    rule = fusestep.rule(lambda param, grad, *, lr: param - lr * SPELLINGS[name](param, grad))
    for shape in ((6, 20), (3, 4, 9)):
        check(rule, parameters("cpu", [shape]))


def test_the_largest_of_values_with_a_nan_is_nan(device):
    (param,) = parameters(device, [(3, 200)])
    param.grad[1, 150] = math.nan
    FusedOptimizer([param], fusestep.rule(lambda p, g: g.amax(-1, keepdim=True))).step()
    assert param.isnan().all(1).tolist() == param.isnan().any(1).tolist() == [False, True, False]


def test_shared_state_may_lag_behind_the_update(device):
    @fusestep.rule(state=[State("last_norm", start=1.0, shared=True)])
    def delayed(param, grad, last_norm):
        return param - grad / last_norm, global_sum(grad.square()).sqrt()

    params = parameters(device, [(5,), (4, 3)])
    norm = torch.cat([param.grad.flatten() for param in params]).norm()
    expected = [param.detach() - param.grad - param.grad / norm for param in params]
    opt = FusedOptimizer([{"params": [param]} for param in params], delayed)
    opt.step()
    opt.step()
    torch.testing.assert_close([param.detach() for param in params], expected)
    assert opt.param_groups[1]["last_norm"].item() == pytest.approx(norm.item())


def test_a_rule_may_use_all_its_tensors_on_both_sides_of_orthogonalize(device):
    @fusestep.rule(state=[State("first", start="param"), State("rows", shape="rows")])
    def around(param, grad, first, rows, *, lr):
        blend = 0.5 * first + grad / grad.norm() + 0.1 * param
        result = orthogonalize(blend, ns_steps=3, ns_dtype=torch.float32)
        return param - lr * (result * grad + first + rows) / result.norm(), blend, rows + result.mean(-1, keepdim=True)

    check(around, parameters(device, [(12, 20), (12, 20), (20, 5)]))


def test_a_static_keyword_arrives_as_a_python_value():
    @fusestep.rule(static=["factors"])
    def product(param, grad, *, factors=(1,)):
        return param - math.prod(factors) * grad

    (param,) = parameters("cpu", [(3,)])
    expected = param.detach() - 6 * param.grad - 4 * param.grad
    opt = FusedOptimizer([param], product, factors=[2, 3])
    opt.step()
    opt.param_groups[0]["factors"] = (4,)
    opt.step()
    assert torch.equal(param, expected)


def test_a_built_in_rule_can_be_called_from_another():
    @fusestep.rule(state=["exp_avg"])
    def centred_lion(param, grad, exp_avg, *, lr):
        return fusestep.rules.lion(param, grad - grad.mean(), exp_avg, lr=lr)

    params = parameters("cpu", [(50,)])
    (twin,) = twins(params)
    twin.grad = params[0].grad - params[0].grad.mean()
    FusedOptimizer(params, centred_lion, lr=0.1).step()
    fusestep.Lion([twin], lr=0.1).step()
    assert bits(twin) == bits(params[0])


ROWS, SHARED = State("s", shape="rows"), State("s", shared=True)
REFUSED = {
    "uses `linalg_eigh`.*decompose": (ROWS, (4, 3), lambda p, g, s: (p - torch.linalg.eigh(g)[1], s)),
    "uses `linalg_svd`": (ROWS, (4, 3), lambda p, g, s: (p - torch.linalg.svd(g)[1].sum(), s)),
    "cannot index, transpose": (ROWS, (4, 3), lambda p, g, s: (p - g @ g.T @ g, s)),
    "uses `cumsum`": (ROWS, (4, 3), lambda p, g, s: (p - g.cumsum(-1), s)),
    "uses `median`": (ROWS, (4, 3), lambda p, g, s: (p - g.median(), s)),
    "squeezes axes": (ROWS, (4, 1), lambda p, g, s: (p - g.squeeze().amax(-1).mean(), s)),
    "Use view_as": (ROWS, (4, 3), lambda p, g, s: (g.reshape(p.shape), s)),
    "zeros_like or keepdim": (ROWS, (4, 3), lambda p, g, s: (torch.zeros(p.shape), s)),
    "Python ints": (ROWS, (4, 3), lambda p, g, s: (g.view(g.shape[0], -1), s)),
    "use amax": (ROWS, (4, 3), lambda p, g, s: (p - g.max(-1, keepdim=True)[0], s)),
    "uses `sum`.*last two axes": (ROWS, (2, 4, 3), lambda p, g, s: (p - g.sum(0), s)),
    "ndim=1 does not have. Test `param.ndim`": (ROWS, (4,), lambda p, g, s: (p - g.mean(-2, keepdim=True), s)),
    "ndim=1 does not have": (ROWS, (4,), lambda p, g, s: (p - g / p.shape[1], s)),
    "tensors that do not fit": (ROWS, (4, 3), lambda p, g, s: (p - g.mean(-1), s)),
    "returns `s` with more values": (ROWS, (4, 3), lambda p, g, s: (p, s + g)),
    "use keepdim=True": (ROWS, (4, 3), lambda p, g, s: (p, g.mean(-1))),
    "takes `len`": (ROWS, (4, 3), lambda p, g, s: (p / len(p), s)),
    "`s` that differs from tensor to tensor": (SHARED, (4,), lambda p, g, s: (p, s + g.sum())),
    "orthogonalize twice": (ROWS, (4, 3), lambda p, g, s: (orthogonalize(orthogonalize(g)), s)),
    "not shaped like the parameter": (ROWS, (4, 3), lambda p, g, s: (p - orthogonalize(s), s)),
    "only a few matrices at a time": (SHARED, (4, 3), lambda p, g, s: (p, global_sum(orthogonalize(g)))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fused_is_refused_with_its_line_and_its_reason(message):
    state, shape, function = REFUSED[message]
    with pytest.raises(fusestep.InvalidRule, match=message) as caught:
        FusedOptimizer(parameters("cpu", [shape]), fusestep.rule(state=[state])(function))
    assert caught.value.location == f"{__file__}:{function.__code__.co_firstlineno}"
    assert "IndexError" not in str(caught.value)


def test_branches_with_different_global_sums_are_refused():
    uneven = fusestep.rule(lambda p, g: p - (global_sum(g) if p.ndim > 1 else g))
    params = parameters("cpu")
    opt = FusedOptimizer(params, uneven)
    before = snapshot(opt)
    with pytest.raises(fusestep.InvalidRule, match="same in every branch"):
        opt.step()
    assert snapshot(opt) == before


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (State("s", shape="row"), "shape='row'"),
        (State("s", shape="columns", only="vectors"), "only="),
        (State("s", shape="rows", start="param"), "another shape"),
        (State("s", shape="rows", shared=True), "one number"),
        (State("lr", shared=True), "an option has that name"),
        (State("s", when="lr[0]"), r"no keyword `lr\[0\]`"),
    ],
)
def test_a_bad_declaration_of_state_is_refused(state, message):
    with pytest.raises(fusestep.InvalidRule, match=message):
        fusestep.rule(state=[state])(lambda p, g, s, *, lr: (p, s))


@pytest.mark.parametrize("name", ["prodigy", "lamb", "lars", "came"])
def test_a_rule_with_a_built_in_name_keeps_its_own_form_of_state_dict(name):
    def function(param, grad, s, *, lr, step):
        return param - lr * s, s + grad / step

    function.__name__ = name
    opt = FusedOptimizer(parameters("cpu", [(3, 2)]), fusestep.rule(state=["s"])(function), lr=0.1)
    opt.step()
    saved = opt.torch_state_dict()
    assert saved["state"][0]["step"] == 1 and saved["state"][0]["s"].shape == (3, 2)
    opt.load_state_dict(saved)
