import itertools
import json
import shutil
import zlib

import h5py
import numpy as np
import pytest

import recordmill
from tests.helpers import (
    assert_balanced,
    coordinates_command,
    data_files,
    random_partitions,
    read_coordinates,
    read_payloads,
    save_volume,
)


def convert(cli, volumes, *more, margin="0,0,0", expect=0):
    return cli(
        *("coordinates", "--partition_volumes", volumes, "--margin", margin),
        *("--coordinate_output", "coords.gz", *more),
        expect=expect,
    )


@pytest.mark.parametrize("wanted", ["max", "MIN", "1e3"])
def test_volumes_are_pooled_balanced_and_mixed(wanted, cli):
    volumes = {"a": random_partitions((9, 20, 140)), "größer": random_partitions((30, 31, 32), 1)}
    first = save_volume("a.h5", volumes["a"].astype(">i4"), "group/af")
    second = save_volume("b.h5", volumes["größer"], chunks=(8, 8, 8), compression="gzip")
    pools = np.bincount(np.concatenate([v[1:-1, :, 3:-3].ravel() for v in volumes.values()]))[:255]
    pools = pools[pools > 0]
    per_partition = {"max": pools.max(), "MIN": pools.min(), "1e3": 1000}[wanted]

    summary = convert(
        cli, f"a:{first},größer:{second}", "--per_partition", wanted, "--json", margin="1,0,3"
    ).json

    centers, names = read_coordinates(["coords.gz"])
    assert_balanced(centers, names, volumes, (1, 0, 3), per_partition)
    assert (names[1:] != names[:-1]).mean() > 0.4
    assert summary["records"] == len(names)
    rows = summary["details"]["tables"]["partitions"]
    assert [row["voxels"] for row in rows] == pools.tolist()
    assert [row["repeats"] for row in rows] == (per_partition / pools).tolist()


def test_a_coordinate_beyond_32_bits(cli):
    with h5py.File("long.h5", "w") as file:
        dataset = file.create_dataset("af", (1, 2, 2**35 + 4), np.uint8, chunks=(1, 1, 4096))
        dataset[0, 0, 2**34] = 1
    convert(cli, "v:long.h5:af", margin=f"0,0,{2**34}")
    centers, _ = read_coordinates(["coords.gz"])
    assert len(centers) == 14
    assert (centers == [2**34, 0, 0]).all(axis=1).sum() == 7


@pytest.mark.parametrize(
    ("output", "flags", "name", "pattern"),
    [
        ("out/coords@3.gz", [], "coords-0000{}-of-00003.gz", "coords@3.gz"),
        ("out/coords@3", [], "coords-0000{}-of-00003", "coords@3"),
        ("out/c.tfrecord.gz", ["--shards", 3], "c-0000{}-of-00003.tfrecord.gz", "c@3.tfrecord.gz"),
        ("out/v1.2[a]", ["--shards", 3], "v1.2[a]-0000{}-of-00003", "v1.2[a]@3"),
    ],
)
def test_shards_have_the_trainers_names(output, flags, name, pattern, cli, tmp_path):
    summary = cli(*coordinates_command(tmp_path, *flags, "--json", output=output)).json
    files = data_files(tmp_path / "out")
    assert [file.name for file in files] == [name.format(shard) for shard in range(3)]
    assert summary["output"] == str(tmp_path / "out" / pattern)
    counts = [len(read_payloads([file])) for file in files]
    assert sum(counts) == summary["records"]
    assert max(counts) - min(counts) <= 1


def test_shards_without_records_are_valid_files(cli, tmp_path):
    cli(*coordinates_command(tmp_path, "--per_partition", 1, "--shards", 6))
    assert [len(read_payloads([file])) for file in data_files(tmp_path / "out")] == [
        1,
        1,
        1,
        1,
        0,
        0,
    ]


def test_auto_shards_hold_the_same_records(cli, tmp_path):
    cli(*coordinates_command(tmp_path))
    summary = cli(
        *coordinates_command(tmp_path, "--shards", "auto", "--json", output="auto/c.gz")
    ).json
    files = data_files(tmp_path / "auto")
    assert [file.name for file in files] == ["c-00000-of-00001.gz"]
    assert sorted(read_payloads(files)) == sorted(read_payloads([tmp_path / "out/coords.gz"]))
    assert summary["bytes"] == files[0].stat().st_size


def test_the_seed_decides_the_bytes(cli, tmp_path):
    for name, seed in (("a", 5), ("b", 5), ("c", 6)):
        cli(*coordinates_command(tmp_path, "--seed", seed, output=f"out/{name}"))
    a, b, c = (file.read_bytes() for file in data_files(tmp_path / "out"))
    assert a == b != c


def test_one_gzip_member_of_blocks_that_inflate_alone(cli, tmp_path):
    cli(*coordinates_command(tmp_path, "--per_partition", 80_000))
    stored = (tmp_path / "out/coords.gz").read_bytes()
    inflater = zlib.decompressobj(31)
    whole = inflater.decompress(stored)
    assert inflater.eof
    assert not inflater.unused_data

    table = np.load(tmp_path / "out/.recordmill/coords.gz.blocks.npy")
    frame_starts = np.cumsum(
        [0] + [len(p) + 16 for p in read_payloads([tmp_path / "out/coords.gz"])]
    )
    assert len(table) > 50
    assert table[-1].tolist() == [len(stored) - 10, len(whole), 320_000]
    for (start, offset, record), (stop, end, _) in itertools.pairwise(table):
        assert zlib.decompressobj(-15).decompress(stored[start:stop]) == whole[offset:end]
        assert frame_starts[record] == offset
    (file,) = json.loads((tmp_path / "out/.recordmill/coords.gz.manifest.json").read_text())[
        "files"
    ]
    assert (file["bytes"], file["crc32"]) == (len(stored), zlib.crc32(stored))


def test_the_plan_is_right_and_writes_nothing(cli, tmp_path):
    command = coordinates_command(tmp_path, "--shards", 2, "--json", side=40)
    plan = cli(*command, "--plan").json
    assert not (tmp_path / "out").exists()
    done = cli(*command).json
    for key in ("records", "files", "output"):
        assert plan[key] == done[key]
    assert plan["details"]["tables"] == done["details"]["tables"]
    assert plan["bytes"] == pytest.approx(done["bytes"], rel=0.1)


def damage_a_chunk(path, chunks):
    save_volume(path, random_partitions((64, 64, 64)), chunks=chunks, compression="gzip")
    with h5py.File(path) as file:
        offset = file["af"].id.get_chunk_info(0).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 40)
        file.write(bytes(range(60)))


def cut_short(path):
    save_volume(path, random_partitions((30, 30, 30)))
    path.write_bytes(path.read_bytes()[:9000])


BAD_VOLUMES = {
    "no such file": lambda path: None,
    "it is a folder": lambda path: path.mkdir(),
    "not an HDF5 file": lambda path: path.write_text("z,y,x\n" * 100),
    "The file has: raw/afs": lambda path: save_volume(path, np.zeros((3, 3, 3), int), "raw/afs"),
    "shape (4, 5), but a volume must be 3-D": lambda path: save_volume(path, np.zeros((4, 5), int)),
    "float32, not integers": lambda path: save_volume(path, np.zeros((3, 3, 3), np.float32)),
    "run 'recordmill partitions'": lambda path: save_volume(path, np.full((3, 3, 3), 256)),
    "the value -1": lambda path: save_volume(path, np.full((3, 3, 3), -1, np.int8)),
    "leaves nothing of its shape (2, 9, 9)": lambda path: save_volume(
        path, np.zeros((2, 9, 9), int)
    ),
    "every voxel is 255": lambda path: save_volume(path, np.full((3, 3, 3), 255)),
    "truncated": cut_short,
    "is damaged": lambda path: damage_a_chunk(path, (8, 8, 8)),
    "file is damaged": lambda path: damage_a_chunk(path, (64, 64, 64)),
}


@pytest.mark.parametrize("cause", BAD_VOLUMES)
@pytest.mark.parametrize("mode", [[], ["--plan"]])
def test_a_bad_volume_is_named_with_its_cause(cause, mode, cli, tmp_path):
    BAD_VOLUMES[cause](tmp_path / "bad.h5")
    good = save_volume("good.h5", random_partitions((5, 5, 5)))
    error = convert(cli, f"a:{good},b:bad.h5:af", *mode, margin="1,1,1", expect=1).err
    assert f"b:{tmp_path}/bad.h5:af: " in error
    assert cause in error
    assert not (tmp_path / "coords.gz").exists()


@pytest.mark.parametrize(
    "spec",
    [
        "af.h5",
        "af.h5:af",
        "v:af.h5:",
        ":af.h5:af",
        "gs://b/a.h5:af",
        r"C:\a.h5:af",
    ],
)
def test_a_malformed_volume_shows_the_form(spec, cli):
    assert "or NAME:PATH:DATASET" in convert(cli, spec, expect=2).err


@pytest.mark.parametrize("path", ["gs://bucket/a.h5", r"C:\data\a.h5", "/runs/12:30/a b.h5"])
def test_a_path_may_hold_colons(path):
    config = recordmill.CoordinatesConfig(
        partition_volumes=f"v:{path}:group/af", coordinate_output="c", margin="0,0,0"
    )
    (volume,) = config.partition_volumes
    assert (volume.name, volume.dataset) == ("v", "group/af")
    assert volume.path.endswith(path)


def test_duplicate_names_are_refused(cli):
    assert "the name 'v' is given to 2 volumes" in convert(cli, "v:a.h5:af,v:b.h5:af", expect=2).err


@pytest.mark.parametrize("mode", [[], ["--plan"]])
def test_too_little_disk(mode, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(2000, 1000, 1000)
    )
    command = coordinates_command(tmp_path, *mode)
    assert "Too little disk" in cli(*command, expect=1).err
    cli(*command, "--no-check_disk")
    # A mounted bucket may say that it has no size at all.
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 0))
    cli(*command, "--force")


def test_limits_refuse_at_once_and_can_be_raised(cli, tmp_path):
    with h5py.File("vast.h5", "w") as file:
        file.create_dataset("af", (10**6,) * 3, np.uint8, chunks=(64, 64, 64))
        file.create_dataset("coarse", (1100,) * 3, np.uint8, chunks=(1100,) * 3)
    assert "raise --max_voxels" in convert(cli, "v:vast.h5:af", expect=1).err
    assert "raise --max_block_mb" in convert(cli, "v:vast.h5:coarse", expect=1).err
    command = coordinates_command(tmp_path, "--per_partition", 100)
    assert "raise --max_records" in cli(*command, "--max_records", 399, expect=1).err
    cli(*command, "--max_records", 400)


def test_a_volume_compressed_by_a_plugin(tmp_path):
    import hdf5plugin

    from tests.helpers import run_process

    save_volume(tmp_path / "volume.h5", np.zeros((8, 8, 8), np.uint8), **hdf5plugin.Zstd())
    assert (
        json.loads(run_process(*coordinates_command(tmp_path, "--json")).stdout)["records"] == 512
    )
