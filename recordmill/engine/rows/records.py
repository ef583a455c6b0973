"""A task's records with their keys: those of rows that it converts, or copies from a shard."""

import base64
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.checksums import TRUSTED
from recordmill.engine.result import Entry, Result
from recordmill.engine.rows.changes import REJECTED_ROW
from recordmill.engine.rows.entries import text_of
from recordmill.engine.rows.finding import SAMPLES
from recordmill.engine.rows.touched import sort_keys
from recordmill.engine.run import Handoff, Run
from recordmill.engine.shuffle import MakeKeyed
from recordmill.engine.sorted_chunks import KeyedFrames
from recordmill.engine.task import Task
from recordmill.errors import Reject
from recordmill.formats.tfrecord.by_column import gathered
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.inputs.rows.cell_types import CellTypes
from recordmill.inputs.rows.picking import Picked, Picker, Wanted
from recordmill.keys import Keys, Places

CELL_TYPES = Handoff[CellTypes]("cell-types")
_MEND = "Mend the row."


class ToConvert(NamedTuple):
    """The columns have a value for each wanted row."""

    wanted: list[Wanted]
    series: Places
    first_keys: Keys
    classes: Places


class ToCopy(NamedTuple):
    """The columns have a value for each of a shard's records."""

    path: str
    series: Places
    """`NOWHERE` for one that is not copied."""
    keys: Keys


class Outcome(NamedTuple):
    """What became of each of a task's rows."""

    records: Places
    entries: Places
    """Which of the result's parts is its entry."""

    def encode(self) -> str:
        """As text, since a finished task is saved as JSON."""
        return base64.b64encode(isal_zlib.compress(np.array(self, "<i4").tobytes())).decode()

    @classmethod
    def decode(cls, text: str) -> "Outcome":
        data = isal_zlib.decompress(base64.b64decode(text))
        return cls(*np.frombuffer(data, "<i4").reshape(2, -1))


@dataclass
class Converting:
    """A batch of rows, as a job gets it. Its methods take a row's place in the batch."""

    picked: Picked
    classes: Places
    """Each row's class number, if the run has classes."""
    result: Result
    _outcome: Outcome
    _entry_numbers: dict[str, int]
    _task_key: str

    def reject(self, at: int, reject: Reject) -> None:
        """For a row of which no record was yielded. Its first reject stands."""
        if not self.is_rejected(at):
            self._outcome.records[at] = REJECTED_ROW
            self.result.rejects.append(Reject(self.picked.place(at), reject.reason, reject.remedy))

    def is_rejected(self, at: int) -> bool:
        return bool(self._outcome.records[at] == REJECTED_ROW)

    @property
    def are_sound(self) -> NDArray[np.bool_]:
        return np.asarray(self._outcome.records != REJECTED_ROW)

    def enter(self, at: int | slice, entry: Entry) -> None:
        """Every row that is not rejected needs one."""
        number = self._entry_numbers.setdefault(text_of(entry), len(self._entry_numbers))
        if number == len(self.result.parts):
            self.result.parts.append((self._task_key, entry))
        self._outcome.entries[at] = number


ConvertRows = Callable[[Converting, Run], Iterable[tuple[Places | int, Frames]]]
"""Yields records: one for each of some rows, or the next ones of one row."""


def _by_series(series: Places, keyed: KeyedFrames) -> Iterator[tuple[int, KeyedFrames]]:
    least, most = int(series.min()), int(series.max())
    for number in range(max(least, 0), most + 1):
        own = np.flatnonzero(series == number)
        if least == most:
            yield number, keyed
        elif len(own):
            yield number, KeyedFrames(keyed.keys[own], gathered([keyed.frames])(own))


def _copied(part: ToCopy) -> Iterator[tuple[int, KeyedFrames]]:
    first = 0
    with storage.open_file(part.path) as file:
        for _, frames in Scanner(part.path, file, TRUSTED):
            some = slice(first, first + len(frames.ends))
            first = some.stop
            own = Frames(bytes(frames.data), frames.ends)
            yield from _by_series(part.series[some], KeyedFrames(part.keys[some], own))


def _converted(
    convert: ConvertRows, part: ToConvert, key: str, run: Run, result: Result
) -> Iterator[tuple[int, KeyedFrames]]:
    config, entry_numbers = run.plan.config, dict[str, int]()
    outcome = Outcome(*np.zeros((2, len(part.series)), np.int32))
    picker = Picker(config, run.load_once(SAMPLES), run.load_once(CELL_TYPES))
    for picked in picker.batches(part.wanted):
        span = picked.span
        own = Outcome(outcome.records[span], outcome.entries[span])
        batch = Converting(picked, part.classes[span], result, own, entry_numbers, key)
        for at, fault in picked.rows.faults.items():
            batch.reject(at, Reject("", fault, _MEND))
        for rows, frames in convert(batch, run):
            # Which of its row's records each one is.
            if isinstance(rows, int):
                numbers = own.records[rows] + np.arange(len(frames.ends))
                own.records[rows] += len(frames.ends)
                rows = np.full(len(frames.ends), rows)
            else:
                numbers = own.records[rows].copy()
                own.records[rows] += 1
            keys = sort_keys(part.first_keys[span][rows], numbers, config)
            yield from _by_series(part.series[span][rows], KeyedFrames(keys, frames))
    result.inputs = int(np.count_nonzero(outcome.records != REJECTED_ROW))
    result.records = int(outcome.records.clip(min=0).sum())
    result.stats[key] = outcome.encode()


def keyed_rows(convert: ConvertRows) -> MakeKeyed:
    def keyed(
        task: Task[Handoff[ToConvert | ToCopy]], run: Run, result: Result
    ) -> Iterator[tuple[int, KeyedFrames]]:
        part = run.load(task.part)
        if isinstance(part, ToCopy):
            return _copied(part)
        return _converted(convert, part, task.key, run, result)

    return keyed
