"""Whole slides to Slideflow's tile records."""

from typing import Any

from recordmill import transforms
from recordmill.engine.books import Tally
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.errors import Reject
from recordmill.jobs.tiles import demo, locate, pictures, plan, review, slide_files
from recordmill.schemas.tiles import TilesConfig, region_value_names, tile_members


def _cut_and_count(unit: Unit, run: Run, tally: Tally) -> None:
    # Here, since listing the slides must not import Beam.
    from recordmill.transforms.base import count

    slide_files.cut_and_merge(unit, run, tally)
    for result in tally.findings.values():
        if isinstance(result, slide_files.CutSlide):
            count(inputs=1, records=result.tiles.file.records, bytes=result.tiles.file.bytes)
        elif isinstance(result, Reject):
            count(rejects=1)


def steps(pipeline: Any, run: Run) -> None:
    shares = pipeline | transforms.PlanUnits(run, prepare=plan.keep_finished_slides)
    slides = shares | "Cut" >> transforms.ForEachUnit(run, _cut_and_count, "Cutting")
    slides | transforms.Commit(run)


JOB = Job(
    config=TilesConfig,
    revision=plan.REVISION,
    find=plan.plan_slides,
    load_on_worker=lambda found: plan.import_libraries(found.config),
    arrange=plan.arrange_slides,
    forecast=plan.forecast_tiles,
    steps=steps,
    review=review.review_slides,
    decode=locate.decode_tile,
    value_names=region_value_names,
    members=tile_members,
    pictures=pictures.tile_sections,
    demo=demo.slide_commands,
)
