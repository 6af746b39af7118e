"""Reading NumPy, MATLAB and HDF5 files, including stacks of scans."""

import os
import pickle
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import scipy.io
from scipy.signal import lfilter
from support.pipelines import generate_series, load_source, write_matlab_73

from brain_decoding.errors import InputError

SERIES, STACK = generate_series(0), np.stack([generate_series(seed) for seed in range(3)])


def write_hdf5(path, **arrays):
    import h5py

    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


WRITERS = {
    "x.npz": np.savez_compressed,
    "x.mat": lambda path, **arrays: scipy.io.savemat(path, arrays, do_compression=True),
    "v73.mat": write_matlab_73,
    "x.h5": write_hdf5,
}
requires_h5py = pytest.mark.skipif(not find_spec("h5py"), reason="h5py is not installed")
MATLAB_NAMES = ["x.mat", pytest.param("v73.mat", marks=requires_h5py)]
CONTAINER_NAMES = ["x.npz", *MATLAB_NAMES, pytest.param("x.h5", marks=requires_h5py)]


def stack_scans(samples):
    return np.stack([samples.get_values(index) for index in range(len(samples))])


@pytest.mark.parametrize("name", CONTAINER_NAMES)
class TestContainerFormats:
    def test_only_matrix_is_selected_among_scalars_and_vectors(self, tmp_path, name):
        WRITERS[name](tmp_path / name, tc=SERIES, tr=np.full((1, 1), 2.0), ids=np.ones((1, 6)))
        np.testing.assert_array_equal(load_source(tmp_path / name).get_values(0), SERIES)

    def test_layout_option_transposes_the_array(self, tmp_path, name):
        WRITERS[name](tmp_path / name, tc=SERIES.T)
        np.testing.assert_array_equal(
            load_source(tmp_path / name, layout="regions_by_frames").values, SERIES
        )

    def test_multiple_arrays_require_variable_option(self, tmp_path, name):
        WRITERS[name](tmp_path / name, clean=SERIES, raw=SERIES + 1)
        with pytest.raises(InputError, match=r"clean, raw.*`data.read.variable`"):
            load_source(tmp_path / name)
        np.testing.assert_array_equal(
            load_source(tmp_path / name, variable="raw").values, SERIES + 1
        )
        np.testing.assert_array_equal(load_source(f"{tmp_path / name}#clean").values, SERIES)
        np.testing.assert_array_equal(
            stack_scans(load_source(tmp_path / name, variable="*a*")), [SERIES, SERIES + 1]
        )

    @pytest.mark.parametrize("axis", ["first", "last"])
    def test_stack_yields_one_scan_per_slice(self, tmp_path, name, axis):
        WRITERS[name](tmp_path / name, tc=np.moveaxis(STACK, 0, -1 if axis == "last" else 0))
        samples = load_source(tmp_path / name, stack_axis=axis)
        np.testing.assert_array_equal(stack_scans(samples), STACK)
        assert list(samples.get_column("path")) == [f"{name}#{index}" for index in range(3)]
        assert "subject" not in samples.metadata

    def test_pattern_fields_match_array_names(self, tmp_path, name):
        WRITERS[name](tmp_path / name, a_rest=STACK[0], a_wm=STACK[1], b_wm=STACK[2])
        samples = load_source(f"{tmp_path / name}#{{subject}}_{{label}}")
        np.testing.assert_array_equal(stack_scans(samples), STACK)
        assert list(samples.get_column("subject")) == ["a", "a", "b"]

    def test_truncated_file_error_names_the_file(self, tmp_path, name):
        WRITERS[name](path := tmp_path / name, tc=SERIES)
        path.write_bytes(path.read_bytes()[:-300])
        with pytest.raises(InputError, match=f"{name}: not a valid"):
            load_source(path)


@pytest.mark.parametrize("version", ["5", pytest.param("7.3", marks=requires_h5py)])
def test_matlab_cell_array_allows_different_frame_counts(tmp_path, version):
    runs, cells = [generate_series(1, 30), generate_series(2, 40)], np.empty((1, 2), object)
    cells[0, 0], cells[0, 1] = runs
    if version == "5":
        scipy.io.savemat(tmp_path / "x.mat", {"study": {"name": "mine", "tc": cells}})
    else:
        write_matlab_73(tmp_path / "x.mat", tc=runs)
    samples = load_source(tmp_path / "x.mat")
    assert list(samples.lengths) == [30, 40]
    np.testing.assert_array_equal(samples.values, np.vstack(runs))


@requires_h5py
def test_mat_file_that_is_plain_hdf5_is_read_with_reversed_axes(tmp_path):
    write_hdf5(tmp_path / "x.mat", tc=SERIES.T)
    np.testing.assert_array_equal(load_source(tmp_path / "x.mat").values, SERIES)


@pytest.mark.parametrize("name", ["rest.h5", "rest.hdf5", "rest.mat"])
@pytest.mark.parametrize("source", ["{name}", ".", "{{label}}{suffix}", "{name}#{{subject}}"])
def test_missing_h5py_is_reported_with_the_file_and_the_remedy(tmp_path, monkeypatch, name, source):
    monkeypatch.setitem(sys.modules, "h5py", None)
    path = tmp_path / name
    user_block = b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM".ljust(388, b"\0")
    path.write_bytes((user_block if path.suffix == ".mat" else b"") + b"\x89HDF\r\n\x1a\n")
    with pytest.raises(InputError) as error:
        load_source(tmp_path / source.format(name=name, suffix=path.suffix))
    [message] = str(error.value).splitlines()
    assert message.startswith(f"{path}: reading HDF5 and MATLAB 7.3 files requires h5py")
    assert "Use Python 3.14, or run 'pip install h5py'" in message


def test_matlab_5_file_is_read_without_h5py(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    scipy.io.savemat(tmp_path / "x.mat", {"tc": SERIES})
    np.testing.assert_array_equal(load_source(tmp_path / "x.mat").values, SERIES)


def test_empty_cell_does_not_shift_cell_indices(tmp_path):
    cells = np.empty((2, 2), object)
    cells[0, 0], cells[0, 1], cells[1, 0], cells[1, 1] = np.zeros((0, 0)), *STACK
    scipy.io.savemat(tmp_path / "x.mat", {"tc": cells})
    samples = load_source(tmp_path / "x.mat#{subject}/{run}")
    assert list(samples.get_column("subject")) == ["0", "1", "1"]
    np.testing.assert_array_equal(stack_scans(samples), STACK)
    with pytest.raises(InputError, match="0/1, 1/0, 1/1"):
        load_source(tmp_path / "x.mat#{subject}")


@pytest.mark.parametrize("name", MATLAB_NAMES)
def test_ambiguous_matlab_layout_requires_layout_option(tmp_path, name):
    wide_series = generate_series(0, 20, 50)
    WRITERS[name](tmp_path / name, tc=wide_series)
    with pytest.raises(InputError, match=r"`data\.read\.layout`"):
        load_source(tmp_path / name)
    np.testing.assert_array_equal(
        load_source(tmp_path / name, layout="frames_by_regions").values, wide_series
    )


def test_stack_with_frames_on_first_axis_requires_stack_axis(tmp_path):
    noise = np.random.default_rng(0).normal(size=(60, 12, 8))
    np.save(tmp_path / "x.npy", lfilter([1], [1, -0.7], noise, axis=0))
    with pytest.raises(InputError, match=r"`data\.read\.stack_axis`"):
        load_source(tmp_path / "x.npy")
    assert len(load_source(tmp_path / "x.npy", stack_axis="last")) == 8


def test_manifest_fragment_selects_scans_from_stack(tmp_path):
    np.save(tmp_path / "wm.npy", STACK)
    (tmp_path / "m.csv").write_text("path,subject\nwm.npy#2,c\nwm.npy#0,a\n")
    np.testing.assert_array_equal(stack_scans(load_source(tmp_path / "m.csv")), STACK[[2, 0]])
    with pytest.raises(InputError, match="no such scan"):
        load_source(tmp_path / "wm.npy#3")


def test_subject_field_rejects_stacks_of_different_sizes(tmp_path):
    np.save(tmp_path / "wm.npy", STACK)
    np.save(tmp_path / "rest.npy", STACK + 1)
    pattern = tmp_path / "{label}.npy#{subject}"
    assert list(load_source(pattern).get_column("subject")) == list("012012")
    np.save(tmp_path / "rest.npy", STACK[:2] + 1)
    with pytest.raises(InputError, match="differ in size"):
        load_source(pattern)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "raw.npy", "raw.npz", "x.mat", "x.h5", "x.pkl"])
def test_pickled_objects_are_never_loaded(tmp_path, name):
    class PickleCanary:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    objects = np.full((3, 3), PickleCanary())
    if name in ("x.npy", "x.npz"):
        (np.save if name == "x.npy" else np.savez)(tmp_path / name, objects)
    else:
        (tmp_path / name).write_bytes(pickle.dumps(objects))
    with pytest.raises(InputError, match=name):
        load_source(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_real_matlab_file_is_read_as_regions_by_frames(real_data_directory):
    path = real_data_directory / "formats/mat/TC_rsfMRI_REST1_LR.mat"
    with pytest.raises(InputError, match="94 x 1200"):
        load_source(path)
    expected = scipy.io.loadmat(path)["tc"].T.astype(np.float32)
    np.testing.assert_array_equal(load_source(path, layout="regions_by_frames").values, expected)


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_stack_with_regions_on_first_axis_requires_stack_axis(tmp_path, name):
    stack = np.stack(
        [generate_series(n, 80, 12) + generate_series((n, "shared"), 80, 1) for n in range(9)]
    )
    WRITERS[name](path := tmp_path / name, tc=stack.T)
    for source in (path, f"{path}#3"):
        with pytest.raises(InputError, match="stack_axis` to first or last"):
            load_source(source)
    samples = load_source(path, stack_axis="last", layout="regions_by_frames")
    np.testing.assert_array_equal(stack_scans(samples), stack)
    WRITERS[name](path, tc=stack)
    if name.endswith(".mat"):
        with pytest.raises(InputError, match="MATLAB files do not specify"):
            load_source(path)
    else:
        np.testing.assert_array_equal(stack_scans(load_source(path)), stack)


def test_matrices_stacked_on_last_axis_suggest_stack_axis(tmp_path):
    np.save(tmp_path / "x.npy", np.dstack([np.corrcoef(scan.T) for scan in STACK]))
    with pytest.raises(InputError, match="stack_axis` to last"):
        load_source(tmp_path / "x.npy", "connectivity")


def test_layout_option_overrides_naming_convention(tmp_path):
    values = lfilter([1], [1, -0.8], generate_series(0, 60, 30), axis=0)
    np.savetxt(tmp_path / "sub-1_task-a_atlas-A_timeseries.tsv", values.T, delimiter="\t")
    np.testing.assert_allclose(
        load_source(tmp_path, layout="regions_by_frames").values, values, rtol=1e-6
    )
    with pytest.raises(InputError, match="appear to be regions x frames"):
        load_source(tmp_path)


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_unread_arrays_are_reported_until_variable_is_set(tmp_path, name, caplog):
    WRITERS[name](tmp_path / name, tc=SERIES, labels=np.ones((40, 1)))
    load_source(tmp_path / name, variable="tc")
    assert "ignored" not in caplog.text
    load_source(tmp_path / name)
    assert "Read the array tc, and ignored labels." in caplog.text


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_small_matrix_is_not_selected_beside_larger_unreadable_array(tmp_path, name):
    WRITERS[name](tmp_path / name, runs=np.ones((2, 2, 40, 6)), xyz=SERIES[:6, :3])
    with pytest.raises(InputError, match=r"is xyz, but .* runs float64 of shape \(2, 2, 40, 6\)"):
        load_source(tmp_path / name)


def test_cell_array_of_vectors_and_matrices_is_rejected(tmp_path):
    cells = np.empty((1, 3), object)
    cells[0] = [SERIES[:, :1], SERIES, SERIES[:, 1:2]]
    scipy.io.savemat(tmp_path / "x.mat", {"tc": cells})
    with pytest.raises(InputError, match=r"not frames x regions arrays: tc/0 .*, tc/2 "):
        load_source(tmp_path / "x.mat")
    (tmp_path / "m.csv").write_text("path\nx.mat#tc/1\n")
    np.testing.assert_array_equal(load_source(tmp_path / "m.csv").values, SERIES)


def test_vector_error_names_the_shape(tmp_path):
    np.save(tmp_path / "x.npy", SERIES[0])
    with pytest.raises(InputError, match=r"shape \(6,\), expected .* 2 frames x 2 regions"):
        load_source(tmp_path / "x.npy")
