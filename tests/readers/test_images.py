"""Reading, parcellating and cleaning CIFTI and NIfTI images."""

import nibabel
import numpy as np
import pytest
from nibabel.cifti2 import BrainModelAxis
from nilearn.interfaces.fmriprep import load_confounds, load_confounds_strategy
from nilearn.maskers import NiftiLabelsMasker
from support import pipelines
from support.pipelines import REGION_NAMES, generate_series, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers import cifti, nifti, scan_cache

VALUES = generate_series(0)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    for module in (cifti, nifti):
        monkeypatch.setattr(module, "MAX_CHUNK_VALUES", 200)


@pytest.fixture
def atlas(tmp_path):
    return str(pipelines.write_volume_atlas(tmp_path / "atlas.nii.gz"))


def extract_with_nilearn(image, atlas, confounds=None, sample_mask=None, **options):
    masker = NiftiLabelsMasker(atlas, standardize=None, reports=False, **options)
    return masker.fit_transform(image, confounds=confounds, sample_mask=sample_mask)


def test_ptseries_provides_region_names_and_repetition_time(tmp_path):
    samples = load_source(
        pipelines.write_ptseries(tmp_path / "x.ptseries.nii", VALUES, repetition_time=0.8)
    )
    np.testing.assert_array_equal(samples.values, VALUES)
    assert (samples.space.names, samples.repetition_time) == (REGION_NAMES, 0.8)


def test_pconn_is_detected_as_connectivity(tmp_path):
    matrix, axis = np.corrcoef(VALUES.T), pipelines.create_parcels_axis(REGION_NAMES)
    samples = load_source(pipelines.write_cifti(tmp_path / "x.pconn.nii", matrix, axis, axis))
    assert (samples.kind, samples.space.names) == ("connectivity", REGION_NAMES)
    np.testing.assert_allclose(samples.values, matrix - np.eye(6), atol=1e-6)


def test_dtseries_is_aligned_to_atlas_by_structure_and_vertex_index(tmp_path):
    def create_voxel_axis(*indices):
        coordinates = np.array([(index, 0, 0) for index in indices])
        return BrainModelAxis(
            "thalamus_left", coordinates, affine=np.eye(4), volume_shape=(4, 1, 1)
        )

    atlas_axis = (
        pipelines.create_surface_axis(range(6))
        + pipelines.create_surface_axis(range(6), "right")
        + create_voxel_axis(0, 1, 2)
    )
    labels = [1, 1, 2, 2, 0, 6, 3, 3, 3, 4, 4, 0, 5, 0, 5]
    atlas = pipelines.write_dlabel(tmp_path / "a.dlabel.nii", [labels], atlas_axis)
    scan_axis = (
        create_voxel_axis(2, 1, 0)
        + pipelines.create_surface_axis([0, 2, 3, 5], "right")
        + pipelines.create_surface_axis([1, 2, 3, 4])
    )
    data = generate_series(0, 40, 11)
    samples = load_source(
        pipelines.write_dtseries(tmp_path / "x.dtseries.nii", data, scan_axis), atlas=str(atlas)
    )
    means = [data[:, columns].mean(axis=1) for columns in ([7], [8, 9], [3, 4], [5], [0, 2])]
    np.testing.assert_allclose(samples.values, np.column_stack([*means, np.zeros(40)]), atol=1e-6)
    assert samples.space.names == REGION_NAMES


def test_ambiguous_map_or_mismatched_mesh_is_rejected(tmp_path):
    scan = pipelines.write_dtseries(tmp_path / "x.dtseries.nii", VALUES)
    with pytest.raises(InputError, match=r"`data\.read\.atlas` to a \.dlabel"):
        load_source(scan)
    ascending = np.repeat(range(1, 7), 2)
    atlas = str(pipelines.write_dlabel(tmp_path / "a.dlabel.nii", [ascending, ascending[::-1]]))
    with pytest.raises(InputError, match=r"1 \(map 0\), 2 \(map 1\).*atlas_map"):
        load_source(scan, atlas=atlas)
    np.testing.assert_array_equal(
        load_source(scan, atlas=atlas, atlas_map=2).values, VALUES[:, ::-1]
    )
    pipelines.write_dlabel(
        tmp_path / "a.dlabel.nii", brain_axis=pipelines.create_surface_axis(range(12), size=99)
    )
    with pytest.raises(InputError, match=r"20 vertices.*99 vertices"):
        load_source(scan, atlas=atlas)


def test_dlabel_with_zero_voxel_sizes_is_read(tmp_path):
    atlas = pipelines.write_dlabel(tmp_path / "a.dlabel.nii")
    with atlas.open("r+b") as file:
        file.seek(104)  # NIfTI-2's pixdim
        file.write(bytes(64))
    scan = pipelines.write_dtseries(tmp_path / "x.dtseries.nii", VALUES)
    np.testing.assert_array_equal(load_source(scan, atlas=str(atlas)).values, VALUES)


def test_resampled_atlas_matches_nilearn(tmp_path):
    labels = np.random.default_rng(0).integers(0, 5, (14, 4, 4)).astype(np.int16) * 10
    atlas = pipelines.write_volume_atlas(tmp_path / "a.nii", labels, np.diag([0.5, 0.5, 0.5, 1]))
    bold = pipelines.write_bold(
        tmp_path / "x.nii.gz", VALUES + 100, repetition_time=800, unit="msec"
    )
    samples = load_source(bold, atlas=str(atlas))
    has_signal = pipelines.write_volume_atlas(
        tmp_path / "mask.nii", pipelines.VOLUME_LABELS.clip(0, 1)
    )
    expected = extract_with_nilearn(bold, atlas, detrend=True, mask_img=has_signal)
    np.testing.assert_allclose(samples.values, expected, atol=1e-4)
    assert (samples.space.names, samples.repetition_time) == (["10", "20", "30", "40"], 0.8)


def test_region_outside_image_is_zero_and_keeps_its_name(tmp_path):
    labels = np.concatenate([pipelines.VOLUME_LABELS * 2, np.full((1, 2, 2), 3, np.int16)])
    atlas = pipelines.write_volume_atlas(tmp_path / "a_dseg.nii.gz", labels)
    pipelines.write_tsv(
        tmp_path / "a_dseg.tsv", [(n, f"r{n}") for n in range(13)], ["index", "name"]
    )
    samples = load_source(
        pipelines.write_bold(tmp_path / "x.nii", VALUES), atlas=str(atlas), detrend=False
    )
    np.testing.assert_allclose(samples.values, np.insert(VALUES, 1, 0, axis=1), atol=1e-6)
    assert samples.space.names[:3] == ["r2", "r3", "r4"]


@pytest.mark.parametrize("filters", [{}, {"high_pass": 0.01, "low_pass": 0.1}])
def test_default_cleaning_matches_nilearn_simple_strategy(tmp_path, atlas, filters):
    pipelines.write_fmriprep(tmp_path, pipelines.RUNS[:1], ["MNI"], frame_count=120)
    [bold] = tmp_path.rglob("*preproc_bold.nii.gz")
    confounds, sample_mask = load_confounds_strategy(str(bold), "simple")
    expected = extract_with_nilearn(
        bold, atlas, confounds, sample_mask, detrend=True, t_r=2, **filters
    )
    assert expected.shape == (118, 6)
    np.testing.assert_allclose(
        load_source(bold, atlas=atlas, **filters).values, expected, atol=2e-3
    )


def test_named_confounds_and_scrubbing_match_nilearn(tmp_path, atlas):
    pipelines.write_fmriprep(tmp_path, pipelines.RUNS[:1], ["MNI"])
    [bold] = tmp_path.rglob("*preproc_bold.nii.gz")
    confounds, _ = load_confounds(str(bold), ["motion", "global_signal"], motion="basic")
    sample_mask = np.delete(np.arange(60), [0, 1, 20])
    samples = load_source(
        bold, atlas=atlas, confounds="trans_?,rot_?,global_signal", max_displacement=0.5
    )
    # nilearn's `detrend` would ignore the gap that censoring leaves.
    expected = extract_with_nilearn(bold, atlas, confounds.assign(time=range(60)), sample_mask)
    expected -= expected.mean(axis=0)
    np.testing.assert_allclose(samples.values, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["x_motion.txt", "rp_x.txt", "x_bold.par"])
def test_motion_sidecar_is_regressed_out_and_not_listed_as_scan(tmp_path, atlas, name):
    bold = pipelines.write_bold(tmp_path / "x_bold.nii", VALUES)
    np.savetxt(tmp_path / name, generate_series(1))
    expected = extract_with_nilearn(bold, atlas, generate_series(1), detrend=True)
    np.testing.assert_allclose(load_source(tmp_path, atlas=atlas).values, expected, atol=1e-4)


def test_constant_region_is_zero_after_cleaning(tmp_path, atlas):
    bold = pipelines.write_bold(tmp_path / "x_bold.nii", np.where(np.arange(6) == 2, 977.7, VALUES))
    np.savetxt(tmp_path / "x_motion.txt", generate_series(1))
    assert not load_source(bold, atlas=atlas, high_pass=0.01).values[:, 2].any()


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda bold, table: table.unlink(), {}, "found no confounds"),
        (lambda bold, table: pipelines.write_confounds(table, 59), {}, "59 rows for the 60 frames"),
        (lambda bold, table: bold.write_bytes(bold.read_bytes()[:-99]), {}, "not a valid NIfTI"),
        (lambda bold, table: bold.write_bytes(bold.read_bytes()[:-8] + bytes(8)), {}, "CRC"),
        (lambda bold, table: pipelines.write_volume_atlas(bold), {}, "is not 4D"),
        (lambda bold, table: None, {"confounds": "pulse"}, "confounds` includes pulse"),
        (lambda bold, table: None, {"low_pass": 0.3}, "not below the Nyquist frequency"),
        (lambda bold, table: None, {"max_displacement": 0.01}, "too few to clean"),
        (lambda bold, table: None, {"atlas": None}, "`data.read.atlas`"),
    ],
)
def test_invalid_image_or_cleaning_options_are_rejected(tmp_path, atlas, corrupt, options, message):
    pipelines.write_fmriprep(tmp_path, pipelines.RUNS[:1], ["MNI"])
    [bold], [table] = tmp_path.rglob("*preproc_bold.nii.gz"), tmp_path.rglob("*timeseries.tsv")
    corrupt(bold, table)
    with pytest.raises(InputError, match=message):
        load_source(bold, **{"atlas": atlas} | options)


def test_single_map_of_fractions_is_rejected(tmp_path):
    bold = pipelines.write_bold(tmp_path / "x.nii", VALUES)
    fractions = pipelines.write_volume_atlas(
        tmp_path / "a.nii", pipelines.VOLUME_LABELS / np.float32(7)
    )
    with pytest.raises(InputError, match="Use a label image"):
        load_source(bold, atlas=str(fractions))


def test_parcellation_is_cached_per_atlas(tmp_path, atlas, monkeypatch):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 1000)
    bold = pipelines.write_bold(tmp_path / "x.nii", VALUES)
    first = load_source(bold, atlas=atlas)
    with monkeypatch.context() as patch:
        patch.delattr(nifti, "open_image")
        cached = load_source(bold, atlas=atlas, detrend=False)
    np.testing.assert_allclose(cached.values, VALUES, atol=1e-6)
    assert (cached.space.atlas, cached.repetition_time) == (first.space.atlas, 2)
    pipelines.write_volume_atlas(tmp_path / "atlas.nii.gz", (7 - pipelines.VOLUME_LABELS) % 7)
    np.testing.assert_allclose(
        load_source(bold, atlas=atlas).values, first.get_values(0)[:, ::-1], atol=1e-6
    )


def test_parcellated_real_dtseries_matches_real_ptseries(real_data_directory):
    directory = real_data_directory / "formats/cifti"
    [dense], [parcellated] = directory.glob("*.dtseries.nii"), directory.glob("*.ptseries.nii")
    actual = load_source(dense, atlas=str(next(directory.glob("Conte69*.dlabel.nii"))), atlas_map=1)
    np.testing.assert_allclose(actual.values, nibabel.load(parcellated).get_fdata(), rtol=1e-6)
    assert actual.space.names == load_source(parcellated).space.names
    schaefer = load_source(dense, atlas=str(next(directory.glob("Schaefer*"))))
    assert (schaefer.space.size, schaefer.space.names[0]) == (100, "7Networks_LH_Vis_1")
    assert schaefer.values.min() > 0


@pytest.mark.parametrize("filters", [{}, {"high_pass": 0.008, "low_pass": 0.1}])
def test_haxby_runs_match_nilearn_masker(real_data_directory, filters):
    directory = real_data_directory / "formats/haxby"
    samples = load_source(directory, atlas=str(directory / "atlas.nii.gz"), **filters)
    assert len(samples) == 4
    for index, name in enumerate(samples.get_column("path")):
        image = nibabel.load(directory / name)
        image = nibabel.Nifti1Image(image.get_fdata(), image.affine)
        motion = np.loadtxt(directory / name.replace("bold.nii.gz", "motion.txt"))
        options = {"detrend": True, "t_r": 2.5} | filters
        expected = extract_with_nilearn(image, directory / "atlas.nii.gz", motion, **options)
        np.testing.assert_allclose(samples.get_values(index), expected, atol=1e-3)


def test_real_fmriprep_confounds_are_regressed_out_and_rejected_as_scans(
    real_data_directory, tmp_path, atlas
):
    [table] = (real_data_directory / "formats/fmriprep").glob("*.tsv")
    (tmp_path / "renamed.tsv").write_bytes(table.read_bytes())
    for path in (table, tmp_path / "renamed.tsv"):
        with pytest.raises(InputError, match="confounds"):
            load_source(path)
    bold = pipelines.write_bold(
        tmp_path / "test-v21_space-MNI_desc-preproc_bold.nii.gz", VALUES[:30]
    )
    for file in table.parent.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "m.csv").write_text(f"path,confounds_file\n{bold.name},{table.name}\n")
    confounds, sample_mask = load_confounds(str(bold), ["motion"], motion="derivatives")
    samples = load_source(
        tmp_path / "m.csv", atlas=atlas, confounds="trans_?,rot_?,[tr]*_?_derivative1"
    )
    expected = extract_with_nilearn(bold, atlas, confounds, sample_mask, detrend=True)
    np.testing.assert_allclose(samples.values, expected, atol=1e-3)
