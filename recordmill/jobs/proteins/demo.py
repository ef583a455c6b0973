"""Made-up proteins: ideal helices in a row, and ideal strands in a sheet, with no loops."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recordmill.jobs.proteins.structure import import_gemmi

_RESIDUES = {"A": "ALA", "D": "ASP", "E": "GLU", "F": "PHE", "I": "ILE", "K": "LYS", "L": "LEU"}
_ATOMS = ("N", "CA", "C", "O", "CB")
_TORSIONS = {"H": (-57, -47), "E": (-123, 120)}
_LENGTHS = {"H": 16, "E": 9}
_LOOP = 3
Points = NDArray[np.float64]


def _next_atom(
    a: Points, b: Points, c: Points, length: float, angle: float, torsion: float
) -> Points:
    along = (c - b) / np.linalg.norm(c - b)
    normal = np.cross(b - a, along)
    normal /= np.linalg.norm(normal)
    angle, torsion = np.radians([angle, torsion])
    across = np.cos(torsion) * np.cross(normal, along) + np.sin(torsion) * normal
    return np.asarray(c + length * (np.sin(angle) * across - np.cos(angle) * along))


@functools.cache
def _element(kind: str) -> Points:
    """Returns (residues, 5, 3) along x. A strand's hydrogen bonds point along y."""
    phi, psi = _TORSIONS[kind]
    n, ca, c = np.array([[0, 0, 0], [1.458, 0, 0], [2.009, 1.422, 0]])
    residues = []
    for _ in range(_LENGTHS[kind]):
        o, cb = (
            _next_atom(n, ca, c, 1.231, 120.5, psi + 180),
            _next_atom(c, n, ca, 1.53, 110.5, -122.5),
        )
        residues.append([n, ca, c, o, cb])
        n = _next_atom(n, ca, c, 1.329, 116.2, psi)
        ca = _next_atom(ca, c, n, 1.458, 121.7, 180)
        c = _next_atom(c, n, ca, 1.525, 111.2, phi)
    atoms = np.array(residues)
    x, y = atoms[-1, 1] - atoms[0, 1], atoms[4, 3 if kind == "E" else 4] - atoms[4, 2]
    axes = np.array([x, np.cross(np.cross(x, y), x), np.cross(x, y)])
    return np.asarray((atoms - atoms[:, :3].mean((0, 1))) @ (axes.T / np.linalg.norm(axes, axis=1)))


def _fold(length: int, rng: np.random.Generator) -> tuple[str, Points]:
    """Returns each position's kind of element and its atoms, which in a loop are NaN."""
    kinds, atoms, placed = "", np.full((length, 5, 3), np.nan), {"H": 0, "E": 0}
    while len(kinds) + _LENGTHS[kind := "HEE"[rng.integers(3)]] <= length:
        # A half turn about z makes a helix face its neighbour, and a strand antiparallel.
        turned = (
            _element(kind) * (-1, -1, 1)
            if placed[kind] // (1 if kind == "H" else 2) % 2
            else _element(kind)
        )
        shift = (0, 9.0 * placed[kind], 30) if kind == "H" else (0, 4.8 * placed[kind], 0)
        atoms[len(kinds) :][: _LENGTHS[kind]] = turned + shift
        kinds += kind * _LENGTHS[kind] + "C" * _LOOP
        placed[kind] += 1
    return kinds.ljust(length, "C")[:length], atoms


def write_protein(folder: str | os.PathLike[str], name: str, length: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    kinds, atoms = _fold(length, rng)
    sequence = "".join(rng.choice(list(_RESIDUES), length))
    paths = {
        kind: Path(folder, kind, f"{name}.{kind}") for kind in ("fasta", "ccmpred", "ss3", "pdb")
    }
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    paths["fasta"].write_text(f">{name}\n{sequence}\n")
    is_near = np.linalg.norm(atoms[:, None, 4] - atoms[:, 4], axis=2) < 8
    np.savetxt(
        paths["ccmpred"], rng.uniform(0, 0.3, is_near.shape) + is_near * rng.random(is_near.shape)
    )
    np.savetxt(paths["ss3"], [[0.1 + 0.7 * (kind == each) for each in "HEC"] for kind in kinds])
    paths["pdb"].write_text(
        "".join(
            f"ATOM  {5 * at + slot + 1:5}  {atom:3} {_RESIDUES[sequence[at]]} "
            + f"{name[-1]}{at + 1:4}    "
            + "{:8.3f}{:8.3f}{:8.3f}  1.00  0.00\n".format(*atoms[at, slot])
            for at in range(length)
            for slot, atom in enumerate(_ATOMS)
            if kinds[at] != "C"
        )
    )


def _write_models(folder: Path) -> None:
    """Predicted models, a language model's contacts, one FASTA file, and MMseqs2's clusters."""
    names = [f"model{number}" for number in range(10)]
    (folder / "contacts").mkdir(parents=True)
    (folder / "pdb").mkdir()
    with tempfile.TemporaryDirectory() as scratch, open(folder / "all.fasta", "w") as fasta:
        for seed, name in enumerate(names):
            write_protein(scratch, "A", 60 + 5 * seed, seed)
            fasta.write(Path(scratch, "fasta/A.fasta").read_text().replace(">A", f">{name}"))
            scores = np.loadtxt(Path(scratch, "ccmpred/A.ccmpred"), np.float32)
            np.save(folder / f"contacts/{name}.npy", np.pad(scores, 1))
            text = Path(scratch, "pdb/A.pdb").read_text()
            text = text.replace("  0.00\n", " 41.50\n", 10).replace("  0.00\n", " 92.25\n")
            (folder / f"pdb/{name}.pdb").write_text(text)
    rows = (f"{names[at - at % 2]}\t{name}\n" for at, name in enumerate(names))
    (folder / "clusters.tsv").write_text("".join(rows))


def protein_commands(folder: str) -> Iterator[list[str]]:
    import_gemmi()
    chains = os.path.join(folder, "chains")
    if not os.path.exists(chains):
        for number in range(6):
            write_protein(chains, f"demo{number}_A", 80 + 15 * number, seed=number)
    models = Path(folder, "predicted")
    if not models.exists():
        _write_models(models)
    yield ["proteins", "--data_dir", chains, "--output_dir", os.path.join(folder, "proteins")]
