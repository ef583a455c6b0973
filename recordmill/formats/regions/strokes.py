"""Joining the strokes of a pen into outlines.

ImageScope saves a region each time the pen is lifted, so a large outline is several regions, in any
order and direction.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError

# Ends within so many pixels meet, as in ASAP. On a long stroke, drawn zoomed out, a share does too.
_REACH = 30
_REACH_PER_LENGTH = 0.05
# A polygon may leave out its last edge, which is then about as long as its others.
_MOST_EDGES_IN_A_GAP = 3
# Three quarters of a circle have a gap of 0.3 of their length.
_WIDE_OPEN = 0.25
_NEIGHBOURS = 6


class Stroke(NamedTuple):
    name: str
    label: str
    points: NDArray[np.float64]
    """At least two."""

    @property
    def gap(self) -> float:
        return math.dist(self.points[0], self.points[-1])

    @property
    def edges(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(np.diff(self.points, axis=0), axis=1))

    @property
    def may_be_polygon(self) -> bool:
        return len(self.points) > 2 and self.gap <= _MOST_EDGES_IN_A_GAP * self.edges.max()


def _neighbouring_ends(strokes: Sequence[Stroke]) -> list[tuple[float, int, int]]:
    """Returns distances with their two ends, the shortest first. Stroke n has 2n and 2n + 1."""
    from scipy.spatial import KDTree

    if not strokes:
        return []
    ends = np.concatenate([each.points[[0, -1]] for each in strokes])
    distances, others = KDTree(ends).query(ends, min(_NEIGHBOURS, len(ends)))
    return sorted(
        (float(distance), end, int(other))
        for end in range(len(ends))
        for distance, other in zip(distances[end], others[end], strict=True)
        if other != end
    )


def _meetings(strokes: Sequence[Stroke]) -> dict[int, int]:
    """Returns for each end the one that it meets, which may be the other end of its own stroke."""
    reaches = [max(_REACH, _REACH_PER_LENGTH * each.edges.sum()) for each in strokes]
    meets: dict[int, int] = {}
    for distance, end, other in _neighbouring_ends(strokes):
        is_near = distance <= min(reaches[end // 2], reaches[other // 2])
        labels = {strokes[end // 2].label, strokes[other // 2].label} - {""}
        if is_near and len(labels) < 2 and end not in meets and other not in meets:
            meets[end], meets[other] = other, end
    return meets


def _chains(strokes: Sequence[Stroke]) -> Iterator[tuple[list[Stroke], bool]]:
    """Yields strokes that follow each other, all in one direction, and whether they close."""
    meets = _meetings(strokes)
    ends = range(2 * len(strokes))
    used = set[int]()
    # A chain that does not close must be walked from one of its free ends.
    for start in sorted(ends, key=lambda end: end in meets):
        chain = []
        end: int | None = start
        while end is not None and end // 2 not in used:
            number, is_backwards = divmod(end, 2)
            used.add(number)
            stroke = strokes[number]
            chain.append(stroke._replace(points=stroke.points[::-1]) if is_backwards else stroke)
            end = meets.get(end - 1 if is_backwards else end + 1)
        if chain:
            yield chain, end == start


def _joined(chain: Sequence[Stroke], path: str) -> Stroke:
    labels = sorted({each.label for each in chain} - {""})
    if len(labels) > 1:
        reason = f"the strokes of one outline ({chain[0].name}) are both {' and '.join(labels)}."
        raise InputError(path, reason, "Give them one text in ImageScope.")
    points = np.concatenate([each.points for each in chain])
    return Stroke(chain[0].name, labels[0] if labels else "", points)


def _check_loose_ends(outlines: Sequence[Stroke], path: str) -> None:
    """Parts of one outline, each closed by itself, would enclose its rim and not its middle."""
    loose = [
        each
        for each in outlines
        if each.gap > max(_REACH, _WIDE_OPEN * each.edges.sum())
        and len(each.points) > 2
        and not each.may_be_polygon
    ]
    for distance, end, other in _neighbouring_ends(loose):
        one, two = loose[end // 2], loose[other // 2]
        if len({one.label, two.label} - {""}) < 2 and distance < min(one.gap, two.gap) / 2:
            reason = (
                f"two open strokes ({one.name}; {two.name}) end {distance:,.0f} pixels apart, so "
                "they may be one outline or two."
            )
            raise InputError(path, reason, "Join their ends in ImageScope, or close each of them.")


def join_strokes(strokes: Sequence[Stroke], path: str) -> list[Stroke]:
    """Returns outlines. One that is still open is meant to be closed by a straight line."""
    outlines = [each for each in strokes if each.gap <= _REACH]
    # A stroke that was saved twice would meet its copy at both ends, and enclose nothing.
    unclosed = {(each.label, each.points.tobytes()): each for each in strokes if each.gap > _REACH}
    for chain, is_closed in _chains(list(unclosed.values())):
        if not is_closed and all(each.may_be_polygon for each in chain):
            outlines += chain
        else:
            outlines.append(_joined(chain, path))
    _check_loose_ends(outlines, path)
    return outlines
