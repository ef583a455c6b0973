"""One pair of files to one record."""

from typing import Any

from isal import isal_zlib

from recordmill.engine.entries import Entry
from recordmill.engine.plan import Plan
from recordmill.engine.units import Input
from recordmill.errors import InputError
from recordmill.formats import arrays, storage
from recordmill.formats.files import read_input
from recordmill.formats.images import SUFFIXES, Picture, decode_pixels, image_form, open_picture
from recordmill.formats.tfrecord.framing import crc32c
from recordmill.jobs.pairs.encoding import encode_image, encode_mask
from recordmill.schemas.features import single_values
from recordmill.schemas.pairs import Pair, PairsConfig

TOO_LARGE = "'recordmill patches' cuts an image of any size into records."


def _opened(path: str, config: PairsConfig) -> Picture:
    try:
        return open_picture(path, read_input(path), config.max_pixels)
    except InputError as error:
        reason, remedy = error.reject.reason, error.reject.remedy
        if "--max_pixels" in remedy:
            raise InputError(path, reason, f"{TOO_LARGE} {remedy}") from error
        if path.lower().endswith(arrays.SUFFIXES) and not path.lower().endswith(SUFFIXES):
            raise InputError(
                path, reason, "'recordmill patches' reads arrays and volumes."
            ) from error
        raise


def _check_sizes(image: Picture, mask: Picture, config: PairsConfig) -> None:
    sizes = [each.upright_size if config.apply_exif else each.size for each in (image, mask)]
    if sizes[0] == sizes[1]:
        return
    reason = "it is {}x{}, but its mask {} is {}x{}.".format(*sizes[0], mask.path, *sizes[1])
    remedy = "Export the mask again at the image's size."
    if max(image.orientation, mask.orientation) > 1:
        reason += (
            f" EXIF rotation is involved: the image's orientation is {image.orientation} and the "
            f"mask's {mask.orientation}, where 1 is upright."
        )
        if image.upright_size == mask.upright_size:
            remedy = "Pass --apply_exif, which turns them upright."
        elif image.size == mask.size:
            remedy = "They agree as stored, so leave out --apply_exif."
    raise InputError(image.path, reason, remedy)


def read_pair(pair: Input, config: PairsConfig, entry: Entry) -> Pair:
    image, mask = (_opened(file.path, config) for file in pair.files)
    _check_sizes(image, mask, config)
    stored_image, stored_mask = encode_image(image, config), encode_mask(mask, config)
    mask_name = mask.path.removeprefix(storage.join(config.mask_dir or config.image_dir, ""))
    for name, remarks in (pair.name, stored_image.remarks), (mask_name, stored_mask.remarks):
        for remark in remarks:
            entry.remark(remark, name)
    # Enough to tell identical files for a note, at a tenth of SHA-256's cost.
    digest = f"{len(image.data):x}{crc32c(image.data):08x}{isal_zlib.crc32(image.data):08x}"
    palette = [(*colours, mask_name) for colours in stored_mask.palette.items()]
    entry.facts = digest, bool(stored_mask.is_uniform), list(stored_mask.pixels.items()), palette
    forms = image_form(stored_image.data, image), image_form(stored_mask.data, mask)
    entry.saw_images(dict(zip(("image", "mask"), forms, strict=True)))
    return Pair(stored_image.data, stored_mask.data, pair.name, mask_name)


def convert_pair(pair: Input, plan: Plan[PairsConfig], entry: Entry) -> list[bytes]:
    return [read_pair(pair, plan.config, entry).encode()]


def decode_pair(payload: bytes) -> dict[str, Any]:
    pair = Pair.decode(payload)
    pixels = {"image": decode_pixels(pair.image), "mask": decode_pixels(pair.mask, as_labels=True)}
    return pair._asdict() | pixels | single_values(payload, Pair._fields)
