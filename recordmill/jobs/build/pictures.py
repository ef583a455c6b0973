"""A job's own picture of a record, above those that its features give."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from recordmill.jobs.build.tracebacks import told
from recordmill.reading.described import decode_described
from recordmill.report.datasets import Dataset
from recordmill.report.described import described_sections
from recordmill.report.figures import Section, figure, photo, scaled_to

_SHOWN = 8
_SIDE = 256


def sections_with(
    picture: Callable[[dict[str, Any]], Any] | None, dataset: Dataset
) -> Iterator[Section]:
    section = Section("Records", "From the starts of the files.")
    for payload in dataset.sample(_SHOWN):
        record = decode_described(dataset.features or {}, payload)
        caption = next((each for each in record.values() if isinstance(each, str)), "")
        try:
            drawn = picture(record) if picture else None
            if drawn is not None:
                image = drawn if isinstance(drawn, Image.Image) else photo(np.atleast_3d(drawn))
                section.rows.append([figure(caption[:80], scaled_to(image.convert("RGB"), _SIDE))])
        except Exception as error:
            dataset.problems.append(f"The job's picture function failed: {told(error)}.")
            break
    yield from ([section] if section.rows else [])
    yield from described_sections(dataset)
