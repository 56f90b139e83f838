"""The native and Python scans, and with them the private parts of torch that the native scan relies on."""

import functools
import random
import sys

import pytest
import torch
from harness import assert_follows, new_gradients, oracle, parameters

import fusestep
from fusestep._compat.symbols import native_symbol
from fusestep._compat.tensors import implementation_address
from fusestep.tensor_check import markers, python_scan, scanner
from fusestep.tensor_check.native import library, offsets
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.scanner import Scanner

with_native_scan = pytest.mark.skipif(not library.is_tested(torch.__version__), reason="this torch gets no native scan")


@pytest.fixture(params=["native", "python"])
def scan(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(library, "load", lambda: None)
    return scan_once


def scanner_for(objects):
    """Return a scanner that has these objects as one parameter's state, and the state to scan."""
    owner, param_state = torch.ones(1), {str(index): item for index, item in enumerate(objects)}
    return Scanner(TensorOrder([owner], [tuple(param_state)])), {owner: param_state}


def scan_results(tensor_scanner, state):
    """Scan, and return the addresses and fingerprints of the state alone."""
    tensor_scanner.scan(state)
    return [tensor_scanner.addresses[2:].tolist(), tensor_scanner.fingerprints[2:].tolist()]


def scan_once(objects):
    return scan_results(*scanner_for(objects))


@with_native_scan
def test_the_native_scan_loads_and_needs_no_python(device, monkeypatch):
    assert native_symbol("GOMP_parallel") and native_symbol("no_such_function") is None
    monkeypatch.setattr(python_scan, "scan_tensor", None)
    with torch.inference_mode():
        made_for_inference = torch.ones(2, device=device)
    tensors = [*parameters(device), made_for_inference]
    with torch.device(device):  # a mode, as ``set_default_device`` leaves on
        tensor_scanner = Scanner(TensorOrder(tensors, [("a",)] * 4))
        tensor_scanner.scan({})
    assert tensor_scanner.addresses[:4].tolist() == [*(tensor.grad.data_ptr() for tensor in tensors[:3]), -1]
    assert scan_once(tensors)[0] == [tensor.data_ptr() for tensor in tensors]


def test_each_difference_of_metadata_shows(scan):
    base, complex_tensor = torch.zeros(4, 4), torch.zeros(4, 4, dtype=torch.complex64)
    tensors = [
        base,
        base.T,
        base[:3],
        base.view(16),
        base[None],
        base.int(),
        torch._neg_view(base),
        complex_tensor,
        complex_tensor.conj(),
    ]
    addresses, fingerprints = scan(tensors)
    assert addresses == [tensor.data_ptr() for tensor in tensors]
    assert len(set(fingerprints)) == len(tensors) and all(value % 2 for value in fingerprints)
    assert scan([torch.nn.Parameter(torch.ones(4, 4)), torch.ones(20)[4:].view(4, 4)])[1] == [fingerprints[0]] * 2


def test_what_a_kernel_cannot_use(scan):
    short = torch.zeros(10)[2::2]
    short.untyped_storage().resize_(36)
    assert scan([short, torch.zeros(0, 3)])[1].count(markers.UNUSABLE) == 0
    short.untyped_storage().resize_(35)
    others = [short, 3, "text", torch.ones(2).to_sparse(), torch.ones(2, device="meta"), torch._efficientzerotensor(2)]
    assert scan([*others, None]) == [[0] * 6 + [-1], [markers.UNUSABLE] * 6 + [markers.NONE]]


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
def test_a_second_scan_sees_what_a_first_would(change, axes, scan):
    tensors = [torch.empty(0).set_(torch.zeros(99).untyped_storage(), 0, (2,) * axes) for _ in range(40)]
    tensor_scanner, state = scanner_for(tensors)
    first = scan_results(tensor_scanner, state)
    CHANGES[change](tensors[39])
    assert first != scan_results(tensor_scanner, state) == scan(tensors)


class Doubled(torch.nn.Parameter):
    """A parameter that overrides ``grad``, so that only Python can read it."""

    @property
    def grad(self):
        return self.twice


@pytest.mark.parametrize("order", [1, -1])
def test_gradients_and_state_are_found_in_any_order(order, scan):
    params = [*parameters("cpu", [(2,)] * 40), torch.ones(2), torch.ones(2, requires_grad=True), Doubled(torch.ones(2))]
    params[-1].twice = torch.ones(2)
    state = {param: {"a": torch.ones(2)} for param in [torch.ones(1), *params[::order]]}
    tensor_scanner = Scanner(TensorOrder(params, [("a",)] * len(params)))
    for edit in (lambda: None, lambda: state.pop(params[3]), lambda: state.update({params[4]: 7}), state.clear):
        edit()
        params[0].grad, params[1].grad = params[1].grad, None
        tensor_scanner.scan(state)
        state_tensors = [entry.get("a") if isinstance(entry := state.get(p), dict) else None for p in params]
        expected = [*(param.grad for param in params), *params, *state_tensors]
        assert tensor_scanner.addresses.tolist() == [-1 if tensor is None else tensor.data_ptr() for tensor in expected]


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("2.13.0+cpu", True),
        ("2.9.1+cu128", True),
        ("2.99.0", False),
        ("3.9.0", False),
        ("2.11.0a0+eb65b36.nv26", False),
    ],
)
def test_an_untested_torch_gets_the_python_scan_without_a_warning(version, is_tested, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(library, "_load", lambda: "native")
    assert library.load.__wrapped__() == ("native" if is_tested and sys.platform == "linux" else None)


def test_the_python_scan_looks_closely_only_at_what_changed(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    params, looked_at = parameters("cpu", [(3,)] * 50), []
    opt = fusestep.AdamW(params)
    opt.step()
    monkeypatch.setattr(
        python_scan, "scan_tensor", lambda t, full=python_scan.scan_tensor: looked_at.append(t) or full(t)
    )
    new_gradients(params)
    params[7].grad = None
    opt.step()
    assert looked_at == [None] and [int(opt.state[params[i]]["step"]) for i in (6, 7)] == [2, 1]


@pytest.mark.parametrize("other", [None, 3, torch.ones(2).to_sparse(), torch.ones(2, device="meta"), "zeros"], ids=str)
def test_a_second_scan_sees_a_tensor_replaced_and_put_back(other, scan):
    tensors = [torch.ones(2), torch.ones(2)]
    tensor_scanner, state = scanner_for(tensors)
    other = torch._efficientzerotensor(2) if isinstance(other, str) else other
    for item in (tensors[1], other, other, tensors[1]):
        next(iter(state.values()))["1"] = item
        assert scan_results(tensor_scanner, state) == scan([tensors[0], item])


def test_same_items(scan):
    items = parameters("cpu", [(1,)] * 20)
    assert scanner.same_items(list(items), items) and scanner.same_items(tuple(items), items)
    assert not scanner.same_items(items[1:], items) and not scanner.same_items([*items[:-1], items[-1].clone()], items)


def test_a_lazy_tensor_in_the_state_is_refused_by_name(scan):
    params = parameters("cpu")
    opt = fusestep.AdamW(params)
    opt.step()
    opt.state[params[0]]["exp_avg"] = torch.nn.UninitializedParameter()
    with pytest.raises(fusestep.InvalidTensor, match="not initialised"):
        opt.step()


def test_a_lazy_clone_is_not_written_through():
    (param,) = parameters("cpu", [(4,)])
    opt = fusestep.SGD([param], lr=1.0)
    opt.step()
    before, clone = param.tolist(), param.detach()._lazy_clone()
    opt.step()
    assert clone.tolist() == before != param.tolist()


@with_native_scan
def test_without_the_c_interface_steps_work_and_say_so(monkeypatch):
    monkeypatch.setattr(library, "load", functools.cache(library.load.__wrapped__))
    monkeypatch.setattr(library, "native_symbol", lambda name: None)
    params = parameters("cpu")
    opt, reference = fusestep.AdamW(params), oracle(torch.optim.AdamW, params)
    with pytest.warns(fusestep.FusestepWarning, match="checks tensors in Python"):
        opt.step()
    reference.step()
    assert_follows(opt, params, reference)


@with_native_scan
def test_stale_bytes_are_not_taken_for_the_gradient_field():
    """In about one heap in a thousand, unused bytes of the AutogradMeta already hold the new gradient's address."""
    rng, alive, distinct_offsets = random.Random(0), [], set()
    for _ in range(6000):
        for _ in range(rng.randrange(6)):
            (leaf := torch.zeros(rng.randrange(1, 60), requires_grad=True)).sum().backward()
            alive.append(rng.choice([leaf, leaf.grad, leaf.view(-1), None]))
        while len(alive) > rng.randrange(30):
            alive.pop(rng.randrange(len(alive)))
        complex_tensor = torch.zeros(5, dtype=torch.complex64)
        distinct_offsets.add(offsets.find_offsets([torch.zeros(3), complex_tensor.conj(), complex_tensor.conj().imag]))
    assert len(distinct_offsets) == 1


@with_native_scan
def test_a_native_scan_that_misreads_a_gradient_is_not_believed(monkeypatch):
    params = parameters("cpu")
    mistaken = library.load()._replace(undefined=implementation_address(params[0].grad))
    monkeypatch.setattr(library, "load", lambda: mistaken)
    opt, reference = fusestep.AdamW(params), oracle(torch.optim.AdamW, params)
    with pytest.warns(fusestep.FusestepWarning, match="in Python"):
        opt.step()
    reference.step()
    assert_follows(opt, params, reference)
