"""A folder of inputs for any job, which a test adds to, changes and spoils between runs."""

import itertools
import os
import shutil

import numpy as np

from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.proteins.demo import write_protein
from recordmill.jobs.tiles.demo import write_slide
from tests.cases import CASES, WINDOWS, build, comparable, proteins
from tests.helpers import save_image, snapshot

CLOCK = itertools.count(10**9)


def write_pair(folder, name, rng):
    save_image(folder / f"pairs/{name}.jpg", rng.integers(0, 256, (9, 9, 3), np.uint8))
    save_image(folder / f"pairs/{name}_mask.png", rng.integers(0, 2, (9, 9), np.uint8))


def write_chain(folder, name, rng):
    write_protein(folder / "chains", f"{name}_A", int(rng.integers(30, 50)), int(rng.integers(99)))


def write_stain(folder, name, rng):
    path = folder / f"stains/{'ab'[int(name[1:]) % 2]}/{name}.png"
    save_image(path, rng.integers(0, 256, (8, 8, 3), np.uint8))


def write_spectrum(folder, name, rng):
    np.save(folder / f"spectra/{name}.npy", rng.random(8 * rng.integers(1, 3000), np.float32))


def write_small_slide(folder, name, rng):
    data = (folder / f"slide{rng.integers(2)}").read_bytes()
    # Identical slides would share a split.
    (folder / f"slides/{name}.tif").write_bytes(data + name.encode() + rng.bytes(4))


def write_records(folder, name, rng):
    (folder / f"records/{name}.tfrecords").write_bytes(
        frame_records([rng.bytes(9)] * rng.integers(1, 9)).data
    )


COMMANDS = CASES | {
    "tiles-cohort": lambda inputs, out: [*CASES["tiles"](inputs, out), "--train_size=0.5"],
    "proteins-plain": lambda inputs, out: proteins(inputs, out, "--shards=2"),
    "build-ordered": lambda inputs, out: build(inputs, out, "--shards=2", "--compression=gzip"),
    "build-gzip-auto": lambda inputs, out: build(
        inputs, out, "--shards=auto", "--compression=gzip"
    ),
}
WRITERS = {
    "pairs": write_pair,
    "proteins": write_chain,
    "pyramids": write_stain,
    "build": write_spectrum,
    "tiles": write_small_slide,
    "index": write_records,
}


class Lab:
    def __init__(self, case, cli, folder, seed=0, count=8):
        self.case, self.cli, self.folder, self.job = (
            case,
            cli,
            folder / "in",
            case.partition("-")[0],
        )
        self.rng, self.names, self.spoilt = np.random.default_rng(seed), [], set()
        self._numbers = itertools.count(100)
        for name in ("spectra", "slides", "records"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "windows.py").write_text(WINDOWS)
        for number in range(2 * (self.job == "tiles")):
            write_slide(self.folder / f"slide{number}", 300, 300, seed=number)
        for _ in range(count):
            self.add()

    def files(self, name):
        return sorted(self.folder.rglob(f"{name}*"))

    def change(self, name):
        WRITERS[self.job](self.folder, name, self.rng)
        self.spoilt.discard(name)
        for path in self.files(name):
            os.utime(path, (now := next(CLOCK), now))

    def add(self, _=None):
        self.names.append(name := f"n{next(self._numbers)}")
        self.change(name)

    def remove(self, name):
        self.names.remove(name)
        self.spoilt.discard(name)
        for path in self.files(name):
            path.unlink()

    def spoil(self, name):
        os.truncate(path := self.files(name)[0], path.stat().st_size * 2 // 3)
        self.spoilt.add(name)

    def run(self, *flags, out="out", expect=0):
        prune = ["--prune"] if self.job == "index" else []
        command = COMMANDS[self.case](self.folder, out)
        return self.cli(*command, *prune, *flags, "--json", expect=expect).json

    def _current_files(self, folder):
        history = "/shards/", "/versions/"
        files = snapshot(folder).items()
        current = {name: data for name, data in files if not any(each in name for each in history)}
        return comparable(self.case, current)

    def assert_as_fresh(self, *flags):
        """With the splits drawn anew, as a fresh build draws them."""
        shutil.rmtree("fresh", ignore_errors=True)
        if self.job not in ("index", "pyramids"):
            flags += ("--split_mode=exact",)
        if self.job in ("pairs", "proteins", "build") and not self.case.endswith("auto"):
            flags += ("--compact",)
        fresh, updated = (self.run(*flags, out=out) for out in ("fresh", "out"))
        assert self._current_files("out") == self._current_files("fresh")
        assert updated["details"]["tables"] == fresh["details"]["tables"]
        assert self.job == "index" or self.cli("verify", "out")
        return updated
