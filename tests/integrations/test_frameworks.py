"""accelerate and Lightning, on the GPU where there is one."""

import copy
import functools

import pytest
import torch

import fusestep

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
from fusestep.integrations.lightning import FusedClipping  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

FP16 = pytest.param(True, marks=pytest.mark.gpu)
OURS = functools.partial(fusestep.AdamW, lr=0.01, max_grad_norm=0.1)
TORCH = functools.partial(torch.optim.AdamW, lr=0.01)


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    return model, torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4)


@pytest.mark.parametrize("fp16", [False, FP16])
def test_accelerate_with_accumulation_and_resume(fp16, tmp_path):
    def run(make, epochs, resume=None, save=None):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, mixed_precision="fp16" if fp16 else "no")
        model, loader = problem()
        opt = make(model.parameters())
        model, opt, loader, scheduler = accelerator.prepare(model, opt, loader, torch.optim.lr_scheduler.StepLR(opt, 3))
        if resume:
            accelerator.load_state(resume)
        for x in (x for _ in range(epochs) for x in loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                if make is TORCH and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                opt.step()
                scheduler.step()
                opt.zero_grad()
        if save:
            accelerator.save_state(save)
        return model.state_dict(), opt.optimizer

    whole, opt = run(OURS, 2)
    assert opt.step_count == 8
    torch.testing.assert_close(whole, run(TORCH, 2)[0], rtol=0, atol=1e-3 if fp16 else 1e-6)
    run(OURS, 1, save=tmp_path)
    torch.testing.assert_close(run(OURS, 1, resume=tmp_path)[0], whole, rtol=0, atol=0)


class Module(lightning.LightningModule):
    def __init__(self, net, make):
        super().__init__()
        self.net, self.make = net, make

    def training_step(self, x):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        opt = self.make(self.named_parameters())
        return [opt], [torch.optim.lr_scheduler.StepLR(opt, 1)]


def fit(make, epochs, folder, resume=None, module=Module, **options):
    net, loader = problem()
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, devices=1, **quiet, **options)
    trainer.fit(module(net, make), loader, ckpt_path=resume)
    return copy.deepcopy(net.state_dict()), trainer


@pytest.mark.parametrize("fp16", [False, FP16])
def test_lightning_follows_its_own_clipping(fp16, tmp_path):
    precision = "16-mixed" if fp16 else "32-true"
    ours, trainer = fit(OURS, 2, tmp_path, precision=precision)
    theirs, _ = fit(TORCH, 2, tmp_path, precision=precision, gradient_clip_val=0.1)
    assert trainer.optimizers[0].step_count == 16 and trainer.lightning_module.optimizers().grad_norm > 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 if fp16 else 1e-6)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_lightning_resumes_bit_for_bit(precision, tmp_path):
    whole, _ = fit(OURS, 2, tmp_path, precision=precision)
    fit(OURS, 1, tmp_path, precision=precision)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed, _ = fit(OURS, 2, tmp_path, resume=tmp_path / "half.ckpt", precision=precision)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


UNCLIPPED = functools.partial(fusestep.AdamW, lr=0.01)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize(
    "precision", ["32-true", "bf16-mixed", "64-true", pytest.param("16-mixed", marks=pytest.mark.gpu)]
)
def test_the_callback_takes_lightning_s_clipping_into_the_step(precision, algorithm, tmp_path, monkeypatch):
    options = {"precision": precision, "gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    theirs, _ = fit(TORCH, 1, tmp_path, accumulate_grad_batches=2, **options)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
    ours, trainer = fit(UNCLIPPED, 1, tmp_path, accumulate_grad_batches=2, callbacks=[FusedClipping()], **options)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 if "mixed" in precision else 1e-6)
    assert trainer.optimizers[0].max_grad_norm is None and "clip_gradients" not in vars(trainer.precision_plugin)


class ClipsSomeBatches(Module):
    def training_step(self, x, index):
        opt = self.optimizers()
        opt.zero_grad()
        self.manual_backward(self.net(x).square().mean())
        if index % 2:
            self.clip_gradients(opt, 0.01)
        opt.step()

    def setup(self, stage):
        self.automatic_optimization = False


@pytest.mark.parametrize("make", [UNCLIPPED, TORCH])
def test_the_callback_follows_a_module_s_own_clipping(make, tmp_path):
    ours, _ = fit(make, 1, tmp_path, module=ClipsSomeBatches, callbacks=[FusedClipping()])
    torch.testing.assert_close(ours, fit(TORCH, 1, tmp_path, module=ClipsSomeBatches)[0], rtol=0, atol=1e-6)


def test_the_lower_of_two_limits_holds(tmp_path):
    ours, trainer = fit(OURS, 1, tmp_path, gradient_clip_val=5.0, callbacks=[FusedClipping()])
    torch.testing.assert_close(ours, fit(OURS, 1, tmp_path)[0], rtol=0, atol=0)
    assert trainer.optimizers[0].max_grad_norm == 0.1
