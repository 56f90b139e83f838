"""Run ``void kernel(context)`` on several threads at once.

torch's own OpenMP threads are used where they can be reached. They spin for a while after each
operator, so a second pool competes with them for the cores.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from fusestep._compat.symbols import native_symbol

#: Below this many elements for each thread, waking one costs more than it saves.
_GRAIN = 1 << 14

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def launch(kernel: int, context: int, elements: int = 0) -> None:
    """Returns when every thread has."""
    threads = torch.get_num_threads()
    if threads == 1 or elements < 2 * _GRAIN:
        _Kernel(kernel)(context)
    elif (parallel := _openmp()) is not None:
        # Always the whole team: OpenMP would end the spare threads, and torch start them again.
        parallel(kernel, context, threads, 0)
    else:
        helpers = [_pool(os.getpid(), threads).submit(_Kernel(kernel), context) for _ in range(threads - 1)]
        try:
            _Kernel(kernel)(context)
        finally:
            for helper in helpers:
                helper.result()


def description() -> str:
    return "torch's OpenMP threads" if _openmp() else "a thread pool, as torch's threads cannot be reached"


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    address = native_symbol("GOMP_parallel")
    return None if address is None else _Parallel(address)


@functools.lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(threads - 1, thread_name_prefix="fusestep")
