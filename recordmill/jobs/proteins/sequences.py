"""A protein's full sequence: from its own FASTA file, from one of many, or from its structure."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from recordmill.engine.result import Result
from recordmill.errors import InputError, some_of
from recordmill.formats.text import read_text
from recordmill.inputs.input import Input
from recordmill.jobs.proteins.files import accession_key, chain_ids, name_key, paths_of
from recordmill.jobs.proteins.structure import Chain, read_chain
from recordmill.schemas.proteins import ProteinsConfig

_HEADER = re.compile(r"^[ \t]*>(.*)", re.M)
# The PDB's site writes 4HHB_1|Chains A, C|..., or Chain B[auth H] where the author's id differs.
_ENTITY = re.compile(r"(\d\w{3})_\d+\|Chains? ([^|]+)")
_FROM_ATOMS = (
    "Structures that state no full sequence. Their residues are numbered from 1 without a gap, and "
    "are taken for it."
)


def _uncommented(path: str, config: ProteinsConfig) -> str:
    return re.sub(r"(?m)^[ \t]*[;#].*", "", read_text(path, config.max_text_mb))


def _letters(text: str, path: str) -> str:
    sequence = "".join(text.split()).removesuffix("*")
    odd = re.search("[^A-Za-z]", sequence)
    if odd:
        reason = f"position {odd.start() + 1:,} of its sequence is '{odd[0]}', not an amino acid."
        raise InputError(path, reason, "Give the plain sequence, without gaps or numbers.")
    if not sequence:
        raise InputError(path, "it holds no sequence.", "Export it again.")
    return sequence.upper()


def read_sequence(path: str, config: ProteinsConfig) -> str:
    text = _uncommented(path, config)
    entries = _HEADER.split(text)[2::2]
    if len(entries) > 1:
        remedy = "Keep only this chain's, or give the file as --fasta."
        raise InputError(path, f"it holds {len(entries):,} sequences.", remedy)
    return _letters((entries or [text])[0], path)


def keys_of_header(header: str) -> set[str]:
    """Returns the keys of the proteins that a FASTA header may stand for."""
    entity = _ENTITY.match(header.strip())
    if entity:
        chains = (re.findall(r"\w+", each)[-1] for each in entity[2].split(",") if each.strip())
        return {name_key(f"{entity[1]}_{chain}") for chain in chains}
    word = next(iter(header.split()), "")
    return {accession_key(word), accession_key(word.partition("|")[0])} - {"sp", "tr"}


def _entries(path: str, config: ProteinsConfig) -> Iterator[tuple[str, str]]:
    _, *parts = _HEADER.split(_uncommented(path, config))
    if not parts:
        raise InputError(path, "it has no line that starts with >.", "Give a FASTA file.")
    return zip(parts[::2], parts[1::2], strict=True)


def keys_by_first_word(config: ProteinsConfig) -> dict[str, set[str]]:
    """Other programs keep only that of a header, and the PDB's has its chains after it."""
    headers = (header for header, _ in _entries(config.fasta, config)) if config.fasta else ()
    return {
        each.split()[0]: keys_of_header(each) for each in headers if _ENTITY.match(each.strip())
    }


def _only_one(texts: Collection[str], path: str) -> str:
    if not texts:
        raise InputError(path, "no header has its name.", "Add it, or leave the protein out.")
    sequences = {_letters(text, path) for text in texts}
    if len(sequences) > 1:
        raise InputError(path, f"{len(sequences)} different sequences have its name.", "Keep one.")
    return sequences.pop()


def with_sequences(
    proteins: Sequence[Input], config: ProteinsConfig, result: Result
) -> list[Input]:
    """Gives each its sequence as its row, so that a change to another's does not touch it."""
    path, wanted = str(config.fasta), {accession_key(each.name) for each in proteins}
    rejected, found, spare = set(map(accession_key, result.rejected)), defaultdict(list), []
    for header, text in _entries(path, config):
        keys = keys_of_header(header)
        for key in keys & wanted:
            found[key].append(text)
        if keys.isdisjoint(wanted) and keys.isdisjoint(rejected):
            spare.append(next(iter(header.split()), ""))
    if spare and not config.names:
        result.notes.append(f"Sequences of {path} without files: {some_of(spare, 10)}.")
    usable = []
    for each in proteins:
        with result.attempt(each._replace(files=())):
            sequence = _only_one(found[accession_key(each.name)], path)
            usable.append(each._replace(row={"sequence": sequence}))
    return usable


def chain_of(protein: Input, config: ProteinsConfig) -> Chain:
    text = read_text(protein.path, config.max_text_mb)
    return read_chain(text, protein.path, chain_ids(protein.name, config.chain))


def sequence_of(
    protein: Input, config: ProteinsConfig, chain: Chain | None = None
) -> tuple[str, list[str]]:
    """Also returns the warnings that it earns."""
    if protein.row:
        return protein.row["sequence"], []
    if not config.seqres:
        return read_sequence(paths_of(protein, config)["fasta"], config), []
    chain = chain or chain_of(protein, config)
    if chain.full_sequence:
        return chain.full_sequence, []
    if chain.numbers == tuple(range(1, len(chain.numbers) + 1)):
        return chain.letters, [_FROM_ATOMS]
    reason = "it states no full sequence, and by their numbers its residues are only a part of it."
    raise InputError(protein.path, reason, "Download the whole entry, or give --fasta.")


def check_letters(letters: str, sequence: str, path: str) -> None:
    """For a file of predictions that repeats the sequence that they are for."""
    remedy = "Compute it for this sequence."
    if len(letters) != len(sequence):
        reason = f"it is for {len(letters):,} residues, but the sequence has {len(sequence):,}."
        raise InputError(path, reason, remedy)
    for place, pair in enumerate(zip(letters.upper(), sequence, strict=True), 1):
        # Predictors put another letter in the place of a rare one.
        if pair[0] != pair[1] and set(pair).isdisjoint("BJOUXZ"):
            reason = f"its residue {place:,} is {pair[0]}, but the sequence's is {pair[1]}."
            raise InputError(path, reason, remedy)
