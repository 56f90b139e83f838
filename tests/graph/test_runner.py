"""Test replaying graphs, and writing and reading them as JSON."""

import dataclasses
import json
import os
import random
from pathlib import Path

import pytest
import torch
from harness import new_gradients, on_real_devices, parameters, snapshot
from training import mutate

import fusestep
from fusestep.cli.bench.machine import peak_memory
from fusestep.graph import Bindings, Graph, Hooks, Opaque, Runner, SliceRange, record, run_opaque, serial


def sample(x, y, factor=2.0, stop=3):
    y.add_(torch.tensor([1.0], device=y.device))
    return (x * factor + y)[1:stop].to(torch.float64).sum(0).clamp(max=float("inf"))


def record_with_runner(function, *args):
    """Record a call. Return a runner with copies of the arguments from before it, the operations, and the result."""
    runner = Runner()
    runner.store.update({fusestep.graph.tensor_id(a): a.clone() for a in args if torch.is_tensor(a)})
    results = []
    operations = record(lambda: results.append(function(*args)))
    runner.add_data(operations)
    return runner, operations, results[0]


@on_real_devices
def test_one_graph_replays_with_other_tensors_sizes_scalars_and_ranges(place):
    runner, operations, _ = record_with_runner(sample, torch.randn(4, 5, device=place), torch.randn(5, device=place))
    graph, _ = Graph.capture(operations)
    key = runner.register(Graph.from_json(graph.to_json()))

    x, y = torch.randn(9, 7, device=place), torch.randn(7, device=place)
    other, operations, expected = record_with_runner(sample, x, y, -0.5, 7)
    runner.store |= other.store
    bindings = Bindings.from_json(graph.bindings_for(operations).to_json())
    stored = runner.store[fusestep.graph.tensor_id(y)]
    version, held = stored._version, len(runner.store)
    (result,) = runner.replay(key, bindings)
    assert torch.equal(result, expected) and torch.equal(stored, y) and stored._version > version
    assert runner.store[bindings.tensors[graph.outputs[0]]] is result and len(runner.store) == held + 1


def _random_step(draw, values):
    a, number = draw.choice(values), draw.uniform(-2, 2)
    like = draw.choice([value for value in values if value.shape == a.shape]).clone()
    start = draw.randrange(len(a))
    steps = [
        lambda: a * number + like,
        lambda: a[start :: draw.randint(1, 2)],
        lambda: a.t(),
        lambda: a.detach(),
        lambda: a.add_(like, alpha=number),
        lambda: a[start].fill_(number)[None],
        lambda: a.detach().t_().tanh_(),
        lambda: a.reshape(1, -1),
        lambda: torch.cat(a.split(2)[::-1]),
        lambda: a.sort(0).values @ torch.ones(a.shape[1], 2),
        lambda: torch.tensor([[number, 1.0]]).mul_(a.sum()),
        lambda: torch.where(a > 0, a, number),
    ]
    return draw.choice(steps)()


def _random_program(seed):
    def program(*inputs):
        draw, values = random.Random(seed), list(inputs)
        for _ in range(draw.randint(3, 14)):
            values.append(_random_step(draw, values))
        return [value.clone() for value in values[-3:]]

    return program


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_replay_as_they_ran(seed):
    for index in range(50):
        inputs = torch.randn(4, 3), torch.randn(3, 3)
        runner, operations, expected = record_with_runner(_random_program(seed * 50 + index), *inputs)
        graph, bindings = Graph.capture(operations)
        assert Graph.from_json(graph.to_json()) == graph and Bindings.from_json(bindings.to_json()) == bindings
        results = runner.replay(runner.register(graph), bindings)
        written = [runner.store[fusestep.graph.tensor_id(tensor)] for tensor in inputs]
        torch.testing.assert_close([*results, *written], [*expected, *inputs], rtol=0, atol=0)


def test_intermediates_are_freed_at_their_last_use():
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    runner, operations, result = record_with_runner(chain, torch.ones(1000))
    graph, bindings = Graph.capture(operations)
    key = runner.register(graph)
    assert peak_memory(lambda: runner.replay(key, bindings), torch.device("cpu")) < 3 * result.nbytes


def test_a_fused_step_is_one_opaque_operation(device):
    def build():
        torch.manual_seed(0)
        params = parameters(device, [(5,), (3, 2)])
        return params, fusestep.AdamW(params, max_grad_norm=1.0)

    (params, opt), (twins, eager) = build(), build()
    (step,) = record(opt.step)
    assert isinstance(step, Opaque) and step.writes == ("params",)
    graph, bindings = Graph.capture([step])
    runner = Runner()
    runner.add(*params, *(param.grad for param in params))
    key, version = runner.register(graph), params[0]._version
    eager.step()
    opt.learning_rate = eager.learning_rate = 0.5
    runner.replay(key, bindings)
    eager.step()
    assert snapshot(opt) == snapshot(eager) and params[0]._version > version
    with pytest.raises(fusestep.InvalidGraph, match="opaque"):
        graph.to_json()
    new_gradients(twins)
    runner.store[bindings.tensors[0]] = twins[0]
    with pytest.raises(fusestep.InvalidBindings, match="its optimizer"):
        runner.replay(key, bindings)


def test_hooks_run_before_and_after_a_replay():
    calls = []

    class Doubling(Hooks):
        def before(self):
            calls.append(("before", x.item()))

        def run(self, tensor):
            tensor.mul_(2)

        def after(self):
            calls.append(("after", x.item()))

    x, runner = torch.ones(()), Runner()
    graph, bindings = Graph.capture(
        record(lambda: [run_opaque("double", Doubling(), ("tensor",), tensor=x.add_(1)), x.neg_()])
    )
    runner.add(x)
    runner.replay(runner.register(graph), bindings)
    assert len(graph) == 3 and calls == [("before", -4), ("after", 6)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shapes": (1, 5)}, "needs 4 shapes"),
        ({"shapes": (1, 6, 4, 2)}, "must be torch.float32 of shape"),
        ({"shapes": (2, 5, 4, 2)}, "start with 1"),
        ({"scalars": ()}, "scalars"),
        ({"scalars": ("1",) * 4}, "must be numbers"),
        ({"ranges": (SliceRange(0, 1, 0),)}, "step above 0"),
        ({"tensors": {}}, "no tensor for t0, t1"),
        ({"tensors": dict.fromkeys(range(9), -1)}, "not in the store"),
    ],
)
def test_bad_bindings_are_refused_before_anything_runs(changes, message):
    runner, operations, _ = record_with_runner(sample, torch.ones(4, 5), torch.ones(5))
    graph, bindings = Graph.capture(operations)
    with pytest.raises(fusestep.InvalidBindings, match=message):
        runner.replay(runner.register(graph), dataclasses.replace(bindings, **changes))
    assert all((tensor == 1).all() for tensor in runner.store.values())


def test_unknown_ids_and_operators_are_refused():
    runner, operations, _ = record_with_runner(torch.neg, torch.ones(2))
    graph, bindings = Graph.capture(operations)
    key = runner.register(graph)
    with pytest.raises(fusestep.UnknownGraph):
        Runner().replay(key, bindings)
    runner.release(key)
    with pytest.raises(fusestep.UnknownGraph):
        runner.release(key)
    unknown = dataclasses.replace(graph.operations[0], operator="aten.no_such.default")
    with pytest.raises(fusestep.InvalidGraph, match="no_such"):
        runner.register(dataclasses.replace(graph, operations=(unknown,)))


FIXTURES = Path(__file__).parent / "fixtures"


def test_version_1_json_loads_and_replays():
    graph = Graph.from_json((FIXTURES / "graph-1.json").read_text())
    bindings = Bindings.from_json((FIXTURES / "bindings-1.json").read_text())
    runner, inputs = Runner(), [torch.ones(1), torch.ones(5), torch.ones(4, 5)]
    runner.store |= {bindings.tensors[key]: tensor for key, tensor in zip(graph.inputs, inputs, strict=True)}
    assert runner.replay(runner.register(graph), bindings)[0].tolist() == [8.0] * 5


def _edited(**changes):
    document = json.loads((FIXTURES / "graph-1.json").read_text())
    document["operations"][2] |= changes
    return json.dumps(document)


BAD_JSON = {
    "malformed": lambda: "{",
    "RecursionError": lambda: "[" * 10**6,
    "found int": lambda: 3,
    "over the limit": lambda: " " * (serial.MAX_BYTES + 1),
    "does not have the format": lambda: (FIXTURES / "bindings-1.json").read_text(),
    "upgrade": lambda: _edited().replace('"version": 1', '"version": 2'),
    "other than compute": lambda: _edited(operator="aten.from_file.default"),
    "'aten._print.default'": lambda: _edited(operator="aten._print.default"),
    "'aten.save.default'": lambda: _edited(operator="aten.save.default"),
    "not one of torch's": lambda: _edited(operator="aten.__class__.__init__"),
    "no argument 'x=print": lambda: _edited(arguments={"x=print(1)": 1}),
    "takes Optional": lambda: _edited().replace('"dim": [0]', '"dim": [1.5]'),
    "lacks the argument": lambda: _edited(arguments={}),
    "declare what it changes": lambda: _edited(writes=["self"]),
    "produces it twice": lambda: _edited(results=[{"tensor": [1, [], "torch.float32", "new"]}]),
}


@pytest.mark.parametrize("message", BAD_JSON)
def test_bad_json_is_refused(message):
    with pytest.raises(fusestep.InvalidGraph, match=message):
        Graph.from_json(BAD_JSON[message]())


@pytest.mark.parametrize(("kind", "file"), [(Graph, "graph-1.json"), (Bindings, "bindings-1.json")])
def test_fuzzed_json_raises_only_our_errors(kind, file):
    odd = [None, True, -1, 2**70, 1.5, "", "init", "drop", "new", [], [[]], {}, {"scalars": 2**62}, {"device": "x"}]
    draw, refused = random.Random(0), 0
    for _ in range(int(os.environ.get("FUSESTEP_FUZZ", 400))):
        mutate(document := json.loads((FIXTURES / file).read_text()), draw, odd)
        try:
            loaded = kind.from_json(json.dumps(document))
            if kind is Graph:
                Runner().register(loaded)
        except fusestep.InvalidGraph:
            refused += 1
    assert refused > 200
