"""Measure how well `explain` recovers the connections, and their signs, that carry a measurement.

    python benchmarks/planted_trait.py OUT [--models recommended linear cpm transformer gcn]

Prints r, the AUROC with which importance separates the planted regions and connections from all
others, and the fraction of planted connections whose pattern has the planted sign: for the trained
model, for random weights, and for models trained on permuted labels. Other options go to fit.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
from planted import randomize_weights, train_model
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from brain_decoding.evaluation.metrics import compute_metrics
from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.results import Explanation

MODELS = ("recommended", "linear", "cpm", "transformer", "gcn")
RISING, FALLING, CONFOUNDED = range(4), range(4, 8), range(8, 12)
"""Regions whose shared oscillation grows with the trait, shrinks with it, and grows with age."""
PERIODS = (20, 8, 4.5)
"""Frames per cycle of those three oscillations."""
REGION_COUNT = 20


def write_planted_trait(
    directory: Path, subject_count: int = 200, frame_count: int = 120, age_weight: float = 0.0
) -> None:
    """Write one scan per subject, and scans.csv with the columns label and age.

    Args:
        directory: The output directory, which must not exist.
        subject_count: Number of subjects.
        frame_count: Frames per scan.
        age_weight: The label is the trait plus this times age, both standardised. The `CONFOUNDED`
            regions are related to the label only through it.
    """
    rng, rows = np.random.default_rng(0), []
    directory.mkdir(parents=True)
    for subject in range(subject_count):
        (trait, age), scan = rng.normal(size=2), rng.normal(size=(frame_count, REGION_COUNT))
        effects = zip((RISING, FALLING, CONFOUNDED), (trait, -trait, age), PERIODS, strict=True)
        for regions, value, period in effects:
            sine = np.sin(2 * np.pi * (np.arange(frame_count) / period + rng.random()))
            scan[:, regions] += 2.5 * expit(value) * sine[:, None]
        label = 100 + 15 * (trait + age_weight * age)
        rows.append((f"{subject}.npy", f"s{subject}", round(label, 2), round(40 + 8 * age, 1)))
        np.save(directory / rows[-1][0], scan.astype(np.float32))
    manifest = pd.DataFrame(rows, columns=["path", "subject", "label", "age"])
    manifest.to_csv(directory / "scans.csv", index=False)


def score_explanation(result: Explanation) -> tuple[float, float, float, float]:
    """Return r, the AUROC for regions and for connections, and the fraction of correct signs."""
    signs = np.zeros(REGION_COUNT)
    signs[RISING], signs[FALLING] = 1, -1
    first, second = np.triu_indices(REGION_COUNT, 1)
    edge_signs = np.where(signs[first] == signs[second], signs[first], 0)
    is_planted = edge_signs != 0
    return (
        compute_metrics(result.predictions.outputs, result.predictions.targets).get("r", 0),
        roc_auc_score(signs != 0, result.maps.regions[0]),
        roc_auc_score(is_planted, result.maps.connections[0, first, second]),
        (np.sign(result.pattern[0, first, second]) == edge_signs)[is_planted].mean(),
    )


def main() -> None:
    """Print r and the recovery scores of each model in each condition."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--draws", type=int, default=5, help="number of seeds per control")
    args, fit_args = parser.parse_known_args()
    write_planted_trait(args.output / "data")
    print("model, condition, r, region AUROC, connection AUROC, signs: mean [range], simulated")
    with contextlib.chdir(args.output):
        for model in args.models:
            (predictor, samples), seeds = train_model(model, None, fit_args), range(args.draws)
            for condition, pairs in (
                ("trained", [(predictor, samples)]),
                ("random weights", [(randomize_weights(predictor, s), samples) for s in seeds]),
                ("shuffled labels", (train_model(model, seed, fit_args) for seed in seeds)),
            ):
                results = (explain_model(*pair, AttributionConfig()) for pair in pairs)
                columns = np.transpose(list(map(score_explanation, results)))
                cells = [f"{c.mean():.3f} [{c.min():.2f} {c.max():.2f}]" for c in columns]
                print(model, condition, *cells, sep=", ", flush=True)


if __name__ == "__main__":
    main()
