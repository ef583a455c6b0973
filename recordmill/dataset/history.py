"""Looking at a dataset's versions, going back to one, and deleting old ones."""

import contextlib
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from recordmill import storage
from recordmill.dataset.catalogue import (
    GONE,
    Catalogue,
    CatalogueRow,
    vouched_catalogue,
    write_catalogue,
)
from recordmill.dataset.checksums import described, mismatch
from recordmill.dataset.commit import commit_version, finish_commit, latest_version, link_names
from recordmill.dataset.difference import Difference
from recordmill.dataset.layout import Destination
from recordmill.dataset.locking import locked
from recordmill.dataset.manifests import encode_stored
from recordmill.dataset.outputs import Output, outputs_in, read_output
from recordmill.dataset.store import remove_unused_shards
from recordmill.dataset.versions import (
    all_versions,
    id_of,
    shards_of,
    stored_numbers,
    version_numbers,
)
from recordmill.errors import RecordmillError, UsageError, some_of
from recordmill.formats.files import map_inputs
from recordmill.schemas.manifest import Changes, Manifest, OutputFile


def find_dataset(path: str) -> Destination:
    """`path` is a dataset's folder; or, if several share that, FOLDER/NAME or one of its files."""
    path = path.rstrip("/")
    outputs = outputs_in(path, lambda _: False)
    if len(outputs) > 1:
        names = some_of([storage.join(path, each.destination.name) for each in outputs], 10)
        raise UsageError(f"{path} holds several datasets. Name one: {names}.")
    if not outputs:
        folder, name = storage.split(path)
        beside = outputs_in(folder, lambda _: False)
        outputs = [each for each in beside if each.destination.name == name or path in each.paths]
    if not outputs:
        raise RecordmillError(
            f"{path} holds no dataset with versions. Give the folder that has .recordmill in it."
        )
    if outputs[0].fault:
        raise RecordmillError(str(outputs[0].fault), code="damaged_output")
    return outputs[0].destination


def describe_versions(destination: Destination) -> list[dict[str, Any]]:
    """`own_bytes` is the disk that no other version shares."""
    versions = all_versions(destination)
    if not versions:
        versions = [_version_of(read_output(destination.folder, destination.name))]
    users = Counter(shard for version in versions for shard in shards_of(version))
    rows = []
    for version in versions:
        size = sum(file.bytes for file in version.files)
        shards = shards_of(version)
        own = sum(shards[shard] for shard in shards if users[shard] == 1) if shards else size
        rows.append(
            {
                "version": version.dataset_version,
                "id": id_of(version),
                "created": version.created,
                "inputs": version.inputs - version.rejects,
                "records": sum(file.records for file in version.files),
                "splits": version.splits,
                "files": len(version.files),
                "bytes": size,
                "own_bytes": own,
                "changes": version.changes.model_dump(exclude={"reused"}),
                "restores": version.restores,
            }
        )
    return rows


def what_changed(version: Mapping[str, Any]) -> str:
    """Takes one of `describe_versions`."""
    counts = [f"{count:,} {kind}" for kind, count in version["changes"].items() if count]
    if version["restores"]:
        counts.insert(0, f"checkout of {version['restores']}")
    return ", ".join(counts) or ("settings" if version["version"] > 1 else "")


def _version_of(output: Output) -> Manifest:
    assert isinstance(output.manifest, Manifest)
    return output.manifest


def _converted(output: Output) -> Iterator[CatalogueRow]:
    catalogue = vouched_catalogue(output)
    if catalogue is None:
        raise RecordmillError(
            f"Version {_version_of(output).dataset_version} of the dataset in "
            f"{output.destination.folder} has no list of its inputs, so it cannot be compared."
        )
    return catalogue.converted_rows()


def _has_cells(output: Output) -> bool:
    catalogue = vouched_catalogue(output)
    return bool(catalogue and catalogue.header.columns)


def _compare_inputs(old: Output, new: Output) -> Difference:
    if _version_of(old).is_of_rows and _version_of(new).is_of_rows:
        from recordmill.dataset.row_history import compare_row_tables

        return compare_row_tables(old, new)
    # Without the rest of each row, of which there may be millions.
    has_cells = all(_has_cells(each) for each in (old, new))

    def state_of(row: CatalogueRow) -> int:
        return hash((row.fingerprint, row.label, *row.cells) if has_cells else row.fingerprint)

    before = {row.name: (row.split, state_of(row), row.content) for row in _converted(old)}
    difference, unknown = Difference(), []

    def compare_splits(name: str, old_split: str, new_split: str) -> None:
        if old_split != new_split:
            difference.moved.append(name)
            difference.splits[name] = old_split, new_split

    for row in _converted(new):
        if row.name not in before:
            unknown.append((row.name, row.split, row.content))
            continue
        split, state, _ = before.pop(row.name)
        compare_splits(row.name, split, row.split)
        if state != state_of(row):
            difference.changed.append(row.name)

    gone_by_content = defaultdict(list)
    for name in sorted(before, reverse=True):
        gone_by_content[before[name][2]].append(name)
    for name, split, content in sorted(unknown):
        if content and gone_by_content[content]:
            old_name = difference.earlier_names[name] = gone_by_content[content].pop()
            difference.renamed.append(name)
            compare_splits(name, before.pop(old_name)[0], split)
        else:
            difference.added.append(name)
    difference.removed = sorted(before)
    difference.changed.sort()
    difference.moved.sort()
    return difference


def compare_versions(destination: Destination, first: int, second: int) -> Difference:
    outputs = [read_output(destination.folder, destination.name, each) for each in (first, second)]
    difference = _compare_inputs(*outputs)
    old, new = map(_version_of, outputs)
    settings = [each.config | {"revision": each.revision, "code": each.code} for each in (old, new)]
    # A setting that only one has did not exist when the other was written.
    for name in sorted(settings[0].keys() & settings[1].keys()):
        if settings[0][name] != settings[1][name]:
            difference.settings[name] = settings[0][name], settings[1][name]
    if old.class_names != new.class_names:
        difference.classes = old.class_names, new.class_names
    return difference


def _sources(output: Output) -> dict[str, str]:
    """Returns where each file of a version is stored. Raises if one is not as it should be."""
    version = _version_of(output)
    files = output.destination.files_of(version)
    sources = {path: output.stored_path(path) for path in files}
    for path, source in sources.items():
        present = storage.stat(source)
        reason = mismatch(source, present and present.size, files[path])
        if reason:
            raise RecordmillError(
                f"Version {version.dataset_version} is damaged. {source}, which holds "
                f"{files[path].name}: {reason} Restore it from a backup.",
                code="damaged_output",
            )
    return sources


@contextlib.contextmanager
def changing(destination: Destination) -> Iterator[None]:
    """Holds the lock, and first finishes a commit that was stopped."""
    with locked(destination):
        finish_commit(destination)
        yield


def _with_later_inputs(wanted: Catalogue, current: Catalogue, path: str, name: str) -> OutputFile:
    """Writes a catalogue in which later inputs keep their splits, for the next run."""

    def rows() -> Iterator[CatalogueRow]:
        listed = set()
        for row in wanted.rows():
            listed.add(row.name)
            yield row
        for row in current.rows():
            if row.name not in listed and row.split:
                yield CatalogueRow(row.name, row.split, row.group, GONE, content=row.content)

    with storage.create(path, durable=True) as file:
        write_catalogue(wanted.header, rows(), file)
    return described(path, name, "json")


def _with_later_rows(wanted: Output, current: Output, path: str) -> OutputFile:
    """The same for a dataset of rows."""
    from recordmill.dataset.row_history import with_later_rows
    from recordmill.dataset.row_tables import write_table

    with storage.create(path, durable=True) as file:
        write_table(with_later_rows(wanted, current), file)
    return described(path, storage.split(wanted.destination.other_rows_path)[1], "parquet")


def _refuse_strangers(wanted: Output, current: Output) -> None:
    for path in sorted(wanted.paths - current.paths):
        if storage.stat(path):
            raise RecordmillError(
                f"{path} is no file of the current version, and the checkout needs its name. Move "
                "it away.",
                code="output_taken",
            )


def check_out(destination: Destination, number: int) -> Manifest:
    """Commits a new version that has the data of an earlier one, and returns it."""
    with changing(destination):
        wanted = read_output(destination.folder, destination.name, number)
        current = read_output(destination.folder, destination.name)
        version, sources = _version_of(wanted), _sources(wanted)
        old_names = [file.name for file in _version_of(current).files]
        if number == _version_of(current).dataset_version:
            link_names(destination, latest_version(destination) or version, old_names)
            return version
        _refuse_strangers(wanted, current)

        run_id, own_files, changes = uuid.uuid4().hex, version.own_files, Changes()
        staged = storage.join(destination.staging_root, run_id, "catalogue")
        catalogues = vouched_catalogue(wanted), vouched_catalogue(current)
        if catalogues[0] and catalogues[1]:
            path = destination.catalogue_path
            if version.is_of_rows and _version_of(current).is_of_rows:
                path, merged = (
                    destination.other_rows_path,
                    _with_later_rows(wanted, current, staged),
                )
            else:
                merged = _with_later_inputs(
                    catalogues[0], catalogues[1], staged, storage.split(path)[1]
                )
            own_files = [merged if each.name == merged.name else each for each in own_files]
            sources[path] = staged
            difference = _compare_inputs(current, wanted)
            changes = Changes(
                new=len(difference.added) + len(difference.renamed),
                changed=len(difference.changed),
                gone=len(difference.removed) + len(difference.renamed),
                moved=len(difference.moved),
            )
        news = {"run_id": run_id, "own_files": own_files, "changes": changes, "restores": number}
        try:
            return commit_version(destination, version.model_copy(update=news), sources, old_names)
        finally:
            storage.remove_tree(storage.split(staged)[0])


def check_out_to(destination: Destination, number: int, folder: str) -> Manifest:
    """Gives a version a folder of its own, in links, which no prune of the dataset touches."""
    output = read_output(destination.folder, destination.name, number)
    version, sources = _version_of(output), _sources(output)
    if storage.stat(folder) or any(storage.list_files(folder, recursive=True)):
        raise RecordmillError(
            f"{folder} is not empty. Choose a new folder for --to.", code="output_taken"
        )
    target = Destination(folder, destination.name, (), (), "")
    pairs = list(zip(sources.values(), target.files_of(version), strict=True))
    map_inputs(lambda pair: storage.link(*pair), pairs, is_remote=True)
    plain = {
        key: [file.model_copy(update={"shard": ""}) for file in getattr(version, key)]
        for key in ("files", "own_files")
    }
    storage.write_bytes(target.manifest_path, encode_stored(version.model_copy(update=plain)))
    return version


def delete_old_versions(destination: Destination, keep: int) -> tuple[list[int], int]:
    """Returns the versions that went, and the bytes of their shards. The caller holds the lock."""
    old = stored_numbers(destination)[:-keep]
    # The versions first, so that a kill leaves none that lacks a shard.
    for number in old:
        storage.remove(destination.version_path(number))
    return old, remove_unused_shards(destination)


def prune(destination: Destination, keep: int) -> dict[str, Any]:
    with changing(destination):
        deleted, freed = delete_old_versions(destination, keep)
        return {"deleted": deleted, "kept": version_numbers(destination), "freed_bytes": freed}
