"""Whether the values of a mask mean the same in every source."""

from collections.abc import Iterable, Iterator, Set

from recordmill.errors import RecordmillError, as_text
from recordmill.formats.images.picture import Colouring
from recordmill.jobs.pairs.meanings import MaskSurvey, MaskValues, foreground_conflict
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.patches import PatchesConfig

# What programs write for true.
_FOREGROUND_CODES = {1, 255, 65_535}


def mask_values(source: Source, config: PatchesConfig) -> MaskValues:
    """Reads the whole mask."""
    survey = MaskSurvey(Colouring(str(source.mask), "grey", palette=source.palette))
    for block in source.blocks_of_mask():
        ids = source.read_mask(block, config, source.mask_dtype(config))
        survey.add(ids.reshape(-1, block.shape[2], 1))
    return survey.result()


def _named_values(
    sources: Iterable[Source], config: PatchesConfig
) -> Iterator[tuple[str, Set[int]]]:
    """Stops at a mask with two codes, which shows that they are two classes."""
    for source in sources:
        values = set(mask_values(source, config).values or ())
        yield str(source.mask), values
        if len(values - {0}) > 1:
            return


def refuse_two_foreground_codes(
    labels: Set[object], sources: Iterable[Source], config: PatchesConfig
) -> None:
    """`labels` are those of the whole dataset. Masks are read again only if those are suspect."""
    codes = labels - {0}
    if len(codes) < 2 or not codes <= _FOREGROUND_CODES:
        return
    conflict = foreground_conflict(_named_values(sources, config))
    if conflict:
        raise RecordmillError(f"{as_text(conflict)} Nothing was written.")
