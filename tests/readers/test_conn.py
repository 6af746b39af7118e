"""Reading the ROI series of the CONN toolbox."""

from itertools import count

import numpy as np
import pytest
import scipy.io
from support.pipelines import generate_series, load_source

from brain_decoding.errors import InputError

SERIES, NAMES = generate_series(0, 60), [f"atlas.Region {index}" for index in range(6)]
SESSIONS = np.repeat([[1.0], [2.0]], 30, axis=0)


def convert_to_cells(value):
    if not isinstance(value, list):
        return value
    cells = np.empty((1, len(value)), object)
    for index, item in enumerate(value):
        cells[0, index] = convert_to_cells(item)
    return cells


def write_version_5(path, variables):
    scipy.io.savemat(path, {name: convert_to_cells(value) for name, value in variables.items()})


def write_version_73(path, variables):
    h5py, ids = pytest.importorskip("h5py"), count()

    def write_value(name, value):
        if isinstance(value, list):
            references = [[write_value(f"#refs#/{next(ids)}", item).ref] for item in value]
            return file.create_dataset(name, data=references, dtype=h5py.ref_dtype)
        if isinstance(value, str):
            file[name] = np.array([[ord(letter)] for letter in value], np.uint16)
            file[name].attrs["MATLAB_class"] = np.bytes_("char")
        else:
            file[name] = value.T
        return file[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        for item in variables.items():
            write_value(*item)


def write_conn(directory, extra_rois=(), write=write_version_5, **variables):
    """Write the tissue ROIs, `SERIES`, and `extra_rois`, which are (name, values, xyz)."""
    tissues = {"Grey Matter": 1, "White Matter": 16, "CSF": 16}
    rois = [(name, generate_series(name, 60, width), 0) for name, width in tissues.items()]
    rois += [(name, SERIES[:, [index]], 0) for index, name in enumerate(NAMES)]
    names, data, xyz = map(list, zip(*rois, *extra_rois, strict=True))
    variables |= {"names": names, "data": data, "xyz": [np.full((1, 3), x) for x in xyz]}
    write(path := directory / "ROI_Subject001_Condition000.mat", variables)
    return path


@pytest.mark.parametrize("write", [write_version_5, write_version_73])
def test_each_session_is_a_scan_of_the_atlas_regions(tmp_path, write):
    conditions = {"conditionsnames": ["rest"], "conditionsweights": [[np.ones((60, 1))]]}
    path = write_conn(tmp_path, write=write, data_sessions=SESSIONS, **conditions)
    samples = load_source(f"{path}#{{session}}")
    np.testing.assert_array_equal(samples.values, SERIES)
    assert (samples.space.names, list(samples.lengths)) == (NAMES, [30, 30])
    assert list(samples.get_column("session")) == ["1", "2"]


def test_conditions_select_frames_by_weight(tmp_path):
    face, house = np.zeros((2, 60, 1))
    face[3:17, 0], face[40:50], house[18:30] = [0.1, *[1] * 12, 0.3], 1, 1
    conditions = {"conditionsnames": ["face", "house"], "conditionsweights": [[face], [house]]}
    path = write_conn(tmp_path, data_sessions=SESSIONS, **conditions)
    with pytest.raises(InputError, match=r"face, house\. Set `data\.read\.variable`"):
        load_source(path)
    samples = load_source(f"{path}#{{label}}/{{session}}")
    assert list(samples.labels) == ["face", "face", "house"]
    np.testing.assert_array_equal(samples.values, SERIES[np.r_[4:16, 40:50, 18:30]])


def test_condition_file_excludes_covariates_and_other_frames(tmp_path):
    covariates = [("realignment", SERIES, np.nan), ("Effect of task", SERIES[:, :1], np.nan)]
    path = write_conn(tmp_path, covariates, conditionname="task", conditionweights=[SESSIONS - 1])
    np.testing.assert_array_equal(load_source(path).values, SERIES[30:])
    write_conn(tmp_path, conditionname="task", conditionweights=[SESSIONS * 0])
    with pytest.raises(InputError, match="no frame belongs to the CONN condition task"):
        load_source(path)


def test_atlas_option_selects_among_roi_sets(tmp_path, caplog):
    networks = [(f"networks.DMN.{index}", SERIES[:, index:], 0) for index in range(2)]
    path = write_conn(tmp_path, networks)
    assert load_source(path).space.names == NAMES
    assert "Ignored CONN's networks ROIs" in caplog.text
    np.testing.assert_array_equal(load_source(path, atlas="networks").values, SERIES[:, :2])
    write_conn(tmp_path, [*networks, ("seed", SERIES, 0)])
    with pytest.raises(InputError, match=r"atlas, networks, rois\. Set `data\.read\.atlas`"):
        load_source(path)


def test_roi_without_voxels_is_a_missing_region(tmp_path):
    path = write_conn(tmp_path, [("atlas.Empty", np.zeros((60, 0)), np.nan)])
    assert load_source(path).runs[0].missing_regions == [6]
