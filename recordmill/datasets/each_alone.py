"""Committing file by file, for jobs in which each input has an output of its own."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from isal import isal_zlib

from recordmill import storage
from recordmill.datasets.checksums import mismatch
from recordmill.datasets.documents import encode_document, encode_rejects
from recordmill.datasets.layout import Destination, own_folder, receipt_path
from recordmill.datasets.ledger import Remarks
from recordmill.datasets.published import fingerprint
from recordmill.datasets.run import Handoff, Run
from recordmill.errors import RecordmillError, Reject
from recordmill.schemas.manifest import OutputFile, Receipt
from recordmill.storage import FileInfo


def staging_folder(own: str, job: str) -> str:
    """Outputs may lie on several disks, and a rename cannot cross from one to another."""
    return storage.join(own, f"{job}.staging")


def is_current(
    receipt: Receipt, config: dict[str, Any], source: FileInfo, output: FileInfo
) -> bool:
    if (receipt.config, receipt.fingerprint) != (config, fingerprint([source])):
        return False
    return not mismatch(output.path, output.size, receipt.file)


def publish(
    path: str,
    data: bytes | memoryview,
    records: int,
    config: dict[str, Any],
    source: FileInfo,
    run: Run,
    *,
    is_ours: bool = True,
) -> Receipt:
    """Writes an index and then its receipt. Someone else's gets only the receipt."""
    name, crc32 = storage.split(path)[1], isal_zlib.crc32(data)
    file = OutputFile(name=name, format="index", records=records, bytes=len(data), crc32=crc32)
    if is_ours:
        write_synced(path, data, run)
    receipt = Receipt(
        job="index", config=config, fingerprint=fingerprint([source]), file=file, is_ours=is_ours
    )
    write_receipt(path, receipt, run)
    return receipt


def write_receipt(path: str, receipt: Receipt, run: Run) -> None:
    write_synced(receipt_path(path), encode_document(receipt), run)


def write_synced(path: str, data: bytes | memoryview, run: Run) -> None:
    if storage.is_url(path):
        storage.write_bytes(path, data)
    else:
        staging = staging_folder(own_folder(path), run.destination.name)
        storage.write_bytes(staged := storage.join(staging, uuid.uuid4().hex), data, durable=True)
        storage.move(staged, path)


@dataclass(frozen=True)
class Outcome:
    """What became of a run's inputs."""

    files: int
    records: int
    bytes: int
    rejects: list[Reject]
    notes: list[str]

    @classmethod
    def of(cls, entries: Iterable[Receipt | Reject | Remarks]) -> "Outcome":
        files = records = size = 0
        rejects, remarks = [], Remarks()
        for entry in entries:
            if isinstance(entry, Reject):
                rejects.append(entry)
            elif isinstance(entry, Remarks):
                remarks.update(entry)
            else:
                files, records, size = (
                    files + 1,
                    records + entry.file.records,
                    size + entry.file.bytes,
                )
        return cls(files, records, size, sorted(rejects), remarks.notes())


def _outcome_path(run: Run) -> str:
    return storage.join(run.staging, "outcome")


def report(entries: Iterable[Receipt | Reject | Remarks], run: Run) -> None:
    """The last step: leaves the outcome for the driver."""
    Handoff.write(_outcome_path(run), Outcome.of(entries), Outcome)


def read_outcome(run: Run, expected_inputs: int) -> Outcome:
    outcome = Handoff(_outcome_path(run), Outcome).load()
    if outcome.files + len(outcome.rejects) != expected_inputs:
        raise RecordmillError(
            f"The books do not balance: of {expected_inputs:,} inputs, {outcome.files:,} were "
            f"converted and {len(outcome.rejects):,} rejected. Please report this as a bug."
        )
    return outcome


def store_rejects(destination: Destination, rejects: list[Reject]) -> str | None:
    if not rejects:
        storage.remove(destination.rejects_path)
        return None
    storage.write_bytes(destination.rejects_path, encode_rejects(rejects))
    return destination.rejects_path
