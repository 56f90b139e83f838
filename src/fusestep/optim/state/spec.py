"""What a parameter's state must hold, and the one place where given state is made to fit that.

State comes from three sides: a step finds it in ``optimizer.state``, ``load_state_dict`` is handed it, and a
checkpoint brings it for one of torch's optimizers. Each of them calls ``StateSpec.check`` and then ``fitted``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import pinned
from fusestep.optim.checks import Problems
from fusestep.optim.memory_plan import MemoryPlan
from fusestep.optim.options import GroupSpec
from fusestep.optim.param_rule import state_axes
from fusestep.optim.state import packing
from fusestep.optim.state.counters import is_counter, new_seed, read_count
from fusestep.optim.state.masters import holds, master
from fusestep.optim.state.storage import storage_of
from fusestep.optim.state.tensor_spec import (
    StateTensorSpec,
    check_tensor,
    converted,
    copied_beside,
    fits,
    placed,
    start_value,
)
from fusestep.rules.state_keys import AVERAGE, MASTER_KEYS, SEED
from fusestep.rules.torch_format import format_of
from fusestep.rules.weight_average import AVERAGE_STATE
from fusestep.sharding import shards


@dataclass(frozen=True, eq=False)
class StateSpec:
    """The state that one parameter needs under its group's rule and storage options.

    The methods take and return state as ``packing.gathered`` gives it, with each 8-bit tensor as one value.
    """

    param: Tensor
    #: The master, if there is one, then the rule's state: the order in which the kernel takes them.
    tensors: Sequence[StateTensorSpec]
    #: Whether anything is rounded stochastically, so that the state needs a seed.
    has_seed: bool = False
    #: Whether ``step`` is there only to tell the rule that its state is new. torch's SGD tells by the missing buffer.
    step_marks_new_state: bool = False
    #: Whether ``tensors`` are kept on the host.
    offloaded: bool = False

    @classmethod
    def of(cls, param: Tensor, group_spec: GroupSpec, group: Mapping[str, Any], memory: MemoryPlan) -> StateSpec:
        """Return the spec of a parameter of ``group``."""
        storage, offloaded = storage_of(param, group_spec), memory.offloads(param)

        def held(dtype: torch.dtype) -> torch.dtype:
            return dtype.to_complex() if param.is_complex() else dtype

        weight = storage.weight
        tensors = (
            [StateTensorSpec(weight.master_key, held(weight.dtypes[1]), is_moment=False)] if weight.master_key else []
        )
        for state, stored in zip(group_spec.specialization.state_for(param.ndim), storage.state, strict=True):
            start, axes = group_spec.rule._start(group, state), state_axes(param, group_spec, state)
            keeps_axes = state.shape != "scalar" and not format_of(group_spec.rule).squeezed
            dtype = stored.compute_dtype if stored.packed else stored.dtypes[0]
            packed_as = stored if stored.packed else None
            tensors.append(
                StateTensorSpec(
                    state.name,
                    dtype if state.shape else held(dtype),
                    start,
                    state.nonnegative,
                    packed_as,
                    axes,
                    keeps_axes,
                    is_moment=state is not AVERAGE_STATE,
                )
            )
        rule = group_spec.rule
        marks = (
            rule.takes_step and format_of(rule).step is None and len(storage.state) > group_spec.specialization.averages
        )
        tensors = [replace(tensor, offloaded=True) for tensor in tensors] if offloaded else tensors
        return cls(param, tensors, storage.stochastic, marks, offloaded)

    @functools.cached_property
    def kernel_keys(self) -> tuple[str, ...]:
        """The keys in ``optimizer.state[param]`` of the tensors that the kernel takes, in order."""
        return ("step", *(key for spec in self.tensors for key in spec.keys))

    @functools.cached_property
    def watched_keys(self) -> tuple[str, ...]:
        """``kernel_keys``, then the other keys under which a step must notice that the user has put a new value."""
        unpacked = (spec.key for spec in self.tensors if spec.packing)
        return (*self.kernel_keys, *unpacked, *[SEED] * self.has_seed)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of this rank's ``tensors``."""
        shape, total = shards.local(self.param).shape, 0
        for spec in self.tensors:
            size = math.prod(length for axis, length in enumerate(shape) if axis not in spec.reduced_axes)
            total += size + packing.scale_count(size) * 2 if spec.packing else size * spec.dtype.itemsize
        return total

    def following_edits(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return ``state`` with the entries that torch does not have brought in line with those that it has.

        Code written for torch cuts, casts, sets and deletes the moments by hand, and knows nothing of our entries.
        """
        result = dict(state)
        has_moments = True
        for spec in self.tensors:
            value = result.get(spec.key)
            if spec.is_moment:
                has_moments &= value is not None
            elif isinstance(value, Tensor):
                # A master or an average that no longer belongs to the weight is dropped, and starts again from it.
                spoiled = spec.dtype == torch.int16 and not holds(value.dtype, spec.dtype)
                if spoiled or value.shape != self.param.shape:
                    del result[spec.key]
        if self.step_marks_new_state and (not has_moments or result.get("step") is None):
            result["step"] = int(has_moments)
        return result

    def check(self, name: str, state: Mapping[str, Any], problems: Problems) -> None:
        """Add to ``problems`` why ``state`` cannot be fitted. A missing tensor is no problem."""
        for spec in self.tensors:
            if state.get(spec.key) is not None:
                check_tensor(name, state[spec.key], spec.template(self.param), spec, problems)
        if self.has_seed and state.get(SEED) is not None:
            read_count(name, state[SEED], problems, SEED)

    def is_ready(self, state: Mapping[str, Any]) -> bool:
        """Return whether a kernel can use ``state``, which passed ``check``, with nothing converted or added."""
        if not is_counter(state.get("step"), self.param):
            return False
        return all(fits(state.get(spec.key), spec.template(self.param), spec) for spec in self.tensors)

    def fitted(self, state: Mapping[str, Any], *, share: bool) -> dict[str, Any]:
        """Return ``state``, which passed ``check``, with the dtypes, device, strides and placement that it needs.

        A master, an average or a seed that is not needed is dropped, and unknown keys are kept. With ``share``, the
        result keeps the very objects that need no change; without it, everything is a copy.
        """
        specs = {spec.key: spec for spec in self.tensors}
        result: dict[str, Any] = {}
        for key, value in state.items():
            if key in specs:
                if value is not None:
                    template = specs[key].template(self.param)
                    usable = share and fits(value, template, specs[key])
                    result[key] = value if usable else converted(value, template, specs[key])
            elif key == SEED:
                if value is not None and self.has_seed:
                    result[key] = new_seed(read_count(key, value, Problems()))
            elif key != AVERAGE and key not in MASTER_KEYS:
                result[key] = value if share else copied_beside(value, self.param)
        return result

    def unpinned(self, state: Mapping[str, Any]) -> list[str]:
        """Return the keys of the offloaded tensors that are missing or not in pinned memory. Codes are not gathered."""
        device = shards.local(self.param).device
        tensors = {key: shards.local(state.get(key)) for key in self.kernel_keys[1:] if self.offloaded}
        return [key for key, t in tensors.items() if not (isinstance(t, Tensor) and pinned.is_pinned_for(t, device))]

    def pinned(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return fitted state, with its codes not gathered, after moving what is offloaded into pinned memory."""
        keys = [key for key in self.unpinned(state) if key in state]
        sources = [shards.local(state[key]) for key in keys]
        copies = map(Tensor.copy_, pinned.empty_like(sources, shards.local(self.param).device), sources)
        return state | {key: shards.like(state[key], copy) for key, copy in zip(keys, copies, strict=True)}

    def completed(self, state: Mapping[str, Any], default_seed: int) -> dict[str, Any]:
        """Return ``state`` with each missing tensor at its starting value, and with a seed if it needs one."""
        result = dict(state)
        for spec in self.tensors:
            if result.get(spec.key) is None and spec.start is None:
                # A master that starts now adds nothing to the weight, and joining the two takes large temporaries.
                weight = self.param if MASTER_KEYS.isdisjoint(state) else master(self.param, state)
                result[spec.key] = placed(weight, spec.template(self.param), spec.dtype)
            elif result.get(spec.key) is None:
                result[spec.key] = start_value(spec.template(self.param), spec)
        if self.has_seed and result.get(SEED) is None:
            result[SEED] = new_seed(default_seed)
        return result
