"""Read versions 1 to 3 of ``.oam``, OA's model file, and write version 3.

OA is a separate machine-learning engine (Python package ``oapython``; C++ in its 0.7 releases, Rust in 0.8), which
saves a model's weights, buffers and optimizer state in one such file.

Read ``layout.py`` first, for the structure of a file. ``optimizers.py`` maps OA's optimizers to fusestep's.
"""

from fusestep.checkpoint.formats.oam.reader import OamReader
from fusestep.checkpoint.formats.oam.writer import OamWriter

__all__ = ["OamReader", "OamWriter"]
