"""8-bit and 16-bit state in checkpoints: exact resume, and conversion from one storage format to another."""

import contextlib
import copy
import itertools
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import bits, new_gradients, on_real_devices, parameters
from training import OURS, Training, frozen, narrowed

import fusestep
from fusestep.checkpoint import conversion

pytestmark = pytest.mark.usefixtures("narrow_small_tensors")
SMALLEST = {"state_dtype": torch.int8, "master_weights": "stochastic"}
DTYPES = (torch.int8, torch.bfloat16, torch.float32)


def training(name="AdamW", dtype=torch.bfloat16, seed=0, place="cpu", **storage):
    return Training(narrowed(OURS[name], **storage), dtype, place, seed)


def losing(loses):
    return pytest.warns(fusestep.FusestepWarning, match="lose|rounds") if loses else contextlib.nullcontext()


def numbers(opt):
    return opt.torch_state_dict()["state"]


@on_real_devices
@pytest.mark.parametrize(("name", "state_dtype"), [*((name, torch.int8) for name in OURS), ("AdamW", torch.bfloat16)])
def test_a_narrow_run_resumes_bit_for_bit(name, state_dtype, place, tmp_path):
    storage = {"place": place, "state_dtype": state_dtype, "master_weights": "stochastic"}
    first, second = training(name, **storage).run(3), training(name, seed=1, **storage).run(1)
    fusestep.save(tmp_path / "run", **first.parts)
    expected = first.run(3).state()
    fusestep.load(tmp_path / "run", **second.parts)
    assert second.run(3).state() == expected


def test_each_parameter_keeps_its_noise_in_another_order_and_layout(tmp_path):
    def build(order):
        torch.manual_seed(0)
        model = torch.nn.ParameterList(parameters("cpu", [(4, 8, 3, 3)] * 2, torch.bfloat16))
        model[1].data = model[1].data.to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": fusestep.AdamW(list(model)[::order], **SMALLEST)}

    def run(model, optimizer):
        for _ in range(3):
            new_gradients(model)
            optimizer.step()
        return frozen(list(model))

    run(**(first := build(1)))
    fusestep.save(tmp_path / "run", **first)
    expected = run(**first)
    fusestep.load(tmp_path / "run", **(second := build(-1)))
    assert run(**second) == expected


@on_real_devices
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPES, 2)))
def test_moments_are_converted_on_load(source, target, place, tmp_path):
    first, second = training(state_dtype=source).run(3), training(seed=1, place=place, state_dtype=target)
    fusestep.save(tmp_path / "run", **first.parts)
    with losing(loses := DTYPES.index(target) < DTYPES.index(source)):
        fusestep.load(tmp_path / "run", **second.parts, random=False)
    gap = loses * (2**-4 if target == torch.int8 else 2**-8)
    torch.testing.assert_close(
        numbers(second.optimizer), numbers(first.optimizer), rtol=gap, atol=gap * 1e-4, check_device=False
    )
    assert second.run(1).optimizer.state[second.model.first.weight].keys() == (
        training(state_dtype=target).run(1).optimizer.state_dict()["state"][2].keys()
    )


@pytest.mark.parametrize(
    ("dtype", "source", "target", "loses"),
    [
        (torch.bfloat16, "exact", "stochastic", True),
        (torch.float32, "exact", "nearest", True),
        (torch.bfloat16, "stochastic", "exact", False),
    ],
)
def test_masters_are_converted_on_load(dtype, source, target, loses, tmp_path):
    first, second = training(dtype=dtype, master_weights=source).run(3), training(seed=1, master_weights=target)
    fusestep.save(tmp_path / "run", **first.parts)
    with losing(loses):
        fusestep.load(tmp_path / "run", **second.parts)
    weight = second.model.first.weight
    assert bits(second.optimizer.master(weight)) == bits(first.model.first.weight.bfloat16().float())
    assert second.optimizer.state[weight].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_torch_and_oam_get_the_numbers_and_never_the_codes(tmp_path):
    def build(kind, **options):
        model = torch.nn.Linear(40, 3)
        new_gradients(list(model.parameters()))
        return {"model": model, "optimizer": kind(model.parameters(), **options)}

    (first := build(fusestep.AdamW, state_dtype=torch.int8))["optimizer"].step()
    expected = numbers(first["optimizer"])
    torch.testing.assert_close(expected[0]["exp_avg"], first["model"].weight.grad / 10, rtol=0.125, atol=1e-5)
    assert not {"exp_avg", "exp_avg_sq"} & first["optimizer"].state_dict()["state"][0].keys()
    for name in ("run.safetensors", "run.oam"):
        fusestep.save(tmp_path / name, **first)
        fusestep.load(tmp_path / name, **(reference := build(torch.optim.AdamW)))
        assert frozen(reference["optimizer"].state_dict()["state"]) == frozen(expected)
        fusestep.load(tmp_path / name, **(again := build(fusestep.AdamW, state_dtype=torch.int8)))
        assert frozen(numbers(again["optimizer"])) == frozen(expected)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("exp_avg_sq:scales", math.nan, "holds NaN"),
        ("exp_avg:scales", math.inf, "holds infinity"),
        ("exp_avg:scales", -1.0, "negative scale"),
        ("exp_avg", 0.0, "both packed and plain"),
        ("momentum:codes", 0.0, "another optimizer's"),
    ],
)
def test_impossible_packed_state_is_refused(key, value, message):
    run = training(**SMALLEST).run(1)
    saved, before = copy.deepcopy(run.optimizer.state_dict()), run.state()
    saved["state"][2][key] = torch.full_like(saved["state"][2]["exp_avg:scales"], value)
    with pytest.raises(fusestep.FusestepError, match=message):
        run.optimizer.load_state_dict(saved)
    assert run.state() == before


def test_a_state_dict_survives_torch_save(tmp_path):
    first, second = training(**SMALLEST).run(2), training(seed=1, **SMALLEST)
    torch.save(first.optimizer.state_dict(), tmp_path / "state.pt")
    second.optimizer.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert frozen(second.optimizer.state_dict()) == frozen(first.optimizer.state_dict())


def test_converting_codes_to_a_pickle_keeps_them_and_warns(tmp_path):
    first, second = training(**SMALLEST).run(2), training(seed=1, **SMALLEST)
    fusestep.save(tmp_path / "run.safetensors", **first.parts)
    with pytest.warns(fusestep.FusestepWarning, match="torch's optimizers cannot read"):
        conversion.convert(tmp_path / "run.safetensors", tmp_path / "run.pt", False, False)
    conversion.convert(tmp_path / "run.pt", tmp_path / "back.safetensors", False, False)
    fusestep.load(tmp_path / "back.safetensors", **second.parts)
    assert second.state() == first.state()


def test_packed_version_1_means_what_the_manual_says():
    path, run = Path(__file__).parent / "fixtures" / "version-1-packed.safetensors", training(seed=1, **SMALLEST)
    fusestep.load(path, **run.parts)
    stored = safetensors.torch.load_file(path)
    for key, highest in (("exp_avg", 127), ("exp_avg_sq", 255)):
        codes = stored[f"optimizer/first.weight/{key}:codes"].flatten().int()
        levels = stored[f"optimizer/first.weight/{key}:scales"].view(torch.int16).int().repeat_interleave(32) // 16
        level = (levels[:36] - highest).clamp(min=0) + (codes & highest)
        expected = (
            2.0 ** (level // 8 - 127) * (1 + level % 8 / 8) * torch.where(codes < 0, -1, 1) * (codes & highest > 0)
        )
        assert expected.any() and torch.equal(numbers(run.optimizer)[2][key].flatten(), expected)
    assert run.optimizer.state[run.model.first.weight]["rounding_seed"] == 2
