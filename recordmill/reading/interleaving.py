"""Stretches of files as one stream of payloads, in TensorFlow's own ops."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from recordmill.errors import import_tensorflow
from recordmill.reading.contents import Contents

_OPEN_FILES = 32
_BUFFER_BYTES = 256 << 10
# Handing a smaller record from thread to thread costs more than reading it.
_LEAST_THREADED_BYTES = 4096
# TensorFlow's own values, so that the order is the one that `Dataset.random` gives by default.
_WITHOUT_A_GLOBAL_SEED = 87654321
_SEEDS = 2**31 - 1


class Stretch(NamedTuple):
    path: str
    compression: str
    first: int
    records: int


def share_of(total: int, worker: int, workers: int) -> range:
    return range(total * worker // workers, total * (worker + 1) // workers)


def stretches(contents: Contents, share: range) -> Iterator[Stretch]:
    """Yields where the records of these numbers lie."""
    start = 0
    for file, (records, is_gzip) in zip(contents.files, contents.counts, strict=True):
        own = range(max(start, share.start), min(start + records, share.stop))
        if own:
            yield Stretch(file.path, "GZIP" * is_gzip, own.start - start, len(own))
        start += records


def _columns(some: Sequence[Stretch]) -> Any:
    tf = import_tensorflow()
    columns = zip(zip(*some, strict=True), (tf.string, tf.string, tf.int64, tf.int64), strict=True)
    return tf.data.Dataset.from_tensor_slices(tuple(tf.constant(*each) for each in columns))


def _reader(some: Sequence[Stretch]) -> Callable[..., Any]:
    tf, skips = import_tensorflow(), any(each.first for each in some)

    def read(path: Any, compression: Any, first: Any, records: Any) -> Any:
        payloads = tf.data.TFRecordDataset(path, compression, _BUFFER_BYTES)
        return (payloads.skip(first) if skips else payloads).take(records)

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


def in_order(some: Sequence[Stretch]) -> Any:
    return _columns(some).flat_map(_reader(some))


def interleaved(
    some: Sequence[Stretch],
    seed: Any,
    record_bytes: float,
    then: Callable[[Any, Any], Any] = lambda payloads, _: payloads,
) -> Any:
    """The files come in a random order. `then` gets each one's payloads, and a seed for it."""
    tf, read = import_tensorflow(), _reader(some)
    return tf.data.Dataset.zip(
        shuffled(_columns(some), len(some), seed), seeds_from(seed)
    ).interleave(
        lambda stretch, own_seed: then(read(*stretch), own_seed),
        cycle_length=min(len(some), _OPEN_FILES),
        num_parallel_calls=tf.data.AUTOTUNE if record_bytes > _LEAST_THREADED_BYTES else None,
        deterministic=True if record_bytes > _LEAST_THREADED_BYTES else None,
    )
