"""Whole slides to Slideflow's tile records."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.tiles import demo, locate, pictures, plan, review, slide_files
from recordmill.schemas.tiles import TilesConfig, region_value_names, tile_members


def steps(pipeline: Any, run: Run) -> None:
    shares = pipeline | transforms.PlanUnits(run, prepare=plan.keep_finished_slides)
    slides = shares | "Cut" >> transforms.ForEachUnit(run, slide_files.cut_and_merge, "Cutting")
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
