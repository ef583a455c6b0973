"""The demo indexes the tiles."""

import os
from collections.abc import Iterator

from recordmill.jobs.demos import demo_commands


def index_commands(folder: str) -> Iterator[list[str]]:
    yield from demo_commands("tiles", folder)
    yield ["index", os.path.join(folder, "tiles")]
