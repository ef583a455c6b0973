"""A source as an input of the engine, and what finding the sources gives."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats import arrays
from recordmill.formats.arrays.stores import store_files
from recordmill.formats.files import stat_input
from recordmill.inputs.input import Input
from recordmill.inputs.listing import quick_reject
from recordmill.jobs.annotated.placing import ImageAnnotation
from recordmill.jobs.patches.finding.folders import Files
from recordmill.schemas.manifest import Row
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import ListedVolume, Volume
from recordmill.storage import FileInfo


@dataclass
class Found:
    config: PatchesConfig
    """With what the layout of the inputs says."""
    sources: list[Input]
    other_files: list[FileInfo] = field(default_factory=list)
    """Those that are no source's own, and that the output must not replace either."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """By name, what `--group_by` and `--split_by` search, if not that name."""
    other_names: Sequence[Mapping[str, str]] = ()
    """Further ways in which a samples table may name the sources."""
    series: Sequence[Row] = ()
    """For `--plan` alone, since it has the paths and the descriptions of DICOM series."""
    layout: Mapping[str, str] = field(default_factory=dict)
    """By name, the splits that the annotations' layout gives."""
    memo: dict[str, Any] = field(default_factory=dict)


def volumes_of(source: Input) -> tuple[str, list[Volume], Volume | None]:
    """Returns the name that its records have, its image's arrays, and its mask."""
    row: Any = source.row
    return row["name"], row["images"], row["mask"]


def is_sampled(source: Input) -> bool:
    row: Any = source.row
    return bool(row.get("is_sampled", True))


def with_sampling(source: Input, config: PatchesConfig) -> Input:
    """The row has it, so that a source that changes its split is cut again."""
    if not config.samples_patches or source.split == "train":
        return source
    return source._replace(row={**(source.row or {}), "is_sampled": False})


def image_files(source: Input) -> list[FileInfo]:
    """Returns those that tell whether two sources are copies, which their masks do not."""
    _, images, mask = volumes_of(source)
    paths = [file.path for file in source.files]
    labelled = (source.row or {}).get(ImageAnnotation.KEY)
    if labelled:
        return [file for file in source.files if file.path != labelled.reference.path]
    if mask and mask.path in paths and all(mask.path != each.path for each in images):
        return list(source.files[: paths.index(mask.path)])
    return list(source.files)


def stated_channels(source: Input) -> Sequence[str]:
    """Returns their names, where the dataset's description has them."""
    return tuple((source.row or {}).get("channels", ()))


def source_input(
    name: str, images: Sequence[Volume], mask: Volume | None, files: Files, **more: Any
) -> Input:
    """`files` are those listed so far, by path."""
    own = list[FileInfo]()
    for volume in filter(None, [*images, mask]):
        for path in volume.files if isinstance(volume, ListedVolume) else [volume.path]:
            listed = files.get(path) or storage.stat(path)
            own += [listed] if listed else store_files(path) or [stat_input(path)]
            reject = quick_reject(own[-1])
            if reject:
                raise InputError.of(reject)
        if volume.path.lower().endswith(arrays.LINKING_SUFFIXES):
            # Its faults show when it is read.
            with contextlib.suppress(InputError):
                own += arrays.open_stored(volume, as_labels=True).files()
    row = {"name": name, "images": list(images), "mask": mask, **more}
    return Input(name, tuple(dict.fromkeys(own)), row=row, place=str(images[0]))
