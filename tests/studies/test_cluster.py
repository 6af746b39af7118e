import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support.cluster import (
    FileJob,
    install_mock_slurm,
    is_running,
    read_directives,
    wait_until,
)
from support.commands import assert_same_run, run_command
from support.files import read_table
from support.searches import create_search_settings

from brain_decoding.studies import cluster, cluster_config, commands, slurm
from brain_decoding.studies.cluster import ClusterPool
from brain_decoding.studies.cluster_config import ClusterConfig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mock scheduler reads /proc")

CROSSVAL = "crossval", "--config=linear", "--data.source=data/scans.csv", "--output=out"
SEARCH = create_search_settings(
    "Preemptor",
    trials=1,
    cross_validate=False,
    space={"model.optimizer.lr": {"low": 0.001, "high": 0.01}},
)


@pytest.fixture(autouse=True)
def _shorten_delays(monkeypatch):
    monkeypatch.setattr(cluster, "BATCH_SECONDS", 0.2)
    monkeypatch.setattr(cluster, "FILE_SYSTEM_DELAY_SECONDS", 0)
    monkeypatch.setattr(slurm, "CANCEL_POLL_SECONDS", 0.05)


@pytest.fixture
def scheduler(working_directory, monkeypatch):
    """The directory of the mock programs, which is first on PATH."""
    install_mock_slurm(directory := working_directory / "scheduler")
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    return directory


def create_pool(executor, max_workers=None, root="out"):
    Path(root).mkdir(exist_ok=True)
    return ClusterPool(FileJob.run, 10, Path(root), max_workers, ClusterConfig(executor))


def wait_for_process_id(path):
    wait_until(lambda: Path(path).exists() and Path(path).read_text())
    return Path(path).read_text().split()[0]


def test_preempted_search_resumes_and_equals_local_workers(manifest, monkeypatch):
    Path("search.yaml").write_text(yaml.safe_dump(SEARCH))
    command = "study", "--config=search.yaml", "--data.source=data/scans.csv"
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    for output, options in {"workers": [], "out": ["--cluster=local"]}.items():
        monkeypatch.setenv("EPOCH_LOG", f"{output}.log")
        run_command(*command, f"--output={output}", *options)
    expected_epochs = Path("workers.log").read_text().splitlines()
    expected_epochs.insert(1, expected_epochs[1])  # only the preempted epoch is repeated
    assert Path("out.log").read_text().splitlines() == expected_epochs
    assert_same_run(Path("out/checkpoints"), Path("workers/checkpoints"))
    for name in ("predictions.csv", "tables/trials.csv"):
        assert read_table(f"out/{name}").equals(read_table(f"workers/{name}"))
    assert not list(Path("out").rglob("*.pkl"))

    run_command(*command, "--output=out", "--cluster=local")
    assert Path("out.log").read_text().splitlines() == expected_epochs
    assert [path.name for path in Path("out/logs/cluster").iterdir()] == ["version_0", "version_1"]


def test_slurm_arrays_return_each_result_or_cause(scheduler, monkeypatch):
    monkeypatch.setattr(cluster, "MAX_ARRAY_SIZE", 3)
    jobs = [FileJob("a"), FileJob("b", "fail"), FileJob("c", "kill_task"), FileJob("d")]
    with create_pool("slurm", max_workers=2) as pool:
        futures = [pool.submit_job(job) for job in [*jobs, jobs[0]]]
        results = [future.result(100) for future in futures]
    assert [results[index] for index in (0, 1, 3, 4)] == [None, "The cause.", None, None]
    assert "job 1_2 ended without a result" in results[2]
    assert "logs/cluster/version_0/1_2_0_log.out" in results[2]
    arrays = [read_directives(path).get("array") for path in sorted(scheduler.glob("*.sh"))]
    assert arrays == ["0-2%2", None]
    assert Path("out/a.started").read_text().split()[1:] == [str(Path.cwd())]


@pytest.mark.parametrize("executor", ["local", "slurm"])
def test_leaving_the_pool_ends_running_jobs_and_submits_no_more(scheduler, executor):
    with create_pool(executor, max_workers=1) as pool:
        pool.submit_job(FileJob("a", "sleep"))
        process_id = wait_for_process_id("out/a.started")
        pool.submit_job(FileJob("b"))
    wait_until(lambda: not is_running(process_id))
    assert [path.name for path in Path("out").glob("?.*")] == ["a.started"]


def test_next_command_cancels_only_its_own_directory_jobs(manifest, scheduler, monkeypatch):
    def check_jobs(*_):
        assert not slurm.list_active_jobs(Path("out"))
        assert len(slurm.list_active_jobs(Path("other"))) == 1
        raise KeyboardInterrupt

    monkeypatch.setattr(commands, "run_jobs", check_jobs)
    with create_pool("slurm") as pool, create_pool("slurm", root="other") as other_pool:
        for root, each_pool in {"out": pool, "other": other_pool}.items():
            each_pool.submit_job(FileJob("a", "sleep"))
            wait_for_process_id(f"{root}/a.started")
        run_command(*CROSSVAL, "--baselines=false", status=130)


def test_options_reach_sbatch_and_its_refusal_reaches_the_user(manifest, scheduler, capsys):
    site = {"cluster": "slurm", "slurm": {"mem": "16G", "setup": ["module load cuda"]}}
    Path("site.yaml").write_text(yaml.safe_dump(site))
    options = "--config=site.yaml", "--slurm.partition=missing", "--slurm.timeout_min=30"
    run_command(*CROSSVAL, *options, "--baselines=false", "--workers=3", status=1)
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: SLURM refused the jobs (sbatch: error: invalid partition")
    expected = {"mem": "16G", "time": "30", "cpus-per-task": "1", "array": "0-4%3"}
    assert expected.items() <= read_directives(scheduler / "1.sh").items()
    assert "\nmodule load cuda\n" in (scheduler / "1.sh").read_text()


def test_new_jobs_inherit_user_defaults_but_not_the_enclosing_job(monkeypatch):
    variables = dict.fromkeys(["SLURM_CONF", "SBATCH_ACCOUNT", "SBATCH_JOB_NAME", "SLURM_NTASKS"])
    for name in variables:
        monkeypatch.setenv(name, "1")
    with slurm.hide_job_variables():
        assert variables.keys() & os.environ.keys() == {"SLURM_CONF", "SBATCH_ACCOUNT"}
    assert variables.keys() <= os.environ.keys()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--slurm.partition=gpu"], "Pass --cluster slurm"),
        (["--cluster=local", "--slurm.partiton=gpu"], "Use partition"),
        (["--cluster=local", "--slurm.time=2:00:00"], "Use --slurm.timeout_min"),
        (["--cluster=local", "--slurm.timeout_min=2h"], "Use an integer of 1 or more"),
        (["--cluster=local", "--slurm.setup=module load cuda"], "Use a list of strings"),
        (["--cluster=local", "--slurm.additional_parameters={job-name: a}"], "contain job-name"),
        (["--cluster=local", "--output=100%j"], "contains %"),
        (["--cluster=slurm"], "PATH has no sbatch"),
    ],
)
def test_invalid_cluster_option_gives_one_error(
    manifest, monkeypatch, get_error_message, options, expected
):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert expected in get_error_message(*CROSSVAL, "--baselines=false", *options)
    assert not Path("out").exists()


def test_missing_submitit_names_the_extra(monkeypatch, get_error_message):
    monkeypatch.setattr(cluster_config, "find_spec", lambda _: None)
    assert "pip install '.[cluster]'" in get_error_message(*CROSSVAL, "--cluster=slurm")
