"""The native probe, and with it the private parts of torch that it leans on."""

import functools
import sys

import numpy as np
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
    return look_once


def look_once(objects):
    looker = probe.Probe([None] * len(objects), np.zeros(len(objects), dtype=np.int64))
    looker.look(objects)
    return [looker.addresses.tolist(), looker.fingerprints.tolist()]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may fall back")
def test_torch_can_be_reached(device, monkeypatch):
    assert _torch.native_symbol("GOMP_parallel") and _torch.native_symbol("no_such_function") is None
    monkeypatch.setattr(probe, "describe", None)
    with torch.inference_mode():
        made_for_inference = torch.ones(2, device=device)
    tensors = [*parameters(device), made_for_inference]
    assert look_once(tensors)[0] == [tensor.data_ptr() for tensor in tensors]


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


CHANGES = {
    "transposed": lambda t: t.transpose_(0, -1),
    "reshaped": lambda t: t.unsqueeze_(0),
    "moved along": lambda t: t.as_strided_(t.shape, t.stride(), 1),
    "other data": lambda t: setattr(t, "data", t.clone()),
    "other dtype": lambda t: setattr(t, "data", t.view(torch.int32)),
    "negated": lambda t: torch._C._set_neg(t, True),
    "swapped": lambda t: torch.utils.swap_tensors(t, t.clone()),
    "storage shrunk": lambda t: t.untyped_storage().resize_(4),
    "storage grown": lambda t: t.untyped_storage().resize_(1 << 20),
}


@pytest.mark.parametrize("axes", [2, 5, 6])
@pytest.mark.parametrize("change", CHANGES)
def test_a_second_look_sees_what_a_first_would(change, axes, look):
    tensors = [torch.empty(0).set_(torch.zeros(99).untyped_storage(), 0, (2,) * axes) for _ in range(40)]
    holders = [*tensors[:38], {"a": tensors[38], "b": tensors[39]}, None]
    looker = probe.Probe([None] * 38 + [("a", "b", "missing"), ("a",)], np.zeros(42, dtype=np.int64))
    seen = []
    for _ in range(2):
        looker.look(holders)
        seen.append([looker.addresses.tolist(), looker.fingerprints.tolist()])
        assert seen[-1] == look([*tensors, None, None])
        if len(seen) == 1:
            CHANGES[change](tensors[39])
    assert seen[0] != seen[1]


def test_a_lazy_clone_is_not_written_through():
    (param,) = parameters("cpu", [(4,)])
    opt = fusestep.SGD([param], lr=1.0)
    opt.step()
    before, clone = param.tolist(), param.detach()._lazy_clone()
    opt.step()
    assert clone.tolist() == before != param.tolist()


def test_without_the_c_interface_steps_work_and_say_so(monkeypatch):
    monkeypatch.setattr(probe, "_native", functools.cache(probe._native.__wrapped__))
    monkeypatch.setattr(_torch, "native_symbol", lambda name: None)
    params = parameters("cpu")
    opt, reference = fusestep.AdamW(params), oracle(torch.optim.AdamW, params)
    with pytest.warns(fusestep.FusestepWarning, match="checks tensors in Python"):
        opt.step()
    reference.step()
    assert_follows(opt, params, reference)
