"""Building the CUDA back end for GPUs that are not there."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import needs_triton, python

from fusestep.backends.cuda import ops
from fusestep.backends.portable import interpreter, numbers
from fusestep.compiler.program import PRIMITIVES

#: The KiB of shared memory that one program may use: on a T4, an RTX 4090, an H100, an RTX 5090 and an MI300X.
SHARED_MEMORY = {"cuda 75": 64, "cuda 89": 99, "cuda 90": 227, "cuda 120": 99, "hip gfx942": 64}
KERNELS = {"trial", "measure", "total", "fetch", "decide", "reduce", "prepare", "update", "elementwise"}
KERNELS |= {"sort_rows", "gather_rows", "scatter_rows", "squares", "normalize"}


@needs_triton
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kind_of_kernel_compiles_and_fits(target, tmp_path):
    script = Path(__file__).with_name("compile_for.py").read_text()
    kernels = json.loads(python(script, *target.split(), TRITON_CACHE_DIR=str(tmp_path)))
    assert {name for _, name, _, _ in kernels} == KERNELS | (
        {"symmetric"} if target in ("cuda 90", "cuda 120") else set()
    )
    assert max(shared for _, _, shared, _ in kernels) <= SHARED_MEMORY[target] * 1024
    assert not any(re.search(r"\batom\.|_atomic", code) for *_, code in kernels)
    if target.startswith("hip"):
        return

    flushes = ".ftz" if version("triton").startswith("3.5.") else ""  # it divides and takes roots without subnormals
    first = {(case, name): code.replace(flushes, "") for case, name, _, code in reversed(kernels)}
    for case in ("plain", "narrow", "factored"):
        update, reading = first[case, "update"], first[case, "reduce" if case == "factored" else "measure"]
        assert "ld.global.v4" in reading and "ld.global.v4" in update and "st.global.v4" in update
        assert case == "factored" or ("div.rn.f32" in update and "sqrt.rn.f32" in update)
        assert not any(text in update for text in ("fma.", "approx", "ftz"))
    # A thread of the norm takes 64 elements, by one of two branches. Its float64 work must not be for each of those.
    assert len(re.findall(r"\b(?:add|mul|fma|div|rcp|cvt)\.\S*f64", first["plain", "measure"])) < 16


def test_triton_and_the_portable_back_end_cover_every_primitive():
    assert set(ops.OPS) == set(PRIMITIVES) == {*interpreter.OPS, "convert", "bitcast"}
    assert {*numbers.OPS, "block_max"} == set(interpreter.OPS)
