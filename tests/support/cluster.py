"""Jobs that import no torch, and a mock of SLURM's programs. Run as `cluster.py PROGRAM ...`."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = ("sbatch", "srun", "squeue", "scancel")


@dataclass(frozen=True)
class FileJob:
    """Appends its process id and working directory to `<key>.started`, then does `action`."""

    key: str
    action: str = "finish"

    def is_finished(self, root):
        return (root / f"{self.key}.finished").exists()

    def run(self, root):
        with (root / f"{self.key}.started").open("a") as file:
            print(os.getpid(), Path.cwd(), file=file)
        if self.action == "fail":
            return "The cause."
        if self.action == "kill_task":
            os.killpg(0, signal.SIGKILL)
        if self.action == "sleep":
            time.sleep(100)
        (root / f"{self.key}.finished").touch()
        return None


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process_id):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def install_mock_slurm(directory):
    """Write the programs to `directory`, where they also keep the scripts and the queue."""
    directory.mkdir()
    for name in PROGRAMS:
        command = f'"{sys.executable}" -IS "{__file__}" "{directory}" {name} "$@"'
        # srun's first three arguments are submitit's --unbuffered --output PATTERN.
        body = 'shift 3; exec "$@"' if name == "srun" else f"exec {command}"
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)


def read_directives(script_path):
    return dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=(.*)$", Path(script_path).read_text()))


def _submit_script(directory, script_path):
    array_id, directives = len(list(directory.glob("*.sh"))) + 1, read_directives(script_path)
    (directory / f"{array_id}.sh").write_text(Path(script_path).read_text())
    if directives.get("partition") == "missing":
        sys.exit("sbatch: error: invalid partition specified: missing")
    array = re.fullmatch(r"0-(\d+)%\d+", directives.get("array", ""))
    for index in range(int(array[1]) + 1) if array else [None]:
        job_id, variables = f"{array_id}_{index}" if array else str(array_id), {}
        if array:
            variables = {"SLURM_ARRAY_JOB_ID": str(array_id), "SLURM_ARRAY_TASK_ID": str(index)}
        with Path(re.sub("%A_%a|%j", job_id, directives["output"])).open("a") as log:
            process = subprocess.Popen(
                ["bash", directory / f"{array_id}.sh"],
                cwd="/",
                env=os.environ | variables | {"SLURM_JOB_ID": str(array_id)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (directory / f"{job_id}.job").write_text(f"{directives['job-name']} {process.pid}")
    print(f"Submitted batch job {array_id}")


def _run_program(directory, program, *args):
    if program == "sbatch":
        return _submit_script(directory, *args)
    for path in directory.glob("*.job"):
        name, process_id = path.read_text().split()
        if f"--name={name}" in args and is_running(process_id):
            if program == "squeue":
                print(path.stem)
            else:
                os.killpg(int(process_id), signal.SIGKILL)


if __name__ == "__main__":
    _run_program(Path(sys.argv[1]), *sys.argv[2:])
