"""An update rule: a function, with its state and the ranges of its keywords declared beside it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, overload

from fusestep.errors import InvalidRule
from fusestep.rules.state_keys import is_reserved

REQUIRED: Any = inspect.Parameter.empty

#: Keys of a group, or keywords of an optimizer, that never reach a rule.
RESERVED_KEYWORDS = frozenset(
    {"params", "param_names", "rule", "maximize", "foreach", "fused", "capturable", "differentiable"}
    | {"max_grad_norm", "loss_scale", "nonfinite", "master_weights", "state_dtype", "process_group"}
    | {"step_count", "dynamic_scale", "good_steps"}
)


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
        return sum(len(spec) if isinstance(spec, tuple) else spec is float for spec in self.keywords)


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
        defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.takes_step = "step" in defaults
        limits = {"lr": NONNEGATIVE, **limits} if "lr" in defaults else limits
        self.keywords = tuple(
            Keyword(name, default, *limits.get(name, _FINITE))
            for name, default in defaults.items()
            if name not in self._supplied
        )
        self._check_declaration(list(parameters), limits)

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

    def _read_options(self, group: Mapping[str, Any], where: str) -> Hashable:
        """Check a group's values for ``_options``, and return them in whatever form this kind of rule needs."""
        return None

    def _check_declaration(self, parameters: list[inspect.Parameter], limits: Iterable[str]) -> None:
        names = [entry.name for entry in self.state]
        keywords = {keyword.name for keyword in self.keywords}
        positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in positional)
        if variadic or len(positional) != 2 + len(names):
            expected = ", ".join(["param", "grad", *names, "*", "lr", "..."])
            raise self._invalid(f"must take ({expected}): its tensors in order, then keywords after the star")
        if clash := sorted(keywords & RESERVED_KEYWORDS | {name for name in names if is_reserved(name)}):
            raise self._invalid(f"uses the name `{clash[0]}`, which the optimizer keeps for itself; rename it")
        if len(set(names)) < len(names):
            raise self._invalid(f"declares a state twice in {names}; give each its own name")
        mentioned = [*limits, *(key for s in self.state for key in (s.start, s.when, s.exact) if isinstance(key, str))]
        if unknown := [key for key in mentioned if key not in keywords]:
            raise self._invalid(f"has no keyword `{unknown[0]}`, which its declaration mentions")

    def _invalid(self, problem: str) -> InvalidRule:
        return InvalidRule(f"{self.location}: the rule {self.name} {problem}", location=self.location)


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
