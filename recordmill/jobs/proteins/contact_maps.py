"""A predicted contact map: a matrix in text or from NumPy, CASP's RR, or rows of i, j and score."""

import contextlib
import errno
import gzip
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, some_of
from recordmill.formats.text import parse_numbers, read_text
from recordmill.jobs.proteins.sequences import check_letters
from recordmill.schemas.proteins import ProteinsConfig

Scores = NDArray[np.float64]

_USUAL_KEYS = {"contact", "contacts", "contact_map", "contact_probs"}
_RR_KEYWORD = re.compile(r"\s*(PFRMAT|TARGET|AUTHOR|REMARK|METHOD|RMODE|MODEL|PARENT|END)\b", re.I)
_RR_SEQUENCE = re.compile(r"\s*[A-Z]+\s*")
_TOKENS = {"both": (1, 1), "start": (1, 0), "end": (0, 1)}
_DAMAGE = (
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError, NotImplementedError),
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error),
)
_MOST_BINS = 256
# Half precision, and tables rounded to a few digits, do not add up to 1 exactly.
_SUM_TOLERANCE = 0.05
_CONTACT_ANGSTROMS = 8
_EXACT_IN_FLOAT64 = 2**53
_KEEP_THREE = "Keep i, j and the chance of a distance under 8 ångströms."
_EXPORT_AGAIN = "Save it again with numpy.save."


def _without_tokens(side: int, length: int, path: str, config: ProteinsConfig) -> slice:
    """Returns the rows that are residues', of a square that has one or two more."""
    start, end = _TOKENS.get(config.strip_tokens or "", (0, 0))
    if side == length:
        return slice(None)
    if side == length + start + end:
        return slice(start, side - end)
    tokens, flag = ("start and end tokens", "both") if side == length + 2 else ("a token", "start")
    reason = (
        f"it is {side:,} x {side:,}, but the sequence calls for {length:,} x {length:,}. It may "
        f"have a language model's {tokens}."
    )
    other = ", or end if the token is last" if flag == "start" else ""
    raise InputError(path, reason, f"If so, pass --strip_tokens {flag}{other}.")


def _wrong_shape(shape: tuple[int, ...], length: int, path: str) -> InputError:
    reason = (
        f"it is {' x '.join(f'{each:,}' for each in shape) or 'one number'}, but the sequence "
        f"calls for {length:,} x {length:,}."
    )
    remedy = "Compute it for this sequence, and save it without row or column numbers."
    return InputError(path, reason, remedy)


def _is_square(shape: tuple[int, ...], length: int) -> bool:
    return len(shape) == 2 and shape[0] == shape[1] and length <= shape[0] <= length + 2


def _bins_axis(
    shape: tuple[int, ...], length: int, path: str, config: ProteinsConfig
) -> int | None:
    """Returns None for a matrix. Raises for what is neither that nor a distogram to add up."""
    if _is_square(shape, length):
        return None
    axes = [
        axis
        for axis in ((2, 0) if len(shape) == 3 else ())
        if _is_square(shape[:axis] + shape[axis + 1 :], length) and shape[axis] <= _MOST_BINS
    ]
    if not axes:
        raise _wrong_shape(shape, length, path)
    if not config.contact_bins or config.contact_bins[1] >= shape[axes[0]]:
        reason = (
            f"it is {' x '.join(map(str, shape))}: a distogram of {shape[axes[0]]} bins, where one "
            "score for each pair belongs."
        )
        remedy = (
            "Pass --contact_bins with the first and last of its bins under 8 ångströms, counted "
            "from 0, such as 1-12 for trRosetta's 37."
        )
        raise InputError(path, reason, remedy)
    return axes[0]


def _array_key(keys: list[str], path: str, config: ProteinsConfig) -> str:
    usual = [key for key in keys if len(keys) == 1 or key.lower() in _USUAL_KEYS]
    if config.contact_key in keys or (len(usual) == 1 and not config.contact_key):
        return config.contact_key or usual[0]
    reason = f"it holds the arrays {some_of(keys, 20) or '(none)'}."
    raise InputError(path, reason, "Name the contacts' with --contact_key.")


@contextlib.contextmanager
def _opened_array(path: str, config: ProteinsConfig) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(storage.open_file(path))
        if path.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        if path.lower().removesuffix(".gz").endswith(".npz"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            file = stack.enter_context(archive.open(members[_array_key([*members], path, config)]))
        yield file


def _from_numpy(path: str, length: int, config: ProteinsConfig) -> NDArray[Any]:
    """Judges the shape by the header, before any memory is spent on it."""
    try:
        with _opened_array(path, config) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            formats = np.lib.format.read_array_header_2_0, np.lib.format.read_array_header_1_0
            whole_shape, _, dtype = formats[is_first_version](file)
            if dtype.kind not in "biuf" or dtype.itemsize > 8:
                reason = f"it holds {'pickled objects' if dtype.hasobject else dtype}, not scores."
                raise InputError(path, reason, "Save one array of numbers.")
            shape = tuple(each for each in whole_shape if each != 1 or length == 1)
            axis = _bins_axis(shape, length, path, config)
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False).reshape(shape)
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        reason = f"NumPy cannot read it: {str(error)[:200].rstrip('.')}."
        raise InputError(path, reason, _EXPORT_AGAIN) from error
    if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > _EXACT_IN_FLOAT64:
        reason = "it has whole numbers beyond 2^53, which a record's float64 would round."
        raise InputError(path, reason, "Scale them down, and save them as floats.")
    if axis is None or not config.contact_bins:
        return array
    bins, (first, last) = np.moveaxis(array, axis, 0), config.contact_bins
    if bins.min() < 0 or abs(np.median(bins.sum(axis=0, dtype=np.float64)) - 1) > _SUM_TOLERANCE:
        reason = "its bins do not add up to 1, so they are logits or something else."
        raise InputError(path, reason, "Save their softmax.")
    return np.asarray(bins[first : last + 1].sum(axis=0, dtype=np.float64))


def _rr_rows(lines: list[str], sequence: str, path: str) -> list[str]:
    """Blanks all other lines, so that the rows keep their numbers."""
    keywords = [found[1].upper() if (found := _RR_KEYWORD.match(line)) else "" for line in lines]
    if keywords.count("MODEL") > 1:
        raise InputError(path, f"it holds {keywords.count('MODEL')} models.", "Keep one.")
    # A sequence's last line may spell END.
    last = max((at for at, line in enumerate(lines) if line.strip()), default=0)
    letters = (
        line.strip()
        for at, line in enumerate(lines)
        if _RR_SEQUENCE.fullmatch(line)
        and (not keywords[at] or (keywords[at] == "END" and at < last))
    )
    stated = "".join(letters)
    if stated:
        check_letters(stated, sequence, path)
    return ["" if keyword else line for keyword, line in zip(keywords, lines, strict=True)]


def _first_residue(pairs: Scores, length: int, path: str, config: ProteinsConfig) -> int:
    if config.first_residue is not None:
        return config.first_residue
    if pairs.min() > 0 and pairs.max() < length:
        reason = (
            f"its residues run from {pairs.min():.0f} to {pairs.max():.0f} of {length:,}, so they "
            "may be counted from 0 or from 1."
        )
        raise InputError(path, reason, "Say which with --first_residue.")
    return int(pairs.min() > 0)


def _from_rows(rows: Scores, length: int, first: int, path: str) -> Scores:
    """A pair that is given once holds both ways. One that is not given scores 0."""
    is_off = (rows[:, :2] < first) | (rows[:, :2] >= length + first)
    if is_off.any():
        reason = (
            f"it names residue {rows[:, :2][is_off][0]:.0f}, but the sequence's run from {first} "
            f"to {length - 1 + first}."
        )
        raise InputError(path, reason, "Number the residues by their place in the sequence.")
    (i, j), values = (rows[:, :2].T - first).astype(np.intp), rows[:, -1]
    scores = np.zeros((length, length))
    scores[j, i] = values
    scores[i, j] = values
    torn = np.flatnonzero(scores[i, j] != values)
    if len(torn):
        reason = f"the pair {i[torn[0]] + first}, {j[torn[0]] + first} has several scores."
        raise InputError(
            path, reason, "Give one. Of distance bins, add up those under 8 ångströms."
        )
    return scores


def _check_bounds(bounds: Scores, path: str, is_rr: bool) -> None:
    """In other tables than CASP's, these two columns may hold anything."""
    is_contact = (bounds[:, 0] < _CONTACT_ANGSTROMS) & (bounds[:, 0] < bounds[:, 1])
    if not is_contact.all() or not (is_rr or (bounds == bounds[0]).all()):
        low, high = bounds[is_contact.argmin()]
        reason = (
            f"its rows have 5 numbers, but the third and fourth, such as {low:g} and {high:g}, are "
            "not the bounds of a contact, such as 0 and 8."
        )
        raise InputError(path, reason, _KEEP_THREE)


def _from_text(path: str, sequence: str, config: ProteinsConfig) -> Scores:
    length = len(sequence)
    lines = read_text(path, config.max_text_mb, length**2).split("\n")
    is_rr = path.lower().removesuffix(".gz").endswith(".rr") or any(
        line.lstrip()[:6].upper() == "PFRMAT" for line in lines[:10]
    )
    table = parse_numbers(_rr_rows(lines, sequence, path) if is_rr else lines, path)
    width, are_pairs = table.shape[1], not (table[:, :2] % 1).any()
    may_be_rows = are_pairs and width in (3, 5) and table.shape != (length, length)
    if _is_square(table.shape, length) and not (is_rr or may_be_rows):
        return table
    if are_pairs and width == 5:
        _check_bounds(table[:, 2:4], path, is_rr)
    if are_pairs and width in (3, 5):
        is_casp = is_rr or width == 5
        first = 1 if is_casp else _first_residue(table[:, :2], length, path, config)
        return _from_rows(table, length, first, path)
    if is_rr or (are_pairs and width > 2 and not math.isclose(width, len(table), abs_tol=2)):
        reason = (
            f"its rows have {width} numbers{', as a distogram has' * (width > 5)}, and not i, j "
            "and a score, or i, j, two distances and a score."
        )
        raise InputError(path, reason, _KEEP_THREE)
    raise _wrong_shape(table.shape, length, path)


def _holds_distances(scores: Scores) -> bool:
    """Neighbours in a chain are 3.8 ångströms apart by their CA, and up to 7 by their CB."""
    if len(scores) < 2:
        return False
    neighbours, mean = np.median(scores.diagonal(1)), scores.mean()
    # In nanometres, neighbours alone would pass for probabilities.
    is_in_nanometres = 0.3 < neighbours < 0.7 and mean > 2 * neighbours
    return bool((3 < neighbours < 7 and mean > neighbours) or is_in_nanometres)


def _mirrored(scores: Scores) -> Scores:
    """Some predictors fill one triangle, since a contact holds both ways."""
    if np.triu(scores, 1).any() == np.tril(scores, -1).any():
        return scores
    return np.where(scores == 0, scores.T, scores)


def read_contact_map(path: str, sequence: str, config: ProteinsConfig) -> Scores:
    is_numpy = path.lower().removesuffix(".gz").endswith((".npy", ".npz"))
    square = (
        _from_numpy(path, len(sequence), config) if is_numpy else _from_text(path, sequence, config)
    )
    residues = _without_tokens(len(square), len(sequence), path, config)
    scores = np.asarray(square[residues, residues], np.float64)
    if not np.isfinite(scores).all():
        row, column = np.argwhere(~np.isfinite(scores))[0] + 1
        reason = f"row {row:,}, column {column:,} is NaN or infinite."
        raise InputError(path, reason, "Compute it again, or put a number there.")
    if config.raw_contacts:
        return scores
    scores = _mirrored(scores)
    if _holds_distances(scores):
        reason = "it seems to hold distances, since neighbours have low values and not high ones."
        remedy = "Save scores that are high for a contact, or pass --raw_contacts to store these."
        raise InputError(path, reason, remedy)
    return scores
