"""A bar chart of one of the tables in a dataset's manifest."""

from recordmill.report.datasets import Dataset
from recordmill.report.figures import Section, bars


def table_bars(dataset: Dataset, table: str, column: str, per: str) -> Section:
    """Draws each row's count in `column`, and labels it with its value in `per`."""
    rows = dataset.details.tables.get(table, [])
    counts = [int(row[column]) for row in rows]
    labels = [f"{per} {row[per]}" for row in rows]
    section = Section(
        f"{column.capitalize()} per {per}",
        "Counted over the whole dataset when it was written.",
        table=table,
    )
    section.bars = bars(labels, counts, [f"{count:,}" for count in counts])
    return section
