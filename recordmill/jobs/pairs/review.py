"""What only the whole dataset shows: leaks between splits, class shares, shifting palettes."""

from collections.abc import Iterator
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.schemas.manifest import Row
from recordmill.schemas.pairs import PairsConfig

_MOST_LEAKS = 1000
_ONE_CLASS = (
    "Every mask has one class throughout. Check that these are the masks, that their classes are "
    "not in their transparency, and any --class_ids and --ignore_label."
)


def _found(kind: str, books: Tally) -> Iterator[tuple[Any, Any]]:
    return ((key[1], finding) for key, finding in books.findings.items() if key[0] == kind)


def _leaks(books: Tally) -> Iterator[Row]:
    """Yields each image whose bytes are also in an earlier split."""
    first_seen: dict[bytes, tuple[str, str]] = {}
    for image, (digest, split) in _found("digest", books):
        first_split, twin = first_seen.setdefault(digest, (split, image))
        if first_split != split:
            yield {"leaked image": image, "in": split, "same as": twin, "from": first_split}


def _palette_notes(books: Tally) -> Iterator[str]:
    first_seen: dict[int, tuple[int, str]] = {}
    for (index, colour), mask in _found("palette", books):
        other_colour, other_mask = first_seen.setdefault(index, (colour, mask))
        if other_colour != colour:
            yield (
                f"The palettes differ: index {index} is #{other_colour:06x} in {other_mask} but "
                f"#{colour:06x} in {mask}. If the colour is the class, these ids are wrong: give "
                "--class_ids a map from colours."
            )
            return


def review_pairs(plan: Plan[PairsConfig], run: Run, books: Tally) -> None:
    splits, counts = [series.stem for series in plan.destination.series], books.counts
    books.notes += _palette_notes(books)
    if counts["uniform masks"] == books.inputs:
        books.notes.append(_ONE_CLASS)
    books.tables["splits"] = [{"split": split, "pairs": counts["pairs", split]} for split in splits]
    if labels := sorted({key[0] for key in counts if isinstance(key[0], int)}):
        books.tables["classes"] = [
            {"class": label} | {f"{split} pixels": counts[label, split] for split in splits}
            for label in labels
        ]
    if leaks := list(_leaks(books)):
        books.tables["leaks"] = leaks[:_MOST_LEAKS]
        books.notes.append(
            f"LEAK: {len(leaks):,} of the val and test images are byte for byte the same as one in "
            "another split. Remove the copies, or keep them together with --group_by."
        )
