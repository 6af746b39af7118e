"""Compare per-trial estimators by the decoding accuracy on simulated event-related designs.

python benchmarks/trials.py
"""

import argparse
from collections import defaultdict
from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
from nilearn.signal import clean
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from brain_decoding.readers import trials_glm
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.simulator_activation import generate_runs
from brain_decoding.readers.simulator_config import SimulationConfig
from brain_decoding.readers.simulator_signals import Schedule

REPETITION_TIMES, TRIAL_SPACINGS = (0.72, 2.0), (2, 4, 6, 12)
PENALTIES = {"least squares all": 1e-8, "ridge 0.3": 0.3, "ridge 1": 1, "ridge 3": 3}


def compute_estimates(scan: Scan, schedule: Schedule) -> dict[str, np.ndarray]:
    """Return each estimator's (trials, regions) estimates for one run."""
    times = scan.frame_numbers * scan.repetition_time
    events = schedule.onsets, np.full(len(schedule.onsets), schedule.duration)
    estimates = {}
    for name, penalty in PENALTIES.items():
        weight = 1 if name == "least squares all" else trials_glm.COMMON_RESPONSE_WEIGHT
        with patch.multiple(trials_glm, RIDGE_PENALTY=penalty, COMMON_RESPONSE_WEIGHT=weight):
            estimates[name] = trials_glm.estimate_trials(scan, times, *events)[0]
    drift = {"filter": "cosine", "high_pass": trials_glm.MIN_HIGH_PASS, "t_r": scan.repetition_time}
    values = clean(scan.values.astype(float), standardize="zscore_sample", **drift)
    regressors = clean(trials_glm.compute_regressors(times, *events), standardize=None, **drift)
    total = regressors.sum(axis=1)
    operator = [np.linalg.pinv(np.c_[column, total - column])[0] for column in regressors.T]
    return estimates | {"least squares separate": operator @ values}


def main() -> None:
    """Print the accuracy of logistic regression in held-out subjects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=16)
    subject_count, accuracies = parser.parse_args().subjects, {}
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    for seconds, spacing in product(REPETITION_TIMES, TRIAL_SPACINGS):
        config = SimulationConfig(
            subject_count, design="trials", repetition_time=seconds, trial_spacing=spacing
        )
        features, labels, subjects = defaultdict(list), [], []
        for row, scan, schedule in generate_runs(config):
            for name, estimates in compute_estimates(scan, schedule).items():
                features[name].extend(estimates)
            labels.extend(schedule.conditions)
            subjects += [row["subject"]] * len(schedule.conditions)
        accuracies[seconds, spacing] = {
            name: cross_val_score(model, rows, labels, groups=subjects, cv=GroupKFold(4)).mean()
            for name, rows in features.items()
        }
    print(pd.DataFrame(accuracies).rename_axis(columns=["TR", "spacing"]).round(3).to_string())


if __name__ == "__main__":
    main()
