"""Drawing each value of a feature, such as each slide or class, equally often.

A record is repeated or left out by chance, as its value's weight says. Values that lie in files of
their own are read as separate streams, so that every batch has its share of each.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from recordmill import storage
from recordmill.errors import RecordmillError, import_tensorflow, some_of
from recordmill.formats.files import map_inputs
from recordmill.reading.contents import Contents, payloads_of
from recordmill.reading.interleaving import RecordRange, interleaved, seeds_from, shuffled
from recordmill.reading.tensors import parser
from recordmill.schemas.description import Member
from recordmill.schemas.features import feature_values, parse_message

_MOST_STREAMS = 16
_MOST_VALUES = 1_000_000
_HASHES = 1 << 62
_BATCH_BYTES = 256 << 10


def _member(contents: Contents, name: str) -> Member:
    usable = {
        key: each
        for key, each in contents.members.items()
        if each.key
        and (each.feature.shape, each.feature.is_sequence) == ((), False)
        and (each.feature.stored == "int64_list" or each.feature.dtype in ("text", "bytes"))
    }
    if name not in usable:
        raise RecordmillError(
            f"balance='{name}': {contents.name} has no such feature of one text or whole number. "
            f"It has {some_of(list(usable), 12) or 'none'}. --keep_columns adds a table's columns."
        )
    return usable[name]


def _count_values(contents: Contents, member: Member, record_range: RecordRange) -> Counter[Any]:
    path = record_range.file.named.path
    payloads = payloads_of(path, contents.config, record_range.file.source)
    values = (feature_values(parse_message(each)[0][member.key]).tolist()[0] for each in payloads)
    if member.is_per_file:
        return Counter({next(values): record_range.records})
    counts = Counter[Any]()
    while some := list(itertools.islice(values, 1000)):
        counts.update(some)
        if len(counts) > _MOST_VALUES:
            raise RecordmillError(
                f"{path}: '{member.key}' has over {_MOST_VALUES:,} values, too many to "
                "balance. Name a class or a group."
            )
    return counts


def _resampler(
    member: Member, weights: Mapping[Any, float], at_once: int
) -> Callable[[Any, Any], Any]:
    tf, parse = import_tensorflow(), parser({"value": member})

    def as_number(values: Any) -> Any:
        if values.dtype == tf.string:
            return tf.strings.to_hash_bucket_fast(values, _HASHES)
        return tf.cast(values, tf.int64)

    is_text = member.feature.stored == "bytes_list"
    # A lookup table is a resource, which a checkpoint of the iterator cannot hold.
    numbers = as_number(tf.constant(list(weights), tf.string if is_text else tf.int64))
    order = tf.argsort(numbers)
    numbers = tf.gather(numbers, order)
    shares = tf.gather(tf.constant(list(weights.values()), tf.float64), order)

    def copies(seed: Any, place: Any, batch: Any) -> Any:
        own = tf.gather(shares, tf.searchsorted(numbers, as_number(parse(batch)["value"])))
        chances = tf.random.stateless_uniform(tf.shape(batch), [seed, place], dtype=tf.float64)
        # A rare record may come thousands of times, so its copies are made as they are asked for.
        rows = tf.repeat(tf.range(tf.size(batch)), tf.cast(own + chances, tf.int32))
        some_rows = tf.data.Dataset.from_tensor_slices(rows).batch(at_once)
        return some_rows.map(lambda some: tf.gather(batch, some)).unbatch()

    def resampled(payloads: Any, seed: Any) -> Any:
        return payloads.batch(at_once).enumerate().flat_map(lambda *each: copies(seed, *each))

    return resampled


def balancer(
    contents: Contents, name: str, files: Sequence[RecordRange], record_bytes: float, buffer: int
) -> Callable[[Any], Any]:
    """Returns a function from a seed to shuffled payloads without end."""
    tf, member = import_tensorflow(), _member(contents, name)
    count = functools.partial(_count_values, contents, member)
    counts = map_inputs(count, files, is_remote=storage.is_url(files[0].file.source))
    totals, holders = Counter[Any](), defaultdict(list)
    for at, own in enumerate(counts):
        totals.update(own)
        for value in own:
            holders[value].append(at)
    by_files = defaultdict(set)
    for value, numbers in holders.items():
        by_files[tuple(numbers)].add(value)
    if len(by_files) > _MOST_STREAMS:
        by_files = defaultdict(set, {tuple(range(len(files))): set(totals)})
    each_value, held = totals.total() / len(totals), buffer // len(by_files) + 1

    def stream(own_files: Sequence[int], values: set[Any], seed: Any) -> Any:
        present = {value for number in own_files for value in counts[number]}
        weights = {each: each_value / totals[each] * (each in values) for each in sorted(present)}
        some = [files[number] for number in own_files]
        resampled = _resampler(member, weights, int(_BATCH_BYTES / record_bytes) + 1)
        return seeds_from(seed).flat_map(
            lambda own: shuffled(interleaved(some, own, record_bytes, resampled), held, own + 1)
        )

    def payloads(seed: Any) -> Any:
        streams = [stream(*each, seed + at) for at, each in enumerate(by_files.items())]
        turns = [at for at, values in enumerate(by_files.values()) for _ in values]
        choices = tf.data.Dataset.from_tensor_slices(tf.constant(turns, tf.int64)).repeat()
        if len(streams) == 1:
            return streams[0]
        return tf.data.Dataset.choose_from_datasets(streams, shuffled(choices, len(turns), seed))

    return payloads
