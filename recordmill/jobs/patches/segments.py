"""One table of classes for masks that name their segments, whatever their numbers in each file."""

from collections.abc import Sequence

from recordmill.errors import InputError, UsageError, some_of
from recordmill.formats.arrays.segments import segment_key
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.pairs import MOST_CLASS_ID
from recordmill.schemas.patches import PatchesConfig

_NAMED_FORMATS = "as DICOM-SEG, RTSTRUCT and Slicer's .seg.nrrd do"


def segment_table(
    sources: Sequence[Source], kept: Sequence[str], config: PatchesConfig
) -> tuple[str, ...]:
    """Returns the names of the class ids from 1. A class keeps its id, and new ones follow."""
    found: dict[str, str] = {}
    for source in sources:
        for name in source.segment_names:
            found.setdefault(segment_key(name), name)
    if not found:
        if config.segments or config.overlaps:
            flag = "segments" if config.segments else "overlaps"
            raise UsageError(f"--{flag} needs masks that name their segments, {_NAMED_FORMATS}.")
        return ()
    if config.class_ids:
        raise UsageError("These masks name their segments. Use --segments, and not --class_ids.")
    known = found.keys() | set(map(segment_key, kept))
    unknown = [name for name in config.segments if segment_key(name) not in known]
    if unknown:
        held = some_of(sorted(found.values()), 40)
        raise UsageError(f"--segments: no mask has a segment '{unknown[0]}'. They have {held}.")
    if config.segments:
        return config.segments
    if config.class_names:
        last = min(max(map(int, config.class_names)), MOST_CLASS_ID)
        return tuple(config.class_names.get(str(number), "") for number in range(1, last + 1))
    new = sorted(found.keys() - set(map(segment_key, kept)))
    return (*kept, *(found[key] for key in new))


def check_segments(source: Source, table: Sequence[str], config: PatchesConfig) -> None:
    if not table:
        return
    are_ids_given = config.segments or config.class_names
    if not source.mask_names_segments and (config.overlaps == "channels" or not are_ids_given):
        reason = "it has numbers for its classes, where other masks have named segments."
        remedy = "Save all masks in one way, or say which name each number has, with --segments."
        raise InputError(str(source.mask), reason, remedy)
    known = set(map(segment_key, table))
    unknown = [name for name in source.segment_names if segment_key(name) not in known]
    if unknown and not config.segments:
        reason = f"its segment '{unknown[0]}' is not among --class_names."
        raise InputError(str(source.mask), reason, "Add it, or choose some with --segments.")
