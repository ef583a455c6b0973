"""From images and their annotations to tasks of work."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from recordmill.dataset.layout import Series
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import (
    input_cost,
    shards_for,
    split_destination,
    split_details,
    split_tasks,
)
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats import images, slide
from recordmill.formats.annotations.outlines import Size
from recordmill.formats.files import blaming
from recordmill.inputs.samples import kept_features, refuse_kept, table_files, with_samples
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.annotated.finding import find_annotated, image_file, images_in
from recordmill.jobs.masks.channels import Channels, Kind, common_channels, image_kind
from recordmill.jobs.objects.tiling import count_tiles, is_a_slide
from recordmill.schemas.objects import BOXES, LABEL, LABEL_MAP, ObjectsConfig, object_features

_BYTES_PER_WORKER = 4 << 20
_RECORD_OVERHEAD = 1000
# As PNG, of a photo or a stained section.
_BYTES_PER_TILE_PIXEL = 2
_OF_A_SLIDE = Kind("image", 3, False, "8-bit")


class Context(NamedTuple):
    keypoints: int
    """How many each object has."""
    has_own_ids: bool
    """Whether the annotations' ids of images can be the records' `source_id`."""
    channels: Channels = Channels()


def find_objects(config: ObjectsConfig) -> Plan[ObjectsConfig]:
    parent, result = Parent(split_destination(config.output_dir, config, ())), Result()
    listed = images_in(
        config.image_dir, images.SUFFIXES + slide.SUFFIXES, config.image_glob, result
    )
    found = find_annotated(listed, config.image_dir, config, parent, result)
    shuffle = "records" if config.shuffle and config.tile_size else config.shuffle
    config = config.model_copy(update=found.settings | {"shuffle": shuffle})
    kind, keypoints = found.listing.format, found.listing.keypoints
    features = object_features(
        config,
        has_crowds=kind.has_crowds,
        has_difficult=kind.has_difficult,
        has_keypoints=keypoints > 0,
    )
    refuse_kept(config, [*features, BOXES])

    inputs, classes, _ = with_samples(found.inputs, config.image_dir, config, parent, result)
    inputs = split_inputs(
        inputs, config, parent, result, "images", content_of=image_file, layout=found.layout
    )
    if not config.empty_tiles:
        # So that an image that changes its split is cut again.
        inputs = [e._replace(row={**(e.row or {}), "is_train": e.split == "train"}) for e in inputs]
    splits = dict.fromkeys(each.split for each in inputs)
    series = [Series(split, shards=config.shards or 1) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    destination = replace(destination, globs=(*destination.globs, LABEL_MAP))
    files = [*found.files, *table_files(config)]
    plan = Plan(config, destination, files, inputs, len(inputs) + len(result.rejects), result)
    plan.workers, plan.classes = sum(map(input_cost, inputs)) // _BYTES_PER_WORKER, classes
    # Each of several exports numbers its images from 1.
    ids = [(e.split, found.image_ids[e.name]) for e in inputs if e.name in found.image_ids]
    plan.context = Context(keypoints, has_own_ids=len(set(ids)) == len(ids))
    plan.features = features | kept_features(config)
    plan.memo, plan.for_review = found.classes.memo, found.classes
    plan.value_names = {LABEL: found.classes.value_names}
    return plan


def _kind_and_size(path: str, config: ObjectsConfig) -> tuple[Kind, Size]:
    if config.tile_size and is_a_slide(path):
        with slide.open_slide(path) as opened:
            return _OF_A_SLIDE, (opened.width, opened.height)
    picture = images.peek_picture(path, config.max_pixels)
    return image_kind(picture), picture.size


def inspect_images(task: Task, plan: Plan[ObjectsConfig], result: Result) -> None:
    """Finds the first image of each kind. One that cannot be read is left for the conversion."""
    for each in task.inputs:
        with contextlib.suppress(InputError), blaming(each.path):
            kind, size = _kind_and_size(each.path, plan.config)
            result.stats.setdefault(kind, each.path)
            if plan.config.tile_size:
                result.stats[each.name] = count_tiles(size, plan.config)


def arrange_images(plan: Plan[ObjectsConfig], stats: Stats) -> None:
    config = plan.config
    channels = common_channels({key: e for key, e in stats.items() if isinstance(key, Kind)})
    plan.context = plan.context._replace(channels=channels)
    keypoints, has_own_ids, _ = plan.context
    keys = sorted(plan.features or ())
    plan.conditions = repr((keys, keypoints, has_own_ids, channels.in_records))
    records, sizes = 0, dict.fromkeys((each.stem for each in plan.destination.series), 0)
    for each in plan.inputs:
        count, pixels = stats.get(each.name, (1, 0))
        records += count
        sizes[each.split] += (
            pixels * _BYTES_PER_TILE_PIXEL or each.size
        ) + count * _RECORD_OVERHEAD
    series = [
        each if each.size else replace(each, shards=config.shards or shards_for(sizes[each.stem]))
        for each in plan.destination.series
    ]
    plan.destination = replace(plan.destination, series=tuple(series))
    plan.tasks, plan.stages = split_tasks(plan), {"Converting": (len(plan.inputs), "inputs")}
    size, details = sum(sizes.values()), split_details(plan, plan.inputs, "images")
    classes = [{"class": at, "name": name} for name, at in plan.for_review.numbers.items()]
    details = details.model_copy(update={"tables": details.tables | {"classes": classes}})
    plan.estimate = Estimate(
        records, size, size if config.shuffle == "records" else 0, details=details
    )
