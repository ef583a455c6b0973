"""A `Summary` from each way in which a job can end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from recordmill.engine.layout import Destination
from recordmill.engine.plan import Plan
from recordmill.errors import Reject, some_of
from recordmill.schemas.manifest import Details, Manifest
from recordmill.schemas.summary import Status, Summary


def _with_notes(details: Details, notes: Iterable[str]) -> Details:
    return Details(tables=details.tables, notes=[*details.notes, *notes])


def of_forecast(plan: Plan[Any], status: Status, notes: Iterable[str] = ()) -> Summary:
    forecast, details = plan.forecast, plan.tally.details()
    counts = [series.file_count for series in plan.destination.series]
    files = None if None in counts else sum(filter(None, counts))
    return Summary(
        job=plan.config.job,
        status=status,
        output=plan.destination.describe(files),
        inputs=plan.count,
        records=forecast.records,
        files=files if forecast.files is None else forecast.files,
        bytes=forecast.bytes,
        scratch_bytes=forecast.scratch_bytes,
        rejects=sorted([*plan.tally.rejects, *forecast.rejects]),
        details=Details(
            tables=details.tables | forecast.details.tables,
            notes=[*details.notes, *forecast.details.notes, *notes],
        ),
    )


def of_manifest(
    manifest: Manifest,
    destination: Destination,
    rejects: Sequence[Reject],
    status: Status,
    notes: Iterable[str] = (),
) -> Summary:
    destination = replace(destination, pattern=manifest.pattern or destination.pattern)
    return Summary(
        job=manifest.job,
        status=status,
        output=destination.describe(len(manifest.files)),
        inputs=manifest.inputs,
        records=sum(file.records for file in manifest.files),
        files=len(manifest.files),
        bytes=sum(file.bytes for file in manifest.files),
        rejects=sorted(rejects),
        rejects_file=destination.rejects_path if rejects else None,
        details=_with_notes(manifest.details, notes),
    )


def of_receipts(plan: Plan[Any], status: Status) -> Summary:
    """Counts the outputs that were current already together with the new ones."""
    books, notes = plan.tally, []
    files, rejects = [receipt.file for receipt in books.receipts.values()], sorted(books.rejects)
    earlier = plan.file_by_file.earlier_outputs if plan.file_by_file else {}
    if stale := [earlier[each.path] for each in rejects if each.path in earlier]:
        notes.append(
            f"An earlier run's {some_of(stale, 10)} stays in the folder, although its input is "
            "rejected now. Delete it, unless you want it as it was."
        )
    if 0 < (new := sum(each.path in books.receipts for each in plan.inputs)) < len(files):
        notes.append(f"Written: {new:,}. Up to date already: {len(files) - new:,}.")
    return Summary(
        job=plan.config.job,
        status=status,
        output=plan.destination.describe(None),
        inputs=plan.count,
        records=sum(file.records for file in files),
        files=len(files),
        bytes=sum(file.bytes for file in files),
        rejects=rejects,
        rejects_file=plan.destination.rejects_path if rejects else None,
        details=_with_notes(books.details(), notes),
    )
