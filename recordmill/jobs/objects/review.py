"""What only the whole dataset shows: objects by class, split and size. And the label map."""

import io
from collections import Counter
from collections.abc import Mapping

from google.protobuf import text_encoding

from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_file
from recordmill.engine.split_outputs import split_details, with_records
from recordmill.errors import some_of
from recordmill.jobs.objects.convert import ImageStats
from recordmill.schemas.objects import LABEL_MAP, ObjectsConfig


def label_map(numbers: Mapping[str, int]) -> str:
    """In protobuf's text format, in which a name stays text whatever it holds."""
    items = []
    for name, number in numbers.items():
        escaped = text_encoding.CEscape(name.encode(), as_utf8=True)
        items.append(f'item {{\n  id: {number}\n  name: "{escaped}"\n}}\n')
    return "".join(items)


def review_objects(plan: Plan[ObjectsConfig], run: Run, total: Result) -> None:
    numbers: Mapping[str, int] = plan.for_review.numbers
    splits = [series.stem for series in plan.destination.series]
    counts, sizes, empty = Counter[tuple[int, str]](), Counter[int](), Counter[object]()
    records = []
    for each in plan.inputs:
        entry = total.entries.get(each.name)
        if entry:
            stats = ImageStats(*entry.stats)
            counts.update({(number, each.split): count for number, count in stats.objects})
            sizes.update(dict(stats.sizes))
            empty[each.split] += stats.empty_records
            records.append((each._replace(row=None), entry.records))

    details = split_details(plan, (each for each, _ in records), "images")
    if plan.config.tile_size:
        details = with_records(details, records, "tiles")
    total.notes += details.notes
    total.tables |= details.tables
    total.tables["splits"] = [
        row | {"without objects": empty[row["split"]]} for row in details.tables["splits"]
    ]
    total.tables["classes"] = [
        {"class": number, "name": name, **{f"{e} objects": counts[number, e] for e in splits}}
        for name, number in numbers.items()
        if any(counts[number, split] for split in splits)
    ]
    total.tables["sizes"] = [
        {
            "side of the box": f"{2**power if power else 0} to {2 ** (power + 1)} px",
            "objects": sizes[power],
        }
        for power in range(min(sizes, default=0), max(sizes, default=-1) + 1)
    ]
    absent = [
        f"{row['name']} from {split}"
        for row in total.tables["classes"]
        for split in splits
        if not row[f"{split} objects"]
    ]
    if absent:
        total.notes.append(f"Classes are missing from splits: {some_of(absent, 10)}.")
    if not counts:
        total.notes.append("No image has an object. Check --annotations and --drop_classes.")
        del total.tables["classes"], total.tables["sizes"]
    total.files.append(stage_file(LABEL_MAP, "text", io.BytesIO(label_map(numbers).encode()), run))
