"""The base LightningModule: the training step, the schedule and the logging."""

from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from brain_decoding.core.batch import Batch
from brain_decoding.errors import InputError
from brain_decoding.modules.cuda_graph import CapturedAdamW, CapturedStep, compile_layers
from brain_decoding.modules.micro_batches import MicroBatches
from brain_decoding.modules.optimizers import (
    OptimizerConfig,
    compute_cosine_schedule,
    create_optimizer,
)
from brain_decoding.networks.attention import is_triton_supported
from brain_decoding.networks.base import Network, is_built_in
from brain_decoding.networks.transformer import Encoder

MAX_STEP_COUNT = 2**40
MAX_FITTED_WINDOWS = 4096
MIN_COMPILED_NODES = 2**27
"""Nodes in a stage's steps from which fused kernels repay the time that compiling them takes."""


class BaseTask(LightningModule):
    """One stage of training a network. A subclass defines a loss, and logs `<prefix>val/loss`.

    Args:
        network: The network to train.
        optimizer: The optimizer and its schedule.

    Attributes:
        needs_labels: False for pretraining, which also uses unlabelled samples.
        uses_whole_runs: Whether it trains on a `PartnerDataset`, and not on the samples.
        encoder_speed: The learning-rate multiplier of `network.encoder` in this stage.
        prefix: The prefix of every logged name.
        trainer_overrides: Trainer arguments that the task requires.
    """

    needs_labels: ClassVar[bool] = True
    uses_whole_runs: ClassVar[bool] = False
    prefix: ClassVar[str] = ""
    trainer_overrides: ClassVar[dict[str, Any]] = {}

    def __init__(self, network: Network, optimizer: OptimizerConfig) -> None:
        super().__init__()
        self.network, self.optimizer_config = network, optimizer
        self.encoder_speed = 1.0
        self._plateau: ReduceLROnPlateau | None = None
        self._plateau_state: dict[str, Any] | None = None
        self._losses: list[Tensor] = []
        self._captured_step: CapturedStep | None = None
        self._is_replayed = False

    def prepare_batch(self, inputs: tuple[Tensor, ...], targets: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments of `prepared_loss`, each (batch, ...).

        Only this method may mix windows, or draw random numbers other than dropout masks.
        """
        return inputs

    def prepared_loss(self, *prepared: Any, **named: Any) -> Tensor:
        """Return the mean loss over the windows of a batch or micro-batch."""
        raise NotImplementedError

    def compute_loss(self, *inputs_and_targets: Tensor) -> Tensor:
        """Return the training loss of a batch. To be captured, it must not synchronise the GPU."""
        prepared = self.prepare_batch(inputs_and_targets[:-1], inputs_and_targets[-1])
        return self.split_batch(*prepared).compute_loss(self.prepared_loss)

    def split_batch(self, *tensors: Tensor) -> MicroBatches:
        """Split tensors (batch, ...) into micro-batches, if the network allows it."""
        return MicroBatches(tensors, self.network, self)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        config = self.optimizer_config
        if config.schedule == "cosine":
            # A function of the step alone, so that resuming has no scheduler to restore.
            factor = compute_cosine_schedule(self.global_step, self._step_count, config.warmup)
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = config.lr * group["speed"] * factor
        tensors = *batch.inputs.values(), batch.targets
        if self._captured_step is None and self._can_capture():
            self._captured_step = self._capture_step(tensors)
        if batch_idx == 0:  # after the capture, whose warm-up steps must not count
            self.reset_epoch_totals()
        step = self._captured_step
        self._is_replayed = bool(step and step.matches_shapes(tensors))
        loss = (
            step.replay_step(tensors) if step and self._is_replayed else self.compute_loss(*tensors)
        )
        self._losses.append(loss.detach().clone())
        return loss

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        if not self._is_replayed:  # a replay overwrites its gradients
            optimizer.zero_grad()

    def backward(self, loss: Tensor, *args: Any, **options: Any) -> None:
        if self._captured_step and self._is_replayed:
            self._captured_step.assign_gradients()
        else:
            super().backward(loss, *args, **options)

    def reset_epoch_totals(self) -> None:
        """Clear what the training steps of the previous epoch accumulated."""
        self._losses.clear()

    def configure_optimizers(self) -> Any:
        step_count, config = self.trainer.estimated_stepping_batches, self.optimizer_config
        # The learning rate of an unlimited run never decays.
        self._step_count = (
            int(min(step_count, MAX_STEP_COUNT)) if step_count > 0 else MAX_STEP_COUNT
        )
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        is_fused = not self.trainer.gradient_clip_val
        encoder = self.network.get_submodule("encoder") if self.encoder_speed != 1 else None
        factors = dict.fromkeys(encoder.parameters() if encoder else (), self.encoder_speed)
        # A gradient scaler passes new tensors to each update.
        is_captured = is_fused and self._can_capture() and not self._scaler
        optimizer_class = CapturedAdamW if is_captured else torch.optim.AdamW
        optimizer = create_optimizer(config, self, is_fused, factors, optimizer_class)
        if config.schedule == "plateau":
            self._plateau = ReduceLROnPlateau(optimizer, patience=config.plateau_patience)
            if self._plateau_state:
                self._plateau.load_state_dict(self._plateau_state)
        return optimizer

    def on_train_epoch_end(self) -> None:
        groups = self.trainer.optimizers[0].param_groups
        learning_rate = min(groups, key=lambda group: group.get("speed", 1) != 1)["lr"]
        self.log_scalars(self.network.watched() | {"learning_rate": learning_rate})
        self.log_scalars({"train/loss": torch.stack(self._losses).mean()}, prog_bar=True)

    def on_validation_end(self) -> None:
        # Lightning would step it after the checkpoint is written, and a resumed run would differ.
        if self._plateau and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._plateau.step(float(self.trainer.callback_metrics[f"{self.prefix}val/loss"]))

    def on_fit_start(self) -> None:
        self._captured_step = None  # an interrupted fit leaves a graph whose memory is freed
        if self.network.needs_statistics:
            data = getattr(self.trainer, "datamodule", None)
            if data is None or not data.state.pipeline.cosine_count:
                raise InputError(
                    f"{type(self.network).__name__} is fitted to the training activation. Pass "
                    "a BrainDataModule to the Trainer, with the network's `input_names`."
                )
            activation, targets = data.draw_activation(MAX_FITTED_WINDOWS)
            self.network.fit_statistics(activation, targets, data.state.pipeline)

    def on_train_end(self) -> None:
        self._captured_step = None

    def log_scalars(self, scalars: dict[str, Any], prog_bar: bool = False) -> None:
        """Log under `prefix`. Call it once per epoch, as logging synchronises the GPU."""
        prefixed = {f"{self.prefix}{name}": value for name, value in scalars.items()}
        self.log_dict(prefixed, prog_bar=prog_bar, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["network"] = self.network.to_dict()
        checkpoint["stage"] = "supervised" if self.needs_labels else "pretrain"
        checkpoint["plateau"] = self._plateau.state_dict() if self._plateau else None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._plateau_state = checkpoint["plateau"]

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _can_capture(self) -> bool:
        """DDP and gradient accumulation both act in the backward pass that a replay replaces."""
        return (
            self.device.type == "cuda"
            and self.network.capturable
            and is_built_in(self)  # a replay would freeze a user's Python state, such as the epoch
            and isinstance(self.trainer.strategy, SingleDeviceStrategy)
            and self.trainer.accumulate_grad_batches == 1
            and not torch.is_anomaly_enabled()  # its checks synchronise
        )

    def _capture_step(self, tensors: tuple[Tensor, ...]) -> CapturedStep:
        is_long = self._step_count * tensors[0].shape[:2].numel() >= MIN_COMPILED_NODES
        layers = [layer for layer in self.network.modules() if isinstance(layer, Encoder)]
        with compile_layers(layers if is_long and is_triton_supported(self.device) else []):
            return CapturedStep(self, self.compute_loss, tensors, self._scaler)
