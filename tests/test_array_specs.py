"""Array formats as their specifications have them, held against their own libraries."""

import itertools
import json
import math
import struct

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image, ImageOps

import recordmill
from recordmill.errors import InputError
from recordmill.formats.arrays import Array, open_stored
from recordmill.formats.arrays.alignment import EXIF_TURNS, aligned, orientation_of, turn_into
from recordmill.formats.class_ids import whole_ids
from recordmill.schemas.volumes import Volume
from tests import array_files as save
from tests.helpers import save_image

VALUES = np.random.default_rng(0).integers(1, 200, (4, 6, 8), dtype=np.uint8)
ORIENTATIONS = [
    "".join(letters)
    for axes in itertools.permutations(["RL", "AP", "SI"])
    for letters in itertools.product(*axes)
]


def opened(path, axes="zyx", as_labels=False):
    return Array(open_stored(Volume.model_validate(str(path)), as_labels=as_labels), axes)


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        recordmill.open_array(path, **options)
    return str(caught.value)


def edit_json(path, **changes):
    manifest = json.loads(path.read_text()) if path.exists() else {}
    removed = [key for key, value in changes.items() if value is None]
    kept = {key: value for key, value in (manifest | changes).items() if key not in removed}
    path.write_text(json.dumps(kept))


def reoriented(image, orientation):
    start = nibabel.io_orientation(image.affine)
    end = nibabel.orientations.axcodes2ornt(orientation)
    return image.as_reoriented(nibabel.orientations.ornt_transform(start, end))


def test_every_orientation_is_turned_and_aligned_as_nibabel_does(tmp_path):
    tilt = nibabel.eulerangles.euler2mat(0.2, -0.1, 0.15) @ np.diag([0.7, 0.9, 2.5])
    body = nibabel.Nifti1Image(VALUES.T, nibabel.affines.from_matvec(tilt, [-30, 12, 7]))
    body.to_filename(tmp_path / "body.nii")
    image = recordmill.open_array(tmp_path / "body.nii")
    for orientation in ORIENTATIONS:
        theirs = reoriented(body, orientation)
        theirs.to_filename(path := tmp_path / f"{orientation}.nii")
        other = recordmill.open_array(path)
        assert orientation_of(other) == orientation
        assert np.array_equal(aligned(other, image).read()[..., 0], VALUES)
        turned = image.turned(*turn_into(image, orientation))
        assert np.array_equal(
            turned.read((1, 0, 2), (3, 3, 4))[..., 0], np.asarray(theirs.dataobj).T[1:3, :3, 2:4]
        )
        assert turned.spacing == pytest.approx(theirs.header.get_zooms()[::-1])
        assert np.allclose(turned.affine[:, [2, 1, 0, 3]], theirs.affine[:3], atol=1e-4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_are_pillows(orientation, tmp_path):
    save_image(path := tmp_path / "a.png", VALUES[0], orientation)
    array = recordmill.open_array(path)
    upright = array.turned(*EXIF_TURNS[array.stored.exif_turn]).read()[0, ..., 0]
    assert np.array_equal(upright, ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize(
    ("kind", "saved", "given"),
    [
        (nibabel.Nifti1Pair, "s.img", "s.hdr"),
        (nibabel.Nifti1Pair, "s.img", "s.img"),
        (nibabel.Nifti1Pair, "s.img.gz", "s.hdr.gz"),
        (nibabel.Nifti1Pair, "S.IMG", "S.HDR"),
        (nibabel.Nifti2Pair, "s.img", "s.hdr"),
        (nibabel.AnalyzeImage, "s.img", "s.img"),
    ],
)
def test_a_header_beside_its_values(kind, saved, given, tmp_path):
    kind(VALUES.T.astype("int16"), np.diag([1, 2, 3, 1])).to_filename(tmp_path / saved)
    array = recordmill.open_array(tmp_path / given)
    assert np.array_equal(array.read()[..., 0], VALUES)
    assert array.spacing == (3, 2, 1)
    assert orientation_of(array) == ("" if kind is nibabel.AnalyzeImage else "RAS")
    assert sorted(file.path for file in array.stored.files()) == sorted(
        map(str, tmp_path.iterdir())
    )


def test_a_header_without_its_values(tmp_path):
    nibabel.Nifti1Pair(VALUES, np.eye(4)).to_filename(tmp_path / "s.img")
    (tmp_path / "s.img").unlink()
    assert ".img file with its values is missing" in refusal(tmp_path / "s.hdr")


@pytest.mark.parametrize(("bits", "unit"), [(2 + 56, "mm"), (3 + 192, "um"), (7, ""), (1, "m")])
def test_only_the_lowest_bits_of_niftis_units_count(bits, unit, tmp_path):
    image = nibabel.Nifti1Image(VALUES, np.eye(4))
    image.header["xyzt_units"] = bits
    image.to_filename(tmp_path / "v.nii")
    assert recordmill.open_array(tmp_path / "v.nii").unit == unit


def test_a_slope_never_rounds_a_large_integer(tmp_path):
    values = np.full((2, 2, 2), 2**53 + 1)
    nibabel.Nifti1Image(values, np.eye(4), dtype="int64").to_filename(path := tmp_path / "v.nii")
    data = bytearray(path.read_bytes())
    struct.pack_into("<ff", data, 112, 1, 5)
    path.write_bytes(data)
    with pytest.raises(InputError, match="would round"):
        recordmill.open_array(path).read()


def imod(path, stored, flags):
    data = bytearray(save.mrc(path, stored).read_bytes())
    struct.pack_into("<ii", data, 152, 1146047817, flags)
    path.write_bytes(data)
    return path


def test_imods_bytes_are_the_ids_that_it_shows(tmp_path):
    less_128 = (VALUES.astype(int) - 128).astype("int8")
    signed = imod(tmp_path / "signed.mrc", less_128, 1)
    unsigned = imod(tmp_path / "unsigned.mrc", VALUES.view("int8"), 0)
    for path in signed, unsigned:
        assert np.array_equal(opened(path, as_labels=True).read()[..., 0], VALUES)
    assert np.array_equal(opened(signed).read()[..., 0], less_128)
    plain = save.mrc(tmp_path / "plain", less_128)
    assert np.array_equal(opened(plain, as_labels=True).read()[..., 0], less_128)
    assert "4 bits" in refusal(imod(tmp_path / "packed.mrc", less_128, 16))


def test_a_stack_of_volumes_is_taken_one_at_a_time(tmp_path):
    volumes = np.stack([VALUES + n for n in range(3)]).astype("float32")
    path = save.mrc(tmp_path / "v", volumes)
    assert "several volumes: 0, 1, 2" in refusal(path)
    for number, volume in enumerate(mrcfile.read(path)):
        assert np.array_equal(recordmill.open_array(f"{path}:{number}").read()[..., 0], volume)


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
def test_early_ome_zarr_whose_array_names_no_separator(version, tmp_path):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=2)
    separator = {"name": "v2", "separator": "." if version == "0.1" else "/"}
    group.create_array(
        "0", data=VALUES[None, None], chunks=(1, 1, 2, 3, 4), chunk_key_encoding=separator
    )
    axes = {"axes": list("tczyx")} if version == "0.3" else {}
    group.attrs["multiscales"] = [{"version": version, "datasets": [{"path": "0"}], **axes}]
    edit_json(path / "0/.zarray", dimension_separator=None)
    assert np.array_equal(recordmill.open_array(path).read()[..., 0], VALUES)
    edit_json(path / "0/.zarray", dimension_separator="/" if version == "0.1" else ".")
    assert "dimension_separator" in refusal(path)


def test_ome_zarrs_transformations_apply_in_turn_and_its_axes_go_by_type(tmp_path):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w")
    group.create_array("0", data=VALUES)
    steps = [
        {"type": "scale", "scale": [2, 1, 1]},
        {"type": "translation", "translation": [1, 2, 3]},
    ]
    axes = [{"name": name, "type": "space", "unit": "picometer"} for name in ("k", "j", "i")]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    image["coordinateTransformations"] = [{"type": "scale", "scale": [10, 10, 10]}]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [image]}
    array = recordmill.open_array(path)
    assert (array.shape, array.spacing, array.unit) == ((4, 6, 8, 1), (20, 10, 10), "pm")
    assert array.affine[:, 3].tolist() == [30, 20, 10]
    steps[1] = {"type": "translation", "path": "offsets"}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [image]}
    assert "'translation' transformation" in refusal(path)


@pytest.mark.parametrize(
    ("of_group", "of_level", "coarser"),
    [
        ({"resolution": [4, 5, 40], "units": ["nm"] * 3, "scales": [[1, 1, 1], [2, 2, 1]]}, {}, 2),
        (
            {"pixelResolution": {"dimensions": [4, 5, 40], "unit": "nm"}},
            {"downsamplingFactors": [2, 2, 1]},
            2,
        ),
        ({"resolution": [4, 5, 40], "units": ["nm"] * 3}, {}, math.nan),
    ],
)
def test_the_levels_of_an_n5_group_have_its_spacing(of_group, of_level, coarser, tmp_path):
    (group := tmp_path / "v.n5/raw").mkdir(parents=True)
    save.n5(group / "s0", VALUES).rename(group / "s0")
    save.n5(group / "s1", VALUES[:, ::2, ::2]).rename(group / "s1")
    edit_json(group / "attributes.json", axes=list("xyz"), **of_group)
    edit_json(group / "s1/attributes.json", **of_level)
    finest = recordmill.open_array(f"{group.parent}:raw")
    assert np.array_equal(finest.read()[..., 0], VALUES)
    assert (finest.spacing, finest.unit) == ((40, 5, 4), "nm")
    assert str(group / "attributes.json") in [file.path for file in finest.stored.files()]
    found = recordmill.open_array(f"{group.parent}:raw/s1").spacing[1:]
    assert found == pytest.approx((5 * coarser, 4 * coarser), nan_ok=True)


def test_the_axes_that_are_offered_for_n5_are_in_its_order(tmp_path):
    assert "such as xyz, xyc or cxy" in refusal(save.n5(tmp_path / "v", VALUES))


def _hdf5(path, **attributes):
    with h5py.File(path := path.with_suffix(".h5"), "w") as file:
        file.create_dataset("d", data=VALUES).attrs.update(attributes)
    return path


def _n5(path, **attributes):
    edit_json((path := save.n5(path, VALUES)) / "attributes.json", **attributes)
    return path


def _mrc(path, **fields):
    with mrcfile.open(path := save.mrc(path, VALUES.astype("int16")), "r+") as file:
        for name, value in fields.items():
            setattr(file.header, name, value)
    return path


def _ome_zarr(path, shift):
    group = zarr.open_group(path := save.ome_zarr(path, VALUES, version=2))
    (image,) = group.attrs["multiscales"]
    step = {"type": "translation", "translation": [0, 0, shift * 0.5]}
    image["datasets"][0]["coordinateTransformations"] += [step] if shift else []
    group.attrs["multiscales"] = [image]
    return path


def _precomputed(path, shift):
    info = json.loads((save.precomputed(path, VALUES) / "info").read_text())
    (scale,) = info["scales"]
    edit_json(path / "info", scales=[scale | {"voxel_offset": [shift, 0, 0]}])
    (chunk,) = (path / scale["key"]).iterdir()
    chunk.rename(chunk.with_name(f"{shift}-{shift + 8}_0-6_0-4"))
    return path


SHIFTED_BY = {
    "nifti": lambda path, n: save.nifti(
        path, VALUES, affine=nibabel.affines.from_matvec(np.eye(3), [n, 0, 0])
    ),
    "ome-zarr": _ome_zarr,
    "n5": lambda path, n: _n5(path, resolution=[4, 4, 40], offset=[4 * n, 0, 0]),
    "n5-transform": lambda path, n: _n5(
        path, transform={"axes": list("zyx"), "scale": [40, 4, 4], "translate": [0, 0, 4 * n]}
    ),
    "mrc-origin": lambda path, n: _mrc(path, origin=(1.1 * n, 0, 0)),
    "mrc-start": lambda path, n: _mrc(path, nxstart=n),
    "precomputed": _precomputed,
    "cremi": lambda path, n: _hdf5(path, resolution=[40, 4, 4], offset=[0, 0, 4 * n]),
}


@pytest.mark.parametrize("kind", SHIFTED_BY)
def test_a_mask_that_lies_elsewhere_is_refused_with_both_positions(kind, tmp_path):
    def volume(name, shift):
        stored = open_stored(Volume(path=SHIFTED_BY[kind](tmp_path / name, shift)), as_labels=True)
        return Array(stored, stored.axes.strip("?") or ("xyz" if stored.is_x_first else "zyx"))

    image, shifted = volume("image", 0), volume("shifted", 3)
    assert np.array_equal(aligned(volume("same", 3), shifted).read()[..., 0], VALUES)
    x = f"{3 * image.spacing[2]:g}"
    with pytest.raises(InputError, match=rf"lies at x, y, z = {x}, 0, 0.*image.* at 0, 0, 0"):
        aligned(shifted, image)
    with pytest.raises(InputError, match="no-align_masks"):
        aligned(image, shifted)
    # A format without a header says nothing against it.
    plain = opened(save.npy(tmp_path / "plain", VALUES))
    assert np.array_equal(aligned(plain, shifted).read()[..., 0], VALUES)


def test_an_axis_with_a_name_of_its_own_is_no_depth(cli, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["d"] = VALUES
        for axis, label in zip(file["d"].dims, ["angle", "y", "x"], strict=True):
            axis.label = label
    paths = {
        "angle": tmp_path / "a.h5",
        "band": save.zarr_array(tmp_path / "b", VALUES, dimension_names=["lat", "lon", "band"]),
        "lifetime": save.tiff(tmp_path / "c", VALUES, metadata={"axes": "HYX"}, photometric=1),
    }
    flags = "patches", "--patch_size=4,4,4", "--output_dir=out", "--plan", "--image"
    for name, path in paths.items():
        assert f"'{name}'" in cli(*flags, path, expect=1).err
        cli(*flags, path, "--axes=zyx")
    cli(*flags, save.zarr_array(tmp_path / "d", VALUES, dimension_names=["dim_0", "y", "x"]))


def test_slices_have_one_pixel_size_and_may_spell_their_suffix_two_ways(tmp_path):
    def write(name, values, pixels_per_unit, unit):
        resolution = pixels_per_unit, pixels_per_unit
        options = {"imagej": True, "resolution": resolution, "metadata": {"unit": unit}}
        tifffile.imwrite(tmp_path / name, values, **options)

    write("s0.tif", VALUES[0], 2, "um")
    write("s1.tiff", VALUES[1], 2000, "mm")
    assert np.array_equal(recordmill.open_array(f"{tmp_path}:s*.tif").read()[..., 0], VALUES[:2])
    write("s2.tif", VALUES[2], 4, "um")
    assert "s2.tif has another pixel size than s0.tif" in refusal(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_near_whole_numbers_are_their_ids(dtype):
    ids = np.arange(8)
    for floats in ids, np.round(ids * 255 / 7) * 7 / 255, ids * (1 - 1e-6):
        assert whole_ids(floats.astype(dtype), "m").tolist() == ids.tolist()
    assert whole_ids(np.array([1, np.nan], dtype), "m", ignore_label=4097).tolist() == [1, 4097]


@pytest.mark.parametrize(
    "values", [[0, 0.5, 1], [0, 1 / 255, 2 / 255], [0, 1 / 65535], [1, 1.05], [np.nan], [np.inf]]
)
def test_other_floats_are_refused(values):
    with pytest.raises(InputError, match="class id"):
        whole_ids(np.array(values, "float32"), "m")
