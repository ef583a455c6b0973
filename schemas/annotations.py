"""The flags of every job that takes a labelling tool's annotations."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from recordmill.schemas.config import AnyPath, Cumulative, TextLimit, Words, lower_case

# Each input's row has what these make of it, so a change converts only those that it concerns.
PLACING = frozenset(
    {"annotations", "object_classes", "rename_classes", "drop_classes", "unlabelled"}
    | {"split_folders"}
)


def _renamings(value: object) -> object:
    if value is None or isinstance(value, Mapping):
        return {str(old): str(new) for old, new in (value or {}).items()}
    names: dict[str, str] = {}
    for word in map(str, value) if isinstance(value, list | tuple) else str(value).split(","):
        old, _, new = map(str.strip, word.partition("="))
        if not (old and new) or names.setdefault(old, new) != new:
            raise ValueError("expected one new name for each, such as Cell=cell,cells=cell")
    return names


class AnnotationFlags(TextLimit):
    annotations: AnyPath | None = None
    """A file, folder or glob of outlines from a labelling tool, in place of mask files."""
    object_classes: Words = ()
    """All classes of the annotations, in the order of their numbers from 1. Without it, each keeps
    the number of the last version, or else that of its file."""
    rename_classes: Annotated[dict[str, str] | None, BeforeValidator(_renamings), Cumulative] = None
    """Rename classes of the annotations, or merge them, such as Cell=cell,cells=cell."""
    drop_classes: Words = ()
    """Leave out the objects of these classes."""
    unlabelled: Annotated[Literal["empty", "skip"] | None, BeforeValidator(lower_case)] = None
    """An image that the annotations do not mention: empty keeps it without objects, and skip leaves
    it out. Without the flag its format decides, or else it is a reject."""
    split_folders: bool = True
    """Let the layout of the annotations, and folders such as train2017, give the splits."""


class OutlinesAsMasks(AnnotationFlags):
    """For a job that draws a mask of classes from the annotations."""

    on_top: Annotated[Literal["last", "smallest"] | None, BeforeValidator(lower_case)] = None
    """Where outlines of two classes overlap, the last in its file or the smallest gets the pixel.
    Without it, an overlap is a reject."""

    @model_validator(mode="before")
    @classmethod
    def _layout_may_give_splits(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("annotations"):
            return {"train_size": 1.0, "validation_size": 0.0} | values
        return values

    @model_validator(mode="after")
    def _has_one_kind_of_mask(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        needing = given & {*PLACING, "on_top"}
        if needing and not self.annotations:
            raise ValueError(f"--{min(needing)} needs --annotations")
        for_files = given & {
            *("mask", "mask_dir", "mask_suffix", "mask_pattern", "mask_dataset", "mask_axes"),
            *("class_ids", "segments", "overlaps", "channel_suffixes", "series"),
        }
        if for_files and self.annotations:
            raise ValueError(f"--{min(for_files)} and --annotations exclude each other")
        return self
