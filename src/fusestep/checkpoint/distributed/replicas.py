"""Store the ranks of DDP in one file: the first rank's contents, plus whatever differs on each other rank."""

from __future__ import annotations

from typing import Any

from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import PER_RANK_PARTS, Contents
from fusestep.checkpoint.distributed.digests import value_digest
from fusestep.checkpoint.distributed.ranks import Ranks

Digests = dict[tuple[str, ...], str]


def gather(contents: Contents, ranks: Ranks) -> Contents:
    """Return ``contents`` with the other ranks' differences in its ``ranks`` field. Only the first rank gets them."""
    if ranks.size == 1:
        return contents
    with ranks.fail_together():
        own = digests(contents)
    first = ranks.run_on_first(lambda: own)
    with ranks.fail_together():
        own_differences = tree.host_copy(differences(contents, first, own))
    return contents.replace(ranks=ranks.gather_on_first(own_differences)[1:])


def digests(contents: Contents) -> Digests:
    """Return a hash of each value that may differ between ranks."""
    return {key: value_digest(value, key[0]) for key, value in _per_rank_values(contents).items()}


def differences(contents: Contents, first: Digests, own: Digests | None = None) -> dict[str, Any]:
    """Return an item of ``Contents.ranks``: the values of ``contents`` that differ from the first rank's."""
    own = digests(contents) if own is None else own
    result: dict[str, Any] = {}
    for (part, *name), value in _per_rank_values(contents).items():
        if own[part, *name] != first.get((part, *name)):
            (result.setdefault(part, {}) if name else result)[name[0] if name else part] = value
    return result


def without_shared_parts(contents: Contents) -> Contents:
    """Return ``contents`` without the weights and the optimizer, which DDP keeps equal on all ranks."""
    model = contents.model or {}
    buffers = {name: model[name] for name in contents.buffers or () if name in model}
    return contents.replace(model=buffers, optimizer=None, outside=None)


def _per_rank_values(contents: Contents) -> dict[tuple[str, ...], Any]:
    """Return the values that may differ between ranks, keyed by ``(part,)`` or ``(part, name)``.

    Buffers and objects are compared one by one, so that a large one which all ranks share is stored once.
    """
    values: dict[tuple[str, ...], Any] = {(part,): getattr(contents, part) for part in PER_RANK_PARTS}
    values |= {("objects", name): state for name, state in (contents.objects or {}).items()}
    model = contents.model or {}
    return values | {("model", name): model[name] for name in contents.buffers or () if name in model}


def count(contents: Contents) -> int:
    """Return the number of ranks that saved ``contents``."""
    return 1 + len(contents.ranks or ())


def of_rank(contents: Contents, rank: int) -> Contents:
    """Return the contents as ``rank`` saved them. This inverts ``gather``."""
    changes = dict(contents.ranks[rank - 1]) if rank and contents.ranks else {}
    for part in changes.keys() & {"objects", "model"}:
        changes[part] = (getattr(contents, part) or {}) | changes[part]
    return contents.replace(**changes, ranks=None)
