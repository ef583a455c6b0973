"""How often each record is drawn in an epoch, for `load` and `Sampler` alike."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import RecordmillError, some_of
from recordmill.formats.files import map_inputs
from recordmill.reading.choice.table import Column, Table
from recordmill.reading.choice.where import cell_matches, listed
from recordmill.reading.contents import Contents, RecordFile
from recordmill.schemas.description import Member
from recordmill.schemas.features import feature_values, parse_message

Weights = Mapping[Any, float] | Sequence[float] | NDArray[Any]
_MOST_VALUES = 1_000_000


class Draws(NamedTuple):
    """The copies of all records add up to their number, so an epoch keeps its length."""

    codes: NDArray[Any]
    """Of each record's value."""
    copies: NDArray[np.float64]
    """By code, how often each of its records comes on average."""

    @classmethod
    def of(cls, codes: NDArray[Any], weights: NDArray[np.float64]) -> "Draws":
        """`weights` are those of a record, by its code."""
        total = np.bincount(codes, minlength=len(weights)) @ weights
        if not (np.isfinite(weights).all() and weights.min() >= 0 and total > 0):
            raise ValueError("weights must be numbers from 0, and not all 0")
        return cls(codes, weights * (len(codes) / total))


def _single_features(contents: Contents) -> dict[str, Member]:
    return {
        name: each
        for name, each in contents.members.items()
        if each.key
        and (each.feature.shape, each.feature.is_sequence) == ((), False)
        and (each.feature.stored == "int64_list" or each.feature.dtype in ("text", "bytes"))
    }


def _feature_column(contents: Contents, member: Member, file: RecordFile, records: int) -> Column:
    def value_of(payload: bytes) -> Any:
        value = feature_values(parse_message(payload)[0][member.key]).tolist()[0]
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    values = map(value_of, file.payloads(contents.config))
    if member.is_per_file and records:
        return Column(np.zeros(records, np.uint8), [next(values)])
    column = Column.of(values)
    if len(column.values) > _MOST_VALUES:
        raise RecordmillError(
            f"{file.path}: '{member.key}' has over {_MOST_VALUES:,} values, too many to balance. "
            "Name a class or a group."
        )
    return column


def _column(contents: Contents, name: str) -> Column:
    """A feature comes first, since it may differ among the records of one input."""
    features = _single_features(contents)
    if name in features:
        read = functools.partial(_feature_column, contents, features[name])
        files = zip(contents.files, (each.records for each in contents.counts), strict=True)
        is_remote = storage.is_url(contents.files[0].path)
        return Column.joined(map_inputs(lambda each: read(*each), files, is_remote=is_remote))
    table = Table(contents)
    heading = table.heading(name)
    column = table.column(heading) if heading else None
    if column and set(column.present()) - {"", None}:
        return column
    filled = [each for each in table.headings if set(table.column(each).present()) - {"", None}]
    raise RecordmillError(
        f"balance='{name}': {contents.name} has no such column, or feature of one text or whole "
        f"number. It has {some_of(list(dict.fromkeys([*features, *filled])), 20) or 'none'}."
    )


def _shares(column: Column, weights: Mapping[Any, float], name: str) -> NDArray[np.float64]:
    shares = np.ones(len(column.values))
    for wanted, weight in weights.items():
        own = [at for at, value in enumerate(column.values) if cell_matches(value, wanted)]
        if not own:
            held = listed(column.present())
            raise RecordmillError(f"weights: {name} has no value {wanted!r}. It has {held}.")
        shares[own] = weight
    return shares


def draws_for(
    contents: Contents | None,
    picked: NDArray[Any] | None,
    records: int,
    balance: str | None,
    weights: Weights | None,
) -> Draws | None:
    """`picked` are the numbers that `where` chose, and `records` how many can be drawn."""
    if weights is not None and isinstance(weights, Mapping) != bool(balance):
        raise ValueError("weights must be by value with balance, and one for each record without")
    if not balance:
        if weights is None:
            return None
        values, codes = np.unique(np.asarray(weights, np.float64), return_inverse=True)
        if codes.shape != (records,):
            raise ValueError(f"there are {codes.size:,} weights for {records:,} records")
        return Draws.of(codes.astype(np.min_scalar_type(len(values))), values)
    if contents is None:
        raise ValueError("balance needs a RecordReader. Give other data a weight for each record")
    column = _column(contents, balance)
    column = column if picked is None else column.at(picked)
    counts = np.bincount(column.codes, minlength=len(column.values))
    shares = _shares(column, weights if isinstance(weights, Mapping) else {}, balance)
    return Draws.of(column.codes, np.where(counts > 0, shares / np.maximum(counts, 1), 0))
