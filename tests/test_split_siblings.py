"""Other spellings and forms of marks, classes, value ranges and class tables."""

import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import recordmill
from recordmill.formats.marks import marks_in
from recordmill.formats.regions import read_regions
from recordmill.schemas.example import encode_example
from tests.helpers import save_image, write_records
from tests.slide_files import NEST, STROMA, feature, slideflow
from tests.test_regions import attribute, layer, region, square

PYRAMID = ("pyramids", "--image_dir=images", "--output_dir=out")


def labels(path, text, *named_classes):
    path.write_text(text)
    return [each.label for each in read_regions(str(path), 1, named_classes).regions]


def test_a_word_for_no_value_in_brackets_is_a_mark():
    marks = {"<missing>", "<undefined>", "<Null>", "[NULL]", "(null)", "(blank)", "<NA>"}
    assert marks_in({*marks, "missing", "blank", "(a)"}, "class", ()) == {"", *marks}


@pytest.mark.parametrize("mark", ["NA", "nan", "#N/A"])
def test_a_mark_in_a_table_of_regions_is_no_class_unless_it_is_named(mark, tmp_path):
    text = slideflow([(mark, NEST[1]), STROMA])
    assert labels(tmp_path / "a.csv", text) == ["Unclassified", "Stroma"]
    assert labels(tmp_path / "a.csv", text, mark.lower()) == [mark, "Stroma"]


@pytest.mark.parametrize(
    ("properties", "label"),
    [
        ({"classification": "NA"}, "Unclassified"),
        ({"classification": {"name": "NA"}}, "NA"),
        ({"classification": {"names": ["Tumor", "None"]}}, "Tumor: None"),
        ({"classification": "{'name': np.str_('Tumor'), 'color': [np.int64(1)]}"}, "Tumor"),
        ({"classification": "OrderedDict([('name', 'Tumor')])"}, "Tumor"),
        ({"classification": repr(OrderedDict(name="Tumor"))}, "Tumor"),
        ({"classification.name": "Tumor", "classification.names": None}, "Tumor"),
        ({"classification_names": ["Tumor", "Positive"]}, "Tumor: Positive"),
    ],
)
def test_a_classification_that_another_program_saved(properties, label, tmp_path):
    text = json.dumps([feature(*NEST) | {"properties": properties}])
    assert labels(tmp_path / "a.geojson", text) == [label]


@pytest.mark.parametrize(
    ("name", "of_layer", "text", "of_region", "label"),
    [
        ("", "Tumor", "", attribute("Positivity", "0.731"), "Tumor"),
        ("", "Tumor", "", attribute("Gleason", "4"), "4"),
        ("", "Tumor", "7", "", "Tumor"),
        ("", "Tumor", "3", "", "3"),
        ("", "", "7", "", "7"),
        ("Second reading", "", "", attribute("Class", "Benign"), "Benign"),
    ],
)
def test_numbers_and_names_do_not_hide_an_imagescope_class(
    name, of_layer, text, of_region, label, tmp_path
):
    drawn = region(square(0, 0), of_region, Id=7, Text=text)
    manifest = layer(drawn, name=name, attributes=attribute("Description", of_layer))
    assert labels(tmp_path / "a.xml", manifest) == [label]


def ramp(most):
    return np.linspace(0, most, 32 * 32).astype(np.uint16).reshape(32, 32)


def test_a_scale_bar_does_not_hide_twelve_bits(cli):
    pixels = ramp(4095)
    pixels[2:4, 10:20] = 65535
    save_image(Path("images/a.png"), pixels)
    assert "--value_range 0,4095" in cli(*PYRAMID, expect=1).err


def test_a_sparse_binary_picture_of_sixteen_bits_is_kept(cli):
    pixels = ramp(0)
    pixels[2:4, 10:20] = 65535
    save_image(Path("images/a.png"), pixels)
    cli(*PYRAMID)
    (record,) = recordmill.RecordReader("out/out-r05.tfrecords", decode="generic")
    assert record["data"][0] == (pixels // 257).astype(np.uint8).tobytes()


def test_twelve_bit_images_among_full_ones_are_refused(cli):
    for number, most in enumerate([4095, 65535, 60000]):
        save_image(Path(f"images/{number}.png"), ramp(most))
    error = cli(*PYRAMID, expect=1).err
    assert "0 to 4095" in error
    assert "--value_range" in error


@pytest.mark.parametrize(("classes", "status"), [("dog\ncat\n", 1), ("cat\ndog\nemu\n", 0)])
def test_repack_compares_the_label_files_of_tfds(classes, status, cli):
    for folder, names in (("a", "cat\ndog\n"), ("b", classes)):
        Path(folder).mkdir()
        Path(folder, "label.labels.txt").write_text(names)
        shard = Path(folder, "pets-train.tfrecord-00000-of-00001")
        write_records(shard, [encode_example({"label": [0]})])
    outcome = cli("repack", "a", "b", "--output=re/x", expect=status)
    assert ("label.labels.txt" in outcome.err) == bool(status)
