"""The config of the build job, and of any job that another package makes with `make_job`."""

import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)

from recordmill.schemas.config import (
    AnyPath,
    Cumulative,
    ImageJobConfig,
    Operational,
    SeveralPaths,
    Shards,
    SizesShards,
    Words,
    absolute_path,
    choices_of,
    lower_case,
)
from recordmill.schemas.description import Feature
from recordmill.schemas.rows import RowsConfig
from recordmill.schemas.splits import SplitConfig

_DECLARATION = re.compile(r"[\s,;]*([^=:,;]+?)\s*[=:]\s*([\w ]+(?:\[[^]]*\]|\([^)]*\))?)[\s,;]*")


def _declared(value: object) -> object:
    if isinstance(value, str | list | tuple):
        text = value if isinstance(value, str) else ",".join(map(str, value))
        if _DECLARATION.sub("", text) or not (entries := _DECLARATION.findall(text)):
            raise ValueError("expected NAME=TYPE, such as 'spectrum=float32[?],name=text'")
        value = dict(entries)
        if len(value) < len(entries):
            raise ValueError("a feature is declared twice")
    if isinstance(value, Mapping):
        return {name: str(Feature.parse(str(kind))) for name, kind in value.items()} or None
    return value


def _converter(value: object) -> object:
    if callable(value) or value is None:
        return value
    place, _, function = str(value).strip().rpartition(":")
    if function.isidentifier() and place.lower().endswith(".py"):
        return f"{absolute_path(place)}:{function}"
    if function.isidentifier() and all(map(str.isidentifier, place.split("."))):
        return f"{place}:{function}"
    raise ValueError("expected FILE.py:FUNCTION or MODULE:FUNCTION, such as mine.py:convert")


def is_list(kind: Any) -> bool:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    options = typing.get_args(kind) if is_union else [kind]
    lists = list, tuple, set, frozenset, Sequence
    return any((typing.get_origin(each) or each) in lists for each in options)


def converter_name(convert: str | Callable[..., Any]) -> str:
    if isinstance(convert, str):
        return convert
    return str(getattr(convert, "__qualname__", type(convert).__qualname__))


class DatasetConfig(SplitConfig, ImageJobConfig, SizesShards):
    """The base of a job's config for `make_job`. Set `job`, and add a field for each flag."""

    inputs: SeveralPaths = ()
    """Files, folders or globs. A folder that a glob matches, or a .zarr or .n5, is one input.
    Without it, each row of --samples is one."""
    output_dir: AnyPath
    """Where train-, val- and test-SSSSS-of-NNNNN go."""
    train_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the inputs for training, such as 0.8."""
    validation_size: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share for validation. The rest is the test set."""
    shards: Shards | None = None
    """N shards per split, or with auto as many as the runner likes, through WriteToTFRecord.
    Without it, one for every 256 MB of input."""
    shuffle: Annotated[bool | Literal["records"], BeforeValidator(lower_case)] = True
    """Split and write the inputs in a seeded random order, and not in name order. With records,
    the records of each split are mixed across its inputs too."""
    compression: Annotated[Literal["none", "gzip"], BeforeValidator(lower_case)] = "none"
    """With gzip the names end in .gz, and the trainer must be told."""
    features: Annotated[dict[str, str] | None, BeforeValidator(_declared), Cumulative] = None
    """What every record must hold, such as 'spectrum=float32[?],image=uint8[64,64,3],name=text'.
    Without it, that is inferred from a few inputs. With --rows and no --convert, it gives only
    these columns a type."""
    apply_exif: bool | None = None
    """Turn images upright by their EXIF tags, or not. Without it, an EncodedImage is turned if
    nothing else in its record can depend on that, or as the size of its mask demands."""
    revision: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    """Any text. Change it to rebuild, as when a program that the converter runs has changed."""
    max_seconds: Annotated[float, Field(gt=0), Operational] = 21_600
    """Stop the converter, and reject the input, if one input takes longer than this."""

    @field_validator("*", mode="before")
    @classmethod
    def _as_flags_spell_it(cls, value: Any, info: ValidationInfo) -> Any:
        """So that another package's fields need no validators of their own."""
        if not isinstance(value, str) or info.field_name in DatasetConfig.model_fields:
            return value
        kind = cls.model_fields[str(info.field_name)].annotation
        if is_list(kind):
            return [word.strip() for word in value.split(",") if word.strip()]
        return choices_of(kind).get(value.strip(), value)

    @model_validator(mode="after")
    def _has_inputs(self) -> Self:
        if not self.inputs and not self.samples:
            raise ValueError("--inputs is required, unless --samples lists them")
        return self

    def settings(self) -> dict[str, Any]:
        """A set's order differs from one process to the next."""
        return {
            name: sorted(value, key=str) if isinstance(getattr(self, name), Set) else value
            for name, value in super().settings().items()
        }


class BuildConfig(DatasetConfig, RowsConfig):
    """Turn your own files, or their rows, into train, val and test shards."""

    job = "build"
    example = "--inputs stains --label_by folder --output_dir out --train_size 0.8"
    placing = RowsConfig.placing

    convert: Annotated[
        str | Callable[..., Any] | None,
        BeforeValidator(_converter),
        PlainSerializer(converter_name, when_used="json-unless-none"),
    ] = None
    """A function from a sample to its records, as FILE.py:FUNCTION or MODULE:FUNCTION. Without
    it, each file or row is stored as it is."""
    mask_columns: Words = ()
    """Without --convert: these columns' images hold class ids, such as a palette's indices."""

    @model_validator(mode="after")
    def _has_files_to_store(self) -> Self:
        if not self.inputs and (self.rows or not self.convert):
            raise ValueError("--inputs is required. For the rows of a table, give it with --rows")
        if self.mask_columns and self.convert:
            raise ValueError("--mask_columns is not for --convert: give EncodedImage is_mask=True")
        return self

    @classmethod
    def portable(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The converter is known by its code, wherever its file lies."""
        portable = super().portable(settings)
        if portable.get("convert"):
            portable["convert"] = portable["convert"].rpartition("/")[2]
        return portable
