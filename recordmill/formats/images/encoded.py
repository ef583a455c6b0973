"""An image file as a value in a record."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class EncodedImage:
    """An image file's bytes, such as `EncodedImage(sample.read_bytes())`.

    They are checked, and stored as they are if TensorFlow decodes them rightly, or else as lossless
    PNG. Readers get the pixels.
    """

    data: bytes
    is_mask: bool | None = field(default=None, kw_only=True)
    """True for the stored values, such as a palette's indices, and False for what a viewer shows.
    It must be given for a file that may be meant either way."""
