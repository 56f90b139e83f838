"""Run a compiled function, ``void kernel(context)``, on several threads at once.

torch's own OpenMP threads are used if they can be reached, and a thread pool otherwise. torch's threads spin for a
while after each operator, so a second pool has to compete with them for the cores.

A forked process always uses the pool. OpenMP's threads do not survive a fork, and it would wait for them for ever.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fusestep._compat.symbols import native_symbol

#: With fewer elements than this for a thread, waking it costs more than it saves.
_GRAIN = 1 << 14
#: The bit that Linux sets in the flags of a process that was forked and has not called ``exec``.
_PF_FORKNOEXEC = 0x40
_IMPORTING_PROCESS = os.getpid()

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def launch(kernel: int, context: int, elements: int = 0) -> None:
    """Call the function at the address ``kernel`` on every thread, and return when all have finished.

    ``elements`` is the size of the work. If it is small, only the calling thread runs the kernel.
    """
    threads = torch.get_num_threads()
    if threads == 1 or elements < 2 * _GRAIN:
        _Kernel(kernel)(context)
    elif (parallel := _openmp(os.getpid())) is not None:
        # Always use all the threads. With fewer, OpenMP would end the spare ones, and torch would start them again.
        parallel(kernel, context, threads, 0)
    else:
        helpers = [_pool(os.getpid(), threads).submit(_Kernel(kernel), context) for _ in range(threads - 1)]
        try:
            _Kernel(kernel)(context)
        finally:
            for helper in helpers:
                helper.result()


def description() -> str:
    """Say which threads run the kernels, for ``explain``."""
    return "torch's OpenMP threads" if _openmp(os.getpid()) else "a thread pool, as torch's threads cannot be reached"


@functools.lru_cache(maxsize=1)
def _openmp(process: int) -> Callable[[int, int, int, int], None] | None:
    """Return the function that starts a parallel region in torch's OpenMP library, if this process can use one."""
    address = native_symbol("GOMP_parallel")
    return None if address is None or process != _IMPORTING_PROCESS or _linux_says_forked() else _Parallel(address)


def _linux_says_forked() -> bool:
    """Ask the kernel, which also knows of a fork that came before fusestep was imported."""
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


@functools.lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Return the fallback thread pool. ``process`` is part of the cache's key, as threads do not survive a fork."""
    return ThreadPoolExecutor(threads - 1, thread_name_prefix="fusestep")
