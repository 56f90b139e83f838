"""Compile every kind of Triton kernel for a GPU that is not there, and print what came of each as JSON.

Usage: ``python compile_for.py cuda 89``, or ``hip gfx942``. Plans are built for CPU tensors, and nothing is launched.
"""

import contextlib
import json
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep import functional
from fusestep.backends import selection
from fusestep.backends.cuda import launch, runtime

kind, name = sys.argv[1:]
target = GPUTarget(kind, int(name), 32) if kind == "cuda" else GPUTarget(kind, name, 64)
triton.runtime.driver.set_active(
    types.SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
)
torch.version.hip = "7" if kind == "hip" else None
torch.cuda.get_device_capability = lambda device: divmod(int(name), 10)
torch.cuda.device = contextlib.nullcontext
results, case = {}, None


def note(compiled, index):
    code = compiled.asm["ptx" if kind == "cuda" else "amdgcn"]
    results.setdefault(compiled.hash, [case, compiled.name.removeprefix("fusestep_"), compiled.metadata.shared, code])
    return lambda *arguments: None


runtime._launcher, runtime.upload = note, lambda tensor, device: tensor
runtime.TableUploader = lambda *_: types.SimpleNamespace(hold=id)
selection.backend_for = lambda device: launch.CudaBackend


def params(shape, *dtypes):
    tensors = [torch.ones(shape, dtype=dtype, requires_grad=True) for dtype in dtypes]
    for tensor in tensors:
        tensor.grad = torch.ones_like(tensor)
    return tensors


case = "plain"
backend = fusestep.AdamW(params((16, 256), torch.float32))._prepare()._plan.launchers[0].backend
backend.avoid_copy_engines()
backend.total(backend.sums, backend.sums)
(param,) = params((8,), torch.float32)
functional.adamw_step(param.detach(), param.grad, None, functional.AdamWOptions(0.1))
launch.CudaBackend.row_mover(1000, torch.ones(8, 64), [torch.ones(8, 64), torch.ones(8, 64, dtype=torch.int8)])
runtime.triton_problem(torch.device("cpu"))

case = "narrow"
narrow = {"params": params((16, 256), torch.bfloat16), "state_dtype": torch.int8, "master_weights": "stochastic"}
fusestep.AdamW([narrow, {"params": params((4,), torch.half, torch.double), "rule": fusestep.rules.sgd}])._prepare()

case = "factored"
fusestep.Adafactor(params((16, 256), torch.bfloat16) + params((4, 4, 3, 3), torch.bfloat16))._prepare()

case = "matrices"
fusestep.Muon(params((256, 512), torch.bfloat16) + params((512, 256), torch.bfloat16))._prepare()
print(json.dumps(list(results.values())))
