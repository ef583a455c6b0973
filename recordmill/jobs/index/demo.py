"""The demo indexes the tiles."""

import os
from collections.abc import Iterator

from recordmill.jobs.tiles.demo import slide_commands


def index_commands(folder: str) -> Iterator[list[str]]:
    yield from slide_commands(folder)
    yield ["index", os.path.join(folder, "tiles")]
