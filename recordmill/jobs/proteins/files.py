"""A protein's four files: finding them by its name, and reading the three that are plain text."""

import re
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError
from recordmill.formats import storage
from recordmill.formats.storage import FileInfo
from recordmill.formats.text import parse_numbers, read_text
from recordmill.schemas.proteins import ProteinsConfig

# In the order of preference.
SUFFIXES = {
    "fasta": ("fasta", "fa", "faa"),
    "ccmpred": ("ccmpred",),
    "ss3": ("ss3",),
    "pdb": ("pdb", "ent", "cif", "mmcif"),
}
_PDB_NAME = re.compile(r"(\d[A-Za-z0-9]{3})[_:.-]?([A-Za-z0-9]*)")


def name_key(name: str) -> str:
    """Returns the same for 1jjhA, 1jjh_A and 1JJH:A. A chain's letter case matters."""
    found = _PDB_NAME.fullmatch(name)
    return found[1].lower() + found[2] if found else name


def entry_key(name: str) -> str | None:
    """Returns the code of the entry that holds a chain, such as 1jjh."""
    found = _PDB_NAME.fullmatch(name)
    return found and found[1].lower()


def chain_ids(name: str) -> list[str]:
    """Returns what the name's chain id may be, the likeliest first."""
    if found := re.search(r"[_:.-]([A-Za-z0-9]+)$", name):
        return [found[1], name[-1]]
    found = _PDB_NAME.fullmatch(name)
    return [found[2], name[-1]] if found and found[2] else [name[-1]]


class Folder:
    """The files of one kind, by the protein's name."""

    def __init__(self, path: str, kind: str) -> None:
        self.path, self.kind = path, kind
        ranked = defaultdict(list)
        suffixes = SUFFIXES[kind]
        shape = re.compile(rf"(?:.*/)?(.+)\.({'|'.join(suffixes)})(\.gz)?", re.I)
        self.tree = storage.walk(path)
        for name, file in self.tree.files.items():
            if found := shape.fullmatch(name):
                rank = suffixes.index(found[2].lower()), bool(found[3])
                ranked[name_key(found[1])].append((rank, found[1], file))
        self._ranked = {key: sorted(files) for key, files in ranked.items()}
        if not ranked:
            raise RecordmillError(
                f"{path} has no .{suffixes[0]} file. Check --data_dir, or give --{kind}_dir."
            )

    def names(self) -> dict[str, str]:
        return {key: files[0][1] for key, files in self._ranked.items()}

    def find(self, name: str) -> tuple[str, FileInfo]:
        """Returns a file, and the name as that spells it."""
        files = self._ranked.get(name_key(name))
        if not files and self.kind == "pdb":
            files = self._ranked.get(entry_key(name) or "")
        if not files:
            wanted = f"{self.path}/{name}.{SUFFIXES[self.kind][0]}"
            raise InputError(wanted, "it is missing.", "Add it, or leave the protein out.")
        (rank, spelling, file), *others = files
        if others and others[0][0] == rank:
            raise InputError(file.path, f"{others[0][2].path} has the same name.", "Remove one.")
        return spelling, file


def read_names(path: str, config: ProteinsConfig) -> list[str]:
    names: dict[str, tuple[str, int]] = {}
    for number, line in enumerate(read_text(path, config.max_text_mb).splitlines(), 1):
        for name in re.findall(r"""[^\s,;"']+""", line.partition("#")[0]):
            if (key := name_key(name)) in names:
                reason = f"{name} on line {number:,} is already on line {names[key][1]:,}."
                raise InputError(path, reason, "List each protein once.")
            names[key] = name, number
    if not names:
        raise InputError(path, "it holds no name.", "Give one per line, such as 1jjhA.")
    return [name for name, _ in names.values()]


def read_sequence(path: str, config: ProteinsConfig) -> str:
    text = re.sub(r"(?m)^\s*?[;#].*", "", read_text(path, config.max_text_mb))
    _, *entries = re.split(r"(?m)^[ \t]*>.*", text)
    if len(entries) > 1:
        raise InputError(path, f"it holds {len(entries):,} sequences.", "Keep only this chain's.")
    sequence = "".join((entries or [text])[0].split()).removesuffix("*")
    if odd := re.search("[^A-Za-z]", sequence):
        reason = f"position {odd.start() + 1:,} of its sequence is '{odd[0]}', not an amino acid."
        raise InputError(path, reason, "Give the plain sequence, without gaps or numbers.")
    if not sequence:
        raise InputError(path, "it holds no sequence.", "Export it again.")
    return sequence.upper()


def read_matrix(path: str, shape: tuple[int, int], config: ProteinsConfig) -> NDArray[np.float64]:
    matrix = parse_numbers(
        read_text(path, config.max_text_mb, shape[0] * shape[1]).split("\n"), path
    )
    if matrix.shape != shape:
        reason = "it is {:,} x {:,}, but the sequence calls for {:,} x {:,}.".format(
            *matrix.shape, *shape
        )
        remedy = "Compute it for this sequence, and save it without row or column numbers."
        raise InputError(path, reason, remedy)
    return matrix
