"""A record's features as plain data. docs/build.md gives the bytes of each storage."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

Shape = tuple[int | None, ...] | None
"""None for an axis whose length varies, or in all if the number of axes does."""

Varying = Literal["padded", "ragged"]
"""How values of varying shapes are batched."""

STRINGS = ("text", "bytes", "image")
NUMBERS = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
)
SHAPE_SUFFIX = "/shape"
CLASS_ID_SUFFIX = "/id"
_SPELLINGS = {"str": "text", "string": "text", "int": "int64", "float": "float64"}
_SYNTAX = re.compile(r"(sequence of )?\s*(\w+)\s*(?:[\[(](.*)[\])])?")


def merged_shape(first: Shape, second: Shape) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def is_fixed(shape: Shape) -> bool:
    return shape is not None and None not in shape


class Feature(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)

    dtype: Annotated[str, Field(pattern=f"^({'|'.join(STRINGS + NUMBERS)})$")]
    shape: Shape
    stored: Literal["bytes_list", "int64_list", "float_list", "raw"]
    has_shape_key: bool = False
    """Whether each record holds the value's shape as NAME/shape."""
    is_sequence: bool = False
    """Whether it is a feature list of a SequenceExample. `shape` is then that of one step."""
    unit: str = ""
    """For whole numbers that stand for times: their type in Arrow, such as timestamp[us]."""
    column_of: tuple[str, int] | None = None
    """For a list: the table that readers also give, such as boxes, and its column there."""
    masks_of: str = ""
    """For a list of images: the image whose size all have. Readers give them as one array."""

    @classmethod
    def of(cls, dtype: str, shape: Shape, is_sequence: bool = False) -> Self:
        """Takes the storage that trainers expect, wherever that keeps every value."""
        is_a_count = shape == () and dtype != "uint64" and ("int" in dtype or dtype == "bool")
        stored: Any = {"int64": "int64_list", "float32": "float_list"}.get(dtype, "raw")
        return cls(
            dtype=dtype,
            shape=shape,
            stored="bytes_list" if dtype in STRINGS else "int64_list" if is_a_count else stored,
            has_shape_key=not is_sequence and (shape is None or len(shape) > 1),
            is_sequence=is_sequence,
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads what `str` gives."""
        found = _SYNTAX.fullmatch(text.strip().lower())
        dtype = found and _SPELLINGS.get(found[2], found[2])
        if not found or dtype not in STRINGS + NUMBERS:
            raise ValueError(f"'{text}' does not start with one of {', '.join(STRINGS + NUMBERS)}")
        sizes = re.findall(r"[^\s,x]+", found[3] or "")
        if sizes == ["..."] and not found[1]:
            return cls.of(str(dtype), None)
        if not all(size.isdigit() or size in ("?", "none", "-1") for size in sizes):
            raise ValueError(f"the shape in '{text}' is not like [3], [?,3] or [...]")
        if found[1] and len(sizes) > 1:
            raise ValueError(f"a step of '{text}' cannot have more than one axis")
        shape = tuple(int(size) if size.isdigit() else None for size in sizes)
        return cls.of(str(dtype), shape, bool(found[1]))

    def admits(self, shape: Shape) -> bool:
        return merged_shape(self.shape, shape) == self.shape

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if at is None else at for at in self.shape]
        shape = f"[{','.join(map(str, sizes))}]" if sizes else ""
        return ("sequence of " if self.is_sequence else "") + self.dtype + shape


Features = dict[str, Feature]


def tables_of(features: Mapping[str, Feature]) -> dict[str, list[str]]:
    """Returns the names of the columns of each table that these features make up."""
    tables: dict[str, list[str]] = {}
    columns = sorted((each.column_of, name) for name, each in features.items() if each.column_of)
    for (table, _), name in columns:
        tables.setdefault(table, []).append(name)
    return tables


class ImageForm(BaseModel):
    """What all the image files in one feature decode to."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    formats: tuple[str, ...]
    dtypes: tuple[str, ...]
    shape: Shape
    has_clear_colour: bool = False
    """Whether some PNG names a colour as transparent, which gives it an alpha channel."""


ImageForms = dict[str, ImageForm]


def unnamed(number: int) -> str:
    return f"unnamed {number}"


def merged_names(lists: Collection[Sequence[str]]) -> list[str]:
    """Returns one list of class names, unless one of these is empty or two contradict."""
    if not all(lists):
        return []
    merged = []
    for number in range(max(map(len, lists), default=0)):
        names = {each[number] for each in lists if number < len(each)} - {unnamed(number)}
        if len(names) > 1:
            return []
        merged.append(names.pop() if names else unnamed(number))
    return merged


def feature_rows(features: Mapping[str, Feature]) -> list[dict[str, int | float | str]]:
    return [
        {"feature": name, "type": f"{feature} ({feature.unit})" if feature.unit else str(feature)}
        for name, feature in features.items()
    ]


def merged_forms(all_forms: Iterable[Mapping[str, ImageForm]]) -> ImageForms:
    merged: ImageForms = {}
    for name, form in (item for forms in all_forms for item in forms.items()):
        other = merged.setdefault(name, form)
        if other != form:
            merged[name] = ImageForm(
                formats=tuple(sorted({*form.formats, *other.formats})),
                dtypes=tuple(sorted({*form.dtypes, *other.dtypes})),
                shape=merged_shape(form.shape, other.shape),
                has_clear_colour=form.has_clear_colour or other.has_clear_colour,
            )
    return dict(sorted(merged.items()))


class Member(NamedTuple):
    """One value of a decoded record, and where the record stores it."""

    key: str
    feature: Feature
    sizes: tuple[str | int, ...] = ()
    """Its axes: each a length, or the key of the lengths. Needed if several of them vary."""
    image: ImageForm | None = None
    is_per_file: bool = False
    """Whether all records of a file have the same value."""


Members = dict[str, Member]


def members_of(features: Features) -> Members:
    return {
        name: Member(name, each, (name + SHAPE_SUFFIX,) * each.has_shape_key)
        for name, each in features.items()
    }
