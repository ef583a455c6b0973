"""The repack job, and shards of a given size in every job."""

import hashlib
import json
import re
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import recordmill
from recordmill.engine import shuffle
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.repack import choosing, counting, groups
from recordmill.schemas.example import Example, encode_example
from tests.cases import CASES, build, coordinates, make_inputs, pairs, patches, proteins
from tests.helpers import (
    JOBS,
    REAL_DATA,
    data_files,
    flip,
    needs_real_data,
    random_payloads,
    read_payloads,
    snapshot,
    write_records,
)


@pytest.fixture
def small_units(monkeypatch):
    """So that small files take the paths of large ones."""
    monkeypatch.setattr(counting, "RANGE_BYTES", 5000)
    monkeypatch.setattr(choosing, "BLOCK_RECORDS", 128)
    monkeypatch.setattr(shuffle, "HELD_BYTES", 30_000)
    monkeypatch.setattr(shuffle, "_MOST_HELD_BYTES", 30_000)


def written(folder, start=""):
    files = [each for each in data_files(folder) if each.name.startswith(start)]
    return [read_payloads([each], "GZIP" * each.name.endswith(".gz")) for each in files]


def joined(folder, start=""):
    return [payload for shard in written(folder, start) for payload in shard]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_resharding_keeps_every_record_and_the_order(seed, small_units, cli):
    rng = np.random.default_rng(seed)
    payloads = random_payloads(400, most=[30, 400, 400, 9000][seed], seed=seed)
    # Frames within a payload must not be taken for records.
    for at in rng.integers(0, 400, 12):
        payloads[at] = frame_records(random_payloads(rng.integers(1, 150), seed=at)).data
    write_records("in/a.tfrecord", payloads[:300])
    write_records("in/b.tfrecord", [])
    write_records("in/c.gz", payloads[300:], "GZIP")
    summary = cli("repack", "in", "--output", f"out/x@7{'.gz' * (seed % 2)}", "--json").json
    assert (summary["inputs"], summary["records"]) == (3, 400)
    assert joined("out") == payloads
    assert set(map(len, written("out"))) == {57, 58}
    cli("repack", "out", "--output", "one/x.tfrecord")
    assert snapshot("one")["x.tfrecord"] == frame_records(payloads).data
    cli("verify", "out", "one")


def test_a_large_plain_file_is_shared_out(small_units, cli, monkeypatch):
    write_records("a.tfrecord", random_payloads(1000))
    spans, scanned = [], counting._scanned
    monkeypatch.setattr(counting, "_scanned", lambda *each: spans.append(each[0]) or scanned(*each))
    cli("repack", "a.tfrecord", "--output", "out/x")
    assert [each.start for each in spans] == list(range(0, spans[0].source.size, 5000))


@pytest.mark.slow
def test_the_shuffle_is_uniform(small_units, cli):
    payloads = [b"%06d" % n for n in range(20_000)]
    write_records("in/a.tfrecord", payloads[:15_000])
    write_records("in/b.gz", payloads[15_000:], "GZIP")
    orders = []
    for seed in (0, 1):
        cli("repack", "in", "--output", "out/x@3", "--shuffle", "--seed", seed)
        orders.append(order := np.array(list(map(int, joined("out")))))
        assert sorted(order) == list(range(20_000))
        for pair in (order, np.arange(20_000)), (order[1:], order[:-1]):
            assert stats.chisquare(np.histogram2d(*pair, 20)[0].ravel()).pvalue > 1e-3
    assert abs(np.corrcoef(*orders)[0, 1]) < 0.03


@pytest.mark.parametrize("shuffle", [False, True])
def test_duplicates_are_dropped_and_counted(shuffle, small_units, cli):
    rng, distinct = np.random.default_rng(0), random_payloads(300, seed=1)
    payloads = [distinct[at] for at in rng.integers(0, 300, 600)] + [b"blank"] * 500 + [b"last"]
    write_records("in/a.tfrecord", payloads[:350])
    write_records("in/b.tfrecord", payloads[350:])
    command = ["repack", "in", "--output=out/x@3", "--drop_duplicates", f"--shuffle={shuffle}"]
    (row,), kept = (
        cli(*command, "--json").json["details"]["tables"]["records"],
        [*dict.fromkeys(payloads)],
    )
    assert row == {"read": 1101, "duplicates": 1101 - len(kept), "written": len(kept)}
    assert sorted(joined("out")) == sorted(kept)
    assert (joined("out") == kept) != shuffle


def write_patients(patients, each):
    records = [
        encode_example({"slide": b"P%03d-%d.svs" % (patient, n % 2), "n": [n]})
        for patient in range(patients)
        for n in range(each + patient % 3)
    ]
    return write_records("in/a.tfrecord", records), records


@pytest.mark.parametrize("most_groups", [1000, 5])
def test_splits_keep_a_key_together(most_groups, small_units, cli, monkeypatch):
    monkeypatch.setattr(groups, "MOST_GROUPS", most_groups)
    _, records = write_patients(200, 3)
    cli(
        *("repack", "in", "--output=out/x@2", "--train_size=0.6", "--validation_size=0.2"),
        *("--key=slide", "--key_pattern", r"P\d+"),
    )
    splits = [joined("out", f"{name}-x-") for name in ("train", "val", "test")]
    assert sorted(each for split in splits for each in split) == sorted(records)
    assert sum(len({re.search(rb"P\d+", each)[0] for each in split}) for split in splits) == 200
    margin = 0.003 if most_groups > 200 else 0.08
    assert [len(each) / len(records) for each in splits] == pytest.approx(
        [0.6, 0.2, 0.2], abs=margin
    )
    assert all(abs(len(a) - len(b)) <= 1 for a, b in (written("out", e) for e in ("train", "test")))
    assert len(recordmill.RecordReader("out", split="val")) == len(splits[1])
    cli("overlap", "out", "--key=slide", "--key_pattern", r"P\d+")


def test_without_a_key_the_ratios_are_exact_and_copies_stay_together(cli):
    write_records("a.tfrecord", [b"%d" % (n % 50) for n in range(100)])
    cli("repack", "a.tfrecord", "--output=out/x", "--train_size=0.8", "--shuffle")
    train, test = joined("out", "train"), joined("out", "test")
    assert (len(train), len(test), set(train) & set(test)) == (80, 20, set())


def test_damage_is_one_reject_at_its_true_place(small_units, cli):
    payloads = [bytes(84)] * 500
    flip(write_records("in/bad.tfrecord", payloads), 100 * 321 + 50)
    write_records("in/good.tfrecord", [b"good"])
    (reject,) = cli("repack", "in", "--output=out/x", "--json", expect=1).json["rejects"]
    assert "record 321 at offset 32,100" in reject["reason"]
    cli("repack", "in", "--output=out/x", "--max_rejects=1")
    assert joined("out") == [b"good"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--output=in/a.tfrecord", "--overwrite"], 2, "is an input"),
        (["--output=x@2", "--shard_size=1MB"], 2, "the shard count once"),
        (["--output=x", "--shard_size=200"], 2, "needs a unit"),
        (["--output=x", "--shard_size=big"], 2, "--shard_size"),
        (["--output=x.gz", "--compression=none"], 2, "ends in .gz"),
        (["--output=x", "--key=slide"], 2, "--train_size"),
        (["--output=x", "--train_size=.5", "--key=patient"], 1, "Its features are n, slide"),
        (["--output=x", "--train_size=.5", "--key=slide", "--key_pattern=Q"], 1, "finds nothing"),
    ],
)
def test_refusals(flags, status, message, cli):
    write_patients(4, 2)
    assert message in cli("repack", "in", *flags, expect=status).err


def test_an_output_within_its_inputs_folder_is_no_input(cli):
    write_patients(4, 2)
    runs = [cli("repack", "in", "--output=in/re/x@2", "--json").json for _ in range(2)]
    assert [(each["status"], each["inputs"]) for each in runs] == [("done", 1), ("up to date", 1)]


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["pairs", "spectra-records", "proteins"])
def test_our_records_are_still_read_by_their_schema(dataset, demo, cli):
    cli("repack", demo / dataset, "--output=out/x@2.gz")
    split = None if dataset == "proteins" else "test"
    before, after = (
        recordmill.RecordReader(each, decode="schema", split=split)
        for each in (demo / dataset, "out")
    )
    np.testing.assert_equal(after[-1], before[-1])
    assert (
        recordmill.load("out", "all").element_spec
        == recordmill.load(demo / dataset, "all").element_spec
    )


@pytest.mark.slow
@needs_real_data
def test_the_real_foreign_files(cli):
    for name, expected in json.loads((REAL_DATA / "records/expected.json").read_text()).items():
        cli("repack", REAL_DATA / "records" / name, "--output", "out/x@3.gz")
        assert hashlib.sha256(b"".join(joined("out"))).hexdigest() in expected.values()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--shuffle"], ["--compression=gzip"]])
def test_shards_are_filled_to_their_size(flags, small_units, cli):
    payloads = [each + bytes(200) for each in random_payloads(3000, most=400)]
    write_records("a.tfrecord", [*payloads, large := np.random.default_rng(1).bytes(150_000)])
    cli("repack", "a.tfrecord", "--output=out/x", "--shard_size=100kB", *flags)
    files = data_files("out")
    assert [each.name for each in files] == [
        f"x-{n:05d}-of-{len(files):05d}" for n in range(len(files))
    ]
    sizes = Counter(min(each.stat().st_size // 10_000, 10) for each in files)
    assert sizes[10] == 1, "only the large record may exceed it"
    assert sizes[9] >= len(files) - 3
    found = read_payloads(files, "GZIP" * ("--compression=gzip" in flags))
    assert Counter(found) == Counter([*payloads, large])
    assert (found[:-1] == payloads) == ("--shuffle" not in flags)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    make_inputs(folder := tmp_path_factory.mktemp("sized") / "in")
    return folder


SIZED = {
    "build": (build, 10_000),
    "coordinates": (lambda *words: coordinates(*words, "--per_partition=20000"), 100_000),
    "pairs": (pairs, 10_000),
    "patches": (patches, 100_000),
    "proteins": (proteins, 700_000),
}


def test_every_job_with_shards_takes_a_size():
    for field in ("shards", "shard_size"):
        assert {job for job, each in JOBS.items() if field in each.model_fields} == {
            *SIZED,
            "objects",
            "repack",
        }


@pytest.mark.slow
@pytest.mark.parametrize("job", SIZED)
def test_a_size_in_each_job(job, inputs, cli):
    (command, size), records = SIZED[job], {}
    for out, flag in ("counted", "--shards=1"), ("sized", f"--shard_size={size}"):
        summary = cli(*command(inputs, out, flag), "--json").json
        records[out] = (
            list(recordmill.RecordReader(out))
            if job != "proteins"
            else sorted(recordmill.RecordReader(out))
        )
    assert records["sized"] == records["counted"]
    sizes = [len(data) for name, data in snapshot("sized").items() if ".recordmill" not in name]
    assert max(sizes) <= size
    assert len(summary["splits"] or "1") < len(sizes) == summary["files"]
    cli("verify", "sized")
    assert "only one of" in cli(*command(inputs, "x", flag, "--shards=2"), expect=2).err


def test_mixed_shards_of_a_size_still_tell_a_records_input(inputs, cli):
    cli(*CASES["build-sized"](inputs, "out"))
    path = [each for each in data_files("out") if each.name.startswith("train")][1]
    name = (
        Example.FromString(read_payloads([path], "")[3])
        .features.feature["name"]
        .bytes_list.value[0]
    )
    assert (
        cli("inputs", path, "--record=3", "--json")
        .json["inputs"][0]["name"]
        .startswith(name.decode())
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--shuffle"]])
def test_a_worker_for_each_shard_writes_the_same_bytes(flags, small_units, cli, monkeypatch):
    write_records("a.tfrecord", random_payloads(30_000, most=20))
    for cores in (1, 99):
        monkeypatch.setattr("recordmill.engine.run.usable_cores", lambda cores=cores: cores)
        cli("repack", "a.tfrecord", f"--output={cores}/x@7", *flags)
    assert written("1") == written("99")
