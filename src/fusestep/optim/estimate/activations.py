"""Follow the memory of one forward and backward pass, on a copy of the model that has shapes and no values."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusestep._compat.dispatch import TorchDispatchMode, fake_mode
from fusestep.graph.recorder import tensors_in
from fusestep.validation import invalid


class Arrival(NamedTuple):
    """A stretch of the pass, which ends when a parameter gets its gradient, or with the pass itself."""

    #: The most bytes that were alive during it, without the model and without finished gradients.
    peak: int
    param: Tensor | None


def trace(model: nn.Module, loss: Callable[[Any], Tensor]) -> list[Arrival]:
    """Run ``loss`` and its backward pass on fake tensors. They are on a GPU if there is one, to choose its kernels."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    meter, mode = _AllocationMeter(), fake_mode()
    twins: dict[int, Any] = {}
    with mode:
        for tensor in (*model.parameters(), *model.buffers()):
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
            twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
            meter.ignore(twins[id(tensor)])
            if tensor.requires_grad:
                twins[id(tensor)].register_post_accumulate_grad_hook(functools.partial(meter.arrive, tensor))
    fake_model = copy.deepcopy(model, twins)
    with mode, meter, torch.enable_grad(), torch.random.fork_rng([]):
        try:
            with device:
                result = loss(fake_model)
        except RuntimeError as error:
            advice = f"its tensors have no values, and are on '{device}', but it raised {error!r}"
            raise invalid("loss", loss, advice) from error
        if not isinstance(result, Tensor) or result.numel() != 1 or not result.requires_grad:
            raise invalid("loss", loss, "return a tensor of one number, computed with the model that it is given")
        torch.autograd.backward(result)
    return [*meter.arrivals, Arrival(meter.peak, None)]


class _AllocationMeter(TorchDispatchMode):
    """Counts the bytes of each storage from the operator that returns it until it dies."""

    def __init__(self) -> None:
        super().__init__()
        self.arrivals: list[Arrival] = []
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
        self.arrivals.append(Arrival(self.peak, param))
        self.peak = self._alive

    def _watch(self, storage: torch.UntypedStorage, size: int) -> None:
        self._sizes[id(storage)] = size
        self._alive += size
        weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key: int) -> None:
        self._alive -= self._sizes.pop(key, 0)
