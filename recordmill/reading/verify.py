"""Proving a dataset whole: every checksum, and all that its manifest lists."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from recordmill import storage
from recordmill.dataset.checksums import TRUSTED, check_file, checksum_file
from recordmill.dataset.damage import mark_as_damaged
from recordmill.dataset.outputs import Output, owners_of
from recordmill.dataset.place import sizes_in_folder
from recordmill.errors import InputError, Reject, as_text
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.index_files import Stat, stat_by_listing
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.reading import side_files, store_checks
from recordmill.reading.described import described_arrays, described_features
from recordmill.reading.listed_files import REBUILD, ListedFiles, foreign
from recordmill.reading.paths import find_records, shard_problems
from recordmill.schemas.description import Features
from recordmill.schemas.manifest import OWN_FOLDER, Manifest, OutputFile
from recordmill.schemas.reading import ReadLimits, VerifyConfig

_DESCRIBED_RECORDS = 20
_LEVEL_NAME = re.compile(r"(.*-1?r)\d\d\.tfrecords")


@dataclass(frozen=True)
class Verdict:
    files: int
    records: int
    files_in_manifests: int
    problems: list[Reject]
    notes: list[str]


def _checked_records(path: str, listed_file: OutputFile | None, limits: ReadLimits) -> int:
    """Raises InputError at the file's first damage."""
    if listed_file is None:
        return check_file(path, limits)[0]
    if not storage.stat(path):
        raise InputError(path, "it is in the manifest, but missing.", REBUILD)
    has_records = listed_file.format.startswith("tfrecord")
    records, found = check_file(path, TRUSTED) if has_records else (0, checksum_file(path))
    for what, value, expected in (
        ("records", records, listed_file.records * has_records),
        ("bytes", found.size, listed_file.bytes),
    ):
        if value != expected:
            reason = f"it has {value:,} {what}, but the manifest says {expected:,}."
            raise InputError(path, reason, REBUILD)
    if found.crc32 != listed_file.crc32:
        raise InputError(path, "its checksum is not the one in the manifest.", REBUILD)
    return records


def _feature_problems(path: str, features: Features) -> Iterator[Reject]:
    """The checksum vouches for the records, so the first few show whether the description does."""
    with storage.open_file(path) as file:
        payloads = (each for _, some in Scanner(path, file, TRUSTED) for each in some.payloads())
        for number, payload in enumerate(itertools.islice(payloads, _DESCRIBED_RECORDS)):
            try:
                described_arrays(features, payload)
            except ValueError as error:
                yield Reject(path, f"record {number} is not as described: {error}.", REBUILD)
                return


def _is_one_file(path: str, other: str) -> bool:
    return path == other or (not storage.is_url(path) and os.path.samefile(path, other))


def _check_shard(path: str, owner: Output) -> int:
    """Returns its records. Raises InputError under the documented name."""
    shard = owner.stored_path(path)
    try:
        with blaming(shard):
            return _checked_records(shard, owner.files[path], TRUSTED)
    except InputError as error:
        reason = f"its shard is {shard}, and {error.reject.reason}"
        raise InputError(path, reason, error.reject.remedy) from error


def _check(
    path: str, listed_files: ListedFiles, limits: ReadLimits, stat: Stat
) -> tuple[int | None, list[Reject]]:
    """Returns a file's number of records if it is whole, and what is wrong with it or beside it."""
    listed_file, owner = listed_files.files.get(path), listed_files.owners.get(path)
    try:
        with blaming(path):
            if listed_file and owner and not owner.is_linked:
                return _check_shard(path, owner), []
            records = _checked_records(path, listed_file, limits)
            # In a bucket, or after a copy, our readers and other people's read different files.
            if listed_file and owner and not _is_one_file(path, owner.stored_path(path)):
                _check_shard(path, owner)
            data = storage.stat(path)
            if not data or (listed_file and not listed_file.format.startswith("tfrecord")):
                return records, []
            problems = list(
                side_files.index_problems(data, TRUSTED if listed_file else limits, stat)
            )
            if not (owner and isinstance(owner.manifest, Manifest) and owner.manifest.own_files):
                problems += side_files.block_table_problems(data, stat)
            features = owner and described_features([owner])
            if features:
                problems += _feature_problems(path, features)
            return records, problems
    except InputError as error:
        return None, [error.reject]


def _level_problems(records: Mapping[str, int]) -> Iterator[Reject]:
    first_levels: dict[str, str] = {}
    for name in filter(None, map(_LEVEL_NAME.fullmatch, sorted(records))):
        first = first_levels.setdefault(name[1], name[0])
        if records[first] != records[name[0]]:
            reason = f"it has {records[name[0]]:,} images, but {first} has {records[first]:,}."
            yield Reject(name[0], reason, "Write the dataset again.")


def _dataset_problems(listed_files: ListedFiles) -> Iterator[Reject]:
    """Looks at all of each dataset that was touched, as far as that needs no reading."""
    for output in listed_files.outputs:
        yield from side_files.own_file_problems(output)
        yield from store_checks.store_problems(output)
        if output.destination.globs and output.is_linked and not output.fault:
            present = set(map(output.destination.path, sizes_in_folder(output.destination)))
            strays = {path for path in present - listed_files.owners.keys() if output.claims(path)}
            yield from map(foreign, strays - owners_of(strays).keys())
            for path in output.files.keys() - present:
                yield Reject(path, "it is in the manifest, but missing.", REBUILD)


def _holds_a_dataset(path: str, listed_files: ListedFiles) -> bool:
    """Our own folder does not show that, since a failed run leaves its lock there."""
    folder = storage.join(path, "")
    return any(output.destination.path("").startswith(folder) for output in listed_files.outputs)


def _leave_word(output: Output, problems: Mapping[str, Reject]) -> Iterator[str]:
    """Marks a dataset whose own files are damaged, and says what mends it."""
    if not isinstance(output.manifest, Manifest):
        return
    destination = output.destination
    if problems.keys().isdisjoint(map(as_text, destination.files_of(output.manifest))):
        return
    if mark_as_damaged(destination):
        yield f"The next run of its job mends the dataset in {destination.folder}."
    else:
        yield f"To mend the dataset in {destination.folder}, run its job with --force."


def verify(config: VerifyConfig, threads: int) -> Verdict:
    """Reads the named files, all of any dataset in a named folder, and their side files."""
    found = find_records(config.paths)
    trees = {path: storage.walk(path, also=OWN_FOLDER).files.values() for path in config.paths}
    everything = [file.path for files in trees.values() for file in files]
    own_folders = {
        storage.split(path)[0]
        for path in everything
        if storage.split(storage.split(path)[0])[1] == OWN_FOLDER
    }
    # A folder may hold a dataset and no TFRecord file: a volume, or files that are all missing.
    found.folders += [
        path for path in trees if any(own.startswith(storage.join(path, "")) for own in own_folders)
    ]
    folders = (storage.split(own)[0] for own in own_folders)
    listed_files = ListedFiles.about(found, folders, with_indexes=True)
    # What a stopped run had yet to unlink is no file of the version.
    stale = {
        path
        for output in listed_files.outputs
        if not output.is_linked and not output.fault
        for path in output.paths - output.files.keys()
    }
    paths = sorted({*(file.path for file in found.files), *listed_files.files} - stale)
    stat = stat_by_listing()
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda path: _check(path, listed_files, config, stat), paths))

    records = {
        path: count for path, (count, _) in zip(paths, results, strict=True) if count is not None
    }
    unlisted = [path for path in paths if path not in listed_files.owners]
    problems = [
        *(problem for _, some in results for problem in some),
        *listed_files.faults,
        *listed_files.half_linked(),
        *_dataset_problems(listed_files),
        *(reject for reject in found.missing if not _holds_a_dataset(reject.path, listed_files)),
        *side_files.leftover_problems(everything),
        *_level_problems({path: records[path] for path in unlisted if path in records}),
    ]
    problems += shard_problems(
        set(unlisted) - {problem.path for problem in problems if problem == foreign(problem.path)},
        found,
    )
    tiles: dict[str, dict[str, int]] = defaultdict(dict)
    for path in filter(lambda path: path.endswith(".tfrecords"), records):
        tiles[storage.split(path)[0]][path] = records[path]
    for folder, counts in tiles.items():
        is_whole = found.sweeps(storage.join(folder, "any.tfrecords"))
        problems += side_files.slideflow_problems(
            folder, counts, listed_files.owners, is_whole=is_whole
        )
    first_problems = {problem.path: problem for problem in reversed(problems)}
    notes = list(found.notes)
    for output in listed_files.outputs:
        notes += _leave_word(output, first_problems)
        notes += store_checks.history_notes(output)
    return Verdict(
        len(paths),
        sum(records.values()),
        len(listed_files.files),
        sorted(first_problems.values()),
        notes,
    )
