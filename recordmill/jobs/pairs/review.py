"""What only the whole dataset shows: leaks between splits, class shares, shifting palettes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.entries import Entry, image_forms
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.splits import MOST_LEAKS, leak_rows, split_details
from recordmill.errors import some_of
from recordmill.schemas.manifest import Row
from recordmill.schemas.pairs import PairsConfig

_ONE_CLASS = (
    "Every mask has one class throughout. Check that these are the masks, that their classes are "
    "not in their transparency, and any --class_ids and --ignore_label."
)


def _palette_notes(colours: Iterable[tuple[int, int, str]]) -> Iterator[str]:
    first_seen: dict[int, tuple[int, str]] = {}
    for index, colour, mask in colours:
        other_colour, other_mask = first_seen.setdefault(index, (colour, mask))
        if other_colour != colour:
            yield (
                f"The palettes differ: index {index} is #{other_colour:06x} in {other_mask} but "
                f"#{colour:06x} in {mask}. If the colour is the class, these ids are wrong: give "
                "--class_ids a map from colours."
            )
            return


def _channel_notes(entries: Mapping[str, Entry]) -> Iterator[str]:
    by_forms, by_channels = defaultdict(list), defaultdict[Any, list[str]](list)
    for name, entry in entries.items():
        by_forms[entry.images].append(name)
    for names in by_forms.values():
        if (form := image_forms([entries[names[0]]]).get("image")) and form.shape:
            by_channels[form.shape[2]] += names
    if len(by_channels) > 1:
        usual, *others = sorted(by_channels, key=lambda count: (-len(by_channels[count]), count))
        odd = sorted(name for count in others for name in by_channels[count])
        yield (
            f"The images differ in their channels, alpha included: most have {usual}, but not "
            f"{some_of(odd)}. Pick channels after loading, or use 'recordmill patches' with "
            "--channels."
        )


def class_rows(
    counts: Counter[tuple[Any, str]],
    splits: Sequence[str],
    noun: str,
    names: Mapping[str, str] | None,
) -> list[Row]:
    """From the counts by class and split."""
    rows = []
    for label in sorted(
        {label for label, _ in counts}, key=lambda each: (isinstance(each, str), each)
    ):
        row: Row = {"class": int(label) if isinstance(label, float) and not label % 1 else label}
        row |= {"name": names.get(str(row["class"]), "")} if names else {}
        rows.append(row | {f"{split} {noun}": counts[label, split] for split in splits})
    return rows


def review_pairs(plan: Plan[PairsConfig], run: Run, books: Tally) -> None:
    pairs = [each for each in plan.inputs if each.name in books.entries]
    facts = (books.entries[each.name].facts for each in pairs)
    digests, are_uniform, pixels, palettes = zip(*facts, strict=True)
    details = split_details(plan, pairs, "pairs")
    books.tables |= details.tables
    books.notes += [*details.notes, *_palette_notes(itertools.chain(*palettes))]
    if all(are_uniform):
        books.notes.append(_ONE_CLASS)
    counts = Counter[tuple[int, str]]()
    for each, found in zip(pairs, pixels, strict=True):
        counts.update({(label, each.split): count for label, count in found})
    if counts:
        splits = [series.stem for series in plan.destination.series]
        books.tables["classes"] = class_rows(counts, splits, "pixels", plan.config.class_names)
        labels = sorted({label for label, _ in counts} - {plan.config.ignore_label})
        if absent := [
            f"{e} from {split}" for e in labels for split in splits if not counts[e, split]
        ]:
            books.notes.append(f"Mask classes are missing from splits: {some_of(absent, 10)}.")
    books.notes += _channel_notes({each.name: books.entries[each.name] for each in pairs})
    if leaks := list(leak_rows(zip(pairs, digests, strict=True), "image")):
        books.tables["leaks"] = leaks[:MOST_LEAKS]
        books.notes.append(
            f"LEAK: {len(leaks):,} of the val and test images are byte for byte the same as one in "
            "another split. Remove the copies, or keep them together with --group_by."
        )
