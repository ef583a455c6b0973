"""From four folders and a list of names to tasks of work."""

import glob
from collections.abc import Iterable, Sequence

from recordmill import storage
from recordmill.dataset.layout import Destination, Series
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.run import Run
from recordmill.engine.split_outputs import split_details
from recordmill.engine.task import Task, series_tasks
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.files import map_inputs, stat_input
from recordmill.formats.tfrecord.gzip_blocks import deflate_block
from recordmill.inputs.input import Input
from recordmill.inputs.listing import link_notes, quick_reject
from recordmill.inputs.samples import refuse_kept, with_samples
from recordmill.inputs.splits.kept import refuse_other_splits
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.proteins.clusters import with_clusters
from recordmill.jobs.proteins.convert import read_protein
from recordmill.jobs.proteins.files import Folder, every_name, paths_of, read_names
from recordmill.jobs.proteins.homologues import family_heads
from recordmill.jobs.proteins.labels import check_size
from recordmill.jobs.proteins.sequences import sequence_of, with_sequences
from recordmill.jobs.proteins.structure import import_gemmi
from recordmill.schemas.manifest import Details, Row
from recordmill.schemas.proteins import FEATURES, Protein, ProteinsConfig, record_bytes
from recordmill.storage import FileInfo

# Costs are in cells of the contact matrix, at about half a microsecond each.
_COST_PER_RESIDUE = 150
_COST_PER_TASK = 2_000_000
_BYTES_PER_WORKER = 24 << 20
_SAMPLED_PROTEINS = 6
_MOST_SAMPLED_RESIDUES = 500
_RESIDUES_PER_BOX = 10
_WITHOUT_SS3 = "No secondary structure was read, so channels 1 to 6 of each image are 0."
_UNCLUSTERED = (
    "Without --clusters, close homologues count as identical content, and remote ones are not "
    "looked for."
)


def _cost(length: int) -> int:
    return length * (length + _COST_PER_RESIDUE)


def _destination(config: ProteinsConfig, splits: Iterable[str] = ()) -> Destination:
    gzip, prefix = config.compression == "gzip", config.prefix
    suffix = ".tfrecord" + (".gz" if gzip else "")
    stems = [f"{split}-{prefix}_" for split in splits] or [f"{prefix}_"]
    series = tuple(Series(stem, suffix, config.shards, gzip, numbering="{shard}") for stem in stems)
    starts = ["", *(f"{split}-" for split in (config.shares if config.is_split else ()))]
    globs = tuple(
        f"{start}{glob.escape(prefix)}*.tfrecord{end}" for start in starts for end in ("", ".gz")
    )
    pattern = ", ".join(f"{stem}[0-9]*{suffix}" for stem in stems)
    return Destination(storage.join(config.output_dir, "records"), prefix, series, globs, pattern)


def _listed(config: ProteinsConfig, result: Result) -> tuple[list[Input], list[FileInfo], int]:
    folders = [Folder(kind, config) for kind in config.kinds]
    names = read_names(config.names, config) if config.names else every_name(folders)
    result.notes += [note for folder in folders for note in link_notes(folder.tree)]
    files, proteins = list[FileInfo](), []
    for number, name in enumerate(names):
        with result.attempt(Input(name, place=name, about=f"protein {name}: ")):
            spellings, found = zip(*(folder.find(name) for folder in folders), strict=True)
            files += found
            reject = next(filter(None, map(quick_reject, found)), None)
            if reject:
                raise InputError.of(reject)
            about = f"protein {spellings[0]}: "
            proteins.append(Input(spellings[0], found, number, place=found[-1].path, about=about))
    return proteins, files, len(names)


def _usable_sequence(protein: Input, config: ProteinsConfig) -> str:
    """Returns nothing for one that the inspection will reject."""
    sequence = ""
    with Result().attempt(protein):
        sequence = sequence_of(protein, config)[0]
    return sequence if len(sequence) <= config.max_residues else ""


def _split(
    proteins: list[Input], config: ProteinsConfig, parent: Parent, result: Result
) -> list[Input]:
    """One sequence is in one split. So is a family, unless the user gives groups or splits."""
    sequences = dict[str, str]()
    if config.duplicates != "ignore":
        is_remote = any(storage.is_url(each.path) for each in proteins)
        found = map_inputs(
            lambda each: _usable_sequence(each, config), proteins, is_remote=is_remote
        )
        sequences = dict(zip((each.name for each in proteins), found, strict=True))
    is_steered = config.is_grouped or config.split_by or config.split_column
    heads = {} if is_steered else family_heads(list(sequences.values()))
    if heads:
        result.notes.append(_UNCLUSTERED)

    def content_of(protein: Input) -> str:
        return heads.get(sequences[protein.name], sequences[protein.name])

    has_homologues = any(sequence != head for sequence, head in heads.items())
    try:
        return split_inputs(proteins, config, parent, result, "proteins", content_of=content_of)
    except RecordmillError as error:
        if error.code in ("split_conflict", "one_split") and has_homologues:
            raise RecordmillError(f"{error} {_UNCLUSTERED}", code=error.code) from error
        raise


def find_proteins(config: ProteinsConfig) -> Plan[ProteinsConfig]:
    import_gemmi()
    refuse_kept(config, [*FEATURES, *Protein._fields])
    result = Result()
    proteins, files, count = _listed(config, result)
    shared = config.names, config.fasta, config.samples, config.clusters
    files += map(stat_input, filter(None, shared))
    result.notes += [_WITHOUT_SS3] if not config.ss3 else []
    if config.fasta:
        proteins = with_sequences(proteins, config, result)
    classes = list[str]()
    parent = Parent(_destination(config))
    refuse_other_splits(parent, config)
    if proteins and (config.samples or config.is_split):
        proteins, classes, _ = with_samples(proteins, "", config, parent, result)
        if config.clusters:
            proteins = with_clusters(proteins, config, result)
        if config.is_split:
            proteins = _split(proteins, config, parent, result)
            count = len(proteins) + len(result.rejects)
    destination = _destination(config, dict.fromkeys(filter(None, (e.split for e in proteins))))
    workers = sum(each.size for each in proteins) // _BYTES_PER_WORKER
    return Plan(
        config, destination, files, proteins, count, result, workers=workers, classes=classes
    )


def inspect_sequence(protein: Input, config: ProteinsConfig) -> int:
    """Returns its length."""
    length = len(sequence_of(protein, config)[0])
    check_size(paths_of(protein, config).get("fasta", protein.path), length, 0, config)
    return length


def _split_details(plan: Plan[ProteinsConfig], proteins: Sequence[Input]) -> Details:
    return split_details(plan, proteins, "proteins") if plan.config.is_split else Details()


def review_proteins(plan: Plan[ProteinsConfig], _: Run, total: Result) -> None:
    details = _split_details(plan, [each for each in plan.inputs if each.name in total.entries])
    total.tables |= details.tables
    total.notes += details.notes


def arrange_proteins(plan: Plan[ProteinsConfig], lengths: Stats) -> None:
    plan.check_rejects()

    def cost(protein: Input) -> int:
        return _cost(lengths[protein.number])

    # A rejected one stays among the inputs of a split, so that the catalogue keeps its place.
    proteins = [each for each in plan.inputs if each.number in lengths]
    if not plan.config.is_split:
        plan.inputs = proteins
        if plan.destination.series[0].shards == "auto":
            # The longest first, so that no worker ends on one while the others idle.
            proteins.sort(key=cost, reverse=True)
    budget, tasks = min(_COST_PER_TASK, sum(map(cost, proteins)) / 16), list[Task]()
    for number, series in enumerate(plan.destination.series):
        members = [each for each in proteins if each.split in ("", series.split)]
        tasks += series_tasks(number, members, len(members), series.file_count or 1, cost, budget)
    plan.tasks = tasks
    details = _split_details(plan, proteins)
    plan.estimate = _estimate_output(sorted(proteins, key=cost), lengths, details, plan.config)


def _usual_bytes(length: int) -> int:
    return record_bytes(length, length // _RESIDUES_PER_BOX)


def _estimate_output(
    proteins: list[Input], lengths: Stats, splits: Details, config: ProteinsConfig
) -> Estimate:
    """Scales a rule of thumb by the real size of a few records. The shortest come first."""
    short = [each for each in proteins if lengths[each.number] <= _MOST_SAMPLED_RESIDUES]
    real, usual, sample = 1, 1, Result()
    for each in short[:: -(-len(short) // _SAMPLED_PROTEINS) or 1]:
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
    details = Details(tables={"records": rows} | splits.tables, notes=splits.notes)
    return Estimate(len(proteins) - len(sample.rejects), size, 0, sample.rejects, details)
