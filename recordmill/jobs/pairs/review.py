"""What only the whole dataset shows: masks that contradict each other, and class shares."""

from collections import Counter

from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.split_outputs import split_details
from recordmill.errors import as_text, some_of
from recordmill.formats.images.palettes import palette_conflict
from recordmill.jobs.masks.counts import class_rows
from recordmill.jobs.masks.meanings import MaskValues, refuse_unlike_masks
from recordmill.jobs.pairs.convert import PairStats, all_mask_values
from recordmill.schemas.pairs import PairsConfig

_ONE_CLASS = (
    "Every mask has one class throughout. Check that these are the masks, that their classes are "
    "not in their transparency, and any --class_ids and --ignore_label."
)


def _review_classes(
    plan: Plan[PairsConfig], counts: Counter[tuple[int, str]], total: Result
) -> None:
    splits = [series.stem for series in plan.destination.series]
    total.tables["classes"] = class_rows(counts, splits, "pixels", plan.config.class_names)
    labels = sorted({label for label, _ in counts} - {plan.config.ignore_label})
    absent = [
        f"{label} from {split}" for label in labels for split in splits if not counts[label, split]
    ]
    if absent:
        total.notes.append(f"Mask classes are missing from splits: {some_of(absent, 10)}.")


def review_pairs(plan: Plan[PairsConfig], run: Run, total: Result) -> None:
    pairs = [each for each in plan.inputs if each.name in total.entries]
    masks, counts, are_uniform = [], Counter[tuple[int, str]](), True
    for each in pairs:
        stats = PairStats(*total.entries[each.name].stats)
        masks.append((each.files[-1].path, MaskValues(*stats.values)))
        counts.update({(label, each.split): count for label, count in stats.pixels})
        are_uniform = are_uniform and stats.is_uniform
    if not (plan.config.class_ids or plan.config.annotations):
        refuse_unlike_masks(masks, lambda path: all_mask_values(path, plan.config))

    details = split_details(plan, pairs, "pairs")
    total.tables |= details.tables
    total.notes += details.notes
    conflict = palette_conflict((path, mask.palette) for path, mask in masks)
    if conflict:
        total.notes.append(
            f"{as_text(conflict)} The indices were stored, as --class_ids palette asks. If the "
            "colour is the class, give --class_ids a map from colours."
        )
    if are_uniform:
        total.notes.append(_ONE_CLASS)
    if counts:
        _review_classes(plan, counts, total)
