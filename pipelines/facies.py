"""Facies models to GANSim's training and test sets."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.facies import convert, demo, plan
from recordmill.jobs.pyramids.pictures import pyramid_sections
from recordmill.schemas.facies import SETS, FaciesConfig
from recordmill.schemas.pyramids import decode_level, largest_levels, level_members

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    tasks: Tasks[list[int] | None] = pipeline | transforms.MakePlan(run)
    results, chunks = tasks | transforms.Convert(run, convert.convert_models)
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


JOB = Job(
    config=FaciesConfig,
    revision=2,
    find=plan.find_models,
    arrange=plan.arrange_models,
    prepare=plan.copy_stacks,
    steps=steps,
    review=convert.write_labels,
    decode=decode_level,
    members=level_members,
    main_files=largest_levels,
    pictures=pyramid_sections,
    demo=demo.facies_commands,
    split_names=dict(zip(SETS, ("train", "test"), strict=True)),
    derived_inputs=plan.flipped_copies,
    copies_records=False,
)
