from dataclasses import dataclass
from unittest.mock import Mock, patch

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from brain_decoding.checkpoints.migrations import migrate_optimizer_states
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.modules import micro_batches, task
from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.optimizers import OptimizerConfig, create_optimizer
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.readers.simulator import SimulationConfig

SIZES = {"regions": 8, "features": 8, "classes": 3, "width": 16, "depth": 2, "dropout": 0}
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


@dataclass(eq=False, repr=False, kw_only=True)
class ScaledTransformer(GraphTransformer):
    def __post_init__(self):
        super().__post_init__()
        self.alpha_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, nodes, adjacency):
        return self.alpha_scale * super().forward(nodes, adjacency)


def fit_module(module, epoch_count, ckpt_path=None, **options):
    torch.manual_seed(0)
    simulation = SimulationConfig(subjects=6, regions=8, tasks=3, frames=40, signal=2)
    data = BrainDataModule(simulation=simulation, batch_size=16, epoch_size=48)
    trainer = Trainer(accelerator="cpu", max_epochs=epoch_count, **QUIET, **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def test_only_attention_alphas_get_the_higher_learning_rate():
    network = ScaledTransformer(**SIZES)
    groups = create_optimizer(OptimizerConfig(lr=0.01), network, fused=False).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    actual = {name: rates[parameter] for name, parameter in network.named_parameters()}
    alphas = dict.fromkeys(("encoder.blocks.0.alpha", "encoder.blocks.1.alpha"), 0.3)
    assert actual == pytest.approx(dict.fromkeys(actual, 0.01) | alphas)


def test_checkpoint_with_one_scalar_group_resumes_with_its_state(tmp_path, monkeypatch):
    def build_format1_optimizer(config, module, *options):
        groups = [
            {"params": [p for p in module.parameters() if p.ndim == ndim], "speed": speed}
            for ndim, speed in ((2, 1.0), (1, 1.0), (0, 30.0))
        ]
        return torch.optim.AdamW(groups)

    def create_module():
        torch.manual_seed(0)
        return Classifier(ScaledTransformer(**SIZES), OptimizerConfig(schedule="constant"))

    with monkeypatch.context() as patch:
        patch.setattr(task, "create_optimizer", build_format1_optimizer)
        fit_module(create_module(), 1).save_checkpoint(tmp_path / "old.ckpt")
        expected = fit_module(create_module(), 2).lightning_module.state_dict()
    checkpoint, module = torch.load(tmp_path / "old.ckpt"), create_module()
    migrate_optimizer_states(checkpoint, module)
    torch.save(checkpoint, tmp_path / "migrated.ckpt")
    actual = fit_module(module, 2, tmp_path / "migrated.ckpt").lightning_module.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class AccuracyRecorder(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.is_correct = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with torch.no_grad():
            self.is_correct.append(module(*batch.inputs.values()).argmax(1) == batch.targets)


@pytest.mark.parametrize("nodes_per_thread", [10**6, 32])
def test_train_accuracy_counts_the_last_epochs_windows(monkeypatch, nodes_per_thread):
    monkeypatch.setattr(micro_batches, "NODES_PER_THREAD", nodes_per_thread)
    torch.manual_seed(0)
    recorder = AccuracyRecorder()
    trainer = fit_module(Classifier(GraphTransformer(**SIZES)), 2, callbacks=[recorder])
    expected = torch.cat(recorder.is_correct).float().mean()
    assert 0 < expected < 1
    assert trainer.callback_metrics["train/accuracy"] == pytest.approx(expected)


def test_only_built_in_loss_is_captured_and_recaptured_after_interruption(monkeypatch):
    class UserClassifier(Classifier):
        pass

    class Interrupter(Callback):
        def on_train_batch_end(self, *args):
            raise InterruptedError

    captured, step = [], Mock(**{"matches_shapes.return_value": False})
    can_capture = task.BaseTask._can_capture

    def can_capture_on_cuda(module):
        with patch.object(module, "_device", torch.device("cuda", 0)):
            return can_capture(module)

    monkeypatch.setattr(task.BaseTask, "_can_capture", can_capture_on_cuda)
    monkeypatch.setattr(task, "CapturedAdamW", torch.optim.AdamW)
    monkeypatch.setattr(task, "CapturedStep", lambda module, *_: captured.append(module) or step)
    fit_module(UserClassifier(GraphTransformer(**SIZES)), 1)
    module = Classifier(GraphTransformer(**SIZES))
    with pytest.raises(InterruptedError):
        fit_module(module, 1, callbacks=[Interrupter()])
    fit_module(module, 1)
    assert captured == [module, module]
