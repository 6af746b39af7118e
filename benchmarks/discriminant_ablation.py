"""Cross-validate `recommended` without one step of its discriminants at a time.

    python benchmarks/discriminant_ablation.py 0,1,2,3,4 --data.source DATA/betas/scans.csv \
        --data.kind activation

The steps are constants and not options, so they are patched in this process.
"""

import argparse
import tempfile
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from brain_decoding.cli import main as run_command

ABLATIONS = {
    "whole model": None,
    "no frame scaling": ("features.activation.PRIOR_REGION_COUNT", 1e9),
    "no whitening": ("features.spatial_filters.WHITENING_STRENGTH", 0),
    "no relevance weights": ("modules.discriminant.RELEVANCE_EXPONENTS", (0,)),
    "no smoothing": ("features.spatial_filters.NEIGHBOR_WEIGHT", 0),
}


def measure_accuracy(folds: list[str], options: list[str]) -> float:
    """Run `fit` for each fold in a temporary directory, and return the pooled accuracy."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for fold in folds:
            with redirect_stdout(output := StringIO()), redirect_stderr(output):
                if run_command(
                    ["fit", "--config=recommended", f"--data.split.fold={fold}", *options]
                ):
                    raise RuntimeError(output.getvalue())
        predictions = pd.concat(map(pd.read_csv, Path("logs").rglob("predictions.csv")))
    return float((predictions["predicted"] == predictions["label"]).mean())


def main() -> None:
    """Print one row per variant. Unknown options are passed to `fit`, and need absolute paths."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folds", help="separated by commas")
    args, options = parser.parse_known_args()
    for name, change in ABLATIONS.items():
        with patch(f"brain_decoding.{change[0]}", change[1]) if change else nullcontext():
            print(f"{name}: {measure_accuracy(args.folds.split(','), options):.3f}", flush=True)


if __name__ == "__main__":
    main()
