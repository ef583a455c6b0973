"""Every value comes back exactly: by our reader, by TensorFlow's ops, and by protobuf."""

from decimal import Decimal

import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from PIL import Image

import recordmill
from recordmill.jobs.build.encoding import Encoder
from recordmill.jobs.build.values import Unfit, as_value
from recordmill.reading.described import decode_described
from recordmill.schemas.description import NUMBERS, Feature
from tests.helpers import data_files, read_payloads


def random_array(rng, dtype, shape):
    """Of any bits, so with NaNs of every kind, and in any layout."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = rng.integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
    array = data.view(dtype).reshape(shape)
    swapped = array.byteswap().view(array.dtype.newbyteorder())
    return [array, np.array(array, order="F"), swapped, array[()]][rng.integers(4)]


def bits(value):
    array = np.asarray(value)
    if array.dtype.byteorder == ">":
        array = array.byteswap().view(array.dtype.newbyteorder())
    return array.dtype.name, array.shape, array.tobytes()


def made_up(number):
    rng = np.random.default_rng(number)
    ranks = {"0": 0, "1": 1, "3": 3, "any": number % 4}
    return {
        f"{dtype}/{name}": random_array(rng, dtype, tuple(rng.integers(0, 4, rank)))
        for dtype in NUMBERS
        for name, rank in ranks.items()
    }


def run(convert, folder, **settings):
    (folder / "input").write_text("x")
    config = recordmill.BuildConfig(
        inputs=folder / "input", convert=convert, output_dir=folder / "out", **settings
    )
    recordmill.run(config)
    dataset = tf.data.TFRecordDataset(data_files(folder / "out"))
    parsed = dataset.map(recordmill.record_parser(folder / "out"))
    return recordmill.RecordReader(folder / "out", decode="schema"), parsed


def test_arrays_of_every_type_and_shape(tmp_path):
    reader, parsed = run(lambda _: map(made_up, range(24)), tmp_path)
    assert len(reader) == 24
    assert parsed.element_spec["uint32/3"] == tf.TensorSpec([None] * 3, tf.uint32)
    for number, found in enumerate(zip(reader, parsed, strict=True)):
        expected = {name: bits(value) for name, value in made_up(number).items()}
        assert {name: bits(value) for name, value in found[0].items()} == expected
        assert {name: bits(value.numpy()) for name, value in found[1].items()} == expected


def test_pythons_own_values(tmp_path):
    record = {
        "text": "é\0",
        "bytes": b"\0\xff\0",
        "words": [["a", ""], ["b\0", "c"]],
        "blobs": (b"", bytearray(b"\0")),
        "least": -(2**63),
        "most": 2**64 - 1,
        "tenth": 0.1,
        "yes": True,
        "mixed": [[1, 0.1], [2**53, 3]],
        "rows": [np.zeros(2, "u1"), [1, 255]],
    }
    reader, parsed = run(lambda _: record, tmp_path)
    expected = record | {"blobs": [b"", b"\0"], "rows": [[0, 0], [1, 255]]}
    ours = {
        name: getattr(value, "tolist", lambda v=value: v)() for name, value in reader[0].items()
    }
    assert ours == expected
    (theirs,) = parsed.as_numpy_iterator()
    assert (theirs["text"], theirs["tenth"], theirs["most"]) == ("é\0".encode(), 0.1, 2**64 - 1)
    assert theirs["words"].tolist() == [[b"a", b""], [b"b\0", b"c"]]


@pytest.mark.parametrize(
    "value",
    [2**64, [2**63, -1], [2**53 + 1, 0.5], [1, "a"], [np.float32(1), 0.1], np.zeros(1, "M8[s]")],
    ids=str,
)
def test_what_no_array_holds_exactly_is_refused(value):
    with pytest.raises(Unfit):
        as_value(value)


BIG = 2**53 + 1
"""The least whole number that float64 rounds."""
GAP = [BIG, None]
LOSSY = {
    "arrow": pa.array(GAP),
    "arrow floats": pa.array([0.5, None]),
    "arrow chunks": pa.chunked_array([[BIG], GAP]),
    "arrow lists": pa.array([GAP, GAP]),
    "arrow fixed lists": pa.array([GAP], pa.list_(pa.int64(), 2)),
    "arrow dictionary": pa.DictionaryArray.from_arrays([0, 1], pa.array(GAP)),
    "arrow scalar": pa.array(GAP)[1],
    "arrow table": pa.table({"id": GAP}),
    "arrow mixed table": pa.table({"id": [BIG], "score": [0.5]}),
    "arrow mixed batch": pa.record_batch({"id": [BIG], "score": [0.5]}),
    "arrow decimals": pa.array([Decimal(BIG)]),
    "pandas": pd.Series(GAP, dtype="Int64"),
    "pandas array": pd.array(GAP, "UInt64"),
    "pandas index": pd.Index(GAP, dtype="Int64"),
    "pandas floats": pd.Series([0.5, None], dtype="Float64"),
    "pandas on arrow": pd.Series(GAP, dtype="int64[pyarrow]"),
    "pandas lists on arrow": pd.Series([GAP], dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
    "pandas categories": pd.Series(pd.Categorical.from_codes([0, -1], [BIG])),
    "pandas text": pd.Series([None], dtype="str"),
    "pandas NA": [BIG, pd.NA],
    "pandas mixed table": pd.DataFrame({"id": [BIG], "score": [0.5]}),
    "pandas both signs": pd.DataFrame({"a": np.uint64([2**63 + 1]), "b": [-1]}),
    "masked": np.ma.masked_equal([BIG, 0], 0),
    "masked in a list": [1.0, np.ma.masked],
    "None": GAP,
    "NaN": [BIG, np.nan],
    "NumPy's float": [BIG, np.float64(0.5)],
    "rows": [[BIG], [0.5]],
    "both signs": [np.uint64(2**63 + 1), np.int64(-1)],
    "Decimal": Decimal("0.1"),
}


@pytest.mark.parametrize("kind", LOSSY)
def test_gaps_and_rounded_whole_numbers_are_refused_by_name(kind):
    encoder = Encoder({"id": Feature.parse("float64[...]")}, "table", None)
    with pytest.raises(recordmill.RecordmillError, match=r"the converter's 'id' (is|has) "):
        list(encoder.payloads([{"id": LOSSY[kind]}]))


def test_columns_and_tables_without_gaps_are_exact(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.full((1, 1, 2), BIG))
    cases = {
        "arrow": (pa.array(GAP)[:1], np.int64([BIG])),
        "chunks": (pa.chunked_array([[1], [BIG]], pa.uint64()), np.uint64([1, BIG])),
        "lists": (pa.array([GAP, [1, BIG]])[1:], np.int64([[1, BIG]])),
        "tensors": (tensors, np.int64([[[BIG, BIG]]])),
        "scalar": (pa.scalar(7, pa.int16()), np.int16(7)),
        "nullable": (pd.Series([BIG], dtype="Int64"), np.int64([BIG])),
        "categories": (pd.Series([BIG], dtype="category"), np.int64([BIG])),
        "NaN": (pd.Series([np.nan]), np.float64([np.nan])),
        "signs": (pd.DataFrame({"a": np.uint64([BIG]), "b": [-1]}), np.int64([[BIG, -1]])),
        "small": (pa.table({"a": [1, 2], "b": [0.5, 3]}), np.float64([[1, 0.5], [2, 3]])),
        "alike": (pd.DataFrame({"a": [1, 2], "b": [BIG, 3]}), np.int64([[1, BIG], [2, 3]])),
        "Pillow": (Image.new("RGB", (2, 1), (1, 2, 3)), np.uint8([[[1, 2, 3]] * 2])),
        "unmasked": (np.ma.masked_equal([BIG], 0), np.int64([BIG])),
    }
    _, parsed = run(lambda _: {name: cases[name][0] for name in cases}, tmp_path, threads=1)
    (found,) = parsed.as_numpy_iterator()
    assert {name: bits(value) for name, value in found.items()} == {
        name: bits(expected) for name, (_, expected) in cases.items()
    }


@pytest.mark.parametrize("features", [None, "id=float64", "id=float32"])
def test_a_large_whole_number_does_not_join_a_feature_of_floats(features, tmp_path):
    with pytest.raises(recordmill.RecordmillError) as caught:
        run(lambda _: [{"id": 0.5}, {"id": BIG}], tmp_path, features=features, threads=1)
    assert "its id would not be exact" in caught.value.rejects[0].reason


@pytest.mark.parametrize("seed", range(40))
def test_the_bytes_are_protobufs(seed):
    """Sizes lie around those at which a length takes one more byte."""
    rng = np.random.default_rng(seed)
    size = int(max(rng.choice([0, 30, 120, 4090, 16_370]) + rng.integers(-10, 20), 0))
    number = int(rng.integers(-(2**63), 2**63)) >> int(rng.integers(64))
    floats, whole = rng.random(size, np.float32), rng.integers(-9, 2**40, size)
    name, data = "é" * int(rng.integers(1, 70)), rng.bytes(size)
    cases = {
        "text": ("x" * size, {"bytes_list": {"value": [b"x" * size]}}),
        "bytes": (data, {"bytes_list": {"value": [data]}}),
        "bytes[?]": ([data, b""], {"bytes_list": {"value": [data, b""]}}),
        "uint8[?]": (np.frombuffer(data, "u1"), {"bytes_list": {"value": [data]}}),
        "int64": (number, {"int64_list": {"value": [number]}}),
        "int64[?]": (whole, {"int64_list": {"value": whole.tolist()}}),
        "float32[?]": (floats, {"float_list": {"value": floats.tolist()}}),
        "float64": (number / 7, {"bytes_list": {"value": [np.float64(number / 7).tobytes()]}}),
    }
    for kind, (value, stored) in cases.items():
        features = {name: Feature.parse(kind)}
        (payload,) = Encoder(features, "", lambda _, data: data).payloads([{name: value}])
        example = tf.train.Example(features={"feature": {name: stored}})
        assert payload == example.SerializeToString()
        assert np.all(decode_described(features, payload)[name] == np.array(value, object))


@pytest.mark.slow
def test_ready_made_messages_are_stored_as_they_are(tmp_path):
    def message(steps):
        example = tf.train.SequenceExample(
            context={"feature": {"id": {"int64_list": {"value": [steps]}}}}
        )
        for step in range(steps):
            example.feature_lists.feature_list["x"].feature.add().float_list.value.extend(
                range(step)
            )
        return example

    messages = [message(2), message(3).SerializeToString()]
    reader, parsed = run(lambda _: messages, tmp_path)
    assert read_payloads(data_files(tmp_path / "out"), "") == [
        messages[0].SerializeToString(),
        messages[1],
    ]
    assert [step.tolist() for step in reader[1]["x"]] == [[], [0], [0, 1]]
    assert [each["x"].to_list() for each in parsed] == [[[], [0]], [[], [0], [0, 1]]]
    wrong = tf.train.Example(features={"feature": {"id": {"float_list": {"value": [1]}}}})
    with pytest.raises(recordmill.RecordmillError) as caught:
        run(lambda _: [*messages, wrong], tmp_path)
    assert "id=float32[1]" in caught.value.rejects[0].reason


def test_images_of_any_depth_keep_their_values(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "deep": rng.integers(0, 2**16, (9, 8, 1), "u2"),
        "plain": rng.integers(0, 256, (9, 8, 3), "u1"),
    }
    files = {name: imagecodecs.png_encode(array) for name, array in arrays.items()}
    files["photo"] = imagecodecs.jpeg8_encode(arrays["plain"])
    reader, parsed = run(
        lambda _: {name: recordmill.EncodedImage(files[name]) for name in files}, tmp_path
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="image_dtype"):
        list(parsed)
    found = recordmill.record_parser(tmp_path / "out", image_dtype="uint16")(
        recordmill.RecordReader(tmp_path / "out")[0]
    )
    for name, expected in (reader[0] | arrays).items():
        np.testing.assert_array_equal(found[name], expected)


def test_an_empty_list_has_the_declared_rows(tmp_path):
    reader, _ = run(lambda _: {"boxes": []}, tmp_path, features="boxes=float64[?,4]")
    assert reader[0]["boxes"].shape == (0, 4)
