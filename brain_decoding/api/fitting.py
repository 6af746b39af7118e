"""Parse an estimator's settings, and train on samples in memory with the stages of `fit`."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from brain_decoding.api.isolation import silence_lightning
from brain_decoding.checkpoints.checkpoint import Checkpoint, load_checkpoint
from brain_decoding.checkpoints.description import REDACTED
from brain_decoding.checkpoints.run_directory import RunDirectory
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.parsing.config_files import find_config, read_config
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.readers.in_memory import ARRAY_OPTIONS
from brain_decoding.storage.settings import flatten_config
from brain_decoding.training.resume import ResumeState
from brain_decoding.training.runs import describe_run
from brain_decoding.training.stages import prepare_experiment, run_stages

log = logging.getLogger(__name__)

DEFAULT_CONFIG = {"trainer": {"logger": False, "enable_progress_bar": False}}
FIXED_SETTINGS = {
    "data.source": "",
    "data.split.test": 0,
    **{f"data.split.{key}": None for key in ("group", "fold", "val_from_fold", "subjects")},
    **{f"data.split.{key}": None for key in ("within", "within_value")},
    **{f"data.split.{key}": None for key in ("train_on", "test_on", "held_out_order")},
    "trainer.devices": 1,
    "trainer.num_nodes": 1,
    "trainer.strategy": "auto",
}
"""These override any config: all samples are used, grouped by `groups`, in this process."""
SELECTION_OPTIONS = ("tasks", "classes", "label", "participants", "families")
"""Read options that would override `y`, or drop rows of `X`."""
COMMAND_KEYS = ("ckpt_path", "output")
"""Keys of a config file that only the command line reads."""
INAPPLICABLE_KEYS = (
    *(*FIXED_SETTINGS, *COMMAND_KEYS, "data.simulation", "data.split.folds"),
    *("name", "config", "print_config", "help"),
)


def parse_settings(
    configs: Sequence[Any], settings: dict[str, Any], reads_files: bool
) -> RunParser:
    """Parse with the command line's parser. The result is cached, so it must not be modified.

    Args:
        configs: Files, their contents, or names of shipped configs; later ones override.
        settings: Options of `fit` by their dotted names, which override the configs.
        reads_files: Whether the samples are files, to which more read options apply.
    """
    keys = flatten_config(settings)
    inapplicable = format_truncated_list(key for key in keys if _is_inapplicable(key, reads_files))
    require(
        not inapplicable,
        f"settings: {inapplicable} cannot apply, as fit trains on all of X, "
        "grouped by its groups argument, on one device. Omit it.",
    )
    args = []
    for config in (DEFAULT_CONFIG, *configs):
        contents = config if isinstance(config, dict) else read_config(find_config(str(config)))
        require("study" not in contents, "config describes a study. Use brain-decoding study.")
        contents = {key: value for key, value in contents.items() if key not in COMMAND_KEYS}
        args.append(f"--config={_serialize_value('config', contents)}")
    args += [
        f"--{k}={_serialize_value(k, value)}" for k, value in (settings | FIXED_SETTINGS).items()
    ]
    with silence_lightning():
        return _parse_args(tuple(args), keeps_validation="data.split.val" in keys)


def train_model(parser: RunParser, samples: SampleSet, temporary_directory: Path) -> Checkpoint:
    """Train on all `samples`, and return the best checkpoint."""
    if "subject" not in samples.metadata and parser.run_config.data.split.by == "subject":
        from brain_decoding.data.inferred_groups import infer_groups

        log.info("fit got no groups, so it tunes on held-out clusters of similar samples.")
        samples = infer_groups(samples)
    run = RunDirectory(temporary_directory / "checkpoints" / "fit" / "version_0")
    with silence_lightning(), torch.inference_mode(False):  # the caller may have enabled it
        experiment = parser.build_experiment(samples)
        prepare_experiment(experiment, ResumeState())
        try:
            run_stages(experiment, run, describe_run(experiment, ResumeState()))
        except SystemExit:  # Lightning converts Ctrl-C to this
            raise KeyboardInterrupt from None
    return load_checkpoint(run.checkpoints / "best.ckpt")


@lru_cache(maxsize=64)
def _parse_args(args: tuple[str, ...], keeps_validation: bool) -> RunParser:
    """Cached, as parsing takes as long as a small fit and every fold has the same settings."""
    parser = RunParser(list(args))
    config = parser.run_config
    require(
        config.data.split.by != "benchmark",
        "`data.split.by` benchmark would hold out a test set. Use subject or scan.",
    )
    require(
        config.pretrain.encoder_from != REDACTED,
        "The loaded model started from a pretrained encoder, whose path checkpoints do not store. "
        "Set `pretrain.encoder_from` to that path.",
    )
    # A loaded run's config has a validation fraction even if its model does not use one.
    parser.run_config = config if keeps_validation else config.without_unused_validation()
    return parser


def _is_inapplicable(key: str, reads_files: bool) -> bool:
    if key.startswith("data.read."):
        option = key.removeprefix("data.read.")
        if reads_files:
            return option in SELECTION_OPTIONS
        return option not in (*ARRAY_OPTIONS, "mask")
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in INAPPLICABLE_KEYS)


def _serialize_value(key: str, value: Any) -> str:
    """Return the value of `key` in command-line form."""

    def convert_item(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        if isinstance(item, Path):
            return str(item)
        raise InputError(
            f"settings: {key} holds a {type(item).__name__}. Use what a config file can hold: "
            "numbers, text, lists and dicts."
        )

    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=convert_item)
