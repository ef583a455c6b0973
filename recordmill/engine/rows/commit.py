"""The last step for rows: what became of each, the job's review, and the version's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from recordmill.dataset.parent import Parent
from recordmill.dataset.row_tables import column, numbers_in
from recordmill.dataset.versions import id_of_files
from recordmill.engine.commit import Account, commit, publish
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.rows.changes import REJECTED_ROW, compare_rows
from recordmill.engine.rows.entries import enter_entries, text_of
from recordmill.engine.rows.records import Outcome
from recordmill.engine.rows.tables import TableWriter
from recordmill.engine.rows.touched import TOUCHED, Touched
from recordmill.engine.run import Run
from recordmill.engine.split_outputs import with_record_counts
from recordmill.formats.columns.arrow import Coded
from recordmill.inputs.log import check_rejects
from recordmill.inputs.splits.filled import require_splits
from recordmill.keys import Places


def _outcome(total: Result, touched: Touched) -> tuple[Outcome, list[Entry]]:
    """Returns that of all converted rows, and the entries that it refers to."""
    by_task = defaultdict(list)
    for key, entry in total.parts:
        assert isinstance(entry, Entry)
        by_task[key].append(entry)
    outcomes, entries = [Outcome(*np.zeros((2, 0), np.int32))], list[Entry]()
    for key in touched.task_keys:
        records, numbers = Outcome.decode(total.stats.pop(key))
        outcomes.append(Outcome(records, numbers + len(entries)))
        entries += by_task[key]
        if any(entry.is_reused for entry in by_task[key]):
            touched.reused += int(np.count_nonzero(records != REJECTED_ROW))
    return Outcome(*map(np.concatenate, zip(*outcomes, strict=True))), entries


def _review(plan: Plan[Any], touched: Touched, run: Run) -> tuple[Places, Coded]:
    """Returns each touched row's number of records, and its entry."""
    total, rows = plan.result, touched.to_convert()
    outcome, entries = _outcome(total, touched)
    records, numbers = np.zeros((2, len(touched.places)), np.int32)
    records[rows], is_sound = outcome.records, outcome.records != REJECTED_ROW
    failed, rows = rows[~is_sound], rows[is_sound]
    touched.counts.leave_out(touched.splits[failed], touched.groups[failed], touched.labels[failed])
    own = outcome.entries[is_sound]
    names = enter_entries(
        entries, own, touched.places[rows], records[rows] > 0, touched.listing, total
    )
    if plan.job.review:
        plan.job.review(plan, run, total)
    # A rejected row's is empty. The review may have changed the others.
    texts = {"": 0}
    renumbered = np.zeros(len(entries), np.int32)
    for number, name in names.items():
        renumbered[number] = texts.setdefault(text_of(total.entries[name]), len(texts))
    numbers[rows] = renumbered[own]
    if touched.known:
        known = touched.known
        lines = known.stored.take(known.match.earlier[known.is_reused], ["records", "entry"])
        rows, earlier = known.rows[known.is_reused], Coded.of(column(lines, "entry"))
        records[rows] = numbers_in(lines, "records")
        numbers[rows] = earlier.mapped(lambda text: texts.setdefault(text, len(texts)), np.int32)
    return records, Coded(numbers, list(texts))


def _finish(plan: Plan[Any], run: Run) -> None:
    total, touched = plan.result, run.load(TOUCHED)
    check_rejects(total.rejects, plan.count, plan.config.max_rejects)
    records, entries = _review(plan, touched, run)
    by_split = Counter[str]()
    for staged in total.files:
        by_split[staged.file.name.partition("-")[0]] += staged.file.records
    if plan.config.is_split:
        why = "the other rows are rejected or give no record"
        require_splits(+by_split, why, "Mend the rejects, add rows", total.rejects)
    details = with_record_counts(touched.counts.details(plan), by_split, "records")
    total.tables |= details.tables
    total.notes += details.notes

    def account(plan: Plan[Any], parent: Parent) -> Account:
        inputs = touched.counts.by_split(plan).items()
        return Account(
            compare_rows(plan, parent, touched, records),
            {split: {"inputs": count, "records": by_split[split]} for split, count in inputs},
            id_of_files([staged.file for staged in total.files]),
            TableWriter(plan, touched, records, entries, run).write(),
        )

    publish(plan, run, account)


def commit_rows(results: Iterable[Result], run: Run) -> None:
    commit(results, run, _finish)
