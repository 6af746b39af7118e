"""The layout of run directories, and finding a checkpoint in one."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from brain_decoding.checkpoints.description import RunDescription
from brain_decoding.checkpoints.migrations import migrate_description
from brain_decoding.errors import InputError, convert_parse_errors, require
from brain_decoding.storage.files import create_numbered_directory

STUDY_MARKER = "brain_decoding.json"


@dataclass(frozen=True)
class RunDirectory:
    """`checkpoints/<name>/version_<k>`, and its counterpart under `logs/`."""

    checkpoints: Path

    @property
    def logs(self) -> Path:
        """The directory of the run's results and TensorBoard events."""
        version = self.checkpoints
        return version.parent.parent.parent / "logs" / version.parent.name / version.name

    @property
    def pretrain(self) -> Path:
        """The directory of the pretraining stage's checkpoints."""
        return self.checkpoints / "pretrain"

    @property
    def description_path(self) -> Path:
        """run.json, which is written before the first checkpoint."""
        return self.checkpoints / "run.json"

    @classmethod
    def create(cls, name: str) -> Self:
        """Create the next version of `name` under the working directory."""
        existing = [*list_versions(Path("checkpoints", name)), *list_versions(Path("logs", name))]
        first = max((_get_version_number(path) + 1 for path in existing), default=0)
        return cls(create_numbered_directory(Path("checkpoints", name), "version", first))

    @classmethod
    def find_containing(cls, path: Path) -> Self | None:
        """Return the run that a checkpoint or a directory belongs to, if any."""
        path = path if len(path.parts) > 3 or path.parts[:1] == ("checkpoints",) else path.resolve()
        for directory in (path, *path.parents[:2]):
            is_in_place = directory.parent.parent.name == "checkpoints"
            if is_in_place and cls(directory).description_path.is_file():
                return cls(directory)
        return None

    def find_latest_checkpoint(self) -> Path | None:
        """Return the checkpoint to resume from, or None if no epoch has finished."""
        candidates = self.checkpoints / "last.ckpt", self.pretrain / "last.ckpt"
        return next((path for path in candidates if path.exists()), None)

    def read_description(self, remedy: str) -> RunDescription:
        """Read run.json. `remedy` ends the error message if it is damaged."""
        with convert_parse_errors(path := self.description_path, "run description", remedy):
            return RunDescription.from_dict(
                migrate_description(path, json.loads(path.read_bytes()))
            )


def list_versions(directory: Path) -> list[Path]:
    """Return the `version_<k>` subdirectories, newest first."""
    paths = [
        path for path in directory.glob("version_*") if re.fullmatch(r"version_\d+", path.name)
    ]
    return sorted(paths, key=_get_version_number, reverse=True)


def is_study_directory(path: Path) -> bool:
    """Return whether a cross-validation or a study was started in `path`."""
    return (path / STUDY_MARKER).is_file()


def find_checkpoint(path: Path, *names: str) -> Path:
    """Return `path` if it is a file; else the first of `names` in it or in its newest version."""
    require(
        path.exists(), f"{path}: no such checkpoint or run directory. Check the path, or run fit."
    )
    if path.is_file():
        return path
    for directory in (path, *list_versions(path)):
        for name in names:
            if (directory / name).is_file():
                return directory / name
    require(
        not is_study_directory(path),
        f"{path} is a crossval or study directory, with one model per fold. Name one fold's "
        f"checkpoint, {path / 'checkpoints' / '<run>'} for a directory logs/<run> in "
        "tables/runs.csv, or train a single model with fit.",
    )
    raise InputError(
        f"{path}: found no {' or '.join(names)}. Name a run directory, such as checkpoints/gcjepa; "
        "finish an interrupted run with fit `ckpt_path` last."
    )


def find_encoder_checkpoint(path: Path) -> Path:
    """Return a run's pretrained encoder or, if it had no pretraining, its best classifier."""
    return find_checkpoint(path, "pretrain/best.ckpt", "best.ckpt")


def _get_version_number(path: Path) -> int:
    return int(path.name.removeprefix("version_"))
