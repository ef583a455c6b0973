"""Writing through Beam's own `WriteToTFRecord`."""

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.pvalue import PCollection
from apache_beam.transforms.window import TimestampedValue

from recordmill import storage
from recordmill.engine.chunks import Batch
from recordmill.engine.run import Run
from recordmill.engine.shards import Written
from recordmill.engine.sink import PREFIX, sink_folder
from recordmill.runners.sink_path import SinkPath
from recordmill.transforms.base import Transform

_SECONDS_BETWEEN_SYNCS = 1
_syncing: threading.Thread | None = None


@dataclass
class WriteBySink(Transform):
    """`Convert`'s output in, of which one series' records are written. Out, a sign of the end."""

    run: Run
    series: int

    def expand(self, converted: PCollection[Written | Batch]) -> PCollection[Written]:
        folder = sink_folder(self.run, self.series)
        is_gzip = self.run.destination.series[self.series].gzip
        # Any num_shards but 0 would send every payload through a GroupByKey.
        sink = beam.io.WriteToTFRecord(
            SinkPath(storage.join(folder, PREFIX)),
            num_shards=0,
            compression_type=CompressionTypes.GZIP if is_gzip else CompressionTypes.UNCOMPRESSED,
        )
        payloads = converted | "Payloads" >> beam.FlatMap(_payloads, self.series, folder)
        signals: PCollection[Written] = payloads | sink | beam.Map(_signal)
        return signals


def _signal(_: str) -> TimestampedValue[Written]:
    # The sink's own time lies past the end of the global window, where a runner may take an
    # element for late. Prism then drops the window's state, and crashes.
    return TimestampedValue(Written(), 0)


def _sync_all(folder: str) -> None:
    for file in storage.list_files(folder, recursive=True):
        # The sink may have renamed it. `check_sink_file` syncs again, and reports any error.
        with contextlib.suppress(OSError):
            storage.sync(file.path)


def _keep_syncing(folder: str) -> None:
    """Keeps the disk at work while the sink writes, so that little is left to sync at the end."""
    global _syncing
    if not storage.is_url(folder) and not (_syncing and _syncing.is_alive()):
        _syncing = threading.Timer(_SECONDS_BETWEEN_SYNCS, _sync_all, [folder])
        _syncing.daemon = True
        _syncing.start()


def _payloads(converted: Any, series: int, folder: str) -> Iterable[bytes]:
    if not isinstance(converted, Batch) or converted.series != series:
        return ()
    _keep_syncing(folder)
    return converted.frames.payloads()
