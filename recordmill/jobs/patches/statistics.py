"""What the manifest says of the patches as they are stored: their channels, and their classes."""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.chunks import Batch
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Bucket, MixedShard, keyed_batches, reused_records
from recordmill.engine.sorted_chunks import KeyedFrames
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.tfrecord.framing import FOOTER, HEADER, Bytes
from recordmill.jobs.patches.choosing import scrambled
from recordmill.jobs.patches.moments import PIECE_VALUES, Moments
from recordmill.jobs.patches.records import Layout
from recordmill.schemas.manifest import Row
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import is_training

SAMPLED_VALUES = 1 << 22
SAMPLED_VOXELS = 1 << 20
_PERCENTILES = (0.5, 1, 5, 25, 50, 75, 95, 99, 99.5)
_MOST_CLASSES = 1000
_OTHERS = "all but 0"
_SEEN = "seen "
_PRIME = 65521


class Context(NamedTuple):
    layout: Layout
    sampled_share: float
    """Of the training voxels, for the percentiles."""


def _collapsed(counts: Counter[Any]) -> Counter[Any]:
    """Instances are too many to list."""
    if len(counts) <= _MOST_CLASSES and _OTHERS not in counts:
        return counts
    return Counter({0: counts[0], _OTHERS: counts.total() - counts[0]})


class Watcher:
    """Sees each record of a series that is published, once, in no promised order."""

    def __init__(self, plan: Plan[PatchesConfig], series: int) -> None:
        self._layout, self._share = plan.context
        self._is_training = is_training(plan.destination.series[series].stem)
        self._has_mask_channels = plan.config.overlaps == "channels"
        self._moments = Moments(self._layout.features["image"].shape[-1])
        self._waiting: list[list[NDArray[Any]]] = []
        self._classes, self._sample = Counter[Any](), bytearray()
        self._voxels = self._waiting_voxels = 0

    def watch(self, batch: KeyedFrames) -> None:
        for key, frame in batch.items():
            self._add(key, frame[HEADER.size : -FOOTER.size])

    def _add(self, key: int, payload: Bytes) -> None:
        image, *mask = self._layout.arrays(payload)
        image = abs(image) if image.dtype.kind == "c" else image
        self._waiting.append([image, *mask])
        self._waiting_voxels += len(image)
        # The key rounds up or down by chance, so that small patches have their share too.
        count = int(len(image) * self._share + key % _PRIME / _PRIME)
        if self._is_training and count:
            places = scrambled(np.arange(count), key) % np.uint64(len(image))
            self._sample += (image if self._share >= 1 else image[places]).tobytes()
        if self._waiting_voxels >= PIECE_VALUES:
            self._count()

    def _count(self) -> None:
        columns = zip(*self._waiting, strict=True)
        image, *masks = (each[0] if len(each) == 1 else np.concatenate(each) for each in columns)
        self._voxels += len(image)
        self._waiting, self._waiting_voxels = [], 0
        if self._is_training:
            with np.errstate(over="ignore", invalid="ignore"):
                self._moments.add(np.ascontiguousarray(image.T))
        if self._has_mask_channels:
            # The class of a channel is its number from 1.
            self._classes.update(dict(enumerate(np.count_nonzero(masks[0], axis=0).tolist(), 1)))
            self._classes[0] += len(image) - int(np.count_nonzero(masks[0].any(axis=1)))
            return
        for mask in (each.ravel() for each in masks):
            # By runs, of which a mask has few.
            starts = np.flatnonzero(np.append(True, mask[1:] != mask[:-1]))
            values, which = np.unique(mask[starts], return_inverse=True)
            counts = np.bincount(which, np.diff(starts, append=len(mask))).astype(np.int64)
            self._classes.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            self._classes = _collapsed(self._classes)

    def enter(self, task: Task, result: Result) -> None:
        """Adds what it has seen to the stats, from which `seen` takes it."""
        if self._waiting:
            self._count()
        sample = base64.b64encode(self._sample).decode()
        found = self._voxels, self._moments.rows.tolist(), sample, list(self._classes.items())
        result.stats[f"{_SEEN}{task.series} {task.key}"] = task.series, found


def seen(total: Result) -> Iterator[tuple[int, Any]]:
    """Yields each watcher's series, and what it found."""
    return (value for key, value in total.stats.items() if key.startswith(_SEEN))


def read_and_watch(task: Task[Bucket], run: Run, result: Result) -> Iterator[Batch]:
    """Yields a bucket's records, and takes their statistics."""
    watcher = Watcher(run.plan, task.series)
    for shard, batch in keyed_batches(task, run):
        watcher.watch(batch)
        yield Batch(task.series, shard, batch.frames)
    watcher.enter(task, result)


def watch_kept_shard(task: Task[MixedShard], run: Run, result: Result) -> None:
    watcher = Watcher(run.plan, task.series)
    try:
        for batch in reused_records(task, run):
            watcher.watch(batch)
    except InputError as error:
        raise RecordmillError(
            f"{error.reject.path}, a shard of the last version: {error.reject.reason} Nothing was "
            "written. Run again with --compact, which converts its inputs again.",
            code="damaged_output",
        ) from error
    watcher.enter(task, result)


def _rounded(value: float, digits: int = 9) -> float | str:
    """The last digits depend on the order of the sums, and so on the runner."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else "none"


def channel_rows(results: Iterable[Any], names: Sequence[str], dtype: Any) -> Iterator[Row]:
    moments, sample, voxels = Moments(len(names)), bytearray(), 0
    for own_voxels, rows, own_sample, _ in results:
        moments.merge(np.array(rows))
        sample += base64.b64decode(own_sample)
        voxels += own_voxels
    sampled = np.frombuffer(sample, np.zeros(0, dtype).real.dtype).reshape(-1, len(names))
    for at, (count, mean, squares, least, most) in enumerate(moments.rows.T.tolist()):
        finite = sampled[np.isfinite(sampled[:, at]), at].astype(np.float64)
        found = (
            np.percentile(finite, _PERCENTILES) if len(finite) else [math.nan] * len(_PERCENTILES)
        )
        row: Row = {"channel": at} | ({"name": names[at]} if any(names) else {})
        row["mean"] = _rounded(mean if count else math.nan)
        row["std"] = _rounded(math.sqrt(squares / count) if count else math.nan)
        row["min"], row["max"] = _rounded(least, 17), _rounded(most, 17)
        row |= {
            f"p{rank:g}": _rounded(each) for rank, each in zip(_PERCENTILES, found, strict=True)
        }
        yield row | ({"not finite": voxels - int(count)} if moments.rows[0].min() < voxels else {})


def class_counts(results: Iterable[tuple[str, Any]]) -> Counter[tuple[Any, str]]:
    """From each result and its split, returns the voxels by class and split."""
    by_split: dict[str, Counter[Any]] = {}
    for split, (*_, classes) in results:
        by_split.setdefault(split, Counter()).update(dict(map(tuple, classes)))
    if _OTHERS in _collapsed(sum(by_split.values(), Counter[Any]())):
        by_split = {
            split: _collapsed(Counter({_OTHERS: 0, **own})) for split, own in by_split.items()
        }
    return Counter(
        {(label, split): count for split, own in by_split.items() for label, count in own.items()}
    )
