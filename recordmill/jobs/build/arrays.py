"""An input as an array, for a converter that alone knows whether it is a mask."""

from recordmill.errors import InputError
from recordmill.formats.arrays import Array, open_array
from recordmill.formats.arrays.alignment import EXIF_TURNS
from recordmill.formats.images.orientation import UPRIGHT

_COLOURS = 3


def open_as_meant(
    path: str, axes: str | None, is_mask: bool | None, apply_exif: bool | None
) -> Array:
    """Raises InputError for a file that has two readings, unless one is chosen."""
    array = open_array(path, axes, is_mask=bool(is_mask))
    is_in_doubt = is_mask is None and array.shape[-1] == _COLOURS and not array.stored.colouring
    if is_in_doubt and open_array(path, axes, is_mask=True).shape != array.shape:
        raise InputError(
            path,
            "it has a palette, so it may stand for class ids or for colours.",
            "Give open_array is_mask=True for the ids, or is_mask=False for the colours.",
        )
    turn = array.stored.exif_turn
    if turn != UPRIGHT and apply_exif is None:
        raise InputError(
            path,
            "it has an EXIF turn, and its labels may refer to the picture as viewers show it, or "
            "to the pixels as they are stored.",
            "Pass --apply_exif for the first, or --no-apply_exif for the second.",
        )
    return array.turned(*EXIF_TURNS[turn]) if apply_exif else array
