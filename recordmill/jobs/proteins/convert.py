"""One protein's files to one record."""

import numpy as np

from recordmill.engine.entries import Entry
from recordmill.engine.plan import Plan
from recordmill.engine.units import Input
from recordmill.jobs.proteins.files import chain_ids, read_matrix, read_sequence
from recordmill.jobs.proteins.labels import compute_labels
from recordmill.schemas.proteins import CHANNELS, Protein, ProteinsConfig


def read_protein(protein: Input, config: ProteinsConfig, entry: Entry) -> Protein:
    fasta, ccmpred, ss3_path, pdb = (file.path for file in protein.files)
    length = len(sequence := read_sequence(fasta, config))
    ss3 = read_matrix(ss3_path, (length, 3), config)
    labels, remarks = compute_labels(pdb, sequence, chain_ids(protein.name), config)
    image = np.empty((length, length, CHANNELS))
    image[..., 0] = read_matrix(ccmpred, (length, length), config)
    image[..., 1:4], image[..., 4:] = ss3[:, None], ss3
    for remark in remarks:
        entry.remark(remark, protein.name)
    return Protein(protein.name, image, labels.boxes, labels.masks)


def convert_protein(protein: Input, plan: Plan[ProteinsConfig], entry: Entry) -> list[bytes]:
    return [read_protein(protein, plan.config, entry).encode()]
