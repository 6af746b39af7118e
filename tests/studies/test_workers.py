"""How many jobs run at once, and what the jobs of one worker share."""

import subprocess
import sys

import pytest

from brain_decoding.parsing.config_files import find_config
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.studies import runner


@pytest.mark.parametrize(
    ("job_count", "core_count", "expected"),
    [(5, 4, 5), (5, 2, 3), (12, 2, 2), (13, 2, 2), (5, 3, 3), (2, 1, 1), (3, 1, 1)],
)
def test_worker_count_exceeds_the_cores_only_for_a_last_job(
    monkeypatch, job_count, core_count, expected
):
    monkeypatch.setattr(runner, "cpu_count", lambda: core_count)
    assert runner.count_cpu_workers(job_count) == expected


def test_reused_parser_builds_each_configs_own_experiment(working_directory):
    options = "--data.simulation.subjects=10", "--data.simulation.frames=40"
    base = RunParser([f"--config={find_config('recommended')}", *options]).run_config
    changes = [
        {"data.split.fold": 0},
        {"data.split.fold": 1, "data.simulation.regions": 9},
        {"data.split.fold": 1, "model.init_args.focus": False},
        {"data.split.fold": 1, "model.init_args.focus": False, "trainer.max_epochs": 7},
    ]
    for config in map(base.override, changes):
        actual = RunParser.from_run_config(config).build_experiment()
        expected = RunParser([], config).build_experiment()
        assert actual.config == expected.config == config
        assert actual.trainer_options == expected.trainer_options
        assert actual.model.focus == expected.model.focus
        assert actual.model.network.regions == config.data.simulation.regions
        assert actual.datamodule.state.splits.tolist() == expected.datamodule.state.splits.tolist()


def test_forkserver_preload_is_silent_starts_no_thread_and_skips_teardown():
    script = """
import threading, brain_decoding.studies.preload
class Finalizer:
    def __del__(self, print=print):
        print("teardown", flush=True)
finalizer = Finalizer()
print(threading.active_count(), flush=True)
"""
    command = [sys.executable, "-c", script, "crossval"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("1\n", "")
