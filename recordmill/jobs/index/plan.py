"""Which files need an index."""

from collections.abc import Collection, Mapping
from typing import get_args

from recordmill.batches import runs_of
from recordmill.dataset.documents import read_receipt
from recordmill.dataset.layout import RECEIPT_SUFFIX, Destination, own_folder
from recordmill.dataset.outputs import outputs_in
from recordmill.engine.books import Published, Tally
from recordmill.engine.job import Findings
from recordmill.engine.packed import Packed
from recordmill.engine.plan import FileByFile, Forecast, Plan
from recordmill.engine.published import in_place, is_current
from recordmill.engine.units import Input, Unit, spaced
from recordmill.errors import RecordmillError, some_of
from recordmill.formats import storage
from recordmill.formats.files import map_inputs
from recordmill.formats.storage import FileInfo
from recordmill.formats.tfrecord.index_files import index_path, stat_by_listing
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.jobs.index.convert import index_staging
from recordmill.reading.promises import find_usable
from recordmill.schemas.manifest import OWN_FOLDER, Details, OutputFile
from recordmill.schemas.reading import IndexConfig, IndexFormat

_BYTES_PER_WORKER = 100 << 20
_BYTES_PER_UNIT = 16 << 20
# What opening a file and writing its index costs, in bytes that could be scanned meanwhile.
_BYTES_PER_FILE = 1 << 20
# Each unit's tally takes 2 kB until the commit, so there are few for many small files.
_MOST_UNITS = 512
_FORECAST_FILES = 200


def _index_paths(files: list[FileInfo], config: IndexConfig) -> dict[str, FileInfo]:
    indexes: dict[str, FileInfo] = {}
    for file in files:
        path = index_path(file.path, config.format, config.output_dir)
        if (first := indexes.setdefault(path, file)) is not file:
            raise RecordmillError(
                f"{first.path} and {file.path} would share the index {path}. Rename one, or "
                "index them into different folders with --output_dir. Nothing was written."
            )
    if clash := min((file.path for file in files if file.path in indexes), default=None):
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
            storage.join(folder, name.removesuffix(RECEIPT_SUFFIX))
            for name in names
            if name.endswith(RECEIPT_SUFFIX)
        )
        spare = {path for path in paths if path not in indexes}
        is_beside = spare and not config.output_dir
        for file in storage.list_files(storage.split(own)[0]) if is_beside else ():
            spare -= {index_path(file.path, kind) for kind in get_args(IndexFormat)}
        for path in sorted(spare):
            receipt = read_receipt(path)
            if receipt and receipt.job == config.job and receipt.is_ours and storage.stat(path):
                # In format version 1 a receipt does not name its data, which lay beside it.
                is_gone = (
                    not storage.stat(receipt.source) if receipt.source else not config.output_dir
                )
                orphans += [path] * is_gone
    return orphans


def _indexes_of_datasets(indexes: Mapping[str, FileInfo]) -> dict[str, Published]:
    """Returns those that a dataset's manifest lists with their data, if both are in place."""
    folders = {storage.split(path)[0] for path in indexes if path.endswith(".index.npz")}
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
        path: Published(
            listed[path].name, listed[data].records, listed[path].bytes, listed[path].crc32
        )
        for path, data in pairs.items()
        if is_in_place[path] and is_in_place[data]
    }


def find_files(config: IndexConfig) -> Plan[IndexConfig]:
    found, rejects = find_usable(config.paths, config, "indexes")
    if not (files := sorted(set(found.files))):
        raise RecordmillError("There is nothing to index.", rejects)
    indexes, stat = _index_paths(files, config), stat_by_listing()
    of_datasets = {} if config.force else _indexes_of_datasets(indexes)

    def current_receipt(path: str) -> Published | None:
        if path in of_datasets:
            return of_datasets[path]
        if config.force or not (present := stat(path)) or not (receipt := read_receipt(path)):
            return None
        is_right = is_current(receipt, {"format": config.format}, [indexes[path]], present)
        return (
            Published.of(receipt)
            if is_right and (receipt.is_ours or not config.overwrite)
            else None
        )

    receipts = map_inputs(current_receipt, indexes, is_remote=any(map(storage.is_url, indexes)))
    tally, stale, folders = Tally(rejects=list(rejects), notes=found.remarks()), [], set()
    for (path, data), receipt in zip(indexes.items(), receipts, strict=True):
        if receipt:
            tally.published[data.path] = receipt
        else:
            stale.append(data)
            folders.add(index_staging(path, config.job))
    folder = config.output_dir or storage.split(files[0].path)[0]
    destination = Destination(folder, config.job, (), (), _describe(list(indexes)))
    # Large files first, so that no worker ends on one while the others idle.
    stale.sort(key=lambda data: data.size, reverse=True)
    inputs = Packed(Input(data.path, (data,)) for data in stale)
    plan = Plan(config, destination, Packed(files), inputs, len(files) + len(rejects), tally)
    plan.workers = min(len(inputs), sum(map(_cost, inputs)) // _BYTES_PER_WORKER)
    earlier = {
        data.path: storage.split(path)[1]
        for path, data in indexes.items()
        if data.path in tally.published or stat(path)
    }
    if gone := _orphans(indexes, config):
        fate = "Removed" if config.prune else "Pass --prune to remove these"
        tally.notes.append(f"{fate}, since their data is gone: {some_of(gone, 10)}.")
    staging = [each for each in folders if not storage.is_url(each)]
    plan.file_by_file = FileByFile(staging, bool(gone) and config.prune, earlier, gone)
    return plan


def arrange_files(plan: Plan[IndexConfig], _: Findings) -> None:
    budget = max(_BYTES_PER_UNIT, len(plan.inputs) * _BYTES_PER_FILE // _MOST_UNITS)
    plan.units = map(Unit, runs_of(plan.inputs, _cost, budget))
    plan.stages = {"Indexing": (sum(each.size for each in plan.inputs), "bytes")}


def forecast_indexes(plan: Plan[IndexConfig]) -> Forecast:
    """Estimates the counts from the start of some of the files."""
    sample, seen = spaced(plan.inputs, _FORECAST_FILES), Tally()
    records, sampled_bytes = 0.0, 0
    for data in sample:
        with seen.attempt(data), storage.open_file(data.path) as file:
            scanner = Scanner(data.path, file, plan.config, keep_large=False)
            for _ in scanner:
                if scanner.offset > _BYTES_PER_UNIT // 4:
                    break
            consumed = scanner.inflater.consumed if scanner.inflater else scanner.offset
            records += scanner.records * data.size / max(consumed, 1)
            sampled_bytes += data.size
    skipped = sum(each.size for each in plan.inputs) - sum(each.size for each in sample)
    total = round(records * (1 + skipped / max(sampled_bytes, 1)))
    files = len(plan.inputs) - len(seen.rejects)
    details = Details(notes=[f"Files to index: {files:,}. Their records are an estimate."])
    return Forecast(total, 16 * total, 0, seen.rejects, details, files)
