"""The catalogue: a row for each input, with its split, its status and where its records lie.

It is gzipped JSON lines, so that a million rows are compared without being held.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from isal import igzip, isal_zlib

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.checksums import mismatch
from recordmill.errors import InputError
from recordmill.schemas.manifest import FORMAT_VERSION, CatalogueHeader, Manifest

if TYPE_CHECKING:
    from recordmill.dataset.outputs import Output

CONVERTED, REJECTED, GONE = "converted", "rejected", "gone"
_DAMAGE: Any = OSError, EOFError, ValueError, isal_zlib.error
_READ_BYTES = 1 << 20
_PARSED_BYTES = 1 << 16


class CatalogueRow(NamedTuple):
    name: str
    split: str = ""
    group: str = ""
    status: str = CONVERTED
    fingerprint: str = ""
    records: int | None = None
    """None if they are not one input's own."""
    ranges: Sequence[Sequence[int]] = ()
    warnings: Sequence[Sequence[str]] = ()
    stats: Any = None
    images: str = ""
    content: str = ""
    """A digest of the input's bytes alone, by which a renamed one is known. It may be empty."""
    mix: int = 0
    """Where records are shuffled singly: the mix whose files hold them."""
    label: str = ""
    """Its class."""
    cells: Sequence[str] = ()
    """Its line of the samples table, under the header's `columns`."""


@dataclass(frozen=True)
class Catalogue:
    path: str
    header: CatalogueHeader

    @classmethod
    def read(cls, path: str) -> "Catalogue":
        """Checks the whole file first. Raises InputError if it is missing or damaged."""
        try:
            with storage.open_file(path) as file, igzip.open(file) as lines:
                header = CatalogueHeader.model_validate_json(lines.readline())
                while lines.read(_READ_BYTES):
                    pass
        except _DAMAGE as error:
            raise InputError(path, "it is missing or damaged.", "Restore it.") from error
        if header.format_version > FORMAT_VERSION:
            raise InputError(path, "it was written by a newer recordmill.", "Upgrade to use it.")
        return cls(path, header)

    def converted_rows(self) -> Iterator[CatalogueRow]:
        return (row for row in self.rows() if row.status == CONVERTED)

    def rows(self) -> Iterator[CatalogueRow]:
        with storage.open_file(self.path) as file, igzip.open(file) as lines:
            lines.readline()
            # Many at once are parsed twice as fast.
            while some := lines.readlines(_PARSED_BYTES):
                yield from itertools.starmap(CatalogueRow, json.loads(b"[%b]" % b",".join(some)))


def write_catalogue(header: CatalogueHeader, rows: Iterable[CatalogueRow], file: IO[bytes]) -> None:
    encode = json.JSONEncoder(separators=(",", ":")).encode
    with igzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        packed.write(header.model_dump_json().encode() + b"\n")
        for lines in runs_of(map(encode, rows), len, _READ_BYTES):
            packed.write("\n".join([*lines, ""]).encode())


def vouched_catalogue(output: "Output") -> Catalogue | None:
    """Returns None if the output never had one. Raises InputError unless it is the manifest's."""
    if output.catalogue:
        return output.catalogue
    path = output.destination.catalogue_path
    # While a run publishes, or once the manifest is lost, it has only its own checksum.
    if output.fault or not isinstance(output.manifest, Manifest):
        return Catalogue.read(path) if storage.stat(path) else None
    for listed_file in output.manifest.own_files:
        if listed_file.name == storage.split(path)[1]:
            path = output.stored_path(path)
            file = storage.stat(path)
            reason = mismatch(path, file and file.size, listed_file)
            if reason:
                raise InputError(path, reason, "Restore it.")
            return Catalogue.read(path)
    return None


def input_rows(
    output: "Output", catalogue: Catalogue, file: int | None = None
) -> Iterator[CatalogueRow]:
    """As the catalogue's rows, also where the inputs are rows, which tables list.

    Those may be millions, so with the number of a `file` only its own are read.
    """
    if not (isinstance(output.manifest, Manifest) and output.manifest.is_of_rows):
        return catalogue.rows()
    from recordmill.dataset.row_tables import StoredRows

    return StoredRows(output).catalogue_rows(file)
