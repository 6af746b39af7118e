"""Selecting among a pipeline's kinds, spaces and strategies; the C-PAC and ADHD-200 layouts."""

import numpy as np
import pytest
from support import pipelines
from support.pipelines import RUNS, generate_series, get_subject_labels, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers.folders.discovery import discover_source
from brain_decoding.readers.options import ReadOptions


def list_names(source, **options):
    paths = discover_source(str(source), "series", ReadOptions(**options), True).table["path"]
    return [path.rpartition("/")[2] for path in paths]


def create_files(directory, *names):
    for name in names:
        pipelines.create_parent(directory / name).touch()
    return list(names)


def test_concatenated_matrix_is_read_if_runs_have_none(tmp_path, caplog):
    pipelines.write_xcpd(tmp_path, RUNS[:2])
    for path in tmp_path.rglob("*task-rest_run-*relmat.tsv"):
        path.unlink()
    samples = load_source(tmp_path, "connectivity")
    assert list(samples.labels) == ["nback", "nback", "rest"]
    series = np.vstack([generate_series((*RUNS[1], run)) for run in (1, 2)])
    np.testing.assert_allclose(samples.get_values(2), np.corrcoef(series.T) - np.eye(6), atol=1e-6)
    assert len(load_source(tmp_path)) == 4
    assert "Skipped" not in caplog.text


def test_runs_without_the_selected_kind_log_a_warning(tmp_path, caplog):
    pipelines.write_xcpd(tmp_path, RUNS[:2])
    for path in tmp_path.rglob("*task-rest*relmat.tsv"):
        path.unlink()
    load_source(tmp_path, "connectivity")
    assert "Skipped 2 runs" in caplog.text


@pytest.mark.parametrize("space", [None, "MNI"])
def test_native_echoes_are_not_denoising_variants(tmp_path, space):
    tags = "space-MNI", "echo-1", "echo-2"
    names = create_files(tmp_path, *(f"sub-1_task-a_{tag}_desc-preproc_bold.nii" for tag in tags))
    atlas = str(pipelines.write_volume_atlas(tmp_path / "atlas.nii"))
    assert list_names(tmp_path, atlas=atlas, space=space) == names[:1]


def test_images_of_different_cohorts_do_not_share_an_atlas(tmp_path):
    template = "sub-{0}_task-a_space-Infant_cohort-{0}_res-2_desc-preproc_bold.nii"
    names = create_files(tmp_path, *map(template.format, "12"))
    atlas = str(pipelines.write_volume_atlas(tmp_path / "atlas.nii"))
    for space in (None, "Infant"):
        with pytest.raises(InputError, match="Infant_cohort-1_res-2, Infant_cohort-2_res-2"):
            list_names(tmp_path, atlas=atlas, space=space)
    assert list_names(tmp_path, atlas=atlas, space="Infant_cohort-2") == names[1:]
    (tmp_path / names[1]).unlink()
    assert list_names(tmp_path, atlas=atlas, space="Infant_res-2") == names[:1]


def test_parcellated_cohorts_are_a_choice_only_within_one_run(tmp_path):
    template = "sub-{}_task-a_space-Infant_cohort-{}_seg-A_stat-mean_timeseries.tsv"
    names = create_files(tmp_path, template.format(1, 1), template.format(2, 2))
    assert list_names(tmp_path) == names
    names += create_files(tmp_path, template.format(1, 2))
    assert list_names(tmp_path, space="Infant_cohort-2") == [names[2], names[1]]


def test_gifti_hemispheres_are_one_run(tmp_path):
    template = "sub-1_task-a_hemi-{}_space-fsaverage5_bold.func.gii"
    names = create_files(tmp_path, *map(template.format, "LR"), "hemi-L_dseg.label.gii")
    assert list_names(tmp_path, atlas=str(tmp_path / names[2])) == names[:1]
    assert list_names(tmp_path / "{subject}_task-*.func.gii") == names[:1]


def test_cpac_series_and_matrices_are_selected_by_strategy(tmp_path):
    pipelines.write_cpac(tmp_path, strategies=("default", "noGSR"))
    with pytest.raises(InputError, match=r"denoising` from default, noGSR\."):
        load_source(tmp_path)
    samples = load_source(tmp_path, denoising="noGSR")
    assert get_subject_labels(samples) == RUNS
    expected = np.vstack([generate_series((*run, "noGSR")) for run in RUNS])
    np.testing.assert_array_equal(samples.values, expected)
    assert load_source(tmp_path, "connectivity", denoising="default").measure == "ledoit_wolf"
    partial = load_source(tmp_path, "connectivity", denoising="default_PartialNilearn")
    assert partial.measure == "partial"


def test_adhd200_is_labelled_by_the_tables_of_its_sites(tmp_path):
    pipelines.write_adhd200(tmp_path, [0, 1, 3, "pending"])
    with pytest.raises(InputError, match="from filtered, unfiltered"):
        load_source(tmp_path)
    samples = load_source(tmp_path, denoising="filtered")
    subjects = ["0010001", "0010003", "0010002", "0010004"]
    assert list(samples.get_column("subject")) == subjects
    assert list(samples.labels) == ["control", "adhd", "adhd", ""]
    np.testing.assert_array_equal(samples.get_values(1), generate_series((2, "sfnwmrda")))
    assert list(load_source(tmp_path, denoising="filtered", label="DX").labels) == [*"031", ""]
    assert set(load_source(tmp_path, denoising="filtered", label="IQ").labels) == {""}
