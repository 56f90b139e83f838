"""Test ``.oam`` files: samples that OA wrote, files that fusestep writes, and files built by hand from the format."""

import itertools
import json
import os
import random
import struct
from pathlib import Path

import pytest
import torch
from harness import bits, new_gradients, on_real_devices, snapshot
from torch import nn
from training import frozen, signum

import fusestep
from fusestep.checkpoint import conversion, formats
from fusestep.checkpoint.formats.oam.checksum import fnv1a

FOLDER = os.environ.get("FUSESTEP_OAM_SAMPLES")
SAMPLES = sorted(Path(FOLDER).glob("*.oam")) if FOLDER else []


def samples(*words):
    """Parametrize a test over OA's sample files whose names contain any of ``words``."""
    absent = pytest.param(None, marks=pytest.mark.skip(reason="FUSESTEP_OAM_SAMPLES names no folder of OA's files"))
    chosen = [pytest.param(path, id=path.stem) for path in SAMPLES if any(word in path.stem for word in words)]
    return pytest.mark.parametrize("sample", chosen if FOLDER else [absent])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.oam"


def expected_values(sample):
    """Return the values that were read from OA's live model when it wrote the sample."""
    return json.loads(sample.with_suffix(".json").read_text())


def model_of(shapes):
    layers = [nn.Linear(shape[1], shape[0]) for shape in shapes[::2]]
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


@samples("v")
def test_every_sample_loads(sample):
    recorded, contents = expected_values(sample), formats.read(sample)
    weights = [tensor for name, tensor in contents.model.items() if name not in contents.buffers]
    assert [list(weight.shape) for weight in weights] == recorded["shapes"]
    assert fusestep.load(sample).step == recorded.get("step")
    if "weights_first4" in recorded:
        assert [weight.flatten()[:4].tolist() for weight in weights] == recorded["weights_first4"]
        assert fusestep.load(sample).metric == 0.75
        return
    fusestep.load(sample, model=(model := model_of(recorded["shapes"])))
    for param, values in zip(
        model.parameters(), recorded.get("weights") or recorded["weights_before_quantization"], strict=True
    ):
        expected = torch.tensor(values)
        if "weights" not in recorded and param.ndim > 1:
            limit = 7 if "q4" in sample.stem else 127
            blocks = [(block, block.abs().max() / limit) for block in expected.split(32)]
            expected = torch.cat([(block / scale).round() * scale for block, scale in blocks])
        assert torch.equal(param.flatten(), expected)


@samples("sgd", "adam")
@pytest.mark.parametrize("library", [fusestep, torch.optim], ids=["ours", "torch"])
def test_runs_continue_to_the_weights_of_oa(sample, library):
    recorded = expected_values(sample)
    model = model_of(recorded["shapes"])
    opt = getattr(library, recorded["optimizer"])([{"params": [param]} for param in model.parameters()])
    if library is torch.optim and "step0" in sample.stem:
        with pytest.raises(fusestep.GroupMismatch, match="shrink"):
            fusestep.load(sample, model=model, optimizer=opt)
        return
    fusestep.load(sample, model=model, optimizer=opt)
    for step in recorded["steps_after_save"]:
        for param, grad in zip(model.parameters(), step["grads"], strict=True):
            param.grad = torch.tensor(grad).view(param.shape)
        opt.step()
        for param, expected in zip(model.parameters(), step["weights_after"], strict=True):
            torch.testing.assert_close(param.flatten(), torch.tensor(expected), rtol=0, atol=2e-6)


@samples("oa086_muon")
@on_real_devices
def test_muon_continues_to_the_weights_of_oa_and_is_written_back(sample, place, path):
    recorded = expected_values(sample)
    model = model_of(recorded["shapes"]).to(place)
    opt = fusestep.Muon(
        model.parameters(), ns_steps=recorded["hyperparameters"]["ns5_iterations"], other_ranks="momentum"
    )
    fusestep.load(sample, model=model, optimizer=opt)
    fusestep.save(path, model=model, optimizer=opt, positional=True)
    assert path.read_bytes() == sample.read_bytes()
    for step in recorded["steps_after_save"]:
        for param, grad in zip(model.parameters(), step["grads"], strict=True):
            param.grad = torch.tensor(grad, device=place).view(param.shape)
        opt.step()
        for param, expected in zip(model.parameters(), step["weights_after"], strict=True):
            torch.testing.assert_close(param.flatten().cpu(), torch.tensor(expected), rtol=0, atol=1e-6)


OA_MUON = {"adjust_lr_fn": "match_rms_adamw", "ns_dtype": torch.float32, "eps_mode": "root", "other_ranks": "momentum"}


def test_only_oas_variant_of_muon_is_written(path):
    source = trained(fusestep.Muon, **OA_MUON)
    target = trained(fusestep.Muon, steps=0, other_ranks="momentum")
    fusestep.save(path, **source)
    fusestep.load(path, **target)
    assert snapshot(target["optimizer"]) == snapshot(source["optimizer"])
    assert OA_MUON.items() <= target["optimizer"].param_groups[0].items()
    for change in ({"eps_mode": "clamp"}, {"ns_dtype": None}, {"ns_coefficients": "polar_express"}):
        with pytest.raises(fusestep.UnsupportedContent, match=f"Muon with {next(iter(change))}="):
            fusestep.save(path, **trained(fusestep.Muon, **OA_MUON | change))


@samples("oa086")
def test_current_samples_come_back_byte_for_byte(sample, tmp_path):
    chain = [sample, *(tmp_path / name for name in ("a.safetensors", "b.pt", "c.oam"))]
    for source, target in itertools.pairwise(chain):
        conversion.convert(source, target, False, False)
    assert chain[-1].read_bytes() == sample.read_bytes()


@samples("oa086_adam", "oa086_sgd")
def test_we_write_what_oa_writes(sample, path):
    recorded = expected_values(sample)
    model = model_of(recorded["shapes"])
    opt = getattr(fusestep, recorded["optimizer"])(model.parameters())
    fusestep.load(sample, model=model, optimizer=opt)
    fusestep.save(path, model=model, optimizer=opt, positional=True)
    assert path.read_bytes() == sample.read_bytes()


def reference_fnv1a(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def test_checksum():
    data = random.Random(0).randbytes(1001)
    assert (fnv1a(b""), fnv1a(b"a")) == (0xCBF29CE484222325, 0xAF63DC4C8601EC8C)
    assert fnv1a(data[400:], fnv1a(data[:400])) == reference_fnv1a(data)


def trained(optimizer_class=fusestep.AdamW, dtype=torch.float32, device="cpu", steps=2, **options):
    """Return a model with a tied weight, a frozen bias and buffers, and its optimizer, as keywords for ``save``."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(device, dtype)
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    params = list(model.parameters())
    opt = optimizer_class([{"params": params[2:]}, {"params": params[:2]}], **{"lr": 0.01} | options)
    for _ in range(steps):
        new_gradients([param for param in params if param.requires_grad])
        opt.step()
    return {"model": model, "optimizer": opt}


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [fusestep.SGD, fusestep.Adam, fusestep.AdamW])
def test_a_round_trip_keeps_every_bit(kind, dtype, place, path):
    source, target = trained(kind, dtype, place), trained(kind, dtype, place, steps=0, lr=1.0)
    fusestep.save(path, **source)
    assert fusestep.load(path, **target).step == 2
    assert snapshot(target["optimizer"]) == snapshot(source["optimizer"]) and target["optimizer"].learning_rate == 0.01
    assert frozen(target["model"].state_dict()) == frozen(source["model"].state_dict())


def _edited(edit, *arguments, **options):
    def build():
        parts = trained(*arguments, **options)
        edit(parts)
        return parts

    return build


def _one_more_step(parts):
    parts["model"][0].bias.grad = None
    parts["optimizer"].step()


UNWRITABLE = {
    "signum": lambda: trained(fusestep.FusedOptimizer, rule=signum),
    "lion": lambda: trained(fusestep.Lion),
    "nadam": lambda: trained(torch.optim.NAdam),
    "AMSGrad": lambda: trained(amsgrad=True),
    "maximize": lambda: trained(maximize=True),
    "momentum buffer": lambda: trained(fusestep.SGD, momentum=0.9),
    "SGD's momentum": lambda: trained(torch.optim.SGD, momentum=0.9),
    "shrink": lambda: trained(fusestep.SGD, steps=0, momentum=0.9, weight_decay=0.1),
    "Adam's weight_decay": lambda: trained(fusestep.Adam, weight_decay=0.1),
    "float64": lambda: trained(dtype=torch.float64),
    "'0.bias' has done 2 of 3": _edited(_one_more_step),
    "differing": _edited(lambda parts: parts["optimizer"].param_groups[0].update(lr=0.5)),
    "scheduler": _edited(lambda p: p.update(scheduler=torch.optim.lr_scheduler.StepLR(p["optimizer"], 1))),
    "extra": _edited(lambda parts: parts.update(extra={"a": 1})),
    "holds a model": _edited(lambda parts: parts.pop("model")),
    "127 bytes": _edited(lambda parts: parts["model"].register_buffer("é" * 64, torch.ones(1))),
    "8 dimensions": _edited(lambda parts: parts["model"].register_buffer("deep", torch.ones([1] * 9))),
    "only parameters": _edited(lambda parts: parts.update(positional=True)),
}


@pytest.mark.parametrize("message", UNWRITABLE)
def test_what_the_format_cannot_hold_is_refused(message, path):
    with pytest.raises(fusestep.UnsupportedContent, match=message):
        fusestep.save(path, **UNWRITABLE[message]())
    assert not list(path.parent.iterdir())


def test_positional_names_follow_the_order_of_the_parameters(path):
    source = nn.ParameterList(torch.randn(2) for _ in range(12))
    fusestep.save(path, model=source, positional=True)
    assert list(formats.read(path).model) == [f"p{i}" for i in range(12)]
    fusestep.load(path, model=(target := nn.ParameterList(torch.randn(2) for _ in range(12))))
    assert bits(torch.stack(list(target))) == bits(torch.stack(list(source)))
    with pytest.raises(fusestep.CheckpointMismatch, match="12 tensors are matched by position"):
        fusestep.load(path, model=nn.Linear(2, 2))


# Files built by hand

CONFIG = bytes(108)
PROGRESS = bytes(104)


def entry(name=b"w", position=0, size=8, code=0, shape=(2,), encoding=0, block=0, zero=0, rank=None):
    fields = bytes([code, len(shape) if rank is None else rank, encoding, block]) + struct.pack("<I", zero)
    return (
        name.ljust(128, b"\0")
        + struct.pack("<QQ", position, size)
        + fields
        + struct.pack("<8Q", *(*shape, *[0] * 8)[:8])
    )


def tensors(*entries, data=bytes(64)):
    return struct.pack("<II", len(entries), 0) + b"".join(entries) + data


def optimizer(kind=b"AdamW", steps=1, elements=2, arrays=bytes(16)):
    return kind.ljust(16, b"\0") + struct.pack("<5fqQ", 0.1, 0.9, 0.99, 1e-8, 0, steps, elements) + bytes(16) + arrays


def oam_bytes(*sections, version=3, required=((5, PROGRESS), (1, CONFIG)), gap=1, compression=0):
    """Return a file with valid checksums, made of ``(type, payload)`` sections. A negative ``gap`` overlaps them."""
    table, body, xor = b"", b"", 0
    for code, payload in (*required, *sections):
        body += bytes(max(gap, 0))
        start = 4096 + len(body) + min(gap, 0) * bool(body)
        body = body[: start - 4096] + payload
        table += struct.pack("<IB7xQQQQ20x", code, compression, start, len(payload), 0, fnv1a(payload))
        xor ^= fnv1a(payload)
    head = b"OAM\0" + struct.pack("<III Q", version, len(table) // 64, 0, 4096 + len(body))
    checksum = xor if version == 1 else reference_fnv1a(head + bytes(40) + table)
    return (head + struct.pack("<Q", checksum) + bytes(32) + table).ljust(4096, b"\0") + body


@pytest.mark.parametrize("version", [1, 2, 3])
def test_any_order_gaps_and_odd_alignment_are_read(version, path):
    weights = tensors(entry(position=3), entry(b"e\0junk", 4, 0, shape=(0, 5)), data=b"???" + struct.pack("<2f", 1, 2))
    path.write_bytes(oam_bytes((6, b"cache"), (2, weights), version=version))
    model = formats.read(path).model
    assert model["w"].tolist() == [1, 2] and model["e"].shape == (0, 5)


def test_quantized_blocks_are_decoded(path):
    q4, q8 = bytes([0xE0, 0x78]).ljust(16, b"\x77"), struct.pack("<32b", -127, 5, *[0] * 30)
    entries = entry(b"a", 0, 20, shape=(3,), encoding=1, block=32), entry(b"b", 20, 36, encoding=2, block=32)
    path.write_bytes(oam_bytes((2, tensors(*entries, data=q4 + struct.pack("<f", 0.5) + q8 + struct.pack("<f", 2)))))
    assert {name: t.tolist() for name, t in formats.read(path).model.items()} == {
        "a": [-3.5, 3.5, 0.5],
        "b": [-254, 10],
    }


def test_an_optimizer_over_some_of_the_weights_is_split_by_the_live_one(path):
    weights = tensors(entry(b"a"), entry(b"b", 8))
    path.write_bytes(oam_bytes((2, weights), (4, optimizer(arrays=struct.pack("<4f", 1, 2, 3, 4)))))
    model = nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2)})
    with pytest.raises(fusestep.GroupMismatch, match="2 elements"):
        fusestep.load(path, model=model, optimizer=fusestep.AdamW(model.parameters()))
    fusestep.load(path, model=model, optimizer=(opt := fusestep.AdamW([model["b"]])))
    assert opt.state[model["b"]]["exp_avg_sq"].tolist() == [3, 4]


Q8 = {"size": 36, "encoding": 2, "block": 32}
MALFORMED = {
    "version 4": oam_bytes(version=4),
    "cut short": oam_bytes()[:-1],
    "its header says": oam_bytes() + b"\0",
    "0 sections": oam_bytes(required=()),
    "33 sections": oam_bytes(*[(6, b"")] * 31),
    "unknown type 7": oam_bytes((7, b"")),
    "repeated": oam_bytes((1, CONFIG)),
    "no Progress": oam_bytes(required=[(1, CONFIG)]),
    "compressed": oam_bytes(compression=1),
    "sections overlap": oam_bytes(gap=-4),
    "Config section has the wrong size": oam_bytes(required=[(1, CONFIG + b"\0"), (5, PROGRESS)]),
    "Progress section has the wrong size": oam_bytes(required=[(1, CONFIG), (5, PROGRESS[1:])]),
    "zero byte": oam_bytes((2, tensors(entry(b"w" * 128)))),
    "UTF-8": oam_bytes((2, tensors(entry(b"\xff")))),
    "element type 15": oam_bytes((2, tensors(entry(code=15)))),
    "too short": oam_bytes((2, struct.pack("<II", 2**31, 0))),
    "malformed": oam_bytes((2, tensors(entry(zero=1)))),
    "entry of 'w'": oam_bytes((2, tensors(entry(rank=9)))),
    "entry of 'v'": oam_bytes((2, tensors(entry(b"v", size=0, shape=(0, 2**63, 2**63))))),
    "empty or repeated": oam_bytes((2, tensors(entry(), entry(position=8)))),
    "encoding that is unknown": oam_bytes((2, tensors(entry(block=32)))),
    "not allowed": oam_bytes((2, tensors(entry(**Q8))), version=2),
    "allowed there": oam_bytes((3, tensors(entry(**Q8)))),
    "does not fit its shape": oam_bytes((2, tensors(entry(shape=(2**40,))))),
    "outside its Weights": oam_bytes((2, tensors(entry(position=2**64 - 4)))),
    "two tensors": oam_bytes((2, tensors(entry(), entry(b"v", 4)))),
    "MuonAdamW": oam_bytes((4, optimizer(b"MuonAdamW"))),
    "does not fit its kind": oam_bytes((4, optimizer(elements=2**61 + 2))),
    "-1 steps": oam_bytes((4, optimizer(steps=-1))),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_file_is_refused(message, path):
    path.write_bytes(MALFORMED[message])
    with pytest.raises((fusestep.DamagedCheckpoint, fusestep.UnsupportedFormat), match=message):
        fusestep.load(path)


def test_a_flipped_bit_is_refused_unless_it_is_padding(path):
    whole = oam_bytes((2, tensors(entry())), (4, optimizer()), gap=0)
    for place in [*range(64 * 5), *range(4096, len(whole))]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises((fusestep.DamagedCheckpoint, fusestep.UnsupportedFormat)):
            fusestep.load(path)


@pytest.mark.filterwarnings("ignore::fusestep.FusestepWarning")
def test_fuzzed_sections_with_valid_checksums_raise_only_our_errors(path):
    draw, refused = random.Random(0), 0
    model = nn.ParameterDict({"w": torch.ones(2), "q": torch.ones(2)})
    opt = fusestep.AdamW(model.parameters())
    weights = tensors(entry(), entry(b"q", 8, **Q8))
    sections = {1: CONFIG, 2: weights, 4: optimizer(elements=4, arrays=bytes(32)), 5: PROGRESS}
    fields = [*range(12), *range(136, 170), *range(224, 228), *range(352, 386), *range(440, 490)]
    for _ in range(3 * int(os.environ.get("FUSESTEP_FUZZ", 400))):
        code = draw.choice([1, 2, 2, 2, 4, 4, 5])
        payload = bytearray(sections[code])
        for _ in range(draw.randint(1, 3)):
            place = draw.choice(fields) if code == 2 else draw.randrange(len(payload))
            payload[place] = draw.choice([0, 1, 2, 8, 32, 127, 255, draw.randrange(256)])
        payload = payload[: draw.randrange(len(payload))] if draw.random() < 0.1 else payload
        path.write_bytes(oam_bytes(*(sections | {code: bytes(payload)}).items(), required=(), gap=draw.randrange(4)))
        before = snapshot(opt)
        try:
            fusestep.load(path, model=model, optimizer=opt)
        except fusestep.FusestepError:
            refused += 1
            assert snapshot(opt) == before
    assert refused > 300


def test_positions_are_never_guessed(path):
    fusestep.save(path, **(parts := trained()))
    with pytest.raises(fusestep.CheckpointMismatch, match="pass the model"):
        fusestep.load(path, optimizer=parts["optimizer"])
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(fusestep.UnsupportedContent, match="not trained"):
        fusestep.save(path, model=model, optimizer=fusestep.SGD(model[0].parameters()), positional=True)
    model[1].weight = model[0].weight
    fusestep.save(path, model=model)
    conversion.convert(path, path, False, True)
    assert fusestep.load(path, model=model).restored == ("model",)
