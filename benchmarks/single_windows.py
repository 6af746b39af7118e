"""Score the tasks of whole runs from one short window each, on the manifest's folds.

    python benchmarks/single_windows.py DATA/hcp360/tasks.csv OUT

It cross-validates `recommended` with windows of that length. Each fold's model then predicts five
random windows of each of its test runs, one at a time.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from brain_decoding.cli import main as run_command

WINDOWS_PER_RUN = 5


def main() -> None:
    """Print the accuracy of single windows. Unknown options are passed to `crossval`."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--window", type=int, default=22)
    args, options = parser.parse_known_args()
    options += [f"--data.source={args.source}", f"--data.window={args.window}"]
    options += ["--config=recommended", "--baselines=false", f"--output={args.output / 'crossval'}"]
    if status := run_command(["crossval", *options]):
        raise SystemExit(status)

    runs = pd.read_csv(args.source)
    runs["path"] = [args.source.absolute().parent / path for path in runs["path"]]
    runs["stop"] = [len(np.load(path, mmap_mode="r")) for path in runs["path"]]
    windows = runs.loc[runs.index.repeat(WINDOWS_PER_RUN)].copy()
    windows["stop"] = np.random.default_rng(0).integers(args.window, windows["stop"] + 1)
    windows["start"] = windows["stop"] - args.window
    windows, is_correct = windows.drop_duplicates(), []
    for path in sorted(args.output.glob("crossval/logs/*/version_0/predictions.csv")):
        checkpoint = args.output / "crossval" / "checkpoints" / path.parents[1].name
        source, output = args.output / "windows.csv", args.output / f"{checkpoint.name}.csv"
        windows[windows["subject"].isin(pd.read_csv(path)["subject"])].to_csv(source, index=False)
        run_command(
            [
                "predict",
                f"--ckpt_path={checkpoint}",
                f"--data.source={source}",
                f"--output={output}",
            ]
        )
        predictions = pd.read_csv(output)
        is_correct += list(predictions["predicted"] == predictions["label"])
    print(f"accuracy {np.mean(is_correct):.4f} on {len(is_correct)} single windows")


if __name__ == "__main__":
    main()
