"""Training progress on stderr: one bar on a terminal, and else one line per epoch."""

import math
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from brain_decoding.core.progress import create_progress_bar
from brain_decoding.modules.solved import SolvedClassifier

BAR_FORMAT = "{desc} |{bar:10}| {remaining} left{postfix}"


class StageProgressBar(ProgressBar):
    """The progress of one stage. A terminal keeps only its last epoch's line."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title = title
        self._is_enabled = True
        self._bar: tqdm | None = None
        self._epoch_label = ""
        self._is_validated = False

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def print(self, *args: Any, sep: str = " ", **options: Any) -> None:
        """Serve `LightningModule.print` without corrupting the bar."""
        tqdm.write(sep.join(map(str, args)), **options)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._is_enabled:
            return
        if isinstance(module, SolvedClassifier):  # its single step has no progress to show
            print(f"{self.title}.", file=sys.stderr)
            return
        # The previous epoch ends here: the module logs its loss after `on_train_epoch_end`.
        scores = self._format_scores(trainer)
        if self._bar is not None and self._bar.disable:
            self._print_epoch(scores)
        limit = f"/{trainer.max_epochs}" if (trainer.max_epochs or -1) > 0 else ""
        self._epoch_label = f"{self.title}, epoch {trainer.current_epoch + 1}{limit}"
        self._is_validated = False
        total = int(self.total_train_batches) if math.isfinite(self.total_train_batches) else None
        if self._bar is None:
            self._bar = create_progress_bar(
                self._epoch_label, total, bar_format=BAR_FORMAT, delay=0
            )
        else:
            self._bar.set_description_str(self._epoch_label, refresh=False)
            self._bar.set_postfix_str(scores, refresh=False)
            self._bar.reset(total)

    def on_train_batch_end(self, *args: Any, **options: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_validated = True

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._print_epoch(self._format_scores(trainer))

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        if self._bar is not None:
            self._bar.close()

    def _print_epoch(self, scores: str) -> None:
        print(f"{self._epoch_label}: {scores}", file=sys.stderr)

    def _format_scores(self, trainer: Trainer) -> str:
        """The latest metrics, without validation metrics of an earlier epoch."""
        metrics = sorted(trainer.progress_bar_metrics.items())
        return ", ".join(
            f"{name.removeprefix('pretrain/')} {value:.3f}"
            for name, value in metrics
            if self._is_validated or "val/" not in name
        )
