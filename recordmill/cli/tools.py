"""`recordmill verify`, `inspect`, `inputs`, `salvage` and `report`. None of them imports Beam."""

import csv
import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

from recordmill.cli import display
from recordmill.cli.display import counted, printable
from recordmill.cli.flags import parse_tool
from recordmill.cores import usable_cores
from recordmill.schemas.reading import InputsConfig, InspectConfig, SalvageConfig, VerifyConfig
from recordmill.schemas.report import ReportConfig

_MOST_VALUES = 12
_MOST_CHARACTERS = 120


def run_verify(words: Sequence[str]) -> int:
    """Check every record's checksums, and each dataset against its manifest."""
    config, as_json = parse_tool(VerifyConfig, "verify", words)
    from recordmill.reading.verify import verify

    verdict = verify(config, usable_cores())
    status = "damaged" if verdict.problems else "whole"
    if as_json:
        print(json.dumps({"status": status} | dataclasses.asdict(verdict)))
        return int(bool(verdict.problems))
    lines = [*map(str, verdict.problems), *(f"Note: {note}" for note in verdict.notes)]
    unlisted = verdict.files - verdict.files_in_manifests
    if unlisted:
        lines.append(
            f"Note: no manifest covers {counted(unlisted, 'file')}, so a cut between two records "
            "would not show there."
        )
    result = (
        counted(len(verdict.problems), "problem")
        if verdict.problems
        else counted(verdict.records, "record")
    )
    lines.append(f"verify: {status}: {result} in {counted(verdict.files, 'file')}.")
    print(printable("\n".join(lines)))
    return int(bool(verdict.problems))


def _preview(value: Any, most: int = _MOST_VALUES) -> str:
    if isinstance(value, list):
        most = 3 if value and isinstance(value[0], list) else most
        more = f", ... {len(value):,} in all" if len(value) > most else ""
        return f"[{', '.join(_preview(item, most) for item in value[:most])}{more}]"
    if isinstance(value, dict):
        return f"<{len(value['base64'].rstrip('=')) * 3 // 4:,} bytes>"
    if isinstance(value, str):
        return repr(value[:_MOST_CHARACTERS]) + ("..." if len(value) > _MOST_CHARACTERS else "")
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def run_inspect(words: Sequence[str]) -> int:
    """Show a file's record count, its features, and any one record."""
    config, as_json = parse_tool(InspectConfig, "inspect", words)
    from recordmill.reading.inspection import feature_rows, inspect, shown_span

    found = inspect(config)
    if as_json:
        print(json.dumps(found))
        return 0
    print(f"{counted(found['records'], 'record')} in {counted(len(found['files']), 'file')}.")
    if found["sampled"]:
        print(
            f"The first {found['sampled']:,} have {shown_span(found['record_bytes'])} bytes each."
        )
    if found["not_examples"]:
        print(f"{found['not_examples']:,} of them are neither Example nor SequenceExample.")
    described = found.get("described", {}).items()
    rows = [{"feature": name, "type": kind} for name, kind in described] or feature_rows(found)
    if rows:
        print()
        display.print_table(rows, most_rows=len(rows))
    record = found.get("record")
    if record:
        print(f"\nRecord {record['number']:,}, {record['bytes']:,} bytes (--json gives it whole):")
        for name, value in record.get("features", {"payload": record.get("payload")}).items():
            print(printable(f"  {name}: {_preview(value)}"))
    return 0


def run_salvage(words: Sequence[str]) -> int:
    """Copy the intact records of a damaged file, and report what was lost."""
    config, as_json = parse_tool(SalvageConfig, "salvage", words)
    from recordmill.reading.salvage import salvage

    saved = salvage(config)
    if as_json:
        print(json.dumps({"status": "done"} | dataclasses.asdict(saved)))
        return 0
    for loss in saved.losses:
        unmeasured = "a stretch" if loss.after_records < saved.records else "all"
        extent = counted(loss.bytes, "byte") if loss.bytes else unmeasured
        records = "1 record" if loss.records else "an unknown number of records"
        print(f"Lost {extent} from offset {loss.offset:,} ({records}): {loss.cause}.")
    lost = counted(len(saved.losses), "gap") if saved.losses else "nothing was lost"
    print(
        printable(
            f"salvage: saved {counted(saved.records, 'record')}; {lost}.\nOutput: {saved.output}"
        )
    )
    return 0


def run_report(words: Sequence[str]) -> int:
    """Write one self-contained page that shows a dataset."""
    config, as_json = parse_tool(ReportConfig, "report", words)
    from recordmill.report.page import write_report

    problems = write_report(config)
    if as_json:
        status = "damaged" if problems else "done"
        print(json.dumps({"status": status, "output": config.output, "problems": problems}))
    else:
        print(printable("\n".join([*problems, f"Report: {config.output}"])))
    return int(bool(problems))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell


def run_inputs(words: Sequence[str]) -> int:
    """List a dataset's inputs as CSV: each one's group, split, status, file and records."""
    config, as_json = parse_tool(InputsConfig, "inputs", words)
    from recordmill.reading.provenance import Origin, origins

    # So that an error comes before any output.
    rest = origins(config)
    rows = itertools.chain(list(itertools.islice(rest, 1)), rest)
    if as_json:
        print(json.dumps({"inputs": [row._asdict() for row in rows]}))
        return 0
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(Origin._fields)
    for row in rows:
        cells = (printable(cell) if isinstance(cell, str) else cell for cell in row)
        writer.writerow(map(_as_text, cells))
    return 0
