"""Ranges of records as one stream of payloads, in TensorFlow's own ops."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from recordmill.errors import import_tensorflow
from recordmill.reading.contents import Contents
from recordmill.reading.guards import FileGuard, assert_readable
from recordmill.reading.stored import StoredFile

_OPEN_FILES = 32
_BUFFER_BYTES = 256 << 10
# Handing a smaller record from thread to thread costs more than reading it.
_LEAST_THREADED_BYTES = 4096
# TensorFlow's own values, so that the order is the one that `Dataset.random` gives by default.
_WITHOUT_A_GLOBAL_SEED = 87654321
_SEEDS = 2**31 - 1


class RecordRange(NamedTuple):
    file: StoredFile
    compression: str
    first: int
    records: int
    start: int
    """The number of its first record, counted through all files."""
    ends_early: bool = True


Then = Callable[[Any, Any, Any], Any]
"""From a range's payloads, its `start` and a seed, to other payloads."""


def share_of(total: int, worker: int, workers: int) -> range:
    return range(total * worker // workers, total * (worker + 1) // workers)


def record_ranges(contents: Contents, share: range) -> Iterator[RecordRange]:
    """Yields where the records of these numbers lie."""
    start = 0
    for file, (records, is_gzip) in zip(contents.files, contents.counts, strict=True):
        own = range(max(start, share.start), min(start + records, share.stop))
        if own:
            compression, first = "GZIP" if is_gzip else "", own.start - start
            ends_early = own.stop < start + records
            yield RecordRange(file.stored, compression, first, len(own), own.start, ends_early)
        start += records


def _places(some: Sequence[RecordRange]) -> Any:
    """A checkpoint keeps these. If they were paths, it would not outlive a move of the folder."""
    return import_tensorflow().data.Dataset.range(len(some))


def _payloads_of(path: Any, compression: Any) -> Any:
    """`tf.data.TFRecordDataset` would leave the path in a checkpoint."""
    tf = import_tensorflow()
    variant = tf.raw_ops.TFRecordDataset(
        filenames=path, compression_type=compression, buffer_size=_BUFFER_BYTES
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string))


def _reader(some: Sequence[RecordRange]) -> Callable[[Any], Any]:
    """Returns a function from a place in `some` to that range's payloads."""
    tf, skips = import_tensorflow(), any(each.first for each in some)
    guards = [FileGuard.of(each.file) for each in some]

    def read(place: Any) -> Any:
        # One table for each: TensorFlow's optimiser crashes on a count that comes from `unstack`.
        def text(values: Iterable[str]) -> Any:
            return tf.gather(tf.constant(list(map(os.fsencode, values))), place)

        def number(values: Iterable[int]) -> Any:
            return tf.gather(tf.constant(list(values), tf.int64), place)

        is_readable = assert_readable(
            text(guard.pattern for guard in guards),
            number(guard.matches for guard in guards),
            text(guard.message for guard in guards),
        )
        with tf.control_dependencies([is_readable]):
            path = text(each.file.source for each in some)
        compression = text(each.compression for each in some)
        payloads = _payloads_of(path, compression)
        if skips:
            payloads = payloads.skip(number(each.first for each in some))
        # Each step costs a small record a tenth of its time.
        if any(each.ends_early for each in some):
            payloads = payloads.take(number(each.records for each in some))
        return payloads

    return read


def shuffled(dataset: Any, buffer: int, seed: Any) -> Any:
    """Within a function, `Dataset.shuffle` makes a resource that no checkpoint can hold."""
    tf, specs = import_tensorflow(), dataset.element_spec
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer,
        seed=seed,
        seed2=1,
        output_types=[each.dtype for each in tf.nest.flatten(specs)],
        output_shapes=[each.shape for each in tf.nest.flatten(specs)],
    )
    return tf.data.experimental.from_variant(variant, specs)


def seeds_from(seed: Any) -> Any:
    """`Dataset.random` fails on a tensor once the user has set TensorFlow's global seed to 0."""
    tf = import_tensorflow()
    variant = tf.raw_ops.RandomDataset(
        seed=seed, seed2=2, output_types=[tf.int64], output_shapes=[()]
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.int64))


def seeds_for_each_pass(seed: int) -> Any:
    """Each iterator gets others. `Dataset.random` would mix TensorFlow's global seed into them."""
    tf = import_tensorflow()
    variant = tf.raw_ops.RandomDatasetV2(
        seed=_WITHOUT_A_GLOBAL_SEED,
        seed2=seed % _SEEDS,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        output_types=[tf.int64],
        output_shapes=[()],
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.int64))


def _seeded_reader(some: Sequence[RecordRange], then: Then | None) -> Callable[[Any, Any], Any]:
    tf, read = import_tensorflow(), _reader(some)

    def seeded(place: Any, seed: Any) -> Any:
        if then is None:
            return read(place)
        return then(
            read(place), tf.gather(tf.constant([e.start for e in some], tf.int64), place), seed
        )

    return seeded


def in_order(some: Sequence[RecordRange], then: Then | None = None) -> Any:
    read = _seeded_reader(some, then)
    return _places(some).flat_map(lambda place: read(place, place))


def interleaved(
    some: Sequence[RecordRange],
    seed: Any,
    record_bytes: float,
    then: Then | None = None,
) -> Any:
    """The files come in a random order."""
    tf = import_tensorflow()
    return tf.data.Dataset.zip(
        shuffled(_places(some), len(some), seed), seeds_from(seed)
    ).interleave(
        _seeded_reader(some, then),
        cycle_length=min(len(some), _OPEN_FILES),
        num_parallel_calls=tf.data.AUTOTUNE if record_bytes > _LEAST_THREADED_BYTES else None,
        deterministic=True if record_bytes > _LEAST_THREADED_BYTES else None,
    )
