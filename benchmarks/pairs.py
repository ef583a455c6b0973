"""The pairs job on photo-sized pairs, beside a TensorFlow loop that makes the same checks."""

import argparse
import hashlib
import io
import os
import shutil
import sys
from pathlib import Path

from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.jobs.pairs.demo import make_cells

RATIOS = ["--train_size=0.8", "--validation_size=0.1", "--mask_suffix=_mask.png"]


def write_with_tensorflow(folder: Path, output: Path) -> None:
    """Decodes both files, compares their sizes and hashes the image, as the job does."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(output)) as writer:
        for path in sorted(folder.glob("*.jpg")):
            mask_path = path.with_name(f"{path.stem}_mask.png")
            values = {"image": path.read_bytes(), "mask": mask_path.read_bytes()}
            if len({tuple(tf.io.decode_image(data).shape[:2]) for data in values.values()}) > 1:
                raise SystemExit(f"{path}: the sizes differ")
            hashlib.sha256(values["image"]).digest()
            values |= {
                "image_filename": path.name.encode(),
                "mask_filename": mask_path.name.encode(),
            }
            example = tf.train.Example()
            for name, value in values.items():
                example.features.feature[name].bytes_list.value.append(value)
            writer.write(example.SerializeToString())


def make_pairs(folder: Path, count: int) -> None:
    """Twenty pictures. Bytes after each JPEG's end make the files differ."""
    folder.mkdir()
    for seed in range(20):
        image, mask = make_cells(1280, 960, seed)
        Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=93)
        Image.fromarray(mask).save(folder / f"{seed}_mask.png")
        for number in range(seed, count, 20):
            (folder / f"{number}.jpg").write_bytes(buffer.getvalue() + b"%d" % number)
            if number != seed:
                shutil.copy(folder / f"{seed}_mask.png", folder / f"{number}_mask.png")


def listing(folder: Path, names: int) -> None:
    folder.mkdir()
    for size in (names // 10, names):
        for number in range(size // 20 * (size == names), size // 2):
            if number % 10_000 == 0:
                (source := folder / f"{number}.txt").write_text("x")
            for end in (".jpg", "_mask.png"):
                os.link(source, folder / f"{number}{end}")
        command = ["pairs", f"--image_dir={folder}", f"--output_dir={folder}-out", "--plan"]
        print(f"--plan on {size:,} names: {measure([*RECORDMILL, *command, *RATIOS])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=12_500)
    parser.add_argument("--names", type=int, default=1_000_000)
    with benchmark(parser) as (arguments, folder):
        make_pairs(folder / "in", arguments.pairs)
        output = folder / "baseline"
        baseline = measure(
            [sys.executable, "-m", "benchmarks.pairs", "baseline", folder / "in", output]
        )
        size = output.stat().st_size
        print(f"{arguments.pairs:,} pairs, {size / 1e9:.1f} GB; TensorFlow: {baseline}")
        output.unlink()
        for shards in ("auto", 64):
            flags = [f"--image_dir={folder}/in", f"--output_dir={folder}/out", f"--shards={shards}"]
            ours = median_of(arguments.runs, [*RECORDMILL, "pairs", *flags, *RATIOS, "--force"])
            print(f"  --shards {shards}: {ours}, {baseline.seconds / ours.seconds:.1f}x the speed")
        if arguments.names:
            listing(folder / "names", arguments.names)


if __name__ == "__main__":
    if sys.argv[1:2] == ["baseline"]:
        write_with_tensorflow(*map(Path, sys.argv[2:]))
    else:
        main()
