"""Writing through Beam's own `WriteToTFRecord`."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.pvalue import PCollection
from apache_beam.transforms.window import TimestampedValue

from recordmill.engine.books import Tally
from recordmill.engine.run import Run
from recordmill.engine.runners.sink_path import SinkPath
from recordmill.engine.spans import sizes_by_first_frame
from recordmill.engine.units import Unit
from recordmill.formats import storage
from recordmill.formats.storage import FileInfo
from recordmill.formats.tfrecord.framing import Frames
from recordmill.transforms.base import Tallies, Transform

_PREFIX = "shard"
_EMPTY_GZIP_BYTES = 20
_SECONDS_BETWEEN_SYNCS = 1
_syncing: threading.Thread | None = None


@dataclass
class WriteSeries(Transform):
    """One series' frames in. Out, empty tallies that tell when the sink has finished."""

    run: Run
    number: int

    def expand(self, frames: PCollection[Frames]) -> Tallies:
        folder, gzip = _folder(self.run, self.number), self.run.destination.series[self.number].gzip
        # Any num_shards but 0 would send every payload through a GroupByKey.
        sink = beam.io.WriteToTFRecord(
            SinkPath(storage.join(folder, _PREFIX)),
            num_shards=0,
            compression_type=CompressionTypes.GZIP if gzip else CompressionTypes.UNCOMPRESSED,
        )
        signals: Tallies = (
            frames | "Payloads" >> beam.FlatMap(_payloads, folder) | sink | beam.Map(_signal)
        )
        return signals


def _folder(run: Run, series: int) -> str:
    return storage.join(run.staging, f"{run.id}-series{series}")


def _signal(_: str) -> TimestampedValue[Tally]:
    # The sink's own time lies past the end of the global window, where a runner may take an
    # element for late. Prism then drops the window's state, and crashes.
    return TimestampedValue(Tally(), 0)


def _sync_all(folder: str) -> None:
    for file in storage.list_files(folder, recursive=True):
        # The sink may have renamed it. The audit syncs again, and reports any error.
        with contextlib.suppress(OSError):
            storage.sync(file.path)


def _payloads(frames: Frames, folder: str) -> Iterator[bytes]:
    """Keeps the disk at work while the sink writes, so that little is left to sync at the end."""
    global _syncing
    if not storage.is_url(folder) and not (_syncing and _syncing.is_alive()):
        _syncing = threading.Timer(_SECONDS_BETWEEN_SYNCS, _sync_all, [folder])
        _syncing.daemon = True
        _syncing.start()
    return frames.payloads()


def sink_files(folder: str) -> list[FileInfo]:
    """Returns the files of the sink's last attempt.

    The names that the sink emits will not do: when its last step is retried, it leaves out those
    already renamed. And a restarted job leaves the files of any other shard count beside its own.
    """
    files = [
        file
        for file in storage.list_files(folder)
        if storage.split(file.path)[1].startswith(f"{_PREFIX}-")
    ]
    if not files:
        return []
    by_count = defaultdict(list)
    for file in files:
        by_count[int(file.path.rpartition("-of-")[2])].append(file)

    # Times come last, since on some disks each node stamps its files by its own clock.
    def rank(count: int) -> tuple[bool, int]:
        return len(by_count[count]) == count, max(file.modified_ns for file in by_count[count])

    return sorted(by_count[max(by_count, key=rank)])


def files_to_audit(tallies: Iterable[Tally], run: Run) -> Iterator[Unit]:
    """Gives final names to the sink's files, but for its empty ones."""
    run.put("sizes", sizes_by_first_frame(tallies))
    for number, series in enumerate(run.destination.series):
        written = sink_files(_folder(run, number))
        files = [file.path for file in written if file.size > _EMPTY_GZIP_BYTES * series.gzip]
        for shard, file in enumerate(files):
            yield Unit(series=number, part=(file, series.file_name(shard, len(files))))
