"""A made-up slide: islands of cells on glass, as a pyramidal TIFF."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.slide import import_openslide
from recordmill.jobs.made_up_cells import make_cells

_TILE = 256
_PERIOD = 1024
_GLASS = 242
# Each island's centre and radii, as shares of the slide. Together they cover about 30% of it.
_ISLANDS = ((0.3, 0.32, 0.23, 0.24), (0.74, 0.7, 0.2, 0.17), (0.76, 0.2, 0.08, 0.08))


def _tiles(width: int, height: int, texture: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
    for top in range(0, height, _TILE):
        for left in range(0, width, _TILE):
            y, x = np.arange(top, top + _TILE), np.arange(left, left + _TILE)
            is_tissue = np.zeros((_TILE, _TILE), bool)
            for centre_x, centre_y, across, down in _ISLANDS:
                rows, columns = (
                    ((y + 0.5) / height - centre_y) / down,
                    ((x + 0.5) / width - centre_x) / across,
                )
                if abs(rows).min() < 1 and abs(columns).min() < 1:
                    is_tissue |= rows[:, None] ** 2 + columns**2 < 1
            cells = texture[top % _PERIOD :, left % _PERIOD :][:_TILE, :_TILE]
            # Glass has the same grain, without the colour.
            glass = (_GLASS + cells[..., 1:2] // 64).repeat(3, axis=2)
            yield np.where(is_tissue[..., None], cells, glass) if is_tissue.any() else glass


def write_slide(
    path: str | os.PathLike[str], width: int, height: int, mpp: float | None = 0.5, seed: int = 0
) -> None:
    import tifffile

    cells = Image.fromarray(
        (make_cells(_PERIOD, _PERIOD, seed)[0] * (1, 0.85, 0.95)).astype(np.uint8)
    )
    with tifffile.TiffWriter(path, bigtiff=width * height > 2**32) as file:
        for scale in (1, 4, 16, 64):
            size = height // scale, width // scale
            if scale == 1 or min(size) >= 64:
                file.write(
                    _tiles(
                        size[1],
                        size[0],
                        np.tile(np.asarray(cells.reduce(scale)), (scale, scale, 1)),
                    ),
                    shape=(*size, 3),
                    dtype=np.uint8,
                    tile=(_TILE, _TILE),
                    photometric="rgb",
                    compression="jpeg",
                    compressionargs={"level": 80},
                    subfiletype=int(scale > 1),
                    resolution=(1e4 / (mpp * scale),) * 2 if mpp else None,
                    resolutionunit="CENTIMETER" if mpp else None,
                    metadata=None,
                )


def write_cohort(folder: str | os.PathLike[str], count: int, width: int, height: int) -> None:
    """Writes slides/, QuPath's regions/, and patients.csv with two slides for each patient."""
    root, rows = Path(folder), ["slide,patient,diagnosis,mpp"]
    for name in ("slides", "regions"):
        (root / name).mkdir(parents=True)
    for number in range(count):
        write_slide(root / f"slides/case{number}.tif", width, height, seed=number)
        turn, features = np.linspace(0, 2 * np.pi, 12, endpoint=False) + number, []
        for label, (x, y, across, down) in zip(("Tumor", "Stroma"), _ISLANDS, strict=False):
            ring = np.c_[x + across * np.cos(turn), y + down * np.sin(turn)] * (width, height)
            corners = ring.round(2).tolist()
            geometry = {"type": "Polygon", "coordinates": [[*corners, corners[0]]]}
            properties = {"objectType": "annotation", "classification": {"name": label}}
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
        regions = {"type": "FeatureCollection", "features": features}
        (root / f"regions/case{number}.geojson").write_text(json.dumps(regions))
        rows.append(f"case{number},P{number // 2},{('benign', 'malignant')[number // 2 % 2]},")
    (root / "patients.csv").write_text("\n".join([*rows, ""]))


def slide_commands(folder: str) -> Iterator[list[str]]:
    import_openslide()
    slides = os.path.join(folder, "slides")
    if not os.path.exists(slides):
        os.makedirs(slides)
        for number, size in enumerate([(4096, 3072), (3072, 3072)], 1):
            write_slide(os.path.join(slides, f"slide{number}.tif"), *size, seed=number)
    cohort = os.path.join(folder, "cohort")
    if not os.path.exists(cohort):
        write_cohort(cohort, 12, 768, 512)
    flags = "--slides", slides, "--tile_px", "128", "--tile_um", "96"
    yield ["tiles", *flags, "--output_dir", os.path.join(folder, "tiles")]
