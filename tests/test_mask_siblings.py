"""Masks, channels and foreign files, in the less usual forms that programs give them."""

import gzip
import os
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tensorstore
import tifffile
from PIL import Image

import recordmill
from recordmill.errors import InputError
from recordmill.formats.images import peek_picture
from tests.helpers import load_volume
from tests.test_patches import reason, records

BODY = np.random.default_rng(0).integers(0, 200, (5, 6, 8), dtype=np.uint8)
IDS = BODY % 3
WHOLE = "--patch_size=5,6,8"
BLACK, RED, GREEN = [0, 0, 0], [255, 0, 0], [0, 255, 0]


def palette_planes():
    """The last two call red 2 and green 1."""
    planes = [Image.fromarray(plane) for plane in IDS]
    for z, plane in enumerate(planes):
        plane.putpalette(BLACK + RED + GREEN if z < 3 else BLACK + GREEN + RED)
    return planes


def only_mask():
    (record,) = records()
    return record["mask"][..., 0]


def test_class_ids_decides_between_the_palettes_of_slices(patches):
    np.save("image.npy", BODY)
    os.mkdir("mask")
    for z, plane in enumerate(palette_planes()):
        plane.save(f"mask/{z}.png")
    flags = "--image=image.npy", "--mask=mask", WHOLE
    assert "--class_ids" in reason(patches(*flags, "--plan", expect=1))
    patches(*flags, "--class_ids=palette")
    assert np.array_equal(only_mask(), IDS)
    patches(*flags, "--class_ids=#000000=0,#ff0000=1,#00ff00=2")
    assert np.array_equal(only_mask(), [*IDS[:3], *np.array([0, 2, 1])[IDS[3:]]])


def test_pages_of_a_mask_with_different_palettes_are_refused(patches):
    np.save("image.npy", BODY)
    first, *others = palette_planes()
    flags = "--image=image.npy", "--mask=mask.tif", WHOLE, "--plan"
    first.save("mask.tif", save_all=True, append_images=others)
    assert "different palettes" in reason(patches(*flags, expect=1))
    patches(*flags, "--class_ids=palette")
    first.save("mask.tif", save_all=True, append_images=[first] * 4)
    patches(*flags)


@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"voxel_size": [40, 4, 4]},
        {"resolution": [40, 4, 4], "element_size_um": [0.04, 0.004, 0.004]},
    ],
)
def test_an_offset_in_hdf5_places_a_mask(patches, stated):
    with h5py.File("cells.h5", "w") as file:
        for name, offset in ("raw", [0, 8, 8]), ("on", [0, 8, 8]), ("off", [0, 8, 16]):
            file.create_dataset(name, data=IDS).attrs.update(stated | {"offset": offset})
    flags = "--image=cells.h5:raw", WHOLE, "--plan"
    patches(*flags, "--mask=cells.h5:on")
    assert "first voxel lies at" in reason(patches(*flags, "--mask=cells.h5:off", expect=1))


def test_a_mask_with_an_offset_alone_has_its_images_spacing(patches):
    with h5py.File("cells.h5", "w") as file:
        file.create_dataset("raw", data=BODY).attrs.update(resolution=[40, 4, 4], offset=[0, 8, 8])
        file.create_dataset("ids", data=IDS).attrs.update(offset=[0, 8, 8])
    patches("--image=cells.h5:raw", "--mask=cells.h5:ids", WHOLE)
    assert np.array_equal(only_mask(), IDS)


def test_janelias_transform_names_the_axes_of_n5(tmp_path):
    transform = {"axes": ["z", "y", "x"], "scale": [40, 4, 4], "translate": [0, 0, 0]}
    kvstore = {"driver": "file", "path": str(tmp_path / "cells.n5")}
    spec = {"driver": "n5", "kvstore": kvstore, "metadata": {"transform": transform}}
    store = tensorstore.open(spec, create=True, dtype=BODY.dtype, shape=BODY.T.shape).result()
    store.write(BODY.T).result()
    array = recordmill.open_array(tmp_path / "cells.n5")
    assert np.array_equal(array.read()[..., 0], BODY)
    assert array.spacing == (40, 4, 4)


def test_a_nifti_mask_that_was_given_no_geometry_lies_voxel_on_voxel(patches):
    nibabel.Nifti1Image(BODY.T, np.diag([-0.5, 0.5, 2, 1])).to_filename("image.nii")
    nibabel.Nifti1Image(IDS.T, None).to_filename("mask.nii")
    patches("--image=image.nii", "--mask=mask.nii", WHOLE)
    assert np.array_equal(only_mask(), IDS)


def test_partitions_takes_noise_for_0_and_refuses_nan(cli):
    np.save("cells.npy", np.ones((7, 7, 7), np.uint8))
    mask = np.full((7, 7, 7), 1e-9)
    mask[0, 0, 0] = 1
    np.save("noisy.npy", mask)
    np.save("nan.npy", np.where(mask == 1, 1, np.nan))
    flags = "--input_volume=cells.npy", "--lom_radius=1,1,1", "--min_size=1", "--thresholds=0.5"
    cli("partitions", *flags, "--mask_volume=noisy.npy", "--output_volume=af.h5:af")
    inside = load_volume("af.h5:af")[0][1:-1, 1:-1, 1:-1]
    assert np.argwhere(inside == 255).tolist() == [[0, 0, 0]]
    flags += "--mask_volume=nan.npy", "--output_volume=nan.h5:af", "--json"
    assert "holds NaN" in str(cli("partitions", *flags, expect=1).json)


def first_pixels(patches, names_by_file, *, imagej):
    """Each channel holds the length of its name."""
    os.mkdir("stacks")
    for number, names in enumerate(names_by_file):
        planes = np.stack([np.full((6, 6), len(name), np.uint8) for name in names])
        stated = {"Labels": names} if imagej else {"Channel": {"Name": names}}
        path = f"stacks/{number}.tif"
        tifffile.imwrite(
            path, planes, imagej=imagej, ome=not imagej, metadata={"axes": "CYX"} | stated
        )
    patches("--image_dir=stacks", "--patch_size=6,6", "--train_size=1", "--validation_size=0")
    return sorted(record["image"][0, 0].tolist() for record in records())


def test_the_only_named_channel_takes_one_place(patches):
    assert first_pixels(patches, [["DAPI", ""], ["", "DAPI"]], imagej=False) == [[4, 0]] * 2


def test_imagej_labels_order_channels(patches):
    labels = [["DAPI", "actin"], ["actin", "DAPI"]]
    assert first_pixels(patches, labels, imagej=True) == [[4, 5]] * 2


def test_imagej_labels_that_are_titles_of_files_name_no_channels(patches):
    labels = [["a_1", "a_22"], ["bb_22", "bb_1"]]
    assert first_pixels(patches, labels, imagej=True) == [[3, 4], [5, 4]]


def test_sound_files_of_other_formats_are_named(cli):
    dicom = b"II*\0T\x18\x08\0".ljust(128, b"\0") + b"DICM" + bytes(64)
    os.mkdir("series")
    Path("series/IM1").write_bytes(dicom)
    Path("slice.dcm.gz").write_bytes(gzip.compress(dicom))
    Path("philips.rec").write_bytes(BODY.tobytes() * 8)
    nibabel.MGHImage(BODY, np.eye(4)).to_filename("brain.mgz")
    named = {"philips.rec": "no MRC header", "brain.mgz": "FreeSurfer"}
    named |= {"slice.dcm.gz": "a DICOM file", "series": "DICOM series is cut off"}
    for path, words in named.items():
        with pytest.raises(InputError, match=words):
            recordmill.open_array(path)
    with pytest.raises(InputError, match="a DICOM file"):
        peek_picture("series/IM1", 100)
