"""Which column of a table names the inputs, and which line belongs to each."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from recordmill.errors import InputError
from recordmill.formats import images
from recordmill.formats.tables import Line, Table, headings_of

_SAMPLE_LINES = 2000


def _parts(path: str) -> list[str]:
    return unicodedata.normalize("NFC", path).replace("\\", "/").casefold().split("/")


class NameFinder:
    """Finds an input by its file name or by a path that ends in its own. Suffixes are optional."""

    def __init__(self, names: Sequence[str], folder: str) -> None:
        self._exact = {name: number for number, name in enumerate(names)}
        self._folder = _parts(folder)
        self.suffixes = tuple({posixpath.splitext(name)[1].lower() for name in names} - {""})
        self._by_path: dict[str, set[int]] = defaultdict(set)
        self._by_name: dict[str, set[int]] = defaultdict(set)
        for number, parts in enumerate(map(_parts, names)):
            for table, key in (self._by_path, "/".join(parts)), (self._by_name, parts[-1]):
                table[key].add(number)
                stem = posixpath.splitext(key)[0]
                table[stem].add(number)
                table[stem.removesuffix(".ome").removesuffix(".nii")].add(number)

    def find(self, cell: str) -> tuple[set[int], int]:
        """Returns the inputs that fit, and how many further folders of the cell's path agree."""
        if cell in self._exact:
            return {self._exact[cell]}, len(self._folder)
        parts = [part for part in _parts(cell) if part != "."]
        if len(parts) == 1:
            return self._by_name.get(parts[0], set()), len(self._folder)
        for skip in range(len(parts)):
            found = self._by_path.get("/".join(parts[skip:]))
            if found:
                above = zip(reversed(parts[:skip]), reversed(self._folder), strict=False)
                return found, sum(one == other for one, other in above) if skip else len(
                    self._folder
                )
        return set(), 0


def _key_column(table: Table, finder: NameFinder, example: str) -> int:
    """Row numbers or classes can pass for stems, so whole file names count for more."""
    fitting: dict[int, dict[int, Line]] = defaultdict(dict)
    for line in table.lines[:: -(-len(table.lines) // _SAMPLE_LINES)]:
        for column, cell in enumerate(line.cells):
            fitting[column].update(dict.fromkeys(finder.find(cell)[0], line))

    def score(column: int) -> tuple[bool, int]:
        cells = (line.cell(column).lower() for line in fitting[column].values())
        return any(cell.endswith(finder.suffixes + images.SUFFIXES) for cell in cells), len(
            fitting[column]
        )

    key, *others = sorted(fitting, key=score, reverse=True)
    if not fitting[key]:
        reason = f"no column holds the inputs' names, such as {example}."
        raise InputError(table.path, reason, "Add one.")
    if others and score(others[0]) == score(key) and fitting[others[0]] != fitting[key]:
        reason = f"columns {key + 1} and {others[0] + 1} could both be the inputs' names."
        raise InputError(table.path, reason, "Give whole file names, or remove one of the two.")
    return key


def rows_by_input(
    path: str, max_text_mb: int, names: Sequence[str], folder: str, column: str | None = None
) -> tuple[Table, int, dict[int, Line]]:
    """Returns the table, its column of the names, and each input's line, in the table's order."""
    finder = NameFinder(names, folder)
    table = Table.read(
        path,
        max_text_mb,
        lambda start: sum(any(finder.find(cell)[0] for cell in line.cells) for line in start.lines),
    )
    key = (
        table.column(headings_of(table, [column]), column)
        if column
        else _key_column(table, finder, names[0])
    )
    rows: dict[int, tuple[int, Line]] = {}
    for line in table.lines:
        found, closeness = finder.find(line.cell(key))
        first, *others = sorted(found) or [-1]
        if others:
            reason = f"line {line.number:,} fits both {names[first]} and {names[others[0]]}."
            raise InputError(table.path, reason, "Give each file's whole path.")
        best, earlier = rows.get(first, (-1, line))
        if found and closeness > best:
            rows[first] = closeness, line
        elif closeness == best and earlier.cells != line.cells:
            reason = (
                f"{names[first]} is on lines {earlier.number:,} and {line.number:,}, which differ."
            )
            raise InputError(table.path, reason, "Keep one.")
    return table, key, {number: line for number, (_, line) in rows.items()}
