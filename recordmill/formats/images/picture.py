"""What every image format offers: its stored values, and what a viewer makes of them."""

import abc
import contextlib
import errno
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from recordmill.errors import InputError, RecordmillError

Model = Literal["grey", "rgb", "palette", "cmyk", "lab", "bands"]
COPY_AGAIN = "Copy or export it again."


def rare_kind(path: str, format_name: str, feature: str) -> InputError:
    reason = f"it is a rare kind of {format_name} ({feature}), which cannot be read."
    return InputError(path, reason, "Save it as an ordinary PNG or TIFF.")


@contextlib.contextmanager
def decoding(path: str) -> Iterator[None]:
    """Blames the file for whatever a decoder raises. A failing disk is not its fault."""
    try:
        yield
    except (RecordmillError, MemoryError):
        raise
    except NotImplementedError as error:
        raise rare_kind(path, "image", str(error)) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.EACCES):
            raise
        raise InputError(path, f"it is cut off or damaged ({error}).", COPY_AGAIN) from error


class _Unlimited:
    """Lets our own limit on pixels take the place of Pillow's, until the last thread is done."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    Image.MAX_IMAGE_PIXELS = self._limit


unlimited = _Unlimited()


def several_images(path: str, count: int, what: str) -> InputError:
    return InputError(
        path,
        f"it is a stack of {count:,} {what}, not one image.",
        "Save each as a file of its own, or all as the channels of one image. 'recordmill patches' "
        "reads TIFF stacks as they are, and so does --stack of pyramids.",
    )


def exif_orientation(opened: Callable[[], Image.Image]) -> int:
    """Viewers show a file upright if its metadata is unreadable, and so do we."""
    with contextlib.suppress(Exception), unlimited():
        # A PNG's own method would decode all pixels in search of a late EXIF chunk.
        found: Any = Image.Image.getexif(opened()).get(ExifTags.Base.Orientation)
        return int(found) if found in range(2, 9) else 1
    return 1


def turned(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    swapped = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return swapped[::rows, ::columns]


def strips_of(pixels: NDArray[Any], most_pixels: int) -> Iterator[NDArray[Any]]:
    rows = max(most_pixels // pixels.shape[1], 1)
    return (pixels[at : at + rows] for at in range(0, len(pixels), rows))


class Colouring(NamedTuple):
    """What a file says its values mean."""

    path: str
    model: Model
    bits: int = 8
    has_alpha: bool = False
    is_lossy: bool = False
    palette: NDArray[np.uint8] | None = None

    def is_like(self, other: "Colouring") -> bool:
        return self.model == other.model and np.array_equal(
            np.asarray(self.palette), np.asarray(other.palette)
        )


class Picture(abc.ABC):
    """An image file whose header has been read. Methods raise InputError for damage."""

    starts: ClassVar[tuple[bytes, ...]]
    format: str
    size: tuple[int, int]
    """The width and height as stored."""
    model: Model
    """With "bands", the file has several and does not say that they are colours."""
    bands: int
    """Stored values per pixel, alpha included."""
    bits = 8
    number_kind = "u"
    """As NumPy's: "u" for unsigned, "i" for signed and "f" for floating-point."""
    has_alpha = False
    """Whether the file says that its last band is transparency."""
    is_white_at_zero = False
    is_lossy = False
    orientation = 1
    """EXIF's number: 1 is upright, and from 5 on width and height swap."""
    suits_tensorflow = False
    """Whether TensorFlow decodes the file to what `shown` gives."""
    doubt: str | None = None
    """What decoding found that may be harmless or may be damage."""

    def __init__(self, path: str, data: bytes, file: IO[bytes]) -> None:
        self.path, self.data = path, data
        self._read_header(file)

    @abc.abstractmethod
    def _read_header(self, file: IO[bytes]) -> None: ...

    @abc.abstractmethod
    def _samples(self) -> NDArray[Any]: ...

    def palette(self) -> NDArray[np.uint8]:
        """Returns a row of RGB, or of RGBA, for every index that a pixel can have."""
        raise TypeError(f"{self.path} has no palette")

    def colouring(self) -> Colouring:
        with decoding(self.path):
            palette = self.palette() if self.model == "palette" else None
        return Colouring(self.path, self.model, self.bits, self.has_alpha, self.is_lossy, palette)

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation >= 5 else self.size

    @property
    def decoded_pixels(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def colours(self) -> int:
        """The channels that `shown` gives, apart from transparency."""
        return self.bands if self.model == "bands" else 1 if self.model == "grey" else 3

    @property
    def shows_alpha(self) -> bool:
        """Whether `shown` ends in transparency, as it also does where one colour is clear."""
        return self.has_alpha

    def check(self) -> None:
        """Decodes the whole file, as cheaply as it can."""
        self.stored()

    def stored(self) -> NDArray[Any]:
        """Returns (H, W, bands) as the file has them, in this machine's byte order."""
        with decoding(self.path):
            samples = self._samples()
            return samples.reshape(self.size[1], self.size[0], self.bands)

    def strips(self, most_pixels: int) -> Iterator[NDArray[Any]]:
        """Checks the whole file, and returns `stored` by some rows at a time.

        Where the format allows, only the rows that are taken are decoded.
        """
        return strips_of(self.stored(), most_pixels)

    def shown(self) -> NDArray[Any]:
        """Returns (H, W, colours) as a viewer shows it, and then any transparency.

        Under 8 bits, values are stretched to 255. Above, they stay as they are.
        """
        pixels = self.stored()
        if self.model == "palette":
            colours = self.palette()[pixels[..., 0]]
            return np.dstack([colours[..., :3], pixels[..., 1]]) if self.has_alpha else colours
        most = 2**self.bits - 1
        if self.model == "cmyk":
            paper = (most - pixels[..., :3]) * ((most - pixels[..., 3:4]) / most)
            pixels = np.dstack([np.rint(paper).astype(pixels.dtype), pixels[..., 4:]])
        if self.model == "lab":
            return np.asarray(Image.frombytes("LAB", self.size, pixels.tobytes()).convert("RGB"))
        if self.is_white_at_zero:
            pixels = np.dstack([most - pixels[..., : self.colours], pixels[..., self.colours :]])
        if self.bits < 8:
            return np.asarray(np.rint(np.linspace(0, 255, most + 1)), np.uint8).take(pixels)
        return pixels
