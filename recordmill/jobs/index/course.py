"""The index job makes no dataset. Each index is published by itself, whatever becomes of others."""

from collections.abc import Callable, Iterable

from recordmill import storage
from recordmill.dataset.disk_space import require_space
from recordmill.dataset.layout import file_manifest_path
from recordmill.dataset.manifests import encode_rejects
from recordmill.dataset.staging import clear_work
from recordmill.engine import summaries
from recordmill.engine.guards import Cases, check_shrink
from recordmill.engine.job import Course
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import LISTED, SUMMARY, Run
from recordmill.errors import RecordmillError, some_of
from recordmill.inputs.log import check_rejects
from recordmill.jobs.index.plan import Present, estimate_indexes
from recordmill.schemas.manifest import Changes
from recordmill.schemas.reading import IndexConfig
from recordmill.schemas.summary import Status, Summary


def _changes(plan: Plan[IndexConfig]) -> Changes:
    """Each file counts as one record, for `--max_shrink`."""
    present: Present = plan.for_review
    gone, before = len(present.orphans), len(present.indexes) + len(present.orphans)
    orphans = Cases(len(present.orphans), list(present.orphans))
    check_shrink(gone, before, orphans, plan.config, is_routine=False)
    changed = sum(each.path in present.indexes for each in plan.inputs)
    reused = len(plan.result.stats)
    return Changes(new=len(plan.inputs) - changed, changed=changed, gone=gone, reused=reused)


def _summary(plan: Plan[IndexConfig], status: Status) -> Summary:
    """Counts the indexes that were current already together with the new ones."""
    total, earlier, notes = plan.result, plan.for_review.indexes, []
    indexes, rejects = list(total.stats.values()), sorted(total.rejects)
    stale = [earlier[each.path] for each in rejects if each.path in earlier]
    if stale:
        notes.append(
            f"An earlier run's {some_of(stale, 10)} stays in the folder, although its input is "
            "rejected now. Delete it, unless you want it as it was."
        )
    new = sum(each.path in total.stats for each in plan.inputs)
    if 0 < new < len(indexes):
        notes.append(f"Written: {new:,}. Up to date already: {len(indexes) - new:,}.")
    return summaries.of_files(plan, status, indexes, rejects, total.details(), notes)


def summarize(results: Iterable[Result], run: Run) -> None:
    """The pipeline's last step."""
    run.require_current()
    plan = run.load(LISTED.whole)
    plan.result = Result.total([plan.result, *results])
    plan.result.inputs = len(plan.result.stats)
    plan.result.check_counts(plan.count)
    if plan.config.prune:
        for path in plan.for_review.orphans:
            storage.remove(path)
            storage.remove(file_manifest_path(path))
    run.save(SUMMARY, _summary(plan, "done"))


def _plan(found: Plan[IndexConfig]) -> Summary:
    found.estimate = estimate_indexes(found)
    summary = summaries.of_estimate(found, "planned")
    changes = _changes(found)
    check_rejects(summary.rejects, summary.inputs, found.config.max_rejects)
    if found.config.check_disk:
        require_space([(found.destination.folder, summary.bytes)])
    return summary.model_copy(update={"changes": changes})


def _settle_rejects(summary: Summary, found: Plan[IndexConfig]) -> None:
    allowed, rejects = found.config.max_rejects, summary.rejects
    if rejects:
        storage.write_bytes(found.destination.rejects_path, encode_rejects(rejects))
    else:
        storage.remove(found.destination.rejects_path)
    if not summary.files or (allowed != "all" and len(rejects) > allowed):
        others = f" The other {summary.files:,} are done." if summary.files else ""
        message = f"{len(rejects):,} of {summary.inputs:,} inputs rejected.{others}"
        message += "".join(f"\nNote: {note}" for note in summary.details.notes)
        raise RecordmillError(message, rejects)


def _run(found: Plan[IndexConfig], run_pipeline: Callable[[], Summary]) -> Summary:
    present, changes = found.for_review, _changes(found)
    try:
        if found.inputs or (found.config.prune and present.orphans):
            summary = run_pipeline()
        else:
            summary = _summary(found, "up to date")
            clear_work(found.destination)
    finally:
        for folder in present.staging_folders:
            storage.remove_tree(folder)
    if summary.status == "dry run":
        return summary
    _settle_rejects(summary, found)
    return summary.model_copy(update={"changes": changes})


INDEX_COURSE = Course(complete_listing=lambda _: None, plan=_plan, run=_run)
