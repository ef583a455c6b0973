"""Packed lists and tables behave as plain ones, whether they are short or long."""

import pickle
import random

import pytest

from recordmill import packed
from recordmill.packed import Packed, PackedTable
from tests.cases import CASES, comparable, make_inputs
from tests.helpers import published


@pytest.mark.parametrize("seed", range(10))
def test_as_a_list_and_a_dict(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(packed, "MOST_UNPACKED", chance.choice([0, 30, 10**6]))
    monkeypatch.setattr(packed, "_BLOCK_ITEMS", chance.choice([1, 7]))
    # So that many names share a hash.
    monkeypatch.setattr(packed, "hash", lambda name: int(name) % 40, raising=False)
    items, table, plain = Packed(), PackedTable(), {}
    for _ in range(40):
        new = [(str(len(plain) + at), [chance.random()]) for at in range(chance.randrange(12))]
        plain |= new
        if chance.random() < 0.5:
            items.extend(pickle.loads(pickle.dumps(Packed(new))))
            table.extend(PackedTable(new))
        else:
            for name, value in new:
                items.append((name, value))
                table.add(name, value)
        if chance.random() < 0.2:
            items, table = pickle.loads(pickle.dumps((items, table)))
        name, at = str(chance.randrange(len(plain) + 5)), chance.randrange(len(plain) + 1)
        assert table.get(name) == plain.get(name)
        assert (name in table) == (name in plain)
        assert items[at:] == list(plain.items())[at:]
    assert list(items) == list(table.items()) == list(plain.items())
    assert items[-1] == list(plain.items())[-1]


def test_any_order_unpacks_each_block_a_few_times(monkeypatch):
    table, unpacked, unpack = PackedTable((str(at), at) for at in range(70_000)), [], packed.unpack
    monkeypatch.setattr(packed, "unpack", lambda data: unpacked.append(1) or unpack(data))
    order = random.Random(0).sample(range(70_000), 70_000)
    assert [table[str(at)] for at in order] == order
    assert len(unpacked) < 4 * 70_000 / 64


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    make_inputs(folder := tmp_path_factory.mktemp("packed") / "in", is_small=True)
    return folder


@pytest.mark.parametrize("case", [case for case in CASES if "auto" not in case])
def test_a_job_gives_the_same_when_its_tables_are_packed(case, inputs, cli, monkeypatch):
    cli(*CASES[case](inputs, "plain"))
    monkeypatch.setattr(packed, "MOST_UNPACKED", 0)
    monkeypatch.setattr(packed, "_BLOCK_ITEMS", 1)
    monkeypatch.setattr(packed, "_RECENT_BLOCKS", 1)
    monkeypatch.setattr("recordmill.transforms.tasks._MOST_ENTRIES_SENT", 0)
    cli(*CASES[case](inputs, "packed"), "--direct_num_workers=1")
    assert comparable(case, published("packed")) == comparable(case, published("plain"))
