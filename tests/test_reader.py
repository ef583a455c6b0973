import gzip
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from recordmill import RecordmillError, RecordReader
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.reading import access
from tests.helpers import (
    coordinates_command,
    flip,
    random_payloads,
    read_coordinates,
    read_payloads,
    run_process,
    write_records,
)


@pytest.fixture
def payloads(tmp_path):
    """Of a folder of plain, gzip and empty files."""
    everything = []
    for number in range(12):
        some = random_payloads(number % 6 * 20, 9000, seed=number)
        write_records(tmp_path / f"d/{number:02}.tfrecords", some, "GZIP" if number % 2 else None)
        everything += some
    return everything


def test_pythons_index_rules(payloads, tmp_path):
    reader, count = RecordReader(tmp_path / "d"), len(payloads)
    assert len(reader) == count
    assert list(reader) == payloads
    assert [reader[n] for n in np.arange(-count, count, 7)] == (payloads * 2)[::7]
    assert reader[500:3:-9] == payloads[500:3:-9]
    assert reader.read([5, -1, 5, 0]) == [payloads[n] for n in (5, -1, 5, 0)]
    for number in (count, -count - 1):
        with pytest.raises(IndexError):
            reader[number]
    with pytest.raises(TypeError):
        reader[1.0]


def test_threads_share_a_bounded_number_of_files(payloads, tmp_path):
    reader, before = RecordReader(tmp_path / "d", max_open_files=3), psutil.Process().num_fds()
    order = np.random.default_rng(0).integers(0, len(payloads), 2000)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reader.__getitem__, order)) == [payloads[n] for n in order]
    assert psutil.Process().num_fds() <= before + 3 + 8
    reader.close()
    assert psutil.Process().num_fds() <= before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pickles_and_forks(payloads, tmp_path):
    reader = RecordReader(tmp_path / "d")
    assert reader[:] == payloads
    copy = pickle.loads(pickle.dumps(reader))
    assert (copy[:], repr(copy)) == (payloads, repr(reader))
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=lambda: sys.exit(reader[:] != payloads)) for _ in range(3)]
    for child in children:
        child.start()
    assert reader[:] == payloads
    for child in children:
        child.join()
        assert child.exitcode == 0


def test_reading_imports_neither_beam_nor_tensorflow(payloads, tmp_path):
    code = (
        "import sys, recordmill.tfrecord2idx; recordmill.RecordReader(sys.argv[1])[0];"
        "print({'apache_beam', 'tensorflow'} & set(sys.modules))"
    )
    assert run_process("-c", code, tmp_path / "d", command=[sys.executable]).stdout == "set()\n"


def test_our_gzip_inflates_one_block_per_read(cli, tmp_path, monkeypatch):
    cli(*coordinates_command(tmp_path, "--per_partition=10000", "--shards=2"))
    files = sorted((tmp_path / "out").glob("coords*"))
    monkeypatch.setattr(access, "Inflater", None)
    monkeypatch.setattr(access, "build_index", None)
    pattern, order = tmp_path / "out/coords@2.gz", np.random.default_rng(0).permutation(40_000)[:99]
    expected = read_payloads(files)
    assert [RecordReader(pattern)[n] for n in order] == [expected[n] for n in order]
    record = RecordReader(pattern, decode="schema")[-1]
    assert record["center"].tolist() == read_coordinates(files)[0][-1].tolist()
    assert record["label_volume_name"] == "v"


def test_gzip_of_many_members(cli, tmp_path):
    data = frame_records(payloads := random_payloads(900, 4000)).data
    members = (gzip.compress(data[at : at + 70_001]) for at in range(0, len(data), 70_001))
    (tmp_path / "a.gz").write_bytes(b"".join(members))
    cli("index", "a.gz")
    reader = RecordReader(tmp_path / "a.gz")
    assert [reader[n] for n in range(899, 0, -13)] == payloads[::-13][: len(range(899, 0, -13))]


def test_generic_decoding_agrees_with_tensorflow(tmp_path):
    import tensorflow as tf

    message = tf.train.SequenceExample()
    message.context.feature["id"].int64_list.value.extend([-(2**63), 7])
    message.context.feature["name"].bytes_list.value.append(b"a\0")
    message.feature_lists.feature_list["steps"].feature.add().float_list.value.extend([0.5, 2])
    path = write_records(tmp_path / "f", [message.SerializeToString(), b"\xff"])
    reader = RecordReader(path, decode="generic")
    record = reader[0]
    assert (record["id"].tolist(), record["name"].tolist()) == ([-(2**63), 7], [b"a\0"])
    assert record["steps"][0].tolist() == [0.5, 2]
    with pytest.raises(ValueError, match="not an Example"):
        reader[1]
    with pytest.raises(RecordmillError, match="no manifest"):
        RecordReader(path, decode="schema")


@pytest.mark.parametrize("index_format", ["slideflow", "npy", "dali"])
def test_a_stale_index_or_damage_is_never_served(index_format, cli, tmp_path):
    path = write_records(tmp_path / "a.tfrecords", payloads := random_payloads(30))
    cli("index", path, "--format", index_format)
    write_records(path, payloads[::-1])
    reader = RecordReader(path)
    assert reader[:] == payloads[::-1]
    flip(path, -1)
    with pytest.raises(RecordmillError, match="record 29 at offset"):
        reader[-1]


def test_an_index_is_never_unpickled(tmp_path, caplog):
    path = write_records(tmp_path / "a.tfrecords", [b"a"])
    np.save(tmp_path / "a.index.npy", np.array([[0, 17]], object))
    assert RecordReader(path)[:] == [b"a"]
    assert "scanned instead" in caplog.text
