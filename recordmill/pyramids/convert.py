"""Images to the records of every level."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.datasets.inputs import Input, blaming, read_input
from recordmill.datasets.ledger import Remarks, Tally
from recordmill.datasets.parts import Batch
from recordmill.errors import InputError, Reject
from recordmill.images import open_picture
from recordmill.pyramids.levels import level_sides, mean_levels
from recordmill.pyramids.prepare import Form, conformed, picture_planes, scaled
from recordmill.pyramids.stacks import Stack
from recordmill.schemas.pyramids import PyramidsConfig
from recordmill.tfrecord.arrays import frame_arrays

# Small images are reduced many at a time, which stays within the processor's cache.
_BATCH_BYTES = 1 << 19
# The most that a camera of 12 bits reaches in a file of 16, and one of 14 bits.
_DARK, _DARK_IF_SCALED = 16, 64
# Judged on a small level, in which a hot pixel does not count.
_JUDGED_SIDE = 64


class Kept(NamedTuple):
    """The inputs that one unit wrote, in their order."""

    labels_name: str
    order: int
    numbers: list[int]


class Darkness(NamedTuple):
    images: int
    dark_images: int


def channels_first(row: NDArray[Any]) -> NDArray[Any]:
    return row[None] if row.ndim == 2 else row if len(row) in (1, 3) else np.moveaxis(row, 2, 0)


def darkness_notes(units: list[Darkness]) -> list[str]:
    images, dark = (sum(each[at] for each in units) for at in range(2))
    note = (
        f"{dark:,} of {images:,} images are nearly black. If their values do not fill their type, "
        "give the true range, such as --value_range 0,4095 for a camera of 12 bits."
    )
    return [note] if 2 * dark > images else []


@dataclass(frozen=True)
class Converter:
    config: PyramidsConfig
    form: Form
    stack: Stack | None
    labels_name: str

    def _prepared(self, each: Input, noted: Remarks, stack_row: Any) -> NDArray[Any]:
        config, remarks = self.config, list[str]()
        path = f"{config.stack}[{each.number}]" if self.stack else each.files[0].path
        with blaming(path, each.files):
            if self.stack:
                planes = scaled(channels_first(stack_row(each.number)), path, config, remarks)
            else:
                picture = open_picture(path, read_input(path), config.max_pixels)
                Form.of(picture, config).check(path, self.form, config)
                planes = picture_planes(picture, config, remarks)
            planes = conformed(planes, self.form, config, remarks)
        for remark in remarks:
            noted.add(remark, each.name)
        return planes

    def _stack_rows(self, inputs: list[Input]) -> Any:
        """Reads them together, or after damage singly, so that it costs only its own row."""
        if not (stack := self.stack):
            return None
        numbers = [each.number for each in inputs]
        try:
            return dict(zip(numbers, stack.rows(numbers), strict=True)).__getitem__
        except InputError:
            return lambda number: stack.rows([number])[0]

    def __call__(
        self, order: int, inputs: list[Input]
    ) -> Iterator[Batch | Reject | Tally | Kept | Darkness]:
        kept, remarks, dark = Kept(self.labels_name, order, []), Remarks(), 0
        largest = max(
            math.prod(self.form), self.stack.bytes // len(self.stack) if self.stack else 0
        )
        step = max(_BATCH_BYTES // largest, 1)
        for start in range(0, len(inputs), step):
            some, prepared = inputs[start : start + step], []
            stack_row = self._stack_rows(some)
            for each in some:
                try:
                    prepared.append(self._prepared(each, remarks, stack_row))
                    kept.numbers.append(each.number)
                except InputError as error:
                    yield error.reject
            for dtype, alike in itertools.groupby(prepared, key=lambda image: image.dtype):
                first, *others = alike
                images = (
                    np.array([first, *others], order="C")
                    if others
                    else np.ascontiguousarray(first)[None]
                )
                for lod, level in enumerate(mean_levels(images)):
                    yield Batch(lod, 0, frame_arrays(level))
                    if level.shape[-1] == min(_JUDGED_SIDE, self.form.width):
                        most = _DARK if dtype == np.uint8 else _DARK_IF_SCALED
                        dark += int((level.max(axis=(1, 2, 3)) <= most).sum())
        yield kept
        yield Darkness(len(kept.numbers), dark)
        records = len(kept.numbers) * len(level_sides(self.form.width))
        yield Tally(len(kept.numbers), records, remarks=remarks)
