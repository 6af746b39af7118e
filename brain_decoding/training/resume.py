"""Find the state that a run starts or resumes from."""

from dataclasses import dataclass, field
from pathlib import Path

from brain_decoding.checkpoints.checkpoint import Checkpoint, load_checkpoint
from brain_decoding.checkpoints.description import RunDescription
from brain_decoding.checkpoints.run_directory import RunDirectory, find_checkpoint, list_versions
from brain_decoding.config import RunConfig
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.options import PATH_OPTIONS

CHANGEABLE_ON_RESUME = (
    *("name", "trainer.", "early_stopping.patience", "data.source"),
    *(f"data.read.{option}" for option in PATH_OPTIONS),
)
"""Prefixes of config keys. The data may move, but their content is checked."""


@dataclass(frozen=True)
class ResumeState:
    """Where a run starts from. The default is a new run.

    Attributes:
        config_digests: The hashed entries of the config files that the run began with.
        description: The earlier run's description, when resuming.
        checkpoint: Its latest checkpoint, if it has finished an epoch.
        directory: The directory to continue in; None for a new version.
        best_checkpoint: For a new version, the best checkpoint up to `checkpoint`, if available.
        fingerprint: The hash that the data must have, if known.
    """

    config_digests: list[str] = field(default_factory=list)
    description: RunDescription | None = None
    checkpoint: Checkpoint | None = None
    directory: RunDirectory | None = None
    best_checkpoint: Checkpoint | None = None
    fingerprint: str | None = None

    def require_resumable(self, config: RunConfig) -> None:
        """Refuse a `config` that changes what the earlier run fixed, or lacks its data."""
        if (description := self.description) is None:
            return
        remedy = "Omit them to resume it, or start a new run without `ckpt_path`."
        description.config.require_unchanged(config.flatten(), CHANGEABLE_ON_RESUME, remedy)
        keys = (
            f"`{key}`"
            for key in description.redacted_keys
            if key.startswith(("data.source", "data.read."))
        )
        require(
            config.data.source,
            "A checkpoint does not store its run's paths, and no run.json of that run was found. "
            f"Set {format_truncated_list(keys)} as in that run.",
        )


def find_resume_state(path: Path) -> ResumeState:
    """Resume a run directory in place, or any other checkpoint as a new version."""
    require(path.exists(), f"{path}: there is nothing to resume. Start without `ckpt_path`.")
    if path.is_dir():
        path = next(
            (p for p in list_versions(path) if RunDirectory(p).description_path.exists()), path
        )
    run_directory = RunDirectory.find_containing(path)
    latest_path = run_directory and run_directory.find_latest_checkpoint()
    if run_directory is None or (path.is_file() and path != latest_path):
        return _load_as_new_version(find_checkpoint(path, "last.ckpt", "pretrain/last.ckpt"))
    remedy = "The run has no checkpoint yet, so start it again without `ckpt_path`."
    if latest_path:
        remedy = (
            f"Delete it, and pass `ckpt_path` {latest_path} with the run's `data.source` to resume "
            "as a new version."
        )
    description = run_directory.read_description(remedy)
    checkpoint = load_checkpoint(latest_path) if latest_path else None
    return ResumeState(description.config_digests, description, checkpoint, run_directory)


def _load_as_new_version(path: Path) -> ResumeState:
    checkpoint, best_path = load_checkpoint(path), path.with_name("best.ckpt")
    description = checkpoint.description
    require(
        description.config.data.source or "data.source" in description.redacted_keys,
        f"{path} was fitted on arrays in Python, so it has no run to resume. Use it with predict "
        "or test, or start a new run with `config` and without `ckpt_path`.",
    )
    best = load_checkpoint(best_path) if best_path.exists() else None
    if best and best.callback_state["latest"] != checkpoint.callback_state["best"]:
        best = None  # of another run, or of a later epoch
    return ResumeState(description.config_digests, description, checkpoint, best_checkpoint=best)
