"""What `overlap` has found, in words and as a page."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

from recordmill.errors import InputError
from recordmill.reading.overlap import Overlap, Place
from recordmill.reading.overlap.naming import fetch
from recordmill.reading.overlap.pictures import pictures_in
from recordmill.report.figures import Figure, figure, photo, scaled_to
from recordmill.report.writing import MOST_ROWS, write_page
from recordmill.schemas.reading import OverlapConfig

_SIDE = 220


def headline(found: Overlap, config: OverlapConfig) -> str:
    kinds = Counter(each.kind for each in found.copies)
    parts = [f"{count:,} {kind}" for kind, count in sorted(kinds.items())]
    parts += [f"{len(found.shared_keys):,} shared {config.key}"] if found.shared_keys else []
    sought = ["identical record", *([f"shared {config.key}"] if config.key else [])]
    if config.images:
        sought.append("same picture")
    result = f"found: {', '.join(parts)}" if parts else f"no {', no '.join(sought)}"
    return f"{result}, among {sum(each.firsts[-1] for each in found.sides):,} records."


def notes(found: Overlap) -> Iterator[str]:
    blank = sum(each.blank for each in found.sides)
    if blank:
        total = sum(each.pictures for each in found.sides)
        yield f"{blank:,} of {total:,} pictures are too blank to tell apart, and were not compared."
    if found.lookalikes:
        yield (
            f"{len(found.lookalikes):,} more are nearly the same as a picture on the other side, "
            "as neighbouring slices are. They do not count as copies; --output and --json list "
            "them."
        )


def _figures(found: Overlap, places: set[Place], config: OverlapConfig) -> dict[Place, Figure]:
    figures = {}
    for side, survey in enumerate(found.sides):
        own = [each for each in places if each.side == side]
        for number, record, payload in fetch(survey, (each.record for each in own), config):
            for place in (each for each in own if each.record == number):
                pictures = pictures_in(payload, survey.described, record.file, config)
                # Without --images nothing has looked at them, and a bad one is no finding.
                with contextlib.suppress(InputError):
                    for picture in itertools.islice(pictures, place.picture, place.picture + 1):
                        pixels = picture.pixels()
                        caption = f"{picture.feature}, {pixels.shape[1]} x {pixels.shape[0]}"
                        figures[place] = figure(
                            caption, scaled_to(photo(pixels), _SIDE), is_photo=True
                        )
    return figures


def write_overlap_page(found: Overlap, config: OverlapConfig) -> None:
    lists = {"Copies": found.copies, "Nearly the same": found.lookalikes}
    places = {place for own in lists.values() for each in own[:MOST_ROWS] for place in each[1:]}
    figures = _figures(found, places, config)
    tables = [
        (
            title,
            own,
            [
                (e.kind, [(found.record(at), figures.get(at)) for at in e[1:]])
                for e in own[:MOST_ROWS]
            ],
        )
        for title, own in lists.items()
    ]
    write_page(
        str(config.output),
        "overlap.html",
        sides=[{"name": each.name, "records": each.firsts[-1]} for each in found.sides],
        headline=(said := headline(found, config))[0].upper() + said[1:],
        is_found=found.is_found,
        notes=list(notes(found)),
        keys=list(found.shared_keys.items()),
        tables=tables,
    )
