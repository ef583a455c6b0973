"""`overlap`: its misses and false alarms on real pictures, and its time as the records grow."""

import argparse
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import imagecodecs
import numpy as np

from benchmarks.measure import REAL_DATA, RECORDMILL, benchmark, measure
from benchmarks.real_pictures import COPIES, Named, collections, encoded
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.schemas.example import encode_example

PLANTED = 100


def write(path: Path, pictures: Iterable[tuple[str, bytes]]) -> Path:
    with open(path, "wb") as file:
        for name, data in pictures:
            file.write(frame_records([encode_example({"name": name.encode(), "image": data})]).data)
    return path


def overlap(*words: object):
    # Its exit status is 1 where it finds something.
    done = measure(
        ["sh", "-c", '"$@" || [ $? = 1 ]', "sh", *RECORDMILL, "overlap", *words, "--json"]
    )
    return done, json.loads(done.stdout)


def errors(title: str, pictures: list[Named], folder: Path) -> None:
    """Alternate pictures go to each side, so that every one has its neighbours on the other."""
    stored = [(name, encoded(image)) for name, image in pictures]
    _, apart = overlap(
        write(folder / "a", stored[::2]), write(folder / "b", stored[1::2]), "--images"
    )
    copies = ((f"{way}: {name}", make(e)) for name, e in pictures for way, make in COPIES.items())
    _, found = overlap(write(folder / "a", stored), write(folder / "b", copies), "--images")
    pairs = [(*e["copy"]["name"].split(": "), e["original"]["name"]) for e in found["copies"]]
    right = Counter(way for way, name, original in pairs if name == original)
    usable = len(pictures) - found["sides"][0]["blank"]
    print(f"{title}: {len(pictures):,}, of which {len(pictures) - usable:,} are blank")
    print(
        f"  false alarms {len(apart['copies'])} of {len(stored[1::2]):,}, and "
        f"{len(apart['lookalikes'])} called nearly the same; {len(pairs) - right.total()} copies "
        "matched to another picture"
    )
    print("  misses:", ", ".join(f"{way} {usable - right[way]}" for way in COPIES))


def made_up(numbers: range, quality: int = 90) -> Iterable[tuple[str, bytes]]:
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8), np.uint8)
        yield str(number), imagecodecs.jpeg8_encode(pixels.repeat(4, 0).repeat(4, 1), level=quality)


def growth(records: int, folder: Path) -> None:
    first = int(records * 0.8)
    write(folder / "a", made_up(range(first)))
    write(folder / "b", [*made_up(range(PLANTED), 70), *made_up(range(first + PLANTED, records))])
    for flags in ([], ["--key=name"], ["--images"]):
        done, found = overlap(folder / "a", folder / "b", *flags)
        print(
            f"{records:,} records {' '.join(flags)}: {done}; {len(found['copies'])} copies and "
            f"{len(found['shared_keys'])} keys, of {PLANTED} planted"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="*", default=[100_000, 1_000_000])
    with benchmark(parser) as (arguments, folder):
        for title, pictures in collections().items() if REAL_DATA.is_dir() else ():
            errors(title, pictures, folder)
        for records in arguments.records:
            growth(records, folder)


if __name__ == "__main__":
    main()
