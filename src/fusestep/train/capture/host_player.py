"""Replay a recording on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep._compat.dispatch import below_autograd
from fusestep.train.capture.segments import CodeSegment, SegmentedRecording, Values, resolve


class HostPlayer:
    """Replays a recording by calling its generated functions and fused steps in order."""

    def __init__(self, segmented: SegmentedRecording) -> None:
        self._segmented = segmented

    def play(self, values: Values, scalars: Sequence[Any], parameters: Sequence[Tensor]) -> Any:
        """Replay one call, and return the step function's result."""
        segmented = self._segmented
        for index in segmented.gradients:  # as ``zero_grad`` does, before the new ones are allocated
            parameters[index].grad = None
        with below_autograd():
            for segment in segmented.segments:
                if isinstance(segment, CodeSegment):
                    segmented.run(segment, values, scalars)
                else:
                    segment.hooks.run(
                        **{name: resolve(operand, values, scalars) for name, operand in segment.arguments}
                    )
        publish_gradients_and_versions(segmented, values, parameters)
        return segmented.result(values, scalars)


def publish_gradients_and_versions(segmented: SegmentedRecording, values: Values, parameters: Sequence[Tensor]) -> None:
    """Set each ``.grad``, and increment the written inputs' version counters, as the eager step would have."""
    for index, ref in segmented.gradients.items():
        parameters[index].grad = None if ref is None else values[ref.id]
    if segmented.written_inputs:
        increment_version([values[key] for key in segmented.written_inputs if not values[key].is_inference()])
