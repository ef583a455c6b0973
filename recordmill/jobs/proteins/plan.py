"""From four folders and a list of names to units of work."""

import glob

import numpy as np

from recordmill.engine.books import Tally
from recordmill.engine.entries import Entry
from recordmill.engine.inputs import link_notes, quick_reject
from recordmill.engine.job import Findings
from recordmill.engine.layout import Destination, Series
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.units import Input, series_units
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.files import stat_input
from recordmill.formats.text import read_text
from recordmill.formats.tfrecord.gzip_blocks import deflate_block
from recordmill.jobs.proteins.alignment import align, place
from recordmill.jobs.proteins.convert import read_protein
from recordmill.jobs.proteins.files import Folder, chain_ids, entry_key, read_names, read_sequence
from recordmill.jobs.proteins.labels import check_size
from recordmill.jobs.proteins.residues import with_three_letter_names
from recordmill.jobs.proteins.structure import import_gemmi, read_chain
from recordmill.schemas.manifest import Details, Manifest, Row
from recordmill.schemas.proteins import KINDS, ProteinsConfig, record_bytes

# Costs are in cells of the contact matrix, at about half a microsecond each.
_COST_PER_RESIDUE = 150
_COST_PER_UNIT = 2_000_000
_BYTES_PER_WORKER = 24 << 20
_FORECAST_PROTEINS = 6
_FORECAST_RESIDUES = 500
_RESIDUES_PER_BOX = 10


def _cost(length: int) -> int:
    return length * (length + _COST_PER_RESIDUE)


def is_unaffected(plan: Plan[ProteinsConfig], _: Manifest) -> bool:
    """Revision 1 was right for a regular chain that lies where its letters alone would put it."""

    def is_plain(protein: Input) -> bool:
        sequence = read_sequence(protein.files[0].path, plan.config)
        text = read_text(protein.path, plan.config.max_text_mb)
        chain = read_chain(text, protein.path, chain_ids(protein.name))
        is_regular = chain.is_regular and with_three_letter_names(text) is text
        return is_regular and np.array_equal(
            place(chain, sequence).residues, align(chain, sequence)
        )

    try:
        return all(map(is_plain, plan.inputs))
    except InputError:
        return False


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


def find_proteins(config: ProteinsConfig) -> Plan[ProteinsConfig]:
    import_gemmi()
    folders = [Folder(config.folder(kind), kind) for kind in KINDS]
    names = read_names(config.names, config) if config.names else _every_name(folders)
    files, proteins = [stat_input(config.names)] if config.names else [], []
    tally = Tally(notes=[note for folder in folders for note in link_notes(folder.tree)])
    for number, name in enumerate(names):
        with tally.attempt(Input(name, place=name, about=f"protein {name}: ")):
            spellings, found = zip(*(folder.find(name) for folder in folders), strict=True)
            files += found
            if reject := next(filter(None, map(quick_reject, found)), None):
                raise InputError(reject.path, reject.reason, reject.remedy)
            about = f"protein {spellings[0]}: "
            proteins.append(Input(spellings[0], found, number, place=found[-1].path, about=about))
    workers = sum(each.size for each in proteins) // _BYTES_PER_WORKER
    return Plan(config, _destination(config), files, proteins, len(names), tally, workers=workers)


def sequence_length(protein: Input, config: ProteinsConfig) -> int:
    length = len(read_sequence(protein.files[0].path, config))
    check_size(protein.files[0].path, length, 0, config)
    return length


def arrange_proteins(plan: Plan[ProteinsConfig], lengths: Findings) -> None:
    plan.check_rejects()

    def cost(protein: Input) -> int:
        return _cost(lengths[protein.number])

    proteins = plan.inputs = [each for each in plan.inputs if each.number in lengths]
    shards = plan.destination.series[0].file_count
    if not shards:
        # The longest first, so that dealing them out in turn is fair.
        proteins.sort(key=cost, reverse=True)
    budget = min(_COST_PER_UNIT, sum(map(cost, proteins)) / 16)
    plan.units = series_units(0, proteins, shards or 1, cost, budget)
    plan.forecast = _forecast(sorted(proteins, key=cost), lengths, plan.config)


def _usual_bytes(length: int) -> int:
    return record_bytes(length, length // _RESIDUES_PER_BOX)


def _forecast(proteins: list[Input], lengths: Findings, config: ProteinsConfig) -> Forecast:
    """Scales a rule of thumb by the real size of a few records. The shortest come first."""
    short = [each for each in proteins if lengths[each.number] <= _FORECAST_RESIDUES]
    real, usual, sample = 1, 1, Tally()
    for each in short[:: -(-len(short) // _FORECAST_PROTEINS) or 1]:
        with sample.attempt(each):
            payload = read_protein(each, config, Entry()).encode()
            real += len(deflate_block(payload) if config.compression == "gzip" else payload)
            usual += _usual_bytes(lengths[each.number])
    rows: list[Row] = [
        {
            "protein": role,
            "name": each.name,
            "residues": lengths[each.number],
            "MB": _usual_bytes(lengths[each.number]) * real / usual / 1e6,
        }
        for role, each in (("median", proteins[len(proteins) // 2]), ("longest", proteins[-1]))
    ]
    size = sum(map(_usual_bytes, lengths.values())) * real // usual
    details = Details(tables={"records": rows})
    return Forecast(len(proteins) - len(sample.rejects), size, 0, sample.rejects, details)
