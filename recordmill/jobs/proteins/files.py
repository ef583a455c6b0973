"""A protein's files: finding them by its name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from recordmill import storage
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.text import read_text
from recordmill.inputs.input import Input
from recordmill.schemas.proteins import ProteinsConfig
from recordmill.storage import FileInfo

# In the order of preference.
SUFFIXES = {
    "fasta": ("fasta", "fa", "faa"),
    "ccmpred": ("ccmpred", "npy", "npz", "rr", "mat", "txt", "tsv", "csv"),
    "ss3": ("ss3", "ss2"),
    "pdb": ("pdb", "ent", "cif", "mmcif"),
}
# A folder's notes and lists end so too, so such a file alone makes no protein.
_GENERAL_SUFFIXES = ("txt", "tsv", "csv")
_OTHER_FOLDERS = {"ccmpred": "contacts", "ss3": "ss2"}
_WAYS_OUT = {"fasta": " Or pass --fasta FILE or --seqres.", "ss3": " Or pass --no-ss3."}
_PDB_NAME = re.compile(r"(\d[A-Za-z0-9]{3})[_:.-]?([A-Za-z0-9]*)")
# AlphaFold DB's names of files and of sequences, and UniProt's.
_ACCESSION = re.compile(r"(?:AFDB:)?AF-(\w+(?:-\d+)?)-F1(?:-model_v\d+)?|(?:sp|tr)\|([\w-]+)\|.*")


def name_key(name: str) -> str:
    """Returns the same for 1jjhA, 1jjh_A and 1JJH:A. A chain's letter case matters."""
    found = _PDB_NAME.fullmatch(name)
    return found[1].lower() + found[2] if found else name


def entry_key(name: str) -> str | None:
    """Returns the code of the entry that holds a chain, such as 1jjh."""
    found = _PDB_NAME.fullmatch(name)
    return found and found[1].lower()


def accession_key(name: str) -> str:
    """Returns the same for P69905, sp|P69905|HBA_HUMAN and AF-P69905-F1-model_v4."""
    found = _ACCESSION.fullmatch(name)
    return found[1] or found[2] if found else name_key(name)


def chain_ids(name: str, default: str | None = None) -> list[str]:
    """Returns what the name's chain id may be, the likeliest first."""
    entry, suffix = _PDB_NAME.fullmatch(name), re.search(r"[_:.-]([A-Za-z0-9]+)$", name)
    if default and not (entry and 0 < len(entry[2]) <= 2):
        return [suffix[1], default] if suffix and re.fullmatch("[A-Z]", suffix[1]) else [default]
    if suffix:
        return [suffix[1], name[-1]]
    return [entry[2], name[-1]] if entry and entry[2] else [name[-1]]


def paths_of(protein: Input, config: ProteinsConfig) -> dict[str, str]:
    """Returns them by kind."""
    return {kind: file.path for kind, file in zip(config.kinds, protein.files, strict=True)}


class Folder:
    """The files of one kind, by the protein's name."""

    def __init__(self, kind: str, config: ProteinsConfig) -> None:
        self.path, self.kind = config.folder(kind), kind
        self.tree, self._has_fasta = storage.walk(self.path), "fasta" in config.kinds
        if not self.tree.files and kind in _OTHER_FOLDERS and not getattr(config, f"{kind}_dir"):
            other = storage.join(str(config.data_dir), _OTHER_FOLDERS[kind])
            tree = storage.walk(other)
            if tree.files:
                self.path, self.tree = other, tree
        ranked, suffixes = defaultdict(list), SUFFIXES[kind]
        shape = re.compile(rf"(?:.*/)?(.+)\.({'|'.join(suffixes)})(\.gz)?", re.I)
        for name, file in self.tree.files.items():
            found = shape.fullmatch(name)
            if found:
                rank = suffixes.index(found[2].lower()), bool(found[3])
                ranked[name_key(found[1])].append((rank, found[1], file))
        self._ranked = {key: sorted(files) for key, files in ranked.items()}
        self._by_accession: dict[str, list[Any]] = defaultdict(list)
        for key in sorted(ranked):
            self._by_accession[accession_key(key)] += ranked[key]
        if not ranked:
            raise RecordmillError(
                f"{self.path} has no .{suffixes[0]} file, nor .{', .'.join(suffixes[1:])}. Check "
                f"--data_dir, or give --{kind}_dir.{_WAYS_OUT.get(kind, '')}"
            )

    def names(self, *, are_general: bool = False) -> dict[str, str]:
        """Returns the spellings by key.

        Where FASTA files name the proteins, an array among .ccmpred files may be anything.
        """
        suffixes = {key: SUFFIXES[self.kind][files[0][0][0]] for key, files in self._ranked.items()}
        is_plain = (
            self._has_fasta and self.kind in _OTHER_FOLDERS and self.kind in suffixes.values()
        )
        return {
            key: self._ranked[key][0][1]
            for key, suffix in suffixes.items()
            if (suffix == self.kind if is_plain else are_general or suffix not in _GENERAL_SUFFIXES)
        }

    def find(self, name: str) -> tuple[str, FileInfo]:
        """Returns a file, and the name as that spells it."""
        files = self._ranked.get(name_key(name)) or sorted(
            self._by_accession.get(accession_key(name), ())
        )
        if not files and self.kind == "pdb":
            files = self._ranked.get(entry_key(name) or "", [])
        if not files:
            wanted = f"{self.path}/{name}.{SUFFIXES[self.kind][0]}"
            raise InputError(wanted, "it is missing.", "Add it, or leave the protein out.")
        (rank, spelling, file), *others = files
        if others and others[0][0] == rank:
            raise InputError(file.path, f"{others[0][2].path} has the same name.", "Remove one.")
        return spelling, file


def every_name(folders: Sequence[Folder]) -> list[str]:
    """A name with any one file counts, so that a missing file is a reject and not a silent loss."""
    *per_chain, structures = (folder.names() for folder in folders)
    if not any(per_chain):
        per_chain = [folders[0].names(are_general=True)]
    names: dict[str, str] = {}
    for each in per_chain:
        served = set(map(accession_key, names))
        names |= {key: name for key, name in each.items() if accession_key(key) not in served}
    served = {*filter(None, map(entry_key, names)), *map(accession_key, names)}
    names |= {key: name for key, name in structures.items() if accession_key(key) not in served}
    return sorted(names.values())


def read_names(path: str, config: ProteinsConfig) -> list[str]:
    names: dict[str, tuple[str, int]] = {}
    for number, line in enumerate(read_text(path, config.max_text_mb).splitlines(), 1):
        for name in re.findall(r"""[^\s,;"']+""", line.partition("#")[0]):
            key = name_key(name)
            if key in names:
                reason = f"{name} on line {number:,} is already on line {names[key][1]:,}."
                raise InputError(path, reason, "List each protein once.")
            names[key] = name, number
    if not names:
        raise InputError(path, "it holds no name.", "Give one per line, such as 1jjhA.")
    return [name for name, _ in names.values()]
