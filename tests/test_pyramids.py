import hashlib
import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from recordmill import Level
from recordmill.engine import shards
from recordmill.formats.tfrecord.arrays import frame_arrays, wrappings
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.levels import mean_levels
from tests.helpers import REAL_DATA, capped, needs_real_data, read_levels, run_process, save_image

PYRAMIDS = ["pyramids", "--image_dir=in", "--output_dir=out/", "--json"]
RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (8, 8, 3), np.uint8)


def in_float32(image):
    """The rule as upstream states it."""
    image = image.astype(np.float32)
    while image.shape[-1] >= 4:
        yield np.rint(image).clip(0, 255).astype(np.uint8)
        above, below = image[..., 0::2, :], image[..., 1::2, :]
        image = (above[..., 0::2] + above[..., 1::2] + below[..., 0::2] + below[..., 1::2]) * 0.25


@pytest.mark.parametrize(
    ("side", "least", "most"), [(4, 0, 256), (128, 0, 2), (128, 254, 256), (4096, 100, 256)]
)
def test_whole_sums_give_float32s_result(side, least, most):
    images = np.random.default_rng(side).integers(
        least, most, (1 if side > 128 else 50, 1, side, side), np.uint8
    )
    for ours, expected in zip(mean_levels(images), in_float32(images), strict=True):
        assert np.array_equal(ours, expected)


@pytest.mark.parametrize(
    "shape", [(1, 4, 4), (3, 4, 4), (1, 8, 8), (3, 64, 64), (1, 128, 128), (3, 1024, 1024)]
)
@pytest.mark.parametrize("dtype", ["u1", "<f2"])
def test_frames_are_protobufs(shape, dtype):
    arrays = RNG.integers(0, 256, (2, *shape)).astype(dtype)
    ours, expected = frame_arrays(arrays), frame_records(Level(each).encode() for each in arrays)
    assert (bytes(ours.data), ours.ends.tolist()) == (expected.data, expected.ends.tolist())
    for before, after in wrappings(shape, arrays[0].nbytes):
        assert np.array_equal(
            Level.decode(before[12:] + arrays[0].tobytes() + after).pixels, arrays[0]
        )


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize("name", ["rgb", "gray"])
@pytest.mark.parametrize(
    ("order", "flag"), [("in_order", "--no-shuffle"), ("shuffled", "--shuffle")]
)
def test_upstreams_pixels_and_order(name, order, flag, cli, tmp_path):
    golden = REAL_DATA / "pyramids/golden"
    expected = json.loads((golden / "expected.json").read_text())[name][order]["files"]
    cli("pyramids", "--image_dir", golden / name, "--output_dir", f"{name}/", flag)
    found = {
        path.name: {
            "shape": list(arrays[0].shape),
            "file_bytes": path.stat().st_size,
            "data_sha256": [hashlib.sha256(array).hexdigest() for array in arrays],
        }
        for path in (tmp_path / name).glob("[!.]*")
        for arrays in [read_levels(path)]
    }
    assert found == expected


@pytest.mark.slow
def test_rejects_keep_levels_and_labels_aligned(cli, tmp_path):
    for number in range(40):
        save_image(
            tmp_path / f"in/class{number % 3}/deep/{number:02}.png", np.full_like(RGB, number)
        )
    broken = tmp_path / "in/class1/deep/07.png"
    broken.write_bytes(broken.read_bytes()[:-25])
    save_image(tmp_path / "in/class0/odd.png", RGB[:5])
    save_image(tmp_path / "in/class0/grey.png", RGB[..., 0])
    save_image(tmp_path / "in/loose.png", RGB)
    (tmp_path / "in/class2/notes.txt").write_text("not an image")
    command = [*PYRAMIDS, "--folder_labels"]
    reasons = " ".join(each["reason"] for each in cli(*command, expect=1).json["rejects"])
    assert all(
        text in reasons for text in ("8x5, not 8x8", "is grey", "no subfolder", "not an image")
    )
    assert len(cli(*command, "--max_rejects=5", "--direct_num_workers=2").json["rejects"]) == 5
    numbers = read_levels(tmp_path / "out/out-r03.tfrecords")[:, 0, 0, 0]
    assert sorted(numbers) == [number for number in range(40) if number != 7]
    assert read_levels(tmp_path / "out/out-r02.tfrecords")[:, 0, 0, 0].tolist() == numbers.tolist()
    labels = np.load(tmp_path / "out/out-rxx.labels")
    assert (labels.dtype, labels.tolist()) == (np.float32, np.eye(3)[numbers % 3].tolist())
    cli("verify", "out")


def test_the_plan_is_exact_and_a_smaller_rewrite_leaves_no_level(cli, tmp_path):
    save_image(tmp_path / "in/a/a.png", RGB)
    command = [*PYRAMIDS, "--resolution=64", "--folder_labels"]
    plan, summary = cli(*command, "--plan").json, cli(*command).json
    assert [plan[key] for key in ("bytes", "files", "records")] == [summary["bytes"], 6, 5]
    cli(*PYRAMIDS, "--resolution=4")
    assert [path.name for path in tmp_path.glob("out/[!.]*")] == ["out-r02.tfrecords"]


def converted(cli, tmp_path, image, *flags, suffix="png", **options):
    save_image(tmp_path / f"in/a.{suffix}", image, **options)
    cli(*PYRAMIDS, *flags)
    return np.moveaxis(read_levels(max(tmp_path.glob("out/*.tfrecords")))[0], 0, 2).squeeze()


PALETTE = Image.fromarray(RGB).quantize(7)
HALF_CLEAR = np.dstack([RGB, np.tile(np.uint8([0, 255]), (8, 4))])
CMYK = Image.fromarray(RGB).convert("CMYK")
WIDE = np.hstack([RGB // 2, RGB, RGB // 3])[:, 4:-4]


@pytest.mark.parametrize(
    ("image", "flags", "suffix", "expected"),
    [
        (PALETTE, [], "gif", PALETTE.convert("RGB")),
        (RGB[..., 0] > 99, [], "png", (RGB[..., 0] > 99) * 255),
        (RGB[..., 0] * np.uint16(257), [], "png", RGB[..., 0]),
        (RGB[..., 0] * np.uint16(4) + 500, ["--value_range=500,1520"], "tif", RGB[..., 0]),
        (HALF_CLEAR, [], "png", np.where(HALF_CLEAR[..., 3:], RGB, 255)),
        (
            HALF_CLEAR[..., 2:],
            ["--background=9"],
            "png",
            np.where(HALF_CLEAR[..., 3], RGB[..., 2], 9),
        ),
        (CMYK, [], "tif", RGB),
        (RGB[..., 0], ["--channels=3"], "bmp", RGB[..., [0, 0, 0]]),
        (RGB[..., [1, 1, 1]], ["--channels=1"], "png", RGB[..., 1]),
        (WIDE, ["--resolution=8"], "png", RGB),
        (
            RGB[:4],
            ["--resolution=8", "--fit=pad"],
            "png",
            np.pad(RGB[:4], [(2, 2), (0, 0), (0, 0)], constant_values=255),
        ),
        (
            WIDE,
            ["--resolution=4", "--fit=resize"],
            "png",
            Image.fromarray(WIDE).resize((4, 4), Image.LANCZOS),
        ),
    ],
)
def test_modes_and_sizes(image, flags, suffix, expected, cli, tmp_path):
    assert np.array_equal(converted(cli, tmp_path, image, *flags, suffix=suffix), expected)


def test_exif(cli, tmp_path):
    upright = converted(cli, tmp_path, RGB, suffix="jpg", orientation=6)
    assert np.array_equal(upright, ImageOps.exif_transpose(Image.open(tmp_path / "in/a.jpg")))
    stored = converted(cli, tmp_path, RGB, "--no-apply_exif", suffix="jpg", orientation=6)
    assert np.array_equal(stored, Image.open(tmp_path / "in/a.jpg"))


@pytest.mark.parametrize("form", ["npy", "last", "fortran", "float", "hdf5", "chunked"])
def test_stacks(form, cli, tmp_path):
    images = RNG.integers(0, 256, (21, 3, 16, 16), np.uint8)
    images = images * np.float32(0.9) if form == "float" else images
    stack = "s.npy"
    forms = {"last": np.moveaxis(images, 1, 3).copy(), "fortran": np.asfortranarray(images)}
    np.save(tmp_path / stack, forms.get(form, images))
    if form in ("hdf5", "chunked"):
        with h5py.File(tmp_path / "s.h5", "w") as file:
            file.create_dataset(
                "x", data=images, chunks=(8, 1, 4, 4) if form == "chunked" else None
            )
        stack = "s.h5:x"
    np.save(tmp_path / "labels.npy", np.arange(21) % 4)
    cli(
        "pyramids",
        "--stack",
        stack,
        "--label_file=labels.npy",
        "--output_dir=out",
        "--prefix=s",
        "--seed=5",
    )
    order = np.random.RandomState(5).permutation(21)
    for number, level in zip((4, 3, 2), in_float32(images[order]), strict=True):
        assert np.array_equal(read_levels(tmp_path / f"out/s-r0{number}.tfrecords"), level)
    assert np.array_equal(np.load(tmp_path / "out/s-rxx.labels"), np.eye(4)[order % 4])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (RNG.random((3, 8, 8)), "--value_range"),
        (RNG.normal(size=(3, 8, 8)), "--value_range"),
        (RNG.random((3, 8, 8)) * 400, "not a scale of 0 to 255"),
        (np.zeros((8, 8, 3)), "one image and not of a stack"),
        (np.zeros((3, 2, 2)), "--resolution"),
        (np.zeros((3, 5, 8, 8)), "1 or 3 channels"),
        (np.array([{}]), "not rows of numbers"),
    ],
)
def test_bad_stacks(array, message, cli, tmp_path):
    np.save(tmp_path / "s.npy", array)
    assert message in cli("pyramids", "--stack=s.npy", "--output_dir=out", expect=1).err


GREYS = RNG.integers(1, 256, (4, 8, 8))
GREYS[-1, 0, :2] = 0, 255


def pyramid_of(cli, images, source, *flags, expect=0):
    """Returns the largest level's first channel, or with `expect` the refusal."""
    if source == "stack":
        np.save("s.npy", images)
    else:
        Path("in").mkdir(exist_ok=True)
        for number, image in enumerate(images):
            tifffile.imwrite(f"in/{number}.tif", image)
    given = "--stack=s.npy" if source == "stack" else "--image_dir=in"
    result = cli("pyramids", given, "--output_dir=out", "--no-shuffle", *flags, expect=expect)
    return " ".join(result.err.split()) if expect else read_levels("out/out-r03.tfrecords")[:, 0]


@pytest.mark.parametrize("source", ["folder", "stack"])
@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [
        ("uint16", 0, 4),
        ("uint16", 0, 64),
        ("uint16", 32768, 16),
        ("int16", -1024, 16),
        ("uint32", 2**31, 1),
        ("float32", 0, 1 / 64),
    ],
)
def test_a_small_part_of_a_type_needs_its_range(source, dtype, low, step, cli):
    images, high = (low + GREYS * step).astype(dtype), low + 255 * step
    refusal = pyramid_of(cli, images, source, expect=1)
    assert f"from {low} to {str(high)[:5]}" in refusal
    assert "--value_range" in refusal
    assert not list(Path().glob("out/*.tfrecords"))
    assert np.array_equal(pyramid_of(cli, images, source, f"--value_range={low},{high}"), GREYS)


@pytest.mark.parametrize("source", ["folder", "stack"])
@pytest.mark.parametrize(("dtype", "step"), [("uint16", 257), ("float32", 1)])
def test_one_dark_frame_is_no_other_scale(source, dtype, step, cli):
    images = GREYS.copy()
    images[0] //= 32
    assert np.array_equal(pyramid_of(cli, (images * step).astype(dtype), source), images)


def test_hot_pixels_and_images_of_8_bits_do_not_hide_a_camera_of_12(cli):
    images = (GREYS * 16).astype(np.uint16)
    images[:, 4, 4] = 65535
    mixed = [images[-1], *GREYS[:3].astype(np.uint8)]
    assert "--value_range 0,4095" in pyramid_of(cli, mixed, "folder", expect=1)
    found = pyramid_of(cli, mixed, "folder", "--value_range=0,4080")
    assert np.array_equal(found[:, :4], GREYS[[3, 0, 1, 2], :4])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("planes", [3, 4])
def test_planes_that_tifffile_calls_colours_are_images(planes, cli):
    images = GREYS[:planes].astype(np.uint8)
    tifffile.imwrite("s.tif", images, photometric="rgb", planarconfig="separate")
    cli("pyramids", "--stack=s.tif", "--output_dir=out", "--no-shuffle")
    assert np.array_equal(read_levels("out/out-r03.tfrecords"), images[:, None])


def test_three_planes_are_colours_only_if_the_file_or_a_flag_says_so(cli):
    planes, command = GREYS[:3].astype(np.uint8), ["pyramids", "--output_dir=out"]
    tifffile.imwrite("s.tif", planes, imagej=True)
    assert "--channels 3" in cli(*command, "--stack=s.tif", expect=1).err
    cli(*command, "--stack=s.tif", "--channels=3")
    assert np.array_equal(read_levels("out/out-r03.tfrecords"), planes[None])
    tifffile.imwrite("s.tif", np.stack([planes, planes]), imagej=True, metadata={"axes": "ZCYX"})
    assert "not RGB" in cli(*command, "--stack=s.tif", "--channels=1", expect=1).err
    with h5py.File("s.h5", "w") as file:
        file["x"] = np.stack([planes, planes])
        for dimension, letter in zip(file["x"].dims, "tzyx", strict=True):
            dimension.label = letter
    assert "3 planes are not colours" in cli(*command, "--stack=s.h5:x", expect=1).err


def test_a_fourth_channel_of_data_is_not_taken_for_transparency(cli):
    images = np.moveaxis(GREYS, 0, 2)[None].astype(np.uint8)
    assert "--background" in pyramid_of(cli, images, "folder", expect=1)
    found = pyramid_of(cli, images, "folder", "--background=0")
    assert np.array_equal(found[0], np.rint(GREYS[0] * GREYS[3] / 255))


def test_a_stack_is_shown_as_its_pictures_would_be(cli):
    indices, colours = GREYS.astype(np.uint8), RNG.integers(0, 256, (256, 3), np.uint16)
    options = {"colormap": colours.T * 257, "extratags": [(274, "H", 1, 3)]}
    tifffile.imwrite("s.tif", indices, photometric="palette", **options)
    cli("pyramids", "--stack=s.tif", "--output_dir=out", "--no-shuffle")
    expected = np.moveaxis(colours[indices[:, ::-1, ::-1]], 3, 1)
    assert np.array_equal(read_levels("out/out-r03.tfrecords"), expected)
    tifffile.imwrite("s.tif", GREYS > 99, photometric="minisblack")
    cli("pyramids", "--stack=s.tif", "--output_dir=out", "--no-shuffle")
    assert np.array_equal(read_levels("out/out-r03.tfrecords")[:, 0], (GREYS > 99) * 255)


@pytest.mark.slow
def test_a_pixel_bomb_is_refused_under_a_memory_cap(tmp_path):
    save_image(tmp_path / "in/a.png", Image.new("1", (40_000, 40_000)))
    assert (
        "--max_pixels"
        in run_process(*PYRAMIDS, "--plan", expect=1, cwd=tmp_path, **capped(1500)).stderr
    )


CLASSES, BOTH = [[1, 0], [0, 1], [1, 0]], [[1, 0, 1.5], [0, 1, -2], [1, 0, 30]]


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("a.png,0\nb c.png,1\nx/d.png,0", [], CLASSES),
        ("file,class\nD,cat\nb c,dog \nA.PNG,cat\ngone.png,eel", [], CLASSES),
        ('a.png 0\nd.png 0\n"b c.png" 1', [], CLASSES),
        (
            "\ufeffExport\r\n\r\nkind;file;age\r\ncat;a.png;1,5\r\n;;\r\ndog;b "
            "c.png;-2\r\ncat;C:\\in\\x\\d.png;30",
            [],
            BOTH,
        ),
        (",file,kind,age\n0,a.png,cat,1.5\n1,b c.png,dog,-2\n2,d.png,cat,30", [], BOTH),
        (
            "file\tAge\tkind\tnote\na\t1.5\tcat\t\nb c\t-2\tdog\tx\nd\t30\tcat",
            ["--label_columns=kind,age"],
            BOTH,
        ),
        ("a,Caf\u00e9\nb c,dog\nd,Cafe\u0301", [], CLASSES),
        ("a;1.200,5\nb c;1,200.5\nd;1 200,5", [], [[1200.5]] * 3),
        ("file,kind,age\na,,1\nb c,,1\nd,,1", [], "no value for kind"),
        (
            '"Bald" "Male"\na.png -1 5\n"b c.png" 1 -6\nd.png 1 7',
            ["--label_columns=male"],
            [[5], [-6], [7]],
        ),
        ("test/a.png,1\nin/a.png,0\nb c.png,1\n./x/d.png,0", [], CLASSES),
        ("a.png,0\nb c.png,1\ntest/d.png,0", [], "has no row for it"),
        ("a\t1,250\nb c\t980\nd\t12,500", [], "'1,250', not a number"),
        ("a,d\nb c,a\nd,b c", [], "could both be"),
        ("a,7\nb c,1\nd,0", ["--label_type=values"], [[7], [1], [0]]),
        ("a,-1\nb c,1\nd,-1", ["--label_type=classes"], CLASSES),
        ("a,1\nb c,NA\nd,0", [], "line 2 of"),
        ("a,1\nd,0", [], "has no row for it"),
        ("a,1\nb c,2 kg\nd,0", [], "line 2, column 2 is '2 kg'"),
        ("a,1\nb c,1\nd,0\na.png,0", [], "lines 1 and 4"),
        ("a,1\nb c,1\nd,999999999999", [], "--max_label_mb"),
        ("e,1", [], "no column holds"),
        ("file,kind\na,1", ["--label_columns=knd"], "Did you mean kind?"),
    ],
)
def test_label_tables(text, flags, expected, cli, tmp_path):
    for name in ("a", "b c", "x/d"):
        save_image(tmp_path / f"in/{name}.png", RGB)
    (tmp_path / "in/labels.csv").write_bytes(text.encode())
    command = [*PYRAMIDS, "--label_file=in/labels.csv", "--no-shuffle", *flags]
    if isinstance(expected, str):
        assert expected in cli(*command, expect=1).err
    else:
        cli(*command)
        assert np.load(tmp_path / "out/out-rxx.labels").tolist() == expected


def test_row_numbers_are_not_taken_for_names(cli, tmp_path):
    for number in range(3):
        save_image(tmp_path / f"in/{number}.png", RGB)
    (tmp_path / "t.csv").write_text(",file,label\n0,2.png,cat\n1,0.png,dog\n2,1.png,dog")
    cli(*PYRAMIDS, "--label_file=t.csv", "--no-shuffle")
    assert np.load(tmp_path / "out/out-rxx.labels").tolist() == [[0, 1], [0, 1], [1, 0]]


def test_pnm_values_are_never_rescaled(cli, tmp_path):
    assert np.array_equal(converted(cli, tmp_path, RGB, suffix="ppm"), RGB)
    (tmp_path / "in/a.ppm").write_bytes(b"P5 4 4 3 " + bytes(range(4)) * 4)
    assert "would rescale" in cli(*PYRAMIDS, expect=1).err


@pytest.mark.slow
def test_writing_imports_no_tensorflow(tmp_path):
    save_image(tmp_path / "in/a.png", RGB)
    python = [sys.executable, "-X", "importtime", "-m", "recordmill"]
    imports = run_process(*PYRAMIDS, "--verbose", command=python, cwd=tmp_path).stderr
    assert "recordmill.jobs.pyramids" in imports
    assert " tensorflow" not in imports


@pytest.mark.parametrize("is_one_cut", [False, True])
def test_levels_are_written_once_unless_a_reject_leaves_a_gap(is_one_cut, cli, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (40, 16, 16), np.uint8)
    for number, image in enumerate(images):
        save_image(Path(f"in/{number:02}.png"), image)
    if is_one_cut:
        Path("in/07.png").write_bytes(Path("in/07.png").read_bytes()[:-40])
    copied, read_chunk = [], shards.read_chunk
    monkeypatch.setattr(shards, "read_chunk", lambda one: copied.append(one) or read_chunk(one))
    cli("pyramids", "--image_dir=in", "--output_dir=out", "--no-shuffle", "--max_rejects=1")
    assert bool(copied) == is_one_cut
    expected = np.delete(images, [7] * is_one_cut, axis=0)
    assert np.array_equal(read_levels("out/out-r04.tfrecords")[:, 0], expected)
    cli("verify", "out")
