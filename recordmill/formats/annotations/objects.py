"""What the readers of all formats give."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import msgspec

from recordmill import storage
from recordmill.errors import InputError, Reject
from recordmill.formats.annotations.outlines import Corners, Part, Size
from recordmill.formats.files import map_inputs
from recordmill.storage import FileInfo

Files = Mapping[str, FileInfo]
"""By their paths below the folder of the annotations."""
MEND = "Mend it in the labelling tool, and export it again."
ANY_OBJECT = "object"
"""The class in a format that has none."""


class Object(NamedTuple):
    name: str
    """By which its author can find it in the file."""
    label: str
    box: Corners | None = None
    """If the file states one. With neither this nor an outline, it is a point or a line."""
    outline: Sequence[Part] = ()
    area: float | None = None
    is_crowd: bool = False
    is_difficult: bool = False
    keypoints: Sequence[float] = ()
    """For each: x, y, and 0 if it is not labelled, 1 if it is hidden, or 2."""
    may_overhang: bool = False
    """Whether its tool lets it reach far beyond the image, as it does a circle."""


class Annotation(NamedTuple):
    """All that is said of one image."""

    objects: Sequence[Object] = ()
    size: Size | None = None
    """The image's, if the file states it."""
    is_relative: bool = False
    """Whether coordinates run from 0 to 1, and are not pixels."""
    starts_at_the_scan: bool = False
    """On a slide: whether (0, 0) is the corner of the scanned area."""
    image_id: int | None = None


class Format(NamedTuple):
    name: str
    is_upright: bool | None = None
    """Whether coordinates are those of the picture turned by its EXIF orientation, if defined."""
    unlabelled: Literal["empty", "skip"] | None = None
    """What an image without an annotation is, if that is defined."""
    has_crowds: bool = False
    has_difficult: bool = False


@dataclass(frozen=True)
class Reference:
    """Where a worker gets an image's annotation. Its repr goes into the input's fingerprint."""

    load: Callable[[], Annotation] = field(repr=False)
    path: str = field(repr=False)
    digest: str = ""
    """Of this image's part, in a file that has many."""


class ListedImage(NamedTuple):
    """An image, as the annotations know it."""

    names: Sequence[str]
    """What it may be called, the likeliest first."""
    reference: Reference | Reject
    labels: Collection[str] = ()
    own_file: FileInfo | None = None
    """Set if the annotation is a whole file."""
    shared_file: str = ""
    """Else the name of the file that has it."""
    split: str = ""
    image_id: int | None = None


@dataclass
class Listing:
    format: Format
    images: list[ListedImage] = field(default_factory=list)
    files: list[FileInfo] = field(default_factory=list)
    """Those that are no one image's own."""
    numbers: dict[str, int] = field(default_factory=dict)
    """The classes that are declared, with the numbers from 1 that they would like."""
    keypoints: int = 0
    """The most that a class has."""
    split_lists: dict[str, list[str]] = field(default_factory=dict)
    """By split, the names of its images."""
    split_folders: dict[str, list[str]] = field(default_factory=dict)
    """By split, how the paths of its folders end."""
    strays: list[tuple[str, Reject]] = field(default_factory=list)
    """Objects that belong to no image of their file."""


def digest_of(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=12).hexdigest()


@contextlib.contextmanager
def reading(path: str, subject: str) -> Iterator[None]:
    """Blames the file, or one object in it, for whatever parsing raises."""
    try:
        yield
    except (
        *(ValueError, KeyError, TypeError, AttributeError, IndexError, ArithmeticError),
        *(RecursionError, ElementTree.ParseError, msgspec.MsgspecError),
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(path, f"{subject} cannot be read: {cause.rstrip('.')}.", MEND) from error


def list_own_files(
    files: Files, loader: Callable[[str], Callable[[], Annotation]]
) -> list[ListedImage]:
    """For a format with a file for each image. Each is read here, for its classes."""

    def listed(name: str) -> ListedImage:
        file, names = files[name], [name.rpartition(".")[0]]
        load = loader(file.path)
        try:
            labels = {each.label for each in load().objects}
        except InputError as error:
            return ListedImage(names, error.reject, own_file=file)
        return ListedImage(names, Reference(load, file.path), tuple(labels), file)

    is_remote = any(storage.is_url(each.path) for each in files.values())
    return map_inputs(listed, sorted(files), is_remote=is_remote)
