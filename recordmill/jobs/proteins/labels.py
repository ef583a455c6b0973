"""A structure and its sequence to boxes and masks."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.files import blaming
from recordmill.formats.text import read_text
from recordmill.jobs.proteins.alignment import Placement, place
from recordmill.jobs.proteins.contacts import Geometry, contact_boxes, contact_masks, find_contacts
from recordmill.jobs.proteins.dssp import secondary_structure
from recordmill.jobs.proteins.structure import CB, Chain, read_chain
from recordmill.schemas.proteins import ProteinsConfig, record_bytes

_USUAL_COVERAGE = 2 / 3
_LEAST_SHARE_OF_A_COPY = 0.9
_POORLY_COVERED = (
    "Structures that give a whole backbone for under two thirds of their sequence. The rest is in "
    "no label. To reject them, raise --min_coverage."
)
_LEFT_OUT = (
    "Structures with residues that have no place in the sequence, and so no labels. That is right "
    "for a tag or a second copy; otherwise check the FASTA file."
)
_EXPERIMENTAL = "--min_plddt was not applied to experimental structures, which have no pLDDT."
_DOUBTFUL = "Models in which --min_plddt leaves under two thirds of the residues."
_NO_BOXES = "Proteins without a box: no helices or strands touch. Check their structures."


class ProteinLabels(NamedTuple):
    ss3: str
    """H, E or C for each position of the sequence."""
    observed: str
    """The sequence, with - where the structure has no residue."""
    boxes: NDArray[np.float32]
    masks: NDArray[np.uint8]


def _check_length(path: str, length: int, config: ProteinsConfig) -> None:
    if length > config.max_residues:
        reason = f"it has {length:,} residues, over the limit of {config.max_residues:,}."
        raise InputError(path, reason, "Split it into domains, or raise --max_residues.")


def check_size(path: str, length: int, boxes: int, config: ProteinsConfig) -> None:
    _check_length(path, length, config)
    size = record_bytes(length, boxes)
    if size > config.max_record_mb * 10**6:
        raise InputError(
            path,
            f"with {length:,} residues, its record would have at least "
            f"{size / 1e6:,.0f} MB, over the limit of {config.max_record_mb:,}.",
            "Split it into domains. --max_record_mb cannot pass protobuf's 2 GiB.",
        )


def _placed(chain: Chain, sequence: str) -> tuple[Chain, Placement]:
    """Returns the residues to use, without a second copy of the chain, and their places."""
    placed = place(chain, sequence)
    copy = chain.first_copy()
    if copy:
        alone = place(copy, sequence)
        if alone.matches >= _LEAST_SHARE_OF_A_COPY * placed.matches:
            chain, placed = copy, alone
    if placed.is_ambiguous and all(chain.sequence_numbers) and chain.full_sequence == sequence:
        placed = place(replace(chain, numbers=chain.sequence_numbers), sequence)
    return chain, placed


def _checked_coverage(path: str, chain: Chain, placed: Placement, config: ProteinsConfig) -> float:
    """Returns the share of the sequence that has a whole backbone."""
    present, length = placed.residues[placed.residues >= 0], len(placed.residues)
    whole = int(np.isfinite(chain.atoms[present, :CB]).all(axis=(1, 2)).sum())
    if whole / length < config.min_coverage:
        raise InputError(
            path,
            f"it has a backbone for only {whole:,} of the sequence's {length:,} residues, and the "
            "rest would be labelled as having no contact.",
            "Check that the file is whole, or lower --min_coverage.",
        )
    return whole / length


def _confident(chain: Chain, least: float, path: str) -> list[int]:
    """Returns the places of the residues with this pLDDT. Either may be from 0 to 1, or to 100."""
    plddt = np.array(chain.b_factors)
    if not 0 <= plddt.min() <= plddt.max() <= 100 or not plddt.any():
        reason = f"its B-factors, from {plddt.min():g} to {plddt.max():g}, are no pLDDT."
        raise InputError(path, reason, "Give the model as it was predicted, or drop --min_plddt.")
    plddt, least = plddt * (100 if plddt.max() <= 1 else 1), least * (100 if least <= 1 else 1)
    places = np.flatnonzero(plddt.round(2) >= round(least, 2))
    if not len(places):
        reason = f"no residue has a pLDDT of {least:g}. The best has {plddt.max():g}."
        raise InputError(path, reason, "Lower --min_plddt, or leave the protein out.")
    return list(places.tolist())


def _letters_at(chain: Chain, residues: NDArray[np.intp]) -> NDArray[np.str_]:
    # Index -1, which marks a missing residue, picks what is appended here.
    return np.array([*chain.letters, "-"])[residues]


def compute_labels(
    path: str, sequence: str, chain: Chain, config: ProteinsConfig
) -> tuple[ProteinLabels, list[str]]:
    """Also returns the warnings that the labels earn."""
    residues_in_file = len(chain.letters)
    _check_length(path, residues_in_file, config)
    chain, placed = _placed(chain, sequence)
    residues = placed.residues
    same = int((_letters_at(chain, residues) == np.array(list(sequence))).sum())
    most = min(len(chain.letters), len(sequence))
    if same < config.min_identity * most:
        raise InputError(
            path,
            f"it is not this sequence: {same:,} of {most:,} residues match. The chain starts "
            f"{chain.letters[:20]}, and the sequence {sequence[:20]}.",
            "Check the chain id and the FASTA file, or lower --min_identity.",
        )
    doubts = []
    if _checked_coverage(path, chain, placed, config) < _USUAL_COVERAGE:
        doubts.append(_POORLY_COVERED)
    if placed.is_ambiguous:
        raise InputError(
            path,
            "it fits a repeat in the sequence at several places, and its numbers name none.",
            "Number its residues by their place in the sequence, or give the entry's mmCIF file.",
        )
    if (residues >= 0).sum() < residues_in_file:
        doubts.append(_LEFT_OUT)
    if config.min_plddt and chain.is_experimental:
        doubts.append(_EXPERIMENTAL)
    elif config.min_plddt:
        # After the alignment, to which the doubtful residues are as good a guide as any.
        places = _confident(chain, config.min_plddt, path)
        moved = np.full(len(chain.letters) + 1, -1)
        moved[places] = range(len(places))
        chain, residues = chain[places], moved[residues]
        doubts += [_DOUBTFUL] if len(places) < _USUAL_COVERAGE * len(sequence) else []
    atoms = np.append(chain.atoms, chain.atoms[:1] * np.nan, axis=0)[residues]
    try:
        ss3 = "".join(np.array([*secondary_structure(chain), "C"])[residues])
    except ValueError as error:
        raise InputError(path, f"{error}.", "Export it again.") from error
    geometry = Geometry(atoms, _letters_at(chain, residues) == "G")
    contacts = find_contacts(ss3, geometry)
    check_size(path, len(sequence), len(contacts), config)
    observed = "".join(np.where(residues < 0, "-", list(sequence)))
    boxes, masks = (
        contact_boxes(contacts, len(sequence)),
        contact_masks(contacts, geometry, len(sequence)),
    )
    return ProteinLabels(ss3, observed, boxes, masks), doubts + (
        [_NO_BOXES] if not len(boxes) else []
    )


def protein_labels(
    structure: str | os.PathLike[str],
    sequence: str,
    chain: str,
    *,
    min_identity: float = 0.8,
    min_coverage: float = 0.3,
) -> ProteinLabels:
    """Computes the labels that the proteins job writes, for one chain of a PDB or mmCIF file.

    Raises `RecordmillError` where the job would reject the protein.
    """
    if not re.fullmatch("[A-Za-z]+", sequence):
        raise ValueError("sequence must be one-letter amino acid codes")
    config = ProteinsConfig.model_construct(
        output_dir="", min_identity=min_identity, min_coverage=min_coverage
    )
    check_size(os.fspath(structure), len(sequence), 0, config)
    path = os.fspath(structure)
    with blaming(path):
        found = read_chain(read_text(path, config.max_text_mb), path, [chain])
        return compute_labels(path, sequence.upper(), found, config)[0]
