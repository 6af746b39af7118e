"""Activation maps as vectors, tables and images."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel.cifti2 import ScalarAxis
from nibabel.gifti import GiftiDataArray, GiftiImage
from scipy.io import savemat
from support import pipelines
from support.pipelines import REGION_NAMES, VOLUME_LABELS, generate_series, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers.in_memory import read_arrays
from brain_decoding.readers.options import ReadOptions
from brain_decoding.splitting.scan_index import find_same_scan_pairs

VALUES = generate_series(0, 8)
TABLE = pd.DataFrame(VALUES, columns=REGION_NAMES).assign(
    Subject=[1, 1, 2, 2, 3, 3, 4, 4], label=["face", "house"] * 4
)
VECTOR_WRITERS = {
    "flat.npy": np.save,
    "row.npy": lambda path, values: np.save(path, values[None]),
    "column.npy": lambda path, values: np.save(path, values[:, None]),
    "map.npz": lambda path, values: np.savez(path, betas=values, tr=2.0),
    "map.mat": lambda path, values: savemat(path, {"betas": values}),
    "column.txt": np.savetxt,
    "row.csv": lambda path, values: np.savetxt(path, values[None], delimiter=","),
    "series.csv": lambda path, values: pd.Series(values).to_csv(path),
    "named.csv": lambda path, values: pd.Series(values, REGION_NAMES, name="beta").to_csv(path),
    "named.tsv": lambda path, values: pipelines.write_tsv(path, values[None], REGION_NAMES),
}


def load_maps(source, **options):
    return load_source(source, "activation", **options)


@pytest.mark.parametrize("name", VECTOR_WRITERS)
def test_vector_is_one_sample_and_needs_the_kind(tmp_path, name):
    VECTOR_WRITERS[name](tmp_path / name, VALUES[0])
    samples = load_maps(tmp_path / name)
    np.testing.assert_array_equal(samples.values, VALUES[:1])
    assert (samples.kind, samples.runs[0].frame_count) == ("activation", 1)
    assert samples.space.names == (REGION_NAMES if name.startswith("named") else None)
    with pytest.raises(InputError, match=r"`data\.kind` to activation"):
        load_source(tmp_path / name)


def test_fragments_select_rows(tmp_path):
    np.save(tmp_path / "face.npy", VALUES)
    np.savez(tmp_path / "all.npz", first=VALUES, second=-VALUES[0])
    (tmp_path / "scans.csv").write_text("path\nface.npy#3\nall.npz#first/1\nall.npz#second\n")
    np.testing.assert_array_equal(load_maps(tmp_path).values, [VALUES[3], VALUES[1], -VALUES[0]])
    samples = load_maps(tmp_path / "{label}.npy#{subject}")
    np.testing.assert_array_equal(samples.values, VALUES)
    assert samples.get_column("subject").tolist() == list("01234567")
    transposed = load_maps(tmp_path / "face.npy", layout="regions_by_frames")
    np.testing.assert_array_equal(transposed.values, VALUES.T)
    for source, message in (("face.npy#8", "no such map"), ("all.npz", "data.read.variable")):
        with pytest.raises(InputError, match=message):
            load_maps(tmp_path / source)


@pytest.mark.parametrize(
    "options", [{"index": False}, {}, {"sep": ";", "decimal": ",", "index": False}, None]
)
def test_table_is_a_source_without_its_covariates(tmp_path, options):
    table = TABLE.assign(age=np.arange(8) + 20.5, code=[0, 1] * 4, scanner="A")
    path = tmp_path / ("betas.xlsx" if options is None else "betas.csv")
    table.to_excel(path, index=False) if options is None else table.to_csv(path, **options)
    samples = load_maps(path)
    np.testing.assert_array_equal(samples.values, VALUES)
    assert samples.space.names == REGION_NAMES
    assert list(samples.metadata) == ["path", "subject", "label", "age", "code", "scanner"]
    assert samples.labels.tolist() == TABLE["label"].tolist()
    assert load_maps(path, label="code", classes="1").get_column("subject").tolist() == list("1234")


def test_table_under_default_kind_is_one_scan_or_names_the_kind(tmp_path):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match=r"several subjects.*`data\.kind` to activation"):
        load_source(path)
    TABLE.drop(columns="Subject").to_csv(path, index=False)
    for source in (path, tmp_path):
        samples = load_source(source)
        assert len(samples) == 1
        np.testing.assert_array_equal(samples.values, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5\n1,25\n-3,75\n", "decimal comma"),
        ("label,a,b\nx,0.5,1.5\ny,0.2,1.o\nz,0.1,0.3\n", "line 3: '1.o' is not a number"),
        ("0\n0.5\n1.5\n", "data.read.header"),
        ("0.5\n\n1.5\n2.5\n", "may be a missing value"),
        ("#DIV/0!\n1.5\n2.5\n", "line 1"),
        ("label,a,b\nx,0.5,1.5\nTotal,0.5,1.5\n", "line 3: .* summary"),
        ("label,a,b\n,mm,mm\nx,0.5,1.5\ny,0.1,1.2\n", "line 2: .* no subject or label"),
        ("0.5,inf,1.5\n", "infinity"),
        ("0,0,0\n", "constant or missing"),
    ],
)
def test_invalid_text_is_rejected(tmp_path, text, message):
    (tmp_path / "maps.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_maps(tmp_path / "maps.csv")


def test_nan_in_a_vector_is_missing_and_zero_is_not(tmp_path):
    (tmp_path / "map.txt").write_text("n/a\n0.5\n0\n2\n")
    samples = load_maps(tmp_path / "map.txt")
    assert samples.values.tolist() == [[0, 0.5, 0, 2]]
    assert samples.runs[0].missing_regions == [0]


@pytest.mark.parametrize("missing_value", [np.nan, 0])
def test_regional_means_exclude_each_maps_missing_voxels(tmp_path, missing_value):
    volumes = generate_series(1, 28, 2).reshape(7, 2, 2, 2)
    volumes[1, 0, 0, 0] = volumes[2, :, :, 1] = np.nan
    expected = np.ma.masked_invalid(volumes[1:]).reshape(6, 4, 2).mean(axis=1).filled(0).T
    path = tmp_path / "maps.nii.gz"
    nibabel.Nifti1Image(np.nan_to_num(volumes, nan=missing_value), np.eye(4)).to_filename(path)
    samples = load_maps(path, atlas=str(pipelines.write_volume_atlas(tmp_path / "atlas.nii")))
    np.testing.assert_allclose(samples.values, expected, atol=1e-6)
    assert [run.missing_regions for run in samples.runs] == [[], [1]]


@pytest.mark.parametrize(
    ("image_class", "name"),
    [
        (nibabel.Nifti1Image, "map.nii"),
        (nibabel.Nifti1Pair, "map.hdr"),
        (nibabel.Spm2AnalyzeImage, "map.img"),
    ],
)
def test_volume_is_masked_and_needs_the_kind(tmp_path, image_class, name):
    volume = generate_series(2, 28, 1).reshape(7, 2, 2)
    volume[1, 0, 1] = np.nan
    image_class(volume, np.eye(4)).to_filename(tmp_path / name)
    mask = str(pipelines.write_volume_atlas(tmp_path / "mask.nii"))
    samples = load_maps(tmp_path / name, mask=mask)
    np.testing.assert_array_equal(samples.values[0], np.nan_to_num(volume[VOLUME_LABELS > 0]))
    assert samples.runs[0].missing_regions == [1]
    with pytest.raises(InputError, match=r"`data\.kind` to activation"):
        load_source(tmp_path / name, mask=mask)


@pytest.mark.parametrize("is_dense", [False, True])
def test_cifti_map_names_are_labels(tmp_path, is_dense):
    names, options = ScalarAxis(["face", "house"]), {}
    if is_dense:
        path, axis = tmp_path / "s1.dscalar.nii", pipelines.create_surface_axis(range(12))
        pipelines.write_cifti(path, np.repeat(VALUES[:2], 2, axis=1), names, axis)
        options["atlas"] = str(pipelines.write_dlabel(tmp_path / "atlas.dlabel.nii"))
    else:
        path, axis = tmp_path / "s1.pscalar.nii", pipelines.create_parcels_axis(REGION_NAMES)
        pipelines.write_cifti(path, VALUES[:2], names, axis)
    samples = load_maps(tmp_path / "{subject}.*scalar.nii", **options)
    np.testing.assert_array_equal(samples.values, VALUES[:2])
    assert (samples.labels.tolist(), samples.space.names) == (["face", "house"], REGION_NAMES)
    assert load_maps(f"{path}#1", **options).labels.tolist() == ["house"]
    with pytest.raises(InputError, match=r"`data\.kind` to activation"):
        load_source(path, **options)


def test_bold_run_is_not_read_as_maps(tmp_path):
    path = pipelines.write_bold(tmp_path / "sub-1_task-a_bold.nii.gz", VALUES)
    with pytest.raises(InputError, match="BOLD run"):
        load_maps(path, atlas=str(pipelines.write_volume_atlas(tmp_path / "atlas.nii")))


def test_gifti_maps_are_parcellated(tmp_path):
    atlas, path = tmp_path / "atlas.L.label.gii", tmp_path / "maps.L.func.gii"
    labels = np.repeat(np.arange(1, 7, dtype=np.int32), 2)
    GiftiImage(darrays=[GiftiDataArray(labels)]).to_filename(atlas)
    GiftiImage(darrays=[GiftiDataArray(row.repeat(2)) for row in VALUES]).to_filename(path)
    np.testing.assert_array_equal(load_maps(path, atlas=str(atlas)).values, VALUES)


@pytest.mark.parametrize("data", [VALUES, list(VALUES), VALUES[:, None], TABLE])
def test_rows_in_memory_are_samples(data):
    samples = read_arrays(data, "activation", ReadOptions())
    np.testing.assert_array_equal(samples.values, VALUES)
    assert (len(samples), samples.kind) == (8, "activation")
    assert samples.space.names == (REGION_NAMES if data is TABLE else None)


def test_matrix_in_memory_under_default_kind_names_the_kind():
    for data in (VALUES, TABLE):
        with pytest.raises(InputError, match=r"`data\.kind` to activation"):
            read_arrays(data, "series", ReadOptions())


def test_copies_of_a_map_are_linked_and_similar_maps_are_not():
    maps = generate_series(0, 1, 100) + 0.1 * generate_series(1, 20, 100)
    maps = np.vstack([maps, maps[3], 10 * maps[5], maps[7].round(3)])
    pairs = find_same_scan_pairs(read_arrays(maps, "activation", ReadOptions()))
    assert set(map(tuple, pairs.tolist())) == {(3, 20), (5, 21), (7, 22)}


def test_real_betas_have_no_duplicates(real_data_directory):
    samples = load_maps(real_data_directory / "betas/scans.csv")
    assert samples.values.shape == (480, 360)
    assert not len(find_same_scan_pairs(samples))
