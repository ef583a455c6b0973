"""From four folders and a list of names to units of work."""

import glob
from dataclasses import dataclass

import numpy as np

from recordmill import storage
from recordmill.datasets.inputs import (
    Input,
    blaming,
    link_notes,
    map_inputs,
    quick_reject,
    some_of,
    stat_input,
)
from recordmill.datasets.layout import Destination, Series
from recordmill.datasets.plan import Forecast, Plan
from recordmill.datasets.text import read_text
from recordmill.datasets.units import Unit, series_units
from recordmill.errors import InputError, Reject
from recordmill.proteins.alignment import align, place
from recordmill.proteins.convert import as_reject, convert_protein
from recordmill.proteins.files import Folder, chain_ids, entry_key, read_names, read_sequence
from recordmill.proteins.labels import check_size
from recordmill.proteins.residues import with_three_letter_names
from recordmill.proteins.structure import import_gemmi, read_chain
from recordmill.schemas.manifest import Details, Row
from recordmill.schemas.proteins import KINDS, ProteinsConfig, record_bytes
from recordmill.tfrecord.gzip_blocks import deflate_block

# Costs are in cells of the contact matrix, at about half a microsecond each.
_COST_PER_RESIDUE = 150
_COST_PER_UNIT = 2_000_000
_COST_PER_WORKER = 2_000_000
_FORECAST_PROTEINS = 6
_FORECAST_RESIDUES = 500
_RESIDUES_PER_BOX = 10


@dataclass(frozen=True)
class Work:
    units: list[Unit]
    lengths: dict[str, int]
    """By name."""
    details: Details


def _cost(length: int) -> int:
    return length * (length + _COST_PER_RESIDUE)


def _is_unaffected(protein: Input, config: ProteinsConfig) -> bool:
    """Revision 1 was right for a regular chain that lies where its letters alone would put it."""
    fasta, *_, pdb = (file.path for file in protein.files)
    try:
        sequence = read_sequence(fasta, config)
        text = read_text(pdb, config.max_text_mb)
        chain = read_chain(text, pdb, chain_ids(protein.name))
    except InputError:
        return False
    is_regular = chain.is_regular and with_three_letter_names(text) is text
    return is_regular and np.array_equal(place(chain, sequence).residues, align(chain, sequence))


def _every_name(folders: list[Folder]) -> list[str]:
    """A name with any one file counts, so that a missing file is a reject and not a silent loss."""
    *per_chain, structures = (folder.names() for folder in folders)
    names = {key: name for each in reversed(per_chain) for key, name in each.items()}
    entries = set(map(entry_key, names))
    names = {key: name for key, name in structures.items() if key not in entries} | names
    return sorted(names.values())


def _destination(config: ProteinsConfig) -> Destination:
    gzip = config.compression == "gzip"
    suffix = ".tfrecord" + ".gz" * gzip
    series = Series(f"{config.prefix}_", suffix, config.shards, gzip, numbering="{shard}")
    globs = tuple(f"{glob.escape(config.prefix)}*.tfrecord{end}" for end in ("", ".gz"))
    folder = storage.join(config.output_dir, "records")
    return Destination(folder, config.prefix, (series,), globs, f"{config.prefix}_[0-9]*{suffix}")


def plan_proteins(config: ProteinsConfig) -> Plan[Work]:
    import_gemmi()
    folders = [Folder(config.folder(kind), kind) for kind in KINDS]
    names = read_names(config.names, config) if config.names else _every_name(folders)
    files = [stat_input(config.names)] if config.names else []
    lengths: dict[str, int] = {}

    def check(name: str) -> Input | Reject:
        try:
            spellings, found = zip(*(folder.find(name) for folder in folders), strict=True)
            files.extend(found)
            if reject := next(filter(None, map(quick_reject, found)), None):
                raise InputError(reject.path, reject.reason, reject.remedy)
            with blaming(found[0].path):
                length = lengths[spellings[0]] = len(read_sequence(found[0].path, config))
            check_size(found[0].path, length, 0, config)
        except InputError as error:
            return as_reject(some_of([name]), error)
        return Input(spellings[0], found)

    def cost(protein: Input) -> int:
        return _cost(lengths[protein.name])

    checked = map_inputs(check, names, is_remote=storage.is_url(folders[0].path))
    proteins = [each for each in checked if isinstance(each, Input)]
    rejects = [each for each in checked if isinstance(each, Reject)]
    if config.shards == "auto":
        # The longest first, so that dealing them out in turn is fair.
        proteins.sort(key=cost, reverse=True)
    total, shards = sum(map(cost, proteins)), 1 if config.shards == "auto" else config.shards
    units = list(series_units(0, proteins, shards, cost, min(_COST_PER_UNIT, total / 16)))
    details = Details(notes=[note for folder in folders for note in link_notes(folder.tree)])
    return Plan(
        _destination(config),
        files,
        len(names),
        rejects,
        Work(units, {each.name: lengths[each.name] for each in proteins}, details),
        total // _COST_PER_WORKER,
        splits={"": sorted(each.name for each in proteins)},
        revision=2,
        is_unaffected=lambda _: all(_is_unaffected(each, config) for each in proteins),
    )


def _usual_bytes(length: int) -> int:
    return record_bytes(length, length // _RESIDUES_PER_BOX)


def forecast_proteins(config: ProteinsConfig, plan: Plan[Work]) -> Forecast:
    """Scales a rule of thumb by the real size of a few records."""
    lengths = plan.work.lengths
    proteins = sorted(
        (each for unit in plan.work.units for each in unit.inputs),
        key=lambda each: lengths[each.name],
    )
    short = [each for each in proteins if lengths[each.name] <= _FORECAST_RESIDUES]
    real, usual, rejects = 1, 1, []
    for each in short[:: -(-len(short) // _FORECAST_PROTEINS) or 1]:
        try:
            payload = convert_protein(each, config)[0].encode()
        except InputError as error:
            rejects.append(as_reject(each.name, error))
            continue
        real += len(deflate_block(payload) if config.compression == "gzip" else payload)
        usual += _usual_bytes(lengths[each.name])
    rows: list[Row] = [
        {
            "protein": role,
            "name": each.name,
            "residues": lengths[each.name],
            "MB": _usual_bytes(lengths[each.name]) * real / usual / 1e6,
        }
        for role, each in (("median", proteins[len(proteins) // 2]), ("longest", proteins[-1]))
    ]
    size = sum(map(_usual_bytes, lengths.values())) * real // usual
    details = Details(tables={"records": rows}, notes=plan.work.details.notes)
    return Forecast(len(proteins) - len(rejects), size, 0, rejects, details)
