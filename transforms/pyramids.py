"""The steps that the pyramids and facies jobs add to the common ones."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.datasets.ledger import StagedFile, Tally
from recordmill.datasets.run import Run
from recordmill.pyramids.convert import Darkness, Kept, darkness_notes
from recordmill.pyramids.labels import stage_labels
from recordmill.schemas.manifest import Details
from recordmill.transforms.base import Collection, Transform
from recordmill.transforms.gather import Gather


@dataclass
class WriteLabels(Transform):
    """The writer's reports in; the entries for the commit out.

    For each file name in `labels`, it stages the rows of the inputs that were really written.
    """

    labels: dict[str, NDArray[Any]]
    run: Run

    def expand(self, reports: Collection) -> Collection:
        run, paths = self.run, {name: self.run.new_scratch_path() for name in self.labels}
        for name, path in paths.items():
            with storage.create(path) as file:
                np.save(buffer := io.BytesIO(), self.labels[name])
                file.write(buffer.getbuffer())

        def write(name: str, kept: Iterable[Kept]) -> StagedFile:
            rows = [
                number
                for each in sorted(kept, key=lambda each: each.order)
                for number in each.numbers
            ]
            return stage_labels(
                name, np.load(io.BytesIO(storage.read_bytes(paths[name])))[rows], run
            )

        kept = reports | "Kept" >> beam.FlatMap(
            lambda each: (
                [(each.labels_name, each)]
                if isinstance(each, Kept) and each.labels_name in paths
                else []
            )
        )
        files = kept | beam.GroupByKey() | "Write" >> beam.MapTuple(write)
        others = reports | "Others" >> beam.Filter(
            lambda each: not isinstance(each, Kept | Darkness)
        )
        notes = (
            reports
            | "Darkness" >> beam.Filter(lambda each: isinstance(each, Darkness))
            | Gather()
            | "Note"
            >> beam.Map(lambda units: Tally(details=Details(notes=darkness_notes(list(units)))))
        )
        return (files, others, notes) | beam.Flatten()
