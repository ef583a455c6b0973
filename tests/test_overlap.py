"""`recordmill overlap`."""

import html.parser
import io
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.ndimage import gaussian_filter

from recordmill.reading.overlap import likeness
from recordmill.schemas.example import encode_example
from tests.helpers import REAL_DATA, needs_real_data, read_payloads, write_records


def picture(seed, side=96):
    noise = gaussian_filter(np.random.default_rng(seed).random((side, side, 3)), (2, 2, 0))
    return Image.fromarray(((noise - noise.min()) / np.ptp(noise) * 255).astype(np.uint8))


def record(name, image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return encode_example({"image/filename": name.encode(), "image/encoded": buffer.getvalue()})


def named(result, key="copies"):
    return [(e["kind"], e["copy"]["name"], e["original"]["name"]) for e in result[key]]


def test_identical_records_in_any_order_of_features(cli):
    def example(**features):
        return b"".join(encode_example({key: value}) for key, value in features.items())

    write_records(
        "d/train/0.tfrecord", [example(name=b"a", n=[1]), b"\xff", example(name=b"b")] * 2
    )
    write_records("d/val/0.tfrecord", [example(name=b"c")])
    write_records(
        "d/x-test.gz", [example(n=[1], name=b"a"), example(name=b"c"), b"\xff", b"\xfe"], "GZIP"
    )
    result = cli("overlap", "d", "--json", expect=1).json
    assert [each["name"] for each in result["sides"]] == ["train", "val", "test"]
    assert named(result) == [("identical", e, e) for e in ("a", "c", "")]
    assert [(e["copy"]["record"], e["original"]["side"]) for e in result["copies"]] == [
        (0, "train"), (1, "val"), (2, "train"),
    ]  # fmt: skip
    assert (
        "a (d/x-test.gz, record 0) = a (d/train/0.tfrecord, record 0)"
        in cli("overlap", "d", expect=1).out
    )
    assert "no identical record" in cli("overlap", "d/train", "d/val").out


def test_shared_keys(cli):
    for side, slides in ("a", ["P1-x", "P1-y", "P2-x"]), ("b", ["P1-z", "P3-x"]):
        write_records(side, [encode_example({"slide": each.encode()}) for each in slides])
    cli("overlap", "a", "b", "--key=slide")
    result = cli("overlap", "a", "b", "--key=slide", "--key_pattern=(P.)-", "--json", expect=1).json
    assert {key: list(each.values()) for key, each in result["shared_keys"].items()} == {
        "P1": [2, 1]
    }


def test_the_same_picture_and_its_page(cli):
    glass = Image.new("RGB", (96, 96), (240, 238, 241))
    write_records("train", [record(f"t{n}", picture(n)) for n in range(40)] + [record("g", glass)])
    deep = Image.fromarray(np.asarray(picture(4).convert("L")).astype(np.uint16) * 9)
    touched = np.array(picture(5))
    touched[30:50, 30:50] = touched[30:50, 30:50] * 0.9
    write_records(
        "test",
        [
            *(record(f"new{n}", picture(100 + n)) for n in range(40)),
            record("<b>jpeg", picture(1), "JPEG", quality=50),
            record("small", picture(2).resize((50, 60))),
            record("webp", picture(3).resize((200, 200)), "WEBP"),
            record("deep", deep, "TIFF"),
            record("touched", Image.fromarray(touched)),
            record("glass", glass),
        ],
    )
    cli("overlap", "train", "test")
    result = cli("overlap", "train", "test", "--images", "--output=p.html", "--json", expect=1).json
    assert named(result) == [
        ("same picture", name, f"t{n}")
        for n, name in enumerate(["<b>jpeg", "small", "webp", "deep"], 1)
    ]
    assert named(result, "lookalikes") == [("alike", "touched", "t5")]
    assert [each["blank"] for each in result["sides"]] == [1, 1]
    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page := Path("p.html").read_text())
    assert (tags.count("img"), "&lt;b&gt;jpeg" in page, "new1" in page) == (10, True, False)
    assert "not a report" in cli("overlap", "train", "test", "--output=train", expect=1).err


def test_masks_count_only_if_named(cli):
    for side, seed in ("a", 1), ("b", 2):
        image, mask = (np.asarray(picture(each)) for each in (seed, 0))
        sides = {"height": [96], "width": [96]}
        write_records(
            side, [encode_example({"raw": image.tobytes(), "mask": mask.tobytes(), **sides})]
        )
    cli("overlap", "a", "b", "--images")
    assert (
        "same picture" in cli("overlap", "a", "b", "--images", "--image_feature=mask", expect=1).out
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a"], "no splits to compare"),
        (["a", "a"], "given twice"),
        (["a", "b", "--images"], "has no picture"),
        (["a", "b", "--key=patient"], "Its features are n"),
        (["a", "empty"], "holds no record"),
        (["broken", "a", "--images"], "an image in record 0"),
    ],
)
def test_what_cannot_be_compared_is_not_called_apart(words, message, cli):
    for name, numbers in ("a", [1]), ("b", [2]), ("empty", []):
        write_records(name, [encode_example({"n": [each]}) for each in numbers])
    write_records("broken", [encode_example({"image": b"\x89PNG\r\n\x1a\ncut"})])
    assert message in cli("overlap", *words, "--json", expect=1).json["error"]


def test_the_search_finds_what_comparing_all_pairs_does():
    rng = np.random.default_rng(0)
    known = rng.standard_normal((50_000, likeness.OUTLINE_LENGTH))
    sought = known[:2000] + 0.2 * rng.standard_normal((2000, likeness.OUTLINE_LENGTH))
    known, sought = (
        (each * 127 / np.linalg.norm(each, axis=1)[:, None]).round().astype("i1")
        for each in (known, sought)
    )
    assert (likeness.nearest(known, sought) == np.arange(2000)).mean() > 0.99


def test_a_slice_is_matched_to_itself_and_not_to_the_next():
    start, end = (likeness.thumbnail(np.asarray(picture(seed))) for seed in (0, 1))
    slices = [start + (end - start) * step / 60 for step in range(30)]
    outlines = likeness.sketched(slices, [(96, 96)] * 30)[2]
    assert likeness.nearest(outlines, outlines).tolist() == list(range(30))


@pytest.mark.parametrize("dataset", ["pairs", "patches"])
def test_the_demos_splits_are_apart(dataset, demo, cli):
    assert cli("overlap", demo / dataset, "--images", "--json").json["sides"][0]["pictures"]


def test_datasets_of_different_jobs(demo, cli):
    found = cli("overlap", demo / "tiles", demo / "mixed", "--key=slide", "--json", expect=1).json
    assert len(found["copies"]) == found["sides"][1]["records"]
    assert found["copies"][0]["copy"]["name"].startswith("slide")
    levels = [demo / f"pyramid/pyramid-r0{level}.tfrecords" for level in (7, 6)]
    found = cli("overlap", *levels, "--images", "--json", expect=1).json
    assert [e["original"]["record"] for e in found["copies"]] == list(range(24))


@pytest.mark.slow
@needs_real_data
def test_real_micrographs_and_their_neighbours(cli):
    from benchmarks.real_pictures import COPIES, tiles_of, whole_pictures

    whole = list(whole_pictures())
    tiles = [tile for name, image in whole[1:4] for tile in tiles_of(name, image, 128, 64)]
    copies = [
        encode_example({"name": name.encode(), "image": make(image)})
        for (name, image), make in zip(whole, [*COPIES.values()] * 4, strict=False)
    ]
    write_records("a", [record(*each, compress_level=1) for each in whole + tiles[::2]])
    write_records("b", copies + [record(*each, compress_level=1) for each in tiles[1::2]])
    result = cli("overlap", "a", "b", "--images", "--json", expect=1).json
    assert named(result) == [("same picture", name, name) for name, _ in whole]


@pytest.mark.slow
@needs_real_data
def test_the_real_foreign_files(cli):
    folder = REAL_DATA / "records"
    for name in ("test_samples.vcf.golden.tfrecord", "sequence_example.tfrecord"):
        payloads = read_payloads([folder / name], "")
        write_records("one", payloads[1:2])
        assert len(cli("overlap", folder / name, "one", "--json", expect=1).json["copies"]) == 1
    (path,) = folder.glob("bridge*")
    episode = tf.train.Example.FromString(read_payloads([path], "")[0]).features.feature
    key = next(name for name in sorted(episode) if "observation/image" in name)
    frame = Image.open(io.BytesIO(episode[key].bytes_list.value[3]))
    write_records("frame", [record("frame", frame.resize((100, 100)), "JPEG")])
    (copy,) = cli("overlap", path, "frame", "--images", "--json", expect=1).json["copies"]
    assert copy["original"]["record"] == 0
