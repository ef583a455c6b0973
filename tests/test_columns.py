"""Seeded properties of the code that handles rows by whole columns."""

import numpy as np
import pyarrow as pa
import pytest

from recordmill import keys
from recordmill.formats.columns.arrow import Pieces
from recordmill.formats.columns.digests import digest_pieces, digests_of
from recordmill.formats.columns.types import merged, type_of
from recordmill.formats.columns.values import rows_of_dicts
from recordmill.formats.tfrecord.by_column import frames_by_column
from recordmill.inputs.splits import assignment
from recordmill.jobs.build.encoding import Encoder
from recordmill.jobs.build.rows.features import Layout
from recordmill.schemas.example import Example
from tests.helpers import read_payloads

SEEDS = pytest.mark.parametrize("seed", range(4))


def random_record(rng):
    def size():
        return int(rng.choice([0, 1, 5, 130, 20_000], p=[0.2, 0.3, 0.3, 0.18, 0.02]))

    return {
        "whole": int(rng.integers(-(2**63), 2**63)) >> int(rng.integers(64)),
        "real": rng.normal(),
        "single": np.float32(rng.normal()),
        "text": "é" * size(),
        "words": ["x" * size() for _ in range(rng.integers(3))],
        "wholes": rng.integers(0, 2 ** rng.integers(1, 63), size()),
        "floats": rng.random(size(), np.float32),
        "grid": rng.integers(0, 9, (1 + size() % 7, rng.integers(1, 4)), np.uint16),
    }


@SEEDS
def test_columns_give_the_bytes_of_records_that_are_encoded_singly(seed, tmp_path):
    rng = np.random.default_rng(seed)
    records = [random_record(rng) for _ in range(60)]
    rows = rows_of_dicts(records)
    values = {each.name: each.values for each in Layout(type_of(rows, "")).features_of(rows)}
    (tmp_path / "shard").write_bytes(frames_by_column(values).data)
    payloads = read_payloads([tmp_path / "shard"], "")
    features = {name: each.feature for name, each in values.items()}
    assert payloads == list(Encoder(features, "", None).payloads(records))
    for payload, record in zip(payloads, records, strict=True):
        parsed = Example.FromString(payload).features.feature
        assert parsed["whole"].int64_list.value == [record["whole"]]
        assert list(parsed["wholes"].int64_list.value) == record["wholes"].tolist()


def random_json(rng):
    values = {
        "number": [0, 1, -0.0, 2.5, None][rng.integers(5)],
        "lists": [[1] * rng.integers(3) for _ in range(rng.integers(3))],
        "words": [["a", "", "ab", None][at] for at in rng.integers(0, 4, rng.integers(3))],
        "inner": {"text": "x" * rng.choice([1, 9, 200])},
    }
    return {
        name: value for name, value in values.items() if value is not None and rng.random() < 0.8
    }


def row_digests(records):
    rows = rows_of_dicts(records)
    digests = (each.keys for name, own in rows.columns.items() for each in digests_of(name, own))
    return sum(digests, np.zeros(len(records), np.uint64)).tolist()


@SEEDS
def test_a_digest_depends_on_its_row_alone(seed):
    rng = np.random.default_rng(seed)
    records = [random_json(rng) for _ in range(150)]
    digests = row_digests(records)
    assert digests == [row_digests([record])[0] for record in records]
    assert len(set(digests)) == len(set(map(repr, records)))


def test_every_bit_of_a_value_counts():
    items = [bytes(size) for size in range(140)]
    for size in (16, 128, 129):
        bits = [1 << bit for bit in range(size * 8)]
        items += [(one | other).to_bytes(size) for one in bits for other in bits[63::64]]
    assert len(set(digest_pieces(Pieces.of_list(items)).tolist())) == len(set(items))


@SEEDS
def test_types_are_those_of_all_rows_however_they_are_batched(seed):
    rng = np.random.default_rng(seed)
    records = [random_json(rng) for _ in range(40)]
    types = type_of(rows_of_dicts(records[:1]), "")
    for record in records[1:]:
        types = merged(types, type_of(rows_of_dicts([record]), ""))

    def encoded(types, some):
        stored = Layout(types).features_of(rows_of_dicts(some))
        return bytes(frames_by_column({each.name: each.values for each in stored}).data)

    assert types.parts["number"].type == pa.float64()
    whole = encoded(type_of(rows_of_dicts(records), ""), records)
    assert b"".join(encoded(types, [record]) for record in records) == whole


@SEEDS
def test_keys_are_ordered_and_paired_as_by_plain_means(seed, monkeypatch):
    monkeypatch.setattr(keys, "_BLOCK", 7)
    rng = np.random.default_rng(seed)
    mine, others = (
        keys.scrambled(rng.integers(0, 20, count)) ^ rng.integers(0, 3, count, np.uint64)
        for count in (200, 150)
    )
    assert keys.order_of(mine).tolist() == mine.argsort(kind="stable").tolist()
    left = list(others.tolist())
    for key, place in zip(mine.tolist(), keys.pair_up(mine, others).tolist(), strict=True):
        assert place == (left.index(key) if key in left else keys.NOWHERE)
        if place != keys.NOWHERE:
            left[place] = None
    listed = mine.tolist()
    expected = {at: listed.index(key) for at, key in enumerate(listed) if listed.index(key) < at}
    assert dict(zip(*(each.tolist() for each in keys.repeats_in(mine)), strict=True)) == expected


@SEEDS
def test_groups_in_bulk_fill_what_each_class_lacks(seed):
    rng = np.random.default_rng(seed)
    sizes, labels = rng.integers(1, 4, 3000), rng.integers(0, 3, 3000)
    placed, shares = rng.integers(0, 100, (3, 3)), [0.7, 0.1, 0.2]
    np.add.at(placed, (assignment.in_bulk(sizes, labels, placed.copy(), shares), labels), sizes)
    assert np.abs(placed - np.outer(shares, placed.sum(axis=0))).max() <= 3
