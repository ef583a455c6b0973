"""Rows with a converter, which gets each as a mapping of its columns."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.batches import runs_of
from recordmill.dataset.row_tables import numbers_in
from recordmill.engine.chunks import Batch
from recordmill.engine.convert import held_back
from recordmill.engine.job import Stats
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.rows.planning import FOUND, Found
from recordmill.engine.rows.records import Converting
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.columns.arrow import (
    Items,
    Pieces,
    as_numpy,
    is_list,
    nulls_of,
    plain,
)
from recordmill.formats.columns.rows import COMPLEX
from recordmill.formats.tfrecord.framing import Frames, frame_records
from recordmill.inputs.input import Input
from recordmill.inputs.rows.picking import Picked, wanted_rows
from recordmill.jobs.build.child import Request
from recordmill.jobs.build.convert import Answers
from recordmill.jobs.build.plan import (
    added_features,
    conclude_trials,
    review_features,
    try_converter,
    until_a_record,
)
from recordmill.jobs.build.trials import Trial
from recordmill.keys import Places
from recordmill.schemas.build import BuildConfig
from recordmill.schemas.example import encode_example
from recordmill.schemas.manifest import Details

_TRIED_ROWS = 5
_ROWS_PER_REQUEST = 1024
_BATCH_BYTES = 1 << 20


def _numbers(array: Any, meaning: str | None) -> Any:
    """Returns one array for all, or None unless they are numbers of one shape without nulls."""
    if array.null_count:
        return None
    if meaning in COMPLEX and pa.types.is_large_binary(array.type):
        return Pieces.of(array).data.view(meaning)
    if is_list(array.type):
        items = Items.of(array)
        inner = _numbers(items.values, meaning) if isinstance(items.lengths, int) else None
        return None if inner is None else inner.reshape(len(array), items.lengths, *inner.shape[1:])
    is_a_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    return as_numpy(array) if is_a_number or pa.types.is_boolean(array.type) else None


def _list_value(items: Any, path: str, meanings: Mapping[str, str]) -> Any:
    numbers = _numbers(items, meanings.get(path))
    return _values(items, path, meanings) if numbers is None else numbers.copy()


def _values(array: Any, path: str, meanings: Mapping[str, str]) -> list[Any]:
    """Lists of numbers become NumPy's arrays, and a float keeps its width."""
    kind = array.type
    if pa.types.is_struct(kind):
        parts = zip(kind.names, map(plain, array.flatten()), strict=True)
        fields = {name: _values(part, f"{path}/{name}", meanings) for name, part in parts}
        values: list[Any] = [
            {name: own[at] for name, own in fields.items()} for at in range(len(array))
        ]
    elif is_list(kind):
        items = Items.of(array)
        edges = itertools.pairwise(items.starts_of(np.arange(len(array) + 1)).tolist())
        values = [
            _list_value(items.values.slice(start, stop - start), path, meanings)
            for start, stop in edges
        ]
    elif kind in (pa.float16(), pa.float32()):
        values = list(as_numpy(array))
    elif getattr(kind, "unit", None) == "ns":
        # Python's own times end at microseconds.
        values = list(as_numpy(array).view("M8[ns]" if pa.types.is_timestamp(kind) else "m8[ns]"))
    elif meanings.get(path) in COMPLEX:
        values = [data and np.frombuffer(data, meanings[path])[0] for data in array.to_pylist()]
    else:
        return list(array.to_pylist())
    return [
        None if is_null else each
        for each, is_null in zip(values, nulls_of(array).tolist(), strict=True)
    ]


def _inputs(picked: Picked, places: Places) -> list[Input]:
    """Each has its place in the batch for its number."""
    rows, cells = picked.rows.taken(places), picked.source.cells.taken(places)
    columns = cells.columns if rows.originals else cells.columns | rows.columns
    values = {name: _values(array, name, rows.meanings) for name, array in columns.items()}
    inputs = []
    for own, at in enumerate(places.tolist()):
        row = {name: column[own] for name, column in values.items()}
        if rows.originals:
            row |= {
                name: value for name, value in rows.originals[own].items() if name in rows.columns
            }
        files = picked.source.container.files
        inputs.append(Input(picked.name(at), files, at, row=row, place=picked.place(at)))
    return inputs


def _rows_at(found: Found, places: Places) -> Iterator[Input]:
    for picked in found.picker.batches(wanted_rows(found.listing, places)):
        for some in runs_of(picked.rows.sound_places().tolist(), lambda _: 1, _ROWS_PER_REQUEST):
            for each in _inputs(picked, np.array(some)):
                yield each._replace(number=int(places[picked.span][each.number]))


def arrange_by_trials(plan: Plan[BuildConfig], stats: Stats) -> None:
    """Picks rows by their names, so that an update mostly finds their trials in the memo."""
    found: Found = stats[FOUND]
    ids = found.listing.ids_at(found.places)
    chosen = np.sort(found.places[ids.argpartition(min(_TRIED_ROWS, len(ids)) - 1)[:_TRIED_ROWS]])
    keys = numbers_in(found.listing.tables.take(chosen, ["key"]), "key").tolist()
    key = plan.digest(plan.config.placing, repr((sorted(keys), found.picker.cell_types)))
    trials: Stats = dict(enumerate(map(Trial.of_json, plan.memo.get("trials", {}).get(key, ()))))
    if not trials:
        for each in _rows_at(found, chosen):
            try_converter(Task([each]), plan, Result(stats=trials))
    untried = (each for each in _rows_at(found, found.places) if each.number not in trials)
    rejects = until_a_record(plan, trials, untried)
    conclude_trials(plan, trials.values(), rejects, len(found.places), Details())
    has_passed = not rejects and len(trials) <= _TRIED_ROWS
    plan.memo = plan.memo | {
        "trials": {key: json.loads(json.dumps(list(trials.values())))} if has_passed else {}
    }
    plan.conditions += repr(sorted(added_features(plan.config)))
    plan.estimate = plan.estimate._replace(scratch_bytes=plan.estimate.bytes)


def _extras(batch: Converting, config: BuildConfig) -> Callable[[int], bytes]:
    """Returns a function that gives the Example of what the flags add to a row's records."""
    names = list(added_features(config))
    cells = {name: Pieces.of(batch.picked.source.text(name)) for name in config.keep_columns}

    def extra(at: int) -> bytes:
        values = {
            name: cells[name].item(at) if name in cells else [int(batch.classes[at])]
            for name in names
        }
        return encode_example(values) if values else b""

    return extra


def convert_rows(batch: Converting, run: Run) -> Iterator[tuple[int, Frames]]:
    plan, extra = run.plan, _extras(batch, run.plan.config)

    def framed(answers: Answers, each: Input, entry: Entry) -> Iterator[Batch]:
        added = extra(each.number)
        payloads = (payload + added for payload in answers.payloads(each, plan, entry))
        return (Batch(0, 0, frame_records(some)) for some in runs_of(payloads, len, _BATCH_BYTES))

    for some in runs_of(np.flatnonzero(batch.are_sound).tolist(), lambda _: 1, _ROWS_PER_REQUEST):
        inputs = _inputs(batch.picked, np.array(some))
        answers = Answers(Request(inputs, plan.features or {}, run.temp_folder), plan)
        try:
            for each in inputs:
                entry = Entry()
                try:
                    held = held_back(framed(answers, each, entry), run)
                except InputError as error:
                    batch.reject(each.number, error.reject)
                    continue
                batch.enter(each.number, entry)
                yield from ((each.number, records.frames) for records in held)
        finally:
            answers.close()
        answers.enter_shared(batch.result)


def review_converted(plan: Plan[BuildConfig], run: Run, total: Result) -> None:
    review_features(plan, total)
    # The catalogue lists only the containers, and the next run must not have to read every row.
    own_files = {entry.stats.get("files") for entry in total.entries.values()}
    plan.memo["files_of_rows"] = sorted(filter(None, own_files))
