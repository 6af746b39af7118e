"""`data.split.train_on`, `test_on` and `held_out_order`."""

import numpy as np
import pandas as pd
import pytest

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.errors import InputError
from brain_decoding.evaluation.analysis import ConfoundAnalysis
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.splits import create_split_plan

# In alphabetical order, the first task's first sequence is LR and the second task's is RL.
SEQUENCES = {
    ("first", "LR"): "abba",
    ("first", "RL"): "baab",
    ("second", "LR"): "dccd",
    ("second", "RL"): "cddc",
    ("fixed", "LR"): "efef",
    ("fixed", "RL"): "efef",
}


def create_samples(get_sequences=lambda subject: SEQUENCES, subject_count=10):
    """Create a run per subject, task and direction, with a block per letter; "-" has no label."""
    runs = [(s, *key, text) for s in range(subject_count) for key, text in get_sequences(s).items()]
    rows = [
        (index, 10 * position, 10 * position + 8, f"s{subject}", task, direction, label.strip("-"))
        for index, (subject, task, direction, sequence) in enumerate(runs)
        for position, label in enumerate(sequence)
    ]
    columns = ["index", "start", "stop", "subject", "task", "direction", "label"]
    table = pd.DataFrame(rows, columns=columns)
    values = np.random.default_rng(0).random((50 * len(runs), 2), np.float32)
    fields = {"source": DataSource("test"), "kind": "series", "space": FeatureSpace(2)}
    views, metadata = table[columns[:3]].to_numpy(), table[columns[3:]]
    return SampleSet.from_runs([Run(50)] * len(runs), values, views, metadata=metadata, **fields)


def compute_splits(samples, **options):
    return create_split_plan(samples, SplitConfig(**options)).splits


@pytest.mark.parametrize("options", [{}, {"fold": 1}, {"fold": 1, "val_from_fold": 0.5}])
def test_selectors_restrict_the_usual_splits(options):
    samples = create_samples(lambda subject: {key: f"{s}-" for key, s in SEQUENCES.items()})
    table, usual = samples.metadata, compute_splits(samples, **options)
    selectors = {
        "train_on": "Direction=LR, task=first,second",
        "test_on": "task=first,direction=RL",
    }
    is_trained = (table.direction == "LR") & (table.task != "fixed")
    is_tested = (table.direction == "RL") & (table.task == "first")
    expected = np.where(np.where(usual == "test", is_tested, is_trained), usual, "unused")
    assert compute_splits(samples, **options, **selectors).tolist() == expected.tolist()
    assert set(expected) == {"train", "val", "test", "pretrain", "unused"}


def test_order_sets_agree_between_tasks_and_exclude_fixed_orders():
    samples = create_samples()
    for set_id, (trained, tested) in enumerate([("RL", "LR"), ("LR", "RL")]):
        expected = compute_splits(
            samples,
            train_on=f"task=first,second,direction={trained}",
            test_on=f"task=first,second,direction={tested}",
        )
        assert compute_splits(samples, held_out_order=set_id).tolist() == expected.tolist()


def test_no_order_is_in_training_and_testing():
    orders = ["abc"] * 8 + ["bca"] * 5 + ["cab"] * 4 + ["cba"] * 3
    samples = create_samples(lambda subject: {("first", "LR"): orders[subject]}, len(orders))
    sample_orders, tested_count = np.repeat(orders, 3), np.zeros(len(samples), int)
    for set_id, expected in enumerate([{"abc", "cba"}, {"bca", "cab"}]):
        for fold in range(2):
            splits = compute_splits(samples, held_out_order=set_id, fold=fold, folds=2, val=0.05)
            assert set(sample_orders[splits == "test"]) <= expected
            assert not set(sample_orders[np.isin(splits, ["train", "val"])]) & expected
            assert "val" in splits  # even if the usual validation subject has the other set
            tested_count += splits == "test"
    assert (tested_count == 1).all()


def test_analysis_covers_only_the_selected_samples():
    split = SplitConfig(train_on="task=second,direction=LR", test_on="task=second,direction=RL")
    (design,) = ConfoundAnalysis.compute(create_samples(), split).designs
    assert (design.classes, len(design.orders)) == (["c", "d"], 2)
    assert len(ConfoundAnalysis.compute(create_samples(), SplitConfig()).designs) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_on": "LR"}, "Use COLUMN=VALUE"),
        ({"test_on": "direction="}, "Use COLUMN=VALUE"),
        ({"train_on": "Subject=s1"}, "cannot name subjects"),
        ({"train_on": "site=a"}, "has only the columns"),
        ({"test_on": "direction=RL,AP"}, "has the values LR, RL"),
        ({"train_on": "task=first"}, "class c, d, e, f would be tested but not trained on"),
        ({"train_on": "label=a", "test_on": "label=a"}, "training has 1 class"),
        ({"test_on": "direction=RL", "test": 0}, "Omit one of them"),
        ({"held_out_order": 2}, "Use 0 or 1"),
        ({"held_out_order": 0, "train_on": "task=fixed", "test_on": "task=fixed"}, "no task of"),
    ],
)
def test_invalid_selection_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        compute_splits(create_samples(), **options)
