"""Protein contact maps and structures to detection records."""

from typing import Any

from recordmill import transforms
from recordmill.engine.converting import one_by_one
from recordmill.engine.job import Job, each_input
from recordmill.engine.run import Run
from recordmill.jobs.proteins.convert import convert_protein
from recordmill.jobs.proteins.demo import protein_commands
from recordmill.jobs.proteins.pictures import protein_sections
from recordmill.jobs.proteins.plan import (
    arrange_proteins,
    find_proteins,
    is_unaffected,
    sequence_length,
)
from recordmill.schemas.proteins import ProteinsConfig, decode_protein


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run)
    units | transforms.WriteRecords(run, one_by_one(convert_protein)) | transforms.Commit(run)


JOB = Job(
    config=ProteinsConfig,
    revision=2,
    find=find_proteins,
    inspect=each_input(sequence_length),
    arrange=arrange_proteins,
    steps=steps,
    decode=decode_protein,
    pictures=protein_sections,
    demo=protein_commands,
    is_unaffected=is_unaffected,
)
