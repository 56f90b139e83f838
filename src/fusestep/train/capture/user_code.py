"""Tell the user's own code, whose variables a captured step watches, from that of libraries."""

from __future__ import annotations

import os
import re
import sys
import sysconfig

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_BUILT_IN = (sysconfig.get_path("stdlib"), "<frozen")
#: These are libraries even when they run from a clone. Following their variables would take minutes.
_PACKAGES = (
    "fusestep",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "datasets",
    "diffusers",
    "sentence_transformers",
)


def is_user_file(file: str | None) -> bool:
    """Return whether the file is the user's own: not built in, installed, or part of a well-known package."""
    if file is None or file.startswith(_BUILT_IN) or _INSTALLED.search(file):
        return False
    folders = (folder for name in _PACKAGES for folder in getattr(sys.modules.get(name), "__path__", ()))
    return not any(file.startswith(folder + os.sep) for folder in folders)


def is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is None or cls.__module__ == "__main__" or is_user_file(getattr(module, "__file__", None))
