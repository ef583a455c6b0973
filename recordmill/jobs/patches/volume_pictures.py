"""Three planes of each volume, put together from its patches, and how the volumes differ."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.batches import spaced
from recordmill.dataset.catalogue import CatalogueRow, vouched_catalogue
from recordmill.dataset.mixes import records_of_input
from recordmill.dataset.outputs import Output, owners_of
from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.jobs.patches.grids import Grid, stored_grids
from recordmill.reading.reader import RecordReader
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Bar, Figure, Section, bars, figure
from recordmill.schemas.manifest import Manifest

Painter = Callable[[NDArray[Any], NDArray[Any] | None, tuple[int, int]], Image.Image]
"""From a plane's first channel and its mask, a picture of a width and a height."""

_MOST_VOLUMES = 60
_BYTES_IN_ALL, _BYTES_EACH = 4 << 30, 1 << 30
_MOST_PLANE_SIDE = 1024
_SIDE = 168
_VALUES_PER_PATCH = 4096
_MOST_SPACINGS = 12
_NO_COLOUR = "transparent"


class _Patch(NamedTuple):
    number: int
    box: Box
    foreground: int
    centre: Zyx
    """A voxel of its foreground, if it has any."""


def _record_numbers(output: Output, row: CatalogueRow, firsts: dict[str, int]) -> list[int]:
    catalogue = vouched_catalogue(output)
    assert catalogue
    assert isinstance(output.manifest, Manifest)
    files = [file.name for file in catalogue.header.files]
    by_file: dict[str, Any] = records_of_input(output.manifest, catalogue, row)
    by_file |= {files[at]: range(first, first + count) for at, first, count, *_ in row.ranges}
    return [firsts[name] + int(at) for name in by_file.keys() & firsts for at in by_file[name]]


def _unpadded(record: dict[str, Any], grid: Grid) -> tuple[Box, NDArray[Any], NDArray[Any] | None]:
    image, mask = record["image"][..., 0], record.get("mask")
    if image.ndim == 2:
        image, mask = image[None], None if mask is None else mask[None]
    box = Box(zyx(record["origin"]), zyx(record["origin"] + image.shape)).overlap(Box(*grid.region))
    return box, image[box.slices(box)], None if mask is None else mask[box.slices(box)]


def _look_at(number: int, box: Box, mask: NDArray[Any] | None, ignored: int | None) -> _Patch:
    voxels = np.empty((0, 3), np.intp)
    if mask is not None:
        voxels = np.argwhere(((mask != 0) & (mask != ignored)).any(axis=3))
    if not len(voxels):
        return _Patch(number, box, 0, zyx(np.add(*box) // 2))
    middle = np.abs(voxels - np.mean(voxels, axis=0)).sum(axis=1).argmin()
    return _Patch(number, box, len(voxels), zyx(voxels[middle] + box.start))


def _planes(
    reader: RecordReader, patches: Sequence[_Patch], grid: Grid, paint: Painter
) -> Iterator[Figure]:
    region = Box(*grid.region)
    middle = np.add(*region) / 2
    centre = max(patches, key=lambda e: (e.foreground, -np.abs(e.centre - middle).sum())).centre
    voxel = Box(centre, zyx(np.add(centre, 1)))
    sizes = np.array([size or 1 for size in grid.turned_spacing]) * grid.own_shape / grid.shape
    for axis, name in enumerate("zyx"):
        reach = zyx(0 if at == axis else _MOST_PLANE_SIDE // 2 for at in range(3))
        plane = voxel.grow(reach).overlap(region)
        values, classes = np.full(plane.shape, np.nan), None
        for patch in (each for each in patches if each.box.overlap(plane).voxels):
            box, image, mask = _unpadded(reader[patch.number], grid)
            shared = box.overlap(plane)
            own = image[shared.slices(box)]
            values[shared.slices(plane)] = abs(own) if own.dtype.kind == "c" else own
            if mask is not None:
                if classes is None:
                    classes = np.zeros((*plane.shape, mask.shape[3]), mask.dtype)
                classes[shared.slices(plane)] = mask[shared.slices(box)]
        height, width = np.delete(sizes * plane.shape, axis)
        scale = _SIDE / max(height, width)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        values, classes = values.squeeze(axis), None if classes is None else classes.squeeze(axis)
        caption = f"{name} = {centre[axis]:,}"
        caption = caption if axis else f"{grid.name}: {caption}"
        yield figure(caption, paint(values, classes, size), is_photo=True)


def _spacing_section(grids: Sequence[Grid]) -> Iterator[Section]:
    spacings = np.array([each.turned_spacing for each in grids], np.float64)
    labels, counts = [], []
    for axis, sizes in zip("zyx", spacings.T, strict=True):
        sizes = sizes[np.isfinite(sizes)]
        distinct, own_counts = np.unique([f"{size:.3g}" for size in sizes], return_counts=True)
        if len(distinct) > _MOST_SPACINGS:
            own_counts, edges = np.histogram(sizes, _MOST_SPACINGS)
            spans = [f"{low:.3g} to {high:.3g}" for low, high in itertools.pairwise(edges)]
        else:
            order = np.argsort(distinct.astype(float))
            spans, own_counts = distinct[order].tolist(), own_counts[order]
        labels += [f"{axis}: {span}" for span in spans]
        counts += own_counts.tolist()
    if labels:
        note = "The sources by the size of their voxels as stored, in mm where they name a unit."
        yield Section("Spacings", note, bars=bars(labels, counts, [f"{n:,}" for n in counts]))


def _intensity_section(spreads: dict[str, NDArray[np.float64]]) -> Section:
    every = np.array(list(spreads.values()))
    least, span = every.min(), np.ptp(every) or 1
    note = (
        "The first channel of each volume, from its 0.5th percentile over the median to the 99.5th."
    )
    section = Section("Intensities", note)
    for name, (low, median, high) in spreads.items():
        shares = (np.diff([least, low, median, high]) / span).tolist()
        parts = list(zip(shares, (_NO_COLOUR, COLOURS[5], COLOURS[0]), strict=True))
        section.bars.append(Bar(name, parts, f"{low:.4g}, {median:.4g}, {high:.4g}"))
    return section


def volume_sections(
    dataset: Dataset, paint: Painter, legend: list[tuple[str, str]]
) -> Iterator[Section]:
    paths = [file.path for file in dataset.files]
    output = owners_of(paths[:1]).get(paths[0])
    found = [each for each in stored_grids(output) if each[1].shape[0] > 1] if output else []
    if not found or output is None:
        return
    record_bytes = sum(file.size for file in dataset.files) / max(sum(dataset.records.values()), 1)
    mean_bytes = min(record_bytes * np.mean([row.records or 0 for row, _ in found]), _BYTES_EACH)
    shown = spaced(
        sorted(found, key=lambda e: e[0].name), min(_MOST_VOLUMES, int(_BYTES_IN_ALL // mean_bytes))
    )
    note = f"{len(shown)} of {len(found):,}, " if len(shown) < len(found) else "Each one, "
    note += "in three planes through its mask." if legend else "in its three middle planes."
    section, spreads = (
        Section("Volumes", f"{note} What no patch covers is black.", legend=legend),
        {},
    )
    with RecordReader(paths, decode="schema") as reader:
        counts = [dataset.records[path] for path in reader.paths]
        names = (path.rpartition("/")[2] for path in reader.paths)
        firsts = dict(zip(names, itertools.accumulate([0, *counts]), strict=False))
        for row, grid in shown:
            numbers, patches, values = sorted(_record_numbers(output, row, firsts)), [], []
            for number in spaced(numbers, max(int(_BYTES_EACH // record_bytes), 1)):
                box, image, mask = _unpadded(reader[number], grid)
                patches.append(_look_at(number, box, mask, dataset.config.get("ignore_label")))
                values.append(
                    image.ravel()[:: image.size // _VALUES_PER_PATCH | 1].real.astype(float)
                )
            if not patches:
                continue
            section.rows.append(list(_planes(reader, patches, grid, paint)))
            finite = np.concatenate([each[np.isfinite(each)] for each in values])
            if len(finite):
                spreads[f"{grid.name} ({row.split})"] = np.percentile(finite, (0.5, 50, 99.5))
    if section.rows:
        yield section
    yield from _spacing_section([grid for _, grid in found])
    if spreads:
        yield _intensity_section(spreads)
