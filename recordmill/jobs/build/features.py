"""Describing records, and inferring a dataset's features from those of a few inputs."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import length_hint
from typing import Any, NamedTuple, cast

from recordmill.errors import InputError, RecordmillError, some_of
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes
from recordmill.jobs.build.values import Unfit, as_value
from recordmill.schemas.description import (
    SHAPE_SUFFIX,
    STRINGS,
    Feature,
    Features,
    Shape,
    merged_shape,
)
from recordmill.schemas.features import decode_features

_ENTRY_BYTES = 12
_WHAT_FITS = (
    "Yield dicts of bytes, text, numbers, lists, NumPy arrays and EncodedImage, or Examples. "
    "Make other things text or numbers, flatten nested dicts, and pad ragged lists."
)


class Seen(NamedTuple):
    """One feature of one record."""

    dtype: str
    shape: Shape
    is_sequence: bool = False
    is_plain: bool = False


Described = dict[str, Seen]


def payload_of(record: Any) -> bytes | None:
    """Returns the bytes of a ready-made message."""
    if hasattr(record, "SerializeToString"):
        return cast(bytes, record.SerializeToString(deterministic=True))
    return bytes(record) if isinstance(record, Bytes) else None


def _seen_in_message(value: Any) -> Seen:
    steps = value if isinstance(value, list) else [value]
    # A feature without values may have no kind either.
    dtypes = [each.dtype.name for each in steps if each.size or each.dtype != object] or [""]
    shape = functools.reduce(merged_shape, [each.shape for each in steps] or [(None,)])
    return Seen(dtypes[0].replace("object", "bytes"), shape, isinstance(value, list))


def describe(record: Any, path: str) -> Described:
    """Raises InputError for what is no record."""
    described = {}
    payload = payload_of(record)
    if payload is not None:
        try:
            return {name: _seen_in_message(each) for name, each in decode_features(payload).items()}
        except ValueError as error:
            raise InputError(path, f"the converter gave bytes, but {error}.", _WHAT_FITS) from error
    if not isinstance(record, Mapping) or not record:
        kind = "an empty dict" if isinstance(record, Mapping) else f"a {type(record).__name__}"
        raise InputError(path, f"the converter gave {kind} for a record.", _WHAT_FITS)
    for name, given in record.items():
        try:
            if not isinstance(name, str) or not name:
                raise Unfit("is no name for a feature")
            value = as_value(given)
        except Unfit as error:
            raise InputError(path, f"the converter's {name!r} {error}.", _WHAT_FITS) from error
        described[name] = Seen(value.dtype, value.array.shape, False, value.is_plain)
    return described


def disagreement(record: Any, number: int, features: Features, path: str) -> InputError:
    """Shows both sides, for the features in which they differ."""
    seen = describe(record, path)
    if not all(each.dtype for each in seen.values()):
        seen = {
            name: each._replace(dtype=each.dtype or getattr(features.get(name), "dtype", "bytes"))
            for name, each in seen.items()
        }
    found = {name: Feature.of(*each[:3]) for name, each in seen.items()}

    def agrees(name: str) -> bool:
        if name not in found or name not in features:
            return False
        ours, theirs = features[name], found[name]
        is_alike = (ours.dtype, ours.is_sequence) == (theirs.dtype, theirs.is_sequence)
        if seen[name].is_plain:
            is_alike = as_value(record[name]).as_dtype(ours.dtype) is not None
        return is_alike and ours.admits(theirs.shape)

    names = [name for name in features | found if not agrees(name)] or list(features)
    has, wants = (
        some_of([f"{name}={side[name]}" if name in side else f"no {name}" for name in names], 12)
        for side in (found, features)
    )
    reason = f"its record {number:,} has {has}, where the dataset has {wants}."
    for name in names:
        if name in seen and name in features and seen[name].is_plain:
            dtype = features[name].dtype
            if dtype.startswith("float") and as_value(record[name]).as_dtype(dtype) is None:
                reason += f" As {dtype}, its {name} would not be exact."
    return InputError(
        path,
        reason,
        "Give all records the same names, types and axes, as with astype, or np.zeros((0, 4)) for "
        "an empty list of rows. To declare others, use --features.",
    )


def _commonest(inputs: Iterable[Sequence[Any]]) -> Any:
    """Each input has one vote, however many records it has. The first wins a tie."""
    votes: dict[Any, float] = defaultdict(float)
    for choices in inputs:
        for choice, count in Counter(choices).items():
            votes[choice] += count / len(choices)
    return max(votes, key=votes.__getitem__, default=None)


def _inferred(inputs: list[list[Seen]]) -> Feature:
    everything = [each for seen in inputs for each in seen]
    dtype = _commonest([each.dtype for each in seen if each.dtype] for seen in inputs) or "int64"
    if dtype == "int64" and all(each.is_plain for each in everything if each.dtype == dtype):
        # Such as a score that happens to be 0 in most records.
        wider = (each.dtype for each in everything if each.dtype in ("float64", "uint64"))
        dtype = next(wider, dtype)
    ranks = [{len(each.shape or ()) for each in seen} for seen in inputs]
    (rank, count), *_ = Counter(min(each) for each in ranks).most_common()
    is_fixed = count >= max(len(ranks) - 1, len(ranks) // 2 + 1) and max(map(len, ranks)) == 1
    is_sequence = _commonest([each.is_sequence for each in seen] for seen in inputs)
    # A sample cannot show that a length is fixed. The manifest gets what all records had.
    return Feature.of(dtype, (None,) * rank if is_fixed else None, is_sequence)


def infer(inputs: Sequence[Sequence[Described]]) -> Features:
    """Takes what most of the inputs have, so that an odd one is the reject and not the rule."""
    names = _commonest([frozenset(record) for record in records] for records in inputs)
    alike = [[record for record in records if record.keys() == names] for records in inputs]
    alike = list(filter(None, alike))
    return {
        name: _inferred([[record[name] for record in records] for records in alike])
        for name in alike[0][0]
    }


def check_names(features: Features) -> None:
    for name, feature in features.items():
        if feature.has_shape_key and name + SHAPE_SUFFIX in features:
            raise RecordmillError(
                f"The records have a feature {name}{SHAPE_SUFFIX}, and that is where the shape of "
                f"{name} is stored. Leave it out, or rename it."
            )


def record_bytes(record: Any) -> int:
    """About what a record takes in a file."""
    payload = payload_of(record)
    if payload is not None:
        return len(payload) + OVERHEAD
    size = OVERHEAD
    for name, value in record.items():
        dtype, array, _ = as_value(value)
        items = (getattr(each, "data", each) for each in array.flat)
        size += len(name) + _ENTRY_BYTES
        size += sum(map(length_hint, items)) if dtype in STRINGS else array.nbytes
    return size
