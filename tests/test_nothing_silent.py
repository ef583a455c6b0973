"""Inputs that are legal but odd: their values are kept, or a message names the cause."""

import os

import h5py
import numpy as np
import pytest
import tifffile

from recordmill import RecordReader
from recordmill.jobs.facies.demo import make_channels, write_gslib
from recordmill.jobs.pairs import convert
from recordmill.jobs.pairs.demo import write_pairs
from recordmill.jobs.proteins.demo import write_protein
from tests.helpers import coordinates_command, run_process, save_image, save_volume, snapshot

PAIRS = ["pairs", "--image_dir=in", "--mask_suffix=_mask.png", "--output_dir=out", "--json"]
PAIRS += ["--train_size=0.5", "--validation_size=0.25"]
PROTEINS = ["proteins", "--data_dir=in", "--output_dir=out", "--json"]
PYRAMIDS = ["pyramids", "--image_dir=in", "--label_file=t.csv", "--no-shuffle", "--output_dir=out"]


def notes(outcome):
    return " ".join(outcome.json["details"]["notes"])


def renumbered(new):
    return lambda line: f"{line[:22]}{new(int(line[22:26])):>5}{line[27:]}"


STRUCTURES = {
    "negative numbers": renumbered(lambda number: f"{number - 30} "),
    "insertion codes": renumbered(lambda number: f"{number // 3}{' AB'[number % 3]}"),
    "numbers that restart": renumbered(lambda number: f"{number % 25} "),
    "falling numbers": renumbered(lambda number: f"{100 - number} "),
    "no chain id": lambda line: f"{line[:21]} {line[22:]}",
    "AMBER's names": lambda line: line.replace("ASP", "ASH").replace("LYS", "LYN"),
    "names of four letters": lambda line: line.replace("GLU ", "GLUH"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STRUCTURES)
def test_numbering_and_naming_move_no_residue(kind, cli, tmp_path):
    write_protein(tmp_path / "in", "p_A", 110, seed=1)
    cli(*PROTEINS)
    clean = RecordReader("out")[0]
    assert len(RecordReader("out", decode="schema")[0]["boxes"])
    path = tmp_path / "in/pdb/p_A.pdb"
    path.write_text("".join(map(STRUCTURES[kind], path.read_text().splitlines(True))))
    cli(*PROTEINS, "--force")
    assert RecordReader("out")[0] == clean


def test_a_poorly_covered_protein_is_named(cli, tmp_path):
    write_protein(tmp_path / "in", "p_A", 110, seed=1)
    path = tmp_path / "in/pdb/p_A.pdb"
    path.write_text("".join(path.read_text().splitlines(True)[:45]))
    assert "--min_coverage" in cli(*PROTEINS, expect=1).err
    said = notes(cli(*PROTEINS, "--min_coverage=0"))
    assert all(each in said for each in ("under two thirds", "without a box", "p_A"))


@pytest.mark.parametrize("fault", ["gone", "renamed", "short"])
def test_a_virtual_dataset_needs_its_sources(fault, cli, tmp_path):
    layout = h5py.VirtualLayout((8, 4, 4), "uint8")
    for number in range(2):
        save_volume(f"part{number}.h5", np.full((4, 4, 4), number, np.uint8))
        layout[4 * number : 4 * number + 4] = h5py.VirtualSource(
            f"part{number}.h5", "af", (4, 4, 4)
        )
    with h5py.File("volume.h5", "w") as file:
        file.create_virtual_dataset("af", layout)
    assert cli(*coordinates_command(tmp_path, "--json")).json["records"] == 128
    os.remove("part1.h5")
    if fault != "gone":
        depth, name = (2, "af") if fault == "short" else (4, "other")
        save_volume("part1.h5", np.ones((depth, 4, 4), np.uint8), name)
    assert "part1.h5" in cli(*coordinates_command(tmp_path), expect=1).err
    if fault == "renamed":
        # In a process of its own, since HDF5 can crash as that ends.
        flags = ["--output_volume=o.h5:af", "--thresholds=0.5", "--lom_radius=1,1,1"]
        run_process("partitions", "--input_volume=volume.h5:af", *flags, expect=1)


def write_table(tmp_path, cells):
    for number in range(len(cells)):
        save_image(tmp_path / f"in/s{number}.png", np.full((4, 4), 99, np.uint8))
    rows = "".join(f"s{number}.png,{cell}\n" for number, cell in enumerate(cells))
    (tmp_path / "t.csv").write_text(f"file,kind\n{rows}")


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        (["AA", "Aa", "aa"], ["--literal_cells=kind=*"]),
        (["+", "-", "++"], []),
        (["cat;dog", "cat;cow", "cow;dog"], []),
        (["1.1", "1.10", "2"], ["--label_type=classes", "--literal_cells=kind=*"]),
        (["007", "7", "07"], ["--label_type=classes", "--literal_cells=kind=*"]),
        (["NA", "EU", "SA"], ["--label_type=classes", "--literal_cells=kind=*"]),
    ],
)
def test_class_names_are_text(cells, flags, cli, tmp_path):
    write_table(tmp_path, cells)
    rows = cli(*PYRAMIDS, *flags, "--json").json["details"]["tables"]["labels"]
    columns = np.load("out/out-rxx.labels").argmax(axis=1)
    assert [rows[column]["meaning"] for column in columns] == [f"kind: {cell}" for cell in cells]


def test_a_rerun_names_changed_class_numbers(cli, tmp_path):
    write_table(tmp_path, ["cat", "dog"])
    cli(*PYRAMIDS)
    write_table(tmp_path, ["cat", "dog", "ant"])
    assert "Class numbers changed" not in cli(*PYRAMIDS).out
    assert "kind: cat was 0 and is 1" in cli(*PYRAMIDS, "--classes=ant,cat,dog").out


def test_comments_are_not_grid_values(cli, tmp_path):
    write_gslib(path := tmp_path / "m.gslib", make_channels(4, 16)[0])
    cli("facies", "--models=m.gslib", "--output_dir=clean")
    lines = path.read_text().splitlines(True)
    path.write_text("".join([*lines[:40], "# 1 2 0 1\n", *lines[40:], "# 2 2 2 2\n"]))
    cli("facies", "--models=m.gslib", "--output_dir=out")
    assert list(RecordReader("out")) == list(RecordReader("clean"))


@pytest.mark.parametrize(
    ("dpi", "cause"), [((72, 72), "default"), ((1200, 1200), "default"), ((50800, 25400), "down")]
)
def test_a_doubtful_scale_needs_mpp(dpi, cause, cli):
    pixels = np.broadcast_to(np.uint8([200, 40, 90]), (256, 256, 3))
    tifffile.imwrite("s.tif", pixels, tile=(128, 128), resolution=dpi, resolutionunit="INCH")
    command = ["tiles", "--slides=s.tif", "--tile_px=32", "--tile_um=64", "--output_dir=out"]
    assert cause in cli(*command, expect=1).err
    assert cli(*command, "--mpp=0.5", "--json").json["records"] == 4


def test_a_rerun_says_what_is_gone_and_what_moved(cli, tmp_path):
    write_pairs(tmp_path / "in", 8, 16, 16)
    cli(*PAIRS, "--no-shuffle")
    for name in ("0.jpg", "0_mask.png"):
        os.remove(f"in/patient00/{name}")
    for mode in (["--plan"], []):
        said = notes(cli(*PAIRS, "--no-shuffle", "--split_mode=exact", *mode))
        assert "Gone from the dataset, 1 in all: patient00/0.jpg" in said
        assert "patient01/4.jpg from val to train" in said


@pytest.mark.parametrize("error", [KeyError("odd"), MemoryError(), PermissionError(13, "No")])
def test_whatever_one_input_raises_is_its_reject(error, cli, tmp_path, monkeypatch):
    write_pairs(tmp_path / "in", 4, 16, 16)
    encode = convert.encode_mask

    def failing(mask, *more):
        if mask.path.endswith("2_mask.png"):
            raise error
        return encode(mask, *more)

    with monkeypatch.context() as patch:
        patch.setattr(convert, "encode_mask", failing)
        (reject,) = cli(*PAIRS, "--max_rejects=1").json["rejects"]
    assert reject["path"].endswith("2.jpg")
    may_pass = not isinstance(error, KeyError)
    assert cli(*PAIRS, "--max_rejects=1").json["records"] == 3 + may_pass


def test_a_name_that_is_not_utf_8_is_a_reject(cli, tmp_path):
    write_pairs(tmp_path / "in", 4, 16, 16)
    for end in (b".jpg", b"_mask.png"):
        os.rename(b"in/patient00/1" + end, b"in/patient00/caf\xe9" + end)
    (reject,) = cli(*PAIRS, "--max_rejects=1").json["rejects"]
    assert (reject["path"][-11:], reject["reason"]) == ("caf\\xe9.jpg", "its name is not UTF-8.")


def test_a_flag_given_twice_adds_up_or_is_an_error(cli, tmp_path):
    command = coordinates_command(tmp_path, "--plan", "--json")
    assert cli(*command, "--partition_volumes=w:volume.h5:af").json["inputs"] == 2
    for twice in (["--seed=1", "--seed=2"], ["--job_name=a", "--job_name=b"]):
        assert "given twice" in cli(*command, *twice, expect=2).err


@pytest.mark.parametrize(
    "text",
    [
        "seed: " + "[" * 5000,
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    ids=["depth", "aliases"],
)
def test_a_run_config_has_limits(text, cli, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    assert "it nests over 20 deep, or its aliases" in cli("run", "job.yaml", expect=2).err
    assert list(snapshot(tmp_path)) == ["job.yaml"]


def test_a_stacks_chunks_and_a_grids_windows_have_limits(cli):
    with h5py.File("s.h5", "w") as file:
        file.create_dataset("s", (4000, 1024, 1024), np.uint8, chunks=(2000, 1024, 1024))
    error = cli("pyramids", "--stack=s.h5:s", "--output_dir=out", expect=1).err
    assert "--max_block_mb" in error
    np.save("grid.npy", np.zeros((2000, 2000), np.uint8))
    flags = ["--models=grid.npy", "--resolution=256", "--stride=1", "--output_dir=out"]
    assert "--max_cells" in cli("facies", *flags, expect=1).err
