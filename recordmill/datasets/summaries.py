"""A `Summary` from each way in which a job can end."""

from typing import Any, Literal

from recordmill.datasets.documents import read_rejects
from recordmill.datasets.each_alone import Outcome
from recordmill.datasets.inputs import some_of
from recordmill.datasets.layout import Destination
from recordmill.datasets.plan import FileByFile, Forecast, Plan
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.summary import Summary


def of_forecast(
    job: str, plan: Plan[Any], forecast: Forecast, status: Literal["planned", "dry run"]
) -> Summary:
    counts = [series.file_count for series in plan.destination.series]
    files = None if None in counts else sum(filter(None, counts))
    return Summary(
        job=job,
        status=status,
        output=plan.destination.describe(files),
        inputs=plan.inputs,
        records=forecast.records,
        files=files if forecast.files is None else forecast.files,
        bytes=forecast.bytes,
        scratch_bytes=forecast.scratch_bytes,
        rejects=sorted([*plan.rejects, *forecast.rejects]),
        details=forecast.details,
    )


def of_manifest(
    manifest: Manifest, destination: Destination, status: Literal["done", "up to date"]
) -> Summary:
    return Summary(
        job=manifest.job,
        status=status,
        output=destination.describe(len(manifest.files)),
        inputs=manifest.inputs,
        records=sum(file.records for file in manifest.files),
        files=len(manifest.files),
        bytes=sum(file.bytes for file in manifest.files),
        rejects=read_rejects(destination) if manifest.rejects else [],
        rejects_file=destination.rejects_path if manifest.rejects else None,
        details=manifest.details,
    )


def of_outcome(job: str, plan: Plan[Any], standing: FileByFile, new: Outcome) -> Summary:
    """Counts the outputs that were current already together with the new ones."""
    old, notes = Outcome.of(standing.current), standing.details.notes + new.notes
    rejects = sorted([*plan.rejects, *new.rejects])
    if stale := [name for each in rejects if (name := standing.earlier_outputs.get(each.path))]:
        notes.append(
            f"An earlier run's {some_of(stale, 10)} stays in the folder, although its "
            "input is rejected "
            "now. Delete it, unless you want it as it was."
        )
    if new.files and old.files:
        notes = [*notes, f"Written: {new.files:,}. Up to date already: {old.files:,}."]
    return Summary(
        job=job,
        status="done" if standing.needs_a_run else "up to date",
        output=plan.destination.describe(None),
        inputs=plan.inputs,
        records=old.records + new.records,
        files=old.files + new.files,
        bytes=old.bytes + new.bytes,
        rejects=rejects,
        details=standing.details.model_copy(update={"notes": notes}),
    )
