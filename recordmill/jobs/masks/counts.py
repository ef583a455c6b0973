"""The summary's table of classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from recordmill.schemas.manifest import Row


def class_rows(
    counts: Counter[tuple[Any, str]],
    splits: Sequence[str],
    noun: str,
    names: Mapping[str, str] | None,
) -> list[Row]:
    """From the counts by class and split."""
    rows = []
    for label in sorted(
        {label for label, _ in counts}, key=lambda each: (isinstance(each, str), each)
    ):
        row: Row = {"class": int(label) if isinstance(label, float) and not label % 1 else label}
        row |= {"name": names.get(str(row["class"]), "")} if names else {}
        rows.append(row | {f"{split} {noun}": counts[label, split] for split in splits})
    return rows
