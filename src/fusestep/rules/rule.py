"""The ``@rule`` decorator, and what it declares about an update function: its state and its keywords."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, overload

from fusestep.errors import InvalidRule
from fusestep.rules.state_keys import is_reserved

#: The default of a keyword that has none.
REQUIRED: Any = inspect.Parameter.empty

#: Names that the optimizer uses in its groups or its constructor, and that a rule's keywords therefore cannot have.
RESERVED_KEYWORDS = frozenset(
    {"params", "param_names", "rule", "maximize", "foreach", "fused", "capturable", "differentiable"}
    | {"max_grad_norm", "loss_scale", "nonfinite", "master_weights", "state_dtype", "process_group"}
    | {"step_count", "dynamic_scale", "good_steps"}
)


@dataclass(frozen=True)
class State:
    """The declaration of one state tensor of a rule, such as a moment. The tensor has its parameter's shape.

    Pass these in the ``state`` of ``rule``, where a plain string stands for ``State(name)``.

    Args:
        name: The tensor's key in ``optimizer.state[param]``.
        start: The value at which every element starts, or the name of the rule's keyword that gives it.
        when: The name of a keyword. The state then exists only while that keyword is true or not zero. Otherwise the
            rule gets ``None`` in its place, and returns ``None`` for it.
        nonnegative: Whether the rule never makes it negative. Loading then refuses a negative value, and 8-bit
            storage spends the sign bit on range.
        exact: Whether it keeps full precision under every ``state_dtype``, or the name of a keyword that says so.
            Use it for a copy or an average of the weights, and for two states whose difference the rule divides by.

    Examples:
        >>> import fusestep
        >>> state = [fusestep.State("sum", start=0.1, nonnegative=True), fusestep.State("buffer", when="momentum")]
    """

    name: str
    start: float | str = 0.0
    when: str | None = None
    nonnegative: bool = False
    exact: bool | str = False


@dataclass(frozen=True)
class Keyword:
    """A keyword of a rule's function, with its default or ``REQUIRED``. A number must lie in ``low <= x < high``."""

    name: str
    default: Any
    low: float
    high: float

    @functools.cached_property
    def is_number(self) -> bool:
        """Whether the default allows the value to be a single number."""
        return not isinstance(self.default, bool | str | tuple | list)


class Specialization(NamedTuple):
    """The choices that are compiled into a rule's kernel. Each different specialization is a different kernel."""

    #: For each keyword: its value if that is a bool, a string or ``None``; the type ``float`` for a number, which is
    #: passed at run time; or a tuple of ``float`` for several numbers.
    keywords: tuple[Any, ...]
    #: The state that exists, given each ``State.when``.
    state: tuple[State, ...]

    @property
    def scalar_count(self) -> int:
        """How many scalars the keywords take at run time."""
        return sum(len(spec) if isinstance(spec, tuple) else spec is float for spec in self.keywords)


#: Common ranges for ``limits``.
NONNEGATIVE = (0.0, math.inf)
FRACTION = (0.0, 1.0)
_FINITE = (-math.inf, math.inf)


class Rule:
    """An update function together with its declared state and limits. Make one with the decorator ``rule``.

    Pass it to ``FusedOptimizer``, or as the ``"rule"`` of a parameter group. It is pickled by name, so an optimizer
    can be pickled only if its rule is defined at the top level of a module.

    Args:
        function: The update, ``function(param, grad, *state, **keywords)``. It returns the new parameter, then the
            new state.
        state: The state tensors, in the order in which the function takes them.
        limits: For some keywords, the range ``(low, high)`` that their numbers must lie in: ``low <= x < high``.

    Raises:
        InvalidRule: The function's signature does not fit the declaration, or a name is reserved.
    """

    #: The function's keywords that the optimizer supplies, rather than the user.
    _supplied: ClassVar[tuple[str, ...]] = ("step",)
    #: Options that a group accepts besides the function's keywords, with their defaults. Only ``MatrixRule`` has any.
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
        """Call the undecorated function, to try the rule out on ordinary tensors.

        Args:
            *tensors: The parameter, the gradient and the state, in order.
            **keywords: The rule's keywords, including ``step`` if it takes that.

        Returns:
            The new parameter, then the new state.
        """
        return self.function(*tensors, **keywords)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def __reduce__(self) -> str:
        """Pickle the rule by name and never copy it, like the function that it stands for."""
        return str(self.function.__qualname__)

    def _value(self, group: Mapping[str, Any], name: str) -> Any:
        """Return a keyword's value in a group, or else its default."""
        return group[name] if name in group else next(k.default for k in self.keywords if k.name == name)

    def _read_options(self, group: Mapping[str, Any], where: str) -> Hashable:
        """Check a group's values for ``_options``, and return them in whatever form this kind of rule needs."""
        return None

    def _check_declaration(self, parameters: list[inspect.Parameter], limits: Iterable[str]) -> None:
        """Raise ``InvalidRule`` if the function's signature does not fit the declared state and limits."""
        names = [entry.name for entry in self.state]
        keywords = {keyword.name for keyword in self.keywords}
        positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in positional)
        if variadic or len(positional) != 2 + len(names):
            expected = ", ".join(["param", "grad", *names, "*", "lr", "..."])
            raise self._refusal(f"must take ({expected}): its tensors in order, then keywords after the star")
        if clash := sorted(keywords & RESERVED_KEYWORDS | {name for name in names if is_reserved(name)}):
            raise self._refusal(f"uses the name `{clash[0]}`, which the optimizer keeps for itself; rename it")
        if len(set(names)) < len(names):
            raise self._refusal(f"declares a state twice in {names}; give each its own name")
        mentioned = [*limits, *(key for s in self.state for key in (s.start, s.when, s.exact) if isinstance(key, str))]
        if unknown := [key for key in mentioned if key not in keywords]:
            raise self._refusal(f"has no keyword `{unknown[0]}`, which its declaration mentions")

    def _refusal(self, problem: str) -> InvalidRule:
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
    """Turn a function into an update rule, which ``FusedOptimizer`` compiles into one kernel over all parameters.

    The function takes the parameter, the gradient and its state in order, then keywords after a ``*``. It returns
    the new parameter, then the new state. The tensors are float32, or float64 for float64 parameters, and the gradient
    is already unscaled and clipped. Only elementwise operations are allowed: no sums, indexing or random numbers.

    A numeric keyword arrives as a float64 tensor with no dimensions, so a new value compiles nothing, but ``if``
    cannot test it. A bool, a string or ``None`` arrives as itself, and each value gets its own kernel. A keyword
    called ``step`` receives the parameter's step count, from 1. The function is traced, so any Python variable that it
    reads from outside is frozen at that value.

    Args:
        function: The function, when the decorator is used without parentheses, for a rule with no state.
        state: The state tensors, in the order in which the function takes them. Each is a ``State``, or just a name
            for one that starts at zero.
        limits: For some keywords, the range ``(low, high)`` that their numbers must lie in: ``low <= x < high``.
            Without one, a number must be finite, and ``lr`` at least 0.

    Returns:
        The ``Rule``, or a decorator that makes it.

    Raises:
        InvalidRule: The function's signature does not fit ``state`` and ``limits``, or a name is reserved. Operations
            that cannot be fused are found later, by the optimizer's constructor.

    Examples:
        >>> import torch
        >>> import fusestep
        >>> @fusestep.rule(state=["momentum"], limits={"beta": (0, 1)})
        ... def signum(param, grad, momentum, *, lr, beta=0.9):
        ...     momentum = beta * momentum + (1 - beta) * grad
        ...     return param - lr * momentum.sign(), momentum
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> opt = fusestep.FusedOptimizer([weight], signum, lr=0.25)
        >>> weight.sum().backward()
        >>> opt.step()
        >>> weight.tolist()
        [0.75, 0.75]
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
