"""An update with 1% more inputs, beside a full build and a copy of its files."""

import argparse
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import RECORDMILL, benchmark, measure
from benchmarks.pairs import RATIOS, make_pairs
from benchmarks.proteins import make_proteins
from recordmill.jobs.tiles.demo import write_slide


def pairs(inputs: Path, count: int) -> list[str]:
    make_pairs(inputs, count)
    return ["pairs", f"--image_dir={inputs}", *RATIOS]


def proteins(inputs: Path, count: int) -> list[str]:
    make_proteins(inputs, count)
    return ["proteins", f"--data_dir={inputs}"]


def tiles(inputs: Path, count: int) -> list[str]:
    inputs.mkdir()
    write_slide(inputs / "0.tif", 8192, 8192)
    for number in range(1, count):
        os.link(inputs / "0.tif", inputs / f"{number}.tif")
    return ["tiles", f"--slides={inputs}", "--tile_px=299", "--tile_um=302"]


# Each with its number of inputs, and the flags of each run.
CASES: dict[Callable[[Path, int], list[str]], tuple[int, list[list[str]]]] = {
    pairs: (3030, [[], ["--shards=8"]]),
    proteins: (1010, [[], ["--shards=8"]]),
    tiles: (101, [[]]),
}


def every_hundredth(inputs: Path) -> list[Path]:
    files = sorted(path for path in inputs.rglob("*") if path.is_file())
    stems = {path: path.name.partition(".")[0].removesuffix("_mask") for path in files}
    chosen = set(sorted(set(stems.values()))[50::101])
    return [path for path in files if stems[path] in chosen]


def stored_sizes(output: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in output.glob("**/.recordmill/*/shards/*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[case.__name__ for case in CASES])
    with benchmark(parser) as (arguments, folder):
        inputs, output = folder / "in", folder / "out"
        for case in (case for case in CASES if case.__name__ in arguments.jobs):
            count, variants = CASES[case]
            command = [*RECORDMILL, *case(inputs, count), f"--output_dir={output}", "--json"]
            late = every_hundredth(inputs)
            for flags in variants:
                for path in late:
                    path.rename(path.with_name(f".{path.name}"))
                os.sync()
                full = measure([*command, *flags])
                for path in late:
                    path.with_name(f".{path.name}").rename(path)
                before = stored_sizes(output)
                update = measure([*command, *flags])
                added = sum(
                    size for path, size in stored_sizes(output).items() if path not in before
                )
                copy = measure(["sh", "-c", 'cp -a "$0" "$1" && sync', output, folder / "copy"])
                summary = json.loads(update.stdout)
                print(
                    f"{case.__name__} {' '.join(flags)}, {summary['bytes'] / 1e9:.1f} GB: "
                    f"full {full}; update {update}, {update.seconds / full.seconds:.2f} of it; "
                    f"new shards {added / 1e6:,.0f} MB, {added / summary['bytes']:.1%} of it; "
                    f"copy {copy.seconds:.1f} s; {summary['changes']}"
                )
                for each in (output, folder / "copy"):
                    shutil.rmtree(each)
            shutil.rmtree(inputs)


if __name__ == "__main__":
    main()
