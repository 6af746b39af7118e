"""Discovery of pipeline directories, patterns and participants tables."""

import shutil

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import ConnectivityMeasure
from support import pipelines
from support.pipelines import REGION_NAMES, RUNS, generate_series, get_subject_labels, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers.folders.bids import find_bids


@pytest.fixture(scope="module")
def xcpd_directory(tmp_path_factory):
    return pipelines.write_xcpd(tmp_path_factory.mktemp("xcp_d"), atlases=("Gordon", "Glasser"))


def test_xcpd_excludes_concatenations_and_cifti_duplicates(xcpd_directory):
    samples = load_source(xcpd_directory, atlas="Gordon")
    assert get_subject_labels(samples) == [run for run in RUNS for _ in (1, 2)]
    expected = [generate_series((*run, number)) for run in RUNS for number in (1, 2)]
    np.testing.assert_array_equal(samples.values, np.vstack(expected))
    assert (samples.space.names, samples.repetition_time, samples.space.atlas) == (
        REGION_NAMES,
        2,
        "Gordon",
    )


def test_xcpd_matrix_node_column_is_dropped(xcpd_directory):
    samples = load_source(xcpd_directory, "connectivity", atlas="seg-glasser", tasks="nback")
    expected = np.corrcoef(generate_series((*RUNS[0], 1)).T) - np.eye(6)
    np.testing.assert_allclose(samples.get_values(0), expected, atol=1e-6)
    assert (len(samples), samples.measure) == (4, "pearson")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "2 atlases: choose `data.read.atlas` from Glasser, Gordon"),
        ({"atlas": "AAL"}, "has only Glasser, Gordon"),
        ({"atlas": "Gordon", "tasks": "rest,nbak"}, "no nbak, only nback, rest"),
        ({"atlas": "Gordon", "classes": "rest,nbak"}, "no sample has the label nbak"),
        ({"atlas": "Gordon", "label": "group"}, "`data.read.label` is group"),
    ],
)
def test_ambiguous_or_unknown_option_error_lists_choices(xcpd_directory, options, message):
    with pytest.raises(InputError, match=message):
        load_source(xcpd_directory, **options)


@pytest.mark.parametrize("mode", ["abcd", "linc"])
def test_xcpd_outliers_are_dropped_once_and_uncovered_parcels_are_zero(tmp_path, mode):
    values, outliers = generate_series(0), np.isin(np.arange(40), [3, 4, 30])
    values[:, 1] = np.nan
    stem = tmp_path / "sub-01/func/sub-01_task-rest"
    stored_values = values if mode == "abcd" else values[~outliers]
    scan = pipelines.write_tsv(
        tmp_path / f"{stem}_atlas-A_stat-mean_timeseries.tsv", stored_values, REGION_NAMES
    )
    pipelines.write_tsv(tmp_path / f"{stem}_outliers.tsv", outliers * 1, ["framewise_displacement"])
    for source in (tmp_path, scan):
        np.testing.assert_array_equal(load_source(source).values, np.nan_to_num(values[~outliers]))
    assert load_source(scan, censor=False).lengths == len(stored_values)


@pytest.mark.parametrize("mode", ["abcd", "linc"])
def test_max_displacement_censors_xcpd_series_without_changing_values(tmp_path, mode):
    values, outliers = generate_series(0), np.isin(np.arange(40), [3, 4, 30])
    stem, stored_values = "sub-01_task-rest", values if mode == "abcd" else values[~outliers]
    pipelines.write_tsv(
        tmp_path / f"{stem}_atlas-A_stat-mean_timeseries.tsv", stored_values, REGION_NAMES
    )
    pipelines.write_tsv(tmp_path / f"{stem}_outliers.tsv", outliers * 1, ["framewise_displacement"])
    pipelines.write_confounds(tmp_path / f"{stem}_motion.tsv", 40)
    expected = np.delete(values, [3, 4, 20, 30], axis=0)
    np.testing.assert_array_equal(load_source(tmp_path, max_displacement=0.5).values, expected)


def test_fmriprep_dtseries_requires_confounds(tmp_path):
    root = pipelines.write_fmriprep(tmp_path / "fmriprep", RUNS[:2], spaces=())
    next(root.rglob("*confounds_timeseries.tsv")).unlink()
    atlas = str(pipelines.write_dlabel(tmp_path / "atlas.dlabel.nii"))
    with pytest.raises(InputError, match="found no confounds"):
        load_source(root, atlas=atlas)
    assert len(load_source(root, atlas=atlas, confounds="none")) == 2


def test_giga_connectome_header_and_sampling_frequency_are_parsed(tmp_path):
    stem = "sub-1/ses-a/func/sub-1_ses-a_task-stop_run-01"
    pipelines.write_tsv(
        tmp_path / f"{stem}_seg-S100_desc-denoiseSimple_timeseries.tsv", generate_series(0)
    )
    pipelines.write_json(
        tmp_path / f"{stem}_desc-denoiseSimple_timeseries.json", SamplingFrequency=0.5
    )
    relmat = f"{stem}_seg-S100_meas-PearsonCorrelation_desc-denoiseSimple_relmat.tsv"
    pipelines.write_tsv(tmp_path / relmat, np.corrcoef(generate_series(0).T))
    samples = load_source(tmp_path)
    np.testing.assert_array_equal(samples.values, generate_series(0))
    assert (samples.repetition_time, samples.get_column("session")[0]) == (2, "a")
    assert load_source(tmp_path, "connectivity").measure == "ledoit_wolf"


def test_halfpipe_keeps_first_frame_and_separates_variants(tmp_path):
    pipelines.write_fmriprep(tmp_path / "fmriprep", RUNS[:1])
    for feature in ("aCompCor", "gsr"):
        values = np.where(np.arange(6) == 0, np.nan, generate_series(feature))
        stem = f"halfpipe/sub-01/func/task-rest/sub-01_task-rest_feature-{feature}_atlas-schaefer"
        pipelines.write_tsv(tmp_path / f"{stem}_timeseries.tsv", values, header=False, na_rep="nan")
        pipelines.write_json(
            tmp_path / f"{stem}_timeseries.json", RepetitionTime=3, SamplingFrequency=3
        )
        for measure in ("correlation", "covariance"):
            matrix = getattr(pd.DataFrame(values), measure[:4].rstrip("a"))()
            path = tmp_path / f"{stem}_desc-{measure}_matrix.tsv"
            pipelines.write_tsv(path, matrix, header=False, na_rep="nan")
    with pytest.raises(InputError, match=r"`data\.read\.denoising` from aCompCor, gsr"):
        load_source(tmp_path)
    samples = load_source(tmp_path, denoising="gsr")
    np.testing.assert_array_equal(samples.values, np.nan_to_num(values))
    assert samples.repetition_time == 3
    [path] = load_source(tmp_path, "connectivity", denoising="gsr").get_column("path")
    assert "correlation" in path


def test_atlas_type_selects_fmriprep_images(tmp_path):
    root = pipelines.write_fmriprep(tmp_path / "fmriprep")
    with pytest.raises(InputError, match=r"`data\.read\.atlas` to"):
        load_source(root)
    volumes = load_source(root, atlas=str(pipelines.write_volume_atlas(tmp_path / "atlas.nii")))
    surfaces = load_source(root, atlas=str(pipelines.write_dlabel(tmp_path / "atlas.dlabel.nii")))
    assert get_subject_labels(volumes) == get_subject_labels(surfaces) == RUNS
    assert all("space-MNI" in path for path in volumes.get_column("path"))
    assert list(volumes.lengths) == [58] * 4
    np.testing.assert_allclose(volumes.values, surfaces.values, atol=1e-4)


@pytest.mark.parametrize(
    ("spaces", "message"), [(["T1w"], "native space"), (["A", "B"], "from A, B")]
)
def test_native_or_ambiguous_space_requires_space_option(tmp_path, spaces, message):
    root = pipelines.write_fmriprep(tmp_path / "fmriprep", RUNS[1:3], spaces)
    atlas = str(pipelines.write_volume_atlas(tmp_path / "atlas.nii"))
    with pytest.raises(InputError, match=message):
        load_source(root, atlas=atlas)
    assert len(load_source(root, atlas=atlas, space=spaces[0])) == 2


def test_atlas_name_is_checked_against_manifest_and_pattern(tmp_path):
    pipelines.write_xcpd(tmp_path, RUNS[:1], ("Gordon", "Glasser"))
    load_source(tmp_path, atlas="Gordon").metadata.to_csv(tmp_path / "scans.csv", index=False)
    for source in (tmp_path, tmp_path / "**/*run-*Gordon*timeseries.tsv"):
        assert len(load_source(source, atlas="seg-gordon")) == 2
        with pytest.raises(InputError, match=r"atlas` is Glasser.*of the atlas Gordon"):
            load_source(source, atlas="Glasser")


@pytest.mark.parametrize(
    ("suffix", "run_numbers"),
    [
        ("space-MNI_desc-preproc_bold.nii.gz", (2, 3)),
        ("feature-a_atlas-A_timeseries.tsv", (2, 3)),
        ("seg-A_desc-denoiseSimple_timeseries.tsv", (2, 3)),
        ("seg-A_stat-mean_timeseries.tsv", (2,)),
    ],
)
def test_unnumbered_run_is_not_treated_as_concatenation(tmp_path, suffix, run_numbers):
    runs = ["", *(f"_run-{number}" for number in run_numbers)]
    assert len(find_bids([tmp_path / f"sub-1_task-a{run}_{suffix}" for run in runs])) == len(runs)


def test_duplicate_run_in_another_directory_is_rejected(tmp_path):
    pipelines.write_xcpd(tmp_path / "first", RUNS[:1])
    shutil.copytree(tmp_path / "first", tmp_path / "backup")
    with pytest.raises(InputError, match="are the same run"):
        load_source(tmp_path)


def test_hcp_yields_each_run_once_and_excludes_statistics(tmp_path):
    root = pipelines.write_hcp(tmp_path / "HCP")
    no_cleaning = {"confounds": "none", "detrend": False}
    dlabel, volume = pipelines.write_dlabel(tmp_path / "a.dlabel.nii"), tmp_path / "a.nii"
    pipelines.write_volume_atlas(volume)
    for factor, atlas, space in ((1, dlabel, None), (2, dlabel, "MSMSulc"), (3, volume, None)):
        samples = load_source(root, atlas=str(atlas), space=space, **no_cleaning)
        assert get_subject_labels(samples) == [
            (s, t) for s in ("100307", "100408") for t in ("motor", "motor", "wm")
        ]
        expected = generate_series(("100307", "tfMRI_MOTOR_LR")) * factor
        np.testing.assert_allclose(samples.get_values(0), expected, atol=1e-6)
    pipelines.write_ptseries(
        root / "100307/MNINonLinear/Results/tfMRI_WM_LR/tfMRI_WM_LR_mine.ptseries.nii",
        generate_series(0),
    )
    np.testing.assert_array_equal(load_source(root).values, generate_series(0))
    cleaned = load_source(root / "100307/MNINonLinear", atlas=str(dlabel))
    assert set(cleaned.get_column("subject")) == {"100307"}
    motion = generate_series("tfMRI_MOTOR_LR", 40, 12)
    assert np.abs(motion.T @ cleaned.get_values(0)).max() < 1e-3


@pytest.mark.parametrize("is_numbered", [False, True])
def test_neuromatch_is_regions_by_frames_for_any_shape(tmp_path, is_numbered):
    names = [f"{hemisphere}_{number}" for hemisphere in "RL" for number in range(180)]
    np.save(tmp_path / "regions.npy", [(name, "Visual1", "2.2") for name in names])
    runs = {5: ("MOTOR", "RL", 284), 8: ("WM", "LR", 405)}
    for number, (task, direction, frame_count) in runs.items():
        subject, run = tmp_path / "subjects/7", f"tfMRI_{task}_{direction}"
        path = subject / f"timeseries/bold{number}_Atlas_MSMAll_Glasser360Cortical.npy"
        np.save(
            pipelines.create_parent(path if is_numbered else subject / task / run / "data.npy"),
            generate_series(task, frame_count, 360).T,
        )
        if task == "MOTOR":
            pipelines.write_ev_files(
                subject / "EVs" / run if is_numbered else subject / task / run / "EVs"
            )
    samples = load_source(tmp_path)
    assert get_subject_labels(samples) == [("7", "motor"), ("7", "wm")]
    np.testing.assert_array_equal(
        samples.values, np.vstack([generate_series(t, n, 360) for t, _, n in runs.values()])
    )
    assert (samples.space.names, samples.repetition_time) == (names, 0.72)
    assert list(load_source(tmp_path, events=True).labels) == ["lh", "rf"]


def test_abide_phenotypes_are_joined_on_file_id(tmp_path):
    root = pipelines.write_abide(tmp_path, ("filt_noglobal", "filt_global"))
    with pytest.raises(InputError, match="cpac/filt_global, cpac/filt_noglobal"):
        load_source(root)
    for samples in (
        load_source(root, denoising="cpac/filt_global"),
        load_source(root / "cpac/filt_global"),
    ):
        assert list(samples.labels) == ["autism", "control"] * 2
        np.testing.assert_array_equal(
            samples.get_values(0), generate_series(("Pitt_0050010", "filt_global"), 20, 30)
        )
        assert "DX_GROUP" not in samples.metadata
    assert set(load_source(root / "cpac/filt_global", label="fiq").labels) == {""}


def test_unmatched_scan_name_logs_a_warning(tmp_path, caplog):
    for name in ("sub-1_task-a_desc-clean_timeseries", "sub-2_rest"):
        np.save(tmp_path / name, generate_series(name))
    assert len(load_source(tmp_path)) == 1
    assert "sub-2_rest.npy" in caplog.text


def test_real_giga_connectome_series_reproduce_its_matrices(real_data_directory):
    root, atlas = real_data_directory / "formats/giga_connectome", "Schaefer20187Networks100Parcels"
    series, matrices = (
        load_source(root, atlas=atlas),
        load_source(root, "connectivity", atlas=atlas),
    )
    assert get_subject_labels(series) == get_subject_labels(matrices)
    assert (len(series), series.repetition_time) == (2, 2)
    for index in range(2):
        [matrix] = ConnectivityMeasure(kind="correlation").fit_transform([series.get_values(index)])
        np.testing.assert_allclose(matrix - np.eye(100), matrices.get_values(index), atol=1e-5)
    schaefer_400 = load_source(root, atlas=atlas.replace("100", "400"))
    assert (schaefer_400.space.size, (np.ptp(schaefer_400.get_values(0), axis=0) == 0).sum()) == (
        400,
        6,
    )


def test_real_abide_files_keep_all_frames_and_regions(real_data_directory):
    samples = load_source(real_data_directory / "formats/abide")
    assert list(samples.get_column("subject")) == ["Caltech_0051466", "OHSU_0050142"]
    assert (list(samples.lengths), samples.space.size) == ([146, 78], 200)


def test_real_participants_table_labels_a_directory(real_data_directory, tmp_path):
    pipelines.write_xcpd(tmp_path, [("sub-10159", "scap"), ("sub-50004", "scap")])
    shutil.copy(real_data_directory / "formats/bids/participants.tsv", tmp_path)
    assert list(load_source(tmp_path, label="diagnosis").labels[::2]) == [
        "CONTROL",
        "SCHZ",
    ]
