"""Checking one file, and publishing its index."""

from isal import isal_zlib

from recordmill.dataset.documents import encode_document, read_receipt
from recordmill.dataset.layout import own_folder, receipt_path
from recordmill.engine.books import Published, Tally
from recordmill.engine.groups import Group, publish
from recordmill.engine.plan import Plan
from recordmill.engine.published import fingerprint
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.files import check_unchanged
from recordmill.formats.storage import FileInfo
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.formats.tfrecord.index import Index, build_index
from recordmill.formats.tfrecord.index_files import encode_index, index_path, read_index
from recordmill.schemas.manifest import OutputFile, Receipt
from recordmill.schemas.reading import IndexConfig


def index_staging(path: str, job: str) -> str:
    return storage.join(own_folder(path), f"{job}.staging")


def _publish_index(
    path: str, data: Bytes, records: int, source: FileInfo, config: IndexConfig, is_ours: bool
) -> Receipt:
    """Someone else's index gets only a receipt."""
    name, crc32 = storage.split(path)[1], isal_zlib.crc32(data)
    receipt = Receipt(
        job=config.job,
        config={"format": config.format},
        fingerprint=fingerprint([source]),
        source=source.path,
        file=OutputFile(name=name, format="index", records=records, bytes=len(data), crc32=crc32),
        is_ours=is_ours,
    )
    document = receipt_path(path), encode_document(receipt)
    changes = [{path: data}] if is_ours else []
    publish(Group(index_staging(path, config.job), changes, document))
    return receipt


def _agrees(path: str, index: Index) -> bool:
    try:
        return index.agrees_with(read_index(path))
    except InputError:
        return False


def _index_file(data: Input, config: IndexConfig) -> Receipt:
    path = index_path(data.path, config.format, config.output_dir)
    index = build_index(data.path, config, with_locations=config.format == "slideflow")
    check_unchanged(data.files)
    content: Bytes = encode_index(index, config.format)
    is_ours = True
    if (
        not config.overwrite
        and storage.stat(path)
        and not getattr(read_receipt(path), "is_ours", False)
    ):
        if not _agrees(path, index):
            reason = f"its index {path}, which recordmill did not write, is stale."
            raise InputError(data.path, reason, "Pass --overwrite to replace it.")
        # The very bytes that we would write are ours, from a run killed before its receipt.
        present = storage.read_bytes(path)
        content, is_ours = present, present == content
    try:
        return _publish_index(path, content, len(index), data.files[0], config, is_ours)
    except PermissionError as error:
        reason = f"its index cannot be written: {error.filename}: {error.strerror}."
        raise InputError(data.path, reason, "Pass --output_dir.") from error


def index_files(unit: Unit, run: Run, tally: Tally) -> None:
    """Safe to repeat."""
    for data in unit.inputs:
        run.require_current()
        with tally.attempt(data) as own:
            own.published[data.path] = Published.of(_index_file(data, run.plan.config))
        run.events.advance("Indexing", data.size)


def prune_indexes(plan: Plan[IndexConfig], run: Run, books: Tally) -> None:
    for path in plan.file_by_file.gone if plan.file_by_file and plan.config.prune else ():
        storage.remove(path)
        storage.remove(receipt_path(path))
