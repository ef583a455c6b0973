"""From a user's inputs and converter to tasks of work, and from the results to the manifest."""

import heapq
import json
import os
from collections.abc import Iterator, Sequence

from recordmill import storage
from recordmill.dataset.layout import Series
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.split_outputs import (
    shards_for,
    split_destination,
    split_details,
    split_tasks,
    with_records,
)
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, Reject, UsageError
from recordmill.inputs.identity import content_of
from recordmill.inputs.input import Input
from recordmill.inputs.log import check_rejects
from recordmill.inputs.samples import (
    Samples,
    kept_features,
    table_files,
    with_columns,
    with_samples,
)
from recordmill.inputs.splits.assignment import draw
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.build.convert import Convert, Converter, try_on
from recordmill.jobs.build.dependencies import Checker
from recordmill.jobs.build.features import Seen, check_names, infer
from recordmill.jobs.build.functions import FunctionCode, copy_function
from recordmill.jobs.build.images import check_palettes
from recordmill.jobs.build.samples import find_samples
from recordmill.jobs.build.sources import SourceCode, read_source_code
from recordmill.jobs.build.staleness import move_shared_to_memo, own_files_changed, shared_changed
from recordmill.jobs.build.trials import Trial
from recordmill.schemas.build import BuildConfig, DatasetConfig, converter_name
from recordmill.schemas.description import Feature, Shape, feature_rows, merged_shape
from recordmill.schemas.manifest import Details

REVISION = 3
_SAMPLED_INPUTS = 5


def _series(split: str, inputs: Sequence[Input], config: DatasetConfig) -> Series:
    members = [each for each in inputs if each.split == split]
    shards = shards_for(sum(each.size for each in members))
    most = shards if config.shuffle == "records" else len(members)
    gzip = config.compression == "gzip"
    return Series(split, (".gz" if gzip else ""), config.shards or min(shards, most), gzip)


def find_inputs(
    config: DatasetConfig, convert: SourceCode | FunctionCode | Convert
) -> Plan[DatasetConfig]:
    result, parent = Result(), Parent(split_destination(config.output_dir, config, ()))
    if config.inputs:
        folder, listed = find_samples(config, result)
        found, classes, samples = with_samples(listed, folder, config, parent, result)
    else:
        folder = storage.split(str(config.samples))[0]
        table, listed = Samples.alone(config, result)
        found, classes, samples = with_columns(listed, table, config, parent, result)
    files = [*(file for each in listed for file in each.files), *table_files(config)]
    if samples:
        rows = samples.rows()
        found = [each._replace(row=rows[each.name]) for each in found]
    if not found and not result.rejects:
        raise InputError(
            str(config.samples), "it has no row below its headings.", "Export it again."
        )
    inputs = split_inputs(found, config, parent, result, "inputs")
    count = len(inputs) + len(result.rejects)
    splits = dict.fromkeys(each.split for each in inputs)
    series = [_series(split, inputs, config) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    named = (os.path.abspath(value) for _, value in config if isinstance(value, os.PathLike))
    shared = list(filter(None, map(storage.stat, named)))
    plan = Plan(config, destination, files + shared, inputs, count, result, classes=classes)
    # Nothing tells how long a converter takes, so every input is taken to be worth a worker.
    plan.workers, plan.shared_files = len(inputs), shared
    last = None if config.force else parent.catalogue
    local_folder = "" if storage.is_url(folder) else folder
    checker = Checker(local_folder)
    has_shared_changed = shared_changed(last, checker)
    plan.context = Converter(convert, local_folder, checker, has_shared_changed)
    plan.is_outdated = has_shared_changed or own_files_changed(last, checker)
    if last and not has_shared_changed:
        plan.memo = {"shared": last.header.memo["shared"]}
        # A changed file may change the features, so the converter is then tried again.
        if not plan.is_outdated:
            plan.memo["trials"] = last.header.memo["trials"]
    # Another package's job states its own revision, but its records depend on ours too.
    plan.code = f"build {REVISION}"
    return plan


def find_with_code(config: BuildConfig) -> Plan[DatasetConfig]:
    given = config.convert
    code = read_source_code(given) if isinstance(given, str) else copy_function(given)
    plan = find_inputs(config.model_copy(update={"convert": converter_name(given)}), code)
    plan.code = code.digest
    return plan


def _to_try(plan: Plan[DatasetConfig]) -> dict[str, Input]:
    """By hash, so that an update mostly finds their trials in the catalogue, under these keys."""
    code = plan.digest(plan.config.placing)
    chosen = heapq.nsmallest(_SAMPLED_INPUTS, plan.inputs, lambda each: draw(0, each.name))
    if not all(each.content for each in chosen):
        digests = plan.known_digests()
        digests.read(file for each in chosen for file in each.files)
        chosen = [each._replace(content=content_of(each, digests)) for each in chosen]
    return {f"{code}:{each.fingerprint()}": each for each in chosen}


def trials(plan: Plan[DatasetConfig]) -> Iterator[Task]:
    known = plan.memo.get("trials", {})
    return (Task([each], size=1) for key, each in _to_try(plan).items() if key not in known)


def _with_earlier_trials(plan: Plan[DatasetConfig], stats: Stats) -> Stats:
    everything, memo = {}, dict[str, Trial]()
    for key, each in _to_try(plan).items():
        if each.number not in stats:
            records, *sizes = plan.memo["trials"][key]
            seen = [{name: Seen(*fields) for name, fields in record.items()} for record in records]
            stats[each.number] = Trial(seen, *sizes)
        everything[each.number] = found = stats[each.number]
        if isinstance(found, Trial):
            memo[key] = found
    plan.memo = plan.memo | {"trials": json.loads(json.dumps(memo))}
    return everything


def try_converter(task: Task, plan: Plan[DatasetConfig], result: Result) -> None:
    """A reject is only a finding here, since the run itself will meet it and count it."""
    (each,), seen = task.inputs, Result()
    with seen.attempt(each):
        result.stats[each.number] = try_on(each, plan)
    if seen.rejects:
        result.stats[each.number] = seen.rejects[0]


def _until_a_record(plan: Plan[DatasetConfig], stats: Stats) -> list[Reject]:
    """Tries further inputs if the sample gave no record. Returns the rejects among all tried."""
    untried = (each for each in reversed(plan.inputs) if each.number not in stats)
    rejects = [each for each in stats.values() if isinstance(each, Reject)]
    has_a_record = any(isinstance(each, Trial) and each.records for each in stats.values())
    while not has_a_record:
        if len(rejects) == len(stats) > 1 and plan.config.max_rejects in range(len(rejects)):
            raise RecordmillError(
                f"The converter failed on all {len(rejects):,} inputs that it was tried on, of "
                f"{plan.count:,}. Nothing was written.",
                sorted(rejects),
            )
        check_rejects(plan.result.rejects + rejects, plan.count, plan.config.max_rejects)
        each = next(untried, None)
        if each is None:
            raise RecordmillError(
                "The converter gave no record for any input. It must yield them, or return a list. "
                "Nothing was written.",
                sorted(rejects),
            )
        try_converter(Task([each]), plan, Result(stats=stats))
        found = stats[each.number]
        if isinstance(found, Reject):
            rejects.append(found)
        has_a_record = isinstance(found, Trial) and bool(found.records)
    return rejects


def arrange_inputs(plan: Plan[DatasetConfig], stats: Stats) -> None:
    config, stats = plan.config, _with_earlier_trials(plan, stats)
    rejects = _until_a_record(plan, stats)
    tried = [each for each in stats.values() if isinstance(each, Trial)]
    declared = {name: Feature.parse(text) for name, text in (config.features or {}).items()}
    plan.features = declared or infer([each.records for each in tried if each.records])
    taken = plan.features.keys() & kept_features(config)
    if taken:
        raise UsageError(
            f"--keep_columns: the converter yields '{min(taken)}' itself. Leave one out."
        )
    check_names(plan.features)
    plan.conditions = repr(sorted((name, str(each)) for name, each in plan.features.items()))
    plan.tasks, plan.stages = split_tasks(plan), {"Converting": (len(plan.inputs), "inputs")}
    details = split_details(plan, plan.inputs, "inputs")
    tables = {"features": feature_rows(plan.features | kept_features(config))} | details.tables
    scale = (len(plan.inputs) - len(rejects)) / len(tried)
    records = round(scale * sum(each.counted for each in tried))
    size = round(scale * sum(each.counted * each.bytes_each for each in tried))
    note = f"The features and sizes are from {len(tried):,} of the inputs"
    note += (
        "." if all(each.is_whole for each in tried) else ", cut short, so the sizes are too low."
    )
    note += " They are those before compression." if config.compression == "gzip" else ""
    note += " The run shows which lengths are fixed." if not declared else ""
    scratch = size if config.shuffle == "records" else 0
    plan.estimate = Estimate(
        records, size, scratch, rejects, Details(tables=tables, notes=[*details.notes, note])
    )


def review_records(plan: Plan[DatasetConfig], run: Run, total: Result) -> None:
    """Narrows each feature's shape to what all records had."""
    if not total.records:
        raise RecordmillError("No input gave a record. Nothing was written.", sorted(total.rejects))
    move_shared_to_memo(plan, total)
    check_palettes((each.path, entry.stats["colours"]) for each, entry in plan.converted())
    shapes = dict[str, Shape]()
    for entry in total.entries.values():
        for name, sizes in entry.stats["shapes"].items():
            shape = None if sizes is None else tuple(sizes)
            shapes[name] = merged_shape(shapes.get(name, shape), shape)
    plan.features = {
        name: feature.model_copy(update={"shape": shapes.get(name, feature.shape)})
        for name, feature in (plan.features or {}).items()
    } | kept_features(plan.config)
    inputs = (each for each, _ in plan.converted())
    records = ((each, entry.records) for each, entry in plan.converted())
    details = with_records(split_details(plan, inputs, "inputs"), records, "records")
    total.tables |= details.tables | {"features": feature_rows(plan.features)}
    total.notes += details.notes
