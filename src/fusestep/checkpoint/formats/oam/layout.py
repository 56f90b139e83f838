"""The binary layout of an ``.oam`` file: a header, a table of sections, and from byte ``PAGE`` on, the sections.

All records are little-endian, and have no padding other than their reserved bytes.
"""

from __future__ import annotations

import enum
import struct

import torch

from fusestep.errors import DamagedCheckpoint

MAGIC = b"OAM\0"
VERSION = 3
PAGE = 4096
MAX_SECTIONS = 32
MAX_RANK = 8
#: The number of elements that share a scale in a quantized tensor.
BLOCK = 32

#: Magic, version, section count, file size, file checksum.
HEADER = struct.Struct("<4sII4xQQ32x")
FILE_CHECKSUM = slice(24, 32)
#: Type, compression, position, size, compressed size, checksum.
TABLE_ENTRY = struct.Struct("<IB7xQQQQ20x")
#: Architecture, config version, flags, width, layers, vocabulary, size of the opaque data, three element types.
CONFIG = struct.Struct("<32sIIIIII3s49x")
#: Tensor count, zero.
TENSOR_COUNT = struct.Struct("<II")
#: Name, position, size, element type, rank, encoding, block size, zero, eight extents.
TENSOR_ENTRY = struct.Struct("<128sQQBBBBI8Q")
#: Kind, learning rate, beta1, beta2, epsilon, weight decay, steps, elements in each array.
OPTIMIZER = struct.Struct("<16s5fqQ16x")
#: Phase, step, bytes seen, environment steps, learning rate, metric, whether lower is better, the metric's name.
PROGRESS = struct.Struct("<B3xqQQffB3x32s32x")

DEFAULT_CONFIG = CONFIG.pack(b"RustModule", 1, 0, 0, 0, 256, 0, bytes(3))
DEFAULT_PROGRESS = PROGRESS.pack(0, 0, 0, 0, 3e-4, 0.0, 1, b"loss")

#: The dtypes, indexed by their code in a file.
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int32, torch.uint8, torch.float64),
    *(torch.int16, torch.int64, torch.uint16, torch.uint32, torch.uint64, torch.bool),
    *(torch.complex64, torch.complex128),
)


class Section(enum.IntEnum):
    """The type code of a section. Config and Progress are required.

    Weights holds the trained parameters. State is OA's word for buffers; optimizer state is in Optimizer. The kernel
    cache is obsolete, and only its checksum is verified.
    """

    CONFIG = 1
    WEIGHTS = 2
    STATE = 3
    OPTIMIZER = 4
    PROGRESS = 5
    KERNEL_CACHE = 6

    @property
    def title(self) -> str:
        return f"{self.name.replace('_', ' ').capitalize()} section"


class Encoding(enum.IntEnum):
    """The way a tensor is stored: as it is, or as 4-bit or 8-bit codes with a float32 scale for each block."""

    DENSE = 0
    Q4 = 1
    Q8 = 2


def text(field: bytes, what: str) -> str:
    """Decode a text field up to its first zero byte, ignoring the rest. ``what`` names the field in the error."""
    value, zero, _ = field.partition(b"\0")
    try:
        if zero:
            return value.decode()
    except UnicodeDecodeError:
        pass
    raise DamagedCheckpoint(f"{what} is not UTF-8 that ends in a zero byte")


def check_config(record: bytes) -> None:
    if len(record) < CONFIG.size or len(record) != CONFIG.size + CONFIG.unpack_from(record)[6]:
        raise DamagedCheckpoint("its Config section has the wrong size")
    name, *_, codes = CONFIG.unpack_from(record)
    text(name, "the architecture's name")
    if max(codes) >= len(DTYPES):
        raise DamagedCheckpoint(f"its Config section has the unknown element type {max(codes)}")


def check_progress(record: bytes) -> None:
    if len(record) != PROGRESS.size:
        raise DamagedCheckpoint("its Progress section has the wrong size")
    text(PROGRESS.unpack(record)[-1], "the metric's name")
