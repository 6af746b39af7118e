"""Measure each model's AUROC on cohorts whose classes differ only in their acquisition.

python benchmarks/confounds.py
"""

import argparse
import json
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from null_cohorts import COHORTS, write_cohort

from brain_decoding.cli import main as run_command

UNCORRECTED = [
    "--data.features.length_blind=false",
    "--data.allow_confounds=repetition_time,censoring,missing_regions,run_start",
]


def measure_score(config: str, options: list[str]) -> float:
    """Run `fit` in a temporary directory, and return the AUROC or r on its test subjects."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        with redirect_stdout(output := StringIO()), redirect_stderr(output):
            status = run_command(["fit", f"--config={config}", *options])
        if status:
            raise RuntimeError(output.getvalue())
        metrics = json.loads(next(Path("logs").rglob("metrics.json")).read_text())
    return metrics.get("auroc", metrics.get("r", 0))


def main() -> None:
    """Print one row per cohort. Unknown options are passed to `fit`."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cohorts", nargs="*", choices=COHORTS, default=list(COHORTS))
    parser.add_argument(
        "--configs", nargs="*", default=["recommended", "linear", "transformer", "gcn"]
    )
    parser.add_argument("--subjects", type=int, default=800, help="a quarter of them train")
    parser.add_argument("--regions", type=int, default=17)
    parser.add_argument("--effect", type=float, default=0, help="size of a planted real effect")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--label_noise", type=float, default=0, help="above 0: a regression")
    parser.add_argument("--uncorrected", action="store_true")
    args, fit_options = parser.parse_known_args()
    for name in args.cohorts:
        with tempfile.TemporaryDirectory() as directory:
            sizes = args.subjects, args.regions, args.effect, args.seed, args.label_noise
            options = write_cohort(Path(directory, name), name, *sizes)
            options += ["--data.split.test=0.7", "--data.split.val=0.05", *fit_options]
            if args.uncorrected:
                options += [UNCORRECTED[0], UNCORRECTED[1] + (",site" if name == "sites" else "")]
            scores = [f"{config} {measure_score(config, options):.3f}" for config in args.configs]
        print(f"{name}: {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
