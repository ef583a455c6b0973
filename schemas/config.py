"""What every job's config has, and the field types that accept values as flags spell them."""

import enum
import functools
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic_core import PydanticSerializationError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
# Shard numbers have five digits in the names that trainers build.
MAX_SHARDS = 99_999
_LEAST_SHARD_BYTES = 10_000
# The N of NAME@N, in a path's last part.
SHARD_COUNT = re.compile(r"@(\d+)(?=[^/\\]*$)")


def split_list(value: object) -> object:
    """Splits `1,2,3`. Spaces, semicolons and brackets, as in `(1, 2, 3)`, do no harm."""
    if isinstance(value, str):
        return [word for word in re.split(r"[\s,;()\[\]]+", value) if word]
    return [value] if isinstance(value, int | float) else value


def _three_numbers(value: object) -> object:
    numbers = split_list(value)
    if isinstance(numbers, list | tuple) and len(numbers) != 3:
        raise ValueError("expected three whole numbers, such as 24,24,24")
    return numbers


def count_or(*words: str, least: int = 1) -> BeforeValidator:
    """Accepts one of `words` in any letter case, or a whole number such as 1_000_000 or 1e6."""

    def parse(value: Any) -> object:
        text = str(value).strip().lower()
        if text in words or value is None:
            return value and text
        # 1.000 is a thousand in much of the world, so in text a point needs an exponent.
        if isinstance(value, float) or re.fullmatch(r"\d[\d_]*|\d+(\.\d+)?e\+?\d\d?", text):
            count = Decimal(text)
            if count.is_finite() and count == int(count) >= least:
                return int(count)
        raise ValueError("expected " + " or ".join([*words, f"a whole number from {least} up"]))

    return BeforeValidator(parse)


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[A-Za-z][A-Za-z0-9+]+://", path) is not None


def absolute_path(value: object) -> object:
    """Makes a local path absolute, so that it means the same to every worker and every rerun."""
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.fspath(value)
    if not path.strip():
        raise ValueError("expected a path")
    path = path.removeprefix("file://")
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def file_path(value: object) -> object:
    if isinstance(value, str) and (
        value.endswith(("/", os.sep)) or re.fullmatch(r"\w+://[^/]*", value)
    ):
        raise ValueError("expected the path of a file, not of a folder")
    return absolute_path(value)


class Operational:
    """Marks a field that steers a run but leaves its records as they are.

    Changing one does not make an existing dataset out of date.
    """


class Bound:
    """Marks a limit. Raising one may turn rejects into records, so it is not `Operational`."""


class Positional:
    """Marks a field that the command line takes without a flag."""


class Several:
    """Marks a field whose flag takes one or more words."""


class Cumulative:
    """Marks a list that is written with commas, and that grows if its flag is given again."""


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _share(value: object) -> object:
    is_percent = isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?\s*%\s*", value)
    return float(str(value).replace("%", "")) / 100 if is_percent else value


def _words(value: object) -> object:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _distinct(words: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(words)) < len(words) or "" in words:
        raise ValueError("expected names that differ, with commas between them")
    return words


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return pattern


def choices_of(kind: Any) -> dict[str, Any]:
    """Returns the values of a Literal or an Enum, as flags spell them."""
    if isinstance(kind, enum.EnumType):
        return {str(each.value): each for each in list[Any](kind)}
    return {str(each): each for each in get_args(kind)} if get_origin(kind) is Literal else {}


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


AnyPath = Annotated[str, BeforeValidator(absolute_path)]
Numbers = Annotated[tuple[T, ...], BeforeValidator(split_list)]
Extent = Annotated[int, Field(ge=0)]
Extents = Annotated[tuple[Extent, Extent, Extent], BeforeValidator(_three_numbers)]
FilePath = Annotated[str, BeforeValidator(file_path)]
Limit = Annotated[int, count_or(), Bound]
Name = Annotated[str, Field(pattern=r"^[^/\\.][^/\\]*$")]
Pattern = Annotated[str, AfterValidator(_compiles)]
SeveralPaths = Annotated[
    tuple[AnyPath, ...], BeforeValidator(_as_list), Field(min_length=1), Several
]
Words = Annotated[tuple[str, ...], BeforeValidator(_words), AfterValidator(_distinct), Cumulative]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Seed = Annotated[int, Field(ge=0)]
Shards = Annotated[Annotated[int, Field(le=MAX_SHARDS)] | Literal["auto"], count_or("auto")]


class Config(BaseModel):
    """A command's settings. The fields are its flags, and their docstrings its help."""

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")


def _is_a_path(kind: Any) -> bool:
    """Tells whether a field's type holds paths, however deep in unions, lists or volumes."""
    if isinstance(kind, BeforeValidator):
        return kind.func in (absolute_path, file_path)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {"path", "dataset"} <= kind.model_fields.keys()
    return any(map(_is_a_path, get_args(kind)))


@functools.cache
def _path_fields(config: type[Config]) -> list[str]:
    return [
        name
        for name, field in config.model_fields.items()
        if any(map(_is_a_path, [field.annotation, *field.metadata]))
    ]


def _map_paths(value: Any, change: Callable[[str], object]) -> Any:
    """`value` is a setting as JSON: a path, a volume, a list of either, or None."""
    if isinstance(value, list):
        return [_map_paths(each, change) for each in value]
    if isinstance(value, dict):
        return value | {"path": change(value["path"])}
    return change(value) if isinstance(value, str) else value


def _glob_part(path: str) -> str:
    """Returns what chooses among the files, which is a setting wherever they lie."""
    found = re.search(r"[^/]*[*?\[].*", path)
    return found[0] if found else ""


class JobConfig(Config):
    """One job's settings, which are also its YAML keys and its Python arguments."""

    job: ClassVar[str]
    example: ClassVar[str] = ""
    """The flags with which its help opens. Those, and the required ones, are listed first."""
    placing: ClassVar[frozenset[str]] = frozenset(
        {"output_dir", "shards", "shard_size", "compression"}
    )
    """The fields that decide where an input's records go, and not what they hold."""

    max_rejects: Annotated[int | Literal["all"], count_or("all", least=0), Operational] = 0
    """Finish although up to N inputs, or all, are rejected."""
    max_shrink: Annotated[Share | None, Operational] = None
    """Fail a rerun that would drop more than this share of the records, such as 0.05 or 5%. Without
    it, a quarter, if over three inputs are gone or shrunk and no setting has changed."""
    keep_versions: Annotated[int | None, count_or(), Operational] = None
    """After the run, delete all but this many of the dataset's newest versions."""
    force: Annotated[bool, Operational] = False
    """Convert everything again, although the output is up to date or earlier work is kept."""
    overwrite: Annotated[bool, Operational] = False
    """Replace or remove files in the output's place that recordmill did not write."""
    check_disk: Annotated[bool, Operational] = True
    """Refuse a run that is expected to need more space than is free."""

    def settings(self) -> dict[str, Any]:
        """Returns the fields that decide the output, as JSON values."""
        fields = type(self).model_fields
        operational = {name for name, field in fields.items() if Operational in field.metadata}
        return self.model_dump(mode="json", exclude=operational)

    @classmethod
    def input_fields(cls) -> list[str]:
        """Returns the fields that say where the inputs lie."""
        return [name for name in _path_fields(cls) if "output" not in name]

    @classmethod
    def portable(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns stored or present settings without the places of the inputs and the output."""
        portable = dict(settings)
        for name in _path_fields(cls):
            if name in portable:
                # Files may be named for the output's last part.
                shorten = posixpath.basename if "output" in name else _glob_part
                portable[name] = _map_paths(portable[name], shorten)
        return portable

    def input_paths(self) -> list[tuple[str, str]]:
        """Returns each folder, file or glob that is given for the inputs, with its field."""
        settings, found = self.settings(), []
        for name in self.input_fields():
            paths: list[str] = []
            _map_paths(settings.get(name), paths.append)
            found += [(name, path) for path in paths]
        return found

    def agrees_with(self, stored: Mapping[str, Any]) -> bool:
        """Compares with stored settings, wherever the inputs lay then.

        A setting that did not exist then had its default.
        """
        fields, stored = type(self).model_fields, self.portable(stored)
        return all(
            stored[name] == value if name in stored else getattr(self, name) == fields[name].default
            for name, value in self.portable(self.settings()).items()
        )

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        try:
            self.model_dump_json()
        except PydanticSerializationError:
            odd = next(name for name, value in self if "\\udc" in ascii(value))
            raise ValueError(
                f"--{odd} has a path whose bytes are not UTF-8. Rename it, or give a link to it"
            ) from None
        return self


class ImageJobConfig(JobConfig):
    max_pixels: Limit = 1 << 28
    """Refuse an image of more pixels than this."""


class TextLimit(Config):
    max_text_mb: Limit = 1000
    """Refuse a text file of more MB than this, inflated if it is gzip."""


class ReadsTables(TextLimit):
    """For a job that takes classes, groups or other text from a table."""

    literal_cells: Words = ()
    """Take these cells as they are spelt: marks such as NA that are real values, and lookalikes
    such as Aa beside AA. COLUMN=NA holds for one column, and COLUMN=* for all of its cells."""


class BlockLimit(Config):
    max_block_mb: Limit = 1024
    """Refuse an array if one chunk, or one block that a worker holds, needs more MB."""


class SizesShards(Config):
    """For a job that has --shards."""

    shard_size: ByteSize | None = None
    """Fill each shard up to this size, such as 200MB or 1GiB, in place of --shards."""
    compact: Annotated[bool, Operational] = False
    """Write every shard again, as a fresh build would."""

    @model_validator(mode="after")
    def _has_a_count_or_a_size(self) -> Self:
        if self.shard_size is not None and self.shard_size < _LEAST_SHARD_BYTES:
            raise ValueError("--shard_size needs a unit, as in 200MB, and must be at least 10kB")
        if self.shard_size and isinstance(getattr(self, "shards", None), int):
            raise ValueError("give only one of --shards and --shard_size")
        return self


class NamesShards(SizesShards):
    """For a job whose output is NAME or NAME@N."""

    shards: Annotated[int | Literal["auto"] | None, count_or("auto")] = None
    """Write N shards, or with auto as many as the runner likes, through WriteToTFRecord."""

    def _output_path(self) -> str:
        raise NotImplementedError

    @model_validator(mode="after")
    def _shard_counts_agree(self) -> Self:
        counts = [int(count) for count in SHARD_COUNT.findall(self._output_path())]
        if len(counts) > 1 or (counts and (self.shard_size or self.shards not in (None, *counts))):
            raise ValueError("give the shard count once: as NAME@N, --shards or --shard_size")
        if isinstance(self.shard_count, int) and not 1 <= self.shard_count <= MAX_SHARDS:
            raise ValueError(f"the shard count must be from 1 to {MAX_SHARDS:,}")
        return self

    @property
    def shard_count(self) -> int | Literal["auto"] | None:
        """The count from `NAME@N` or `--shards`; None for one file under the plain name."""
        found = SHARD_COUNT.search(self._output_path())
        return int(found[1]) if found else self.shards

    @property
    def output_stem_and_suffix(self) -> tuple[str, str]:
        """The output's path on either side of the place where a shard's number goes."""
        path = self._output_path()
        found = SHARD_COUNT.search(path)
        if found:
            return path[: found.start()], path[found.end() :]
        stem = re.sub(r"(?i)(?<=[^/\\])(\.tfrecords?)?(\.gz)?$", "", path, count=1)
        return stem, path[len(stem) :]


def is_by_the_sink(settings: Mapping[str, Any]) -> bool:
    """Tells of a stored config whether the runner picked the files and their order."""
    return settings.get("shards") == "auto" and not settings.get("shard_size")


class Prunes(Config):
    """For a job that writes a file per input."""

    prune: Annotated[bool, Operational] = False
    """Remove the files of inputs that are gone."""
