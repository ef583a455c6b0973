"""Our own bytes, held against TensorFlow, protobuf and zlib."""

import itertools
import zlib

import numpy as np
import pytest
import tensorflow as tf

from recordmill import Coordinate
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.formats.tfrecord.gzip_blocks import BLOCK_BYTES, BlockCutter, deflate_block
from recordmill.jobs.coordinates.frames import CoordinateFramer

# The longer ones push each enclosing length past one varint byte in turn.
NAMES = ["a", "fib25", "Gehirn-ü/脳 🧠", "\0\n", *("n" * size for size in (70, 78, 104, 127, 999))]


def tensorflow_payload(center, name):
    """With the name before the centre."""
    feature = {
        "label_volume_name": tf.train.Feature(bytes_list=tf.train.BytesList(value=[name.encode()])),
        "center": tf.train.Feature(int64_list=tf.train.Int64List(value=center)),
    }
    example = tf.train.Example(features=tf.train.Features(feature=feature))
    entries = [tf.train.Features(feature={k: v}).SerializeToString() for k, v in feature.items()]
    payload = example.SerializeToString()[: -example.features.ByteSize()] + b"".join(entries)
    assert tf.train.Example.FromString(payload) == example
    return payload


def tensorflow_file(path, payloads):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for payload in payloads:
            writer.write(payload)
    return path.read_bytes()


@pytest.mark.parametrize("bits", [0, 1, 7, 8, 14, 15, 22, 33, 63])
def test_coordinate_frames_equal_tensorflows(bits, tmp_path):
    rng = np.random.default_rng(bits)
    centers = rng.integers(0, 2**bits, (600, 3)) >> rng.integers(0, bits + 1, (600, 3))
    edges = [edge for shift in range(0, bits + 1, 7) for edge in (2**shift - 1, 2**shift)]
    centers[:200] = rng.choice([edge for edge in edges if edge < 2**bits], (200, 3))
    volumes = rng.integers(0, len(NAMES), len(centers))
    expected = [tensorflow_payload(c, NAMES[v]) for c, v in zip(centers, volumes, strict=True)]

    frames = CoordinateFramer(NAMES).frame(list(centers.T), volumes)

    assert frames.data == tensorflow_file(tmp_path / "expected", expected)
    assert list(frames.payloads()) == expected


def test_the_schema_encodes_decodes_and_parses():
    coordinate = Coordinate((3, 2**40, 0), "脳")
    assert coordinate.encode() == tensorflow_payload(*coordinate)
    assert Coordinate.decode(coordinate.encode()) == coordinate
    parsed = tf.io.parse_single_example(coordinate.encode(), Coordinate.feature_spec())
    assert parsed["center"].numpy().tolist() == [[3, 2**40, 0]]


def test_frames_equal_tensorflows(tmp_path):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in [0, 1, *rng.integers(0, 70_000, 30)]]
    assert frame_records(payloads).data == tensorflow_file(tmp_path / "expected", payloads)


@pytest.mark.parametrize("size", [0, 1, 16, 17, 18, 40, 5000, 700_000])
def test_a_deflate_block_stands_alone_and_is_not_final(size):
    data = np.random.default_rng(size).integers(0, 4, size, np.uint8).tobytes()
    inflater = zlib.decompressobj(-15)
    assert inflater.decompress(deflate_block(data) * 2) == data * 2
    assert not inflater.eof


def test_deflate_does_not_depend_on_where_the_compressor_lies_in_memory():
    rng = np.random.default_rng(0)
    frames = CoordinateFramer(["v"]).frame(list(rng.integers(0, 200, (3, 40))), np.zeros(40, int))
    ballast, results = [], set()
    for attempt in range(60_000):
        results.add(deflate_block(frames.data))
        ballast.append(bytes(600 + attempt % 977))
    assert len(results) == 1


@pytest.mark.parametrize("seed", range(5))
def test_blocks_are_cut_between_records_however_they_are_batched(seed):
    rng = np.random.default_rng(seed)
    payloads = [
        bytes(size) for size in rng.choice([0, 50, 9000, 300_000], 200, p=[0.3, 0.3, 0.38, 0.02])
    ]
    cuts = [0, *sorted(rng.integers(0, 200, 12)), 200]
    cutter, blocks = BlockCutter(), []
    for start, stop in itertools.pairwise(cuts):
        blocks += cutter.add(frame_records(payloads[start:stop]))
    blocks += cutter.flush()

    first = 0
    for number, (data, records) in enumerate(blocks, start=1):
        frames = frame_records(payloads[first : first + records])
        assert data == frames.data
        assert len(data) >= BLOCK_BYTES or number == len(blocks)
        assert records == 1 or frames.ends[-2] < BLOCK_BYTES
        first += records
    assert first == len(payloads)
