"""The objects job: its records, classes, updates and tiles, and outlines as masks."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, text_format
from PIL import Image

import recordmill
from recordmill.jobs.objects.demo import write_outlined
from recordmill.jobs.tiles.demo import write_slide
from recordmill.schemas.objects import AREA, BOX_KEYS, IMAGE, LABEL, MASK, ORIGIN, TEXT
from tests import label_files as files
from tests.helpers import ROOT
from tests.label_files import SCENE, mask_of, put
from tests.test_annotations import by_image, corners, notes, reasons
from tests.test_manual import examples

SQUARE = [(1, 1), (9, 1), (9, 9), (1, 9)]


def label_map(out="out"):
    """Protobuf's own parser reads it, as an enum's list of names and numbers."""
    text = Path(out, "label_map.pbtxt").read_text()
    text = text.replace("item {\n  id:", "value {\n  number:")
    items = text_format.Parse(text, descriptor_pb2.EnumDescriptorProto()).value
    return {each.name: each.number for each in items}


def test_records_parse_as_the_model_garden_parses_them(objects):
    files.write_images()
    files.write_coco()
    objects("labels", "--masks")
    single = {"encoded": tf.string, "source_id": tf.string, "height": tf.int64, "width": tf.int64}
    single |= {"format": tf.string, "filename": tf.string}
    spec = {f"image/{key}": tf.io.FixedLenFeature((), kind) for key, kind in single.items()}
    lists = dict.fromkeys([*BOX_KEYS, AREA], tf.float32) | dict.fromkeys([MASK, TEXT], tf.string)
    lists |= dict.fromkeys([LABEL, "image/object/is_crowd"], tf.int64)
    spec |= {key: tf.io.VarLenFeature(kind) for key, kind in lists.items()}
    for payload in tf.data.TFRecordDataset(tf.io.gfile.glob("out/train-*")):
        parsed = tf.io.parse_single_example(payload, spec)
        name = parsed["image/filename"].numpy().decode()
        assert parsed[IMAGE].numpy() == Path("images", name).read_bytes()
        assert parsed["image/format"] == b"jpeg"
        assert tf.strings.to_number(parsed["image/source_id"], tf.int64) > 0
        scene = SCENE[name.removesuffix(".jpg")]
        assert {len(parsed[key].values) for key in lists} == {len(scene)}
        for png, (_, points) in zip(parsed[MASK].values, scene, strict=True):
            assert np.array_equal(tf.io.decode_png(png, 1)[..., 0], mask_of(points))


def test_load_batches_boxes_padded_or_ragged(objects, cli):
    files.write_images()
    files.write_coco()
    objects("labels", "--masks", "--no-shuffle")
    expected = list(by_image().values())
    for ours, theirs in zip(expected, recordmill.load("out", shuffle=False), strict=True):
        assert ours.keys() == theirs.keys()
        assert all(np.array_equal(ours[key], theirs[key]) for key in ("boxes", MASK, IMAGE))
    with pytest.raises(recordmill.RecordmillError, match="varying='padded'"):
        recordmill.load("out", batch_size=3)
    (padded,) = recordmill.load("out", shuffle=False, batch_size=3, varying="padded")
    assert (padded["boxes"].shape, padded[MASK].shape) == ((3, 2, 4), (3, 2, 60, 80, 1))
    assert padded[LABEL].numpy().tolist() == [[2, 1], [1, 0], [0, 0]]
    (ragged,) = recordmill.load("out", shuffle=False, batch_size=3, varying="ragged")
    assert ragged["boxes"].to_list() == [each["boxes"].tolist() for each in expected]
    cli("verify", "out")
    cli("repack", "out", "--output=copy/all@1")
    assert by_image("copy")["a"]["boxes"].shape == (2, 4)


def test_classes_keep_their_numbers(objects):
    def run(labels, *flags, expect=0):
        files.write_labelme({"a": [(label, SQUARE) for label in labels], "b": [("dog", SQUARE)]})
        return objects("labels", *flags, expect=expect)

    files.write_images("ab")
    odd = 'b\u00e4r "}\\'
    run(["cat", odd])
    assert label_map() == {odd: 1, "cat": 2, "dog": 3}
    assert run(["ant", "cat"])["changes"]["reused"] == 1
    assert label_map() == {"cat": 2, "dog": 3, "ant": 4}
    refusal = reasons(run(["cat", "C at"], expect=1))
    assert "--rename_classes 'C at=cat'" in refusal
    run(["cat", "C at", "ant", odd], "--rename_classes=C at=cat,dog=hound", "--drop_classes=ant")
    assert label_map() == {odd: 1, "cat": 2, "hound": 3}
    assert list(by_image()["a"][LABEL]) == [2, 2, 1]
    assert "Did you mean cat?" in run(["cat"], "--drop_classes=cats", expect=2)["error"]
    assert "'cat', which is not among" in reasons(run(["cat"], "--object_classes=dog", expect=1))
    run(["cat"], "--object_classes=dog,cat")
    assert label_map() == {"dog": 1, "cat": 2}


@pytest.mark.parametrize(
    "write", [files.write_coco, files.write_cvat, files.write_table, files.write_voc]
)
def test_an_update_converts_the_one_image_that_changed(objects, write):
    files.write_images()
    write()
    objects("labels")
    # All later annotations get other ids and places in their file.
    write(SCENE | {"a": [*SCENE["a"], ("cell", SQUARE)]})
    assert objects("labels")["changes"]["reused"] == 2
    assert [len(by_image()[name]["boxes"]) for name in SCENE] == [3, 1, 0]


def test_copies_share_a_split_whatever_their_labels(objects):
    names = [f"{at}" for at in range(8)]
    files.write_images(names)
    for name in names[1:4]:
        Path(f"images/{name}.jpg").write_bytes(Path("images/0.jpg").read_bytes())
    files.write_voc({name: [("cell", np.add(SQUARE, int(name)))] for name in names})
    put("sites.csv", "\n".join(["image,site", *(f"{name}.jpg,s{name}" for name in names)]))
    objects("labels", "--train_size=0.5", "--samples=sites.csv", "--keep_columns=site")
    assert {len(by_image(split=e).keys() & names[:4]) for e in ("train", "test")} == {0, 4}
    assert by_image()["5"]["site"] == "s5"


def test_tiles_put_together_are_the_image_and_its_masks(objects):
    files.write_images(suffix=".png")
    files.write_coco(suffix=".png")
    flags = "--masks", "--tile_size=32", "--stride=24,32"
    assert (
        objects("labels", *flags, "--plan")["records"] == objects("labels", *flags)["records"] == 27
    )
    reader = recordmill.RecordReader("out", decode="schema")
    assert len({each["image/source_id"] for each in reader}) == 27
    whole = np.asarray(Image.open("images/a.png"))
    for tile in (each for each in reader if each["image/filename"] == "a.png"):
        place = tuple(map(slice, tile[ORIGIN], tile[ORIGIN] + 32))
        assert np.array_equal(tile[IMAGE], whole[place])
        masks = [mask_of(points)[place] for _, points in SCENE["a"]]
        masks = np.reshape([each for each in masks if each.any()], (-1, 32, 32))
        assert np.array_equal(tile[MASK][..., 0], masks)
        assert list(tile[AREA]) == pytest.approx(list(masks.sum((1, 2))))
        for box, mask in zip(corners(tile), masks, strict=True):
            assert box == pytest.approx(Image.fromarray(mask).getbbox(), abs=1)
    summary = objects("labels", *flags, "--min_visible=90%", "--no-empty_tiles")
    assert summary["records"] == 2
    assert "in no tile, since none has --min_visible of them. This concerns a.png" in notes(summary)


def test_tiles_of_a_slide(objects):
    Path("images").mkdir()
    write_slide("images/a.tif", 1500, 1100)
    files.write_qupath({"a": [("gland", [(500, 600), (530, 600), (530, 620), (500, 620)])]})
    objects("labels", "--masks", "--tile_size=512", "--no-empty_tiles")
    reader = recordmill.RecordReader("out", decode="schema")
    found = sorted((*each[ORIGIN], each[MASK].sum()) for each in reader)
    assert found == [(512, 0, 240), (512, 512, 360), (588, 0, 240), (588, 512, 360)]


@pytest.mark.slow
@pytest.mark.parametrize("write", [files.write_coco, files.write_labelme])
def test_pairs_and_patches_draw_masks_from_outlines(cli, write):
    files.write_images()
    nested = SCENE | {"b": [("debris", SQUARE), *SCENE["b"]]}
    write(nested)
    expected = {"a": 2 * mask_of(SCENE["a"][0][1]) + mask_of(SCENE["a"][1][1])}
    expected |= {"b": mask_of(SCENE["b"][0][1]) + mask_of(SQUARE), "empty": np.zeros((60, 80))}
    for job, *flags in ["pairs"], ["patches", "--patch_size=32,32"]:
        command = job, "--image_dir=images", "--annotations=labels", f"--output_dir={job}", *flags
        assert "('debris') and" in cli(*command, expect=1).err
        summary = cli(*command, "--on_top=smallest", "--json").json
        names = [row["name"] for row in summary["details"]["tables"]["classes"]]
        assert names == ["background", "cell", "debris"]
        assert cli(*command, "--on_top=smallest", "--json").json["status"] == "up to date"
        for each in recordmill.RecordReader(job, decode="schema"):
            name = each.get("image_filename") or each["name"]
            y, x = each.get("origin", (0, 0))[-2:]
            mask = each["mask"][..., 0]
            whole = expected[name.removesuffix(".jpg")]
            assert np.array_equal(mask, whole[y : y + mask.shape[0], x : x + mask.shape[1]])
        assert "exclude each other" in cli(*command, "--mask_dir=m", expect=2).err


@pytest.mark.slow
def test_the_manuals_examples_run(cli):
    write_outlined("outlined", 12)
    names = {}
    for example in examples(ROOT / "docs/objects.md"):
        if example.startswith("recordmill "):
            cli(*shlex.split(example)[1:])
        else:
            exec(example, names)
    assert names["boxes"].shape[::2] == (4, 4)
    assert json.loads(cli("verify", "cells", "--json").out)
