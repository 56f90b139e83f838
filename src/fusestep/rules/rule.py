"""The ``@rule`` decorator, and what it declares about an update function: its state and its keywords."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, overload

import torch

from fusestep.errors import InvalidRule
from fusestep.graph.recorder import is_recording
from fusestep.rules.state_keys import is_reserved
from fusestep.validation import real_number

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
    """The declaration of one state tensor of a rule, such as a moment.

    Pass these in the ``state`` of ``rule``, where a plain string stands for ``State(name)``.

    Args:
        name: The tensor's key in ``optimizer.state[param]``.
        start: The value at which every element starts, or the name of the rule's keyword that gives it. With
            ``"param"``, the state starts as a copy of the weight at full precision, and is ``exact``.
        when: The name of a keyword, or of one of its numbers, as in ``"betas[0]"``. The state then exists only while
            that is true or not zero. Otherwise the rule gets ``None`` in its place, and returns ``None`` for it.
        nonnegative: Whether the rule never makes it negative. Loading then refuses a negative value, and 8-bit
            storage spends the sign bit on range.
        exact: Whether it keeps full precision under every ``state_dtype``, or the name of a keyword that says so.
            Use it for a copy or an average of the weights, and for two states whose difference the rule divides by.
        shape: ``None`` for the parameter's shape, ``"rows"`` for that of ``param.mean(-1, keepdim=True)``,
            ``"columns"`` for that of ``param.mean(-2, keepdim=True)``, or ``"scalar"`` for no dimensions. The last
            three are always ``exact``. A parameter with fewer than two axes has no columns, and gets ``None`` for them.
        only: ``"matrices"`` if the state exists only for parameters with two or more axes, or ``"vectors"`` if only
            for the others. Elsewhere the rule gets ``None``.
        shared: Whether this is one float64 number for the whole optimizer, such as Prodigy's ``d``. It is kept in
            each parameter group under ``name``, as a tensor that every step changes in place. Its new value may depend
            only on keywords, shared state and ``fusestep.rules.global_sum``, and takes the first group's keywords.

    Examples:
        >>> import fusestep
        >>> state = [fusestep.State("sum", start=0.1, nonnegative=True), fusestep.State("buffer", when="momentum")]
        >>> factors = [fusestep.State("rows", shape="rows"), fusestep.State("columns", shape="columns")]
    """

    name: str
    start: float | str = 0.0
    when: str | None = None
    nonnegative: bool = False
    exact: bool | str = False
    _: KW_ONLY
    shape: Literal["rows", "columns", "scalar"] | None = None
    only: Literal["matrices", "vectors"] | None = None
    shared: bool = False

    def _exists_for(self, rank: int) -> bool:
        """Return whether a parameter with ``rank`` axes has this state."""
        only = "matrices" if self.shape == "columns" else self.only
        return only in (None, "matrices" if rank >= 2 else "vectors")


@dataclass(frozen=True)
class Keyword:
    """A keyword of a rule's function, with its default or ``REQUIRED``. A number must lie in ``low <= x < high``."""

    name: str
    default: Any
    low: float
    high: float
    #: Whether the value reaches the rule as it is, and is compiled into the kernel.
    static: bool = False

    @functools.cached_property
    def is_flag(self) -> bool:
        """Whether the value must be a bool."""
        return not self.static and isinstance(self.default, bool) and (self.low, self.high) == _FINITE

    @functools.cached_property
    def is_number(self) -> bool:
        """Whether the default allows the value to be a single number."""
        return not self.static and not isinstance(self.default, bool | str | tuple | list)


@dataclass(frozen=True)
class Static:
    """The value of a static keyword, with each list or array as a tuple."""

    value: Hashable = field(compare=False)
    #: The value's ``repr``. Unlike the values themselves, it tells 1 from 1.0 and from ``True``.
    text: str


class Specialization(NamedTuple):
    """The choices that are compiled into a rule's kernel. Each different specialization is a different kernel."""

    #: For each keyword: its value if that is a bool, a string or ``None``; the type ``float`` for a number, which is
    #: passed at run time; a tuple of those two for several numbers; or a ``Static``.
    keywords: tuple[Any, ...]
    #: The state that parameters may have, given each ``State.when``.
    state: tuple[State, ...]
    #: Whether each gradient is clipped to ``max_tensor_norm``, which then is a scalar before the keywords'.
    clips_tensors: bool = False
    #: Whether the last state is the weight's average, whose decay then is the last scalar, and how that warms up.
    averages: bool = False
    average_warmup: str | None = None

    @property
    def scalar_count(self) -> int:
        """How many scalars follow the gradient's sign at run time."""
        counts = (spec.count(float) if isinstance(spec, tuple) else spec is float for spec in self.keywords)
        return self.clips_tensors + sum(counts) + self.averages

    def state_for(self, rank: int) -> tuple[State, ...]:
        """Return the state of a parameter with ``rank`` axes."""
        return tuple([state for state in self.state if state._exists_for(rank)])


#: Common ranges for ``limits``.
NONNEGATIVE = (0.0, math.inf)
NONPOSITIVE = (-math.inf, math.ulp(0.0))
ABOVE_ZERO = (math.ulp(0.0), math.inf)
FRACTION = (0.0, 1.0)
UP_TO_ONE = (0.0, math.nextafter(1.0, 2.0))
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
        static: The keywords that reach the function as Python values.

    Raises:
        InvalidRule: The function's signature does not fit the declaration, or a name is reserved.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Sequence[State],
        limits: Mapping[str, tuple[float, float]],
        static: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name: str = function.__name__
        self.state = tuple(state)
        #: The state that belongs to the whole optimizer, and the rest.
        self._shared = tuple(entry for entry in state if entry.shared)
        self._per_param = tuple(entry for entry in state if not entry.shared)
        code = inspect.unwrap(function).__code__
        self.location = f"{code.co_filename}:{code.co_firstlineno}"

        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.takes_step = "step" in defaults
        limits = {"lr": NONNEGATIVE, **limits} if "lr" in defaults else limits
        self.keywords = tuple(
            Keyword(name, default, *limits.get(name, _FINITE), name in static)
            for name, default in defaults.items()
            if name != "step"
        )
        self._check_declaration(list(parameters), [*limits, *static])

    def __call__(self, *tensors: Any, **keywords: Any) -> Any:
        """Call the undecorated function, to try the rule out on ordinary tensors.

        As in a step, numbers among the keywords and their defaults reach it as float64 tensors. Under ``capture``, and
        on devices other than the CPU and CUDA, which may lack float64, they stay numbers.

        Args:
            *tensors: The parameter, the gradient and the state, in order.
            **keywords: The rule's keywords, including ``step`` if it takes that.

        Returns:
            The new parameter, then the new state.
        """
        param = next((value for value in (*tensors, *keywords.values()) if isinstance(value, torch.Tensor)), None)
        # A rule that calls another while it is traced passes its constants as they are.
        if param is not None and (param.is_cpu or param.is_cuda) and not is_recording():
            static = {keyword.name for keyword in self.keywords if keyword.static}
            keywords = {k.name: k.default for k in self.keywords if k.default is not REQUIRED} | keywords
            keywords = {
                name: value if name in static else _as_tensors(value, param.device) for name, value in keywords.items()
            }
        return self.function(*tensors, **keywords)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def __reduce__(self) -> str:
        """Pickle the rule by name and never copy it, like the function that it stands for."""
        return str(self.function.__qualname__)

    def _value(self, group: Mapping[str, Any], name: str) -> Any:
        """Return a keyword's value in a group, or else its default. ``name`` may have an index, as in ``betas[0]``."""
        if name in group:
            return group[name]
        name, _, index = name.partition("[")
        value = group[name] if name in group else next(k.default for k in self.keywords if k.name == name)
        return value[int(index[:-1])] if index else value

    def _start(self, group: Mapping[str, Any], state: State) -> Any:
        """Return the number at which a state starts, or ``None`` if it starts at the weight."""
        if self._starts_at_weight(state):
            return None
        return self._value(group, state.start) if isinstance(state.start, str) else state.start

    def _starts_at_weight(self, state: State) -> bool:
        return state.start == "param" and all(keyword.name != "param" for keyword in self.keywords)

    def _check_declaration(self, parameters: list[inspect.Parameter], named: Iterable[str]) -> None:
        """Raise ``InvalidRule`` if the function's signature does not fit the state, or lacks a ``named`` keyword."""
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
        mentioned = list(named)
        for entry in self.state:
            if problem := _state_problem(entry, self._starts_at_weight(entry), keywords):
                raise self._refusal(f"declares the state `{entry.name}` {problem}")
            start = None if self._starts_at_weight(entry) else entry.start
            mentioned += [key for key in (start, entry.when, entry.exact) if isinstance(key, str)]
        indexed = [
            f"{k.name}[{i}]" for k in self.keywords if isinstance(k.default, tuple) for i in range(len(k.default))
        ]
        if unknown := [key for key in mentioned if key not in keywords and key not in indexed]:
            raise self._refusal(f"has no keyword `{unknown[0]}`, which its declaration mentions")

    def _refusal(self, problem: str) -> InvalidRule:
        return InvalidRule(f"{self.location}: the rule {self.name} {problem}", location=self.location)


def _as_tensors(option: Any, device: torch.device) -> Any:
    """Return an option with each number in it as a tensor."""
    if isinstance(option, tuple | list):
        return tuple(_as_tensors(item, device) for item in option)
    number = None if isinstance(option, torch.Tensor) else real_number(option)
    return option if number is None else torch.tensor(number, dtype=torch.float64, device=device)


def _state_problem(state: State, starts_at_weight: bool, keywords: set[str]) -> str | None:
    """Return why the fields of a ``State`` do not go together, or ``None``."""
    if state.shape not in (None, "rows", "columns", "scalar"):
        return f'with shape={state.shape!r}; use "rows", "columns", "scalar" or None'
    if state.only not in (None, "matrices", "vectors") or (state.shape, state.only) == ("columns", "vectors"):
        return f'with only={state.only!r}; use "matrices", None, or "vectors" for anything but columns'
    if starts_at_weight and (state.shape or state.shared):
        return "to start at the weight, but gives it another shape"
    if state.shared and (state.when or state.only or state.shape not in (None, "scalar")):
        return "shared, so it is one number that always exists; drop `shape`, `only` and `when`"
    if state.shared and state.name in keywords | RESERVED_KEYWORDS:
        return "shared, so it is kept in the group, where an option has that name; rename it"
    return None


@overload
def rule(function: Callable[..., Any], /) -> Rule: ...


@overload
def rule(
    *,
    state: Sequence[str | State] = (),
    limits: Mapping[str, tuple[float, float]] | None = None,
    static: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Rule]: ...


def rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    state: Sequence[str | State] = (),
    limits: Mapping[str, tuple[float, float]] | None = None,
    static: Sequence[str] = (),
) -> Any:
    """Turn a function into an update rule, which ``FusedOptimizer`` compiles into kernels over all parameters.

    The function takes the parameter, the gradient and its state in order, then keywords after a ``*``. It returns
    the new parameter, then the new state. The tensors are float32, or float64 for float64 parameters, and the gradient
    is already unscaled and clipped. Besides elementwise arithmetic, it may reduce over a whole tensor or its last two
    axes, and call the functions of ``fusestep.rules``. ``param.ndim`` is an int, and sizes are float64 tensors.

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
        static: The keywords that arrive as Python values whatever their type, with lists as tuples. Each new value
            compiles new kernels. Use it for a count of iterations, or for the options of ``orthogonalize``.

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
        return Rule(function, declared, limits or {}, [static] if isinstance(static, str) else static)

    return decorate if function is None else decorate(function)
