"""Back ends to run a test on, and small tools for comparing with torch."""

import contextlib
import importlib.util
import math
import os
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fusestep.backends import rounds, selection
from fusestep.backends.portable.launch import TorchBackend
from fusestep.optim import memory_plan
from fusestep.optim.backward import buckets
from fusestep.optim.state import storage

HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
READS_OLD_PICKLES = torch.__version__ < "2.16"
needs_grad_dtype = pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
#: Triton 3.5's interpreter is no ``KernelInterface``, and checks a tensor descriptor's strides in the wrong unit.
HAS_OLD_INTERPRETER = HAS_TRITON and not torch.cuda.is_available() and version("triton").startswith("3.5.")

on_real_devices = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

#: The back ends that the ``device`` fixture runs a test on.
BACKENDS = ["cpu", "torch"]
if torch.cuda.is_available():
    BACKENDS += [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-torch")]
else:
    BACKENDS += [pytest.param("triton-interpreter", marks=needs_triton)]


def use_backend(name, monkeypatch):
    """Make optimizers use the back end called ``name``, and return the device to put tensors on."""
    if name.endswith("torch"):
        monkeypatch.setattr(selection, "backend_for", lambda device: TorchBackend)
    if name == "triton-interpreter":
        backend_class = _interpreted_backend(monkeypatch)
        monkeypatch.setattr(selection, "backend_for", lambda device: backend_class)
    return torch.device("cuda:0" if name.startswith("cuda") else "cpu")


def use_small_rounds(assign=setattr):
    assign(memory_plan, "has_own_memory", lambda tensor: True)
    assign(rounds, "UNIT", 256)
    assign(buckets, "_FEWEST", 200)
    assign(storage, "FEWEST_NARROW", 8)


def _interpreted_backend(monkeypatch):
    """Return the CUDA back end, patched to run its own source and table on CPU tensors, in Triton's interpreter."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from fusestep.backends.cuda import launch, runtime

    def binary_op(self, left, right, op, original=InterpreterBuilder.binary_op):
        """The interpreter labels a comparison with its operands' type, and then broadcasts it as such."""
        result = original(self, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def patch_tensor(tensor, *scope, original=interpreter._patch_lang_tensor):
        """The interpreter holds a loop's bound as an array of one element, which NumPy no longer makes an int of."""
        original(tensor, *scope)
        assign = scope[0].set_attr if scope else setattr  # Triton 3.5 has no scope
        assign(tensor, "__index__", lambda self: self.handle.data.item())

    def create_fma(self, x, y, z):
        """The interpreter rounds the product, which a fused multiply-add must not."""
        return TensorHandle((x.data.astype(np.longdouble) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    class TableUploader:
        def __init__(self, words, head, target, scratch):
            self.copy_head = target[:head].copy_
            self.send = lambda whole: target.copy_(words) if whole else self.copy_head(words[:head])
            self.finish = self.hold = lambda *_: None

    def compile_kernel(kernel, warps, device, examples, **options):
        kernel.fn.__globals__["libdevice"] = _NumpyLibdevice()

        def launch(programs, *arguments):
            with np.errstate(all="ignore"):
                kernel[(programs,)](*arguments)

        return launch

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(InterpreterBuilder, "create_fma", create_fma)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(runtime, "TableUploader", TableUploader)
    monkeypatch.setattr(runtime, "compile_kernel", compile_kernel)
    monkeypatch.setattr(runtime, "has_descriptors", lambda device: True)
    monkeypatch.setattr(runtime, "upload", lambda tensor, device: tensor)
    return launch.CudaBackend


class _NumpyLibdevice:
    """Stands in for CUDA's maths library, which Triton's interpreter cannot call."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        renamed = {"pow": np.power, "erf": np.vectorize(math.erf)}
        function = renamed.get(name) or getattr(np, name if hasattr(np, name) else f"arc{name[1:]}")

        def call(*operands):
            template = max(operands, key=lambda operand: len(operand.shape))
            data = function(*(operand.handle.data for operand in operands)).astype(template.handle.data.dtype)
            return tl.core.tensor(TensorHandle(data, template.handle.dtype), template.type)

        return call


def parameters(device, shapes=((5,), (33, 7), (2100,)), dtype=torch.float32):
    """Return random parameters with random gradients."""
    params = [torch.nn.Parameter(randn(shape, dtype, device)) for shape in shapes]
    new_gradients(params)
    return params


def twins(params):
    """Return new parameters with the same values."""
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def randn(shape, dtype, device):
    """Return a random tensor. It is drawn on the CPU, so that every device gets the same values."""
    return torch.randn(shape, dtype=wide(dtype)).to(dtype).to(device)


def new_gradients(params, scale=1.0):
    for param in params:
        param.grad = randn(param.shape, param.dtype, param.device) * scale


def wide(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64


def oracle(optimizer_class, params, max_grad_norm=None, loss_scale=1.0, **options):
    """Run one of torch's optimizers on float64 copies of ``params``. Its ``step`` takes the originals' gradients."""
    copies = [p.detach().to("cpu", wide(p.dtype), copy=True).contiguous().requires_grad_() for p in params]
    optimizer = optimizer_class(copies, **options)

    def step(max_grad_norm=max_grad_norm):
        for param, copy in zip(params, copies, strict=True):
            copy.grad = None if param.grad is None else param.grad.to("cpu", copy.dtype) / loss_scale
        norm = torch.nn.utils.clip_grad_norm_(copies, max_grad_norm or math.inf)
        optimizer.step()
        return norm

    return SimpleNamespace(params=copies, optimizer=optimizer, step=step)


def assert_follows(opt, params, reference, tolerance=5e-6):
    """Assert that the master weights of ``opt`` are close to the weights of ``reference``, an ``oracle``."""
    for param, expected in zip(params, reference.params, strict=True):
        actual = opt.master(param).to("cpu", expected.dtype)
        torch.testing.assert_close(actual, expected.detach(), rtol=tolerance, atol=tolerance)


def bits(tensor):
    return tensor.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def snapshot(opt):
    """Return the bits of the weights and of the state, and the step count, for exact comparisons."""
    params = [param for group in opt.param_groups for param in group["params"]]
    states = [{key: bits(value) for key, value in opt.state.get(param, {}).items()} for param in params]
    return [bits(param) for param in params], states, opt.step_count


def settle_autograd(device):
    """Take a backward pass. A GPU's autograd thread may hold the one before it for a moment after that has returned."""
    torch.ones((), device=device, requires_grad=True).mul(2).backward()


def python(code, *arguments, **environment):
    """Run code in a new process, outside Triton's interpreter, and return what it prints."""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | environment
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def gpu_kernels(action):
    """Return the names of the kernels that ``action`` launches, in order, without memory copies."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
        torch.cuda.synchronize()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    on_device = [event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    return [name for name in on_device if not name.startswith(("Memcpy", "Optimizer.step"))]


@contextlib.contextmanager
def no_waiting():
    """Raise if anything inside the context makes the host wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
