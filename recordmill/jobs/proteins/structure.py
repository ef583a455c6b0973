"""One chain's residues and backbone, from a PDB or mmCIF file."""

import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, import_extra, some_of
from recordmill.jobs.proteins.residues import STANDARD_NAMES, with_three_letter_names

ATOMS = N, CA, C, OXYGEN, CB = range(5)
_SLOTS = {"N": N, "CA": CA, "C": C, "O": OXYGEN, "CB": CB}
# Simulation programs have other names for the last residue's oxygen.
_SLOTS |= dict.fromkeys(("O1", "OT1", "OC1"), OXYGEN)
# Two residues this near are alternatives for one place.
_SAME_PLACE_ANGSTROMS = 2
_PEPTIDE_BOND_ANGSTROMS = 2.5
_EXPERIMENT = re.compile("DIFFRACTION|NMR|MICROSCOPY|CRYSTALLOGRAPHY|SCATTERING", re.I)


def import_gemmi() -> Any:
    return import_extra("gemmi", "proteins", "Reading protein structures")


@dataclass(frozen=True)
class Chain:
    letters: str
    atoms: NDArray[np.float64]
    """(residues, 5, 3), by `ATOMS`. An absent atom is NaN."""
    numbers: tuple[int, ...] = ()
    """The file's."""
    sequence_numbers: tuple[int, ...] = ()
    """Each one's place in `full_sequence`, from 1, as mmCIF states it. 0 if that is not known."""
    b_factors: tuple[float, ...] = ()
    """Of each CA. A predicted model has its pLDDT there."""
    is_experimental: bool = False
    full_sequence: str = ""
    """With the residues that were not observed, if the file states it."""

    def __getitem__(self, places: Sequence[int]) -> "Chain":
        letters = "".join(self.letters[at] for at in places)
        return replace(
            self,
            letters=letters,
            atoms=self.atoms[list(places)],
            numbers=tuple(self.numbers[at] for at in places),
            sequence_numbers=tuple(self.sequence_numbers[at] for at in places),
            b_factors=tuple(self.b_factors[at] for at in places),
        )

    def first_copy(self) -> "Chain | None":
        """Returns what precedes a break at which the numbers start again, as between two chains."""
        first_places: dict[int, int] = {}
        for at, (number, is_break) in enumerate(
            zip(self.numbers, [False, *self.breaks()], strict=True)
        ):
            if (
                first_places.setdefault(number, at) < at
                and is_break
                and number < self.numbers[at - 1]
            ):
                return self[range(at)]
        return None

    def breaks(self) -> NDArray[np.bool_]:
        """Tells for each residue but the last whether the next is not bonded to it."""
        bonds = np.linalg.norm(self.atoms[1:, N] - self.atoms[:-1, C], axis=1)
        return np.asarray(~(bonds <= _PEPTIDE_BOND_ANGSTROMS))


def _parse(text: str, path: str) -> Any:
    gemmi = import_gemmi()
    # gemmi cuts fields by bytes, so a wider character would shift the columns or be cut in two.
    text = text.encode("ascii", "replace").decode()
    is_cif = re.search(r"^\s*_atom_site\.", text, re.M | re.I) if "_" in text else None
    try:
        if is_cif:
            structure = gemmi.make_structure_from_block(gemmi.cif.read_string(text)[0])
        else:
            # Old files have an entry's code in the columns that now hold the element and charge.
            structure = gemmi.read_pdb_string(with_three_letter_names(text), max_line_length=72)
        structure.merge_chain_parts()
        structure.add_entity_types()
    except (RuntimeError, ValueError, IndexError) as error:
        reason = (
            f"it is not a readable {'mmCIF' if is_cif else 'PDB'} file: {str(error).strip()[:200]}."
        )
        raise InputError(path, reason, "Download or export it again.") from error
    if not len(structure) or not len(structure[0]):
        raise InputError(path, "it has no atoms.", "Download or export it again.")
    return structure


class _Residue(NamedTuple):
    serial: int
    number: tuple[int, str]
    """With its insertion code."""
    letter: str
    positions: list[list[float]]
    is_in_chain: bool
    """By the file's own account."""
    b_factor: float
    sequence_number: int


def _instances(residue: Any) -> list[list[Any]]:
    """Returns the best atom for each slot. gemmi merges residues of one name and number."""
    instances: list[list[Any]] = [[None] * len(ATOMS)]
    seen: set[tuple[str, str]] = set()
    for atom in residue:
        slot = _SLOTS.get(atom.name)
        if slot is None:
            continue
        key = (atom.name, atom.altloc)
        if (
            key in seen
            and atom.pos.dist(instances[-1][slot].pos) > _SAME_PLACE_ANGSTROMS
            and atom.occ > 0.99
        ):
            instances.append([None] * len(ATOMS))
            seen.clear()
        seen.add(key)
        best = instances[-1][slot]
        if (
            best is None
            or (atom.occ > best.occ and atom.name == best.name)
            or atom.name == "O" != best.name
        ):
            instances[-1][slot] = atom
    return instances


def _known_letter(name: str, parents: dict[str, str]) -> str | None:
    find = import_gemmi().find_tabulated_residue
    for known in filter(
        None, map(find, (STANDARD_NAMES.get(name.upper(), name), parents.get(name, "")))
    ):
        if known.is_amino_acid() and known.one_letter_code.strip():
            return str(known.one_letter_code.upper())
    return None


def _letter(name: str, atoms: Sequence[Any], parents: dict[str, str]) -> str | None:
    """Returns None for what is not an amino acid, such as calcium, whose one atom is CA too."""
    return _known_letter(name, parents) or ("X" if atoms[N] and atoms[C] else None)


def _amino_acids(chain: Any, parents: dict[str, str]) -> Iterator[_Residue]:
    polymer = import_gemmi().EntityType.Polymer
    for residue in chain:
        # Some programs write TER at every gap, and what follows it is still the chain.
        is_in_chain = residue.entity_type == polymer or residue.het_flag == "A"
        for atoms in _instances(residue):
            letter = atoms[CA] and _letter(residue.name, atoms, parents)
            if letter:
                positions = [atom.pos.tolist() if atom else [np.nan] * 3 for atom in atoms]
                number = residue.seqid.num or 0, residue.seqid.icode
                yield _Residue(
                    atoms[CA].serial,
                    number,
                    letter,
                    positions,
                    is_in_chain,
                    atoms[CA].b_iso,
                    residue.label_seq or 0,
                )


def _as_chain(residues: Sequence[_Residue]) -> Chain:
    atoms = np.array([each.positions for each in residues], np.float64).reshape(-1, len(ATOMS), 3)
    numbers = tuple(each.number[0] for each in residues)
    b_factors = tuple(round(each.b_factor, 4) for each in residues)
    places = tuple(each.sequence_number for each in residues)
    return Chain("".join(each.letter for each in residues), atoms, numbers, places, b_factors)


def _without_alternatives(residues: Iterable[_Residue]) -> Iterator[_Residue]:
    """Of several residues with one number at one place, keeps the first."""
    taken: dict[tuple[int, str], list[list[float]]] = defaultdict(list)
    for each in residues:
        earlier = taken[each.number][-2:]
        if all(math.dist(each.positions[CA], other) > _SAME_PLACE_ANGSTROMS for other in earlier):
            taken[each.number].append(each.positions[CA])
            yield each


def _without_ligands(residues: list[_Residue]) -> list[_Residue]:
    """A hetero residue after TER is part of the chain if it is bonded into it."""
    if not any(each.is_in_chain for each in residues):
        return residues
    pieces = np.append(0, _as_chain(residues).breaks().cumsum()).tolist()
    kept = {piece for piece, each in zip(pieces, residues, strict=True) if each.is_in_chain}
    return [each for piece, each in zip(pieces, residues, strict=True) if piece in kept]


def _in_backbone_order(residues: list[_Residue]) -> list[_Residue]:
    """Takes the order that leaves the fewest breaks: the file's, its atoms' or its numbers'."""
    orders = (
        residues,
        *(sorted(residues, key=operator.attrgetter(key)) for key in ("serial", "number")),
    )
    return min(orders, key=lambda order: int(_as_chain(order).breaks().sum()))


def _full_sequence(structure: Any, chain: Any, parents: dict[str, str]) -> str:
    """Of two amino acids at one position, takes the first."""
    # A PDB file's SEQRES is under its chain's id. An mmCIF file's entities list their subchains.
    own = {residue.subchain for residue in chain}
    for entity in structure.entities:
        is_its = (
            own.intersection(entity.subchains) if entity.subchains else entity.name == chain.name
        )
        if is_its and entity.full_sequence:
            names = (entity.first_mon(each) for each in entity.full_sequence)
            letters = (_known_letter(name, parents) for name in names)
            return "".join(letter or "X" for letter in letters)
    return ""


def _is_experimental(structure: Any) -> bool:
    method = dict(structure.info).get("_exptl.method", "")
    return bool(_EXPERIMENT.search(method)) if method else bool(structure.cell.is_crystal())


def _ends_within(text: str, chain_id: str) -> bool:
    """A file from the archive starts with HEADER, and has TER after each chain."""
    last_line = text.rstrip().rpartition("\n")[2]
    is_atom = last_line.startswith(("ATOM", "ANISOU"))
    return text.startswith("HEADER") and is_atom and last_line[21:22] in (chain_id, "")


def read_chain(text: str, path: str, chain_ids: Sequence[str]) -> Chain:
    """Takes the first model, and the first of `chain_ids` that it has, or a chain without an id."""
    structure = _parse(text, path)
    chains = {chain.name: chain for chain in structure[0]}
    parents = {each.res_id.name: each.parent_comp_id for each in structure.mod_residues}
    chain_id = next((each for each in chain_ids if each in chains), None)
    if (
        chain_id is None
        and "" in chains
        and not any(any(_amino_acids(chains[name], parents)) for name in chains if name)
    ):
        chain_id = ""
    if chain_id is None:
        present = some_of([name or "one without an id" for name in chains], 60)
        reason = f"it has no chain {chain_ids[0]}. Its chains are {present}."
        remedy = "End the protein's name in one, in the same letter case, or pass --chain."
        raise InputError(path, reason, remedy)
    residues = list(_without_alternatives(_amino_acids(chains[chain_id], parents)))
    if not all(one.number < other.number for one, other in itertools.pairwise(residues)):
        residues = _in_backbone_order(residues)
    chain = _as_chain(_without_ligands(residues))
    if not np.isfinite(chain.atoms[:, :CB]).all(axis=(1, 2)).any():
        reason = f"chain {chain_id} has no amino acid with all of the atoms N, CA, C and O."
        raise InputError(path, reason, "Use a protein chain with a full backbone.")
    full_sequence = _full_sequence(structure, chains[chain_id], parents)
    if len(chain.letters) < len(full_sequence) and _ends_within(text, chain_id):
        reason = (
            f"it ends within chain {chain_id}, after {len(chain.letters):,} of its "
            f"{len(full_sequence):,} residues, without TER or END."
        )
        raise InputError(path, reason, "Download it again. If it is whole, add a line END.")
    return replace(chain, is_experimental=_is_experimental(structure), full_sequence=full_sequence)
