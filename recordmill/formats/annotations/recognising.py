"""From a file, a folder or a glob to the annotations of one format."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from recordmill import storage
from recordmill.errors import InputError, some_of
from recordmill.formats import images
from recordmill.formats.annotations import (
    box_tables,
    coco,
    cvat,
    label_images,
    labelme,
    viewers,
    voc,
    yolo,
)
from recordmill.formats.annotations.objects import Files, Format, Listing
from recordmill.formats.files import blaming, map_inputs
from recordmill.formats.tables import refuse_workbook
from recordmill.schemas.annotations import AnnotationFlags
from recordmill.storage import FileInfo

_START_BYTES = 1 << 16
# What lies among labels and is none.
_OTHER_TEXT = re.compile(
    r"(?i)(readme|licen[cs]e|notes).*|"
    r"(classes|labels|predefined_classes|labelmap|train|val|valid|test|trainval)\.txt"
)
_VOC_LISTS = re.compile(r"(?i)(^|/)ImageSets/")
# What the start of a file has, in the order in which it is tried.
_SIGNS: dict[str, list[tuple[Format | None, str]]] = {
    ".json": [
        (labelme.FORMAT, r'"(shapes|imagePath|imageData)"\s*:'),
        (viewers.FORMAT, r'"type"\s*:\s*"Feature'),
        (None, r'"caption"\s*:'),
        (coco.FORMAT, r'"(images|annotations|licenses)"\s*:\s*\[|"supercategory"'),
    ],
    ".xml": [
        (cvat.FORMAT, r"<annotations[\s>]"),
        (voc.FORMAT, r"<annotation[\s>/]"),
        (viewers.FORMAT, r"<(ASAP_)?Annotations[\s>]"),
    ],
}
_KNOWN = "COCO, Pascal VOC, YOLO, LabelMe, CVAT, QuPath, a table of boxes, or label images"


def _suffix(name: str) -> str:
    return "." + name.rpartition(".")[2].lower()


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0].casefold()


def _format_of(name: str, file: FileInfo, image_stems: Collection[str]) -> Format | None:
    suffix, own_name = _suffix(name), name.rpartition("/")[2]
    if suffix == ".geojson":
        return viewers.FORMAT
    if suffix not in (".json", ".xml", ".csv", ".tsv", ".txt") or _VOC_LISTS.search(name):
        return None
    is_other_text = _OTHER_TEXT.fullmatch(own_name) or own_name.startswith("captions_")
    if is_other_text and _stem(name) not in image_stems:
        return None
    with blaming(file.path):
        data = storage.read_bytes(file.path, 0, _START_BYTES)
    # Without its zeros, UTF-16 is recognised too, and is then refused as what it is.
    start = data.replace(b"\0", b"").replace(b"\r", b"\n").decode("utf-8-sig", "replace")
    if suffix in _SIGNS:
        return next((kind for kind, sign in _SIGNS[suffix] if re.search(sign, start)), None)
    could_be_yolo = suffix == ".txt" and not re.search(r"(?i)[a-df-z]", start)
    if not could_be_yolo and box_tables.has_boxes(file.path, start):
        return box_tables.FORMAT
    return yolo.FORMAT if suffix == ".txt" else None


def _by_format(files: Files, image_stems: Collection[str]) -> dict[Format, dict[str, FileInfo]]:
    names = sorted(files)
    is_remote = any(storage.is_url(each.path) for each in files.values())
    kinds = map_inputs(
        lambda name: _format_of(name, files[name], image_stems), names, is_remote=is_remote
    )
    found: dict[Format, dict[str, FileInfo]] = defaultdict(dict)
    for name, kind in zip(names, kinds, strict=True):
        if kind:
            found[kind][name] = files[name]
    return found


def _label_images(files: Files, image_paths: Collection[str]) -> Files:
    pictures = {name: e for name, e in files.items() if name.lower().endswith(images.SUFFIXES)}
    if all(each.path not in image_paths for each in pictures.values()):
        named = {name: e for name, e in pictures.items() if label_images.is_named_as_one(name)}
        return named or pictures
    return {name: each for name, each in pictures.items() if label_images.is_named_as_one(name)}


def _without_stray_text(
    found: Mapping[Format, Files], image_stems: set[str]
) -> dict[Format, Files]:
    """Text files are YOLO's only if some are named as images are."""
    has_labels = not image_stems.isdisjoint(map(_stem, found.get(yolo.FORMAT, ())))
    return {kind: own for kind, own in found.items() if has_labels or kind != yolo.FORMAT}


def _none_found(files: Files, place: str) -> InputError:
    if any(name.endswith("_seg.npy") for name in files):
        reason = "it has Cellpose's _seg.npy files, which are pickles, and so are not opened."
        return InputError(place, reason, "In Cellpose, save the masks as PNG or TIFF.")
    for file in files.values():
        refuse_workbook(file.path)
    held = f"{some_of(sorted(files))}" if files else "nothing"
    remedy = f"Give {_KNOWN}. Files of one image must be named as it is."
    return InputError(place, f"it holds no annotations that are known, but {held}.", remedy)


def list_annotations(
    files: Files, root: str, image_paths: Collection[str], config: AnnotationFlags, max_pixels: int
) -> Listing:
    """`files` are those that `--annotations` gives, by their paths below `root`."""
    place, limit = str(config.annotations), config.max_text_mb
    description = storage.stat(place) if _suffix(place) in (".yaml", ".yml") else None
    stems = set(map(_stem, image_paths))
    found = _without_stray_text(_by_format(files, stems), stems)
    if description and yolo.FORMAT not in found:
        reason = "no .txt file in or below its folder is named as an image is."
        raise InputError(place, reason, "Put it into the folder that has labels/.")
    if description:
        found = {yolo.FORMAT: found[yolo.FORMAT]}
    elif not found and len(files) == 1 and _suffix(place) in (".csv", ".tsv", ".json"):
        # Its reader can tell what is wrong with it.
        found = {coco.FORMAT if _suffix(place) == ".json" else box_tables.FORMAT: files}
    if len(found) > 1:
        kinds = " and ".join(f"{kind.name} ({min(own)})" for kind, own in found.items())
        remedy = "Give --annotations the file or folder of one, or a glob such as 'labels/*.xml'."
        raise InputError(place, f"it has annotations in several formats: {kinds}.", remedy)
    if not found:
        pictures = _label_images(files, image_paths)
        if not pictures:
            raise _none_found(files, place)
        return label_images.list_label_images(pictures, max_pixels)

    ((kind, own),) = found.items()
    if kind == yolo.FORMAT:
        return yolo.list_yolo(own, root, description, config.object_classes, limit)
    if kind == coco.FORMAT:
        return coco.list_coco(own, limit)
    if kind == cvat.FORMAT:
        return cvat.list_cvat(own, limit, max_pixels)
    if kind == box_tables.FORMAT:
        return box_tables.list_tables(own, limit)
    # An image's own file that is too damaged to be recognised must not count as missing.
    suffixes = set(map(_suffix, own))
    own = dict(own) | {
        name: file
        for name, file in files.items()
        if _suffix(name) in suffixes and _stem(name) in stems
    }
    if kind == voc.FORMAT:
        return voc.list_voc(own, root, limit)
    if kind == labelme.FORMAT:
        return labelme.list_labelme(own, limit, max_pixels)
    return viewers.list_regions(own, limit)
