"""The checksum of ``.oam`` files: 64-bit FNV-1a.

Each step of the hash depends on the one before, so it cannot be vectorised. It is compiled with LLVM for speed.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable

import numpy as np

from fusestep._llvm import jit

START = 0xCBF29CE484222325

_SOURCE = f"""
define i64 @fnv1a(ptr %data, i64 %size, i64 %start) {{
entry:
  br label %loop
loop:
  %index = phi i64 [0, %entry], [%next, %loop]
  %hash = phi i64 [%start, %entry], [%mixed, %loop]
  %address = getelementptr i8, ptr %data, i64 %index
  %byte = load i8, ptr %address
  %wide = zext i8 %byte to i64
  %joined = xor i64 %hash, %wide
  %mixed = mul i64 %joined, {0x100000001B3}
  %next = add i64 %index, 1
  %done = icmp eq i64 %next, %size
  br i1 %done, label %exit, label %loop
exit:
  ret i64 %mixed
}}
"""


def fnv1a(data: bytes | bytearray | memoryview, start: int = START) -> int:
    """Return the hash of ``data``. To hash in pieces, pass the hash of the earlier bytes as ``start``."""
    if not len(data):
        return start
    array = np.frombuffer(data, dtype=np.uint8)
    return _compiled()[0](array.ctypes.data, array.size, start)


def of_chunks(chunks: Iterable[bytes | memoryview]) -> int:
    """Return the hash of all the chunks, one after another."""
    return functools.reduce(lambda start, chunk: fnv1a(chunk, start), chunks, START)


@functools.cache
def _compiled() -> tuple[Callable[[int, int, int], int], jit.Library]:
    """Return the compiled function, and the library that must stay alive for as long as it is called."""
    library = jit.Library(_SOURCE, jit.host())
    signature = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64)
    return signature(library.address("fnv1a")), library
