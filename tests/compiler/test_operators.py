"""Every supported operator, on every back end, against the same code run eagerly."""

import math

import pytest
import torch

import fusestep
from fusestep.compiler.program import LIBRARY_FUNCTIONS

UNARY = [
    *(name for name in LIBRARY_FUNCTIONS if name not in ("pow", "atan2", "fmod", "hypot")),
    *("abs", "neg", "sqrt", "rsqrt", "reciprocal", "square", "sign", "sgn", "sigmoid", "relu", "frac"),
    *("floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite", "nan_to_num", "logical_not"),
    *("zeros_like", "ones_like"),
]
BINARY = [
    *("add", "sub", "mul", "div", "pow", "atan2", "fmod", "remainder", "maximum", "minimum", "fmax", "fmin"),
    *("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor", "max", "min"),
    *("hypot", "logaddexp", "floor_divide"),
]
EXPRESSIONS = {
    **{name: lambda a, b, k, name=name: getattr(torch, name)(a) for name in UNARY},
    **{name: lambda a, b, k, name=name: getattr(torch, name)(a, b) for name in BINARY},
    **{f"power {n}": lambda a, b, k, n=n: a.abs() ** n for n in (0, 0.5, -0.5, 1, -1, 2, 3, -2, 4, 1.7)},
    "number to a power": lambda a, b, k: 2**a + k**b,
    "reversed": lambda a, b, k: (1 - a) + 2 / b,
    "signs": lambda a, b, k: torch.copysign(a, b.nan_to_num()) * a.nan_to_num().signbit(),
    "alpha": lambda a, b, k: a.add(b, alpha=3).sub(b, alpha=k),
    "addcmul": lambda a, b, k: torch.addcmul(a, a, b, value=1 - k),
    "addcdiv": lambda a, b, k: a.addcdiv(a, b, value=-k) + a.addcdiv(a, b, value=2),
    "lerp": lambda a, b, k: a.nan_to_num(0, 1, -1).lerp(b.clamp(-9, 9), 0.9) + torch.lerp(a, b, k).nan_to_num(0, 0, 0),
    "clamp": lambda a, b, k: a.clamp(-1, 1) + a.clamp(min=k) + b.clamp(-k, 2.0) + a.clamp_max(0.5) + a.clip(max=b),
    "where": lambda a, b, k: torch.where((a > 0) & ~(b > k) | (a == b), a, 0.25) + torch.where(k > 1, 1.0, b),
    "masks": lambda a, b, k: a.masked_fill(b < 0, 3.0) * (a * b > 0) + ((a > 0) ^ (b > 0)).float(),
    "in place": lambda a, b, k: a.clone().mul_(k).add_(b).abs_().sqrt_().clamp_(max=2),
    "through an alias": lambda a, b, k: [c := a.clone(), c.detach().add_(1), c][-1],
    "copy and fill": lambda a, b, k: (
        a.clone().copy_(b) + a.clone().fill_(2) + torch.full_like(a, 3) + a.clone().zero_()
    ),
    "casts": lambda a, b, k: a.bfloat16().float() + b.half().double() + a.clamp(-9, 9).nan_to_num().int().abs(),
    "literal tensor": lambda a, b, k: a * torch.tensor(0.5) + torch.minimum(k, torch.tensor(2.0)).log1p().cos(),
    "rounded quotients": lambda a, b, k: a.div(b, rounding_mode="trunc") + a.div(0.1, rounding_mode="floor") + k // 0.1,
    "softplus": lambda a, b, k: torch.nn.functional.softplus(a * 9, beta=2),
    "assignment by mask": lambda a, b, k: [c := a.clone(), c.__setitem__(b > 0, 0.5), c][-1],
    "out": lambda a, b, k: torch.maximum(a, b, out=torch.empty_like(a)),
    "made from numbers": lambda a, b, k: torch.full_like(a, k) + torch.zeros(()) + torch.ones(()) * torch.full((), 0.5),
    "narrow fills": lambda a, b, k: torch.ones_like(a, dtype=torch.bfloat16).float() + torch.ones((), dtype=torch.half),
    "large integers": lambda a, b, k: (a.nan_to_num(0, 0, 0).long() * 6364136223846793005) & 255,
    "uniform result": lambda a, b, k: k * 2,
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, math.inf, -math.inf, math.nan]
NAMES = list(EXPRESSIONS)


def rule_over(names):
    """Return a rule that writes each named expression to a state tensor of its own."""
    states = [f"s{i}" for i in range(len(names))]
    scope = {"expressions": [EXPRESSIONS[name] for name in names]}
    exec(f"def many(a, b, {', '.join(states)}, *, k): return a, *(f(a, b, k) for f in expressions)", scope)
    return fusestep.rule(state=states)(scope["many"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("first", range(0, len(NAMES), 12), ids=lambda i: NAMES[i])
def test_matches_eager(first, dtype, device):
    names = NAMES[first : first + 12]
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
    a, b = torch.cat([pairs, torch.randn(1001, 2) * 2]).to(dtype).T.contiguous()
    param = torch.nn.Parameter(a.to(device, copy=True))
    param.grad = b.to(device)
    opt = fusestep.FusedOptimizer([param], rule_over(names), k=0.3)
    opt.step()
    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    for i, name in enumerate(names):
        expected = EXPRESSIONS[name](a, b, torch.tensor(0.3, dtype=torch.float64)).to(dtype).expand_as(a)
        actual = opt.state[param][f"s{i}"].cpu()
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )


def test_subnormal_numbers_are_kept(device):
    param = torch.nn.Parameter(torch.full((1100,), 1e-42, device=device))
    param.grad = torch.full_like(param, 3e-41)
    opt = fusestep.FusedOptimizer([param], rule_over(["sqrt", "div", "add"]), k=0.0)
    opt.step()
    a, b = torch.tensor(1e-42).double(), torch.tensor(3e-41).double()
    for i, expected in enumerate((a.sqrt(), a / b, a + b)):
        torch.testing.assert_close(opt.state[param][f"s{i}"].cpu(), expected.float().expand(1100), rtol=1e-6, atol=0)
