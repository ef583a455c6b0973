"""Sound files of formats that a reader does not take, known by their first bytes."""

import re
from typing import NamedTuple

from recordmill.errors import InputError

HEAD_BYTES = 512
_DICOM_PREAMBLE_BYTES = 128
# Without the preamble, a data set starts with a low element of group 2 or 8. Then comes its value
# representation, or its short length.
_BARE_DICOM = rb"[\x02\x08]\0[\0-\x18]\0(UL|CS|UI|OB|[\x02-\x60]\0\0\0)"

_AS_PICTURE = "Save it as PNG or TIFF."
_AS_VOLUME = "Convert it to NIfTI or TIFF, as 3D Slicer or SimpleITK can."
_AS_OME = "Convert it to OME-TIFF or OME-Zarr, as Bio-Formats can."
_FROM_DICOM = "Give it, unpacked, to 'recordmill patches', or convert it to PNG or TIFF."
_AS_FRAMES = "Save its frames as PNG files."
_UNPACK = "Unpack it first."


class _Format(NamedTuple):
    start: bytes
    """A regular expression."""
    name: str
    remedy: str


# The first that fits is taken.
_FORMATS = (
    _Format(rb".{128}DICM|" + _BARE_DICOM, "a DICOM file", _FROM_DICOM),
    _Format(rb"NRRD000\d", "an NRRD file", _AS_VOLUME),
    _Format(rb"(\w+ *=[^\n]*\n)*(ObjectType|NDims) *=", "a MetaImage file", _AS_VOLUME),
    _Format(rb"\0\0\0\x01(\0\0..){4}\0\0\0[\0-\x04]", "a FreeSurfer MGH file", _AS_VOLUME),
    _Format(rb"ENVI\s", "an ENVI header", "Convert its image to TIFF, as GDAL can."),
    _Format(rb"# vtk DataFile", "a VTK file", _AS_VOLUME),
    _Format(rb"# (AmiraMesh|Avizo)", "an Amira file", _AS_VOLUME),
    _Format(rb"CDF[\x01\x02\x05]", "a classic NetCDF or MINC 1 file", "Convert it to HDF5."),
    _Format(rb"SIMPLE  =", "a FITS file", "Save it as TIFF or .npy."),
    _Format(rb"MATLAB 5\.0 MAT-file", "a MATLAB file", "Save it with -v7.3, which is HDF5."),
    _Format(rb"ZISRAWFILE", "a Zeiss CZI file", _AS_OME),
    _Format(rb"\xda\xce\xbe\x0a", "a Nikon ND2 file", _AS_OME),
    _Format(rb"\x70\0\0\0.{4}\x2a", "a Leica LIF file", _AS_OME),
    _Format(rb"OLYMPUSRAWFORMAT", "an Olympus OIR file", _AS_OME),
    _Format(rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an OLE file, such as OIB or ZVI", _AS_OME),
    _Format(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "a JPEG 2000 file", _AS_PICTURE),
    _Format(rb"\0\0\0\x0cJXL |\xff\x0a", "a JPEG XL file", _AS_PICTURE),
    _Format(rb"II\xbc", "a JPEG XR file", _AS_PICTURE),
    _Format(rb".{4}ftyp(.{4}){0,6}avi[fs]", "an AVIF file", _AS_PICTURE),
    _Format(rb".{4}ftyp(hei[cmsx]|hev[cx]|m[is]f1)", "a HEIC file", _AS_PICTURE),
    _Format(rb".{4}ftypcrx |II\*\0.{4}CR\x02|IIR[OS]|IIU\0|FUJIFILM", "a raw photo", _AS_PICTURE),
    _Format(rb".{4}ftyp|RIFF.{4}AVI |\x1a\x45\xdf\xa3", "a video", _AS_FRAMES),
    _Format(rb"v/1\x01", "an OpenEXR file", "Save it as TIFF."),
    _Format(rb"#\?(RADIANCE|RGBE)", "a Radiance HDR file", "Save it as TIFF."),
    _Format(rb"8BPS", "a Photoshop file", _AS_PICTURE),
    _Format(rb"gimp xcf", "a GIMP file", _AS_PICTURE),
    _Format(rb"qoif", "a QOI file", _AS_PICTURE),
    _Format(rb"P7\s", "a PAM file", _AS_PICTURE),
    _Format(rb"PF\s", "a colour PFM file", "Save it as TIFF."),
    _Format(rb"%PDF", "a PDF file", _AS_PICTURE),
    _Format(rb"%!PS", "a PostScript file", _AS_PICTURE),
    _Format(rb"(<\?xml.*)?<svg\b", "an SVG drawing", _AS_PICTURE),
    _Format(rb"PK\x03\x04", "a ZIP archive, such as .npz", _UNPACK),
)


def is_dicom(path: str, head: bytes) -> bool:
    """A DICOM file's preamble may be a TIFF header, sound or not. Then its name decides."""
    is_named_tiff = path.lower().endswith((".tif", ".tiff"))
    return head.startswith(b"DICM", _DICOM_PREAMBLE_BYTES) and not is_named_tiff


def starts_as_dicom(path: str, head: bytes) -> bool:
    """With a preamble, or without one as older files are."""
    return is_dicom(path, head) or re.match(_BARE_DICOM, head) is not None


def describe_foreign(head: bytes) -> tuple[str, str] | None:
    """Returns a reject's reason and remedy, if a file's first `HEAD_BYTES` show such a format.

    Ask once the formats that are read have been ruled out.
    """
    for known in _FORMATS:
        if re.match(known.start, head[:HEAD_BYTES], re.DOTALL):
            return f"it is {known.name}, a format that this job does not read.", known.remedy
    return None


def refuse_foreign(path: str, head: bytes) -> None:
    foreign = describe_foreign(head)
    if foreign:
        raise InputError(path, *foreign)
