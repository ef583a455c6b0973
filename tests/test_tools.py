"""verify, inspect and salvage."""

import gzip
import shutil

import numpy as np
import pytest

from benchmarks.made_up import make_tiles
from recordmill.formats.tfrecord.framing import frame_records
from tests.helpers import coordinates_command, flip, random_payloads, read_payloads, write_records


@pytest.fixture
def shards(cli, tmp_path):
    cli(*coordinates_command(tmp_path, "--shards=3", "--per_partition=30"))
    return sorted((tmp_path / "out").glob("coords*"))


def cut_between_members(path):
    path.write_bytes(gzip.compress(frame_records(read_payloads([path])[:-1]).data))


def swap_records(path):
    path.write_bytes(gzip.compress(frame_records(read_payloads([path])[::-1]).data))


@pytest.mark.parametrize("named", ["out", "out/coords@3.gz", "out/coords*"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip(path, 60), "record"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: shutil.copy(path, str(path).replace("00003", "00004")), "not in the manif"),
        (cut_between_members, "records, but the manifest says"),
        (swap_records, "manifest"),
    ],
)
def test_verify_against_the_manifest(named, damage, message, shards, cli):
    verdict = cli("verify", named, "--json").json
    assert (verdict["status"], verdict["records"]) == ("whole", 120)
    damage(shards[1])
    (problem,) = cli("verify", named, "--json", expect=1).json["problems"]
    assert "coords-00001-of-" in problem["path"]
    assert message in problem["reason"]


def test_verify_sees_a_run_killed_while_publishing(shards, cli, tmp_path):
    (journal := tmp_path / "out/.recordmill").joinpath("other.manifest.json").write_text("{")
    cli("verify", shards[0])
    (manifest,) = journal.glob("coords*.manifest.json")
    journal /= manifest.name.replace("manifest", "publishing")
    journal.write_text('{"format_version": 1, "run_id": "later", "names": []}')
    assert "may be mixed" in cli("verify", shards[0], expect=1).out


def test_verify_without_a_manifest(cli, tmp_path):
    for shard in (0, 2):
        write_records(tmp_path / f"d/train-0000{shard}-of-00003", [b"a"])
    out = cli("verify", "d", expect=1).out
    assert "train-00001-of-00003: this shard is missing" in out
    assert "no manifest covers 2 files" in out


def test_inspect(cli, tmp_path):
    write_records(tmp_path / "f", [*make_tiles("\x1b[2Jslide", 5, 500), b"\xff"], "GZIP")
    found = cli("inspect", "f", "--record", "-2", "--json").json
    assert (found["records"], found["not_examples"]) == (6, 1)
    types = {feature["name"]: feature["type"] for feature in found["features"]}
    assert types == {"image_raw": "bytes", "loc_x": "int64", "loc_y": "int64", "slide": "bytes"}
    assert found["record"]["features"]["loc_x"] == [4 * 302 + 151]
    text = cli("inspect", "f", "--record=0").out
    assert "6 records" in text
    assert "loc_y: [151]" in text
    assert "\x1b" not in text
    assert "there are 6 records" in cli("inspect", "f", "--record=6", expect=2).err


@pytest.mark.parametrize("seed", range(20))
def test_salvage_keeps_exactly_the_intact_records(seed, cli, tmp_path):
    rng = np.random.default_rng(seed)
    data, ends = frame_records(payloads := random_payloads(60, 3000, seed))
    damaged, hit = np.frombuffer(data, np.uint8).copy(), np.zeros(len(data), bool)
    for start, size in zip(rng.integers(0, len(data), 4), (1, 1, 30, 5000), strict=True):
        hit[start : start + size] = True
    damaged[hit] ^= 0xFF
    hit[-(cut := int(rng.integers(1, 2000))) :] = True
    (tmp_path / "in").write_bytes(damaged[:-cut])
    intact = [not hit[start:end].any() for start, end in zip([0, *ends], ends, strict=False)]
    report = cli("salvage", "in", "out", "--json").json
    kept = [payload for payload, keep in zip(payloads, intact, strict=True) if keep]
    assert read_payloads([tmp_path / "out"], "") == kept
    lost = sum(loss["bytes"] for loss in report["losses"])
    assert lost == len(data) - cut - (tmp_path / "out").stat().st_size


def test_salvage_of_gzip_and_its_refusals(cli, tmp_path):
    packed = gzip.compress(frame_records(payloads := random_payloads(400, 1000)).data)
    (tmp_path / "in").write_bytes(packed[: len(packed) // 2])
    assert "Lost all from offset" in cli("salvage", "in", "out").out
    saved = read_payloads([tmp_path / "out"])
    assert saved == payloads[: len(saved)]
    assert len(saved) > 180
    assert "--overwrite" in cli("salvage", "in", "out", expect=1).err
    assert "damaged file itself" in cli("salvage", "in", "in", "--overwrite", expect=2).err
