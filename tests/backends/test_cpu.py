"""The CPU back end: its disk cache, older processors and its threads."""

import dataclasses
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import new_gradients, parameters, python, snapshot

import fusestep
from fusestep._llvm import cache, jit
from fusestep.backends.cpu import threads
from fusestep.backends.cpu.half import without_half
from fusestep.backends.portable import interpreter
from fusestep.compiler.tracing import Input, trace

ONE_STEP = """
import sys, torch, fusestep
from fusestep._llvm import jit
if sys.argv[1:] == ["cached"]:
    jit._compile = None
param = torch.nn.Parameter(torch.ones(100))
param.grad = torch.ones(100)
fusestep.SGD([param], lr=0.25).step()
print(param.sum().item())
"""


def run(dtype=torch.float32, **options):
    torch.manual_seed(0)
    params = parameters("cpu", [(200_001,), (7,)], dtype)
    opt = fusestep.AdamW(params, max_grad_norm=1.0, **options)
    for _ in range(2):
        new_gradients(params)
        opt.step()
    return snapshot(opt)


def test_processes_fill_one_cache_at_once_and_the_next_compiles_nothing(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        printed = list(pool.map(lambda _: python(ONE_STEP, FUSESTEP_CACHE_DIR=str(tmp_path)), range(3)))
    assert printed == ["75.0\n"] * 3
    assert {path.suffix for path in tmp_path.iterdir()} == {".bin"}
    assert python(ONE_STEP, "cached", FUSESTEP_CACHE_DIR=str(tmp_path)) == "75.0\n"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", str(tmp_path))
    cache.fetch("key", lambda: b"first")
    assert cache.fetch("key", lambda: b"unused") == b"first"
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("key", lambda: b"second") == cache.fetch("key", lambda: b"unused") == b"second"


def test_an_unwritable_cache_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(fusestep.FusestepWarning, match="FUSESTEP_CACHE_DIR"):
        assert cache.fetch("key", lambda: b"code") == b"code"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_oldest_x86_gives_the_same_bits(dtype, monkeypatch):
    expected = run(dtype)
    oldest = dataclasses.replace(jit.host(), cpu="x86-64", features="")
    assert not oldest.has_half
    monkeypatch.setattr(jit, "host", lambda: oldest)
    assert run(dtype) == expected


@pytest.mark.skipif("+avx2" not in jit.host().features, reason="needs AVX2")
@pytest.mark.parametrize(("cpu", "features"), [("x86-64", ""), ("haswell", "+avx,+avx2,+f16c")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrower_vectors_give_the_same_8_bit_state(cpu, features, dtype, monkeypatch):
    expected, older = run(dtype, state_dtype=torch.int8), dataclasses.replace(jit.host(), cpu=cpu, features=features)
    monkeypatch.setattr(jit, "host", lambda: older)
    assert run(dtype, state_dtype=torch.int8) == expected


def test_float16_in_software_equals_torch():
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = every.view(torch.float16).float()
    widen = without_half(trace(lambda x: [x.float()], [Input(torch.float16)]))
    torch.testing.assert_close(interpreter.evaluate(widen, [every])[0], values, rtol=0, atol=0, equal_nan=True)

    ties = (values[1:] + values[:-1]) / 2
    near = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    singles = torch.cat([values, ties, *near, torch.tensor([65519.9, 65520.0, 1e38, 1e-30])])
    narrow = without_half(trace(lambda x: [x.half()], [Input(torch.float32)]))
    result = interpreter.evaluate(narrow, [singles])[0].view(torch.float16)
    torch.testing.assert_close(result, singles.half(), rtol=0, atol=0, equal_nan=True)


def test_the_thread_pool_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    expected = run()
    monkeypatch.setattr(threads, "_openmp", lambda process: None)
    assert run() == expected and "thread pool" in threads.description()


FORKED = """
import os, signal, threading, time, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # starts OpenMP's threads

def work():
    import fusestep
    from fusestep.checkpoint.formats.oam.checksum import fnv1a
    params = [torch.nn.Parameter(torch.ones(1000)) for _ in range(100)]
    for i, param in enumerate(params):
        param.grad = torch.arange(1000.0) + i
    fusestep.SGD(params, lr=0.5, momentum=0.9, max_grad_norm=1.0).step()
    print(fnv1a(b"".join(param.detach().numpy().tobytes() for param in params)), flush=True)

def in_a_child(action):
    if not (child := os.fork()):
        signal.alarm(60)
        action()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

import torch._dynamo  # or each process would
in_a_child(work)  # before fusestep is imported
from fusestep._llvm import jit

def compiling():
    with jit._lock:
        holding.set()
        time.sleep(0.1)

holding = threading.Event()
threading.Thread(target=compiling).start()
holding.wait()
in_a_child(work)
work()
in_a_child(work)
"""


@pytest.mark.skipif(platform.system() != "Linux", reason="forks")
def test_a_forked_child_gives_the_same_bits():
    hashes = python(FORKED).split()
    assert len(hashes) == 4 and len(set(hashes)) == 1
