"""Photos with polygon masks beside a pycocotools loop, and a COCO file of 500 MB."""

import argparse
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.jobs.made_up_cells import make_cells

WIDTH, HEIGHT, OBJECTS_EACH, CORNERS = 640, 480, 7, 30


def write_dataset(folder: Path, photos: int, size: tuple[int, int], corners: int) -> None:
    """The annotations of one photo lie far apart in the file, as in COCO's own."""
    rng, (width, height) = np.random.default_rng(0), size
    (folder / "images").mkdir(parents=True)
    jpegs = []
    for seed in range(20):
        Image.fromarray(make_cells(width, height, seed)[0]).save(
            jpeg := io.BytesIO(), "JPEG", quality=90
        )
        jpegs.append(jpeg.getvalue())
    images = []
    for number in range(photos):
        (folder / f"images/{number}.jpg").write_bytes(jpegs[number % 20])
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": width, "height": height}
        )
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    shapes = []
    for _ in range(997):
        radii = rng.uniform(0.03, 0.2) * height * rng.uniform(0.8, 1, (corners, 1))
        points = np.c_[np.cos(angles), np.sin(angles)] * radii + rng.uniform(0.2, 0.8, 2) * size
        box = np.round([*points.min(0), *np.ptp(points, axis=0)], 2).tolist()
        shape = {"segmentation": [points.round(2).ravel().tolist()], "bbox": box, "iscrowd": 0}
        shapes.append(json.dumps(shape | {"area": round(box[2] * box[3] * 0.7, 2)})[:-1])
    categories = [{"id": at, "name": f"class {at}"} for at in range(1, 81)]
    with open(folder / "instances.json", "w") as file:
        file.write(
            json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": ['
        )
        for at in range(photos * OBJECTS_EACH):
            ids = f'"id": {at}, "image_id": {at % photos}, "category_id": {at % 80 + 1}'
            file.write(f"{', ' if at else ''}{shapes[at % 997]}, {ids}}}")
        file.write("]}")


def loop(folder: Path) -> None:
    """It checks nothing, and does not decode the photos."""
    import tensorflow as tf
    from pycocotools.coco import COCO

    coco = COCO(folder / "instances.json")
    with tf.io.TFRecordWriter(str(folder / "loop.tfrecord")) as writer:
        for number, image in coco.imgs.items():
            example = tf.train.Example()
            feature = example.features.feature
            data = (folder / "images" / image["file_name"]).read_bytes()
            feature["image/encoded"].bytes_list.value.append(data)
            feature["image/source_id"].bytes_list.value.append(str(number).encode())
            for each in coco.imgToAnns[number]:
                x, y, width, height = np.divide(each["bbox"], [image["width"], image["height"]] * 2)
                for side, value in {
                    "xmin": x,
                    "ymin": y,
                    "xmax": x + width,
                    "ymax": y + height,
                }.items():
                    feature[f"image/object/bbox/{side}"].float_list.value.append(value)
                feature["image/object/class/label"].int64_list.value.append(each["category_id"])
                Image.fromarray(coco.annToMask(each)).save(png := io.BytesIO(), "PNG")
                feature["image/object/mask"].bytes_list.value.append(png.getvalue())
            writer.write(example.SerializeToString())


def command(folder: Path, *flags: str) -> list[str]:
    places = f"--image_dir={folder}/images", f"--annotations={folder}/instances.json"
    return [*RECORDMILL, "objects", *places, f"--output_dir={folder}/out", "--json", *flags]


def time_masks(folder: Path, photos: int, runs: int) -> None:
    write_dataset(folder, photos, (WIDTH, HEIGHT), CORNERS)
    ours = median_of(runs, command(folder, "--masks"), output=folder / "out")
    theirs = measure([sys.executable, "-m", "benchmarks.objects", "loop", folder])
    print(f"{photos:,} photos with {photos * OBJECTS_EACH:,} masks: {ours}")
    print(f"  the loop: {theirs}; ours is {theirs.seconds / ours.seconds:.1f}x as fast", flush=True)


def time_a_large_file(folder: Path, photos: int) -> None:
    write_dataset(folder, photos, (64, 48), 36)
    path = folder / "instances.json"
    print(f"{photos:,} small photos, {os.path.getsize(path) / 1e6:.0f} MB of JSON:")
    print(f"  the build: {measure(command(folder))}", flush=True)
    path.write_bytes(path.read_bytes().replace(b'"iscrowd": 0', b'"iscrowd":  1', 1))
    update = measure(command(folder))
    print(f"  after one annotation changed: {update}; {json.loads(update.stdout)['changes']}")
    print(f"  up to date: {measure(command(folder))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=5000)
    parser.add_argument("--small_photos", type=int, default=112_000)
    with benchmark(parser) as (arguments, folder):
        if arguments.photos:
            time_masks(folder / "masks", arguments.photos, arguments.runs)
        if arguments.small_photos:
            time_a_large_file(folder / "large", arguments.small_photos)


if __name__ == "__main__":
    if sys.argv[1:2] == ["loop"]:
        loop(Path(sys.argv[2]))
    else:
        main()
