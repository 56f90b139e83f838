"""An update rule: a function, with its state and the ranges of its keywords declared beside it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor

from fusestep.compiler import formats
from fusestep.compiler.divisors import divisors
from fusestep.compiler.formats import Storage
from fusestep.compiler.lowering import refusal
from fusestep.compiler.passes import Variant, trace_variant
from fusestep.errors import FusestepError, InvalidRule

REQUIRED: Any = inspect.Parameter.empty

#: Keys of a group, or keywords of an optimizer, that never reach a rule.
RESERVED_KEYWORDS = frozenset(
    {"params", "param_names", "rule", "maximize", "foreach", "fused", "capturable", "differentiable"}
    | {"max_grad_norm", "loss_scale", "nonfinite", "master_weights", "state_dtype", "process_group"}
    | {"step_count", "dynamic_scale", "good_steps"}
)
#: The key in a state of the number that sets a parameter's stochastic rounding apart from the others'.
SEED = "rounding_seed"
RESERVED_STATE = frozenset({"step", SEED, *formats.MASTER_KEYS})
#: Packed state has two keys: its name with each of these.
CODES, SCALES = ":codes", ":scales"


@dataclass(frozen=True)
class State:
    """One tensor of state, shaped like its parameter.

    ``start`` is its first value, or the keyword that gives it. With ``when``, it exists only while that
    keyword is true or not zero, and the rule otherwise gets and returns ``None`` in its place.
    ``nonnegative`` lets loading refuse a value that the rule cannot have produced, and doubles its range in 8 bits.
    ``exact`` keeps it in float32 under every ``state_dtype``: always, or while the keyword that it names is true.
    """

    name: str
    start: float | str = 0.0
    when: str | None = None
    nonnegative: bool = False
    exact: bool | str = False


@dataclass(frozen=True)
class Keyword:
    """A keyword of a rule. Its numbers lie in ``low <= x < high``."""

    name: str
    default: Any
    low: float
    high: float

    @functools.cached_property
    def is_number(self) -> bool:
        """Whether it can hold a single number."""
        return not isinstance(self.default, bool | str | tuple | list)


class Specialization(NamedTuple):
    """What a kernel is specialised on.

    ``keywords`` has, for each keyword, the value of a switch, ``float`` for a number, or a tuple of
    ``float`` for several. ``state`` is the state that exists.
    """

    keywords: tuple[Any, ...]
    state: tuple[State, ...]

    @property
    def scalar_count(self) -> int:
        return sum(len(kind) if isinstance(kind, tuple) else kind is float for kind in self.keywords)


NONNEGATIVE = (0.0, math.inf)
FRACTION = (0.0, 1.0)
_FINITE = (-math.inf, math.inf)


class Rule:
    """``function(param, grad, *state, **keywords)`` returns the new parameter, then the new state."""

    #: Keywords that the optimizer supplies.
    _supplied: ClassVar[tuple[str, ...]] = ("step",)
    #: Options of a group that are no keywords of the function, with their defaults.
    _options: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self, function: Callable[..., Any], state: Sequence[State], limits: Mapping[str, tuple[float, float]]
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name: str = function.__name__
        self.state = tuple(state)
        code = inspect.unwrap(function).__code__
        self.location = f"{code.co_filename}:{code.co_firstlineno}"

        parameters = inspect.signature(function).parameters.values()
        named = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.takes_step = "step" in named
        limits = {"lr": NONNEGATIVE, **limits} if "lr" in named else limits
        self.keywords = tuple(
            Keyword(name, default, *limits.get(name, _FINITE))
            for name, default in named.items()
            if name not in self._supplied
        )
        self._check_declaration(list(parameters), limits)
        self._variants: dict[tuple[Specialization, Storage, torch.dtype], Variant] = {}
        self._known_divisors: dict[Specialization, frozenset[State]] = {}

    def __call__(self, *tensors: Any, **keywords: Any) -> Any:
        """The plain function, for trying a rule out on ordinary tensors."""
        return self.function(*tensors, **keywords)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def __reduce__(self) -> str:
        """Pickled by name and never copied, like the function that it stands for."""
        return str(self.function.__qualname__)

    def _value(self, group: Mapping[str, Any], name: str) -> Any:
        """A keyword's value in a group, or else its default."""
        return group[name] if name in group else next(k.default for k in self.keywords if k.name == name)

    def _variant(self, specialization: Specialization, storage: Storage, grad_dtype: torch.dtype) -> Variant:
        """The rule's programs, traced on first use."""
        key = (specialization, storage, grad_dtype)
        if key not in self._variants:
            update = functools.partial(self._update, specialization)
            self._variants[key] = trace_variant(update, specialization.scalar_count, storage, grad_dtype)
        return self._variants[key]

    def _plain_variant(self, specialization: Specialization, grad_dtype: torch.dtype = torch.float32) -> Variant:
        """With the weight and the state in float32."""
        return self._variant(
            specialization, formats.exact_storage(torch.float32, len(specialization.state)), grad_dtype
        )

    def _divisors(self, specialization: Specialization) -> frozenset[State]:
        """The state that the update is only divided by."""
        if specialization not in self._known_divisors:
            found = divisors(self._plain_variant(specialization).update)
            self._known_divisors[specialization] = frozenset(
                state for i, state in enumerate(specialization.state, 2) if i in found
            )
        return self._known_divisors[specialization]

    def _update(
        self,
        specialization: Specialization,
        grad: Tensor,
        values: Sequence[Tensor],
        step: Tensor,
        scalars: Sequence[Tensor],
        **keywords: Any,
    ) -> list[Tensor]:
        param, *state = values
        supply = iter(scalars)
        if self.takes_step:
            keywords["step"] = step
        for keyword, kind in zip(self.keywords, specialization.keywords, strict=True):
            several = isinstance(kind, tuple)
            keywords[keyword.name] = (
                tuple(next(supply) for _ in kind) if several else next(supply) if kind is float else kind
            )
        given = dict(zip(specialization.state, state, strict=True))
        try:
            results = self.function(param, grad, *map(given.get, self.state), **keywords)
        except FusestepError:
            raise
        except Exception as error:
            raise refusal(self._line_of(error), f"failed on sample tensors with {error!r}") from error

        results = list(results) if isinstance(results, tuple | list) else [results]
        names = ["param", *(entry.name for entry in self.state)]
        if len(results) != len(names):
            raise self._refusal(f"returns {len(results)} values, not {len(names)}; return {', '.join(names)}")
        wanted = [True, *(entry in given for entry in self.state)]
        for name, result, needed in zip(names, results, wanted, strict=True):
            if needed and not isinstance(result, Tensor):
                raise self._refusal(f"returns {result!r} for `{name}`; return a tensor")
        return [result for result, needed in zip(results, wanted, strict=True) if needed]

    def _check_declaration(self, parameters: list[inspect.Parameter], limits: Iterable[str]) -> None:
        names = [entry.name for entry in self.state]
        keywords = {keyword.name for keyword in self.keywords}
        positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in positional)
        if variadic or len(positional) != 2 + len(names):
            expected = ", ".join(["param", "grad", *names, "*", "lr", "..."])
            raise self._refusal(f"must take ({expected}): its tensors in order, then keywords after the star")
        if clash := sorted(keywords & RESERVED_KEYWORDS | {name for name in names if _is_reserved(name)}):
            raise self._refusal(f"uses the name `{clash[0]}`, which the optimizer keeps for itself; rename it")
        if len(set(names)) < len(names):
            raise self._refusal(f"declares a state twice in {names}; give each its own name")
        mentioned = [*limits, *(key for s in self.state for key in (s.start, s.when, s.exact) if isinstance(key, str))]
        if unknown := [key for key in mentioned if key not in keywords]:
            raise self._refusal(f"has no keyword `{unknown[0]}`, which its declaration mentions")

    def _refusal(self, problem: str) -> InvalidRule:
        return InvalidRule(f"{self.location}: the rule {self.name} {problem}", location=self.location)

    def _line_of(self, error: Exception) -> str:
        file, location = self.location.rpartition(":")[0], self.location
        traceback = error.__traceback__
        while traceback is not None:
            if traceback.tb_frame.f_code.co_filename == file:
                location = f"{file}:{traceback.tb_lineno}"
            traceback = traceback.tb_next
        return location


def _is_reserved(name: str) -> bool:
    return name in RESERVED_STATE or str(name).endswith((CODES, SCALES))


@overload
def rule(function: Callable[..., Any], /) -> Rule: ...


@overload
def rule(
    *, state: Sequence[str | State] = (), limits: Mapping[str, tuple[float, float]] | None = None
) -> Callable[[Callable[..., Any]], Rule]: ...


def rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    state: Sequence[str | State] = (),
    limits: Mapping[str, tuple[float, float]] | None = None,
) -> Any:
    """Make an update rule of a function ``(param, grad, *state, *, keywords) -> (param, *state)``.

    ``state`` names the tensors of state. ``limits`` gives ``(low, high)`` for keywords that must
    satisfy ``low <= x < high``. A keyword ``step`` receives the parameter's count, from 1.

    >>> @rule(state=["momentum"])
    ... def signum(param, grad, momentum, *, lr, beta=0.9):
    ...     momentum = beta * momentum + (1 - beta) * grad
    ...     return param - lr * momentum.sign(), momentum
    >>> signum
    <rule signum>
    """
    entries = [state] if isinstance(state, str | State) else state
    declared = [State(entry) if isinstance(entry, str) else entry for entry in entries]

    def decorate(function: Callable[..., Any]) -> Rule:
        if not inspect.isfunction(function):
            raise InvalidRule(
                f"@rule decorates a function, not {function!r}; name the state as @rule(state=[...])", location=""
            )
        return Rule(function, declared, limits or {})

    return decorate if function is None else decorate(function)
