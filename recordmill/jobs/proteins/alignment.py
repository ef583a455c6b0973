"""Where a structure's residues lie in the full sequence.

gemmi's aligner charges for the length of a gap at a chain break, and settles ties its own way. So
for a structure only its BLOSUM62 table is used.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.jobs.proteins.structure import Chain, import_gemmi

_STANDARD = "ACDEFGHIKLMNPQRSTVWY"
_OPEN, _EXTEND = 11, 1
_MOST_TIES = 1000
_NEVER = -(10**8)
# In the order in which ties are settled.
_PAIR, _SKIP_LETTER, _SKIP_RESIDUE = range(3)


@functools.cache
def _blosum62() -> NDArray[np.int32]:
    """Indexed by two ASCII codes. Any other letter scores -1."""
    gemmi = import_gemmi()
    scoring, table = gemmi.AlignmentScoring("b"), np.full((256, 256), -1, np.int32)
    names = gemmi.expand_one_letter_sequence(_STANDARD, gemmi.ResidueKind.AA)
    for one, one_name in zip(_STANDARD.encode(), names, strict=True):
        for other, other_name in zip(_STANDARD.encode(), names, strict=True):
            table[one, other] = gemmi.align_string_sequences(
                [one_name], [other_name], [], scoring
            ).score
    return table


def count_identical(one: str, other: str) -> int:
    """Returns how many letters are the same in a global alignment of two sequences."""
    gemmi = import_gemmi()
    known = gemmi.expand_one_letter_sequence(_STANDARD, gemmi.ResidueKind.AA)
    names = dict(zip(_STANDARD, known, strict=True))
    # Two unknown residues are not a match.
    first = [names.get(letter, "one unknown") for letter in one]
    second = [names.get(letter, "other unknown") for letter in other]
    alignment = gemmi.align_string_sequences(first, second, [], gemmi.AlignmentScoring("b"))
    return int(alignment.match_count)


def align(chain: Chain, sequence: str) -> NDArray[np.intp]:
    """Returns the residue at each position of `sequence`, or -1.

    The alignment is global, but letters are skipped free at the chain's ends and at its breaks.
    """
    letters, columns = (
        np.frombuffer(sequence.encode(), np.uint8),
        np.arange(len(sequence) + 1, dtype=np.int32),
    )
    is_free = [True, *chain.breaks().tolist(), True]
    scores = np.full((len(chain.letters) + 1, 3, len(columns)), _NEVER, np.int32)
    scores[0, _PAIR, 0], scores[0, _SKIP_LETTER, 1:] = 0, 0
    for row, residue in enumerate(chain.letters.encode(), 1):
        above, (pair, skip_letter, skip_residue) = scores[row - 1], scores[row]
        best_above = above.max(axis=0)
        pair[1:] = best_above[:-1] + _blosum62()[residue].take(letters)
        np.maximum(best_above - _OPEN, above[_SKIP_RESIDUE] - _EXTEND, out=skip_residue)
        opening, extending = (0, 0) if is_free[row] else (_OPEN, _EXTEND)
        # With the cost of extending taken out, the best place to open a gap is a running maximum.
        slope = extending * columns[:-1]
        skip_letter[1:] = (
            np.maximum.accumulate(np.maximum(pair, skip_residue)[:-1] + slope) - slope - opening
        )

    residues = np.full(len(sequence), -1, np.intp)
    row, column = len(chain.letters), len(sequence)
    costs = [0, 0, 0]
    while row and column:
        options = [
            score - cost for score, cost in zip(scores[row, :, column].tolist(), costs, strict=True)
        ]
        step = options.index(max(options))
        row, column = row - (step != _SKIP_LETTER), column - (step != _SKIP_RESIDUE)
        if step == _PAIR:
            residues[column] = row
        is_charged = step == _SKIP_RESIDUE or (step == _SKIP_LETTER and not is_free[row])
        costs = [(_EXTEND if before == step else _OPEN) * is_charged for before in range(3)]
    return residues


class Placement(NamedTuple):
    residues: NDArray[np.intp]
    """The residue at each position of the sequence, or -1."""
    matches: int
    agreeing: int
    """How many residues lie where their numbers say."""
    is_ambiguous: bool


def _best_shift(
    places: NDArray[np.intp], members: NDArray[np.intp], chain: Chain, sequence: str
) -> Placement:
    """Slides residues, whose `places` rise, along the sequence as one rigid row."""
    letters, own = (np.frombuffer(text.encode(), np.uint8) for text in (sequence, chain.letters))
    rows, columns = np.nonzero(own[members, None] == letters)
    shifts, counts = np.unique(columns - places[rows], return_counts=True)
    numbers, options = np.array(chain.numbers, np.intp)[members], []
    for shift in shifts[counts == counts.max(initial=0)][:_MOST_TIES].tolist() or [0]:
        inside = (places + shift >= 0) & (places + shift < len(letters))
        residues = np.full(len(letters), -1, np.intp)
        residues[places[inside] + shift] = members[inside]
        agreeing = int((places + shift + 1 == numbers).sum())
        options.append((agreeing, not shift, residues))
    agreeing, _, residues = max(options, key=lambda option: option[:2])
    return Placement(
        residues, int(counts.max(initial=0)), agreeing, len(options) > 1 and not agreeing
    )


def place(chain: Chain, sequence: str) -> Placement:
    """Aligns. Where the letters leave a choice, as in a repeat, the file's numbers settle it."""
    numbers = np.array(chain.numbers, np.intp)
    steps, by_number = np.diff(numbers), None
    if (steps > 0).all() and (steps[~chain.breaks()] == 1).all():
        by_number = _best_shift(numbers - 1, np.arange(len(numbers)), chain, sequence)
        if by_number.matches == len(numbers) and not by_number.is_ambiguous:
            return by_number
    residues = align(chain, sequence)
    places = np.flatnonzero(residues >= 0)
    aligned = _best_shift(places, residues[places], chain, sequence)
    options = filter(None, (aligned, by_number))
    return max(options, key=lambda each: (each.matches, each.agreeing))
