"""The last step of every run: the job's review, the check of the counts, and publishing."""

import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.dataset.catalogue import CONVERTED, GONE, REJECTED, CatalogueRow, write_catalogue
from recordmill.dataset.checksums import checksum_file
from recordmill.dataset.commit import commit_version
from recordmill.dataset.damage import clear_damage_mark
from recordmill.dataset.layout import Series, block_table_path
from recordmill.dataset.manifests import encode_rejects, read_manifest
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import Place
from recordmill.dataset.staging import StagedFile
from recordmill.dataset.versions import digest_of, id_of_files
from recordmill.engine import summaries
from recordmill.engine.guards import Comparison, compare, stale_index_notes
from recordmill.engine.plan import Plan
from recordmill.engine.result import ByteRange, Entry, Result, image_forms
from recordmill.engine.resume import save_shards_as_chunks
from recordmill.engine.run import SUMMARY, Handoff, Run
from recordmill.engine.shards import stage_file
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.files import check_unchanged
from recordmill.inputs.identity import content_of, digest_in_any_order, digest_of_files
from recordmill.inputs.input import index_of
from recordmill.inputs.known_digests import save_entries
from recordmill.inputs.splits.kept import keeps_splits
from recordmill.packed import Packed
from recordmill.schemas.config import is_by_the_sink
from recordmill.schemas.manifest import OWN_FOLDER, CatalogueHeader, Manifest
from recordmill.version import VERSION

# Only the first attempt at a commit finds the last dataset as it was.
_FIRST_COMPARISON = Handoff[Comparison]("comparison")


class Account(NamedTuple):
    """What a version says of its inputs."""

    comparison: Comparison
    splits: dict[str, dict[str, int]]
    content_id: str
    own_files: dict[str, StagedFile]
    """By their documented paths. They come beside the catalogue, the rejects and block tables."""


Finish = Callable[[Plan[Any], Run], None]


def _review_and_publish(plan: Plan[Any], run: Run) -> None:
    _enter_whole_inputs(plan)
    plan.check_rejects()
    if plan.job.review:
        plan.job.review(plan, run, plan.result)
    publish(plan, run, _account_of_files)


def commit(results: Iterable[Result], run: Run, finish: Finish = _review_and_publish) -> None:
    """Leaves the summary for the driver. The staging folder stays, for a restarted job."""
    try:
        plan = run.whole_plan()
        manifest = read_manifest(plan.destination)
        if manifest and manifest.run_id == run.id and run.has(SUMMARY):
            return
        plan.result = Result.total([plan.result, *results])
        try:
            run.require_current()
            finish(plan, run)
        except RecordmillError:
            if run.sink_series and plan.result.entries and run.is_current:
                _save_for_the_next_run(plan, run)
            raise
    except FileNotFoundError:
        run.require_current()
        raise


def _changed_input(error: InputError) -> RecordmillError:
    message = "An input changed while it was being read. Nothing was written. Run again."
    return RecordmillError(message, [error.reject], code="input_changed")


def _enter_whole_inputs(plan: Plan[Any]) -> None:
    """For inputs that were converted in parts, unless a later step has entered them."""
    total = plan.result
    whole_inputs, rejected = total.whole_inputs(), set(total.rejected)
    for each in plan.inputs if whole_inputs else ():
        outcome = whole_inputs.get(each.name)
        if outcome is None or each.name in rejected or each.name in total.entries:
            continue
        if isinstance(outcome, Reject):
            total.reject(each.name, outcome)
            continue
        try:
            check_unchanged(each.files)
        except InputError as error:
            raise _changed_input(error) from error
        total.enter(each.name, outcome)


class _Placer:
    """Turns byte ranges in chunks into those in the shards, which it numbers as `total.files`."""

    def __init__(self, total: Result) -> None:
        self._numbers = {staged.file.name: number for number, staged in enumerate(total.files)}
        # Inputs with the very same records each take one of the places where those were found.
        self._places = {key: itertools.cycle(sorted(found)) for key, found in total.places.items()}

    def ranges_of(self, entry: Entry) -> list[ByteRange]:
        ranges = []
        for file, first, records, offset, size, crc32 in entry.ranges:
            if file in self._places:
                name, records_before, bytes_before = next(self._places[file])
                first, offset = records_before + first, bytes_before + offset
                ranges.append(ByteRange(self._numbers[name], first, records, offset, size, crc32))
        return ranges


def _save_for_the_next_run(plan: Plan[Any], run: Run) -> None:
    total, placer = plan.result, _Placer(plan.result)

    def in_the_shards(entry: Entry) -> Entry:
        ranges = [e._replace(file=total.files[e.file].path) for e in placer.ranges_of(entry)]
        return replace(entry, ranges=ranges)

    entries = ((name, in_the_shards(entry)) for name, entry in total.entries.items())
    save_shards_as_chunks(total.files, entries, run)


def _rows(plan: Plan[Any], parent: Parent | None) -> Iterator[CatalogueRow]:
    total, rejected, placer = plan.result, set(plan.result.rejected), _Placer(plan.result)
    all_series = enumerate(plan.destination.series)
    new_mixes = {series.split: plan.new_mix(number) for number, series in all_series}
    for each in plan.inputs:
        entry = total.entries.get(each.name)
        if entry is None:
            status = REJECTED if each.name in rejected else CONVERTED
            fingerprint = "" if each.name in rejected else each.fingerprint()
            row = CatalogueRow(each.name, each.split, each.group, status, fingerprint)
            yield row._replace(content=each.content, label=each.label, cells=each.cells)
            continue
        yield CatalogueRow(
            name=each.name,
            split=each.split,
            group=each.group,
            fingerprint=each.fingerprint(),
            records=entry.records,
            ranges=placer.ranges_of(entry),
            warnings=entry.warnings,
            stats=entry.stats,
            images=entry.images,
            content=each.content,
            mix=new_mixes.get(each.split, 0) if entry.mix is None else entry.mix,
            label=each.label,
            cells=each.cells,
        )
    present, unlisted_rejects = index_of(plan.inputs), set(rejected)
    # An input that comes back, and any new one of its group, belongs where it was.
    for row in (parent and parent.rows()) or ():
        if row.split and not present.find(row.name):
            status = REJECTED if row.name in rejected else GONE
            yield CatalogueRow(row.name, row.split, row.group, status, content=row.content)
            unlisted_rejects.discard(row.name)
    for name in sorted(unlisted_rejects):
        if not present.find(name):
            yield CatalogueRow(name, status=REJECTED)


def _own_files(plan: Plan[Any], parent: Parent, run: Run) -> dict[str, StagedFile]:
    """Returns the files of the own folder, by their documented paths."""
    destination, catalogue = plan.destination, io.BytesIO()
    remembers_splits = keeps_splits(plan.config) and parent.had_splits
    files = [staged.file for staged in plan.result.files]
    header = CatalogueHeader(
        signature=plan.signature, files=files, memo=plan.memo, columns=plan.result.columns
    )
    write_catalogue(header, _rows(plan, parent if remembers_splits else None), catalogue)
    contents = {destination.catalogue_path: catalogue}
    if plan.result.rejects:
        contents[destination.rejects_path] = io.BytesIO(encode_rejects(sorted(plan.result.rejects)))
    own = {
        path: stage_file(storage.split(path)[1], "json", data, run)
        for path, data in contents.items()
    }
    for each in plan.result.files:
        if each.block_table:
            own[block_table_path(destination.path(each.file.name))] = each.block_table
    for each in plan.result.own_files:
        own[storage.join(destination.folder, OWN_FOLDER, each.file.name)] = each
    return own


def _may_be_updated_in_place(plan: Plan[Any]) -> bool:
    return hasattr(plan.config, "shards") and not isinstance(plan.config.shards, int)


def _complete_identity(plan: Plan[Any]) -> tuple[str, bytearray]:
    """Puts the files' digests in the place of their listings.

    The workers have read most files, and the rest is read here. Returns the manifest's fingerprint,
    and the entries for the cache.
    """
    digests = plan.known_digests()
    fingerprint, entries = plan.read_fingerprint(digests)
    plan.result.digests.clear()
    plan.inputs = Packed(
        each if each.content else each._replace(content=content_of(each, digests))
        for each in plan.inputs
    )
    plan.shared_digest = digest_of_files(plan.shared_files, plan.config, digests)
    plan.sign()
    return fingerprint, entries


def _id_of_shards(files: Sequence[StagedFile], all_series: Sequence[Series]) -> str:
    """Of the files that Beam's sink wrote, only their series and their records count."""
    sums = Counter[str]()
    for staged in files:
        if staged.records_sum is not None:
            series = next(each for each in all_series if each.could_name(staged.file.name))
            sums[series.stem] = (sums[series.stem] + staged.records_sum) % 2**64
    of_the_others = id_of_files([staged.file for staged in files if staged.records_sum is None])
    return digest_of([of_the_others, sorted(sums.items())]) if sums else of_the_others


def _content_id(plan: Plan[Any]) -> str:
    """Where the runner or the history picks the files and the order, those are no content."""
    total = plan.result
    has_open_layout = is_by_the_sink(plan.config.settings()) or _may_be_updated_in_place(plan)
    has_ranges = total.entries and all(entry.can_be_copied for entry in total.entries.values())
    if not has_ranges or not has_open_layout:
        return _id_of_shards(total.files, plan.destination.series)

    def contents() -> Iterator[bytes]:
        for each in plan.inputs:
            entry = total.entries.get(each.name)
            for records in entry.ranges if entry else ():
                yield f"{each.split} {records.size} {records.crc32}".encode()

    return digest_of([digest_in_any_order(contents())])


def _reused_count(plan: Plan[Any]) -> int:
    """Counts inputs, or in a job that does not convert them one by one, tasks."""
    if plan.result.entries:
        return sum(entry.is_reused for entry in plan.result.entries.values())
    return plan.finished_work.tasks


def _account_of_files(plan: Plan[Any], parent: Parent) -> Account:
    splits = summaries.split_counts(plan, [staged.file for staged in plan.result.files])
    return Account(compare(plan, parent, _reused_count(plan)), splits, _content_id(plan), {})


def publish(plan: Plan[Any], run: Run, account_of: Callable[[Plan[Any], Parent], Account]) -> None:
    destination, config, total = plan.destination, plan.config, plan.result
    total.check_counts(plan.count)
    try:
        check_unchanged(plan.shared_files)
    except InputError as error:
        raise _changed_input(error) from error
    total.files.sort(key=lambda staged: staged.file.name)
    place, new_names = Place.of(destination), [staged.file.name for staged in total.files]
    old_names = place.names_to_replace(config.job, overwrite=config.overwrite, new=new_names)
    parent = Parent(destination, plan.job.splits_in_records)
    fingerprint, digest_entries = _complete_identity(plan)
    account = account_of(plan, parent)
    changed, notes = account.comparison
    own_files = _own_files(plan, parent, run) | account.own_files
    samples = getattr(config, "samples", None)
    manifest = Manifest(
        job=config.job,
        revision=plan.job.revision,
        config=config.settings(),
        code=plan.code,
        inputs=plan.count,
        fingerprint=fingerprint,
        tool_version=VERSION,
        run_id=run.id,
        features=plan.features,
        images=plan.images or image_forms(total.entries.values()),
        records_of=plan.records_of,
        files=[staged.file for staged in total.files],
        own_files=[staged.file for staged in own_files.values()],
        globs=list(destination.globs),
        pattern=destination.pattern,
        splits=account.splits,
        classes=list(plan.classes),
        samples_crc32=checksum_file(samples).crc32 if samples else None,
        value_names=plan.value_names,
        rejects=len(total.rejects),
        details=total.details(),
        id=account.content_id,
        changes=changed,
    )
    if not run.has(_FIRST_COMPARISON):
        notes += place.notes() + stale_index_notes(place, manifest)
        run.save(_FIRST_COMPARISON, Comparison(changed, notes))
    changed, notes = run.load(_FIRST_COMPARISON)

    sources = {destination.path(staged.file.name): staged.path for staged in total.files}
    sources |= {path: staged.path for path, staged in own_files.items()}
    run.require_current()
    version = commit_version(destination, manifest, sources, old_names)
    save_entries(destination, digest_entries)
    clear_damage_mark(destination)
    summary = summaries.of_manifest(plan, version, total.rejects, "done", notes)
    run.save(SUMMARY, summary.model_copy(update={"changes": changed}))
