"""The options that send the runs of `crossval` and `study` to a cluster."""

from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, Literal

from brain_decoding.errors import require

DEFAULT_PARAMETERS = {"timeout_min": 240, "max_num_timeout": 3, "cpus_per_task": 1}
INTEGER_MINIMA = {
    **{"timeout_min": 1, "max_num_timeout": 0, "cpus_per_task": 1},
    **{"gpus_per_node": 0, "signal_delay_s": 0},
}
LIST_PARAMETERS = ("setup", "teardown", "srun_args")
RESERVED_PARAMETERS = {
    "time": "Use --slurm.timeout_min.",
    "num_gpus": "Use --slurm.gpus_per_node.",
    **dict.fromkeys(("array", "array_parallelism"), "Use --workers or --study.workers."),
    **dict.fromkeys(("nodes", "ntasks", "ntasks_per_node"), "Omit it: a run is one task."),
    **dict.fromkeys(("job_name", "clusters"), "Omit it: the command finds its jobs by name."),
    **dict.fromkeys(("output", "error", "stderr_to_stdout"), "Omit it: logs go under --output."),
}
"""The parameters that the command sets itself, each with the remedy."""


@dataclass(frozen=True)
class ClusterConfig:
    """Where the runs execute.

    Args:
        cluster: `slurm` submits each run as a job, through submitit. `local` runs the same jobs on
            this machine, with submitit's local executor. null uses worker processes.
        slurm: Each job's parameters, as in `--slurm.partition gpu`: `timeout_min` (default 240),
            `max_num_timeout` (3), `cpus_per_task` (1), `mem`, `gpus_per_node`, `account`, `setup`,
            `additional_parameters` and the others of submitit's `SlurmExecutor`.
    """

    cluster: Literal["slurm", "local"] | None = None
    slurm: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.cluster:
            require(not self.slurm, "--slurm is set, but --cluster is not. Pass --cluster slurm.")
            return
        require(
            find_spec("submitit"),
            "--cluster needs submitit. In the clone, run: pip install '.[cluster]'",
        )
        for name, value in self.parameters.items():
            _validate_parameter(name, value)

    @property
    def parameters(self) -> dict[str, Any]:
        """`slurm` with its defaults, and without null values."""
        return DEFAULT_PARAMETERS | {k: v for k, v in self.slurm.items() if v is not None}


def _validate_parameter(name: str, value: Any) -> None:
    from submitit import SlurmExecutor

    flag = f"--slurm.{name}"
    require(
        name not in RESERVED_PARAMETERS, f"{flag} cannot be set. {RESERVED_PARAMETERS.get(name)}"
    )
    known = {*SlurmExecutor._valid_parameters(), *DEFAULT_PARAMETERS} - RESERVED_PARAMETERS.keys()
    require(
        name in known,
        f"{flag} is not a parameter of submitit. Use "
        f"{' or '.join(get_close_matches(name, known)) or 'one of ' + ', '.join(sorted(known))}, "
        "or give any sbatch option in --slurm.additional_parameters.",
    )
    if (minimum := INTEGER_MINIMA.get(name)) is not None:
        is_valid = type(value) is int and value >= minimum
        require(is_valid, f"{flag} is {value}. Use an integer of {minimum} or more.")
    elif name in LIST_PARAMETERS:
        is_valid = isinstance(value, list) and all(isinstance(item, str) for item in value)
        require(is_valid, f"{flag} is {value}. Use a list of strings.")
    elif name == "additional_parameters":
        require(isinstance(value, dict), f"{flag} is {value}. Use a mapping, such as {{nice: 10}}.")
        for key in value:
            remedy = RESERVED_PARAMETERS.get(str(key).replace("-", "_"))
            require(not remedy, f"{flag} cannot contain {key}. {remedy}")
