"""Alignment of new scans with the data state that a checkpoint stores."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from nilearn.connectome import ConnectivityMeasure
from support import pipelines
from support.commands import predict_probabilities, read_checkpoint, run_command
from support.files import read_probabilities, read_table, write_neurograph
from support.pipelines import REGION_NAMES, generate_series, load_source

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.inference.alignment import align_samples
from brain_decoding.readers.options import ReadOptions

RUNS = [(f"sub-{index:02d}", task) for index in range(6) for task in pipelines.TASKS]
FORMAT_1_FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
CHECKPOINT = "checkpoints/linear/version_0/best.ckpt"
FIT_OPTIONS = "--config=linear", "--data.source=fmriprep", "--data.read.atlas=atlas.dlabel.nii"
FIT_OPTIONS += "--data.read.participants=people.tsv", "--data.read.label=group"


@pytest.fixture(scope="module")
def run_root(tmp_path_factory):
    """The working directory of a run on fMRIPrep outputs, started with relative paths."""
    root = tmp_path_factory.mktemp("fmriprep_run")
    pipelines.write_fmriprep(root / "fmriprep", RUNS, spaces=())
    pipelines.write_dlabel(root / "atlas.dlabel.nii")
    groups = [(f"sub-{index:02d}", "ab"[index % 2]) for index in range(6)]
    pipelines.write_tsv(root / "people.tsv", groups, ["participant_id", "group"])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        run_command("fit", *FIT_OPTIONS)
    return root


@pytest.fixture
def checkpoint_path(run_root, working_directory):
    """A copy of the checkpoint, without its run.json."""
    return Path(shutil.copy(run_root / CHECKPOINT, "model.ckpt"))


@pytest.fixture
def state(checkpoint_path):
    return load_checkpoint(checkpoint_path).load_data_state()


def replace_space(state, **changes):
    return replace(state, space=replace(state.space, **changes))


def test_run_finds_its_atlas_and_participants_from_another_directory(run_root, state, monkeypatch):
    assert (state.space.names, state.repetition_time) == (REGION_NAMES, 0.72)
    read_options = load_checkpoint(run_root / CHECKPOINT).description.config.data.read
    assert Path(read_options.atlas) == run_root / "atlas.dlabel.nii"
    run_command("test", "--ckpt_path", run_root / CHECKPOINT, "--output=out.csv")
    expected = read_probabilities(run_root / "logs/linear/version_0/predictions.csv")
    np.testing.assert_allclose(read_probabilities("out.csv"), expected, atol=1e-6)
    monkeypatch.chdir(shutil.copytree(run_root, "moved"))
    run_command("fit", *FIT_OPTIONS, "--ckpt_path=last")


def test_new_source_is_not_labelled_from_the_training_participants_table(
    working_directory, checkpoint_path
):
    predict_probabilities(
        checkpoint_path,
        pipelines.write_xcpd(
            working_directory / "other", RUNS[:1], values=lambda run: generate_series(run, 60)
        ),
    )
    assert "label" not in read_table("out.csv")
    assert not Path("metrics.json").exists()


def test_prediction_is_independent_of_batch_and_file_format(run_root, working_directory):
    checkpoint_path = run_root / CHECKPOINT
    in_batch = predict_probabilities(checkpoint_path, run_root / "fmriprep")[:1]
    image = run_root / "fmriprep" / read_table("out.csv")["path"][0]
    np.testing.assert_allclose(predict_probabilities(checkpoint_path, image), in_batch, atol=1e-6)
    values = load_source(image, atlas=str(run_root / "atlas.dlabel.nii")).get_values(0)
    pipelines.write_ptseries(Path("x.ptseries.nii"), values[:, ::-1], REGION_NAMES[::-1], 0.72)
    np.testing.assert_allclose(
        predict_probabilities(checkpoint_path, "x.ptseries.nii"), in_batch, atol=1e-6
    )


def test_parcellated_scan_is_predicted_without_the_training_atlas(checkpoint_path):
    pipelines.write_ptseries(Path("x.ptseries.nii"), generate_series(0, 60), repetition_time=0.72)
    expected = predict_probabilities(checkpoint_path, "x.ptseries.nii")
    saved = read_checkpoint(checkpoint_path)
    saved["brain_decoding"]["settings"]["data"]["read"]["atlas"] = "/missing/atlas.dlabel.nii"
    torch.save(saved, checkpoint_path)
    np.testing.assert_array_equal(
        predict_probabilities(checkpoint_path, "x.ptseries.nii"), expected
    )


def test_different_repetition_time_is_resampled_and_noted(checkpoint_path):
    rng = np.random.default_rng(0)
    frequencies, phases = rng.uniform(0.03, 0.2, (8, 1, 1)), rng.uniform(0, 7, (8, 1, 6))
    for name, repetition_time, frame_count in (("original", 0.72, 101), ("fast", 0.24, 301)):
        times = np.arange(frame_count)[:, None] * repetition_time
        values = np.sin(2 * np.pi * frequencies * times + phases).sum(axis=0)
        pipelines.write_ptseries(
            Path(f"scans/{name}.ptseries.nii"), values, repetition_time=repetition_time
        )
    fast, original = predict_probabilities(checkpoint_path, "scans")
    np.testing.assert_allclose(fast, original, atol=0.005)
    notes = list(read_table("out.csv")["prediction_note"])
    assert notes == ["resampled from 0.24 s to 0.72 s per frame", ""]


@pytest.mark.parametrize(
    "features", [FeatureConfig(statistics="paper"), FeatureConfig(spectrum=True)]
)
def test_long_repetition_time_is_refused_only_with_temporal_features(
    checkpoint_path, state, features
):
    samples = load_source(
        pipelines.write_ptseries(Path("x.ptseries.nii"), generate_series(0), repetition_time=2.16)
    )
    assert align_samples(samples, state, checkpoint_path).lengths == 118
    temporal_state = replace(state, pipeline=FeaturePipeline(features, "series"))
    with pytest.raises(InputError, match=r"2\.16 s.*0\.72 s.*cannot restore"):
        align_samples(samples, temporal_state, checkpoint_path)


def test_empty_first_column_is_a_region_if_the_model_expects_it(checkpoint_path):
    values = np.where(np.arange(6) == 0, np.nan, generate_series(0, 60))
    pipelines.write_tsv(Path("bare.tsv"), values, header=False, na_rep="")
    pipelines.write_tsv(Path("named.tsv"), values, REGION_NAMES)
    np.testing.assert_array_equal(
        predict_probabilities(checkpoint_path, "bare.tsv"),
        predict_probabilities(checkpoint_path, "named.tsv"),
    )


def test_different_atlas_with_equal_region_count_is_refused(checkpoint_path, state):
    path = pipelines.write_tsv(Path("sub-1_seg-Gordon_timeseries.tsv"), generate_series(0))
    unnamed_state = replace(replace_space(state, names=None, atlas="Glasser"), repetition_time=None)
    with pytest.raises(InputError, match=r"Gordon.*Glasser.*match_regions"):
        align_samples(load_source(path), unnamed_state, checkpoint_path)
    assert (
        align_samples(
            load_source(path, match_regions=False), unnamed_state, checkpoint_path
        ).space.size
        == 6
    )


@pytest.mark.parametrize("name", ["x.tsv", "sub-1_seg-A_timeseries.tsv"])
def test_model_with_consecutive_region_ids_refuses_other_ids(checkpoint_path, state, name):
    consecutive = load_source(pipelines.write_tsv(Path(name), generate_series(0), list("123456")))
    numbered_state = replace_space(
        state, names=consecutive.space.names, atlas=consecutive.space.atlas
    )
    nonconsecutive = load_source(
        pipelines.write_tsv(Path("nonconsecutive.tsv"), generate_series(0), list("134567"))
    )
    with pytest.raises(InputError, match="has 7, and lacks 2"):
        align_samples(nonconsecutive, numbered_state, checkpoint_path)
    assert (
        align_samples(
            load_source(pipelines.write_tsv(Path("named.tsv"), generate_series(0), REGION_NAMES)),
            numbered_state,
            checkpoint_path,
        ).space.size
        == 6
    )
    assert (
        align_samples(consecutive, replace_space(state, atlas=None), checkpoint_path).space.size
        == 6
    )
    assert (
        align_samples(
            consecutive, replace_space(numbered_state, names=None), checkpoint_path
        ).space.names
        is None
    )


def test_schaefer_7_and_17_network_orders_are_distinguished(
    real_data_directory, checkpoint_path, state
):
    path_17, path_7 = sorted((real_data_directory / "formats/atlases").glob("*.csv"))
    np.save("x.npy", generate_series(0, 20, 400))
    names = load_source("x.npy", region_names=str(path_17)).space.names
    assert names[0] == "17Networks_LH_VisCent_ExStr_1"
    with pytest.raises(InputError, match="not the expected ones"):
        align_samples(
            load_source("x.npy", region_names=str(path_7)),
            replace_space(state, size=400, names=names),
            checkpoint_path,
        )


def test_neurograph_model_defines_its_measure_and_region_order(working_directory):
    write_neurograph("HCPTask.pt", list(range(7)) * 4)
    state, values = BrainDataModule("HCPTask.pt").state, generate_series(0)
    np.save("x.npy", values)
    estimator = ConnectivityMeasure(kind="correlation")
    [expected] = estimator.fit_transform([(values - values.mean(0)) / values.std(0)])
    aligned = align_samples(load_source("x.npy"), state, Path("model"))
    np.testing.assert_allclose(aligned.get_values(0), expected - np.eye(6), atol=1e-5)
    pipelines.write_tsv(Path("x.tsv"), values, [f"7Networks_{name}" for name in REGION_NAMES])
    with pytest.raises(InputError, match="17Networks"):
        align_samples(load_source("x.tsv"), state, Path("model"))


def test_connectivity_model_requires_a_matching_measure(working_directory):
    for subject, task in RUNS:
        np.save(
            pipelines.create_parent(working_directory / subject / f"{task}.npy"),
            np.corrcoef(generate_series((subject, task)).T),
        )
    source = "{subject}/{label}.npy"
    state, checkpoint_path = BrainDataModule(source, "connectivity").state, Path("model")
    np.save("x.npy", generate_series(RUNS[0]))
    with pytest.raises(InputError, match=r"`data\.read\.measure` pearson or"):
        align_samples(load_source("x.npy"), state, checkpoint_path)
    expected = load_source("sub-00/nback.npy", "connectivity").get_values(0)
    aligned = align_samples(load_source("x.npy", measure="pearson"), state, checkpoint_path)
    np.testing.assert_allclose(aligned.get_values(0), expected, atol=1e-6)
    pearson_state = BrainDataModule(source, "connectivity", ReadOptions(measure="pearson")).state
    np.testing.assert_array_equal(
        align_samples(load_source("x.npy"), pearson_state, checkpoint_path).get_values(0),
        aligned.get_values(0),
    )
    with pytest.raises(InputError, match="trained on pearson"):
        align_samples(load_source("x.npy", measure="ledoit_wolf"), pearson_state, checkpoint_path)


def test_run_of_release_0_1_0_ignores_later_read_options(working_directory, get_error_message):
    """Its settings lack the later options, and it did not censor frames."""
    shutil.copytree(FORMAT_1_FIXTURES, working_directory, dirs_exist_ok=True)
    first_options = {"layout": "frames_by_regions", "header": None, "fisher_z": False}
    for path in Path("checkpoints/linear").rglob("*.*"):
        saved = json.loads(path.read_text()) if path.suffix == ".json" else read_checkpoint(path)
        data = saved.get("brain_decoding", saved)["settings"]["data"]
        data |= {"read": first_options, "source": str(working_directory / "data/scans.csv")}
        if path.suffix == ".json":
            path.write_text(json.dumps(saved))
            continue
        for key in ("repetition_time", "atlas", "measure"):
            del saved["BrainDataModule"][key]
        torch.save(saved, path)

    expected = read_probabilities("logs/linear/version_0/predictions.csv")
    run_command("test", "--ckpt_path=checkpoints/linear", "--output=out.csv")
    np.testing.assert_allclose(read_probabilities("out.csv"), expected, atol=1e-5)
    assert not load_checkpoint(Path(CHECKPOINT)).description.config.data.read.censor
    run_command("fit", "--ckpt_path=checkpoints/linear")
    message = get_error_message("fit", "--ckpt_path=checkpoints/linear", "--data.read.low_pass=0.1")
    assert "(was None)" in message
