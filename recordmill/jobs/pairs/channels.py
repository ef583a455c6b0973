"""The kinds of images and masks that a dataset of pairs has, by the files' headers."""

import contextlib

from recordmill import storage
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.files import blaming, map_inputs
from recordmill.formats.images import Picture, peek_picture
from recordmill.inputs.input import Input
from recordmill.jobs.masks.channels import Kind, image_kind
from recordmill.schemas.pairs import PairsConfig


def _mask_kind(mask: Picture) -> Kind:
    if mask.model == "palette":
        return Kind("mask", 1, False, "8-bit")
    depth = "8-bit" if mask.bits <= 8 else "16-bit"
    return Kind("mask", mask.colours, mask.has_alpha, depth, mask.model == "bands")


def inspect_pairs(task: Task, plan: Plan[PairsConfig], result: Result) -> None:
    """Finds the first file of each kind. One that cannot be read is left for the conversion."""
    config = plan.config

    def kinds_of(pair: Input) -> dict[Kind, str]:
        image = pair.path
        with contextlib.suppress(InputError), blaming(image):
            picture = peek_picture(image, config.max_pixels)
            kinds = {image_kind(picture, keep_bytes=config.keep_bytes): image}
            if not (config.class_ids or config.annotations):
                mask = pair.files[1].path
                kinds[_mask_kind(peek_picture(mask, config.max_pixels))] = mask
            return kinds
        return {}

    for kinds in map_inputs(kinds_of, task.inputs, is_remote=storage.is_url(task.inputs[0].path)):
        for kind, path in kinds.items():
            result.stats.setdefault(kind, path)
