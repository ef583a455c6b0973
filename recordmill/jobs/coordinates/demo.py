"""The demo draws coordinates from its partition volume."""

import os
from collections.abc import Iterator

from recordmill.jobs.demos import demo_commands


def coordinate_commands(folder: str) -> Iterator[list[str]]:
    yield from demo_commands("partitions", folder)
    yield [
        *("coordinates", "--partition_volumes", f"cells:{os.path.join(folder, 'af.h5')}:af"),
        *("--margin", "8,8,8", "--coordinate_output", os.path.join(folder, "coords.gz")),
    ]
