"""From files to tasks of work, and from the results to the manifest."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.layout import named_destination
from recordmill.dataset.outputs import owners_of, read_output
from recordmill.dataset.place import protect_inputs
from recordmill.dataset.versions import digest_of
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.shuffle import held_bytes
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, some_of
from recordmill.formats.files import stat_input
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.gzip_blocks import deflate_block
from recordmill.inputs.input import Input
from recordmill.inputs.splits.filled import require_splits
from recordmill.jobs.repack import refusals
from recordmill.jobs.repack.choosing import Choices, Totals
from recordmill.jobs.repack.counting import BYTES_PER_FILE, RecordRange, settle_counts
from recordmill.jobs.repack.earlier_splits import (
    encode_placement,
    last_placement,
    memo_of,
    refuse_other_splits,
)
from recordmill.jobs.repack.groups import Division, divide
from recordmill.jobs.repack.keeping import destination_for, kept_splits, series_order
from recordmill.jobs.repack.sources import Sources, find_sources
from recordmill.reading.conflicts import merged_mask_mapping, refuse_conflicts
from recordmill.reading.contents import Contents, RecordFile
from recordmill.reading.described import described_features
from recordmill.reading.listed_files import UNCHECKED, find_usable, refuse_broken
from recordmill.reading.paths import Found, shard_problems
from recordmill.reading.stored import StoredFile
from recordmill.schemas.manifest import Details, Row
from recordmill.schemas.reading import NamesAKey
from recordmill.schemas.repack import NO_KEY, RepackConfig
from recordmill.storage import FileInfo

_BYTES_PER_WORKER = 100 << 20
_SAMPLED_RANGES = 8


class _Listing(NamedTuple):
    """What `find_files` hands on. The files' owners are the versions that were current then."""

    files: list[RecordFile]
    kept_splits: list[str]


def _pinned(files: list[FileInfo], config: RepackConfig) -> Contents:
    """Our datasets are read from their stored shards, which no update of theirs touches."""
    owners = owners_of(each.path for each in files)
    stored = [
        StoredFile.of(each, owners.get(each.path), check_manifest=True)
        if config.check_manifest
        else StoredFile.plain(each)
        for each in files
    ]
    return Contents.of_stored(some_of(config.paths), stored, owners, config)


def _shard_of(file: StoredFile) -> FileInfo:
    return stat_input(file.source) if file.is_in_a_store else file.named


def _sources(contents: Contents, config: RepackConfig) -> Sources | None:
    if config.key == NO_KEY:
        return Sources()
    if config.key:
        return Sources(key=config.key, key_pattern=config.key_pattern)
    return find_sources(contents)


def _naming(contents: Contents, config: RepackConfig) -> NamesAKey:
    """Returns the feature by which new splits keep records together."""
    if not config.splits:
        return NamesAKey()
    sources = _sources(contents, config)
    if sources is None:
        raise RecordmillError(
            f"{contents.name}: some records come from one input or group, and no feature is known "
            "to say which, so new splits could part them. Name one with --key, or give "
            f"--train_size to the job that made them. --key {NO_KEY} splits record by record."
        )
    return sources.naming


def _check(contents: Contents, found: Found, rejected: list[str], config: RepackConfig) -> None:
    if not config.check_manifest:
        return
    paths = [file.path for file in contents.files if not file.owner]
    unlisted = set(rejected) - owners_of(rejected).keys()
    refuse_broken(list(shard_problems([*paths, *sorted(unlisted)], found)), UNCHECKED)
    refuse_conflicts(contents, with_tables=True)
    refusals.refuse_other_tfds_labels(contents)
    refusals.refuse_a_bent_test_set(contents, config)
    refusals.refuse_to_part_from_labels(contents, config)


def find_files(config: RepackConfig) -> Plan[RepackConfig]:
    place = named_destination(config, config.is_gzip)
    found, rejects = find_usable(config.paths, config, "repacks")
    # The output may lie within a folder that is to be repacked.
    last = read_output(place.folder, place.name)
    ours = last.paths - found.named
    files = [each for each in found.files if each.path not in ours] or found.files
    result = Result(
        rejects=rejects, rejected=[each.path for each in rejects], notes=found.warnings()
    )
    once = list(dict.fromkeys(files))
    if len(once) < len(files):
        result.notes.append("Files that were named more than once are read once.")
    if not once:
        raise RecordmillError("There is nothing to repack.", rejects)
    contents = _pinned(once, config)
    _check(contents, found, result.rejected, config)
    folders = {storage.split(each.path)[0] for each in once}
    if found.sweeps(place.path("x")) or place.folder in folders:
        result.notes.append(
            "The output lies among its inputs, so a trainer that reads that whole folder finds "
            "each record twice."
        )
    splits = kept_splits(contents, config)
    kept = series_order(splits)
    naming = _naming(contents, config)
    refuse_other_splits(place, naming, config)
    stored = [_shard_of(each.stored) for each in contents.files]
    # The records of a split then have numbers in a row.
    ordered = sorted(zip(once, stored, splits, strict=True), key=lambda each: kept.index(each[2]))
    inputs = [
        Input(file.path, (shard,), number, split, place=file.path)
        for number, (file, shard, split) in enumerate(ordered)
    ]
    destination = destination_for(config, kept)
    # The engine sees only the shards, which in a bucket are other files than these.
    protect_inputs(destination, once)
    plan = Plan(config, destination, stored, inputs, len(once) + len(rejects), result)
    is_slow = config.is_gzip or config.chooses or any(each.path.endswith(".gz") for each in once)
    plan.workers = sum(each.size for each in once) * (4 if is_slow else 1) // _BYTES_PER_WORKER
    plan.shared_files = stored
    # A shard may have been given another name or split, which its bytes do not show.
    names = digest_of((storage.split(each.name)[1], each.split) for each in inputs)
    plan.memo = {"names": names}
    plan.is_outdated = memo_of(last).get("names", names) != names
    plan.context, plan.for_review = naming, _Listing(contents.files, kept)
    return plan


def tasks_of(plan: Plan[RepackConfig]) -> Iterator[Task[list[RecordRange]]]:
    # So that a task fills one sorted chunk, and does not start a second.
    budget = held_bytes(plan.context.bytes) * 0.7
    for some in runs_of(plan.for_review, lambda e: e.end - e.start + BYTES_PER_FILE, budget):
        yield Task(part=some, size=sum(each.records for each in some))


def _usable_contents(plan: Plan[RepackConfig]) -> Contents:
    rejected = set(plan.result.rejected)
    files = [each for each in plan.for_review.files if each.path not in rejected]
    return Contents(some_of(plan.config.paths), files, plan.config)


def _remember(plan: Plan[RepackConfig], contents: Contents, sources: Sources | None) -> None:
    """Keeps what a later merge or split of the copy must know, and the records do not tell."""
    mappings = [each.mask_mapping for each in contents.datasets()]
    plan.memo = plan.memo | {
        "sources": sources and sources.model_dump(),
        "sampled_by": refusals.sampled_by(contents),
        "mask_mapping": merged_mask_mapping(mappings),
    }


def _holds_one_input(file: RecordFile) -> bool:
    listed = file.owner.files.get(file.path) if file.owner else None
    return bool(listed and listed.input)


def _copy_description(plan: Plan[RepackConfig], contents: Contents) -> None:
    """The records stay what they were, so their readers need what the inputs' manifests say."""
    plan.features = described_features(contents.outputs)
    if len(contents.main().files) == len(contents.files) and (plan.features or contents.job):
        (name, *_) = (each.manifest.records_by for each in contents.outputs if each.manifest)
        # One record tells the form of all images in a file of one input, such as a slide's.
        is_quick = all(map(_holds_one_input, contents.files))
        forms = {e.key: e.image for e in contents.members.values() if e.image} if is_quick else {}
        plan.records_of, plan.classes = name, contents.classes
        plan.images = forms or contents.stated_images
    plan.value_names = contents.value_names


def _gzip_share(record_ranges: list[RecordRange], config: RepackConfig) -> float:
    stored, size = 0, 0
    for record_range in record_ranges[:: -(-len(record_ranges) // _SAMPLED_RANGES)]:
        frames: Frames = next(record_range.read(config))[1]
        stored, size = stored + len(deflate_block(frames.data)), size + len(frames.data)
    return stored / size


def _new_splits(
    plan: Plan[RepackConfig], record_ranges: list[RecordRange], sources: Sources
) -> Division:
    config = plan.config
    placement = last_placement(plan.destination, sources, config)
    division = divide((each.groups for each in record_ranges), sources, placement, config)
    plan.memo = plan.memo | {"placement": encode_placement(placement, sources.naming)}
    # A stopped run's work is of no use once the sources lie elsewhere.
    plan.conditions = digest_of([plan.memo])
    if division.groups:
        filled = [name for name, count in zip(config.splits, division.groups, strict=True) if count]
        if sources.key:
            why = f"all records are of one source or group, by their '{sources.key}'"
            require_splits(filled, why, "Add others, name another feature with --key")
        else:
            require_splits(filled, "all records are the same", "Add others")
    return division


def arrange_ranges(plan: Plan[RepackConfig], stats: Stats) -> None:
    config, record_ranges = plan.config, settle_counts(plan, stats)
    plan.check_rejects()
    records = plan.result.records
    if not records:
        raise RecordmillError("The files hold no record. Nothing was written.")
    size = sum(each.end - each.start for each in record_ranges)
    contents = _usable_contents(plan)
    sources = _sources(contents, config)
    division = None
    if config.splits:
        # The first pass went by this key, whatever has been rejected since.
        groups = sources.groups if sources else {}
        division = _new_splits(
            plan, record_ranges, Sources(**plan.context.model_dump(), groups=groups)
        )
    by_split = dict.fromkeys(plan.for_review.kept_splits, 0)
    for each in record_ranges:
        by_split[each.split] += each.records
    edges = [0, *itertools.accumulate(by_split.values())]
    plan.context = Totals(records, size, edges, division, naming=plan.context)
    plan.for_review = [each._replace(groups=None) for each in record_ranges]
    # Otherwise there is nothing to do before the copying.
    plan.tasks = tasks_of(plan) if config.chooses else ()
    plan.conditions += repr(sorted(plan.result.rejected)) + plan.memo["names"]
    _copy_description(plan, contents)
    _remember(plan, contents, sources)
    stages = ["Comparing", "Shuffling", "Writing", "Joining"]
    plan.stages = dict.fromkeys(stages, (records, "records"))
    notes = ["The counts include any duplicates."] if config.drop_duplicates else []
    stored = round(size * _gzip_share(record_ranges, config)) if config.is_gzip else size
    scratch_bytes = size if config.shuffle else 0
    plan.estimate = Estimate(records, stored, scratch_bytes, details=Details(notes=notes))


def review_repack(plan: Plan[RepackConfig], run: Run, total: Result) -> None:
    config, totals, read = plan.config, Choices(total.stats, run).totals, plan.context.records
    if config.drop_duplicates:
        total.records = sum(totals)
        counts: Row = {"read": read, "duplicates": read - total.records, "written": total.records}
        total.tables["records"] = [counts]
    division, key = plan.context.division, plan.context.naming.key
    splits = config.splits or series_order([each.split for each in plan.inputs])
    if not any(splits):
        return
    rows: list[Row] = [
        {"split": split or "none", "records": count}
        for split, count in zip(splits, totals, strict=True)
    ]
    total.tables["splits"] = rows
    if not division:
        return
    # Groups that were too many to count fell by chance.
    filled = [split for split, count in zip(splits, totals, strict=True) if count]
    require_splits(filled, "the other shares are too small", "Raise them")
    if key and division.groups:
        for row, groups in zip(rows, division.groups, strict=True):
            row["groups"] = groups
    if key and not config.key:
        total.notes.append(f"Records of one source or group share a split, by their '{key}'.")
    empty = [str(row["split"]) for row in rows if not row["records"]]
    if empty:
        what = f"values of {key}" if key else "records"
        total.notes.append(
            f"There are too few {what} for {' and '.join(empty)}, whose files are empty."
        )
