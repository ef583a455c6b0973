"""Contacts between secondary structure elements, by ISSEC's rules.

Trained models depend on every margin and comparison here. A missing atom is NaN, so that any
comparison that needs it is false.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from recordmill.jobs.proteins.structure import CA, CB

HELICES, PARALLEL, ANTIPARALLEL = 1, 2, 3


class Contact(NamedTuple):
    rows: slice
    columns: slice
    label: int


class Geometry:
    """Each position's point, which is its CB or glycine's CA, and its side chain's direction."""

    def __init__(self, atoms: NDArray[np.float64], is_glycine: NDArray[np.bool_]) -> None:
        self._points = np.where(is_glycine[:, None], atoms[:, CA], atoms[:, CB])
        side_chains = atoms[:, CB] - atoms[:, CA]
        with np.errstate(invalid="ignore"):
            self._directions = side_chains / np.linalg.norm(side_chains, axis=1, keepdims=True)
        self._directions[is_glycine] = 0

    def distances(self, rows: slice, columns: slice) -> NDArray[np.float64]:
        return np.asarray(cdist(self._points[rows], self._points[columns]))

    def cosines(self, rows: slice, columns: slice) -> NDArray[np.float64]:
        return np.asarray(self._directions[rows] @ self._directions[columns].T)


def _helices_touch(geometry: Geometry, first: slice, second: slice) -> bool:
    faces = (geometry.distances(first, second) <= 10) & (geometry.cosines(first, second) < -0.5)
    facing = np.flatnonzero(faces.any(axis=1)).tolist()
    if len(facing) < 2:
        return False
    within, inside = geometry.cosines(first, first), range(len(faces))
    for residue, direction in itertools.product(facing, (1, -1)):
        third, fourth = residue + 3 * direction, residue + 4 * direction
        prefers_fourth = fourth in inside and within[residue, third] < within[residue, fourth]
        neighbour = fourth if prefers_fourth else third
        if neighbour in facing and (faces[residue] | faces[neighbour]).sum() > 1:
            return True
    return False


def _strands_pair(near: NDArray[np.bool_]) -> bool:
    """Looks for a path of four near cells down the diagonal, with at most one step aside."""
    cells: dict[tuple[int, int], tuple[int, bool]] = {}
    for row, column in np.argwhere(near).tolist():
        score, has_stepped = cells.get((row - 1, column - 1), (0, False))
        for beside in ((row - 1, column), (row, column - 1)):
            other_score, other_has_stepped = cells.get(beside, (0, False))
            if not other_has_stepped and other_score > score:
                score, has_stepped = other_score, True
                break
        if score + 1 >= 4:
            return True
        cells[row, column] = score + 1, has_stepped
    return False


def _strand_label(geometry: Geometry, first: slice, second: slice) -> int | None:
    near = geometry.distances(first, second) <= 8
    if not near.any():
        return None
    return (
        PARALLEL if _strands_pair(near) else ANTIPARALLEL if _strands_pair(near[:, ::-1]) else None
    )


def find_contacts(ss3: str, geometry: Geometry) -> list[Contact]:
    """Returns each contact and its mirror image, by row element and then by column element."""
    helices, strands = (
        [slice(*run.span()) for run in re.finditer(runs, ss3)] for runs in ("H{5,}", "E{2,}")
    )
    contacts = [
        Contact(*pair, HELICES)
        for pair in itertools.combinations(helices, 2)
        if _helices_touch(geometry, *pair)
    ]
    for pair in itertools.combinations(strands, 2):
        label = _strand_label(geometry, *pair)
        if label:
            contacts.append(Contact(*pair, label))
    contacts += [Contact(columns, rows, label) for rows, columns, label in contacts]
    return sorted(contacts, key=lambda contact: (contact.rows.start, contact.columns.start))


def contact_boxes(contacts: list[Contact], length: int) -> NDArray[np.float32]:
    boxes = np.array(
        [(x.start - 1, y.start - 1, x.stop + 1, y.stop + 1, label) for y, x, label in contacts],
        np.float32,
    ).reshape(-1, 5)
    boxes[:, :4] = boxes[:, :4].clip(0, length)
    return boxes


def contact_masks(contacts: list[Contact], geometry: Geometry, length: int) -> NDArray[np.uint8]:
    masks = np.zeros((len(contacts), length, length), np.uint8)
    for mask, contact in zip(masks, contacts, strict=True):
        rows, columns = (slice(each.start, each.stop + 1) for each in contact[:2])
        distances = geometry.distances(rows, columns)
        mask[rows, columns] = (distances > 0) & (distances < 8)
    return masks
