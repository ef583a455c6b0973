"""Patches with the keys that order them. The keys are known before any is cut."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.disk_space import require_space
from recordmill.dataset.mixes import record_keys
from recordmill.engine.placing import Coming, can_be_placed, make_places
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.run import Run
from recordmill.engine.shuffle import MixedShard
from recordmill.engine.sorted_chunks import LAST_KEY, KeyedFrames, framed
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.files import blaming
from recordmill.jobs.patches.cutting import Patches, patch_records
from recordmill.jobs.patches.statistics import Watcher, watch_kept_shard
from recordmill.schemas.patches import PatchesConfig


def record_keys_of(
    counts: Sequence[tuple[str, int]], config: PatchesConfig
) -> list[NDArray[np.uint64]]:
    """From one series' names and numbers of patches, returns the keys that order the records."""
    if config.shuffle:
        return [record_keys(config.seed, name, count) for name, count in counts]
    edges = np.cumsum([count for _, count in counts])
    step = np.uint64(LAST_KEY // max(int(edges[-1]), 1))
    keys = np.arange(edges[-1], dtype=np.uint64) * step + step // np.uint64(2)
    return np.split(keys, edges[:-1])


def _keyed_payloads(
    task: Task[dict[str, Patches]], run: Run, result: Result
) -> Iterator[tuple[int, bytes]]:
    for each in task.inputs:
        patches = task.part[each.name]
        entry = Entry(records=len(patches.keys))
        try:
            with blaming(each.path):
                payloads = patch_records(each, patches, run.plan, entry)
                for key, payload in zip(patches.keys.tolist(), payloads, strict=True):
                    yield key, payload + each.extra
        except InputError as error:
            result.parts.append((each.name, each.reject_for(error)))
        else:
            result.parts.append((each.name, entry))
            if patches.is_first:
                result.read_digests(each)


def cut_patches(task: Task, run: Run, result: Result) -> Iterator[tuple[int, KeyedFrames]]:
    """Of a shard that an update keeps, it only takes the statistics."""
    if isinstance(task.part, MixedShard):
        watch_kept_shard(task, run, result)
        return
    # Placed records are not read again, and then no input can be left out.
    watcher = Watcher(run.plan, task.series) if run.plan.places else None
    for batch in framed(_keyed_payloads(task, run, result)):
        if watcher:
            watcher.watch(batch)
        yield task.series, batch
    if watcher:
        watcher.enter(task, result)


def to_be_placed(tasks: Iterable[Task], plan: Plan[PatchesConfig]) -> list[Coming]:
    """Returns all records that are to be written, or none unless they can go to their places."""
    coming = []
    for task in tasks:
        if isinstance(task.part, MixedShard) and not task.part.is_kept:
            return []
        for each in task.inputs:
            patches: Patches = task.part[each.name]
            if patches.sizes is None:
                return []
            coming.append(Coming(task.series, patches.keys, patches.sizes))
    return coming if can_be_placed(coming, plan) else []


def prepare_places(plan: Plan[PatchesConfig], run: Run) -> None:
    plan.tasks = list(plan.tasks)
    coming = to_be_placed(plan.tasks, plan) if run.is_local else []
    if coming:
        plan.places = run.hand_off(make_places(coming, plan, run))
    elif not plan.estimate.scratch_bytes:
        # The plan counted on placing them.
        size = max(plan.estimate.bytes - sum(file.bytes for file in plan.all_kept_shards()), 0)
        plan.estimate = plan.estimate._replace(scratch_bytes=size)
        if plan.config.check_disk:
            require_space([(run.scratch, size if run.is_local else 2 * size), (run.staging, size)])
