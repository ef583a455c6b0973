"""The last step of every run: the job's review, the check of the books, and publishing."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from recordmill.dataset.catalogue import GONE, REJECTED, CatalogueRow, write_catalogue
from recordmill.dataset.commit import commit_version
from recordmill.dataset.damage import clear_damage_mark
from recordmill.dataset.documents import encode_rejects, read_manifest
from recordmill.dataset.layout import block_table_path
from recordmill.dataset.versions import digest_of, id_of_files
from recordmill.engine import summaries
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.changes import compare, stale_index_notes
from recordmill.engine.entries import Span, image_forms
from recordmill.engine.history import History
from recordmill.engine.identity import content_of, digest_of_files
from recordmill.engine.joining import empty_shards
from recordmill.engine.kept_shards import add_kept_shards
from recordmill.engine.kept_splits import keeps_splits
from recordmill.engine.known_digests import save_entries
from recordmill.engine.notes import UNPUBLISHED
from recordmill.engine.parts import stage_file
from recordmill.engine.plan import Plan
from recordmill.engine.published import Place
from recordmill.engine.resume import reused_count
from recordmill.engine.run import Run
from recordmill.errors import InputError, RecordmillError
from recordmill.formats import storage
from recordmill.formats.files import check_unchanged
from recordmill.schemas.config import is_by_the_sink
from recordmill.schemas.manifest import OWN_FOLDER, CatalogueHeader, Manifest
from recordmill.version import VERSION


def commit(tallies: Iterable[Tally], run: Run) -> None:
    """Leaves the summary for the driver. The staging folder stays, for a restarted job."""
    try:
        plan = run.get("plan")
        manifest = None if plan.file_by_file else read_manifest(plan.destination)
        if not manifest or manifest.run_id != run.id or not run.has("summary"):
            books = plan.tally = Tally.total([plan.tally, *tallies])
            try:
                _settle(plan, run)
            except RecordmillError:
                # The sink's files are no unit's, so nothing else tells the next run of them.
                if run.uses_the_sink and books.entries and storage.stat(run.marker):
                    _leave_unpublished(plan, run)
                raise
    except FileNotFoundError:
        run.require_current()
        raise


def _settle(plan: Plan[Any], run: Run) -> None:
    books = plan.tally
    run.require_current()
    plan.check_rejects()
    if plan.job.review:
        plan.job.review(plan, run, books)
    books.files += empty_shards(books.files, plan.destination.series, run)
    add_kept_shards(plan)
    books.check(plan.count)
    if plan.file_by_file:
        run.put("summary", summaries.of_receipts(plan, "done"))
    else:
        _publish_dataset(plan, run)


def _rows(plan: Plan[Any], history: History | None) -> Iterator[CatalogueRow]:
    books, rejected = plan.tally, set(plan.tally.rejected)
    numbers = {staged.file.name: number for number, staged in enumerate(books.files)}
    # Inputs with the very same records each take one of the places where those were found.
    places = {key: itertools.cycle(sorted(found)) for key, found in books.places.items()}

    def placed(span: Span) -> tuple[int, ...]:
        name, first, offset = next(places[span.file])
        return numbers[name], first + span.first, span.records, offset + span.offset, *span[4:]

    for each in plan.inputs:
        row = CatalogueRow(each.name, each.split, each.group, content=each.content)
        entry = books.entries.get(each.name)
        if entry:
            yield row._replace(
                fingerprint=each.fingerprint(),
                records=entry.records,
                spans=[placed(span) for span in entry.spans if span.file in places],
                remarks=entry.remarks,
                facts=entry.facts,
                images=entry.images,
                mix=entry.mix,
            )
        elif each.name in rejected:
            yield row._replace(status=REJECTED)
        else:
            yield row._replace(fingerprint=each.fingerprint())
    listed = {each.name for each in plan.inputs}
    # An input that comes back, and any new one of its group, belongs where it was.
    for row in (history and history.rows()) or ():
        if row.name not in listed and row.split:
            status = REJECTED if row.name in rejected else GONE
            yield CatalogueRow(row.name, row.split, row.group, status, content=row.content)
            listed.add(row.name)
    yield from (CatalogueRow(name, status=REJECTED) for name in sorted(rejected - listed))


def _header(plan: Plan[Any], staged: Sequence[str] = ()) -> CatalogueHeader:
    files = [each.file for each in plan.tally.files]
    return CatalogueHeader(
        signature=plan.signature, files=files, staged=list(staged), memo=plan.memo
    )


def _leave_unpublished(plan: Plan[Any], run: Run) -> None:
    staged = [each.path.removeprefix(storage.join(run.staging, "")) for each in plan.tally.files]
    with storage.create(storage.join(run.scratch, UNPUBLISHED)) as file:
        write_catalogue(_header(plan, staged), _rows(plan, None), file)


def _own_files(plan: Plan[Any], history: History, run: Run) -> dict[str, StagedFile]:
    """Returns the files of the own folder, by their documented paths."""
    destination, catalogue = plan.destination, io.BytesIO()
    remembers_splits = keeps_splits(plan.config) and history.had_splits
    write_catalogue(_header(plan), _rows(plan, history if remembers_splits else None), catalogue)
    contents = {destination.catalogue_path: catalogue}
    if plan.tally.rejects:
        contents[destination.rejects_path] = io.BytesIO(encode_rejects(sorted(plan.tally.rejects)))
    own = {
        path: stage_file(storage.split(path)[1], "json", data, run)
        for path, data in contents.items()
    }
    for each in plan.tally.files:
        if each.block_table:
            own[block_table_path(destination.path(each.file.name))] = each.block_table
    for each in plan.own_files:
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
    plan.tally.digests.clear()
    plan.inputs = inputs = list(plan.inputs)
    for at, each in enumerate(inputs):
        if not each.content:
            inputs[at] = each._replace(content=content_of(each, digests))
    plan.shared_digest = digest_of_files(plan.shared_files, plan.config, digests)
    plan.sign()
    return fingerprint, entries


def _content_id(plan: Plan[Any]) -> str:
    """Where the runner or the history picks the files and the order, those are no content."""
    books = plan.tally
    has_spans = books.entries and all(e.spans or not e.records for e in books.entries.values())
    has_open_layout = is_by_the_sink(plan.config.settings()) or _may_be_updated_in_place(plan)
    if not has_spans or not has_open_layout:
        return id_of_files([staged.file for staged in books.files])
    return digest_of(
        sorted(
            (each.split, span.size, span.crc32)
            for each in plan.inputs
            if each.name in books.entries
            for span in books.entries[each.name].spans
        )
    )


def _publish_dataset(plan: Plan[Any], run: Run) -> None:
    destination, config, books = plan.destination, plan.config, plan.tally
    try:
        check_unchanged(plan.shared_files)
    except InputError as error:
        message = "An input changed while it was being read. Nothing was written. Run again."
        raise RecordmillError(message, [error.reject], code="input_changed") from error
    books.files.sort(key=lambda staged: staged.file.name)
    place, new_names = Place.of(destination), [staged.file.name for staged in books.files]
    old_names = place.names_to_replace(config.job, overwrite=config.overwrite, new=new_names)
    history = History(destination, plan.job.splits_in_records)
    fingerprint, digest_entries = _complete_identity(plan)
    changed, notes = compare(plan, history, reused_count(books, run))
    own_files = _own_files(plan, history, run)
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
        images=plan.images or image_forms(books.entries.values()),
        records_of=plan.records_of,
        files=[staged.file for staged in books.files],
        own_files=[staged.file for staged in own_files.values()],
        globs=list(destination.globs),
        pattern=destination.pattern,
        splits=summaries.split_counts(plan, [staged.file for staged in books.files]),
        classes=list(plan.classes),
        value_names=plan.value_names,
        rejects=len(books.rejects),
        details=books.details(),
        id=_content_id(plan),
        changes=changed,
    )
    # Only the first attempt finds the last dataset as it was.
    if not run.has("changes"):
        run.put("changes", (changed, notes + place.notes() + stale_index_notes(place, manifest)))
    changed, notes = run.get("changes")

    sources = {destination.path(staged.file.name): staged.path for staged in books.files}
    sources |= {path: staged.path for path, staged in own_files.items()}
    run.require_current()
    version = commit_version(destination, manifest, sources, old_names)
    save_entries(destination, digest_entries)
    clear_damage_mark(destination)
    summary = summaries.of_manifest(plan, version, books.rejects, "done", notes)
    run.put("summary", summary.model_copy(update={"changes": changed}))
