"""From the results to the manifest's tables and notes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.split_outputs import (
    split_details,
    with_records,
)
from recordmill.errors import some_of
from recordmill.jobs.masks.counts import class_rows
from recordmill.jobs.patches import statistics
from recordmill.jobs.patches.meanings import refuse_two_foreground_codes
from recordmill.jobs.patches.opening import open_source
from recordmill.schemas.manifest import Details
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import is_training


class ForReview(NamedTuple):
    channel_names: Sequence[str]
    class_names: Mapping[str, str] | None
    patches: dict[str, int]
    """How many each input gives."""


def split_rows(plan: Plan[PatchesConfig], patches: Mapping[str, int]) -> Details:
    """`patches` are by input."""
    inputs = [each for each in plan.inputs if each.name in patches]
    details = split_details(plan, inputs, "regions" if plan.config.split_axis else "sources")
    return with_records(details, ((each, patches[each.name]) for each in inputs), "patches")


def review_patches(plan: Plan[PatchesConfig], run: Run, total: Result) -> None:
    details = split_rows(plan, {name: entry.records for name, entry in total.entries.items()})
    total.tables |= details.tables
    total.notes += details.notes
    config, (names, class_names, _) = plan.config, plan.for_review
    splits = [each.stem for each in plan.destination.series]
    results = [(splits[series], result) for series, result in statistics.seen(total)]
    training = (result for split, result in results if is_training(split))
    total.tables["channels"] = rows = list(
        statistics.channel_rows(training, names, plan.context.layout.image_dtype)
    )
    flat = [str(row["channel"]) for row in rows if row["std"] == 0]
    if flat:
        total.notes.append(f"Channels with one value throughout: {some_of(flat, 10)}.")
    if "not finite" in rows[0]:
        total.notes.append(
            "The images hold NaN or infinite values, which the statistics leave out."
        )
    counts = statistics.class_counts(results)
    if not (config.class_ids or config.annotations) and "segments" not in total.tables:
        labels = {label for label, _ in counts} - {config.ignore_label}
        sources = (open_source(each, config) for each in plan.inputs if each.name in total.entries)
        refuse_two_foreground_codes(labels, sources, config)
    if counts:
        total.tables["classes"] = class_rows(counts, splits, "voxels", class_names)
        if len(total.tables["classes"]) == 1:
            total.notes.append(
                "Every mask has one class throughout. Check that these are the masks."
            )
