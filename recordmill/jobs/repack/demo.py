"""The demo mixes the tiles of all slides into a few shards."""

import os
from collections.abc import Iterator

from recordmill.jobs.demos import demo_commands


def repack_commands(folder: str) -> Iterator[list[str]]:
    yield from demo_commands("tiles", folder)
    output = os.path.join(folder, "mixed", "train@4")
    yield ["repack", os.path.join(folder, "tiles"), "--shuffle", "--output", output]
