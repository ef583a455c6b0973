"""Writing a self-contained page, over nothing but an earlier one."""

from collections.abc import Collection
from typing import Any

import jinja2

from recordmill import storage
from recordmill.dataset.outputs import protect_datasets
from recordmill.errors import InputError
from recordmill.schemas.manifest import shown_cell
from recordmill.version import VERSION

MOST_ROWS = 100
_MARK = b'<meta name="generator" content="recordmill'


def check_page_path(path: str, inputs: Collection[str], *, overwrite: bool) -> None:
    if storage.stat(path) and not overwrite and _MARK not in storage.read_bytes(path, 0, 1024):
        remedy = "Choose another --output, or pass --overwrite."
        raise InputError(path, "it exists, and is not a report.", remedy)
    if path in inputs:
        raise InputError(path, "it is one of the dataset's files.", "Choose another --output.")
    protect_datasets(path)


def write_page(path: str, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("recordmill.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(
        version=VERSION, most_rows=MOST_ROWS, cell=shown_cell, **values
    )
    storage.write_bytes(path, page.encode(errors="backslashreplace"))
