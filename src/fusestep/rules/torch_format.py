"""Record how the state dict of a rule's *reference* differs from ours, and convert between the two.

The reference is torch's optimizer of the same name, or else the package that the optimizer is known from. A rule that
differs says so with the decorator ``torch_format``. Rules are looked up by name, because a state dict may be converted
where there is no live optimizer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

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
)

_Dict = dict[str, Any]
_REDUCED_AXIS = {"rows": -1, "columns": -2}


@dataclass(frozen=True)
class TorchFormat:
    """The form of the state dict of one rule's reference. The defaults are those of torch's Adam."""

    #: The rule's declared state.
    state: Sequence[State] = ()
    #: How it keeps the count of steps: in each parameter's state as a ``"tensor"`` or an ``"int"``, once in each
    #: ``"group"``, or not at all. With ``"optional"`` it keeps none, but ours is written for it anyway.
    step: Literal["tensor", "int", "group", "optional"] | None = "tensor"
    #: Whether its row and column state lacks the axis that was reduced.
    squeezed: bool = False
    #: The state that it keeps flat, or as one number for all elements.
    flattened: Sequence[str] = ()
    #: State that it needs and that ours may lack, with a function from the group to a value that will do.
    their_state: Mapping[str, Callable[[_Dict], Any]] = field(default_factory=dict)
    #: Functions that change a group's options in place, from its form to ours and back.
    read_group: Callable[[_Dict], None] = lambda group: None
    write_group: Callable[[_Dict], None] = lambda group: None

    def read(self, group: _Dict, entries: Sequence[_Dict]) -> None:
        """Convert a group of the reference, and the state of its parameters, to our form, in place.

        Whatever does not look like the reference's is left for the loader to refuse.
        """
        self.read_group(group)
        count = group.pop("step", None) if self.step == "group" else 1 if self.step == "optional" else None
        scalars = {state.name for state in self.state if state.shape == "scalar"}
        for entry in entries:
            if count is not None and entry:
                entry.setdefault("step", count)
            for key in self.their_state.keys() - scalars:
                entry.pop(key, None)
            for key, axis in self._squeezed_axes(entry).items():
                entry[key] = entry[key].unsqueeze(axis) if entry[key].ndim else entry[key]
            template = entry.get("exp_avg_sq")
            for key, value in ((key, entry.get(key)) for key in self.flattened):
                if (
                    isinstance(template, Tensor)
                    and isinstance(value, Tensor)
                    and value.numel() in (1, template.numel())
                ):
                    entry[key] = value.flatten().expand(template.numel()).reshape(template.shape)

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
            entry |= {key: entry[key].squeeze(axis) for key, axis in self._squeezed_axes(entry).items()}
            entry |= {key: entry[key].flatten() for key in self.flattened if key in entry}

    def _squeezed_axes(self, entry: _Dict) -> dict[str, int]:
        reduced = (state for state in self.state if self.squeezed and state.shape in _REDUCED_AXIS)
        return {s.name: _REDUCED_AXIS[str(s.shape)] for s in reduced if isinstance(entry.get(s.name), Tensor)}


_FORMATS: dict[str, TorchFormat] = {}


def torch_format(*, extra_options: Mapping[str, Any] | None = None, **differences: Any) -> Callable[[Rule], Rule]:
    """Return a decorator that records a rule's ``TorchFormat``, and adds to ``EXTRA_OPTIONS``."""

    def record(rule: Rule) -> Rule:
        _FORMATS[rule.name] = TorchFormat(rule.state, **differences)
        EXTRA_OPTIONS.update(extra_options or {})
        return rule

    return record


def format_of(rule_name: Any) -> TorchFormat:
    """Return the form in which the reference of the rule with this name saves."""
    return _FORMATS.get(rule_name) or TorchFormat()


def _count_tensor(count: float) -> Tensor:
    return torch.tensor(float(count), dtype=torch.float32 if count <= 2**24 else torch.float64, device="cpu")
