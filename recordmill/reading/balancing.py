"""Leaving out and repeating records within TensorFlow's graph, as their weights say.

Values that lie in files of their own are read as separate streams, so that every batch has its
share of each.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import import_tensorflow
from recordmill.reading.choice.weights import Draws
from recordmill.reading.interleaving import RecordRange, Then, interleaved, seeds_from, shuffled

_MOST_STREAMS = 16
_BATCH_BYTES = 256 << 10


def over_all_records(draws: Draws | None, picked: NDArray[Any] | None, total: int) -> Draws | None:
    """Adds the records that `where` leaves out, which are never drawn."""
    if picked is None:
        return draws
    draws = draws or Draws(np.zeros(1, np.uint8), np.ones(1))
    codes = np.full(total, len(draws.copies), np.min_scalar_type(len(draws.copies)))
    codes[picked] = draws.codes
    return Draws(codes, np.append(draws.copies, 0))


def _as_tensor(codes: NDArray[Any]) -> Any:
    return import_tensorflow().constant(codes if codes.itemsize == 1 else codes.astype(np.int32))


def _resampler(codes: Any, copies: NDArray[Any], record_bytes: float) -> Then:
    """Where a record's copies are no whole number, chance decides."""
    tf, at_once = import_tensorflow(), int(_BATCH_BYTES / record_bytes) + 1
    by_code = tf.constant(copies, tf.float64)

    def copied(start: Any, seed: Any, place: Any, batch: Any) -> Any:
        numbers = start + place * at_once + tf.range(tf.size(batch, tf.int64))
        own = tf.gather(by_code, tf.cast(tf.gather(codes, numbers), tf.int32))
        chances = tf.random.stateless_uniform(tf.shape(batch), [seed, place], dtype=tf.float64)
        # A rare record may come thousands of times, so its copies are made as they are asked for.
        rows = tf.repeat(tf.range(tf.size(batch)), tf.cast(own + chances, tf.int32))
        some_rows = tf.data.Dataset.from_tensor_slices(rows).batch(at_once)
        return some_rows.map(lambda some: tf.gather(batch, some)).unbatch()

    def resampled(payloads: Any, start: Any, seed: Any) -> Any:
        batches = payloads.batch(at_once).enumerate()
        return batches.flat_map(lambda *each: copied(start, seed, *each))

    return resampled


def picker(draws: Draws, record_bytes: float) -> Then:
    """For copies that are all 0 or 1."""
    return _resampler(_as_tensor(draws.codes), draws.copies, record_bytes)


def _streams(draws: Draws, files: Sequence[RecordRange]) -> dict[tuple[int, ...], list[int]]:
    """Returns the codes of each stream, by its files."""
    holders = defaultdict(list)
    for at, file in enumerate(files):
        codes = np.unique(draws.codes[file.start : file.start + file.records])
        for code in codes[draws.copies[codes] > 0].tolist():
            holders[code].append(at)
    by_files = defaultdict(list)
    for code, numbers in holders.items():
        by_files[tuple(numbers)].append(code)
    shares = (np.bincount(draws.codes, minlength=len(draws.copies)) * draws.copies)[list(holders)]
    if len(by_files) > _MOST_STREAMS or not np.allclose(shares, shares[0]):
        return {tuple(sorted({at for each in by_files for at in each})): list(holders)}
    return by_files


def balancer(
    draws: Draws, files: Sequence[RecordRange], record_bytes: float, buffer: int
) -> Callable[[Any], Any]:
    """Returns a function from a seed to shuffled payloads without end."""
    tf, codes, by_files = import_tensorflow(), _as_tensor(draws.codes), _streams(draws, files)
    held = buffer // len(by_files) + 1

    def stream(own_files: Sequence[int], own_codes: list[int], seed: Any) -> Any:
        copies = np.zeros_like(draws.copies)
        copies[own_codes] = draws.copies[own_codes]
        some, resampled = [files[at] for at in own_files], _resampler(codes, copies, record_bytes)
        return seeds_from(seed).flat_map(
            lambda own: shuffled(interleaved(some, own, record_bytes, resampled), held, own + 1)
        )

    def payloads(seed: Any) -> Any:
        streams = [stream(*each, seed + at) for at, each in enumerate(by_files.items())]
        if len(streams) == 1:
            return streams[0]
        turns = [at for at, own_codes in enumerate(by_files.values()) for _ in own_codes]
        choices = tf.data.Dataset.from_tensor_slices(tf.constant(turns, tf.int64)).repeat()
        return tf.data.Dataset.choose_from_datasets(streams, shuffled(choices, len(turns), seed))

    return payloads
