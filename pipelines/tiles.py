"""Whole slides to Slideflow's tile records."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.tiles.demo import slide_commands
from recordmill.jobs.tiles.locate import decode_tile
from recordmill.jobs.tiles.pictures import tile_sections
from recordmill.jobs.tiles.plan import REVISION, arrange_slides, find_uncut, forecast_tiles
from recordmill.jobs.tiles.publishing import cut_and_publish, review_slides
from recordmill.schemas.tiles import TilesConfig


def steps(pipeline: Any, run: Run) -> None:
    shares = pipeline | transforms.PlanUnits(run)
    published = shares | "Cut" >> transforms.ForEachUnit(run, cut_and_publish, "Cutting")
    published | transforms.Commit(run)


JOB = Job(
    config=TilesConfig,
    revision=REVISION,
    find=find_uncut,
    arrange=arrange_slides,
    forecast=forecast_tiles,
    steps=steps,
    review=review_slides,
    decode=decode_tile,
    pictures=tile_sections,
    demo=slide_commands,
)
