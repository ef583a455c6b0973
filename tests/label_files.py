"""One scene, as each labelling tool writes it.

A scene has, for each image's name, its objects: a class and a polygon.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image
from pycocotools import mask as coco_masks

WIDTH, HEIGHT = 80, 60
CLASSES = ["cell", "debris"]
SCENE = {
    "a": [
        ("debris", [(10, 5), (30, 5), (30, 20), (20, 25), (10, 20)]),
        ("cell", [(40, 30), (80, 30), (80, 60), (40, 60)]),
    ],
    "b": [("cell", [(0, 0), (24, 0), (24, 12), (0, 16)])],
    "empty": [],
}


def box_of(points):
    return [*np.min(points, 0).tolist(), *np.max(points, 0).tolist()]


def mask_of(points, size=(WIDTH, HEIGHT)):
    return coco_masks.decode(coco_masks.frPyObjects([np.ravel(points).tolist()], *size[::-1]))[
        ..., 0
    ]


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_images(names=SCENE, folder="images", size=(WIDTH, HEIGHT), suffix=".jpg", **options):
    for name in names:
        path = Path(folder, name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(list(str(path).encode()))
        Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path, **options)


def coco(scene=SCENE, size=(WIDTH, HEIGHT), suffix=".jpg", classes=CLASSES):
    document = {"info": {}, "licenses": [], "images": [], "annotations": []}
    document["categories"] = [{"id": at, "name": name} for at, name in enumerate(classes, 1)]
    for number, (name, objects) in enumerate(scene.items(), 1):
        sides = dict(zip(("width", "height"), size, strict=True))
        document["images"].append({"id": number, "file_name": name + suffix, **sides})
        for label, points in objects:
            left, top, right, bottom = box_of(points)
            document["annotations"].append(
                {
                    "segmentation": [np.ravel(points).tolist()],
                    "iscrowd": 0,
                    "image_id": number,
                    "bbox": [left, top, right - left, bottom - top],
                    "category_id": classes.index(label) + 1,
                    "id": len(document["annotations"]) + 1,
                }
            )
    return document


def write_coco(scene=SCENE, path="labels/instances.json", **options):
    put(path, json.dumps(coco(scene, **options)))


def write_voc(scene=SCENE, folder="labels", size=(WIDTH, HEIGHT)):
    for name, objects in scene.items():
        text = f"<annotation>\n\t<folder>images</folder>\n\t<filename>{name}.jpg</filename>\n"
        text += "\t<size><width>{}</width><height>{}</height><depth>3</depth></size>\n".format(
            *size
        )
        for label, points in objects:
            left, top, right, bottom = box_of(points)
            text += (
                f"\t<object><name>{label}</name><pose>Unspecified</pose>"
                f"<difficult>{int(label == 'debris')}</difficult><bndbox><xmin>{left + 1}</xmin>"
                f"<ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            )
        put(f"{folder}/{name}.xml", text + "</annotation>\n")


def write_yolo(scene=SCENE, folder="labels", as_polygons=False):
    for name, objects in scene.items():
        lines = []
        for label, points in objects:
            shares = np.divide(points, (WIDTH, HEIGHT))
            least, most = shares.min(0), shares.max(0)
            numbers = shares.ravel() if as_polygons else [*(least + most) / 2, *most - least]
            lines.append(" ".join([str(CLASSES.index(label)), *(f"{e:.6f}" for e in numbers)]))
        if lines:
            put(f"{folder}/{name}.txt", "\n".join(lines) + "\n")
    if as_polygons:
        put("data.yaml", yaml.safe_dump({"names": dict(enumerate(CLASSES))}))
    else:
        put(f"{folder}/classes.txt", "\n".join(CLASSES))


def labelme_shape(label, points, kind="polygon", group=None, **more):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind, **more}


def write_labelme_shapes(name, shapes, folder="labels", size=(WIDTH, HEIGHT)):
    document = {"version": "5.5.0", "flags": {}, "shapes": shapes}
    document |= {"imagePath": f"..\\images\\{name}.jpg", "imageData": None}
    document |= {"imageHeight": size[1], "imageWidth": size[0]}
    put(f"{folder}/{name}.json", json.dumps(document, indent=2))


def write_labelme(scene=SCENE, folder="labels", size=(WIDTH, HEIGHT)):
    for name, objects in scene.items():
        write_labelme_shapes(name, [labelme_shape(*each) for each in objects], folder, size)


def write_cvat_shapes(shapes, subsets=None):
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in CLASSES)
    text = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
    text += f"<meta><task><mode>annotation</mode><labels>{labels}</labels></task></meta>\n"
    for number, (name, own) in enumerate(shapes.items()):
        subset = f' subset="{subsets[number]}"' if subsets else ""
        text += f'<image id="{number}" name="{name}.jpg"{subset} width="{WIDTH}" height="{HEIGHT}">'
        text += f"{own}</image>\n"
    put("labels/annotations.xml", text + "</annotations>")


def write_cvat(scene=SCENE, subsets=None):
    def polygon(label, points):
        spelt = ";".join(f"{x:.2f},{y:.2f}" for x, y in points)
        return f'<polygon label="{label}" occluded="0" points="{spelt}" z_order="0"></polygon>'

    shapes = {name: "".join(polygon(*e) for e in own) for name, own in scene.items()}
    write_cvat_shapes(shapes, subsets)


def qupath_feature(label, *rings, kind="annotation"):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    properties = {"objectType": kind} | ({"classification": {"name": label}} if label else {})
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_qupath(scene=SCENE):
    for name, objects in scene.items():
        features = [qupath_feature(*each) for each in objects]
        put(
            f"labels/{name}.geojson",
            json.dumps({"type": "FeatureCollection", "features": features}),
        )


def write_table(scene=SCENE, **options):
    rows = [
        [f"{name}.jpg", WIDTH, HEIGHT, label, *box_of(points)]
        for name, objects in scene.items()
        for label, points in objects
    ]
    rows += [[f"{name}.jpg", *[None] * 7] for name, objects in scene.items() if not objects]
    Path("labels").mkdir(exist_ok=True)
    columns = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    pd.DataFrame(rows, columns=columns).to_csv("labels/boxes.csv", index=False, **options)
