"""From a user's inputs and converter to units of work, and from the results to the manifest."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from recordmill.engine.books import Tally, check_rejects
from recordmill.engine.job import Findings
from recordmill.engine.layout import Series
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.run import Run
from recordmill.engine.splits import split_destination, split_inputs, split_units
from recordmill.engine.units import Input, Unit, spaced
from recordmill.errors import RecordmillError, Reject
from recordmill.formats import storage
from recordmill.jobs.build.convert import Convert, UserCode, records_of
from recordmill.jobs.build.features import Described, check_names, describe, infer, record_bytes
from recordmill.jobs.build.functions import copy_function
from recordmill.jobs.build.samples import find_samples
from recordmill.jobs.build.sources import read_source_code
from recordmill.schemas.build import BuildConfig, DatasetConfig, converter_name
from recordmill.schemas.config import MAX_SHARDS
from recordmill.schemas.description import Feature, Features, Shape, merged_shape
from recordmill.schemas.manifest import Details, Row

_BYTES_PER_SHARD = 256 << 20
_SAMPLED_INPUTS = 5
_DESCRIBED_RECORDS = 100
_DESCRIBED_BYTES = 32 << 20
_COUNTED_RECORDS = 10_000
_COUNTED_BYTES = 256 << 20


class Trial(NamedTuple):
    """What the converter gave for one input, as far as it was let run."""

    records: list[Described]
    bytes_each: float
    counted: int
    is_whole: bool


def _series(split: str, inputs: Sequence[Input], config: DatasetConfig) -> Series:
    members = [each for each in inputs if each.split == split]
    shards = sum(each.size for each in members) // _BYTES_PER_SHARD + 1
    most = MAX_SHARDS if config.shuffle == "records" else min(len(members), MAX_SHARDS)
    gzip = config.compression == "gzip"
    return Series(split, ".gz" * gzip, config.shards or min(shards, most), gzip)


def find_inputs(config: DatasetConfig, convert: Convert) -> Plan[DatasetConfig]:
    found = find_samples(config, tally := Tally())
    count, files = len(found) + len(tally.rejects), [file for each in found for file in each.files]
    inputs = split_inputs(found, config, tally, "inputs")
    splits = dict.fromkeys(each.split for each in inputs)
    series = [_series(split, inputs, config) for split in splits]
    destination = split_destination(config.output_dir, config.job, series)
    named = (os.path.abspath(value) for _, value in config if isinstance(value, os.PathLike))
    shared = list(filter(None, map(storage.stat, named)))
    # Nothing tells how long a converter takes, so every input is taken to be worth a worker.
    return Plan(
        config, destination, files + shared, inputs, count, tally, convert, len(inputs), shared
    )


def find_with_code(config: BuildConfig) -> Plan[DatasetConfig]:
    given = config.convert
    code = read_source_code(given) if isinstance(given, str) else copy_function(given)
    plan = find_inputs(config.model_copy(update={"convert": converter_name(given)}), UserCode(code))
    plan.code = code.digest
    return plan


def trials(plan: Plan[DatasetConfig]) -> Iterator[Unit]:
    in_name_order = sorted(plan.inputs, key=lambda each: each.number)
    return (Unit([each], size=1) for each in spaced(in_name_order, _SAMPLED_INPUTS))


def _trial(each: Input, plan: Plan[DatasetConfig]) -> Trial:
    described, size, count = list[Described](), 0, 0
    with contextlib.closing(cast(Any, records_of(each, plan))) as records:
        for count, record in enumerate(records, 1):
            if count <= _DESCRIBED_RECORDS and size < _DESCRIBED_BYTES:
                described.append(describe(record, each.path))
                size += record_bytes(record)
            if count >= _COUNTED_RECORDS or count * size > _COUNTED_BYTES * len(described):
                return Trial(described, size / len(described), count, False)
    return Trial(described, size / (len(described) or 1), count, True)


def try_converter(unit: Unit, plan: Plan[DatasetConfig], tally: Tally) -> None:
    """A reject is only a finding here, since the run itself will meet it and count it."""
    (each,), seen = unit.inputs, Tally()
    with seen.attempt(each):
        tally.findings[each.number] = _trial(each, plan)
    if seen.rejects:
        tally.findings[each.number] = seen.rejects[0]


def _until_a_record(plan: Plan[DatasetConfig], findings: Findings) -> list[Reject]:
    """Tries further inputs if the sample gave no record. Returns the rejects among all tried."""
    untried = [each for each in plan.inputs if each.number not in findings]
    rejects = [each for each in findings.values() if isinstance(each, Reject)]
    has_a_record = any(isinstance(each, Trial) and each.records for each in findings.values())
    while not has_a_record:
        if len(rejects) == len(findings) > 1 and plan.config.max_rejects in range(len(rejects)):
            raise RecordmillError(
                f"The converter failed on all {len(rejects):,} inputs that it was tried on, of "
                f"{plan.count:,}. Nothing was written.",
                sorted(rejects),
            )
        check_rejects(plan.tally.rejects + rejects, plan.count, plan.config.max_rejects)
        if not untried:
            raise RecordmillError(
                "The converter gave no record for any input. It must yield them, or return a list. "
                "Nothing was written.",
                sorted(rejects),
            )
        try_converter(Unit([each := untried.pop()]), plan, Tally(findings=findings))
        rejects += [found] if isinstance(found := findings[each.number], Reject) else []
        has_a_record = isinstance(found, Trial) and bool(found.records)
    return rejects


def _feature_rows(features: Features) -> list[Row]:
    return [{"feature": name, "type": str(feature)} for name, feature in features.items()]


def arrange_inputs(plan: Plan[DatasetConfig], findings: Findings) -> None:
    config, rejects = plan.config, _until_a_record(plan, findings)
    tried = [each for each in findings.values() if isinstance(each, Trial)]
    declared = {name: Feature.parse(text) for name, text in (config.features or {}).items()}
    plan.features = declared or infer([each.records for each in tried if each.records])
    check_names(plan.features)
    plan.units, plan.stages = split_units(plan), {"Converting": (len(plan.inputs), "inputs")}
    plan.tally.tables["features"] = _feature_rows(plan.features)
    plan.tally.tables["splits"] = [
        {"split": split, "inputs": len(names)} for split, names in plan.splits().items()
    ]
    scale = (len(plan.inputs) - len(rejects)) / len(tried)
    records = round(scale * sum(each.counted for each in tried))
    size = round(scale * sum(each.counted * each.bytes_each for each in tried))
    note = f"The features and sizes are from {len(tried):,} of the inputs"
    note += (
        "." if all(each.is_whole for each in tried) else ", cut short, so the sizes are too low."
    )
    note += " They are those before compression." * (config.compression == "gzip")
    note += " The run shows which lengths are fixed." * (not declared)
    scratch = size if config.shuffle == "records" else 0
    plan.forecast = Forecast(records, size, scratch, rejects, Details(notes=[note]))


def review_records(plan: Plan[DatasetConfig], run: Run, books: Tally) -> None:
    """Narrows each feature's shape to what all records had."""
    if not books.records:
        raise RecordmillError("No input gave a record. Nothing was written.", sorted(books.rejects))
    shapes: dict[str, Shape] = {}
    for _, name, shape in (key for key in books.findings if key[0] == "shape"):
        shapes[name] = merged_shape(shapes.get(name, shape), shape)
    plan.features = {
        name: feature.model_copy(update={"shape": shapes.get(name, feature.shape)})
        for name, feature in (plan.features or {}).items()
    }
    books.tables["features"] = _feature_rows(plan.features)
    books.tables["splits"] = [
        {"split": series.stem, "inputs": books.counts[series.stem], "records": books.counts[number]}
        for number, series in enumerate(plan.destination.series)
    ]
