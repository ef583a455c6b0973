"""Mixing records when an input is too large for one worker, and so is cut in shares.

The records' keys are known beforehand. So an input that fails in one share is left out of all, and
where the sizes are known too, `placing` writes each record just once.
"""

import functools
import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from recordmill.engine import mixing, placing
from recordmill.engine.books import Tally, check_rejects
from recordmill.engine.entries import Entry
from recordmill.engine.mixes import record_keys
from recordmill.engine.mixing import Keyed
from recordmill.engine.parts import Batch
from recordmill.engine.plan import Plan
from recordmill.engine.resume import resumable
from recordmill.engine.run import Run, require_space
from recordmill.engine.units import Input, Unit
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats import storage
from recordmill.formats.files import blaming, check_unchanged, map_inputs
from recordmill.formats.tfrecord.framing import Bytes

SEEN = "seen"
_RESULTS = "results"

Cut = Callable[[Input, Any, Plan[Any], Entry], Iterable[bytes]]
"""Yields the records of an input's share, from the share's part."""


class Share(NamedTuple):
    """Some of an input's records. A unit's part has one for each of its inputs, by name."""

    part: Any
    keys: NDArray[np.uint64]
    sizes: NDArray[np.int64] | None
    """Of the payloads, if they can be known."""


class Watcher(Protocol):
    """Sees each record of a series that is published, once, in no promised order."""

    def add(self, key: int, payload: Bytes) -> None: ...

    def result(self) -> Any:
        """Returns plain data, which `seen` gives to the job's review."""


Watch = Callable[[Plan[Any], int], Watcher]


def seen(books: Tally) -> Iterator[tuple[int, Any]]:
    """Yields each watcher's series and result."""
    return (tuple(value) for key, value in books.findings.items() if str(key).startswith(SEEN))


def series_keys(inputs: Sequence[tuple[str, int]], config: Any) -> list[NDArray[np.uint64]]:
    """From one series' names and record counts, returns the keys that order the records."""
    if config.shuffle:
        return [record_keys(config.seed, name, count) for name, count in inputs]
    edges = np.cumsum([count for _, count in inputs])
    step = np.uint64((2**64 - 1) // max(int(edges[-1]), 1))
    return np.split(np.arange(edges[-1], dtype=np.uint64) * step + step // np.uint64(2), edges[:-1])


def _shares(plan: Plan[Any]) -> Iterator[tuple[int, str, Share]]:
    """Yields those whose records are to be written."""
    for unit in plan.units:
        for name, share in unit.part.items():
            entry = plan.tally.entries.get(name)
            if not (entry and entry.is_kept):
                yield unit.series, name, share


def can_be_placed(plan: Plan[Any]) -> bool:
    """A reject that the run survives would leave holes in the files."""
    sizes = [share.sizes for _, _, share in _shares(plan)]
    is_all_or_nothing = plan.config.max_rejects == len(plan.tally.rejects) or len(plan.inputs) == 1
    known = [each for each in sizes if each is not None]
    return is_all_or_nothing and len(known) == len(sizes) and placing.pays(plan.destination, known)


def prepare_shares(plan: Plan[Any], run: Run) -> None:
    shares = list(_shares(plan))
    run.put("keys", [(name, share.keys) for _, name, share in shares])
    if run.is_local and can_be_placed(plan):
        known = [(at, each.keys, each.sizes) for at, _, each in shares if each.sizes is not None]
        run.put("slots", placing.make_slots(known, plan, run))
        return
    run.put("slots", None)
    if plan.config.check_disk and not plan.forecast.scratch_bytes:
        size = plan.forecast.bytes - sum(staged.file.bytes for _, staged in plan.kept_files)
        require_space([(run.scratch, 2 * size), (run.staging, size)])


def _keyed(cut: Cut, unit: Unit, run: Run, tally: Tally) -> Iterator[tuple[int, Bytes]]:
    results = tally.findings[_RESULTS] = []
    for each in unit.inputs:
        share, entry = unit.part[each.name], Entry()
        try:
            with blaming(each.path):
                payloads = cut(each, share.part, run.plan, entry)
                for key, payload in zip(share.keys.tolist(), payloads, strict=True):
                    yield key, payload + each.extra
        except InputError as error:
            path, reason, remedy = error.reject.path, error.reject.reason, error.reject.remedy
            tally.reject(each.name, Reject(path, each.about + reason, remedy))
        else:
            results.append([each.name, len(share.keys), entry.remarks])


def _watched(keyed: Keyed, watch: Watch, unit: Unit, run: Run, tally: Tally) -> Keyed:
    watcher = watch(run.plan, unit.series)
    for key, payload in keyed:
        watcher.add(key, payload)
        yield key, payload
    # Kept shards and buckets are numbered by different steps.
    step = "kept" if mixing.is_of_a_kept_shard(unit) else "written"
    tally.findings[f"{SEEN} {step} {unit.order}"] = unit.series, watcher.result()


def _watch_kept_shard(watch: Watch, unit: Unit, run: Run, tally: Tally) -> None:
    try:
        for _ in _watched(mixing.unframed(mixing.carried(unit, run)), watch, unit, run, tally):
            pass
    except InputError as error:
        raise RecordmillError(
            f"{error.reject.path}, a shard of the last version: {error.reject.reason} Nothing was "
            "written. Run again with --compact, which converts its inputs again.",
            code="damaged_output",
        ) from error


def scatter(cut: Cut, watch: Watch, unit: Unit, run: Run, tally: Tally) -> None:
    """Writes a unit's records, or those of a file of the last run, to spills or to their places."""
    if mixing.is_of_a_kept_shard(unit):
        _watch_kept_shard(watch, unit, run, tally)
        return
    slots, is_cut = run.get("slots", keep=True), isinstance(unit.part, dict)
    keys = [unit.part[each.name].keys for each in unit.inputs] if is_cut else []

    def work(unit: Unit, run: Run, tally: Tally) -> None:
        keyed = (
            _keyed(cut, unit, run, tally) if is_cut else mixing.unframed(mixing.carried(unit, run))
        )
        if slots:
            slots.place(_watched(keyed, watch, unit, run, tally), unit, tally)
        else:
            batches = ((unit.series, each) for each in mixing.framed(keyed))
            mixing.spill_records(batches, unit, run, tally)

    # Which shares a unit has depends on the other inputs too.
    step = hashlib.sha256(b"".join([*keys, repr(slots and slots.digest).encode()])).hexdigest()
    resumable(work, step)(unit, run, own := Tally(unit.order))
    if slots and own.is_resumed and not slots.holds(keys, unit, own):
        work(unit, run, own := Tally(unit.order))
    tally.add(own)
    tally.is_resumed = own.is_resumed


def _changed(each: Input) -> Reject | None:
    try:
        check_unchanged(each.files)
    except InputError as error:
        return error.reject
    return None


def _books(tallies: Sequence[Tally], plan: Plan[Any]) -> Tally:
    """Enters each input once, as converted or as rejected."""
    rejects, entries, books = dict[str, Reject](), dict[str, Entry](), Tally()
    for tally in tallies:
        for name, reject in zip(tally.rejected, tally.rejects, strict=True):
            rejects.setdefault(name, reject)
        for name, records, remarks in tally.findings.get(_RESULTS, ()):
            entry = entries.setdefault(name, Entry(is_reused=True))
            entry.records += records
            entry.is_reused &= tally.is_resumed
            for remark in remarks:
                entry.remark(*remark)
        books.findings |= {
            key: each for key, each in tally.findings.items() if key.startswith(SEEN)
        }
    inputs = [each for each in plan.inputs if each.name in rejects or each.name in entries]
    is_remote = any(storage.is_url(each.path) for each in inputs[:1])
    for each, change in zip(inputs, map_inputs(_changed, inputs, is_remote=is_remote), strict=True):
        if fault := change or rejects.get(each.name):
            books.reject(each.name, fault)
        else:
            books.enter(each, entries[each.name])
    return books


class Settled(NamedTuple):
    """A unit's part: the name under which the run has the books, or a file to finish."""

    books: str = ""
    file: placing.PlacedFile | None = None


def gather(tallies: Iterable[Tally], run: Run) -> Iterator[Unit]:
    """Yields the buckets to mix, and units for `settle`."""
    tallies, plan = sorted(tallies, key=lambda each: each.order), run.get("plan")
    books, name = _books(tallies, plan), uuid.uuid4().hex
    check_rejects(plan.tally.rejects + books.rejects, plan.count, plan.config.max_rejects)
    run.put(name, books)
    yield Unit(part=Settled(books=name))
    if slots := run.get("slots"):
        yield from (Unit(part=Settled(file=file)) for file in slots.files(tallies, plan))
        return
    rejected = set(books.rejected)
    dropped = [keys for each, keys in (run.get("keys") if rejected else ()) if each in rejected]
    parts = [part for tally in tallies for part in tally.parts]
    yield from mixing.buckets(
        [Tally(records=books.records, parts=parts)], run, dropped, is_watched=True
    )


def is_settled(unit: Unit, _: int) -> int:
    return int(isinstance(unit.part, Settled))


def settle(unit: Unit, run: Run, tally: Tally) -> None:
    if unit.part.file:
        tally.files.append(unit.part.file.staged())
    else:
        tally.add(run.get(unit.part.books))


def mix_watched(watch: Watch, unit: Unit, run: Run, tally: Tally) -> Iterator[Batch]:
    return mixing.mix(
        unit, run, tally, functools.partial(_watched, watch=watch, unit=unit, run=run, tally=tally)
    )
