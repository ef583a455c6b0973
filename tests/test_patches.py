"""Patches, read back by TensorFlow and held against their sources."""

import os
import runpy
from collections import Counter
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import recordmill
from recordmill.engine import placing, shuffle
from recordmill.formats.arrays import chunked, sweep
from recordmill.jobs.patches import cutting, plan
from recordmill.jobs.patches.demo import make_stack, write_stacks
from tests import array_files as save
from tests.array_files import SAVERS
from tests.helpers import REAL_DATA, ROOT, needs_real_data, read_payloads

IMAGE, MASK = make_stack((20, 50, 70), 0)
GREY = IMAGE[:, 0]
STACKS = "--image_dir=stacks", "--mask_suffix=_mask.tif", "--patch_size=8,32,32"


@pytest.fixture
def arrays(tmp_path):
    np.save(tmp_path / "image.npy", GREY)
    np.save(tmp_path / "mask.npy", MASK)
    return "--image=image.npy", "--mask=mask.npy"


def records(split="train", out="out", most=-1):
    parse = recordmill.record_parser(out)
    import tensorflow as tf

    files = sorted(map(str, Path(out).glob(f"{split}-*")))
    return list(tf.data.TFRecordDataset(files).take(most).map(parse).as_numpy_iterator())


def at(values, record):
    size = record["image"].shape[:-1]
    size = (1,) * (len(record["origin"]) - len(size)) + size
    box = tuple(slice(a, a + n) for a, n in zip(record["origin"], size, strict=True))
    return values[box].reshape(*record["image"].shape[:-1], -1)


def assert_cut_from(found, image, mask=None):
    assert found
    for record in found:
        assert record["image"].dtype == image.dtype
        assert record["image"].tobytes() == at(image, record).tobytes()
        assert mask is None or np.array_equal(record["mask"], at(mask, record))


def reason(summary):
    (reject,) = summary["rejects"]
    return f"{reject['reason']} {reject['remedy']}"


def test_the_grid_covers_every_voxel_and_ends_inside(patches, arrays):
    summary = patches(*arrays, "--patch_size=8,32,32")
    assert_cut_from(found := records(), GREY, MASK)
    assert sorted(tuple(each["origin"]) for each in found) == [
        (z, y, x) for z in (0, 8, 12) for y in (0, 18) for x in (0, 32, 38)
    ]
    assert (found[0]["mask"].shape, found[0]["name"]) == ((8, 32, 32, 1), b"image.npy")
    assert np.isnan(found[0]["spacing"]).all()
    assert summary["bytes"] == pytest.approx(
        patches(*arrays, "--patch_size=8,32,32", "--plan")["bytes"], rel=0.01
    )

    patches(*arrays, "--patch_size=1,50,40", "--stride=2,50,10")
    assert_cut_from(found := records(), GREY, MASK)
    assert (len(found), found[0]["image"].shape) == (11 * 4, (50, 40, 1))


@pytest.mark.slow
def test_every_format_gives_the_same_patches(patches, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_TASK_BYTES", (1, 1))
    monkeypatch.setattr(cutting, "_LEAST_SPAN", 1)
    flags = (
        "--patch_size=4,8,8",
        "--patches_per_source=40",
        "--balance_classes",
        "--min_foreground=1%",
    )
    origins = set()
    for form in ("npy", "sharded", "n5", "ome-tiff", "slices", "nii.gz"):
        image, mask = (
            SAVERS[form](tmp_path / f"{form[:3]}{at}", each) for at, each in enumerate([GREY, MASK])
        )
        os.makedirs(form)
        image = image.rename(tmp_path / form / "v")
        patches(f"--image={image}", f"--mask={mask}", *flags, "--threads=1")
        assert_cut_from(found := records(), GREY, MASK)
        origins.add(str([each["origin"] for each in found]))
    assert len(origins) == 1


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("float32", "uint64"),
        ("float64", "int64"),
        ("float16", "uint32"),
        ("int64", "int32"),
        ("bool", "float32"),
    ],
)
@pytest.mark.parametrize("pad", [[], ["--pad", "--ignore_label=7"]])
def test_any_type_is_kept_exactly(image, mask, pad, patches):
    rng = np.random.default_rng(0)
    values = rng.integers(
        0, 2 if image == "bool" else 256, (2, 40, 64 * np.dtype(image).itemsize), np.uint8
    ).view(image)
    most = np.iinfo(mask).max if "int" in mask else 5
    ids = rng.integers(0, most, (40, 64), np.uint64).astype(mask)
    np.save("i.npy", values)
    np.save("m.npy", ids)
    summary = patches("--image=i.npy", "--mask=m.npy", "--axes=cyx", "--patch_size=32,32", *pad)
    assert_cut_from(found := records(), np.moveaxis(values, 0, 2), ids)
    assert found[0]["mask"].dtype == ("int32" if mask == "float32" else mask)
    classes = summary["details"]["tables"]["classes"]
    assert sum(row["train voxels"] for row in classes) == 4 * 32 * 32
    assert len(classes) == (5 if most == 5 else 2)


def test_channels_from_one_file_or_from_several(patches, tmp_path):
    write_stacks("stacks", 2, GREY.shape)
    patches(*STACKS, "--channels=ACTIN,0")
    assert_cut_from(
        own := [each for each in records() if each["name"] == b"well0.tif"],
        np.moveaxis(IMAGE[:, ::-1], 1, 3),
        MASK,
    )
    assert own[0]["spacing"].tolist() == [1, 0.5, 0.5]
    assert "named DAPI, actin" in str(patches(*STACKS, "--channels=GFP", expect=1))

    for folder in ("images", "labels"):
        os.mkdir(folder)
    for channel in range(2):
        save.nifti(tmp_path / f"images/a_000{channel}", IMAGE[:, channel])
    save.nifti(tmp_path / "labels/a", MASK)
    flags = (
        "--image_dir=images",
        "--mask_dir=labels",
        "--channel_suffixes=_0000.nii.gz,_0001.nii.gz",
    )
    patches(*flags, "--patch_size=8,32,32")
    assert_cut_from(records(), np.moveaxis(IMAGE, 1, 3), MASK)
    patches("--image=images/a_0001.nii.gz,images/a_0000.nii.gz", "--patch_size=8,32,32")
    assert_cut_from(records(), np.moveaxis(IMAGE[:, ::-1], 1, 3))
    save.nifti(tmp_path / "images/b_0001", GREY)
    assert "b_0000.nii.gz is missing" in reason(patches(*flags, "--patch_size=8,32,32", expect=1))


@pytest.mark.slow
def test_masks_within_their_images_files_and_in_folders(patches, tmp_path):
    for folder in ("h5", "ome", "cases/a", "cases/b"):
        os.makedirs(folder)
    with h5py.File("h5/a.h5", "w") as file:
        file["raw"], file["labels"] = GREY, MASK
    zarr.open_group(save.ome_zarr(tmp_path / "ome/a", GREY))["labels/cells"] = MASK
    for case in "ab":
        save.slices(tmp_path / f"cases/{case}/raw", GREY)
        save.slices(tmp_path / f"cases/{case}/labels", MASK)
    for flags in (
        ["--image_dir=h5", "--image_dataset=raw", "--mask_dataset=labels"],
        ["--image_dir=ome", "--mask_dataset=labels/cells"],
        ["--image_dir=ome", "--mask_pattern={stem}.zarr/labels/cells"],
        ["--image_dir=cases", "--image_glob=*/raw", "--mask_pattern={dir}/labels"],
    ):
        patches(*flags, "--patch_size=8,32,32")
        assert_cut_from(records(), GREY, MASK)
    assert (
        "Give it as --image"
        in patches("--image_dir=ome/a.zarr", "--patch_size=8,8,8", expect=1)["error"]
    )


def test_a_small_source_is_a_reject_or_is_padded(patches, arrays):
    assert "Pass --pad" in reason(patches(*arrays, "--patch_size=24,32,32", expect=1))
    tables = patches(*arrays, "--patch_size=24,50,70", "--pad")["details"]["tables"]
    (record,) = records()
    assert np.array_equal(record["image"][..., 0], np.pad(GREY, [(0, 4), (0, 0), (0, 0)]))
    assert (record["mask"][20:] == 255).all()
    assert record["extent"].tolist() == [20, 50, 70]
    assert tables["channels"][0]["mean"] == pytest.approx(GREY.mean())
    assert [row["class"] for row in tables["classes"]] == [0, 1, 2]
    np.save("mask.npy", (MASK > 0) * np.uint8(255))
    assert "--ignore_label" in reason(patches(*arrays, "--patch_size=24,50,70", "--pad", expect=1))
    patches(*arrays, "--patch_size=24,50,70", "--pad", "--ignore_label=300")
    assert set(np.unique(records()[0]["mask"])) == {0, 255, 300}


@pytest.mark.parametrize(
    ("values", "affine", "message"),
    [
        (MASK[1:], np.diag([0.7, 0.7, 2.5, 1]), "its shape is z, y, x = (19, 50, 70)"),
        (MASK, np.diag([0.7, 0.7, 2, 1]), "its spacing is z, y, x = 2, 0.7, 0.7 mm"),
        (MASK, np.diag([-0.7, 0.7, 2.5, 1]), "lies at x, y, z = -48.3, 0, 0 mm"),
        (
            MASK,
            [[0.693, -0.099, 0, 0], [0.099, 0.693, 0, 0], [0, 0, 2.5, 0], [0, 0, 0, 1]],
            "tilted",
        ),
    ],
)
def test_a_mask_on_another_grid_is_a_reject(values, affine, message, patches, tmp_path):
    image, mask = (
        save.nifti(tmp_path / "i", GREY),
        save.nifti(tmp_path / "m", values, affine=np.array(affine)),
    )
    assert message in reason(
        patches(f"--image={image}", f"--mask={mask}", "--patch_size=8,8,8", expect=1)
    )


def test_axes_are_asked_for_and_never_guessed(patches, arrays):
    assert "--axes, such as zyx, cyx or yxc" in reason(
        patches(arrays[0], "--patch_size=8,8", expect=1)
    )
    assert "1,8,8 for its slices" in reason(
        patches(arrays[0], "--axes=zyx", "--patch_size=8,8", expect=1)
    )
    patches(*arrays, "--axes=xyz", "--patch_size=16,16,16")
    assert_cut_from(records(), GREY.T, MASK.T)


@pytest.mark.slow
def test_sampling(patches, arrays):
    def centres(*flags):
        patches(*arrays, "--patch_size=1,1,1", "--patches_per_source=600", *flags)
        assert_cut_from(found := records(), GREY, MASK)
        return Counter(each["mask"].item() for each in found), np.array(
            [each["origin"] for each in found]
        )

    anywhere, origins = centres()
    assert anywhere[0] / 600 == pytest.approx((MASK == 0).mean(), abs=0.05)
    assert origins.mean(axis=0) / (19, 49, 69) == pytest.approx([0.5] * 3, abs=0.05)
    assert not np.array_equal(origins, centres("--seed=1")[1])
    assert centres("--balance_classes")[0] == {0: 200, 1: 200, 2: 200}
    assert centres("--balance_classes", "--foreground_share=1")[0] == {1: 300, 2: 300}
    assert centres("--foreground_share=1", "--ignore_label=1")[0] == {2: 600}
    assert centres("--foreground_share=50%")[0][0] == pytest.approx(anywhere[0] / 2, abs=20)

    patches(*arrays, "--patch_size=4,10,10", "--min_foreground=0.25")
    shares = (MASK > 0).reshape(5, 4, 5, 10, 7, 10).mean(axis=(1, 3, 5))
    assert (
        sorted(each["origin"].tolist() for each in records())
        == (np.argwhere(shares >= 0.25) * (4, 10, 10)).tolist()
    )


@pytest.mark.slow
def test_splits_are_by_source_and_patches_are_mixed_across_sources(patches):
    write_stacks("stacks", 6)
    tables = patches(*STACKS, "--train_size=0.5", "--validation_size=0.2", "--shards=2")["details"][
        "tables"
    ]
    found = {split: records(split) for split in ("train", "val", "test")}
    names = {split: [each["name"] for each in own] for split, own in found.items()}
    assert sorted(len(set(own)) for own in names.values()) == [1, 2, 3]
    assert len(set().union(*names.values())) == 6
    assert np.mean(np.array(names["train"][1:]) != names["train"][:-1]) > 0.5

    images = np.array([each["image"] for each in found["train"]], float).reshape(-1, 2)
    for row, values in zip(tables["channels"], images.T, strict=True):
        exact = (
            values.mean(),
            values.std(),
            values.min(),
            values.max(),
            *np.percentile(values, [0.5, 50, 99]),
        )
        assert [
            row[key] for key in ("mean", "std", "min", "max", "p0.5", "p50", "p99")
        ] == pytest.approx(exact)
    for split, own in found.items():
        counts = np.bincount(np.ravel([each["mask"] for each in own])).tolist()
        assert [row[f"{split} voxels"] for row in tables["classes"]] == counts

    patches(*STACKS, "--no-shuffle", "--shards=4", "--split_mode=exact")
    order = [(each["name"], *each["origin"]) for each in records()]
    assert order == sorted(order)
    assert {len(read_payloads([path], "")) for path in Path("out").glob("train-*")} == {40, 41}


@pytest.mark.slow
def test_percentiles_of_a_large_set_are_near(patches):
    np.save("v.npy", values := np.random.default_rng(0).normal(1e6, 1, (40, 200, 400)))
    (row,) = patches("--image=v.npy", "--patch_size=20,100,100")["details"]["tables"]["channels"]
    assert row["std"] == pytest.approx(values.std(), rel=1e-7)
    assert [row["p0.5"], row["p50"], row["p99"]] == pytest.approx(
        np.percentile(values, [0.5, 50, 99]), abs=0.03
    )


def test_regions_share_no_voxel(patches, arrays):
    patches(
        *arrays,
        "--patch_size=8,16,12",
        "--split_axis=x",
        "--train_size=0.6",
        "--validation_size=0.2",
    )
    owners = np.zeros((3, *GREY.shape), bool)
    for own, split in zip(owners, ("train", "val", "test"), strict=True):
        assert_cut_from(found := records(split), GREY, MASK)
        for z, y, x in (each["origin"] for each in found):
            own[z : z + 8, y : y + 16, x : x + 12] = True
    assert (owners.sum(axis=0) == 1).all()
    assert owners.mean(axis=(1, 2, 3)).tolist() == [0.6, 0.2, 0.2]
    flags = "--patch_size=8,8,8", "--split_axis=z", "--train_size=0.8"
    thin = patches(*arrays, *flags, out="thin", expect=1)
    assert "in its test region, its shape is z, y, x = (4, 50, 70)" in reason(thin)


@pytest.mark.slow
def test_placing_sorting_and_updating_give_the_same_dataset(patches, monkeypatch):
    write_stacks("stacks", 5)
    Path("rows.csv").write_text("file,dose\n" + "".join(f"well{at}.tif,{at}\n" for at in range(7)))
    flags = (
        *STACKS,
        "--shards=3",
        "--train_size=0.7",
        "--split_mode=stable",
        "--samples=rows.csv",
        "--keep_columns=dose",
    )
    monkeypatch.setattr(placing, "LEAST_RECORD_BYTES", 0)
    placed, place = [], placing.Places.write
    monkeypatch.setattr(
        placing.Places, "write", lambda *arguments: placed.append(1) or place(*arguments)
    )
    patches(*flags)
    patches(*flags, "--max_rejects=1", out="sorted")
    write_stacks("more", 7)
    for name in ("well6.tif", "well6_mask.tif"):
        os.rename(f"more/{name}", f"stacks/{name}")
    os.remove("stacks/well1.tif")
    os.remove("stacks/well1_mask.tif")
    summaries = [patches(*flags), patches(*flags, out="fresh")]
    assert placed
    placed.clear()
    summaries.append(patches(*flags, "--max_rejects=1", out="sorted"))
    assert not placed
    assert [each["changes"]["reused"] for each in summaries] == [4, 0, 4]
    assert len({each["fingerprint"] for each in summaries}) == 1
    assert len({str(each["details"]["tables"]) for each in summaries}) == 1
    assert {each["dose"] for each in records()} <= {b"0", b"2", b"3", b"4", b"6"}


@pytest.fixture
def chunk_reads(monkeypatch):
    reads, read = Counter(), chunked.Chunked.read

    def counted(array, region):
        reads.update(
            (array.path, corner) for corner, _, _ in chunked.chunks_in(region, array.chunks)
        )
        return read(array, region)

    monkeypatch.setattr(chunked.Chunked, "read", counted)
    monkeypatch.setattr(plan, "_TASK_BYTES", (1 << 17, 1 << 17))
    monkeypatch.setattr(sweep, "_CELL_BYTES", 1 << 14)
    return reads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "most"), [([], 1), (["--stride=8,8,8"], 1.5), (["--patches_per_source=300"], 1.7)]
)
def test_each_chunk_is_read_about_once(flags, most, chunk_reads, patches, tmp_path):
    values = np.random.default_rng(0).integers(0, 255, (64, 208, 208), np.uint8)
    path = save.zarr_array(tmp_path / "v", values, (8, 8, 8) if flags else (8, 16, 16))
    patches(f"--image={path}", "--patch_size=16,16,16", *flags)
    assert chunk_reads.total() <= most * len(chunk_reads)
    assert_cut_from(records(most=50), values)


def test_a_source_that_fails_in_one_part_is_left_out_of_all(chunk_reads, patches, tmp_path):
    os.mkdir("in")
    for name in "ab":
        save.zarr_array(tmp_path / f"in/{name}", np.tile(GREY, (2, 2, 1)), (8, 16, 16))
    flags = "--image_dir=in", "--patch_size=8,16,16"
    Path("in/b.zarr/c/3/4/2").write_bytes(b"rot")
    summary = patches(*flags, "--max_rejects=1")
    assert "c/3/4/2" in reason(summary)
    Path("in/b.zarr").rename("b.zarr")
    alone = patches(*flags, out="alone")
    assert summary["fingerprint"] == alone["fingerprint"]
    assert summary["details"]["tables"] == alone["details"]["tables"]


@pytest.mark.slow
@pytest.mark.parametrize("step", [(placing.Places, "write"), (shuffle, "write_sorted")])
@pytest.mark.parametrize("harm", [False, True])
def test_a_failed_run_goes_on_from_the_patches_it_has_cut(
    step, harm, chunk_reads, patches, tmp_path, monkeypatch
):
    path = save.zarr_array(tmp_path / "v", np.tile(GREY, (4, 3, 2))[:, :128, :128], (8, 32, 32))
    flags = f"--image={path}", "--patch_size=8,32,32"
    fresh, total = patches(*flags, out="fresh"), chunk_reads.total()
    if step[0] is shuffle:
        monkeypatch.setattr(placing, "LEAST_RECORD_BYTES", 10**9)
    write, allowed = getattr(*step), iter(range(14))

    def until_the_disk_fails(*arguments):
        if next(allowed, None) is None:
            raise OSError(28, "No space left on device")
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(*step, until_the_disk_fails)
        patches(*flags, expect=1)
    for file in Path("out").glob(".recordmill/*.staging/work/*") if harm else ():
        if not file.suffix:
            file.write_bytes(bytes(file.stat().st_size))
    chunk_reads.clear()
    assert patches(*flags)["fingerprint"] == fresh["fingerprint"]
    assert chunk_reads.total() == total if harm else 0 < chunk_reads.total() < 0.7 * total


def test_ordinary_images_class_ids_and_types_that_differ(patches, cli):
    os.mkdir("in")
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)
    Image.fromarray(GREY[5]).save("in/a.png")
    Image.fromarray(GREY[9].astype(np.uint8)).save("in/b.png")
    Image.fromarray(colours[MASK[5]]).save("in/a_mask.png")
    Image.fromarray(colours[MASK[9]]).quantize(3).save("in/b_mask.png")
    flags = "--image_dir=in", "--mask_suffix=_mask.png", "--patch_size=32x32"
    assert "--class_ids a map" in reason(patches(*flags, expect=1))
    summary = patches(
        *flags, "--class_ids=#000000=0,#ff0000=1,#0000ff=2", "--class_names=1=<b>cell,nucleus"
    )
    assert "uint8 are stored as uint16" in str(summary["details"]["notes"])
    found = records()
    assert_cut_from([each for each in found if each["name"] == b"a.png"], GREY[5], MASK[5])
    assert_cut_from([each for each in found if each["name"] == b"b.png"], GREY[9] % 256, MASK[9])
    cli("report", "out")
    assert "&lt;b&gt;cell (1)" in Path("report.html").read_text()


def test_the_report_shows_channels_planes_and_names(demo, cli):
    page = (demo / "reports/patches.html").read_text()
    for words in ("channel 1 (actin)", "middle of x, with its mask", "nucleus (2)"):
        assert words in page
    flags = "--mask_suffix=_mask.png", "--train_size=1", "--validation_size=0", "--output_dir=p"
    cli("pairs", "--image_dir", demo / "micrographs", *flags, "--class_names=0=glass,254=nucleus")
    cli("report", "p")
    assert "nucleus (254)" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("values", "options", "flag"),
    [
        (GREY, {}, "--seed=0"),
        (
            np.moveaxis(GREY[:5], 0, 2),
            {"photometric": "minisblack", "planarconfig": "contig"},
            "--seed=0",
        ),
        (GREY[0], {}, "--max_pixels=1000"),
    ],
)
def test_pairs_points_here(values, options, flag, cli):
    tifffile.imwrite("a.tif", values, **options)
    Image.fromarray(MASK[0, :, :]).save("a_mask.png")
    flags = (
        "--image_suffix=.tif",
        "--mask_suffix=_mask.png",
        "--train_size=1",
        "--validation_size=0",
    )
    assert (
        "'recordmill patches'"
        in cli("pairs", "--image_dir=.", *flags, flag, "--output_dir=p", expect=1).err
    )


def test_limits_refuse_at_once(patches):
    zarr.create_array("vast.zarr", shape=(9000,) * 3, dtype="u1", chunks=(1000, 1000, 100))
    assert (
        "raise --max_records"
        in patches("--image=vast.zarr", "--patch_size=8,8,8", expect=1)["error"]
    )
    assert (
        "--max_block_mb"
        in patches("--image=vast.zarr", "--patch_size=2000,2000,2000", expect=1)["error"]
    )


@pytest.mark.slow
@needs_real_data
def test_the_ct_and_the_micrographs_equal_their_sources(patches):
    image, mask = (REAL_DATA / f"arrays/{name}.nii.gz" for name in ("ct", "ct_mask"))
    patches(f"--image={image}", f"--mask={mask}", "--patch_size=16,48,48")
    assert_cut_from(
        found := records(), *(np.asarray(nibabel.load(each).dataobj).T for each in (image, mask))
    )
    assert (len(found), found[0]["spacing"].tolist()) == (18, [3, 3, 3])

    nist = REAL_DATA / "pairs/nist-16bit"
    patches(f"--image_dir={nist}/images", f"--mask_dir={nist}/masks", "--patch_size=100,100")
    found = records()
    assert len(found) == 6 * 9
    for record in found:
        name = record["name"].decode()
        assert_cut_from(
            [record], *(np.asarray(Image.open(nist / each / name)) for each in ("images", "masks"))
        )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["demo", pytest.param("ct", marks=needs_real_data)])
def test_the_example_unet_learns(source, patches, request):
    import keras

    if source == "ct":
        image, mask = (REAL_DATA / f"arrays/{name}.nii.gz" for name in ("ct", "ct_mask"))
        patches(f"--image={image}", f"--mask={mask}", "--patch_size=8,16,16")
    folder = "out" if source == "ct" else request.getfixturevalue("demo") / "patches"
    keras.utils.set_random_seed(0)
    losses = runpy.run_path(str(ROOT / "examples/unet3d.py"))["train"](folder, 20)
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["precomputed", "precomputed-gz", "zarr2", "n5"])
def test_a_lost_chunk_earns_a_note(form, patches, tmp_path):
    path = SAVERS[form](tmp_path / "v", GREY)
    assert not patches(f"--image={path}", "--patch_size=8,32,32")["details"]["notes"]
    assert_cut_from(records(), GREY)
    max(each for each in path.rglob("[0-9]*") if each.is_file()).unlink()
    assert "lack some chunks" in str(patches(f"--image={path}", "--patch_size=8,32,32"))


def test_a_mask_of_another_format_is_not_transposed_by_axes(patches, tmp_path):
    image = save.nifti(tmp_path / "i", GREY[:, :20, :20])
    np.save("m.npy", MASK[:, :20, :20].T)
    flags = f"--image={image}", "--mask=m.npy", "--patch_size=8,8,8"
    assert "--mask_axes" in reason(patches(*flags, "--axes=xyz", expect=1))
    patches(*flags, "--mask_axes=xyz")
    assert_cut_from(records(), GREY, MASK)


def test_a_mask_that_nibabel_stretched_gives_its_ids(patches, arrays):
    nibabel.save(nibabel.Nifti1Image(MASK.T * 1.0, np.eye(4), dtype=np.uint8), "m.nii")
    assert set(np.unique(nibabel.load("m.nii").get_fdata())) != {0, 1, 2}
    patches(arrays[0], "--mask=m.nii", "--patch_size=24,50,70", "--pad", "--ignore_label=-1")
    assert np.array_equal(
        records()[0]["mask"][..., 0], np.concatenate([MASK, -np.ones((4, 50, 70))])
    )


def test_remedies_name_the_flag_that_gives_the_right_data(patches, tmp_path):
    for folder in ("images", "labels"):
        os.mkdir(folder)
    for name in ("images/a_0000", "images/a_0001", "labels/a"):
        save.nifti(tmp_path / name, MASK)
    error = patches("--image_dir=images", "--mask_dir=labels", "--patch_size=8,8,8", expect=1)[
        "error"
    ]
    assert "--channel_suffixes _0000.nii.gz,_0001.nii.gz" in error
    tifffile.imwrite("ij.tif", GREY, imagej=True)
    assert "pass --axes zyx" in reason(patches("--image=ij.tif", "--patch_size=8,8,8", expect=1))
    save.slices(tmp_path / "planes", GREY)
    assert "give it as --image" in str(
        patches("--image_dir=planes", "--patch_size=8,8,8", expect=1)
    )


def test_overwrite_spares_a_mask_without_an_image(patches, tmp_path):
    for name, values in {"a": GREY, "a_mask": MASK, "train-b_mask": MASK}.items():
        np.save(tmp_path / f"{name}.npy", values)
    flags = "--image_dir=.", "--mask_suffix=_mask.npy", "--patch_size=8,32,32", "--overwrite"
    assert "is an input" in patches(*flags, out=".", expect=2)["error"]
    assert np.array_equal(np.load("train-b_mask.npy"), MASK)


def test_the_folder_of_a_failed_run_does_not_verify(patches, arrays, cli):
    patches(*arrays, "--patch_size=8,32,32", out="good")
    patches(*arrays, "--patch_size=8,32,320", expect=1)
    assert Path("out/.recordmill").is_dir()
    for folders in (["out"], ["good", "out"]):
        (problem,) = cli("verify", *folders, "--json", expect=1).json["problems"]
        assert (Path(problem["path"]).name, problem["reason"]) == (
            "out",
            "no TFRecord file is there.",
        )
