"""Run searches concurrently, each as a sequence of trials."""

import logging
import math
import re
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path

import numpy as np

from brain_decoding.config import RunConfig
from brain_decoding.core.progress import create_progress_bar
from brain_decoding.errors import InputError
from brain_decoding.parsing.diagnostics import get_user_message
from brain_decoding.reports.search import SearchResult, Trial
from brain_decoding.studies.cluster import ClusterPool
from brain_decoding.studies.config import StudyConfig
from brain_decoding.studies.plan import hash_external_files
from brain_decoding.studies.runner import Job, JobPool, create_pool
from brain_decoding.studies.search_space import Sampler, SearchSpace, Settings
from brain_decoding.studies.trial_jobs import TrialJob, delete_interrupted_runs

log = logging.getLogger(__name__)


class Tuner:
    """One search. It shares neither samples outside `base_jobs` nor any history with another.

    Args:
        result: The empty result, to which trials are appended.
        base_jobs: One job per inner fold, with the settings that are not searched.
        space: What to search.
        study: The sampler's options and the objective.
    """

    def __init__(
        self,
        result: SearchResult,
        base_jobs: list[TrialJob],
        space: SearchSpace,
        study: StudyConfig,
    ) -> None:
        self.result, self.base_jobs, self.space = result, base_jobs, space
        self._objective = study.objective
        self._sampler = Sampler(space.dimensions, study.sampler_seed, study.random_trials)
        self._settings: Settings = {}
        self._parse_failure = ""
        self._jobs: list[TrialJob] = []
        self._futures: list[Future[str | None]] = []

    @property
    def running_futures(self) -> list[Future[str | None]]:
        """Those of the current trial's runs that have not ended."""
        return [future for future in self._futures if not future.done()]

    def start_trial(self, pool: JobPool | ClusterPool, root: Path) -> None:
        """Draw the next settings, and submit their runs that are not finished under `root`."""
        self._settings, self._parse_failure = self._sampler.suggest_settings(), ""
        try:
            config = self.space.parse_settings(self._settings)
            self._jobs = [apply_settings(job, config) for job in self.base_jobs]
        except InputError as error:
            self._jobs, self._parse_failure = [], str(get_user_message(error))
        self._futures = [pool.submit_job(job) for job in self._jobs if not job.is_finished(root)]

    def finish_trial(self, root: Path) -> Trial:
        """Score the current trial, whose runs have ended, and report it to the sampler."""
        records = [job.read_record(root) for job in self._jobs if job.is_finished(root)]
        causes = [self._parse_failure, *(future.result() for future in self._futures)]
        causes += [record["failure"] for record in records]
        trial = Trial(len(self.result.trials) + 1, self._settings)
        if failure := next(filter(None, causes), ""):
            trial = replace(trial, failure=_remove_traceback(failure))
        else:
            trial = self._score_trial(trial, records)
        self._sampler.report_cost(trial.get_cost(self._objective))
        self.result.trials.append(trial)
        return trial

    def _score_trial(self, trial: Trial, records: list[dict]) -> Trial:
        counts = [record["sample_count"] for record in records]
        scores: dict[str, float] = {
            name: float(np.average([r["metrics"].get(name, math.nan) for r in records], 0, counts))
            for name in self.result.metrics
        }
        if math.isnan(scores[self._objective]):
            cause = (
                f"An inner fold has too few classes, or constant values, for --study.objective "
                f"{self._objective}."
            )
            return replace(trial, failure=cause)
        # Networks differ in the shortest sample that they can score.
        expected = next((t.sample_count for t in self.result.trials if not t.failure), sum(counts))
        if sum(counts) != expected:
            cause = f"It evaluates {sum(counts)} samples, and earlier trials {expected}."
            return replace(trial, failure=cause)
        return replace(trial, scores=scores, sample_count=expected)


def apply_settings[T: Job](job: T, config: RunConfig) -> T:
    """Return `job` with the settings of `config`, except for its own split, control and seed."""
    own = job.config.data
    data = replace(
        config.data, split=own.split, control=own.control, allow_confounds=own.allow_confounds
    )
    return replace(
        job,
        config=replace(config, data=data, seed_everything=job.config.seed_everything),
        inputs_digest="".join([job.inputs_digest, *hash_external_files(config)]),
        encoder_job=None,
    )


def run_searches(tuners: list[Tuner], root: Path, study: StudyConfig) -> None:
    """Run `study.trials` trials of each search, reusing the runs that are finished under `root`.

    A search's trials are sequential, so its suggestions do not depend on the workers' timing.
    """
    base_jobs: list[Job] = [job for tuner in tuners for job in tuner.base_jobs]
    total, completed_count = len(tuners) * study.trials, 0
    with create_pool(base_jobs, root, study, fixes_threads=True) as pool:
        counts = len(tuners), study.trials, study.inner_folds, pool.worker_count
        log.info("%d search(es) of %d trials, each of %d run(s); %d at a time.", *counts)
        with create_progress_bar("Trials", total, unit="trial") as progress:
            active = list(tuners)
            for tuner in active:
                tuner.start_trial(pool, root)
            while active:
                running = [tuner.running_futures for tuner in active]
                if all(running):
                    wait([f for futures in running for f in futures], return_when=FIRST_COMPLETED)
                for tuner in [tuner for tuner in active if not tuner.running_futures]:
                    trial = tuner.finish_trial(root)
                    completed_count += 1
                    progress.update()
                    if progress.disable:
                        status = "failed" if trial.failure else "finished"
                        log.info("Trial %d/%d %s.", completed_count, total, status)
                    if trial.number < study.trials:
                        tuner.start_trial(pool, root)
                    else:
                        active.remove(tuner)
    delete_interrupted_runs(root)


def _remove_traceback(cause: str) -> str:
    """Keep only the exception's type and message, which fit in a table and a one-line error."""
    return " ".join(re.sub(r"(?m)^(Traceback \(|\s).*$", "", cause).split())
