import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import read_probabilities, read_table


def read_accuracy(name, version=0):
    return json.loads(Path(f"logs/{name}/version_{version}/metrics.json").read_text())["accuracy"]


def test_gcjepa_decodes_tasks_of_unseen_hcp_subjects(real_data_directory, working_directory):
    for seed in range(3):
        source = real_data_directory / "hcp/scans.csv"
        run_command("fit", "--config=gcjepa", "--data.source", source, "--seed_everything", seed)
    assert np.mean([read_accuracy("gcjepa", version) for version in range(3)]) >= 0.75


@pytest.mark.parametrize(("dataset", "min_accuracy"), [("hcp", 0.956), ("nimh", 0.92)])
def test_recommended_model_is_accurate_and_calibrated(
    real_data_directory, working_directory, dataset, min_accuracy
):
    options = "--config=recommended", "--output=cv", "--baselines=false", "--workers=1"
    run_command("crossval", *options, "--data.source", real_data_directory / dataset / "scans.csv")
    scores = read_table("cv/tables/scores.csv").iloc[0]
    assert float(scores["accuracy"]) >= min_accuracy
    assert float(scores["ece"]) <= 0.05


@pytest.mark.parametrize(
    ("options", "min_accuracy"),
    [
        ("betas/scans.csv --data.kind=activation", 0.85),
        (
            "haxby --data.read.mask=DATA/haxby/mask.nii.gz --data.read.events=true "
            "--data.split.within=subject",
            0.9,
        ),
    ],
)
def test_recommended_model_outperforms_the_baseline_on_activation(
    real_data_directory, working_directory, options, min_accuracy
):
    arguments = f"--data.source=DATA/{options}".split()
    arguments = [item.replace("DATA", str(real_data_directory)) for item in arguments]
    run_command("crossval", "--config=recommended", "--output=cv", "--workers=1", *arguments)
    model, baseline = read_table("cv/tables/scores.csv")["accuracy"].astype(float)
    assert model >= min_accuracy > baseline


@pytest.mark.parametrize(("dataset", "min_accuracy"), [("hcp", 2 / 7), ("nimh", 1.5 / 4)])
def test_gcn_learns_real_tasks(real_data_directory, working_directory, dataset, min_accuracy):
    source = real_data_directory / dataset / "scans.csv"
    run_command("fit", "--config=gcn", "--data.source", source, "--trainer.max_epochs=20")
    assert read_accuracy("gcn") >= min_accuracy


def test_fit_tolerates_constant_regions_of_abide(real_data_directory, working_directory):
    run_command(
        "fit",
        *TINY_FIT_OPTIONS["gcjepa"],
        "--data.source",
        real_data_directory / "abide/scans.csv",
        "--data.window_step=2",
    )
    assert np.isfinite(read_probabilities("logs/gcjepa/version_0/predictions.csv")).all()
    assert "site" in read_table("logs/gcjepa/version_0/predictions.csv")


@pytest.mark.parametrize("backend", ["native", "karateclub"])
@pytest.mark.parametrize("method", ["netmf", "randne", "node2vec", "walklets"])
@pytest.mark.parametrize("dataset", ["hcp", "nimh"])
def test_each_embedding_fits_tests_and_predicts_real_scans(
    real_data_directory, working_directory, dataset, method, backend
):
    if backend == "karateclub":
        pytest.importorskip("karateclub")
    table = read_table(real_data_directory / dataset / "scans.csv")
    table = table[table["subject"].isin(table["subject"].unique()[:3])]
    table = table.drop_duplicates(["subject", "label"])
    table.assign(path=f"{real_data_directory / dataset}/" + table["path"]).to_csv(
        "subset.csv", index=False
    )
    embedding = {"method": method, "backend": backend, "walk_length": 10, "walk_number": 1}
    options = [f"--data.features.embedding.{key}={value}" for key, value in embedding.items()]
    options += ["--data.cached_windows=1", "--data.window_step=9", "--trainer.max_epochs=1"]
    run_command("fit", "--config=gcn", "--data.source=subset.csv", *options)
    run_command("test", "--ckpt_path=checkpoints/gcn", "--output=test.csv")
    run_command(
        "predict", "--ckpt_path=checkpoints/gcn", "--data.source=subset.csv", "--output=all.csv"
    )
    is_test = read_table("all.csv")["subject"].isin(read_table("test.csv")["subject"])
    np.testing.assert_allclose(
        read_probabilities("all.csv")[is_test], read_probabilities("test.csv"), atol=1e-5
    )
