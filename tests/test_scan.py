"""The frame scanner and the hand-made wire parsing, against TensorFlow and protobuf."""

import gzip
import io
import zlib

import numpy as np
import pytest

from recordmill.errors import InputError
from recordmill.formats.tfrecord.framing import frame_header, frame_records
from recordmill.formats.tfrecord.locations import tile_locations
from recordmill.formats.tfrecord.scan import DamageError, Scanner
from recordmill.schemas.example import Example, encode_example
from recordmill.schemas.reading import ReadLimits
from tests.helpers import capped, random_payloads, run_process, write_records


def scan(data, **limits):
    scanner = Scanner("file", io.BytesIO(data), ReadLimits(**limits))
    return [payload for _, frames in scanner for payload in frames.payloads()]


@pytest.mark.parametrize("compression", [None, "GZIP"])
@pytest.mark.parametrize("seed", range(6))
def test_it_reads_what_tensorflow_wrote(seed, compression, tmp_path):
    rng = np.random.default_rng(seed)
    payloads = random_payloads(3000, 300, seed) + random_payloads(20, 70_000, seed)
    # Records within records, runs of zeros, and one that is larger than the buffer.
    payloads += [frame_records(payloads[:9]).data] * 20 + [bytes(99)] * 20 + [rng.bytes(1_200_000)]
    payloads = [payloads[number] for number in rng.permutation(len(payloads))]
    assert scan(write_records(tmp_path / "f", payloads, compression).read_bytes()) == payloads


@pytest.mark.parametrize("most", [40, 2500])
def test_every_flipped_byte_is_found_in_its_record(most):
    data, ends = frame_records(random_payloads(4, most, seed=1))
    for offset in range(len(data)):
        damaged = bytearray(data)
        damaged[offset] ^= 1 << offset % 8
        with pytest.raises(DamageError) as caught:
            scan(damaged)
        record = int(np.searchsorted(ends, offset, side="right"))
        assert (caught.value.record, caught.value.offset) == (record, [0, *ends][record])


def test_every_cut_is_found_but_one_between_records():
    data, ends = frame_records(payloads := random_payloads(8))
    for size in range(1, len(data)):
        if size in ends:
            assert scan(data[:size]) == payloads[: ends.tolist().index(size) + 1]
        else:
            with pytest.raises(DamageError, match="cut off"):
                scan(data[:size])
    packed = gzip.compress(data)
    for size in range(1, len(packed)):
        with pytest.raises(DamageError):
            scan(packed[:size])


def test_gzip_members_may_end_anywhere():
    data = frame_records(payloads := random_payloads(50)).data
    pieces = [data[:7], b"", data[7:1000], data[1000:]]
    assert scan(b"".join(map(gzip.compress, pieces))) == payloads


def test_a_plain_file_that_starts_like_gzip():
    data = frame_records(payloads := [bytes(0x088B1F)]).data
    assert data.startswith(b"\x1f\x8b\x08")
    assert scan(data) == payloads


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (zlib.compress(frame_records([b"a"]).data), "ZLIB"),
        (b"name,label\nfirst.png,1\n", "not a TFRecord file"),
        (gzip.compress(frame_records([b"a"]).data) + b"junk", "something else follows"),
    ],
    # Gzip bytes hold the time, and every test process must collect the same names.
    ids=["lfs pointer", "zlib", "text", "gzip then junk"],
)
def test_foreign_files_are_named(data, message):
    with pytest.raises(InputError, match=message):
        scan(data)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_false_lengths_and_bombs_are_refused_under_a_memory_cap(command, tmp_path):
    zeros = gzip.compress(bytes(1 << 24))
    files = {
        "cut off": frame_header(2_000_000_000) + b"short",
        "--max_record_mb": gzip.compress(frame_header(1 << 50)),
        "--max_expansion": gzip.compress(frame_header(2_000_000_000)) + zeros * 119,
    }
    for message, data in files.items():
        (tmp_path / "f").write_bytes(data)
        result = run_process(command, tmp_path / "f", expect=1, **capped(600))
        assert message in result.stdout + result.stderr


def by_protobuf(payload):
    try:
        features = Example.FromString(payload).features.feature
    except Exception:
        return None
    x, y = (features[name].int64_list.value for name in ("loc_x", "loc_y"))
    return [x[0], y[0]] if x and y else None


def test_locations_agree_with_protobuf():
    rng, found = np.random.default_rng(0), 0
    for _ in range(3000):
        features = {"image_raw": rng.bytes(rng.integers(300)), "loc_z": [1], "slide": b"loc_x"}
        if rng.random() < 0.8:
            del features["loc_z"]
        for name in ("loc_x", "loc_y"):
            values = rng.integers(-3, 2 ** rng.integers(1, 63), rng.choice([1, 1, 1, 1, 0, 2]))
            features[name] = values.tolist() if rng.random() < 0.95 else b"\x01"
        # Messages that are joined merge, which gives every order and repeated keys.
        names = rng.choice(list(features), rng.integers(3, 9))
        inner = b"".join(
            Example.FromString(encode_example({name: features[name]})).features.SerializeToString()
            for name in names
        )
        size = bytes([len(inner) & 127 | 128, len(inner) >> 7])
        for payload in (encode_example(features), b"\n" + size + inner):
            for each in (payload, payload[: rng.integers(len(payload))]):
                assert tile_locations(frame_records([each])) == by_protobuf(each)
                found += by_protobuf(each) is not None
    assert found > 2000
