"""From paths to the written page."""

import json
from typing import Any

from rich import filesize

from recordmill.dataset.history import what_changed
from recordmill.engine.job import load_job
from recordmill.errors import RecordmillError
from recordmill.reading.listed_files import ListedFiles
from recordmill.reading.paths import find_records
from recordmill.registry import job_names
from recordmill.report.datasets import Dataset, sort_into_datasets
from recordmill.report.described import described_sections
from recordmill.report.figures import Section, bars
from recordmill.report.plain import plain_sections
from recordmill.report.writing import MOST_ROWS, check_page_path, write_page
from recordmill.schemas.manifest import Row
from recordmill.schemas.report import ReportConfig

_MOST_DATASETS = 12
_MOST_CHARACTERS = 2000


def _files_section(dataset: Dataset) -> Section:
    files = dataset.files[:MOST_ROWS]
    counts = (dataset.records.get(file.path) for file in files)
    texts = [
        filesize.decimal(file.size)
        + (", not counted" if count is None else (f", {count:,} records" if count else ""))
        for file, count in zip(files, counts, strict=True)
    ]
    note = (
        f"The first {len(files)} of {len(dataset.files):,}."
        if len(files) < len(dataset.files)
        else ""
    )
    return Section(
        "Files",
        note,
        bars=bars(list(map(dataset.name, files)), [file.size for file in files], texts),
    )


def _history_row(version: dict[str, Any]) -> Row:
    return {
        "version": version["version"],
        "id": version["id"],
        "created": version["created"],
        "inputs": version["inputs"],
        "records": version["records"],
        "disk of its own": filesize.decimal(version["own_bytes"]),
        "changes": what_changed(version),
    }


def _view(dataset: Dataset) -> dict[str, Any]:
    sections = []
    try:
        pictures = load_job(dataset.job).pictures if dataset.job in job_names() else None
        for section in (pictures or (described_sections if dataset.features else plain_sections))(
            dataset
        ):
            sections.append(section)
    except (RecordmillError, OSError, ValueError) as error:
        dataset.problems.append(f"Some pictures are missing: {error}")
    counts = [dataset.records.get(file.path) for file in dataset.files]
    records = ("over " if None in counts else "") + f"{sum(filter(None, counts)):,}"
    figures = {
        "records": records if any(counts) else "",
        "file" if len(counts) == 1 else "files": f"{len(counts):,}",
        "in all": filesize.decimal(sum(file.size for file in dataset.files)),
        "rejected": f"{len(dataset.rejects):,}" if dataset.job else "",
    }
    config = {
        key: (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[
            :_MOST_CHARACTERS
        ]
        for key, value in dataset.config.items()
        if value is not None
    }
    sections.append(_files_section(dataset))
    drawn = {section.table for section in sections}
    tables = {title: rows for title, rows in dataset.details.tables.items() if title not in drawn}
    tables["history"] = list(map(_history_row, reversed(dataset.history)))
    return {
        "dataset": dataset,
        "tables": tables,
        "figures": figures,
        "sections": sections,
        "config": config,
    }


def write_report(config: ReportConfig) -> list[str]:
    """Writes the page. Returns what it found to be wrong with the data."""
    found = find_records(config.paths)
    if not found.files:
        raise RecordmillError("There is nothing to report on.", found.missing)
    check_page_path(config.output, {e.path for e in found.files}, overwrite=config.overwrite)
    listed_files = ListedFiles.about(found)
    datasets = sort_into_datasets(found.files, listed_files, config)
    if len(datasets) > _MOST_DATASETS:
        raise RecordmillError(
            f"The paths hold {len(datasets):,} datasets. Name up to {_MOST_DATASETS}."
        )
    datasets[0].problems += map(str, [*found.missing, *listed_files.broken(listed_files.files)])
    write_page(config.output, "page.html", views=list(map(_view, datasets)))
    return list(dict.fromkeys(problem for dataset in datasets for problem in dataset.problems))
