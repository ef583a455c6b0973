"""A mask lies on its image, and a value means the same in every pair, or the run is refused."""

import io

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps

import recordmill
from recordmill import Pair, PairsConfig, RecordReader, storage
from recordmill.engine.result import Entry
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.images import encode_png
from recordmill.inputs.input import Input
from recordmill.jobs.masks.image_bytes import encode_image
from recordmill.jobs.masks.meanings import refuse_unlike_masks
from recordmill.jobs.pairs.convert import read_pair
from recordmill.jobs.pairs.encoding import encode_mask
from tests.helpers import read_payloads, save_image
from tests.test_pairs import with_palette
from tests.test_pixels import BYTES, CONFIG, NOISE, by_pillow, by_tensorflow, opened, tiff

PAIRS = ["pairs", "--image_dir=i", "--mask_dir=m", "--image_glob=*", "--mask_pattern={stem}.png"]
PAIRS += ["--train_size=1", "--validation_size=0", "--shards=1", "--no-shuffle", "--output_dir=out"]
PHOTO = BYTES[..., :3]
IDS = BYTES[..., 0] % 3
BINARY = IDS % 2
OPAQUE = np.full_like(IDS, 255)
COLOURS = [0, 0, 0, 128, 0, 0, 0, 128, 0]
SWAPPED = [0, 0, 0, 0, 128, 0, 128, 0, 0]
PAINTED = np.reshape(COLOURS, (3, 3)).astype(np.uint8)[IDS]


def config(**fields):
    return PairsConfig(image_dir=".", train_size=1, validation_size=0, **fields)


def write(folder, images, masks):
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        save_image(folder / f"i/{number}.png", image)
        save_image(folder / f"m/{number}.png", mask)


@pytest.mark.parametrize("palette", [COLOURS, [0] * 3 + [127] * 3 + [255] * 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PNG", {}),
        ("PNG", {"bits": 8}),
        ("PNG", {"bits": 8, "transparency": 0}),
        ("PNG", {"bits": 4, "transparency": 1}),
        ("GIF", {}),
        ("GIF", {"transparency": 0}),
        ("BMP", {}),
        ("TIFF", {}),
    ],
)
def test_a_palette_mask_is_stored_as_its_indices(kind, options, palette):
    data = by_pillow(with_palette(IDS, palette), kind, **options)
    assert np.array_equal(by_tensorflow(encode_mask(opened(data), CONFIG).data), IDS[..., None])


@pytest.mark.parametrize(
    ("kind", "options"), [("GIF", {"optimize": False}), ("PNG", {"transparency": 0})]
)
def test_a_grey_mask_has_one_channel(kind, options):
    stored = encode_mask(opened(by_pillow(IDS, kind, **options)), CONFIG).data
    assert np.array_equal(by_tensorflow(stored), IDS[..., None])
    assert opened(stored).shown().shape[2] == 1


def test_every_reader_gives_indices_and_an_update_compares_palettes(cli, tmp_path):
    write(tmp_path, [PHOTO], [with_palette(IDS, COLOURS)])
    cli(*PAIRS)
    (payload,) = read_payloads(tmp_path.glob("out/train-*"), "")
    for mask in (
        next(iter(recordmill.load("out")))["mask"],
        RecordReader("out", decode="schema")[0]["mask"],
        Pair.parse(payload)[1],
    ):
        assert np.array_equal(mask, IDS[..., None])
    save_image(tmp_path / "i/1.png", ~PHOTO)
    save_image(tmp_path / "m/1.png", with_palette(IDS, SWAPPED))
    error = " ".join(cli(*PAIRS, expect=1).err.split())
    assert all(word in error for word in ("m/0.png", "m/1.png", "--class_ids"))
    assert len(RecordReader("out")) == 1


def compare(*masks):
    values = [encode_mask(opened(by_pillow(mask, "PNG")), CONFIG).values for mask in masks]
    refuse_unlike_masks(list(zip("abc", values, strict=False)))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (with_palette(IDS, COLOURS), with_palette(IDS, SWAPPED), "index 1 is #800000 in a"),
        (with_palette(BINARY, COLOURS), with_palette(BINARY * 2, SWAPPED), "is index 1 in a"),
        (with_palette(IDS, COLOURS), PAINTED, "b is a colour mask, but a is a palette"),
        (with_palette(BINARY, [0] * 3 + [255] * 3), BINARY * 255, "a has palette indices, but b"),
        (IDS, PAINTED, "b is a colour mask, but a is a grey"),
        (BINARY, BINARY * 255, "1 in a but 255 in b"),
        (BINARY > 0, np.dstack([BINARY * 255] * 3), "1 in a but 255 in b"),
        (BINARY * 255, BINARY * np.uint16(65535), "255 in a but 65535 in b"),
        (IDS * 100 + 55, (IDS * 100 + 55) * np.uint16(257), "255 in a but 65535 in b"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_masks_that_contradict_each_other_are_refused(first, second, cause):
    with pytest.raises(RecordmillError, match=f"{cause}.*--class_ids"):
        compare(first, second)


def test_masks_that_only_look_different_pass(cli, tmp_path):
    unused_differ = with_palette(BINARY, [*COLOURS[:6], 9, 9, 9])
    compare(with_palette(IDS, COLOURS), unused_differ, IDS * 0)
    with_void = np.where(IDS == 2, 255, IDS).astype(np.uint8)
    masks = [BINARY, BINARY * 255, np.dstack([with_void] * 3), np.dstack([IDS, OPAQUE])]
    write(tmp_path, [PHOTO + number for number in range(4)], masks)
    cli(*PAIRS)
    (batch,) = recordmill.load("out", batch_size=4, shuffle=False)
    assert np.array_equal(
        batch["mask"], np.stack([BINARY, BINARY * 255, with_void, IDS])[..., None]
    )


def test_a_class_that_shows_late_in_a_mask_is_not_missed(cli, tmp_path):
    masks = np.zeros((2, 600, 600), np.uint8)
    masks[:, 0, 0] = 1, 255
    flags = "--image_dir=i", "--mask_dir=m", "--image_suffix=.png", "--mask_suffix=.png"
    flags += "--train_size=1", "--validation_size=0", "--output_dir=out"
    write(tmp_path, masks, masks)
    assert "code for foreground" in cli("pairs", *flags, expect=1).err
    masks[1, -1, -1] = 1
    write(tmp_path, masks, masks)
    assert cli("pairs", *flags, "--json").json["records"] == 2


def test_masks_of_two_depths_are_stored_in_one(cli, tmp_path):
    masks = [IDS, IDS * np.uint16(300)]
    write(tmp_path, [PHOTO, ~PHOTO], masks)
    cli(*PAIRS)
    payloads = read_payloads(tmp_path.glob("out/train-*"), "")
    found = [by_tensorflow(Pair.decode(each).mask, "uint16")[..., 0] for each in payloads]
    assert np.array_equal(found, masks)


def test_grey_and_opaque_images_take_the_channels_of_the_others(cli, tmp_path):
    grey = BYTES[..., 3]
    write(tmp_path, [grey], [IDS])
    cli(*PAIRS)
    images = [grey, PHOTO, np.dstack([~PHOTO, OPAQUE]), np.dstack([~grey, OPAQUE])]
    for number, image in enumerate([*images[1:], BYTES[..., :4]], 1):
        save_image(tmp_path / f"i/{number}.png", image)
        save_image(tmp_path / f"m/{number}.png", IDS)
    (reject,) = cli(*PAIRS, "--max_rejects=1", "--json").json["rejects"]
    assert reject["path"].endswith("i/4.png")
    assert "i/0.png has no alpha" in reject["reason"]
    payloads = read_payloads(tmp_path.glob("out/train-*"), "")
    found = [by_tensorflow(Pair.decode(each).image) for each in payloads]
    assert np.array_equal(found, [np.dstack([grey] * 3), PHOTO, ~PHOTO, np.dstack([~grey] * 3)])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (tiff(NOISE[..., :3], photometric="rgb"), "depth"),
        (tiff(PHOTO, photometric="minisblack", planarconfig="contig"), "does not call colours"),
    ],
    ids=["depth", "planes"],
)
def test_images_that_cannot_agree_are_refused(other, cause, cli, tmp_path):
    write(tmp_path, [PHOTO], [IDS])
    (tmp_path / "i/1.tif").write_bytes(other)
    save_image(tmp_path / "m/1.png", IDS)
    error = " ".join(cli(*PAIRS, "--plan", expect=1).err.split())
    assert all(word in error for word in (cause, "i/0.png", "i/1.tif"))


@pytest.mark.parametrize("fields", [{}, {"class_ids": "0=0,1=1,2=2", "ignore_label": 9}])
def test_a_float_mask_gives_its_ids_or_is_refused(fields):
    nearly = opened(tiff(IDS * np.float32(0.99999)))
    stored = encode_mask(nearly, config(**fields)).data
    assert np.array_equal(Image.open(io.BytesIO(stored)), IDS)
    with pytest.raises(InputError, match="no whole class ids"):
        encode_mask(opened(tiff(IDS / np.float32(2))), config(**fields))


def test_ignore_label_takes_nan_and_leaves_large_ids():
    mask = opened(tiff(np.float32([[0, 300, np.nan]])))
    stored = encode_mask(mask, config(class_ids="palette", ignore_label=255)).data
    assert by_tensorflow(stored, "uint16").ravel().tolist() == [0, 300, 255]


def test_classes_in_transparency_are_not_dropped():
    mask = encode_png(np.dstack([PHOTO * 0, BINARY * 255]))
    with pytest.raises(InputError, match="in its transparency"):
        encode_mask(opened(mask), config(class_ids="0=0"))


def paired(folder, suffix, image, mask, **fields):
    """`image` and `mask` are each the stored pixels and their orientation."""
    paths = [folder / f"a{suffix}", folder / f"a_mask{suffix.replace('jpg', 'png')}"]
    for path, (pixels, orientation) in zip(paths, (image, mask), strict=True):
        if suffix == ".tif":
            tifffile.imwrite(path, pixels, extratags=[(274, "H", 1, orientation)])
        else:
            save_image(path, pixels.copy(), orientation=orientation, lossless=True)
    files = tuple(storage.stat(str(path)) for path in paths)
    pair = read_pair(Input("a", files), config(**fields), Entry())
    return [np.atleast_3d(Image.open(io.BytesIO(data)))[..., 0] for data in pair[:2]]


def upright(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_photo_lies_on_its_mask(orientation, suffix, tmp_path):
    stored = np.zeros((16, 24), np.uint8)
    stored[:8, :8] = 255
    shown, tagged = upright(stored, orientation), (stored, orientation)

    def gives(expected, image, mask, **fields):
        found = paired(tmp_path, suffix, image, mask, **fields)
        return all(np.array_equal(each > 127, expected > 127) for each in found)

    assert gives(shown, tagged, tagged)
    assert gives(shown, tagged, (shown, 1), apply_exif=True)
    assert gives(stored, tagged, (stored, 1), apply_exif=False)
    if orientation >= 5:
        assert gives(shown, tagged, (shown, 1))
        assert gives(shown, (shown, 1), tagged)
        assert gives(stored, tagged, (stored, 1))
    square = stored[:, :16]
    for tags in ((orientation, 1), (1, orientation)):
        with pytest.raises(InputError, match=r"--apply_exif if .* --no-apply_exif if"):
            paired(tmp_path, suffix, *((square, tag) for tag in tags))


def test_the_flags_decide_a_turn(cli, tmp_path):
    save_image(tmp_path / "i/a.png", PHOTO, orientation=3)
    save_image(tmp_path / "m/a.png", IDS)
    assert "EXIF" in cli(*PAIRS, expect=1).err
    for flag, expected in (("--apply_exif", PHOTO[::-1, ::-1]), ("--no-apply_exif", PHOTO)):
        cli(*PAIRS, flag)
        assert np.array_equal(RecordReader("out", decode="schema")[0]["image"], expected)


def mapped(image, mask, **options):
    payloads = tf.data.Dataset.from_tensors(Pair(image, mask, "", "").encode())
    pairs = payloads.map(lambda payload: Pair.parse(payload, **options))
    assert pairs.element_spec[1].shape[2] == options.get("mask_channels", 1)
    return next(iter(pairs))


def test_parse_never_loses_a_value():
    photo, ids, colours = map(encode_png, (PHOTO, IDS[..., None], PAINTED))
    assert np.array_equal(Pair.parse(Pair(photo, colours, "", "").encode())[1], PAINTED)
    assert np.array_equal(mapped(photo, colours, mask_channels=3)[1], PAINTED)
    assert np.array_equal(mapped(photo, encode_png(np.dstack([IDS] * 3)))[1][..., 0], IDS)
    infrared = tiff(BYTES[..., :4], photometric="rgb", extrasamples=["unspecified"])
    bands = encode_image(opened(infrared), keep_bytes=False).data
    assert np.array_equal(mapped(bands, ids, image_channels=4)[0], BYTES[..., :4])
    for image, mask, option in [
        (photo, colours, "mask_channels"),
        (photo, encode_png(np.dstack([IDS * 0, BINARY * 255])), "mask_channels"),
        (photo, encode_png(BINARY[..., None] * np.uint16(257)), "mask_dtype"),
        (encode_png(NOISE[..., :1] >> 4), ids, "image_dtype"),
        (bands, ids, "image_channels"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=option):
            mapped(image, mask)
