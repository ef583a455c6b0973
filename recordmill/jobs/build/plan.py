"""From a user's inputs and converter to tasks of work, and from the results to the manifest."""

import functools
import heapq
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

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
    split_series,
    split_tasks,
    with_records,
)
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, Reject, UsageError
from recordmill.inputs.identity import content_of
from recordmill.inputs.input import Input, index_of
from recordmill.inputs.labels import with_labels
from recordmill.inputs.log import check_rejects
from recordmill.inputs.samples import (
    Samples,
    kept_features,
    table_files,
    with_columns,
    with_samples,
)
from recordmill.inputs.splits.assignment import draw
from recordmill.inputs.splits.given import layout_gives_splits
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.build.convert import Code, Converter, try_on
from recordmill.jobs.build.dependencies import Checker
from recordmill.jobs.build.features import check_names, infer
from recordmill.jobs.build.files import of_one_kind, store_file
from recordmill.jobs.build.functions import FunctionCode, copy_function
from recordmill.jobs.build.images import check_palettes
from recordmill.jobs.build.samples import find_samples
from recordmill.jobs.build.sources import SourceCode, read_source_code
from recordmill.jobs.build.staleness import move_shared_to_memo, own_files_changed, shared_changed
from recordmill.jobs.build.trials import Trial
from recordmill.schemas.build import BuildConfig, DatasetConfig, converter_name
from recordmill.schemas.description import Feature, Features, Shape, feature_rows, merged_shape
from recordmill.schemas.manifest import Details
from recordmill.schemas.rows import LABEL
from recordmill.schemas.splits import SPLIT_FOLDERS

REVISION = 4
_SAMPLED_INPUTS = 5


def _series(split: str, inputs: Sequence[Input], config: DatasetConfig) -> Series:
    members = [each for each in inputs if each.split == split]
    shards = shards_for(sum(each.size for each in members))
    return split_series(
        split, shards if config.shuffle == "records" else min(shards, len(members)), config
    )


def added_features(config: DatasetConfig) -> Features:
    """Returns what the flags add to each of the converter's records."""
    has_a_label = isinstance(config, BuildConfig) and config.label_by
    return kept_features(config) | ({LABEL: Feature.of("int64", ())} if has_a_label else {})


def use_converter(plan: Plan[Any], code: Code, folder: str, parent: Parent) -> None:
    """Also finds out whether anything has changed that the converter used in the last run."""
    last = None if plan.config.force else parent.catalogue
    local_folder = "" if storage.is_url(folder) else folder
    checker = Checker(local_folder)
    has_shared_changed = shared_changed(last, checker)
    plan.context = Converter(code, local_folder, checker, has_shared_changed)
    plan.is_outdated = has_shared_changed or own_files_changed(last, checker)
    if last and not has_shared_changed:
        plan.memo = {"shared": last.header.memo["shared"]}
        # A changed file may change the features, so the converter is then tried again.
        if not plan.is_outdated:
            plan.memo["trials"] = last.header.memo["trials"]


def _with_the_layout(
    found: list[Input], folder: str, config: BuildConfig, parent: Parent, result: Result
) -> tuple[list[Input], list[str], BuildConfig]:
    """Returns the inputs with the classes that their paths give, and the config with the splits."""
    names, classes = (each.name for each in found), list[str]()
    if config.may_split_by_layout and layout_gives_splits(names, SPLIT_FOLDERS, parent):
        config = config.model_copy(update={"split_by": SPLIT_FOLDERS})
    if config.label_by:
        found, classes = with_labels(found, folder, config, parent, result)
    return found, classes, config


def find_inputs(config: DatasetConfig, convert: Code | None) -> Plan[DatasetConfig]:
    """Without a converter, each file is stored as it is."""
    result, parent = Result(), Parent(split_destination(config.output_dir, config, ()))
    kind = ""
    if config.inputs:
        folder, listed = find_samples(config, result)
        if convert is None:
            listed, kind = of_one_kind(listed, cast(BuildConfig, config), result)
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
    if isinstance(config, BuildConfig):
        found, labels, config = _with_the_layout(found, folder, config, parent, result)
        classes = labels or classes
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
    use_converter(plan, convert or functools.partial(store_file, kind), folder, parent)
    # Another package's job states its own revision, but its records depend on ours too.
    plan.code = f"build {REVISION} {kind}".strip()
    return plan


def code_of(config: BuildConfig) -> tuple[SourceCode | FunctionCode, BuildConfig]:
    """Returns a copy of the converter, and the config with only its name."""
    given = config.convert
    assert given
    code = read_source_code(given) if isinstance(given, str) else copy_function(given)
    return code, config.model_copy(update={"convert": converter_name(given)})


def find_with_code(config: BuildConfig) -> Plan[DatasetConfig]:
    if not config.convert:
        return find_inputs(config, None)
    code, config = code_of(config)
    plan = find_inputs(config, code)
    plan.code = code.digest
    return plan


def has_the_same_converter(config: BuildConfig, parent: Parent) -> bool:
    """Also tells that nothing has changed of what it opened and imported."""
    if not config.inputs or config.rows or not parent.manifest:
        return False
    if config.convert and code_of(config)[0].digest != parent.manifest.code:
        return False
    checker, last = Checker(""), parent.catalogue
    return not (shared_changed(last, checker) or own_files_changed(last, checker))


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
            stats[each.number] = Trial.of_json(plan.memo["trials"][key])
        everything[each.number] = found = stats[each.number]
        if isinstance(found, Trial):
            memo[key] = found
    plan.memo = plan.memo | {"trials": json.loads(json.dumps(memo))}
    return everything


def try_converter(task: Task, plan: Plan[Any], result: Result) -> None:
    """A reject is only a finding here, since the run itself will meet it and count it."""
    (each,), seen = task.inputs, Result()
    with seen.attempt(each):
        result.stats[each.number] = try_on(each, plan)
    if seen.rejects:
        result.stats[each.number] = seen.rejects[0]


def until_a_record(plan: Plan[Any], stats: Stats, untried: Iterator[Input]) -> list[Reject]:
    """Tries further inputs if the sample gave no record. Returns the rejects among all tried."""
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
    stats = _with_earlier_trials(plan, stats)
    untried = (each for each in reversed(plan.inputs) if each.number not in stats)
    rejects = until_a_record(plan, stats, untried)
    plan.tasks, plan.stages = split_tasks(plan), {"Converting": (len(plan.inputs), "inputs")}
    details = split_details(plan, plan.inputs, "inputs")
    conclude_trials(plan, stats.values(), rejects, len(plan.inputs), details)


def _declared(config: DatasetConfig) -> Features:
    declared = {name: Feature.parse(text) for name, text in (config.features or {}).items()}
    if declared and isinstance(config, BuildConfig) and not config.convert:
        return {"name": Feature.of("text", ())} | declared
    return declared


def conclude_trials(
    plan: Plan[Any],
    trials: Iterable[Trial | Reject],
    rejects: list[Reject],
    inputs: int,
    details: Details,
) -> None:
    """Gives the plan its features and its estimate."""
    config, declared = plan.config, _declared(plan.config)
    tried = [each for each in trials if isinstance(each, Trial)]
    plan.features = declared or infer([each.records for each in tried if each.records])
    taken = plan.features.keys() & added_features(config)
    if taken:
        flag = "--keep_columns" if min(taken) in kept_features(config) else "--label_by"
        raise UsageError(f"{flag}: the converter yields '{min(taken)}' itself. Leave one out.")
    check_names(plan.features)
    plan.conditions = repr(sorted((name, str(each)) for name, each in plan.features.items()))
    if LABEL in added_features(config).keys() - kept_features(config):
        plan.value_names = {LABEL: list(plan.classes)}
    tables = {"features": feature_rows(plan.features | added_features(config))} | details.tables
    scale = (inputs - len(rejects)) / len(tried)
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


def review_features(plan: Plan[Any], total: Result, path_of: Callable[[str], str] = str) -> None:
    """Narrows each feature's shape to what all records had. `path_of` takes an entry's name."""
    if not total.records:
        raise RecordmillError("No input gave a record. Nothing was written.", sorted(total.rejects))
    move_shared_to_memo(plan, total)
    with_palettes = (each for each in total.entries.items() if each[1].stats["colours"])
    check_palettes((path_of(name), entry.stats["colours"]) for name, entry in with_palettes)
    shapes = dict[str, Shape]()
    for entry in total.entries.values():
        for name, sizes in entry.stats["shapes"].items():
            shape = None if sizes is None else tuple(sizes)
            shapes[name] = merged_shape(shapes.get(name, shape), shape)
    plan.features = {
        name: feature.model_copy(update={"shape": shapes.get(name, feature.shape)})
        for name, feature in (plan.features or {}).items()
    } | added_features(plan.config)
    total.tables["features"] = feature_rows(plan.features)


def review_records(plan: Plan[DatasetConfig], run: Run, total: Result) -> None:
    inputs_by_name = index_of(plan.inputs)
    review_features(plan, total, lambda name: cast(Any, inputs_by_name.find(name))[1].path)
    inputs = (each for each, _ in plan.converted())
    records = ((each, entry.records) for each, entry in plan.converted())
    details = with_records(split_details(plan, inputs, "inputs"), records, "records")
    total.tables |= details.tables
    total.notes += details.notes
