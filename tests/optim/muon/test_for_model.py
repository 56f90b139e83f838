"""One optimizer for a whole model, and how it splits the parameters."""

import copy

import pytest
import torch
from harness import new_gradients, on_real_devices, snapshot
from torch import nn

import fusestep
from fusestep.cli.demo.model import ByteGPT, GPTConfig


def split(model, **options):
    opt = fusestep.Muon.for_model(model, **options)
    groups = {"adamw" if "rule" in g else g["other_ranks"] or "muon": g["param_names"] for g in opt.param_groups}
    assert sorted(name for names in groups.values() for name in names) == sorted(dict(model.named_parameters()))
    return groups


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)
        self.tokens = nn.Embedding(5, 8)
        self.pos_embed, self.gain = nn.Parameter(torch.randn(1, 4, 8)), nn.Parameter(torch.randn(8, 1, 1))
        self.experts, self.experts_bias = nn.Parameter(torch.randn(3, 8, 6)), nn.Parameter(torch.randn(3, 6))
        self.line, self.plane = nn.Conv1d(8, 6, 3), nn.Conv2d(4, 8, 3)
        self.norm, self.attention = nn.LayerNorm((4, 8)), nn.MultiheadAttention(8, 2)


def test_each_kind_of_parameter_finds_its_rule():
    groups = split(Mixed())
    assert groups["muon"] == ["attention.in_proj_weight", "attention.out_proj.weight"]
    assert groups["flatten"] == ["line.weight", "plane.weight"] and groups["batch"] == ["experts"]


def test_the_last_layer_is_the_head_unless_a_repeated_block_has_it():
    assert split(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)))["muon"] == ["0.weight", "1.weight"]
    assert list(split(nn.Linear(4, 4))) == ["adamw"]
    groups = split(ByteGPT(GPTConfig(layers=2, width=8, heads=2, context=4, batch=1, lr=0.1)))
    assert len(groups["muon"]) == 8 and {"positions", "tokens.weight"} <= set(groups["adamw"])


def test_several_heads_and_what_only_looks_like_one():
    def layer():
        return nn.Linear(4, 4, bias=False)

    speaker = nn.ModuleDict({"body": layer(), "lm_head": layer()})
    speaker.get_output_embeddings = lambda: speaker.lm_head
    model = nn.ModuleDict({"lms": nn.ModuleList([speaker]), "pre_classifier": layer(), "value_head": layer()})
    model["pos_embeds"] = nn.ParameterList([torch.ones(3, 4)])
    assert split(model)["muon"] == ["lms.0.body.weight", "pre_classifier.weight"]
    parts = {
        "multi_head": nn.MultiheadAttention(4, 2, bias=False),
        "out": layer(),
        "teacher": layer().requires_grad_(False),
    }
    assert split(nn.ModuleDict(parts))["adamw"] == ["out.weight"]
    normed = nn.utils.parametrizations.weight_norm(layer())
    assert split(normed, assign={"*": "muon"})["adamw"] == ["parametrizations.weight.original0"]
    with pytest.raises(fusestep.InvalidParameter, match="assign"):
        split(torch.export.export(layer(), (torch.ones(4),)).module())


def test_models_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    gpt2 = transformers.GPT2Config(**sizes, **tokens)
    llama = transformers.LlamaConfig(**sizes, intermediate_size=24)
    for model, count in (
        (transformers.GPT2LMHeadModel(gpt2), 8),
        (transformers.GPT2ForSequenceClassification(gpt2), 8),
        (transformers.LlamaForCausalLM(llama), 14),
        (transformers.LlamaModel(llama), 14),
    ):
        hidden = split(model)["muon"]
        assert len(hidden) == count and all(".h." in name or "layers." in name for name in hidden)


def test_the_split_is_overridden_by_name_and_explained():
    assign = {"attention": "adamw", "*.out_proj": "muon", "head": "muon", "experts": "flatten"}
    for model in (Mixed(), torch.compile(Mixed())):
        groups = {
            group: [n.removeprefix("_orig_mod.") for n in own] for group, own in split(model, assign=assign).items()
        }
        assert groups["muon"] == ["head.weight", "attention.out_proj.weight"] and "experts" in groups["flatten"]
    lines = fusestep.Muon.for_model(Mixed(), assign=assign).explain().splitlines()
    assert lines[0] == "group 0, Muon: head.weight, attention.out_proj.weight" and "AdamW: pos_embed" in lines[2]
    deep = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    opt = fusestep.Muon.for_model(deep)
    new_gradients(deep.parameters())
    opt.step()
    assert "Muon: *.weight (19)" in opt.explain() and "19 of 4 x 4, 19 at a time" in opt.explain()


@pytest.mark.parametrize(
    "options",
    [
        {"assign": {"haed": "adamw"}},
        {"assign": {"head": "sgd"}},
        {"assign": {"head.bias": "muon"}},
        {"assign": ["head"]},
        {"adamw": {"beta": 0.9}},
        {"betas": (0.9, 0.99)},
        {"other_ranks": "batch"},
    ],
    ids=str,
)
def test_a_mistake_is_refused_by_name(options):
    with pytest.raises(fusestep.InvalidOption, match=next(iter(options))):
        fusestep.Muon.for_model(Mixed(), **options)


def test_what_is_no_finished_model_is_refused():
    with pytest.raises(fusestep.InvalidParameter, match="Module"):
        fusestep.Muon.for_model(Mixed().parameters())
    with pytest.raises(fusestep.InvalidTensor, match="forward"):
        fusestep.Muon.for_model(nn.LazyLinear(3))


def test_it_is_torchs_two_optimizers_under_one_clip(device):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.Linear(16, 9))
    twin, start = copy.deepcopy(model), model[1].weight.detach().clone()
    opt = fusestep.Muon.for_model(model.to(device), lr=0.01, max_grad_norm=1.0, adamw={"weight_decay": 0.0})
    rest = [param for param in twin.parameters() if param is not twin[1].weight]
    pair = [
        torch.optim.Muon([twin[1].weight], lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95), weight_decay=0.0),
    ]
    for _ in range(3):
        new_gradients(model.parameters())
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = param.grad.cpu().clone()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for each in (opt, *pair):
            each.step()
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        limit = 0.05 * (other - start).norm() if other is twin[1].weight else 1e-5
        assert (param.cpu() - other).norm() < limit


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_run_resumes_bit_for_bit(place, dtype, tmp_path):
    def build(**options):
        model = Mixed().to(place, dtype)
        opt = fusestep.Muon.for_model(model, max_grad_norm=1.0, **options)
        return {"model": model, "optimizer": opt, "scheduler": torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 9)}

    def run(parts):
        for _ in range(3):
            new_gradients(parts["model"].parameters())
            parts["optimizer"].step()
            parts["scheduler"].step()
        return snapshot(parts["optimizer"])

    first, second = build(ns_coefficients="polar_express", ns_dtype=torch.float32), build()
    run(first)
    fusestep.save(tmp_path / "run.safetensors", **first)
    expected = run(first)
    fusestep.load(tmp_path / "run.safetensors", **second)
    assert run(second) == expected
