import base64
import html
import io
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from benchmarks.made_up import make_tiles
from recordmill import Pair, Tile
from recordmill.report import datasets
from recordmill.report.figures import COLOURS, rgb
from tests.helpers import flip, save_image, save_volume, write_records

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = '<img src=x onerror="document.body.remove()">&\'{{7*7}}'


def pictures(page):
    found = re.findall(r'src="data:image/\w+;base64,([^"]+)"', page.read_text())
    return [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(each))).convert("RGB"), int)
        for each in found
    ]


@pytest.mark.parametrize(
    ("job", "texts", "least_pictures"),
    [
        ("partitions", ["Three slices", "Voxels per partition"], 3),
        ("coordinates", ["Voxels per partition", "Records per partition", "margin"], 3),
        ("objects", ["Test images", "Objects of each class", "Objects per class", "Sizes"], 28),
        ("pairs", ["Class shares per split", "Test pairs", "group_by"], 24),
        ("proteins", ["antiparallel strands", "_A: "], 6),
        ("pyramids", ["128 px", "4 px", ": dark", "pyramid-r07.tfrecords"], 12),
        ("facies", ["TestData: across the levels", "probability map", "wells"], 28),
        ("tiles", ["slide2.tfrecords", "locations", "tile_px"], 26),
    ],
)
def test_the_demos_reports(job, texts, least_pictures, demo):
    page = demo / f"reports/{job}.html"
    assert all(text in page.read_text() for text in texts)
    assert len(pictures(page)) >= least_pictures
    assert not re.search(r'class="problem"|(src|href)="(?!data:)', page.read_text())


def test_projections_keep_their_axes(cli, tmp_path):
    volume = np.full((10, 20, 40), 255, np.uint8)
    volume[0, 0, 0] = volume[9, 19, 39] = 0
    volume[0, 0, 39] = 1
    flags = ["--margin=0,0,0", "--coordinate_output=c.gz"]
    cli("coordinates", "--partition_volumes", f"v:{save_volume(tmp_path / 'a.h5', volume)}", *flags)
    cli("report", "c.gz")
    xy, xz, yz = (each.sum(axis=2) for each in pictures(tmp_path / "report.html"))
    assert [round(each.shape[1] / each.shape[0]) for each in (xy, xz, yz)] == [2, 4, 2]
    assert xy[0, -1] < xy[0, 0] < xy[-1, 0]


@pytest.fixture
def hostile_report(cli, tmp_path):
    mask = np.zeros((40, 80), np.uint8)
    mask[:20, 40:] = 1
    for name in (HOSTILE, f"lost {HOSTILE}"):
        save_image(tmp_path / f"in/{name}.jpg", np.full((40, 80), 128, np.uint8))
    save_image(tmp_path / f"in/{HOSTILE}_mask.png", mask)
    flags = ["--train_size=1", "--validation_size=0", "--mask_suffix=_mask.png", "--max_rejects=1"]
    cli("pairs", "--image_dir=in", "--output_dir=out", "--shards=1", *flags)
    cli("report", "out", "--output=page.html")
    return tmp_path / "page.html"


PAINTED = 0.45 * 128 + 0.55 * rgb(COLOURS[0])


def test_a_mask_lies_where_it_should_and_names_stay_text(hostile_report):
    _, overlay = pictures(hostile_report)
    assert overlay[10, -10] == pytest.approx(PAINTED, abs=4)
    assert overlay[[10, -10], [10, -10]] == pytest.approx(128, abs=4)
    text = hostile_report.read_text()
    assert "<img src=x" not in text
    assert all(
        each in html.unescape(text) for each in (f"lost {HOSTILE}.jpg", "Add the mask", "1: 25.0%")
    )


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_in_a_browser(hostile_report, tmp_path):
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"),
        *["--no-sandbox"] * (os.geteuid() == 0),
        *("--window-size=1200,900", f"--screenshot={tmp_path}/shot.png", "--dump-dom"),
    ]
    dom = subprocess.run(
        [CHROMIUM, *flags, hostile_report.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    assert f"<figcaption>{html.escape(HOSTILE, quote=False)}.jpg</figcaption>" in dom
    assert dom.count("<figure") == 2
    shot = np.asarray(Image.open(tmp_path / "shot.png").convert("RGB"), int)
    assert (abs(shot - PAINTED).max(axis=2) < 5).sum() == pytest.approx(132 * 66, rel=0.1)


def test_anyones_records(cli, tmp_path):
    Image.new("RGB", (9, 9), "red").save(buffer := io.BytesIO(), "PNG")
    write_records(
        tmp_path / "d/a.gz", [Tile("s", buffer.getvalue(), 1, 2).encode(), b"\xff"], "GZIP"
    )
    flip(write_records(tmp_path / "d/b.tfrecord", [Pair(b"", b"", "", "").encode()] * 2), -1)
    assert "b.tfrecord: record 1" in cli("report", "d", expect=1).out
    text = (tmp_path / "report.html").read_text()
    assert all(
        each in text for each in ("loc_x", "mask_filename", "2 records", "not counted", "checksum")
    )
    assert pictures(tmp_path / "report.html")[0][0, 0] == pytest.approx([255, 0, 0], abs=3)


def test_it_reads_only_a_sample(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("recordmill.report.plain._COUNTED_BYTES", 1 << 20)
    flip(write_records(tmp_path / "a.tfrecords", make_tiles("s", 3000, 2000)), -1)
    cli("report", "a.tfrecords")
    assert "those of 100 records" in (tmp_path / "report.html").read_text()
    assert datasets.spaced(range(10), 4) == [0, 2, 5, 7]


def test_it_replaces_only_a_report(cli, tmp_path):
    write_records(tmp_path / "a.tfrecords", [])
    (tmp_path / "mine.html").write_text("mine")
    assert "--overwrite" in cli("report", "a.tfrecords", "--output=mine.html", expect=1).err
    cli("report", "a.tfrecords", "--output=a.tfrecords", "--overwrite", expect=1)
    assert [cli("report", "a.tfrecords").status for _ in range(2)] == [0, 0]
