"""Region tables and label images: each row is matched to its region, or the file is refused."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from nilearn.datasets import load_mni152_brain_mask

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.data.config import DataConfig
from brain_decoding.errors import InputError
from brain_decoding.readers.options import ReadOptions
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.commands import ExplainOptions, _load_anatomy
from brain_decoding.reports.explanation.figures import plot_brain
from brain_decoding.reports.explanation.tables import average_by_network

POINTS = [[-30, -92, 0], [30, 58, 10], [-50.5, -20, 30]]
TABLE = "id,name,network,x,y,z\n1,a,V,-30,-92,0\n2,b,F,30,58,10\n3,c,V,-50.5,-20,30\n"


def create_space(names=None, atlas=None):
    return FeatureSpace(3, names, atlas)


def read_anatomy(directory, text, space=None, axes="RAS"):
    (directory / "regions.csv").write_text(text, encoding="utf-8")
    space = space or create_space()
    return Anatomy.from_space(space).with_table(directory / "regions.csv", axes)


@pytest.mark.parametrize("names", [None, ["a", "b", "c"], ["1", "2", "3"]])
def test_reordered_spreadsheet_export_matches_plain_csv(tmp_path, names):
    spreadsheet = "\ufeffMy atlas;;;;;\nID;Name;Network;X;Y;Z\n2;b;F;30;58;10\n3;c;V;-50,5;-20;30\n"
    for text in (TABLE, f"{spreadsheet}1;a;V;-30;-92;0\n;;;;;\n"):
        anatomy = read_anatomy(tmp_path, text, create_space(names))
        assert (anatomy.names, anatomy.networks) == (["a", "b", "c"], ["V", "F", "V"])
        assert anatomy.coordinates.tolist() == POINTS


def test_coordinates_require_known_orientation(tmp_path):
    unknown = read_anatomy(tmp_path, TABLE, axes=None)
    assert unknown.coordinates is None
    assert "--axes" in unknown.coordinate_note
    for text in (TABLE.replace("x,y,z", "R,A,S"), TABLE.replace("1,a", "1,Left a")):
        assert read_anatomy(tmp_path, text, axes=None).coordinates.tolist() == POINTS
    flipped = "x,y,z\n" + "".join(f"{-x},{-y},{z}\n" for x, y, z in POINTS)
    assert read_anatomy(tmp_path, flipped, axes="LPS").coordinates.tolist() == POINTS


def test_scanner_origin_keeps_coordinates_and_omits_outline(tmp_path):
    points = [[x, y + 40, z] for x, y, z in POINTS]
    rows = "".join(f"{x},{y},{z}\n" for x, y, z in points)
    anatomy = read_anatomy(tmp_path, f"mni_x,mni_y,mni_z\n{rows}")
    assert (anatomy.coordinates.tolist(), anatomy.is_mni) == (points, False)
    assert "not in MNI space, so no brain outline" in anatomy.coordinate_note


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("regions.csv", TABLE, False),
        ("regions.csv", TABLE.replace("x,y,z", "mni_x,mni_y,mni_z"), True),
        ("Schaefer_FSLMNI152_2mm.Centroid_RAS.csv", TABLE, True),
        ("regions.csv", "x,y,z\n-62,-98,0\n64,66,0\n0,0,74\n", True),
        ("regions.csv", "x,y,z\n-52,-80,0\n54,56,0\n0,0,60\n", False),
        ("space-T1w.csv", "x,y,z\n-62,-98,0\n64,66,0\n0,0,74\n", False),
    ],
)
def test_table_is_in_mni_space_only_on_evidence(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    anatomy = Anatomy.from_space(create_space()).with_table(tmp_path / name, "RAS")
    assert anatomy.is_mni == expected
    assert ("no brain outline" in anatomy.coordinate_note) != expected


@pytest.mark.parametrize(
    ("text", "space", "message"),
    [
        (TABLE, create_space(["a", "b", "d"]), "no row for the model's region d"),
        (TABLE + "4,d,V,0,0,0\n", create_space(), "found 4 rows"),
        (TABLE.replace("3,c", "2,c"), create_space(), "region 2 twice"),
        (TABLE.replace("3,c", "3,b"), create_space(), "region b twice"),
        (TABLE.replace("58", ""), create_space(), "line 3: a coordinate is missing"),
        (TABLE.replace("58", "far"), create_space(), "line 3: y is 'far'"),
        (TABLE.replace(",z", ",depth"), create_space(), "Add x, y and z"),
        (TABLE.replace("1,a", "1,RH_a").replace("2,b", "2,LH_b"), create_space(), "named left"),
        (
            TABLE.replace("1,a", "1,7Networks_LH_Vis_1"),
            create_space(atlas="17Networks"),
            "other order",
        ),
        ("x,y,z\n60,70,50\n70,80,60\n65,90,55\n", create_space(), "voxel indices"),
        ("p,q\n1,2\n", create_space(), "Use the headers"),
    ],
)
def test_invalid_table_is_refused(tmp_path, text, space, message):
    with pytest.raises(InputError, match=message):
        read_anatomy(tmp_path, text, space)


def test_networks_are_parsed_from_schaefer_names():
    names = ["17Networks_LH_VisCent_ExStr_1", "7Networks_RH_Default_PFC_2", "Thalamus"]
    assert Anatomy.from_space(create_space(names)).networks == ["VisCent", "Default", "other"]


def test_image_values_follow_atlas_labels(tmp_path):
    labels = np.zeros((6, 2, 2), np.int16)
    labels[[0, 5], 0, 0], labels[1, 1, 1], labels[4, 0, 1] = 7, 2, 40
    affine = np.diag([10.0, 10, 10, 1])
    affine[0, 3] = -25
    nibabel.save(nibabel.Nifti1Image(labels, affine), path := tmp_path / "atlas_MNI.nii.gz")
    space = create_space(["40", "2", "7"])
    anatomy = Anatomy.from_space(space).with_atlas(path)
    image = anatomy.volume.create_image(np.array([40, 2, 7]))
    np.testing.assert_array_equal(image.get_fdata(), labels)
    assert anatomy.coordinates.tolist() == [[15, 0, 10], [-15, 10, 10], [-25, 0, 0]]
    with pytest.raises(InputError, match="lacks the model's label 3"):
        Anatomy.from_space(create_space(["40", "2", "3"])).with_atlas(path)
    native = Anatomy.from_space(space).with_atlas(path.rename(tmp_path / "atlas.nii.gz"))
    assert native.coordinates[2].tolist() == [0, 0, 0]  # not mirrored, as the midline is unknown


def read_atlas(path, values, affine, code=2, scan_names=()):
    image = nibabel.Nifti1Image(values, affine)
    image.set_sform(affine, code)
    nibabel.save(image, path)
    return Anatomy.from_space(create_space()).with_atlas(path, scan_names)


@pytest.mark.parametrize(
    ("name", "code", "scan_name", "expected"),
    [
        ("atlas", 1, "bold", False),
        ("atlas", 2, "sub-MNI01_bold", False),
        ("atlas", 4, "bold", True),
        ("atlas", 4, "sub-1_space-T1w_bold", False),
        ("atlas", 2, "sub-1_space-MNI152NLin6Asym_bold", True),
        ("tpl-MNI152NLin2009cAsym_dseg", 1, "bold", True),
        ("tpl-MNIInfant_dseg", 4, "bold", False),
        ("aal_mni2func", 4, "bold", False),
        ("aal_MNI152_2mm", 1, "bold", True),
        ("insomnia", 2, "bold", False),
    ],
)
def test_atlas_space_follows_names_then_header(tmp_path, name, code, scan_name, expected):
    labels, affine = np.arange(4, dtype=np.int16).reshape(2, 2, 1), np.diag([10.0, 10, 10, 1])
    anatomy = read_atlas(tmp_path / f"{name}.nii", labels, affine, code, [f"{scan_name}.nii"])
    assert anatomy.is_mni == expected
    assert ("no brain outline" in anatomy.coordinate_note) != expected
    assert anatomy.coordinates.tolist() == [[0, 10, 0], [10, 0, 0], [10, 10, 0]]


def test_atlas_space_follows_its_geometry(tmp_path):
    mask, path = load_mni152_brain_mask(resolution=4), tmp_path / "atlas.nii"
    labels = (mask.get_fdata() * (np.arange(mask.shape[2]) % 3 + 1)).astype(np.int16)
    padded = np.pad(labels, ((0, 9), (0, 0), (0, 0)))
    assert read_atlas(path, padded, mask.affine).is_mni  # by its extent
    assert not read_atlas(path, padded, np.diag([0.87, 0.87, 0.87, 1]) @ mask.affine).is_mni
    assert not read_atlas(path, labels, mask.affine, code=3).is_mni  # Talairach
    center = np.zeros_like(labels)
    center[25, 30, 20:23] = 1, 2, 3
    assert read_atlas(path, center, mask.affine).is_mni  # by its grid
    shifted = nibabel.affines.from_matvec(np.eye(3), [0, 120, 0]) @ mask.affine
    assert not read_atlas(path, labels, shifted, code=4).is_mni


def test_probabilistic_atlas_gives_coordinates_and_maps(tmp_path):
    maps = np.zeros((8, 2, 1, 3), np.float32)
    maps[:, 0, 0, 0] = 0.8, 0, 0, 0.6, 0.6, 0.6, 0.2, 0  # two clusters
    maps[5:7, :, 0, 1] = -4  # a component with a negative sign; the third map is empty
    anatomy = read_atlas(tmp_path / "maps.nii.gz", maps, np.diag([2.0, 2, 2, 1]))
    np.testing.assert_array_equal(anatomy.coordinates, [[8, 0, 0], [11, 1, 0], [np.nan] * 3])
    image = anatomy.volume.create_image(np.array([2, 5, 9]))
    expected = 2 * maps[..., 0] / 0.8 + 5 * maps[..., 1] / -4
    np.testing.assert_allclose(image.get_fdata(), expected, rtol=1e-6)

    arrays = np.ones(3), np.ones((3, 3)), np.ones((3, 3)), ("lower", "higher")
    panels = plot_brain("a", anatomy.coordinates, *arrays, is_mni=False).axes
    assert not any(axes.patches for axes in panels)
    edges, markers = panels[2].collections
    assert markers.get_offsets().tolist() == edges.get_segments()[0].tolist() == [[8, 0], [11, 1]]
    assert any(axes.patches for axes in plot_brain("a", anatomy.coordinates, *arrays, True).axes)
    with pytest.raises(InputError, match="found 2 maps, but the model has 3"):
        read_atlas(tmp_path / "maps.nii.gz", maps[..., :2], np.eye(4))


@pytest.mark.parametrize("name", ["lh.aparc.annot", "L.atlas.label.gii", "atlas.dlabel.nii"])
def test_surface_atlas_is_described_as_such(tmp_path, caplog, name):
    (path := tmp_path / name).touch()
    data, space = DataConfig(read=ReadOptions(atlas=str(path))), create_space()
    samples = SimpleNamespace(space=space, get_column=lambda _: ["scan.func.gii"])
    anatomy = _load_anatomy(ExplainOptions(), data, samples, space)
    assert f"{name} is a surface atlas" in anatomy.coordinate_note
    assert not caplog.records
    with pytest.raises(InputError, match="is a surface atlas"):
        _load_anatomy(ExplainOptions(atlas=str(path)), data, samples, space)


def test_network_mean_excludes_the_diagonal():
    matrix = np.array([[0, 1, 5], [1, 0, 3], [5, 3, 0]], float)
    means, names = average_by_network(matrix, ["V", "F", "V"])
    assert names == ["V", "F"]
    np.testing.assert_array_equal(means, [[5, 2], [2, np.nan]])
