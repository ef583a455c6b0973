"""The pairs job on photo-sized pairs, beside a TFDS builder, a TensorFlow loop and two floors."""

import argparse
import io
import itertools
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.jobs.made_up_cells import make_cells

BASELINE = [sys.executable, "-m", "benchmarks.pairs_baselines"]
PEERS = ["copy", "decode_only", "tensorflow_loop", "tfds_builder"]
RATIOS = ["--train_size=0.8", "--validation_size=0.1", "--mask_suffix=_mask.png"]


def make_pairs(folder: Path, count: int) -> None:
    """Twenty pictures. Bytes after each JPEG's end make the files differ."""
    folder.mkdir()
    for seed in range(20):
        image, mask = make_cells(1280, 960, seed)
        Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=91)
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


def vast_mask(folder: Path, side: int) -> None:
    folder.mkdir()
    image, mask = (Image.fromarray(e).resize((side, side), 0) for e in make_cells(1000, 1000, 0))
    image.save(folder / "a.jpg")
    colours = "#000000=0,#010101=1,#020202=2"
    command = ["pairs", f"--image_dir={folder}", f"--output_dir={folder}-out", "--force"]
    for mode, flags in itertools.product(("L", "RGB"), ([], [f"--class_ids={colours}"])):
        mask.convert(mode).save(folder / "a_mask.png", compress_level=1)
        done = measure(
            [*RECORDMILL, *command, "--train_size=1", "--validation_size=0", RATIOS[2], *flags]
        )
        print(f"one {mode} mask of {side:,} px{' with --class_ids' * bool(flags)}: {done}")


def compare(inputs: Path, out: Path, peers: list[str], runs: int) -> None:
    """In turns, since a shared machine's speed drifts."""
    ours = [*RECORDMILL, "pairs", f"--image_dir={inputs}", f"--output_dir={out}", *RATIOS]
    commands = {name: [*BASELINE, name, inputs, out] for name in peers}
    commands |= {"--shards 8": [*ours, "--shards=8"], "recordmill": ours}
    found = defaultdict(list)
    for _ in range(runs):
        for name, command in commands.items():
            found[name].append(median_of(1, command, output=out))
        found["up to date"].append(median_of(3, ours))
    seconds = {name: median(each.seconds for each in own) for name, own in found.items()}
    for name, own in found.items():
        share = seconds[name] / seconds["recordmill"]
        print(f"  {name}: {seconds[name]:.2f} s, {share:.3f}x ours ({'; '.join(map(str, own))})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4000)
    parser.add_argument("--names", type=int, default=1_000_000)
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--mask_side", type=int, default=16_000)
    with benchmark(parser) as (arguments, folder):
        make_pairs(inputs := folder / "in", arguments.pairs)
        size = sum(each.stat().st_size for each in inputs.iterdir())
        print(f"{arguments.pairs:,} pairs, {size / 1e9:.1f} GB")
        compare(inputs, folder / "out", arguments.peers, arguments.runs)
        if arguments.mask_side:
            vast_mask(folder / "vast", arguments.mask_side)
        if arguments.names:
            listing(folder / "names", arguments.names)


if __name__ == "__main__":
    main()
