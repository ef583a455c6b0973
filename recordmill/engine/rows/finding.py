"""The first two steps: cutting each container into ranges, and listing each range's rows."""

import contextlib
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.engine.result import Result
from recordmill.engine.run import LISTED, Handoff, Run
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, UsageError
from recordmill.inputs.rows.facts import JoinedRows
from recordmill.inputs.rows.listing import RowRange, list_ranges
from recordmill.inputs.rows.reading import opened, read_rows, reading_of
from recordmill.inputs.rows.samples import RowSamples
from recordmill.schemas.rows import RowsConfig

OPENING, LISTING = "Opening", "Listing"
RANGES = Handoff[tuple[list[RowRange], Result]]("ranges")
"""With the notes and the digests that their containers gave."""
SAMPLES = Handoff[RowSamples | None]("samples")

_BYTES_PER_TASK = 8 << 20
_BYTES_PER_FILE = 50_000


def container_tasks(_: Iterable[Result], run: Run) -> Iterator[Task[None]]:
    containers = run.load(LISTED.whole).inputs
    run.events.expect(OPENING, len(containers), "files")
    for some in runs_of(containers, lambda each: each.size + _BYTES_PER_FILE, _BYTES_PER_TASK):
        yield Task(some, size=len(some))


def find_ranges(task: Task[None], run: Run, result: Result) -> None:
    for each in task.inputs:
        run.events.working_on(each.path)
        with result.attempt(each), opened(each, reading_of(run.listing.config)) as container:
            result.stats[each.name] = [RowRange(each, part) for part in container.ranges()]
            result.notes += container.notes
        result.read_digests(each)


def _samples(ranges: Sequence[RowRange], config: RowsConfig) -> RowSamples | None:
    for container, part in ranges if config.samples else ():
        with contextlib.closing(read_rows(container, part, reading_of(config))) as batches:
            for rows in batches:
                names = JoinedRows(container, rows, config, None).own_names
                if names is None:
                    raise UsageError("--samples joins by name, so give the rows a --name_column.")
                return RowSamples.read(config, names)
    return None


def listing_tasks(results: Iterable[Result], run: Run) -> Iterator[Task[list[RowRange]]]:
    """A container that cannot be read fails the run, since nothing tells how many rows it has."""
    found = Result.total(results)
    if found.rejects:
        message = "Not all files' rows can be read. Nothing was written."
        raise RecordmillError(message, sorted(found.rejects), code="bad_input")
    ranges = [each for own in found.stats.values() for each in own]
    run.save(RANGES, (ranges, Result(notes=found.notes, digests=found.digests)))
    run.save(SAMPLES, _samples(ranges, run.listing.config))
    run.events.expect(LISTING, len(ranges), "ranges")
    counts = Counter(each.container.name for each in ranges)

    def cost(each: RowRange) -> int:
        is_a_part = counts[each.container.name] > 1
        return _BYTES_PER_TASK if is_a_part else each.container.size + _BYTES_PER_FILE

    for some in runs_of(ranges, cost, _BYTES_PER_TASK):
        yield Task(part=some, size=len(some))


def list_rows(task: Task[list[RowRange]], run: Run, result: Result) -> None:
    run.events.working_on(task.part[0].container.path)
    path = storage.join(run.handoffs, f"{uuid.uuid4().hex}.parquet")
    samples = run.load_once(SAMPLES)
    result.stats[task.order] = list_ranges(task.part, run.listing.config, samples, path)
