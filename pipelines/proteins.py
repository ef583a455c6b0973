"""Protein contact maps and structures to detection records."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.convert import one_by_one
from recordmill.engine.job import Job, each_input
from recordmill.engine.run import Run
from recordmill.jobs.proteins import convert, demo, pictures, plan
from recordmill.jobs.proteins.structure import import_gemmi
from recordmill.schemas.proteins import ProteinsConfig, decode_protein, protein_members

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    lengths: Results = pipeline | transforms.Inspect(run)
    tasks: Tasks[None] = lengths | transforms.MakePlan(run)
    results, chunks = tasks | transforms.Convert(run, one_by_one(convert.convert_protein))
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


JOB = Job(
    config=ProteinsConfig,
    revision=3,
    find=plan.find_proteins,
    load_on_worker=lambda _: import_gemmi(),
    inspect=each_input(plan.inspect_sequence),
    arrange=plan.arrange_proteins,
    steps=steps,
    review=plan.review_proteins,
    decode=decode_protein,
    members=protein_members,
    pictures=pictures.protein_sections,
    demo=demo.protein_commands,
)
