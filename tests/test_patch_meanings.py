"""By default, values mean the same in every patch, and the test set is honest."""

import os
import tracemalloc

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import recordmill
from tests import array_files as save
from tests.helpers import REAL_DATA, load_volume, needs_real_data, save_image
from tests.test_array_specs import reoriented
from tests.test_patches import at, reason, records

BODY = np.random.default_rng(0).integers(0, 200, (4, 6, 8), dtype=np.uint8)
IDS = BODY % 3
FOLDERS = "--image_dir=i", "--mask_dir=m"


@pytest.fixture(autouse=True)
def folders(cli):
    os.mkdir("i")
    os.mkdir("m")


def by_name(split="train"):
    return {record["name"].decode(): record for record in records(split)}


def save_scan(path, values, orientation):
    image = nibabel.Nifti1Image(values.T, np.diag([0.5, 1, 2, 1]))
    reoriented(image, orientation).to_filename(path)


def test_scans_and_masks_take_the_orientation_of_most(patches):
    for number, (of_image, of_mask) in enumerate([("LPI", "RAS"), ("RAS", "ILA"), ("RAS", "RAS")]):
        save_scan(f"i/{number}.nii", BODY + number, of_image)
        save_scan(f"m/{number}.nii", IDS.astype("float32"), of_mask)
    save_scan("i/3.nii", BODY + 3, "PSL")
    save_scan("m/3.nii", IDS, "PSL")
    summary = patches(*FOLDERS, "--patch_size=4,4,4")
    assert summary["details"]["tables"]["spacing"] == [{"orientation": "RAS"}]
    found = records()
    assert len(found) == 16
    for record in found:
        assert np.array_equal(record["image"], at(BODY, record) + int(record["name"][:1]))
        assert np.array_equal(record["mask"], at(IDS, record))
        assert (record["mask"].dtype, record["spacing"].tolist()) == ("int32", [2, 1, 0.5])

    patches(*FOLDERS, "--patch_size=4,6,8", "--orientation=lps")
    assert np.array_equal(by_name()["3.nii"]["mask"][..., 0], IDS[:, ::-1, ::-1])
    patches(*FOLDERS, "--patch_size=4,6,8", "--orientation=stored", "--max_rejects=1")
    assert np.array_equal(by_name()["0.nii"]["mask"][..., 0], IDS[::-1, ::-1, ::-1])


def test_a_scan_of_unknown_orientation_among_turned_ones_is_refused(patches):
    save_scan("i/a.nii", BODY, "RAS")
    nibabel.Nifti1Image(BODY.T, None).to_filename("i/c.nii")
    flags = "--image_dir=i", "--patch_size=4,4,4", "--plan"
    patches(*flags)
    save_scan("i/b.nii", BODY, "LAS")
    assert "a.nii is RAS" in reason(patches(*flags, expect=1))


def test_the_user_may_say_that_a_masks_header_is_wrong(patches, tmp_path):
    image = save.nifti(tmp_path / "a", BODY)
    mask = save.nifti(tmp_path / "b", IDS, affine=np.diag([-1, -1, 1, 1]))
    flags = f"--image={image}", f"--mask={mask}", "--patch_size=4,6,8"
    assert "--no-align_masks" in reason(patches(*flags, "--plan", expect=1))
    patches(*flags, "--no-align_masks")
    assert np.array_equal(records()[0]["mask"][..., 0], IDS)


def test_partitions_lays_its_mask_where_the_header_says(cli):
    ignored = np.zeros_like(BODY)
    ignored[1, 1, 1] = 1
    save_scan("s.nii", np.ones_like(BODY), "RAS")
    flags = "--input_volume=s.nii", "--lom_radius=1,1,1", "--min_size=1", "--thresholds=0.5"
    save_scan("m.nii", ignored, "PIL")
    cli("partitions", *flags, "--mask_volume=m.nii", "--output_volume=af.h5:af")
    inside = load_volume("af.h5:af")[0][1:-1, 1:-1, 1:-1]
    assert np.array_equal(np.argwhere(inside == 255), list(np.ndindex(2, 2, 2)))


def save_stains(name, stains, **stated):
    planes = np.stack([np.full((6, 6), len(stain), "uint8") for stain in stains])
    stated |= {"axes": "CYX", "Channel": {"Name": stains}}
    tifffile.imwrite(f"i/{name}.ome.tif", planes, metadata=stated)


def test_named_channels_take_one_order_or_are_refused(patches):
    flags = "--image_dir=i", "--patch_size=6,6"
    save_stains("a", ["DAPI", "actin"])
    save_stains("b", ["Actin", "dapi"])
    patches(*flags)
    assert [record["image"][0, 0].tolist() for record in records()] == [[4, 5]] * 2
    assert "a.ome.tif are dapi" in reason(patches(*flags, "--channels=0", "--plan", expect=1))
    save_stains("c", ["DAPI", "tubulin"])
    assert "named DAPI, tubulin" in reason(patches(*flags, "--plan", expect=1))
    patches(*flags, "--channels=DAPI", "--plan")
    patches(*flags, "--no-match_channel_names")
    assert by_name()["b.ome.tif"]["image"][0, 0].tolist() == [5, 4]


def test_datasets_whose_channels_differ_are_not_merged(patches, cli):
    for name, stains in ("a", ["DAPI", "actin"]), ("b", ["actin", "DAPI"]):
        save_stains(name, stains)
        patches(f"--image=i/{name}.ome.tif", "--patch_size=6,6", out=name)
    assert "is dapi, actin in" in cli("repack", "a", "b", "--output=both/x", expect=1).err


def test_spacings_take_one_unit_or_are_refused(patches):
    flags = "--image_dir=i", "--image_glob=*", "--patch_size=6,6"
    for name, size, unit in ("a", 0.25, "\u00b5m"), ("b", 250, "nm"), ("c", 2500, "\u00c5"):
        stated = {f"PhysicalSize{axis}": size for axis in "XY"}
        stated |= {f"PhysicalSize{axis}Unit": unit for axis in "XY"}
        tifffile.imwrite(f"i/{name}.ome.tif", BODY[0, :, :6], metadata={"axes": "YX", **stated})
    with h5py.File("i/d.h5", "w") as file:
        file.create_dataset("d", data=BODY[0, :, :6]).attrs["resolution"] = 250, 250
    assert "a.ome.tif is in um" in reason(patches(*flags, "--plan", expect=1))
    summary = patches(*flags, "--spacing_unit=nm")
    assert summary["details"]["tables"]["spacing"] == [{"unit of spacing": "nm"}]
    assert [record["spacing"].tolist() for record in records()] == [[250, 250]] * 4


def test_a_photo_is_turned_where_only_one_reading_fits(patches):
    save_image("i/a.png", np.rot90(BODY[0]), 6)
    save_image("m/a.png", IDS[0])
    patches(*FOLDERS, "--patch_size=6,8")
    assert np.array_equal(records()[0]["image"][..., 0], BODY[0])

    save_image("i/a.png", BODY[0, ::-1, ::-1], 3)
    assert "--no-apply_exif" in reason(patches(*FOLDERS, "--patch_size=6,8", "--plan", expect=1))
    patches(*FOLDERS, "--patch_size=6,8", "--no-apply_exif")
    assert np.array_equal(records()[0]["image"][..., 0], BODY[0, ::-1, ::-1])
    patches("--image_dir=i", "--patch_size=6,8")
    assert np.array_equal(records()[0]["image"][..., 0], BODY[0])


def test_masks_whose_values_mean_different_things_are_refused(patches):
    def save_with_palette(name, *colours):
        mask = Image.fromarray(IDS[0] % 2).convert("P")
        mask.putpalette([value for colour in colours for value in colour])
        mask.save(f"m/{name}.png")

    flags = *FOLDERS, "--patch_size=6,8"
    for number, name in enumerate("ab"):
        save_image(f"i/{name}.png", BODY[number])
    save_with_palette("a", (0, 0, 0), (255, 0, 0), (1, 1, 1))
    save_with_palette("b", (0, 0, 0), (255, 0, 0), (9, 9, 9))
    patches(*flags, "--plan")
    save_with_palette("b", (0, 0, 0), (0, 255, 0))
    assert "--class_ids" in patches(*flags, "--plan", expect=1)["error"]
    patches(*flags, "--class_ids=palette", "--plan")

    save_image("m/a.png", IDS[0] % 2)
    save_image("m/b.png", IDS[1] % 2 * 255)
    assert "--class_ids 0=0,1=1,255=1" in patches(*flags, expect=1)["error"]
    save_image("m/b.png", np.array([0, 1, 255], "uint8")[IDS[1]])
    assert patches(*flags)["records"] == 2


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
def test_planes_are_not_taken_for_colours_nor_images_for_a_volume(patches):
    tifffile.imwrite("three.tif", BODY[:3], photometric="rgb", planarconfig="separate")
    np.save("photo.npy", BODY.T[..., :3])
    with mrcfile.new("particles.mrc") as file:
        file.set_data(BODY.astype("float32"))
        file.set_image_stack()
    for image, size in ("three.tif", "1,6,8"), ("photo.npy", "1,6,6"), ("particles.mrc", "2,6,8"):
        flags = f"--image={image}", f"--patch_size={size}", "--pad", "--plan"
        assert "--axes zyx" in reason(patches(*flags, expect=1))
    assert patches("--image=particles.mrc", "--patch_size=1,6,8", "--plan")["records"] == 4
    assert patches("--image=three.tif", "--patch_size=1,6,8", "--axes=zyx")["records"] == 3


@pytest.mark.parametrize("version", [2, 3])
def test_each_field_of_a_plate_is_a_source(version, patches, tmp_path):
    def group(path, **described):
        attributes = {"ome": described} if version == 3 else described
        zarr.open_group(path, mode="w", zarr_format=version, attributes=attributes)

    group("i/p.zarr", plate={"wells": [{"path": "A/1"}, {"path": "A/2"}]})
    group("i/p.zarr/A")
    for well in 1, 2:
        group(f"i/p.zarr/A/{well}", well={"images": [{"path": "0"}]})
        save.ome_zarr(tmp_path / "field", BODY + well, version=version).rename(
            f"i/p.zarr/A/{well}/0"
        )
    patches("--image_dir=i", "--patch_size=4,6,8")
    assert np.array_equal(by_name()["p.zarr/A/2/0"]["image"][..., 0], BODY + 2)
    for more in [], ["--image_glob=*/*/*"]:
        assert patches("--image_dir=i/p.zarr", "--patch_size=4,6,8", "--plan", *more)["inputs"] == 2


def test_scans_with_equal_headers_are_no_copies(patches):
    for number in range(4):
        nibabel.Nifti1Pair(BODY.T + number, np.eye(4)).to_filename(f"i/{number}.img")
    summary = patches("--image_dir=i", "--patch_size=4,6,8", "--train_size=0.5", "--plan")
    assert [each["inputs"] for each in summary["splits"].values()] == [2, 2]


SPARSE = np.zeros((32, 32), "uint8")
SPARSE[:2, :2] = 1


def save_sparse_sources(count):
    for number in range(count):
        np.save(f"i/{number}.npy", np.full((32, 32), number, "uint8"))
        np.save(f"m/{number}.npy", SPARSE)


@pytest.mark.parametrize(
    "sampling",
    [
        ["--patches_per_source=3", "--foreground_share=1"],
        ["--patches_per_source=3", "--balance_classes"],
        ["--min_foreground=0.01"],
        ["--stride=20,20"],
    ],
)
def test_sampling_shapes_train_alone(sampling, patches):
    save_sparse_sources(3)
    flags = *FOLDERS, "--patch_size=8,8", *sampling
    patches(*flags, "--train_size=0.34", "--validation_size=0.33")
    assert len(records()) < 16
    for split in "val", "test":
        origins = sorted(tuple(record["origin"] // 8) for record in records(split))
        assert origins == list(np.ndindex(4, 4))
    assert "--folds" in patches(*flags, "--folds=3", expect=2)["error"]


def test_a_source_that_moves_to_test_is_cut_again(patches):
    save_sparse_sources(2)
    flags = *FOLDERS, "--patch_size=8,8", "--patches_per_source=3"
    patches(*flags)
    patches(*flags, "--train_size=0.5")
    assert (len(records()), len(records("test"))) == (3, 16)


def test_one_source_cannot_fill_two_splits(patches):
    save_sparse_sources(1)
    summary = patches("--image=i/0.npy", "--patch_size=8,8", "--train_size=0.5", expect=1)
    assert "--split_axis" in summary["error"]


@pytest.mark.parametrize(
    ("limit", "value"), [("max_records", 5 * 10**7), ("max_voxels", 3 * 10**10)]
)
def test_limits_hold_for_all_sources_before_memory_is_spent(limit, value):
    for number in range(4):
        with h5py.File(f"i/{number}.h5", "w") as file:
            file.create_dataset("d", (2000,) * 3, "uint8", chunks=(64,) * 3)
    config = recordmill.PatchesConfig(
        image_dir="i", patch_size=(6, 6, 6), output_dir="out", **{limit: value}
    )
    tracemalloc.start()
    with pytest.raises(recordmill.RecordmillError, match=f"--{limit}"):
        recordmill.plan(config)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.slow
@needs_real_data
def test_a_real_mask_in_another_orientation(patches):
    image, mask = (nibabel.load(REAL_DATA / f"arrays/{name}.nii.gz") for name in ("ct", "ct_mask"))
    reoriented(mask, "SPL").to_filename("mask.nii.gz")
    patches(f"--image={image.get_filename()}", "--mask=mask.nii.gz", "--patch_size=16,64,64")
    found = records()
    assert found
    for record in found:
        assert np.array_equal(record["mask"], at(np.asarray(mask.dataobj).T, record))
