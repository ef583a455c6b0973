"""Every stored value of an image file arrives, or the file is refused as what it is."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from recordmill import Pair, PairsConfig, RecordReader
from recordmill.errors import InputError
from recordmill.formats.images import open_picture
from recordmill.jobs.masks.image_bytes import encode_image
from recordmill.jobs.pairs.encoding import encode_mask
from tests.helpers import read_levels, read_payloads, save_image

CONFIG = PairsConfig(image_dir="in", train_size=1, validation_size=0)
PAIRS = ["pairs", "--image_dir=in", "--image_suffix=.tif", "--mask_suffix=_mask.tif", "--json"]
PAIRS += ["--train_size=1", "--validation_size=0", "--output_dir=out"]
NOISE = np.random.default_rng(0).integers(0, 1 << 16, (24, 40, 5), np.uint16)
BYTES = NOISE.astype(np.uint8)


def opened(data):
    return open_picture("file", data, 1 << 20)


def tiff(pixels, **options):
    tifffile.imwrite(buffer := io.BytesIO(), pixels, **options)
    return buffer.getvalue()


def by_pillow(image, kind, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def by_tensorflow(data, dtype="uint8"):
    import tensorflow as tf

    return tf.io.decode_image(data, dtype=dtype, expand_animations=False).numpy()


def refusal(data):
    with pytest.raises(InputError) as raised:
        encode_image(opened(data), keep_bytes=False)
    return raised.value.reject.reason


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_tiff_samples_in_every_layout(dtype, byteorder):
    rng = np.random.default_rng(1)
    for bands in range(1, 6):
        pixels = NOISE[..., :bands].view(np.int16).astype(dtype)
        for planar in ("contig", "separate") if bands > 1 else (None,):
            stored = np.moveaxis(pixels, 2, 0) if planar == "separate" else pixels.squeeze()
            data = tiff(
                stored,
                photometric="minisblack",
                planarconfig=planar,
                byteorder=byteorder,
                compression=[None, "lzw", "zlib"][rng.integers(3)],
                tile=[None, (16, 16)][rng.integers(2)],
            )
            assert np.array_equal(opened(data).stored(), pixels)
            assert not opened(data).has_alpha


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_tensorflow_gets_every_band_and_bit(bands):
    layout = {"planarconfig": "contig"} if bands > 1 else {}
    data = tiff(NOISE[..., :bands].squeeze(), photometric="minisblack", byteorder=">", **layout)
    stored = encode_image(opened(data), keep_bytes=False).data
    assert np.array_equal(by_tensorflow(stored, "uint16"), NOISE[..., :bands])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(BYTES, photometric="minisblack", planarconfig="contig"), "5 channels"),
        (tiff(np.stack([BYTES[..., 0]] * 5)), "stack of 5"),
        (tiff(np.stack([BYTES[..., 0]] * 2), imagej=True, truncate=True), "stack of 2"),
        (tiff(NOISE[..., 0].view(np.int16)), "int16 values from -"),
        (tiff(NOISE[..., 0] / np.float32(7)), "float32 values"),
        (imagecodecs.jpeg2k_encode(BYTES[..., 0].copy()), "JPEG 2000"),
        (imagecodecs.jpegls_encode(BYTES[..., 0].copy()), "JPEG-LS"),
        (imagecodecs.jpegxl_encode(BYTES[..., 0].copy()), "JPEG XL"),
        (imagecodecs.avif_encode(BYTES[..., :3].copy()), "AVIF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (bytes(128) + b"DICM\2\0\0\0UL", "DICOM"),
        (b"\x08\0\x05\0\x0a\0\0\0ISO_IR 100", "DICOM"),
        (b"NRRD0004\ntype: short\n", "NRRD"),
        (b"ObjectType = Image\nNDims = 3\n", "MetaImage"),
        (b"ZISRAWFILE" + bytes(22), "CZI"),
        (struct.pack("<IIQ", 0x0ABECEDA, 32, 64), "ND2"),
        (b"BM" + struct.pack("<I4xIIiiHHI20x", 54, 54, 40, 4, 4, 1, 24, 4), "rare kind of BMP"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_valid_file_is_refused_as_what_it_is(data, cause):
    assert cause in refusal(data)
    assert "damaged" not in refusal(data)


BITS = BYTES[..., 0] > 99
ONE_BIT_MASKS = {
    "tifffile": tiff(BITS),
    "fax": by_pillow(BITS, "TIFF", compression="group4"),
    "png": by_pillow(BITS, "PNG"),
    "bmp": by_pillow(BITS, "BMP"),
}


@pytest.mark.parametrize("kind", ONE_BIT_MASKS)
def test_a_masks_stored_values_are_its_labels(kind):
    stored = encode_mask(opened(ONE_BIT_MASKS[kind]), CONFIG).data
    assert np.array_equal(by_tensorflow(stored)[..., 0], BITS)


def test_white_at_zero_turns_a_photograph_and_no_mask():
    picture = opened(tiff(BYTES[..., 0], photometric="miniswhite"))
    assert np.array_equal(by_tensorflow(encode_mask(picture, CONFIG).data), BYTES[..., :1])
    assert np.array_equal(
        by_tensorflow(encode_image(picture, keep_bytes=False).data), ~BYTES[..., :1]
    )


def bmp(indices, bits, palette):
    rows = np.unpackbits(indices[::-1, :, None], axis=2)[..., -bits:].reshape(len(indices), -1)
    rows = np.packbits(np.pad(rows, [(0, 0), (0, -rows.shape[1] % 32)]), axis=1).tobytes()
    colours = b"".join(bytes([*colour[::-1], 0]) for colour in palette)
    info = struct.pack("<IiiHH16xII", 40, *indices.shape[::-1], 1, bits, len(palette), 0)
    start = 14 + len(info) + len(colours)
    return b"BM" + struct.pack("<I4xI", start + len(rows), start) + info + colours + rows


@pytest.mark.parametrize(
    ("bits", "palette"),
    [
        (8, [(0, 0, 0), (255, 255, 255)]),
        (4, [(0, 0, 0), (255, 255, 255)]),
        (4, [(grey,) * 3 for grey in range(16)]),
        (1, [(255, 255, 255), (0, 0, 0)]),
        (8, [(9, 80, 200), (1, 2, 3), (250, 0, 7)]),
    ],
)
def test_palette_bmps(bits, palette):
    indices = BYTES[..., 0] % len(palette)
    picture = opened(bmp(indices, bits, palette))
    assert np.array_equal(by_tensorflow(encode_mask(picture, CONFIG).data)[..., 0], indices)
    image = by_tensorflow(encode_image(picture, keep_bytes=False).data)
    assert (image == np.array(palette)[indices]).all()


JPEG = by_pillow(np.tile(BYTES[..., :3], (4, 4, 1)), "JPEG", quality=95)
PNG = by_pillow(BYTES[..., :3], "PNG")


@pytest.mark.parametrize(
    "data",
    [
        JPEG,
        by_pillow(BYTES[..., :3], "JPEG", progressive=True),
        PNG,
        *(by_pillow(BYTES[..., :3], kind) for kind in ("BMP", "GIF", "WEBP", "PPM")),
        tiff(BYTES[..., :3], compression="lzw"),
        tiff(BYTES[..., :3], compression="jpeg"),
    ],
    ids=lambda data: str(len(data)),
)
def test_a_file_that_ends_early_is_a_reject(data):
    for length in np.random.default_rng(0).integers(1, len(data) - 4, 25):
        assert refusal(data[:length])


def test_a_jpeg_with_a_hole_or_a_false_end_is_a_reject():
    assert "damaged" in refusal(JPEG[:5000] + b"\xff\xd9")
    assert "damaged" in refusal(JPEG[:5000] + bytes(2048) + JPEG[7048:])


def test_harmless_oddities_pass_and_tensorflow_reads_them():
    comment = b"tEXtkey\0value"
    for clean, odd in [
        (JPEG, JPEG + b"trailer"),
        (JPEG, JPEG[:-2] + bytes(40) + JPEG[-2:]),
        (JPEG, JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)),
        (PNG, PNG + b"trailer"),
        (PNG, PNG[:33] + struct.pack(">I13sI", 9, comment, zlib.crc32(comment) ^ 1) + PNG[33:]),
    ]:
        stored = encode_image(opened(odd), keep_bytes=False).data
        assert np.array_equal(by_tensorflow(stored), by_tensorflow(clean))


def test_a_jpeg_of_12_bits_keeps_them():
    data = imagecodecs.jpeg8_encode(NOISE[..., 0] >> 4, level=95, bitspersample=12)
    stored = by_tensorflow(encode_image(opened(data), keep_bytes=False).data, "uint16")
    assert np.array_equal(stored[..., 0], imagecodecs.jpeg8_decode(data))


def test_ycbcr_tiff_is_shown_in_rgb():
    colours = np.broadcast_to(np.uint8([200, 40, 90]), (16, 16, 3)).copy()
    luma = by_pillow(Image.fromarray(colours).convert("YCbCr"), "TIFF")
    for data in (luma, tiff(colours, compression="jpeg")):
        assert np.allclose(opened(data).shown(), colours, atol=3)


def test_class_ids_beyond_a_byte(cli, tmp_path):
    (tmp_path / "in").mkdir()
    tifffile.imwrite("in/a.tif", BYTES[..., :3])
    tifffile.imwrite("in/a_mask.tif", ids := NOISE[..., 0] % 1000)
    cli(*PAIRS, "--class_ids=palette")
    (payload,) = read_payloads(tmp_path.glob("out/train-*"), "")
    assert np.array_equal(Pair.parse(payload, mask_dtype="uint16")[1][..., 0], ids)
    assert np.array_equal(RecordReader("out", decode="schema")[0]["mask"][..., 0], ids)
    with pytest.raises(Exception, match="mask_dtype='uint16'"):
        Pair.parse(payload)


@pytest.mark.parametrize(
    ("mask", "note"), [(BYTES[..., :3], "Colour masks"), (BYTES[..., 0] * 0, "one class")]
)
def test_masks_that_nobody_means_earn_a_note(mask, note, cli, tmp_path):
    save_image(tmp_path / "in/a.tif", BYTES[..., :3])
    save_image(tmp_path / "in/a_mask.tif", mask)
    assert note in str(cli(*PAIRS).json["details"]["notes"])


def test_pyramids_turn_a_tiff_only_on_request_and_refuse_a_dark_one(cli, tmp_path):
    (tmp_path / "in").mkdir()
    pixels, command = BYTES[:8, :8, 0], ["pyramids", "--image_dir=in", "--output_dir=out"]
    tifffile.imwrite("in/a.tif", pixels, extratags=[(274, "H", 1, 3)])
    for flag, expected in (("--no-apply_exif", pixels), ("--apply_exif", pixels[::-1, ::-1])):
        cli(*command, flag)
        assert np.array_equal(read_levels("out/out-r03.tfrecords")[0, 0], expected)
    tifffile.imwrite("in/a.tif", NOISE[:8, :8, 0] >> 4)
    assert "--value_range 0,4095" in " ".join(cli(*command, expect=1).err.split())
