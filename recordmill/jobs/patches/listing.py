"""Finding the sources, and giving them their splits."""

from collections.abc import Sequence
from typing import NamedTuple

from recordmill import storage
from recordmill.dataset.layout import Series
from recordmill.dataset.parent import Parent
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import (
    input_cost,
    split_destination,
)
from recordmill.inputs.input import Input
from recordmill.inputs.samples import refuse_kept, table_files, with_samples
from recordmill.inputs.splits.kept import refuse_other_splits
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.patches.finding import find_sources
from recordmill.jobs.patches.finding.inputs import Found, image_files, with_sampling
from recordmill.jobs.patches.fitted import Fitted, TrainingSettings, kept_from
from recordmill.jobs.patches.records import NAMES
from recordmill.schemas.manifest import Row
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import SPLITS

_BYTES_PER_WORKER = 4 << 20


class Listing(NamedTuple):
    """What the later steps of the plan need of this one."""

    kept: Fitted
    series: Sequence[Row]


def region_names(source: str) -> list[str]:
    """With `--split_axis`, each of a source's regions is an input."""
    return [_region_name(source, split) for split in SPLITS]


def _region_name(source: str, split: str) -> str:
    return f"{source} ({split})"


def _regions(sources: Sequence[Input], config: PatchesConfig) -> list[Input]:
    return [
        each._replace(
            name=_region_name(each.name, split), split=split, about=f"in its {split} region, "
        )
        for split, share in config.shares.items()
        for each in (sources if share else ())
    ]


def _find(config: PatchesConfig, result: Result) -> tuple[Found, Fitted | None]:
    """Also returns what `--settings_from` gives."""
    if not config.settings_from:
        return find_sources(config, result), None
    lent = TrainingSettings.read(config)
    found = find_sources(lent.for_images(config), result)
    if found.config.has_masks:
        found.config = lent.for_masks(found.config)
    found.other_files.append(lent.file)
    return found, lent.fitted


def find_patches(config: PatchesConfig) -> Plan[PatchesConfig]:
    refuse_kept(config, NAMES)
    parent, result = Parent(split_destination(config.output_dir, config, ())), Result()
    found, lent = _find(config, result)
    config = found.config
    files = [*found.other_files, *(file for each in found.sources for file in each.files)]
    files += table_files(config)
    # So that mending one of them ends "up to date".
    files += filter(None, (storage.stat(each.path) for each in result.rejects))
    folder = config.image_dir or storage.split(config.image[0].path)[0]
    sources, classes, _ = with_samples(
        found.sources, folder, config, parent, result, found.other_names
    )
    if config.split_axis:
        refuse_other_splits(parent, config)
        inputs = _regions(sources, config)
    else:
        inputs = split_inputs(
            sources,
            config,
            parent,
            result,
            "sources",
            path_of=lambda each: found.paths.get(each.name, each.name),
            content_of=image_files,
            layout=found.layout,
        )
    inputs = [
        with_sampling(each, config)._replace(number=number) for number, each in enumerate(inputs)
    ]
    splits = dict.fromkeys(each.split for each in inputs)
    series = [Series(split, shards=config.shards or 1) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    plan = Plan(config, destination, files, inputs, len(inputs) + len(result.rejects), result)
    plan.workers, plan.classes = sum(map(input_cost, inputs)) // _BYTES_PER_WORKER, classes
    plan.for_review = Listing(lent or kept_from(parent, inputs, config, result.notes), found.series)
    plan.is_outdated, plan.memo = config.refit, found.memo
    return plan
