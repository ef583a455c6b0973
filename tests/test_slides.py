import io
import json
import os
import shutil

import numpy as np
import openslide
import psutil
import pytest
import tifffile
from PIL import Image

from benchmarks.made_up import make_tiles
from recordmill import RecordmillError, RecordReader, Tile, storage, tile_at
from recordmill.formats.slide import Slide
from recordmill.jobs.tiles.demo import write_slide
from recordmill.loaders import OutOfRangeError, SlideDataset
from recordmill.loaders.tissue import find_tissue
from tests.helpers import (
    REAL_DATA,
    changed,
    flip,
    needs_real_data,
    read_payloads,
    save_image,
    write_records,
)

TILES = ["tiles", "--slides", "in", "--tile_px=64", "--tile_um=32", "--output_dir=out", "--json"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_slide(path := tmp_path_factory.mktemp("slide") / "slide.tif", 2816, 1280)
    return path


@pytest.fixture
def slide(original, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "in").mkdir()
    return shutil.copy(original, tmp_path / "in/a.b.tif")


def write_flat(path, pixels):
    tifffile.imwrite(
        path, pixels, tile=(256, 256), resolution=(2e4, 2e4), resolutionunit="CENTIMETER"
    )


def read_tiles(path):
    return [Tile.decode(payload) for payload in read_payloads([path], "")]


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "level", "span"), [("32", 0, 64), ("5x", 1, 256)])
def test_a_png_tile_is_the_region_at_its_location(scale, level, span, slide, cli, tmp_path):
    cli(*changed(*TILES, f"--tile_um={scale}", "--img_format=PNG"))
    source, expected = openslide.OpenSlide(slide), {}
    for y in range(0, 1280 - span + 1, span):
        for x in range(0, 2816 - span + 1, span):
            region = np.asarray(source.read_region((x, y), level, (64, 64)))[..., :3]
            if (np.ptp(region, axis=2) / region.max(axis=2) < 0.05).mean() <= 0.6:
                expected[x + span // 2, y + span // 2] = region
    records = map(Tile.parse, read_payloads([tmp_path / "out/a.b.tfrecords"], ""))
    found = {(int(each["loc_x"]), int(each["loc_y"])): each["image"].numpy() for each in records}
    assert found.keys() == expected.keys()
    assert len(found) > 10
    assert all(np.array_equal(found[centre], expected[centre]) for centre in found)
    assert json.loads((tmp_path / "out/manifest.json").read_text()) == {
        "a.b.tfrecords": {"total": len(found)}
    }


def test_stride_resizing_and_the_white_filter(slide, cli, tmp_path):
    flags = ["--tile_um=150.7", "--stride_div=2", "--grayspace_fraction=1", "--no-shuffle"]
    cli(*changed(*TILES, *flags))
    tiles = read_tiles(tmp_path / "out/a.b.tfrecords")
    assert [tile[2:] for tile in tiles] == [
        (x + 150, y + 150) for y in range(0, 980, 150) for x in range(0, 2516, 150)
    ]
    tile = tile_at(tmp_path / "out/a.b.tfrecords", 900, 450)
    whole = openslide.OpenSlide(slide).read_region((750, 300), 0, (301, 301)).convert("RGB")
    assert (
        abs(np.asarray(Image.open(io.BytesIO(tile.image_raw)), int) - whole.resize((64, 64))).mean()
        < 8
    )
    with pytest.raises(KeyError, match=r"nearest is at \(900, 450\)"):
        tile_at(tmp_path / "out/a.b.tfrecords", 901, 450)
    assert (
        0.2
        < cli(*changed(*TILES, *flags, "--whitespace_fraction=0.5")).json["records"] / len(tiles)
        < 0.45
    )


@pytest.mark.slow
def test_the_order_depends_on_the_seed_and_not_on_the_shares(slide, cli, tmp_path, monkeypatch):
    def cut(*flags):
        cli(*TILES, "--force", *flags)
        return read_tiles(tmp_path / "out/a.b.tfrecords")

    whole = cut()
    monkeypatch.setattr("recordmill.jobs.tiles.plan._BYTES_PER_PART", 50_000)
    assert cut("--direct_num_workers=2") == whole != sorted(whole, key=lambda tile: tile[:1:-1])
    assert whole != (other := cut("--seed=1", "--direct_num_workers=1"))
    assert sorted(other) == sorted(whole)


def test_glass_is_not_decoded_at_full_size(slide, cli, monkeypatch):
    levels, read_level = [], Slide.read_level
    monkeypatch.setattr(
        Slide, "read_level", lambda *given: levels.append(given[3]) or read_level(*given)
    )
    records = cli(*TILES).json["records"]
    assert records <= levels.count(0) < 1.2 * records
    assert cli(*TILES, "--plan", "--force").json["records"] == pytest.approx(records, rel=0.3)


def test_a_rerun_cuts_only_what_is_new_or_changed(slide, cli, tmp_path):
    cli(*TILES)
    assert cli("index", "out", "--json").json["status"] == "up to date"
    output = tmp_path / "out/a.b.tfrecords"
    first = os.stat(output)
    (tmp_path / "out/manifest.json").unlink()
    assert [cli(*TILES).json["status"] for _ in range(2)] == ["done", "up to date"]
    shutil.copy(slide, tmp_path / "in/c.TIFF")
    assert cli(*TILES).json["changes"]["reused"] == 1
    assert os.stat(output).st_ino == first.st_ino
    assert len(json.loads((tmp_path / "out/manifest.json").read_text())) == 2
    write_slide(slide, 700, 600)
    cli(*TILES)
    locations = np.load(tmp_path / "out/a.b.index.npz")["locations"].tolist()
    assert locations == [list(tile[2:]) for tile in read_tiles(output)]
    assert RecordReader(output, decode="schema")[0]["image"].shape == (64, 64, 3)

    sound = output.read_bytes()
    output.chmod(0o644)
    flip(output, len(sound) // 2)
    cli("verify", "out", expect=1)
    cli(*TILES)
    assert output.read_bytes() == sound
    cli("verify", "out")


def test_a_slide_that_is_gone_leaves_and_other_tools_files_stay(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate("abc"):
        write_slide(f"in/{name}.tif", 400, 300, seed=seed)
    theirs = write_records(tmp_path / "out/theirs.tfrecords", make_tiles("theirs", 3, 10))
    (tmp_path / "out/manifest.json").write_text('{"theirs.tfrecords": {"total": 3}}')
    cli(*TILES)
    first = {path: path.read_bytes() for path in tmp_path.glob("out/*.*") if path.is_file()}
    assert len(first) == 8

    os.remove("in/b.tif")
    os.truncate("in/c.tif", 500)
    cli(*TILES, expect=1)
    assert {path: path.read_bytes() for path in first} == first
    cli(*TILES, "--max_rejects=1", "--overwrite")
    assert not list(tmp_path.glob("out/**/[bc].*"))
    assert json.loads((tmp_path / "out/manifest.json").read_text()) == {
        "a.tfrecords": {"total": len(read_tiles("out/a.tfrecords"))},
        "theirs.tfrecords": {"total": 3},
    }
    assert theirs.read_bytes() == first[theirs]
    cli("checkout", "out", "1")
    assert {path: path.read_bytes() for path in first} == first
    cli("verify", "out")


@pytest.mark.slow
def test_rejects_fail_the_run_and_its_finished_slides_are_kept(slide, cli, tmp_path):
    folder = tmp_path / "in"
    (folder / "text.svs").write_text("not a slide")
    write_slide(folder / "unscaled.tif", 600, 600, mpp=None)
    write_flat(folder / "glass.tif", np.full((300, 300, 3), 240, np.uint8))
    write_flat(folder / "dark.tif", np.zeros((300, 300, 3), np.uint8))
    write_flat(folder / "tiny.tif", np.zeros((40, 300, 3), np.uint8))
    with tifffile.TiffFile(shutil.copy(slide, folder / "torn.tif")) as file:
        offset = file.pages[0].dataoffsets[14]
    with open(folder / "torn.tif", "r+b") as file:
        file.seek(offset)
        file.write(bytes(900))
    storage.write_bytes(str(tmp_path / "out/theirs.tfrecords"), b"")
    shutil.copy(slide, folder / "theirs.tif")
    rejects = cli(*TILES, "--max_rejects=1", expect=1).json["rejects"]
    messages = {os.path.basename(each["path"]): each["reason"] + each["remedy"] for each in rejects}
    expected = {
        "text.svs": "cannot open",
        "unscaled.tif": "--mpp",
        "glass.tif": "drop every tile",
        "dark.tif": "Pass --grayspace_fraction 1",
        "tiny.tif": "would span 64",
        "torn.tif": "damaged near",
        "theirs.tif": "--overwrite",
    }
    assert messages.keys() == expected.keys()
    assert all(expected[name] in message for name, message in messages.items())
    assert sorted(path.stem for path in tmp_path.glob("out/*.tfrecords")) == ["theirs"]
    assert cli(*TILES, "--max_rejects=7").json["changes"]["reused"] == 1
    marker = tmp_path / "out/theirs.unfinished"
    marker.touch()
    assert cli(*TILES, "--overwrite", "--max_rejects=6").json["files"] == 2
    assert not marker.exists()
    assert cli(*TILES, "--mpp=0.5", "--max_rejects=5").json["files"] == 3
    assert "no level near 10x" in cli(*changed(*TILES, "--tile_um=10x"), expect=1).err
    shutil.copy(slide, folder / "a.b.svs")
    assert "would both write" in cli(*TILES, expect=1).err


STAIN = np.random.default_rng(0).integers((150, 0, 100), (256, 90, 200), (320, 384, 3))


def png_tiles(cli, *flags):
    """Returns each tile's pixels, as TensorFlow decodes them, by its centre."""
    cli(*changed(*TILES, "--slides=s.tif", "--img_format=png", *flags))
    records = map(Tile.parse, read_payloads(["out/s.tfrecords"], ""))
    return {(int(e["loc_x"]), int(e["loc_y"])): e["image"].numpy() for e in records}


def around(pixels, x, y):
    return pixels[y - 32 : y + 32, x - 32 : x + 32]


@pytest.mark.parametrize(
    ("dtype", "low", "step", "options"),
    [
        ("uint16", 0, 16, {"tile": (128, 256), "compression": "zlib"}),
        (">u2", 0, 4, {"tile": (48, 48), "planarconfig": "separate"}),
        ("int16", -1000, 8, {"rowsperstrip": 50}),
        ("uint32", 2**31, 1, {"tile": (128, 128)}),
        ("float32", 0, 1 / 256, {"tile": (128, 128)}),
    ],
)
def test_a_deep_slide_is_refused_with_its_range_and_scaled_by_one(dtype, low, step, options, cli):
    values = (low + STAIN * step).astype(dtype)
    stored = np.moveaxis(values, 2, 0) if "planarconfig" in options else values
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite("s.tif", stored, photometric="rgb", **scale, **options)
    (reject,) = cli(*changed(*TILES, "--slides=s.tif"), expect=1).json["rejects"]
    assert f"values from {low} to {str(values.max())[:5]}" in reject["reason"]
    assert "--value_range" in reject["remedy"]
    tiles = png_tiles(cli, f"--value_range={low},{low + 255 * step}")
    assert len(tiles) == 30
    assert all(np.array_equal(tile, around(STAIN, *at)) for at, tile in tiles.items())


def test_a_deep_ome_slide_has_its_levels_and_its_scale(cli):
    values = (STAIN * 16).astype(np.uint16)
    sizes = {f"PhysicalSize{axis}": 250 for axis in "XY"}
    sizes |= {f"{key}Unit": "nm" for key in sizes}
    with tifffile.TiffWriter("s.tif", ome=True) as file:
        file.write(values, tile=(64, 64), subifds=1, photometric="rgb", metadata=sizes)
        file.write(values[::2, ::2], tile=(64, 64), subfiletype=1, photometric="rgb")
    tiles = png_tiles(cli, "--value_range=0,4080")
    assert len(tiles) == 6
    for (x, y), tile in tiles.items():
        assert np.array_equal(tile, around(STAIN[::2, ::2], x // 2, y // 2))


def test_a_range_within_8_bits_stretches_a_slide_of_8_and_another_leaves_it(cli):
    write_flat("s.tif", (STAIN // 3).astype(np.uint8))
    for high, factor in (85, 3), (4095, 1):
        tile = png_tiles(cli, f"--value_range=0,{high}")[32, 32]
        assert np.array_equal(tile, STAIN[:64, :64] // 3 * factor)


@pytest.mark.parametrize(
    ("name", "shape", "options", "cause"),
    [
        ("s.ome.tif", (3, 256, 256), {"metadata": {"axes": "CYX"}}, "3 channels"),
        ("s.ome.tif", (2, 4, 256, 256), {"metadata": {"axes": "ZCYX"}}, "2 focal planes and 4"),
        ("s.qptiff", (5, 256, 256), {"metadata": None, "software": "PerkinElmer-QPI"}, "5 "),
        ("s.tif", (3, 256, 256), {"planarconfig": "separate"}, "3 channels"),
        ("s.tif", (256, 256, 2), {"planarconfig": "contig"}, "2 channels"),
        ("s.svs", (2, 256, 256), {"description": "Aperio |MPP = 0.5", "metadata": None}, "2 "),
        ("s.tif", (4, 256, 256), {"photometric": "rgb", "planarconfig": "separate"}, "4 channels"),
        ("s.tif", (256, 256), {}, "one channel"),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_fluorescence_is_never_taken_for_rgb(name, shape, options, cause, dtype, cli):
    os.mkdir("in")
    pixels = np.full(shape, 99, dtype)
    tifffile.imwrite(
        f"in/{name}", pixels, tile=(128, 128), **{"photometric": "minisblack"} | options
    )
    (reject,) = cli(*TILES, "--mpp=0.5", "--grayspace_fraction=1", expect=1).json["rejects"]
    assert cause in reject["reason"]
    assert "recordmill patches" in reject["remedy"]


def test_a_label_and_a_thumbnail_are_no_second_scan(cli):
    pixels = STAIN.astype(np.uint8)
    with tifffile.TiffWriter("s.tif") as file:
        file.write(pixels, tile=(128, 128), metadata=None)
        file.write(pixels[::8, ::8], metadata=None)
        file.write(pixels[:40, :90], metadata=None)
    assert np.array_equal(png_tiles(cli, "--mpp=0.5")[96, 32], around(pixels, 96, 32))


def test_a_slide_that_is_stored_turned_is_not_scrambled(cli):
    tifffile.imwrite("s.tif", STAIN.astype(np.uint8), tile=(64, 64), extratags=[(274, "H", 1, 3)])
    assert "stored turned" in cli(*changed(*TILES, "--slides=s.tif"), "--mpp=0.5", expect=1).out


def test_a_scanners_own_format_is_refused_unless_it_was_converted(slide, cli):
    slide.with_name("c.vsi").write_bytes(b"unread")
    slide.with_name("a.b.vsi").write_bytes(b"unread")
    (reject,) = cli(*TILES, "--plan", expect=1).json["rejects"]
    assert reject["path"].endswith("c.vsi")
    assert "does not read .vsi" in reject["reason"]


@pytest.mark.parametrize("is_grey", [False, True])
def test_sparse_signal_on_black_is_not_taken_for_glass(is_grey, cli):
    pixels = np.zeros((256, 512, 3), np.uint8)
    pixels[70:76, 200:206, 2] = 200
    write_flat("s.tif", pixels[..., 2] * np.uint16(16) if is_grey else pixels)
    tiles = png_tiles(cli, *(["--value_range=0,4080"] if is_grey else []))
    assert list(tiles) == [(224, 96)]
    assert np.array_equal(tiles[224, 96][..., 2], around(pixels, 224, 96)[..., 2])


def loader(folder, **options):
    return SlideDataset(folder, **{"wsi_ext": ".tif", "resolution": 64, "downsample": 3} | options)


def test_a_patch_covers_the_same_field_at_every_level(slide):
    full, labels = loader(slide.parent).get_minibatch_np(12)
    assert (full.shape, full.dtype, labels.shape) == ((12, 3, 64, 64), np.uint8, (12, 0))
    assert (full[:, 1] < 230).mean(axis=(1, 2)).min() > 0.2
    for lod in (1, 2, 3):
        side = 64 >> lod
        reduced = full.reshape(12, 3, side, -1, side, 64 // side).mean(axis=(3, 5))
        small = loader(slide.parent).get_minibatch_np(12, lod)[0]
        assert abs(small - reduced).mean() < abs(small - reduced[::-1]).mean() / 4
    assert np.array_equal(full, loader(slide.parent, num_threads=1).get_minibatch_np(12)[0])
    assert not np.array_equal(full, loader(slide.parent, seed=1).get_minibatch_np(12)[0])


def test_labels_own_masks_and_bounded_handles(tmp_path):
    for number in range(9):
        pixels = np.full((256, 512, 3), 255, np.uint8)
        pixels[:, :400] = number * 20
        write_flat(tmp_path / f"{number}.x.tif", pixels)
        save_image(
            tmp_path / f"masks/{number}.x_MASK.png",
            np.arange(64)[None].repeat(32, 0) < 8 * (number != 4),
        )
    np.save(tmp_path / "labels", np.arange(9.0)[:, None])
    options = {
        "mask_dir": tmp_path / "masks",
        "label_file": "labels.npy",
        "max_label_size": 1,
        "downsample": 2,
    }
    with pytest.raises(RecordmillError, match=r"4\.x\.tif: no patch"):
        loader(tmp_path, **options)
    before = psutil.Process().num_fds()
    patches = loader(tmp_path, skip_unusable=True, repeat=False, max_open_slides=2, **options)
    images, labels = patches.get_minibatch_np(20)
    assert sorted(labels[:, 0]) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert (images == 20 * labels[:, :, None, None]).all()
    assert patches._open.cache_info().currsize == 2
    assert psutil.Process().num_fds() <= before + 4
    with pytest.raises(OutOfRangeError):
        patches.get_minibatch_np(20)
    (tmp_path / "4.x.tif").unlink()
    with pytest.raises(RecordmillError, match="it has 9 rows"):
        loader(tmp_path, **options)


def test_masks_are_cached_also_for_a_read_only_folder(slide, tmp_path, monkeypatch):
    write = storage.write_bytes

    def unless_read_only(path, data):
        if path.startswith(str(slide.parent)):
            raise PermissionError
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_bytes", unless_read_only)
        loader(slide.parent)
    assert len(list(tmp_path.glob("cache/recordmill/*/a.b_MASK.png"))) == 1
    glass = loader(slide.parent, background="dark").get_minibatch_np(8)[0]
    assert (glass[:, 1] > 230).mean() > 0.5
    assert (slide.parent / "a.b_MASK.png").exists()
    monkeypatch.setattr("recordmill.loaders.tissue.find_tissue", None)
    assert (loader(slide.parent).get_minibatch_np(8)[0][:, 1] > 230).mean() < 0.4


def test_a_dark_background_is_not_taken_for_tissue(slide):
    pixels = np.zeros((512, 768, 3), np.uint8)
    pixels[:, :256, 0] = 200
    write_flat(slide, pixels)
    with pytest.raises(RecordmillError, match="background='dark'"):
        loader(slide.parent)
    assert loader(slide.parent, background="dark").get_minibatch_np(8)[0][:, 0].mean() > 50
    ids = np.zeros((32, 48), np.uint8)
    ids[:, :12], ids[0, -1] = 1, 2
    save_image(slide.with_name("a.b_MASK.png"), ids)
    assert loader(slide.parent).get_minibatch_np(8)[0][:, 0].mean() > 50


def test_an_empty_or_small_slide_is_an_error(slide, tmp_path):
    with pytest.raises(RecordmillError, match="a patch spans 2,048"):
        SlideDataset(slide.parent, ".tif")
    write_flat(slide, np.random.default_rng(0).integers(238, 243, (600, 600, 3), np.uint8))
    with pytest.raises(RecordmillError, match="no patch"):
        loader(slide.parent)


@pytest.mark.slow
@needs_real_data
def test_the_real_slides(cli, tmp_path):
    folder = REAL_DATA / "slides"
    mask = find_tissue(Slide(str(folder / "CMU-1-Small-Region.svs")), "bright")
    assert (mask.shape, round(mask.mean(), 3)) == ((2000, 1496), 0.293)
    summary = cli(
        "tiles", "--slides", folder, "--tile_px=128", "--tile_um=20x", "--output_dir=out", "--json"
    ).json
    assert summary["files"] == 2
    patches = SlideDataset(folder, ".ndpi", 128, 2, background="dark", mask_dir=tmp_path)
    whole = np.asarray(Slide(patches.slide_files[0]).thumbnail(500))
    assert patches.get_minibatch_np(32)[0][:, 0].mean(axis=(1, 2)).min() > 3 * whole[0, 0, 0]
