"""Saving a finished task's result beside its chunks, so that another run can go on from it.

The file is JSON. Its name is that of no other task or plan, and its chunks are checked before they
are trusted.
"""

import dataclasses
import hashlib
import itertools
import json
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from isal import isal_zlib

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.checksums import Checksum
from recordmill.dataset.staging import StagedFile
from recordmill.engine.chunks import read_chunk
from recordmill.engine.plan import Plan
from recordmill.engine.result import ByteRange, Chunk, Entry, Result
from recordmill.engine.run import FINISHED_SUFFIX, Run
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, Reject
from recordmill.inputs.input import Input
from recordmill.inputs.listing import may_have_passed
from recordmill.packed import PackedTable
from recordmill.version import VERSION

_MOVED_SUFFIX = ".moved"
_ENTRIES_PER_FILE = 10_000

Moved = Mapping[str, tuple[str, int]]


def _write_checked(path: str, value: Any) -> None:
    data = json.dumps(value, separators=(",", ":")).encode()
    storage.write_bytes(path, b"%08x" % isal_zlib.crc32(data) + data)


def _read_checked(path: str) -> Any:
    """Returns None if it is missing or damaged, as after a power cut."""
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError:
        return None
    checksum, text = data[:8], data[8:]
    return json.loads(text) if checksum == b"%08x" % isal_zlib.crc32(text) else None


class _Folders(NamedTuple):
    """Paths are saved as names within these, since the output may be moved before the next run."""

    scratch: str
    staging: str

    def name_of(self, path: str) -> tuple[int, str]:
        number = 0 if path.startswith(storage.join(self.scratch, "")) else 1
        return number, path.removeprefix(storage.join(self[number], ""))

    def path_of(self, number: int, name: str) -> str:
        return storage.join(self[number], posixpath.normpath("/" + name).lstrip("/"))


def _plain_chunk(chunk: Chunk, folders: _Folders) -> dict[str, Any]:
    fields = vars(chunk) | {"stored": vars(chunk.stored), "inflated": vars(chunk.inflated)}
    fields["path"] = folders.name_of(chunk.path)
    if chunk.within:
        fields["within"] = folders.name_of(chunk.within[0]), chunk.within[1]
    return fields


def _chunk_of(fields: dict[str, Any], folders: _Folders, moved: Moved) -> Chunk:
    folder, name = fields["path"]
    if name in moved:
        fields["within"] = moved[name]
    elif fields["within"]:
        file, start = fields["within"]
        fields["within"] = folders.path_of(*file), start
    fields["path"] = folders.path_of(folder, name)
    fields["stored"] = Checksum(**fields["stored"])
    fields["inflated"] = Checksum(**fields["inflated"])
    fields["blocks"] = tuple(map(tuple, fields["blocks"]))
    return Chunk(**fields)


def _plain_entry(entry: Entry, chunk_numbers: Mapping[str, int]) -> list[Any]:
    ranges = [(chunk_numbers[each.file], *each[1:]) for each in entry.ranges]
    return [entry.records, entry.warnings, entry.stats, ranges, entry.fingerprint, entry.images]


def _entry_of(plain: Sequence[Any], chunks: Sequence[Chunk]) -> Entry:
    records, warnings, stats, plain_ranges, fingerprint, images = plain
    ranges = [ByteRange(chunks[number].path, *rest) for number, *rest in plain_ranges]
    return Entry(records, list(map(tuple, warnings)), stats, ranges, fingerprint, True, images)


def _save(name: str, result: Result, run: Run) -> None:
    folders = _Folders(run.scratch, run.staging)
    numbers = {chunk.path: number for number, chunk in enumerate(result.chunks)}
    saved = {
        "signature": run.plan.signature,
        "work_key": run.plan.work_key,
        "version": VERSION,
        "inputs": result.inputs,
        "records": result.records,
        "rejects": list(map(dataclasses.astuple, result.rejects)),
        "rejected": result.rejected,
        "entries": {name: _plain_entry(each, numbers) for name, each in result.entries.items()},
        "parts": [
            (name, _plain_entry(part, numbers))
            for name, part in result.parts
            if isinstance(part, Entry)
        ],
        "chunks": [_plain_chunk(chunk, folders) for chunk in result.chunks],
        "stats": list(result.stats.items()),
        "digests": result.digests.hex(),
    }
    _write_checked(storage.join(run.scratch, name + FINISHED_SUFFIX), saved)


class SavedResult(NamedTuple):
    signature: str
    work_key: str
    result: Result
    """Its entries count as reused."""


def load_result(path: str, staging: str, moved: Moved) -> SavedResult | None:
    saved = _read_checked(path)
    if not saved or saved.get("version") != VERSION:
        return None
    folders, result = _Folders(storage.split(path)[0], staging), Result()
    result.chunks = [_chunk_of(fields, folders, moved) for fields in saved["chunks"]]
    for name, plain in saved["entries"].items():
        result.enter(name, _entry_of(plain, result.chunks))
    result.parts = [(name, _entry_of(plain, ())) for name, plain in saved["parts"]]
    result.inputs, result.records = saved["inputs"], saved["records"]
    result.rejects = [Reject(*fields) for fields in saved["rejects"]]
    result.rejected = saved["rejected"]
    result.stats = dict(saved["stats"])
    result.digests = bytearray.fromhex(saved["digests"])
    return SavedResult(saved["signature"], saved["work_key"], result)


def _name_of(step: str, task: Task, plan: Plan[Any], fingerprints: Iterable[str]) -> str:
    # An update numbers its chunks otherwise than --compact does, with the same settings.
    is_sized = any(series.size for series in plan.destination.series)
    place = task.key or task.order, task.series, task.shard, is_sized
    key = repr((plan.work_key, step, place, list(fingerprints)))
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def save_result(step: str, task: Task, run: Run, result: Result) -> None:
    """The keys of its stats must be text or numbers, and their values plain data."""
    if any(isinstance(part, Reject) for _, part in result.parts):
        return
    known = {name: entry.fingerprint for name, entry in result.entries.items()}
    fingerprints = (known.get(each.name) or each.fingerprint() for each in task.inputs)
    _save(_name_of(step, task, run.plan, fingerprints), result, run)


def _may_be_stale(result: Result, plan: Plan[Any]) -> bool:
    if any(map(may_have_passed, result.rejects)):
        return True
    is_stale = plan.job.is_stale
    if is_stale is None:
        return False
    # A reject does not say what else it depended on.
    parts = (part for _, part in result.parts if isinstance(part, Entry))
    entries = itertools.chain(result.entries.values(), parts)
    return bool(result.rejects) or any(is_stale(plan, entry.stats) for entry in entries)


def _are_intact(chunks: Iterable[Chunk]) -> bool:
    try:
        for _ in itertools.chain.from_iterable(map(read_chunk, chunks)):
            pass
    except (FileNotFoundError, RecordmillError):
        return False
    return True


def resume(step: str, task: Task, run: Run, result: Result) -> bool:
    """Fills the result with what `save_result` kept of this very task. Returns whether it could."""
    plan, work = run.plan, run.plan.finished_work
    if not work.files:
        return False
    name = _name_of(step, task, plan, map(Input.fingerprint, task.inputs))
    path = storage.join(run.scratch, name + FINISHED_SUFFIX)
    saved = load_result(path, run.staging, work.moved_chunks) if path in work.files else None
    if not saved or _may_be_stale(saved.result, plan) or not _are_intact(saved.result.chunks):
        return False
    saved.result.chunks = [replace(chunk, order=task.order) for chunk in saved.result.chunks]
    result.add(saved.result)
    return True


def save_moves(starts: Mapping[str, int], shard_path: str, run: Run) -> None:
    """Says where in a shard these chunks lie, so that their own files can go."""
    by_name = {storage.split(path)[1]: start for path, start in starts.items()}
    _write_checked(run.new_scratch_path() + _MOVED_SUFFIX, [storage.split(shard_path)[1], by_name])


def load_moves(paths: Iterable[str], staging: str) -> Iterator[tuple[str, str, dict[str, int]]]:
    """Yields the path of each file that `save_moves` wrote, its shard's, and the chunks' starts."""
    for path in paths:
        saved = _read_checked(path) if path.endswith(_MOVED_SUFFIX) else None
        if saved:
            name, starts = saved
            yield path, storage.join(staging, storage.split(name)[1]), starts


def save_shards_as_chunks(
    files: Sequence[StagedFile], entries: Iterable[tuple[str, Entry]], run: Run
) -> None:
    """For Beam's sink, whose tasks leave no chunks. The entries' ranges have the files' paths."""
    chunks = [
        Chunk(
            order=0,
            path=staged.path,
            stored=Checksum(staged.file.bytes, staged.file.crc32),
            is_gzip=staged.file.format.endswith("gzip"),
        )
        for staged in files
    ]
    for some in runs_of(entries, lambda _: 1, _ENTRIES_PER_FILE):
        _save(uuid.uuid4().hex, Result(entries=PackedTable(some), chunks=chunks), run)
