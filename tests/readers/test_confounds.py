"""Finding and selecting confounds, and merging JSON sidecars."""

import numpy as np
import pandas as pd
import pytest
from support import pipelines
from support.pipelines import RUNS, generate_series, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sidecars import SidecarFinder


@pytest.fixture
def atlas(tmp_path):
    return str(pipelines.write_volume_atlas(tmp_path / "atlas.nii"))


def compute_residuals(values, confounds):
    design = np.column_stack([np.vander(np.arange(len(values)), 2), confounds])
    return values - design @ np.linalg.lstsq(design, values)[0]


@pytest.mark.parametrize(
    ("stem", "motion_name"),
    [
        ("swrsub-01_task-a_bold", "rp_sub-01_task-a_bold.txt"),
        ("sub-01_task-a_bold", "rp_sub-01_task-a_bold.txt"),
        ("s6wuarest", "rp_arest.txt"),
        ("rest_mcf", "rest_mcf.nii.par"),
    ],
)
def test_motion_file_is_matched_and_regressed_out(tmp_path, atlas, caplog, stem, motion_name):
    motion = generate_series("motion")
    values = generate_series(0) + 5 * motion[:, :1]
    np.savetxt(tmp_path / motion_name, motion)
    np.savetxt(tmp_path / "rp_rest.txt", generate_series("another run"))
    samples = load_source(pipelines.write_bold(tmp_path / f"{stem}.nii", values), atlas=atlas)
    np.testing.assert_allclose(samples.values, compute_residuals(values, motion), atol=1e-4)
    assert "motion" not in caplog.text


def test_image_without_motion_file_logs_a_warning(tmp_path, atlas, caplog):
    path = pipelines.write_bold(tmp_path / "swr11.nii", generate_series(0))
    np.savetxt(tmp_path / "rp_1.txt", generate_series("another run"))
    load_source(path, atlas=atlas, confounds="none")
    assert "head motion" not in caplog.text
    load_source(path, atlas=atlas)
    assert "swr11.nii: found no confounds or motion file" in caplog.text


@pytest.fixture
def write_manifest(tmp_path):
    def write_files(**confounds):
        np.save(tmp_path / "run.npy", generate_series(0))
        pipelines.write_tsv(tmp_path / "c.tsv", confounds)
        (tmp_path / "m.csv").write_text("path,confounds_file\nrun.npy,c.tsv\n")
        return tmp_path / "m.csv"

    return write_files


@pytest.mark.parametrize("selection", ["auto", "*", "trans_x,csf"])
def test_confound_without_values_is_omitted_with_a_warning(write_manifest, caplog, selection):
    motion = generate_series(1)[:, 0]
    samples = load_source(write_manifest(trans_x=motion, csf=np.nan), confounds=selection)
    expected = compute_residuals(generate_series(0), motion)
    np.testing.assert_allclose(samples.values, expected, atol=1e-5)
    assert "run.npy: omitted csf from its confounds" in caplog.text


def test_selection_without_any_values_is_rejected(write_manifest):
    with pytest.raises(InputError, match="csf has no values"):
        load_source(write_manifest(trans_x=range(40), csf=np.nan), confounds="csf")


def test_spreadsheet_error_value_is_not_a_comment(write_manifest):
    with pytest.raises(InputError, match="line 41: trans_x is '#DIV/0!'"):
        load_source(write_manifest(trans_x=[*range(39), "#DIV/0!"], csf=range(40)))


def test_unrecognized_motion_columns_log_a_warning(write_manifest, caplog):
    load_source(write_manifest(pitch=generate_series(1)[:, 0], csf=generate_series(2)[:, 0]))
    assert "no motion columns such as trans_x, so only csf" in caplog.text


def test_denoising_option_for_matrices_logs_a_warning(tmp_path, caplog):
    np.save(tmp_path / "matrix.npy", pd.DataFrame(generate_series(0)).corr())
    load_source(tmp_path / "matrix.npy", "connectivity", low_pass=0.1)
    assert "`data.read.low_pass` cannot be applied to a matrix" in caplog.text


@pytest.mark.parametrize("name", ["task-a_bold.json", "bold.json"])
def test_json_sidecars_merge_across_levels(tmp_path, atlas, name):
    root, stem = tmp_path / "bids", "sub-01/func/sub-01_task-a_bold"
    pipelines.write_bold(root / f"{stem}.nii", generate_series(0), repetition_time=1)
    pipelines.write_json(root / f"{stem}.json", EchoTime=0.03)
    pipelines.write_json(root / name, RepetitionTime=2.5)
    assert load_source(root, atlas=atlas).repetition_time == 2.5
    pipelines.write_json(root / "sub-01/sub-01_bold.json", RepetitionTime=3)
    assert load_source(root, atlas=atlas).repetition_time == 3


def test_brain_mask_has_the_space_and_resolution_of_its_image(tmp_path):
    spaces = ["MNI", "MNI_res-2", "T1w"]
    root = pipelines.write_fmriprep(tmp_path, RUNS[:2], spaces, frame_count=4)
    for path in root.rglob("*preproc_bold.nii.gz"):
        sidecars = SidecarFinder(ReadOptions()).find_sidecars(path)
        assert sidecars.brain_mask.name == path.name.replace("preproc_bold", "brain_mask")
        assert sidecars.brain_mask in sidecars.list_files()
