"""Any dataset as a `tf.data.Dataset` of dicts."""

import itertools
import numbers
import os
from collections.abc import Iterable
from typing import Any

from recordmill.cores import usable_cores
from recordmill.errors import RecordmillError, check_arguments, import_tensorflow
from recordmill.reading.balancing import balancer, over_all_records, picker
from recordmill.reading.choice.features import feature_names, needed_features
from recordmill.reading.choice.table import Table
from recordmill.reading.choice.weights import Weights, draws_for
from recordmill.reading.choice.where import Where, picked_numbers
from recordmill.reading.conflicts import refuse_conflicts
from recordmill.reading.contents import Contents
from recordmill.reading.guards import CheckpointGuard
from recordmill.reading.interleaving import (
    in_order,
    interleaved,
    record_ranges,
    seeds_for_each_pass,
    share_of,
    shuffled,
)
from recordmill.reading.splits import is_held_out, is_named_train, wanted_splits
from recordmill.reading.stored import common_version
from recordmill.reading.tensors import TENSORFLOWS_FORMATS, parser, parses_batches
from recordmill.reading.workers import Epoch
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.description import Members, Varying, is_fixed
from recordmill.schemas.reading import HeedsManifests

# More would only delay the first batch and swell a checkpoint.
_MOST_SHUFFLED = 100_000
_SAMPLED_RECORDS = 8
_PARSED_BYTES = 256 << 10
_MOST_PARSED = 512
_BATCHES_AHEAD = 2


def _check_members(where: str, members: Members, batch_size: int | None) -> None:
    for name, each in members.items():
        if each.image and (odd := set(each.image.formats).difference(TENSORFLOWS_FORMATS)):
            raise RecordmillError(
                f"{where}: '{name}' holds {min(odd)} files, which TensorFlow cannot decode. Write "
                "the dataset without --keep_bytes, or read it with RecordReader."
            )
        is_one_image = each.image and each.feature.shape == ()
        shape = each.image.shape if each.image and is_one_image else each.feature.shape
        if batch_size and not is_fixed(shape) and not each.feature.is_sequence:
            remedy = "Pass varying='padded' or varying='ragged'."
            if each.image and is_one_image:
                has_channels = shape and shape[2]
                work = "crop, resize or pad them" if has_channels else "pick channels that all have"
                remedy = f"Leave out batch_size, and {work}. Or pass varying='padded' or 'ragged'."
            raise RecordmillError(
                f"{where}: '{name}' has the shape {shape}, which varies, so its records cannot be "
                f"stacked. {remedy}"
            )


def _record_bytes(contents: Contents, total: int) -> float:
    """The size of a gzip file says too little."""
    sample = list(map(len, itertools.islice(contents.payloads(), _SAMPLED_RECORDS)))
    return max(sum(each.size for each in contents.files) / total, sum(sample) / len(sample))


def _with_padded_steps(record: dict[str, Any]) -> dict[str, Any]:
    ragged = import_tensorflow().RaggedTensor
    return {name: e.to_tensor() if isinstance(e, ragged) else e for name, e in record.items()}


def _batch(records: Any, size: int, varying: Varying | None) -> Any:
    if varying == "ragged":
        return records.ragged_batch(size)
    if varying == "padded":
        return records.map(_with_padded_steps).padded_batch(size)
    return records.batch(size)


def _batched(records: Any, own_epoch: Epoch, varying: Varying | None = None) -> Any:
    size = own_epoch.batch_size
    if not own_epoch.holds_one_back:
        return _batch(records, size, varying)
    tf = import_tensorflow()
    return records.enumerate().group_by_window(
        key_func=lambda number, _: tf.cast(number == own_epoch.records - 1, tf.int64),
        reduce_func=lambda _, some: _batch(some.map(lambda _, record: record), size, varying),
        window_size=size,
    )


def _parsed(
    payloads: Any,
    members: Members,
    batches: Epoch | None,
    varying: Varying | None,
    record_bytes: float,
) -> Any:
    parse = parser(members)
    # Within an epoch's own dataset, AUTOTUNE would start from one again at each epoch.
    parallel = {"num_parallel_calls": usable_cores() + 1, "deterministic": True}
    at_once = min(int(_PARSED_BYTES // record_bytes), _MOST_PARSED)
    if parses_batches(members) and batches:
        return _batched(payloads, batches).map(parse, **parallel)
    if parses_batches(members) and at_once > 1:
        return payloads.batch(at_once).map(parse, **parallel).unbatch()
    records = payloads.map(parse, **parallel)
    # Here, and not after the epochs: a checkpoint cannot follow a buffer past the last one's end.
    return _batched(records, batches, varying).prefetch(_BATCHES_AHEAD) if batches else records


def _is_for_evaluation(contents: Contents, shuffle: bool) -> bool:
    if all(map(is_held_out, contents.splits)):
        return True
    return not shuffle and not all(map(is_named_train, contents.splits))


def load(
    path: PathLike | Iterable[PathLike],
    split: str | None = None,
    *,
    version: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    folds: Iterable[int] | int | None = None,
    where: Where | None = None,
    features: Iterable[str] | str | None = None,
    batch_size: int | None = None,
    varying: Varying | None = None,
    epochs: int | None = 1,
    balance: str | None = None,
    weights: Weights | None = None,
    worker_index: int = 0,
    worker_count: int = 1,
    equal_steps: bool = True,
    shuffle_mb: float = 256,
    check_manifest: bool = True,
) -> Any:
    """Returns a `tf.data.Dataset` of dicts, in a new order for each epoch and each pass over it.

        batches = recordmill.load("cells", "train", seed=1, batch_size=32)

    Keys and values are those of `RecordReader(decode="schema")`. Records that no manifest describes
    are read once, here, to find their features. A dataset with several splits needs `split`, which
    may be "all", or `folds`. With `epochs=None` it has no end.

    Values whose shapes vary, such as boxes, are batched as `varying` says: "padded" with zeros or
    empty text at their ends, or "ragged".

    It stays with the dataset's current version, or with `version`, through any update, and its
    attribute `version` says which that is.

    `where` and `features` pick records and features, as in `RecordReader`.

    `balance` names a feature or a column of the version's table, such as "slide", "class" or
    "group", whose values are then drawn equally often, or as often as `weights` says, such as
    {"rare": 2}. Without `balance`, `weights` has a number for each record.

    Workers that pass their own `worker_index` get disjoint shares, and take the same number of
    steps. Where a step is one record and the shares are uneven, that takes a repeated record, which
    is refused in evaluation; `equal_steps=False` gives each worker just its share. `shuffle_mb`
    bounds the records that are held for shuffling.
    """
    tf = import_tensorflow()
    check_arguments(
        {
            "worker_index must be from 0 to worker_count - 1": 0 <= worker_index < worker_count,
            "seed must be a whole number from 0": isinstance(seed, numbers.Integral) and seed >= 0,
            "shuffle_mb must be positive. shuffle=False turns shuffling off": shuffle_mb > 0,
            "batch_size must be at least 1": batch_size is None or batch_size >= 1,
            "varying must be 'padded' or 'ragged'": varying in (None, "padded", "ragged"),
            "epochs must be at least 1, or None for no end": epochs is None or epochs >= 1,
            "balance needs shuffle": shuffle or not balance,
            "weights need shuffle": shuffle or weights is None,
        }
    )
    named = [path] if isinstance(path, str | os.PathLike) else list(path)
    contents = Contents.of(
        [str(absolute_path(each)) for each in named],
        HeedsManifests(check_manifest=check_manifest),
        wanted_splits(split, folds),
        version,
    )
    if split is None and folds is None:
        contents.require_one_split()
    refuse_conflicts(contents)
    members, wanted = contents.members, feature_names(features)
    if wanted:
        described = {name: each.feature for name, each in members.items()}
        members = {
            name: members[name] for name in needed_features(wanted, described, contents.name)
        }
    _check_members(contents.name, members, None if varying else batch_size)
    stored_total = sum(each.records for each in contents.counts)
    picked = picked_numbers(where, Table(contents)) if where else None
    total = stored_total if picked is None else len(picked)
    if total < worker_count:
        raise RecordmillError(
            f"{contents.name}: {worker_count:,} workers cannot share {total:,} records."
        )
    share = share_of(total, worker_index, worker_count)
    record_bytes = _record_bytes(contents, stored_total)
    if equal_steps:
        own_epoch = Epoch.of(len(share), total, worker_count, batch_size or 1)
    else:
        own_epoch = Epoch.of(len(share), len(share), 1, batch_size or 1)
    draws = draws_for(contents, picked, total, balance, weights)
    needs_repeats = equal_steps and own_epoch.batch_size == 1 and total % worker_count != 0
    if needs_repeats and not draws and _is_for_evaluation(contents, shuffle):
        raise RecordmillError(
            f"{contents.name}: {worker_count:,} workers cannot take equally many of {total:,} "
            "records one at a time, and an evaluation must count each once. Give a batch_size of "
            "2 or more, or equal_steps=False if the workers do not wait for each other."
        )
    served = own_epoch.steps if own_epoch.repeats_one else len(share)
    buffer = max(min(int(shuffle_mb * 10**6 / record_bytes), len(share), _MOST_SHUFFLED), 1)
    span = share if picked is None else range(int(picked[share[0]]), int(picked[share[-1]]) + 1)
    own = list(record_ranges(contents, range(stored_total) if draws else span))
    all_draws = over_all_records(draws, picked, stored_total)
    balanced = picking = None
    if all_draws and draws:
        balanced = balancer(all_draws, own, record_bytes, buffer)
    elif all_draws:
        own = [e for e in own if not all_draws.codes[e.start : e.start + e.records].all()]
        picking = picker(all_draws, record_bytes)

    def filled_up(payloads: Any) -> Any:
        return payloads.repeat(2).take(served) if own_epoch.repeats_one else payloads

    stored = [each.stored for each in contents.files]
    guard = CheckpointGuard(stored, picked)

    def guarded_epoch(own_seed: Any, stamp: Any) -> Any:
        with tf.control_dependencies([guard.assert_fits(stamp)]):
            checked_seed = tf.identity(own_seed)
        return epoch(checked_seed)

    def epoch(own_seed: Any) -> Any:
        if balanced:
            payloads = balanced(own_seed).shard(worker_count, worker_index).take(served)
        elif shuffle:
            mixed = filled_up(interleaved(own, own_seed, record_bytes, picking))
            payloads = shuffled(mixed, buffer, own_seed + 1)
        else:
            payloads = filled_up(in_order(own, picking))
        return _parsed(payloads, members, own_epoch if batch_size else None, varying, record_bytes)

    # A checkpoint forgets the chance of any step that has ended. This one outlasts each epoch.
    seeds = seeds_for_each_pass(int(seed) * int(worker_count) + int(worker_index) + 1)
    # Nothing here needs AutoGraph, which would take seconds to rewrite it.
    unconverted = tf.autograph.experimental.do_not_convert(guarded_epoch)
    records = guard.stamped(seeds.take(epochs or -1)).flat_map(unconverted)
    if wanted:
        records = records.map(lambda record: {name: record[name] for name in wanted})
    count = own_epoch.steps * epochs if epochs else tf.data.INFINITE_CARDINALITY
    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    # A strategy would share out by file, which fails where there are fewer files than workers.
    policy = policies.OFF if worker_count > 1 else policies.DATA
    options.experimental_distribute.auto_shard_policy = policy
    if batch_size:
        # Tuning is a fifth of a small record's cost, and its thread may take a second to end.
        options.autotune.enabled = False
    records = records.apply(tf.data.experimental.assert_cardinality(count))
    records = records.with_options(options)
    records.version = common_version(stored)
    return records
