"""Which input gave which records, from the catalogue or the files' own manifests."""

from collections.abc import Iterator
from typing import NamedTuple

from recordmill import storage
from recordmill.dataset.catalogue import (
    CONVERTED,
    REJECTED,
    Catalogue,
    input_rows,
    vouched_catalogue,
)
from recordmill.dataset.manifests import read_rejects
from recordmill.dataset.mixes import input_of_record
from recordmill.dataset.outputs import Output, outputs_in, owners_of
from recordmill.errors import InputError, RecordmillError, UsageError
from recordmill.schemas.manifest import OWN_FOLDER, FileManifest, Manifest
from recordmill.schemas.reading import InputsConfig


class Origin(NamedTuple):
    """An input's records in one file. An input with none has one row without a file."""

    name: str
    group: str = ""
    split: str = ""
    status: str = CONVERTED
    file: str = ""
    first_record: int | None = None
    last_record: int | None = None


def _catalogue(output: Output) -> Catalogue:
    if output.fault:
        raise RecordmillError(str(output.fault), code="damaged_output")
    catalogue = vouched_catalogue(output)
    if not catalogue:
        reason = "it was written without a catalogue."
        raise InputError(
            output.destination.path(output.destination.name),
            reason,
            "Run its job again with --force.",
        )
    return catalogue


def _origins(output: Output, root: str, file_name: str = "") -> Iterator[Origin]:
    def shown(name: str) -> str:
        return output.destination.path(name).removeprefix(storage.join(root, ""))

    manifest = output.manifest
    if isinstance(manifest, FileManifest) and not output.fault:
        name, last = manifest.source or manifest.file.name, manifest.file.records - 1
        start = name, "", "", CONVERTED
        yield Origin(*start, shown(manifest.file.name), *((0, last) if last >= 0 else ()))
        return
    catalogue = _catalogue(output)
    files = [shown(file.name) for file in catalogue.header.files]
    for row in input_rows(
        output, catalogue, files.index(file_name) if file_name in files else None
    ):
        start = row.name, row.group.replace("\0", ", "), row.split, row.status
        ranges = [(files[at], first, first + records - 1) for at, first, records, *_ in row.ranges]
        yield from [Origin(*start, *place) for place in ranges] or [Origin(*start)]


def _mixed_origin(output: Output, name: str, record: int) -> Origin | None:
    """Draws the keys again by which the records were shuffled."""
    if not isinstance(output.manifest, Manifest):
        return None
    file = output.files[output.destination.path(name)]
    row = input_of_record(output.manifest, _catalogue(output), file, record)
    if row is None:
        return None
    return Origin(
        row.name, row.group.replace("\0", ", "), row.split, CONVERTED, name, record, record
    )


def _of_one_file(path: str, record: int | None) -> Iterator[Origin]:
    output = owners_of([path]).get(path)
    if not output:
        raise InputError(path, "no manifest lists it.", "Give a file that recordmill wrote.")
    name = path.removeprefix(output.destination.path(""))
    rows = (each for each in _origins(output, output.destination.folder, name) if each.file == name)
    if record is None:
        yield from rows
        return
    if path in output.files and not 0 <= record < output.files[path].records:
        raise UsageError(
            f"--record {record}: it has {output.files[path].records:,} records, from 0."
        )
    covering = (
        each for each in rows if (each.first_record or 0) <= record <= (each.last_record or 0)
    )
    origin = next(covering, None) or _mixed_origin(output, name, record)
    if not origin:
        reason = "its records are mixed across the inputs, and the catalogue does not place them."
        raise InputError(
            path, reason, "Look for the input's name in the record, with 'recordmill inspect'."
        )
    yield origin


def origins(config: InputsConfig) -> Iterator[Origin]:
    if storage.stat(config.path):
        yield from _of_one_file(config.path, config.record)
        return
    if config.record is not None:
        raise UsageError("--record needs one of the dataset's files, not its folder.")
    paths = (file.path for file in storage.walk(config.path, also=OWN_FOLDER).files.values())
    folders = {
        storage.split(own)[0]
        for path in paths
        if storage.split(own := storage.split(path)[0])[1] == OWN_FOLDER
    }
    outputs = [
        each
        for folder in sorted(folders)
        for each in outputs_in(folder, lambda _: True)
        if each.paths or each.fault
    ]
    # An index is an output too, but its input is the dataset that is asked about.
    datasets = [
        each
        for each in outputs
        if any(file.format != "index" for file in each.files.values()) or each.fault
    ]
    if not outputs:
        raise InputError(config.path, "no dataset of recordmill's is there.", "Check the path.")
    for output in datasets or outputs:
        yield from _origins(output, config.path)
    alone = {
        each.destination.rejects_path: each.destination
        for each in datasets or outputs
        if isinstance(each.manifest, FileManifest)
    }
    for destination in alone.values():
        yield from (Origin(each.path, status=REJECTED) for each in read_rejects(destination))
