"""Record how the state dict of a rule's *reference* differs from ours, and convert between the two.

The reference is torch's optimizer of the same name, or else the package that the optimizer is known from. A rule that
differs says so with the decorator ``torch_format``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep.errors import FusestepError, InvalidState
from fusestep.rules.rule import Rule, State

#: The options that torch's optimizers lack, each with the value at which it changes nothing. One dict serves all
#: rules, because torch copies an optimizer's defaults into all of its groups, those with another rule too.
EXTRA_OPTIONS: dict[str, Any] = {}
#: The names that torch's optimizers and ours give to their state. Any other key of a parameter's state is taken to be
#: that of a wrapper or of the user.
OPTIMIZER_STATE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum", "exp_avg_diff"}
    | {"previous_grad", "exp_inf", "mu_product", "acc_delta", "ax", "prev", "row_var", "col_var", "variance"}
    | {"exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_res_row", "exp_avg_res_col", "p0", "second_momentum_buffer"}
    | {"exp_avg_fast", "exp_avg_slow", "neg_pre_grad"}
)

_Dict = dict[str, Any]


@contextlib.contextmanager
def _refusing_odd_options() -> Iterator[None]:
    """Turn the errors that a damaged group causes during a conversion into ``InvalidState``."""
    try:
        yield
    except FusestepError:
        raise
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidState(f"a saved group has an option that no optimizer would save: {error}") from error


@dataclass(frozen=True)
class TorchFormat:
    """The form of the state dict of one rule's reference. The defaults are those of torch's Adam."""

    #: The rule's declared state.
    state: Sequence[State] = ()
    #: The name of the reference's class in lower case, where it is not the rule's name.
    class_name: str | None = None
    #: How it keeps the count of steps: in each parameter's state as a ``"tensor"`` or an ``"int"``, once in each
    #: ``"group"``, or not at all. With ``"optional"`` it keeps none, but ours is written for it anyway.
    step: Literal["tensor", "int", "group", "optional"] | None = "tensor"
    #: Whether its row and column state lacks the axis that was reduced. Ours then does too.
    squeezed: bool = False
    #: The state that it keeps flat, or as one number for all elements.
    flattened: Sequence[str] = ()
    #: State that it needs and that ours may lack, with a function from the group to a value that will do.
    their_state: Mapping[str, Callable[[_Dict], Any]] = field(default_factory=dict)
    #: Functions that change a group's options in place, from its form to ours and back. The first also reads the
    #: groups that a user writes.
    read_group: Callable[[_Dict], None] = lambda group: None
    write_group: Callable[[_Dict], None] = lambda group: None
    #: Functions for any other conversion. They change a saved group, and the state of its parameters, in place.
    read_state: Callable[[_Dict, Sequence[_Dict]], None] = lambda group, entries: None
    write_state: Callable[[_Dict, Sequence[_Dict]], None] | None = None

    @property
    def is_unlike_ours(self) -> bool:
        """Whether the reference could not continue from our state dict as it is."""
        return self.step == "group" or bool(self.flattened or self.write_state)

    @_refusing_odd_options()
    def read(self, group: _Dict, entries: Sequence[_Dict]) -> None:
        """Convert a group of the reference, and the state of its parameters, to our form, in place.

        Whatever does not look like the reference's is left for the loader to refuse.
        """
        self.read_group(group)
        self.read_state(group, entries)
        count = group.pop("step", None) if self.step == "group" else 1 if self.step == "optional" else None
        scalars = {state.name for state in self.state if state.shape == "scalar"}
        for entry in entries:
            if count is not None and entry:
                entry.setdefault("step", count)
            for key in self.their_state.keys() - scalars:
                entry.pop(key, None)
            template = entry.get("exp_avg_sq")
            for key, value in ((key, entry.get(key)) for key in self.flattened):
                if isinstance(template, Tensor) and isinstance(value, Tensor) and _is_flat_form(value, template):
                    entry[key] = value.expand(template.numel()).reshape(template.shape)

    @_refusing_odd_options()
    def write(self, group: _Dict, entries: Sequence[_Dict]) -> None:
        """Undo ``read``. Each entry's ``step`` is a number."""
        counts = [entry.pop("step") for entry in entries]
        if self.step == "group":
            group["step"] = _count_tensor(max(counts, default=0))
        self.write_group(group)
        for entry, count in zip(entries, counts, strict=True):
            if self.step in ("tensor", "optional", "int"):
                rest = entry.copy()
                entry.clear()  # so that the count comes first, as in torch
                entry.update(step=int(count) if self.step == "int" else _count_tensor(count), **rest)
            entry |= {key: make(group) for key, make in self.their_state.items() if key not in entry}
            # A DTensor keeps its shape, since its shards are no parts of the flat tensor.
            entry |= {key: entry[key].flatten() for key in self.flattened if type(entry.get(key)) is Tensor}
        if self.write_state:
            self.write_state(group, entries)


_FORMATS: dict[Rule, TorchFormat] = {}


def torch_format(*, extra_options: Mapping[str, Any] | None = None, **differences: Any) -> Callable[[Rule], Rule]:
    """Return a decorator that records a rule's ``TorchFormat``, and adds to ``EXTRA_OPTIONS``."""

    def record(rule: Rule) -> Rule:
        _FORMATS[rule] = TorchFormat(rule.state, **differences)
        EXTRA_OPTIONS.update(extra_options or {})
        return rule

    return record


def refuse_switches(group: _Dict, *switches: str) -> None:
    """Remove from a saved group the reference's switches that our rule lacks. Raise if one of them is on."""
    for switch in switches:
        if group.pop(switch, False):
            raise InvalidState(f"a group was saved with {switch}=True, which fusestep lacks; the run would change")


def format_of(rule: Rule) -> TorchFormat:
    """Return the form in which a rule's reference saves."""
    return _FORMATS.get(rule) or TorchFormat()


def format_of_saved(group: Mapping[str, Any]) -> TorchFormat:
    """Return ``format_of`` the rule that saved a group. A user's rule may have a built-in's name, so options count."""
    for rule, found in _FORMATS.items():
        if rule.name == group.get("rule") and all(k.name in group or k.name in EXTRA_OPTIONS for k in rule.keywords):
            return found
    return TorchFormat()


def _is_flat_form(value: Tensor, template: Tensor) -> bool:
    return value.shape != template.shape and value.shape in ((), (template.numel(),))


def _count_tensor(count: float) -> Tensor:
    return torch.tensor(float(count), dtype=torch.float32 if count <= 2**24 else torch.float64, device="cpu")
