"""Follow the memory of one forward and backward pass, on a copy of the model that has shapes and no values."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusestep._compat.dispatch import TorchDispatchMode, fake_mode
from fusestep.graph.recorder import tensors_in
from fusestep.optim.backward.passes import nodes
from fusestep.sharding import shards
from fusestep.validation import invalid


class Stretch(NamedTuple):
    """A stretch of the pass, which ends when a parameter gets its gradient, or with the pass itself."""

    #: The most bytes that were alive during it, without the model and without finished gradients.
    peak: int
    param: Tensor | None


def without_values(
    model: nn.Module, device: torch.device, mode: contextlib.AbstractContextManager[Any]
) -> tuple[nn.Module, dict[Tensor, Tensor]]:
    """Return a copy of the model whose tensors are made on ``device`` inside ``mode``, and the twin of each tensor."""
    others = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    twins: dict[Tensor, Tensor] = {}
    with mode:
        for tensor in (*model.parameters(), *model.buffers(), *others):
            shard = shards.local(tensor)
            twin = torch.empty_strided(shard.shape, shard.stride(), dtype=shard.dtype, device=device)
            twins[tensor] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    return copy.deepcopy(model, {id(tensor): twin for tensor, twin in twins.items()}), twins


def trace(model: nn.Module, loss: Callable[[Any], Tensor]) -> list[Stretch]:
    """Run ``loss`` and its backward pass on fake tensors. They are on a GPU if there is one, to choose its kernels."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    meter, mode = _AllocationMeter(), fake_mode()
    fake_model, twins = without_values(model, device, mode)
    for tensor, twin in twins.items():
        meter.ignore(twin)
        if twin.requires_grad:
            twin.register_post_accumulate_grad_hook(functools.partial(meter.arrive, tensor))
    with mode, meter, torch.enable_grad(), torch.random.fork_rng([]):
        try:
            with device:
                result: Any = loss(fake_model)
        except RuntimeError as error:
            advice = f"its tensors have no values, and are on '{device}', but it raised {error!r}"
            raise invalid("loss", loss, advice) from error
        is_loss = isinstance(result, Tensor) and result.numel() == 1 and result.grad_fn is not None
        # Backward would leave fake gradients in any real parameter.
        if not is_loss or any(getattr(node, "variable", None) in twins for node in nodes([result.grad_fn])):
            raise invalid("loss", loss, "return a tensor of one number, computed with the model that it is given")
        torch.autograd.backward(result)
    return [*meter.stretches, Stretch(meter.peak, None)]


class _AllocationMeter(TorchDispatchMode):
    """Counts the bytes of each storage from the operator that returns it until it dies."""

    def __init__(self) -> None:
        super().__init__()
        self.stretches: list[Stretch] = []
        self.peak = self._alive = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and id(storage := tensor.untyped_storage()) not in self._sizes:
                self._watch(storage, storage.nbytes())
        self.peak = max(self.peak, self._alive)
        return result

    def ignore(self, tensor: Tensor) -> None:
        self._forget(id(tensor.untyped_storage()))
        self._watch(tensor.untyped_storage(), 0)

    def arrive(self, param: Tensor, twin: Any) -> None:
        if twin.grad.layout == torch.strided:
            self.ignore(twin.grad)
        self.stretches.append(Stretch(self.peak, param))
        self.peak = self._alive

    def _watch(self, storage: torch.UntypedStorage, size: int) -> None:
        self._sizes[id(storage)] = size
        self._alive += size
        weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key: int) -> None:
        self._alive -= self._sizes.pop(key, 0)
