"""The gradients that ``offload="all"`` keeps on the host, from backward until the step."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fusestep.backends import pinned
from fusestep.optim.checks import dense_strides, has_layout
from fusestep.optim.state.tensor_spec import placed
from fusestep.sharding import shards


class HostGradients:
    """A pinned buffer for each parameter's gradient, laid out like its shard. They outlive any one plan.

    Copies may be under way. Whoever reads or writes a buffer on the host must first wait for the plan's rings.
    """

    def __init__(self) -> None:
        self.buffers: dict[Tensor, Tensor] = {}
        #: The parameters whose buffers hold a gradient now.
        self.held: set[Tensor] = set()

    def missing_bytes(self, dtypes: Mapping[Tensor, torch.dtype]) -> int:
        """Return how much memory ``allocate`` would take."""
        return sum(shards.local(p).numel() * dtype.itemsize for p, dtype in dtypes.items() if not self._fits(p, dtype))

    def allocate(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        """Have a buffer for each of these parameters, with its dtype, and for no other.

        A gradient that loses its buffer, because its parameter was frozen, moved or cast, goes back to ``.grad``.
        """
        for param in [param for param in self.buffers if param not in dtypes or not self._fits(param, dtypes[param])]:
            if param in self.held and self.buffers[param].shape == shards.local(param).shape:
                dtype = getattr(param, "grad_dtype", param.dtype) or self.buffers[param].dtype
                gradient = placed(self.gradient(param), param, dtype)
                param.grad = gradient if param.grad is None else gradient.add_(param.grad)
            self.held.discard(param)
            del self.buffers[param]
        for param, dtype in dtypes.items():
            if param not in self.buffers:
                self.buffers[param] = _new_buffer(param, dtype)

    def put(self, param: Tensor, gradient: Tensor) -> None:
        """Hold a copy of a gradient that is placed like its parameter. Afterwards a new plan is needed."""
        if not self._fits(param, gradient.dtype):
            with pinned.allocating(self.missing_bytes({param: gradient.dtype})):
                self.buffers[param] = _new_buffer(param, gradient.dtype)
        self.buffers[param].copy_(shards.local(gradient))
        self.held.add(param)

    def gradient(self, param: Tensor) -> Tensor:
        """Return the buffer of a parameter, as a ``DTensor`` if that is one."""
        return shards.like(param, self.buffers[param])

    def _fits(self, param: Tensor, dtype: torch.dtype) -> bool:
        buffer, shard = self.buffers.get(param), shards.local(param)
        if buffer is None or (buffer.dtype, buffer.shape) != (dtype, shard.shape):
            return False
        return has_layout(buffer, dense_strides(shard))


def _new_buffer(param: Tensor, dtype: torch.dtype) -> Tensor:
    shard = shards.local(param)
    with torch.inference_mode(False):
        template = torch.empty_strided(shard.shape, dense_strides(shard), dtype=dtype, device="meta")
        return pinned.empty_like([template], shard.device)[0]
