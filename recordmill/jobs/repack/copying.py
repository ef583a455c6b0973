"""The last pass: frames go, as they are, to their shards or to the shuffle."""

from collections.abc import Iterable, Iterator

import numpy as np

from recordmill.engine import mixing
from recordmill.engine.books import Tally
from recordmill.engine.mixes import record_keys
from recordmill.engine.parts import Batch
from recordmill.engine.run import Run
from recordmill.engine.spills import KeyedFrames
from recordmill.engine.units import Unit
from recordmill.formats.tfrecord.framing import Frames
from recordmill.jobs.repack.choosing import DROPPED, Fates, total_fates
from recordmill.jobs.repack.plan import units_of


def units_after_choosing(tallies: Iterable[Tally], run: Run) -> Iterator[Unit]:
    total_fates(tallies, run)
    for stage in () if run.plan.config.shuffle else ("Writing", "Joining"):
        run.events.expect(stage, sum(Fates(run).totals), "records")
    return units_of(run.get("plan"))


def _kept(unit: Unit, run: Run, fates: Fates) -> Iterator[tuple[int, KeyedFrames]]:
    """Yields a copy of the records of each series. Their keys are 0 unless they are shuffled."""
    config = run.plan.config
    for first, frames in (each for stretch in unit.part for each in stretch.read(config)):
        own = fates.of(first, count := len(frames.ends))
        keys = np.zeros(count, np.uint64)
        keys = record_keys(config.seed, "", count, first) if config.shuffle else keys
        if (own == own[0]).all() and own[0] != DROPPED:
            yield int(own[0]), KeyedFrames(keys, Frames(bytes(frames.data), frames.ends))
            continue
        for series in np.unique(own[own != DROPPED]).tolist():
            yield series, KeyedFrames(keys[own == series], frames.picked(own == series))


def copy_in_order(unit: Unit, run: Run, _: Tally) -> Iterator[Batch]:
    """The shards of a series differ by at most one record."""
    fates = Fates(run)
    written, totals = fates.kept_before(unit.part[0].first), fates.totals
    for series, (_keys, frames) in _kept(unit, run, fates):
        shards, start = run.plan.destination.series[series].file_count or 1, 0
        while start < len(frames.ends):
            shard = written[series] * shards // totals[series]
            room = -(-(shard + 1) * totals[series] // shards) - written[series]
            some = frames.between(start, start := min(start + room, len(frames.ends)))
            written[series] += len(some.ends)
            yield Batch(
                series, shard, Frames(bytes(some.data), some.ends) if run.uses_the_sink else some
            )


def spill_shuffled(unit: Unit, run: Run, tally: Tally) -> None:
    held = mixing.held_bytes(run.plan.context.bytes)
    mixing.spill_records(_kept(unit, run, Fates(run)), unit, run, tally, held)
    # So that the next step knows how many records are left.
    tally.records = sum(part.records for part in tally.parts) - sum(e.records for e in unit.part)
