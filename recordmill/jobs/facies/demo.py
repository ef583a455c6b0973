"""Made-up facies models."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def make_channels(count: int, side: int = 64) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Returns winding channels, and each model's orientation, width, amplitude and wavelength."""
    rng = np.random.default_rng(0)
    parameters = rng.uniform([-60, 2, 2, 20], [60, 5, 8, 45], (count, 4))
    models = np.zeros((count, side, side), np.uint8)
    y, x = np.indices((side, side)) - side / 2
    for model, (degrees, width, amplitude, wavelength) in zip(models, parameters, strict=True):
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        for offset, phase in rng.uniform([-side / 2, 0], [side / 2, 7], (3, 2)):
            bend = amplitude * np.sin(2 * np.pi * (x * cos + y * sin) / wavelength + phase)
            distance = abs(y * cos - x * sin - offset - bend)
            model[(distance < width / 2 + 1.5) & (model == 0)] = 2
            model[distance < width / 2] = 1
    return models, parameters


def write_gslib(path: str | os.PathLike[str], models: NDArray[np.uint8]) -> None:
    title = f"{models.shape[2]} {models.shape[1]} 1"
    header = "\n".join([title, str(len(models)), *(f"model {n}" for n in range(len(models)))])
    np.savetxt(path, models.reshape(len(models), -1).T, "%d", header=header, comments="")


def facies_commands(folder: str) -> Iterator[list[str]]:
    grid, table = os.path.join(folder, "channels.gslib"), os.path.join(folder, "channels.csv")
    if not os.path.exists(table):
        models, parameters = make_channels(40)
        write_gslib(grid, models)
        header = "orientation,width,amplitude,wavelength"
        np.savetxt(table, parameters, "%.2f", ",", header=header, comments="")
    output = os.path.join(folder, "facies")
    yield ["facies", "--models", grid, "--parameters", table, "--output_dir", output]
