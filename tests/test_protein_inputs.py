"""Every form in which a protein's inputs may come, and splits by cluster."""

import shutil
from pathlib import Path

import gemmi
import numpy as np
import pytest

from recordmill import Protein, RecordmillError, RecordReader, protein_labels
from recordmill.jobs.proteins.demo import write_protein
from recordmill.jobs.proteins.homologues import family_heads
from tests.helpers import REAL_DATA, needs_real_data, read_payloads

PROTEINS = ["proteins", "--data_dir=in", "--output_dir=out", "--shards=1", "--json"]
EXACT = "--split_mode=exact"
SPLIT = [*PROTEINS, "--train_size=0.5", "--validation_size=0.25"]
LENGTH = 70


def written():
    return read_payloads(sorted(Path("out/records").glob("*.tfrecord")), "")


def sequence_of(name):
    return "".join(Path(f"in/fasta/{name}.fasta").read_text().splitlines()[1:])


def replacing(kind, suffix, write, *flags):
    """Returns a form: it rewrites one kind of file for a protein, and gives the flags."""

    def form(name):
        values = np.loadtxt(old := Path(f"in/{kind}/{name}.{kind}"))
        old.unlink()
        if isinstance(
            text := write(path := old.with_suffix(suffix), values, sequence_of(name)), str
        ):
            path.write_text(text)
        return flags

    return form


def pairs_of(scores, first):
    """Gives a pair twice only if its two scores differ."""
    for (i, j), score in np.ndenumerate(scores):
        if score != scores[j, i] or (i <= j and (score or i + j == 0 or i == len(scores) - 1)):
            yield i + first, j + first, repr(float(score))


def as_rr(_, scores, sequence):
    lines = [sequence[at : at + 50] for at in range(0, len(sequence), 50)]
    lines += [f"{i} {j} 0 8 {score}" for i, j, score in pairs_of(scores, 1)]
    head = "PFRMAT RR\nTARGET T0999\nAUTHOR 1234-5678-9000\nREMARK 1 2 3\nMETHOD any\nMODEL  1\n"
    return head + "\n".join([*lines, "END\n"])


def as_rows(first, between, head=""):
    return lambda _, scores, __: (
        head + "".join(between.join(map(str, row)) + "\r\n" for row in pairs_of(scores, first))
    )


def as_predictor(head, order):
    def write(_, scores, sequence):
        rows = (
            f"{at + 1:4} {letter} {'HEC'[row.argmax()]}  "
            + " ".join(repr(float(row["HEC".index(state)])) for state in order)
            for at, (letter, row) in enumerate(zip(sequence, scores, strict=True))
        )
        return head + "\n".join(rows) + "\n"

    return write


def as_distogram(path, scores, _):
    bins = np.stack([1 - scores, scores / 2, scores / 2, 0 * scores], axis=-1)
    np.savez(path, dist=bins, omega=bins)


def in_one_fasta(name):
    with open("all.fasta", "a") as file:
        file.write(
            f">{name[:4].upper()}_1|Chains Q, Z[auth {name[-1]}]|any\r\n{sequence_of(name)}\r\n"
        )
    Path(f"in/fasta/{name}.fasta").unlink()
    return ["--fasta=all.fasta"]


def in_the_structure(suffix):
    def form(name):
        structure = gemmi.read_pdb(str(path := Path(f"in/pdb/{name}.pdb")))
        structure.setup_entities()
        entity = structure.get_entity_of(structure[0][0].get_polymer())
        entity.full_sequence = gemmi.expand_one_letter_sequence(
            sequence_of(name), gemmi.ResidueKind.AA
        )
        is_cif = suffix == ".cif"
        text = (
            structure.make_mmcif_document().as_string() if is_cif else structure.make_pdb_string()
        )
        path.unlink()
        path.with_suffix(suffix).write_text(text)
        Path(f"in/fasta/{name}.fasta").unlink()
        return ["--seqres"]

    return form


PSIPRED = "# PSIPRED VFORMAT (PSIPRED V4.0)\n\n"
RAPTORX = "#DeepConCNF_SS3: three-state\n#probabilities are in the order of H E C, the 3 types\n\n"
FORMS = {
    "npy": replacing("ccmpred", ".npy", lambda path, s, _: np.save(path, np.asfortranarray(s))),
    "npz": replacing(
        "ccmpred", ".npz", lambda path, s, _: np.savez_compressed(path, contacts=s[None], x=s * 2)
    ),
    "tokens": replacing(
        "ccmpred", ".npy", lambda path, s, _: np.save(path, np.pad(s, 1)), "--strip_tokens=both"
    ),
    "rr": replacing("ccmpred", ".rr", as_rr),
    "rows": replacing("ccmpred", ".txt", as_rows(1, " ")),
    "rows-from-0": replacing("ccmpred", ".csv", as_rows(0, ",", "i,j,score\r\n")),
    "psipred": replacing("ss3", ".ss2", as_predictor(PSIPRED, "CHE")),
    "psipred-as-ss3": replacing("ss3", ".ss3", as_predictor(PSIPRED, "CHE")),
    "raptorx": replacing("ss3", ".ss3", as_predictor(RAPTORX, "HEC")),
    "headed": replacing(
        "ss3", ".ss3", lambda path, s, _: np.savetxt(path, s[:, [2, 0, 1]], header="C,H,E")
    ),
    "one-fasta": in_one_fasta,
    "seqres": in_the_structure(".pdb"),
    "mmcif": in_the_structure(".cif"),
}


@pytest.fixture
def protein(tmp_path):
    write_protein(tmp_path / "in", "1abcA", LENGTH, seed=1)
    return "1abcA"


@pytest.fixture(params=["made-up", pytest.param("real", marks=needs_real_data)])
def names(request, tmp_path):
    if request.param == "real":
        shutil.copytree(REAL_DATA / "proteins", tmp_path / "in", copy_function=shutil.copyfile)
        for folder in (tmp_path / "in").glob("**/"):
            folder.chmod(0o755)
    else:
        request.getfixturevalue("protein")
    return [path.stem for path in tmp_path.glob("in/fasta/*")]


@pytest.mark.slow
def test_every_form_gives_the_same_records(names, cli, tmp_path):
    cli(*PROTEINS)
    expected = written()
    assert len(expected) == len(names)
    (tmp_path / "in").rename(tmp_path / "plain")
    for label, form in FORMS.items():
        shutil.rmtree("in", ignore_errors=True)
        shutil.copytree("plain", "in")
        flags, *_ = map(form, names)
        assert cli(*PROTEINS, *flags).json["status"] == "done"
        assert written() == expected, label


def test_a_distogram_is_added_up_on_request(protein, cli):
    np.savetxt(path := f"in/ccmpred/{protein}.ccmpred", scores := np.loadtxt(path) / 2)
    replacing("ccmpred", ".npz", as_distogram)(protein)
    assert "arrays dist, omega. Name the" in cause(cli)
    assert "70 x 70 x 4: a distogram of 4 bins" in cause(cli, "--contact_key=dist")
    cli(*PROTEINS, "--contact_key=dist", "--contact_bins=1-2")
    assert np.array_equal(Protein.decode(*written()).image[..., 0], scores)


def cause(cli, *flags):
    return " ".join(cli(*PROTEINS[:-1], *flags, expect=1).err.split())


def saved(change):
    return replacing("ccmpred", ".npy", lambda path, s, _: np.save(path, change(s)))


def typed(kind, suffix, text):
    return replacing(kind, suffix, lambda *_: text)


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (saved(lambda s: np.pad(s, 1)), "start and end tokens. If so, pass --strip_tokens both"),
        (saved(lambda s: np.pad(s, (1, 0))), "--strip_tokens start, or end"),
        (saved(lambda s: s[1:]), "it is 69 x 70, but the sequence calls for 70 x 70"),
        (saved(lambda s: s.astype(object)), "pickled objects"),
        (saved(lambda s: s * np.nan), "row 1, column 1 is NaN"),
        (saved(lambda s: np.full(s.shape, 2**53 + 1)), "float64 would round"),
        (typed("ccmpred", ".npy", "text"), "NumPy cannot read it"),
        (typed("ccmpred", ".txt", "3 9 0.5\n"), "counted from 0 or from 1"),
        (typed("ccmpred", ".txt", "0 70 0.5\n"), "names residue 70"),
        (typed("ccmpred", ".rr", "1 9 0 6 .5\n1 9 6 8 .2\n"), "pair 1, 9 has several scores"),
        (typed("ccmpred", ".rr", "1 9 8 20 .9\n"), "such as 8 and 20, are not the bounds"),
        (typed("ccmpred", ".csv", "1,9,.1,.2,.9\n2,9,.1,.3,.8\n"), "are not the bounds"),
        (typed("ccmpred", ".rr", "RMODE 2\n1 9" + " .1" * 11), "13 numbers, as a distogram has"),
        (typed("ccmpred", ".rr", "MODEL 1\n1 9 .5\nEND\nMODEL 2\n"), "it holds 2 models"),
        (typed("ccmpred", ".rr", "W" * LENGTH + "\n1 9 .5\n"), "its residue 1 is W"),
        (typed("ss3", ".ss2", "0 0 1\n" * LENGTH), "as PSIPRED's do"),
        (replacing("ss3", ".ss3", as_predictor("", "CHE")), "not those of its highest scores"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_score_is_refused(form, words, protein, cli):
    form(protein)
    assert words in cause(cli)


def test_logits_and_distances_do_not_pass_for_scores(protein, cli):
    places = np.arange(LENGTH)
    distances = 3.8 * abs(places - places[:, None]) ** 0.5
    saved(lambda _: distances)(protein)
    for matrix in distances / 10, np.triu(distances), distances:
        np.save(f"in/ccmpred/{protein}.npy", matrix)
        assert "seems to hold distances" in cause(cli)
    cli(*PROTEINS, "--raw_contacts")
    assert np.array_equal(Protein.decode(*written()).image[..., 0], distances)
    np.save(f"in/ccmpred/{protein}.npy", np.ones((8, LENGTH, LENGTH)))
    assert "Save their softmax" in cause(cli, "--contact_bins=0-3")


@pytest.mark.parametrize("triangle", [np.triu, np.tril])
def test_one_triangle_of_scores_holds_both_ways(triangle, protein, cli):
    scores = np.loadtxt(f"in/ccmpred/{protein}.ccmpred")
    scores = (scores + scores.T) / 2
    saved(lambda _: triangle(scores))(protein)
    cli(*PROTEINS)
    assert np.array_equal(Protein.decode(*written()).image[..., 0], scores)


def test_a_structure_that_is_cut_off_or_mostly_absent_is_refused(protein, cli):
    in_the_structure(".pdb")(protein)
    path = Path(f"in/pdb/{protein}.pdb")
    lines = ["HEADER    MADE UP\n", *path.read_text().splitlines(True)]
    path.write_text("".join(lines[:-60]))
    assert "it ends within chain A" in cause(cli, "--seqres")
    path.write_text("".join([*lines[:60], "END\n"]))
    assert "lower --min_coverage" in cause(cli, "--seqres")
    assert "under two thirds" in cli(*PROTEINS, "--seqres", "--min_coverage=0.1").out


def test_a_place_in_a_repeat_is_stated_or_refused(protein, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sequence = sequence_of(protein)
    alone = protein_labels(f"in/pdb/{protein}.pdb", sequence, "A")
    structure = gemmi.read_pdb(f"in/pdb/{protein}.pdb")
    structure.setup_entities()
    entity = structure.get_entity_of(structure[0][0].get_polymer())
    entity.full_sequence = gemmi.expand_one_letter_sequence(sequence * 2, gemmi.ResidueKind.AA)
    for residue in structure[0][0]:
        residue.label_seq = residue.seqid.num + LENGTH
        residue.seqid.num += 500
    structure.write_pdb("twice.pdb")
    structure.make_mmcif_document().write_file("twice.cif")
    with pytest.raises(RecordmillError, match="at several places"):
        protein_labels("twice.pdb", sequence * 2, "A")
    assert protein_labels("twice.cif", sequence * 2, "A").observed == "-" * LENGTH + alone.observed


def test_sparse_rows_are_mirrored_and_secondary_structure_may_be_left_out(protein, cli):
    typed("ccmpred", ".txt", "3 9 0.5\n")(protein)
    shutil.rmtree("in/ss3")
    Path("in/ccmpred").rename("in/contacts")
    assert "Or pass --no-ss3" in cause(cli)
    assert (
        "channels 1 to 6 of each image are 0" in cli(*PROTEINS, "--no-ss3", "--first_residue=1").out
    )
    image = Protein.decode(*written()).image
    assert np.argwhere(image).tolist() == [[2, 8, 0], [8, 2, 0]]


def test_other_files_in_the_folders_make_no_protein(protein, cli):
    Path("in/ccmpred/README.txt").write_text("notes")
    np.save("in/ccmpred/mean.npy", [1])
    assert cli(*PROTEINS).json["inputs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 100])
def test_an_alphafold_models_doubtful_residues_are_unobserved(scale, protein, cli):
    lines = (structure := Path(f"in/pdb/{protein}.pdb")).read_text().splitlines()
    is_sure = [not 20 < int(line[22:26]) < 36 for line in lines]
    cli(*PROTEINS)
    whole = Protein.decode(*written())
    structure.write_text("\n".join(line for line, sure in zip(lines, is_sure, strict=True) if sure))
    cli(*PROTEINS)
    expected = Protein.decode(*written())._replace(name="P12345")
    assert 0 < len(expected.boxes) < len(whole.boxes)
    structure.unlink()
    model = "".join(
        f"{line[:60]}{(0.7 if sure else 0.69) * scale:6.2f}\n"
        for line, sure in zip(lines, is_sure, strict=True)
    )
    (structure := Path("in/pdb/AF-P12345-F1-model_v4.pdb")).write_text(model)
    Path("all.fasta").write_text(f">other\nAC\n>sp|P12345|ANY_HUMAN any\n{sequence_of(protein)}\n")
    for kind in ("ccmpred", "ss3"):
        Path(f"in/{kind}/{protein}.{kind}").rename(f"in/{kind}/P12345.{kind}")
    assert "or pass --chain" in cause(cli, "--fasta=all.fasta")
    flags = ["--fasta=all.fasta", "--chain=A", "--min_plddt=70"]
    assert "without files: other" in cli(*PROTEINS, *flags).out
    assert written() == [expected.encode()]
    assert "no residue has a pLDDT of 90" in cause(cli, *flags[:2], "--min_plddt=90")
    structure.write_text(f"EXPDTA    X-RAY DIFFRACTION\n{model}")
    assert "not applied to experimental" in cli(*PROTEINS, *flags).out
    assert written() == [whole._replace(name="P12345").encode()]
    assert "states no full sequence" in cause(cli, "--seqres", "--chain=A")


@pytest.fixture
def family(tmp_path):
    names = [f"protein_of_family_{number}{member}_A" for number in range(4) for member in "xy"]
    for seed, name in enumerate(names):
        write_protein(tmp_path / "in", name, 40, seed)
    return names


def splits():
    return {
        record["name"]: split
        for split in ("train", "val", "test")
        for record in RecordReader("out", split=split, decode="schema")
    }


def mmseqs(names):
    return "".join(f"{names[at - at % 2]}\t{name}\n" for at, name in enumerate(names))


def cd_hit(names, longest=99):
    return "".join(
        f">Cluster {at // 2}\n0\t40aa, >{names[at][:longest]}... at 92.50%\n"
        f"1\t40aa, >{names[at + 1][:longest]}... *\n"
        for at in range(0, len(names), 2)
    )


@pytest.mark.parametrize("write", [mmseqs, cd_hit, lambda names: cd_hit(names, 19)])
def test_homologues_stay_together(write, family, cli):
    Path("clusters").write_text(write(family))
    summary = cli(*SPLIT, "--clusters=clusters").json
    found = splits()
    assert all(
        found[one] == found[other] for one, other in zip(family[::2], family[1::2], strict=True)
    )
    assert summary["splits"]["train"] == {"inputs": 4, "records": 4}
    Path("clusters").write_text(write(family[2:]))
    assert "it is in no cluster" in cause(cli, "--train_size=0.5", "--clusters=clusters", EXACT)


def test_clusters_of_the_pdbs_headers_go_by_their_first_word(cli, tmp_path):
    for seed, name in enumerate(names := ["1abcA", "2abcA", "3abcB", "4abcB"]):
        write_protein(tmp_path / "in", name, 40, seed)
        in_one_fasta(name)
    Path("clusters").write_text(mmseqs([f"{name[:4].upper()}_1|Chains" for name in names]))
    cli(*PROTEINS, "--fasta=all.fasta", "--clusters=clusters", "--train_size=0.5")
    train = [each["name"] for each in RecordReader("out", split="train", decode="schema")]
    assert sorted(train) in (names[:2], names[2:])


def test_splits_come_and_go_and_records_are_reused(family, cli):
    def files():
        return sorted(path.name for path in Path("out/records").glob("*.tfrecord"))

    cli(*PROTEINS)
    plain = written()
    Path("table.csv").write_text("name,kind\n" + "".join(f"{name},{name[-3]}\n" for name in family))
    assert cli(*SPLIT).json["changes"]["reused"] == 8
    assert files() == [f"{split}-new_train_ss3_0.tfrecord" for split in ("test", "train", "val")]
    assert sorted(written()) == sorted(plain)
    cli(*SPLIT, "--samples=table.csv", "--stratify_column=kind", "--keep_columns=kind", EXACT)
    assert {each["kind"] for each in RecordReader("out", split="val", decode="schema")} == {
        "x",
        "y",
    }
    assert "--split_mode exact" in cli(*PROTEINS, expect=2).err
    cli(*PROTEINS, EXACT)
    assert (files(), written()) == (["new_train_ss3_0.tfrecord"], plain)


@pytest.mark.parametrize("mutations", [0, 3])
def test_one_sequence_and_its_mutants_share_a_split(mutations, cli, tmp_path):
    for number in range(12):
        write_protein(tmp_path / "in", name := f"p{number}_A", 50, seed=number % 4)
        letters = list(sequence_of(name))
        letters[number : number + mutations] = "W" * mutations
        Path(f"in/fasta/{name}.fasta").write_text("".join(letters))
    cli(*SPLIT)
    found = splits()
    assert all(found[f"p{number}_A"] == found[f"p{number % 4}_A"] for number in range(12))


def test_families_have_homologues_and_fragments_but_not_all_with_one_tag():
    rng, letters = np.random.default_rng(0), list("ACDEFGHIKLMNPQRSTVWY")
    tag = "MGSSHHHHHHSSGLVPRGSH"
    families = []
    for _ in range(20):
        ancestor = rng.choice(letters, 200)
        relative = np.where(rng.random(200) < 0.25, rng.choice(letters, 200), ancestor)
        members = ancestor, np.delete(relative, range(90, 97)), ancestor[120:170]
        families.append([tag + "".join(each) for each in members])
    heads = family_heads([each for family in families for each in family])
    assert heads == {each: min(family) for family in families for each in family}
