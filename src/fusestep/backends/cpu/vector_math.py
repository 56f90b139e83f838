"""Find vectorised versions of exp, log and the like. They are SLEEF's, which torch's x86 builds export."""

from __future__ import annotations

import functools

from fusestep._compat.symbols import native_symbol
from fusestep.compiler.program import LIBRARY_FUNCTIONS

#: How many float32 values each of these functions takes, in one AVX register.
LANES = 8


def name_of(op: str) -> str:
    return f"Sleef_{op}f8_u10"


@functools.cache
def symbols() -> dict[str, int]:
    """Return the name and address of each SLEEF function that this build of torch has."""
    addresses = {name_of(op): native_symbol(name_of(op)) for op in LIBRARY_FUNCTIONS}
    return {name: address for name, address in addresses.items() if address}
