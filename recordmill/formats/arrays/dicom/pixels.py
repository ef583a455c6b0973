"""The stored values of one frame of a DICOM file."""

import struct
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, RecordmillError, import_extra
from recordmill.formats.arrays.stored import COPY_AGAIN

IMPLICIT, EXPLICIT = "1.2.840.10008.1.2", "1.2.840.10008.1.2.1"
_BIG_ENDIAN, _DEFLATED = "1.2.840.10008.1.2.2", "1.2.840.10008.1.2.1.99"
# By transfer syntax. For most of these, pydicom's own plugins are under the GPL.
_CODECS = {
    f"1.2.840.10008.1.2.4.{number}": codec
    for codec, numbers in {
        "jpeg_decode": (50, 51, 57, 70),
        "jpegls_decode": (80, 81),
        "jpeg2k_decode": (90, 91, 201, 202, 203),
    }.items()
    for number in numbers
}
_ITEM = struct.Struct("<4sI")
_END_OF_ITEMS = b"\xfe\xff\xdd\xe0"
_UNDEFINED_LENGTH = 0xFFFFFFFF


def import_pydicom() -> Any:
    return import_extra("pydicom", "medical", "Reading DICOM")


class Pixels(NamedTuple):
    """How a file stores its frames."""

    path: str
    series: str
    """What messages call its series."""
    syntax: str
    offset: int
    frame_count: int
    shape: tuple[int, int, int]
    """A frame's rows, columns and samples."""
    bits_allocated: int
    bits_stored: int
    is_signed: bool
    is_float: bool
    photometric: str

    @property
    def dtype(self) -> np.dtype[Any]:
        kind = "f" if self.is_float else "i" if self.is_signed else "u"
        return np.dtype(f"<{kind}{max(self.bits_allocated // 8, 1)}")

    @property
    def value_range(self) -> tuple[int, int]:
        if self.is_signed:
            return -(1 << self.bits_stored - 1), (1 << self.bits_stored - 1) - 1
        return 0, (1 << self.bits_stored) - 1

    def fault(self, what: str, remedy: str = COPY_AGAIN) -> InputError:
        return InputError(self.path, f"this file of {self.series} {what}.", remedy)


def find_values(file: IO[bytes], syntax: str, size: int) -> int | None:
    """`file` stands at the pixel data's tag. Returns where they start, or None if cut off."""
    if syntax in (_BIG_ENDIAN, _DEFLATED):
        return 0
    head_bytes = 8 if syntax == IMPLICIT else 12
    head = file.read(head_bytes)
    if len(head) < head_bytes:
        return None
    start, length = file.tell(), int.from_bytes(head[-4:], "little")
    if length != _UNDEFINED_LENGTH:
        return start if start + length <= size else None
    while len(item := file.read(_ITEM.size)) == _ITEM.size:
        tag, length = _ITEM.unpack(item)
        if tag == _END_OF_ITEMS:
            return start
        file.seek(file.tell() + length)
    return None


def require_codec(pixels: Pixels) -> None:
    if pixels.syntax in (IMPLICIT, EXPLICIT) or pixels.syntax in _CODECS:
        return
    pydicom = import_pydicom()
    try:
        is_available = pydicom.pixels.get_decoder(pixels.syntax).is_available
    except NotImplementedError:
        is_available = False
    if not is_available:
        name = pydicom.uid.UID(pixels.syntax).name
        remedy = "Export the series uncompressed, or as JPEG lossless, JPEG-LS, JPEG 2000 or RLE."
        raise pixels.fault(f"is stored as '{name}', for which there is no codec", remedy)


def _uncompressed(pixels: Pixels, number: int) -> NDArray[Any]:
    count = pixels.shape[0] * pixels.shape[1]
    if pixels.bits_allocated == 1:
        # A frame of bits may start within a byte.
        start, skipped = divmod(number * count, 8)
        data = storage.read_bytes(pixels.path, pixels.offset + start, (skipped + count + 7) // 8)
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return bits[skipped : skipped + count]
    size = count * pixels.dtype.itemsize
    data = storage.read_bytes(pixels.path, pixels.offset + number * size, size)
    return np.frombuffer(data, pixels.dtype)


def _decoded(pixels: Pixels, number: int) -> NDArray[Any]:
    is_grey = pixels.shape[2] == 1
    if is_grey and pixels.syntax in (IMPLICIT, EXPLICIT):
        return _uncompressed(pixels, number)
    pydicom = import_pydicom()
    with storage.open_file(pixels.path) as file:
        is_plain = is_grey or pixels.photometric in ("RGB", "YBR_RCT", "YBR_ICT")
        if is_plain and pixels.syntax in _CODECS:
            file.seek(pixels.offset)
            data = pydicom.encaps.get_frame(file, number, number_of_frames=pixels.frame_count)
            return np.asarray(getattr(imagecodecs, _CODECS[pixels.syntax])(data))
        source = pydicom.dcmread(file) if pixels.syntax == _DEFLATED else file
        return np.asarray(pydicom.pixels.pixel_array(source, index=number))


def read_frame(pixels: Pixels, number: int) -> NDArray[Any]:
    """Returns (y, x, samples), without any slope or intercept."""
    try:
        values = _decoded(pixels, number).reshape(pixels.shape).astype(pixels.dtype, copy=False)
    except (RecordmillError, MemoryError, OSError):
        raise
    except Exception as error:
        raise pixels.fault(f"has damaged pixels ({error})") from error
    unused_bits = pixels.bits_allocated - pixels.bits_stored
    if unused_bits and not pixels.is_float:
        # They may hold anything, and a codec does not extend the sign into them.
        values = values << unused_bits >> unused_bits
    return values
