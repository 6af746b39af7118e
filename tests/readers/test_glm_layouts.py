"""The directories of activation maps that SPM, FSL and nilearn write."""

import nibabel
import numpy as np
import pytest
from support import pipelines
from support.pipelines import VOLUME_LABELS, generate_series, load_source

from brain_decoding.errors import InputError

REGRESSORS = ("face*bf(1)", "face*bf(2)", "facexrt^1*bf(1)", "house*bf(1)", "R1", "constant")
DESIGN = {"motion": (0, 0), "face": (3, 1), "house": (2, 1)}
"""The convolution and the derivative flag of each of FEAT's explanatory variables."""


def write_map(path, description=""):
    volume = np.append(np.nan, generate_series(path.parts[-4:], 1))[VOLUME_LABELS]
    image_class = nibabel.Nifti1Pair if path.suffix == ".img" else nibabel.Nifti1Image
    image = image_class(volume, np.eye(4))
    image.header["descrip"] = description
    image.to_filename(pipelines.create_parent(path))


def write_spm(directory, suffix=".nii"):
    names = [f"Sn({run}) {name}" for run in (1, 2) for name in REGRESSORS]
    for number, name in enumerate(names, 1):
        description = f"spm_spm:beta ({number:04}) - {name}"
        write_map(directory / f"beta_{number:04}{suffix}", description)
    write_map(directory / f"con_0001{suffix}", "Contrast 1: face - house - All Sessions")
    write_map(directory / f"spmT_0001{suffix}", "SPM{T_[73.0]} - contrast 1: face - Session 2")
    write_map(directory / f"ResMS{suffix}")


def write_feat(directory):
    for name in ("cope1", "cope2", "varcope1", "zstat1", *(f"pe{n}" for n in range(1, 8))):
        write_map(directory / f"stats/{name}.nii.gz")
    (directory / "design.con").write_text("/ContrastName1\tface \n/ContrastName2\thouse\n")
    lines = [
        f'set fmri(evtitle{n}) "{name}"\nset fmri(convolve{n}) {convolution}\n'
        f"set fmri(deriv_yn{n}) {derivative}\n"
        for n, (name, (convolution, derivative)) in enumerate(DESIGN.items(), 1)
    ]
    (directory / "design.fsf").write_text("".join(lines))


@pytest.fixture
def load_maps(tmp_path):
    atlas = str(pipelines.write_volume_atlas(tmp_path / "atlas.nii"))
    return lambda source=tmp_path, **options: load_source(
        source, "activation", atlas=atlas, **options
    )


def list_rows(samples, *columns):
    return [" ".join(row) for row in samples.metadata[list(columns)].to_numpy()]


@pytest.mark.parametrize("suffix", [".nii", ".img"])
def test_spm_betas_are_those_of_conditions(tmp_path, load_maps, suffix, caplog):
    write_spm(tmp_path / "s01/glm", suffix)
    samples = load_maps()
    assert list_rows(samples, "path", "subject", "run", "label") == [
        f"s01/glm/beta_{number:04}{suffix} s01 {text}"
        for number, text in ((1, "1 face"), (4, "1 house"), (7, "2 face"), (10, "2 house"))
    ]
    assert samples.measure == "beta"
    assert "contrast or t maps" in caplog.text
    assert load_maps(statistic="contrast").labels.tolist() == ["face - house"]
    assert list_rows(load_maps(statistic="t"), "run", "label") == ["2 face"]
    with pytest.raises(InputError, match="only beta, contrast, t maps"):
        load_maps(statistic="z")
    with pytest.raises(InputError, match="Use files of one measure"):
        load_maps(tmp_path / f"s01/glm/*_0001{suffix}")
    with pytest.raises(InputError, match=r"`data\.kind` to activation"):
        load_source(tmp_path / "s01", atlas=str(tmp_path / "atlas.nii"))


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("taskA/sub-07/ses-pre/glm", {"subject": "sub-07", "session": "pre"}),
        ("patients/subj03_model", {"subject": "subj03"}),
        ("model/100307", {"subject": "100307"}),
        ("alice/run2", {"subject": "alice", "run": "2"}),
        ("session1/run_03", {"subject": "study", "session": "1", "run": "3"}),
    ],
)
def test_directory_names_give_subject_session_and_run(tmp_path, load_maps, directory, expected):
    write_map(tmp_path / "study" / directory / "con_0001.nii", "SPM contrast - 1: face")
    row = load_maps(tmp_path / "study").metadata.drop(columns="path").iloc[0]
    assert row.to_dict() == expected | {"label": "face"}


def test_truncated_regressor_name_is_rejected(tmp_path, load_maps):
    write_map(tmp_path / "s1/beta_0001.nii", f"spm_spm:beta (0001) - Sn(1) {'a' * 60}*bf(1)")
    with pytest.raises(InputError, match="truncates"):
        load_maps()


def test_feat_names_come_from_the_design(tmp_path, load_maps):
    for name in ("sub-01/run1.feat", "sub-01/run2.feat", "sub-01/all.gfeat/cope1.feat"):
        write_feat(tmp_path / name)
    assert list_rows(load_maps(), "subject", "run", "label") == [
        f"sub-01 {run} {label}" for run in "12" for label in ("face", "house")
    ]
    assert list_rows(load_maps(statistic="beta"), "path", "label")[:2] == [
        "sub-01/run1.feat/stats/pe2.nii.gz face",
        "sub-01/run1.feat/stats/pe4.nii.gz house",
    ]


def test_feat_maps_of_several_subjects_must_be_registered(tmp_path, load_maps):
    for directory in (directories := [tmp_path / "s1.feat", tmp_path / "s2.feat"]):
        write_feat(directory)
        (directory / "reg").mkdir()
    with pytest.raises(InputError, match="native space"):
        load_maps()
    for directory in directories:
        for number in (1, 2):
            write_map(directory / f"reg_standard/stats/cope{number}.nii.gz")
    assert list_rows(load_maps(), "subject", "path")[-1] == (
        "s2 s2.feat/reg_standard/stats/cope2.nii.gz"
    )


def test_statmaps_exclude_variances_and_combined_runs(tmp_path, load_maps):
    for run in ("run-1_", "run-2_", ""):
        for statistic in ("effect", "variance", "z"):
            name = f"sub-01_task-a_{run}contrast-face_stat-{statistic}_statmap.nii.gz"
            write_map(tmp_path / "sub-01" / name)
    samples = load_maps()
    assert list_rows(samples, "subject", "run", "label") == ["sub-01 1 face", "sub-01 2 face"]
    assert all("stat-effect" in path for path in samples.get_column("path"))
    assert load_maps(statistic="z").measure == "z"
