"""Where offloaded tensors live, and how they pass through checkpoints, ``capture`` and accelerate."""

import gc
import itertools
import warnings

import pytest
import torch
from harness import on_real_devices
from plans import ALL, EIGHT_BIT, IN_BACKWARD, PLANS, STATE, Run, clipping, every_plan, over
from torch import nn

import fusestep
from fusestep._compat import cuda
from fusestep.backends import pinned

offloading = over([STATE, ALL])


@offloading
def test_for_cpu_parameters_offload_changes_nothing(plan, pinning):
    run = Run(max_grad_norm=0.05, **plan)
    run.backward()
    assert run.model.head.weight.grad is not None
    run.finish()
    ordinary = Run(max_grad_norm=0.05).train(1)
    assert run.result() == ordinary.result() and run.opt.explain() == ordinary.opt.explain() and not pinning()


@on_real_devices
@offloading
def test_pinned_memory_is_no_larger_than_what_it_holds_and_goes_with_the_optimizer(plan, place, pinning, small_rounds):
    model = nn.Sequential(nn.Linear(300, 700), nn.Linear(700, 500)).to(place, torch.bfloat16)
    opt = fusestep.AdamW(model.parameters(), state_dtype=torch.int8, **plan)
    for _ in range(2):
        model(torch.ones(300, device=place, dtype=torch.bfloat16)).sum().backward()
        opt.step()
    state = [value for entry in opt.state.values() for key, value in entry.items() if value.ndim]
    assert all(value.is_cpu and (place == "cpu" or value.is_pinned()) for value in state)
    needed = sum(value.nbytes for value in state) + (plan == ALL) * sum(p.nbytes for p in model.parameters())
    assert needed <= pinning() < 1.01 * needed
    assert f"{needed / 1e6:.1f} MB in pinned host memory" in opt.explain()
    del opt, state
    assert not pinning()


@offloading
@pytest.mark.parametrize("cause", ["too little", "refused"])
def test_host_memory_that_cannot_be_had_is_reported_with_its_size(plan, cause, monkeypatch, pinning, small_rounds):
    def refuse(*_):
        raise OSError(12, "Cannot allocate memory")

    run = Run(**plan)
    needed = (8 + 4 * (plan == ALL)) * sum(p.numel() for p in run.model.parameters() if p.requires_grad)
    with monkeypatch.context() as patch:
        patch.setattr(pinned, *(("_PinnedMap", refuse) if cause == "refused" else ("available_bytes", lambda: 1000)))
        with pytest.raises(MemoryError, match=rf"\({needed:,} bytes\) of pinned host memory") as caught:
            run.train(1)
    assert (
        isinstance(caught.value, fusestep.OutOfHostMemory)
        and caught.value.needed == needed
        and not run.opt.state.keys()
    )
    run.opt.zero_grad()
    assert run.train().result() == Run().train().result()


@pytest.mark.gpu
def test_a_refusal_to_pin_leaves_cuda_usable():
    device = torch.device("cuda", 0)
    (tensor,) = pinned.empty_like([torch.empty(1 << 20)], device)
    with pytest.raises(OSError, match="CUDA"):
        cuda.pin(tensor.data_ptr(), tensor.nbytes, device)
    assert torch.ones(3, device=device).sum() == 3


@on_real_devices
@pytest.mark.parametrize("storage", [{}, EIGHT_BIT], ids=["exact", "8-bit"])
def test_a_checkpoint_of_any_plan_resumes_under_any_other(storage, place, tmp_path, small_rounds):
    options = {"device": place, "dtype": torch.bfloat16, **storage}
    plans, path = [{}, *PLANS], tmp_path / "run.safetensors"
    expected = Run(**options).train(3).result()
    for saving, loading in [*itertools.pairwise([*plans, {}]), *zip(plans, plans, strict=True)]:
        fusestep.save(path, **Run(**options, **saving).train(2).parts)
        run = Run(**options, **loading).train(len(loading))
        assert fusestep.load(path, **run.parts).step == 2
        assert run.train(1).result() == expected


@on_real_devices
@over([ALL, IN_BACKWARD | ALL])
def test_gradients_on_the_host_are_saved_and_loaded(plan, place, tmp_path, small_rounds):
    options, path = {"device": place, **clipping(plan)}, tmp_path / "run.safetensors"
    expected = Run(**options).train(2, parts=2).result()
    for saving, loading in ((plan, {}), ({}, plan), (plan, plan)):
        run = Run(**options, **saving).train(1, parts=2)
        with run.opt.accumulating():
            run.loss(1).backward()
        fusestep.save(path, **run.parts, gradients=True)
        run = Run(**options, **loading).train(1)
        with run.opt.accumulating():
            run.loss(7).backward()
        fusestep.load(path, **run.parts)
        assert (run.model.head.weight.grad is None) == bool(loading)
        assert run.train(1).result() == expected


@pytest.mark.gpu
@offloading
def test_the_state_never_comes_to_the_gpu_whole(plan, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator()
    gc.collect()
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(48))).to("cuda", torch.bfloat16)
    x = torch.ones(1024, device="cuda", dtype=torch.bfloat16)
    model(x).sum().backward()  # for the library's workspaces
    model.zero_grad()
    weights, before = sum(param.nbytes for param in model.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    opt = fusestep.AdamW(model.parameters(), **plan)
    for _ in range(2):
        wrapped = accelerator.prepare(opt)
        model(x).sum().backward()
        wrapped.step()
        wrapped.zero_grad()
        fusestep.save(tmp_path / "run.safetensors", model=model, optimizer=wrapped)
        fusestep.load(tmp_path / "run.safetensors", model=model, optimizer=wrapped)
        opt.load_state_dict(opt.state_dict())
    # The state is five times the weights, and the ring an eighth of what is offloaded.
    assert torch.cuda.max_memory_allocated() - before < weights * (0.9 if plan == ALL else 1.7)
    assert opt.step_count == 2


@on_real_devices
@every_plan
def test_accelerate_accumulates_by_itself(plan, place, small_rounds, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    moved, move = [], accelerate.optimizer.move_to_device
    monkeypatch.setattr(accelerate.optimizer, "move_to_device", lambda item, to: moved.append(item) or move(item, to))

    def story(**options):
        accelerator = accelerate.Accelerator(cpu=place == "cpu", gradient_accumulation_steps=2)
        run = Run(device=place, **clipping(plan), **options).train(1)
        moved.clear()
        model, opt = accelerator.prepare(run.model, run.opt)
        for part in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(run.loss(part))
                opt.step()
                opt.zero_grad()
        return run.result()

    assert story() == story(**plan)
    assert any(isinstance(item, torch.Tensor) for item in moved) == ("offload" not in plan)


@over([IN_BACKWARD, ALL])
def test_the_trainer_of_transformers_accumulates_by_itself(plan, small_rounds, tmp_path):
    transformers = pytest.importorskip("transformers")
    from fusestep.integrations.transformers import Trainer

    def story(**options):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, n_positions=8)
        model, rows = transformers.GPT2LMHeadModel(config), torch.randint(20, (8, 8))
        limit = 0.0 if "in_backward" in plan else 0.1
        args = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=3, max_grad_norm=limit,
            use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(
            model, args, train_dataset=data, optimizers=(fusestep.AdamW(model.parameters(), **options), None)
        ).train()
        return [param.tolist() for param in model.parameters()]

    assert story(**plan) == story()


@on_real_devices
@every_plan
def test_capture_replays_or_says_why_not(plan, place, small_rounds):
    def story(**options):
        run = Run(device=place, **clipping(plan), **options)

        @fusestep.capture(run.model, run.opt)
        def step(tokens):
            run.opt.zero_grad()
            run.model(tokens).backward()
            run.opt.step()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fusestep.FusestepWarning)
            for start in range(6):
                step(torch.arange(start, start + 9, device=place))
        return run.result(), step.stats.replays, [str(warning.message) for warning in caught]

    result, replays, messages = story(**plan)
    assert result == story()[0]
    if plan == STATE:
        assert replays == 3 and not messages
    else:
        assert replays == 0 and len(messages) == 1 and "runs eagerly, because its optimizer has" in messages[0]


def test_lightning_leaves_offloaded_state_where_it_is(small_rounds):
    to_device = pytest.importorskip("lightning.fabric.utilities.optimizer")._optimizer_to_device
    run = Run(**STATE).train(1)
    to_device(run.opt, "meta")
    assert run.train(1).result() == Run().train(2).result()


def test_subclasses_of_earlier_releases_still_work():
    class Wrapper(fusestep.SGD):
        def __init__(self, inner):
            self.param_groups, self.defaults = inner.param_groups, inner.defaults

    class OwnState(fusestep.SGD):
        state = property(lambda self: self.kept, lambda self, value: setattr(self, "kept", value))

    opt = OwnState([weight := nn.Parameter(torch.ones(1))], lr=1.0, momentum=0.5)
    weight.sum().backward()
    opt.step()
    Wrapper(opt).zero_grad()
    assert weight.item() == 0 and weight.grad is None and "momentum_buffer" in opt.kept[weight]
