"""COCO's JSON. The listing keeps where each annotation lies in the file, and a worker reads it."""

import codecs
import functools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from recordmill import storage
from recordmill.errors import TRY_AGAIN, InputError, Reject
from recordmill.formats.annotations.objects import (
    MEND,
    Annotation,
    Files,
    Format,
    ListedImage,
    Listing,
    Object,
    Reference,
    digest_of,
    reading,
)
from recordmill.formats.annotations.outlines import Part, Polygon, Runs, Window, run_lengths
from recordmill.formats.text import read_utf8
from recordmill.storage import FileInfo

FORMAT = Format("COCO", unlabelled="skip", has_crowds=True)
Id = int | float | str
_NULL = msgspec.Raw(b"null")
# Annotations that lie this close in the file are fetched with one read.
_MOST_GAP = 4096


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | str | None = None
    height: float | str | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    keypoints: list[Any] | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[msgspec.Raw] = []
    categories: list[_Category] = []


class _Head(msgspec.Struct, gc=False):
    """An annotation, with its long parts left unparsed."""

    image_id: Id
    category_id: Id | None = None
    id: Id | None = None
    bbox: msgspec.Raw = _NULL
    segmentation: msgspec.Raw = _NULL
    keypoints: msgspec.Raw = _NULL
    area: msgspec.Raw = _NULL
    iscrowd: msgspec.Raw = _NULL

    def digest(self, label: str, before: str) -> str:
        """Leaves out the ids, which an export numbers anew, and the white space."""
        values = [label, self.bbox, self.segmentation, self.keypoints, self.area, self.iscrowd]
        return digest_of(before.encode(), msgspec.json.encode(values).translate(None, b" \t\r\n"))


_HEADS = msgspec.json.Decoder(_Head)


def _key(id_: Id | None) -> str:
    """Scripts write one id as 7, 7.0 and "7"."""
    return str(id_).removesuffix(".0")


def _outline(segmentation: Any, image: _Image) -> list[Part]:
    if not isinstance(segmentation, dict):
        is_flat = segmentation and not isinstance(segmentation[0], list)
        return [Polygon.of(each) for each in ([segmentation] if is_flat else segmentation) if each]
    (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
    if _size(image) not in (None, (width, height)):
        raise ValueError(f"its mask is {width}x{height}, which is not the size of its image")
    counts = run_lengths(counts.encode()) if isinstance(counts, str) else counts
    return [Runs.of(Window(0, 0, width, height), counts)]


def _size(image: _Image) -> tuple[int, int] | None:
    size = round(float(image.width or 0)), round(float(image.height or 0))
    return size if all(size) else None


def _object(head: _Head, name: str, label: str, image: _Image) -> Object:
    box, area = None, msgspec.json.decode(head.area)
    if numbers := msgspec.json.decode(head.bbox):
        left, top, width, height = map(float, numbers)
        box = left, top, left + width, top + height
    return Object(
        name,
        label,
        box,
        _outline(msgspec.json.decode(head.segmentation) or [], image),
        float(area) if area else None,
        is_crowd=bool(int(msgspec.json.decode(head.iscrowd) or 0)),
        keypoints=list(map(float, msgspec.json.decode(head.keypoints) or ())),
    )


def _fetch(path: str, ranges: Sequence[int]) -> Iterable[bytes]:
    """`ranges` are starts and stops in turns."""
    neighbours: list[list[tuple[int, int]]] = []
    for start, stop in zip(ranges[::2], ranges[1::2], strict=True):
        if not neighbours or start - neighbours[-1][-1][1] > _MOST_GAP:
            neighbours.append([])
        neighbours[-1].append((start, stop))
    read_at = storage.open_at_random(path)
    for some in neighbours:
        first = some[0][0]
        data = read_at(some[-1][1] - first, first)
        yield from (data[start - first : stop - first] for start, stop in some)


def _load(
    path: str, image: _Image, ranges: Sequence[int], labels: Mapping[str, str], digest: str
) -> Annotation:
    changed = InputError(path, "it changed during the run.", TRY_AGAIN)
    objects, found = [], ""
    for number, text in enumerate(_fetch(path, ranges), 1):
        try:
            head = _HEADS.decode(text)
            label = labels[_key(head.category_id)]
        except (msgspec.MsgspecError, KeyError):
            raise changed from None
        found = head.digest(label, found)
        name = f"object {number}" if head.id is None else f"annotation {head.id}"
        with reading(path, f"{name} of {image.file_name}"):
            objects.append(_object(head, name, label, image))
    if found != digest:
        raise changed
    with reading(path, f"the size of {image.file_name}"):
        return Annotation(objects, _size(image), image_id=_image_id(image))


def _image_id(image: _Image) -> int | None:
    key = _key(image.id)
    return int(key) if key.isascii() and key.isdigit() and len(key) < 19 else None


def _labels(categories: Sequence[_Category], path: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in categories:
        name = str(each.name).strip()
        if labels.setdefault(_key(each.id), name) != name:
            raise InputError(path, f"the category id {each.id} is used twice.", MEND)
    return labels


def _declare(labels: Mapping[str, str], listing: Listing) -> None:
    """Detectors keep 0 for the background, so ids that start there move up."""
    shift = 1 if "0" in labels else 0
    for place, (key, name) in enumerate(labels.items(), 1):
        listing.numbers.setdefault(name, int(key) + shift if key.isdecimal() else place)


def _list_file(name: str, file: FileInfo, max_text_mb: int, listing: Listing) -> None:
    path, data = file.path, read_utf8(file.path, max_text_mb)
    stop = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    with reading(path, "its JSON"):
        parsed = msgspec.json.decode(memoryview(data)[stop:], type=_File)
    labels = _labels(parsed.categories, path)
    _declare(labels, listing)
    named_keypoints = max((len(each.keypoints or ()) for each in parsed.categories), default=0)
    listing.keypoints = max(listing.keypoints, named_keypoints)

    ranges: dict[str, array[int]] = defaultdict(lambda: array("q"))
    used: dict[str, dict[str, str]] = defaultdict(dict)
    digests, faults, ids = dict[str, str](), dict[str, str](), set[Id]()
    for number, raw in enumerate(parsed.annotations, 1):
        try:
            head = _HEADS.decode(raw)
        except msgspec.MsgspecError as error:
            raise InputError(path, f"its annotation number {number:,}: {error}.", MEND) from error
        image, category = _key(head.image_id), _key(head.category_id)
        if category not in labels:
            faults[image] = f"annotation {head.id} has the unknown category_id {category}"
        elif head.id in ids:
            faults[image] = f"the annotation id {head.id} is used twice"
        if head.id is not None:
            ids.add(head.id)
        if not named_keypoints and head.keypoints is not _NULL:
            numbers = bytes(head.keypoints).count(b",") + 1
            listing.keypoints = max(listing.keypoints, numbers // 3)
        start = data.index(raw, stop)
        stop = start + len(raw)
        ranges[image].extend((start, stop))
        used[image][category] = label = labels.get(category, "")
        digests[image] = head.digest(label, digests.get(image, ""))

    keys = set[str]()
    for key in (_key(each.id) for each in parsed.images):
        if key in keys:
            faults[key] = f"the image id {key} is used twice"
        keys.add(key)
    for each in parsed.images:
        key = _key(each.id)
        if key in faults:
            reject = Reject(path, f"in {each.file_name}, {faults[key]}.", MEND)
            listing.images.append(ListedImage([each.file_name], reject, shared_file=name))
            continue
        digest, own_labels = digests.get(key, ""), used.get(key, {})
        load = functools.partial(_load, path, each, ranges.get(key, ()), own_labels, digest)
        reference = Reference(load, path, f"{digest} {key} {each.width} {each.height}")
        names = tuple(own_labels.values())
        listing.images.append(
            ListedImage(
                [each.file_name], reference, names, shared_file=name, image_id=_image_id(each)
            )
        )
    for key in sorted(ranges.keys() - keys):
        reason = f"the image_id {key} of {len(ranges[key]) // 2:,} annotations is not in 'images'."
        listing.strays.append((f"{name}#{key}", Reject(path, reason, MEND)))


def list_coco(files: Files, max_text_mb: int) -> Listing:
    listing = Listing(FORMAT, files=list(files.values()))
    for name in sorted(files):
        _list_file(name, files[name], max_text_mb, listing)
    return listing
