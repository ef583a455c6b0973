"""Whole slides to Slideflow's tile records."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.tiles import demo, locate, pictures, plan, publishing
from recordmill.schemas.tiles import TilesConfig, region_value_names, tile_members


def steps(pipeline: Any, run: Run) -> None:
    shares = pipeline | transforms.PlanUnits(run)
    published = shares | "Cut" >> transforms.ForEachUnit(run, publishing.cut_and_publish, "Cutting")
    published | transforms.Commit(run)


JOB = Job(
    config=TilesConfig,
    revision=plan.REVISION,
    find=plan.find_uncut,
    load_on_worker=lambda found: plan.import_libraries(found.config),
    arrange=plan.arrange_slides,
    forecast=plan.forecast_tiles,
    steps=steps,
    review=publishing.review_slides,
    decode=locate.decode_tile,
    value_names=region_value_names,
    members=tile_members,
    pictures=pictures.tile_sections,
    demo=demo.slide_commands,
)
