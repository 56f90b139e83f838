"""Test recording, and splitting a recording into a graph and its bindings."""

import dataclasses

import pytest
import torch

import fusestep
from fusestep.graph import Dimension, Drop, Graph, Init, Scalar, SliceRange, Slot, record, tensor_id


def sample(x, y, factor=2.0, stop=3, axis=0):
    return (x * factor + y)[1:stop].sum(axis)


def test_record_runs_the_function_and_keeps_concrete_values():
    x, y, seen = torch.ones(4, 5), torch.ones(5), []
    mul, add, cut, total = record(lambda: seen.append(sample(x, y)))
    assert seen[0].tolist() == [6.0] * 5
    assert [op.operator for op in (mul, add, cut)] == ["aten.mul.Tensor", "aten.add.Tensor", "aten.slice.Tensor"]
    assert dict(mul.arguments)["self"].id == tensor_id(x) and dict(mul.arguments)["other"] == Scalar(2.0)
    assert dict(cut.arguments)["range"] == SliceRange(1, 3, 1) and cut.views == ("self",)
    assert (total.results[0].id, total.results[0].shape) == (tensor_id(seen[0]), (5,))
    assert dict(total.arguments)["dim"] == (0,) and mul.location.startswith(f"{__file__}:")


def test_statuses_follow_tensor_lifetimes():
    def function(x):
        twice = x * 2
        x.cos()
        twice.add_(1)
        return twice * twice

    mul, cos, drop, add, square = record(function, torch.ones(3))
    assert [ref.status for ref in mul.tensors()] == ["read", "new"]
    assert isinstance(drop, Drop) and next(drop.tensors()).id == cos.results[0].id
    assert add.writes == ("self",) and [ref.status for ref in add.tensors()] == ["read", "read"]
    assert [ref.status for ref in square.tensors()] == ["consumed", "consumed", "new"]


def test_capture_renumbers_and_binds():
    x, y = torch.ones(4, 5), torch.ones(5)
    graph, bindings = Graph.capture(record(sample, x, y))
    assert (len(graph), graph.inputs, graph.outputs) == (4, (0, 2), (5,))
    assert set(bindings.tensors) == {0, 2, 5} and bindings.tensors[2] == tensor_id(y)
    assert (bindings.shapes, bindings.scalars, bindings.ranges) == ((1, 4, 5, 2), (2.0, 1), (SliceRange(1, 3, 1),))
    assert [ref.shape for ref in graph.operations[1].tensors()] == [(1, 2), (2,), (1, 2)]
    assert dict(graph.operations[0].arguments)["other"] == Slot("scalars", 0)


def test_size_arguments_are_dimensions_and_equal_scalars_have_their_own_slots():
    graph, bindings = Graph.capture(record(lambda x: x.view(1, 6, -1) * 2 * 2, torch.ones(6)))
    assert dict(graph.operations[0].arguments)["size"] == (Dimension(0), Dimension(1), -1)
    assert bindings.scalars == (2, 2)


def test_init_is_an_input_and_what_is_held_outside_is_an_output():
    weight = torch.ones(3, requires_grad=True)
    operations = record(lambda: (weight * torch.tensor([1.0, 2.0, 3.0])).sum().backward())
    assert isinstance(operations[0], Init) and operations[0].data.tolist() == [1, 2, 3]
    inputs, outputs = Graph.classify(operations)
    assert inputs == (operations[0].results[0].id, tensor_id(weight))
    assert outputs == (tensor_id(weight.grad),)
    assert Graph.capture(operations)[0].operations[0].data is None


def test_bindings_for_other_tensors_sizes_scalars_and_ranges():
    graph, _ = Graph.capture(record(sample, torch.ones(4, 5), torch.ones(5)))
    x = torch.ones(9, 7)
    bindings = graph.bindings_for(record(sample, x, torch.ones(7), -0.5, 7))
    assert (bindings.shapes, bindings.scalars, bindings.ranges) == ((1, 9, 7, 6), (-0.5, 1), (SliceRange(1, 7, 1),))
    assert bindings.tensors[0] == tensor_id(x)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "index"),
    [
        (sample, (4, 5), torch.float64, 0),
        (sample, (5, 5), torch.float32, 0),
        (lambda x, y: sample(x, y, axis=1), (4, 5), torch.float32, 3),
        (lambda x, y: x * 2.0 - y, (4, 5), torch.float32, 1),
        (lambda x, y: [s := x * 2.0, (s + y)[1:3].sum(0)], (4, 5), torch.float32, 1),
        (lambda x, y: [s := sample(x, y), s.neg()], (4, 5), torch.float32, 4),
    ],
    ids=["dtype", "equal dimensions", "axis", "operator", "status", "length"],
)
def test_a_mismatch_gives_the_first_difference(function, shape, dtype, index):
    graph, _ = Graph.capture(record(sample, torch.ones(4, 5), torch.ones(5)))
    with pytest.raises(fusestep.GraphMismatch, match=f"operation {index} ") as caught:
        graph.bindings_for(record(function, torch.ones(shape, dtype=dtype), torch.ones(5)))
    assert caught.value.index == index


def test_graphs_are_immutable_and_compare_by_value():
    first, second = (Graph.capture(record(torch.mul, torch.ones(n), n))[0] for n in (2, 3))
    assert first == second and len({first, second}) == 1
    assert str(first) == "graph(t0) -> (t1)\n  t1:float32[1] = aten.mul.Tensor(self=t0:float32[1], other=scalars[0])"
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.inputs = ()


def test_an_error_ends_the_recording():
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / 0)
    assert not fusestep.graph.recorder.is_recording()


def test_the_size_of_a_split_is_a_dimension():
    graph, _ = Graph.capture(record(lambda x: x.chunk(2), torch.ones(6)))
    assert graph.bindings_for(record(lambda x: x.chunk(2), torch.ones(10))).shapes == (1, 10, 5)
