"""Where in a volume a centre may lie, so that its field of view keeps to the given boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.boxes import Box, block_shape, zyx
from recordmill.formats.volumes import VolumeInfo
from recordmill.schemas.coordinates import CoordinatesConfig, NamedBox
from recordmill.schemas.partitions import IGNORE


@dataclass(frozen=True)
class Centres:
    bounds: Box
    inside: Sequence[Box]
    outside: Sequence[Box]

    def blocks(self, info: VolumeInfo, voxels: int) -> Iterator[Box]:
        for block in self.bounds.blocks(block_shape(info.shape, info.chunks, voxels)):
            is_held_out = any(box.overlap(block) == block for box in self.outside)
            if not is_held_out and any(box.overlap(block).voxels for box in self.inside):
                yield block

    def ignore_others(self, values: NDArray[np.uint8], block: Box) -> NDArray[np.uint8]:
        if len(self.inside) == 1 and not self.outside:
            return values
        is_allowed = np.zeros(block.shape, bool)
        for boxes, verdict in (self.inside, True), (self.outside, False):
            for shared in (box.overlap(block) for box in boxes):
                if shared.voxels:
                    is_allowed[shared.slices(block)] = verdict
        return np.where(is_allowed, values, np.uint8(IGNORE))


def _boxes(given: Sequence[NamedBox], flag: str, name: str, info: VolumeInfo) -> list[Box]:
    boxes = []
    for each in (each for each in given if each.name in ("", name)):
        start = zyx(each.start[::-1])
        box = Box(start, zyx(np.add(start, each.size[::-1])))
        boxes.append(box)
        if box.overlap(info.box) != box:
            reason = f"the box {each} of {flag} leaves its size of x, y, z = {info.shape[::-1]}."
            raise InputError(
                str(info.volume),
                reason,
                "Give its start, from the volume's own corner, and then its size, as x,y,z.",
            )
    return boxes


def allowed_centres(name: str, info: VolumeInfo, config: CoordinatesConfig) -> Centres:
    """A field of view is the centre and the margin around it."""
    margin, boxes = config.margin_zyx, _boxes(config.bounding_boxes, "--bounding_boxes", name, info)
    for box in boxes or [info.box]:
        if not box.shrink(margin).voxels:
            what = "a box of shape" if boxes else "its shape"
            raise InputError(
                str(info.volume),
                f"a margin of {margin} leaves nothing of {what} {box.shape}.",
                "Use a smaller --margin; its order is z,y,x.",
            )
    inside = [box.shrink(margin) for box in boxes or [info.box]]
    corners = np.array(inside)
    held_out = _boxes(config.holdout_boxes, "--holdout_boxes", name, info)
    bounds = Box(zyx(corners[:, 0].min(axis=0)), zyx(corners[:, 1].max(axis=0)))
    return Centres(bounds, inside, [box.grow(margin) for box in held_out])
