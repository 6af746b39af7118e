"""Block orders, on simulated designs."""

import numpy as np
import pandas as pd
import pytest

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.evaluation.block_order import analyze_block_orders
from brain_decoding.reports.block_order import describe_orders, iter_order_warnings
from brain_decoding.splitting.config import SplitConfig


def create_samples(sequences, runs_per_subject=2, windows_per_block=1):
    """Create one run per sequence, with a block per letter; "-" is a missing block."""
    rng, rows, length = np.random.default_rng(0), [], 12 // windows_per_block
    for run, sequence in enumerate(sequences):
        for index, label in enumerate(sequence):
            onset = 20 * index + rng.integers(3)
            starts = range(onset, onset + 12, length) if label != "-" else ()
            rows += [(run, s, s + length, f"s{run // runs_per_subject}", label) for s in starts]
    table = pd.DataFrame(rows, columns=["run", "start", "stop", "subject", "label"])
    table = table.sample(frac=1, random_state=0, ignore_index=True)
    runs = [Run(20 * len(sequence), repetition_time=2.0) for sequence in sequences]
    values = rng.random((sum(run.length for run in runs), 2), np.float32)
    fields = {"source": DataSource("test"), "kind": "series", "space": FeatureSpace(2)}
    views, metadata = table[["run", "start", "stop"]].to_numpy(), table[["subject", "label"]]
    return SampleSet.from_runs(runs, values, views, metadata=metadata, **fields)


def analyze_sequences(sequences, **options):
    return analyze_block_orders(create_samples(sequences, **options), SplitConfig())


def shuffle_blocks(blocks, run_count):
    rng = np.random.default_rng(0)
    return ["".join(rng.permutation(list(blocks))) for _ in range(run_count)]


def test_two_orders_are_recovered_despite_missing_blocks():
    # The first two incomplete runs have the same sequence, abba, but different orders.
    sequences = ["aabbab", "ababba"] * 40 + ["-abba-", "ab-b-a", "aab---", "-babba"]
    samples = create_samples(sequences)
    (design,) = analyze_block_orders(samples, SplitConfig())
    assert ["".join(order.labels) for order in design.orders] == ["aabbab", "ababba"]
    for parity, order in enumerate(design.orders):
        expected = np.flatnonzero(samples.views[:, 0] % 2 == parity)
        assert sorted(order.sample_indices) == expected.tolist()
    assert "2 orders in 84 runs; order predicts the label" in describe_orders(design)
    assert "may not transfer" in next(iter_order_warnings([design]))


@pytest.mark.parametrize("windows_per_block", [1, 3])
def test_one_order_is_inseparable_from_position(windows_per_block):
    sequences = ["abcdef"[:index] + "-" + "abcdef"[index + 1 :] for index in range(6)] * 2
    (design,) = analyze_sequences(sequences, windows_per_block=windows_per_block)
    assert [(order.run_count, len(order.labels)) for order in design.orders] == [(12, 5)]
    assert "all 12 runs have one order" in next(iter_order_warnings([design]))


def test_preceding_condition_is_detected_where_position_is_balanced():
    (design,) = analyze_sequences(["abcd", "bcda", "cdab", "dabc"] * 10, runs_per_subject=4)
    position, preceding = design.confounds
    assert (position.predicts_label, preceding.predicts_label) == (False, True)
    # Three of four blocks follow a known class, and the first is guessed.
    assert preceding.score.value == pytest.approx(3 / 4 + 1 / 16)
    assert preceding.chance == pytest.approx(3 / 4 / 3 + 1 / 16)  # one of the three other classes


@pytest.mark.parametrize("blocks", ["ab", "abc", "aabb", "abcdefgh"])
def test_orders_randomized_per_run_are_no_confound(blocks):
    sequences = shuffle_blocks(blocks, 200)
    (design,) = analyze_sequences(sequences)
    assert len(design.orders) == len(set(sequences))
    assert design.is_randomized == (len(blocks) == 8)
    assert "order does not predict the label" in describe_orders(design)
    assert not list(iter_order_warnings([design]))


def test_few_random_orders_give_no_warning():
    orders = np.reshape(shuffle_blocks("abcdefgh", 12 * 40), (40, 12))
    designs = [analyze_sequences(sequences, runs_per_subject=1)[0] for sequences in orders]
    assert not list(iter_order_warnings(designs))


def test_fixed_positions_in_randomized_design_are_detected():
    (design,) = analyze_sequences([f"x{blocks}y" for blocks in shuffle_blocks("abcde", 40)])
    assert "(randomised); order predicts the label" in describe_orders(design)


def test_tasks_that_share_a_baseline_are_analyzed_separately():
    fixed, randomized = analyze_sequences(["xaxb"] * 20 + shuffle_blocks("xcdefg", 40))
    assert (fixed.classes, len(fixed.orders)) == (["a", "b", "x"], 1)
    assert [confound.predicts_label for confound in randomized.confounds] == [False, False]


def test_runs_of_one_class_have_no_order_and_one_subject_has_no_verdict():
    assert not analyze_sequences(["aa", "bb"] * 6)
    (design,) = analyze_sequences(["abc", "cba"] * 3, runs_per_subject=6)
    assert "2 orders in 6 runs; too few groups" in describe_orders(design)


def test_group_column_defines_the_held_out_units():
    samples = create_samples(["abc"] * 24)
    samples = samples.with_columns(site=(samples.views[:, 0] // 12).astype(str))
    for group, expected in ((None, True), ("site", None)):
        (design,) = analyze_block_orders(samples, SplitConfig(group=group))
        assert design.confounds[0].predicts_label is expected
