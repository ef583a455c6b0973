"""The last step of every run: the job's review, the check of the books, and publishing."""

import io
from collections.abc import Iterable
from typing import Any

from recordmill.engine import summaries
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.changes import change_notes, stale_index_notes
from recordmill.engine.documents import encode_document, encode_rejects, read_manifest
from recordmill.engine.groups import Group, publish
from recordmill.engine.layout import block_table_path
from recordmill.engine.parts import empty_shards, stage_file
from recordmill.engine.plan import Plan
from recordmill.engine.published import Place, fingerprint
from recordmill.engine.run import Run
from recordmill.errors import InputError, RecordmillError
from recordmill.formats import storage
from recordmill.formats.files import check_unchanged
from recordmill.schemas.manifest import Catalogue, Journal, Manifest
from recordmill.version import VERSION


def commit(tallies: Iterable[Tally], run: Run) -> None:
    """Leaves the summary for the driver. The staging folder stays, for a restarted job."""
    try:
        plan = run.get("plan")
        manifest = None if plan.file_by_file else read_manifest(plan.destination)
        if not manifest or manifest.run_id != run.id:
            books = plan.tally = Tally.total([plan.tally, *tallies])
            plan.check_rejects()
            if plan.job.review:
                plan.job.review(plan, run, books)
            books.files += empty_shards(books.files, plan.destination.series, run)
            books.check(plan.count)
            if plan.file_by_file:
                run.put("summary", summaries.of_receipts(plan, "done"))
            else:
                _publish_dataset(plan, run)
    except FileNotFoundError as error:
        if storage.stat(run.marker):
            raise
        raise _superseded(run) from error
    storage.remove(run.destination.journal_path)


def _superseded(run: Run) -> RecordmillError:
    return RecordmillError(
        f"{run.staging} was emptied before the run could publish it, probably by a later run on "
        "the same output. Do not let runs on one output overlap."
    )


def _own_files(plan: Plan[Any], run: Run) -> dict[str, StagedFile | None]:
    """Returns what belongs at each path in the own folder, if anything."""
    destination, splits = plan.destination, plan.splits()
    contents = {
        destination.rejects_path: encode_rejects(sorted(plan.tally.rejects)),
        destination.catalogue_path: encode_document(Catalogue(splits=splits)) if splits else b"",
    }
    return {
        path: stage_file(storage.split(path)[1], "json", io.BytesIO(data), run) if data else None
        for path, data in contents.items()
    } | {
        block_table_path(destination.path(each.file.name)): each.block_table
        for each in plan.tally.files
    }


def _publish_dataset(plan: Plan[Any], run: Run) -> None:
    destination, config, books = plan.destination, plan.config, plan.tally
    try:
        check_unchanged(plan.shared_files)
    except InputError as error:
        message = "An input changed while it was being read. Nothing was written. Run again."
        raise RecordmillError(message, [error.reject]) from error
    books.files.sort(key=lambda staged: staged.file.name)
    place, new_names = Place.of(destination), [staged.file.name for staged in books.files]
    old_names = place.names_to_replace(config.job, overwrite=config.overwrite, new=new_names)
    own_files = _own_files(plan, run)
    manifest = Manifest(
        job=config.job,
        revision=plan.job.revision,
        config=config.settings(),
        code=plan.code,
        inputs=plan.count,
        fingerprint=fingerprint(plan.files),
        tool_version=VERSION,
        run_id=run.id,
        features=plan.features,
        files=[staged.file for staged in books.files],
        own_files=[staged.file for staged in own_files.values() if staged],
        globs=list(destination.globs),
        pattern=destination.pattern,
        rejects=len(books.rejects),
        details=books.details(),
    )
    # Only the first attempt finds the last dataset as it was.
    if not run.has("summary"):
        notes = change_notes(plan, place) + stale_index_notes(place, manifest)
        run.put("summary", summaries.of_manifest(plan, manifest, books.rejects, "done", notes))
    stale = [destination.path(name) for name in old_names.difference(new_names)]
    changes = dict.fromkeys([*stale, *map(block_table_path, stale)]) | own_files
    changes |= {destination.path(staged.file.name): staged for staged in books.files}
    journal = Journal(run_id=run.id, names=sorted(old_names.union(new_names)))
    if not storage.stat(run.marker):
        raise _superseded(run)
    document = destination.manifest_path, encode_document(manifest)
    publish(
        Group(
            run.staging, [changes], document, (destination.journal_path, encode_document(journal))
        )
    )
