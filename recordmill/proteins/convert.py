"""One protein's files to one record."""

from collections.abc import Iterator

import numpy as np

from recordmill.datasets.inputs import Input, blaming
from recordmill.datasets.ledger import Remarks, Tally
from recordmill.datasets.parts import Batch
from recordmill.datasets.units import Unit
from recordmill.errors import InputError, Reject
from recordmill.proteins.files import chain_ids, read_matrix, read_sequence
from recordmill.proteins.labels import compute_labels
from recordmill.schemas.proteins import CHANNELS, Protein, ProteinsConfig
from recordmill.tfrecord.framing import frame_records


def as_reject(name: str, error: InputError) -> Reject:
    """Names the protein as well, since one structure file may serve several."""
    return Reject(error.reject.path, f"protein {name}: {error.reject.reason}", error.reject.remedy)


def convert_protein(protein: Input, config: ProteinsConfig) -> tuple[Protein, list[str]]:
    """Also returns the remarks that it earns."""
    fasta, ccmpred, ss3_path, pdb = (file.path for file in protein.files)
    with blaming(pdb, protein.files):
        length = len(sequence := read_sequence(fasta, config))
        ss3 = read_matrix(ss3_path, (length, 3), config)
        labels, remarks = compute_labels(pdb, sequence, chain_ids(protein.name), config)
        image = np.empty((length, length, CHANNELS))
        image[..., 0] = read_matrix(ccmpred, (length, length), config)
        image[..., 1:4], image[..., 4:] = ss3[:, None], ss3
    return Protein(protein.name, image, labels.boxes, labels.masks), remarks


def convert_unit(
    order: int, unit: Unit, config: ProteinsConfig
) -> Iterator[Batch | Reject | Tally]:
    """Holds one protein at a time."""
    converted, noted = 0, Remarks()
    for each in unit.inputs:
        try:
            protein, remarks = convert_protein(each, config)
        except InputError as error:
            yield as_reject(each.name, error)
            continue
        yield Batch(unit.series, unit.shard, frame_records([protein.encode()]))
        converted += 1
        for remark in remarks:
            noted.add(remark, each.name)
    yield Tally(converted, converted, remarks=noted)
