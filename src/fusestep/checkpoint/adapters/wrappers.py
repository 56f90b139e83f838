"""Save and restore what wrappers such as SAM and Lookahead keep beside the state of the optimizer inside them.

The innermost optimizer, the *core*, is saved and loaded as if it had no wrapper. Its state dict then gains the key
``WRAPPERS_KEY`` in two places. At the top, it has one record for each wrapper, outermost first. In a parameter's state,
it maps the index of a record to that wrapper's own ``state[param]``, which is thus matched by name and resharded along
with the rest. A *layer* is a wrapper or the core.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep.checkpoint import tree
from fusestep.checkpoint.adapters.wrapper_entries import Entries, added_entries, load_entries
from fusestep.checkpoint.contents import ASIDE_KEY, WRAPPERS_KEY
from fusestep.errors import FusestepWarning, UnknownParameter
from fusestep.optim.checks import Problems
from fusestep.optim.groups import Groups
from fusestep.optim.state.matching import match, present_owners
from fusestep.optim.state.saved_groups import copy_like
from fusestep.optim.state.tensor_spec import copied_beside

#: The attributes that a wrapper may share with the optimizer inside it.
_SHARED = ("state", "param_groups")


def with_wrappers(layers: Sequence[Optimizer], core_dict: dict[str, Any]) -> dict[str, Any]:
    """Return the core's state dict, plus everything that the wrappers among ``layers`` hold."""
    if len(layers) == 1:
        return core_dict
    pairs = zip(layers[-1].param_groups, core_dict["param_groups"], strict=True)
    ids = {param: key for live, saved in pairs for param, key in zip(live["params"], saved["params"], strict=True)}
    state = {key: dict(entry) for key, entry in core_dict["state"].items()}
    records = []
    for index, wrapper in enumerate(layers[:-1]):
        own_state = _own_state(layers[index:]) or {}
        for param in filter(ids.__contains__, own_state):
            state.setdefault(ids[param], {}).setdefault(WRAPPERS_KEY, {})[index] = own_state[param]
        record = {
            "kind": type(wrapper).__name__,
            "state": {key: value for key, value in own_state.items() if key not in ids},
            "groups": {position: _options(group) for position, group in _own_groups(layers[index:]).items()},
            "counters": _counters(wrapper),
            "entries": added_entries(layers[index:], core_dict),
        }
        records.append(record)
    return {**core_dict, "state": state, WRAPPERS_KEY: records}


def without_wrappers(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the core's part of a state dict. This inverts ``with_wrappers``."""
    if WRAPPERS_KEY not in saved:
        return dict(saved)
    state = {key: _without_key(entry) for key, entry in saved["state"].items() if set(entry) != {WRAPPERS_KEY}}
    return {**_without_key(saved), "state": state}


class WrappersLoad:
    """A copy of what the wrappers held, on the live parameters' devices. The constructor changes nothing.

    Each live wrapper gets the first unused record of its class, so a run may resume with or without accelerate's, say.
    ``groups`` are the core's, with the names by which to match ``saved``.
    """

    def __init__(self, saved: Mapping[str, Any], layers: Sequence[Optimizer], groups: Groups) -> None:
        self._layers = layers
        records = dict(enumerate(saved.get(WRAPPERS_KEY, ())))
        states = {index: tree.host_copy(record["state"]) for index, record in records.items()}
        owners, problems = match(groups, saved["param_groups"]) if records else {}, Problems()
        for key, entry in saved["state"].items() if records else ():
            for index, value in entry.get(WRAPPERS_KEY, {}).items():
                for name, param, _ in present_owners(owners, key, problems):
                    if param is None:
                        problems.add(UnknownParameter, name, f"there is state for {name!r}, but no such parameter here")
                        continue
                    with torch.inference_mode(False), torch.no_grad():
                        states[index][param] = copied_beside(value, param)
        problems.raise_any()

        #: For each live wrapper, its record and its new ``state``, or ``None`` if the checkpoint has none for it.
        self._loads: list[tuple[Mapping[str, Any], dict[Any, Any]] | None] = []
        for position, wrapper in enumerate(layers[:-1]):
            index = next((i for i, record in records.items() if record["kind"] == type(wrapper).__name__), None)
            self._loads.append(None if index is None else (records.pop(index), states[index]))
            if index is None and _own_state(layers[position:]):
                _warn(f"the checkpoint has no state for the wrapper {type(wrapper).__name__}, which keeps what it has")
        for index, record in records.items():
            if states[index] or record["entries"]:
                _warn(f"the state of the wrapper {record['kind']} is left out, since the optimizer here has none such")

    def apply(self, core_dict: Mapping[str, Any], on_failure: Callable[..., Any]) -> None:
        """Restore the wrappers, innermost first, once the core has loaded ``core_dict``."""
        for position, load in reversed(list(enumerate(self._loads))):
            layers = self._layers[position:]
            # With no record, the state dict may be the wrapper's own, with its entries beside torch's two keys.
            entries: Entries = [((key,), item) for key, item in core_dict.items() if key not in (*_SHARED, ASIDE_KEY)]
            if load is not None:
                record, state = load
                entries = record["entries"]
                if (own_state := _own_state(layers)) is not None:
                    _refill(own_state, state)
                for index, group in _own_groups(layers).items():
                    group.update(copy_like(record["groups"].get(index, {}), group))
                vars(layers[0]).update(record["counters"])
            if entries:
                on_failure(load_entries, layers, core_dict, tree.host_copy(added_entries(layers, core_dict)))
            links = Links(self._layers)
            load_entries(layers, core_dict, entries)
            links.restore(options=False)


class Links:
    """The ``state``, the ``param_groups`` and the groups of each layer as they are now, by identity and by content.

    A loader replaces these objects, which cuts off whoever shares them: a scheduler would then set the learning rate
    in the wrapper's groups, and the core would not see it.
    """

    def __init__(self, layers: Sequence[Optimizer]) -> None:
        self._layers = layers
        self._attributes = [{key: vars(layer)[key] for key in _SHARED if key in vars(layer)} for layer in layers]
        self._counters = [_counters(layer) for layer in layers[:-1]]
        self._states = [(state := getattr(layer, "state", {}), dict(state)) for layer in layers]
        self._groups = [(layer.param_groups, [(g, dict(g)) for g in layer.param_groups]) for layer in layers]

    def restore(self, options: bool = True) -> None:
        """Put the objects back with their old contents. Without ``options``, options and counters stay as they are."""
        for state, contents in self._states:
            _refill(state, contents)
        for _, groups in self._groups if options else ():
            for group, contents in groups:
                _refill(group, contents)
        for wrapper, counters in zip(self._layers, self._counters if options else (), strict=False):
            vars(wrapper).update(counters)
        self._reattach()

    def relink(self) -> None:
        """Put the objects back, filled with the contents of those that have replaced them."""
        for layer, (state, _), (_, groups) in zip(self._layers, self._states, self._groups, strict=True):
            _refill(state, getattr(layer, "state", state))
            for (group, _), new_group in zip(groups, layer.param_groups, strict=True):
                _refill(group, new_group)
        self._reattach()

    def _reattach(self) -> None:
        for layer, attributes, (group_list, groups) in zip(self._layers, self._attributes, self._groups, strict=True):
            group_list[:] = [group for group, _ in groups]
            for key in _SHARED:
                vars(layer).pop(key, None)
            vars(layer).update(attributes)


def warn_of_omissions(layers: Sequence[Optimizer], around_zero: Sequence[Optimizer], saved: Mapping[str, Any]) -> None:
    """Warn of tensors that the optimizer holds, and that are not in ``saved``, the result of ``with_wrappers``."""
    _warn_of_unsaved_optimizers(layers[-1], saved)
    _warn_of_state_around_zero(around_zero)
    for index, record in enumerate(saved.get(WRAPPERS_KEY, ())):
        if not _tensors_in(record["entries"]):  # which may be copies of the attributes
            _warn_of_hidden_tensors(layers[index:])


def _warn_of_unsaved_optimizers(core: Optimizer, core_dict: Mapping[str, Any]) -> None:
    """Warn if ``core`` drives several optimizers, or one with other parameters, and its state dict omits theirs."""
    held = {id(leaf): leaf for leaf in _leaves(list(vars(core).values())) if isinstance(leaf, Optimizer)}
    tensors = {id(t) for inner in held.values() for t in _tensors_in(getattr(inner, "state", {})) if t.ndim}
    if tensors and sum(bool(tensor.ndim) for tensor in _tensors_in(core_dict)) < len(tensors):
        _warn(
            f"the state dict of {type(core).__name__} leaves out state of the optimizers inside it, so the run will "
            "not resume exactly; pass those in `objects` too"
        )


def _warn_of_state_around_zero(layers: Sequence[Optimizer]) -> None:
    """Warn if ZeRO, the last of ``layers``, or a wrapper around it has state. Only what is inside ZeRO is saved."""
    if any(_tensors_in(getattr(layer, "state", {})) for layer in layers):
        _warn(
            f"what {type(layers[0]).__name__} keeps in its `state` around ZeroRedundancyOptimizer is not saved, so the "
            "run will not resume exactly; put the wrapper inside, as ZeRO's optimizer_class"
        )


def _warn_of_hidden_tensors(layers: Sequence[Optimizer]) -> None:
    """Warn if the wrapper ``layers[0]`` has an attribute with tensors that are saved nowhere."""
    saved = [(getattr(layer, "state", {}), layer.param_groups, getattr(layer, "defaults", {})) for layer in layers]
    known = set(map(id, _tensors_in(saved)))
    for name, value in vars(layers[0]).items():
        if any(id(tensor) not in known and not isinstance(tensor, torch.nn.Parameter) for tensor in _tensors_in(value)):
            _warn(
                f"the wrapper {type(layers[0]).__name__} keeps tensors in `{name}` that are not saved, so the run may "
                "not resume exactly; keep them in its `state`, or add them to its state dict"
            )


def _own_state(layers: Sequence[Optimizer]) -> dict[Any, Any] | None:
    """Return the ``state`` of the wrapper ``layers[0]``, or ``None`` if it has none or shares an inner layer's."""
    state, *inner = (getattr(layer, "state", None) for layer in layers)
    return None if any(state is other for other in inner) else state


def _own_groups(layers: Sequence[Optimizer]) -> dict[int, dict[str, Any]]:
    """Return, by index, the groups of the wrapper ``layers[0]`` that it does not share with a layer inside."""
    inner = {id(group) for layer in layers[1:] for group in layer.param_groups}
    return {index: group for index, group in enumerate(layers[0].param_groups) if id(group) not in inner}


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", "rule")}


def _counters(wrapper: Optimizer) -> dict[str, int | float]:
    """Return the wrapper's attributes that are numbers, except the settings: those that its constructor names."""
    settings = inspect.signature(type(wrapper).__init__).parameters
    numbers = {name: value for name, value in vars(wrapper).items() if type(value) in (int, float)}
    return {name: value for name, value in numbers.items() if name.lstrip("_") not in settings}


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield what nested dicts, lists and tuples hold. They are another library's, and so may contain themselves."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth < 6:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth + 1)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _refill(target: dict[Any, Any], contents: Mapping[Any, Any]) -> None:
    if target is not contents:
        target.clear()
        target.update(contents)


def _without_key(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != WRAPPERS_KEY}


def _warn(message: str) -> None:
    warnings.warn(message, FusestepWarning, stacklevel=3)
