"""Finding the slides at some paths, and each one's file of regions."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from recordmill import storage
from recordmill.engine.result import Result
from recordmill.errors import InputError, RecordmillError, Reject, some_of
from recordmill.formats import regions
from recordmill.formats.slide import FOREIGN_SUFFIXES, SUFFIXES, dicom_series, slide_stem
from recordmill.formats.tfrecord.index_files import INDEX_SUFFIX
from recordmill.inputs.input import Input
from recordmill.inputs.listing import glob_files, link_notes, split_glob
from recordmill.schemas.tiles import TilesConfig
from recordmill.storage import FileInfo

_OURS = (".tfrecords", INDEX_SUFFIX, "manifest.json", "_MASK.png")
_DICOM = ".dcm"
_REGION_SUFFIXES = tuple(suffix + end for suffix in regions.SUFFIXES for end in ("", ".gz"))
# QuPath names an export after the image: its file, and for some formats a series in it.
_IMAGE_NAME_END = re.compile(rf"(\.ome)?({'|'.join(map(re.escape, SUFFIXES))})( - .*)?$")


def output_name(slide_name: str) -> str:
    return f"{slide_stem(slide_name)}.tfrecords"


def regions_file(slide: Input) -> FileInfo | None:
    return last if (last := slide.files[-1]).path.lower().endswith(_REGION_SUFFIXES) else None


def _own_input(*files: FileInfo) -> Input:
    return Input(storage.split(files[0].path)[1], files)


def _is_dicom(file: FileInfo) -> bool:
    return file.path.lower().endswith(_DICOM)


def _series_by_folder(given: set[FileInfo], result: Result) -> dict[str, dict[str, list[FileInfo]]]:
    """Also looks at the files beside those given. The largest of a series comes first."""
    folders: dict[str, dict[str, list[FileInfo]]] = {
        storage.split(file.path)[0]: defaultdict(list)
        for file in given
        if not storage.is_url(file.path)
    }
    for folder, by_series in folders.items():
        files = filter(_is_dicom, storage.list_files(folder))
        for file in sorted(files, key=lambda each: (-each.size, each.path)):
            try:
                by_series[dicom_series(file.path) or ""].append(file)
            except InputError as error:
                result.rejects += [error.reject] if file in given else []
        by_series.pop("", None)
    return folders


def _dicom_slides(
    given: set[FileInfo], named: set[FileInfo], taken: Collection[str], result: Result
) -> Iterator[Input]:
    """Each file of a series opens the whole slide. `taken` are the folders of other slides."""
    left = set(given)
    for folder, slides in _series_by_folder(given, result).items():
        for members in slides.values():
            asked = [file for file in members if file in given]
            left.difference_update(members)
            if len(asked) == 1 and asked[0] in named:
                yield _own_input(*dict.fromkeys([*asked, *members]))
            elif asked and len(slides) == 1 and folder not in taken:
                yield Input(posixpath.basename(folder) + _DICOM, tuple(members))
            elif asked:
                yield _own_input(*members)
    damaged = {reject.path for reject in result.rejects}
    left = {file for file in left if file.path not in damaged}
    remote = {file for file in left if storage.is_url(file.path)}
    for file in sorted(remote):
        reason = "it is DICOM, whose slides are several files and must be local."
        result.rejects.append(Reject(file.path, reason, "Copy the series to a disk."))
    for file in sorted((left - remote) & named):
        reason = "it is DICOM, but a slice or a picture and no whole slide."
        remedy = "Convert its series to NIfTI, as dcm2niix does, for 'recordmill patches'."
        result.rejects.append(Reject(file.path, reason, remedy))
    others = sorted(storage.split(file.path)[1] for file in left - remote - named)
    if others:
        result.notes.append(f"Passed over, since they are DICOM but no slide: {some_of(others)}.")


def _unconverted(files: Iterable[FileInfo], slides: Iterable[FileInfo]) -> set[FileInfo]:
    """Returns the slides that OpenSlide cannot read, unless a readable one has the same stem."""
    stems = {slide_stem(slide.path) for slide in slides}
    return {
        file
        for file in files
        if file.path.lower().endswith(FOREIGN_SUFFIXES) and slide_stem(file.path) not in stems
    }


def find_slides(config: TilesConfig, result: Result) -> list[Input]:
    """A path without a slide is a reject. An input's name is that of its file."""
    named, found, others = set[FileInfo](), set[FileInfo](), list[str]()
    known = _OURS + _REGION_SUFFIXES * bool(config.roi_dir)
    for path in config.slides:
        file = storage.stat(path)
        if file:
            named.add(file)
            continue
        tree = storage.walk(path)
        result.notes += link_notes(tree)
        files = list(tree.files.values()) or (
            list(glob_files(path)) if glob.has_magic(path) else []
        )
        here = {file for file in files if file.path.lower().endswith((*SUFFIXES, _DICOM))}
        here |= _unconverted(files, here)
        others += [
            storage.split(file.path)[1]
            for file in files
            if file not in here and not file.path.endswith(known) and file.path != config.samples
        ]
        found |= here
        if not here:
            result.rejects.append(Reject(path, "no slide is there.", "Check the path."))
    if others:
        result.notes.append(f"Passed over, since they are not slides: {some_of(sorted(others))}.")
    dicom = set(filter(_is_dicom, found | named))
    slides = [_own_input(file) for file in (found | named) - dicom]
    taken = {storage.split(slide.path)[0] for slide in slides}
    slides += _dicom_slides(dicom, named, taken, result)
    slides.sort(key=lambda slide: slide.path)
    _check_stems(slides)
    return slides


def _check_stems(slides: Iterable[Input]) -> None:
    first_with: dict[str, str] = {}
    for slide in slides:
        other = first_with.setdefault(output_name(slide.name), slide.path)
        if other != slide.path:
            raise RecordmillError(
                f"{other} and {slide.path} would both write {output_name(slide.name)}. Rename "
                f"one{', or its folder' * slide.name.endswith(_DICOM)}. Nothing was written."
            )


def common_folder(paths: Sequence[str]) -> str:
    """Returns the folder that holds all that `--slides` names, with a slash at its end."""
    starts = [
        storage.split(path)[0]
        if storage.stat(path)
        else split_glob(path)[0]
        if glob.has_magic(path) and not any(storage.list_files(path, recursive=True))
        else path
        for path in paths
    ]
    start = posixpath.commonprefix([storage.join(each, "") for each in starts])
    return start[: start.rfind("/") + 1]


def _region_files(config: TilesConfig, result: Result) -> dict[str, list[FileInfo]]:
    """Returns them by their slide's stem, in lower case."""
    tree, by_stem = storage.walk(str(config.roi_dir)), defaultdict(list)
    result.notes += link_notes(tree)
    for file in sorted(tree.files.values()):
        name = storage.split(file.path)[1].casefold()
        if name.endswith(_REGION_SUFFIXES) and file.path != config.samples and name not in _OURS:
            stem = posixpath.splitext(name.removesuffix(".gz"))[0]
            by_stem[_IMAGE_NAME_END.sub("", stem).removesuffix(".ome")].append(file)
    if not by_stem:
        raise RecordmillError(
            f"{config.roi_dir} has no file that ends in {', '.join(regions.SUFFIXES)}. Check "
            "--roi_dir. From a QuPath project, export the annotations as GeoJSON."
        )
    return by_stem


def with_regions(slides: Sequence[Input], config: TilesConfig, result: Result) -> list[Input]:
    """Adds each one's file of regions to its files."""
    by_stem, usable, whole = _region_files(config, result), [], []
    for slide in slides:
        stem = slide_stem(slide.name)
        files = by_stem.get(stem.casefold(), [])
        # Two slides may differ in letter case alone.
        files = [each for each in files if f"/{stem}." in each.path] or files
        if len(files) > 1:
            reason = f"it has two files of regions, {files[0].path} and {files[1].path}."
            result.reject(slide.name, Reject(slide.path, reason, "Remove one."))
        elif not files and config.roi_method != "auto":
            reason = f"{config.roi_dir} has no {stem}.geojson, .csv or .xml."
            remedy = "Add its regions, or pass --roi_method auto to cut such slides whole."
            result.reject(slide.name, Reject(slide.path, reason, remedy))
        else:
            usable.append(slide._replace(files=(*slide.files, *files)))
            whole += [slide.name] if not files else []
    if whole:
        result.notes.append(f"Cut whole, since they have no file of regions: {some_of(whole, 20)}.")
    stems = {slide_stem(slide.name).casefold() for slide in slides}
    spare = sorted(storage.split(e.path)[1] for key in by_stem.keys() - stems for e in by_stem[key])
    if spare:
        result.notes.append(f"Files of regions without a slide: {some_of(spare, 20)}.")
    return usable
