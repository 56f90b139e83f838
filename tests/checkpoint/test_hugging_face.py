"""The folders of ``save_pretrained`` and of transformers' ``Trainer``.

The fixture is what transformers 5.27 and peft 0.22 wrote after two steps of torch's AdamW on ``with_lora``'s model.
"""

import codecs
import json
import os
import random
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from training import frozen

import fusestep
from fusestep.checkpoint.conversion import convert
from fusestep.cli.inspection import examine

FIXTURE = Path(__file__).parent / "fixtures" / "trainer-lora"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def with_lora(adapter="default"):
    """Return a model that is laid out as peft's is, with a LoRA on ``first`` and a trained copy of ``head``."""

    def named(module):
        return nn.ModuleDict({adapter: module})

    first = {"lora_A": named(nn.Linear(4, 2, bias=False)), "lora_B": named(nn.Linear(2, 4, bias=False))}
    first["base_layer"] = nn.Linear(4, 4).requires_grad_(False)
    head = {"original_module": nn.Linear(4, 1).requires_grad_(False), "modules_to_save": named(nn.Linear(4, 1))}
    base = nn.ModuleDict({"first": nn.ModuleDict(first), "head": nn.ModuleDict(head)})
    model = nn.ModuleDict({"base_model": nn.ModuleDict({"model": base})})
    model.peft_config, model.active_adapters = {adapter: None}, [adapter]
    return model


def trainer_parts():
    model = with_lora()
    trained = [param for param in model.parameters() if param.requires_grad]
    opt = fusestep.AdamW([{"params": trained[:-1]}, {"params": trained[-1:]}])  # a Trainer does not decay biases
    return {"model": model, "optimizer": opt, "scheduler": torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1)}


def net():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def write_index(path, weight_map):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_shards(folder, model, name="model.safetensors", save=safetensors.torch.save_file):
    weight_map = {key: name.replace(".", f"-0000{int(key[0]) + 1}-of-00002.") for key in model.state_dict()}
    for shard in set(weight_map.values()):
        save({key: value for key, value in model.state_dict().items() if weight_map[key] == shard}, folder / shard)
    write_index(folder / f"{name}.index.json", weight_map)


def assert_holds(path, model):
    fusestep.load(path, model=(other := net()))
    assert frozen(other.state_dict()) == frozen(model.state_dict())
    assert examine(path)["tensors"].keys() == model.state_dict().keys()


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "checkpoint-2")


@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", safetensors.torch.save_file), ("pytorch_model.bin", torch.save)]
)
def test_shards_their_index_and_a_single_file_are_read(name, save, tmp_path):
    write_shards(tmp_path, sharded := net(), name, save)
    assert_holds(tmp_path, sharded)
    convert(tmp_path, tmp_path / "out.safetensors", False, False)
    assert frozen(safetensors.torch.load_file(tmp_path / "out.safetensors")) == frozen(sharded.state_dict())
    save((single := net()).state_dict(), tmp_path / name)
    assert_holds(tmp_path, single)
    assert_holds(tmp_path / f"{name}.index.json", sharded)


def test_an_index_may_have_a_bom_and_a_shard_may_be_a_link(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    write_shards(folder, model := net())
    (folder / INDEX).write_bytes(codecs.BOM_UTF8 + (folder / INDEX).read_bytes())
    (folder / FIRST).symlink_to((folder / FIRST).rename(tmp_path / "blob"))
    assert_holds(folder, model)


DAMAGE = {
    "missing shard": (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
    "cut shard": (lambda folder: os.truncate(folder / SECOND, 170), f"{SECOND}: .*cut short"),
    "empty shard": (lambda folder: os.truncate(folder / SECOND, 0), f"{SECOND}: it is empty"),
    "wrong shard": (lambda folder: shutil.copy(folder / FIRST, folder / SECOND), f"{SECOND} lacks '1.weight'"),
    "missing index": (lambda folder: (folder / INDEX).unlink(), "index.json that lists it is missing"),
    "cut index": (lambda folder: os.truncate(folder / INDEX, 30), f"{INDEX}: it is cut short"),
    "index of nothing": (lambda folder: write_index(folder / INDEX, {"a": 1}), "no weight_map"),
    "parent": (lambda folder: write_index(folder / INDEX, {"a": f"../{folder.name}/{FIRST}"}), "outside the folder"),
    "absolute": (lambda folder: write_index(folder / INDEX, {"a": str(folder / FIRST)}), "outside the folder"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named_and_changes_nothing(case, tmp_path):
    write_shards(tmp_path, net())
    damage, message = DAMAGE[case]
    damage(tmp_path)
    before = frozen((model := net()).state_dict())
    with pytest.raises(fusestep.DamagedCheckpoint, match=message):
        fusestep.load(tmp_path, model=model)
    assert frozen(model.state_dict()) == before and not examine(tmp_path)["whole"]


@pytest.mark.parametrize("through", [[], ["a.safetensors"], ["a.pt", "b.safetensors"]])
def test_a_trainer_s_checkpoint_restores_every_part(through, tmp_path):
    path, parts = FIXTURE, trainer_parts()
    for name in through:
        convert(path, path := tmp_path / name, False, False)
    base = parts["model"].base_model.model
    before = base.first.base_layer.weight.clone()
    info = fusestep.load(path, **parts)
    assert (info.step, info.extra["max_steps"], info.missing, parts["scheduler"].last_epoch) == (2, 4, (), 2)

    weights = safetensors.torch.load_file(FIXTURE / "adapter_model.safetensors")
    assert torch.equal(base.first.lora_B.default.weight, weights["base_model.model.first.lora_B.weight"])
    assert torch.equal(base.head.modules_to_save.default.bias, weights["base_model.model.head.bias"])
    assert torch.equal(base.first.base_layer.weight, before)
    moment = torch.load(FIXTURE / "optimizer.pt", weights_only=True)["state"][1]["exp_avg"]
    assert torch.equal(parts["optimizer"].state[base.first.lora_B.default.weight]["exp_avg"], moment)
    # The Trainer seeded these two with 42, and drew nothing from them.
    assert (random.random(), np.random.rand()) == (random.Random(42).random(), np.random.RandomState(42).rand())


def test_each_rank_s_random_state_is_kept(checkpoint):
    (checkpoint / "rng_state.pth").unlink()
    states = [torch.Generator().manual_seed(rank).get_state() for rank in range(2)]
    for rank, state in enumerate(states):
        saved = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": state}
        torch.save(saved, checkpoint / f"rng_state_{rank}.pth")
    fusestep.load(checkpoint, random=True)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert "what differs on other ranks" in convert(checkpoint, checkpoint.with_name("a.pt"), False, False)[1]


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"])
def test_a_checkpoint_that_lacks_a_file_gives_only_its_weights(name, checkpoint):
    (checkpoint / name).unlink()
    with pytest.raises(fusestep.DamagedCheckpoint, match=f"{name} is missing"):
        fusestep.load(checkpoint, **trainer_parts())
    assert fusestep.load(checkpoint, model=with_lora()).restored == ("model",)


def test_a_checkpoint_of_save_only_model_is_whole_and_its_arguments_are_never_opened(checkpoint):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (checkpoint / name).unlink()
    (checkpoint / "training_args.bin").write_bytes(b"not a pickle")
    assert examine(checkpoint)["whole"] and list(examine(checkpoint)["parts"]) == ["model", "extra"]


def test_an_object_in_one_file_is_named_with_that_file(checkpoint):
    torch.save({"options": Namespace()}, checkpoint / "scheduler.pt")
    with pytest.raises(fusestep.UnsupportedFormat, match=r"scheduler\.pt: it holds argparse\.Namespace"):
        fusestep.load(checkpoint, **trainer_parts())


def test_an_output_folder_names_its_newest_checkpoint(checkpoint):
    shutil.copytree(checkpoint, checkpoint.with_name("checkpoint-10"))
    with pytest.raises(fusestep.UnsupportedFormat, match=r"output folder.*checkpoint-10"):
        fusestep.load(checkpoint.parent, model=with_lora())


def test_a_named_adapter_is_found_in_its_subfolder(checkpoint):
    (checkpoint / "mine").mkdir()
    (checkpoint / "adapter_model.safetensors").rename(checkpoint / "mine" / "adapter_model.safetensors")
    assert fusestep.load(checkpoint, model=with_lora("mine")).restored == ("model",)
    shutil.copytree(checkpoint / "mine", checkpoint / "other")
    with pytest.raises(fusestep.UnsupportedFormat, match="several adapters"):
        fusestep.load(checkpoint, model=with_lora("mine"))


def test_an_adapter_that_lacks_a_tensor_is_refused_even_by_a_frozen_model(checkpoint):
    weights = safetensors.torch.load_file(FIXTURE / "adapter_model.safetensors")
    del weights["base_model.model.first.lora_B.weight"]
    safetensors.torch.save_file(weights, checkpoint / "adapter_model.safetensors")
    with pytest.raises(fusestep.CheckpointMismatch, match=r"lacks '[\w.]+lora_B\.default\.weight'\."):
        fusestep.load(checkpoint, model=with_lora().requires_grad_(False))
