"""One pair of files to one record."""

import hashlib
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.plan import Plan
from recordmill.engine.units import Input
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.files import read_input
from recordmill.formats.images import Picture, decode_pixels, open_picture
from recordmill.jobs.pairs.encoding import encode_image, encode_mask
from recordmill.schemas.pairs import Pair, PairsConfig

_DIGEST_BYTES = 16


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


def read_pair(pair: Input, config: PairsConfig, tally: Tally) -> Pair:
    image, mask = (
        open_picture(file.path, read_input(file.path), config.max_pixels) for file in pair.files
    )
    _check_sizes(image, mask, config)
    stored_image, stored_mask = encode_image(image, config), encode_mask(mask, config)
    mask_name = mask.path.removeprefix(storage.join(config.mask_dir or config.image_dir, ""))
    for name, remarks in (pair.name, stored_image.remarks), (mask_name, stored_mask.remarks):
        for remark in remarks:
            tally.remark(remark, name)
    tally.counts["uniform masks"] += stored_mask.is_uniform
    tally.counts["pairs", pair.split] += 1
    tally.counts.update({(label, pair.split): count for label, count in stored_mask.pixels.items()})
    tally.findings |= {("palette", entry): mask_name for entry in stored_mask.palette.items()}
    digest = hashlib.sha256(image.data).digest()[:_DIGEST_BYTES]
    tally.findings["digest", pair.name] = digest, pair.split
    return Pair(stored_image.data, stored_mask.data, pair.name, mask_name)


def convert_pair(pair: Input, plan: Plan[PairsConfig], tally: Tally) -> list[bytes]:
    return [read_pair(pair, plan.config, tally).encode()]


def decode_pair(payload: bytes) -> dict[str, Any]:
    pair = Pair.decode(payload)
    pixels = {"image": decode_pixels(pair.image), "mask": decode_pixels(pair.mask, as_labels=True)}
    return pair._asdict() | pixels
