"""Predicted secondary structure, as scores of helix, strand and coil in that order."""

import re

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.text import parse_numbers, read_text
from recordmill.jobs.proteins.sequences import check_letters
from recordmill.schemas.proteins import ProteinsConfig

ORDER = "HEC"
_PSIPRED_ORDER = "CHE"
_GAP = r'[ \t,;|"]'
# A residue's number, its amino acid and its likeliest state.
_LEAD = re.compile(rf"^{_GAP}*\d+{_GAP}+([A-Za-z]){_GAP}+([HEChec])(?={_GAP})[ \t,;|]*", re.M)
_STATED_ORDER = re.compile(r"order of ([HEC]) ([HEC]) ([HEC])")
_HEADING = re.compile(
    r"(?:P|PROB|SCORE)?[_(\[]?"
    r"(?:(?P<H>H|HELIX|ALPHA)|(?P<E>E|STRAND|SHEET|BETA)|(?P<C>C|L|COIL|LOOP))[)\]]?"
)
_HEAD_CHARACTERS = 2000
# PSIPRED smooths its states, so a few are not those of the highest score.
_LEAST_AGREEMENT = 0.8


def _order(text: str, is_ss2: bool) -> str:
    stated = _STATED_ORDER.search(text)
    if stated and set(stated.groups()) == set(ORDER):
        return "".join(stated.groups())
    return _PSIPRED_ORDER if is_ss2 or "PSIPRED" in text else ORDER


def _headed_order(text: str) -> str:
    """Returns the order that a table's headings give, such as C,H,E or coil helix strand."""
    for line in text[:_HEAD_CHARACTERS].upper().splitlines():
        words = (_HEADING.fullmatch(word) for word in re.findall(r"[^\s,;|\"#]+", line))
        order = "".join(found.lastgroup or "" if found else "?" for found in words)
        if sorted(order) == sorted(ORDER):
            return order
    return ORDER


def read_ss3(path: str, sequence: str, config: ProteinsConfig) -> NDArray[np.float64]:
    text = read_text(path, config.max_text_mb, 3 * len(sequence))
    leads, is_ss2 = _LEAD.findall(text), path.lower().removesuffix(".gz").endswith(".ss2")
    if not leads and is_ss2:
        reason = "its rows do not start with a number, a residue and a state, as PSIPRED's do."
        remedy = "Give the file as PSIPRED wrote it, or save helix, strand and coil as NAME.ss3."
        raise InputError(path, reason, remedy)
    scores = parse_numbers(_LEAD.sub("", text).split("\n"), path)
    if scores.shape != (len(sequence), 3):
        reason = "it is {:,} x {:,}, but the sequence calls for {:,} x 3.".format(
            *scores.shape, len(sequence)
        )
        remedy = "Compute it for this sequence, and save it without row or column numbers."
        raise InputError(path, reason, remedy)
    if not leads:
        return scores[:, list(map(_headed_order(text).index, ORDER))]
    letters, states = ("".join(each).upper() for each in zip(*leads, strict=True))
    check_letters(letters, sequence, path)
    order = _order(text, is_ss2)
    stated = scores[range(len(states)), [order.index(state) for state in states]]
    if (stated == scores.max(axis=1)).mean() < _LEAST_AGREEMENT:
        reason = f"its states are not those of its highest scores, in the order {', '.join(order)}."
        remedy = "Name PSIPRED's files .ss2 and RaptorX's .ss3, and keep their first lines."
        raise InputError(path, reason, remedy)
    return scores[:, [order.index(state) for state in ORDER]]
