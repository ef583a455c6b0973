"""The slides as a cohort: what the table says of each, and their splits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recordmill.dataset.layout import Destination
from recordmill.dataset.parent import Parent
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import split_details
from recordmill.errors import RecordmillError, Reject
from recordmill.formats.slide import MOST_MPP, SUFFIXES
from recordmill.inputs.input import Input
from recordmill.inputs.samples import Samples, refuse_kept, with_samples
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.tiles.finding import common_folder, find_slides, with_regions
from recordmill.schemas.manifest import Details
from recordmill.schemas.tiles import ROI_LABEL, Tile, TilesConfig


class Cohort(NamedTuple):
    found: list[Input]
    """Rejected ones too."""
    slides: list[Input]
    classes: Sequence[str] = ()


def destination_of(folder: str) -> Destination:
    """It claims no names, since a Slideflow project keeps its own slides' files there too."""
    return Destination(folder, TilesConfig.job, (), (), "*.tfrecords")


def _with_scales(
    slides: Sequence[Input], samples: Samples, column: str, result: Result
) -> Iterator[Input]:
    cells = samples.cells(column)
    for slide in slides:
        cell = cells[slide.name]
        if not cell:
            yield slide
        elif 0 < (mpp := samples.table.as_number(cell) or 0) < MOST_MPP:
            yield slide._replace(row={"mpp": mpp})
        else:
            line = samples.lines[slide.name].number
            reason = f"its {column} on line {line:,} of {samples.table.path} is '{cell}'."
            remedy = "Give microns per pixel as a plain number, such as 0.25, or empty the cell."
            result.reject(slide.name, Reject(slide.path, reason, remedy))


def find_cohort(config: TilesConfig, result: Result) -> Cohort:
    refuse_kept(config, [*Tile._fields, *[ROI_LABEL] * config.roi_label])
    found = find_slides(config, result)
    if not found:
        raise RecordmillError(
            f"There is no slide to cut. Slides end in {', '.join(SUFFIXES)} or .dcm.",
            result.rejects,
        )
    slides = with_regions(found, config, result) if config.uses_regions else list(found)
    if not (slides and (config.samples or config.is_split)):
        return Cohort(found, slides)
    parent, folder = Parent(destination_of(config.output_dir)), common_folder(config.slides)
    slides, classes, samples = with_samples(slides, folder, config, parent, result)
    if samples and config.mpp_column:
        slides = list(_with_scales(slides, samples, config.mpp_column, result))
    if not config.is_split:
        return Cohort(found, slides, classes)
    # Without their files of regions, in which two copies of a slide may differ.
    own_files = {slide.name: slide.files for slide in found}
    usable = {slide.name for slide in slides}
    slides = split_inputs(
        slides,
        config,
        parent,
        result,
        "slides",
        path_of=lambda slide: slide.path.removeprefix(folder),
        content_of=lambda slide: own_files[slide.name],
    )
    slides.sort(key=lambda slide: slide.path)
    dropped = usable.difference(result.rejected, (slide.name for slide in slides))
    return Cohort([slide for slide in found if slide.name not in dropped], slides, classes)


def cohort_details(plan: Plan[TilesConfig]) -> Details:
    """Returns the slides and classes of each split."""
    if not plan.config.is_split:
        return Details()
    rejected = set(plan.result.rejected)
    slides = [slide for slide in plan.inputs if slide.name not in rejected]
    return split_details(plan, slides, "slides")
