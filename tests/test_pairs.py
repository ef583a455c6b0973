import io
import os
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from recordmill import Pair, RecordReader
from recordmill.formats.images import open_picture, turned
from recordmill.jobs.pairs.demo import write_pairs
from tests.helpers import (
    REAL_DATA,
    changed,
    flip,
    needs_real_data,
    read_payloads,
    save_image,
    snapshot,
)

PAIRS = ["pairs", "--image_dir=in", "--mask_suffix=_mask.png", "--output_dir=out", "--json"]
SPLIT = ["--train_size=0.6", "--validation_size=0.2"]
ALL = ["--train_size=1", "--validation_size=0", "--shards=1"]
NOISE = np.random.default_rng(0).integers(0, 65536, (6, 8, 3), np.uint16)
GREY = (NOISE[..., 0] % 3).astype(np.uint8)


def read_pairs(folder, split="*"):
    import tensorflow as tf

    payloads = read_payloads(sorted(folder.glob(f"{split}-*")), "")
    parsed = (tf.io.parse_single_example(each, Pair.feature_spec()) for each in payloads)
    return [{name: value.numpy() for name, value in record.items()} for record in parsed]


def parsed(folder, **options):
    payloads = read_payloads(sorted(folder.glob("*-of-*")), "")
    return [[each.numpy() for each in Pair.parse(payload, **options)] for payload in payloads]


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize("shards", ["auto", 4])
def test_every_pair_is_in_one_split_with_its_own_bytes(shards, cli, tmp_path):
    write_pairs(tmp_path / "in", 25, 32, 24)
    (tmp_path / "in/._0.jpg").write_bytes(b"resource fork")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    plan = cli(*PAIRS, *SPLIT, "--plan").json
    summary = cli(*PAIRS, *SPLIT, f"--shards={shards}").json
    assert plan["bytes"] == pytest.approx(summary["bytes"], rel=0.02)
    splits = [read_pairs(tmp_path / "out", split) for split in ("train", "val", "test")]
    assert list(map(len, splits)) == [15, 5, 5]
    records = read_pairs(tmp_path / "out")
    assert len({record["image_filename"] for record in records}) == 25
    for record in records:
        assert record["mask_filename"] == record["image_filename"].replace(b".jpg", b"_mask.png")
        for name in ("image", "mask"):
            assert (
                record[name] == (tmp_path / "in" / record[f"{name}_filename"].decode()).read_bytes()
            )
    assert shards == "auto" or (tmp_path / "out/val-00003-of-00004").exists()
    assert cli(*PAIRS, *SPLIT, f"--shards={shards}", "--threads=2").json["status"] == "up to date"
    cli(*PAIRS, *ALL, "--split_mode=exact")
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["train-00000-of-00001"]
    cli("verify", "out")


def test_the_same_bytes_with_any_number_of_workers(cli, tmp_path):
    write_pairs(tmp_path / "in", 20, 32, 24)
    outputs = []
    for threads in (1, 2):
        cli(*PAIRS, *SPLIT, "--shards=3", f"--threads={threads}", "--force")
        outputs.append({k: v for k, v in snapshot(tmp_path / "out").items() if k[0] != "."})
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("shards", ["auto", 2])
def test_rejects(shards, cli, tmp_path):
    write_pairs(tmp_path / "in", 12, 64, 48)
    path = {number: next((tmp_path / "in").glob(f"*/{number}.jpg")) for number in range(12)}
    mask = {number: each.with_name(f"{number}_mask.png") for number, each in path.items()}
    path[0].write_bytes(b"")
    path[1].write_bytes(path[1].read_bytes()[:-40])
    path[2].write_text("<html>404</html>")
    save_image(mask[3], GREY)
    mask[4].unlink()
    mask[5].write_bytes(mask[5].read_bytes()[:-6])
    flip(mask[6], -14)
    path[7].unlink()
    path[7].symlink_to("annexed")
    for each in (path[8], mask[8]):
        os.rename(each, os.fsencode(each).replace(b"/8.", b"/\xe9.").replace(b"/8_", b"/\xe9_"))
    path[9].unlink()
    assert len(cli(*PAIRS, *ALL[:2], expect=1).json["rejects"]) == 4
    assert len(cli(*PAIRS, *ALL[:2], "--max_rejects=4", expect=1).json["rejects"]) == 9
    assert not list(tmp_path.glob("out/[!.]*"))
    summary = cli(*PAIRS, *ALL[:2], "--max_rejects=all", f"--shards={shards}").json
    reasons = {os.path.basename(each["path"]): each["reason"] for each in summary["rejects"]}
    expected = {
        "0.jpg": "empty",
        "1.jpg": "cut off",
        "2.jpg": "not an image",
        "3.jpg": "64x48, but its mask",
        "4.jpg": "4_mask.png is missing",
        "5_mask.png": "cut off",
        "6_mask.png": "damaged",
        "7.jpg": "link to nothing",
        "\\xe9.jpg": "not UTF-8",
    }
    assert reasons.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in reasons.items())
    assert "Masks without an image: patient02/9_mask.png." in summary["details"]["notes"]
    assert len(read_pairs(tmp_path / "out")) == 2
    assert (
        "--max_pixels"
        in cli(*PAIRS, *ALL[:2], "--max_rejects=all", "--max_pixels=99", expect=1).err
    )


def test_copies_of_an_image_share_a_split(cli, tmp_path):
    write_pairs(tmp_path / "in", 10, 32, 24)
    shutil.copy(tmp_path / "in/patient00/0.jpg", tmp_path / "in/patient02/9.jpg")
    cli(*PAIRS, *SPLIT, "--no-shuffle")
    images = [
        {record["image"] for record in read_pairs(tmp_path / "out", split)}
        for split in ("train", "val", "test")
    ]
    assert sum(map(len, images)) == 9


@pytest.mark.parametrize("orientation", range(1, 9))
def test_our_turning_agrees_with_pillows(orientation, tmp_path):
    save_image(path := tmp_path / "a.png", (NOISE >> 8).astype(np.uint8), orientation=orientation)
    ours = turned(
        (picture := open_picture("a", path.read_bytes(), 99)).shown(), picture.orientation
    )
    assert np.array_equal(ours, ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (NOISE[..., :1], {}),
        (NOISE[..., :1], {"byteorder": ">", "compression": "lzw"}),
        (NOISE, {"photometric": "rgb"}),
        (NOISE, {"photometric": "rgb", "planarconfig": "separate"}),
        (NOISE[..., :1].astype(np.float32), {}),
    ],
)
def test_tiff_keeps_16_bits(pixels, options, cli, tmp_path):
    save_image(tmp_path / "in/a_mask.png", GREY)
    stored = np.moveaxis(pixels, 2, 0) if "planarconfig" in options else pixels.squeeze()
    tifffile.imwrite(tmp_path / "in/a.tif", stored, **options)
    cli(*PAIRS, *ALL, "--image_suffix=.tif")
    ((image, _),) = parsed(tmp_path / "out", image_channels=pixels.shape[2], image_dtype="uint16")
    assert np.array_equal(image, pixels)
    assert np.array_equal(RecordReader(tmp_path / "out", decode="schema")[0]["image"], pixels)


def test_what_png_cannot_hold_needs_keep_bytes(cli, tmp_path):
    save_image(tmp_path / "in/a_mask.png", GREY)
    tifffile.imwrite(tmp_path / "in/a.tif", (GREY / 7).astype(np.float32))
    assert "--keep_bytes" in cli(*PAIRS, *ALL, "--image_suffix=.tif", expect=1).err
    cli(*PAIRS, *ALL, "--image_suffix=.tif", "--keep_bytes")
    assert read_pairs(tmp_path / "out")[0]["image"] == (tmp_path / "in/a.tif").read_bytes()
    tifffile.imwrite(tmp_path / "in/a.tif", np.stack([GREY] * 2), photometric="minisblack")
    assert "a stack of 2" in cli(*PAIRS, *ALL, "--image_suffix=.tif", expect=1).err


COLOURS = [9, 9, 9, 255, 0, 0, 0, 18, 52]


@pytest.mark.parametrize(
    ("mask", "classes"),
    [
        (with_palette(GREY, COLOURS), "palette"),
        (with_palette(GREY, COLOURS), "9=0; #FF0000=1; 001234=2"),
        (with_palette(GREY, COLOURS).convert("RGBA"), "#090909:0,(255, 0, 0):1,#001234:2"),
        (GREY * 127, "0=0, 120-135=1, #fefefe=2"),
        (Image.fromarray(GREY * 127).convert("RGB"), "0=0 127=1 254=2"),
        (GREY.astype(np.uint16) * 1000, "0=0,1000=1,2000=2"),
    ],
)
def test_class_ids(mask, classes, cli, tmp_path):
    save_image(tmp_path / "in/a.jpg", GREY)
    save_image(tmp_path / "in/a_mask.png", mask)
    rows = cli(*PAIRS, *ALL, "--class_ids", classes).json["details"]["tables"]["classes"]
    assert [row["train pixels"] for row in rows] == np.bincount(GREY.ravel()).tolist()
    assert np.array_equal(parsed(tmp_path / "out")[0][1][..., 0], GREY)
    assert Image.open(io.BytesIO(read_pairs(tmp_path / "out")[0]["mask"])).mode == "L"


def test_unmapped_values_and_warnings(cli, tmp_path):
    for name, palette in (("a", COLOURS), ("b", COLOURS[::-1])):
        save_image(tmp_path / f"in/{name}.jpg", GREY)
        save_image(tmp_path / f"in/{name}_mask.png", with_palette(GREY, palette))
        save_image(tmp_path / f"in/{name}_mask.jpg", GREY)
    command = [*PAIRS, *ALL, "--image_glob=?.jpg"]
    assert "Lossy masks" in cli(*changed(*command, "--mask_suffix=_mask.jpg")).out
    assert "The palettes differ" in cli(*command, "--class_ids=palette").out
    assert f"#ff0000 ({(GREY == 1).sum()})" in cli(*command, "--class_ids=9=0", expect=1).err
    cli(*command, "--class_ids=9=0", "--ignore_label=255", "--no-shuffle")
    assert np.array_equal(parsed(tmp_path / "out")[0][1][..., 0], np.where(GREY, 255, 0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--validation_size=0.5"], "add up to more than 1"),
        (["--class_ids=0=0,0-9=1"], "two class ids"),
        (["--class_ids=red=1"], "not a grey value"),
        (["--class_ids=0=65536"], "from 0 to 65,535"),
        (["--group_by=("], "not a regular expression"),
        (["--mask_pattern={name}.png"], "{stem}"),
    ],
)
def test_wrong_usage(flags, message, cli):
    assert message in cli(*changed(*PAIRS, *SPLIT, *flags), expect=2).err


@pytest.mark.slow
@needs_real_data
def test_the_real_datasets(cli, tmp_path):
    def convert(name, *flags):
        root = REAL_DATA / "pairs" / name
        flags = [flag.replace("ROOT", str(root)) for flag in flags]
        cli("pairs", f"--image_dir={root}", f"--output_dir={name}", *SPLIT, *flags)
        return root, RecordReader(tmp_path / name, decode="schema")

    _, axons = convert(
        *("axon-sem", "--mask_dir=ROOT/derivatives/labels", "--image_suffix=.png"),
        *("--mask_suffix=_seg-axonmyelin-manual.png", r"--group_by=rat\d", "--ignore_label=255"),
        "--class_ids=0=0,127-128=1,255=2",
    )
    assert sum((record["mask"] == 255).sum() for record in axons) == 9
    assert {record["image"].shape[2] for record in axons} == {1}
    train = read_pairs(tmp_path / "axon-sem", "train")
    assert sum(b"rat3" in record["image_filename"] for record in train) == 3

    colours = ["3C1098", "8429F6", "6EC1E4", "FEDD3A", "E2A929", "9B9B9B"]
    classes = ",".join(f"#{colour}={label}" for label, colour in enumerate(colours))
    pattern = "--mask_pattern={dir}/../masks/{stem}.png"
    root, tiles = convert("dubai-aerial", pattern, f"--class_ids={classes}")
    table = np.array([list(bytes.fromhex(colour)) for colour in colours])
    for record in tiles:
        original = Image.open(root / record["mask_filename"]).convert("RGB")
        assert np.array_equal(table[record["mask"][..., 0]], original)

    root, cells = convert("nist-16bit", "--image_suffix=.tif", "--mask_pattern=masks/{stem}.tif")
    for record in cells:
        assert np.array_equal(
            record["image"][..., 0], tifffile.imread(root / record["image_filename"])
        )
    assert (len(axons), len(tiles), len(cells)) == (6, 7, 6)


def test_a_note_on_a_class_that_a_split_lacks(cli, tmp_path):
    for number in range(4):
        save_image(tmp_path / f"in/{number}.png", np.full((8, 8), number, np.uint8))
        save_image(tmp_path / f"in/{number}_m.png", np.eye(8, dtype=np.uint8) * (number == 0))
    flags = ["--image_suffix=.png", "--mask_suffix=_m.png", "--class_ids=palette", "--no-shuffle"]
    flags += ["--train_size=0.5", "--validation_size=0", "--output_dir=out"]
    shown = cli("pairs", "--image_dir=in", *flags).out
    assert "missing from splits: 1 from test." in shown
