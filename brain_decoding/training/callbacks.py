"""Checkpointing, early stopping and seeding, such that a resumed run is bitwise identical."""

import math
import signal
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as LightningCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from brain_decoding.checkpoints.checkpoint import (
    CALLBACK_STATE_KEY,
    DESCRIPTION_KEY,
    load_checkpoint,
)
from brain_decoding.checkpoints.description import RunDescription
from brain_decoding.checkpoints.migrations import migrate_optimizer_states
from brain_decoding.errors import require
from brain_decoding.storage.files import open_atomic


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves by renaming within the target directory, and loads through the migrations."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with open_atomic(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        return load_checkpoint(Path(path)).contents


class CheckpointAndEarlyStoppingCallback(LightningCheckpoint):
    """Writes best.ckpt and last.ckpt at the end of each epoch, and stops early.

    It replaces three of Lightning's callbacks, whose saved states become inconsistent with each
    other, forget an early stop, and are discarded when a run directory moves.

    Args:
        directory: Where to write.
        description: The run's description, which each checkpoint holds in redacted form.
    """

    state_key = CALLBACK_STATE_KEY

    def __init__(self, directory: Path, description: RunDescription) -> None:
        self.directory, self.early_stopping = directory, description.config.early_stopping
        self._description = description.redact().to_dict()
        # Validation scores, compared lexicographically; lower is better.
        self.best: list[float] = [math.inf]
        self.latest: list[float] = [math.inf]
        self.stale_epoch_count = 0
        self._is_validated = self._is_epoch_complete = self._is_saving_best = False

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("best", "latest", "stale_epoch_count")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[DESCRIPTION_KEY] = self._description
        if self._is_saving_best:  # other callbacks' states can hold paths, and only serve resuming
            checkpoint["callbacks"] = {CALLBACK_STATE_KEY: self.state_dict()}

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        migrate_optimizer_states(checkpoint, module)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = self._should_stop

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._is_epoch_complete = batch_idx + 1 == trainer.num_training_batches

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        self.latest = [float(trainer.callback_metrics[f"{module.prefix}val/loss"])]
        require(
            math.isfinite(self.latest[0]),
            f"Training diverged in epoch {trainer.current_epoch + 1}: the loss is not finite. Try "
            f"a lower `{'model' if module.needs_labels else 'pretrain'}.optimizer.lr`; some PyG "
            "convolutions also fail on negative edges.",
        )
        monitors_accuracy = module.needs_labels and self.early_stopping.monitor == "accuracy"
        if monitors_accuracy and not module.is_regression:
            self.latest.insert(0, -float(trainer.callback_metrics["val/accuracy"]))
        self._is_validated = True

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if is_improved := self._is_validated and self.latest < self.best:
            self.best, self.stale_epoch_count = self.latest, 0
        elif self._is_validated:
            self.stale_epoch_count += 1
        self._is_validated = False
        # Best first: if killed between the two, the epoch is repeated and writes the same again.
        if is_improved or self.best == [math.inf]:
            self._is_saving_best = True
            trainer.save_checkpoint(self.directory / "best.ckpt", weights_only=False)
            self._is_saving_best = False
        if self._is_epoch_complete:  # a step or time limit may have ended it early
            trainer.save_checkpoint(self.directory / "last.ckpt", weights_only=False)
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(self._should_stop)

    @property
    def _should_stop(self) -> bool:
        return self.stale_epoch_count >= (self.early_stopping.patience or math.inf)


class ReseedCallback(Callback):
    """Seeds torch from the run's seed and step, so that no random state has to be saved."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        seed_torch(self.seed, module.needs_labels, trainer.global_step, trainer.global_rank + 1)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        seed_torch(self.seed)  # the same pairs and masks in every epoch and on every device

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, module)


class DefaultSigtermCallback(Callback):
    """Restores SIGTERM's default action. Lightning's handler exits with 0, and can hang DDP."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if trainer.received_sigterm:
                signal.raise_signal(signal.SIGTERM)


def seed_torch(*entropy: int) -> None:
    """Seed the generators of the CPU and of every GPU from a few integers."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    # torch.manual_seed would also format a stack trace for each absent device type.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
