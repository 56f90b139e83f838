"""Write a file from front to back, although its header holds the checksums of what follows.

Mounts of object stores refuse a seek back. So the tensors are read twice: for the checksums, and for the write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import xxhash

Chunks = Iterable[bytes | memoryview]
#: Yields the bytes of one part of a file, anew on each call.
Part = Callable[[], Chunks]


def xxh3(chunks: Chunks) -> int:
    """Return the 64-bit XXH3 hash of all the chunks, one after another."""
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)  # unlike the one-call form, this releases the GIL in every version of xxhash
    return digest.intdigest()


def write_in_order(
    file: BinaryIO,
    header: Callable[[list[int]], bytes],
    parts: Sequence[Part],
    checksum: Callable[[Chunks], int] = xxh3,
) -> None:
    """Write the ``header`` for each part's ``checksum``, and then the parts.

    Only if another thread changes a tensor between the two readings does this go back, to write the file again.
    """
    if checksum is xxh3:
        checksums = expected = [xxh3(part()) for part in parts]
    else:  # a slow checksum is taken only once
        digests = [xxhash.xxh3_64() for _ in parts]
        checksums = [checksum(_passing(part(), digest.update)) for part, digest in zip(parts, digests, strict=True)]
        expected = [digest.intdigest() for digest in digests]
    start = file.write(header(checksums))
    if [xxh3(_passing(part(), file.write)) for part in parts] != expected:
        file.seek(start)
        checksums = [checksum(_passing(part(), file.write)) for part in parts]
        file.seek(0)
        file.write(header(checksums))


def _passing(chunks: Chunks, consume: Callable[[bytes | memoryview], object]) -> Iterator[bytes | memoryview]:
    for chunk in chunks:
        consume(chunk)
        yield chunk
