"""Writing records to staged files."""

import functools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam

from recordmill.engine import joining, mixing, shares, sizing
from recordmill.engine.audit import audit_file
from recordmill.engine.books import Tally
from recordmill.engine.converting import copy_or_convert, part_in_place
from recordmill.engine.entries import Part
from recordmill.engine.joining import begin_join, fill_stretch, join_parts
from recordmill.engine.parts import Batch, MakeBatches, write_parts
from recordmill.engine.resume import resumable
from recordmill.engine.run import Run
from recordmill.engine.spans import Spans
from recordmill.engine.units import Unit
from recordmill.formats.tfrecord.framing import Frames
from recordmill.schemas.config import MAX_SHARDS
from recordmill.transforms.base import RunFn, Tallies, Transform, Units, count
from recordmill.transforms.spreading import spread
from recordmill.transforms.steps import Deal, ForEachUnit
from recordmill.transforms.stock_sink import WriteSeries, files_to_audit

_TALLIES, _STRETCHES = "tallies", "stretches"
_SECONDS_BETWEEN_EVENTS = 0.2

# A series, a shard, and the number of its shards.
_File = tuple[int, int, int]


class _Convert(RunFn):
    def batches(self, unit: Unit, tally: Tally, spans: Spans) -> Iterator[Batch]:
        records, size, due = 0, 0, time.monotonic()
        batches = copy_or_convert(self.work, unit, self.run, tally)
        if self.run.sizes_shards:
            batches = sizing.in_small_parts(batches, self.run.plan.destination.series)
        for batch in batches:
            spans.add(batch)
            yield batch
            records, size = records + len(batch.frames.ends), size + len(batch.frames.data)
            if time.monotonic() > due:
                self._written(records, size)
                records, size, due = 0, 0, time.monotonic() + _SECONDS_BETWEEN_EVENTS
        self._written(records, size)

    def _written(self, records: int, size: int) -> None:
        count(records=records, bytes=size)
        self.run.events.advance("Writing", records)


class _ConvertToParts(_Convert):
    def _write(self, unit: Unit, run: Run, tally: Tally) -> None:
        tally.parts = write_parts(unit, self.batches(unit, tally, spans := Spans()), run)
        spans.enter_in_parts(tally)

    def process(self, unit: Unit) -> Iterator[Any]:
        with self.tallying(unit) as tally:
            if not part_in_place(unit, self.run, tally):
                resumable(self._write)(unit, self.run, tally)
        if tally.is_resumed:
            self.run.events.advance("Writing", sum(part.records for part in tally.parts))
        for part in tally.parts:
            series = self.run.plan.destination.series[part.series]
            yield (part.series, 0 if series.size else part.shard, series.file_count or 1), part
        yield beam.pvalue.TaggedOutput(_TALLIES, replace(tally, parts=[]))


class _ConvertToFrames(_Convert):
    def process(self, unit: Unit) -> Iterator[Any]:
        with self.tallying(unit) as tally:
            for batch in self.batches(unit, tally, spans := Spans()):
                yield beam.pvalue.TaggedOutput(str(batch.series), batch.frames)
            spans.enter_by_content(tally)
        yield tally


class _FillShards(RunFn):
    def process(self, group: tuple[_File, Iterable[Part]]) -> Iterator[tuple[_File, Part]]:
        with self.working():
            shards = self.work(group[1], self.run.plan.destination.series[number := group[0][0]])
        for shard, parts in enumerate(shards):
            yield from (((number, shard, len(shards)), part) for part in parts)


class _Join(RunFn):
    def process(self, group: tuple[_File, Iterable[Part]]) -> Iterator[Any]:
        (number, shard, shards), parts, stretches = group[0], list(group[1]), list[Unit]()
        is_large = sum(part.stored.size for part in parts) > 2 * joining.STRETCH_BYTES
        with self.working():
            series = self.run.plan.destination.series[number]
            file = series.file_name(shard, shards), series.gzip, parts, self.run
            if is_large and self.run.joins_in_parallel:
                tally, stretches = begin_join(*file)
            else:
                tally = self.work(*file)
        yield tally
        for at, unit in enumerate(stretches):
            key = (number * (MAX_SHARDS + 1) + shard) << 32 | at
            yield beam.pvalue.TaggedOutput(_STRETCHES, (key, unit))


@dataclass
class WriteRecords(Transform):
    """Units in; out, their tallies and the staged files.

    The records of `batches` go straight to disk, so no payload crosses a shuffle. With a fixed
    shard count, each file holds its units in their order, whatever the runner. With "auto", Beam's
    `WriteToTFRecord` picks the files and the order.
    """

    run: Run
    batches: MakeBatches
    stage: str = ""

    def expand(self, units: Units) -> Tallies:
        both = self._by_the_sink(units) if self.run.uses_the_sink else self._in_order(units)
        tallies: Tallies = both | beam.Flatten()
        return tallies

    def _in_order(self, units: Units) -> Any:
        convert = beam.ParDo(_ConvertToParts(self.run, self.batches, self.stage))
        convert.with_output_types(tuple[_File, Part], **{_TALLIES: Tally})
        parts, tallies = units | "Convert" >> convert.with_outputs(_TALLIES, main="parts")
        if self.run.sizes_shards:
            fill = beam.ParDo(_FillShards(self.run, sizing.fill_shards))
            parts = parts | "By series" >> beam.GroupByKey() | "Fill shards" >> fill
        join = beam.ParDo(_Join(self.run, join_parts))
        join.with_output_types(Tally, **{_STRETCHES: tuple[int, Unit]})
        files, stretches = parts | beam.GroupByKey() | join.with_outputs(_STRETCHES, main=_TALLIES)
        if not self.run.joins_in_parallel:
            return tallies, files
        return (
            tallies,
            files,
            spread(stretches, self.run) | "Fill" >> ForEachUnit(self.run, fill_stretch),
        )

    def _by_the_sink(self, units: Units) -> Any:
        tags = list(map(str, range(len(self.run.destination.series))))
        convert = beam.ParDo(_ConvertToFrames(self.run, self.batches, self.stage))
        convert.with_output_types(Tally, **dict.fromkeys(tags, Frames))
        tallies, *frames = units | "Convert" >> convert.with_outputs(*tags, main=_TALLIES)
        signals = [
            each | f"Series {number}" >> WriteSeries(self.run, number)
            for number, each in enumerate(frames)
        ]
        files = (tallies, *signals) | "Finished" >> beam.Flatten() | Deal(self.run, files_to_audit)
        return tallies, files | "Audit" >> ForEachUnit(self.run, audit_file)


class MixRecords(WriteRecords):
    """As `WriteRecords`, but each series' records are shuffled across its inputs."""

    def expand(self, units: Units) -> Tallies:
        spill = resumable(functools.partial(mixing.spill, self.batches), "spill")
        spilled = units | "Spill" >> ForEachUnit(self.run, spill, self.stage)
        written = spilled | Deal(self.run, mixing.buckets) | WriteRecords(self.run, mixing.mix)
        tallies: Tallies = (spilled, written) | beam.Flatten()
        return tallies


@dataclass
class MixShares(Transform):
    """As `MixRecords`, for inputs that are cut in shares. `PlanUnits` needs `prepare_shares`."""

    run: Run
    cut: shares.Cut
    watch: shares.Watch
    stage: str = ""

    def expand(self, units: Units) -> Tallies:
        scatter = functools.partial(shares.scatter, self.cut, self.watch)
        scattered = units | "Scatter" >> ForEachUnit(self.run, scatter, self.stage)
        is_settled: Any = shares.is_settled
        buckets, others = scattered | Deal(self.run, shares.gather) | beam.Partition(is_settled, 2)
        mixed = buckets | WriteRecords(self.run, functools.partial(shares.mix_watched, self.watch))
        settled = others | "Settle" >> ForEachUnit(self.run, shares.settle)
        tallies: Tallies = (mixed, settled) | beam.Flatten()
        return tallies
