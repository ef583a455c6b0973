"""Sorting DICOM files into series, and telling the volumes among those from the rest."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from recordmill import storage
from recordmill.errors import InputError, some_of
from recordmill.formats.arrays.dicom.headers import (
    SUFFIXES,
    Header,
    pseudonym,
    read_header,
    series_title,
)
from recordmill.formats.files import map_inputs
from recordmill.formats.foreign import HEAD_BYTES, starts_as_dicom
from recordmill.storage import FileInfo

LOCALISER, NO_POSITION = "a localiser", "pictures without a position"
_LOCALISER_WORDS = re.compile(r"locali[sz]er|scout|survey|topogram", re.IGNORECASE)
# A longer series is a volume, whatever its description says.
_MOST_LOCALISER_SLICES = 30
_PROBED_FILES = 200
_MODALITIES = ("ct", "mr", "pt", "nm", "us", "cr", "dx", "mg", "xa")
_SLIDE = "SM"


@dataclass(frozen=True)
class Series:
    """The files of one volume or picture, or those that are left out for one reason."""

    headers: Sequence[Header]
    left_out_as: str = ""

    @property
    def first(self) -> Header:
        return self.headers[0]

    @property
    def files(self) -> list[FileInfo]:
        return [each.file for each in self.headers]

    @property
    def slices(self) -> int:
        return sum(len(each.frames) for each in self.headers)

    @property
    def title(self) -> str:
        return series_title(self.first.modality, self.first.series_number)

    @property
    def folder(self) -> str:
        """The deepest that holds all its files."""
        paths = [each.file.path for each in self.headers]
        return posixpath.commonprefix(paths).rpartition("/")[0]

    @property
    def place(self) -> str:
        """What a message names."""
        return self.folder if len(self.headers) > 1 else self.first.file.path

    @property
    def name(self) -> str:
        """Gives away no word of its headers but the modality, and no word of its path."""
        first = self.first
        is_picture = self.left_out_as == NO_POSITION
        own = pseudonym(first.series_uid, first.uid if is_picture else "")
        modality = re.sub(r"\W", "", first.modality)
        return f"patient-{pseudonym(first.patient.casefold())}/{modality}-{own}"

    def is_chosen_by(self, word: str) -> bool:
        """A word is a modality, a series' number, a name of ours, or part of a description."""
        word, first = word.casefold(), self.first
        exact = first.modality, first.series_number, self.name, *self.name.split("/")
        if word in map(str.casefold, exact):
            return True
        # Or CT would choose a PET series that is described as 'CT corrected'.
        if word.isdecimal() or word in _MODALITIES:
            return False
        # From the start of a word, or T1 would choose 'T10' and ax every 'Thorax'.
        pattern = rf"(?<![a-z0-9]){re.escape(word)}" + ("(?![a-z0-9])" if len(word) < 3 else "")
        return bool(re.search(pattern, first.description.casefold()))

    def has_mask(self, mask: Header) -> bool:
        if mask.refers_to:
            return self.first.series_uid in mask.refers_to
        return bool(mask.space) and mask.space == self.first.space


def _why_left_out(header: Header) -> str:
    if not header.frames:
        return "a report, or another object without pixels"
    if header.modality == "RTDOSE":
        return "a dose grid"
    if header.modality == _SLIDE:
        return "a slide, which is for 'recordmill tiles'"
    if "LOCALIZER" in header.image_type:
        return LOCALISER
    if "MOSAIC" in header.image_type:
        return "a mosaic, which dcm2niix can unpack"
    if header.frames[0].position is None:
        return NO_POSITION if len(header.frames) == 1 else "a film without positions"
    return ""


def _plane_of(header: Header) -> tuple[object, ...]:
    frame = header.frames[0]
    return frame.pixels.shape, *(round(step, 2) + 0 for step in frame.steps or ())


def _volume(headers: Sequence[Header]) -> list[Series]:
    """A reformatted series may begin with one picture that shows where its slices lie."""
    whole = Series(headers)
    if _LOCALISER_WORDS.search(whole.first.description) and whole.slices < _MOST_LOCALISER_SLICES:
        return [Series(headers, LOCALISER)]
    (usual, count), *_ = Counter(map(_plane_of, headers)).most_common()
    odd = [each for each in headers if _plane_of(each) != usual]
    if len(odd) == 1 and count > 2 and not _is_parallel(odd[0], usual):
        return [Series([each for each in headers if each is not odd[0]]), Series(odd, LOCALISER)]
    return [whole]


def _is_parallel(header: Header, plane: Sequence[object]) -> bool:
    steps = header.frames[0].steps or ()
    largest = [max(range(at, at + 3), key=lambda place: abs(steps[place])) for at in (0, 3)]
    return all(plane[1 + place] for place in largest)


def _without_copies(headers: Sequence[Header]) -> list[Header]:
    """An export may hold a file twice."""
    kept: dict[tuple[object, ...], list[Header]] = defaultdict(list)
    for header in headers:
        places = (frame.position for frame in header.frames)
        alike = kept[header.uid, header.file.size, *places]
        contents = (storage.read_bytes(each.file.path) for each in alike)
        if not alike or storage.read_bytes(header.file.path) not in contents:
            alike.append(header)
    return list(itertools.chain(*kept.values()))


def sort_into_series(headers: Iterable[Header]) -> tuple[list[Series], list[Header]]:
    """Also returns the masks."""
    groups: dict[tuple[str, str], list[Header]] = defaultdict(list)
    masks, found = [], list[Series]()
    for header in _without_copies(sorted(headers, key=lambda each: each.file.path)):
        if header.is_mask:
            masks.append(header)
        else:
            groups[header.series_uid, _why_left_out(header)].append(header)
    for (_, reason), own in groups.items():
        if reason == NO_POSITION:
            found += [Series([each], reason) for each in own]
        else:
            found += [Series(own, reason)] if reason else _volume(own)
    return found, masks


def read_headers(files: Sequence[FileInfo]) -> tuple[list[Header], list[InputError]]:
    """Passes over the files of other formats. Also returns the faults of damaged ones."""

    def attempt(file: FileInfo) -> Header | InputError | None:
        try:
            return read_header(file)
        except InputError as error:
            return error

    found = map_inputs(attempt, files, is_remote=bool(files) and storage.is_url(files[0].path))
    headers = [each for each in found if isinstance(each, Header)]
    return headers, [each for each in found if isinstance(each, InputError)]


def has_dicom(files: Iterable[FileInfo]) -> bool:
    """Goes by the first few."""
    return any(
        file.path.lower().endswith(SUFFIXES)
        or starts_as_dicom(file.path, storage.read_bytes(file.path, 0, HEAD_BYTES))
        for file in itertools.islice(files, _PROBED_FILES)
        if file.size
    )


def only_series(place: str, found: Sequence[Series], words: Sequence[str], how: str) -> Series:
    """Returns the one that `words` choose. `how` says how the user gives those."""
    chosen = [each for each in found if not words or any(map(each.is_chosen_by, words))]
    volumes = [each for each in chosen if not each.left_out_as]
    usable = volumes or [each for each in chosen if each.left_out_as in (NO_POSITION, LOCALISER)]
    if len(usable) == 1:
        return usable[0]
    held = some_of([f"{e.title} ({e.left_out_as or f'{e.slices} slices'})" for e in found], 10)
    if not usable:
        wanted = f"that '{','.join(words)}' chooses" if words else "of images"
        raise InputError(place, f"it has no series {wanted}. It holds {held}.", "Check the path.")
    remedy = f"Choose one by its number, its modality or words of its description, {how}."
    raise InputError(place, f"it holds several series: {held}.", remedy)
