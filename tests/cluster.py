"""Run a test in several real processes, joined by gloo on loopback, or in one with NCCL."""

import copy
import datetime
import faulthandler
import functools
import math
import multiprocessing
import os
import runpy
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusestep
from fusestep.sharding import meshes

LIMIT = 150  # seconds

_context = multiprocessing.get_context("forkserver")
_MODULES = ["fsdp", "checkpoint.state_dict", "tensor.parallel", "optim"]
_context.set_forkserver_preload(["fusestep", "pytest", "torch._dynamo", *(f"torch.distributed.{m}" for m in _MODULES)])


def launch(function, size, *arguments, backend="gloo", codes=None, **keywords):
    """Call a test module's function on each rank. Fails with the ranks' tracebacks, or at the time limit."""
    with tempfile.TemporaryDirectory() as folder:
        job = (function.__code__.co_filename, function.__name__, arguments, keywords)
        processes = [_context.Process(target=_main, args=(rank, size, backend, folder, job)) for rank in range(size)]
        deadline = time.monotonic() + LIMIT
        try:
            for process in processes:
                process.start()
            while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
                if any(Path(folder).glob("error*")):
                    deadline = min(deadline, time.monotonic() + 2)
                time.sleep(0.02)
            exit_codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        errors = sorted(Path(folder).glob("error*"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, f"exit codes {exit_codes}\n" + "\n".join(
            f"{path.name}: {path.read_text()}" for path in errors[:1]
        )
        assert exit_codes == (codes or [0] * size), "None means that the time ran out"


def on_ranks(size, backend="gloo"):
    """Decorate a test so that it runs in ``size`` processes."""

    def decorate(test):
        return functools.wraps(test)(lambda **fixtures: launch(test, size, backend=backend, **fixtures))

    return decorate


def _main(rank, size, backend, folder, job):
    file, name, arguments, keywords = job
    try:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        meshes.MIN_RANKS = 1 if backend == "nccl" else meshes.MIN_RANKS
        faulthandler.enable()
        torch.set_num_threads(1)
        torch.manual_seed(0)
        warnings.simplefilter("error", fusestep.FusestepWarning)
        warnings.filterwarnings("ignore", "loss_scale=.* was never called")
        device = torch.device("cuda", rank) if backend == "nccl" else None
        timeout = datetime.timedelta(seconds=LIMIT)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank, device_id=device)
        function = runpy.run_path(file)[name]
        getattr(function, "__wrapped__", function)(*arguments, **keywords)
        if keywords.get("lonely") is None:
            dist.barrier()
    except BaseException:
        Path(folder, f"error on rank {rank}").write_text(traceback.format_exc()[-1500:])
    os._exit(0)


class Net(nn.Module):
    """Its shards are uneven on 2 to 4 ranks, and some of the last layer's are empty."""

    def __init__(self, width=8):
        super().__init__()
        self.first = nn.Linear(5, width)
        self.up, self.down = nn.Linear(width, 16), nn.Linear(16, width)
        self.odd, self.norm, self.last = nn.Linear(width, 7), nn.LayerNorm(7), nn.Linear(7, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        return self.last(self.norm(self.odd(x + self.down(self.up(x).tanh()))))


def shard_on_cpu(model):
    """Apply FSDP2 over all ranks. By default it would put each rank on a GPU, if the machine has any."""
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def pair(dtype=torch.float32, device="cpu", seed=0):
    """Return a model to spread over the ranks, and a copy that each rank trains alone."""
    torch.manual_seed(seed)
    model = Net().to(device, dtype)
    return model, copy.deepcopy(model)


def batch(step, dtype=torch.float32, device="cpu"):
    return torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).to(device, dtype)


def backward(model, opt, x):
    getattr(opt, "scale", lambda loss: loss)((model(x) - 1).float().square().mean()).backward()


def full_tensor(tensor):
    """Gather a DTensor from all ranks. A plain tensor is only detached."""
    if not hasattr(tensor, "full_tensor"):
        return tensor.detach()
    sendable = torch.int32 if tensor.dtype == torch.int16 else tensor.dtype
    return tensor.detach().to(tensor.device_mesh.device_type, sendable).full_tensor().to(tensor.dtype)


def local_shard(tensor):
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def inject_nan(model, rank):
    """Put one NaN in a gradient, on ``rank`` only."""
    if dist.get_rank() == rank:
        next(local_shard(p.grad) for p in model.parameters() if local_shard(p).numel()).view(-1)[0] = math.nan


def assert_same_weights(model, alone, tolerance=2e-5):
    for (name, param), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        gap = float((full_tensor(param).cpu().float() - expected.detach().cpu().float()).abs().max())
        assert gap <= tolerance, f"{name} is off by {gap}"


def count_calls(name):
    """Patch the collective ``name``, and return a list that gains the arguments of each later call."""
    calls, original = [], getattr(dist, name)
    setattr(dist, name, lambda *arguments, **keywords: calls.append(arguments) or original(*arguments, **keywords))
    return calls


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def spread(model, layout, device="cpu"):
    """Return the wrapped model, and which of how many parts of a batch this rank takes."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if layout.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=layout != "ddp"), rank, size
    if layout == "tp":
        return tensor_parallel(model, init_device_mesh(device, (size,))), 0, 1
    if layout in ("fsdp", "offload"):
        options = {"offload_policy": CPUOffloadPolicy(pin_memory=device != "cpu")} if layout == "offload" else {}
        fully_shard(model.up, mesh=(mesh := init_device_mesh(device, (size,))), **options)
        return fully_shard(model, mesh=mesh, **options), rank, size
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "hsdp":
        return fully_shard(model, mesh=mesh), rank, size
    return fully_shard(tensor_parallel(model, mesh["inner"]), mesh=mesh["outer"]), rank // 2, 2


def placed(value, mesh, placements):
    return nn.Parameter(distribute_tensor(value.clone(), mesh, placements) if placements else value.clone())


def give_gradients(params, plain):
    for param, other in zip(params, plain, strict=True):
        other.grad = torch.randn_like(other)
        sharded = isinstance(param, DTensor)
        param.grad = (
            distribute_tensor(other.grad.clone(), param.device_mesh, param.placements)
            if sharded
            else other.grad.clone()
        )
