"""`explain` through the command line."""

import json
from functools import partial

import nibabel
import numpy as np
import pandas as pd
import pytest
from support.commands import run_command
from support.files import write_dataset


def test_transformer_run_writes_tables_figures_and_maps(trained_directory, working_directory):
    names = [f"region {letter}" for letter in "abcdefgh"]
    table = pd.DataFrame({"name": names, "network": ["=1+1", "<b>$x^$"] * 4})
    table[::-1].to_csv("regions.csv", index=False)
    labels = np.arange(1, 9, dtype=np.int16).reshape(2, 2, 2)
    affine = nibabel.affines.from_matvec(40 * np.eye(3), [-20, -40, 0])
    nibabel.save(nibabel.Nifti1Image(labels, affine), "atlas.nii")
    options = ["--ckpt_path", trained_directory / "checkpoints/gcjepa", "--output=out"]
    run_command("explain", *options, "--regions=regions.csv", "--atlas=atlas.nii")

    regions = pd.read_csv("out/tables/regions.csv")
    assert regions["region"].tolist() == names
    assert regions["network"][0] == "'=1+1"
    voxels = nibabel.load("out/maps/importance_2_task_2.nii.gz").get_fdata()
    np.testing.assert_allclose(voxels.ravel(), regions["importance_task_2"], rtol=1e-5)
    assert len(pd.read_csv("out/tables/connections.csv")) == 8 * 7 / 2
    attention = pd.read_csv("out/tables/attention.csv")
    np.testing.assert_allclose(attention.groupby("from_region")["layer_2"].mean(), 1, rtol=1e-4)
    metrics = json.loads((trained_directory / "logs/gcjepa/version_0/metrics.json").read_text())
    alphas = [metrics["training"][f"alpha/layer_{layer}"] for layer in (1, 2)]
    np.testing.assert_allclose(pd.read_csv("out/tables/graph_term.csv")["alpha"], alphas)
    marker = json.loads((working_directory / "out/explanation.json").read_text())
    assert marker["scans"] == metrics["scans"]
    written = {
        str(path.relative_to(working_directory / "out"))
        for path in (working_directory / "out").rglob("*.*")
    }
    assert written == {*marker["files"], "explanation.json"}
    assert "figures/connectome_3_task_3.png" in written
    assert "<b>" not in (working_directory / "out/report.html").read_text()


def test_crossval_directory_reports_stability_between_folds(working_directory, get_error_message):
    options = ["--data.simulation.subjects=9", "--data.simulation.tasks=2", "--data.split.folds=3"]
    options += ["--data.simulation.regions=8", "--data.simulation.signal=3", "--workers=1"]
    run_command("crossval", "--config=recommended", *options, "--baselines=false", "--output=cv")
    before = (working_directory / "cv/report.html").read_bytes()
    assert "not this command's output" in get_error_message(
        "explain", "--ckpt_path=cv", "--output=cv"
    )
    assert (working_directory / "cv/report.html").read_bytes() == before
    assert "'recommended'" in get_error_message(
        "explain", "--ckpt_path=cv", "--output=o", "--condition=x"
    )
    assert "Name one fold's checkpoint" in get_error_message("predict", "--ckpt_path=cv")

    (working_directory / "out/tables").mkdir(parents=True)
    (working_directory / "out/tables/attention.csv").write_text("of an earlier model")
    (working_directory / "out/tables/user.csv").write_text("kept")
    (working_directory / "out/explanation.json").write_text('{"files": ["tables/attention.csv"]}')
    run_command("explain", "--ckpt_path=cv", "--output=out")
    assert not (working_directory / "out/tables/attention.csv").exists()
    assert (working_directory / "out/tables/user.csv").read_text() == "kept"

    marker = json.loads((working_directory / "out/explanation.json").read_text())
    assert (marker["scans"], len(marker["checkpoints"])) == (18, 3)
    assert "The data are simulated." in marker["cautions"]
    folds = pd.read_csv("out/tables/regions_by_fold.csv")
    folds = folds.pivot(index="region", columns="fold", values="importance_task_1")
    regions = pd.read_csv("out/tables/regions.csv")
    np.testing.assert_allclose(regions["importance_task_1"], folds.mean(axis=1), rtol=1e-4)
    correlation = folds.corr().to_numpy()[np.triu_indices(3, 1)].mean()
    assert pd.read_csv("out/tables/stability.csv")["regions"][0] == pytest.approx(correlation, 1e-3)
    assert set(regions["data"]) == {"simulated"}
    assert pd.read_csv("out/tables/frequencies.csv")["frequency_hz"].max() == pytest.approx(
        0.3 / 0.72, 0.01
    )


def test_constant_regions_do_not_inflate_stability(working_directory):
    stability = []
    for name, constant_count in {"original": 0, "padded": 3}.items():
        add_constant_regions = partial(np.pad, pad_width=((0, 0), (0, constant_count)))
        source = write_dataset(
            working_directory / name, transform=add_constant_regions, subjects=20
        )
        run_command("fit", "--config=linear", "--name", name, "--data.source", source)
        run_command("explain", f"--ckpt_path=checkpoints/{name}", f"--output={name}/out")
        stability.append(
            pd.read_csv(f"{name}/out/tables/stability.csv")[["regions", "connections"]]
        )
    np.testing.assert_allclose(*stability, atol=0.05)  # the two fits differ a little


def test_training_subjects_and_single_class_are_refused(
    trained_directory, working_directory, get_error_message
):
    split = pd.read_csv(trained_directory / "logs/gcjepa/version_0/split.csv", dtype=str)
    split["path"] = [trained_directory / "data" / path for path in split["path"]]
    split[split["split"] == "train"].drop(columns="split").to_csv("seen.csv", index=False)
    options = ["--ckpt_path", trained_directory / "checkpoints/gcjepa", "--output=out"]
    assert "trained on all of these" in get_error_message(
        "explain", *options, "--data.source=seen.csv"
    )
    one_class = write_dataset(
        working_directory / "new", suffix=".tsv", prefix="new", tasks=1, seed=5
    )
    assert "fewer than two classes" in get_error_message(
        "explain", *options, "--data.source", one_class
    )
    assert not (working_directory / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Pass --output"),
        (["--output=user"], "report.html exists"),
        (["--output=user/report.html"], "is a file"),
        (["--output=out", "--steps=0"], "--steps is 0"),
        (["--output=out", "--axes=RAI"], "axes"),
        (["--output=out", "--regions=none.csv"], "no such file"),
        (["--output=out", "--atlas=user/report.html"], "NIfTI label image"),
        (["--output=out", "--condition=linear"], "--condition"),
    ],
)
def test_invalid_option_gives_one_message(
    trained_directory, working_directory, get_error_message, options, message
):
    (working_directory / "user").mkdir()
    (working_directory / "user/report.html").write_text("user")
    assert message in get_error_message(
        "explain", "--ckpt_path", trained_directory / "checkpoints/gcjepa", *options
    )


def test_removing_top_regions_lowers_accuracy_on_real_data(real_data_directory, working_directory):
    source = f"--data.source={real_data_directory / 'hcp' / 'scans.csv'}"
    run_command("crossval", "--config=recommended", source, "--baselines=false", "--output=cv")
    run_command("explain", "--ckpt_path=cv", "--output=out")
    removal = pd.read_csv("out/tables/removal.csv")[1:]
    assert (removal["difference"] < 0).all()
    assert (removal["difference_high"] < 0).any()
