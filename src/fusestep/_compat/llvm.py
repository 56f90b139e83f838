"""Private access to llvmlite 0.44, the release that numba 0.61 needs."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm


@functools.cache
def context() -> Any:
    """Return an LLVM context of our own, whose pointers are opaque.

    In LLVM 15 that is a choice. llvmlite's switch for it would apply to numba too, which needs typed pointers.
    """
    if llvm.llvm_version_info[0] > 15:
        return llvm.create_context()
    llvm.initialize()
    return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
