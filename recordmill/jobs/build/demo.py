"""Made-up spectra, and a converter for them."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_CONVERTER = """\
import numpy as np


def convert(sample):
    spectrum = np.load(sample.path)
    yield {"spectrum": spectrum, "name": sample.name, "peak": float(spectrum.max())}
"""


def write_spectra(folder: str | os.PathLike[str], count: int) -> None:
    """Writes spectra/*.npy, their table stars.csv, and mine.py."""
    Path(folder, "spectra").mkdir(parents=True, exist_ok=True)
    rows = ["file,star,type,magnitude"]
    for number in range(count):
        rng, channels = np.random.default_rng(number), np.arange(512)[:, None]
        centres, widths, heights = rng.uniform([0, 2, 0.2], [512, 9, 1], (5, 3)).T
        lines = (heights / (1 + ((channels - centres) / widths) ** 2)).sum(axis=1)
        spectrum = (lines + rng.normal(0, 0.01, len(lines))).astype(np.float32)
        star, kind = f"star{number // 2:02}", ("dwarf", "giant")[number // 2 % 2]
        name = f"{star}_{number % 2}.npy"
        np.save(Path(folder, "spectra", name), spectrum)
        rows.append(f"{name},{star},{kind},{4 + number // 2 / 10}")
    Path(folder, "stars.csv").write_text("\n".join([*rows, ""]))
    Path(folder, "mine.py").write_text(_CONVERTER)


def build_commands(folder: str) -> Iterator[list[str]]:
    converter = os.path.join(folder, "mine.py")
    if not os.path.exists(converter):
        write_spectra(folder, 40)
    yield [
        *("build", "--inputs", os.path.join(folder, "spectra", "*.npy")),
        *("--convert", f"{converter}:convert", "--train_size", "0.8", "--validation_size", "0.1"),
        *("--output_dir", os.path.join(folder, "spectra-records")),
    ]
