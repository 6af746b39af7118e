"""Each route by which a measurement reaches the `label` column."""

import numpy as np
import pandas as pd
import pytest
from support import pipelines
from support.pipelines import generate_series, load_source

from brain_decoding.core.targets import parse_measurements
from brain_decoding.errors import InputError
from brain_decoding.readers.manifest import is_predictions_file
from brain_decoding.storage.tables import write_table

VALUES = [1.5, 15, -15, -1.5, 0.15, 150, 0, 15, 1e-5]
SUBJECTS = [f"sub-{index}" for index in range(len(VALUES))]


def assert_measurements(samples, expected):
    assert samples.is_regression
    assert parse_measurements(samples.labels) == pytest.approx(expected, nan_ok=True)
    assert list(samples.labels == "") == list(np.isnan(expected))


@pytest.fixture
def scans(tmp_path):
    """The manifest, without labels, of one scan per element of `VALUES`."""
    for subject in SUBJECTS:
        np.save(tmp_path / f"{subject}.npy", generate_series(subject))
    return pd.DataFrame({"path": [f"{name}.npy" for name in SUBJECTS], "subject": SUBJECTS})


@pytest.mark.parametrize("column", ["label", "score"])
@pytest.mark.parametrize(
    "options",
    [{"na_rep": "NA"}, {"sep": ";", "decimal": ","}, {"float_format": "%.5f"}, None],
    ids=["R", "decimal comma", "fixed decimals", "Excel"],
)
def test_manifest_keeps_measurements_and_missing_values(tmp_path, scans, column, options, caplog):
    table = scans.assign(**{column: [*VALUES[:-2], np.nan, -9999]})
    if options is None:
        table.to_excel(path := tmp_path / "scans.xlsx", index=False)
    else:
        table.to_csv(path := tmp_path / "scans.csv", index=False, **options)
    samples = load_source(path, label=None if column == "label" else column)
    assert_measurements(samples, [*VALUES[:-2], np.nan, np.nan])
    assert "class" not in caplog.text


def test_spellings_of_a_whole_number_are_one_label(tmp_path, scans):
    scans.assign(label=["1", "1.0", "2,00"] * 2 + ["2"] * 3).to_csv(tmp_path / "m.csv", index=False)
    assert list(load_source(tmp_path / "m.csv").labels) == ["1", "1", "2,00"] * 2 + ["2,00"] * 3


def test_replaced_labels_stay_as_covariates(tmp_path, scans):
    diagnoses, ages = ["autism", "control", "control"] * 3, np.arange(9) + 10.5
    scans.assign(label=diagnoses, age=ages, score=VALUES).to_csv(tmp_path / "a.csv", index=False)
    samples = load_source(tmp_path / "a.csv", label="age")
    assert_measurements(samples, ages)
    assert list(samples.metadata) == ["path", "subject", "label", "original_label", "score"]
    write_table(tmp_path / "exported.csv", samples.metadata)
    samples = load_source(tmp_path / "exported.csv", label="score")
    assert_measurements(samples, VALUES)
    assert list(samples.get_column("original_label")) == diagnoses
    assert list(samples.get_column("original_label_2").astype(float)) == list(ages)


@pytest.mark.parametrize("is_participants_table", [False, True])
def test_escaped_negative_number_is_restored(tmp_path, scans, is_participants_table):
    cells = [str(value).replace(".", ",") for value in VALUES]
    write_table(tmp_path / "escaped.csv", scans.assign(score=cells))
    assert "'-1,5" in (tmp_path / "escaped.csv").read_text()
    if is_participants_table:
        options = {"label": "score", "participants": str(tmp_path / "escaped.csv")}
        assert_measurements(load_source(tmp_path / "{subject}.npy", **options), VALUES)
    else:
        assert_measurements(load_source(tmp_path / "escaped.csv", label="score"), VALUES)


def test_participants_column_labels_each_run(tmp_path):
    root = pipelines.write_xcpd(tmp_path, [(subject, "rest") for subject in SUBJECTS[:4]])
    rows = list(zip(SUBJECTS, ["1.5", "-15", "n/a", "15"], strict=False))
    pipelines.write_tsv(root / "participants.tsv", rows, ["participant_id", "Age"])
    assert_measurements(load_source(root, label="age"), np.repeat([1.5, -15, np.nan, 15], 2))


def test_abide_column_replaces_the_diagnosis(tmp_path):
    [path] = pipelines.write_abide(tmp_path).glob("*.csv")
    table = pd.read_csv(path).iloc[:5].assign(FIQ=[90, 103.5, -9999, np.nan, 88])
    table.to_csv(path, index=False, float_format="%.2f")
    samples = load_source(tmp_path, label="FIQ")
    assert_measurements(samples, [103.5, np.nan, np.nan, 88])
    assert list(samples.get_column("DX_GROUP")) == list("1212")


def test_adhd200_score_has_missing_and_unreleased_values(tmp_path):
    for path in pipelines.write_adhd200(tmp_path, [0, 1] * 3).glob("*/*.csv"):
        cells = ["40.5", "-999", "N/A"] if "KKI" in path.name else ["pending", "1", "73"]
        pd.read_csv(path).assign(**{"ADHD Index": cells}).to_csv(path, index=False)
    samples = load_source(tmp_path, label="ADHD Index", denoising="filtered")
    order = samples.get_column("subject").argsort()
    assert list(samples.labels[order]) == ["40.5", "", "", "1", "", "73"]


def test_pattern_field_may_be_a_measurement(tmp_path):
    for subject, value in zip(SUBJECTS, VALUES, strict=True):
        np.save(tmp_path / f"{subject}_{value}.npy", generate_series(subject))
    assert_measurements(load_source(tmp_path / "{subject}_{label}.npy"), VALUES)


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
@pytest.mark.parametrize("column", ["label", "Pain Rating"])
def test_table_of_maps_keeps_the_measurement_out_of_its_features(tmp_path, column, options):
    features = generate_series(0, len(VALUES))
    table = pd.DataFrame(features).add_prefix("area_").assign(subject=SUBJECTS, label="heat")
    table.assign(**{column: VALUES}).to_csv(tmp_path / "maps.csv", index=False, **options)
    samples = load_source(tmp_path / "maps.csv", "activation", label=column)
    assert_measurements(samples, VALUES)
    assert samples.values == pytest.approx(features)


def write_rated_runs(directory, onsets, duration, *ratings):
    """Write one run per sequence of `ratings`, and return their manifest."""
    rows = []
    for run, values in enumerate(ratings):
        np.save(directory / f"{run}.npy", generate_series(run, int(onsets[-1]) + 40))
        events = {"onset": onsets, "duration": duration, "trial_type": "heat", "rating": values}
        pd.DataFrame(events).to_csv(directory / f"{run}.tsv", sep="\t", index=False, na_rep="n/a")
        rows.append({"path": f"{run}.npy", "subject": "a", "events_file": f"{run}.tsv"})
    pd.DataFrame(rows).assign(repetition_time=1).to_csv(directory / "scans.csv", index=False)
    return directory / "scans.csv"


@pytest.mark.parametrize(
    ("kind", "spacing", "duration"), [("series", 24, 12), ("activation", 5, 1)]
)
def test_events_column_labels_each_block_or_trial(tmp_path, kind, spacing, duration):
    # pandas writes the first run's ratings as 3 and the second's as 3.0.
    ratings = [3, 3, -15, 15, 0, 7], [3, np.nan, 1.5, -1.5, 0, 15]
    onsets = 10 + spacing * np.arange(6)
    samples = load_source(write_rated_runs(tmp_path, onsets, duration, *ratings), label="rating")
    assert samples.kind == kind
    assert_measurements(samples, [3, 3, -15, 15, 0, 7, 3, 1.5, -1.5, 0, 15])
    starts = samples.get_column("start" if kind == "series" else "onset").astype(int)
    assert list(starts - 5 * (kind == "series")) == [*onsets, *np.delete(onsets, 1)]


def test_rated_trials_are_not_blocks_because_most_are_far_apart(tmp_path, caplog):
    onsets = np.cumsum([10, 12, 12, 12, 7] * 4)
    manifest = write_rated_runs(tmp_path, onsets, 5, ratings := np.arange(20) / 4)
    samples = load_source(manifest, label="rating")
    assert samples.kind == "activation"
    assert_measurements(samples, ratings)
    write_rated_runs(tmp_path, onsets, [1, 1] + [5] * 18, ratings)
    assert len(load_source(manifest, label="rating", trials=False)) == 18
    assert "under half of their frames: 2\n" in caplog.text


def test_selected_class_with_two_spellings_is_rejected(tmp_path):
    manifest = write_rated_runs(tmp_path, [10, 40], 12, [1, 2], [1.0, 2.0])
    with pytest.raises(InputError, match=r"'1\.0', and 0\.tsv has '1'"):
        load_source(manifest, label="rating", classes="1,2")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("path,label,predicted,predicted_low,predicted_high", True),
        ("path\tpredicted\tpredicted_low\tpredicted_high", True),
        ("path,label,predicted,p_face,p_house", True),
        ("path,label,predicted,age", False),
    ],
)
def test_predictions_are_told_from_manifests(tmp_path, header, expected):
    (tmp_path / "table.csv").write_text(f"{header}\n")
    assert is_predictions_file(tmp_path / "table.csv") == expected
