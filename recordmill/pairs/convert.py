"""One pair of files to one record."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from recordmill import storage
from recordmill.datasets.inputs import Input, blaming, read_input
from recordmill.datasets.ledger import Remarks
from recordmill.datasets.parts import Batch
from recordmill.datasets.units import Unit
from recordmill.errors import InputError, Reject
from recordmill.images import Picture, open_picture
from recordmill.pairs.encoding import encode_image, encode_mask
from recordmill.schemas.pairs import Pair, PairsConfig
from recordmill.tfrecord.framing import frame_records

_DIGEST_BYTES = 16


@dataclass
class Findings:
    """What one unit's pairs showed."""

    order: int
    series: int = 0
    digests: dict[str, bytes] = field(default_factory=dict)
    """Of each converted image's file, by its name."""
    remarks: Remarks = field(default_factory=Remarks)
    uniform_masks: int = 0
    pixels: Counter[int] = field(default_factory=Counter)
    palette: dict[tuple[int, int], str] = field(default_factory=dict)
    """A mask for each pairing of an index with a colour."""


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


def convert_pair(pair: Input, config: PairsConfig, findings: Findings) -> Pair:
    """Raises InputError, and then adds nothing to `findings`."""
    with blaming(pair.files[0].path, pair.files):
        image, mask = (
            open_picture(file.path, read_input(file.path), config.max_pixels) for file in pair.files
        )
        _check_sizes(image, mask, config)
        stored_image, stored_mask = encode_image(image, config), encode_mask(mask, config)
    mask_name = mask.path.removeprefix(storage.join(config.mask_dir or config.image_dir, ""))
    for name, remarks in (pair.name, stored_image.remarks), (mask_name, stored_mask.remarks):
        for remark in remarks:
            findings.remarks.add(remark, name)
    findings.uniform_masks += stored_mask.is_uniform
    findings.pixels.update(stored_mask.pixels)
    findings.palette = dict.fromkeys(stored_mask.palette.items(), mask_name) | findings.palette
    findings.digests[pair.name] = hashlib.sha256(image.data).digest()[:_DIGEST_BYTES]
    return Pair(stored_image.data, stored_mask.data, pair.name, mask_name)


def convert_unit(
    order: int, unit: Unit, config: PairsConfig
) -> Iterator[Batch | Reject | Findings]:
    """Holds one pair at a time."""
    findings = Findings(order, unit.series)
    for each in unit.inputs:
        try:
            pair = convert_pair(each, config, findings)
        except InputError as error:
            yield error.reject
        else:
            yield Batch(unit.series, unit.shard, frame_records([pair.encode()]))
    yield findings
