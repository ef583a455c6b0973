"""From tasks to records, and from records to shards."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection, TaggedOutput

from recordmill.engine.chunks import Batch
from recordmill.engine.convert import MakeBatches, convert_to_chunks
from recordmill.engine.result import Result, input_counts
from recordmill.engine.run import Run
from recordmill.engine.shards import Written, finish_shard, plan_shards
from recordmill.engine.sink import contents_of, convert_for_the_sink
from recordmill.engine.task import Task
from recordmill.transforms.base import Results, RunFn, Tasks, Transform, count
from recordmill.transforms.stock_sink import WriteBySink
from recordmill.transforms.tasks import Distribute, ForEachTask

_RESULTS = "results"


class _Convert(RunFn):
    def process(self, task: Task) -> Iterator[Any]:
        run, result, written = self.run, Result(task.order), Written()
        with self.working():
            if task.is_empty:
                pass
            elif task.series in run.sink_series:
                yield from _counted(convert_for_the_sink(self.work, task, run, result))
                written = Written(in_the_sink=contents_of(result))
            else:
                convert_to_chunks(self.work, task, run, result)
                written, result.chunks = Written(result.chunks), []
        for chunk in written.chunks:
            size = chunk.inflated.size if chunk.is_gzip else chunk.stored.size
            count(records=chunk.records, bytes=size)
        count(**input_counts(result))
        self.advance(task)
        yield written
        yield TaggedOutput(_RESULTS, result)


def _counted(batches: Iterable[Batch]) -> Iterator[Batch]:
    records = size = 0
    for batch in batches:
        records += len(batch.frames.ends)
        size += len(batch.frames.data)
        yield batch
    count(records=records, bytes=size)


@dataclass
class Convert(Transform):
    """Tasks in. Out, their results, and apart from those their chunks, for `WriteShards`.

    Records go straight to disk, so none crosses a shuffle. Where Beam's sink is to write them, they
    flow on to it in batches instead.
    """

    run: Run
    batches: MakeBatches
    stage: str = ""

    def expand(self, tasks: Tasks) -> tuple[Results, PCollection[Written | Batch]]:
        convert = beam.ParDo(_Convert(self.run, self.batches, self.stage))
        convert.with_output_types(Any, **{_RESULTS: Result})
        chunks, results = tasks | "Work" >> convert.with_outputs(_RESULTS, main="chunks")
        return results, chunks


def _unless_a_batch(converted: Any) -> Iterator[Written]:
    if isinstance(converted, Written):
        yield converted


@dataclass
class WriteShards(Transform):
    """Chunks in. Out, results with the staged shards, and where each chunk lies in them.

    Each shard holds its tasks' chunks in their order, whatever the runner. With `--shards auto`,
    Beam's `WriteToTFRecord` picks the files and the order.
    """

    run: Run

    def expand(self, converted: PCollection[Written | Batch]) -> Results:
        run = self.run
        written = converted | "Chunks" >> beam.FlatMap(_unless_a_batch)
        if run.sink_series:
            signals = [
                converted | f"Series {series}" >> WriteBySink(run, series)
                for series in run.sink_series
            ]
            written = (written, *signals) | "Finished" >> beam.Flatten()
        shards: Results = written | Distribute(run, plan_shards) | ForEachTask(run, finish_shard)
        return shards
