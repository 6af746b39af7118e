"""Score each model with and without `data.adjust_for`, on a simulated trait with age and site.

python benchmarks/covariates.py

With a signal of 0, only the covariates link the series to the label. Classes are its halves.
"""

import argparse
import logging
import tempfile
from contextlib import chdir

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics
from brain_decoding.parsing.config_files import find_config
from brain_decoding.parsing.diagnostics import configure_logging
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.readers.simulator_config import SimulationConfig
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.training.resume import ResumeState
from brain_decoding.training.stages import fit_and_test

OPTIONS = [
    "--name=covariates",
    "--data.split.test=0.7",
    "--data.split.val=0.05",
    "--trainer.enable_progress_bar=false",
]
VARIANTS = "--data.allow_confounds=site", "--data.adjust_for=age,site"


def measure_score(samples: SampleSet, config: str, options: list[str]) -> float:
    """Train once, and return r or the AUROC on the test subjects."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        parser = RunParser([f"--config={find_config(config)}", *OPTIONS, *options])
        with fit_and_test(parser.build_experiment(samples), ResumeState()) as result:
            if result is None or result.predictions is None:
                raise RuntimeError("The run has no test predictions.")
            metrics = compute_prediction_metrics(result.predictions)
    return metrics.get("r", 0) if samples.is_regression else metrics["auroc"]


def main() -> None:
    """Print one row per signal, target type and config. Unknown options are passed to `fit`."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--configs", nargs="*", default=["recommended", "linear", "cpm"])
    parser.add_argument("--signals", nargs="*", type=float, default=[0, 0.45])
    parser.add_argument("--subjects", type=int, default=1000, help="a quarter of them train")
    parser.add_argument("--seed", type=int, default=0)
    args, fit_options = parser.parse_known_args()
    configure_logging()
    logging.getLogger("brain_decoding").setLevel(logging.ERROR)
    sizes = {"subjects": args.subjects, "regions": 24, "frames": 100, "seed": args.seed}
    for signal in args.signals:
        simulation = SimulationConfig(
            design="trait", signal=signal, covariate_signal=1, covariate_correlation=0.7, **sizes
        )
        trait = load_samples(SourceConfig(simulation=simulation))
        values = trait.labels.astype(float)
        halves = trait.with_columns(label=np.where(values > np.median(values), "high", "low"))
        for metric, samples in {
            "r": trait,
            "AUROC": halves.with_attributes(is_regression=False),
        }.items():
            for config in (c for c in args.configs if samples.is_regression or c != "cpm"):
                plain, adjusted = (
                    measure_score(samples, config, [v, *fit_options]) for v in VARIANTS
                )
                print(
                    f"signal {signal}, {config}: {metric} {plain:.3f}, adjusted {adjusted:.3f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
