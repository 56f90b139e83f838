"""Save and restore the entries that a wrapper adds to the state dict of the optimizer inside it, such as a counter.

Only the wrapper's own ``state_dict`` and ``load_state_dict`` can reach those. They are not trusted with anything else:
many leave out the inner optimizer's state, cast it, or key it by address. So while they run, the inner optimizer's two
methods are replaced with stand-ins, and whatever is saved elsewhere is taken out of the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import put_back
from fusestep.optim.state.restore import is_state_dict
from fusestep.optim.state.saved_groups import copy_like

#: Values in a state dict, each with the path that leads to it.
Entries = list[tuple[tree.Path, Any]]


def added_entries(layers: Sequence[Optimizer], core_dict: Mapping[str, Any]) -> Entries:
    """Return what only the state dict of the wrapper ``layers[0]`` holds.

    The other ``layers`` are the optimizers inside it, and ``core_dict`` is the state dict of the last.
    """
    if not _has_own_methods(layers[0]):
        return []
    with _standing_in(layers[-1], core_dict) as originals:
        whole, *inner = [layer.state_dict() for layer in layers[:-1] if _has_own_methods(layer)]
    standard = [core_dict]
    for layer in layers:
        state, groups = getattr(layer, "state", {}), layer.param_groups
        originals |= {id(part): part for part in (*state.values(), *groups) if isinstance(part, dict)}
        positions = dict(enumerate(param for group in groups for param in group["params"]))
        by_id = {key: state[param] for key, param in positions.items() if param in state}
        standard.append({"state": {**state, **by_id}, "param_groups": groups})

    def additions(value: Any, known: list[Any], path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
        """Yield the parts of ``value`` that none of the ``known`` values has in the same place."""
        known = known + ([originals[id(value)]] if id(value) in originals else [])
        known += [*standard, *inner] if is_state_dict(value) else []
        is_list_of_dicts = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
        if (isinstance(value, Mapping) or is_list_of_dicts) and len(path) < tree.MAX_DEPTH:
            known_items = [_items(other) for other in known]
            for key, item in _items(value).items():
                yield from additions(item, [items[key] for items in known_items if key in items], (*path, key))
        elif not known:
            yield path, value

    originals |= {id(part): part for saved in inner for part in _items(saved).values() if isinstance(part, dict)}
    return list(additions(whole, inner, ()))


def load_entries(layers: Sequence[Optimizer], core_dict: Mapping[str, Any], entries: Entries) -> None:
    """Give the wrapper ``layers[0]`` its own state dict, with ``entries`` in it. The arguments are as above.

    A wrapper with torch's layout gets the call even without entries, since it may derive something from what it loads.
    """
    if not _has_own_methods(wrapper := layers[0]):
        return
    with _standing_in(layers[-1], core_dict), contextlib.ExitStack() as stack:
        for inner in layers[1:]:  # each has been restored already
            stack.enter_context(_with_method(inner, "load_state_dict", lambda *arguments, **keywords: None))
        whole = tree.map_leaves(wrapper.state_dict(), lambda leaf: leaf)
        for path, value in entries:
            whole = _with_entry(whole, path, value)
        if entries or (is_state_dict(whole) and len(whole) == 2):
            wrapper.load_state_dict(whole)


def _has_own_methods(wrapper: Optimizer) -> bool:
    """Return whether the wrapper overrides or hooks ``state_dict`` or ``load_state_dict``."""
    methods = ("state_dict", "load_state_dict")
    overrides = any(getattr(type(wrapper), name) is not getattr(Optimizer, name) for name in methods)
    return overrides or any("state_dict" in name and value for name, value in vars(wrapper).items())


@contextlib.contextmanager
def _standing_in(core: Optimizer, core_dict: Mapping[str, Any]) -> Iterator[dict[int, Any]]:
    """During the block, ``core.state_dict`` returns a copy of ``core_dict``.

    The block gets a dict from the ``id`` of each state and group that was handed out to its original.
    """
    core_dict = put_back(dict(core_dict))
    originals: dict[int, Any] = {}
    copies = []  # kept alive, so that their ids stay theirs

    def state_dict() -> Any:
        copies.append(copy := tree.map_leaves(core_dict, lambda leaf: leaf))
        for part in ("state", "param_groups"):
            copies.append(items := list(_items(copy[part]).values()))
            originals.update(zip(map(id, items), _items(core_dict[part]).values(), strict=True))
        return copy

    with _with_method(core, "state_dict", state_dict):
        yield originals


@contextlib.contextmanager
def _with_method(optimizer: Optimizer, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of this one optimizer during the block."""
    attributes = vars(optimizer)
    shadowed = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = method
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(shadowed)


def _items(value: Any) -> Mapping[Hashable, Any]:
    """Return the items of a dict or a list by key or index. Any other value has none."""
    return value if isinstance(value, Mapping) else dict(enumerate(value)) if isinstance(value, list) else {}


def _with_entry(container: Any, path: Sequence[Any], value: Any) -> Any:
    """Put a copy of ``value`` at ``path``, creating the containers on the way, and return the outermost."""
    if not path:
        return copy_like(value, container)
    container = {} if container is None else container
    item = _with_entry(_items(container).get(path[0]), path[1:], value)
    if isinstance(container, list):
        container[path[0] : path[0] + 1] = [item]
    else:
        container[path[0]] = item
    return container
