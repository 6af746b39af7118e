"""Coverage, templates, probabilistic atlases and GIFTI surfaces."""

import sys

import joblib
import nibabel
import numpy as np
import pytest
from nibabel.freesurfer import write_annot
from nibabel.gifti import GiftiDataArray, GiftiImage, GiftiLabel
from nilearn.maskers import NiftiMapsMasker
from support import pipelines
from support.pipelines import VOLUME_LABELS, generate_series, load_source, write_volume_atlas

from brain_decoding.errors import InputError
from brain_decoding.readers import cifti, gifti, nifti, scan_cache

VALUES = generate_series(0)
VOXELS = 100 + generate_series(1, 28, 40).reshape(7, 2, 2, 40)
VERTEX_KEYS, SURFACE_NAMES = np.array([0, 1, 1, 2, 2, 2]), ["unknown", "cuneus", "insula"]


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    for module in (cifti, gifti, nifti):
        monkeypatch.setattr(module, "MAX_CHUNK_VALUES", 100)


def load_image(source, atlas):
    return load_source(source, atlas=str(atlas), confounds="none", detrend=False)


@pytest.mark.parametrize("outside", ["mask", 0, np.nan])
def test_regions_are_means_of_covered_voxels_or_missing(tmp_path, monkeypatch, outside):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 1000)
    atlas, mask = write_volume_atlas(tmp_path / "atlas.nii"), np.ones((7, 2, 2), np.int16)
    mask[1, 0], mask[2, 0], mask[2, 1, 0] = 0, 0, 0  # 50% of region 1 and 25% of region 2 remain
    bold = write_volume_atlas(tmp_path / "sub-1_task-a_space-MNI_desc-preproc_bold.nii", VOXELS)
    load_image(bold, atlas)  # this cache entry must not be reused
    if outside == "mask":
        write_volume_atlas(tmp_path / "sub-1_task-a_space-MNI_desc-brain_mask.nii.gz", mask)
    else:
        write_volume_atlas(bold, np.where(mask[..., None], VOXELS, np.float32(outside)))
    samples, expected = load_image(bold, atlas), VOXELS[1:].mean(axis=(1, 2)).T
    expected[:, 0], expected[:, 1] = VOXELS[1, 1].mean(axis=0), 0
    np.testing.assert_allclose(samples.values, expected, rtol=1e-6)
    assert samples.runs[0].missing_regions == [1]
    cached = load_image(bold, atlas)
    assert cached.runs[0].coverage.tolist() == [50, 25, 100, 100, 100, 100]
    permuted = cached.permute_regions([2, 0, 3, 4, 5, 1])
    assert permuted.runs[0].coverage.tolist() == [100, 50, 100, 100, 100, 25]


def test_each_map_of_a_file_has_its_own_coverage(tmp_path):
    maps = VOXELS[..., :3].copy()
    maps[1, 0, 0, 0], maps[3, 0, :, 2] = np.nan, 0
    atlas = str(write_volume_atlas(tmp_path / "atlas.nii"))
    samples = load_source(write_volume_atlas(tmp_path / "x.nii", maps), "activation", atlas=atlas)
    first, second, third = (run.coverage for run in samples.runs)
    assert (first.tolist(), second) == ([75, 100, 100, 100, 100, 100], None)
    assert third.tolist() == [100, 100, 50, 100, 100, 100]


def test_voxel_with_one_nan_is_excluded_from_every_frame(tmp_path):
    voxels = VOXELS.copy()
    voxels[1, 0, :, 7] = np.nan
    bold = write_volume_atlas(tmp_path / "x.nii.gz", voxels)
    samples = load_image(bold, write_volume_atlas(tmp_path / "atlas.nii"))
    np.testing.assert_allclose(samples.values[:, 0], VOXELS[1, 1].mean(axis=0), rtol=1e-6)


def test_frames_in_which_only_some_regions_have_data_are_not_read_as_zeros(tmp_path):
    voxels = VOXELS.copy()
    voxels[1:4, ..., 7] = voxels[4:, ..., 9] = np.nan  # as many gaps in every region's voxels
    bold = write_volume_atlas(tmp_path / "x.nii.gz", voxels)
    with pytest.raises(InputError, match="6 of the 6 regions"):
        load_image(bold, write_volume_atlas(tmp_path / "atlas.nii"))


@pytest.mark.parametrize("has_isal", [True, False])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2"])
def test_compressed_run_is_read_and_verified(tmp_path, monkeypatch, has_isal, dtype):
    if not has_isal:
        monkeypatch.setitem(sys.modules, "isal", None)
    header, voxels = nibabel.Nifti1Header(endianness=dtype[0]), VOXELS.astype(dtype)
    image = nibabel.Nifti1Image(voxels, np.eye(4), header, dtype=dtype)
    image.to_filename(bold := tmp_path / "x.nii.gz")
    atlas, contents = write_volume_atlas(tmp_path / "atlas.nii"), bold.read_bytes()
    expected = voxels[1:].mean(axis=(1, 2)).T
    np.testing.assert_allclose(load_image(bold, atlas).values, expected, rtol=1e-6)
    for damaged in (contents[:-40], contents[:-8] + bytes(4) + contents[-4:]):
        bold.write_bytes(damaged)
        with pytest.raises(InputError, match=r"x\.nii\.gz: not a valid NIfTI image"):
            load_image(bold, atlas)


def test_runs_parcellated_in_threads_keep_their_order_and_their_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    atlas = write_volume_atlas(tmp_path / "atlas.nii")
    runs = [np.roll(VOXELS, shift, axis=3) for shift in range(9)]
    paths = [write_volume_atlas(tmp_path / f"s{i}/a.nii.gz", run) for i, run in enumerate(runs)]
    samples = load_image(pattern := tmp_path / "{subject}/{label}.nii.gz", atlas)
    expected = np.vstack([run[1:].mean(axis=(1, 2)).T for run in runs])
    np.testing.assert_allclose(samples.values, expected, rtol=1e-6)
    paths[4].write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"s4.a\.nii\.gz: not a valid"):
        load_image(pattern, atlas)


def test_dtseries_region_with_mostly_empty_vertices_is_missing(tmp_path):
    values = generate_series(0, 40, 12) * ([0] * 4 + [1] * 7 + [np.nan])
    scan = pipelines.write_dtseries(
        tmp_path / "x.dtseries.nii", values, pipelines.create_surface_axis(range(12))
    )
    atlas = pipelines.write_dlabel(tmp_path / "a.dlabel.nii", [np.repeat([1, 2], 6)])
    expected = np.c_[np.zeros(40), values[:, 6:11].mean(axis=1)]
    np.testing.assert_allclose((samples := load_image(scan, atlas)).values, expected, atol=1e-6)
    assert samples.runs[0].coverage.tolist() == [33, 83]


def test_atlas_outside_the_field_of_view_is_reported_or_rejected(tmp_path, caplog):
    bold, affine = write_volume_atlas(tmp_path / "x.nii", VOXELS), np.eye(4)
    affine[0, 3] = 2
    samples = load_image(bold, write_volume_atlas(tmp_path / "a.nii", affine=affine))
    assert samples.runs[0].missing_regions == [4, 5]
    assert "mostly outside the image" in caplog.text
    affine[:3, 3] = 0, 1, 1  # one voxel in four of each region remains
    with pytest.raises(InputError, match=r"6 of the 6 regions of `data.read.atlas` .*b\.nii"):
        load_image(bold, write_volume_atlas(tmp_path / "b.nii", affine=affine))


def test_atlas_without_orientation_is_not_resampled(tmp_path):
    nibabel.Nifti1Image(VOLUME_LABELS, None).to_filename(tmp_path / "a.nii")
    with pytest.raises(InputError, match="neither a qform nor an sform"):
        load_image(write_volume_atlas(tmp_path / "x.nii", VOXELS), tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("space", "atlas_name", "outcome"),
    [
        ("MNI152NLin6ASym", "tpl-MNI152NLin6Asym_dseg", "accepted"),
        ("MNI152NLin2009cAsym", "atlas_space-MNI152", "accepted"),
        ("MNIInfant+2", "tpl-MNIInfant_cohort-2_dseg", "accepted"),
        ("T1w", "sub-1_space-T1w_dseg", "accepted"),
        ("MNI152NLin2009cAsym", "tpl-MNI152NLin6Asym_dseg", "warning"),
        ("MNI152NLin2009cAsym", "Schaefer2018_order_FSLMNI152_2mm", "warning"),
        ("T1w", "atlas", "warning"),
        ("T1w", "tpl-MNI152NLin6Asym_dseg", "error"),
        ("MNIPediatricAsym_cohort-1", "tpl-MNI152NLin6Asym_dseg", "error"),
        ("MNIPediatricAsym_cohort-1", "tpl-MNIPediatricAsym_cohort-2_dseg", "error"),
    ],
)
def test_atlas_template_is_compared_with_image_space(tmp_path, caplog, space, atlas_name, outcome):
    bold = pipelines.write_bold(tmp_path / f"sub-1_task-a_space-{space}_bold.nii", VALUES)
    atlas = write_volume_atlas(tmp_path / f"{atlas_name}.nii")
    if outcome == "error":
        with pytest.raises(InputError, match=f"is in {space}, but `data.read.atlas` is in MNI"):
            load_image(bold, atlas)
    else:
        load_image(bold, atlas)
        assert (f"{space}, but `data.read.atlas`" in caplog.text) == (outcome == "warning")


def test_different_templates_cannot_share_an_atlas(tmp_path):
    for index in (1, 2):
        name = f"sub-{index}_task-a_space-MNIPediatricAsym_cohort-{index}_bold.nii"
        pipelines.write_bold(tmp_path / name, generate_series(index))
    with pytest.raises(InputError, match=r"template is MNIPediatricAsym_cohort-2.*_cohort-1"):
        load_image(tmp_path / "*_bold.nii", write_volume_atlas(tmp_path / "atlas.nii"))


@pytest.mark.parametrize("voxel_size", [1, 0.5])
@pytest.mark.parametrize("has_mask", [False, True])
def test_probabilistic_atlas_matches_nilearn(tmp_path, voxel_size, has_mask):
    shape = [int((length - 1) / voxel_size) + 1 for length in (7, 2, 2)]
    maps = np.random.default_rng(0).uniform(-0.5, 1, (*shape, 5)).clip(0).astype(np.float32)
    atlas = write_volume_atlas(tmp_path / "maps.nii.gz", maps, np.diag([*[voxel_size] * 3, 1]))
    bold, mask = write_volume_atlas(tmp_path / "sub-1_task-a_bold.nii", VOXELS), None
    if has_mask:
        mask = tmp_path / "sub-1_task-a_desc-brain_mask.nii"
        write_volume_atlas(mask, VOLUME_LABELS.clip(0, 1))
    expected = NiftiMapsMasker(atlas, mask, standardize=None, reports=False).fit_transform(bold)
    np.testing.assert_allclose(load_image(bold, atlas).values, expected, atol=1e-3)


def write_surface_series(directory, hemisphere, is_matrix=False, vertex_count=6):
    values = generate_series(hemisphere, 40, vertex_count)
    arrays = [
        GiftiDataArray(array, meta={"TimeStep": "800.0"})
        for array in ([values.T] if is_matrix else values)
    ]
    path = directory / f"sub-1_task-a_hemi-{hemisphere}_space-fsaverage5_bold.func.gii"
    GiftiImage(darrays=arrays).to_filename(path)
    return values


def write_surface_atlas(path, keys):
    if path.suffix == ".annot":
        write_annot(
            path, keys, np.array([[index + 1, 0, 0, 0] for index in range(3)]), SURFACE_NAMES
        )
        return
    image = GiftiImage(darrays=[GiftiDataArray(keys.astype(np.int32), "label")])
    for key, name in enumerate(SURFACE_NAMES):
        image.labeltable.labels.append(label := GiftiLabel(key))
        label.label = name
    image.to_filename(path)


@pytest.mark.parametrize("is_matrix", [False, True])
@pytest.mark.parametrize(
    "names", [("lh.aparc.annot", "rh.aparc.annot"), ("a.L.32k.label.gii", "a.R.32k.label.gii")]
)
def test_gifti_hemispheres_are_parcellated_and_joined(tmp_path, names, is_matrix):
    left, right = (write_surface_series(tmp_path, hemisphere, is_matrix) for hemisphere in "LR")
    write_surface_atlas(tmp_path / names[0], VERTEX_KEYS)
    write_surface_atlas(tmp_path / names[1], VERTEX_KEYS[::-1])
    regions = left[:, 1:3], left[:, 3:], right[:, 3:5], right[:, :3]
    for name in names:
        samples = load_image(tmp_path / "*.func.gii", tmp_path / name)
        expected = np.column_stack([values.mean(axis=1) for values in regions])
        np.testing.assert_allclose(samples.values, expected, atol=1e-6)
        assert samples.space.names == ["lh.cuneus", "lh.insula", "rh.cuneus", "rh.insula"]
        assert samples.repetition_time == 0.8


def test_gifti_problems_are_named(tmp_path, caplog):
    source, atlas = tmp_path / "*.func.gii", tmp_path / "lh.aparc.annot"
    write_surface_series(tmp_path, "L")
    with pytest.raises(InputError, match=r"GIFTI .* Set `data\.read\.atlas` to .*\.annot"):
        load_source(source)
    write_surface_atlas(atlas, VERTEX_KEYS)
    assert load_image(source, atlas).space.size == 2
    assert "Read one hemisphere" in caplog.text
    write_surface_series(tmp_path, "R", vertex_count=9)
    with pytest.raises(InputError, match="found no right hemisphere"):
        load_image(source, atlas)
    write_surface_atlas(tmp_path / "rh.aparc.annot", VERTEX_KEYS)
    with pytest.raises(InputError, match=r"9 vertices, but the atlas .*rh\.aparc\.annot has 6"):
        load_image(source, atlas)


def test_oversized_gifti_is_rejected_before_parsing(tmp_path):
    (path := tmp_path / "x.L.func.gii").write_text('<GIFTI><DataArray Dim0="99999" Dim1="99999">')
    write_surface_atlas(tmp_path / "lh.a.annot", VERTEX_KEYS)
    with pytest.raises(InputError, match="past the limit of 2 GiB"):
        load_image(path, tmp_path / "lh.a.annot")
