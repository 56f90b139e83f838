"""Agree with ``GradScaler`` on who unscales the gradients."""

from __future__ import annotations

import sys
from typing import Any

#: Methods through which a wrapper forwards the read of an attribute to the optimizer inside it.
_FORWARDERS = ("__getattr__", "__getattribute__", "_step_supports_amp_scaling")


class UnscalesUnlessWrapped:
    """The attribute ``_step_supports_amp_scaling``: true on the optimizer itself, and false through a wrapper.

    If it is true, ``GradScaler`` sets ``grad_scale`` and ``found_inf`` on the object that it was given, and leaves the
    rest to the step. A wrapper that passed the truth on would get those two, and the step inside it would apply scaled
    gradients. If it is false, ``GradScaler`` unscales and skips by itself, which is right for any wrapper.
    """

    def __get__(self, optimizer: Any, owner: type | None = None) -> bool:
        if optimizer is None:
            return True
        # Lightning's wrappers derive from the optimizer's class, and forward or copy its attributes.
        if vars(optimizer).get("_address") != id(optimizer):
            return False
        reader = sys._getframe(1)
        return all(frame.f_code.co_name not in _FORWARDERS for frame in (reader, reader.f_back) if frame)
