"""The first pass: checking and counting every record, and finding where workers can start."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.engine.job import Stats
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.ranges import frames_before, next_header
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.formats.tfrecord.streams import is_gzip_file
from recordmill.inputs.input import Input
from recordmill.jobs.repack.groups import MOST_GROUPS, group_numbers
from recordmill.schemas.repack import RepackConfig

RANGE_BYTES = 32 << 20
# What opening a file costs, in bytes that could be read meanwhile.
BYTES_PER_FILE = 100_000
# All ranges' groups come to one worker.
_MOST_GATHERED_GROUPS = 2_000_000
_LEAST_GROUPS_PER_RANGE = 500


class FileRange(NamedTuple):
    """The records that start within these bytes. Without a stop, all of a file."""

    source: Input
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.stop or self.source.size) - self.start


class RecordRange(NamedTuple):
    """Records in a row. In gzip the offsets are those of the inflated stream."""

    path: str
    """Where they are stored."""
    start: int
    end: int
    records: int
    groups: Counter[int] | None = None
    """The records of each group, unless there are too many groups."""
    first: int = 0
    """The number of its first record, among those of all files."""
    split: str = ""
    """The one that its records keep."""

    def read(self, config: RepackConfig) -> Iterator[tuple[int, Frames]]:
        """Yields its frames, each batch with the number of its first record."""
        with storage.open_file(self.path) as file:
            scanner, first = Scanner(self.path, file, config), self.first
            scanner.offset = self.start
            for frames in frames_before(scanner, self.end):
                yield first, frames
                first += len(frames.ends)


def _ranges(source: Input) -> list[FileRange]:
    if source.size <= RANGE_BYTES:
        return [FileRange(source)]
    try:
        with blaming(source.path):
            is_gzip = is_gzip_file(source.files[0].path)
    except InputError:
        return [FileRange(source)]
    edges = [*range(0, source.size, RANGE_BYTES), source.size]
    return (
        [FileRange(source)]
        if is_gzip
        else [FileRange(source, *e) for e in itertools.pairwise(edges)]
    )


def _most_groups(ranges: int) -> int:
    return min(max(_MOST_GATHERED_GROUPS // ranges, _LEAST_GROUPS_PER_RANGE), MOST_GROUPS)


def list_ranges(plan: Plan[RepackConfig]) -> Iterator[Task]:
    ranges = [each for source in plan.inputs for each in _ranges(source)]
    for some in runs_of(ranges, lambda each: each.size + BYTES_PER_FILE, RANGE_BYTES):
        yield Task(part=(some, _most_groups(len(ranges))), size=sum(each.size for each in some))


def _scanned(
    span: FileRange, plan: Plan[RepackConfig], most_groups: int, before: int | None = None
) -> RecordRange:
    """`before` are the file's earlier records. Without it, the range's first is searched for."""
    config, naming, path, records = plan.config, plan.context, span.source.path, 0
    stored = span.source.files[0].path
    groups = Counter[int]() if config.splits else None
    with blaming(path, span.source.files), storage.open_file(stored) as file:
        is_known = before is not None or not span.start or span.stop is None
        start = end = span.start if is_known else next_header(file, span.start, span.stop or 0)
        scanner = Scanner(path, file, config)
        scanner.offset, scanner.records = start, before or 0
        for frames in frames_before(scanner, span.stop):
            if groups is not None or naming.key:
                first = (before or 0) + records
                numbers = group_numbers(frames, naming, config.seed, path, first).tolist()
                if groups is not None:
                    groups.update(numbers)
                    groups = groups if len(groups) <= most_groups else None
            records, end = records + len(frames.ends), end + int(frames.ends[-1])
    return RecordRange(stored, start, end, records, groups)


def count_ranges(task: Task, plan: Plan[RepackConfig], result: Result) -> None:
    spans, most_groups = task.part
    for span in spans:
        try:
            found: RecordRange | InputError = _scanned(span, plan, most_groups)
        except InputError as error:
            found = error
        result.stats[span.source.number, span.start] = span.stop, most_groups, found


def _chained(source: Input, stats: Sequence[Any], plan: Plan[RepackConfig]) -> list[RecordRange]:
    """A range counts only if it starts where the last one ended, and else is read again."""
    record_ranges, end, records = [], 0, 0
    for start, (stop, most_groups, found) in stats:
        if start and end >= stop:
            continue
        if start and (isinstance(found, InputError) or found.start != end):
            found = _scanned(FileRange(source, end, stop), plan, most_groups, records)
        if isinstance(found, InputError):
            raise found
        record_ranges.append(found)
        end, records = found.end, records + found.records
    return record_ranges


def settle_counts(plan: Plan[RepackConfig], stats: Stats) -> list[RecordRange]:
    """Enters each file in the counts. Returns the ranges of those that are whole."""
    record_ranges, total = list[RecordRange](), plan.result
    for number, own in itertools.groupby(sorted(stats), lambda key: key[0]):
        source = plan.inputs[number]
        try:
            chain = _chained(source, [(key[1], stats[key]) for key in own], plan)
        except InputError as error:
            total.reject(source.name, error.reject)
            continue
        total.inputs += 1
        for each in (each for each in chain if each.records):
            record_ranges.append(each._replace(first=total.records, split=source.split))
            total.records += each.records
        if not any(each.records for each in chain):
            total.warn("Some files hold no record.", source.name)
    return record_ranges
