"""Choosing a back end, and building the CUDA one without a device."""

import warnings

import pytest
import torch
from harness import needs_triton, python

from fusestep.backends import plain_torch, selection
from fusestep.backends.cuda import ops
from fusestep.compiler.program import PRIMITIVES

COMPILE = """
import sys, torch, triton, fusestep
from triton.backends.compiler import GPUTarget
from fusestep.backends.cuda import codegen, runtime

dtypes = torch.float32, torch.bfloat16, torch.half, torch.double
params = [torch.nn.Parameter(torch.ones(4096, dtype=dtype)) for dtype in dtypes]
for param in params:
    param.grad = torch.ones_like(param)
from fusestep.rules.sgd import sgd
narrow = sys.argv[1] == "narrow"
storage = {"state_dtype": torch.int8, "master_weights": "stochastic"} if narrow else {}
opt = fusestep.AdamW([{"params": params[:3], **storage}, {"params": params[3:], "rule": sgd, "momentum": 0.9}])
opt.step()
tiling = codegen.ROUNDING_TILING if narrow else codegen.Tiling()
kernels = runtime.load(codegen.step_source(opt._plan.launchers[0]._table.layout, tiling))
signature = dict(scalars="*fp64", entries="*i64", owners="*i32", control="*fp64", sums="*fp64")
signature |= dict(sum_count="i32", entry_count="i32", first_block="i32")
for name in ("measure", "decide", "update"):
    options = {"num_warps": getattr(tiling, f"{name}_warps"), **runtime.OPTIONS}
    kernel = triton.compiler.ASTSource(kernels[f"fusestep_{name}"], signature)
    print(triton.compile(kernel, target=GPUTarget("cuda", 90, 32), options=options).asm["ptx"], "=====")
"""


@needs_triton
@pytest.mark.parametrize("storage", ["wide", "narrow"])
def test_triton_compiles_for_sm_90_with_wide_accesses_and_exact_arithmetic(storage, tmp_path):
    measure, decide, update, _ = python(COMPILE, storage, TRITON_CACHE_DIR=str(tmp_path)).split("=====")
    assert all(".target sm_90" in ptx and "atom." not in ptx for ptx in (measure, decide, update))
    assert "ld.global.v4" in measure and "ld.global.v4" in update and "st.global.v4" in update
    assert "div.rn.f32" in update and "sqrt.rn.f32" in update
    assert not any(text in update for text in ("fma.", "approx", "ftz"))


def test_triton_and_plain_torch_cover_every_primitive():
    assert set(ops.OPS) == set(PRIMITIVES) == {*plain_torch.OPS, "convert", "bitcast"}


def test_another_device_gets_plain_torch_and_one_warning():
    selection._backend.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = {selection.backend_for(torch.device("xpu", index)) for index in range(2)}
    assert chosen == {plain_torch.TorchBackend}
    assert len(caught) == 1 and "'xpu' with plain torch" in str(caught[0].message)
