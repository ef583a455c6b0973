"""Families of close homologues, for a run that is given no clusters.

Shared words propose pairs, and an alignment decides. Remote homologues share too few words, so
finding those is left to MMseqs2 and its like.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from recordmill.jobs.proteins.alignment import count_identical

_WORD_LETTERS = 6
_BITS_PER_LETTER = 5
_NUMBER_BITS = 32
# Among thousands of proteins, one or two words are often shared by chance.
_LEAST_WORDS = 3
_LEAST_IDENTITY = 0.5
# Each holder of a word is paired with a few others only, since a family may have thousands.
_PARTNERS = 2
# A His tag with thrombin's or TEV's cleavage site, which would make short proteins all alike.
_TAG = re.compile(r"^.{0,12}?H{6,}(.{0,15}?(LVPRGSH?|ENLYFQ[GS]?))?|H{6,}$")


def _words(sequence: str) -> NDArray[np.int64]:
    """Returns each of its words once, as a number."""
    if len(sequence) < _WORD_LETTERS:
        return np.empty(0, np.int64)
    letters = np.frombuffer(sequence.encode(), np.uint8).astype(np.int64) - ord("A")
    weights = 1 << (_BITS_PER_LETTER * np.arange(_WORD_LETTERS, dtype=np.int64))
    return np.unique(np.correlate(letters, weights))


def _likely_pairs(sequences: Sequence[str]) -> list[list[int]]:
    held = np.concatenate([_words(each) << _NUMBER_BITS | at for at, each in enumerate(sequences)])
    held.sort()
    words, holders = np.divmod(held, 1 << _NUMBER_BITS)
    pairs = []
    for step in range(1, _PARTNERS + 1):
        is_shared = words[step:] == words[:-step]
        pairs.append(holders[:-step][is_shared] << _NUMBER_BITS | holders[step:][is_shared])
    distinct, counts = np.unique(np.concatenate(pairs), return_counts=True)
    likely = np.divmod(distinct[counts >= _LEAST_WORDS], 1 << _NUMBER_BITS)
    return list(np.stack(likely, axis=1).tolist())


def family_heads(sequences: Sequence[str]) -> dict[str, str]:
    """Returns for each sequence the first of its family, in alphabetical order.

    Two are of one family if half of the shorter one's residues are identical in the other, or if
    a chain of such pairs links them.
    """
    distinct = sorted(set(sequences))
    untagged = [_TAG.sub("", each) for each in distinct]
    families = DisjointSet(distinct)
    for first, second in _likely_pairs(untagged) if distinct else ():
        if families.connected(distinct[first], distinct[second]):
            continue
        one, other = untagged[first], untagged[second]
        if count_identical(one, other) >= _LEAST_IDENTITY * min(len(one), len(other)):
            families.merge(distinct[first], distinct[second])
    heads = {}
    for family in families.subsets():
        heads.update(dict.fromkeys(family, min(family)))
    return heads
