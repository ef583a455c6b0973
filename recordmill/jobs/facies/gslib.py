"""GSLIB text: a title, the number of variables, their names, and then a line per cell."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.text import is_number, parse_numbers, read_text
from recordmill.schemas.facies import FaciesConfig

_CELLS_PER_BATCH = 1 << 22
_LONGEST_TITLE_LINES = 20
# A whole number, which WinGslib follows with the grid's size, origin and spacing.
_COUNT = re.compile(r'\s*"?(\d{1,9})"?(?:[\s,;]+(\d+)[\s,;]+(\d+)[\s,;]+[-+.\deE\s,;]+|[\s,;]*)')
_THREE_SIZES = re.compile(
    r"(?<![\d.:/-])(\d{1,9})[\s,;x]+(\d{1,9})[\s,;x]+(\d{1,9})(?![\d:/])", re.I
)
_TWO_SIZES = re.compile(
    r"(?:^\s*(?=[\d\s,;]*$)|(?<![\d.])(?=\d+\s*x))(\d{1,9})[\s,;x]+(\d{1,9})\b", re.I
)
_SIZE_IN_COMMENT = re.compile(r"\bn([xyz])\b[\s=:]*(\d{1,9})\b", re.I)


def _bare(line: str) -> str:
    return re.split(r"\s#", line)[0]


def _grid(header: list[str], cells: int, path: str, config: FaciesConfig) -> tuple[int, int]:
    """Returns rows and columns. Further cells are further layers."""
    if config.grid_size:
        if cells % math.prod(config.grid_size):
            reason = f"it has {cells:,} cells, which do not fill grids of --grid_size."
            raise InputError(path, reason, "Check the flag, and that the file is whole.")
        return config.grid_size[::-1]
    found = _COUNT.fullmatch(header[-1])
    sizes = [int(each) for each in found.groups()[1:] if each] if found else []
    for line in header[:-1]:
        if title := _THREE_SIZES.search(line) or _TWO_SIZES.search(line):
            sizes = list(map(int, title.groups()))
    if sizes and 0 not in sizes and cells % math.prod(sizes) == 0:
        return sizes[1], sizes[0]
    if sizes or math.isqrt(cells) ** 2 != cells:
        stated = (
            f", but its header says {' x '.join(map(str, sizes))}"
            if sizes
            else ", which is not a square"
        )
        remedy = "If the file is whole, give --grid_size NX,NY."
        raise InputError(path, f"it has {cells:,} cells{stated}.", remedy)
    return math.isqrt(cells), math.isqrt(cells)


def _header_in_comments(lines: list[str], filled: list[int]) -> list[str] | None:
    """geone and DeeSse state the grid in comments, and then name the variables in one line."""
    sizes = {
        found[1].lower(): found[2]
        for line in lines[: filled[0] if filled else 0]
        for found in _SIZE_IN_COMMENT.finditer(line)
    }
    if not sizes.keys() >= {"x", "y"} or len(filled) < 3:
        return None
    names, first, second = (_bare(lines[at]).replace(",", " ").split() for at in filled[:3])
    if any(map(is_number, names)) or not all(map(is_number, first + second)):
        return None
    return [f"{sizes['x']} {sizes['y']} {sizes.get('z', 1)}", str(len(names))]


def _header(lines: list[str], filled: list[int], path: str) -> tuple[list[str], int]:
    """Returns the title and the count, and the place of the first cell among the filled lines."""
    if stated := _header_in_comments(lines, filled):
        return stated, 1
    start = [_bare(lines[at]) for at in filled[: _LONGEST_TITLE_LINES + 1]]
    counts = [
        (place, found) for place, line in enumerate(start[:-1]) if (found := _COUNT.fullmatch(line))
    ]
    # The title may be numbers too, but the count is followed by a name.
    named = [
        each
        for each in counts
        if not is_number(start[each[0] + 1]) and not _COUNT.fullmatch(start[each[0] + 1])
    ]
    place, found = next(iter(named or counts), (0, None))
    variables = int(found[1]) if found else 0
    # Under a heading, the cells 1 and 2 would pass for one variable that is named 2.
    is_bare_column = (
        not named and variables == 1 and not any(map(_THREE_SIZES.search, start[: place + 1]))
    )
    if is_bare_column or not 0 < variables < len(filled) - place - 1:
        remedy = (
            "GSLIB needs a title, the number of variables, a name for each, and then the cells."
        )
        raise InputError(path, "it has no GSLIB header, or no cells after it.", remedy)
    # A comment is the title only where there is no other.
    title = (
        start[:place] or [line.strip("# \t") for line in lines[: filled[0]] if line.strip()][-1:]
    )
    return [*title, start[place]], place + 1 + variables


def read_gslib(path: str, config: FaciesConfig) -> NDArray[Any]:
    """Returns (models, rows, columns)."""
    lines = read_text(path, config.max_text_mb).split("\n")
    filled = [at for at, line in enumerate(lines) if line.strip(" \t,;")[:1] not in ("", "#")]
    header, first_cell = _header(lines, filled, path)
    variables = int(re.findall(r"\d+", header[-1])[0])
    data, batches = filled[first_cell:], []
    for start in range(0, len(data), step := max(_CELLS_PER_BATCH // variables, 1)):
        rows = data[start : start + step]
        table = parse_numbers(
            lines[rows[0] : rows[-1] + 1], path, first_line=rows[0] + 1, dtype=np.float32
        )
        if table.shape != (len(rows), variables):
            reason = (
                f"from line {rows[0] + 1:,} on, it does not have {variables:,} numbers on each "
                "line."
            )
            raise InputError(path, reason, "Check the number of variables in its header.")
        is_small = table.min() >= -128 and table.max() < 128 and not (table % 1).any()
        batches.append(table.astype(np.int8) if is_small else table)
    shape = _grid(header, len(data), path, config)
    return np.concatenate(batches).T.reshape(-1, *shape)
