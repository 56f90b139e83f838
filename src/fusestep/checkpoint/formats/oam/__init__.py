"""``.oam``, the model file of the OA engine. Versions 1 to 3 are read, and version 3 is written."""

from fusestep.checkpoint.formats.oam.reader import OamReader
from fusestep.checkpoint.formats.oam.writer import OamWriter

__all__ = ["OamReader", "OamWriter"]
