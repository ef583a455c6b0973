"""Whether to turn a photo and its mask by their EXIF orientations.

Some labelling tools show a photo upright and others as it is stored, and a mask does not say which.
"""

from typing import NamedTuple

from recordmill.errors import InputError

UPRIGHT = 1
_FIRST_SIDEWAYS = 5


class Oriented(NamedTuple):
    path: str
    size: tuple[int, int]
    """The width and height as stored."""
    orientation: int
    """EXIF's number, from 1 to 8."""

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation >= _FIRST_SIDEWAYS else self.size


def exif_turns(image: Oriented, mask: Oriented, apply_exif: bool | None) -> tuple[int, int]:
    """Returns the orientations to give to `turned`, for the image and for the mask.

    With `apply_exif` None, the sizes decide. Raises InputError if they cannot, or if the two do
    not have one size in the end.
    """
    fits_upright = image.upright_size == mask.upright_size
    fits_as_stored = image.size == mask.size
    tags = (
        f"Its EXIF orientation is {image.orientation} and the mask's is {mask.orientation}, "
        "where 1 is upright."
    )
    if apply_exif is None:
        if fits_upright and fits_as_stored and image.orientation != mask.orientation:
            raise InputError(
                image.path,
                f"its mask {mask.path} fits it both upright and as stored. {tags}",
                "Pass --apply_exif if the masks were drawn on the pictures as viewers show them, "
                "or --no-apply_exif if on the pixels as they are stored.",
            )
        apply_exif = fits_upright
    if apply_exif and fits_upright:
        return image.orientation, mask.orientation
    if not apply_exif and fits_as_stored:
        return UPRIGHT, UPRIGHT

    sizes = [each.upright_size if apply_exif else each.size for each in (image, mask)]
    reason = "it is {}x{}, but its mask {} is {}x{}.".format(*sizes[0], mask.path, *sizes[1])
    if image.orientation != UPRIGHT or mask.orientation != UPRIGHT:
        reason += f" {tags}"
    if fits_upright:
        remedy = "They agree when upright, so leave out --no-apply_exif."
    elif fits_as_stored:
        remedy = "They agree as stored, so leave out --apply_exif."
    else:
        remedy = "Export the mask again at the image's size."
    raise InputError(image.path, reason, remedy)
