"""An input as an array, for a converter that alone knows whether it is a mask."""

from recordmill.errors import InputError
from recordmill.formats.arrays import Array, open_array, open_stored, resolve_axes
from recordmill.formats.arrays.alignment import EXIF_TURNS
from recordmill.formats.images.orientation import UPRIGHT
from recordmill.schemas.volumes import Volume, axis_order

_COLOURS = 3


def _as_mask(path: str, axes: str | None) -> Array:
    stored = open_stored(Volume.model_validate(path), as_labels=True)
    stored.check()
    return Array(stored, resolve_axes(stored, axes and axis_order(axes), "yx", "axes="))


def open_as_meant(
    path: str, axes: str | None, is_mask: bool | None, apply_exif: bool | None
) -> Array:
    """Raises InputError for a file that has two readings, unless one is chosen."""
    array = _as_mask(path, axes) if is_mask else open_array(path, axes)
    may_have_palette = array.shape[-1] == _COLOURS and array.stored.colouring is None
    if is_mask is None and may_have_palette and _as_mask(path, axes).shape != array.shape:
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
