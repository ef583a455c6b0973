"""What a DICOM file's header says: whose it is, what it is, and where its frames lie."""

import contextlib
import functools
import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.arrays.dicom.pixels import IMPLICIT, Pixels, find_values, import_pydicom
from recordmill.formats.arrays.stored import COPY_AGAIN
from recordmill.formats.foreign import HEAD_BYTES, starts_as_dicom
from recordmill.formats.images.picture import decoding
from recordmill.storage import FileInfo

Vector = tuple[float, ...]
SUFFIXES = (".dcm", ".dicom", ".ima")
MASK_MODALITIES = ("SEG", "RTSTRUCT")
# DICOM's coordinates grow leftward and backward, and NIfTI's the other way.
TO_RAS = np.array([-1.0, -1.0, 1.0])
PSEUDONYM_DIGITS = 12
_DIRECTORY = "1.2.840.10008.1.3.10"
# A file starts with a preamble, mostly of zeros, and then four letters that mark it.
_PREAMBLE_BYTES, _MARKED_BYTES = 128, 132
_KEYWORDS = """
    SOPClassUID SOPInstanceUID SeriesInstanceUID StudyInstanceUID FrameOfReferenceUID PatientID
    PatientName Modality SeriesNumber SeriesDescription ImageType Rows Columns SamplesPerPixel
    NumberOfFrames BitsAllocated BitsStored PixelRepresentation PhotometricInterpretation
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness RescaleSlope
    RescaleIntercept ModalityLUTSequence SharedFunctionalGroupsSequence
    PerFrameFunctionalGroupsSequence ReferencedSeriesSequence ReferencedFrameOfReferenceSequence
""".split()  # noqa: SIM905


class Frame(NamedTuple):
    """One picture of a file. Its vectors are in RAS millimetres."""

    pixels: Pixels
    number: int
    position: Vector | None
    """Of its first pixel's centre."""
    steps: Vector | None
    """Three numbers for the step to the next row, then three for that to the next column."""
    pixel_size: Vector | None
    thickness: float
    slope: float
    intercept: float
    segment: int


class Header(NamedTuple):
    file: FileInfo
    uid: str
    series_uid: str
    study_uid: str
    patient: str
    modality: str
    series_number: str
    description: str
    image_type: frozenset[str]
    has_lookup_table: bool
    frames: tuple[Frame, ...]
    refers_to: frozenset[str]
    """The UIDs of the series that a mask was drawn on."""
    space: str
    """The UID of its frame of reference."""

    @property
    def is_mask(self) -> bool:
        return self.modality in MASK_MODALITIES


def pseudonym(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:PSEUDONYM_DIGITS]


def series_title(modality: str, number: str) -> str:
    """For messages, which may end up in a report."""
    return f"the {modality or 'DICOM'} series {number}".rstrip()


@contextlib.contextmanager
def parsing(path: str) -> Iterator[Any]:
    """Yields pydicom. Scanners break the standard's rules for text in many harmless ways."""
    pydicom = import_pydicom()
    with (
        decoding(path),
        warnings.catch_warnings(action="ignore"),
        pydicom.config.disable_value_validation(),
    ):
        yield pydicom


def numbers(dataset: Any, keyword: str) -> list[float]:
    """Parses decimal strings from their bytes, which is ten times as fast as pydicom's way."""
    element = dataset.get_item(keyword)
    if element is None or element.value is None:
        return []
    if isinstance(element.value, bytes):
        words = element.value.strip(b" \0").split(b"\\")
        return [float(word) for word in words if word]
    return list(map(float, np.ravel(element.value)))


@functools.lru_cache(maxsize=1024)
def _converted(raw: Any, encodings: tuple[str, ...]) -> Any:
    return import_pydicom().dataelem.convert_raw_data_element(raw, encoding=list(encodings)).value


def _value(dataset: Any, keyword: str) -> Any:
    """Most values are the same in all files of a series, and converting them takes long."""
    element = dataset.get_item(keyword)
    if element is None or not element.is_raw:
        return element and element.value
    encodings = dataset.original_character_set
    as_tuple = (encodings,) if isinstance(encodings, str) else tuple(encodings)
    return _converted(element._replace(value_tell=0), as_tuple)


def _text(dataset: Any, keyword: str) -> str:
    value = _value(dataset, keyword)
    return "" if value is None else str(value).strip()


def _frame(dataset: Any, pixels: Pixels, number: int) -> Frame:
    """An enhanced file states a value for this frame, or for all its frames, in a macro."""
    own = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    groups = [*own[number : number + 1], *(dataset.get("SharedFunctionalGroupsSequence") or ())]

    def holder(macro: str) -> Any:
        return next((group.get(macro)[0] for group in groups if group.get(macro)), dataset)

    measures, scale = holder("PixelMeasuresSequence"), holder("PixelValueTransformationSequence")
    position = numbers(holder("PlanePositionSequence"), "ImagePositionPatient")
    directions = numbers(holder("PlaneOrientationSequence"), "ImageOrientationPatient")
    pixel_size = numbers(measures, "PixelSpacing")
    is_sized = len(pixel_size) == 2 and min(pixel_size) > 0
    has_own_position = len(position) == 3 and (pixels.frame_count == 1 or bool(own))
    place, steps = None, None
    if is_sized and has_own_position and len(directions) == 6 and any(directions):
        along_row, down_column = np.reshape(directions, (2, 3)) * TO_RAS
        steps = (*(down_column * pixel_size[0]).tolist(), *(along_row * pixel_size[1]).tolist())
        place = tuple(np.multiply(position, TO_RAS).tolist())
    return Frame(
        pixels,
        number,
        place,
        steps,
        tuple(pixel_size) if is_sized else None,
        thickness=next(iter(numbers(measures, "SliceThickness")), 0),
        slope=next(iter(numbers(scale, "RescaleSlope")), 1),
        intercept=next(iter(numbers(scale, "RescaleIntercept")), 0),
        segment=holder("SegmentIdentificationSequence").get("ReferencedSegmentNumber") or 0,
    )


def _referenced_series(dataset: Any) -> Iterable[Any]:
    yield from dataset.get("ReferencedSeriesSequence") or ()
    for space in dataset.get("ReferencedFrameOfReferenceSequence") or ():
        for study in space.get("RTReferencedStudySequence") or ():
            yield from study.get("RTReferencedSeriesSequence") or ()


def _pixels(dataset: Any, file: FileInfo, title: str, syntax: str, offset: int) -> Pixels:
    rows, columns, bits = (int(_value(dataset, e)) for e in ("Rows", "Columns", "BitsAllocated"))
    pixels = Pixels(
        file.path,
        title,
        syntax,
        offset,
        frame_count=int(_value(dataset, "NumberOfFrames") or 1),
        shape=(rows, columns, _value(dataset, "SamplesPerPixel") or 1),
        bits_allocated=bits,
        bits_stored=_value(dataset, "BitsStored") or bits,
        is_signed=bool(_value(dataset, "PixelRepresentation")),
        is_float="BitsStored" not in dataset and bits >= 32,
        photometric=_text(dataset, "PhotometricInterpretation"),
    )
    if not 0 < pixels.frame_count <= file.size:
        raise pixels.fault(f"is too short for its {pixels.frame_count:,} frames")
    return pixels


def _is_an_emptied_slice(file: FileInfo, head: bytes) -> bool:
    """Nothing else would show that the first or the last slice of a series is lost."""
    is_numbered = bool(re.search(r"\d$", file.path))
    return is_numbered and not head[:_PREAMBLE_BYTES].strip(b"\0") and file.size < _MARKED_BYTES


def _parse(file: FileInfo, pydicom: Any) -> Header | None:
    with storage.open_file(file.path) as opened:
        head = opened.read(HEAD_BYTES)
        if not starts_as_dicom(file.path, head):
            if file.path.lower().endswith(SUFFIXES) or _is_an_emptied_slice(file, head):
                raise InputError(file.path, "it is empty, cut off or not DICOM.", COPY_AGAIN)
            return None
        opened.seek(0)
        tags = list(map(pydicom.datadict.tag_for_keyword, _KEYWORDS))
        dataset = pydicom.dcmread(opened, stop_before_pixels=True, force=True, specific_tags=tags)
        guessed = IMPLICIT if dataset.original_encoding[0] else pydicom.uid.ExplicitVRLittleEndian
        syntax = str(dataset.file_meta.get("TransferSyntaxUID") or guessed)
        offset = find_values(opened, syntax, file.size)
    if dataset.file_meta.get("MediaStorageSOPClassUID") == _DIRECTORY:
        return None
    modality, number = _text(dataset, "Modality").upper(), _text(dataset, "SeriesNumber")
    title, frames = series_title(modality, number), list[Frame]()
    is_image = "Image Storage" in pydicom.uid.UID(_text(dataset, "SOPClassUID")).name
    has_pixels = is_image or modality == "SEG" or ("Rows" in dataset and offset is not None)
    if not _value(dataset, "SeriesInstanceUID") or (has_pixels and offset is None):
        raise InputError(file.path, f"this file of {title} is cut off.", COPY_AGAIN)
    if has_pixels:
        pixels = _pixels(dataset, file, title, syntax, offset or 0)
        frames = [_frame(dataset, pixels, at) for at in range(pixels.frame_count)]
    spaces = dataset.get("ReferencedFrameOfReferenceSequence") or [dataset]
    study = _text(dataset, "StudyInstanceUID")
    return Header(
        file,
        uid=_text(dataset, "SOPInstanceUID"),
        series_uid=_text(dataset, "SeriesInstanceUID"),
        study_uid=study,
        patient=_text(dataset, "PatientID") or _text(dataset, "PatientName") or study,
        modality=modality,
        series_number=number,
        description=_text(dataset, "SeriesDescription"),
        image_type=frozenset(np.ravel(_value(dataset, "ImageType") or ()).tolist()),
        has_lookup_table="ModalityLUTSequence" in dataset,
        frames=tuple(frames),
        refers_to=frozenset(_text(e, "SeriesInstanceUID") for e in _referenced_series(dataset)),
        space=_text(spaces[0], "FrameOfReferenceUID"),
    )


def read_header(file: FileInfo) -> Header | None:
    """Returns None for a file of another format, and for a DICOMDIR."""
    with parsing(file.path) as pydicom:
        return _parse(file, pydicom)
