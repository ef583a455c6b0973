"""Partition volumes to balanced, shuffled FFN training coordinates."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.coordinates import census, demo, earlier_jobs, outputs, pictures, plan, shuffle
from recordmill.schemas.coordinates import CoordinatesConfig, coordinate_members, decode_coordinate


def _writer(run: Run) -> Any:
    config = run.get("found.brief").config
    if not config.validation_output:
        return transforms.WriteRecords(run, shuffle.frame_bucket)
    # It imports Beam, which a run that is up to date does without.
    from recordmill.transforms.series import WriteEachSeries

    series = outputs.series_of(config)
    return WriteEachSeries(run, shuffle.frame_bucket, series, shuffle.series_of_bucket)


def steps(pipeline: Any, run: Run) -> None:
    (
        pipeline
        | transforms.PlanUnits(run, "Counting", "voxels")
        | "Shuffle" >> transforms.Regroup(run, shuffle.deal_selection, "Shuffling")
        | _writer(run)
        | transforms.Commit(run)
    )


JOB = Job(
    config=CoordinatesConfig,
    revision=3,
    first=earlier_jobs.earlier_configs,
    find=plan.find_volumes,
    inspections=census.list_blocks,
    inspect=census.count_block,
    arrange=plan.arrange_selections,
    steps=steps,
    review=outputs.prepare_commit,
    decode=decode_coordinate,
    members=coordinate_members,
    pictures=pictures.coordinate_sections,
    demo=demo.coordinate_commands,
)
