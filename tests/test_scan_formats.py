"""DICOM, NRRD and MetaImage through `open_array`, against SimpleITK, nibabel and highdicom."""

import os
from pathlib import Path

import highdicom as hd
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import shapely
import SimpleITK as sitk
from pydicom import uid

from recordmill import open_array
from recordmill.errors import InputError
from recordmill.formats.arrays.dicom.masks import fill
from tests import scan_files as scans
from tests.helpers import REAL_DATA, needs_real_data
from tests.scan_files import body, save, slices

BODY = body()
SCANS = REAL_DATA / "scans"
OBLIQUE = (0.866025, 0.5, 0, -0.469846, 0.813798, 0.34202)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(path, **options):
    return open_array(path, **options).read()[..., 0]


def itk_series(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def assert_as_in_itk(array, image):
    assert np.array_equal(array.read()[..., 0], sitk.GetArrayFromImage(image))
    for z, y, x in (0, 0, 0), (2, 0, 0), (1, 17, 5):
        position = np.multiply(image.TransformIndexToPhysicalPoint((x, y, z)), (-1, -1, 1))
        assert array.affine @ (z, y, x, 1) == pytest.approx(position, abs=1e-3)


def directions_of(orientation):
    towards = {"L": (1, 0, 0), "P": (0, 1, 0), "S": (0, 0, 1)}
    towards |= {"R": (-1, 0, 0), "A": (0, -1, 0), "I": (0, 0, -1)}
    return (*towards[orientation[0]], *towards[orientation[1]])


def test_all_48_orientations_in_every_format():
    expected = scans.nifti(BODY, (2.5, 0.8, 0.7))
    assert len(set(scans.ORIENTATIONS)) == 48
    for orientation in scans.ORIENTATIONS:
        scans.nifti(BODY, (2.5, 0.8, 0.7), orientation).to_filename("a.nii")
        image = sitk.ReadImage("a.nii")
        for name in "a.nii", "a.nrrd", "a.mha":
            if name != "a.nii":
                sitk.WriteImage(image, name)
            assert_as_in_itk(open_array(name), image)
            upright = open_array(name, orientation="ras")
            assert np.array_equal(upright.read()[..., 0], BODY)
            assert upright.affine[:, [2, 1, 0, 3]] == pytest.approx(expected.affine[:3], abs=1e-4)


@pytest.mark.slow
def test_a_series_in_any_direction_lies_as_in_itk_and_takes_a_nifti_mask():
    for number, orientation in enumerate([*scans.ORIENTATIONS, None]):
        directions = directions_of(orientation) if orientation else OBLIQUE
        save(slices(BODY, directions=directions), folder := f"series{number}")
        series, image = open_array(folder), itk_series(folder)
        assert_as_in_itk(series, image)
        sitk.WriteImage(sitk.DICOMOrient(image, orientation or "RAS"), "mask.nii.gz")
        assert np.array_equal(values("mask.nii.gz", like=series), BODY)


@pytest.mark.parametrize(
    ("slope", "intercept", "bits", "dtype"),
    [(1, -1024, 12, "i2"), (1, -1024, 16, "i4"), (20, 0, 12, "i4"), (0.3, 1.5, 16, "f8")],
)
def test_slope_and_intercept_are_exact(slope, intercept, bits, dtype):
    stored = BODY.astype("u2")
    stored[0, 0, 0] = (1 << bits) - 1
    save(slices(stored, RescaleSlope=slope, RescaleIntercept=intercept, BitsStored=bits), "ct")
    assert values("ct").dtype == dtype
    assert np.array_equal(values("ct"), stored.astype(float) * slope + intercept)


def test_bits_beyond_the_stored_ones_do_not_count():
    signed = BODY - 1500
    save(slices(signed & 0x0FFF | 0x5000, BitsStored=12), "ct")
    assert np.array_equal(values("ct"), signed)


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize(
    "syntax",
    [
        *(uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless),
        *(uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    ],
    ids=lambda syntax: syntax.keyword,
)
def test_codecs_and_frames_with_slopes_of_their_own(syntax, is_enhanced):
    signed = (body((6, 32, 40)) >> 4) - 100
    series = slices(signed, RescaleIntercept=-7)
    for at, each in enumerate(series):
        each.RescaleSlope = at + 1
    files = [scans.enhanced(series)] if is_enhanced else series
    for each in files:
        scans.compress(each, syntax)
    paths = save(files, "ct")
    found = values(paths[0] if is_enhanced else "ct")
    assert np.array_equal(found, signed * np.arange(1, 7)[:, None, None] - 7)
    assert open_array("ct").spacing == (2.5, 0.8, 0.7)


def test_files_without_a_preamble_and_copies():
    series = slices(BODY)
    os.mkdir("ct")
    for each in series:
        del each.file_meta.TransferSyntaxUID
    for at, each in enumerate([*series, series[2]]):
        each.save_as(f"ct/1.2.840.{at}", implicit_vr=True)
    Path("ct/README").write_text("Exported today.")
    assert np.array_equal(values("ct"), BODY)


def test_choosing_one_of_several_series():
    save(slices(BODY, SeriesDescription="Rectum T2 ax", Modality="MR", SeriesNumber=5), "all", "A")
    save(slices(BODY + 1, SeriesDescription="Thorax"), "all", "B")
    save(slices(BODY[:2], SeriesDescription="3-plane Localizer", SeriesNumber=1), "all", "C")
    with pytest.raises(InputError, match=r"several series.*the MR series 5 .6 slices.*localiser"):
        open_array("all")
    for word, expected in {"ct": 1, "2": 1, "thor": 1, "T2": 0, "MR": 0}.items():
        assert np.array_equal(values(f"all:{word}"), BODY + expected)


def ramp(positions, directions=scans.AXIAL):
    """Returns slices in which a pixel's value is a linear function of its place."""
    rows, columns = np.indices((20, 24))[..., None]
    steps = columns * 0.7 * np.array(directions[:3]) + rows * 0.8 * np.array(directions[3:])
    planes = [(steps + position) @ (10, 20, 30) + 5000 for position in positions]
    return slices(np.rint(planes).astype("i2"), positions=positions, directions=directions)


@pytest.mark.parametrize(
    ("heights", "directions", "cause"),
    [
        ([0, 2, 4, 6, 8], (1, 0, 0, 0, 0.948324, -0.317305), "gantry tilt of 18.5 degrees"),
        ([0, 2, 4, 8, 10], scans.AXIAL, "1 missing slice, as between IM"),
        ([0, 2, 4, 7, 10], scans.AXIAL, "uneven steps of 2, 3 mm"),
    ],
)
def test_irregular_slices_are_refused_or_put_where_they_belong(heights, directions, cause):
    save(ramp(np.outer(heights, (0, 0, 1)), directions), "ct")
    with pytest.raises(InputError, match=f"the CT series 2 has .*{cause}.*--spacing"):
        open_array("ct")
    array = open_array("ct", spacing=(1, 0.8, 0.7))
    found, middle = array.read()[..., 0], array.shape[1] // 2
    for z in range(3, array.shape[0] - 3):
        place = array.affine @ (z, middle, 11, 1)
        assert found[z, middle, 11] == pytest.approx(place @ (-10, -20, 30) + 5000, abs=5)


@pytest.mark.parametrize(
    ("heights", "cause"), [([0, 2, 2, 4], "repeats the position of"), ([0, 2, 4, 24], "gap of 20")]
)
def test_what_no_resampling_mends(heights, cause):
    save(ramp(np.outer(heights, (0, 0, 1))), "ct")
    with pytest.raises(InputError, match=cause):
        open_array("ct", spacing=(1, 1, 1))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_a_slice_that_is_cut_off_anywhere_is_named(syntax):
    series = slices(BODY >> 4)
    scans.compress(series[-1], syntax)
    path = save(series, "ct")[-1]
    whole = path.read_bytes()
    for size in [0, 60, *range(133, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=rf"ct/{path.name}: .*cut off"):
            open_array("ct")
    with pytest.raises(InputError, match="the CT series 2"):
        open_array("ct")


def test_a_codec_that_is_missing():
    series = slices(BODY)
    scans.compress(series[3], uid.JPEGLosslessSV1)
    series[3].file_meta.TransferSyntaxUID = uid.MPEG4HP41
    path = save(series, "ct")[3]
    with pytest.raises(
        InputError, match=f"{path}: this file of the CT series 2 .*MPEG-4.*no codec"
    ):
        open_array("ct")


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_whose_frames_start_within_bytes_and_skip_slices(kind):
    image, mask = scans.blobs((9, 13, 11))
    save(series := slices(image, directions=OBLIQUE), "ct")
    scans.segmentation(series, {"organ": mask == 1, "core": mask == 2}, kind).save_as("seg.dcm")
    found = open_array("seg.dcm", like=open_array("ct"))
    assert found.segment_names == ("organ", "core")
    assert np.array_equal(found.read()[..., 0], mask)
    with pytest.raises(InputError, match="like="):
        open_array("seg.dcm")


def test_a_seg_that_is_flipped_and_cropped():
    image, mask = scans.blobs((4, 16, 16))
    save(series := slices(image), "ct")
    cropped = slices(
        image[:, :0:-1, 2:],
        directions=(1, 0, 0, 0, -1, 0),
        positions=[np.add(each.ImagePositionPatient, (1.4, 12, 0)) for each in series],
        SeriesInstanceUID=series[0].SeriesInstanceUID,
    )
    scans.segmentation(cropped, {"core": mask[:, :0:-1, 2:] == 2}).save_as("seg.dcm")
    assert np.array_equal(values("seg.dcm", like=open_array("ct")), mask == 2)


def test_contours_with_a_hole_and_a_point():
    save(series := slices(BODY, directions=OBLIQUE), "ct")

    def square(low, high):
        return [(low, low), (low, high), (high, high), (high, low)]

    ring = [(3, square(1.5, 11.5)), (3, square(4.5, 7.5)), (3, square(4.5, 7.5))]
    regions = {"Isocentre": [(1, [(4, 4)], "POINT")], "Ring": ring}
    (path,) = save([scans.structure_set(series, regions)], "rt")
    expected = np.zeros(BODY.shape, np.uint8)
    expected[3, 2:12, 2:12], expected[3, 5:8, 5:8] = 1, 0
    assert np.array_equal(values(path, like=open_array("ct")), expected)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match="cut off"):
        values(path, like=open_array("ct"))


@pytest.mark.parametrize("seed", range(10))
def test_outlines_are_filled_as_shapely_has_them(seed):
    rng = np.random.default_rng(seed)
    angles, radii = np.sort(rng.uniform(0, 2 * np.pi, 30)), rng.uniform(2, 25, 30)
    outline = np.column_stack([np.sin(angles), np.cos(angles)]) * radii[:, None] + 15
    inside = shapely.contains_xy(shapely.Polygon(outline), *np.indices((30, 34)))
    assert np.array_equal(fill([outline], (30, 34)), inside)


def test_masks_of_another_study_or_of_slices_that_are_gone():
    paths = save(series := slices(BODY), "ct")
    everywhere = {"organ": np.ones(BODY.shape)}
    scans.segmentation(slices(BODY, study="b"), everywhere).save_as("other.dcm")
    with pytest.raises(InputError, match=r"other.dcm: .*another study.*the CT series 2 in .*/ct"):
        open_array("other.dcm", like=open_array("ct"))
    scans.segmentation(series, everywhere).save_as("seg.dcm")
    paths[-1].unlink()
    with pytest.raises(InputError, match="lies on no slice of the CT series 2"):
        open_array("seg.dcm", like=open_array("ct"))


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_what_itk_writes(suffix, is_compressed):
    for dtype in "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8":
        image = sitk.GetImageFromArray(BODY.astype(dtype))
        image.SetSpacing((0.7, 0.8, 2.5))
        image.SetOrigin((3, -4, 5))
        image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.1, 0.2, 0.3).GetMatrix())
        sitk.WriteImage(image, f"{dtype}{suffix}", is_compressed)
        array = open_array(f"{dtype}{suffix}")
        assert (array.dtype, array.spacing, array.unit) == (dtype, (2.5, 0.8, 0.7), "mm")
        assert_as_in_itk(array, image)
    colours = np.stack([BODY, BODY + 1], -1)
    sitk.WriteImage(sitk.GetImageFromArray(colours, isVector=True), f"v{suffix}", is_compressed)
    assert np.array_equal(open_array(f"v{suffix}").read(), colours)
    sitk.WriteImage(sitk.GetImageFromArray(BODY[0]), f"flat{suffix}", is_compressed)
    assert np.array_equal(values(f"flat{suffix}"), BODY[:1])
    largest = max(Path().glob("f8*"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-40])
    with pytest.raises(InputError, match="cut off"):
        values(f"f8{suffix}")


@pytest.mark.parametrize("encoding", ["ascii", "bzip2", "gzip"])
def test_other_encodings_of_nrrd(encoding):
    nrrd.write("a.nrrd", BODY.T.astype(">i2"), {"encoding": encoding})
    assert np.array_equal(values("a.nrrd"), BODY)


def test_a_cropped_segmentation_of_slicer_with_layers():
    save(slices(BODY), "ct")
    layers = np.zeros((3, 8, 9, 2), np.uint8)
    layers[1, :4, :, 0], layers[2, :, :, 0], layers[1, 2:, :, 1] = 1, 5, 1
    header = {
        "space": "left-posterior-superior",
        "kinds": ["list", "domain", "domain", "domain"],
        "space directions": [[np.nan] * 3, [0.7, 0, 0], [0, 0.8, 0], [0, 0, 2.5]],
        "space origin": [-9 + 0.7 * 4, -7 + 0.8 * 3, 31 + 2.5 * 2],
    }
    for at, place in enumerate([("liver", 0, 1), ("spleen", 0, 5), ("tumour", 1, 1)]):
        keys = (f"Segment{at}_{key}" for key in ("Name", "Layer", "LabelValue"))
        header |= dict(zip(keys, place, strict=True))
    nrrd.write("a.seg.nrrd", layers.T, header)
    options = {"is_mask": True, "like": open_array("ct")}
    with pytest.raises(InputError, match="'liver' and 'tumour' overlap"):
        open_array("a.seg.nrrd", **options)
    found = open_array("a.seg.nrrd", overlaps="channels", **options).read()
    expected = np.zeros((*BODY.shape, 3), bool)
    expected[2:5, 3:11, 4:13] = layers[..., [0, 0, 1]] == (1, 5, 1)
    assert np.array_equal(found, expected)
    found = values("a.seg.nrrd", segments=["Tumour", "liver"], overlaps="order", **options)
    assert np.array_equal(found, np.where(expected[..., 0], 2, expected[..., 2]))


@pytest.mark.slow
@needs_real_data
def test_real_series_and_masks():
    liver = open_array(SCANS / "liver/ct")
    assert_as_in_itk(liver, itk_series(SCANS / "liver/ct"))
    mask = values(SCANS / "liver/liver.dcm", like=liver)
    assert mask.sum() == 107_098
    assert np.array_equal(mask, values(SCANS / "liver/liver_seg.nrrd", like=liver) != 0)
    path = SCANS / "liver/partial_overlaps.dcm"
    series = [pydicom.dcmread(each) for each in (SCANS / "liver/ct").iterdir()]
    uids = [e.SOPInstanceUID for e in sorted(series, key=lambda e: e.ImagePositionPatient[2])]
    theirs = hd.seg.segread(path).get_pixels_by_source_instance(
        uids, ignore_spatial_locations=True, assert_missing_frames_are_empty=True
    )
    assert np.array_equal(open_array(path, like=liver, overlaps="channels").read(), theirs)
    expected = nibabel.load(SCANS / "compressed/expected.nii.gz")
    for codec in "jpeg", "jpegls":
        array = open_array(SCANS / "compressed" / codec, orientation="LAS")
        assert np.array_equal(array.read()[..., 0].T, expected.get_fdata())
        assert array.affine[:, [2, 1, 0, 3]] == pytest.approx(expected.affine[:3], abs=1e-3)
    with pytest.raises(InputError, match=r"gantry tilt of 18\.5 degrees and uneven steps"):
        open_array(SCANS / "tilted")
    assert values(SCANS / "contours/rt.dcm", like=open_array(SCANS / "contours")).any()
