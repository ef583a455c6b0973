"""The files, the tasks and the summary's tables of a job that divides its inputs into splits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from recordmill.dataset.layout import Destination, Series
from recordmill.engine.plan import Plan
from recordmill.engine.task import Task, series_tasks
from recordmill.errors import some_of
from recordmill.inputs.input import Input
from recordmill.schemas.config import MAX_SHARDS
from recordmill.schemas.manifest import Details, Row
from recordmill.schemas.splits import SPLITS, SplitConfig

# What opening an input's files costs, in bytes that could be converted meanwhile.
_BYTES_PER_INPUT = 50_000
# Large, since a shard that is one task needs no joining.
_BYTES_PER_SHARD = 256 << 20
_BYTES_PER_TASK = 128 << 20
_LEAST_TASKS = 64


def split_destination(folder: str, config: SplitConfig, series: Sequence[Series]) -> Destination:
    globs = tuple(f"{split}-*" for split in dict.fromkeys([*SPLITS, *config.shares]))
    return Destination(
        folder, config.job, tuple(series), globs, ", ".join(f"{each.stem}-*" for each in series)
    )


def split_series(split: str, default_shards: int, config: Any) -> Series:
    """For a job that has --shards and --compression."""
    is_gzip = config.compression == "gzip"
    return Series(split, ".gz" if is_gzip else "", config.shards or default_shards, is_gzip)


def shards_for(size: int) -> int:
    """Returns the default count for a split of this many bytes."""
    return min(size // _BYTES_PER_SHARD + 1, MAX_SHARDS)


def input_cost(each: Input) -> int:
    return each.size + _BYTES_PER_INPUT


def split_tasks(plan: Plan[Any]) -> Iterator[Task[None]]:
    counts, cost = Counter[str](), 0
    for each in plan.inputs:
        counts[each.split] += 1
        cost += input_cost(each)
    budget = min(_BYTES_PER_TASK, cost / _LEAST_TASKS)
    for number, series in enumerate(plan.destination.series):
        members = (each for each in plan.inputs if each.split == series.split)
        shards = series.file_count or 1
        yield from series_tasks(number, members, counts[series.split], shards, input_cost, budget)


def split_details(plan: Plan[Any], inputs: Iterable[Input], noun: str) -> Details:
    """Returns the inputs, groups and classes of each split."""
    splits = [series.split for series in plan.destination.series]
    if not splits:
        present = {each.split for each in plan.inputs}
        splits = [split for split in plan.config.shares if split in present]
    counts, groups = Counter[tuple[str, str]](), {split: set[str]() for split in splits}
    for each in inputs:
        counts[each.split, each.label] += 1
        groups[each.split].add(each.group)
    return counted_details(plan, counts, {split: len(own) for split, own in groups.items()}, noun)


def counted_details(
    plan: Plan[Any], counts: Counter[tuple[str, str]], groups: Mapping[str, int], noun: str
) -> Details:
    """Takes the inputs by split and class, and the number of groups in each split."""
    splits = list(groups)
    rows: list[Row] = [
        {"split": split, noun: sum(count for (of, _), count in counts.items() if of == split)}
        for split in splits
    ]
    for row in rows if plan.config.is_grouped else ():
        row["groups"] = groups[str(row["split"])]
    classes: list[Row] = [
        {"id": number, "class": name, **{split: counts[split, name] for split in splits}}
        for number, name in enumerate(plan.classes)
    ]
    absent = [
        f"{row['class']} from {split}" for row in classes for split in splits if not row[split]
    ]
    note = f"Classes are missing from splits: {some_of(absent, 10)}. They need more inputs."
    tables = {"splits": rows} | ({"classes per split": classes} if classes else {})
    return Details(tables=tables, notes=([note] if absent else []))


def with_records(details: Details, records: Iterable[tuple[Input, int]], noun: str) -> Details:
    """Adds each split's records to its row, from those of each input."""
    by_split = Counter[Any]()
    for each, count in records:
        by_split[each.split] += count
    return with_record_counts(details, by_split, noun)


def with_record_counts(details: Details, by_split: Counter[Any], noun: str) -> Details:
    rows = [row | {noun: by_split[row["split"]]} for row in details.tables["splits"]]
    notes = [f"The {row['split']} split has no {noun}." for row in rows if not row[noun]]
    return Details(tables=details.tables | {"splits": rows}, notes=[*details.notes, *notes])
