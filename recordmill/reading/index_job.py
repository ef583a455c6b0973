"""The index job's plain functions: what needs indexing, and indexing one file."""

from collections import defaultdict
from dataclasses import dataclass

from recordmill import storage
from recordmill.datasets import each_alone
from recordmill.datasets.documents import read_receipt
from recordmill.datasets.inputs import blaming, map_inputs, name_reject, some_of
from recordmill.datasets.layout import Destination, own_folder
from recordmill.datasets.plan import FileByFile, Forecast, Plan
from recordmill.datasets.run import Run
from recordmill.datasets.units import runs_of
from recordmill.errors import InputError, RecordmillError, Reject, as_text
from recordmill.reading.index import Index, build_index
from recordmill.reading.index_files import encode_index, index_path, read_index, stat_by_listing
from recordmill.reading.paths import Found, find_records
from recordmill.reading.promises import Promises
from recordmill.schemas.manifest import Details, Receipt
from recordmill.schemas.reading import IndexConfig
from recordmill.storage import FileInfo
from recordmill.tfrecord.scan import Scanner

_BYTES_PER_WORKER = 100 << 20
_BYTES_PER_BATCH = 16 << 20
# What opening a file and writing its index costs, in bytes that could be scanned meanwhile.
_BYTES_PER_FILE = 1 << 20
_FORECAST_FILES = 200


@dataclass(frozen=True)
class Task:
    data: FileInfo
    index: str
    is_foreign: bool
    """Whether someone else's file is in the index's place."""


def _settings(config: IndexConfig) -> dict[str, str]:
    return {"format": config.format}


def _index_paths(files: list[FileInfo], config: IndexConfig) -> dict[str, FileInfo]:
    sharing: dict[str, list[FileInfo]] = defaultdict(list)
    for file in files:
        sharing[index_path(file.path, config.format, config.output_dir)].append(file)
    for path, (first, *others) in sharing.items():
        if others:
            raise RecordmillError(
                f"{first.path} and {others[0].path} would share the index {path}. Rename one, or "
                "index them into different folders with --output_dir. Nothing was written."
            )
    inputs = {file.path for file in files}
    if clash := min(inputs & sharing.keys(), default=None):
        raise RecordmillError(
            f"{clash} is named as data, but is another file's index. Leave it out."
        )
    return {path: each[0] for path, each in sharing.items()}


def _notes(found: Found) -> list[str]:
    names = [storage.split(path)[1] for path in found.passed_over]
    return found.notes + [f"Passed over, since they are not TFRecords: {some_of(names)}."] * bool(
        names
    )


def _cost(task: Task) -> int:
    return task.data.size + _BYTES_PER_FILE


def _describe(indexes: list[str]) -> str:
    first, *others = sorted({storage.split(path)[0] for path in indexes})
    shown = indexes[0] if len(indexes) == 1 else storage.join(first, f"*.{indexes[0][-3:]}")
    return shown + (f", and likewise in other folders ({len(others):,})" if others else "")


def plan_index(config: IndexConfig) -> Plan[list[list[Task]]]:
    found = find_records(config.paths)
    rejects = {
        each.path: each for each in (*found.missing, *filter(None, map(name_reject, found.files)))
    }
    promises = Promises.about(found) if config.check_manifest else Promises()
    for problem in promises.broken():
        remedy = f"{problem.remedy} --no-check_manifest indexes what is there."
        rejects.setdefault(problem.path, Reject(problem.path, problem.reason, remedy))
    files = sorted(file for file in set(found.files) if as_text(file.path) not in rejects)
    if not files:
        raise RecordmillError("There is nothing to index.", sorted(rejects.values()))
    indexes, stat = _index_paths(files, config), stat_by_listing()

    def review(path: str) -> Task | Receipt:
        present = stat(path)
        receipt = read_receipt(path) if present else None
        if not present or not receipt:
            return Task(indexes[path], path, is_foreign=bool(present))
        is_current = each_alone.is_current(receipt, _settings(config), indexes[path], present)
        if is_current and not config.force and (receipt.is_ours or not config.overwrite):
            return receipt
        return Task(indexes[path], path, is_foreign=not receipt.is_ours)

    reviewed = map_inputs(review, indexes, is_remote=any(map(storage.is_url, indexes)))
    tasks = [each for each in reviewed if isinstance(each, Task)]
    current = [each for each in reviewed if isinstance(each, Receipt)]

    folder = config.output_dir or storage.split(files[0].path)[0]
    destination = Destination(folder, config.job, (), (), _describe(list(indexes)))
    folders = {own_folder(task.index) for task in tasks}
    progress = FileByFile(current, len(tasks), sorted(folders), Details(notes=_notes(found)))
    # Large files first, so that dealing them out in turn is fair.
    batches = list(runs_of(sorted(tasks, key=_cost, reverse=True), _cost, _BYTES_PER_BATCH))
    workers = min(len(batches), sum(map(_cost, tasks)) // _BYTES_PER_WORKER)
    inputs = len(files) + len(rejects)
    return Plan(destination, files, inputs, list(rejects.values()), batches, workers, progress)


def forecast_index(config: IndexConfig, plan: Plan[list[list[Task]]]) -> Forecast:
    """Estimates the counts from the start of some of the files."""
    tasks = [task for batch in plan.work for task in batch]
    sample = tasks[:: -(-len(tasks) // _FORECAST_FILES) or 1]
    records, sampled_bytes, rejects = 0.0, 0, []
    for task in sample:
        try:
            with blaming(task.data.path), storage.open_file(task.data.path) as file:
                scanner = Scanner(task.data.path, file, config, keep_large=False)
                for _ in scanner:
                    if scanner.offset > _BYTES_PER_BATCH // 4:
                        break
                consumed = scanner.inflater.consumed if scanner.inflater else scanner.offset
            records += scanner.records * task.data.size / max(consumed, 1)
            sampled_bytes += task.data.size
        except InputError as error:
            rejects.append(error.reject)
    skipped = sum(task.data.size for task in tasks) - sum(task.data.size for task in sample)
    total = round(records * (1 + skipped / max(sampled_bytes, 1)))
    note = f"Files to index: {len(tasks) - len(rejects):,}. Their records are an estimate."
    details = Details(notes=[note, *(plan.file_by_file.details.notes if plan.file_by_file else ())])
    return Forecast(total, 16 * total, 0, rejects, details, files=len(tasks) - len(rejects))


def _agrees(path: str, index: Index) -> bool:
    try:
        return index.agrees_with(read_index(path))
    except InputError:
        return False


def index_file(task: Task, config: IndexConfig, run: Run) -> Receipt | Reject:
    """Checks one file and publishes its index. Safe to repeat."""
    try:
        with blaming(task.data.path, [task.data]):
            index = build_index(task.data.path, config, with_locations=config.format == "slideflow")
    except InputError as error:
        return error.reject
    data: bytes | memoryview = encode_index(index, config.format)
    is_ours = True
    if task.is_foreign and not run.overwrite:
        if not _agrees(task.index, index):
            reason = f"its index {task.index}, which recordmill did not write, is stale."
            return Reject(task.data.path, reason, "Pass --overwrite to replace it.")
        # The very bytes that we would write are ours, from a run killed before its receipt.
        present = storage.read_bytes(task.index)
        data, is_ours = present, present == data
    try:
        return each_alone.publish(
            task.index, data, len(index), _settings(config), task.data, run, is_ours=is_ours
        )
    except PermissionError as error:
        reason = f"its index cannot be written: {error.filename}: {error.strerror}."
        return Reject(task.data.path, reason, "Pass --output_dir.")
