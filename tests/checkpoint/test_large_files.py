"""A file is verified, inspected and loaded without the memory to hold it, and nothing that is loaded writes to it."""

import contextlib
import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from harness import python
from torch import nn

import fusestep
from fusestep.checkpoint import conversion, formats
from fusestep.cli import inspection

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("error:.*not writable"),
]

SIZE = 128 << 20


def kilobytes(file, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc", file).read_text())[1])


@contextlib.contextmanager
def spare_memory(size):
    """Let the process take only ``size`` more bytes of writable memory, as a system with strict overcommit would."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (kilobytes("self/status", "VmData") * 1024 + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def resident_bytes(path):
    """Return how much of a mapped file is in this process's memory."""
    sizes = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss:\s*(\d+)", Path("/proc/self/smaps").read_text())
    assert sizes
    return 1024 * sum(map(int, sizes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    model = nn.ParameterDict({"small": torch.arange(4.0), "large": torch.zeros(SIZE // 4)})
    model["large"].detach()[-1] = torch.inf
    for suffix in (".safetensors", ".oam"):
        fusestep.save(folder / f"run{suffix}", model=model)
    torch.save(model.state_dict(), folder / "run.pt")
    yield folder
    for path in folder.iterdir():
        path.unlink()


def test_a_file_larger_than_ram_loads(tmp_path):
    size = 2048 * (kilobytes("meminfo", "MemTotal") + kilobytes("meminfo", "SwapTotal"))
    header = {
        "small": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]},
        "large": {"dtype": "U8", "shape": [size], "data_offsets": [16, 16 + size]},
    }
    path, model = tmp_path / "sparse.safetensors", nn.ParameterDict({"small": torch.zeros(4)})
    text = json.dumps(header).encode().ljust(248)
    path.write_bytes(len(text).to_bytes(8, "little") + text + torch.arange(4.0).numpy().tobytes())
    os.truncate(path, 256 + 16 + size)
    try:
        assert fusestep.load(path, model=model, strict=False).unexpected == ("large",)
    finally:
        path.unlink()
    assert model["small"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("suffix", [".safetensors", ".oam", ".pt"])
def test_a_file_larger_than_the_memory_limit_is_inspected_and_loaded(suffix, folder):
    path, model = folder / f"run{suffix}", nn.ParameterDict({"small": torch.zeros(4)})
    torch.zeros(1 << 20).sum()  # starts torch's threads, whose stacks count as memory
    with spare_memory(SIZE - (8 << 20)):
        report = inspection.examine(path)
        if suffix != ".pt":
            fusestep.load(path, model=model, strict=False)
            assert model["small"].tolist() == [0, 1, 2, 3]
    assert report["whole"] and report["nonfinite"] == 1


@pytest.mark.parametrize("suffix", [".safetensors", ".oam", ".pt"])
def test_verifying_and_scanning_leave_the_file_out_of_memory(suffix, folder):
    reader = formats.reader(folder / f"run{suffix}")
    assert all(checksum.matches for checksum in reader.verify())
    assert sum(int(piece.count_nonzero()) for piece in reader.scan(reader.contents().model["large"])) == 1
    assert resident_bytes(reader.path) < SIZE // 4


def test_a_hook_may_edit_the_state_in_place_and_the_file_stays_as_it_was(tmp_path):
    def reset(optimizer, state_dict):
        state_dict["state"][0]["momentum_buffer"].zero_()

    param, path = nn.Parameter(torch.ones(4)), tmp_path / "run.safetensors"
    opt, param.grad = fusestep.SGD([param], lr=0.1, momentum=0.9), torch.ones(4)
    opt.step()
    fusestep.save(path, optimizer=opt)
    before = path.read_bytes()
    opt.register_load_state_dict_pre_hook(reset)
    fusestep.load(path, optimizer=opt)
    assert not opt.state[param]["momentum_buffer"].any() and path.read_bytes() == before


def test_a_torch_file_that_was_zipped_again_with_compression_keeps_its_values(tmp_path):
    torch.save({"weight": torch.arange(4.0)}, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "small.pt", "w") as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    conversion.convert(tmp_path / "small.pt", tmp_path / "run.safetensors", False, False)
    assert formats.read(tmp_path / "run.safetensors").model["weight"].tolist() == [0, 1, 2, 3]


HOOK = """
import errno, mmap, sys, torch, fusestep
def strict_mmap(*arguments, map=mmap.mmap, **keywords):
    if keywords.get("access") != mmap.ACCESS_READ:
        raise OSError(errno.ENOMEM, "Cannot allocate memory")
    return map(*arguments, **keywords)
def reset(optimizer, state_dict):
    state_dict["state"][0]["momentum_buffer"].zero_()
param = torch.nn.Parameter(torch.ones(4))
opt, param.grad = fusestep.SGD([param], lr=0.1, momentum=0.9), torch.ones(4)
opt.step()
fusestep.save(sys.argv[1], optimizer=opt)
opt.register_load_state_dict_pre_hook(reset)
mmap.mmap = strict_mmap
fusestep.load(sys.argv[1], optimizer=opt)
print(opt.state[param]["momentum_buffer"].tolist())
"""


def test_a_hook_may_edit_the_state_of_a_file_that_is_mapped_read_only(tmp_path):
    assert python(HOOK, tmp_path / "run.safetensors") == "[0.0, 0.0, 0.0, 0.0]\n"
