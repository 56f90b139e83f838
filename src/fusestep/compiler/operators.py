"""The elementwise torch operators that a rule may use, each written in primitives.

To support another operator, add it to one of the three tables. An entry takes the operator's tensor and scalar
arguments in the order of its ATen schema, already converted to one dtype.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusestep.compiler.program import COMPARISONS, LIBRARY_FUNCTIONS, Value


def _primitive(op: str) -> Callable[..., Value]:
    return lambda first, *others: first.call(op, *others)


def _or_nan(condition: Value, x: Value) -> Value:
    return condition | x.is_nan() if x.dtype.is_floating_point else condition


def _maximum(a: Value, b: Value) -> Value:
    return _or_nan(a > b, a).select(a, b)


def _minimum(a: Value, b: Value) -> Value:
    return _or_nan(a < b, a).select(a, b)


def _clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _sign_bit(x: Value) -> Value:
    return x.bitcast(torch.int64 if x.dtype == torch.float64 else torch.int32) < 0


def _copysign(x: Value, y: Value) -> Value:
    return _sign_bit(y).select(x.call("abs") * -1, x.call("abs"))


def _reciprocal(x: Value) -> Value:
    return x.like(1) / x


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    # Starting from the nearer end makes both ends exact, as in torch.
    near = weight.call("abs") < 0.5
    return near.select(start, end) + near.select(weight, weight - 1) * (end - start)


def _pow(base: Value, exponent: Value) -> Value:
    if exponent.instruction.op == "const":
        power = exponent.instruction.constant
        if abs(power) in (0.5, 1, 2, 3, 4):
            result = base.call("sqrt") if abs(power) == 0.5 else base
            for _ in range(int(abs(power)) - 1):
                result = result * base
            return _reciprocal(result) if power < 0 else result
    return base.call("pow", exponent)


def _remainder(x: Value, y: Value) -> Value:
    rest = x.call("fmod", y)
    return (rest.call("ne", 0) & (rest < 0).call("xor", y < 0)).select(rest + y, rest)


def _floor_divide(x: Value, y: Value) -> Value:
    floored = (x / y).call("floor")
    # x / y can round up to a whole number, which would make its floor too large. The remainder has no such error.
    exact = ((x - _remainder(x, y)) / y).call("round")
    infinite_divisor = y.call("abs").call("eq", float("inf")) & exact.is_nan()
    return y.call("eq", 0).select(floored, infinite_divisor.select((x - x) - 1, exact))


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return (x * beta > threshold).select(x, (x * beta).call("exp").call("log1p") / beta)


def _logaddexp(a: Value, b: Value) -> Value:
    gap = a.call("eq", b).select(0, (a - b).call("abs"))  # equal infinities have no difference
    return _maximum(a, b) + (gap * -1).call("exp").call("log1p")


def _nan_to_num(x: Value, nan: Value | None, high: Value | None, low: Value | None) -> Value:
    limit = torch.finfo(x.dtype).max
    bounded = (x > limit).select(high or limit, (x < -limit).select(low or -limit, x))
    return x.is_nan().select(nan or 0, bounded)


#: Operators whose operands take the dtype of the result.
ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda x: x * -1,
    "abs": _primitive("abs"),
    "addcmul": lambda x, a, b, value: x + a * value * b,
    "sign": _sign,
    "sgn": _sign,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "hardtanh": _clamp,
    "relu": lambda x: _maximum(x, x.like(0)),
    "bitwise_and": _primitive("and"),
    "bitwise_or": _primitive("or"),
    "bitwise_xor": _primitive("xor"),
    "bitwise_not": lambda x: ~x,
    "__lshift__": _primitive("shl"),
    "__rshift__": _primitive("shr"),
    "fusestep.block_max.default": _primitive("block_max"),
}

#: Operators like those in ``ARITHMETIC``, but supported only for floating-point results.
FLOATING: dict[str, Callable[..., Value]] = {
    **{op: _primitive(op) for op in ("div", "sqrt", "floor", "ceil", "trunc", "round", *LIBRARY_FUNCTIONS)},
    "pow": _pow,
    "reciprocal": _reciprocal,
    "rsqrt": lambda x: _reciprocal(x.call("sqrt")),
    "addcdiv": lambda x, a, b, value: x + a * value / b,
    "lerp": _lerp,
    "sigmoid": lambda x: _reciprocal((x * -1).call("exp") + 1),
    "copysign": _copysign,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "trunc_divide": lambda x, y: (x / y).call("trunc"),
    "softplus": _softplus,
    "logaddexp": _logaddexp,
    "frac": lambda x: x - x.call("trunc"),
    "fmax": lambda a, b: ((a > b) | b.is_nan()).select(a, b),
    "fmin": lambda a, b: ((a < b) | b.is_nan()).select(a, b),
    "nan_to_num": _nan_to_num,
}

#: Operators with a boolean result. Their operands are promoted to a common dtype.
PREDICATES: dict[str, Callable[..., Value]] = {
    **{op: _primitive(op) for op in COMPARISONS},
    "isnan": Value.is_nan,
    "isinf": lambda x: x.to(torch.float64).call("abs").call("eq", float("inf")),
    "signbit": lambda x: _sign_bit(x) if x.dtype.is_floating_point else x < 0,
    "logical_and": lambda a, b: a.to(torch.bool) & b.to(torch.bool),
    "logical_or": lambda a, b: a.to(torch.bool) | b.to(torch.bool),
    "logical_xor": lambda a, b: a.to(torch.bool).call("xor", b.to(torch.bool)),
    "logical_not": lambda x: ~x.to(torch.bool),
}
