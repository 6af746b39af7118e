"""Load checkpoints without running their code, and save them without paths or subject ids."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from brain_decoding.checkpoints.description import RunDescription
from brain_decoding.checkpoints.migrations import migrate_checkpoint
from brain_decoding.checkpoints.run_directory import RunDirectory, list_versions
from brain_decoding.data.state import DataState
from brain_decoding.errors import InputError, convert_parse_errors, require
from brain_decoding.storage.files import open_atomic

DESCRIPTION_KEY = "brain_decoding"
DATA_STATE_KEY = "BrainDataModule"
CALLBACK_STATE_KEY = "CheckpointCallback"
REMEDY = "Use a best.ckpt or last.ckpt that fit wrote."


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in the current format.

    Attributes:
        path: Where it was loaded from, for messages.
        contents: Lightning's checkpoint dictionary.
        description: Its run's description, with the redacted settings restored if possible.
    """

    path: Path
    contents: dict[str, Any]
    description: RunDescription

    @classmethod
    def from_contents(cls, contents: Any, path: Path) -> Self:
        """Validate and migrate a checkpoint dictionary."""
        require(
            isinstance(contents, dict) and {DESCRIPTION_KEY, "network"} <= contents.keys(),
            f"{path}: not a brain_decoding checkpoint. {REMEDY}",
        )
        with convert_parse_errors(path, "checkpoint", REMEDY):
            contents = migrate_checkpoint(path, contents)
            return cls(path, contents, RunDescription.from_dict(contents[DESCRIPTION_KEY]))

    @property
    def is_pretraining(self) -> bool:
        """Whether it holds a pretrained encoder, and no trained classifier."""
        return self.contents["stage"] != "supervised"

    @property
    def epoch_count(self) -> int:
        """Number of finished epochs of its stage."""
        return self.contents["epoch"] + 1

    @property
    def callback_state(self) -> dict[str, Any]:
        """The state of `CheckpointAndEarlyStoppingCallback`."""
        return self.contents["callbacks"][CALLBACK_STATE_KEY]

    def load_data_state(self) -> DataState:
        """Return a new `DataState` of the run's data."""
        with convert_parse_errors(self.path, "checkpoint", REMEDY):
            return DataState.from_dict(self.contents[DATA_STATE_KEY], self.description.source_name)

    def get_weights(self, submodule: str = "") -> dict[str, torch.Tensor]:
        """Return the state dict of the network, or of a submodule such as "encoder."."""
        prefix, weights = f"network.{submodule}", self.contents["state_dict"].items()
        return {key.removeprefix(prefix): value for key, value in weights if key.startswith(prefix)}

    def without_user_callbacks(self) -> Self:
        """Return a copy without the states of other callbacks, which can hold paths."""
        return replace(
            self, contents=self.contents | {"callbacks": {CALLBACK_STATE_KEY: self.callback_state}}
        )

    def get_redacted_contents(self) -> dict[str, Any]:
        """Return `contents` with the description redacted."""
        return self.contents | {DESCRIPTION_KEY: self.description.redact().to_dict()}

    def save(self, path: Path) -> None:
        """Atomically write the redacted contents."""
        with open_atomic(path) as file:
            torch.save(self.get_redacted_contents(), file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint of any released format on the CPU; only tensors and plain values."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself does not verify the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # a damaged or foreign file fails in torch in many ways
        raise InputError(
            f"{path}: damaged, or not a brain_decoding checkpoint. {REMEDY}"
        ) from error
    checkpoint = Checkpoint.from_contents(contents, path)
    return Checkpoint(path, checkpoint.contents, _restore_description(checkpoint))


def _restore_description(checkpoint: Checkpoint) -> RunDescription:
    """Look for the run's run.json beside the checkpoint, and then under the working directory."""
    description = checkpoint.description
    if description.redacted_keys and description.run_id:  # a migrated run has no id to match
        local_runs = list_versions(Path("checkpoints", description.config.name or ""))
        for directory in (*checkpoint.path.resolve().parents[:2], *local_runs):
            with suppress(InputError, OSError):  # absent or damaged
                if (
                    full := RunDirectory(directory).read_description("")
                ).run_id == description.run_id:
                    return description.restore(full)
    return description
