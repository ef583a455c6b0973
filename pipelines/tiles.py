"""Whole slides to Slideflow's tile records."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.tiles import cutting, demo, locate, pictures, plan, review, slide_files
from recordmill.schemas.tiles import TilesConfig, region_value_names, tile_members

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    parts: Tasks[cutting.SlidePart] = pipeline | transforms.MakePlan(run)
    cut: Results = parts | transforms.SortRecords(run, cutting.cut_part, "Cutting")
    slides: Tasks[slide_files.CutParts] = cut | transforms.Distribute(
        run, slide_files.slides_to_write
    )
    written: Results = slides | "Write" >> transforms.ForEachTask(
        run, slide_files.write_slide, count_metrics=slide_files.written_counts
    )
    (cut, written) | transforms.Commit(run)


JOB = Job(
    config=TilesConfig,
    revision=plan.REVISION,
    find=plan.plan_slides,
    load_on_worker=lambda found: plan.import_libraries(found.config),
    estimate=plan.estimate_tiles,
    keep_files=plan.keep_finished_slides,
    tasks_place_records=False,
    steps=steps,
    review=review.review_slides,
    decode=locate.decode_tile,
    value_names=region_value_names,
    members=tile_members,
    pictures=pictures.tile_sections,
    demo=demo.slide_commands,
)
