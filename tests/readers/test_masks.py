"""Voxels and grayordinates as features, and their geometry."""

import json
import shutil
import tracemalloc

import nibabel
import numpy as np
import pytest
from nibabel.cifti2 import BrainModelAxis, ScalarAxis
from nilearn.masking import apply_mask
from nilearn.signal import clean
from support import pipelines
from support.pipelines import create_surface_axis, generate_series, load_source

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.errors import InputError
from brain_decoding.readers import cifti, denoising, masks, nifti, scan_cache
from brain_decoding.readers.feature_image import create_feature_image, get_image_suffix
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sources import SourceConfig, load_samples, read_source
from brain_decoding.reports.inspection import format_inspection

AFFINE = np.array([[-2, 0, 0, 10], [0, 2, 0, -6], [0, 0, 3, 1], [0, 0, 0, 1]], float)
MASK = np.random.default_rng(0).random((5, 4, 3)) < 0.7
BOLD = 100 + generate_series(0, 60, 40).reshape(5, 4, 3, 40)
VOXELS = BrainModelAxis(
    "thalamus_left", np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1]]), None, AFFINE, (2, 2, 2)
)


def write_image(path, values, affine=AFFINE):
    image = nibabel.Nifti1Image(np.asarray(values, np.float32), affine)
    if image.ndim == 4:
        image.header.set_zooms((*image.header.get_zooms()[:3], 2))
    image.to_filename(pipelines.create_parent(path))
    return str(path)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch, request):
    for module in () if "limit" in request.node.name else (cifti, denoising, nifti):
        monkeypatch.setattr(module, "MAX_CHUNK_VALUES", 200)


@pytest.fixture
def mask(tmp_path):
    return write_image(tmp_path / "mask.nii.gz", MASK)


@pytest.fixture
def bold(tmp_path):
    return write_image(tmp_path / "run.nii.gz", BOLD)


@pytest.mark.parametrize(
    "options", [{}, {"detrend": False}, {"high_pass": 0.02}, {"confounds": "motion"}]
)
def test_masked_series_equal_nilearn(tmp_path, bold, mask, options):
    motion = generate_series(1) if "confounds" in options else None
    if motion is not None:
        np.savetxt(tmp_path / "rp_run.txt", motion)
    expected = clean(
        apply_mask(bold, mask).astype(float),
        detrend=options.get("detrend", True),
        standardize=None,
        confounds=motion,
        high_pass=options.get("high_pass"),
        t_r=2,
    )
    samples = load_source(bold, mask=mask, **options)
    assert samples.space.is_dense
    np.testing.assert_allclose(samples.values, expected, atol=1e-4)


def test_detrending_skips_censored_frames_and_incomplete_voxels(tmp_path, mask):
    values, first_voxel = BOLD.copy(), tuple(np.argwhere(MASK)[0])
    values[..., 5:9] = values[(*first_voxel, 20)] = np.nan
    samples = load_source(write_image(tmp_path / "run.nii", values), mask=mask)
    frames = np.delete(np.arange(40), range(5, 9))
    expected = BOLD[MASK].T[frames]
    expected -= np.vander(frames, 2) @ np.polyfit(frames, expected, 1)
    expected[:, 0] = 0
    assert samples.runs[0].missing_regions == [0]
    np.testing.assert_allclose(samples.values, expected, atol=1e-4)


def test_error_names_constant_features_as_voxels(tmp_path, mask):
    with pytest.raises(InputError, match=f"{MASK.sum()} of {MASK.sum()} voxels are constant"):
        load_source(write_image(tmp_path / "run.nii", np.ones_like(BOLD)), mask=mask)


def test_bids_directory_with_mask_gives_blocks_with_runs(tmp_path, mask, caplog):
    for run in (1, 2):
        write_image(tmp_path / f"sub-1_task-a_run-0{run}_bold.nii.gz", BOLD + run)
        events = (0, 20, "face"), (30, 20, "house")
        pipelines.write_events(tmp_path / f"sub-1_task-a_run-0{run}_events.tsv", *events)
    rows = load_source(tmp_path, mask=mask, events=True).metadata
    assert (rows["subject"] + rows["run"] + rows["label"]).tolist() == [
        f"sub-1{run}{label}" for run in "12" for label in ("face", "house")
    ]
    assert "Skipped" not in caplog.text


def test_finer_mask_is_resampled_to_the_image(tmp_path, bold, mask):
    affine = AFFINE @ nibabel.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    fine = write_image(tmp_path / "fine.nii", np.kron(MASK, np.ones((3, 3, 3))), affine)
    assert load_source(bold, mask=fine).space == load_source(bold, mask=mask).space


def test_flipped_image_is_aligned_by_coordinates(tmp_path, bold, mask):
    image = nibabel.as_closest_canonical(nibabel.load(bold))
    flipped = write_image(tmp_path / "run_flipped.nii.gz", image.get_fdata(), image.affine)
    both = load_source(tmp_path / "run*.nii.gz", mask=mask)
    np.testing.assert_allclose(both.get_values(0), both.get_values(1), atol=1e-5)
    model, new = load_source(bold, mask=mask), load_source(flipped, mask=mask)
    order = new.space.find_permutation(model.space, "new", "model")
    np.testing.assert_allclose(new.values[:, order], model.values, atol=1e-5)
    assert not new.space.is_compatible(model.space)


def test_other_mask_of_equal_size_is_rejected(tmp_path, bold, mask):
    shifted = write_image(tmp_path / "shifted.nii", np.roll(MASK, 1))
    model, new = (load_source(bold, mask=path).space for path in (mask, shifted))
    assert model.size == new.size
    with pytest.raises(InputError, match="not at the locations"):
        new.find_permutation(model, "new", "model")
    with pytest.raises(InputError, match="regions of an atlas"):
        FeatureSpace(model.size, atlas="AAL").find_permutation(model, "new", "model")


def test_saved_geometry_replaces_a_moved_mask(tmp_path, bold, mask):
    samples = load_source(bold, mask=mask)
    space = FeatureSpace(**json.loads(json.dumps(vars(samples.space))))
    shutil.move(mask, tmp_path / "moved.nii.gz")
    config = SourceConfig(bold, read=ReadOptions(mask=mask).for_new_source())
    restored = load_samples(config, space.size, space)
    assert restored.space.is_compatible(space)
    np.testing.assert_array_equal(restored.values, samples.values)


def test_feature_image_restores_voxels(bold, mask):
    samples = load_source(bold, mask=mask, detrend=False, match_regions=False)
    image = create_feature_image(samples.space, samples.values[:2], ["a", "b"])
    np.testing.assert_array_equal(image.get_fdata(), BOLD[..., :2] * MASK[..., None])
    np.testing.assert_array_equal(image.affine, AFFINE)


@pytest.mark.parametrize("is_label_file", [False, True])
def test_cifti_mask_matches_grayordinates_and_restores_them(tmp_path, is_label_file):
    axis, values = create_surface_axis([2, 3, 5, 7]) + VOXELS, generate_series(0, 40, 7)
    mask_axis = create_surface_axis([1, 3, 5, 7, 9]) + VOXELS
    selection = [[0, 1, 0, 1, 1, 1, 0, 1]]
    if is_label_file:
        mask = pipelines.write_dlabel(tmp_path / "m.dlabel.nii", selection, mask_axis)
    else:
        path = tmp_path / "m.dscalar.nii"
        mask = pipelines.write_cifti(path, selection, ScalarAxis(["m"]), mask_axis)
    path = pipelines.write_dtseries(tmp_path / "run.dtseries.nii", values, axis)
    samples = load_source(path, mask=str(mask))
    expected = values[:, [1, 3, 0, 6, 4]] * [1, 1, 0, 1, 1]  # the scan lacks vertex 9
    np.testing.assert_array_equal(samples.values, expected)
    space = FeatureSpace(**json.loads(json.dumps(vars(samples.space))))
    output = tmp_path / f"output{get_image_suffix(space)}"
    create_feature_image(space, expected[:1], ["first"]).to_filename(output)
    names, brain_axis = map(nibabel.load(output).header.get_axis, (0, 1))
    assert list(names.name) == ["first"]
    assert brain_axis == mask_axis[[1, 3, 4, 7, 5]]
    restored = load_samples(SourceConfig(str(path)), space.size, space)
    np.testing.assert_array_equal(restored.values, expected)


def test_cache_depends_on_mask_contents(tmp_path, bold, mask, monkeypatch):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 0)
    assert load_source(bold, mask=mask).space == load_source(bold, mask=mask).space
    write_image(tmp_path / "mask.nii.gz", ~MASK)
    assert load_source(bold, mask=mask).space.size == (~MASK).sum()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (MASK * 0, "is empty"),
        (BOLD[..., 0], "Threshold it"),
        (BOLD, "single volume"),
        (np.ones((5, 4, 3)), "past the limit of 50"),
    ],
)
def test_invalid_mask_is_rejected(tmp_path, bold, values, message, monkeypatch):
    monkeypatch.setattr(masks, "MAX_FEATURES", 50)
    with pytest.raises(InputError, match=message):
        load_source(bold, mask=write_image(tmp_path / "mask.nii", values))


def test_mask_is_rejected_with_atlas_or_parcellated_scans(tmp_path, mask):
    with pytest.raises(InputError, match="Omit one"):
        ReadOptions(mask=mask, atlas=mask)
    np.save(tmp_path / "scan.npy", generate_series(0))
    with pytest.raises(InputError, match="applies to NIfTI"):
        load_source(tmp_path / "scan.npy", mask=mask)


@pytest.mark.parametrize(("kind", "frame_count"), [("series", 16), ("activation", 2)])
def test_inspection_at_the_voxel_limit_uses_linear_memory(tmp_path, kind, frame_count):
    shape, rng = (100, 50, 40), np.random.default_rng(0)
    for subject in "ab":
        write_image(tmp_path / f"{subject}_x.nii", rng.random((*shape, frame_count), np.float32))
    options = ReadOptions(mask=write_image(tmp_path / "mask.nii", np.ones(shape)))
    tracemalloc.start()
    report = read_source(SourceConfig(str(tmp_path / "{subject}_{label}.nii"), kind, options))[0]
    lines = format_inspection(report)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "200000 voxels of 2 x 2 x 3 mm on a 100 x 50 x 40 grid" in "".join(lines)
    assert peak_bytes < 2**28


def test_haxby_loads_with_its_mask(real_data_directory):
    root = real_data_directory / "haxby"
    samples = load_source(root, mask=str(root / "mask.nii.gz"), events=True)
    assert (len(samples), samples.space.size, samples.metadata["run"].nunique()) == (96, 530, 12)
