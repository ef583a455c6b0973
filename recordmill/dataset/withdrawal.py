"""Taking one input's records out of every version of a dataset, as when consent is withdrawn.

Each version keeps its number, and gets new shards in the place of those that held the records.
"""

import json
import posixpath
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordmill import storage
from recordmill.dataset.catalogue import (
    GONE,
    Catalogue,
    CatalogueRow,
    vouched_catalogue,
    write_catalogue,
)
from recordmill.dataset.checksums import described
from recordmill.dataset.commit import finish_commit, latest_version
from recordmill.dataset.history import changing
from recordmill.dataset.layout import SURVEY_SUFFIX, Destination, block_table_path
from recordmill.dataset.manifests import encode_stored
from recordmill.dataset.mixes import records_of_input
from recordmill.dataset.outputs import Output, read_output
from recordmill.dataset.rewriting import (
    Numbers,
    copy_records_without,
    copy_rows_without,
    write_array,
)
from recordmill.dataset.staging import clear_work
from recordmill.dataset.store import store_files
from recordmill.dataset.versions import digest_of, id_of, version_numbers
from recordmill.errors import RecordmillError, did_you_mean
from recordmill.formats.slideflow import SLIDEFLOW_MANIFEST, encode_slideflow_manifest
from recordmill.formats.tfrecord.index_files import INDEX_SUFFIX
from recordmill.schemas.manifest import Manifest, OutputFile


class _Holder(NamedTuple):
    """A version that has records of the input."""

    output: Output
    version: Manifest
    catalogue: Catalogue
    row: CatalogueRow
    dropped: dict[str, Numbers]
    """By file, the numbers of those records. Empty if the input has files of its own."""
    row_tables: Mapping[str, Any] = {}
    """If the input is a row: by their documented paths, the tables without it."""

    @property
    def own_names(self) -> set[str]:
        """The files that are the input's alone: its records, their index and their survey."""
        names = [file.name for file in self.version.files if file.input == self.row.name]
        indexes = (posixpath.splitext(name)[0] + INDEX_SUFFIX for name in names)
        return {*names, *indexes, *(name + SURVEY_SUFFIX for name in names)}


def _cannot_tell(version: Manifest, name: str, why: str) -> RecordmillError:
    return RecordmillError(
        f"{name} cannot be taken out of version {version.dataset_version}, since {why}. Nothing "
        "was changed. Remove the input, run the job again, and then prune with --keep 1."
    )


def _places(version: Manifest, catalogue: Catalogue, row: CatalogueRow) -> dict[str, Numbers]:
    if any(file.input for file in version.files):
        return {}
    ranges = defaultdict(list)
    for number, first, records, *_ in row.ranges:
        ranges[catalogue.header.files[number].name].append(np.arange(first, first + records))
    places = {name: np.concatenate(own) for name, own in ranges.items()}
    places = places or records_of_input(version, catalogue, row)
    if row.records is None or sum(map(len, places.values())) < row.records:
        raise _cannot_tell(version, row.name, "it does not say which records are that input's")
    by_folder = {posixpath.dirname(name): numbers for name, numbers in reversed(places.items())}
    for file in version.files:
        # Such a file has a row for each record of the first file in its folder.
        if file.format == "npy" and posixpath.dirname(file.name) in by_folder:
            places[file.name] = by_folder[posixpath.dirname(file.name)]
    return places


def _versions(destination: Destination, name: str) -> Iterator[tuple[Output, Manifest, Catalogue]]:
    for number in version_numbers(destination):
        output = read_output(destination.folder, destination.name, number)
        version, catalogue = output.manifest, vouched_catalogue(output)
        if not isinstance(version, Manifest):
            raise RecordmillError(str(output.fault), code="damaged_output")
        if catalogue is None:
            raise _cannot_tell(version, name, "it has no list of its inputs")
        yield output, version, catalogue


def _holders_of_a_row(
    versions: Sequence[tuple[Output, Manifest, Catalogue]], name: str
) -> list[_Holder]:
    from recordmill.dataset.row_history import held_rows

    pairs = zip(versions, held_rows(name, [output for output, _, _ in versions]), strict=True)
    return [_Holder(*version, *held) for version, held in pairs if held]


def _holders(destination: Destination, name: str) -> list[_Holder]:
    holders, of_rows = [], []
    for output, version, catalogue in _versions(destination, name):
        if version.is_of_rows:
            of_rows.append((output, version, catalogue))
            continue
        row = next((row for row in catalogue.converted_rows() if row.name == name), None)
        if row:
            places = _places(version, catalogue, row)
            holders.append(_Holder(output, version, catalogue, row, places))
    return holders + (_holders_of_a_row(of_rows, name) if of_rows else [])


def _other_names(destination: Destination, name: str) -> list[str]:
    """Returns what the input was called before or after a renaming. A copy beside it is not it."""
    with_it, without_it, contents = list[Catalogue](), list[Catalogue](), set[str]()
    for _, _, catalogue in _versions(destination, name):
        own = [row.content for row in catalogue.converted_rows() if row.name == name]
        contents.update(filter(None, own))
        (with_it if own else without_it).append(catalogue)

    def alike(catalogues: Sequence[Catalogue]) -> set[str]:
        rows = (row for catalogue in catalogues for row in catalogue.converted_rows())
        return {row.name for row in rows if row.content in contents}

    return sorted(alike(without_it) - alike(with_it)) if contents else []


def _no_such_input(destination: Destination, name: str) -> RecordmillError:
    *_, (_, _, catalogue) = _versions(destination, name)
    names = (row.name for row in catalogue.converted_rows())
    similar = did_you_mean(name, (each for each in names if name.lower() in each.lower()))
    return RecordmillError(
        f"No version of the dataset in {destination.folder} has an input '{name}'.{similar} "
        "'recordmill inputs' lists the names."
    )


def _rows_without(holder: _Holder, files: Sequence[OutputFile]) -> Iterator[CatalogueRow]:
    """The other inputs' records move up. The input keeps its split, in case that it comes back."""
    gone, numbers = holder.row, {file.name: number for number, file in enumerate(files)}
    for row in holder.catalogue.rows():
        if row.name == gone.name:
            yield CatalogueRow(row.name, row.split, row.group, GONE)
            continue
        ranges = []
        for file, first, records, offset, *rest in row.ranges:
            before = [place for place in gone.ranges if place[0] == file and place[1] < first]
            first -= sum(place[2] for place in before)
            offset -= sum(place[4] for place in before)
            ranges.append(
                (numbers[holder.catalogue.header.files[file].name], first, records, offset, *rest)
            )
        yield row._replace(ranges=ranges)


class _Rewriter:
    """Versions that shared a shard go on sharing its copy."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._folder = storage.join(destination.staging_root, uuid.uuid4().hex)
        self._copies: dict[tuple[str, bytes], tuple[str, str | None]] = {}

    def _new_path(self) -> str:
        return storage.join(self._folder, uuid.uuid4().hex)

    def _copy(self, source: str, file: OutputFile, dropped: Numbers) -> tuple[str, str | None]:
        """Returns the paths of the copy and of its block table."""
        key = source, dropped.tobytes()
        if key not in self._copies:
            path, table_path = self._new_path(), None
            if file.format == "npy":
                copy_rows_without(source, path, dropped)
            else:
                table = copy_records_without(source, path, dropped, file.format.endswith("gzip"))
                if table is not None:
                    table_path = self._new_path()
                    write_array(table_path, table)
            self._copies[key] = path, table_path
        return self._copies[key]

    def without_the_input(self, holder: _Holder, others: Sequence[Manifest]) -> Manifest:
        """Stores the version's new files, and returns it."""
        destination, version = self._destination, holder.version
        own_names = holder.own_names
        files = destination.files_of(version)
        files = {path: file for path, file in files.items() if file.name not in own_names}
        sources = {path: holder.output.stored_path(path) for path in files}
        for name, dropped in holder.dropped.items():
            path = destination.path(name)
            file, table = files[path], block_table_path(path)
            sources[path], table_source = self._copy(sources[path], file, dropped)
            records = max(file.records - len(dropped), 0)
            rewritten = described(sources[path], name, file.format, records)
            files[path] = rewritten.model_copy(update={"mix": file.mix})
            if table in files and table_source:
                sources[table] = table_source
                files[table] = described(table_source, files[table].name, "npy")

        for path, lines in holder.row_tables.items():
            from recordmill.dataset.row_tables import write_table

            sources[path] = self._new_path()
            with storage.create(sources[path], durable=True) as rewritten_table:
                write_table(lines, rewritten_table)
            files[path] = described(sources[path], files[path].name, "parquet")

        path = destination.path(SLIDEFLOW_MANIFEST)
        if own_names and path in files:
            totals = json.loads(storage.read_bytes(sources[path]))
            totals = {name: entry for name, entry in totals.items() if name not in own_names}
            sources[path] = self._new_path()
            storage.write_bytes(sources[path], encode_slideflow_manifest(totals), durable=True)
            files[path] = described(sources[path], SLIDEFLOW_MANIFEST, "json")

        names = [file.name for file in version.files if file.name not in own_names]
        data = [files[destination.path(name)] for name in names]
        path = destination.catalogue_path
        sources[path] = self._new_path()
        with storage.create(sources[path], durable=True) as catalogue:
            header = holder.catalogue.header.model_copy(update={"files": data})
            write_catalogue(header, _rows_without(holder, data), catalogue)
        files[path] = described(sources[path], files[path].name, "json")

        splits = {split: dict(counts) for split, counts in version.splits.items()}
        if holder.row.split in splits:
            splits[holder.row.split]["inputs"] -= 1
            splits[holder.row.split]["records"] -= holder.row.records or 0
        changes: dict[str, Any] = {
            "run_id": uuid.uuid4().hex,
            "id": digest_of([id_of(version), holder.row.name]),
            "inputs": version.inputs - 1,
            "splits": splits,
            "files": data,
            "own_files": list(files.values())[len(data) :],
        }
        if version.is_of_rows:
            # So that the next run looks at the rows, and does not take the files for up to date.
            changes["fingerprint"] = ""
        return store_files(destination, version.model_copy(update=changes), sources, others)


def _current(destination: Destination) -> Manifest:
    current = latest_version(destination)
    if current is None:
        raise RecordmillError(
            f"The dataset in {destination.folder} is damaged. See 'recordmill verify'.",
            code="damaged_output",
        )
    return current


def _rewrite(destination: Destination, holders: Sequence[_Holder]) -> None:
    # A stopped run's work may hold the records too.
    clear_work(destination)
    current, rewriter, rewritten = _current(destination), _Rewriter(destination), list[Manifest]()
    try:
        for holder in holders:
            version = rewriter.without_the_input(holder, [*rewritten, current])
            path = destination.version_path(version.dataset_version)
            storage.write_bytes(path, encode_stored(version), durable=True)
            rewritten.append(version)
    finally:
        clear_work(destination)
        finish_commit(destination)


def withdraw(
    destination: Destination, name: str, derived_names: Callable[[str, str], Sequence[str]]
) -> dict[int, int]:
    """Returns, by version, how many records went. After a kill, the same call does the rest.

    `derived_names(job, name)` are the inputs that a job makes of that one. They go too.
    """
    records = Counter[int]()
    with changing(destination):
        job = _current(destination).job
        # The name itself goes last, so that a repeated call still finds the others by it.
        names = [*_other_names(destination, name), name]
        for each in (each for own in names for each in (*derived_names(job, own), own)):
            holders = _holders(destination, each)
            if holders:
                _rewrite(destination, holders)
            for holder in holders:
                records[holder.version.dataset_version] += holder.row.records or 0
        if not records:
            raise _no_such_input(destination, name)
    return dict(sorted(records.items()))
