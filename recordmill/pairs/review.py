"""What only the whole dataset shows: leaks between splits, class shares, shifting palettes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from recordmill.datasets.ledger import Remarks, Tally
from recordmill.pairs.convert import Findings
from recordmill.schemas.manifest import Details, Row

_MOST_LEAKS = 1000
_ONE_CLASS = (
    "Every mask has one class throughout. Check that these are the masks, that their classes are "
    "not in their transparency, and any --class_ids and --ignore_label."
)


def _leaks(findings: Sequence[Findings], splits: Sequence[str]) -> Iterator[Row]:
    """Yields each image whose bytes are also in an earlier split."""
    first_seen: dict[bytes, tuple[int, str]] = {}
    for found in findings:
        for image, digest in found.digests.items():
            series, twin = first_seen.setdefault(digest, (found.series, image))
            if series != found.series:
                yield {
                    "leaked image": image,
                    "in": splits[found.series],
                    "same as": twin,
                    "from": splits[series],
                }


def _palette_notes(findings: Iterable[Findings]) -> Iterator[str]:
    first_seen: dict[int, tuple[int, str]] = {}
    for found in findings:
        for (index, colour), mask in found.palette.items():
            other_colour, other_mask = first_seen.setdefault(index, (colour, mask))
            if other_colour != colour:
                yield (
                    f"The palettes differ: index {index} is #{other_colour:06x} in {other_mask} "
                    f"but #{colour:06x} in {mask}. If the colour is the class, these ids are "
                    "wrong: give --class_ids a map from colours."
                )
                return


def review(unordered: Iterable[Findings], splits: Sequence[str]) -> Tally:
    """`splits` are the names of the destination's series."""
    findings = sorted(unordered, key=lambda found: found.order)
    remarks, pairs = Remarks(), Counter[int]()
    pixels: dict[int, Counter[int]] = defaultdict(Counter)
    for found in findings:
        pairs[found.series] += len(found.digests)
        pixels[found.series].update(found.pixels)
        remarks.update(found.remarks)
    notes = list(_palette_notes(findings))
    if sum(found.uniform_masks for found in findings) == pairs.total():
        notes.append(_ONE_CLASS)
    tables: dict[str, list[Row]] = {
        "splits": [{"split": split, "pairs": pairs[series]} for series, split in enumerate(splits)]
    }
    if labels := sorted(set().union(*pixels.values())):
        tables["classes"] = [
            {"class": label}
            | {f"{split} pixels": pixels[series][label] for series, split in enumerate(splits)}
            for label in labels
        ]
    if leaks := list(_leaks(findings, splits)):
        tables["leaks"] = leaks[:_MOST_LEAKS]
        notes.append(
            f"LEAK: {len(leaks):,} of the val and test images are byte for byte the same as one in "
            "another split. Remove the copies, or keep them together with --group_by."
        )
    return Tally(pairs.total(), pairs.total(), Details(tables=tables, notes=notes), remarks)
