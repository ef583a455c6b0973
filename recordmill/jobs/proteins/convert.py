"""One protein's files to one record."""

import numpy as np

from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry
from recordmill.inputs.input import Input
from recordmill.jobs.proteins.contact_maps import read_contact_map
from recordmill.jobs.proteins.files import paths_of
from recordmill.jobs.proteins.labels import compute_labels
from recordmill.jobs.proteins.sequences import chain_of, sequence_of
from recordmill.jobs.proteins.ss3 import read_ss3
from recordmill.schemas.proteins import CHANNELS, Protein, ProteinsConfig


def read_protein(protein: Input, config: ProteinsConfig, entry: Entry) -> Protein:
    paths, chain = paths_of(protein, config), chain_of(protein, config)
    sequence, warnings = sequence_of(protein, config, chain)
    ss3 = read_ss3(paths["ss3"], sequence, config) if config.ss3 else np.zeros((len(sequence), 3))
    labels, doubts = compute_labels(protein.path, sequence, chain, config)
    image = np.empty((len(sequence), len(sequence), CHANNELS))
    image[..., 0] = read_contact_map(paths["ccmpred"], sequence, config)
    image[..., 1:4], image[..., 4:] = ss3[:, None], ss3
    for warning in (*warnings, *doubts):
        entry.warn(warning, protein.name)
    return Protein(protein.name, image, labels.boxes, labels.masks)


def convert_protein(protein: Input, plan: Plan[ProteinsConfig], entry: Entry) -> list[bytes]:
    return [read_protein(protein, plan.config, entry).encode()]
