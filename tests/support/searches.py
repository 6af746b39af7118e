"""A user's network and callback for searches, which worker processes must be able to import."""

import multiprocessing
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback
from torch import nn

from brain_decoding.networks.base import Network


@dataclass(eq=False, repr=False, kw_only=True)
class GroupedMLP(Network):
    """Raises `ValueError` unless `width` is a multiple of `group_count`."""

    width: int = 8
    group_count: int = 1

    def __post_init__(self):
        super().__post_init__()
        self.project = nn.Linear(self.regions * self.features, self.width)
        self.norm = nn.GroupNorm(self.group_count, self.width)
        self.head = nn.Linear(self.width, self.classes)

    def forward(self, nodes, adjacency):
        return self.head(self.norm(self.project(nodes.flatten(1))))


def create_search_settings(callback_name, **study):
    """Return the config of an Optuna search with one worker over two epochs of `GroupedMLP`."""
    return {
        "study": {"design": "optuna", "workers": 1, **study},
        "model": {
            "class_path": "Classifier",
            "init_args": {"network": {"class_path": "support.searches.GroupedMLP"}},
        },
        "trainer": {
            "max_epochs": 2,
            "logger": False,
            "callbacks": [{"class_path": f"support.searches.{callback_name}"}],
        },
    }


class EpochLogger(Callback):
    """Appends each started epoch to $EPOCH_LOG, and kills the study at line $KILL_AT_LINE."""

    def on_train_epoch_start(self, trainer, module):
        path = Path(os.environ["EPOCH_LOG"])
        with path.open("a") as file:
            print(Path(trainer.default_root_dir).parent.name, trainer.current_epoch, file=file)
        if str(len(path.read_text().splitlines())) == os.environ.get("KILL_AT_LINE"):
            os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


class Preemptor(Callback):
    """Logs epochs as `EpochLogger` does, and preempts its submitit task in the second one."""

    def on_train_epoch_start(self, trainer, module):
        EpochLogger().on_train_epoch_start(trainer, module)
        line_count = len(Path(os.environ["EPOCH_LOG"]).read_text().splitlines())
        if "SUBMITIT_EXECUTOR" in os.environ and line_count == 2:
            for process_id in (multiprocessing.parent_process().pid, os.getpid()):
                os.kill(process_id, signal.SIGUSR2)
