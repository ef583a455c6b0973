"""From a folder or a stack to tasks of work."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recordmill import storage
from recordmill.dataset.layout import Destination
from recordmill.dataset.outputs import read_output
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, some_of
from recordmill.formats.files import stat_input
from recordmill.formats.images import peek_picture
from recordmill.formats.stacks import Stack
from recordmill.formats.tfrecord.index_files import INDEX_SUFFIX
from recordmill.inputs.input import Input
from recordmill.inputs.listing import link_notes, quick_reject
from recordmill.jobs.levels import GLOBS, frame_bytes, level_series
from recordmill.jobs.pyramids.convert import Pyramid
from recordmill.jobs.pyramids.labels import Labels, read_labels
from recordmill.jobs.pyramids.prepare import ImageShape
from recordmill.jobs.pyramids.stack import check_scale_early, stack_shape
from recordmill.schemas.manifest import Details, Row
from recordmill.schemas.pyramids import PyramidsConfig, is_side, level_sides
from recordmill.storage import FileInfo

# Costs are in samples of the larger of the input and the output.
_COST_PER_IMAGE = 30_000
_COST_PER_TASK = 128 << 20
_COST_PER_WORKER = 64 << 20
# Of a compressed file, before its header has been read.
_SAMPLES_PER_BYTE = 8


def _folder_files(files: dict[str, FileInfo], config: PyramidsConfig) -> dict[str, FileInfo]:
    ours = storage.join(config.output_dir, "")
    inputs = {
        name: file
        for name, file in sorted(files.items())
        if file.path != config.label_file
        and not (
            file.path.startswith(ours) and name.endswith((".tfrecords", ".labels", INDEX_SUFFIX))
        )
    }
    if not inputs:
        hint = (
            " For an array of images, use --stack." if storage.stat(config.image_dir or "") else ""
        )
        raise RecordmillError(f"{config.image_dir} has no files. Check --image_dir.{hint}")
    return inputs


class Header(NamedTuple):
    shape: ImageShape
    is_deep: bool
    """Whether it has over 8 bits."""


def peek(image: Input, config: PyramidsConfig) -> Header:
    """Reads the header, so that odd sizes show before the heavy work."""
    reject = quick_reject(image.files[0])
    if reject:
        raise InputError.of(reject)
    picture = peek_picture(image.path, config.max_pixels)
    return Header(ImageShape.of(picture, config), picture.bits > 8)


def _checked_stack_shape(stack: Stack, config: PyramidsConfig) -> ImageShape:
    """A wrong size or scale would reject every image, so it is an error at once."""
    shape = stack_shape(stack, config)
    shape.check(str(stack), _target([shape], config), config)
    check_scale_early(stack, config)
    return shape


def _target(shapes: Sequence[ImageShape], config: PyramidsConfig) -> ImageShape:
    """Takes what the flags leave open from the majority."""
    sides = Counter(
        shape.width for shape in shapes if shape.width == shape.height and is_side(shape.width)
    )
    side = config.resolution or max(sides, key=lambda each: (sides[each], each), default=0)
    colour = sum(shape.channels == 3 for shape in shapes)
    return ImageShape(config.channels or (3 if 2 * colour >= len(shapes) else 1), side, side)


def _manifest_name(prefix: str, config: PyramidsConfig) -> str:
    """A folder's first pyramid has the job's name, and any other its prefix too."""
    own = f"{config.job}-{prefix}"
    if read_output(config.output_dir, own).paths:
        return own
    first = read_output(config.output_dir, config.job)
    if not first.paths:
        return own if config.prefix else config.job
    is_renamed = not config.prefix and first.manifest and not first.manifest.config.get("prefix")
    return (
        config.job
        if is_renamed or storage.join(config.output_dir, f"{prefix}-r02.tfrecords") in first.paths
        else own
    )


def _prefix(config: PyramidsConfig) -> str:
    return config.prefix or storage.split(config.output_dir.rstrip("/"))[1] or config.job


def find_images(config: PyramidsConfig) -> Plan[PyramidsConfig]:
    prefix = _prefix(config)
    name = _manifest_name(prefix, config)
    plan = Plan(config, Destination(config.output_dir, name, (), GLOBS, f"{prefix}-r*.tfrecords"))
    if config.stack:
        stack = plan.context = Stack.open(config.stack, config.max_block_mb)
        plan.files = plan.shared_files = stack.files
        plan.count, samples = len(stack), math.prod(stack.shape)
    else:
        tree = storage.walk(config.image_dir or "")
        files = _folder_files(tree.files, config)
        plan.inputs = [Input(name, (files[name],), number) for number, name in enumerate(files)]
        plan.files, plan.count = list(files.values()), len(files)
        plan.result.notes += link_notes(tree)
        samples = _SAMPLES_PER_BYTE * sum(file.size for file in plan.files)
    samples = max(samples, plan.count * 3 * (config.resolution or 0) ** 2)
    plan.workers = (samples + plan.count * _COST_PER_IMAGE) // _COST_PER_WORKER
    if config.label_file:
        plan.files = [*plan.files, stat_input(config.label_file)]
    return plan


def arrange_images(plan: Plan[PyramidsConfig], headers: Stats) -> None:
    config, stack, images = plan.config, plan.context, plan.inputs
    shapes = {number: header.shape for number, header in headers.items()}
    has_deep_images = any(header.is_deep for header in headers.values())
    if stack:
        images = [Input(str(at), (), at, place=f"{stack}[{at}]") for at in range(len(stack))]
        shapes = dict.fromkeys(range(len(stack)), _checked_stack_shape(stack, config))
    target = _target(list(shapes.values()), config)
    parent = Parent(plan.destination)
    last = parent.manifest
    is_alike = last and last.config.get("folder_labels") == config.folder_labels
    labels = read_labels([each.name for each in images], config, parent.classes if is_alike else ())
    inputs, cost = [], 0
    for number, shape in shapes.items():
        try:
            path = images[number].path
            shape.check(path, target, config)
            if labels and (why := labels.missing.get(number)):
                raise InputError(
                    path, f"it has no label: {some_of([why])}.", "Give it one, or move it away."
                )
        except InputError as error:
            plan.result.reject(images[number].name, error.reject)
        else:
            inputs.append(images[number])
            cost += max(math.prod(shape), math.prod(target)) + _COST_PER_IMAGE
    plan.check_rejects()
    if config.shuffle:
        inputs = [inputs[at] for at in np.random.RandomState(config.seed).permutation(len(inputs))]
    step = math.ceil(len(inputs) / max(cost / _COST_PER_TASK, 16))
    plan.inputs = inputs
    plan.tasks = _tasks(inputs, step, target)
    series = tuple(level_series(f"{_prefix(config)}-", target.width))
    plan.destination = replace(plan.destination, series=series)
    plan.context = Pyramid(target, stack, has_deep_images)
    plan.conditions = str((*target, has_deep_images and bool(config.value_range)))
    if labels:
        _enter_labels(labels, plan)
    plan.estimate = _estimate_output(plan, target)


def _tasks(inputs: list[Input], step: int, shape: ImageShape) -> Iterator[Task[None]]:
    sizes = [frame_bytes(shape.channels, side) for side in level_sides(shape.width)]
    for first in range(0, len(inputs), step):
        own = inputs[first : first + step]
        yield Task(own, size=len(own), starts=[first * size for size in sizes])


def _enter_labels(labels: Labels, plan: Plan[PyramidsConfig]) -> None:
    is_kept = np.isin(range(len(labels.values)), [each.number for each in plan.inputs])
    means = labels.values.mean(axis=0, where=is_kept[:, None])
    plan.result.tables["labels"] = [
        {"label column": column, "meaning": meaning, "mean": float(mean)}
        for column, (meaning, mean) in enumerate(zip(labels.meanings, means, strict=True))
    ]
    plan.classes = labels.meanings
    plan.for_review = {f"{_prefix(plan.config)}-rxx.labels": labels.values}


def _estimate_output(plan: Plan[PyramidsConfig], shape: ImageShape) -> Estimate:
    count, stack = len(plan.inputs), plan.context.stack
    sizes = {side: count * frame_bytes(shape.channels, side) for side in level_sides(shape.width)}
    rows: list[Row] = [
        {"side": side, "images": count, "MB": size / 1e6} for side, size in sizes.items()
    ]
    size = sum(sizes.values()) + (4 * count * len(plan.classes) + 128 if plan.for_review else 0)
    read = sum(file.size for file in plan.files)
    notes = [f"Pixels are stored raw: {read / 1e6:,.1f} MB of input become {size / 1e6:,.1f} MB."]
    details, files = (
        Details(tables={"levels": rows}, notes=notes),
        len(sizes) + bool(plan.for_review),
    )
    return Estimate(
        count * len(sizes), size, stack.scratch_bytes if stack else 0, (), details, files
    )


def copy_stack(plan: Plan[PyramidsConfig], run: Run) -> None:
    stack = plan.context.stack
    if stack:
        plan.context = plan.context._replace(stack=stack.for_any_order(run.new_scratch_path()))
