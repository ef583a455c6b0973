"""Segmentations in any format, to partitions and to coordinates that keep to their boxes."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import recordmill
from recordmill.jobs.partitions import plan
from recordmill.jobs.partitions.demo import make_segmentation
from tests.array_files import SAVERS, precomputed
from tests.helpers import (
    REAL_DATA,
    assert_balanced,
    load_volume,
    needs_real_data,
    random_partitions,
    read_coordinates,
    save_volume,
    snapshot,
)
from tests.older_formats import as_format_2

CELLS = np.unique(make_segmentation(40, 12), return_inverse=True)[1].astype(np.uint16)[:30, :36]
FLAGS = "--lom_radius=3,3,2", "--thresholds=0.3,0.6", "--min_size=100"


def partitions(cli, source, *more, output="af.h5:af", **options):
    return cli(
        "partitions", "--input_volume", source, "--output_volume", output, *FLAGS, *more, **options
    )


@pytest.fixture
def expected(cli):
    partitions(cli, save_volume("cells.h5", CELLS), output="expected.h5:af")
    return load_volume("expected.h5:af")


@pytest.mark.parametrize("form", ["zarr2", "n5", "precomputed", "pillow-tiff", "slices", "nii.gz"])
def test_any_format_gives_the_same_partitions(form, expected, cli, tmp_path):
    partitions(cli, path := SAVERS[form](tmp_path / "v", CELLS))
    assert np.array_equal(load_volume("af.h5:af")[0], expected[0])
    assert (
        partitions(cli, f"{path}/" if path.is_dir() else path, "--json").json["status"]
        == "up to date"
    )


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize("form", ["sharded", "precomputed", "ome-tiff", "nii.gz"])
def test_fib25_in_other_formats(form, cli, tmp_path):
    cells = load_volume(f"{REAL_DATA}/volumes/fib25_segmentation.h5:stack")[0]
    cli(
        *("partitions", "--input_volume", SAVERS[form](tmp_path / "v", cells)),
        *("--output_volume=af.zarr", "--lom_radius=24,24,24"),
        "--thresholds=0.025,0.05,0.075,0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9",
    )
    theirs = load_volume(f"{REAL_DATA}/volumes/fib25_partitions.h5:af")[0]
    assert np.array_equal(zarr.open_array("af.zarr")[...], theirs)


def test_axes_can_be_named(expected, cli):
    np.save("xyz.npy", CELLS.T)
    partitions(cli, "xyz.npy", "--axes=xyz")
    assert np.array_equal(load_volume("af.h5:af")[0], expected[0])


def test_zarr_output_is_written_block_by_block(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_BLOCK_SIDE", 64)
    source = save_volume("cells.h5", np.tile(CELLS, (1, 2, 4)))
    partitions(cli, source)
    assert (
        partitions(cli, source, "--json", "--direct_num_workers=1", output="af.zarr").json["files"]
        == 5
    )
    (values, attributes), stored = load_volume("af.h5:af"), zarr.open_array("af.zarr")
    assert np.array_equal(stored[...], values)
    assert dict(stored.attrs) == {name: each.tolist() for name, each in attributes.items()}
    cli("verify", "af.zarr")
    cli("report", "af.zarr")
    assert "Three slices" in (tmp_path / "report.html").read_text()
    assert "Some pictures" not in (tmp_path / "report.html").read_text()

    command = "coordinates", "--partition_volumes=v:af.zarr", "--margin=2,3,3", "--per_partition=50"
    cli(*command, "--coordinate_output=c.gz")
    assert_balanced(*read_coordinates(["c.gz"]), {"v": values}, (2, 3, 3), 50)
    (tmp_path / "af.zarr/c.0.1.1").unlink()
    assert "c.0.1.1 is missing" in cli(*command, "--coordinate_output=c.gz", expect=1).err
    assert "is an input" in partitions(cli, "af.zarr", output="af.zarr", expect=2).err
    zarr.open_group("theirs.zarr")["raw"] = CELLS
    assert (
        "other arrays" in partitions(cli, source, "--overwrite", output="theirs.zarr", expect=1).err
    )


def test_ignored_ids_give_no_coordinate(expected, cli):
    partitions(cli, "cells.h5", "--ignore_ids=0,3")
    values, attributes = load_volume("af.h5:af")
    assert np.array_equal(values, np.where(np.isin(CELLS, [0, 3]), 255, expected[0]))
    assert 0 not in attributes["partition_counts"][0]


@pytest.mark.slow
def test_one_command_from_a_segmentation(expected, cli):
    command = (
        "coordinates",
        "--segmentations=v:cells.h5",
        *FLAGS,
        "--json",
        "--coordinate_output=o/c.gz",
    )
    assert cli(*command, "--plan").json["job"] == "partitions"
    summary = cli(*command).json
    cli(
        "coordinates",
        "--partition_volumes=v:expected.h5",
        "--margin=2,3,3",
        "--coordinate_output=c.gz",
    )
    assert np.array_equal(read_coordinates(["o/c.gz"])[0], read_coordinates(["c.gz"])[0])
    assert cli(*command, "--plan").json["records"] == summary["records"]
    assert cli(*command).json["status"] == "up to date"
    cli(*command, "--ignore_ids=3")
    x, y, z = read_coordinates(["o/c.gz"])[0].T
    assert 3 not in CELLS[z, y, x]
    cli("verify", "o")


def test_fields_of_view_keep_to_their_boxes(cli):
    values, margin = random_partitions((20, 30, 40)), (1, 2, 3)
    cli(
        *("coordinates", "--partition_volumes", f"v:{save_volume('v.h5', values)}"),
        *("--margin=1,2,3", "--coordinate_output=train.gz", "--validation_output=val.gz"),
        *("--bounding_boxes", "(0,0,0),(25,30,20)", "--bounding_boxes", "v:20,10,5,20,20,15"),
        "--holdout_boxes=v:10,8,4,14,12,9",
    )
    included, held = [np.s_[:, :, :25], np.s_[5:, 10:, 20:]], np.s_[4:13, 8:20, 10:24]

    def covered(box):
        (inside := np.zeros(values.shape, bool))[box] = True
        padded = np.pad(inside, [(each, each) for each in margin])
        return np.lib.stride_tricks.sliding_window_view(padded, (3, 5, 7)).mean(axis=(3, 4, 5))

    allowed = {
        "train.gz": ((covered(included[0]) == 1) | (covered(included[1]) == 1))
        & (covered(held) == 0),
        "val.gz": covered(held) == 1,
    }
    for name, where in allowed.items():
        usable = np.where(where, values, 255)
        most = np.bincount(usable.ravel())[:255].max()
        assert_balanced(*read_coordinates([name]), {"v": usable}, (0, 0, 0), most)


HELD_OUT = "--holdout_boxes=0,0,0,12,12,4"


def draw(cli, *flags, output="out/train.gz", **options):
    if not Path("v.h5").exists():
        save_volume("v.h5", random_partitions((12, 12, 12)), "af")
    volumes = "--partition_volumes=v:v.h5:af", "--margin=1,1,1"
    return cli("coordinates", *volumes, f"--coordinate_output={output}", *flags, **options)


def depths(path):
    return {int(each["center"][2]) for each in recordmill.RecordReader(path, decode="schema")}


@pytest.mark.parametrize(
    ("sharding", "validation"),
    [
        ("--shards=2", "out/val.gz"),
        ("--shards=auto", "out/held/val.gz"),
        ("--shard_size=10kB", "out/val.gz"),
    ],
)
def test_validation_is_drawn_as_a_run_of_its_own_would(sharding, validation, cli):
    summary = draw(cli, HELD_OUT, sharding, f"--validation_output={validation}", "--json").json
    draw(cli, "--bounding_boxes=0,0,0,12,12,4", output="alone/val.gz")
    assert Path(validation).read_bytes() == Path("alone/val.gz").read_bytes()
    assert depths(summary["output"]) == set(range(5, 11))
    assert depths(validation) == {1, 2}
    cli("verify", "out")


def test_training_and_validation_change_together(cli):
    validation = "--validation_output=out/val.gz"
    draw(cli, HELD_OUT, validation)
    before = snapshot("out")
    other_box = "--holdout_boxes=0,0,8,12,12,4"
    draw(cli, other_box, validation, "--max_records=500", expect=1)
    assert snapshot("out") == before
    draw(cli, other_box)
    assert not Path("out/val.gz").exists()
    cli("checkout", "out", 1)
    assert (depths("out/train.gz"), depths("out/val.gz")) == (set(range(5, 11)), {1, 2})
    assert len(recordmill.load("out/val.gz")) == len(read_coordinates(["out/val.gz"])[0])
    assert draw(cli, HELD_OUT, validation, "--json").json["status"] == "up to date"
    draw(cli, HELD_OUT, "--validation_output=out/held/val.gz")
    assert depths("out/held/val.gz") == {1, 2}
    assert not Path("out/val.gz").exists()
    assert "Put it in" in draw(cli, HELD_OUT, "--validation_output=val.gz", expect=2).err


@pytest.mark.parametrize("is_still_wanted", [True, False])
def test_validation_with_a_manifest_of_its_own_is_taken_over(is_still_wanted, cli):
    draw(cli, "--bounding_boxes=0,0,0,12,12,4", output="out/val.gz")
    draw(cli, HELD_OUT)
    validation = "--validation_output=out/val.gz"
    assert "belongs to another" in draw(cli, HELD_OUT, validation, expect=1).err
    as_format_2("out", "val.gz")
    as_format_2("out", "train.gz", validation_output=str(Path("out/val.gz").absolute()))

    flags = ["--holdout_boxes=0,0,8,12,12,4", *([validation] if is_still_wanted else [])]
    draw(cli, *flags, "--plan")
    draw(cli, *flags)
    if is_still_wanted:
        assert depths("out/val.gz") == {9, 10}
    else:
        assert not Path("out/val.gz").exists()
    cli("verify", "out")
    cli("checkout", "out", 1)
    assert depths("out/val.gz") == {1, 2}
    cli("verify", "out")


def test_keep_versions_reaches_the_partitions(cli):
    save_volume("cells.h5", CELLS[:12, :12, :12])
    command = "coordinates", "--segmentations=v:cells.h5", *FLAGS, "--coordinate_output=o/c.gz"
    cli(*command)
    cli(*command, "--ignore_ids=0", "--keep_versions=1")
    for dataset in ("o/c.gz", "o/v.partitions.h5"):
        assert [each["version"] for each in cli("versions", dataset, "--json").json] == [2]


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--holdout_boxes=0,0,0,5,5", 2, "six numbers"),
        ("--holdout_boxes=w:0,0,0,5,5,5", 2, "must begin with one of v"),
        ("--bounding_boxes=0,0,0,20,30,40", 1, "leaves its size of x, y, z = (40, 30, 20)"),
        ("--validation_output=val.gz", 2, "needs --holdout_boxes"),
        ("--ignore_ids=1", 2, "needs --segmentations"),
    ],
)
def test_boxes_that_cannot_be_meant(flag, status, message, cli):
    volume = save_volume("v.h5", random_partitions((20, 30, 40)))
    command = "coordinates", f"--partition_volumes=v:{volume}", "--margin=1,1,1"
    assert message in cli(*command, "--coordinate_output=c.gz", flag, expect=status).err


def test_axes_are_spelt_out_and_swaps_are_noted(expected, cli, tmp_path):
    plan = partitions(cli, "cells.h5", "--plan").out
    assert "3 along x (width), 3 along y (height) and 2 along z (depth)" in plan
    assert "swapped" not in plan
    command = "coordinates", "--partition_volumes=v:expected.h5", "--coordinate_output=c.gz"
    plan = cli(*command, "--margin=2,3,3", "--plan").out
    assert "2 along z (depth), 3 along y (height) and 3 along x (width)" in plan
    assert "swapped" not in plan
    assert "--margin looks swapped, since it is the reverse" in cli(*command, "--margin=3,3,2").out
    thick = precomputed(tmp_path / "thick", CELLS)
    command = "partitions", "--input_volume", thick, "--output_volume=t.zarr", "--thresholds=0.5"
    assert "a voxel measures 40 along z" in cli(*command, "--lom_radius=2,8,9", "--plan").out
    assert "swapped" not in cli(*command, "--lom_radius=9,8,2", "--plan").out
