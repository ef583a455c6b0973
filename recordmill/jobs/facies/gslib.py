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
_SORTING = re.compile(r"^\s*#\s*sorting[\s=:]+(\S+)", re.I | re.M)
_USUAL_SORTING = "+x+y+z"
_SAMPLED_CELLS = 1 << 16
_LEAST_WIDTH = 8


def _bare(line: str) -> str:
    return re.split(r"\s#", line)[0]


def _stated_sizes(header: list[str]) -> list[int]:
    """Returns NX, NY and perhaps NZ, or nothing."""
    found = _COUNT.fullmatch(header[-1])
    sizes = [int(each) for each in found.groups()[1:] if each] if found else []
    for line in header[:-1]:
        named = {axis.lower(): int(size) for axis, size in _SIZE_IN_COMMENT.findall(line)}
        title = _THREE_SIZES.search(line) or _TWO_SIZES.search(line)
        if named.keys() >= {"x", "y"}:
            sizes = [named[axis] for axis in "xyz" if axis in named]
        elif title:
            sizes = list(map(int, title.groups()))
    return sizes


def _likelier_width(table: NDArray[Any], side: int) -> int | None:
    """Returns a width whose rows continue one another clearly better than those of a square."""
    cells = table[:, : max(_SAMPLED_CELLS // len(table), 1)]

    def changes(distance: int) -> float:
        return float(np.mean(cells[distance:] != cells[:-distance]))

    small = [each for each in range(_LEAST_WIDTH, side) if len(cells) % each == 0]
    # A cell is like the one in the next row, and unlike the one half a row away.
    widths = [
        width
        for width in (*small, *(len(cells) // each for each in small))
        if changes(width) < min(changes(width // 2) / 2, changes(side) * 0.75)
    ]
    return min(widths, key=changes, default=None)


def _sizes(header: list[str], table: NDArray[Any], path: str, config: FaciesConfig) -> list[int]:
    """Returns NX, NY and NZ. Further cells are further grids."""
    cells, stated = len(table), _stated_sizes(header)
    if config.grid_size and list(config.grid_size) != stated[:2]:
        stated = list(config.grid_size)
    if stated and 0 not in stated and cells % math.prod(stated) == 0:
        return [*stated, 1][:3]
    if config.grid_size:
        if cells % math.prod(config.grid_size) == 0:
            return [*config.grid_size, 1]
        reason = f"it has {cells:,} cells, which do not fill grids of --grid_size."
        raise InputError(path, reason, "Check the flag, and that the file is whole.")
    side = math.isqrt(cells)
    if stated:
        fault = f"but its header says {' x '.join(map(str, stated))}"
    elif side**2 != cells:
        fault = "which is not a square"
    elif width := _likelier_width(table, side):
        fault = f"and states no size. Its rows seem to be {width:,} long, and not {side:,}"
    else:
        return [side, side, 1]
    remedy = "If the file is whole, give --grid_size NX,NY."
    raise InputError(path, f"it has {cells:,} cells, {fault}.", remedy)


def _arranged(table: NDArray[Any], sizes: list[int], comments: str, path: str) -> NDArray[Any]:
    """Returns (grids, z, y, x).

    GSLIB's x changes fastest, then y. geone may state another order, such as SORTING +Y-X+Z.
    """
    stated = _SORTING.search(comments)
    sorting = stated[1].lower() if stated else _USUAL_SORTING
    if len(sorting) == 4:
        sorting += "+z"
    signs, axes = sorting[::2][::-1], sorting[1::2][::-1]
    if sorted(axes) != list("xyz") or len(signs) != 3 or signs.strip("+-"):
        reason = f"its SORTING is '{sorting[:20].upper()}', which is no order of X, Y and Z."
        raise InputError(path, reason, "State one such as +X+Y+Z.")
    grids = table.T.reshape(-1, *(sizes["xyz".index(axis)] for axis in axes))
    grids = np.flip(grids, tuple(at for at, sign in enumerate(signs, 1) if sign == "-"))
    return grids.transpose(0, *(axes.index(axis) + 1 for axis in "zyx"))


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
    stated = _header_in_comments(lines, filled)
    if stated:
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


def _narrowed(table: NDArray[np.float64]) -> NDArray[Any]:
    """Returns the same values in less memory, if they are whole numbers."""
    if not (table % 1).any():
        for dtype in (np.int8, np.int32):
            if np.iinfo(dtype).min <= table.min() and table.max() <= np.iinfo(dtype).max:
                return table.astype(dtype)
    return table


def read_gslib(path: str, config: FaciesConfig) -> NDArray[Any]:
    """Returns (models, rows, columns)."""
    lines = read_text(path, config.max_text_mb).split("\n")
    filled = [at for at, line in enumerate(lines) if line.strip(" \t,;")[:1] not in ("", "#")]
    header, first_cell = _header(lines, filled, path)
    variables = int(re.findall(r"\d+", header[-1])[0])
    data, batches = filled[first_cell:], []
    step = max(_CELLS_PER_BATCH // variables, 1)
    for start in range(0, len(data), step):
        rows = data[start : start + step]
        table = parse_numbers(lines[rows[0] : rows[-1] + 1], path, first_line=rows[0] + 1)
        if table.shape != (len(rows), variables):
            reason = (
                f"from line {rows[0] + 1:,} on, it does not have {variables:,} numbers on each "
                "line."
            )
            raise InputError(path, reason, "Check the number of variables in its header.")
        batches.append(_narrowed(table))
    table = np.concatenate(batches)
    sizes = _sizes(header, table, path, config)
    grids = _arranged(table, sizes, "\n".join(lines[: filled[0]]), path)
    # A vertical section has one cell along x or y, and its rows are the layers.
    plane = [size for size in sizes if size > 1]
    columns, rows_each = plane if len(plane) == 2 else sizes[:2]
    return grids.reshape(-1, rows_each, columns)
