"""Write an optimizer's state dict: in our form, which keeps every bit, or in the form that torch saves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.distributed import is_flattening
from fusestep.backends.backend import Scalars
from fusestep.optim.checks import Problems, can_have_state, is_dense
from fusestep.optim.groups import Groups, distinct_parameters, positions
from fusestep.optim.guard import SAVED_FIELDS
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.options import STORAGE_OPTIONS, guard_options, read_group
from fusestep.optim.state import packing
from fusestep.optim.state.matching import names_by_id
from fusestep.optim.state.shared import saved_values
from fusestep.optim.state.spec import StateSpec
from fusestep.rules.rule import Rule
from fusestep.rules.state_keys import AVERAGE, MASTER_KEYS, SEED
from fusestep.rules.torch_format import EXTRA_OPTIONS, OPTIMIZER_STATE, format_of_saved
from fusestep.rules.weight_average import AVERAGE_OPTIONS
from fusestep.sharding import shards

_templates = ContextVar("templates", default=True)


@contextlib.contextmanager
def without_templates() -> Iterator[None]:
    """A context in which ``state_dict`` lists only the state that exists, in the dtypes in which it is stored.

    Normally it also lists *templates*: starting values for the parameters that have not stepped yet. This is a context,
    not an argument, so that it reaches through any wrapper or override of ``state_dict``.
    """
    token = _templates.set(False)
    try:
        yield
    finally:
        _templates.reset(token)


def export_state(
    groups: Groups,
    default_rule: Rule,
    memory: MemoryPlan,
    state: Mapping[Tensor, Any],
    guard_fields: Mapping[str, float],
    portable: bool,
) -> dict[str, Any]:
    """Return a state dict in torch's layout. It shares the live state tensors; step counts are float64 copies.

    With ``portable``, a tensor that only this rank or this memory layout could use is replaced by a copy that any can.
    """
    group_specs = [read_group(group, i, default_rule, Scalars([])) for i, group in enumerate(groups)]
    ids = positions(groups)
    entries: dict[int, dict[str, Any]] = {}
    for _, param, index in distinct_parameters(groups):
        entry = packing.gathered(state.get(param) or {})
        # Distributed checkpointing loads only into tensors that are already listed.
        if (entry or (param.requires_grad and _templates.get())) and can_have_state(param):
            spec = StateSpec.of(param, group_specs[index], groups[index], memory)
            has_stepped = "step" in entry
            entry = {"step": 0} | spec.following_edits(entry)
            if has_stepped or _templates.get():
                entry = spec.completed(entry, ids[id(param)])
        if entry:
            entries[ids[id(param)]] = packing.spread(_portable(entry) if portable else entry)
    counts = _counts([entry.get("step", 0) for entry in entries.values()])
    for entry, count in zip(entries.values(), counts, strict=True):
        entry["step"] = torch.tensor(count, dtype=torch.float64, device="cpu")

    saved_groups = []
    for group, group_spec in zip(groups, group_specs, strict=True):
        unsaved = group.keys() & (*STORAGE_OPTIONS, *guard_options(group_spec.rule))
        saved = {key: value for key, value in group.items() if key not in unsaved}
        if unsaved and is_flattening():  # to undo that, torch looks up every key of the live group
            saved |= dict.fromkeys(unsaved)
        saved |= saved_values(group, group_spec.rule)
        saved["params"] = [ids[id(param)] for param in group["params"]]
        saved["rule"] = group_spec.rule.name
        saved_groups.append(saved)
    saved_groups[0].update(guard_fields)
    return {"state": entries | _not_of_parameters(state), "param_groups": saved_groups}


def listed_keys(spec: StateSpec) -> list[str]:
    """Return the keys that a state dict lists in the state of a trainable parameter."""
    param = spec.param
    packed = not shards.is_dtensor(param) and (param.is_contiguous() or not is_dense(param))
    keys = [key for tensor in spec.tensors for key in (tensor.keys if packed else [tensor.key])]
    return ["step", *keys, *[SEED] * spec.has_seed]


def plain_state(name: str, entry: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """Return a parameter's state without its master and seed, and with its moments in at least float32."""
    result = packing.unpacked(name, entry, problems)
    return {key: _widened(value) for key, value in result.items() if key != SEED and key not in MASTER_KEYS}


def torch_form(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Convert one of our state dicts to what each rule's reference would have saved. It may share its tensors."""
    entries: dict[Any, Any] = {}
    groups = []
    problems, names = Problems(), names_by_id(saved["param_groups"])
    for group in saved["param_groups"]:
        their_format, own, has_average = format_of_saved(group), {}, False
        known = {"step", *OPTIMIZER_STATE, *(state.name for state in their_format.state)}
        for key in group["params"]:
            entry = plain_state(names.get(key, str(key)), saved["state"].get(key, {}), problems)
            entry["step"] = float(entry.get("step", 0))
            has_average |= entry.pop(AVERAGE, None) is not None
            # Without a step, torch has no state for a parameter, unless somebody else keeps something there.
            if entry["step"] or entry.keys() - known:
                own[key] = entry
        ours = {
            "rule",
            *SAVED_FIELDS,
            *(AVERAGE_OPTIONS if has_average else ()),
            *(key for key, default in EXTRA_OPTIONS.items() if _equals(group.get(key), default)),
        }
        groups.append({key: value for key, value in group.items() if key not in ours})
        their_format.write(groups[-1], list(own.values()))
        entries |= {key: entry for key, entry in own.items() if entry}
    problems.raise_any()
    ids = {key for group in groups for key in group["params"]}
    entries |= {key: entry for key, entry in _not_of_parameters(saved["state"]).items() if key not in ids}
    return {**saved, "state": entries, "param_groups": groups}


def _not_of_parameters(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the entries under keys such as ``"global_step"``, which torch lets anyone keep in ``optimizer.state``."""
    return {key: entry for key, entry in state.items() if not isinstance(key, Tensor | int)}


def _portable(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state in a form that survives resharding and a change of strides.

    The blocks of 8-bit codes follow a shard's own memory, so the codes cannot be cut up or reordered. Their decoded
    values can.
    """
    result = dict(entry)
    for key, value in entry.items():
        if isinstance(value, packing.Packed) and not packing.problem_of(value):
            if shards.is_dtensor(value.codes) or not value.codes.is_contiguous():
                # Our own saves are bound for the host anyway, and the device may have no room.
                result[key] = packing.unpack(value, device=None if _templates.get() else torch.device("cpu"))
        elif key in MASTER_KEYS and shards.is_dtensor(value) and _templates.get():
            result[key] = _sendable(value)
    return result


def _widened(value: Any) -> Any:
    narrow = isinstance(value, Tensor) and value.dtype == torch.bfloat16
    return shards.like(value, shards.local(value).float()) if narrow else value


def _sendable(value: Tensor) -> Tensor:
    """Widen an int16 remainder to int32, because neither NCCL nor gloo can gather int16.

    Viewing its bits as a 16-bit float would not do, since torch may cast the tensor.
    """
    return shards.like(value, shards.local(value).int()) if value.dtype == torch.int16 else value


def _equals(value: Any, default: Any) -> bool:
    return isinstance(value, int | float | str | None) and value == default


def _counts(steps: list[Any]) -> list[Any]:
    """Read the step counters as numbers, with one transfer for each device rather than one for each counter."""
    for device in {step.device for step in steps if isinstance(step, Tensor)}:
        here = [i for i, step in enumerate(steps) if isinstance(step, Tensor) and step.device == device]
        for i, count in zip(here, torch.stack([steps[i].reshape(()) for i in here]).tolist(), strict=True):
            steps[i] = count
    return steps
