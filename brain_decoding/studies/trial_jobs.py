"""The training runs of a search's trials, on inner splits of one outer split's training groups."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.checkpoints.run_directory import RunDirectory
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.planning import plan_training
from brain_decoding.data.config import DataConfig
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.errors import InputError, require
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics
from brain_decoding.parsing.diagnostics import get_user_message
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import compute_group_ids, describe_unit
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.storage.files import write_text
from brain_decoding.storage.schema import read_json
from brain_decoding.studies.runner import Job

TRIALS_DIRECTORY = Path("logs", "trials")
"""Under the output directory. It has one record per finished run, and the unfinished runs."""
INNER_TEST_FRACTION = 0.25
"""Of the training groups, if there is only one inner fold."""
RECORD_SCHEMA = {"failure": str, "sample_count": int, "metrics": dict}


@dataclass(frozen=True, kw_only=True)
class TrialJob(Job):
    """A run whose test set is an inner fold. It leaves a record of its scores, and no checkpoint.

    Attributes:
        outer_data: The data settings of the outer run, whose training samples are all that it uses.
    """

    outer_data: DataConfig

    def get_directory(self, root: Path) -> RunDirectory:
        return super().get_directory(root / TRIALS_DIRECTORY)

    def is_finished(self, root: Path) -> bool:
        return self._get_record_path(root).exists()

    def load_samples(self) -> SampleSet:
        control, split = self.outer_data.control, self.outer_data.split
        return restrict_to_training(apply_control(super().load_samples(), control, split), split)

    def read_record(self, root: Path) -> dict[str, Any]:
        """Return the entries of `RECORD_SCHEMA`. `failure` is "" if it has scores."""
        remedy = "Delete it and repeat the command, which trains only that run again."
        return read_json(self._get_record_path(root), RECORD_SCHEMA, "trial record", remedy)

    def run(self, root: Path) -> None:
        """Record the scores or a divergence. Other failures may be transient, and are raised."""
        directory = self.get_directory(root)
        try:
            if directory.checkpoints.exists():
                with suppress(InputError):  # a damaged checkpoint must not count against the trial
                    return self._train_and_score(root)
                self._delete_run(root)
            self._train_and_score(root)
        except InputError as error:
            if not directory.description_path.exists():  # training has not started
                raise
            self._write_record(root, failure=get_user_message(error))
        finally:
            self._delete_run(root)

    def _train_and_score(self, root: Path) -> None:
        with self._train(root) as result:
            assert result.predictions is not None
            metrics = compute_prediction_metrics(result.predictions)
            require(math.isfinite(metrics["loss"]), "Training diverged: the loss is not finite.")
            self._write_record(root, sample_count=len(result.predictions), metrics=metrics)

    def _write_record(self, root: Path, **entries: Any) -> None:
        record = {"failure": "", "sample_count": 0, "metrics": {}} | entries
        write_text(self._get_record_path(root), json.dumps(record, indent=2) + "\n")

    def _get_record_path(self, root: Path) -> Path:
        return root / TRIALS_DIRECTORY / f"{self.key}.json"

    def _delete_run(self, root: Path) -> None:
        directory = self.get_directory(root)
        for path in (directory.checkpoints, directory.logs):
            shutil.rmtree(path.parent, ignore_errors=True)


def delete_interrupted_runs(root: Path) -> None:
    """Delete the runs of trials that were killed and not resumed, such as another space's."""
    for name in ("checkpoints", "logs"):
        shutil.rmtree(root / TRIALS_DIRECTORY / name, ignore_errors=True)


def restrict_to_training(samples: SampleSet, split: SplitConfig) -> SampleSet:
    """Mark as unused what a run on `split` would not train on, and remove labels that it lacks."""
    splits = create_split_plan(samples, split).splits
    is_validation_held_out = split.fold is not None and split.val_from_fold
    is_used = np.isin(splits, ["train", "pretrain", *([] if is_validation_held_out else ["val"])])
    return samples.with_columns(
        split=np.where(is_used, "", "unused"),
        label=np.where(np.isin(splits, ["pretrain", "test"]), "", samples.labels),
    )


def create_trial_jobs(outer_job: Job, samples: SampleSet, fold_count: int) -> list[TrialJob]:
    """Validate the inner splits of `outer_job`, and return one job for each, with its settings.

    Args:
        outer_job: The run whose training and validation groups are divided.
        samples: The samples under its control.
        fold_count: `study.inner_folds`.
    """
    outer = outer_job.config.data
    samples = restrict_to_training(samples, outer.split)
    split = replace(
        outer.split,
        by="subject" if outer.split.by == "subject" else "scan",
        test=INNER_TEST_FRACTION,
        folds=fold_count if fold_count > 1 else None,
        val_from_fold=None,
        # `restrict_to_training` has applied these.
        train_on=None,
        test_on=None,
        held_out_order=None,
        label_share=1.0,
    )
    is_labelled = (samples.get_column("split") == "") & (samples.labels != "")
    group_count = len(np.unique(compute_group_ids(samples, split)[is_labelled]))
    require(
        group_count >= fold_count,
        f"{group_count} training {describe_unit(samples, split)}(s) are too few for {fold_count} "
        "inner folds. Lower --study.inner_folds.",
    )
    allowed = outer.allow_confounds
    if outer.split.fold is not None and outer.split.folds in samples.metadata:
        # The outer run does not correct the column of its folds, such as site.
        allowed = ",".join(filter(None, [allowed, str(outer.split.folds)]))
    jobs = []
    for fold in map(str, range(fold_count)):
        inner_split = replace(split, fold=fold if fold_count > 1 else None)
        data = replace(outer, split=inner_split, control=ControlConfig(), allow_confounds=allowed)
        plan_training(samples, data)
        config = replace(outer_job.config, data=data)
        jobs.append(
            TrialJob(config, samples.fingerprint, outer_job.inputs_digest, outer_data=outer)
        )
    return jobs
