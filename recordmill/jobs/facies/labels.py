"""GANSim's labels: orientation, mud proportion, channel width and sinuosity."""

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.float_labels import as_float32
from recordmill.formats.marks import ERROR_VALUE, is_missing
from recordmill.formats.stacks import Stack
from recordmill.formats.tables import Line, Table
from recordmill.formats.text import parse_numbers, read_text
from recordmill.schemas.facies import FaciesConfig

_PARAMETERS = ("orientation", "width", "sinuosity", "amplitude", "wavelength")
_MOST_SINUOSITY = 0.55


def _check_rows(path: str, found: int, models: int, flipped: int = 0) -> None:
    if found != models + flipped:
        reason = f"it has {found:,} rows, but there are {models:,} models" + (
            " and as many flipped." if flipped else ""
        )
        remedy = (
            "Add the flipped models' rows, or pass --no-flip." if flipped else "Give one for each."
        )
        raise InputError(path, reason if flipped else f"{reason}.", remedy)


def _is_comment(line: Line) -> bool:
    """#12 is a model's number, and #N/A a cell without a value."""
    first = line.cells[0]
    return first.startswith("#") and not first[1:].isdigit() and not ERROR_VALUE.fullmatch(first)


def _read_parameters(path: str, count: int, config: FaciesConfig) -> dict[str, NDArray[np.float64]]:
    """A heading counts if it holds the parameter's name, as 'Channel width (m)' does."""

    def columns_in(cells: list[str]) -> dict[str, int]:
        squeezed = ["".join(filter(str.isalpha, cell.lower())) for cell in cells]
        places = {
            name: [at for at, cell in enumerate(squeezed) if name in cell] for name in _PARAMETERS
        }
        return {name: found[0] for name, found in places.items() if len(found) == 1}

    def headed(line: Line) -> int:
        return len(set(columns_in(line.cells).values()))

    table = Table.read(
        path, config.max_text_mb, lambda start: max(map(headed, start.lines[:50]), default=0)
    )
    headings = max(table.lines[:50], key=headed)
    columns = columns_in(headings.cells)
    wanted = _PARAMETERS[:3] if "sinuosity" in columns else (*_PARAMETERS[:2], *_PARAMETERS[3:])
    lacking = [name for name in wanted if name not in columns]
    if lacking:
        remedy = "Head its columns orientation, width, and sinuosity or amplitude and wavelength."
        raise InputError(path, f"it has no one column for {lacking[0]}.", remedy)
    rows = [
        line
        for line in table.lines
        if line.number > headings.number
        and line.cells != headings.cells
        and not _is_comment(line)
        and not all(map(is_missing, line.cells))
    ]
    values = {
        name: np.array([table.number(line, columns[name]) for line in rows]) for name in wanted
    }
    _check_rows(path, len(rows), count)
    if "sinuosity" not in values:
        if (values["wavelength"] <= 0).any():
            line = rows[int(np.argmax(values["wavelength"] <= 0))]
            raise InputError(
                path, f"the wavelength on line {line.number:,} is not positive.", "Mend it."
            )
        values["sinuosity"] = values["amplitude"] / values["wavelength"]
    return values


def _read_finished(path: str, count: int, config: FaciesConfig) -> NDArray[np.float32]:
    if path.lower().endswith((".npy", ".labels")):
        stack = Stack.open(path)
        labels = np.concatenate(list(stack.slabs())).reshape(len(stack), -1)
    else:
        labels = parse_numbers(read_text(path, config.max_text_mb).split("\n"), path)
    _check_rows(path, len(labels), count, count * config.flip)
    if not np.isfinite(labels).all():
        raise InputError(path, "it has NaN or infinite values.", "Replace them with numbers.")
    return as_float32(labels, path)


def facies_labels(
    mud: NDArray[np.float64], usable: NDArray[np.intp], config: FaciesConfig
) -> NDArray[np.float32]:
    """Returns a row for each model and then for each flipped one.

    Each column is scaled to -1..1 over the `usable` rows. One that is unknown or constant is 0.
    """
    if config.label_file:
        return _read_finished(config.label_file, len(mud), config)
    labels = np.zeros((len(mud), 4))
    labels[:, 1] = mud
    if config.parameters:
        given = _read_parameters(config.parameters, len(mud), config)
        labels[:, 0], labels[:, 2] = given["orientation"], given["width"]
        labels[:, 3] = np.minimum(given["sinuosity"], _MOST_SINUOSITY)
    if config.flip:
        # GANSim's models were trained with the sign turned in the half that is not flipped.
        labels = np.concatenate([labels * (-1, 1, 1, 1), labels])
    least, span = labels[usable].min(axis=0), np.ptp(labels[usable], axis=0)
    return np.where(span, (labels - least) / np.where(span, span, 1) * 2 - 1, 0).astype(np.float32)
