"""Palettes and EXIF turns in the images that a converter yields."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

import recordmill
from tests.helpers import data_files

IDS = np.arange(24, dtype=np.uint8).reshape(4, 6) % 3
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def built(convert, **settings):
    """Returns the records as TensorFlow decodes them."""
    config = recordmill.BuildConfig(
        inputs="in", convert=convert, output_dir="out", threads=1, force=True, **settings
    )
    recordmill.run(config)
    dataset = tf.data.TFRecordDataset(data_files("out")).map(recordmill.record_parser("out"))
    return list(dataset.as_numpy_iterator())


def refusal(convert):
    with pytest.raises(recordmill.RecordmillError) as caught:
        built(convert)
    return " ".join([str(caught.value), *map(str, caught.value.rejects)])


def save_mask(path, colours=COLOURS):
    mask = Image.fromarray(IDS).convert("P")
    mask.putpalette(colours.tobytes())
    mask.save(path)


def save_photo(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3)).save("in/a.png", exif=exif)
    with Image.open("in/a.png") as photo:
        return np.array(photo), np.array(ImageOps.exif_transpose(photo))


def image_with(is_mask=None, **others):
    return lambda sample: {
        "image": recordmill.EncodedImage(sample.read_bytes(), is_mask=is_mask),
        **others,
    }


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_palette_is_class_ids_or_colours_as_the_converter_says(suffix):
    save_mask(f"in/a.{suffix}")
    assert "is_mask=True" in refusal(image_with())
    np.testing.assert_array_equal(built(image_with(is_mask=True))[0]["image"], IDS[..., None])
    np.testing.assert_array_equal(built(image_with(is_mask=False))[0]["image"], COLOURS[IDS])


def test_an_index_has_one_colour_in_all_masks():
    save_mask("in/a.png")
    save_mask("in/b.png", COLOURS[[0, 2, 1]])
    said = refusal(image_with(is_mask=True))
    assert all(word in said for word in ("index 1", "a.png", "b.png", "#800000"))


def test_one_colour_under_two_indices_is_refused():
    Path("in").mkdir(exist_ok=True)
    for name, index, palette in ("a", 1, COLOURS), ("b", 2, COLOURS[[0, 2, 1]]):
        mask = Image.fromarray(np.eye(4, dtype=np.uint8) * index)
        mask.putpalette(palette.tobytes())
        mask.save(f"in/{name}.png")
    assert "#800000 is index" in refusal(image_with(is_mask=True))


def test_a_photo_is_turned_where_only_that_can_be_meant():
    stored, upright = save_photo(6)
    cases = [
        (image_with(name="a", label=3), upright),
        (image_with(mask=IDS.T), upright),
        (image_with(mask=IDS), stored),
    ]
    for convert, expected in cases:
        np.testing.assert_array_equal(built(convert)[0]["image"], expected)


@pytest.mark.parametrize("others", [{"mask": IDS}, {"x": 1, "y": 2}])
def test_the_flag_decides_where_both_readings_fit(others):
    stored, upright = save_photo(3)
    convert = image_with(**others)
    assert "--no-apply_exif" in refusal(convert)
    np.testing.assert_array_equal(built(convert, apply_exif=True)[0]["image"], upright)
    np.testing.assert_array_equal(built(convert, apply_exif=False)[0]["image"], stored)


def test_an_input_as_an_array_is_read_as_it_is_meant():
    save_mask("mask.png")
    sample = recordmill.Sample("mask.png")
    with pytest.raises(recordmill.RecordmillError, match="is_mask=True"):
        sample.open_array()
    np.testing.assert_array_equal(sample.open_array(is_mask=True).read()[0], IDS[..., None])
    np.testing.assert_array_equal(sample.open_array(is_mask=False).read()[0], COLOURS[IDS])

    def convert(sample):
        return {"pixels": sample.open_array().read()[0]}

    stored, upright = save_photo(8)
    assert "--no-apply_exif" in refusal(convert)
    np.testing.assert_array_equal(built(convert, apply_exif=True)[0]["pixels"], upright)
    np.testing.assert_array_equal(built(convert, apply_exif=False)[0]["pixels"], stored)
