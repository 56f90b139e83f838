"""Compile and load the native scan, if this build of torch allows it."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import sysconfig
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusestep._compat.symbols import native_symbol
from fusestep._compat.tensors import cuda_dispatch_bits, dispatch_bits, implementation_address
from fusestep._llvm import jit
from fusestep.errors import FusestepWarning
from fusestep.tensor_check.native import codegen
from fusestep.tensor_check.native.offsets import find_offsets, read_word

#: The releases 2.x of torch on which ``tests/tensor_check`` has passed. Run it on a new one before adding that.
_TESTED_MINORS = range(9, 17)

# PYFUNCTYPE keeps the GIL held, which the scan needs because it calls Python's C API.
_Function = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)


class NativeScan(NamedTuple):
    """The entry points of the loaded scan. ``codegen.py`` says what each takes and returns."""

    scan_gradients: Callable[[Any, Any, int], int]
    scan_state: Callable[[Any, Any, int], int]
    same_items: Callable[[Any, Any, int], int]
    #: The address of the ``TensorImpl`` that torch stores in place of a missing gradient.
    undefined: int
    #: Keeps the machine code loaded.
    library: jit.Library


@functools.cache
def load() -> NativeScan | None:
    """Return the native scan, or ``None`` if it is not tested with this torch. If it is and yet fails, warn too."""
    if not is_tested(str(torch.__version__)):
        return None
    try:
        return _load()
    except (AttributeError, LookupError):
        warn_of_python_scan()
        return None


def is_tested(version: str) -> bool:
    """Return whether this is a final release of a tested series, on Linux, under a Python with the usual objects."""
    series = re.fullmatch(r"2\.(\d+)\.\d+(\+(cpu|cu\d+|rocm[\d.]+))?", version)
    is_usual = sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return is_usual and series is not None and int(series[1]) in _TESTED_MINORS


def _load() -> NativeScan:
    addresses = {name: native_symbol(name) for name in codegen.TORCH_FUNCTIONS}
    symbols = {name: address for name, address in addresses.items() if address}
    with torch.inference_mode(False):
        real, complex_tensor = torch.zeros(3, device="cpu"), torch.zeros(5, dtype=torch.complex64, device="cpu")
        # A plain tensor, one with the conjugate bit, and one with the negative bit.
        samples = [real, complex_tensor.conj(), complex_tensor.conj().imag]
        offsets = find_offsets(samples)
        without_gradient = torch.zeros(1, device="cpu", requires_grad=True)
    if len(symbols) < len(addresses) or offsets is None:
        raise LookupError

    for name in codegen.PYTHON_FUNCTIONS:
        symbols[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    plain_keys = dispatch_bits(real) | cuda_dispatch_bits()
    lazy_keys = (dispatch_bits(samples[1]) | dispatch_bits(samples[2])) & ~plain_keys
    library = jit.Library(codegen.scan_source(offsets, plain_keys, lazy_keys), jit.host(), symbols)
    autograd_meta = read_word(implementation_address(without_gradient) + offsets.autograd_meta)
    undefined = read_word(autograd_meta + offsets.grad)
    scan_gradients, scan_state, same_items = (
        _Function(library.address(name)) for name in ("scan_gradients", "scan_state", "same_items")
    )
    return NativeScan(scan_gradients, scan_state, same_items, undefined, library)


def warn_of_python_scan() -> None:
    warnings.warn(
        f"fusestep cannot reach the C interface of torch {torch.__version__} here, so it checks tensors "
        "in Python. The results are the same, but each step takes about a microsecond more per tensor.",
        FusestepWarning,
        stacklevel=3,
    )
