"""Our quick check of a PNG, and its decoding by strips, held against libpng and TensorFlow."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from recordmill import PairsConfig
from recordmill.errors import InputError
from recordmill.formats.images import encode_png, open_picture
from recordmill.formats.images.png import png_of_strips
from recordmill.jobs.pairs import encoding
from tests.test_fuzz import mutated
from tests.test_pixels import by_pillow, by_tensorflow

BANDS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
KINDS = [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (3, 1), (3, 4), (3, 8), (2, 8), (2, 16), (4, 8)]
KINDS += [(4, 16), (6, 8), (6, 16)]


def header_and_stream(colour_type, bits, width, height, seed):
    """Any bytes are a picture, behind each of the five filters."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 256, (height, 1 - (-width * BANDS[colour_type] * bits // 8)), np.uint8)
    rows[:, 0] %= 5
    return struct.pack(">IIBB3x", width, height, bits, colour_type), rows.tobytes()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def png(header, stream, step=50):
    chunks = [
        chunk(b"IHDR", header),
        *[chunk(b"PLTE", bytes(range(256)) * 3)] * (b"\3" in header[9:10]),
    ]
    chunks += (chunk(b"IDAT", stream[at : at + step]) for at in range(0, len(stream), step))
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks, chunk(b"IEND", b"")])


def opened(data):
    return open_picture("file", data, 1 << 22)


@pytest.mark.parametrize(("colour_type", "bits"), KINDS)
def test_strips_are_the_whole_picture(colour_type, bits, monkeypatch):
    for seed, (width, height) in enumerate([(1, 1), (13, 29), (64, 7), (301, 500)]):
        header, rows = header_and_stream(colour_type, bits, width, height, seed)
        picture = opened(png(header, zlib.compress(rows), 50 if seed < 3 else 300_000))
        whole = picture.stored()
        monkeypatch.setattr(picture, "stored", None)
        for most in (1, 100, 10**6):
            strips = list(picture.strips(most))
            assert max(map(len, strips)) == min(max(most // width, 1), height)
            assert strips[0].dtype == whole.dtype
            assert np.array_equal(np.concatenate(strips), whole)


def test_the_check_takes_what_libpng_takes():
    def is_taken(data, read):
        try:
            read(opened(data))
        except InputError:
            return False
        return True

    rng, verdicts = random.Random(0), []
    for seed in range(1500):
        header, rows = header_and_stream(*rng.choice(KINDS), 9, 5, seed)
        fault = rng.choice(["header", "rows", "stream"])
        header = mutated(header, rng)[:14] if fault == "header" else header
        stream = zlib.compress(mutated(rows, rng) if fault == "rows" else rows)
        data = png(header, mutated(stream, rng) if fault == "stream" else stream)
        verdicts.append(is_taken(data, lambda picture: picture.stored()))
        assert is_taken(data, lambda picture: picture.check()) == verdicts[-1], data
        assert is_taken(data, lambda picture: list(picture.strips(20))) == verdicts[-1], data
    assert 100 < sum(verdicts) < 1400


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "I;16"])
@pytest.mark.parametrize("classes", [None, "0=0,7=1,9=300"])
def test_a_mask_gives_the_same_in_strips(mode, classes, monkeypatch):
    config = PairsConfig(image_dir="in", train_size=1, validation_size=0, class_ids=classes)
    for last in (0, 9):
        values = np.zeros((40, 30), np.uint8)
        values[-1, -1] = last
        data = by_pillow(Image.fromarray(values).convert(mode), "PNG")
        whole = encoding.encode_mask(opened(data), config)
        with monkeypatch.context() as patched:
            for name in ("_GLANCED_PIXELS", "_MAPPED_PIXELS"):
                patched.setattr(encoding, name, 100)
            assert encoding.encode_mask(opened(data), config) == whole
        assert whole.is_uniform == (not last)
        if classes:
            ids = by_tensorflow(whole.data, "uint16")[..., 0]
            assert np.array_equal(ids, (values > 0) * 300)


@pytest.mark.parametrize(("colour_type", "bits"), [(0, 1), (0, 4), (3, 1), (3, 4), (3, 8)])
def test_a_large_mask_of_indices_is_never_held_whole(colour_type, bits, monkeypatch):
    header, rows = header_and_stream(colour_type, bits, 37, 50, 0)
    picture = opened(png(header, zlib.compress(rows)))
    indices = picture.stored()
    monkeypatch.setattr(picture, "stored", None)
    for name in ("_GLANCED_PIXELS", "_MAPPED_PIXELS"):
        monkeypatch.setattr(encoding, name, 100)
    config = PairsConfig(image_dir="in", train_size=1, validation_size=0)
    assert np.array_equal(by_tensorflow(encoding.encode_mask(picture, config).data), indices)


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_strips_are_encoded_as_one_picture(bands, dtype):
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (9, 5, bands)).astype(dtype)
    data = png_of_strips([pixels[:4], pixels[4:5], pixels[5:]])
    assert np.array_equal(by_tensorflow(data, dtype), pixels)


def test_exif_after_the_pixels_is_found():
    exif = Image.Exif()
    exif[274] = 6
    data = encode_png(np.zeros((2, 3, 1), np.uint8))
    late = data[:-12] + chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")) + data[-12:]
    assert opened(late).orientation == Image.open(io.BytesIO(late)).getexif()[274] == 6


def test_what_only_a_late_strip_shows(monkeypatch):
    for name in ("_GLANCED_PIXELS", "_MAPPED_PIXELS"):
        monkeypatch.setattr(encoding, name, 100)
    pixels = np.zeros((40, 10, 4), np.uint8)
    pixels[0, 0, :3], pixels[30:, :, 3], pixels[35, 5, 0] = 1, 255, 9

    def encoded(classes=None):
        config = PairsConfig(image_dir="in", train_size=1, validation_size=0, class_ids=classes)
        return encoding.encode_mask(opened(encode_png(pixels)), config)

    assert encoded().warnings[0].startswith("Colour masks")
    assert "transparency varies" in encoded("0-1=0,#090000=1").warnings[0]
    with pytest.raises(InputError, match=r"in rows 30 to 39, .* #090000 \(1\)"):
        encoded("0-1=0")


def test_chunks_on_which_tensorflow_fails_are_refused():
    header, rows = header_and_stream(3, 8, 20, 20, 0)
    data, palette = png(header, zlib.compress(rows)), chunk(b"PLTE", bytes(range(256)) * 3)
    second = data.index(b"IDAT", data.index(b"IDAT") + 1) - 4
    by_tensorflow(data)
    for odd in (
        data[:second] + chunk(b"tEXt", b"a\0b") + data[second:],
        data.replace(palette, chunk(b"ABCD", b"") + palette),
        data.replace(palette, chunk(b"PLTE", bytes(767))),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError):
            by_tensorflow(odd)
        with pytest.raises(InputError, match="breaks the format"):
            opened(odd).check()
