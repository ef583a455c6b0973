"""Going on from the units that a stopped run finished.

Each leaves its tally beside its scratch files, as JSON, under a name that only the same unit of the
same plan has. The files are checked before they are trusted.
"""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from recordmill.dataset.checksums import Checksum
from recordmill.engine.books import Tally
from recordmill.engine.entries import Entry, Part, Span
from recordmill.engine.inputs import may_have_passed
from recordmill.engine.notes import FINISHED, read_note, write_note
from recordmill.engine.parts import read_part
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.errors import RecordmillError, Reject
from recordmill.formats import storage

_RESUMED = "resumed"

Work = Callable[[Unit, Run, Tally], None]
Joined = Mapping[str, tuple[str, int]]


def _plain(tally: Tally) -> dict[str, Any]:
    def name(path: str) -> str:
        return storage.split(path)[1]

    return {
        "totals": [tally.inputs, tally.records],
        "rejects": [list(map(dataclasses.astuple, tally.rejects)), tally.rejected],
        "entries": {
            key: [each.records, each.remarks, each.facts, each.fingerprint]
            + [(name(span.file), *span[1:]) for span in each.spans]
            for key, each in tally.entries.items()
        },
        "images": {key: each.images for key, each in tally.entries.items() if each.images},
        "parts": [dataclasses.asdict(replace(each, path=name(each.path))) for each in tally.parts],
        "counts": list(tally.counts.items()),
        "findings": list(tally.findings.items()),
        "digests": tally.digests.hex(),
    }


def tally_of(note: dict[str, Any], scratch: str, joined: Joined) -> Tally:
    def path(name: str) -> str:
        return storage.join(scratch, storage.split(name)[1])

    tally, (rejects, rejected) = Tally(), note["rejects"]
    for name, (records, remarks, facts, fingerprint, *rows) in note["entries"].items():
        spans = [Span(path(file), *rest) for file, *rest in rows]
        images = note.get("images", {}).get(name, "")
        tally.enter(Input(name), Entry(records, remarks, facts, spans, fingerprint, True, images))
    for each in note["parts"]:
        sums = {key: Checksum(**each[key]) for key in ("stored", "inflated")}
        blocks = tuple(map(tuple, each["blocks"]))
        place = {"path": path(each["path"]), "joined": joined.get(each["path"])}
        tally.parts.append(Part(**each | sums | place | {"blocks": blocks}))
    tally.inputs, tally.records = note["totals"]
    tally.rejects, tally.rejected = [Reject(*each) for each in rejects], rejected
    tally.counts, tally.findings = Counter(dict(note["counts"])), dict(note["findings"])
    tally.digests = bytearray.fromhex(note.get("digests", ""))
    return tally


def _may_be_stale(tally: Tally, plan: Plan[Any]) -> bool:
    is_stale = plan.job.is_stale
    if is_stale is None:
        return False
    # A reject does not say what else it depended on.
    return bool(tally.rejects) or any(is_stale(plan, each.facts) for each in tally.entries.values())


def _recalled(path: str, run: Run) -> Tally | None:
    if not run.plan.resumes or not (note := read_note(path)):
        return None
    tally = tally_of(note, run.scratch, run.get("joined", keep=True))
    if _may_be_stale(tally, run.plan):
        return None
    try:
        for part in tally.parts:
            for _ in read_part(part):
                pass
    except (FileNotFoundError, RecordmillError):
        return None
    return None if any(map(may_have_passed, tally.rejects)) else tally


def resumable(work: Work, step: str = "") -> Work:
    """Skips a unit that was finished before.

    `work` lists its scratch files in the tally's parts. The keys of its counts and findings must be
    text or numbers, and their values plain data.
    """
    step = step or work.__name__

    def resumed(unit: Unit, run: Run, tally: Tally) -> None:
        plan, inputs = run.plan, [each.fingerprint() for each in unit.inputs]
        # An update numbers its parts otherwise than --compact does, with the same settings.
        place = unit.order, unit.series, unit.shard, run.sizes_shards
        key = repr((plan.work_key, step, place, inputs))
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        path = storage.join(run.scratch, name + FINISHED)
        if finished := _recalled(path, run):
            tally.add(finished)
            tally.is_resumed = True
            # Not every step's tallies reach the commit.
            run.put(f"{_RESUMED}/{name}", None)
        else:
            work(unit, run, tally)
            write_note(
                path, {"signature": plan.signature, "work_key": plan.work_key} | _plain(tally)
            )

    return resumed


def reused_count(books: Tally, run: Run) -> int:
    """Counts inputs, or in a job that does not convert them one by one, units."""
    if books.entries:
        return sum(each.is_reused for each in books.entries.values())
    return sum(1 for _ in storage.list_files(storage.join(run.handoffs, _RESUMED)))
