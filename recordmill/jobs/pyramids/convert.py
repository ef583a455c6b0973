"""Images to the records of every level."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.batches import runs_of
from recordmill.engine.chunks import Batch
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_array
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.files import blaming, read_input
from recordmill.formats.images import open_picture
from recordmill.formats.stacks import Stack
from recordmill.formats.tfrecord.arrays import frame_arrays
from recordmill.inputs.input import Input, reading_ahead
from recordmill.jobs.levels import mean_levels
from recordmill.jobs.pyramids.prepare import ImageShape, conformed, picture_planes
from recordmill.jobs.pyramids.scales import Usage, check_usage
from recordmill.jobs.pyramids.stack import row_planes
from recordmill.schemas.pyramids import PyramidsConfig, level_sides

# Small images are reduced many at a time, which stays within the processor's cache.
_BATCH_BYTES = 1 << 19


class Pyramid(NamedTuple):
    shape: ImageShape
    """Of the largest level."""
    stack: Stack | None
    has_deep_images: bool = False
    """If so, --value_range is meant for those, and not for any of 8 bits among them."""


def _prepared(each: Input, row: Any, plan: Plan[PyramidsConfig], entry: Entry) -> NDArray[Any]:
    (shape, stack, has_deep_images), config, warnings = plan.context, plan.config, list[str]()
    if stack:
        row = stack.rows([each.number])[0] if row is None else row
        planes, usage = row_planes(row, stack, each.path, config, warnings)
    else:
        picture = open_picture(each.path, read_input(each.path), config.max_pixels)
        ImageShape.of(picture, config).check(each.path, shape, config)
        planes, usage = picture_planes(picture, config, warnings, keeps_bytes=has_deep_images)
    entry.stats = list(usage) if usage else None
    planes = conformed(planes, shape, config, warnings)
    for warning in warnings:
        entry.warn(warning, each.name)
    return planes


def _stack_rows(stack: Stack | None, inputs: Sequence[Input]) -> Sequence[Any]:
    """Reads them together. After damage they are read singly, so that it costs only its own row."""
    with contextlib.suppress(InputError):
        if stack:
            return stack.rows([each.number for each in inputs])
    return [None] * len(inputs)


def convert_images(task: Task, run: Run, result: Result) -> Iterator[Batch]:
    shape, stack, _ = run.plan.context
    largest = max(math.prod(shape), stack.bytes // len(stack) if stack else 0)
    inputs = task.inputs if stack else reading_ahead(task.inputs)
    for some in runs_of(inputs, lambda _: 1, _BATCH_BYTES // largest):
        prepared = []
        for each, row in zip(some, _stack_rows(stack, some), strict=True):
            entry = Entry(records=len(level_sides(shape.width)))
            try:
                with blaming(each.path, each.files):
                    planes = _prepared(each, row, run.plan, entry)
            except InputError as error:
                result.reject(each.name, each.reject_for(error))
            else:
                result.enter_converted(each, entry)
                prepared.append((each.name, planes))
        for _, alike in itertools.groupby(prepared, lambda each: each[1].dtype):
            names, arrays = zip(*alike, strict=True)
            if len(arrays) > 1:
                images = np.array(arrays, order="C")
            else:
                images = np.ascontiguousarray(arrays[0])[None]
            for lod, level in enumerate(mean_levels(images)):
                yield Batch(lod, 0, frame_arrays(level), names)


def review_images(plan: Plan[PyramidsConfig], run: Run, total: Result) -> None:
    usages = (Usage(*entry.stats) for entry in total.entries.values() if entry.stats)
    check_usage(usages, str(plan.config.stack or plan.config.image_dir))
    written = [each.number for each in plan.inputs if each.name in total.entries]
    for name, labels in (plan.for_review or {}).items():
        total.files.append(stage_array(name, labels[written].astype("<f4"), run))
