"""Time each command and both estimators as whole processes, on two sizes of simulated data.

    python benchmarks/commands.py
    python benchmarks/commands.py --sizes small --rows "^predict one"

Neural networks train for one pass over the scans. Each size starts with an empty cache.
"""

import argparse
import os
import re
import shlex
import tempfile
from pathlib import Path

import numpy as np
from processes import time_python

from brain_decoding.parsing.config_files import SHIPPED_CONFIGS, read_config
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples

SIMULATIONS = {
    "small": SimulationConfig(subjects=30, tasks=3, regions=48, seed=7),
    "large": SimulationConfig(subjects=80, tasks=5, regions=200, seed=8),
}
SOURCE = "--data.source classes/scans.csv"
ESTIMATOR_SCRIPT = """
import sys, numpy, pandas, brain_decoding
name, directory = sys.argv[1:]
manifest = pandas.read_csv(f"{directory}/scans.csv")
scans = [numpy.load(f"{directory}/{path}") for path in manifest["path"]]
estimator = getattr(brain_decoding, name)().fit(scans, manifest["label"], manifest["subject"])
estimator.predict(scans[:1])
"""


def list_rows() -> dict[str, list[str]]:
    """Return Python's arguments for each row, by its name."""
    commands, predictions = {"--help": "--help", "inspect": f"inspect {SOURCE}"}, {}
    for path in sorted(SHIPPED_CONFIGS.glob("*.yaml")):
        name, config = path.stem, read_config(path)
        is_trait = config["data"].get("simulation", {}).get("design") == "trait"
        directory = "trait" if is_trait else "classes"
        options = f"--config {name} --data.source {directory}/scans.csv"
        if "optimizer" in config["model"]["init_args"]:
            options += " --trainer.max_epochs 1 --data.epoch_size 0"
        if "pretrain" in config:
            options += " --pretrain.max_epochs 1"
        commands[f"fit {name}"] = f"fit {options}"
        predictions[f"predict one scan, {name}"] = (
            f"predict --ckpt_path checkpoints/{name} --data.source {directory}/0.npy --output 0.csv"
        )
    model, one_scan = (
        "--ckpt_path checkpoints/recommended",
        predictions["predict one scan, recommended"],
    )
    commands |= predictions | {
        "predict --trace of one scan": f"{one_scan} --trace trace.csv",
        "predict all scans": f"predict {model} {SOURCE} --output all/predictions.csv",
        "validate": f"validate {model}",
        "test": f"test {model}",
        **{
            f"explain {name}": f"explain --ckpt_path checkpoints/{name} --output explained_{name}"
            for name in ("recommended", "gcn", "gcjepa")
        },
        "crossval, without baselines": (
            f"crossval --config recommended {SOURCE} --output crossval --baselines false"
        ),
        "study of two variants on two folds": (
            f"study --config studies/recommended_parts {SOURCE} --output study "
            "--data.split.folds 2 --study.contrasts {} "
            "--study.variants '{Whole: [], No focus: [--model.focus=false]}'"
        ),
    }
    rows = {"import torch": ["-c", "import os, torch; os._exit(0)"]}  # shows the machine's load
    rows |= {name: ["-m", "brain_decoding", *shlex.split(text)] for name, text in commands.items()}
    for name, directory in (("BrainClassifier", "classes"), ("BrainRegressor", "trait")):
        rows[f"{name}: fit all scans, predict one"] = ["-c", ESTIMATOR_SCRIPT, name, directory]
    return rows


def select_rows(rows: dict[str, list[str]], pattern: str) -> dict[str, list[str]]:
    """Return the rows whose names match `pattern`, and the fits whose checkpoints they load."""
    names = {name for name in rows if re.search(pattern, name)}
    checkpoints = [item for name in names for item in rows[name] if item.startswith("checkpoints/")]
    names |= {f"fit {Path(checkpoint).name}" for checkpoint in checkpoints}
    return {name: arguments for name, arguments in rows.items() if name in names}


def write_scans(directory: Path, simulation: SimulationConfig) -> None:
    """Write a simulation's scans as <index>.npy, and their manifest as scans.csv."""
    directory.mkdir()
    samples = simulate_samples(simulation)
    paths = [f"{index}.npy" for index in range(len(samples))]
    for index, path in enumerate(paths):
        np.save(directory / path, samples.get_values(index))
    samples.metadata.assign(path=paths).to_csv(directory / "scans.csv", index=False)


def main() -> None:
    """Print the time of each selected row on each selected size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIMULATIONS, default=list(SIMULATIONS))
    parser.add_argument("--rows", default="", help="A regular expression for the rows' names.")
    options = parser.parse_args()
    if not (rows := select_rows(list_rows(), options.rows)):
        parser.error(f"--rows matches none of: {'; '.join(list_rows())}")
    for simulation in map(SIMULATIONS.__getitem__, options.sizes):
        scan_count = simulation.subjects * simulation.tasks
        trait = SimulationConfig(
            scan_count, simulation.regions, seed=simulation.seed, design="trait"
        )
        print(f"{scan_count} simulated scans of {simulation.regions} regions")
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            write_scans(directory / "classes", simulation)
            write_scans(directory / "trait", trait)
            os.environ["BRAIN_DECODING_CACHE"] = str(directory / "cache")
            for name, arguments in rows.items():
                print(f"{time_python(arguments, directory)}  {name}", flush=True)


if __name__ == "__main__":
    main()
