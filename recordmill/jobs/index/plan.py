"""Which files need an index."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from recordmill import storage
from recordmill.batches import runs_of, spaced
from recordmill.dataset.layout import FILE_MANIFEST_SUFFIX, Destination, own_folder
from recordmill.dataset.manifests import read_file_manifest
from recordmill.dataset.outputs import outputs_in
from recordmill.dataset.place import in_place, is_current
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.run import LISTED, Run
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, some_of
from recordmill.formats.files import map_inputs
from recordmill.formats.tfrecord.index_files import INDEX_SUFFIX, index_path, stat_by_listing
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.inputs.input import Input
from recordmill.jobs.index.convert import Indexed, index_staging
from recordmill.packed import Packed
from recordmill.reading.listed_files import find_usable
from recordmill.schemas.manifest import OWN_FOLDER, Details, OutputFile
from recordmill.schemas.reading import IndexConfig, IndexFormat
from recordmill.storage import FileInfo

_BYTES_PER_WORKER = 100 << 20
_BYTES_PER_TASK = 16 << 20
# What opening a file and writing its index costs, in bytes that could be scanned meanwhile.
_BYTES_PER_FILE = 1 << 20
# Each task's result takes 2 kB until the commit, so there are few for many small files.
_MOST_TASKS = 512
_SAMPLED_FILES = 200


class Present(NamedTuple):
    """What earlier runs have left."""

    indexes: Mapping[str, str]
    """By the data's path, its index's name. That stays if the data is rejected now."""
    orphans: Sequence[str]
    """The paths of those whose data is gone."""
    staging_folders: Sequence[str]
    """Those that this run's workers will use, one beside each folder of indexes."""


def _index_paths(files: list[FileInfo], config: IndexConfig) -> dict[str, FileInfo]:
    indexes: dict[str, FileInfo] = {}
    for file in files:
        path = index_path(file.path, config.format, config.output_dir)
        first = indexes.setdefault(path, file)
        if first is not file:
            raise RecordmillError(
                f"{first.path} and {file.path} would share the index {path}. Rename one, or "
                "index them into different folders with --output_dir. Nothing was written."
            )
    clash = min((file.path for file in files if file.path in indexes), default=None)
    if clash:
        raise RecordmillError(
            f"{clash} is named as data, but is another file's index. Leave it out."
        )
    return indexes


def _cost(data: Input) -> int:
    return data.size + _BYTES_PER_FILE


def _describe(indexes: list[str]) -> str:
    first, *others = sorted({storage.split(path)[0] for path in indexes})
    shown = indexes[0] if len(indexes) == 1 else storage.join(first, f"*.{indexes[0][-3:]}")
    return shown + (f", and likewise in other folders ({len(others):,})" if others else "")


def _orphans(indexes: Collection[str], config: IndexConfig) -> list[str]:
    """Returns our indexes, beside these, whose data no longer exists."""
    orphans = []
    for folder in {storage.split(path)[0] for path in indexes}:
        own = own_folder(storage.join(folder, "any"))
        names = (storage.split(file.path)[1] for file in storage.list_files(own))
        paths = (
            storage.join(folder, name.removesuffix(FILE_MANIFEST_SUFFIX))
            for name in names
            if name.endswith(FILE_MANIFEST_SUFFIX)
        )
        spare = {path for path in paths if path not in indexes}
        is_beside = spare and not config.output_dir
        for file in storage.list_files(storage.split(own)[0]) if is_beside else ():
            spare -= {index_path(file.path, kind) for kind in get_args(IndexFormat)}
        for path in sorted(spare):
            manifest = read_file_manifest(path)
            if manifest and manifest.job == config.job and manifest.is_ours and storage.stat(path):
                # In format version 1 a manifest does not name its data, which lay beside it.
                is_gone = (
                    not storage.stat(manifest.source) if manifest.source else not config.output_dir
                )
                orphans += [path] if is_gone else []
    return orphans


def _indexes_of_datasets(indexes: Mapping[str, FileInfo]) -> dict[str, Indexed]:
    """Returns those that a dataset's manifest lists with their data, if both are in place."""
    folders = {storage.split(path)[0] for path in indexes if path.endswith(INDEX_SUFFIX)}
    listed: dict[str, OutputFile] = {}
    for folder in folders:
        if storage.split(folder)[1] != OWN_FOLDER:
            for output in outputs_in(folder, lambda _: False):
                listed |= output.files
    pairs = {
        path: data.path for path, data in indexes.items() if path in listed and data.path in listed
    }
    is_in_place = in_place({path: listed[path] for pair in pairs.items() for path in pair})
    return {
        path: Indexed(
            listed[path].name, listed[data].records, listed[path].bytes, listed[path].crc32
        )
        for path, data in pairs.items()
        if is_in_place[path] and is_in_place[data]
    }


def find_files(config: IndexConfig) -> Plan[IndexConfig]:
    found, rejects = find_usable(config.paths, config, "indexes")
    files = sorted(set(found.files))
    if not files:
        raise RecordmillError("There is nothing to index.", rejects)
    indexes, stat = _index_paths(files, config), stat_by_listing()
    of_datasets = {} if config.force else _indexes_of_datasets(indexes)

    def current_index(path: str) -> Indexed | None:
        if path in of_datasets:
            return of_datasets[path]
        if (
            config.force
            or not (present := stat(path))
            or not (manifest := read_file_manifest(path))
        ):
            return None
        is_right = is_current(manifest, {"format": config.format}, [indexes[path]], present)
        if is_right and (manifest.is_ours or not config.overwrite):
            return Indexed.of(manifest)
        return None

    current = map_inputs(current_index, indexes, is_remote=any(map(storage.is_url, indexes)))
    result, stale, folders = Result(rejects=list(rejects), notes=found.warnings()), [], set()
    for (path, data), indexed in zip(indexes.items(), current, strict=True):
        if indexed:
            result.stats[data.path] = indexed
        else:
            stale.append(data)
            folders.add(index_staging(path, config.job))
    folder = config.output_dir or storage.split(files[0].path)[0]
    destination = Destination(folder, config.job, (), (), _describe(list(indexes)))
    # Large files first, so that no worker ends on one while the others idle.
    stale.sort(key=lambda data: data.size, reverse=True)
    inputs = Packed(Input(data.path, (data,)) for data in stale)
    plan = Plan(config, destination, Packed(files), inputs, len(files) + len(rejects), result)
    plan.workers = min(len(inputs), sum(map(_cost, inputs)) // _BYTES_PER_WORKER)
    earlier = {
        data.path: storage.split(path)[1]
        for path, data in indexes.items()
        if data.path in result.stats or stat(path)
    }
    orphans = _orphans(indexes, config)
    if orphans:
        what = "Removed" if config.prune else "Pass --prune to remove these"
        result.notes.append(f"{what}, since their data is gone: {some_of(orphans, 10)}.")
    staging = [each for each in folders if not storage.is_url(each)]
    plan.for_review = Present(earlier, orphans, staging)
    return plan


def index_tasks(_: Iterable[Result], run: Run) -> Iterator[Task[None]]:
    inputs = run.load(LISTED.whole).inputs
    run.events.expect("Indexing", sum(each.size for each in inputs), "bytes")
    budget = max(_BYTES_PER_TASK, len(inputs) * _BYTES_PER_FILE // _MOST_TASKS)
    for some in runs_of(inputs, _cost, budget):
        yield Task(some)


def estimate_indexes(plan: Plan[IndexConfig]) -> Estimate:
    """Estimates the counts from the start of some of the files."""
    sample, seen = spaced(plan.inputs, _SAMPLED_FILES), Result()
    records, sampled_bytes = 0.0, 0
    for data in sample:
        with seen.attempt(data), storage.open_file(data.path) as file:
            scanner = Scanner(data.path, file, plan.config, keep_large=False)
            for _ in scanner:
                if scanner.offset > _BYTES_PER_TASK // 4:
                    break
            consumed = scanner.inflater.consumed if scanner.inflater else scanner.offset
            records += scanner.records * data.size / max(consumed, 1)
            sampled_bytes += data.size
    skipped = sum(each.size for each in plan.inputs) - sum(each.size for each in sample)
    total = round(records * (1 + skipped / max(sampled_bytes, 1)))
    files = len(plan.inputs) - len(seen.rejects)
    details = Details(notes=[f"Files to index: {files:,}. Their records are an estimate."])
    return Estimate(total, 16 * total, 0, seen.rejects, details, files)
