"""Publishing: staged files take their final names, and the manifest is written last.

A runner may repeat the commit, or run two attempts at once, so every step here is safe to redo.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from recordmill import storage
from recordmill.datasets.checksums import ends_crc32
from recordmill.datasets.documents import encode_document, encode_rejects, read_manifest
from recordmill.datasets.inputs import check_unchanged, map_inputs
from recordmill.datasets.layout import OWN_FOLDER, block_table_path
from recordmill.datasets.ledger import Books, Entry, StagedFile, balance_books
from recordmill.datasets.parts import stage_bytes
from recordmill.datasets.published import Place
from recordmill.datasets.run import Run
from recordmill.errors import InputError, RecordmillError
from recordmill.schemas.manifest import Journal, Manifest, OutputFile, Stored
from recordmill.version import VERSION


def commit(entries: Iterable[Entry], run: Run) -> None:
    """Publishes the run. The staging folder stays, since a restarted job would need it."""
    if not _is_published(run):
        try:
            _publish(balance_books(entries, run), run)
        except FileNotFoundError as error:
            raise _superseded(run) from error
    storage.remove(run.destination.journal_path)


def _superseded(run: Run) -> RecordmillError:
    return RecordmillError(
        f"{run.staging} was emptied before the run could publish it, probably by a later run on "
        "the same output. Do not let runs on one output overlap."
    )


def _is_published(run: Run) -> bool:
    manifest = read_manifest(run.destination)
    return manifest is not None and manifest.run_id == run.id


def _check_inputs(run: Run) -> None:
    try:
        check_unchanged(run.shared_files.load())
    except InputError as error:
        message = "An input changed while it was being read. Nothing was written. Run again."
        raise RecordmillError(message, [error.reject]) from error


def _described(staged: StagedFile, run: Run) -> OutputFile:
    try:
        ends = ends_crc32(staged.path, staged.file.bytes)
    except FileNotFoundError:
        # Another attempt has moved it.
        ends = ends_crc32(run.destination.path(staged.file.name), staged.file.bytes)
    return staged.file.model_copy(update={"ends_crc32": ends})


def _stage_own_files(books: Books, run: Run) -> dict[str, StagedFile | None]:
    """Returns what belongs at each path in the own folder, if anything."""
    destination = run.destination
    contents = {
        destination.rejects_path: encode_rejects(books.rejects),
        destination.catalogue_path: storage.read_bytes(run.catalogue)
        if storage.stat(run.catalogue)
        else b"",
    }
    return {
        path: stage_bytes(storage.split(path)[1], "json", data, run) if data else None
        for path, data in contents.items()
    } | {
        block_table_path(destination.path(each.file.name)): each.block_table for each in books.files
    }


def _publish(books: Books, run: Run) -> None:
    destination, origin = run.destination, run.origin.load()
    _check_inputs(run)
    new_names = [staged.file.name for staged in books.files]
    old_names = Place.of(destination).names_to_replace(
        origin.job, overwrite=run.overwrite, new=new_names
    )
    # Written ahead, so that publishing needs no more space and a full disk cannot stop it halfway.
    own_files = _stage_own_files(books, run)
    manifest = Manifest(
        **dict(origin),
        tool_version=VERSION,
        run_id=run.id,
        files=map_inputs(
            lambda each: _described(each, run), books.files, is_remote=storage.is_url(run.staging)
        ),
        own_files=[staged.file for staged in own_files.values() if staged],
        globs=list(destination.globs),
        rejects=len(books.rejects),
        details=books.details,
    )
    staged_manifest = _stage(manifest, run)
    staged_journal = _stage(Journal(run_id=run.id, names=sorted(old_names.union(new_names))), run)
    stale = [destination.path(name) for name in old_names.difference(new_names)]
    changes = dict.fromkeys([*stale, *map(block_table_path, stale)]) | own_files
    changes |= {destination.path(staged.file.name): staged for staged in books.files}

    if not storage.stat(run.origin.path):
        raise _superseded(run)
    own = destination.path(OWN_FOLDER)
    storage.move(staged_journal, destination.journal_path)
    storage.sync(own)
    with ThreadPoolExecutor(storage.PARALLEL_REQUESTS) as pool:
        list(pool.map(lambda path: _put(changes[path], path), changes))
    for folder in {own, *(storage.split(destination.path(name))[0] for name in new_names)}:
        storage.sync(folder)
    storage.move(staged_manifest, destination.manifest_path)
    storage.sync(own)


def _stage(document: Stored, run: Run) -> str:
    return stage_bytes("document", "json", encode_document(document), run).path


def _put(staged: StagedFile | None, target: str) -> None:
    if staged is None:
        storage.remove(target)
        return
    try:
        storage.move(staged.path, target)
    except FileNotFoundError:
        moved = storage.stat(target)
        if moved is None or moved.size != staged.file.bytes:
            raise
