"""Our ``Trainer`` and checkpoint folders that a killed run left half written."""

import shutil
from pathlib import Path

import pytest
import torch

import fusestep

transformers = pytest.importorskip("transformers")
from fusestep.integrations import _trainer_folders as folders  # noqa: E402
from fusestep.integrations.transformers import Trainer  # noqa: E402

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
}


def build(folder, kind=Trainer, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    defaults = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, report_to="none", **defaults | options)
    return kind(model, args, train_dataset=data)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    trainer = build(tmp_path_factory.mktemp("whole"))
    trainer.train()
    return trainer


@pytest.fixture
def output(whole, tmp_path):
    return shutil.copytree(whole.args.output_dir, tmp_path / "output")


def assert_each_file_is_needed(folder, args, names):
    assert names and folders.fault(folder, args, False) is None
    for name in names:
        content = (folder / name).read_bytes()
        for damage in DAMAGE.values():
            damage(folder / name)
            assert folders.fault(folder, args, False), name
            (folder / name).write_bytes(content)


def test_every_form_of_every_file_is_checked(whole, output):
    from torch.distributed import checkpoint as dcp

    folder, args = output / "checkpoint-4", whole.args
    names = ["trainer_state.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
    (folder / "notes.json").touch()
    assert_each_file_is_needed(folder, args, names)

    (folder / "lora").mkdir()
    (folder / "model.safetensors").rename(folder / "lora" / "adapter_model.safetensors")
    shutil.copy(folder / "config.json", folder / "lora" / "adapter_config.json")
    assert_each_file_is_needed(folder, args, ["lora/adapter_model.safetensors", "lora/adapter_config.json"])

    shutil.rmtree(folder / "lora")
    whole.model.save_pretrained(folder, max_shard_size="2KB")
    assert_each_file_is_needed(folder, args, [path.name for path in folder.glob("model*")])

    (folder / "optimizer.pt").unlink()
    for name in ("optimizer_0", "pytorch_model_fsdp_0"):
        dcp.save({"x": torch.ones(9)}, checkpoint_id=folder / name, no_dist=True)
    assert_each_file_is_needed(folder, args, [path.relative_to(folder) for path in folder.glob("*_0/*")])


def test_the_newest_whole_folder_resumes_exactly(whole, output):
    (output / "checkpoint-10").mkdir()
    (output / "checkpoint-4" / "optimizer.pt").unlink()
    resumed = build(output)
    with pytest.warns(fusestep.FusestepWarning, match="passed over") as caught:
        resumed.train(resume_from_checkpoint=True)
    assert sum("passed over" in str(warning.message) for warning in caught) == 2
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_no_whole_folder_is_an_error(output):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (output / "checkpoint-4" / name).unlink()
    DAMAGE["cut"](output / "checkpoint-2" / "model.safetensors")
    trainer = build(output)
    with pytest.raises(fusestep.DamagedCheckpoint, match=r"optimizer\.pt is missing"):
        trainer.train(str(output / "checkpoint-4"))
    with pytest.raises(fusestep.DamagedCheckpoint, match="all 2"), pytest.warns(fusestep.FusestepWarning):
        trainer.train(True)


def test_a_checkpoint_of_only_the_model_is_whole(tmp_path):
    build(tmp_path, max_steps=2, save_only_model=True).train()
    assert build(tmp_path).train(True).global_step == 4


def test_a_subclass_that_writes_its_own_files_resumes(tmp_path):
    class OwnFiles(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            Path(output_dir).mkdir(exist_ok=True)
            torch.save(self.model.state_dict(), Path(output_dir, "head.pt"))

        def _load_from_checkpoint(self, folder, model=None):
            self.model.load_state_dict(torch.load(Path(folder, "head.pt")))

    first = build(tmp_path, OwnFiles)
    first.train()
    (tmp_path / "checkpoint-4" / "trainer_state.json").unlink()
    resumed = build(tmp_path, OwnFiles)
    with pytest.warns(fusestep.FusestepWarning, match="passed over"):
        resumed.train(True)
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("limit", "kept"), [(1, [6]), (2, [4, 6])])
def test_the_limit_deletes_half_written_folders_first(limit, kept, output):
    (output / "checkpoint-9").mkdir()
    with pytest.warns(fusestep.FusestepWarning, match="passed over"):
        build(output, max_steps=6, save_total_limit=limit).train(True)
    assert list(folders.steps_by_name(output).values()) == kept
