"""A million small files through the build job: built, found up to date, and updated by 1%."""

import argparse
import json
from pathlib import Path

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of

CONVERTER = """
def convert(sample):
    return {"text": sample.read_bytes()}
"""
FILES_PER_FOLDER = 1000


def make_files(folder: Path, numbers: range) -> None:
    (folder / "mine.py").write_text(CONVERTER)
    for number in numbers:
        path = folder / "in" / f"{number // FILES_PER_FOLDER:04}" / f"{number}.txt"
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        path.write_bytes(b"The text of the file %d.\n" % number * 4)


def build_flags(folder: Path, out: Path) -> list[object]:
    converter = f"--convert={folder}/mine.py:convert"
    return ["build", f"--inputs={folder}/in", converter, f"--output_dir={out}", "--train_size=0.8"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    with benchmark(parser) as (arguments, folder):
        command = [*RECORDMILL, *build_flags(folder, folder / "out"), "--json"]
        make_files(folder, range(arguments.files))
        built = measure(command, with_proportional=True)
        each = built.cpu_seconds / arguments.files * 1000
        print(f"{arguments.files:,} files: built in {built}; {each:.2f} ms of CPU for each")
        find = ["sh", "-c", 'find "$0" -printf "%s %T@" > /dev/null', folder / "in"]
        floor, current = (median_of(arguments.runs, own) for own in (find, command))
        print(f"up to date in {current}: {current.seconds / floor.seconds:.2f}x find's {floor}")
        make_files(folder, range(arguments.files, arguments.files * 101 // 100))
        updated = measure(command, with_proportional=True)
        share, changes = updated.seconds / built.seconds, json.loads(updated.stdout)["changes"]
        print(f"1% more: {updated}, {share:.2f} of the build; {changes}")


if __name__ == "__main__":
    main()
