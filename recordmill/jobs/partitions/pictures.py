"""Pictures of a partition volume."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from recordmill import storage
from recordmill.formats.arrays import open_array
from recordmill.report.datasets import Dataset
from recordmill.report.figures import Section, figure, heat, scaled_to
from recordmill.report.table_bars import table_bars
from recordmill.schemas.partitions import IGNORE
from recordmill.schemas.volumes import Volume

_SIDE = 340
_SLICE_SIDE = 512


def partition_sections(dataset: Dataset) -> Iterator[Section]:
    output, path = dataset.config["output_volume"], dataset.files[0].path
    path = path if output["dataset"] else storage.split(path)[0]
    array = open_array(str(Volume(path=path, dataset=output["dataset"])), "zyx")
    middle, figures = np.array(array.shape[:3]) // 2, []
    for axis, (name, across, down) in enumerate(map(tuple, ("zxy", "yxz", "xyz"))):
        start = np.maximum(middle - _SLICE_SIDE // 2, 0)
        stop = np.minimum(start + _SLICE_SIDE, array.shape[:3])
        start[axis], stop[axis] = middle[axis], middle[axis] + 1
        plane = array.read(start.tolist(), stop.tolist()).squeeze((axis, 3))
        shades = np.array(heat(plane / (len(dataset.config["thresholds"]) + 1)))
        shades[plane == IGNORE] = 190
        caption = f"{name} = {middle[axis]:,}: {across} across, {down} down"
        figures.append(figure(caption, scaled_to(Image.fromarray(shades), _SIDE, smooth=False)))
    note = (
        f"Up to {_SLICE_SIDE} voxels around the centre. Darker is a higher partition; grey is "
        "ignored."
    )
    yield Section("Three slices", note, [figures])
    yield table_bars(dataset, "partitions", "voxels", per="partition")
