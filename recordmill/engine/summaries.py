"""A `Summary` from each way in which a job can end."""

import hashlib
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from recordmill.dataset.versions import id_of
from recordmill.engine.plan import Plan
from recordmill.errors import Reject
from recordmill.schemas.manifest import Details, Manifest, OutputFile
from recordmill.schemas.summary import Changes, Status, Summary


class Checksummed(Protocol):
    """A file of the output."""

    @property
    def name(self) -> str: ...
    @property
    def records(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def crc32(self) -> int: ...


def _fingerprint(files: Sequence[Checksummed]) -> str:
    """Piece by piece, and by one key at a time, since there may be millions."""
    ordered, digest = list(files), hashlib.sha256()
    for key in ("crc32", "bytes", "name"):
        ordered.sort(key=operator.attrgetter(key))
    for each in ordered:
        digest.update(repr((each.name, each.bytes, each.crc32)).encode())
    return digest.hexdigest()


def of_files(
    plan: Plan[Any],
    status: Status,
    files: Sequence[Checksummed],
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
        fingerprint=_fingerprint(files),
    )


def split_counts(plan: Plan[Any], files: Sequence[OutputFile] = ()) -> dict[str, dict[str, int]]:
    rejected, records = set(plan.result.rejected), Counter[str]()
    inputs = Counter(each.split for each in plan.inputs if each.split and each.name not in rejected)
    for file in files:
        if file.input:
            records[file.split] += file.records
            continue
        starting = [each for each in inputs if re.match(rf"{re.escape(each)}($|[-./])", file.name)]
        # A repacked dataset of one split may have a name of the user's own.
        candidates = list(inputs) if len(inputs) == 1 else starting
        records[max(candidates, key=len, default="")] += file.records
    return {
        split: {"inputs": count} | ({"records": records[split]} if files else {})
        for split, count in inputs.items()
    }


def of_estimate(plan: Plan[Any], status: Status, notes: Iterable[str] = ()) -> Summary:
    estimate, details = plan.estimate, plan.result.details()
    counts = [series.file_count for series in plan.destination.series]
    files = None if None in counts else sum(filter(None, counts))
    return Summary(
        job=plan.config.job,
        status=status,
        output=plan.destination.describe(files),
        inputs=plan.count,
        records=estimate.records,
        files=files if estimate.files is None else estimate.files,
        bytes=estimate.bytes,
        scratch_bytes=estimate.scratch_bytes,
        splits=split_counts(plan),
        rejects=sorted([*plan.result.rejects, *estimate.rejects]),
        details=Details(
            tables=details.tables | estimate.details.tables,
            notes=[*details.notes, *estimate.details.notes, *notes],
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
    # Where each input has a file of its own, the indexes beside those are not counted.
    files = [file for file in last.files if file.input] or last.files
    summary = of_files(plan, status, files, rejects, last.details, notes)
    changes = Changes(reused=last.inputs - last.rejects)
    version = {"dataset_version": last.dataset_version, "dataset_id": id_of(last)}
    return summary.model_copy(update={"splits": last.splits, "changes": changes} | version)
