"""Measure how well `explain` recovers regions and connections planted in simulated scans.

    python benchmarks/planted.py OUT [--models recommended linear transformer gcjepa gcn]

Prints the AUROC with which importance separates each class's planted regions and connections from
all others, averaged over classes: for the trained model, for random weights, and for models trained
on permuted labels. Other options are passed to fit.
"""

import argparse
import contextlib
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score

from brain_decoding import cli
from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.checkpoints.run_directory import find_checkpoint
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.controls import ControlConfig
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.results import ImportanceMaps
from brain_decoding.inference.predictor import Predictor
from brain_decoding.networks.base import build_network

MODELS = ("recommended", "linear", "transformer", "gcjepa", "gcn")
PERIODS = (40, 14, 7, 4.5)
"""Frames per cycle of each class's oscillation. They differ because the GCN pools over regions."""
REGIONS_PER_CLASS = 4
NETWORK_COUNT = 4
SOURCE = "data/scans.csv"


def write_planted_scans(
    directory: Path, subject_count: int = 60, region_count: int = 32, frame_count: int = 120
) -> np.ndarray:
    """Write one scan per subject and class, and scans.csv.

    Args:
        directory: The output directory, which must not exist.
        subject_count: Number of subjects.
        region_count: Number of regions.
        frame_count: Frames per scan.

    Returns:
        A mask of the regions that carry each class's oscillation, (classes, regions).
    """
    rng = np.random.default_rng(0)
    indices = rng.permutation(region_count)[: len(PERIODS) * REGIONS_PER_CLASS]
    is_planted = np.eye(region_count, dtype=bool)[indices.reshape(-1, REGIONS_PER_CLASS)].any(
        axis=1
    )
    membership = np.eye(NETWORK_COUNT)[:, np.arange(region_count) % NETWORK_COUNT]
    directory.mkdir(parents=True)
    rows = []
    for subject in range(subject_count):
        mixing = 0.5 * membership + 0.15 * rng.normal(size=membership.shape)
        for label, period in enumerate(PERIODS):
            noise = rng.normal(size=(frame_count, NETWORK_COUNT)) @ mixing
            noise += rng.normal(size=(frame_count, region_count))
            sine = np.sin(2 * np.pi * (np.arange(frame_count) / period + rng.random()))
            scan = lfilter([1], [1, -0.3], noise, axis=0) + 1.5 * np.outer(sine, is_planted[label])
            rows.append((f"{subject}_{label}.npy", f"s{subject}", f"task_{label}"))
            np.save(directory / rows[-1][0], scan.astype(np.float32))
    manifest = pd.DataFrame(rows, columns=["path", "subject", "label"])
    manifest.to_csv(directory / "scans.csv", index=False)
    return is_planted


def compute_recovery_aurocs(maps: ImportanceMaps, is_planted: np.ndarray) -> tuple[float, float]:
    """Return the AUROC of `maps` for regions and for connections, averaged over classes."""
    upper = np.triu_indices(is_planted.shape[1], 1)
    is_planted_edge = is_planted[:, upper[0]] & is_planted[:, upper[1]]
    return (
        roc_auc_score(is_planted.T, maps.regions.T),
        roc_auc_score(is_planted_edge.T, maps.connections[:, *upper].T),
    )


def randomize_weights(predictor: Predictor, seed: int) -> Predictor:
    """Return a copy of `predictor` whose network is newly initialized from `seed`."""
    torch.manual_seed(seed)
    return replace(predictor, network=build_network(predictor.network.to_dict()).eval())


def train_model(model: str, seed: int | None, fit_args: list[str]) -> tuple[Predictor, SampleSet]:
    """Fit the config `model`, on labels permuted with `seed` unless that is None."""
    control = ControlConfig() if seed is None else ControlConfig("permutation", seed)
    fit_args = [f"--config={model}", f"--data.source={SOURCE}", *fit_args]
    fit_args += [
        f"--data.control={json.dumps(vars(control))}",
        "--trainer.enable_progress_bar=false",
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["fit", *fit_args]) == 0
    checkpoint = load_checkpoint(find_checkpoint(Path("checkpoints", model), "best.ckpt"))
    return Predictor.from_checkpoint(checkpoint), BrainDataModule(SOURCE, control=control).samples


def main() -> None:
    """Print the accuracy and both AUROCs of each model in each condition."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--draws", type=int, default=5, help="number of seeds per control")
    args, fit_args = parser.parse_known_args()
    is_planted, seeds = write_planted_scans(args.output / "data"), range(args.draws)
    print("model, condition, accuracy, region AUROC, connection AUROC: mean [range], simulated")
    with contextlib.chdir(args.output):
        for model in args.models:
            predictor, samples = train_model(model, None, fit_args)
            conditions = {
                "trained": [(predictor, samples)],
                "random weights": [(randomize_weights(predictor, s), samples) for s in seeds],
                "shuffled labels": (train_model(model, seed, fit_args) for seed in seeds),
            }
            for condition, pairs in conditions.items():
                scores = [
                    (
                        result.predictions.is_correct.mean(),
                        *compute_recovery_aurocs(result.maps, is_planted),
                    )
                    for result in (explain_model(*pair, AttributionConfig()) for pair in pairs)
                ]
                columns = np.transpose(scores)
                cells = [f"{c.mean():.3f} [{c.min():.2f} {c.max():.2f}]" for c in columns]
                print(model, condition, *cells, sep=", ", flush=True)


if __name__ == "__main__":
    main()
