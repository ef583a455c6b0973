"""What the driver does for a dataset: it runs the pipeline, unless that is up to date."""

import gc
import itertools
import os
from collections.abc import Callable
from typing import Any

from recordmill import storage
from recordmill.dataset.damage import is_marked_as_damaged
from recordmill.dataset.disk_space import require_space
from recordmill.dataset.history import delete_old_versions
from recordmill.dataset.manifests import read_manifest, read_rejects
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import Place, protect_inputs
from recordmill.dataset.staging import clear_work, local_scratch
from recordmill.dataset.versions import history_bytes
from recordmill.engine import summaries
from recordmill.engine.guards import Comparison, compare
from recordmill.engine.job import Course
from recordmill.engine.kept_shards import destination_for_update
from recordmill.engine.plan import Plan
from recordmill.engine.planning import arrange_here
from recordmill.engine.reuse import look_up
from recordmill.errors import Reject
from recordmill.inputs.identity import digest_of_files, digest_of_names, identify
from recordmill.inputs.known_digests import save_entries
from recordmill.inputs.listing import may_have_passed
from recordmill.inputs.log import check_rejects
from recordmill.packed import MOST_UNPACKED, Packed
from recordmill.schemas.manifest import Changes, Manifest
from recordmill.schemas.summary import Summary

_LONG_RUN_BYTES = 10**9
_LONG_RUN_INPUTS = 10_000
_QUICKLY_READ_BYTES = 64 << 20


def _identify(found: Plan[Any]) -> None:
    """Enters what is known of the inputs' content, and reads what tells a change from a copy."""
    parent, digests = Parent(found.destination), found.known_digests()
    found.inputs = inputs = list(found.inputs)
    is_local = not any(storage.is_url(file.path) for file in found.shared_files)
    is_small = sum(file.size for file in found.shared_files) <= _QUICKLY_READ_BYTES
    if parent.exists or (is_local and is_small):
        digests.read(found.shared_files)
    identify(inputs, parent, digests)
    found.shared_digest = digest_of_files(found.shared_files, found.config, digests)
    found.names_digest = digest_of_names(inputs)


def _check_place(plan: Plan[Any]) -> None:
    Place.of(plan.destination).names_to_replace(plan.config.job, overwrite=plan.config.overwrite)


def _current_manifest(
    found: Plan[Any], place: Place, *, saves_digests: bool = False
) -> Manifest | None:
    """Returns the last run's manifest if another run would give the same dataset."""
    last, config = place.manifest, found.config
    if config.force or found.is_outdated or getattr(config, "compact", False):
        return None
    if not last or not config.agrees_with(last.config):
        return None
    origin = config.job, found.job.revision, found.code, found.count or last.inputs
    if (last.job, last.revision, last.code, last.inputs) != origin or not place.is_whole():
        return None
    rejects = set(read_rejects(found.destination))
    if any(map(may_have_passed, rejects.difference(found.result.rejects))):
        return None
    fingerprint, entries = found.read_fingerprint(found.known_digests())
    if fingerprint != last.fingerprint:
        return None
    if saves_digests and found.result.digests:
        # Files were copied or touched, and the next run need not read them again.
        save_entries(found.destination, entries)
    return last


def with_history(summary: Summary, found: Plan[Any]) -> Summary:
    """Deletes the versions that `--keep_versions` does not keep, and says what the others hold."""
    destination, current = found.destination, read_manifest(found.destination)
    if found.config.keep_versions:
        delete_old_versions(destination, found.config.keep_versions)
    held = history_bytes(destination, current) if current else 0
    return summary.model_copy(update={"history_bytes": held})


def _changes_ahead(plan: Plan[Any]) -> Comparison:
    parent = Parent(plan.destination, plan.job.splits_in_records)
    reused = look_up(plan, parent, local_scratch(plan.destination)).reused_count()
    comparison = compare(plan, parent, reused, is_early=True)
    is_long = plan.estimate.bytes > _LONG_RUN_BYTES or plan.count > _LONG_RUN_INPUTS
    if is_long and any(series.shards == "auto" for series in plan.destination.series):
        comparison.notes.append(
            "If this run is killed, its work is lost, since Beam's sink picks the files. With a "
            "number for --shards, it would go on from where it stopped."
        )
    return comparison


def _complete_listing(found: Plan[Any]) -> None:
    found.destination = found.destination.sized(getattr(found.config, "shard_size", None))
    found.check_rejects()
    local_rejects = (each for each in found.result.rejects if os.path.isfile(each.path))
    rejected = filter(None, (storage.stat(each.path) for each in local_rejects))
    protect_inputs(found.destination, itertools.chain(found.files, rejected))
    _identify(found)
    if is_marked_as_damaged(found.destination):
        found.config = found.config.model_copy(update={"force": True})


def is_up_to_date(found: Plan[Any]) -> bool:
    return bool(_current_manifest(found, Place.of(found.destination)))


Foresee = Callable[[Plan[Any], bool], tuple[Summary, Comparison]]
"""From the listing, and whether it is up to date, what a run would write and change."""


def _foresee(found: Plan[Any], is_current: bool) -> tuple[Summary, Comparison]:
    if not is_current:
        found.destination = destination_for_update(found)
    arranged = arrange_here(found)
    if found.job.estimate:
        arranged.estimate = found.job.estimate(arranged)
    _check_place(arranged)
    comparison = Comparison(Changes(), []) if is_current else _changes_ahead(arranged)
    return summaries.of_estimate(arranged, "planned"), comparison


def plan_dataset(found: Plan[Any], foresee: Foresee = _foresee) -> Summary:
    config, place = found.config, Place.of(found.destination)
    last = _current_manifest(found, place)
    summary, (changes, notes) = foresee(found, bool(last))
    earlier_rejects = set[Reject]()
    if last:
        changes, notes = Changes(reused=last.inputs - last.rejects), []
        earlier_rejects = set(read_rejects(found.destination))
    rejects = sorted([*summary.rejects, *earlier_rejects.difference(summary.rejects)])
    check_rejects(rejects, summary.inputs, config.max_rejects)
    if config.check_disk:
        require_space([(found.destination.folder, summary.bytes + (summary.scratch_bytes or 0))])
    notes = [*summary.details.notes, *notes, *place.notes()]
    details = summary.details.model_copy(update={"notes": notes})
    return summary.model_copy(update={"rejects": rejects, "changes": changes, "details": details})


def _update_dataset(found: Plan[Any], run_pipeline: Callable[[], Summary]) -> Summary:
    manifest = _current_manifest(found, Place.of(found.destination), saves_digests=True)
    if manifest:
        rejects = read_rejects(found.destination)
        check_rejects(rejects, manifest.inputs, found.config.max_rejects)
        summary = summaries.of_manifest(found, manifest, rejects, "up to date")
        clear_work(found.destination)
    else:
        _check_place(found)
        found.destination = destination_for_update(found)
        # The driver holds these to the end, and workers load them.
        found.inputs, found.files = Packed(found.inputs), Packed(found.files)
        if len(found.inputs) > MOST_UNPACKED:
            # It also empties Python's lists of free tuples, which would pin all of that memory.
            gc.collect()
        summary = run_pipeline()
    return with_history(summary, found) if summary.dataset_version else summary


DATASET_COURSE = Course(_complete_listing, plan_dataset, _update_dataset)
