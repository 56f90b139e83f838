"""``BaseOptimizer``, which adds a few conveniences to torch's interface, and ``NoOpOptimizer``."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from fusestep.errors import GroupMismatch, InvalidOption, InvalidParameter, UnknownParameter
from fusestep.optim.groups import ParamIndex
from fusestep.optim.options import group_lr
from fusestep.optim.state.masters import master
from fusestep.optim.state.restore import unpack
from fusestep.optim.state.state_map import StateMap
from fusestep.validation import invalid, real_number

_T = TypeVar("_T")
_ids = itertools.count(1)


class BaseOptimizer(torch.optim.Optimizer):
    """The members that ``FusedOptimizer`` and ``NoOpOptimizer`` have in common."""

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._param_index = ParamIndex()  # torch's constructor adds the groups
        super().__init__(params, defaults)
        self.state = StateMap(dict)
        self._id = next(_ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._param_index = ParamIndex()
        if "_id" not in self.__dict__:  # torch's load_state_dict also calls this, and the id must survive that
            self._id = next(_ids)

    @property
    def id(self) -> int:
        """A number that identifies this optimizer within the process. It is never reused, and a copy gets a new one."""
        return self._id

    @property
    def learning_rate(self) -> float:
        """The learning rate of all groups. Setting it sets every group's, and reading it raises if they differ."""
        group_rates = [group_lr(group) for group in self._groups_with_lr()]
        rates = [float(rate) for rate in group_rates]
        # A rate held in a tensor is rounded to its dtype, so it can match a Python number only to that precision.
        tolerance = max(
            torch.finfo(r.dtype).eps if isinstance(r, Tensor) and r.is_floating_point() else 0 for r in group_rates
        )
        if not all(math.isclose(rate, rates[0], rel_tol=tolerance) for rate in rates):
            raise InvalidOption(
                f"the groups have different learning rates, {rates}; read param_groups[i]['lr'] instead",
                option="lr",
                value=rates,
            )
        return rates[0]

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        rate = _check_rate(value)
        for group in self._groups_with_lr():
            if isinstance(group["lr"], Tensor) and group["lr"].is_floating_point():
                group["lr"].detach().fill_(rate)
            else:
                group["lr"] = rate

    def belongs_to(self, device: torch.device | str | int) -> bool:
        """Return whether every parameter is on ``device``.

        Args:
            device: A device, or its name or index. One with no index, such as ``"cuda"``, matches any of its type.
        """
        try:
            wanted = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise invalid("device", device, 'name one such as "cpu" or "cuda:0"') from error
        devices = {param.device for group in self.param_groups for param in group["params"]}
        return all(actual.type == wanted.type and wanted.index in (None, actual.index or 0) for actual in devices)

    def master(self, param: Tensor) -> Tensor:
        """Return a copy of a parameter's value at the full precision that the optimizer keeps.

        Inside ``averaged``, that is its average.

        Args:
            param: One of this optimizer's parameters.

        Returns:
            A float32 tensor, or float64 for a float64 parameter, or their complex counterparts. For a 16-bit
                parameter under ``master_weights="exact"``, it includes the bits that the parameter cannot hold.

        Raises:
            UnknownParameter: The tensor is not one of this optimizer's parameters.
        """
        if self._param_index.group_of(param, self.param_groups) is None:
            raise UnknownParameter("this tensor is not one of the optimizer's parameters")
        return self._master(param)

    def _master(self, param: Tensor) -> Tensor:
        return master(param, self.state.get(param, {}))

    def _groups_with_lr(self) -> list[dict[str, Any]]:
        groups = [group for group in self.param_groups if "lr" in group]
        if not groups:
            raise InvalidOption("this optimizer's rule has no keyword `lr`", option="lr", value=None)
        return groups


class NoOpOptimizer(BaseOptimizer):
    """An optimizer that updates nothing, for a training step that does its own updates.

    It stands in where a trainer or scheduler needs an optimizer. It has no parameters, only a learning rate.

    Args:
        lr: The learning rate, at least 0. Schedulers change it, and your code reads it from ``learning_rate``.

    Examples:
        >>> import fusestep
        >>> opt = fusestep.NoOpOptimizer(lr=0.1)
        >>> schedule = torch.optim.lr_scheduler.StepLR(opt, step_size=1, gamma=0.5)
        >>> opt.step()
        >>> schedule.step()
        >>> opt.learning_rate
        0.05
    """

    def __init__(self, lr: float = 0.0) -> None:
        super().__init__([{"params": []}], {"lr": _check_rate(lr)})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _T]) -> _T: ...

    def step(self, closure: Callable[[], _T] | None = None) -> _T | None:
        """Call ``closure``, where trainers may put the whole training step, and do nothing else.

        Args:
            closure: A function to call with autograd on.

        Returns:
            What ``closure`` returned, or ``None``.
        """
        return run_closure(closure)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse the group, since its parameters would never be updated.

        Args:
            param_group: Any parameter group.

        Raises:
            InvalidParameter: Always, except for the constructor's own empty group.
        """
        if self.param_groups:
            raise InvalidParameter("a NoOpOptimizer would never update these parameters; use another optimizer")
        super().add_param_group(param_group)

    def torch_state_dict(self) -> dict[str, Any]:
        """Return a copy of the state dict, which is already in torch's format."""
        return copy.deepcopy(self.state_dict())

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raise the error that ``load_state_dict`` would, without changing anything.

        Args:
            state_dict: The state dict to check.
        """
        entries, (group,) = unpack(state_dict, 1)
        if entries or group["params"]:
            raise GroupMismatch("the state dict has parameters, but a NoOpOptimizer has none")
        _check_rate(group_lr(group) if "lr" in group else None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the learning rate, and whatever else a scheduler has put in the group.

        Args:
            state_dict: The state dict of a ``NoOpOptimizer``.

        Raises:
            GroupMismatch: The state dict has parameters, or more than one group.
        """
        self.check_state_dict(state_dict)
        super().load_state_dict(state_dict)

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss unchanged, since there is no loss scale.

        Args:
            loss: The loss.
        """
        return loss

    def explain(self) -> str:
        """Return a line saying that the step does nothing."""
        return "no parameters and no kernels: the step does nothing"

    @property
    def step_count(self) -> int:
        """Always 0, since nothing is updated."""
        return 0

    @property
    def grad_norm(self) -> None:
        """Always ``None``, since no gradient is measured."""
        return None

    @property
    def skipped(self) -> Tensor:
        """Always a false bool tensor, since no step is skipped."""
        return torch.tensor(False, device="cpu")


def run_closure(closure: Callable[[], _T] | None) -> _T | None:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _check_rate(value: Any) -> float:
    rate = real_number(value)
    if rate is None or not 0 <= rate < math.inf:
        raise invalid("lr", value, "use a finite number, at least 0")
    return rate
