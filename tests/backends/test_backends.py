"""Building the CUDA back end without a device."""

import pytest
from harness import needs_triton, python

from fusestep.backends.cuda import ops
from fusestep.backends.portable import interpreter
from fusestep.compiler.program import PRIMITIVES

#: Builds the CUDA back end for CPU tensors, and prints the PTX of each kernel in place of loading it.
COMPILE = """
import sys, types, torch, triton, fusestep
from triton.backends.compiler import GPUTarget
from fusestep.backends import selection
from fusestep.backends.cuda import launch, runtime

def compile_kernel(kernel, warps, device, examples, **options):
    pointers = {torch.float64: "*fp64", torch.int64: "*i64", torch.int32: "*i32"}
    kinds = [pointers[value.dtype] if torch.is_tensor(value) else "i32" for value in examples]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds)))
    options |= {"num_warps": warps, **runtime.OPTIONS}
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    print(kernel.__name__, compiled.asm["ptx"], "=====")

runtime.compile_kernel, runtime.upload = compile_kernel, lambda tensor, device: tensor
runtime.TableUploader = lambda *_: types.SimpleNamespace(hold=id)
selection.backend_for = lambda device: launch.CudaBackend

dtypes = (torch.bfloat16,) if sys.argv[1] == "factored" else (torch.float32, torch.bfloat16, torch.half, torch.double)
params = [torch.nn.Parameter(torch.ones(16, 256, dtype=dtype)) for dtype in dtypes]
for param in params:
    param.grad = torch.ones_like(param)
storage = {"state_dtype": torch.int8, "master_weights": "stochastic"} if sys.argv[1] == "narrow" else {}
groups = [{"params": params[:3], **storage}, {"params": params[3:], "rule": fusestep.rules.sgd, "momentum": 0.9}]
(fusestep.Adafactor(params) if sys.argv[1] == "factored" else fusestep.AdamW(groups))._prepare()
"""


@needs_triton
@pytest.mark.parametrize("kind", ["wide", "narrow", "factored"])
def test_triton_compiles_for_sm_90_with_wide_accesses_and_exact_arithmetic(kind, tmp_path):
    kernels = [
        text.split(maxsplit=1) for text in python(COMPILE, kind, TRITON_CACHE_DIR=str(tmp_path)).split("=====")[:-1]
    ]
    assert all(".target sm_90" in ptx and "atom." not in ptx for _, ptx in kernels)
    first = dict(reversed(kernels))
    update, reduce = first["fusestep_update"], first.get("fusestep_reduce", first["fusestep_measure"])
    assert "ld.global.v4" in reduce and "ld.global.v4" in update and "st.global.v4" in update
    assert kind == "factored" or ("div.rn.f32" in update and "sqrt.rn.f32" in update)
    assert not any(text in update for text in ("fma.", "approx", "ftz"))


def test_triton_and_the_portable_back_end_cover_every_primitive():
    assert set(ops.OPS) == set(PRIMITIVES) == {*interpreter.OPS, "convert", "bitcast"}
