import functools
import hashlib
import json
import random
import shutil
import textwrap

import numpy as np
import pytest

from recordmill import RecordReader, protein_labels
from recordmill.jobs.proteins.alignment import _blosum62, align
from recordmill.jobs.proteins.contacts import _strands_pair
from recordmill.jobs.proteins.demo import write_protein
from recordmill.jobs.proteins.structure import Chain
from tests.helpers import REAL_DATA, needs_real_data


def test_ideal_elements(tmp_path):
    write_protein(tmp_path, "a_A", 130, seed=1)
    sequence = (tmp_path / "fasta/a_A.fasta").read_text().split()[1]
    labels = protein_labels(tmp_path / "pdb/a_A.pdb", sequence.lower(), "A")
    intended = np.array(list("HEC"))[np.loadtxt(tmp_path / "ss3/a_A.ss3").argmax(axis=1)]
    found = np.array(list(labels.ss3))
    assert (found == intended)[found != "C"].all()
    assert (found != "C").sum() > 0.6 * (intended != "C").sum()
    assert [letter == "-" for letter in labels.observed] == (intended == "C").tolist()
    assert set(labels.boxes[:, 4]) == {1, 2, 3}
    assert np.array_equal(labels.masks.sum(axis=0), labels.masks.sum(axis=0).T)


def test_blosum62():
    scores = [_blosum62()[ord(one), ord(other)] for one, other in ("WW", "AA", "IV", "WN", "XX")]
    assert scores == [11, 4, 3, -4, -1]


def best_alignment(letters, free, sequence):
    """Tries every path from the end. Lower steps win ties: pair, skip a letter, skip a residue."""

    @functools.cache
    def best(row, column, later):
        if not row and not column:
            return 0, (), ()
        ways = []
        for step, (down, left) in enumerate([(1, 1), (0, 1), (1, 0)]):
            if row >= down and column >= left:
                score, steps, pairs = best(row - down, column - left, step)
                if step == 0:
                    score += int(_blosum62()[ord(letters[row - 1]), ord(sequence[column - 1])])
                elif step == 2 or not free[row]:
                    score -= 1 if later == step else 11
                ways.append((score, (-step, *steps), pairs + (row - 1 if down else -1,) * left))
        return max(ways)

    return list(best(len(letters), len(sequence), 0)[2])


def test_alignment_agrees_with_a_search_of_every_path():
    rng = random.Random(0)
    for _ in range(300):
        sequence = "".join(rng.choices("AWWCGX", k=rng.randint(1, 14)))
        letters = (
            "".join(
                letter + "G" * rng.choice([0] * 8 + [1, 2])
                for letter in sequence
                if rng.random() < 0.7
            )
            or "A"
        )
        breaks = [rng.random() < 0.2 for _ in letters[1:]]
        atoms = np.zeros((len(letters), 5, 3))
        atoms[1:] += 9 * np.cumsum(breaks)[:, None, None]
        expected = best_alignment(letters, [True, *breaks, True], sequence)
        assert align(Chain(letters, atoms), sequence).tolist() == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("x... .x.. ..x. ...x", True),
        ("x.. .x. ..x", False),
        ("x.. x.. .x. ..x", True),
        ("xxxx", False),
    ],
)
def test_strands_need_four_steps(rows, expected):
    assert _strands_pair(np.array([list(row) for row in rows.split()]) == "x") == expected


def without_atoms(atom, numbers):
    def edit(folder, name):
        lines = (path := folder / f"pdb/{name}.pdb").read_text().splitlines(keepends=True)
        gone = [
            line[:4] == "ATOM" and line[12:16].strip() == atom and int(line[22:26]) in numbers
            for line in lines
        ]
        path.write_text(
            "".join(line for line, is_gone in zip(lines, gone, strict=True) if not is_gone)
        )

    return edit


def rewritten(kind, change):
    def edit(folder, name):
        path = folder / f"{kind}/{name}.{kind}"
        path.write_bytes("".join(map(change, path.read_text().splitlines(keepends=True))).encode())

    return edit


def cut_to(kept):
    def edit(folder, name):
        rewritten("fasta", lambda line: line if line[0] == ">" else line.strip()[kept])(
            folder, name
        )
        for kind, columns in (("ss3", slice(None)), ("ccmpred", kept)):
            path = folder / f"{kind}/{name}.{kind}"
            np.savetxt(path, np.loadtxt(path)[kept, columns])

    return edit


EDITS = {
    "wrapped_fasta": rewritten("fasta", lambda line: textwrap.fill(line, 60) + "\n"),
    "crlf_fasta": rewritten("fasta", lambda line: line.strip() + "\r\n"),
    "mse": rewritten(
        "pdb",
        lambda line: (
            f"HETATM{line[6:17]}MSE{line[20:]}"
            if line[17:20] == "MET" and line[:4] == "ATOM"
            else line
        ),
    ),
    "no_oxygen": without_atoms("O", [35]),
    "no_ca": without_atoms("CA", [35]),
    "no_cb": without_atoms("CB", range(18, 23)),
    "cut_start": cut_to(slice(7, None)),
    "cut_end": cut_to(slice(-3)),
}


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize("case", [None, *EDITS])
def test_the_real_proteins_and_their_edits(case, cli, tmp_path):
    folder = shutil.copytree(REAL_DATA / "proteins", tmp_path / "in")
    facts = json.loads((folder / "expected.json").read_text())
    assert facts["variants"].keys() == EDITS.keys()
    expected = {name: each | each.get("corrected", {}) for name, each in facts["proteins"].items()}
    if case:
        variant = facts["variants"][case]
        EDITS[case](folder, variant["base"])
        expected = {variant["base"]: variant["corrected"]}
    (tmp_path / "names").write_text("\n".join(expected))
    cli("proteins", "--data_dir=in", "--names=names", "--dataset_dir=out", "--shards=1")
    records = RecordReader(tmp_path / "out", decode="generic")
    for (name, wanted), record in zip(expected.items(), records, strict=True):
        sequence = "".join((folder / f"fasta/{name}.fasta").read_text().split()[1:])
        labels = protein_labels(folder / f"pdb/{name}.pdb", sequence, name[-1])
        hashed = {
            "masks": "label/gt_masks",
            "combined_mask": "label/encoded",
            "image": "image/encoded",
        }
        found = {
            "length": record["image/height"][0],
            "ss3": labels.ss3,
            "observed": labels.observed,
            "num_instances": record["label/num_instances"][0],
            "boxes": np.frombuffer(record["label/gt_boxes"][0], "<f4").reshape(-1, 5).tolist(),
        } | {
            f"{key}_sha256": hashlib.sha256(record[each][0]).hexdigest()
            for key, each in hashed.items()
        }
        wanted.pop("corrected", None)
        assert {key: found[key] for key in wanted} == wanted
