"""From a folder or a stack to units of work."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recordmill import storage
from recordmill.datasets.inputs import (
    Input,
    blaming,
    link_notes,
    map_inputs,
    quick_reject,
    some_of,
    stat_input,
)
from recordmill.datasets.layout import Destination
from recordmill.datasets.outputs import read_output
from recordmill.datasets.plan import Forecast, Plan
from recordmill.datasets.run import check_rejects
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.images import peek_picture
from recordmill.pyramids.convert import channels_first
from recordmill.pyramids.labels import Labels, read_labels
from recordmill.pyramids.levels import frame_bytes, level_series, level_sides
from recordmill.pyramids.prepare import Form, scaled
from recordmill.pyramids.stacks import Stack
from recordmill.schemas.manifest import Details, Manifest, Row
from recordmill.schemas.pyramids import PyramidsConfig, is_side
from recordmill.storage import FileInfo, Tree

GLOBS = ("*.tfrecords", "*.labels")
# Costs are in samples of the larger of the input and the output.
_COST_PER_IMAGE = 30_000
_COST_PER_UNIT = 128 << 20
_COST_PER_WORKER = 64 << 20


@dataclass(frozen=True)
class Work:
    units: list[list[Input]]
    form: Form
    stack: Stack | None
    labels: Labels | None
    labels_name: str
    details: Details


def _folder_files(files: dict[str, FileInfo], config: PyramidsConfig) -> dict[str, FileInfo]:
    ours = storage.join(config.output_dir, "")
    inputs = {
        name: file
        for name, file in sorted(files.items())
        if file.path != config.label_file
        and not (
            file.path.startswith(ours) and name.endswith((".tfrecords", ".labels", ".index.npz"))
        )
    }
    if not inputs:
        hint = " For an array of images, use --stack." * bool(storage.stat(config.image_dir or ""))
        raise RecordmillError(f"{config.image_dir} has no files. Check --image_dir.{hint}")
    return inputs


def _peek(file: FileInfo, config: PyramidsConfig) -> Form | Reject:
    try:
        with blaming(file.path):
            return quick_reject(file) or Form.of(peek_picture(file.path, config.max_pixels), config)
    except InputError as error:
        return error.reject


def _stack_form(stack: Stack, config: PyramidsConfig) -> Form:
    sizes = stack.shape[1:]
    if not (len(sizes) == 2 or (len(sizes) == 3 and {sizes[0], sizes[2]} & {1, 3})) or not all(
        sizes
    ):
        remedy = "Save it as (N, H, W), (N, C, H, W) or (N, H, W, C), with 1 or 3 channels."
        raise InputError(str(stack), f"its shape is {stack.shape}.", remedy)
    channels, height, width = channels_first(np.broadcast_to(0, sizes)).shape
    if height * width > config.max_pixels:
        reason = f"its images are {width}x{height}, over {config.max_pixels:,} pixels."
        raise InputError(str(stack), reason, "If you trust the file, raise --max_pixels.")
    form = Form(channels, width, height)
    form.check(str(stack), _target([form], config), config)
    # A wrong scale would reject every image, so it is an error at once.
    scaled(np.nan_to_num(stack.rows([0])[0], posinf=0, neginf=0), str(stack), config, [])
    return form


def _target(forms: Sequence[Form], config: PyramidsConfig) -> Form:
    """Takes what the flags leave open from the majority."""
    sides = Counter(
        form.width for form in forms if form.width == form.height and is_side(form.width)
    )
    side = config.resolution or max(sides, key=lambda each: (sides[each], each), default=0)
    colour = sum(form.channels == 3 for form in forms)
    return Form(config.channels or (3 if 2 * colour >= len(forms) else 1), side, side)


def _manifest_name(prefix: str, config: PyramidsConfig) -> str:
    """A folder's first pyramid has the job's name, and any other its prefix too."""
    own = f"{config.job}-{prefix}"
    if read_output(config.output_dir, own).paths:
        return own
    first = read_output(config.output_dir, config.job)
    if not first.paths:
        return own if config.prefix else config.job
    is_renamed = not config.prefix and first.document and not first.document.config.get("prefix")
    return (
        config.job
        if is_renamed or storage.join(config.output_dir, f"{prefix}-r02.tfrecords") in first.paths
        else own
    )


def _is_unaffected(manifest: Manifest, work: Work, config: PyramidsConfig) -> bool:
    """Revision 1 misread odd TIFF and BMP files, clipped integers, and merged some classes."""
    meanings = [str(row["meaning"]).casefold() for row in manifest.details.tables.get("labels", ())]
    if meanings != [each.casefold() for each in (work.labels.meanings if work.labels else ())]:
        return False
    if work.stack:
        return bool(config.value_range) or work.stack.dtype[1:] in (
            "b1",
            "u1",
            "u2",
            "f2",
            "f4",
            "f8",
        )
    pictures = (
        peek_picture(each.files[0].path, config.max_pixels) for unit in work.units for each in unit
    )
    return all(each.is_plain or each.format in ("PNG", "GIF", "JPEG") for each in pictures)


def _details(labels: Labels | None, kept: list[int], notes: list[str]) -> Details:
    if labels is None:
        return Details(notes=notes)
    means = labels.values.mean(axis=0, where=np.isin(range(len(labels.values)), kept)[:, None])
    rows: list[Row] = [
        {"label column": column, "meaning": meaning, "mean": float(mean)}
        for column, (meaning, mean) in enumerate(zip(labels.meanings, means, strict=True))
    ]
    return Details(tables={"labels": rows}, notes=notes + labels.notes)


def plan_pyramids(config: PyramidsConfig) -> Plan[Work]:
    """Reads each image's header, so that odd sizes show before the heavy work."""
    stack = Stack.open(config.stack, config.max_block_mb) if config.stack else None
    tree = storage.walk(config.image_dir) if config.image_dir else Tree()
    if stack:
        files, names = list(stack.files), list(map(str, range(len(stack))))
        forms: Sequence[Form | Reject] = [_stack_form(stack, config)] * len(stack)
    else:
        by_name = _folder_files(tree.files, config)
        files, names = list(by_name.values()), list(by_name)
        forms = map_inputs(
            lambda file: _peek(file, config), files, is_remote=storage.is_url(files[0].path)
        )
    target = _target([form for form in forms if isinstance(form, Form)], config)
    labels = read_labels(names, config)

    inputs, rejects, cost = [], [], 0
    for number, form in enumerate(forms):
        if isinstance(form, Reject):
            rejects.append(form)
            continue
        path = f"{stack}[{number}]" if stack else files[number].path
        try:
            form.check(path, target, config)
            if labels and (why := labels.missing.get(number)):
                raise InputError(
                    path, f"it has no label: {some_of([why])}.", "Give it one, or move it away."
                )
        except InputError as error:
            rejects.append(error.reject)
        else:
            inputs.append(Input(names[number], () if stack else (files[number],), number))
            cost += max(math.prod(form), math.prod(target)) + _COST_PER_IMAGE
    check_rejects(rejects, len(names), config.max_rejects)
    if config.shuffle:
        inputs = [inputs[at] for at in np.random.RandomState(config.seed).permutation(len(inputs))]
    step = math.ceil(len(inputs) / max(cost / _COST_PER_UNIT, 16))
    units = [inputs[start : start + step] for start in range(0, len(inputs), step)]

    name = config.prefix or storage.split(config.output_dir.rstrip("/"))[1] or config.job
    series = tuple(level_series(f"{name}-", target.width))
    destination = Destination(
        config.output_dir, _manifest_name(name, config), series, GLOBS, f"{name}-r*.tfrecords"
    )
    details = _details(labels, [each.number for each in inputs], link_notes(tree))
    work = Work(units, target, stack, labels, f"{name}-rxx.labels", details)
    label_files = [stat_input(config.label_file)] if config.label_file else []
    return Plan(
        destination,
        files + label_files,
        len(names),
        rejects,
        work,
        cost // _COST_PER_WORKER,
        splits={"": [each.name for each in inputs]},
        classes=labels.meanings if labels else (),
        shared_files=files if stack else (),
        revision=2,
        is_unaffected=lambda manifest: _is_unaffected(manifest, work, config),
    )


def forecast_pyramids(config: PyramidsConfig, plan: Plan[Work]) -> Forecast:
    work, count = plan.work, sum(map(len, plan.work.units))
    sizes = {
        side: count * frame_bytes(work.form.channels, side) for side in level_sides(work.form.width)
    }
    rows: list[Row] = [
        {"side": side, "images": count, "MB": size / 1e6} for side, size in sizes.items()
    ]
    size = sum(sizes.values()) + (4 * count * len(work.labels.meanings) + 128 if work.labels else 0)
    read = sum(file.size for file in plan.files)
    notes = [f"Pixels are stored raw: {read / 1e6:,.1f} MB of input become {size / 1e6:,.1f} MB."]
    details = Details(
        tables=work.details.tables | {"levels": rows}, notes=work.details.notes + notes
    )
    scratch = work.stack.scratch_bytes if work.stack else 0
    return Forecast(
        count * len(sizes), size, scratch, details=details, files=len(sizes) + bool(work.labels)
    )
