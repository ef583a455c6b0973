"""Jobs on ten small files, from start to end, beside importing Beam."""

import argparse
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure
from benchmarks.small_files import build_flags, make_files
from recordmill.jobs.made_up_cells import make_cells

_FILES = 10


def make_pairs(folder: Path) -> None:
    folder.mkdir()
    for seed in range(_FILES // 2):
        image, mask = make_cells(64, 64, seed)
        Image.fromarray(image).save(folder / f"{seed}.jpg")
        Image.fromarray(mask).save(folder / f"{seed}_mask.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    with benchmark(parser) as (arguments, folder):
        out = folder / "out"
        make_files(folder, range(_FILES))
        make_pairs(folder / "pairs")
        pairs = ["pairs", f"--image_dir={folder}/pairs", "--mask_suffix=_mask.png"]
        pairs += [f"--output_dir={out}", "--train_size=0.6", "--validation_size=0.2"]
        commands = {
            "import apache_beam": [sys.executable, "-c", "import apache_beam"],
            "pairs": [*RECORDMILL, *pairs],
            "build": [*RECORDMILL, "build", f"--inputs={folder}/in", f"--output_dir={out}"],
            "build --convert": [*RECORDMILL, *build_flags(folder, out)],
        }
        times = defaultdict(list)
        # In turns, since a shared machine's speed drifts.
        for _ in range(3 * arguments.runs):
            for name, command in commands.items():
                shutil.rmtree(out, ignore_errors=True)
                times[name].append(measure(command).seconds)
        floor = median(times["import apache_beam"])
        for name, own in times.items():
            print(f"{name}: {median(own):.2f} s, {median(own) / floor:.2f}x the import")


if __name__ == "__main__":
    main()
