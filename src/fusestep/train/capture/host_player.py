"""Replay on the CPU: the generated code, with the fused step in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep._compat.dispatch import below_autograd
from fusestep.train.capture.segments import Code, Script, Values, resolve


class HostPlayer:
    def __init__(self, script: Script) -> None:
        self._script = script

    def play(self, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]) -> Any:
        script = self._script
        for index in script.gradients:  # as ``zero_grad`` does, before the new ones are allocated
            parameters[index].grad = None
        with below_autograd():
            for part in script.parts:
                if isinstance(part, Code):
                    script.run(part, values, scalars)
                else:
                    part.hooks.run(**{name: resolve(operand, values, scalars) for name, operand in part.arguments})
        finish(script, values, parameters)
        return script.result(values, scalars)


def finish(script: Script, values: Values, parameters: Sequence[Tensor]) -> None:
    """Leave gradients and versions as the body would have."""
    for index, ref in script.gradients.items():
        parameters[index].grad = None if ref is None else values[ref.id]
    if script.written:
        increment_version([values[key] for key in script.written if not values[key].is_inference()])
