"""Pictures of coordinates."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from recordmill.report.datasets import Dataset
from recordmill.report.figures import Section, figure, heat, scaled_to
from recordmill.report.table_bars import table_bars
from recordmill.schemas.coordinates import Coordinate

_SAMPLE = 150_000
_VOLUMES = 3
_BINS = 100
_SIDE = 340
_VIEWS = ((0, 1), (0, 2), (1, 2))


def coordinate_sections(dataset: Dataset) -> Iterator[Section]:
    centers = defaultdict(list)
    for center, name in map(Coordinate.decode, dataset.sample(_SAMPLE)):
        centers[name].append(center)
    shown = sorted(centers, key=lambda name: -len(centers[name]))[:_VOLUMES]
    section = Section(
        "Where the samples lie",
        f"{sum(map(len, centers.values())):,} records from the starts of the shuffled files. "
        "Darker is denser."
        + (f" Of {len(centers):,} volumes, these have most." if len(centers) > _VOLUMES else ""),
    )
    for name in shown:
        points = np.array(centers[name])
        least, most = points.min(axis=0), points.max(axis=0)
        step = -(-int((most - least + 1).max()) // _BINS)
        cells = (points - least) // step
        section.rows.append([])
        for across, down in _VIEWS:
            counts = np.zeros(cells.max(axis=0)[[down, across]] + 1)
            np.add.at(counts, (cells[:, down], cells[:, across]), 1)
            picture = heat(np.sqrt(counts / np.percentile(counts[counts > 0], 99.5)))
            axes = (f"{'xyz'[axis]} {least[axis]:,} to {most[axis]:,}" for axis in (across, down))
            side = max(_SIDE * max(counts.shape) // int(cells.max() + 1), 8)
            section.rows[-1].append(
                figure("{}: {} across, {} down".format(name, *axes), scaled_to(picture, side))
            )
    yield section
    yield table_bars(dataset, "partitions", "voxels", per="partition")
    yield table_bars(dataset, "partitions", "records", per="partition")
