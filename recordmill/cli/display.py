"""What the user sees: progress on standard error, and the result on standard output."""

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator, Sequence

from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from recordmill.engine.progress import ProgressCallback
from recordmill.errors import RecordmillError, Reject
from recordmill.schemas.manifest import Row, shown_cell
from recordmill.schemas.summary import Changes, Summary

_MOST_COLUMNS = 8
_MOST_ROWS = 40
_SECONDS_BETWEEN_LINES = 10


def _console(*, stderr: bool = False) -> Console:
    # File names are the user's text, so nothing in them may count as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escapes control characters, with which a file name could steer the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text
    )


def _short(number: float) -> str:
    for limit, letter in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if number >= limit:
            return f"{number / limit:.1f}{letter}"
    return f"{number:.0f}"


class _RateColumn(TextColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{_short(speed)} {task.fields['unit']}/s" if speed else "")


@contextlib.contextmanager
def _progress_bars() -> Iterator[ProgressCallback]:
    percent = TextColumn("{task.percentage:3.0f}%")
    columns = "{task.description}", BarColumn(), percent, _RateColumn(""), TimeRemainingColumn()
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=_console(stderr=True), transient=True) as bars:
        starting = bars.add_task("Starting", total=None, unit="")

        def show(stage: str, done: int, total: int, unit: str) -> None:
            if stage not in tasks:
                bars.update(starting, visible=False)
                tasks[stage] = bars.add_task(stage, total=total, unit=unit)
            bars.update(tasks[stage], completed=done)

        yield show


def _progress_lines() -> ProgressCallback:
    next_line: dict[str, float] = {}

    def show(stage: str, done: int, total: int, unit: str) -> None:
        now = time.monotonic()
        due = next_line.setdefault(stage, now + _SECONDS_BETWEEN_LINES)
        if now >= due or (done >= total and due < float("inf")):
            print(f"{stage}: {done:,} of {total:,} {unit}", file=sys.stderr, flush=True)
            next_line[stage] = now + _SECONDS_BETWEEN_LINES if done < total else float("inf")

    return show


def progress() -> contextlib.AbstractContextManager[ProgressCallback]:
    return _progress_bars() if sys.stderr.isatty() else contextlib.nullcontext(_progress_lines())


def print_table(rows: Sequence[Row], most_rows: int = _MOST_ROWS) -> None:
    first, *others = rows[0]
    if len(others) > _MOST_COLUMNS and not any(
        isinstance(rows[0][each], str) for each in others[1:]
    ):
        # Numbers would be folded to fit a terminal.
        for some in others[: len(others) // 2], others[len(others) // 2 :]:
            print_table([{name: row[name] for name in (first, *some)} for row in rows], most_rows)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, value in rows[0].items():
        is_text = isinstance(value, str)
        table.add_column(printable(name), justify="left" if is_text else "right", overflow="fold")
    for row in rows[:most_rows]:
        table.add_row(*(Text(printable(shown_cell(value))) for value in row.values()))
    _console().print(table)
    if len(rows) > most_rows:
        print(f"... and {len(rows) - most_rows:,} more rows; --json gives all.")


def _reject_lines(rejects: Sequence[Reject]) -> list[str]:
    lines = [f"  {reject}" for reject in rejects[:_MOST_ROWS]]
    if len(rejects) > _MOST_ROWS:
        lines.append(f"  ... and {len(rejects) - _MOST_ROWS:,} more; --json gives all.")
    return lines


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _headline(summary: Summary) -> str:
    files = "shards" if summary.files is None else counted(summary.files, "file")
    contents = f"{counted(summary.records, 'record')} in {files}" if summary.records else files
    size = filesize.decimal(summary.bytes)
    if summary.status == "planned":
        scratch = filesize.decimal(summary.scratch_bytes or 0)
        temporary = f", and {scratch} of temporary files" if summary.scratch_bytes else ""
        return f"plan: {contents}, about {size}{temporary}. Nothing written."
    if summary.status == "dry run":
        return "dry run: the job's graph was built, but not submitted."
    if summary.status == "up to date":
        return f"up to date: {contents}, {size}. --force rebuilds."
    return f"done: {contents}, {size}, in {summary.seconds:.1f} s."


def show_summary(summary: Summary, *, as_json: bool, is_a_dataset: bool) -> None:
    if as_json:
        print(json.dumps(summary.model_dump()))
        return
    for rows in summary.details.tables.values():
        if rows and summary.status != "up to date":
            print_table(rows)
            print()
    lines = [f"Note: {note}" for note in summary.details.notes]
    if summary.rejects:
        listed = f", listed in {summary.rejects_file}" if summary.rejects_file else ""
        lines.append(f"{len(summary.rejects):,} of {summary.inputs:,} inputs rejected{listed}:")
        lines += _reject_lines(summary.rejects)
    if summary.status != "up to date" and summary.changes != Changes(new=summary.changes.new):
        lines.append(
            f"Changes: {', '.join(f'{count:,} {kind}' for kind, count in summary.changes)}."
        )
    lines.append(f"{summary.job}: {_headline(summary)}")
    if summary.dataset_version:
        lines.append(f"Version: {summary.dataset_version}, with the id {summary.dataset_id}.")
    if summary.history_bytes:
        size = filesize.decimal(summary.history_bytes)
        lines[-1] += f" Earlier versions hold {size}, which 'recordmill prune' frees."
    if "*" in summary.output and is_a_dataset:
        lines.append(
            "Give recordmill.load the folder, or TensorFlow a glob as below. A bare * would match "
            "the folder .recordmill too."
        )
    lines.append(f"Output: {summary.output}")
    print(printable("\n".join(lines)))


def show_error(error: RecordmillError, status: str, *, as_json: bool) -> None:
    is_told = len(error.rejects) == 1 and str(error.rejects[0]) in str(error)
    lines = [f"recordmill: {error}", *_reject_lines(() if is_told else error.rejects)]
    print(printable("\n".join(lines)), file=sys.stderr)
    if as_json:
        rejects = [dataclasses.asdict(reject) for reject in error.rejects]
        print(
            json.dumps(
                {"status": status, "code": error.code, "error": str(error), "rejects": rejects}
            )
        )
