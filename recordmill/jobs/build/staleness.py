"""Whether earlier records still hold, given what their converter opened and imported.

An entry's stats have under "files" what that input alone used. What all may depend on is under
"shared" until the commit, so that a stopped run's work can be judged, and then once in the memo.
"""

from typing import Any

from recordmill.dataset.catalogue import Catalogue
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.jobs.build.dependencies import Checker, decode, encode


def shared_changed(catalogue: Catalogue | None, checker: Checker) -> bool:
    shared = catalogue.header.memo.get("shared") if catalogue else None
    return shared is None or checker.any_changed(shared)


def own_files_changed(catalogue: Catalogue | None, checker: Checker) -> bool:
    if not catalogue or not catalogue.header.memo.get("has_own_files"):
        return False
    texts = catalogue.header.memo.get("files_of_rows")
    texts = texts or (row.stats.get("files") for row in catalogue.rows() if row.stats)
    return any(checker.any_changed(text) for text in texts if text)


def is_stale(plan: Plan[Any], stats: dict[str, Any]) -> bool:
    converter = plan.context
    if "shared" not in stats:
        if converter.last_shared_changed:
            return True
    elif stats["shared"] is None or converter.checker.any_changed(stats["shared"]):
        return True
    return "files" in stats and converter.checker.any_changed(stats["files"])


def move_shared_to_memo(plan: Plan[Any], total: Result) -> None:
    texts, has_own_files = set(total.stats), False

    def without_shared(_: str, entry: Entry) -> Entry:
        nonlocal has_own_files
        texts.add(entry.stats.pop("shared", plan.memo.get("shared")))
        has_own_files = has_own_files or "files" in entry.stats
        return entry

    total.change_entries(without_shared)
    shared = encode(each for text in texts if text for each in decode(text))
    plan.memo = plan.memo | {"shared": shared, "has_own_files": has_own_files}
