"""The native probe, and with it the private parts of torch that it leans on."""

import functools
import sys

import pytest
import torch
from harness import assert_follows, oracle, parameters

import fusestep
from fusestep import _torch
from fusestep.kernels import probe


@pytest.fixture(params=["native", "python"])
def look(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(probe, "_native", lambda: None)
    return lambda objects: [words.tolist() for words in probe.probe(objects)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may fall back")
def test_torch_can_be_reached(device, monkeypatch):
    assert _torch.native_symbol("GOMP_parallel") and _torch.native_symbol("no_such_function") is None
    monkeypatch.setattr(probe, "describe", None)
    with torch.inference_mode():
        made_for_inference = torch.ones(2, device=device)
    tensors = [*parameters(device), made_for_inference]
    assert probe.probe(tensors)[0].tolist() == [tensor.data_ptr() for tensor in tensors]


def test_each_difference_of_form_shows(look):
    base, pair = torch.zeros(4, 4), torch.zeros(4, 4, dtype=torch.complex64)
    forms = [base, base.T, base[:3], base.view(16), base[None], base.int(), torch._neg_view(base), pair, pair.conj()]
    addresses, fingerprints = look(forms)
    assert addresses == [tensor.data_ptr() for tensor in forms]
    assert len(set(fingerprints)) == len(forms) and all(value % 2 for value in fingerprints)
    assert look([torch.nn.Parameter(torch.ones(4, 4)), torch.ones(20)[4:].view(4, 4)])[1] == [fingerprints[0]] * 2


def test_what_a_kernel_cannot_use(look):
    short = torch.zeros(10)[2::2]
    short.untyped_storage().resize_(36)
    assert look([short, torch.zeros(0, 3)])[1].count(probe.UNUSABLE) == 0
    short.untyped_storage().resize_(35)
    others = [short, 3, "text", torch.ones(2).to_sparse(), torch.ones(2, device="meta"), torch._efficientzerotensor(2)]
    assert look([*others, None]) == [[0] * 6 + [-1], [probe.UNUSABLE] * 6 + [probe.NONE]]


def test_without_the_c_interface_steps_work_and_say_so(monkeypatch):
    monkeypatch.setattr(probe, "_native", functools.cache(probe._native.__wrapped__))
    monkeypatch.setattr(_torch, "native_symbol", lambda name: None)
    params = parameters("cpu")
    opt, reference = fusestep.AdamW(params), oracle(torch.optim.AdamW, params)
    with pytest.warns(fusestep.FusestepWarning, match="checks tensors in Python"):
        opt.step()
    reference.step()
    assert_follows(opt, params, reference)
