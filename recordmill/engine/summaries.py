"""A `Summary` from each way in which a job can end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from recordmill.engine.plan import Plan
from recordmill.errors import Reject, some_of
from recordmill.schemas.manifest import Details, Manifest, OutputFile
from recordmill.schemas.summary import Status, Summary


def _of_files(
    plan: Plan[Any],
    status: Status,
    files: Sequence[OutputFile],
    rejects: Sequence[Reject],
    details: Details,
    notes: Iterable[str],
) -> Summary:
    return Summary(
        job=plan.config.job,
        status=status,
        output=plan.destination.describe(len(files)),
        inputs=plan.count,
        records=sum(file.records for file in files),
        files=len(files),
        bytes=sum(file.bytes for file in files),
        rejects=sorted(rejects),
        rejects_file=plan.destination.rejects_path if rejects else None,
        details=Details(tables=details.tables, notes=[*details.notes, *notes]),
    )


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
    plan: Plan[Any],
    last: Manifest,
    rejects: list[Reject],
    status: Status,
    notes: Sequence[str] = (),
) -> Summary:
    destination = replace(plan.destination, pattern=last.pattern or plan.destination.pattern)
    plan = plan.copy(destination=destination, count=last.inputs)
    return _of_files(plan, status, last.files, rejects, last.details, notes)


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
    return _of_files(plan, status, files, rejects, books.details(), notes)
