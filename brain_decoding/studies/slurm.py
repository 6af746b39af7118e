"""Find and cancel an output directory's SLURM jobs.

They are identified by name, because a killed command cannot record their ids. squeue replaces
submitit's sacct, which needs an accounting database and cannot select queued jobs alone.
"""

import getpass
import hashlib
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brain_decoding.errors import require

log = logging.getLogger(__name__)

SLURM_PROGRAMS = ("sbatch", "srun", "squeue", "scancel")
CANCEL_TIMEOUT_SECONDS = 180
CANCEL_POLL_SECONDS = 2.0


def find_missing_programs() -> list[str]:
    """Return those of `SLURM_PROGRAMS` that are not on PATH."""
    return [name for name in SLURM_PROGRAMS if not shutil.which(name)]


def get_job_name(root: Path) -> str:
    """Return the name of all jobs that write to the output directory `root`."""
    return f"brain_decoding_{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:12]}"


@contextmanager
def hide_job_variables() -> Iterator[None]:
    """Keep new jobs from inheriting the environment of a SLURM job that this process is in."""
    from submitit.helpers import clean_env

    settings = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
    settings.pop("SBATCH_JOB_NAME", None)
    with clean_env():
        os.environ.update(settings)  # such as the site's configuration and the user's account
        yield


def list_active_jobs(root: Path) -> set[str] | None:
    """Return the ids of the queued and running jobs of `root`, or None if squeue fails."""
    output = _run_program("squeue", root, "--all", "--noheader", "--array", "--format=%i")
    return None if output is None else set(output.split())


def cancel_jobs(root: Path) -> None:
    """Cancel the jobs of `root`, and wait until none can write to it."""
    deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
    if job_ids := list_active_jobs(root):
        log.info("Cancelling %d SLURM job(s) of %s. Their runs can resume.", len(job_ids), root)
    while job_ids != set():
        require(
            time.monotonic() < deadline,
            f"{root}: SLURM has not confirmed the end of its jobs. Repeat the command once "
            f"squeue --name {get_job_name(root)} lists none.",
        )
        _run_program("scancel", root)
        time.sleep(CANCEL_POLL_SECONDS)
        job_ids = list_active_jobs(root)


def _run_program(program: str, root: Path, *options: str) -> str | None:
    """Return the program's output for the jobs of `root`, or None after a failure."""
    command = [program, f"--user={getpass.getuser()}", f"--name={get_job_name(root)}", *options]
    # A user's defaults, such as SQUEUE_STATES, would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        log.warning("%s failed, and will be retried: %s", program, result.stderr.strip())
        return None
    return result.stdout
