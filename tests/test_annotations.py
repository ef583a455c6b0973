"""Each labelling tool's format gives the same objects, and its faults are named."""

import base64
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import recordmill
from recordmill.formats.annotations import outlines
from recordmill.formats.annotations.outlines import Mask, Polygon, Runs, Window, run_lengths
from recordmill.schemas.objects import AREA, DIFFICULT, FILENAME, IMAGE, IS_CROWD, LABEL, MASK, TEXT
from tests import label_files as files
from tests.helpers import REAL_DATA, needs_real_data
from tests.label_files import HEIGHT, SCENE, WIDTH, box_of, mask_of, put


def by_image(out="out", split=None):
    reader = recordmill.RecordReader(out, decode="schema", split=split)
    return {each[FILENAME].rpartition(".")[0]: each for each in reader}


def corners(record):
    size = record["image/width"], record["image/height"]
    return record["boxes"][:, [1, 0, 3, 2]] * (*size, *size)


def notes(summary):
    return " ".join(summary["details"]["notes"])


def reasons(summary):
    return " ".join(f"{e['path']}: {e['reason']} {e['remedy']}" for e in summary["rejects"])


WRITERS = {
    "coco": (files.write_coco, True),
    "voc": (files.write_voc, False),
    "yolo": (files.write_yolo, False),
    "yolo polygons": (lambda: files.write_yolo(as_polygons=True), True),
    "labelme": (files.write_labelme, True),
    "cvat": (files.write_cvat, True),
    "qupath": (files.write_qupath, True),
    "table": (files.write_table, False),
    "old mac table": (lambda: files.write_table(lineterminator="\r"), False),
    "german table": (lambda: files.write_table(sep=";", decimal=",", encoding="utf-8-sig"), False),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_scene(objects, kind):
    write, has_outlines = WRITERS[kind]
    files.write_images()
    write()
    assert "clipped" not in notes(objects("labels", *["--masks"] * has_outlines))
    records = by_image()
    assert records.keys() == SCENE.keys()
    for name, record in records.items():
        assert list(record[TEXT]) == [label for label, _ in SCENE[name]]
        assert list(record[LABEL]) == [files.CLASSES.index(e) + 1 for e in record[TEXT]]
        boxes = np.reshape([box_of(points) for _, points in SCENE[name]], (-1, 4))
        assert corners(record) == pytest.approx(boxes, abs=1e-3)
        if has_outlines:
            masks = np.reshape(
                [mask_of(points) for _, points in SCENE[name]], (-1, HEIGHT, WIDTH, 1)
            )
            assert np.array_equal(record[MASK], masks)
            assert list(record[AREA]) == list(masks.sum((1, 2, 3)))
    assert (IS_CROWD in records["a"], DIFFICULT in records["a"]) == (kind == "coco", kind == "voc")
    if not has_outlines:
        assert "without an outline" in reasons(objects("labels", "--masks", out="b", expect=1))


@pytest.mark.parametrize("seed", range(12))
def test_any_window_of_any_mask_is_that_of_pycocotools(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 300, 2).tolist()
    image = Window(0, 0, width, height)
    speckled = np.asfortranarray(rng.random((height, width)) < rng.random() ** 4, np.uint8)
    points = rng.uniform(-0.2, 1.2, (rng.integers(3, 9), 2)) * (width, height)
    runs = Runs.of(image, run_lengths(coco_masks.encode(speckled)["counts"]))
    for part, whole in (runs, speckled), (Polygon.of(points), mask_of(points, (width, height))):
        mask = Mask([part], image)
        assert mask.area == whole.sum()
        (left, right), (top, bottom) = (np.sort(rng.integers(0, e + 1, 2)) for e in (width, height))
        for window in image, Window(left, top, right, bottom):
            assert np.array_equal(mask.draw(window), whole[window.within(image)])
    # On a slide, a polygon has a frame of its own.
    monkeypatch.setattr(outlines, "_MOST_FRAME_PIXELS", 10**6)
    inside = np.abs(points).round()
    far = Mask([Polygon.of(inside + 90_000)], Window(0, 0, 10**5, 10**5))
    near = far.draw(Window(90_000, 90_000, 90_400, 90_400))
    assert np.count_nonzero(near != mask_of(inside, (400, 400))) <= 0.01 * near.sum() + 2


def test_coco_with_run_lengths_crowds_and_keypoints(objects):
    files.write_images()
    document, ring = files.coco(), np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    ring[5:25, 10:30], ring[10:15, 15:20] = 1, 0
    first, second, third = document["annotations"]
    packed = coco_masks.encode(ring)
    first["segmentation"] = packed | {"counts": packed["counts"].decode()}
    second |= {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [2400, 2400]}, "iscrowd": 1}
    third |= {"keypoints": [8, 6, 2, 0, 0, 0], "area": 321.5}
    third["segmentation"].append([30, 30, 40, 30, 40, 40])
    document["categories"][0]["keypoints"] = ["head", "tail"]
    put("labels/all.json", "\ufeff" + json.dumps(document, indent=1).replace("\n", "\r\n"))
    put("labels/captions_all.json", json.dumps(document | {"annotations": []}))
    objects("labels", "--masks")
    put("plain.json", json.dumps(document))
    records, theirs = by_image(), COCO("plain.json")
    masks = np.concatenate([records[name][MASK][..., 0] for name in "ab"])
    assert np.array_equal(masks, [theirs.annToMask(each) for each in document["annotations"]])
    assert list(records["a"][IS_CROWD]) == [0, 1]
    assert (records["b"]["image/source_id"], records["b"][AREA][0]) == ("2", 321.5)
    assert records["b"]["keypoints"] == pytest.approx(np.array([[0.1, 0.1], [0, 0]]))
    assert list(records["b"]["image/object/keypoint/visibility"]) == [2, 0]
    assert list(records["a"]["image/object/keypoint/num"]) == [0, 0]


COCO_FAULTS = {
    "annotation 1 ('debris') reaches far outside": {"bbox": [70, 5, 40, 10]},
    "annotation 1 ('debris') has swapped corners": {"bbox": [30, 5, -20, 10]},
    "an outline that reaches far outside": {"segmentation": [[0, 0, 1e9, 0, 5, 5]]},
    "unknown category_id 9": {"category_id": 9},
    "the annotation id 2 is used twice": {"id": 2},
    "the image_id 77 of 1 annotations": {"image_id": 77},
    "do not add up": {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 10**9]}},
    "cut off or garbled": {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "0`"}},
    "annotation 1 of a.jpg cannot be read": {"bbox": [1, 2, 3]},
}


def test_faults_of_coco_name_the_file_and_the_object(objects):
    names = [f"{at}" for at in range(3)]
    files.write_images([*SCENE, *names])
    for words, change in COCO_FAULTS.items():
        document = files.coco()
        document["annotations"][0] |= change
        put("labels/all.json", json.dumps(document))
        summary = objects("labels", "--masks", expect=1)
        assert len(summary["rejects"]) == 1
        assert words in reasons(summary)
        assert summary["rejects"][0]["path"].endswith("all.json")
    document = files.coco(SCENE | {"gone": [], "0": [], "1": []})
    document["images"][1]["width"] = 160
    document["images"][-1]["id"] = document["images"][-2]["id"]
    put("labels/all.json", json.dumps(document))
    summary = objects("labels", "--max_rejects=4")
    for words in "b.jpg is 160x60, but that is 80x60", "gone.jpg is missing", "id 5 is used twice":
        assert words in reasons(summary)
    assert "1 left out: 2.jpg" in notes(summary)
    put("labels/all.json", json.dumps(document)[:-30])
    assert "its JSON cannot be read" in reasons(objects("labels", expect=1))


def test_a_little_over_the_edge_and_no_area(objects):
    files.write_images(["a"])
    files.write_coco({"a": [("cell", [(-1, 5), (82, 20)]), ("cell", [(9, 9), (9, 30)])]})
    text = notes(objects("labels"))
    assert "clipped. This concerns a.jpg (annotation 1)" in text
    assert "left out. This concerns a.jpg (annotation 2)" in text
    assert corners(by_image()["a"]) == pytest.approx(np.array([[0, 5, 80, 20]]))


def test_a_missing_file_is_not_an_empty_image(objects):
    files.write_images([*SCENE, "later"])
    files.write_voc()
    assert "later.jpg: it has no annotation" in reasons(objects("labels", expect=1))
    assert objects("labels", "--unlabelled=skip")["records"] == 3
    assert objects("labels", "--unlabelled=empty")["changes"]["reused"] == 3
    assert len(by_image()["later"]["boxes"]) == 0
    put("labels/later.xml", "")
    put("labels/b.xml", '<!DOCTYPE a [<!ENTITY x SYSTEM "secret">]><annotation>&x;</annotation>')
    found = reasons(objects("labels", "--unlabelled=empty", expect=1))
    assert "b.xml: it defines XML entities" in found
    assert "later.xml: its XML cannot be read" in found


def test_labelme_groups_and_shapes(objects):
    files.write_images(["a"])
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")
    shape = files.labelme_shape
    shapes = [
        shape("cell", [[20, 20], [10, 10]], "rectangle", 1),
        shape("debris", [[70, 30], [70, 50]], "circle", 1),
        shape("cell", [[30, 10], [40, 15]], "rectangle", 1),
        shape("cell", [[5, 5]], "point"),
        shape("cell", [[2, 40], [5, 43]], "mask", mask=base64.b64encode(png.getvalue()).decode()),
    ]
    files.write_labelme_shapes("a", shapes, "images")
    assert "a.jpg (shape 4)" in notes(objects("images", "--masks"))
    record = by_image()["a"]
    assert corners(record) == pytest.approx(
        np.array([[10, 10, 40, 20], [50, 10, 80, 50], [2, 40, 6, 44]])
    )
    assert list(record[AREA][::2]) == [150, 4]
    assert np.array_equal(record[MASK][2, 40:44, 2:6, 0], np.eye(4))


def test_cvat_shapes(objects):
    files.write_images(["a", "b"])
    shapes = (
        '<box label="cell" xtl="10" ytl="20" xbr="50" ybr="30" rotation="90"/><tag label="cell"/>'
        '<ellipse label="cell" cx="40" cy="30" rx="10" ry="5"/>'
        '<mask label="debris" rle="1, 2, 1, 2" left="4" top="7" width="3" height="2"/>'
    )
    files.write_cvat_shapes(
        {"a": shapes, "b": '<box label="dust" xtl="1" ytl="1" xbr="5" ybr="5"/>'}
    )
    assert "unknown class 'dust'" in reasons(objects("labels", "--masks", "--max_rejects=1"))
    record = by_image()["a"]
    expected = np.array([[25, 5, 35, 45], [30, 25, 50, 35], [4, 7, 7, 9]])
    assert corners(record) == pytest.approx(expected)
    assert record[MASK][2, 7:9, 4:7, 0].tolist() == [[0, 1, 1], [0, 1, 1]]


def test_qupath_holes_and_detections(objects):
    files.write_images(["a"])

    def square(low, high):
        return [[low, low], [high, low], [high, high], [low, high]]

    features = [
        files.qupath_feature("", square(0, 60)),
        files.qupath_feature("Ignore*", square(0, 5)),
        files.qupath_feature("gland", square(10, 30), square(15, 20)),
        files.qupath_feature("", square(40, 44), kind="cell"),
    ]
    put("labels/a.jpg.geojson", json.dumps(features))
    objects("labels", "--masks")
    record = by_image()["a"]
    assert list(zip(record[TEXT], record[AREA], strict=True)) == [
        ("gland", 375),
        ("Unclassified", 16),
    ]


@pytest.mark.parametrize(("image", "label"), [("x_img", "images/x_masks"), ("x", "masks/x")])
def test_label_images(objects, image, label):
    os.makedirs("images")
    os.makedirs("masks")
    pixels, ids = np.arange(4800, dtype="u2").reshape(60, 80), np.zeros((60, 80), "u4")
    ids[5:10, 20:30], ids[10:14, 20:22] = 70_000, 3
    tifffile.imwrite(f"images/{image}.tif", pixels)
    tifffile.imwrite(f"{label}.tif", ids)
    objects(label.partition("/")[0], "--masks")
    (record,) = by_image().values()
    assert np.array_equal(record[IMAGE][..., 0], pixels)
    assert np.array_equal(record[MASK][..., 0], [ids == 3, ids == 70_000])
    assert corners(record) == pytest.approx(np.array([[20, 10, 22, 14], [20, 5, 30, 10]]))
    tifffile.imwrite(f"{label}.tif", np.uint8(pixels % 4 == 0) * 255)
    assert "black and white" in reasons(objects(label.partition("/")[0], expect=1))


def test_yolo_needs_names_and_reads_poses(objects):
    files.write_images(["a"])
    put("labels/a.txt", "0 0.5 0.5 0.5 0.5\r\n\r\n")
    assert "no classes.txt" in reasons(objects("labels", expect=1))
    objects("labels", "--object_classes=mouse")
    put("labels/a.txt", "1 0.5 0.5 0.5 0.5 0.4 0.3 0 0")
    put("data.yaml", "names: [mouse, no]\nkpt_shape: [2, 2]")
    objects("data.yaml", out="poses")
    record = by_image("poses")["a"]
    assert list(record[TEXT]) == ["no"]
    assert record["keypoints"] == pytest.approx(np.array([[0.3, 0.4], [0, 0]]))
    put("labels/a.txt", "2 0.5 0.5 0.5 0.5 0 0 0 0")
    assert "line 1 cannot be read: its class 2" in reasons(objects("labels", expect=1))


@pytest.mark.parametrize(
    "text",
    [
        "Boxes\n\nImage\tLabel\tX\tY\tW\tH\nC:\\lab\\a.JPG\tcell\t8\t6\t32\t24",
        "photos/a.jpg,8,6,40,30,cell",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cell,0.1,0.5,0.1,0.5",
    ],
)
def test_tables_of_other_shapes(objects, text):
    files.write_images(["a"])
    put("boxes.csv", text)
    objects("boxes.csv")
    assert corners(by_image()["a"]) == pytest.approx(np.array([[8, 6, 40, 30]]))


def test_two_formats_and_none(objects):
    files.write_images()
    files.write_voc()
    files.write_coco()
    assert "several formats" in reasons(objects("labels", expect=1))
    assert objects("labels/*.xml")["records"] == 3
    files.write_coco(path="labels/more.json")
    assert "annotated twice" in reasons(objects("labels/*.json", expect=1))
    put("cellpose/a_seg.npy", "")
    assert "pickles" in reasons(objects("cellpose", expect=1))


@pytest.mark.parametrize("orientation", [3, 6])
def test_what_an_exif_turn_means(objects, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    files.write_images(["a"], exif=exif)
    scene, stored = {"a": SCENE["b"]}, np.asarray(Image.open("images/a.jpg"))
    upright = np.rot90(stored, 2 if orientation == 3 else -1)
    files.write_labelme(scene, "shown", upright.shape[1::-1])
    objects("shown")
    assert np.array_equal(by_image()["a"][IMAGE], upright)
    files.write_voc(scene)
    if orientation == 3:
        assert "--apply_exif" in reasons(objects("labels", out="b", expect=1))
    objects("labels", *["--no-apply_exif"] * (orientation == 3), out="b")
    assert np.array_equal(by_image("b")["a"][IMAGE], stored)


def _coco_layout():
    for split, name in ("train2017", "a"), ("val2017", "b"):
        files.write_images(["1"], f"images/{split}")
        files.write_coco({"1": SCENE[name]}, f"labels/instances_{split}.json")


def _voc_layout():
    files.write_images()
    files.write_voc()
    for split, text in {"train": "a\n", "val": "b\r\n", "trainval": "a\nb\n"}.items():
        put(f"ImageSets/Main/{split}.txt", text)


def _yolo_layout():
    for folder, name in ("monday", "a"), ("friday", "b"):
        files.write_images(["1"], f"images/{folder}")
        files.write_yolo({"1": SCENE[name]}, f"labels/{folder}", as_polygons=True)
    put("held.txt", "./images/friday/1.jpg")
    put("data.yaml", Path("data.yaml").read_text() + "train: ../images/monday\nval: held.txt")


def _cvat_layout():
    files.write_images("ab")
    files.write_cvat({name: SCENE[name] for name in "ab"}, ["Train", "Validation"])


@pytest.mark.parametrize("write", [_coco_layout, _voc_layout, _yolo_layout, _cvat_layout])
def test_the_layouts_splits_are_kept(objects, write):
    write()
    assert objects("labels")["records"] == 2
    for split, count in ("train", 2), ("val", 1):
        assert [len(each["boxes"]) for each in by_image(split=split).values()] == [count]
    assert objects("labels")["status"] == "up to date"
    objects("labels", "--no-split_folders", out="b")
    assert len(by_image("b", "train")) >= 2


def test_a_namesake_in_another_folder_is_another_image(objects):
    files.write_images(["one/a", "one/b", "two/b"])
    files.write_voc({"two/a": SCENE["a"], "b": SCENE["b"]})
    found = reasons(objects("labels", "--unlabelled=skip", expect=1))
    assert "two/a is missing" in found
    assert "may be one/b.jpg or two/b.jpg" in found


@pytest.mark.slow
@needs_real_data
def test_real_sets(objects):
    blood, coco = REAL_DATA / "objects/blood", REAL_DATA / "objects/coco"
    summary = objects(blood, images=blood)
    counts = {e["name"]: e["train objects"] for e in summary["details"]["tables"]["classes"]}
    assert counts == {"Platelets": 11, "RBC": 182, "WBC": 12}
    assert all(
        f"BloodImage_{number}.jpg (object" in notes(summary) for number in ("00338", "00343")
    )
    objects(coco, "--masks", images=coco, out="coco")
    theirs, records = COCO(coco / "instances.json"), by_image("coco").values()
    assert (len(records), sum(len(each["boxes"]) for each in records)) == (10, 54)
    for record in records:
        own = theirs.imgToAnns[int(record["image/source_id"])]
        assert list(record[LABEL]) == [each["category_id"] for each in own]
        assert all(map(np.array_equal, record[MASK][..., 0], map(theirs.annToMask, own)))


def test_labels_that_are_named_like_other_text_are_read(objects):
    scene = dict(zip(("license_plate_1", "notes_2", "test"), SCENE.values(), strict=False))
    files.write_images(scene)
    files.write_yolo(scene)
    objects("labels")
    assert {name: len(each[TEXT]) for name, each in by_image().items()} == {
        name: len(own) for name, own in scene.items()
    }


def test_a_tables_classes_are_not_lost_under_another_heading(objects):
    files.write_images(["a"])
    rows = "a.jpg,cat,1,1,9,9,train\na.jpg,dog,2,2,9,9,{}\n"
    put("labels/boxes.csv", "file,animal,xmin (px),ymin (px),xmax,ymax,split\n" + rows.format(""))
    assert "'animal' may hold the classes" in reasons(objects("labels", expect=1))
    put("labels/boxes.csv", "file,species,xmin,ymin,xmax,ymax,split\n" + rows.format("test"))
    assert "several splits: test, train" in reasons(objects("labels", expect=1))


def test_two_exports_do_not_share_source_ids_or_lose_unnamed_keypoints(objects):
    for name, own in SCENE.items():
        document = files.coco({name: own})
        for each in document["annotations"]:
            each["keypoints"] = [5, 5, 2, 6, 6, 1]
        put(f"labels/{name}.json", json.dumps(document))
    files.write_images()
    objects("labels")
    found = by_image()
    assert len({each["image/source_id"] for each in found.values()}) == len(SCENE)
    for name, own in SCENE.items():
        assert found[name]["image/object/keypoint/num"].tolist() == [2] * len(own)


def test_a_folder_above_the_dataset_gives_no_split(objects, monkeypatch):
    os.makedirs("train/set")
    monkeypatch.chdir("train/set")
    names = dict(zip(("train", "val"), SCENE, strict=False))
    for split, name in names.items():
        files.write_images([name], f"{split}/images")
        files.write_yolo({name: SCENE[name]}, f"{split}/labels")
    put("data.yaml", f"train: train\nval: val\nnames: {list(files.CLASSES)}\n")
    objects("data.yaml", images=".")
    assert [len(by_image(split=split)) for split in names] == [1, 1]


def test_a_class_without_a_name_is_not_dropped(objects):
    document = files.coco()
    document["categories"][0]["name"] = " "
    files.write_images()
    put("labels/instances.json", json.dumps(document))
    assert "a class has no name" in reasons(objects("labels", expect=1))
