"""Writing records to staged files."""

import functools
import glob
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.datasets.events import Events
from recordmill.datasets.ledger import StagedFile
from recordmill.datasets.parts import Batch, Part, join_parts, write_parts
from recordmill.datasets.run import Run
from recordmill.transforms.base import Collection, Transform
from recordmill.transforms.stock_sink import WriteSeries

MakeBatches = Callable[[int, Any], Iterable[Batch | object]]
_REPORTS = "reports"


@dataclass
class WriteRecords(Transform):
    """`(order, unit)` pairs in. Out: a staged file for each shard of the destination, and reports.

    `make_batches(order, unit)` yields a unit's records, which go straight to disk, so no payload
    crosses a shuffle. With a fixed shard count, each file holds its units by ascending `order`,
    whatever the runner. With "auto", Beam's `WriteToTFRecord` picks the files and the order.
    Whatever it yields that is not a `Batch`, such as a reject, is a report.
    """

    run: Run
    make_batches: MakeBatches

    def expand(self, units: Collection) -> tuple[Collection, Collection]:
        automatic = any(series.shards == "auto" for series in self.run.destination.series)
        # Beam's sink finds its own files by a glob, and does not escape the folder's name.
        suits_the_sink = not glob.has_magic(self.run.staging)
        writer = _WriteAnyOrder if automatic and suits_the_sink else _WriteInOrder
        counted = functools.partial(_report_progress, self.make_batches, self.run.events)
        files, reports = units | writer(self.run, counted)
        return files, reports


def _report_progress(
    make_batches: MakeBatches, events: Events, order: int, unit: Any
) -> Iterator[Batch | object]:
    records, due = 0, time.monotonic()
    for batch in make_batches(order, unit):
        yield batch
        records += len(batch.frames.ends) if isinstance(batch, Batch) else 0
        if time.monotonic() > due:
            events.advance("Writing", records)
            records, due = 0, time.monotonic() + 0.2
    events.advance("Writing", records)


class _WriteInOrder(WriteRecords):
    def expand(self, units: Collection) -> Collection:
        run, make_batches = self.run, self.make_batches

        def write(order: int, unit: Any) -> Iterator[Any]:
            reports = []

            def batches() -> Iterator[Batch]:
                for each in make_batches(order, unit):
                    if isinstance(each, Batch):
                        yield each
                    else:
                        reports.append(beam.pvalue.TaggedOutput(_REPORTS, each))

            for part in write_parts(order, batches(), run):
                yield (part.series, part.shard), part
            yield from reports

        def name_every_shard(_: bytes) -> Iterator[tuple[tuple[int, int], Part | None]]:
            for number, series in enumerate(run.destination.series):
                yield from (((number, shard), None) for shard in range(series.file_count or 1))

        def join(target: tuple[int, int], parts: Iterable[Part | None]) -> StagedFile:
            series = run.destination.series[target[0]]
            name = series.file_name(target[1], series.file_count or 1)
            return join_parts(name, series.gzip, filter(None, parts), run)

        parts, reports = units | "Write parts" >> beam.FlatMapTuple(write).with_outputs(
            _REPORTS, main="parts"
        )
        # A shard without records must exist too, or a trainer that expands NAME@N fails.
        shards = units.pipeline | beam.Impulse() | "Name shards" >> beam.FlatMap(name_every_shard)
        grouped = (parts, shards) | beam.Flatten() | beam.GroupByKey()
        return grouped | "Join" >> beam.MapTuple(join), reports


class _WriteAnyOrder(WriteRecords):
    def expand(self, units: Collection) -> Collection:
        run, make_batches = self.run, self.make_batches

        def split_by_series(order: int, unit: Any) -> Iterator[Any]:
            for batch in make_batches(order, unit):
                if isinstance(batch, Batch):
                    yield beam.pvalue.TaggedOutput(str(batch.series), batch.frames)
                else:
                    yield batch

        tags = [str(number) for number in range(len(run.destination.series))]
        frames = units | "Make records" >> beam.FlatMapTuple(split_by_series).with_outputs(
            *tags, main=_REPORTS
        )
        files = [
            frames[tag] | f"Series {tag}" >> WriteSeries(run, series)
            for tag, series in zip(tags, run.destination.series, strict=True)
        ]
        return files | beam.Flatten(), frames[_REPORTS]
