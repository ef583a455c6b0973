import gzip
import re

import gemmi
import numpy as np
import pytest

from recordmill import Protein, RecordReader
from recordmill.jobs.proteins.demo import write_protein
from tests.helpers import capped, changed, read_payloads, run_process

PROTEINS = ["proteins", "--data_dir=in", "--output_dir=out", "--json"]


@pytest.fixture
def files(tmp_path):
    write_protein(tmp_path / "in", "1abcA", 70, seed=1)
    return {
        kind: tmp_path / f"in/{kind}/1abcA.{kind}" for kind in ("fasta", "ccmpred", "ss3", "pdb")
    }


@pytest.mark.parametrize(
    ("shards", "compression"), [("auto", "none"), ("auto", "gzip"), (3, "gzip")]
)
def test_tensorflow_reads_the_records(shards, compression, cli, tmp_path):
    import tensorflow as tf

    lengths = {"e_A": 60, "d_A": 17, "c_B": 120, "b_A": 50, "a_A": 90}
    for seed, (name, length) in enumerate(lengths.items()):
        write_protein(tmp_path / "in", name, length, seed)
    (tmp_path / "list").write_text("\ufeff# mine\r\n\r\n" + "\r\n".join(lengths))
    command = [*PROTEINS, "--names=list", f"--shards={shards}", f"--compression={compression}"]
    plan, summary = cli(*command, "--plan").json, cli(*command).json
    assert plan["bytes"] == pytest.approx(summary["bytes"], rel=0.3)
    paths = sorted(map(str, tmp_path.glob("out/records/new_train_ss3*")))
    assert paths[0].endswith("new_train_ss3_0.tfrecord" + ".gz" * (compression == "gzip"))
    dataset = tf.data.TFRecordDataset(paths, "GZIP" * (compression == "gzip")).map(Protein.parse)
    assert dataset.element_spec["image"].shape[2] == 7
    records = list(dataset.as_numpy_iterator())
    names = [record["name"].decode() for record in records]
    assert names == list(lengths) if shards == 3 else sorted(names) == sorted(lengths)
    for name, record, ours in zip(
        names, records, RecordReader(paths, decode="schema"), strict=True
    ):
        ss3 = np.loadtxt(tmp_path / f"in/ss3/{name}.ss3")
        contacts = np.loadtxt(tmp_path / f"in/ccmpred/{name}.ccmpred")
        assert record["image"][3, 16].tolist() == [contacts[3, 16], *ss3[3], *ss3[16]]
        assert all(np.array_equal(record[key], ours[key]) for key in ("image", "boxes", "masks"))
    assert records[names.index("d_A")]["masks"].shape == (0, 17, 17)
    assert cli(*command).json["status"] == "up to date"


def as_mmcif(text, chain="A"):
    structure = gemmi.read_pdb_string(text)
    structure.setup_entities()
    structure[0][0].name = chain
    return structure.make_mmcif_document().as_string()


def with_alternates(text):
    """A worse copy of each atom first, a second model, and a calcium ion."""
    lines = (
        f"{line[:16]}A{line[17:30]}   9.000{line[38:54]}  0.30\n{line[:16]}B{line[17:]}\n"
        for line in text.splitlines()
    )
    ion = "HETATM 9999 CA    CA A 900       1.000   1.000   1.000  1.00  0.00\n"
    return f"MODEL        1\n{''.join(lines)}{ion}ENDMDL\nMODEL        2\n{ion}ENDMDL\n"


@pytest.mark.parametrize(
    ("kind", "suffix", "change"),
    [
        (
            "fasta",
            "fa",
            lambda text: "\ufeff; note\n\n" + re.sub("(\\w{9})", "\\1 \r\n", text.lower()) + "*",
        ),
        ("fasta", "FASTA", lambda text: text.split()[1]),
        (
            "ccmpred",
            "ccmpred",
            lambda text: "# by CCMpred\n\n" + text.replace(" ", "\t") + "#>META> {}",
        ),
        ("ccmpred", "ccmpred.gz", lambda text: text.replace(" ", ", ").replace("\n", ",\r\n")),
        ("ss3", "ss3", lambda text: "\ufeff3-state scores\nH,E,C\n" + text.replace(" ", ",")),
        ("ss3", "ss3", lambda text: text.replace(" ", ";").replace(".", ",")),
        ("pdb", "cif.gz", as_mmcif),
        ("pdb", "pdb", with_alternates),
        (
            "pdb",
            "ent.gz",
            lambda text: "\ufeff" + re.sub("(?m)^(?=.{12} N  .{6}  20)", "TER\r\n", text),
        ),
        ("pdb", "pdb", lambda text: text.replace("A   5 ", "A   4A")),
    ],
)
def test_ordinary_files_read_as_clean_ones(kind, suffix, change, files, cli, tmp_path):
    cli(*changed(*PROTEINS, "--shards=1", "--output_dir=clean"))
    data = change(files[kind].read_text()).encode()
    files[kind].unlink()
    files[kind].with_suffix(f".{suffix}").write_bytes(
        gzip.compress(data) if "gz" in suffix else data
    )
    (tmp_path / "list").write_text("1ABC_A \n")
    cli(*PROTEINS, "--shards=1", "--names=list")
    assert list(RecordReader(tmp_path / "out")) == list(RecordReader(tmp_path / "clean"))


@pytest.mark.parametrize("name", ["1abc_AB", "1abcAB"])
def test_a_chain_id_of_several_letters(name, files, cli, tmp_path):
    files["pdb"].with_name("1abc.cif").write_text(as_mmcif(files["pdb"].read_text(), "AB"))
    files.pop("pdb").unlink()
    for path in files.values():
        path.rename(path.with_stem(name))
    cli(*PROTEINS, "--shards=1")
    (payload,) = read_payloads(tmp_path.glob("out/records/*.tfrecord"), "")
    assert Protein.decode(payload).name == name
    assert len(Protein.decode(payload).boxes)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("ss3", None, "it is missing"),
        ("fasta", None, "it is missing"),
        ("pdb", lambda text: text.replace(" A ", " b "), "no chain A. Its chains are b."),
        ("pdb", lambda text: "<html>", "no atoms"),
        ("pdb", lambda text: as_mmcif(text)[:-30], "not a readable mmCIF"),
        ("pdb", lambda text: re.sub(".* O  .*\n", "", text), "N, CA, C and O"),
        ("ss3", lambda text: text + "0 0 1", "71 x 3, but the sequence calls for 70 x 3"),
        ("ss3", lambda text: text + "0 0", "line 71 has 2 numbers"),
        ("ss3", lambda text: text + "0 NA 0", "line 71 has 'NA'"),
        ("ss3", lambda text: "NA 0 1\n" + text, "line 1 has 'NA'"),
        ("ccmpred", lambda text: "nan " + text.partition(" ")[2], "row 1, column 1 is NaN"),
        ("fasta", lambda text: ">x\n" + "WYC" * 23 + "W", "not this sequence"),
        ("fasta", lambda text: text * 2, "2 sequences"),
        ("fasta", lambda text: text + "--", "position 71"),
        ("fasta", lambda text: "\0".join(text), "UTF-16"),
        ("fasta", lambda text: text + "A" * 7000, "at least 2,849 MB"),
    ],
)
def test_rejects(kind, change, message, files, cli, tmp_path):
    write_protein(tmp_path / "in", "2xyzB", 50, seed=2)
    files[kind].write_text(change(files[kind].read_text())) if change else files[kind].unlink()
    summary = cli(*PROTEINS, "--shards=1", "--max_rejects=1").json
    (reject,) = summary["rejects"]
    assert reject["reason"].startswith("protein 1abcA: ")
    assert message in reject["reason"]
    assert summary["records"] == 1


def test_boxes_count_towards_the_size_limit(cli, tmp_path):
    write_protein(tmp_path / "in", "a_A", 130, seed=1)
    assert "over the limit of 1." in cli(*PROTEINS, "--max_record_mb=1", "--plan", expect=1).err
    assert "over the limit of 1." in cli(*PROTEINS, "--max_record_mb=1", "--shards=1", expect=1).err


@pytest.mark.slow
def test_a_gzip_bomb_is_refused_under_a_memory_cap(files, tmp_path):
    files["fasta"].unlink()
    files["fasta"].with_suffix(".fasta.gz").write_bytes(gzip.compress(b"A" * 2**24) * 400)
    result = run_process(*PROTEINS, "--plan", expect=1, cwd=tmp_path, **capped(2500))
    assert "--max_text_mb" in result.stderr


def test_duplicate_names_and_missing_folders(files, cli, tmp_path):
    (tmp_path / "list").write_text("1abcA\n\n1abc_A\n")
    assert "line 3 is already on line 1" in cli(*PROTEINS, "--names=list", expect=1).err
    assert "--ss3_dir" in cli(*PROTEINS, "--ss3_dir=in/pdb", expect=1).err
    assert "--data_dir" in cli("proteins", "--output_dir=out", expect=2).err
    (tmp_path / "job.yaml").write_text("job: proteins\ndata_dir: in\ndataset_dir: o\nprefix: p")
    assert (
        cli("run", "job.yaml", "--plan", "--json")
        .json["output"]
        .endswith("o/records/p_[0-9]*.tfrecord")
    )
