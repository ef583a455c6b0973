"""A job's own picture of a record, above those that its features give."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from recordmill.reading.described import decode_described
from recordmill.report.datasets import Dataset
from recordmill.report.described import described_sections
from recordmill.report.figures import Section, figure, photo, scaled_to

_SHOWN = 8
_SIDE = 256


def sections_with(
    picture: Callable[[dict[str, Any]], Any] | None, dataset: Dataset
) -> Iterator[Section]:
    if picture:
        section = Section("Records", "From the starts of the files.")
        for payload in dataset.sample(_SHOWN):
            drawn = picture(decode_described(dataset.features or {}, payload))
            image = drawn if isinstance(drawn, Image.Image) else photo(np.atleast_3d(drawn))
            section.rows.append([figure("", scaled_to(image.convert("RGB"), _SIDE))])
        yield section
    yield from described_sections(dataset)
