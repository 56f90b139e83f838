"""Vector forms of exp, log and the like: those of SLEEF, which torch's x86 builds export."""

from __future__ import annotations

import functools

from fusestep._compat.symbols import native_symbol
from fusestep.compiler.program import LIBRARY_FUNCTIONS

#: They take this many float32 values, in one AVX register.
LANES = 8


def name_of(op: str) -> str:
    return f"Sleef_{op}f8_u10"


@functools.cache
def symbols() -> dict[str, int]:
    """The addresses of those that this torch has."""
    addresses = {name_of(op): native_symbol(name_of(op)) for op in LIBRARY_FUNCTIONS}
    return {name: address for name, address in addresses.items() if address}
