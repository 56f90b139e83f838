"""Damage is refused, and a save that fails leaves the previous file whole."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from harness import python
from torch import nn
from training import Training, mutate

import fusestep
from fusestep.checkpoint import files
from fusestep.checkpoint.formats import native
from fusestep.cli.bench.machine import peak_memory

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def split(data):
    size = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + size]), data[8 + size :]


def joined(header, body, seal=True):
    text = header if isinstance(header, bytes) else json.dumps(header, separators=(",", ":")).encode()
    head = bytearray(len(text).to_bytes(8, "little") + text)
    if seal and text.startswith(native._HEADER_PREFIX):
        head[native._SEAL] = native.seal(head)
    return bytes(head) + body


def test_every_flipped_bit_and_every_cut_is_refused(path):
    model = nn.Linear(2, 1)
    fusestep.save(path, model=model, extra={"a": 1}, random=False)
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(whole):
            for value in [*(byte ^ 1 << bit for bit in range(8)), byte]:
                file.seek(place)
                file.write(bytes([value]))
                if value != byte:
                    with pytest.raises((fusestep.DamagedCheckpoint, fusestep.UnsupportedFormat)):
                        fusestep.load(path, model=model)
        for size in [len(whole) + 1, *reversed(range(len(whole)))]:
            file.truncate(size)
            with pytest.raises(fusestep.DamagedCheckpoint, match=r"cut short|empty|appended"):
                fusestep.load(path, model=model)


def test_a_damaged_tensor_is_named_and_nothing_changes(path):
    fusestep.save(path, **Training().run(2).parts)
    data = bytearray(path.read_bytes())
    header, body = split(data)
    data[len(data) - len(body) + header["optimizer/last.bias/exp_avg"]["data_offsets"][0]] ^= 1
    path.write_bytes(data)
    target = Training(seed=1).run(1)
    before = target.state()
    with pytest.raises(fusestep.DamagedCheckpoint, match=r"optimizer/last\.bias/exp_avg") as caught:
        fusestep.load(path, **target.parts)
    assert target.state() == before and caught.value.path == path


def _newer(path):
    fusestep.save(path)
    header, body = split(path.read_bytes())
    header["__metadata__"]["fusestep.version"] = "2"
    path.write_bytes(joined(header, body))


def _rewritten(path):
    safetensors.torch.save_file({"a": torch.ones(1)}, path, {"fusestep.version": "1"})


def _claims(size):
    return lambda path: path.write_bytes(
        joined({"a": {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}}, b"")
    )


def _huge_header(path):
    path.write_bytes((10**8 + 1).to_bytes(8, "little") + b'{"')
    os.truncate(path, 10**8 + 9)


def _oam(path):
    fusestep.save(path.with_suffix(".oam"), model=nn.Linear(1, 1))
    path.with_suffix(".oam").rename(path)


WRONG = {
    "missing": (lambda path: None, FileNotFoundError, "No such file"),
    "folder": (lambda path: path.mkdir(), fusestep.UnsupportedFormat, "folder"),
    "pickle": (lambda path: torch.save({}, path), fusestep.UnsupportedFormat, "torch.save.*fusestep convert"),
    "oam": (_oam, fusestep.UnsupportedFormat, "suffix .oam"),
    "text": (lambda path: path.write_text("version https://git-lfs"), fusestep.UnsupportedFormat, "not a safetensors"),
    "newer": (_newer, fusestep.UnsupportedFormat, "version 2.*upgrade"),
    "rewritten": (_rewritten, fusestep.DamagedCheckpoint, "another tool"),
    "a terabyte": (_claims(2**38), fusestep.DamagedCheckpoint, "cut short"),
    "overflow": (_claims(2**64), fusestep.DamagedCheckpoint, "malformed"),
    "huge header": (_huge_header, fusestep.DamagedCheckpoint, "limit"),
    "deep": (lambda path: path.write_bytes(joined(b'{"a":' * 10**6, b"")), fusestep.DamagedCheckpoint, "nests"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_file_gets_a_clear_error(case, path):
    make, error, message = WRONG[case]
    make(path)
    with pytest.raises(error, match=message) as caught:
        fusestep.load(path, model=nn.Linear(1, 1))
    assert isinstance(caught.value, fusestep.CheckpointError) and str(path) in str(caught.value)


ODD = [None, True, -1, 0, 3, 2**63, 10**400, 1.5, "", "F32", "first.bias", [], [[]], [0, 0], ["a"], {}, {"a": 1}]
ODD += [{"$": kind, "value": value} for kind in ("tensor", "complex tensor") for value in ("frozen", "first.weight")]
ODD += [{"$": kind, "value": v} for kind in ("tuple", "dict", "numpy", "float", "bytes", "set") for v in ([], "nan", 1)]


@pytest.mark.filterwarnings("ignore::fusestep.FusestepWarning")
@pytest.mark.parametrize("kind", [fusestep.AdamW, torch.optim.AdamW], ids=["fusestep", "torch"])
def test_fuzzed_headers_with_valid_checksums_raise_only_our_errors(kind, path):
    source = Training(dtype=torch.bfloat16).run(2)
    source.backward()
    fusestep.save(path, **source.parts, gradients=True, extra={"a": [1]})
    whole, draw, refused = path.read_bytes(), random.Random(0), 0
    target = Training(kind, seed=1).run(1)
    for _ in range(int(os.environ.get("FUSESTEP_FUZZ", 400))):
        header, body = split(whole)
        if draw.random() < 0.15:
            mutate(header, draw, ODD)
        else:
            manifest = json.loads(header["__metadata__"]["fusestep.contents"])
            mutate(manifest["optimizer"] if draw.random() < 0.5 else manifest, draw, ODD)
            header["__metadata__"]["fusestep.contents"] = json.dumps(manifest)
        path.write_bytes(joined(header, body))
        before = repr(target.state())
        try:
            fusestep.load(path, **target.parts)
        except fusestep.FusestepError:
            refused += 1
            assert repr(target.state()) == before
        else:
            target = Training(kind, seed=1)
    assert refused > 100


KILL = """
import os, random, sys, time, torch, fusestep
torch.set_num_threads(1)
path, model, draw, torn = sys.argv[1], torch.nn.Linear(512, 512), random.Random(0), 0
def save(step):
    for param in model.parameters():
        param.detach().fill_(step)
    fusestep.save(path, model=model, step=step)
save(0)
for _ in range(50):
    ready, signal = os.pipe()
    if not (child := os.fork()):
        save(1)
        os.write(signal, b"!")
        for step in range(2, 10**6):
            save(step)
    os.read(ready, 1)
    time.sleep(draw.uniform(0, 0.03))
    os.kill(child, 9)
    os.waitpid(child, 0)
    torn += len(os.listdir(os.path.dirname(path))) > 1
    step = fusestep.load(path, model=model).step
    assert all((param == step).all() for param in model.parameters())
save(0)
print(torn)
"""


@posix
def test_fifty_kills_leave_a_whole_file(path):
    assert int(python(KILL, path)) >= 5
    assert list(path.parent.iterdir()) == [path]


@posix
@pytest.mark.parametrize("suffix", [".safetensors", ".oam"])
def test_running_out_of_space_leaves_the_previous_file(suffix, path):
    import resource

    path = path.with_suffix(suffix)
    fusestep.save(path, model=nn.Linear(2, 2))
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(fusestep.CheckpointIOError, match="too large") as caught:
            fusestep.save(path, model=nn.Linear(1024, 1024))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and path.read_bytes() == before and list(path.parent.iterdir()) == [path]


FULL = """
import os, sys, torch, fusestep
manager = fusestep.CheckpointManager(sys.argv[1], model=torch.nn.Linear(400, 400), keep=1)
first = manager.save(1)
try:
    manager.save(2)
except fusestep.CheckpointIOError as error:
    print(error.errno, manager.resume().step, os.listdir(sys.argv[1]) == [first.name])
"""


def test_a_disk_that_is_really_full(tmp_path):
    def on_a_small_disk(*command):
        script = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
        return subprocess.run(
            ["unshare", "-rm", "sh", "-c", script, tmp_path, *command], capture_output=True, text=True
        )

    if not shutil.which("unshare") or on_a_small_disk("true").returncode:
        pytest.skip("cannot mount a small file system here")
    assert on_a_small_disk(sys.executable, "-c", FULL, tmp_path).stdout == f"{errno.ENOSPC} 1 True\n"


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_the_sync_leaves_the_previous_file(failure, path, monkeypatch):
    def fail(descriptor):
        raise failure

    fusestep.save(path, step=1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        fusestep.save(path, step=2)
    assert fusestep.load(path).step == 1 and list(path.parent.iterdir()) == [path]


@posix
def test_a_live_writer_keeps_its_temporary_file_and_a_link_stays_a_link(path):
    fusestep.save(path, step=1)
    path.chmod(0o640)
    (link := path.with_name("latest.safetensors")).symlink_to(path.name)
    with files.atomic_write(path) as slow:
        slow.write(b"slow")
        slow.flush()
        fusestep.save(link, step=2)
        assert fusestep.load(path).step == 2
    assert link.is_symlink() and path.read_bytes() == b"slow" and path.stat().st_mode & 0o777 == 0o640


def _loop():
    (looped := []).append(looped)
    return looped


def _sparse():
    (model := nn.Module()).register_buffer("edges", torch.eye(2).to_sparse())
    return model


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"extra": {"a": [object()]}}, fusestep.UnsupportedContent, r"extra\['a'\]\[0\] is a object"),
        ({"extra": {"loss": torch.ones(())}}, fusestep.UnsupportedContent, "Tensor"),
        ({"extra": _loop()}, fusestep.UnsupportedContent, "contains itself"),
        ({"model": _sparse()}, fusestep.UnsupportedContent, "'edges' is sparse"),
        ({"model": {}}, fusestep.InvalidOption, "nn.Module, not a dict"),
        ({"scheduler": 3}, fusestep.InvalidOption, "state_dict"),
        ({"gradients": True}, fusestep.InvalidOption, "with a model"),
        ({"step": -1}, fusestep.InvalidOption, "step"),
        ({"metric": "low"}, fusestep.InvalidOption, "metric"),
        ({"path": "absent/run.safetensors"}, fusestep.CheckpointNotFound, "no folder"),
        ({"path": "."}, fusestep.UnsupportedFormat, "folder"),
        ({"path": "new/"}, fusestep.InvalidOption, "not of a folder"),
        ({"path": "run.pt"}, fusestep.UnsupportedFormat, "fusestep convert"),
        ({"path": nn.Linear(1, 1)}, fusestep.InvalidOption, "name of a file"),
    ],
)
def test_a_refused_save_writes_nothing(arguments, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        fusestep.save(**{"path": "run.safetensors"} | arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("suffix", [".safetensors", ".oam"])
def test_a_save_allocates_less_than_twice_the_largest_tensor(suffix, steps, path):
    model = nn.ParameterList(torch.randn(256, 256).t() for _ in range(8))
    opt = fusestep.AdamW(model.parameters())
    for _ in range(steps):
        sum(model).sum().backward()
        opt.step()
    peak = peak_memory(lambda: fusestep.save(path.with_suffix(suffix), model=model, optimizer=opt), torch.device("cpu"))
    assert 0 < peak < 2 * model[0].nbytes
