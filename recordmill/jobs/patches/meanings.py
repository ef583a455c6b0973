"""Whether the values of a mask mean the same in every source."""

from collections.abc import Iterable, Set

from recordmill.errors import RecordmillError, as_text
from recordmill.formats.images.picture import Colouring
from recordmill.jobs.masks.meanings import (
    FOREGROUND_CODES,
    MaskSurvey,
    MaskValues,
    foreground_conflict,
    until_two_classes,
)
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.patches import PatchesConfig


def mask_values(source: Source, config: PatchesConfig) -> MaskValues:
    """Reads the whole mask."""
    survey = MaskSurvey(Colouring(str(source.mask), "grey", palette=source.palette))
    for block in source.blocks_of_mask():
        ids = source.read_mask(block, config, source.mask_dtype(config))
        survey.add(ids.reshape(-1, block.shape[2], 1))
    return survey.result()


def refuse_two_foreground_codes(
    labels: Set[object], sources: Iterable[Source], config: PatchesConfig
) -> None:
    """`labels` are those of the whole dataset. Masks are read again only if those are suspect."""
    codes = set(labels) - {0}
    if len(codes) < 2 or not codes.issubset(FOREGROUND_CODES):
        return
    masks = ((str(each.mask), mask_values(each, config).values or ()) for each in sources)
    conflict = foreground_conflict(until_two_classes(masks))
    if conflict:
        raise RecordmillError(f"{as_text(conflict)} Nothing was written.")
