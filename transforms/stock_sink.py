"""Writing one series through Beam's own `WriteToTFRecord`."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider, StaticValueProvider
from apache_beam.transforms.combiners import Count

from recordmill import storage
from recordmill.datasets.layout import Series
from recordmill.datasets.ledger import StagedFile
from recordmill.datasets.parts import audit_file
from recordmill.datasets.run import Run
from recordmill.schemas.manifest import OutputFile
from recordmill.tfrecord.framing import Frames
from recordmill.transforms.base import Collection, Transform
from recordmill.transforms.gather import Gather

_PREFIX = "shard"
_SECONDS_BETWEEN_SYNCS = 1
_syncing: threading.Thread | None = None


class _SinkPrefix(StaticValueProvider):
    """A path that makes Beam's file systems usable in whichever process the sink asks for it.

    Workers that Beam starts on the submitting machine get no options, and its S3 client insists
    on having some.
    """

    def __init__(self, path: str) -> None:
        self.value_type, self.value = str, path

    def get(self) -> Any:
        if FileSystems._pipeline_options is None and not RuntimeValueProvider.runtime_options:
            FileSystems.set_options(PipelineOptions([]))
        return self.value


@dataclass
class WriteSeries(Transform):
    """Batches of frames in; staged files out, as many as the runner made bundles."""

    run: Run
    series: Series

    def expand(self, frames: Collection) -> Collection:
        series, folder = self.series, self.run.new_staging_path()
        compression = CompressionTypes.GZIP if series.gzip else CompressionTypes.UNCOMPRESSED
        # Any num_shards but 0 would send every payload through a GroupByKey.
        sink = beam.io.WriteToTFRecord(
            _SinkPrefix(storage.join(folder, _PREFIX)),
            num_shards=0,
            compression_type=compression,
        )
        return (
            frames
            | "Payloads" >> beam.FlatMap(_payloads, folder)
            | sink
            | "Wait" >> Count.Globally()
            | "List" >> beam.FlatMap(lambda _: sink_files(folder))
            | "Spread" >> beam.Reshuffle()
            | "Audit" >> beam.Map(lambda path: (path, audit_file(path, series.gzip)))
            | Gather()
            | "Number" >> beam.FlatMap(_number_files, series)
        )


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


def sink_files(folder: str) -> list[str]:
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
    count = max(files, key=lambda file: file.modified_ns).path.rpartition("-of-")[2]
    return [file.path for file in files if file.path.endswith(f"-of-{count}")]


def _number_files(files: Iterable[tuple[str, OutputFile]], series: Series) -> Iterator[StagedFile]:
    """Gives final names to the sink's files. Empty ones are dropped, unless there is no other."""
    ordered = sorted(files, key=lambda entry: entry[0])
    kept = [entry for entry in ordered if entry[1].records] or ordered[:1]
    for shard, (path, file) in enumerate(kept):
        name = series.file_name(shard, len(kept))
        yield StagedFile(path, file.model_copy(update={"name": name}))
